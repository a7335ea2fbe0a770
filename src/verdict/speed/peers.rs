//! The first reference: the parts of the same kind in the same case.

use std::{
    collections::{BTreeMap, HashMap},
    f64::consts::LN_2,
};

use itertools::Itertools;

use super::{
    Case, Check, Repeats, Row, Table,
    noise::{self, NOISY_CPU, Split, Threshold, robust_deviation, split},
};
use crate::{
    report::{Grade, Part, Rank, Record, Spread, case::Judged},
    statistics::lower_median,
    types::DeviceKind,
};

/// From this many hosts, a link is compared only with the link in the same place on the other hosts.
const MANY_HOSTS: usize = 4;
/// With fewer samples, a median is no evidence on a CPU, and no sign of an unsteady GPU.
const FEWEST_SAMPLES: usize = 3;
/// From this many samples, the 95th percentile is more than one hiccup.
const FEWEST_TAIL_SAMPLES: usize = 40;
/// The worst samples of healthy hardware vary more than its medians, so they get this multiple of the tolerance.
const TAIL_TOLERANCES: f64 = 2.5;
/// Among this many, a median that lies this many standard deviations out is beyond any noise of the samples.
const CROWD: usize = 16;
const CROWD_DEVIATIONS: f64 = 10.0;

/// What two rows of one case must share to be peers.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kind<'a> {
    part: Part,
    models: Vec<&'a str>,
    /// On a CPU, those of its first rank.
    threads: Option<usize>,
    place: Place<'a>,
}

/// Where a part is, as far as that changes its speed by design.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Place<'a> {
    Any,
    /// Its local ranks.
    Slots(Vec<usize>),
    /// The NUMA nodes at the two ends of a link. Both are empty if they are the same.
    Between([&'a [usize]; 2]),
    /// The GPUs on its NUMA node, which may share a PCIe switch.
    Among(usize),
    /// The hosts of a group, or the switches that a link crosses.
    Across(usize),
}

/// Tells the kinds of one result's rows.
pub struct Kinds<'a> {
    ranks: &'a [Rank],
    on_gpu: bool,
    /// How many hosts have a row with these local ranks.
    hosts_with: HashMap<Vec<usize>, usize>,
    gpus_on: HashMap<(&'a str, &'a [usize]), usize>,
}

impl<'a> Kinds<'a> {
    pub fn new(ranks: &'a [Rank], record: &Record, rows: &[Row]) -> Self {
        let in_slots = rows.iter().filter(|row| matches!(row.part, Part::HostLink | Part::PeerLink));
        let linked = rows.iter().filter(|row| row.part == Part::HostLink).map(|row| &ranks[row.ranks[0]]);
        Self {
            ranks,
            on_gpu: record.device == DeviceKind::Cuda,
            hosts_with: in_slots.counts_by(|row| slots(ranks, row)),
            gpus_on: linked.counts_by(|rank| (rank.node(), &rank.numa[..])),
        }
    }

    pub fn of(&self, row: &Row) -> Kind<'a> {
        let ranks = self.ranks;
        let first = &ranks[row.ranks[0]];
        Kind {
            part: row.part,
            models: row.ranks.iter().map(|&rank| ranks[rank].device.name.as_str()).sorted().dedup().collect(),
            threads: (!self.on_gpu && !row.is_link()).then_some(first.threads),
            place: self.place(row),
        }
    }

    fn place(&self, row: &Row) -> Place<'a> {
        let ranks = self.ranks;
        let first = &ranks[row.ranks[0]];
        let last = &ranks[row.ranks[row.ranks.len() - 1]];
        let is_in_many_hosts = || self.hosts_with.get(&slots(ranks, row)) >= Some(&MANY_HOSTS);
        match row.part {
            Part::Nic => {
                let shared = first.switches.iter().zip(&last.switches).take_while(|(a, b)| a == b).count();
                Place::Across(first.switches.len() + last.switches.len() - 2 * shared)
            }
            Part::Group => Place::Across(row.hosts(ranks)),
            // NVLink joins all GPUs of a board alike, whichever sockets they are on.
            Part::PeerLink if self.on_gpu && first.has_nvlink_board() => Place::Any,
            Part::PeerLink | Part::HostLink if is_in_many_hosts() => Place::Slots(slots(ranks, row)),
            Part::PeerLink if self.on_gpu => Place::Slots(slots(ranks, row).into_iter().sorted().collect()),
            Part::PeerLink if first.numa == last.numa => Place::Between([&[], &[]]),
            Part::PeerLink => Place::Between([(&first.numa).min(&last.numa), (&first.numa).max(&last.numa)]),
            Part::HostLink => {
                Place::Among(self.gpus_on.get(&(first.node(), &first.numa[..])).copied().unwrap_or(1))
            }
            Part::Gpu | Part::Cpu | Part::Host | Part::Job => Place::Any,
        }
    }
}

