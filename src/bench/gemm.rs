//! Matrix products. The kernels of one problem share their inputs and are timed in turn.

use anyhow::{Context, Result};
use itertools::{Itertools, iproduct};

use super::{Benchmark, Case, Cases, Session, collect::Measured, or_default, session::Scale};
use crate::{
    check::{Expectation, Verdict, product_limit},
    device::{Device, Gemm, Matrix, Work},
    error::catch_skipped,
    math::{Formula, Random},
    measure::{Rotation, Subject, buffer_sets, is_cache_resident, measure},
    report::{KernelName, Params, Record, Resolved, Status},
    terms::{BenchmarkName, DeviceKind, Dtype, Kernel, Layout, Regime, Shape, Sizes},
    trace::span,
};

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Kernels to time against each other [default: the whole ladder]
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<Kernel>,
    /// Input types [default: fp32 for the scalar rungs and bf16 for the others; fp32,fp64 on the CPU]
    #[arg(long, value_delimiter = ',')]
    dtype: Vec<Dtype>,
    /// Sides of square products, such as 4096 [default: 512:8192 on a GPU]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    size: Option<Sizes>,
    /// Shapes of other products
    #[arg(long, value_name = "MxNxK", value_delimiter = ',')]
    shape: Vec<Shape>,
    /// How the operands are stored [default: nt]
    #[arg(long, value_delimiter = ',')]
    layout: Vec<Layout>,
    /// The state to measure in [default: burst]
    #[arg(long, value_delimiter = ',')]
    regime: Vec<Regime>,
}

/// The kernels to run in a type when none are asked for.
fn ladder(device: DeviceKind, dtype: Dtype) -> &'static [Kernel] {
    use Kernel::*;
    match (device, dtype) {
        (DeviceKind::Cpu, _) => &[Naive, Tiled, Best],
        (_, Dtype::Fp32) => &[Naive, Tiled, Register, Best, Cublas],
        (_, Dtype::Fp64) => &[Naive, Tiled, Register, Mma, Best, Cublas],
        (_, Dtype::Fp16 | Dtype::Bf16) => &[Wmma, Mma, Wgmma, Best, Cublas],
        (_, Dtype::Tf32) => &[Mma, Wgmma, Best, Cublas],
        (_, Dtype::Fp8) => &[Wgmma, Best, Cublas],
    }
}

impl Options {
    /// Each type to run, with its kernels.
    fn entries(&self, device: DeviceKind) -> Vec<(Dtype, Vec<Kernel>)> {
        let kernels = |dtype: Dtype| or_default(&self.kernel, ladder(device, dtype));
        if device == DeviceKind::Cpu || !self.dtype.is_empty() {
            let dtypes = or_default(&self.dtype, &[Dtype::Fp32, Dtype::Fp64]);
            return dtypes.into_iter().map(|dtype| (dtype, kernels(dtype))).collect();
        }
        // Each rung runs in its own type, and `best` and `cublas` beside whichever rungs there are.
        let is_rung = |kernel: &Kernel| !matches!(kernel, Kernel::Best | Kernel::Cublas);
        let entries = [Dtype::Fp32, Dtype::Bf16].map(|dtype| {
            let own = kernels(dtype).into_iter().filter(|kernel| ladder(device, dtype).contains(kernel));
            (dtype, own.collect_vec())
        });
        let with_rungs = entries.into_iter().filter(|(_, kernels)| kernels.iter().any(is_rung));
        or_default(&with_rungs.collect_vec(), &[(Dtype::Bf16, kernels(Dtype::Bf16))])
    }
}

impl Benchmark for Options {
    fn cases(&self, session: &Session) -> Result<Cases> {
        let sides: &[usize] = match session.scale {
            Scale::QuickCpu => &[256],
            Scale::SmallCpu | Scale::QuickGpu => &[512, 1024],
            Scale::LargeCpu => &[512, 1024, 2048],
            Scale::Gpu => &[512, 1024, 2048, 4096, 8192],
        };
        let squares = |sides: &[usize]| sides.iter().copied().map(Shape::square).collect_vec();
        let given = [squares(self.size.as_ref().map_or(&[], |sizes| &sizes.0)), self.shape.clone()].concat();
        let device = session.kind();
        let problems = iproduct!(
            or_default(&self.regime, &[Regime::Burst]),
            or_default(&self.layout, &[Layout::Nt]),
            or_default(&given, &squares(sides)),
            self.entries(device)
        );
        let race = |(regime, layout, shape, (dtype, kernels))| Race {
            device,
            kernels,
            dtype,
            layout,
            shape,
            regime,
        };
        Ok(problems.map(|problem| Box::new(race(problem)) as _).collect())
    }
}

