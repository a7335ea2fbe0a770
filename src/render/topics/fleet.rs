//! A run's hosts in the order in which a page shows them, and as the rows and columns of its maps.

use std::{cmp::Reverse, collections::HashMap};

use itertools::Itertools;

use super::findings::is_footnote;
use crate::{
    render::{chart::heat::Band, words::shorten},
    report::{HostStatus, HostVerdict, Part, Rank, Report},
};

/// In a map, a job of up to this many ranks gets a row or column for each.
const FEW_RANKS: usize = 8;
const LONGEST_NAME: usize = 22;

pub struct Host<'a> {
    pub verdict: &'a HostVerdict,
    pub short_name: &'a str,
    pub ranks: Vec<&'a Rank>,
    /// Its findings but the footnotes, as indices into the report's.
    pub findings: Vec<usize>,
    /// The status that the findings about its links give it.
    pub link_status: HostStatus,
}

impl Host<'_> {
    /// The worse status of a rank's device and NIC.
    pub fn status_of(&self, rank: &Rank) -> HostStatus {
        let verdict = self.verdict.ranks.iter().find(|own| own.rank == rank.rank);
        verdict.map_or(HostStatus::Ok, |verdict| verdict.device.max(verdict.nic))
    }

    /// From the top switch down.
    pub fn switches(&self) -> &[String] {
        self.ranks.first().map_or(&[], |rank| &rank.switches)
    }
}

pub struct Fleet<'a> {
    pub report: &'a Report,
    /// Switch by switch, and then in the order of their numbers.
    pub hosts: Vec<Host<'a>>,
    /// Each host's index in `hosts`, by Slurm's name.
    pub indices: HashMap<&'a str, usize>,
}

/// The hosts' names without their domain, if that still tells them all apart.
pub fn short_names(hosts: &[HostVerdict]) -> Vec<&str> {
    let names = hosts.iter().map(HostVerdict::node);
    let short = names.clone().map(|name| name.split('.').next().unwrap_or(name));
    if short.clone().all_unique() { short.collect() } else { names.collect() }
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
        let mut hosts = Vec::new();
        for (verdict, short_name) in report.hosts.iter().zip(short_names(&report.hosts)) {
            let ranks = ranks.remove(verdict.node()).unwrap_or_default();
            hosts.push(Host {
                verdict,
                short_name,
                ranks,
                findings: Vec::new(),
                link_status: HostStatus::Ok,
            });
        }
        hosts.sort_by_cached_key(|host| {
            let switches = host.switches().iter().map(|switch| natural_order(switch)).collect_vec();
            (switches, natural_order(host.verdict.node()))
        });
        let indices: HashMap<&str, usize> = hosts.iter().map(|host| host.verdict.node()).zip(0..).collect();
        for (index, finding) in
            report.findings.iter().enumerate().filter(|(_, finding)| !is_footnote(finding))
        {
            for &host in finding.hosts.iter().filter_map(|name| indices.get(name.as_str())) {
                hosts[host].findings.push(index);
                if matches!(finding.part, Part::Nic | Part::PeerLink | Part::Group) {
                    hosts[host].link_status = hosts[host].link_status.max(finding.status);
                }
            }
        }
        Self { report, hosts, indices }
    }

    /// The index of a rank's host.
    pub fn host_of(&self, rank: usize) -> usize {
        self.indices[self.report.ranks[rank].node()]
    }

    pub fn with_status(&self, status: HostStatus) -> Vec<usize> {
        self.hosts.iter().positions(|host| host.verdict.status == status).collect()
    }
}

/// The ranks in rows or columns: one for each rank of a small job, for each host, or for each run of hosts.
pub struct Bands {
    pub all: Vec<Band>,
    /// The ranks of other hosts have none.
    pub of_rank: HashMap<usize, usize>,
    pub each: Span,
}

/// What a band stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Span {
    Rank,
    Host,
    Hosts(usize),
}

impl Bands {
    /// At most `most` bands for `hosts`. A run of hosts is named after the one whose `status` is the worst.
    pub fn of<'a>(
        hosts: impl IntoIterator<Item = &'a Host<'a>>,
        most: usize,
        status: impl Fn(&Host) -> HostStatus,
    ) -> Self {
        let hosts = hosts.into_iter().filter(|host| !host.ranks.is_empty()).collect_vec();
        let ranks: usize = hosts.iter().map(|host| host.ranks.len()).sum();
        let name = |host: &Host| shorten(host.short_name, LONGEST_NAME);
        let mut all = Vec::new();
        let mut of_rank = HashMap::new();
        if ranks > hosts.len() && (ranks <= FEW_RANKS || (hosts.len() == 1 && ranks <= most)) {
            for host in &hosts {
                let prefix = if hosts.len() > 1 { name(host) + " " } else { String::new() };
                for rank in &host.ranks {
                    of_rank.insert(rank.rank, all.len());
                    all.push(Band { name: format!("{prefix}rank {}", rank.rank), status: HostStatus::Ok });
                }
            }
            return Self { all, of_rank, each: Span::Rank };
        }
        let each = hosts.len().div_ceil(most).max(1);
        for run in hosts.chunks(each) {
            of_rank.extend(run.iter().flat_map(|host| &host.ranks).map(|rank| (rank.rank, all.len())));
            let worst = run.iter().min_by_key(|host| Reverse(status(host))).unwrap_or(&run[0]);
            all.push(Band { name: name(worst), status: status(worst) });
        }
        Self { all, of_rank, each: if each == 1 { Span::Host } else { Span::Hosts(each) } }
    }
}
