//! A report by GPU and by NIC, for the exports that follow single pieces of hardware.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;

use crate::{
    report::{HostStatus, Label, Rank, RankVerdict, Record, Report, Status, Telemetry, case::Judged},
    verdict::speed::{middle, observations},
};

/// A rank's GPU or cores, or a NIC.
pub struct Device<'a> {
    /// The first rank that used it.
    pub rank: &'a Rank,
    pub status: HostStatus,
    /// Its rate in each case that has one. A NIC's is the median over its links to other hosts.
    pub rates: Vec<(&'a Record, f64)>,
    /// The highest of any case.
    pub celsius: Option<f64>,
    pub watts: Option<f64>,
}

impl<'a> Device<'a> {
    fn new(rank: &'a Rank, status: HostStatus) -> Self {
        Self { rank, status, rates: Vec::new(), celsius: None, watts: None }
    }

    fn note(&mut self, reading: &Telemetry) {
        self.celsius = self.celsius.into_iter().chain(reading.celsius).reduce(f64::max);
        self.watts = self.watts.into_iter().chain(reading.watts).reduce(f64::max);
    }
}

fn verdicts(report: &Report) -> HashMap<usize, RankVerdict> {
    report.hosts.iter().flat_map(|host| &host.ranks).map(|verdict| (verdict.rank, *verdict)).collect()
}

/// A wrong result has no rate.
fn passed(report: &Report) -> impl Iterator<Item = &Record> {
    report.results.iter().filter(|record| record.status == Status::Passed)
}

/// Each rank's GPU or cores. The rate of a copy between GPUs goes to the sender.
pub fn processors(report: &Report) -> Vec<Device<'_>> {
    let verdicts = verdicts(report);
    let status = |rank: &Rank| verdicts.get(&rank.rank).map_or(HostStatus::Ok, |verdict| verdict.device);
    let mut devices = report.ranks.iter().map(|rank| Device::new(rank, status(rank))).collect_vec();
    for record in &report.results {
        record
            .members
            .iter()
            .zip(&record.per_rank.telemetry)
            .for_each(|(&rank, reading)| devices[rank].note(reading));
    }
    for record in
        passed(report).filter(|record| matches!(record.judged(), Judged::Ranks | Judged::PeerCopies { .. }))
    {
        for (&rank, &seconds) in record.members.iter().zip(&record.per_rank.seconds) {
            devices[rank].rates.extend(record.rate_at(seconds).map(|rate| (record, rate)));
        }
    }
    devices
}

/// The NICs that carried a measured link. A host's ranks whose NIC is unknown count as one.
pub fn nics(report: &Report) -> Vec<Device<'_>> {
    let ranks = &report.ranks;
    let verdicts = verdicts(report);
    let nic_of = |rank: usize| (ranks[rank].node(), ranks[rank].likely_nic());
    let mut nics = BTreeMap::new();
    for record in passed(report)
        .filter(|record| record.judged() == Judged::Links && !record.labels.contains(&Label::Staged))
    {
        let mut times: BTreeMap<_, Vec<f64>> = BTreeMap::new();
        let links = observations(ranks, record);
        for link in
            links.iter().filter(|link| !link.subject.ranks().iter().map(|&end| ranks[end].node()).all_equal())
        {
            for &end in link.subject.ranks() {
                times.entry(nic_of(end)).or_default().push(link.times.median);
                let nic = nics.entry(nic_of(end)).or_insert(Device::new(&ranks[end], HostStatus::Ok));
                nic.status = verdicts.get(&end).map_or(nic.status, |verdict| verdict.nic.max(nic.status));
            }
        }
        for (nic, times) in times {
            nics.entry(nic)
                .and_modify(|nic| nic.rates.extend(record.rate_at(middle(times)).map(|rate| (record, rate))));
        }
    }
    nics.into_values().collect()
}
