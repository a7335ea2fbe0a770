//! What was measured on each rank, link and NIC, and how that compares with its peers. Pages and exports show this.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    f64::consts::LN_2,
};

use itertools::Itertools;

use super::{
    expected::is_comparable,
    speed::{
        Observation, Subject, cohorts, middle, observations, robust_deviation, sample_noise, tolerance_for,
    },
};
use crate::{
    report::{HostStatus, Label, Rank, RankVerdict, Record, Report, Status, case::Judged},
    types::DeviceKind,
};

/// Fewer times than this do not show their own noise.
const FEWEST_FOR_NOISE: usize = 8;
/// The noise reaches this many standard deviations, which one in 300,000 normal values exceeds.
const NOISE_DEVIATIONS: f64 = 4.5;
/// No floor is higher than this, so that a small or very even fleet does not set a table that a healthy node fails.
const HIGHEST_FLOOR: f64 = 0.9;
/// The floor lies this far under the slowest healthy rank or link.
const HEADROOM: f64 = 0.97;

/// One rank's or link's time in one case.
#[derive(Clone, Copy)]
pub struct Time<'a> {
    pub record: &'a Record,
    pub subject: Subject,
    pub seconds: f64,
    /// The median time of its healthy peers.
    pub usual: f64,
    /// A time of up to this many times the usual one is within their scatter. Ranks that take turns have no limit.
    pub noise: f64,
}

impl Time<'_> {
    pub fn ratio(&self) -> f64 {
        self.seconds / self.usual
    }

    pub fn is_slow(&self) -> bool {
        self.ratio() > self.noise
    }
}

/// The ranks whose device or NIC is not `ok`.
fn verdicts(report: &Report) -> HashMap<usize, RankVerdict> {
    report.hosts.iter().flat_map(|host| &host.ranks).map(|verdict| (verdict.rank, *verdict)).collect()
}

/// `peers` are comparable measurements of `record`. Those of `accused` ranks may be the majority, so they do not count
/// towards the usual time, unless there are no others.
fn compare<'a>(
    record: &'a Record,
    peers: &[Observation],
    accused: &HashMap<usize, RankVerdict>,
) -> Vec<Time<'a>> {
    let is_trusted = |own: &&Observation| own.subject.ranks().iter().all(|rank| !accused.contains_key(rank));
    let has_trusted = peers.iter().any(|own| is_trusted(&own));
    let trusted = peers.iter().filter(|own| !has_trusted || is_trusted(own));
    let logarithms = trusted.clone().map(|own| own.times.median.ln()).collect_vec();
    let deviation = if logarithms.len() < FEWEST_FOR_NOISE { 0.0 } else { robust_deviation(&logarithms) };
    let is_in_cpu_cache = record.device == DeviceKind::Cpu && record.labels.contains(&Label::CacheResident);
    let causes = [
        NOISE_DEVIATIONS * deviation,
        middle(trusted.clone().map(|own| sample_noise(record.device, own.times))),
        tolerance_for(record, 0.0).unwrap_or(0.0),
        // A time in the CPU's cache depends on where the threads land.
        if is_in_cpu_cache && record.judged() == Judged::Ranks { LN_2 } else { 0.0 },
    ];
    let noise = if record.took_turns() { f64::MAX } else { causes.into_iter().fold(0.0, f64::max).exp() };
    let usual = middle(trusted.map(|own| own.times.median));
    peers
        .iter()
        .map(|own| Time { record, subject: own.subject, seconds: own.times.median, usual, noise })
        .collect()
}

/// For each result and kind of device, the times of two or more ranks. In a result of links, a rank's time is the
/// median of its links.
pub fn rank_times(report: &Report) -> Vec<Vec<Time<'_>>> {
    let accused = verdicts(report);
    let mut groups = Vec::new();
    for record in &report.results {
        if !record.is_evidence() || matches!(record.judged(), Judged::Group | Judged::FarMemory) {
            continue;
        }
        let mut of_rank = vec![Vec::new(); report.ranks.len()];
        for Observation { subject, times } in observations(&report.ranks, record) {
            for &rank in subject.ranks() {
                of_rank[rank].push(times);
            }
        }
        let mut kinds: BTreeMap<_, Vec<Observation>> = BTreeMap::new();
        for (rank, mut all) in report.ranks.iter().zip(of_rank).filter(|(_, all)| !all.is_empty()) {
            all.sort_by(|a, b| a.median.total_cmp(&b.median));
            // The lower median, so that one of two links being slow does not count against a rank.
            let typical = Observation { subject: Subject::Rank(rank.rank), times: all[(all.len() - 1) / 2] };
            let threads = (record.device == DeviceKind::Cpu).then_some(rank.threads);
            kinds.entry((&rank.device.name, threads)).or_default().push(typical);
        }
        groups.extend(
            kinds.values().filter(|peers| peers.len() > 1).map(|peers| compare(record, peers, &accused)),
        );
    }
    groups
}

/// The time of each link that a result measured.
pub fn link_times<'a>(report: &Report, record: &'a Record) -> Vec<Time<'a>> {
    let accused = verdicts(report);
    cohorts(&report.ranks, record, |_| true)
        .iter()
        .flat_map(|peers| compare(record, peers, &accused))
        .collect()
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
        let mut links = observations(ranks, record);
        links.retain(|link| !link.subject.ranks().iter().map(|&end| ranks[end].node()).all_equal());
        let ends = links
            .iter()
            .flat_map(|link| link.subject.ranks().iter().map(|&end| (&ranks[end], link.times.median)));
        for (name, ends) in ends.into_group_map_by(|(rank, _)| (rank.node(), rank.likely_nic())) {
            let nic = nics.entry(name).or_insert(Device::new(ends[0].0, HostStatus::Ok));
            let statuses = ends.iter().filter_map(|(rank, _)| Some(verdicts.get(&rank.rank)?.nic));
            nic.status = statuses.fold(nic.status, HostStatus::max);
            let typical = middle(ends.iter().map(|&(_, seconds)| seconds));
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
    for record in report.results.iter().filter(|record| is_comparable(record)) {
        let mut all = observations(ranks, record);
        all.retain(|seen| seen.subject.ranks().iter().all(|&rank| healthy.contains(ranks[rank].node())));
        let kinds = all.into_iter().into_group_map_by(|seen| {
            let rank = &ranks[seen.subject.ranks()[0]];
            let threads = record.resolved.threads.unwrap_or(rank.threads);
            (&rank.device.name, (record.device == DeviceKind::Cpu).then_some(threads))
        });
        for ((device, threads), alike) in kinds.into_iter().sorted_by_key(|(kind, _)| *kind) {
            let typical = middle(alike.iter().map(|seen| seen.times.median));
            let Some(rate) = record.rate_at(typical) else { continue };
            let slowest = alike.iter().map(|seen| seen.times.median).fold(typical, f64::max);
            let floor = (100.0 * HIGHEST_FLOOR.min(HEADROOM * typical / slowest)).floor().max(1.0) / 100.0;
            rates.push(HealthyRate { device, record, threads, rate, count: alike.len(), floor });
        }
    }
    rates
}
