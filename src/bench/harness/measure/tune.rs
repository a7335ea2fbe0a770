//! Choosing a GEMM's variant by timing, once for each model of device. cuBLAS is tuned the same way.

#[cfg(test)]
mod tests;

use std::{cell::RefCell, collections::HashMap, rc::Rc, time::Instant};

use anyhow::Result;
use itertools::Itertools;

use super::{Batch, Measurable, Rotation, Sampling, measure};
use crate::{
    bench::harness::{BufferSet, Injector, Workload, measure::median},
    cluster::world::Group,
    device::{Device, Gemm, Launch, Work, cache::Entry},
    error::Skip,
    profiling::{profiler, span},
    report::Libraries,
    types::{Kernel, Regime},
};

/// How many variants go on from the first round of timing to the second.
const FINALISTS: usize = 4;

/// The variants chosen so far in this run, for when there is no disk cache.
#[derive(Default)]
pub struct Choices(RefCell<HashMap<Vec<String>, usize>>);

/// Tunes GEMMs for a set of ranks. The first rank with each model of device times them, and the others take its choice.
pub struct Tuner<'a> {
    pub device: &'a dyn Device,
    /// The ranks that run the case, and that skip it together.
    pub ranks: &'a Group,
    /// Those of them with this model of device.
    pub peers: &'a Group,
    pub choices: &'a Choices,
    pub regime: Regime,
    /// Take tpbench's own first variant untimed. The baseline is tuned regardless.
    pub skip_tuning: bool,
}

/// All that a choice depends on.
#[derive(Clone)]
struct Circumstances<'a> {
    /// The GEMM and the regime.
    problem: String,
    /// The device and its libraries.
    model: String,
    kernels_fingerprint: &'a str,
    variants: &'a [String],
    /// One set stays in the cache, where several in turn do not.
    buffer_sets: usize,
    /// A profiled run launches without graphs, and a profiler slows the launches.
    profiled: bool,
}

impl Circumstances<'_> {
    fn key(&self) -> Vec<String> {
        let Self { problem, model, kernels_fingerprint, variants, buffer_sets, profiled } = self.clone();
        vec![
            problem,
            model,
            kernels_fingerprint.into(),
            variants.join(" "),
            buffer_sets.to_string(),
            profiled.to_string(),
        ]
    }
}

/// A GEMM in words, for the log and the cache.
fn describe(gemm: &Gemm, regime: Regime) -> String {
    let mut words = format!("{} {} {} {} {regime}", gemm.kernel, gemm.dtype(), gemm.layout, gemm.shape());
    if let Some(epilogue) = &gemm.epilogue {
        words += &format!(" {}{}", epilogue.activation, if epilogue.z.is_some() { " gradient" } else { "" });
    }
    if let Some(scaling) = &gemm.scaling {
        words +=
            &format!(" scaled {}{}", gemm.a.dtype(), if scaling.fast_accumulation { " fast" } else { "" });
    }
    if gemm.reserved_sms > 0 {
        words += &format!(" without {} SMs", gemm.reserved_sms);
    }
    words
}

