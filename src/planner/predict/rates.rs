//! What GEMMs, attention and copies cost on one device, from the nearest measurement in a report.

use anyhow::Result;
use itertools::Itertools;

use super::{
    attention::{MeasuredPass, effort, usual_shape},
    estimate::{ASSUMED_ATTENTION, Caveat, Estimate, Evidence},
    measured_block::MeasuredBlock,
};
use crate::{
    error::skip,
    layer::LayerRun,
    report::{
        Case, DeviceInfo, Label, Record, Report, Status,
        case::{CopyCase, GemmCase, LayerCase, StreamCase},
    },
    statistics::sorted,
    types::{
        AttentionShape, CopyTest, DeviceKind, Dtype, Engine, Kernel, Layout, Memory, Phase, Regime, Shape,
        StreamTest,
    },
};

/// From this shortest side on, a GEMM is about as fast as any larger one.
const THICK: f64 = 1024.0;
/// A GEMM whose shortest side is further than this many doublings from every measured one gets a warning.
const UNLIKE: f64 = 2.0;
/// The spread of copies and of memory-bound kernels, as in `Estimate::new`.
const COPY_SPREAD: f64 = 0.1;
/// The seconds that a GPU takes to start two copies on two streams and to join them. It is the intercept of copies of
/// 1 to 16 MiB in the steps of two H200s.
const COPY_STARTUP: f64 = 10e-6;
/// Attention's rate is held as a share of this GEMM's, so that it follows the GPU's clock.
const LARGE_GEMM: usize = 8192;

/// What a kernel's rate depends on, besides its shape.
#[derive(Clone, Copy)]
pub struct Load {
    pub kernel: Kernel,
    pub dtype: Dtype,
    pub regime: Regime,
    /// The ranks that wait for each other.
    pub width: usize,
    /// The share of the time during which the device computes.
    pub duty: f64,
}

impl Load {
    /// A run that computes without a pause.
    pub fn of(run: &LayerRun) -> Self {
        Self { kernel: run.kernel, dtype: run.layer.dtype, regime: run.regime, width: run.ranks(), duty: 1.0 }
    }
}

/// A GEMM's FLOP/s, with its spread as in `Estimate::new`.
struct GemmRate {
    flops_per_second: f64,
    spread: f64,
}

/// The base-2 logarithms of a GEMM's sides. They are sorted, since a kernel is about as fast in every layout.
#[derive(Clone, Copy)]
struct LogSides([f64; 3]);

impl LogSides {
    fn of(Shape { m, n, k }: Shape) -> Self {
        let mut sides = [m, n, k];
        sides.sort_unstable();
        Self(sides.map(|side| (side as f64).log2()))
    }

    fn squared_distance(self, other: Self) -> f64 {
        self.0.iter().zip(other.0).map(|(a, b)| (a - b) * (a - b)).sum()
    }

    /// The doublings between the shortest sides, as far as they matter.
    fn thinness_apart(self, other: Self) -> f64 {
        (self.0[0].min(THICK.log2()) - other.0[0].min(THICK.log2())).abs()
    }
}

struct MeasuredGemm<'a> {
    record: &'a Record,
    case: GemmCase,
    sides: LogSides,
    flops_per_second: f64,
    /// Each rank's time in ascending order. A layer has none, since its ranks have already waited for each other.
    rank_seconds: Vec<f64>,
}

impl<'a> MeasuredGemm<'a> {
    /// A layer's GEMMs count as one, at the rate that they have without communication.
    fn of(record: &'a Record) -> Option<Self> {
        let rate = record.metrics.flops_per_second?;
        let new = |case: GemmCase, flops_per_second: f64, rank_seconds| {
            let is_usable = flops_per_second.is_finite() && flops_per_second > 0.0;
            is_usable.then(|| Self {
                record,
                case,
                sides: LogSides::of(case.shape),
                flops_per_second,
                rank_seconds,
            })
        };
        if let Case::Gemm(case) = record.case {
            return new(case, rate, sorted(&record.per_rank.seconds));
        }
        let case @ LayerCase { kernel, dtype, regime, hidden, ffn, heads, .. } = *record.case.of()?;
        let ranks = record.rank_count;
        let shape = Shape::new(case.replica_tokens(ranks), ffn.div_ceil(case.width(ranks)), hidden);
        let alone = if heads.is_some() || dtype.is_fp8() {
            MeasuredBlock::of(record)?.gemm_flops_per_second()
        } else {
            rate * record.seconds?.median / record.metrics.compute_only_seconds?
        };
        new(GemmCase { kernel, dtype, layout: Layout::Nt, shape, regime }, alone, Vec::new())
    }

