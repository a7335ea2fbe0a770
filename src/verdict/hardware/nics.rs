//! NIC ports that are down, slow, flapping or counting errors.
//!
//! Only the ports of a host's fabric, which carry the jobs' traffic, can make it faulty. Many nodes have ports that are
//! unused by design. So a port that was down all along is judged only by the other hosts, and by `--expect-nics`.

use std::collections::HashMap;

use itertools::Itertools;

use super::{
    FLEET,
    errors::{self, Counted},
};
use crate::{
    report::{
        Finding, Grade, Hardware, Port, Rank, RateSource, Report, Roster, meanings::MOST_RESTARTS_PER_HOUR,
    },
    verdict::inventory::majority,
};

/// What an InfiniBand or Slingshot port is taken to be worth at least, when it is weighed against Ethernet.
const LEAST_FABRIC_RATE: u64 = 100_000_000_000;

/// The rates that the hosts' ports of one name have, where they are up.
type Rates<'a> = HashMap<&'a String, Vec<u64>>;

/// A host's ports, with the rank that read them.
struct Host<'a> {
    rank: &'a Rank,
    /// The ports of the model of NIC that has most of the host's bandwidth.
    fabric: Vec<&'a Port>,
    /// Ports of other models that are as fast. They may be replaced cards, or serve storage.
    equals: Vec<&'a Port>,
    /// Those for storage, management and the like.
    spares: Vec<&'a Port>,
}

fn ports_of(rank: &Rank) -> &[Port] {
    rank.health.as_ref().map_or(&[], |health| &health.ports)
}

fn was_always_down(port: &Port) -> bool {
    port.up == Some(false) && port.was_up != Some(true)
}

impl<'a> Host<'a> {
    /// A port counts with the `best` rate that it has on any host, so a fault does not move it out of the fabric.
    fn of(rank: &'a Rank, best: &HashMap<&String, u64>) -> Self {
        let rate = |port: &Port| best.get(&port.name).copied().unwrap_or(0);
        let total = |ports: &[&Port]| ports.iter().map(|port| rate(port)).fold(0, u64::saturating_add);
        // A virtual function repeats its NIC's port, unless a container or a virtual machine shows nothing else.
        let are_all_virtual = ports_of(rank).iter().all(|port| port.virtual_function);
        let ports = ports_of(rank).iter().filter(|port| are_all_virtual || !port.virtual_function);
        let (ethernet, native): (Vec<&Port>, Vec<&Port>) = ports.clone().partition(|port| port.ethernet);
        let native_worth = total(&native).max(LEAST_FABRIC_RATE * native.len() as u64);
        let is_roce = native.is_empty() || total(&ethernet) > native_worth;
        let models =
            if is_roce { ethernet } else { native }.into_iter().into_group_map_by(|port| &port.model);
        let largest = models.into_iter().max_by_key(|(model, ports)| (total(ports), ports.len(), *model));
        let fabric = largest.map(|(_, ports)| ports).unwrap_or_default();
        let fabric_rate = fabric.iter().map(|port| rate(port)).max();
        let (equals, spares) = ports
            .filter(|port| !fabric.contains(port))
            .partition(|port| port.ethernet == is_roce && Some(rate(port)) >= fabric_rate);
        Self { rank, fabric, equals, spares }
    }

    /// How many of `wanted` ports work. One of another model can stand in for a NIC that is absent, but not for one that
    /// is down. A port that went down during the run has a finding of its own, and one that cannot be read has none.
    fn working(&self, wanted: usize) -> usize {
        let count = |ports: &[&Port]| ports.iter().filter(|port| !was_always_down(port)).count();
        count(&self.fabric) + count(&self.equals).min(wanted.saturating_sub(self.fabric.len()))
    }

    fn fast_ports(&self) -> impl Iterator<Item = &'a Port> + Clone {
        self.fabric.iter().chain(&self.equals).copied()
    }

    fn ports(&self) -> impl Iterator<Item = &'a Port> + Clone {
        self.fast_ports().chain(self.spares.iter().copied())
    }

    fn finding(&self, all: &[Rank], evidence: Hardware) -> Finding {
        Finding::on_ranks(all, vec![self.rank.rank], evidence)
    }
}

fn at_most_suspect(finding: Finding) -> Finding {
    let grade = finding.grade().min(Grade::SUSPECT);
    finding.graded(grade)
}

pub fn find(report: &Report) -> Vec<Finding> {
    let Report { ranks, roster, .. } = report;
    // Of a host's ranks, the first that has ports stands for it.
    let readers = ranks.iter().sorted_by_key(|rank| ports_of(rank).is_empty()).unique_by(|rank| rank.node());
    let by_model = readers.into_group_map_by(|rank| &rank.device.name);
    let mut findings = Vec::new();
    for (_, readers) in by_model.into_iter().sorted_by_key(|(name, _)| *name) {
        let ports = readers.iter().flat_map(|rank| ports_of(rank));
        let rates: Rates =
            ports.filter_map(|port| Some((&port.name, port.bits_per_second?))).into_group_map();
        let best = rates.iter().filter_map(|(&name, rates)| Some((name, *rates.iter().max()?))).collect();
        let hosts = readers.into_iter().map(|rank| Host::of(rank, &best)).collect_vec();
        findings.extend(too_few_ports(ranks, &hosts, roster.nics));
        findings.extend(odd_ports(ranks, &hosts, &rates, roster));
        let fast = hosts.iter().flat_map(|host| host.fast_ports().filter_map(|port| counted(host, port)));
        findings.extend(errors::find(ranks, &fast.collect_vec()));
        let spares = hosts.iter().flat_map(|host| host.spares.iter().filter_map(|port| counted(host, port)));
        findings.extend(errors::find(ranks, &spares.collect_vec()).into_iter().map(at_most_suspect));
    }
    findings
}

