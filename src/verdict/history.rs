//! Each GPU's and link's times over many runs: a drift, a step, one bad run, or a fault that keeps coming back.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use super::{
    speed::{middle, robust_deviation, sample_noise},
    tracked::{Hardware, tracked},
};
use crate::{
    report::{FindingCode, Label, Report},
    types::{DeviceKind, named_enum},
};

/// With fewer runs, a trend cannot be told from noise.
const FEWEST_FOR_DRIFT: usize = 6;
/// A bad run lies this many standard deviations from the usual time.
const BAD_DEVIATIONS: f64 = 6.0;
/// In a drift, the last third of the runs lies this many standard deviations from the first.
const DRIFT_DEVIATIONS: f64 = 4.5;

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

/// One GPU's, CPU rank's or link's time in one run.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Point {
    pub started: Timestamp,
    pub seconds: f64,
}

/// The history of one piece of hardware, in the case that shows the most.
#[derive(Debug, Serialize)]
pub struct Track {
    pub hardware: String,
    pub case: String,
    pub pattern: Pattern,
    /// How much longer it takes at its worst or, in a drift, at the end, as a fraction.
    pub change: f64,
    /// When the runs in which it was slow started.
    pub slow_runs: Vec<Timestamp>,
    pub points: Vec<Point>,
}

/// A host that was faulty or unchecked in some runs.
#[derive(Debug, Default, Serialize)]
pub struct Offender {
    pub host: String,
    /// The runs that it was in.
    pub runs: usize,
    pub listed_runs: Vec<Timestamp>,
    pub codes: BTreeSet<FindingCode>,
    #[serde(skip)]
    latest: Option<Timestamp>,
}

#[derive(Debug, Serialize)]
pub struct History {
    /// Whether anything is worse in more than one past run, or in its latest.
    pub regressed: bool,
    pub runs: Vec<Timestamp>,
    pub hardware: Vec<Track>,
    pub hosts: Vec<Offender>,
}

/// Takes judged reports one at a time, in any order, so that they need not all fit in memory.
pub struct Collector {
    tolerance: f64,
    runs: Vec<Timestamp>,
    cases: Vec<String>,
    series: HashMap<Hardware, HashMap<usize, Series>>,
    hosts: BTreeMap<String, Offender>,
}

struct Series {
    name: String,
    /// The logarithm of the tolerance.
    tolerance: f64,
    points: Vec<Point>,
}