    /// A group waits for its slowest rank. This is the rate to expect of the slowest of `width`.
    fn rate_of_slowest(&self, width: usize) -> f64 {
        let times = &self.rank_seconds;
        if times.len() < 2 || width < 2 {
            return self.flops_per_second;
        }
        self.flops_per_second * times[(times.len() - 1) / 2] / times[times.len() * width / (width + 1)]
    }
}

/// The rates of a report's device.
pub struct Rates<'a> {
    pub device: &'a DeviceInfo,
    gemms: Vec<MeasuredGemm<'a>>,
    attention: Vec<MeasuredPass<'a>>,
    /// The STREAM result that best shows the device's memory.
    stream: Option<&'a Record>,
    /// Copies on the path of an emulated peer.
    copies: Vec<(&'a Record, CopyCase)>,
}

fn emulated_path(device: DeviceKind) -> CopyTest {
    if device == DeviceKind::Cuda { CopyTest::BothWays } else { CopyTest::Local }
}

impl<'a> Rates<'a> {
    pub fn new(report: &'a Report) -> Self {
        let device = &report.ranks[0].device;
        let passed = report.results.iter().filter(|record| record.status == Status::Passed);
        let on_device = passed.clone().filter(|record| record.device == device.kind);
        let own_memory = if device.kind == DeviceKind::Cuda { Memory::Device } else { Memory::System };
        let streams = on_device.clone().filter_map(|record| {
            let case: &StreamCase = record.case.of()?;
            let rate = record.metrics.bytes_per_second.filter(|&rate| rate > 0.0)?;
            let merit =
                (!record.labels.contains(&Label::CacheResident), case.test == StreamTest::Triad, rate);
            (case.memory == own_memory).then_some((merit, record))
        });
        let copies = passed.filter_map(|record| Some((record, *record.case.of::<CopyCase>()?)));
        Self {
            device,
            attention: on_device.clone().flat_map(MeasuredPass::all_of).collect(),
            gemms: on_device.filter_map(MeasuredGemm::of).collect(),
            stream: streams
                .reduce(|best, next| if next.0 > best.0 { next } else { best })
                .map(|(_, record)| record),
            copies: copies.filter(|(_, case)| case.test == emulated_path(device.kind)).collect_vec(),
        }
    }

    /// The seconds of a GEMM that moves `bytes` of memory.
    pub fn gemm(&self, load: Load, shape: Shape, bytes: f64, evidence: &Evidence) -> Result<Estimate> {
        let GemmRate { flops_per_second, spread } = self.gemm_rate(load, shape, evidence)?;
        let sides = LogSides::of(shape);
        if self.gemms_of(load).all(|gemm| gemm.sides.thinness_apart(sides) > UNLIKE) {
            evidence.warn(Caveat::UnlikeGemms(load.kernel, load.dtype));
        }
        let floor = self.memory(bytes, evidence).likely;
        Ok(Estimate::new((shape.flops() / flops_per_second).max(floor), spread))
    }

