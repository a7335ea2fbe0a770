//! The third reference: a part's own earlier times, in merged runs or in a history.

use std::{collections::HashMap, f64::consts::SQRT_2};

use itertools::Itertools;

use super::{
    Check, Repeats, Table,
    noise::{self, DEVIATIONS, robust_deviation},
};
use crate::{report::Grade, statistics::lower_median, types::named_enum};

/// With fewer runs, their own scatter does not show the noise.
const FEWEST_FOR_NOISE: usize = 4;
/// With fewer runs, a trend cannot be told from noise.
const FEWEST_FOR_DRIFT: usize = 6;
/// In a drift, the last third of the runs lies this many standard deviations from the first.
const DRIFT_DEVIATIONS: f64 = 4.5;
/// A level is the median of up to this many runs that agree.
const LEVEL_RUNS: usize = 5;
/// This many faster runs in a row, as after a repair, become the new baseline.
const FASTER_RUNS: usize = 3;

named_enum! {
    /// The shape of a history, from the gravest to the mildest.
    Pattern {
        /// It became slower at once, and has stayed so
        Step = "step",
        /// It was slow in several runs
        Repeated = "repeated",
        /// It has become slower bit by bit
        Drift = "drift",
        /// It was slow in one run
        Once = "once",
        Steady = "steady",
    }
}

/// What a part's times have done from run to run. Times are logarithms.
pub struct Trend {
    pub pattern: Pattern,
    /// The level that its latest run is held to.
    pub baseline: f64,
    /// How far above the baseline it is after a step or a drift, and otherwise in its worst run.
    pub excess: f64,
    /// The places of the slow runs. For a step, those since the step.
    pub slow: Vec<usize>,
    /// Whether its latest run is affected.
    pub is_current: bool,
}

/// The runs from the first of `times` on that agree with it.
fn agreeing(times: &[f64], limit: f64) -> impl Iterator<Item = f64> {
    times.iter().copied().take(LEVEL_RUNS).take_while(move |time| (time - times[0]).abs() <= limit)
}

/// The level that each run is held to: the earliest stable one, until a faster one proves as stable.
fn baselines(times: &[f64], limit: f64) -> Vec<f64> {
    let stable = (0..times.len()).find(|&start| agreeing(&times[start..], limit).count() > 1);
    let fastest_before = |end: usize| times[..end].iter().copied().fold(f64::INFINITY, f64::min);
    let mut baseline = match stable {
        Some(start) => {
            let level = lower_median(agreeing(&times[start..], limit));
            // Noise only adds time, so even a lone run counts if it is far ahead.
            if fastest_before(start) < level - 2.0 * limit { fastest_before(start) } else { level }
        }
        None => fastest_before(times.len() - 1),
    };
    let mut baselines = Vec::new();
    for start in 0..times.len() {
        let next = times.get(start..start + FASTER_RUNS);
        if next.is_some_and(|next| next.iter().all(|&time| time < baseline - limit)) {
            baseline = lower_median(agreeing(&times[start..], limit));
        }
        baselines.push(baseline);
    }
    baselines
}

impl Trend {
    /// There must be at least two times, the oldest first. `least_noise` is the standard deviation that other parts show.
    pub fn of(times: &[f64], tolerance: f64, least_noise: f64) -> Self {
        let count = times.len();
        // A trend widens the scatter of the times, and single bad runs that of the steps, so the smaller is the noise.
        let steps = times.iter().tuple_windows().map(|(before, after)| after - before).collect_vec();
        let scatter = (robust_deviation(&steps) / SQRT_2).min(robust_deviation(times));
        let noise = if count < FEWEST_FOR_NOISE { least_noise } else { scatter.max(least_noise) };
        let limit = tolerance.max(DEVIATIONS * noise);
        let baselines = baselines(times, limit);
        let baseline = baselines[count - 1];
        let excess = |run: usize| times[run] - baselines[run];
        let slow = (0..count).filter(|&run| excess(run) > limit).collect_vec();

        let since = (0..count).rfind(|run| !slow.contains(run)).map_or(0, |normal| normal + 1);
        if since > 0 && count - since > 1 {
            let pattern = if steps[since - 1] > limit / 2.0 { Pattern::Step } else { Pattern::Drift };
            let recent = lower_median((since..count).rev().take(LEVEL_RUNS).map(excess));
            return Self {
                pattern,
                baseline,
                excess: recent,
                slow: (since..count).collect(),
                is_current: true,
            };
        }
        let third = (count / 3).max(1);
        let change = lower_median(times[count - third..].iter().copied())
            - lower_median(times[..third].iter().copied());
        let drift = change * (count - 1) as f64 / (count - third) as f64;
        // The median of normal noise is 1.25 times as uncertain as its mean.
        let uncertainty = 1.25 * noise * (2.0 / third as f64).sqrt();
        let is_drift =
            count >= FEWEST_FOR_DRIFT && drift > tolerance / 2.0 && change > DRIFT_DEVIATIONS * uncertainty;
        if is_drift && excess(count - 1) > tolerance / 4.0 {
            return Self {
                pattern: Pattern::Drift,
                baseline,
                excess: drift,
                slow: Vec::new(),
                is_current: true,
            };
        }
        let pattern = match slow.len() {
            0 => Pattern::Steady,
            1 => Pattern::Once,
            _ => Pattern::Repeated,
        };
        Self {
            pattern,
            baseline,
            excess: (0..count).map(excess).fold(0.0, f64::max),
            slow,
            is_current: since < count,
        }
    }