fn counted<'a>(host: &Host<'a>, port: &'a Port) -> Option<Counted<'a>> {
    let seconds = host.rank.health.as_ref()?.seconds;
    (port.was_up != Some(false)).then_some(Counted {
        rank: host.rank,
        port: Some(&port.name),
        errors: &port.errors,
        seconds,
    })
}

/// A host must have as many ports as are `expected`, and as many as most hosts.
fn too_few_ports(ranks: &[Rank], hosts: &[Host], expected: Option<usize>) -> Vec<Finding> {
    // A host that shows no port at all may be in a container that hides them.
    let shows_ports = |host: &Host| !host.fabric.is_empty();
    let usual = majority(hosts.iter().filter(|host| shows_ports(host)).map(|host| host.working(usize::MAX)));
    let finding = |host: &Host| {
        let is_short = |&wanted: &usize| host.working(wanted) < wanted;
        let stated = expected.filter(is_short);
        let wanted = stated.or(usual.filter(|usual| shows_ports(host) && is_short(usual)))?;
        let mut down = host.fast_ports().filter(|port| was_always_down(port)).collect_vec();
        // Where the whole fabric of a lone host is down, no rate tells its ports from the spare ones.
        if down.is_empty() && stated.is_some() {
            down.extend(host.ports().filter(|port| was_always_down(port) && !port.ethernet));
        }
        let down = down.iter().map(|port| port.name.clone()).collect();
        let up = host.working(wanted);
        Some(host.finding(ranks, Hardware::FewPorts { up, wanted, is_stated: stated.is_some(), down }))
    };
    hosts.iter().filter_map(finding).collect()
}

/// What is wrong with single ports.
///
/// In a fleet, a port's rate is compared with that of the same port of the other hosts. Otherwise it is compared with
/// its host's ports of the same model, one of which may be slower by design.
fn odd_ports(ranks: &[Rank], hosts: &[Host], rates: &Rates, roster: &Roster) -> Vec<Finding> {
    let is_fleet = hosts.iter().filter(|host| !host.fabric.is_empty()).count() >= FLEET;
    let kind = |host: &Host, port: &Port| {
        (if is_fleet { &port.name } else { &host.rank.host }.clone(), port.model.clone(), port.ethernet)
    };
    let rated = hosts.iter().flat_map(|host| {
        host.ports().filter_map(move |port| Some((kind(host, port), port.bits_per_second?)))
    });
    let usual_rates: HashMap<_, u64> = rated
        .into_group_map()
        .into_iter()
        .filter_map(|(kind, rates)| Some((kind, majority(rates)?)))
        .collect();
    let mut findings = Vec::new();
    for host in hosts {
        // Beyond the number that is expected, ports of the fabric's model may be slower by design.
        let stated_rate = roster.nic_bits_per_second.filter(|&stated| {
            let at_rate = host.fast_ports().filter(|port| port.bits_per_second >= Some(stated)).count();
            roster.nics.is_none_or(|wanted| at_rate < wanted)
        });
        for port in host.ports() {
            let is_spare = host.spares.contains(&port);
            let name = || port.name.clone();
            let mut found = Vec::new();
            if port.was_up == Some(true) && port.up == Some(false) {
                found.push(Hardware::PortLost { port: name() });
            }
            if is_spare
                && was_always_down(port)
                && 2 * rates.get(&port.name).map_or(0, Vec::len) > hosts.len()
            {
                found.push(Hardware::SparePortDown { port: name() });
            }
            if let Some(restarts) = port.restarts_in_last_hour.filter(|&count| count > MOST_RESTARTS_PER_HOUR)
            {
                found.push(Hardware::Flapping { port: name(), restarts });
            }
            if let Some(bits_per_second) = port.bits_per_second {
                let peers = if is_fleet { RateSource::OtherHosts } else { RateSource::OwnHost };
                let stated = stated_rate.filter(|_| !is_spare).map(|rate| (rate, RateSource::Stated));
                let usual = usual_rates.get(&kind(host, port)).map(|&rate| (rate, peers));
                if let Some((usual, source)) =
                    stated.into_iter().chain(usual).find(|&(rate, _)| bits_per_second < rate)
                {
                    found.push(Hardware::SlowPort { port: name(), bits_per_second, usual, source });
                }
            }
            for evidence in found {
                let finding = host.finding(ranks, evidence);
                findings.push(if is_spare { at_most_suspect(finding) } else { finding });
            }
        }
    }
    findings
}