fn slots(ranks: &[Rank], row: &Row) -> Vec<usize> {
    row.ranks.iter().map(|&rank| ranks[rank].local_rank).collect()
}

pub fn compare(table: &mut Table) {
    for case in &mut table.cases {
        let kinds = Kinds::new(table.ranks, case.record, &case.rows);
        let rows = &case.rows;
        // A few peers may agree by chance. Where all rows scatter, and their samples as much, the case is noisy.
        let medians = rows.iter().map(|row| row.times.median.ln()).collect_vec();
        let range = lower_median(rows.iter().map(|row| noise::range(row.times)));
        let least_noise = range.min(noise::DEVIATIONS * noise::of_many(&medians));
        let alike =
            (0..rows.len()).into_group_map_by(|&index| (rows[index].is_evidence, kinds.of(&rows[index])));
        for ((_, kind), indices) in alike.into_iter().filter(|(_, indices)| indices.len() > 1) {
            // Groups on different hosts also take different routes through the network.
            let spans_hosts = kind.part == Part::Group && kind.place != Place::Across(1);
            let tolerance = if spans_hosts { case.tolerance.max(LN_2) } else { case.tolerance };
            let times = indices.iter().map(|&index| case.rows[index].times).collect_vec();
            let mut peers = Peers::of(case.record, tolerance, &times);
            peers.noise = peers.noise.max(least_noise);
            case.noise = case.noise.max(peers.noise);
            for index in indices {
                let row = &mut case.rows[index];
                row.peers = Some(peers.check(row));
            }
        }
    }
    add_up_related_cases(&mut table.cases);
}

/// The rows of one kind in one case.
struct Peers<'a> {
    record: &'a Record,
    tolerance: f64,
    /// What the scatter of a healthy row's samples could explain.
    noise: f64,
    best: Outliers,
    median: Outliers,
    p95: Outliers,
}

/// One statistic of the peers, split at both thresholds.
struct Outliers {
    to_accuse: Split,
    to_repeat: Split,
}

/// Where one time lies among its peers.
struct Position {
    excess: f64,
    /// Whether it is far enough out to accuse.
    is_slow: bool,
    /// Whether it is far enough out to measure again.
    is_odd: bool,
    healthy_peers: usize,
}

impl Outliers {
    fn position(&self, seconds: f64) -> Position {
        let value = seconds.ln();
        let is_slow = self.to_accuse.is_slow(value);
        let is_odd = self.to_repeat.is_slow(value);
        let split = if is_odd && !is_slow { self.to_repeat } else { self.to_accuse };
        Position {
            excess: value - split.reference,
            is_slow,
            is_odd: is_odd || is_slow,
            healthy_peers: split.healthy,
        }
    }
}

impl<'a> Peers<'a> {
    fn of(record: &'a Record, tolerance: f64, all: &[Spread]) -> Self {
        let logarithms = |statistic: fn(&Spread) -> f64| all.iter().map(move |times| statistic(times).ln());
        let outliers = |statistic| Outliers {
            to_accuse: split(logarithms(statistic), tolerance, Threshold::Accuse),
            to_repeat: split(logarithms(statistic), tolerance, Threshold::Repeat),
        };
        let median = outliers(|times| times.median);
        let mut noise = match record.seconds {
            // Where rows have only a median, the record's samples stand for theirs.
            Some(whole) if all.iter().any(|times| times.min >= times.p95) => {
                noise::of_samples(record.device, whole.into())
            }
            _ => {
                let healthy = all.iter().filter(|times| !median.to_repeat.is_slow(times.median.ln()));
                lower_median(healthy.map(|&times| noise::of_samples(record.device, times)))
            }
        };
        // Many medians that agree closely are better proof of a quiet case than scattered samples are of a noisy one.
        if all.len() >= CROWD {
            noise = noise
                .min(CROWD_DEVIATIONS * robust_deviation(&logarithms(|times| times.median).collect_vec()));
        }
        Self {
            record,
            tolerance,
            noise,
            best: outliers(|times| times.min),
            median,
            p95: outliers(|times| times.p95),
        }
    }

