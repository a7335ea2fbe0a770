//! What was measured on each rank, link and NIC, and how that compares with its peers. Pages and exports show this.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;

use super::speed::{Row, Table, meets_tables, rows};
use crate::{
    report::{HostStatus, Label, Part, Rank, RankVerdict, Record, Report, Status, case::Judged},
    statistics::lower_median,
    types::DeviceKind,
};

/// No floor is higher than this, so that a small or very even fleet does not set a table that a healthy node fails.
const HIGHEST_FLOOR: f64 = 0.9;
/// The floor lies this far under the slowest healthy rank or link.
const HEADROOM: f64 = 0.97;

/// One rank's or link's time in one case.
#[derive(Clone)]
pub struct Time<'a> {
    pub record: &'a Record,
    pub ranks: Vec<usize>,
    pub seconds: f64,
    /// The median time of its healthy peers.
    pub usual: f64,
    /// Whether the verdict finds it slower than its peers.
    pub is_slow: bool,
}

impl<'a> Time<'a> {
    fn of(record: &'a Record, row: &Row) -> Self {
        let seconds = row.times.median;
        Self {
            record,
            ranks: row.ranks.clone(),
            seconds,
            usual: row.peers.map_or(seconds, |check| check.reference),
            is_slow: row.peers.is_some_and(|check| check.is_slow()),
        }
    }

    pub fn ratio(&self) -> f64 {
        self.seconds / self.usual
    }
}

/// The ranks whose device or NIC is not `ok`.
fn verdicts(report: &Report) -> HashMap<usize, RankVerdict> {
    report.hosts.iter().flat_map(|host| &host.ranks).map(|verdict| (verdict.rank, *verdict)).collect()
}

/// For each result and kind of device, the times of two or more ranks. In a result of links, a rank's time is that of its
/// median link.
pub fn rank_times(report: &Report) -> Vec<Vec<Time<'_>>> {
    let mut groups = Vec::new();
    for case in Table::beside_peers(report).cases {
        let record = case.record;
        if matches!(record.judged(), Judged::Group | Judged::FarMemory) {
            continue;
        }
        let mut of_rank = vec![Vec::new(); report.ranks.len()];
        for row in &case.rows {
            for &rank in &row.ranks {
                of_rank[rank].push(Time { ranks: vec![rank], ..Time::of(record, row) });
            }
        }
        let mut kinds: BTreeMap<_, Vec<Time>> = BTreeMap::new();
        for (rank, mut all) in report.ranks.iter().zip(of_rank).filter(|(_, all)| !all.is_empty()) {
            all.sort_by(|a, b| a.ratio().total_cmp(&b.ratio()));
            let threads = (record.device == DeviceKind::Cpu).then_some(rank.threads);
            // The lower median, so that one of two links being slow does not count against a rank.
            kinds.entry((&rank.device.name, threads)).or_default().push(all.swap_remove((all.len() - 1) / 2));
        }
        groups.extend(kinds.into_values().filter(|peers| peers.len() > 1));
    }
    groups
}

/// The time of each link in each result.
pub fn link_times(report: &Report) -> Vec<Time<'_>> {
    let cases = Table::beside_peers(report).cases;
    let links = cases
        .iter()
        .flat_map(|case| case.rows.iter().filter(|row| row.is_link()).map(|row| Time::of(case.record, row)));
    links.collect()
}

/// For each kind of work that ranks do alone, each rank's median time over that of its healthy peers.
pub fn ratios(report: &Report) -> BTreeMap<String, BTreeMap<usize, f64>> {
    let mut by_work: BTreeMap<String, BTreeMap<usize, Vec<f64>>> = BTreeMap::new();
    for case in Table::beside_peers(report).cases.iter().filter(|case| case.record.judged() == Judged::Ranks)
    {
        let by_rank = by_work.entry(case.record.kind_of_work()).or_default();
        for row in &case.rows {
            by_rank.entry(row.ranks[0]).or_default().push(Time::of(case.record, row).ratio());
        }
    }
    let medians = |by_rank: BTreeMap<_, Vec<f64>>| {
        by_rank.into_iter().map(|(rank, all)| (rank, lower_median(all))).collect()
    };
    by_work.into_iter().map(|(work, by_rank)| (work, medians(by_rank))).collect()
}

/// A rank's GPU or cores, or a NIC.
pub struct Device<'a> {
    /// The first rank that used it.
    pub rank: &'a Rank,
    pub status: HostStatus,
    /// Its rate in each passed case that has one. A NIC's is the median over its links to other hosts.
    pub rates: Vec<(&'a Record, f64)>,
    /// The highest of any case.
    pub celsius: Option<f64>,
    pub watts: Option<f64>,
}

