//! What GEMMs and copies cost on one device, from the nearest measurement in a report.

use anyhow::Result;
use itertools::Itertools;

use super::estimate::{Caveat, Estimate, Evidence, doublings};
use crate::{
    error::skip,
    layer::LayerRun,
    math::sorted,
    report::{
        Case, DeviceInfo, Label, Record, Report, Status,
        case::{CopyCase, GemmCase, LayerCase, StreamCase},
    },
    types::{CopyTest, DeviceKind, Engine, Layout, Memory, Regime, Shape, StreamTest},
};

/// From this shortest side on, a GEMM is about as fast as any larger one.
const THICK: f64 = 1024.0;
/// A GEMM whose shortest side is further than this many doublings from every measured one gets a warning.
const UNLIKE: f64 = 2.0;
/// The spread of copies and of memory-bound kernels, as in `Estimate::new`.
const COPY_SPREAD: f64 = 0.1;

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
        let LayerCase { kernel, dtype, regime, tokens, hidden, ffn, heads: None, .. } = *record.case.of()?
        else {
            // A block's rate includes its attention and its norms.
            return None;
        };
        let shape = Shape::new(tokens, ffn.div_ceil(record.rank_count.max(1)), hidden);
        let alone = rate * record.seconds?.median / record.metrics.compute_only_seconds?;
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
            gemms: on_device.filter_map(MeasuredGemm::of).collect(),
            stream: streams
                .reduce(|best, next| if next.0 > best.0 { next } else { best })
                .map(|(_, record)| record),
            copies: copies.filter(|(_, case)| case.test == emulated_path(device.kind)).collect_vec(),
        }
    }

    /// The seconds of one of a run's GEMMs that moves `bytes` of memory. Compute runs for the share `duty` of the step.
    pub fn gemm(
        &self,
        run: &LayerRun,
        shape: Shape,
        bytes: f64,
        duty: f64,
        evidence: &Evidence,
    ) -> Result<Estimate> {
        let LayerRun { kernel, regime, width, .. } = *run;
        let dtype = run.layer.dtype;
        let sides = LogSides::of(shape);
        let alike = self.gemms.iter().filter(|gemm| gemm.case.kernel == kernel && gemm.case.dtype == dtype);
        let nearest = |regime: Regime| {
            let distance =
                |gemm: &MeasuredGemm| (gemm.case.regime != regime, gemm.sides.squared_distance(sides));
            let gemm =
                alike.clone().reduce(|best, next| if distance(next) < distance(best) { next } else { best });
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
        if alike.clone().all(|gemm| gemm.sides.thinness_apart(sides) > UNLIKE) {
            evidence.warn(Caveat::UnlikeGemms(kernel, dtype));
        }
        let noise = if self.device.kind == DeviceKind::Cuda { 0.03 } else { 0.15 };
        let spread = noise
            + 0.01 * measured.sides.squared_distance(sides).sqrt()
            + 0.1 * measured.sides.thinness_apart(sides);
        let floor = self.memory(bytes, evidence).likely;
        Ok(Estimate::new((shape.flops() / rate).max(floor), spread))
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
    pub fn emulated_copies(&self, bytes: f64, evidence: &Evidence) -> Result<Estimate> {
        let distance =
            |case: &CopyCase| (case.engine != Engine::CopyEngine, doublings(case.bytes as f64, bytes));
        let nearest = self
            .copies
            .iter()
            .reduce(|best, next| if distance(&next.1) < distance(&best.1) { next } else { best });
        let rate = nearest.inspect(|(record, _)| evidence.cite(record)).and_then(|(record, _)| record.rate());
        let Some(rate) = rate.filter(|&rate| rate > 0.0) else {
            let test = emulated_path(self.device.kind);
            skip!("the report has no copy to emulate with: merge in a run of `tpbench copy --test {test}`");
        };
        Ok(Estimate::new(2.0 * bytes / rate, COPY_SPREAD))
    }
}