/// The top rung in each type. On a GPU: beside cuBLAS, in the layer's three layouts, and sustained.
pub fn suite(session: &Session) -> Result<Cases> {
    use {Dtype::*, Kernel::*};
    let square = |side: usize, kernels: &[Kernel], dtypes: &[Dtype]| Options {
        kernel: kernels.to_vec(),
        dtype: dtypes.to_vec(),
        shape: vec![Shape::square(side)],
        ..Options::default()
    };
    let parts = match session.scale {
        Scale::QuickCpu => vec![square(384, &[Best], &[Fp32, Fp64])],
        Scale::SmallCpu => vec![square(1024, &[Best], &[Fp32, Fp64])],
        Scale::LargeCpu => vec![square(4096, &[Best], &[Fp32, Fp64])],
        Scale::QuickGpu => vec![square(1024, &[Naive, Best, Cublas], &[Bf16])],
        Scale::Gpu => vec![
            square(4096, &[Best, Cublas], &[Fp64]),
            square(4096, &[Naive, Best, Cublas], &[Bf16]),
            Options {
                layout: vec![Layout::Nt, Layout::Nn, Layout::Tn],
                ..square(8192, &[Best, Cublas], &[Bf16])
            },
            Options { regime: vec![Regime::Sustained], ..square(8192, &[Best, Cublas], &[Bf16]) },
        ],
    };
    parts.iter().map(|options| options.cases(session)).flatten_ok().collect()
}

/// Several kernels on one problem.
struct Race {
    device: DeviceKind,
    kernels: Vec<Kernel>,
    dtype: Dtype,
    layout: Layout,
    shape: Shape,
    regime: Regime,
}

/// A kernel that is ready to be timed.
struct Entrant<'a> {
    kernel: Kernel,
    rotation: Rotation<'a>,
    candidates: usize,
}

impl Race {
    fn record(&self, kernel: Kernel) -> Record {
        let Self { dtype, layout, shape, regime, .. } = *self;
        let params = Params {
            kernel: Some(KernelName::Gemm(kernel)),
            dtype: Some(dtype),
            layout: Some(layout),
            regime: Some(regime),
            ..Params::of_shape(Some(shape))
        };
        Record::planned(
            BenchmarkName::Gemm,
            self.device,
            &format!("{kernel}/{dtype}/{layout}/{shape}/{regime}"),
            params,
        )
    }

    /// The bytes of one set of A and B, with a C for each of `kernels`.
    fn set_bytes(&self, kernels: usize) -> usize {
        let Shape { m, n, k } = self.shape;
        let [a, b] = self.layout.operands(m, n, k).map(|size| Matrix::footprint(size, self.dtype));
        Matrix::footprint([m, n], self.dtype.output())
            .saturating_mul(kernels)
            .saturating_add(a)
            .saturating_add(b)
    }

    /// Every set holds the same values, so one reference serves them all.
    fn inputs(&self, session: &Session, data: [Random; 2]) -> Result<Vec<[Matrix; 2]>> {
        let (device, Shape { m, n, k }) = (&*session.device, self.shape);
        let operand = |which: usize| {
            let matrix = Matrix::new(device, self.layout.operands(m, n, k)[which], self.dtype)?;
            device.run(&Work::fill(&matrix, data[which], [0, 0]))?;
            session.fault().map_or(Ok(()), |fault| fault.spoil_input(device, &matrix))?;
            anyhow::Ok(matrix)
        };
        (0..buffer_sets(device, self.set_bytes(1))).map(|_| Ok([operand(0)?, operand(1)?])).collect()
    }

    fn products(&self, device: &dyn Device, kernel: Kernel, inputs: &[[Matrix; 2]]) -> Result<Vec<Gemm>> {
        let product = |[a, b]: &[Matrix; 2]| {
            let c = Matrix::new(device, [self.shape.m, self.shape.n], self.dtype.output())?;
            let product = Gemm::new(kernel, self.layout, [a, b, &c]);
            device.variants(&product).map(|_| product)
        };
        inputs.iter().map(product).collect()
    }

