//! InfiniBand and Slingshot ports that are down, slow or counting errors.
//!
//! Many nodes have ports that are unused by design. So a port that was down all along is judged only by the other
//! hosts, or by `--expect-nics`.

use std::collections::HashMap;

use itertools::Itertools;

use super::{
    Weight,
    errors::{self, Counted},
};
use crate::{
    report::{Finding, FindingCode, Port, Rank, Report},
    verdict::{
        charge::{Charge, Component, list},
        inventory::majority,
    },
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

    fn charge(&self, all: &[Rank], code: FindingCode, weight: Weight, text: &str) -> Charge {
        weight.charge(Finding::about(code, all, vec![self.rank.rank], text))
    }
}

fn was_always_down(port: &Port) -> bool {
    port.up == Some(false) && port.was_up != Some(true)
}

pub fn find(report: &Report) -> Vec<Charge> {
    let ranks = &report.ranks;
    // Of a host's ranks, the first that has ports stands for it.
    let all = ranks.iter().map(Host::of).sorted_by_key(|host| host.ports.is_empty());
    let hosts = all.unique_by(|host| host.rank.node());
    let by_model = hosts.into_group_map_by(|host| &host.rank.device.name);
    let mut charges = Vec::new();
    for (_, alike) in by_model.into_iter().sorted_by_key(|(name, _)| *name) {
        charges.extend(too_few_ports(ranks, &alike, report.roster.nics));
        charges.extend(lost_ports(ranks, &alike));
        charges.extend(slow_ports(ranks, &alike));
        let counted = alike.iter().flat_map(|host| {
            host.ports.iter().filter(|port| port.was_up != Some(false)).map(|port| Counted {
                rank: host.rank,
                name: format!("port {}", port.name),
                errors: &port.errors,
                seconds: host.seconds,
            })
        });
        charges.extend(errors::find(ranks, FindingCode::NicErrors, &counted.collect_vec()));
    }
    charges.into_iter().map(|charge| Charge { component: Component::Nic, ..charge }).collect()
}

fn too_few_ports(ranks: &[Rank], hosts: &[Host], expected: Option<usize>) -> Vec<Charge> {
    // A host that shows no port at all may be in a container that hides them, or in an older report.
    let is_judged = |host: &&Host| expected.is_some() || !host.ports.is_empty();
    let usual = majority(hosts.iter().filter(is_judged).map(Host::working));
    let Some(wanted) = expected.or(usual) else { return Vec::new() };
    let charge = |host: &Host| {
        let down =
            host.ports.iter().filter(|port| was_always_down(port)).map(|port| &port.name).collect_vec();
        let reference = if expected.is_some() {
            format!("{wanted} are expected")
        } else {
            format!("most hosts have {wanted}")
        };
        let (weight, cause) = match (down.is_empty(), expected) {
            (false, _) => (Weight::Fault, format!("down: {}", list(&down))),
            (true, Some(_)) => (Weight::Fault, "a NIC is missing".to_owned()),
            (true, None) => (Weight::Suspicious, "a NIC may be missing".to_owned()),
        };
        let text = format!("has {} NIC ports up, where {reference}; {cause}", host.working());
        host.charge(ranks, FindingCode::NicDown, weight, &text)
    };
    hosts.iter().filter(is_judged).filter(|host| host.working() < wanted).map(charge).collect()
}

fn lost_ports(ranks: &[Rank], hosts: &[Host]) -> Vec<Charge> {
    let mut charges = Vec::new();
    for host in hosts {
        for port in host.ports.iter().filter(|port| port.was_up == Some(true) && port.up == Some(false)) {
            let text = format!("port {} went down during the run; check its cable", port.name);
            charges.push(host.charge(ranks, FindingCode::NicDown, Weight::Fault, &text));
        }
    }
    charges
}

/// In a fleet, a port is compared with the same port of the other hosts. Otherwise it is compared with its host's
/// ports of the same model, one of which may be slower by design.
fn slow_ports<'a>(ranks: &[Rank], hosts: &'a [Host]) -> Vec<Charge> {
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
    let charge = |(host, port, rate): (&'a Host, &'a Port, u64)| {
        let usual = *usual.get(&kind(host, port)).filter(|&&usual| rate < usual)?;
        let (weight, others) = if is_fleet {
            (Weight::Fault, "that of most hosts runs")
        } else {
            (Weight::Suspicious, "most of the host's ports run")
        };
        let [rate, usual] = [rate, usual].map(|bits| bits as f64 / 1e9);
        let text =
            format!("port {} runs at {rate} Gb/s, where {others} at {usual}; check its cable", port.name);
        Some(host.charge(ranks, FindingCode::NicDegraded, weight, &text))
    };
    rated().filter_map(charge).collect()
}
