//! Whether two times differ by more than noise.
//!
//! A GPU's samples show its noise. A CPU's do not: other programs slow it for longer than a case lasts, and a message
//! through the cache depends on which cores the ranks got. One CPU case must therefore change far more, unless most
//! of the others agree with it.

use itertools::Itertools;

use super::{Change, by_name};
use crate::{
    report::{Label, Record, Report, Spread, case::Judged},
    statistics::lower_median,
    types::DeviceKind,
    verdict::speed::noise::{DEVIATIONS, NOISY_CPU, needs_cores, of_samples, robust_deviation},
};

/// With this much noise in a typical case, the machine is busy and can stall any one case for all its samples.
const BUSY: f64 = std::f64::consts::LN_2;
/// On a machine that is not busy, a CPU case that takes this many times as long has changed.
const SURE_FACTOR: f64 = 2.0;
/// The factor for arrays and messages inside the cache. Their rate halves when a neighbour takes that cache.
const SURE_FACTOR_IN_CACHE: f64 = 4.0;

/// The times of one case, or of one GPU or link in it, in both reports.
#[derive(Clone, Copy)]
pub struct Timing<'a> {
    /// The new result.
    pub record: &'a Record,
    pub old: Spread,
    pub new: Spread,
    /// The tolerance or, if that is more, the two runs' own spread, as a fraction.
    pub margin: f64,
    pub tolerance: f64,
    /// Whether a profiler slowed either run, or ranks waited for cores in both.
    pub is_disturbed: bool,
}

/// Half of the range that the samples span, as a fraction.
fn half_range(times: Spread) -> f64 {
    (times.p95 - times.min) / (2.0 * times.median)
}

impl<'a> Timing<'a> {
    pub fn of_medians(old: &Record, record: &'a Record, tolerance: f64) -> Option<Self> {
        let both_shared_cores = [old, record].iter().all(|run| run.labels.contains(&Label::Oversubscribed));
        let is_disturbed =
            old.is_profiled() || record.is_profiled() || (both_shared_cores && needs_cores(record));
        let old = old.seconds?.into();
        let new = record.seconds?.into();
        let margin = tolerance.max(half_range(old) + half_range(new));
        Some(Self { record, old, new, margin, tolerance, is_disturbed })
    }

    /// One GPU or link of this case. Where its own spread is unknown, the median's stands in.
    pub fn of_part(&self, old: Spread, new: Spread) -> Self {
        let filled = |own: Spread, median: Spread| {
            let scale = own.median / median.median;
            if own.min < own.p95 {
                own
            } else {
                Spread { min: scale * median.min, p95: scale * median.p95, ..own }
            }
        };
        let old = filled(old, self.old);
        let new = filled(new, self.new);
        Self { old, new, margin: self.tolerance.max(half_range(old) + half_range(new)), ..*self }
    }

    pub fn ratio(&self) -> f64 {
        self.new.median / self.old.median
    }

    /// The logarithm of the slowdown that both the medians and the best samples show.
    fn least_slowdown(&self) -> f64 {
        self.ratio().min(self.new.min / self.old.min).ln()
    }

    fn on_cpu(&self) -> bool {
        self.record.device == DeviceKind::Cpu
    }

    fn is_cpu_alone(&self) -> bool {
        self.on_cpu()
            && self.record.judged() == Judged::Ranks
            && !self.record.is_reused()
            && !self.is_disturbed
    }
}

/// How much the CPU cases of two reports vary, as logarithms.
pub struct CpuNoise {
    /// Among the samples of a typical case.
    within_runs: f64,
    /// Among the changes of the cases.
    between_runs: f64,
}

impl CpuNoise {
    pub fn of(old: &Report, new: &Report) -> Self {
        let before = by_name(old);
        let timings = new
            .results
            .iter()
            .filter_map(|record| Timing::of_medians(before.get(&record.name)?, record, 0.0));
        let timings = timings.filter(Timing::on_cpu).collect_vec();
        let noise = |timing: &Timing| {
            of_samples(DeviceKind::Cpu, timing.old).max(of_samples(DeviceKind::Cpu, timing.new))
        };
        let changes = timings.iter().map(|timing| timing.ratio().ln()).collect_vec();
        Self {
            within_runs: lower_median(timings.iter().map(noise)),
            between_runs: if changes.len() > 4 { robust_deviation(&changes) } else { 0.0 },
        }
    }

    /// The slowdown that most cases must show.
    fn shared_limit(&self, timing: &Timing) -> f64 {
        (3.0 * self.within_runs).min(NOISY_CPU).max(timing.tolerance.ln_1p())
    }

    /// Whether most of several CPU cases without communication are slower.
    pub fn is_slower_throughout<'a>(&self, timings: impl Iterator<Item = Timing<'a>>) -> bool {
        let alone = timings.filter(Timing::is_cpu_alone).collect_vec();
        let slower =
            alone.iter().filter(|timing| timing.least_slowdown() > self.shared_limit(timing)).count();
        alone.len() > 2 && 3 * slower > 2 * alone.len()
    }

    pub fn change(&self, timing: &Timing, is_slower_throughout: bool) -> Change {
        if is_slower_throughout
            && timing.is_cpu_alone()
            && timing.least_slowdown() > self.shared_limit(timing)
        {
            return Change::Slower;
        }
        let reversed = Timing { old: timing.new, new: timing.old, ..*timing };
        for (timing, change) in [(timing, Change::Slower), (&reversed, Change::Faster)] {
            if timing.ratio() > 1.0 + timing.margin {
                let is_sure = !timing.is_disturbed && (!timing.on_cpu() || self.stands_alone(timing));
                return if is_sure { change } else { Change::Noisy };
            }
        }
        Change::Same
    }

    /// Whether one CPU case is slower beyond doubt.
    fn stands_alone(&self, timing: &Timing) -> bool {
        let Timing { record, old, new, .. } = timing;
        let only_moves_data = record.metrics.flops_per_second.is_none();
        let limit = if only_moves_data && record.labels.contains(&Label::CacheResident) {
            SURE_FACTOR_IN_CACHE.ln()
        } else {
            (4.0 * self.within_runs).max(DEVIATIONS * self.between_runs).min(SURE_FACTOR.ln())
        };
        self.within_runs < BUSY && timing.least_slowdown() > limit && new.min > old.p95
    }
}
