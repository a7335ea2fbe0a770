//! What a GPU's state shows by itself, and beside the other GPUs of its model.

use std::collections::HashMap;

use itertools::Itertools;

use super::{
    FLEET,
    errors::{self, Counted},
};
use crate::{
    report::{
        Finding, GpuLinks, Grade, Hardware, Health, NvmlStatus, Rank, RecoveryAction, Registration,
        meanings::MANY_SINCE_RESET,
    },
    statistics::lower_median,
    types::DeviceKind,
};

/// Air that has passed one GPU warms the next, so healthy GPUs of one node differ by many degrees.
const HOTTER_CELSIUS: f64 = 25.0;
const FEWEST_TO_COMPARE_HEAT: usize = 3;
/// Cards such as the A40 have this many NVLinks, for a bridge that need not be fitted.
const LINKS_OF_A_BRIDGE: usize = 4;

type LinksOf = fn(&Health) -> Option<GpuLinks>;
const LINKS: [(&str, LinksOf); 2] = [("NVLink", |health| health.nvlink), ("C2C", |health| health.c2c)];

/// One GPU with its state, and the first of the ranks that used it.
#[derive(Clone, Copy)]
struct Gpu<'a> {
    rank: &'a Rank,
    health: &'a Health,
}

impl Gpu<'_> {
    fn finding(&self, all: &[Rank], evidence: Hardware) -> Finding {
        Finding::on_ranks(all, vec![self.rank.rank], evidence)
    }

    /// Whether its board wires it to its node's other GPUs, as an SXM board does.
    fn is_wired(&self) -> bool {
        !self.rank.device.is_pcie_card()
            && self.health.nvlink.is_some_and(|links| links.present > LINKS_OF_A_BRIDGE)
    }
}

pub fn find(ranks: &[Rank]) -> Vec<Finding> {
    let on_gpus = ranks.iter().filter(|rank| rank.device.kind == DeviceKind::Cuda);
    let gpus = on_gpus.filter_map(|rank| Some(Gpu { rank, health: rank.health.as_ref()? }));
    let gpus = gpus.unique_by(|gpu| (gpu.rank.node(), &gpu.rank.device.uuid));
    let mut findings = Vec::new();
    for (_, model) in
        gpus.into_group_map_by(|gpu| &gpu.rank.device.name).into_iter().sorted_by_key(|(name, _)| *name)
    {
        for gpu in &model {
            findings
                .extend(own_evidence(gpu.health).into_iter().map(|evidence| gpu.finding(ranks, evidence)));
        }
        findings.extend(unregistered(ranks, &model));
        findings.extend(fewer_nvlinks(ranks, &model));
        findings.extend(fewer_c2c_links(ranks, &model));
        findings.extend(slow_pcie(ranks, &model));
        findings.extend(hotter_memory(ranks, &model));
        let counted = model.iter().map(|gpu| Counted {
            rank: gpu.rank,
            port: None,
            errors: &gpu.health.link_errors,
            seconds: gpu.health.seconds,
        });
        findings.extend(errors::find(ranks, &counted.collect_vec()));
    }
    findings
}

