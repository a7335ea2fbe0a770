//! What hardware and runs are known by, from one report to the next.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;

use crate::{
    report::{MergedRun, Part, Rank, Report, Roster},
    types::HostList,
};

/// A GPU, or a rank's share of a CPU.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Identity {
    pub seat: Seat,
    gpu: Option<String>,
}

/// Where a GPU or CPU rank is. A new GPU in the seat of another has replaced it.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Seat {
    node: String,
    /// A whole GPU's PCI address, or else its UUID.
    slot: Option<String>,
    /// The local rank or, with a GPU, the rank's place among those that share it.
    place: usize,
}

pub fn identities(ranks: &[Rank]) -> Vec<Identity> {
    let gpus_at = ranks
        .iter()
        .unique_by(|rank| (rank.node(), &rank.device.uuid))
        .counts_by(|rank| (rank.node(), &rank.device.pci));
    let mut users: HashMap<(&str, &String), usize> = HashMap::new();
    let mut identities = Vec::new();
    for rank in ranks {
        let device = &rank.device;
        let place = match &device.uuid {
            Some(uuid) => *users.entry((rank.node(), uuid)).and_modify(|users| *users += 1).or_default(),
            None => rank.local_rank,
        };
        // MIG slices share an address.
        let is_whole = !device.is_named("mig") && gpus_at.get(&(rank.node(), &device.pci)) == Some(&1);
        let slot = device.pci.clone().filter(|_| is_whole).or(device.uuid.clone());
        identities.push(Identity {
            seat: Seat { node: rank.node().to_owned(), slot, place },
            gpu: device.uuid.clone(),
        });
    }
    identities
}

/// As in `nid001 GPU 0009:01:00.0`, `nid001 GPU 0009:01:00.0 to nid002 GPU 0009:01:00.0` or `4 ranks on nid001`.
pub fn name(all: &[Rank], part: Part, ranks: &[usize]) -> String {
    let one = |rank: &Rank| match rank.device.pci.as_ref().or(rank.device.uuid.as_ref()) {
        Some(gpu) => format!("{} GPU {gpu}", rank.node()),
        None => format!("{} local rank {}", rank.node(), rank.local_rank),
    };
    if part == Part::Group {
        let hosts: HostList = ranks.iter().map(|&rank| all[rank].node()).collect();
        return format!("{} ranks on {}", ranks.len(), hosts.brief());
    }
    ranks.iter().map(|&rank| one(&all[rank])).join(" to ")
}

/// The runs that a report holds, each by its id and its first host.
pub fn runs(report: &Report) -> Vec<(String, Option<String>)> {
    let first_host = |ranks: &mut dyn Iterator<Item = &Rank>| ranks.map(Rank::node).min().map(str::to_owned);
    match &report.merged {
        None => vec![(report.run.id.clone(), first_host(&mut report.ranks.iter()))],
        Some(merged) => {
            let of_run = |run: &MergedRun| {
                (run.id.clone(), first_host(&mut run.ranks.iter().filter_map(|&rank| report.ranks.get(rank))))
            };
            merged.runs.iter().map(of_run).collect()
        }
    }
}

/// The hosts that a fleet has lost. If it has not shrunk, or most of its hosts are new, it is another allocation.
/// A roster says by itself who should be there.
pub fn absent_hosts(before: &BTreeSet<String>, now: &BTreeSet<String>, roster: &Roster) -> BTreeSet<String> {
    let has_shrunk = now.len() < before.len() && 2 * now.intersection(before).count() > now.len();
    if has_shrunk && roster.hosts.is_empty() { before - now } else { BTreeSet::new() }
}
