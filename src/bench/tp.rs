//! A tensor-parallel layer, forward and backward, on every disjoint group of one width at once.

use anyhow::Result;
use itertools::iproduct;

use super::{
    Benchmark, Case, Cases, Session,
    collect::Measured,
    or_default,
    session::{Scale, Teams},
};
use crate::{
    check::{compounded_limit, product_limit},
    device::Matrix,
    error::usage,
    execute::{Breakdown, Buffers, Step},
    layer::Layer,
    measure::{is_cache_resident, measure, median},
    report::{Metrics, Params, Record, Resolved},
    terms::{BenchmarkName, DeviceKind, Dtype, Kernel, LayerKind, Regime, ScalingMode, Sizes},
    trace::span,
};

/// The suite's widest group, so that it takes no longer on thousands of ranks.
pub const WIDEST_IN_SUITE: usize = 16;

/// The flags that describe a layer.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct LayerOptions {
    /// Layers [default: column]
    #[arg(long, value_delimiter = ',')]
    layer: Vec<LayerKind>,
    /// Rows of the input [default: 8192 on a GPU]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    tokens: Option<Sizes>,
    /// The model's width [default: 4096 on a GPU]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    hidden: Option<Sizes>,
    /// The width that is divided among the ranks [default: 14336 on a GPU]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    ffn: Option<Sizes>,
    /// GEMM kernels [default: best]
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<Kernel>,
    /// Types [default: bf16 on a GPU, fp32 on the CPU]
    #[arg(long, value_delimiter = ',')]
    dtype: Vec<Dtype>,
    /// The state to measure in [default: sustained on a GPU; burst on the CPU and with --quick]
    #[arg(long, value_delimiter = ',')]
    regime: Vec<Regime>,
}

impl LayerOptions {
    /// Every combination of the flags, on one rank.
    pub fn runs(&self, session: &Session) -> Result<Vec<LayerRun>> {
        if self.dtype.contains(&Dtype::Fp8) {
            usage!("the layer has no fp8 form, since its products feed each other: pass --dtype bf16");
        }
        let [tokens, hidden, ffn] = match session.scale {
            Scale::QuickCpu => [128, 256, 512],
            Scale::SmallCpu | Scale::QuickGpu => [512, 512, 2048],
            Scale::LargeCpu => [2048, 4096, 14336],
            Scale::Gpu => [8192, 4096, 14336],
        };
        let sides =
            |given: &Option<Sizes>, default: usize| given.clone().map_or(vec![default], |sizes| sizes.0);
        let combinations = iproduct!(
            or_default(&self.layer, &[LayerKind::Column]),
            or_default(&self.dtype, &[if session.on_gpu() { Dtype::Bf16 } else { Dtype::Fp32 }]),
            sides(&self.tokens, tokens),
            sides(&self.hidden, hidden),
            sides(&self.ffn, ffn),
            or_default(
                &self.regime,
                &[if session.scale == Scale::Gpu { Regime::Sustained } else { Regime::Burst }]
            ),
            or_default(&self.kernel, &[Kernel::Best])
        );
        let runs = combinations.map(|(kind, dtype, tokens, hidden, ffn, regime, kernel)| {
            let layer = Layer { kind, tokens, hidden, ffn, dtype };
            LayerRun { device: session.kind(), layer, kernel, regime, width: 1, mode: None }
        });
        Ok(runs.collect())
    }
}

/// The widths of a `--ranks` flag, or `default`.
pub fn widths(given: &Option<Sizes>, default: Vec<usize>, session: &Session) -> Result<Vec<usize>> {
    let (widths, ranks) = (given.clone().map_or(default, |sizes| sizes.0), session.world.all.size());
    if let Some(width) = widths.iter().find(|&&width| width > ranks) {
        usage!(
            "--ranks {width} is more than the {ranks} that were started: lower it, or start more with srun -n{width}"
        );
    }
    Ok(widths)
}

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    layer: LayerOptions,
    /// Ranks in each group [default: all]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    ranks: Option<Sizes>,
}

impl Benchmark for Options {
    fn cases(&self, session: &Session) -> Result<Cases> {
        let runs = iproduct!(
            self.layer.runs(session)?,
            widths(&self.ranks, vec![session.world.all.size()], session)?
        );
        Ok(runs.map(|(run, width)| Box::new(LayerRun { width, ..run }) as _).collect())
    }
}

pub fn suite(session: &Session) -> Result<Cases> {
    let ranks = Some(Sizes(vec![session.world.all.size().min(WIDEST_IN_SUITE)]));
    Options { ranks, ..Options::default() }.cases(session)
}