    /// Whether it is slow on and off, and has not been well for over twice as long as between two slow runs.
    fn keeps_returning(&self, runs: usize) -> bool {
        let longest_pause = self.slow.iter().tuple_windows().map(|(before, after)| after - before - 1).max();
        let well_for = self.slow.last().map(|last| runs - 1 - last);
        longest_pause > Some(0) && well_for <= longest_pause.map(|pause| 2 * pause)
    }
}

/// Holds the rows of a merged report to their times in its earlier runs.
pub fn compare(table: &mut Table) {
    let ranks = table.ranks;
    for case in table.cases.iter_mut().filter(|case| !case.record.earlier.is_empty()) {
        let record = case.record;
        let earlier: HashMap<&[usize], &[f64]> =
            record.earlier.iter().map(|own| (&own.ranks[..], &own.seconds[..])).collect();
        let limit = case
            .tolerance
            .max(record.seconds.map_or(0.0, |whole| noise::of_samples(record.device, whole.into())));
        for row in case
            .rows
            .iter_mut()
            .filter(|row| row.is_evidence && noise::should_be_steady(record.device, row.part))
        {
            let Some(before) = earlier.get(&row.ranks[..]).filter(|before| !before.is_empty()) else {
                continue;
            };
            let times = before.iter().chain([&row.times.median]).map(|time| time.ln()).collect_vec();
            let trend = Trend::of(&times, limit, 0.0);
            let mut check = Check::normal(trend.baseline.exp(), times[before.len()] - trend.baseline, limit);
            if trend.pattern == Pattern::Step || (trend.pattern == Pattern::Drift && !trend.slow.is_empty()) {
                check = Check { grade: Grade::FAULT, repeats: Repeats::Confirmed, ..check };
            } else if trend.keeps_returning(times.len()) {
                check = Check {
                    grade: Grade::FAULT,
                    repeats: Repeats::Confirmed,
                    unsteady: Some(trend.excess),
                    ..check
                };
            } else if trend.is_current && !trend.slow.is_empty() {
                check.grade = Grade::HINT;
            }
            row.past = Some(check);
        }
        // What happens to most hosts at once is no one host's fault.
        let hosts = |slow_only: bool| {
            let rows =
                case.rows.iter().filter(|row| row.past.is_some_and(|check| !slow_only || check.is_slow()));
            rows.flat_map(|row| &row.ranks).map(|&rank| ranks[rank].node()).unique().count()
        };
        if hosts(false) > 2 && 2 * hosts(true) > hosts(false) {
            for check in case.rows.iter_mut().filter_map(|row| row.past.as_mut()) {
                check.grade = if check.grade == Grade::FAULT { Grade::ADVICE } else { Grade::NOTE };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Pattern::*, *};

    /// Each pair is a number of runs and their time.
    fn trend(stretches: &[(usize, f64)]) -> (Pattern, bool) {
        let times = stretches.iter().flat_map(|&(runs, time)| vec![f64::ln(time); runs]).collect_vec();
        let trend = Trend::of(&times, 1.1_f64.ln(), 0.0);
        (trend.pattern, trend.is_current)
    }

    #[test]
    fn a_step_stays_a_step_however_long_the_history() {
        for (before, after) in [(1, 2), (2, 300), (4, 26), (300, 2)] {
            assert_eq!(trend(&[(before, 1.0), (after, 1.3)]), (Step, true), "{before} and {after}");
        }
    }

    #[test]
    fn a_healed_fault_is_past_and_a_new_one_is_current() {
        assert_eq!(trend(&[(3, 1.0), (2, 1.3), (25, 1.0)]), (Repeated, false));
        assert_eq!(trend(&[(3, 1.0), (20, 1.3), (1, 1.0)]), (Repeated, false));
        assert_eq!(trend(&[(3, 1.0), (2, 1.3), (25, 1.0), (1, 1.3)]), (Repeated, true));
        assert_eq!(trend(&[(9, 1.3), (9, 1.0)]), (Steady, false));
        assert_eq!(trend(&[(9, 1.3), (3, 1.0), (9, 1.3)]), (Step, true));
    }

    #[test]
    fn one_odd_first_run_is_not_the_baseline() {
        assert_eq!(trend(&[(1, 0.88), (9, 1.0)]), (Steady, false));
        assert_eq!(trend(&[(1, 1.3), (5, 1.0), (2, 1.3)]), (Step, true));
    }
}
