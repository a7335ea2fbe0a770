//! Each part's times over many runs, and each host's status: what is wrong now, and what was.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    f64::consts::LN_2,
    hash::Hash,
};

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

pub use super::speed::past::Pattern;
use super::{
    compare::{Difference, Settings, differences, software},
    identity::{self, Identity, Seat, absent_hosts, identities},
    speed::{Table, noise, past::Trend},
};
use crate::{
    error::Exit,
    report::{FindingCode, Label, Outcome, Part, Report, Roster},
    statistics::lower_median,
    types::DeviceKind,
};

/// One part's time in one run.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Point {
    pub started: Timestamp,
    pub seconds: f64,
}

/// The history of one GPU, CPU rank, link or group, in the case that shows the most.
#[derive(Debug, Serialize)]
pub struct Track {
    pub hardware: String,
    pub case: String,
    pub pattern: Pattern,
    /// Whether it is slow in its latest run, and is still in its host.
    pub current: bool,
    /// The time that it is held to.
    pub baseline_seconds: f64,
    /// How much longer it takes since a step, at the end of a drift, or else at its worst, as a fraction.
    pub change: f64,
    /// When the runs in which it was slow started.
    pub slow_runs: Vec<Timestamp>,
    /// Whether one of the history's `fleet_changes` stands for it.
    pub fleet_wide: bool,
    pub points: Vec<Point>,
    /// As in `GPUs`.
    #[serde(skip)]
    sort: &'static str,
}

/// A change in most of the fleet at once, which is unlikely to be the hardware's.
#[derive(Debug, Serialize)]
pub struct FleetChange {
    /// As in `all 16 GPUs, 5 of 6 links`.
    pub hardware: String,
    /// The median of their changes.
    pub change: f64,
    /// The first run that shows it. A drift has none.
    pub since: Option<Timestamp>,
    pub current: bool,
    /// The software and settings that changed in that run.
    pub differences: Vec<Difference>,
    /// The place in the history's `hardware` of one track that shows it.
    pub example: usize,
}

/// A host that was faulty or unchecked in some runs.
#[derive(Debug, Default, Serialize)]
pub struct Offender {
    pub host: String,
    /// The runs that it was in.
    pub runs: usize,
    pub listed_runs: Vec<Timestamp>,
    /// Whether its latest run lists it.
    pub current: bool,
    pub codes: BTreeSet<FindingCode>,
    #[serde(skip)]
    latest: Option<Timestamp>,
}

#[derive(Debug, Serialize)]
pub struct History {
    /// Whether anything is wrong in the latest run.
    pub regressed: bool,
    pub runs: Vec<Timestamp>,
    pub latest_outcome: Option<Outcome>,
    /// The files that cannot be read, and may be of a later run than all others.
    pub unreadable: Vec<String>,
    /// Hosts that earlier runs had, and the latest lacks.
    pub absent_hosts: BTreeSet<String>,
    pub fleet_changes: Vec<FleetChange>,
    pub hardware: Vec<Track>,
    pub hosts: Vec<Offender>,
}

/// Takes judged reports one at a time, in any order, so that they need not all fit in memory.
#[derive(Default)]
pub struct Collector {
    runs: Vec<Run>,
    /// The runs in those reports, by `identity::runs`, with when they started.
    counted: HashMap<(String, Option<String>), HashSet<Timestamp>>,
    /// A number for each GPU or CPU rank, and for each case.
    devices: HashMap<Identity, usize>,
    cases: HashMap<String, usize>,
    /// The device that each seat has had last.
    seats: HashMap<Seat, (Timestamp, usize)>,
    /// By a row's devices and its case.
    series: HashMap<Vec<usize>, HashMap<usize, Series>>,
    hosts: BTreeMap<String, Offender>,
}

struct Run {
    started: Timestamp,
    outcome: Outcome,
    hosts: BTreeSet<String>,
    roster: Roster,
    software: Settings,
}

struct Series {
    name: String,
    sort: &'static str,
    spans_hosts: bool,
    /// As logarithms: how far its times may differ, and what the scatter of its samples could explain.
    tolerance: f64,
    noise: f64,
    /// The oldest first.
    points: Vec<Point>,
}

fn number<Key: Eq + Hash>(numbers: &mut HashMap<Key, usize>, key: Key) -> usize {
    let next = numbers.len();
    *numbers.entry(key).or_insert(next)
}

impl Collector {
    /// Whether a report is a copy of one that has been added, or is merged from one. Add merged files last.
    fn has_counted(&self, report: &Report) -> bool {
        let is_copy =
            |started: &HashSet<Timestamp>| report.merged.is_some() || started.contains(&report.run.started);
        identity::runs(report).iter().any(|run| self.counted.get(run).is_some_and(is_copy))
    }