    fn enter<'a>(&self, session: &'a Session, kernel: Kernel, inputs: &[[Matrix; 2]]) -> Result<Entrant<'a>> {
        let device = &*session.device;
        let mut sets = session.world.all.agree_to_run(self.products(device, kernel, inputs))?;
        let teams = session.teams(1).context("every rank is in a group of one")?;
        let candidates = session.tuner(&teams, self.regime).tune(&mut sets)?;
        let sets = sets.into_iter().map(|product| (Work::Gemm(product.clone()), product.c)).collect();
        let rotation = Rotation::new(device, format!("gemm {kernel}"), sets, session.fault())?;
        Ok(Entrant { kernel, rotation, candidates })
    }

    fn verify(&self, session: &Session, data: [Random; 2], entrants: &[Entrant]) -> Result<Vec<Verdict>> {
        let [a, b] = data.map(|random| Formula::input(random, self.dtype));
        let formula = &Formula::product(self.layout, &a, &b, self.shape.k);
        let expectation = Expectation {
            name: "C",
            formula,
            origin: [0, 0],
            limit: product_limit(self.dtype, self.shape.k),
        };
        let results: Vec<Vec<Matrix>> =
            entrants.iter().map(|entrant| entrant.rotation.results()).try_collect()?;
        let mut verdicts =
            expectation.verify(&*session.device, &results.iter().flatten().collect_vec())?.into_iter();
        Ok(results
            .iter()
            .filter_map(|sets| verdicts.by_ref().take(sets.len()).reduce(Verdict::worse))
            .collect())
    }

    fn add_metrics(&self, session: &Session, records: &mut [Record]) {
        let peak = session.device.info().peak_flops_per_second.get(&self.dtype);
        let rate = |record: &Record| record.per_second(self.shape.flops());
        let is_cublas = |record: &Record| record.params.kernel == Some(KernelName::Gemm(Kernel::Cublas));
        let baseline = records.iter().find(|r| is_cublas(r) && r.status == Status::Passed).and_then(rate);
        for record in records {
            let rate = rate(record);
            record.metrics.flops_per_second = rate;
            record.metrics.share_of_peak = rate.zip(peak).map(|(rate, peak)| rate / peak);
            record.metrics.ratio_to_cublas = rate.zip(baseline).map(|(rate, baseline)| rate / baseline);
        }
    }
}

impl Case for Race {
    fn planned(&self) -> Vec<Record> {
        self.kernels.iter().map(|&kernel| self.record(kernel)).collect()
    }

    fn bytes(&self) -> usize {
        self.set_bytes(self.kernels.len())
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let (all, data) =
            (&session.world.all, [0, 1].map(|stream| Random::new(session.settings.seed, stream)));
        let setup = span!(Setup, "set-up");
        let inputs = all.agree_to_run(self.inputs(session, data))?;
        let (mut entrants, mut records) = (Vec::new(), Vec::new());
        for &kernel in &self.kernels {
            match catch_skipped(self.enter(session, kernel, &inputs))? {
                Ok(entrant) => entrants.push(entrant),
                Err(reason) => records.push(self.record(kernel).skipped(reason)),
            }
        }
        drop(setup);
        if entrants.is_empty() {
            return Ok(records);
        }

        let mut rivals: Vec<&mut dyn Subject> =
            entrants.iter_mut().map(|entrant| &mut entrant.rotation as _).collect();
        let timings = measure(Some(all), &mut rivals, &session.policy(self.regime))?;
        let verdicts = all.agree_to_run(self.verify(session, data, &entrants))?;
        let cache_resident = is_cache_resident(&*session.device, inputs.len() * self.set_bytes(1));
        for ((entrant, timing), verdict) in entrants.iter().zip(timings).zip(verdicts) {
            let resolved = Resolved { candidates: Some(entrant.candidates), ..entrant.rotation.resolved() };
            let measured = Measured { group: None, timing, verdict, resolved, cache_resident, extra: () };
            records.extend(
                session.collect(self.record(entrant.kernel), Some(measured)).map(|(record, _)| record),
            );
        }
        self.add_metrics(session, &mut records);
        records.sort_by_key(|record| {
            self.kernels.iter().position(|&kernel| record.params.kernel == Some(KernelName::Gemm(kernel)))
        });
        Ok(records)
    }
}