impl Tuner<'_> {
    /// Compiles at once what tuning these GEMMs one by one would compile in turn.
    pub fn precompile(&self, gemms: &[Gemm]) -> Result<()> {
        let mut all = Vec::new();
        for gemm in gemms.iter().filter(|_| self.skip_tuning || self.peers.is_root()) {
            let count = if self.skip_tuning { 1 } else { self.device.variants(gemm)?.len() };
            all.extend((0..count).map(|variant| Gemm { variant, ..gemm.clone() }));
        }
        self.device.precompile(&all)
    }

    /// Sets the fastest variant in `sets`, which are one GEMM on different buffers, and returns
    /// how many there were to choose from. All the ranks must call it, with a GEMM that they can run.
    ///
    /// If a rank has no room for a variant's scratch, all skip the case.
    pub fn tune(&self, sets: &mut [Gemm]) -> Result<usize> {
        let names = self.device.variants(&sets[0])?;
        let untimed = names.len() == 1 || (self.skip_tuning && sets[0].kernel != Kernel::Cublas);
        let choice = self.peers.is_root().then(|| if untimed { Ok(0) } else { self.choose(sets, &names) });
        let choice = match choice.transpose() {
            Err(error) if !error.is::<Skip>() => return Err(error),
            choice => choice,
        };
        self.ranks.idle_barrier();
        let choice = self.ranks.agree_to_run(choice)?;
        let name: String = self.peers.broadcast(choice.map(|index| names[index].clone()));
        let variant = names.iter().position(|own| *own == name).unwrap_or(0);
        sets.iter_mut().for_each(|set| set.variant = variant);
        Ok(if untimed { 1 } else { names.len() })
    }

    /// Tunes a GEMM and prepares its launch. All the ranks must call it, and skip together if one has no room.
    pub fn prepare(&self, gemm: Gemm) -> Result<Rc<dyn Launch>> {
        let mut sets = [gemm];
        self.tune(&mut sets)?;
        let [tuned] = sets;
        self.ranks.agree_to_run(self.device.prepare(&Work::Gemm(tuned)))
    }

    fn circumstances<'b>(&'b self, sets: &[Gemm], variants: &'b [String]) -> Circumstances<'b> {
        let info = self.device.info();
        let mut libraries = Libraries::default();
        self.device.describe_libraries(&mut libraries);
        Circumstances {
            problem: describe(&sets[0], self.regime),
            model: format!(
                "{} {:?} {libraries:?} {}",
                info.name,
                info.multiprocessors,
                env!("CARGO_PKG_VERSION")
            ),
            kernels_fingerprint: self.device.kernels_fingerprint(),
            variants,
            buffer_sets: sets.len(),
            profiled: profiler::mode().profile,
        }
    }

    fn choose(&self, sets: &[Gemm], names: &[String]) -> Result<usize> {
        let gemm = &sets[0];
        let circumstances = self.circumstances(sets, names);
        let key = circumstances.key();
        let entry = Entry::new("tuning", &key);
        let on_disk = || entry.read().and_then(|name| names.iter().position(|own| own.as_bytes() == name));
        if let Some(known) = self.choices.0.borrow().get(&key).copied().or_else(on_disk) {
            return Ok(known);
        }

        let problem = &circumstances.problem;
        let _span = span!(Setup, "tune {problem}");
        let began = Instant::now();
        self.device
            .precompile(&(0..names.len()).map(|variant| Gemm { variant, ..gemm.clone() }).collect_vec())?;
        let compiling = began.elapsed();
        let burst = Sampling {
            warmup: 1,
            samples: Some(3),
            rest: 2.0,
            batch: Batch::Seconds(5e-4),
            ..Sampling::new(Regime::Burst, true, true)
        };
        // At the power cap the most frugal variant wins, and a burst does not show which that is.
        let last_round = match self.regime {
            Regime::Burst => Sampling { duration: 0.06, ..Sampling::new(Regime::Burst, true, true) },
            Regime::Sustained => Sampling::new(Regime::Sustained, true, true).one_sample(),
        };
        let mut remaining: Vec<usize> = (0..names.len()).collect();
        for (sampling, go_on) in [(burst, FINALISTS), (last_round, 1)] {
            let ranked = self.rank(sets, &remaining, &sampling)?;
            for &(variant, seconds) in &ranked {
                tracing::debug!(
                    "  {problem}: {:7.1} TFLOP/s {}",
                    gemm.shape().flops() / seconds / 1e12,
                    names[variant]
                );
            }
            remaining = ranked.into_iter().take(go_on).map(|(variant, _)| variant).collect();
        }
        tracing::debug!(
            "  {problem}: tuned in {:.2} s, {:.2} s of it compiling",
            began.elapsed().as_secs_f64(),
            compiling.as_secs_f64()
        );
        entry.write(names[remaining[0]].as_bytes());
        self.choices.0.borrow_mut().insert(key, remaining[0]);
        Ok(remaining[0])
    }

    /// The variants with their median times, fastest first.
    fn rank(&self, sets: &[Gemm], variants: &[usize], sampling: &Sampling) -> Result<Vec<(usize, f64)>> {
        let rotation = |&variant: &usize| {
            let prepare = |set: &Gemm| {
                let launch = self.device.prepare(&Work::Gemm(Gemm { variant, ..set.clone() }))?;
                anyhow::Ok(BufferSet { launch, outputs: Vec::new() })
            };
            let workload = Workload {
                name: format!("variant {variant}"),
                sets: sets.iter().map(prepare).try_collect()?,
            };
            anyhow::Ok(Rotation::new(self.device, workload, Injector::default()))
        };
        let mut rotations: Vec<Rotation> = variants.iter().map(rotation).try_collect()?;
        let mut candidates: Vec<&mut dyn Measurable> =
            rotations.iter_mut().map(|rotation| rotation as _).collect();
        let medians =
            measure(None, &mut candidates, sampling)?.into_iter().map(|timing| median(&timing.samples));
        Ok(variants.iter().copied().zip(medians).sorted_by(|a, b| a.1.total_cmp(&b.1)).collect())
    }
}
