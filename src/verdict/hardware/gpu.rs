//! What a GPU's state shows by itself, and beside the other GPUs of its model.

use itertools::Itertools;

use super::errors::{self, Counted};
use crate::{
    report::{Finding, GpuLinks, Grade, Hardware, Health, Rank, RecoveryAction},
    statistics::lower_median,
    types::DeviceKind,
};

/// Air that has passed one GPU warms the next, so healthy GPUs of one node differ by many degrees.
const HOTTER_CELSIUS: f64 = 25.0;
const FEWEST_TO_COMPARE_HEAT: usize = 3;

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
        for (kind, links_of) in LINKS {
            findings.extend(fewer_links(ranks, &model, kind, links_of));
        }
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
    if health.lost {
        found.push(Hardware::Lost);
    }
    let corrected = health.ecc_corrected.unwrap_or(0);
    let uncorrected = health.ecc_uncorrected.unwrap_or(0);
    if corrected > 0 || uncorrected > 0 {
        found.push(Hardware::Ecc { corrected, uncorrected });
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
        _ => {}
    }
    if let Some(action) = health.recovery_action.filter(|&action| action != RecoveryAction::None) {
        found.push(Hardware::NeedsRecovery { action });
    }
    if let Some(pcie) =
        health.pcie.filter(|pcie| pcie.generation < pcie.most_generation || pcie.width < pcie.most_width)
    {
        found.push(Hardware::SlowPcie(pcie));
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

/// A board may leave links unused, so only the other GPUs show how many should be up.
fn fewer_links(ranks: &[Rank], model: &[Gpu], kind: &'static str, links_of: LinksOf) -> Vec<Finding> {
    let linked = model.iter().filter_map(|gpu| Some((gpu, links_of(gpu.health)?))).collect_vec();
    // The upper median, since a link that fails between two of four GPUs is missing from half of them.
    let Some(usual) = linked.iter().map(|(_, links)| links.up).sorted().nth(linked.len() / 2) else {
        return Vec::new();
    };
    let finding = |&(gpu, links): &(&Gpu, GpuLinks)| {
        let finding = gpu.finding(ranks, Hardware::FewLinks { kind, up: links.up, usual });
        if links.up == 0 && gpu.rank.device.is_pcie_card() { finding.graded(Grade::SUSPECT) } else { finding }
    };
    linked.iter().filter(|(_, links)| links.up + links.went_down < usual).map(finding).collect()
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
    use crate::report::Pcie;

    #[test]
    fn a_narrow_or_slow_pcie_link_is_found() {
        let is_found = |generation: u32, width: u32| {
            let link = Pcie { generation, width, most_generation: 5, most_width: 16 };
            !own_evidence(&Health { pcie: Some(link), ..Health::default() }).is_empty()
        };
        assert!(!is_found(5, 16) && is_found(5, 8) && is_found(3, 16));
    }
}