    fn gemms_of(&self, Load { kernel, dtype, .. }: Load) -> impl Iterator<Item = &MeasuredGemm<'a>> {
        self.gemms.iter().filter(move |gemm| gemm.case.kernel == kernel && gemm.case.dtype == dtype)
    }

    fn gemm_rate(&self, load: Load, shape: Shape, evidence: &Evidence) -> Result<GemmRate> {
        let Load { kernel, dtype, regime, width, duty } = load;
        let sides = LogSides::of(shape);
        let nearest = |regime: Regime| {
            let distance =
                |gemm: &MeasuredGemm| (gemm.case.regime != regime, gemm.sides.squared_distance(sides));
            let gemm = self
                .gemms_of(load)
                .reduce(|best, next| if distance(next) < distance(best) { next } else { best });
            gemm.inspect(|gemm| evidence.cite(gemm.record))
        };
        let Some(measured) = nearest(regime) else {
            skip!(
                "the report has no {dtype} GEMM on {kernel}: merge in a run of `tpbench gemm --kernel {kernel} --dtype {dtype}`"
            );
        };
        let mut rate = measured.rate_of_slowest(width);
        if self.device.kind == DeviceKind::Cuda && regime == Regime::Sustained && duty < 1.0 {
            // The power cap holds the mean power, which grows with the cube of the clock. A burst is not capped.
            let uncapped = nearest(Regime::Burst).map_or(rate, |burst| burst.rate_of_slowest(width));
            rate = (rate / duty.cbrt()).min(uncapped).max(rate);
        }
        let noise = if self.device.kind == DeviceKind::Cuda { 0.03 } else { 0.15 };
        let spread = noise
            + 0.01 * measured.sides.squared_distance(sides).sqrt()
            + 0.1 * measured.sides.thinness_apart(sides);
        Ok(GemmRate { flops_per_second: rate, spread })
    }

    /// The highest rate of any GEMM in `dtype`, or zero.
    pub fn fastest_gemm(&self, dtype: Dtype) -> f64 {
        let alike = self.gemms.iter().filter(|gemm| gemm.case.dtype == dtype);
        alike.map(|gemm| gemm.flops_per_second).fold(0.0, f64::max)
    }

    /// The seconds of one pass of attention.
    pub fn attention(
        &self,
        load: Load,
        shape: AttentionShape,
        phase: Phase,
        evidence: &Evidence,
    ) -> Result<Estimate> {
        let large_gemm = |load: Load| self.gemm_rate(load, Shape::square(LARGE_GEMM), evidence);
        let effort = |shape: AttentionShape| effort(shape, phase, self.device);
        let distance = |pass: &MeasuredPass| (pass.regime != load.regime, pass.spread(shape));
        let dtype = load.dtype.wide(self.device.kind);
        let alike = self.attention.iter().filter(|pass| pass.dtype == dtype && pass.phase == phase);
        let now = large_gemm(load)?;
        let Some(measured) =
            alike.reduce(|best, next| if distance(next) < distance(best) { next } else { best })
        else {
            evidence.warn(Caveat::AssumedAttention(dtype));
            let now = large_gemm(Load { dtype, ..load })?;
            let usual = usual_shape();
            let flops = if phase == Phase::Forward { usual.forward_flops() } else { usual.backward_flops() };
            let seconds = flops / (ASSUMED_ATTENTION * now.flops_per_second) * effort(shape) / effort(usual);
            return Ok(Estimate::new(seconds, now.spread + 0.25));
        };
        evidence.cite(measured.record);
        let then = large_gemm(Load { regime: measured.regime, width: 1, duty: 1.0, ..load })?;
        let seconds = measured.seconds * effort(shape) / effort(measured.shape);
        Ok(Estimate::new(
            seconds * then.flops_per_second / now.flops_per_second,
            now.spread + measured.spread(shape),
        ))
    }

    /// The seconds that the device's memory needs for `bytes`, or zero where its rate is not known.
    pub fn memory(&self, bytes: f64, evidence: &Evidence) -> Estimate {
        let measured = self.stream.inspect(|record| evidence.cite(record)).and_then(Record::rate);
        Estimate::new(
            measured.or(self.device.peak_bytes_per_second).map_or(0.0, |rate| bytes / rate),
            COPY_SPREAD,
        )
    }

    /// The seconds of sending `bytes` to an emulated peer while as many come back.
    ///
    /// The rate is the largest copy's. A step's buffers outgrow the host's caches even if each of its copies is small.
    pub fn emulated_copies(&self, bytes: f64, evidence: &Evidence) -> Result<Estimate> {
        let largest =
            self.copies.iter().max_by_key(|(_, case)| (case.engine == Engine::CopyEngine, case.bytes));
        let measured = largest.and_then(|(record, case)| Some((record, case.bytes as f64, record.rate()?)));
        let Some((record, measured_bytes, rate)) =
            measured.filter(|&(_, bytes, rate)| bytes > 0.0 && rate > 0.0)
        else {
            let test = emulated_path(self.device.kind);
            skip!("the report has no copy to emulate with: merge in a run of `tpbench copy --test {test}`");
        };
        evidence.cite(record);
        let measured = 2.0 * measured_bytes / rate;
        let startup = if self.device.kind == DeviceKind::Cuda { COPY_STARTUP.min(measured) } else { 0.0 };
        Ok(Estimate::new(startup + (measured - startup) * bytes / measured_bytes, COPY_SPREAD))
    }
}
