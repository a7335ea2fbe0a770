//! A report by host: each host's ranks and findings, and each rank's time beside those of its kind.

use std::{
    collections::{HashMap, HashSet},
    f64::consts::LN_2,
};

use itertools::Itertools;

use crate::{
    render::text::{is_footnote, overview},
    report::{Finding, HostStatus, HostVerdict, Label, Rank, Record, Report, Spread, case::Judged},
    types::DeviceKind,
    verdict::speed::{
        Observation, Subject, middle, observations, robust_deviation, sample_noise, tolerance_for,
    },
};

/// Fewer times than this do not show their own noise.
const FEWEST_FOR_NOISE: usize = 8;
/// The noise reaches this many standard deviations, which one in 300,000 normal values exceeds.
const NOISE_DEVIATIONS: f64 = 4.5;

pub struct Host<'a> {
    pub name: &'a str,
    /// Its name without the domain, if that still tells all hosts apart.
    pub short_name: &'a str,
    /// A prediction, a profile and a plan of the binding judge no host.
    pub verdict: Option<&'a HostVerdict>,
    pub ranks: Vec<&'a Rank>,
    /// Places in the report's findings.
    pub findings: Vec<usize>,
}

impl Host<'_> {
    pub fn status(&self) -> HostStatus {
        self.verdict.map_or(HostStatus::Ok, |verdict| verdict.status)
    }

    /// The graver status of a rank's device and NIC.
    pub fn status_of(&self, rank: &Rank) -> HostStatus {
        let verdict = self.verdict.and_then(|host| host.ranks.iter().find(|own| own.rank == rank.rank));
        verdict.map_or(HostStatus::Ok, |verdict| verdict.device.max(verdict.nic))
    }

    /// From the top switch down.
    pub fn switches(&self) -> &[String] {
        self.ranks.first().map_or(&[], |rank| &rank.switches)
    }
}

/// What is usual among the comparable times of healthy ranks.
#[derive(Clone, Copy)]
pub struct Usual {
    pub seconds: f64,
    /// A time of up to this many times the usual one is within their scatter. Ranks that take turns have no limit.
    pub noise: f64,
}

impl Usual {
    /// `all` are comparable measurements of `record`. Those of `accused` ranks are left out, since they may be the
    /// majority, unless there are no others.
    pub fn of(record: &Record, all: &[Observation], accused: &HashSet<usize>) -> Self {
        let is_trusted = |own: &&Observation| own.subject.ranks().iter().all(|rank| !accused.contains(rank));
        let has_trusted = all.iter().any(|own| is_trusted(&own));
        let trusted = all.iter().filter(|own| !has_trusted || is_trusted(own));
        let times = trusted.clone().map(|own| own.times.median);
        let logarithms = times.clone().map(f64::ln).collect_vec();
        let deviation = if logarithms.len() < FEWEST_FOR_NOISE { 0.0 } else { robust_deviation(&logarithms) };
        let is_fickle = record.device == DeviceKind::Cpu && record.labels.contains(&Label::CacheResident);
        let causes = [
            NOISE_DEVIATIONS * deviation,
            middle(trusted.map(|own| sample_noise(record.device, own.times))),
            tolerance_for(record, 0.0).unwrap_or(0.0),
            // A time in the CPU's cache depends on where the threads land.
            if is_fickle && record.judged() == Judged::Ranks { LN_2 } else { 0.0 },
        ];
        let noise = if record.took_turns() { f64::MAX } else { causes.into_iter().fold(0.0, f64::max).exp() };
        Self { seconds: middle(times), noise }
    }

    /// How many times as long `seconds` is, or 1 if the noise explains the difference.
    pub fn clear_slowdown(self, seconds: f64) -> f64 {
        Some(seconds / self.seconds).filter(|&slowdown| slowdown > self.noise).unwrap_or(1.0)
    }
}

pub struct RankTime {
    pub rank: usize,
    pub seconds: f64,
}

/// One result on the ranks with one kind of device. In a result of links, a rank's time is the median of its links.
pub struct Comparison<'a> {
    pub record: &'a Record,
    pub usual: Usual,
    pub times: Vec<RankTime>,
}

impl Comparison<'_> {
    pub fn title(&self) -> String {
        let record = self.record;
        let of_links = if record.judged() == Judged::Ranks { "" } else { ", median link" };
        format!("{} {} {}{of_links}", record.device, record.benchmark(), overview::describe(record))
    }
}

pub struct Fleet<'a> {
    pub report: &'a Report,
    /// Switch by switch, and then in the order of their numbers.
    pub hosts: Vec<Host<'a>>,
    /// Each rank's place in `hosts`.
    pub host_of_rank: Vec<usize>,
    /// For each of the report's findings, the places of the hosts that it is about.
    pub hosts_of_finding: Vec<Vec<usize>>,
    /// The ranks whose device or NIC is not `ok`.
    pub accused: HashSet<usize>,
    /// Each has at least two ranks.
    pub comparisons: Vec<Comparison<'a>>,
}

/// Sorts `n2` before `n10`.
fn natural_order(name: &str) -> Vec<(usize, String)> {
    let runs = name.chars().chunk_by(char::is_ascii_digit);
    let key = |(is_number, run): (bool, String)| (if is_number { run.len() } else { 0 }, run);
    runs.into_iter().map(|(is_number, run)| key((is_number, run.collect()))).collect()
}