impl Collector {
    pub fn new(tolerance: f64) -> Self {
        Self {
            tolerance,
            runs: Vec::new(),
            cases: Vec::new(),
            series: HashMap::new(),
            hosts: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, report: &Report) {
        let started = report.run.started;
        self.runs.push(started);
        for case in tracked(report, self.tolerance) {
            let record = case.record;
            let known = self.cases.iter().position(|name| *name == record.name);
            let index = known.unwrap_or(self.cases.len());
            self.cases.extend(known.is_none().then(|| record.name.clone()));
            // On a CPU the best sample is the steadiest, and one in the cache depends on where the threads land.
            let on_cpu = record.device == DeviceKind::Cpu;
            let is_fickle = on_cpu && record.labels.contains(&Label::CacheResident);
            let tolerance =
                if is_fickle { case.tolerance.max(std::f64::consts::LN_2) } else { case.tolerance };
            for part in case.parts {
                let series = self.series.entry(part.hardware).or_default().entry(index);
                let series = series.or_insert(Series { name: part.name, tolerance, points: Vec::new() });
                if on_cpu {
                    series.tolerance = series.tolerance.max(sample_noise(record.device, part.times));
                }
                series.points.push(Point {
                    started,
                    seconds: if on_cpu { part.times.min } else { part.times.median },
                });
            }
        }
        for verdict in &report.hosts {
            let host = self.hosts.entry(verdict.node().to_owned()).or_default();
            host.runs += 1;
            host.latest = host.latest.max(Some(started));
            if verdict.status.is_listed() {
                host.listed_runs.push(started);
                host.codes.extend(&verdict.codes);
            }
        }
    }

    pub fn finish(self) -> History {
        let Self { mut runs, cases, series, hosts, .. } = self;
        runs.sort();
        let gravest_first = |a: &Track, b: &Track| {
            let by_name = (&a.hardware, &a.case).cmp(&(&b.hardware, &b.case));
            a.pattern.cmp(&b.pattern).then(b.change.total_cmp(&a.change)).then(by_name)
        };
        let gravest = |by_case: HashMap<usize, Series>| {
            let repeated = by_case.into_iter().filter(|(_, series)| series.points.len() > 1);
            repeated.map(|(case, series)| series.track(&cases[case])).min_by(gravest_first)
        };
        let hardware = series.into_values().filter_map(gravest).sorted_by(gravest_first).collect_vec();
        let hosts = (hosts.into_iter().filter(|(_, host)| !host.listed_runs.is_empty()))
            .map(|(host, own)| Offender {
                host,
                listed_runs: own.listed_runs.into_iter().sorted().collect(),
                ..own
            })
            .sorted_by_key(|host| std::cmp::Reverse(host.listed_runs.len()))
            .collect_vec();
        let is_worse = |track: &Track| {
            track.pattern < Pattern::Once
                || track.slow_runs.last() == track.points.last().map(|point| &point.started)
        };
        let is_offending =
            |host: &Offender| host.listed_runs.len() > 1 || host.listed_runs.last() == host.latest.as_ref();
        History {
            regressed: hardware.iter().any(is_worse) || hosts.iter().any(is_offending),
            runs,
            hardware,
            hosts,
        }
    }
}

impl Series {
    fn track(mut self, case: &str) -> Track {
        self.points.sort_by_key(|point| point.started);
        let times = self.points.iter().map(|point| point.seconds.ln()).collect_vec();
        let Shape { pattern, excess, slow } = Shape::of(&times, self.tolerance);
        let slow_runs = slow.into_iter().map(|index| self.points[index].started).collect();
        Track {
            hardware: self.name,
            case: case.to_owned(),
            pattern,
            change: excess.exp_m1(),
            slow_runs,
            points: self.points,
        }
    }
}

struct Shape {
    pattern: Pattern,
    /// As a logarithm.
    excess: f64,
    /// The places of the slow runs.
    slow: Vec<usize>,
}

impl Shape {
    /// `times` and `tolerance` are logarithms, and there are at least two times.
    fn of(times: &[f64], tolerance: f64) -> Self {
        let count = times.len();
        // Steps from run to run hide a trend, and deviations from the median hide bad runs, so the smaller is the noise.
        let steps = times.iter().tuple_windows().map(|(before, after)| after - before).collect_vec();
        let noise = (robust_deviation(&steps) / std::f64::consts::SQRT_2).min(robust_deviation(times));
        let limit = tolerance.max(BAD_DEVIATIONS * noise);
        let third = (count / 3).max(1);
        let early = middle(times[..third].iter().copied());
        let late = middle(times[count - third..].iter().copied());
        let over = |usual: f64| (0..count).filter(|&index| times[index] - usual > limit).collect_vec();

        let since_start = over(early);
        if let Some(&first) = since_start.first()
            && first > 0
            && since_start.len() > 1
            && since_start.len() == count - first
            && steps[first - 1] > limit
        {
            return Self {
                pattern: Pattern::Step,
                excess: middle(times[first..].iter().copied()) - early,
                slow: since_start,
            };
        }
        let drift = (late - early) * (count - 1) as f64 / (count - third) as f64;
        // The median of normal noise is 1.25 times as uncertain as its mean.
        let uncertainty = 1.25 * noise * (2.0 / third as f64).sqrt();
        if count >= FEWEST_FOR_DRIFT
            && drift > tolerance / 2.0
            && late - early > DRIFT_DEVIATIONS * uncertainty
        {
            return Self { pattern: Pattern::Drift, excess: drift, slow: Vec::new() };
        }
        let usual = middle(times.iter().copied());
        let slow = over(usual);
        let pattern = match slow.len() {
            0 => Pattern::Steady,
            1 => Pattern::Once,
            _ => Pattern::Repeated,
        };
        Self { pattern, excess: times.iter().copied().fold(usual, f64::max) - usual, slow }
    }
}
