//! InfiniBand and Slingshot ports that are down, slow or counting errors.
//!
//! Many nodes have ports that are unused by design. So a port that was down all along is judged only by the other
//! hosts, or by `--expect-nics`.

use std::collections::HashMap;

use itertools::Itertools;

use super::errors::{self, Counted};
use crate::{
    report::{Finding, Hardware, Port, Rank, Report},
    verdict::inventory::majority,
};

/// From this many hosts, one of them can differ from a majority.
const FLEET: usize = 3;

/// A host's ports, with the rank that read them.
struct Host<'a> {
    rank: &'a Rank,
    ports: &'a [Port],
    seconds: Option<f64>,
}

impl<'a> Host<'a> {
    fn of(rank: &'a Rank) -> Self {
        let health = rank.health.as_ref();
        Self {
            rank,
            ports: health.map_or(&[], |health| &health.ports),
            seconds: health.and_then(|health| health.seconds),
        }
    }

    /// A port that went down during the run has a finding of its own, and one that cannot be read has none.
    fn working(&self) -> usize {
        self.ports.iter().filter(|port| !was_always_down(port)).count()
    }

    fn finding(&self, all: &[Rank], evidence: Hardware) -> Finding {
        Finding::on_ranks(all, vec![self.rank.rank], evidence)
    }
}

fn was_always_down(port: &Port) -> bool {
    port.up == Some(false) && port.was_up != Some(true)
}

pub fn find(report: &Report) -> Vec<Finding> {
    let ranks = &report.ranks;
    // Of a host's ranks, the first that has ports stands for it.
    let all = ranks.iter().map(Host::of).sorted_by_key(|host| host.ports.is_empty());
    let hosts = all.unique_by(|host| host.rank.node());
    let by_model = hosts.into_group_map_by(|host| &host.rank.device.name);
    let mut findings = Vec::new();
    for (_, alike) in by_model.into_iter().sorted_by_key(|(name, _)| *name) {
        findings.extend(too_few_ports(ranks, &alike, report.roster.nics));
        findings.extend(lost_ports(ranks, &alike));
        findings.extend(slow_ports(ranks, &alike));
        let counted = alike.iter().flat_map(|host| {
            host.ports.iter().filter(|port| port.was_up != Some(false)).map(|port| Counted {
                rank: host.rank,
                port: Some(&port.name),
                errors: &port.errors,
                seconds: host.seconds,
            })
        });
        findings.extend(errors::find(ranks, &counted.collect_vec()));
    }
    findings
}

fn too_few_ports(ranks: &[Rank], hosts: &[Host], expected: Option<usize>) -> Vec<Finding> {
    // A host that shows no port at all may be in a container that hides them.
    let is_judged = |host: &&Host| expected.is_some() || !host.ports.is_empty();
    let usual = majority(hosts.iter().filter(is_judged).map(Host::working));
    let Some(wanted) = expected.or(usual) else { return Vec::new() };
    let finding = |host: &Host| {
        let down =
            host.ports.iter().filter(|port| was_always_down(port)).map(|port| port.name.clone()).collect();
        host.finding(
            ranks,
            Hardware::FewPorts { up: host.working(), wanted, is_stated: expected.is_some(), down },
        )
    };
    hosts.iter().filter(is_judged).filter(|host| host.working() < wanted).map(finding).collect()
}

fn lost_ports(ranks: &[Rank], hosts: &[Host]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for host in hosts {
        for port in host.ports.iter().filter(|port| port.was_up == Some(true) && port.up == Some(false)) {
            findings.push(host.finding(ranks, Hardware::PortLost { port: port.name.clone() }));
        }
    }
    findings
}

/// In a fleet, a port is compared with the same port of the other hosts. Otherwise it is compared with its host's
/// ports of the same model, one of which may be slower by design.
fn slow_ports<'a>(ranks: &[Rank], hosts: &'a [Host]) -> Vec<Finding> {
    let is_fleet = hosts.iter().filter(|host| !host.ports.is_empty()).count() >= FLEET;
    let kind =
        |host: &'a Host, port: &'a Port| (if is_fleet { &port.name } else { &host.rank.host }, &port.model);
    let rated = || {
        hosts.iter().flat_map(|host| {
            host.ports.iter().filter_map(move |port| Some((host, port, port.bits_per_second?)))
        })
    };
    let rates = rated().map(|(host, port, rate)| (kind(host, port), rate)).into_group_map();
    let usual: HashMap<_, u64> =
        rates.into_iter().filter_map(|(kind, rates)| Some((kind, majority(rates)?))).collect();
    let finding = |(host, port, rate): (&'a Host, &'a Port, u64)| {
        let usual = *usual.get(&kind(host, port)).filter(|&&usual| rate < usual)?;
        Some(host.finding(
            ranks,
            Hardware::SlowPort { port: port.name.clone(), bits_per_second: rate, usual, is_fleet },
        ))
    };
    rated().filter_map(finding).collect()
}