impl<'a> Fleet<'a> {
    pub fn of(report: &'a Report) -> Self {
        let mut ranks = report.ranks.iter().into_group_map_by(|rank| rank.node());
        let verdicts: HashMap<&str, &HostVerdict> =
            report.hosts.iter().map(|host| (host.node(), host)).collect();
        let names = verdicts.keys().chain(ranks.keys()).copied().unique().collect_vec();
        let without_domain = |name: &'a str| name.split('.').next().unwrap_or(name);
        let drops_domain = names.iter().map(|name| without_domain(name)).all_unique();
        let host = |name| Host {
            name,
            short_name: if drops_domain { without_domain(name) } else { name },
            verdict: verdicts.get(name).copied(),
            ranks: ranks.remove(name).unwrap_or_default(),
            findings: Vec::new(),
        };
        let mut hosts = names.into_iter().map(host).collect_vec();
        hosts.sort_by_cached_key(|host| {
            (
                host.switches().iter().map(|switch| natural_order(switch)).collect_vec(),
                natural_order(host.name),
            )
        });
        let mut host_of_rank = vec![0; report.ranks.len()];
        for (index, host) in hosts.iter().enumerate() {
            host.ranks.iter().for_each(|rank| host_of_rank[rank.rank] = index);
        }
        let accused = report.hosts.iter().flat_map(|host| &host.ranks).map(|verdict| verdict.rank).collect();
        let comparisons =
            report.results.iter().flat_map(|record| comparisons(report, record, &accused)).collect();
        let hosts_of_finding = hosts_of_findings(&report.findings, &hosts, &host_of_rank);
        for (index, about) in hosts_of_finding.iter().enumerate() {
            if !is_footnote(&report.findings[index]) {
                about.iter().for_each(|&host| hosts[host].findings.push(index));
            }
        }
        Self { report, hosts, host_of_rank, hosts_of_finding, accused, comparisons }
    }

    pub fn host_of(&self, rank: usize) -> &Host<'a> {
        &self.hosts[self.host_of_rank[rank]]
    }

    pub fn with_status(&self, status: HostStatus) -> Vec<usize> {
        self.hosts.iter().positions(|host| host.status() == status).collect()
    }
}

/// A finding about whole hosts has no ranks, and its message names only the first few. It also gets the hosts that
/// have its code and that no finding with that code names.
fn hosts_of_findings(findings: &[Finding], hosts: &[Host], host_of_rank: &[usize]) -> Vec<Vec<usize>> {
    let judged = || hosts.iter().enumerate().filter_map(|(index, host)| Some((index, host.verdict?)));
    let by_name: HashMap<&str, usize> =
        judged().flat_map(|(index, verdict)| [(verdict.node(), index), (&verdict.host, index)]).collect();
    let named_by = |finding: &Finding| {
        if !finding.ranks.is_empty() {
            return finding.ranks.iter().map(|&rank| host_of_rank[rank]).sorted().dedup().collect_vec();
        }
        let named = finding.message.split([' ', ',', ':']).filter_map(|word| by_name.get(word).copied());
        let has_code =
            |&host: &usize| hosts[host].verdict.is_some_and(|own| own.codes.contains(&finding.code));
        named.filter(has_code).unique().collect()
    };
    let mut all = findings.iter().map(named_by).collect_vec();
    let explained: HashSet<_> = findings
        .iter()
        .zip(&all)
        .flat_map(|(finding, about)| about.iter().map(|&host| (finding.code, host)))
        .collect();
    let charges = judged().flat_map(|(index, verdict)| verdict.codes.iter().map(move |&code| (code, index)));
    let unexplained = charges.filter(|charge| !explained.contains(charge)).into_group_map();
    let longest = findings.iter().zip(&all).filter(|(finding, _)| finding.ranks.is_empty());
    let longest = longest.map(|(finding, about)| (finding.code, about.len())).into_grouping_map().max();
    for (finding, about) in findings.iter().zip(&mut all) {
        // Only the longest lists of names can have been cut.
        if finding.ranks.is_empty() && about.len() == longest[&finding.code] {
            about.extend(unexplained.get(&finding.code).into_iter().flatten());
        }
    }
    all
}

fn comparisons<'a>(report: &Report, record: &'a Record, accused: &HashSet<usize>) -> Vec<Comparison<'a>> {
    if !record.is_evidence() || matches!(record.judged(), Judged::Group | Judged::FarMemory) {
        return Vec::new();
    }
    let mut spreads_of_rank = vec![Vec::new(); report.ranks.len()];
    for observation in observations(&report.ranks, record) {
        observation.subject.ranks().iter().for_each(|&rank| spreads_of_rank[rank].push(observation.times));
    }
    // The lower median, so that one of two links being slow does not count against a rank.
    let typical = |(rank, mut spreads): (&Rank, Vec<Spread>)| {
        spreads.sort_by(|a, b| a.median.total_cmp(&b.median));
        let times = *spreads.get(spreads.len().checked_sub(1)? / 2)?;
        let threads = (record.device == DeviceKind::Cpu).then_some(rank.threads);
        Some(((rank.device.name.clone(), threads), Observation { subject: Subject::Rank(rank.rank), times }))
    };
    let by_kind = report.ranks.iter().zip(spreads_of_rank).filter_map(typical).into_group_map();
    let comparison = |all: Vec<Observation>| Comparison {
        record,
        usual: Usual::of(record, &all, accused),
        times: all
            .iter()
            .map(|own| RankTime { rank: own.subject.ranks()[0], seconds: own.times.median })
            .collect(),
    };
    by_kind
        .into_values()
        .filter(|all| all.len() > 1)
        .sorted_by_key(|all| all[0].subject)
        .map(comparison)
        .collect()
}