    /// Returns whether it counts.
    pub fn add(&mut self, report: &Report) -> bool {
        if self.has_counted(report) {
            return false;
        }
        let started = report.run.started;
        for run in identity::runs(report) {
            self.counted.entry(run).or_default().insert(started);
        }
        self.add_times(report);
        for verdict in &report.hosts {
            let host = self.hosts.entry(verdict.node().to_owned()).or_default();
            host.runs += 1;
            host.latest = host.latest.max(Some(started));
            if verdict.status.is_listed() {
                host.listed_runs.push(started);
                host.codes.extend(&verdict.codes);
            }
        }
        self.runs.push(Run {
            started,
            outcome: report.run.outcome,
            hosts: report.hosts.iter().map(|host| host.node().to_owned()).collect(),
            roster: report.roster.clone(),
            software: software(report),
        });
        true
    }

    fn add_times(&mut self, report: &Report) {
        let started = report.run.started;
        let mut devices = Vec::new();
        for identity in identities(&report.ranks) {
            let device = number(&mut self.devices, identity.clone());
            let holder = self.seats.entry(identity.seat).or_insert((started, device));
            *holder = (started, device).max(*holder);
            devices.push(device);
        }
        for case in Table::of(report).cases {
            let record = case.record;
            let index = number(&mut self.cases, record.name.clone());
            let on_cpu = record.device == DeviceKind::Cpu;
            // A time in the CPU's cache depends on where the threads land.
            let in_cpu_cache = on_cpu && record.labels.contains(&Label::CacheResident);
            for row in case.rows.iter().filter(|row| row.is_evidence) {
                // With no peers beside it to show the noise, a median may lie anywhere among the samples of another run.
                let noise = noise::of_samples(record.device, row.times).max(noise::range(row.times));
                let of_row =
                    self.series.entry(row.ranks.iter().map(|&rank| devices[rank]).collect()).or_default();
                let series = of_row.entry(index).or_insert_with(|| Series {
                    name: identity::name(&report.ranks, row.part, &row.ranks),
                    sort: match row.part {
                        Part::Group => "groups",
                        _ if row.is_link() => "links",
                        _ if report.ranks[row.ranks[0]].device.kind == DeviceKind::Cuda => "GPUs",
                        _ => "CPU ranks",
                    },
                    spans_hosts: row.hosts(&report.ranks) > 1,
                    tolerance: if in_cpu_cache { case.tolerance.max(LN_2) } else { case.tolerance },
                    noise,
                    points: Vec::new(),
                });
                // A CPU may be disturbed in any run, but a GPU that scatters more than it once did has a fault.
                series.noise = if on_cpu { series.noise.max(noise) } else { series.noise.min(noise) };
                let place = series.points.partition_point(|point| point.started <= started);
                series
                    .points
                    .insert(place, Point { started, seconds: noise::level(record.device, row.times) });
            }
        }
    }

    pub fn finish(self, unreadable: Vec<String>) -> History {
        let Self { mut runs, cases, seats, series, hosts, .. } = self;
        runs.sort_by_key(|run| run.started);
        let latest = runs.last();
        let cases: HashMap<usize, String> = cases.into_iter().map(|(name, index)| (index, name)).collect();
        let in_place: HashSet<usize> = seats.into_values().map(|(_, device)| device).collect();
        let noise_of_case = noise_of_cases(series.values().flatten());
        let gravest_first = |a: &Track, b: &Track| {
            let by_name = (&a.hardware, &a.case).cmp(&(&b.hardware, &b.case));
            (b.current.cmp(&a.current))
                .then(a.pattern.cmp(&b.pattern))
                .then(b.change.total_cmp(&a.change))
                .then(by_name)
        };
        let gravest = |(devices, by_case): (Vec<usize>, HashMap<usize, Series>)| {
            let is_in_place = devices.iter().all(|device| in_place.contains(device));
            let repeated = by_case.into_iter().filter(|(_, series)| series.points.len() > 1);
            let tracks = repeated.map(|(case, series)| {
                series.track(&cases[&case], noise_of_case[&case], is_in_place, latest.map(|run| run.started))
            });
            tracks.min_by(gravest_first)
        };
        let mut hardware = series.into_iter().filter_map(gravest).sorted_by(gravest_first).collect_vec();
        let fleet_changes = fleet_changes(&mut hardware, &runs);

        let mut offenders = Vec::new();
        for (host, mut own) in hosts.into_iter().filter(|(_, host)| !host.listed_runs.is_empty()) {
            own.listed_runs.sort();
            offenders.push(Offender { host, current: own.listed_runs.last() == own.latest.as_ref(), ..own });
        }
        offenders.sort_by_key(|host| Reverse((host.current, host.listed_runs.len())));
        let absent_hosts = latest.map(|latest| vanished(&runs, latest)).unwrap_or_default();
        History {
            regressed: hardware.iter().any(|track| track.current)
                || offenders.iter().any(|host| host.current)
                || latest.is_some_and(|run| run.outcome.exit() != Exit::Fine)
                || !absent_hosts.is_empty()
                || !unreadable.is_empty(),
            runs: runs.iter().map(|run| run.started).collect(),
            latest_outcome: latest.map(|run| run.outcome),
            unreadable,
            absent_hosts,
            fleet_changes,
            hardware,
            hosts: offenders,
        }
    }
}