impl<'a> Device<'a> {
    fn new(rank: &'a Rank, status: HostStatus) -> Self {
        Self { rank, status, rates: Vec::new(), celsius: None, watts: None }
    }
}

/// Each rank's GPU or cores. The rate of a copy between GPUs goes to the sender.
pub fn processors(report: &Report) -> Vec<Device<'_>> {
    let verdicts = verdicts(report);
    let status = |rank: &Rank| verdicts.get(&rank.rank).map_or(HostStatus::Ok, |verdict| verdict.device);
    let mut devices = report.ranks.iter().map(|rank| Device::new(rank, status(rank))).collect_vec();
    for record in &report.results {
        for (&rank, reading) in record.members.iter().zip(&record.per_rank.telemetry) {
            let Device { celsius, watts, .. } = &mut devices[rank];
            *celsius = celsius.iter().copied().chain(reading.celsius).reduce(f64::max);
            *watts = watts.iter().copied().chain(reading.watts).reduce(f64::max);
        }
        if record.status == Status::Passed
            && matches!(record.judged(), Judged::Ranks | Judged::PeerCopies { .. })
        {
            for (&rank, &seconds) in record.members.iter().zip(&record.per_rank.seconds) {
                devices[rank].rates.extend(record.rate_at(seconds).map(|rate| (record, rate)));
            }
        }
    }
    devices
}

/// The NICs that carried a measured link. A host's ranks whose NIC is unknown count as one.
pub fn nics(report: &Report) -> Vec<Device<'_>> {
    let ranks = &report.ranks;
    let verdicts = verdicts(report);
    let mut nics = BTreeMap::new();
    for record in &report.results {
        if record.status != Status::Passed
            || record.judged() != Judged::Links
            || record.labels.contains(&Label::Staged)
        {
            continue;
        }
        let mut links = rows(ranks, record);
        links.retain(|link| link.part == Part::Nic);
        let ends =
            links.iter().flat_map(|link| link.ranks.iter().map(|&end| (&ranks[end], link.times.median)));
        for (name, ends) in ends.into_group_map_by(|(rank, _)| (rank.node(), rank.likely_nic())) {
            let nic = nics.entry(name).or_insert(Device::new(ends[0].0, HostStatus::Ok));
            let statuses = ends.iter().filter_map(|(rank, _)| Some(verdicts.get(&rank.rank)?.nic));
            nic.status = statuses.fold(nic.status, HostStatus::max);
            let typical = lower_median(ends.iter().map(|&(_, seconds)| seconds));
            nic.rates.extend(record.rate_at(typical).map(|rate| (record, rate)));
        }
    }
    nics.into_values().collect()
}

/// What one kind of device reached in one case on the hosts that are `ok`.
pub struct HealthyRate<'a> {
    pub device: &'a str,
    pub record: &'a Record,
    /// On a CPU.
    pub threads: Option<usize>,
    /// The median over `count` ranks or links.
    pub rate: f64,
    pub count: usize,
    /// A share of the rate that all of them exceed.
    pub floor: f64,
}

pub fn healthy_rates(report: &Report) -> Vec<HealthyRate<'_>> {
    let ranks = &report.ranks;
    let healthy: HashSet<&str> =
        report.hosts.iter().filter(|host| host.status == HostStatus::Ok).map(|host| host.node()).collect();
    let mut rates = Vec::new();
    for record in report.results.iter().filter(|record| meets_tables(record)) {
        let mut all = rows(ranks, record);
        all.retain(|row| row.ranks.iter().all(|&rank| healthy.contains(ranks[rank].node())));
        let kinds = all.into_iter().into_group_map_by(|row| {
            let rank = &ranks[row.ranks[0]];
            let threads = record.resolved.threads.unwrap_or(rank.threads);
            (&rank.device.name, (record.device == DeviceKind::Cpu).then_some(threads))
        });
        for ((device, threads), alike) in kinds.into_iter().sorted_by_key(|(kind, _)| *kind) {
            let typical = lower_median(alike.iter().map(|row| row.times.median));
            let Some(rate) = record.rate_at(typical) else { continue };
            let slowest = alike.iter().map(|row| row.times.median).fold(typical, f64::max);
            let floor = (100.0 * HIGHEST_FLOOR.min(HEADROOM * typical / slowest)).floor().max(1.0) / 100.0;
            rates.push(HealthyRate { device, record, threads, rate, count: alike.len(), floor });
        }
    }
    rates
}