    /// A row is slow if both its best sample and its median stand out, and unsteady if only its slower samples do.
    fn check(&self, row: &Row) -> Check {
        let Self { record, tolerance, noise, .. } = *self;
        let on_cpu = record.device == DeviceKind::Cpu;
        let best = self.best.position(row.times.min);
        let median = self.median.position(row.times.median);
        let p95 = self.p95.position(row.times.p95);
        let excess = best.excess.min(median.excess);
        let healthy_peers = best.healthy_peers.min(median.healthy_peers);
        let limit = tolerance.max(match (on_cpu, healthy_peers) {
            (false, _) => 0.0,
            // A lone peer cannot show how much healthy CPUs differ.
            (true, 1) => NOISY_CPU,
            (true, _) => noise.min(NOISY_CPU),
        });
        let mut check = Check::normal(row.times.median / median.excess.exp(), excess, limit);
        if !row.is_evidence {
            return check;
        }
        let has_samples = samples(record) >= FEWEST_SAMPLES;
        if excess > tolerance && (best.is_odd || median.is_odd) {
            if (best.is_slow || median.is_slow) && median.excess > noise {
                let has_peers = row.is_link() || healthy_peers >= 3;
                let is_sure = !on_cpu || (has_samples && has_peers && excess > limit);
                check.grade = if is_sure { Grade::FAULT } else { Grade::HINT };
            }
            if check.is_slow() || excess > limit {
                check.repeats = Repeats::Wanted;
            }
        } else if noise::should_be_steady(record.device, row.part) && (median.is_odd || p95.is_odd) {
            let is_often_slow = median.is_slow && median.excess > noise && has_samples;
            let has_tail = p95.is_slow && p95.excess > noise.max(TAIL_TOLERANCES * tolerance);
            if !on_cpu && (is_often_slow || (has_tail && samples(record) >= FEWEST_TAIL_SAMPLES)) {
                check.grade = Grade::SUSPECT;
            } else if has_tail {
                check.grade = Grade::HINT;
            }
            check.unsteady = Some(p95.excess.max(median.excess));
            check.repeats = Repeats::Wanted;
        }
        check
    }
}

fn samples(record: &Record) -> usize {
    record.seconds.map_or(0, |seconds| seconds.samples)
}

/// A rank that is slow throughout related cases is slow, even if no case alone is beyond its noise.
///
/// All cases on a CPU are related, since those of one benchmark run in the same moments and share their noise.
fn add_up_related_cases(cases: &mut [Case]) {
    let on_cpu = |case: &Case| case.record.device == DeviceKind::Cpu;
    let alone = cases.iter_mut().filter(|case| case.record.judged() == Judged::Ranks);
    let sampled = alone.filter(|case| !on_cpu(case) || samples(case.record) >= FEWEST_SAMPLES);
    for (work, mut related) in
        sampled.into_group_map_by(|case| (!on_cpu(case)).then(|| case.record.kind_of_work()))
    {
        let rows = related.iter().flat_map(|case| &case.rows).filter(|row| row.is_evidence);
        let excesses = rows.filter_map(|row| Some((row.ranks[0], row.peers?.excess))).into_group_map();
        let typical: BTreeMap<usize, f64> =
            excesses.into_iter().map(|(rank, all)| (rank, lower_median(all))).collect();
        if typical.is_empty() || (work.is_some() && related.len() < 3) {
            continue;
        }
        let tolerance = related[0].tolerance;
        let split = split(typical.values().copied(), tolerance, Threshold::Accuse);
        let noise = lower_median(related.iter().map(|case| case.noise)) / (related.len() as f64).sqrt();
        // One peer cannot show how much healthy CPUs differ, nor can one case.
        let is_thin = work.is_none() && (split.healthy == 1 || related.len() == 1);
        let limit = if is_thin { tolerance.max(NOISY_CPU) } else { tolerance };
        let is_slow = |excess: f64| split.is_slow(excess) && excess - split.reference > limit.max(noise);
        let rows = related.iter_mut().flat_map(|case| &mut case.rows).filter(|row| row.is_evidence);
        for row in rows.filter(|row| typical.get(&row.ranks[0]).is_some_and(|&excess| is_slow(excess))) {
            if let Some(check) = row.peers.as_mut().filter(|check| check.excess > limit) {
                *check = Check { unsteady: None, grade: Grade::FAULT, repeats: Repeats::Wanted, ..*check };
            }
        }
    }
}