/// One layer at one width.
#[derive(Clone, Copy)]
pub struct LayerRun {
    device: DeviceKind,
    /// In weak scaling, one rank's shard.
    layer: Layer,
    kernel: Kernel,
    regime: Regime,
    pub width: usize,
    /// The scaling series that this is a point of.
    pub mode: Option<ScalingMode>,
}

impl LayerRun {
    fn whole_layer(&self) -> Layer {
        let shards = if self.mode == Some(ScalingMode::Weak) { self.width } else { 1 };
        Layer { ffn: self.layer.ffn * shards, ..self.layer }
    }

    fn record(&self) -> Record {
        let (Layer { kind, tokens, hidden, ffn, dtype }, Self { kernel, regime, width, mode, .. }) =
            (self.whole_layer(), *self);
        let params = Params {
            mode,
            layer: Some(kind),
            kernel: Some(kernel),
            dtype: Some(dtype),
            tokens: Some(tokens),
            hidden: Some(hidden),
            ffn: Some(ffn),
            regime: Some(regime),
            ..Params::default()
        };
        let name = format!("{kind}/{kernel}/{dtype}/{tokens}x{hidden}x{ffn}/{regime}/ranks{width}");
        let record = match mode {
            Some(mode) => {
                Record::planned(BenchmarkName::Scale, self.device, &format!("{mode}/{name}"), params)
            }
            None => Record::planned(BenchmarkName::Tp, self.device, &name, params),
        };
        Record { rank_count: width, ..record }
    }

    fn measure<'a>(&self, session: &Session, teams: &'a Teams) -> Result<Measured<'a, Breakdown>> {
        let (device, layer) = (&*session.device, self.whole_layer());
        let setup = span!(Setup, "set-up");
        let comm = session.communicator(teams)?;
        let schedule = layer.schedule(session.settings.seed, teams.own.rank(), self.width);
        let buffers = teams.active.agree_to_run(Buffers::new(
            device,
            &schedule,
            self.kernel,
            layer.dtype,
            session.fault(),
        ))?;
        let mut step = Step::new(&buffers, comm.as_deref(), &session.tuner(teams, self.regime))?;
        drop(setup);
        let timing = measure(Some(&teams.active), &mut [&mut step], &session.policy(self.regime))?.remove(0);
        // A reduction rounds once more for each rank.
        let limit = compounded_limit(
            product_limit(layer.dtype, layer.tokens.max(layer.hidden).max(layer.ffn)),
            self.width,
        );
        let typical =
            |part: fn(&Breakdown) -> f64| median(&step.breakdowns.iter().map(part).collect::<Vec<_>>());
        Ok(Measured {
            group: Some(&teams.own),
            timing,
            verdict: teams.active.agree_to_run(buffers.verify(limit))?,
            resolved: Resolved { comm: comm.map(|comm| comm.transport()), ..step.resolved() },
            cache_resident: is_cache_resident(device, self.bytes()),
            extra: Breakdown {
                forward: typical(|parts| parts.forward),
                backward: typical(|parts| parts.backward),
                compute: typical(|parts| parts.compute),
                communication: typical(|parts| parts.communication),
            },
        })
    }
}

impl Case for LayerRun {
    fn planned(&self) -> Vec<Record> {
        vec![self.record()]
    }

    fn bytes(&self) -> usize {
        let buffers = self.whole_layer().schedule(0, 0, self.width).buffers;
        buffers
            .into_iter()
            .map(|size| Matrix::footprint(size, self.layer.dtype))
            .fold(0, usize::saturating_add)
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let teams = session.teams(self.width);
        let measured = session.rejoin(teams.as_deref().map(|teams| self.measure(session, teams)))?;
        let Some((record, ranks)) = session.collect(self.record(), measured) else { return Ok(Vec::new()) };
        let mean = |part: fn(&Breakdown) -> f64| ranks.iter().map(part).sum::<f64>() / ranks.len() as f64;
        let (compute, communication) = (mean(|parts| parts.compute), mean(|parts| parts.communication));
        let rate = record.per_second(self.whole_layer().flops() / self.width as f64);
        let peak = session.device.info().peak_flops_per_second.get(&self.layer.dtype);
        let metrics = Metrics {
            flops_per_second: rate,
            share_of_peak: rate.zip(peak).map(|(rate, peak)| rate / peak),
            forward_seconds: Some(mean(|parts| parts.forward)),
            backward_seconds: Some(mean(|parts| parts.backward)),
            compute_seconds: Some(compute),
            communication_seconds: Some(communication),
            communication_to_compute: (compute > 0.0).then(|| communication / compute),
            ..Metrics::default()
        };
        Ok(vec![Record { metrics, ..record }])
    }
}