/// What needs no other GPU to compare with.
fn own_evidence(health: &Health) -> Vec<Hardware> {
    let mut found = Vec::new();
    let statuses = health.statuses.iter().copied().chain(health.lost.then_some(NvmlStatus::GpuLost));
    found.extend(statuses.unique().map(|status| Hardware::Answered { status }));
    let corrected = health.ecc_corrected.unwrap_or(0);
    let uncorrected = health.ecc_uncorrected.unwrap_or(0);
    if corrected > 0 || uncorrected > 0 {
        found.push(Hardware::Ecc { corrected, uncorrected, seconds: health.seconds });
    }
    if let Some(corrected) = health.ecc_corrected_before.filter(|&count| count >= MANY_SINCE_RESET) {
        found.push(Hardware::EarlierEcc { corrected });
    }
    // Rows that were remapped in the past are repaired, and no fault.
    match health.row_remaps {
        Some(remaps) if remaps.failed => found.push(Hardware::RemapFailed),
        Some(remaps) if remaps.pending => found.push(Hardware::RemapPending),
        _ => {}
    }
    match health.sram {
        Some(sram) if sram.threshold_exceeded => found.push(Hardware::SramThreshold),
        Some(sram) if sram.uncorrected > 0 => found.push(Hardware::Sram { uncorrected: sram.uncorrected }),
        _ => {
            let earlier = health.sram_uncorrected_before.filter(|&count| count > 0);
            found.extend(earlier.map(|uncorrected| Hardware::EarlierSram { uncorrected }));
        }
    }
    if let Some(action) = health.recovery_action.filter(|&action| action != RecoveryAction::None) {
        found.push(Hardware::NeedsRecovery { action });
    }
    for (kind, links_of) in LINKS {
        if let Some(links) = links_of(health).filter(|links| links.went_down > 0) {
            found.push(Hardware::LinksLost { kind, lost: links.went_down });
        }
    }
    if let Some((celsius, limit_celsius)) = health.memory_celsius.zip(health.memory_limit_celsius)
        && limit_celsius > 0.0
        && celsius >= limit_celsius
    {
        found.push(Hardware::OverheatedMemory { celsius, limit_celsius });
    }
    if let Some(occupancy) = health.occupancy.filter(|occupancy| occupancy.busy) {
        let processes = occupancy.processes.filter(|&count| count > 0);
        found.push(Hardware::Busy { processes, used_bytes: occupancy.used_bytes });
    }
    found.extend(health.xids.iter().map(|&xid| Hardware::RaisedXid { xid }));
    found
}

/// The GPUs of each node that has several, though a launcher or a prolog may show only one of them.
fn nodes_with_peers<'a>(model: &[Gpu<'a>]) -> HashMap<&'a str, Vec<Gpu<'a>>> {
    let mut nodes = model.iter().copied().into_group_map_by(|gpu| gpu.rank.node());
    nodes.retain(|_, gpus| gpus.len() > 1 || gpus[0].rank.visible_gpus > Some(1));
    nodes
}

/// A lone GPU, as in a virtual machine, needs no fabric.
fn unregistered(ranks: &[Rank], model: &[Gpu]) -> Vec<Finding> {
    let nodes = nodes_with_peers(model);
    let finding = |gpu: &Gpu| {
        let registration = gpu.health.fabric.filter(|&registration| registration != Registration::Done)?;
        Some(gpu.finding(ranks, Hardware::Unregistered { has_failed: registration == Registration::Failed }))
    };
    model.iter().filter(|gpu| nodes.contains_key(gpu.rank.node())).filter_map(finding).collect()
}

/// The upper median of the links that are up, since one that fails between two of four GPUs is missing from half of them.
fn usual_links(model: &[Gpu], links_of: LinksOf) -> usize {
    let counts = model.iter().filter_map(|gpu| Some(links_of(gpu.health)?.up)).sorted().collect_vec();
    counts.get(counts.len() / 2).copied().unwrap_or(0)
}

/// A board may leave some links unused, but as many on each of its GPUs, and never all.
fn fewer_nvlinks(ranks: &[Rank], model: &[Gpu]) -> Vec<Finding> {
    let nodes = nodes_with_peers(model);
    let of_model = usual_links(model, |health| health.nvlink);
    let mut findings = Vec::new();
    for gpu in model {
        let Some(GpuLinks { present, up, went_down }) = gpu.health.nvlink else { continue };
        let node = nodes.get(gpu.rank.node()).map_or(&[][..], Vec::as_slice);
        if gpu.health.mig || node.iter().any(|peer| peer.health.mig) {
            continue;
        }
        let wired = node.iter().filter(|peer| peer.is_wired());
        let usual =
            wired.filter_map(|peer| peer.health.nvlink).map(|links| links.up).fold(of_model, usize::max);
        if up + went_down < usual {
            let grade = if up == 0 && !gpu.is_wired() { Grade::SUSPECT } else { Grade::FAULT };
            findings.push(gpu.finding(ranks, Hardware::FewLinks { kind: "NVLink", up, usual }).graded(grade));
        } else if up + went_down == 0 && gpu.is_wired() && !node.is_empty() {
            findings.push(gpu.finding(ranks, Hardware::NoNvlink { links: present }));
        }
    }
    findings
}