/// How much the parts of each case change from run to run. A few runs of one part often agree by chance, and in a large
/// fleet some always do. A fault can spoil the first changes or the latest, so the smaller figure counts.
fn noise_of_cases<'a>(all: impl Iterator<Item = (&'a usize, &'a Series)>) -> HashMap<usize, f64> {
    let repeated =
        all.filter(|(_, series)| series.points.len() > 1).map(|(&case, series)| (case, &series.points));
    let change = |pair: &[Point]| (pair[1].seconds / pair[0].seconds).ln();
    let of_case = |parts: Vec<&Vec<Point>>| {
        let first = parts.iter().map(|points| change(points)).collect_vec();
        let latest = parts.iter().map(|points| change(&points[points.len() - 2..])).collect_vec();
        noise::of_many(&first).min(noise::of_many(&latest))
    };
    repeated.into_group_map().into_iter().map(|(case, parts)| (case, of_case(parts))).collect()
}

/// The hosts that have been in no run since the last time that the fleet was larger.
fn vanished(runs: &[Run], latest: &Run) -> BTreeSet<String> {
    let mut absent = BTreeSet::new();
    for run in runs {
        absent.retain(|host| !run.hosts.contains(host));
        absent.extend(absent_hosts(&run.hosts, &latest.hosts, &latest.roster));
    }
    absent
}

/// Finds the changes that most parts of one sort share, and marks their tracks.
fn fleet_changes(tracks: &mut [Track], runs: &[Run]) -> Vec<FleetChange> {
    let totals = tracks.iter().counts_by(|track| track.sort);
    let changed = tracks.iter().positions(|track| track.pattern != Pattern::Steady);
    let together = changed
        .into_group_map_by(|&index| (!tracks[index].current, tracks[index].slow_runs.first().copied()));
    let mut changes = Vec::new();
    for ((is_past, since), indices) in together.into_iter().sorted() {
        let counts = indices.iter().counts_by(|&index| tracks[index].sort);
        if !counts.iter().any(|(sort, &count)| count > 1 && 2 * count > totals[sort]) {
            continue;
        }
        let share = |(sort, count): (&str, usize)| match totals[sort] {
            total if total == count => format!("all {count} {sort}"),
            total => format!("{count} of {total} {sort}"),
        };
        let that_run = since.map(|since| runs.partition_point(|run| run.started < since));
        let beside = that_run.and_then(|index| runs.get(index.checked_sub(1)?).zip(runs.get(index)));
        changes.push(FleetChange {
            hardware: counts.into_iter().sorted().map(share).join(", "),
            change: lower_median(indices.iter().map(|&index| tracks[index].change)),
            since,
            current: !is_past,
            differences: beside
                .map(|(before, after)| differences(&before.software, &after.software))
                .unwrap_or_default(),
            example: indices[indices.len() / 2],
        });
        for index in indices {
            tracks[index].fleet_wide = true;
        }
    }
    changes
}

impl Series {
    /// A part across hosts exists only while those hosts are in one job, so it is current only in the `latest` run.
    fn track(self, case: &str, noise_of_case: f64, is_in_place: bool, latest: Option<Timestamp>) -> Track {
        let times = self.points.iter().map(|point| point.seconds.ln()).collect_vec();
        let Trend { pattern, baseline, excess, slow, is_current } =
            Trend::of(&times, self.tolerance.max(self.noise), noise_of_case);
        let still_exists =
            is_in_place && (!self.spans_hosts || self.points.last().map(|point| point.started) == latest);
        Track {
            hardware: self.name,
            case: case.to_owned(),
            pattern,
            current: is_current && still_exists,
            baseline_seconds: baseline.exp(),
            change: excess.exp_m1(),
            slow_runs: slow.into_iter().map(|index| self.points[index].started).collect(),
            fleet_wide: false,
            points: self.points,
            sort: self.sort,
        }
    }
}