fn fewer_c2c_links(ranks: &[Rank], model: &[Gpu]) -> Vec<Finding> {
    let usual = usual_links(model, |health| health.c2c);
    let finding = |gpu: &Gpu| {
        let links = gpu.health.c2c.filter(|links| links.up + links.went_down < usual)?;
        Some(gpu.finding(ranks, Hardware::FewLinks { kind: "C2C", up: links.up, usual }))
    };
    model.iter().filter_map(finding).collect()
}

/// Where no GPU of a whole fleet has a better link, the hosts were built so.
fn slow_pcie(ranks: &[Rank], model: &[Gpu]) -> Vec<Finding> {
    let links = model.iter().filter_map(|gpu| Some((gpu, gpu.health.pcie?))).collect_vec();
    let is_fleet = links.iter().unique_by(|(gpu, _)| gpu.rank.node()).count() >= FLEET;
    let best = links.iter().map(|(_, link)| (link.generation, link.width)).max();
    let slow = links
        .iter()
        .filter(|(_, link)| link.generation < link.most_generation || link.width < link.most_width);
    let (by_design, degraded): (Vec<&(&Gpu, _)>, Vec<_>) =
        slow.partition(|(_, link)| is_fleet && Some((link.generation, link.width)) == best);
    let mut findings =
        degraded.iter().map(|(gpu, link)| gpu.finding(ranks, Hardware::SlowPcie(*link))).collect_vec();
    if let Some(&&(_, link)) = by_design.first() {
        let these = by_design.iter().map(|(gpu, _)| gpu.rank.rank).collect();
        findings.push(Finding::on_ranks(ranks, these, Hardware::SlowPcie(link)).graded(Grade::NOTE));
    }
    findings
}

/// A GPU that another job is using has had another load.
fn hotter_memory(ranks: &[Rank], model: &[Gpu]) -> Vec<Finding> {
    let idle = model.iter().filter(|gpu| !gpu.health.is_busy());
    let readings = idle.filter_map(|gpu| Some((gpu, gpu.health.memory_celsius?))).collect_vec();
    if readings.len() < FEWEST_TO_COMPARE_HEAT {
        return Vec::new();
    }
    let usual_celsius = lower_median(readings.iter().map(|&(_, celsius)| celsius));
    let hotter = readings.iter().filter(|&&(_, celsius)| celsius >= usual_celsius + HOTTER_CELSIUS);
    hotter
        .map(|&(gpu, celsius)| gpu.finding(ranks, Hardware::HotterMemory { celsius, usual_celsius }))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{
        HostStatus::{self, Faulty},
        Pcie, Report,
    };

    /// The hosts that are faulty, when each has one GPU with this generation and width.
    fn accused(links: &[(u32, u32)]) -> Vec<(usize, HostStatus)> {
        let first = Report::fixture().ranks.remove(0);
        let rank = |(rank, &(generation, width)): (usize, &(u32, u32))| {
            let pcie = Some(Pcie { generation, width, most_generation: 5, most_width: 16 });
            Rank {
                rank,
                host: format!("n{rank}"),
                health: Some(Health { pcie, ..Health::default() }),
                ..first.clone()
            }
        };
        let findings = find(&links.iter().enumerate().map(rank).collect_vec());
        let against = findings.iter().filter(|finding| finding.status != HostStatus::Ok);
        against.map(|finding| (finding.ranks[0], finding.status)).collect()
    }

    #[test]
    fn a_narrow_or_slow_pcie_link_is_a_fault_unless_a_whole_fleet_has_no_better() {
        assert_eq!(accused(&[(5, 16)]), []);
        assert_eq!(accused(&[(5, 8)]), [(0, Faulty)]);
        assert_eq!(accused(&[(3, 16)]), [(0, Faulty)]);
        assert_eq!(accused(&[(5, 8); 3]), []);
        assert_eq!(accused(&[(5, 8), (5, 4), (5, 8)]), [(1, Faulty)]);
        assert_eq!(accused(&[(5, 8), (5, 16), (5, 8)]), [(0, Faulty), (2, Faulty)]);
    }
}
