//! What a GPU's state shows without comparing it with any other's.

use itertools::Itertools;

use super::{Gpu, Weight};
use crate::{
    report::{FindingCode, Health, Pcie, Rank, RecoveryAction},
    types::format_bytes,
    verdict::charge::Charge,
};

struct Sign {
    code: FindingCode,
    weight: Weight,
    /// Follows the GPU's name.
    text: String,
}

fn sign(code: FindingCode, weight: Weight, text: impl Into<String>) -> Option<Sign> {
    Some(Sign { code, weight, text: text.into() })
}

pub fn find(ranks: &[Rank], gpu: Gpu) -> Vec<Charge> {
    let rules = [lost, ecc, row_remaps, sram, recovery_action, pcie, lost_links, overheated_memory, busy];
    let signs = rules.iter().filter_map(|rule| rule(gpu.health)).chain(xids(gpu.health));
    signs.map(|Sign { code, weight, text }| gpu.charge(ranks, code, weight, &text)).collect()
}

fn lost(health: &Health) -> Option<Sign> {
    sign(FindingCode::GpuLost, Weight::Damage, "has fallen off the bus; reboot the node")
        .filter(|_| health.lost)
}

fn ecc(health: &Health) -> Option<Sign> {
    let corrected = health.ecc_corrected.unwrap_or(0);
    let uncorrected = health.ecc_uncorrected.unwrap_or(0);
    let (weight, fix) = match (corrected, uncorrected) {
        (0, 0) => return None,
        (_, 0) => (Weight::Fault, "watch `nvidia-smi -q -d ECC,ROW_REMAPPER`"),
        _ => (Weight::Damage, "drain the node"),
    };
    let counts = format!("{corrected} corrected and {uncorrected} uncorrected");
    sign(FindingCode::EccErrors, weight, format!("had {counts} ECC errors during the run; {fix}"))
}

/// Rows that were remapped in the past are repaired, and no fault.
fn row_remaps(health: &Health) -> Option<Sign> {
    let remaps = health.row_remaps?;
    if remaps.failed {
        return sign(FindingCode::RowRemap, Weight::Damage, "has a failed row remap; replace it");
    }
    sign(FindingCode::RowRemap, Weight::Fault, "has a pending row remap; reset it").filter(|_| remaps.pending)
}

fn sram(health: &Health) -> Option<Sign> {
    let sram = health.sram.filter(|sram| sram.threshold_exceeded || sram.uncorrected > 0)?;
    let text = if sram.threshold_exceeded {
        "has passed NVIDIA's threshold for SRAM errors; replace it".to_owned()
    } else {
        format!("had {} uncorrected SRAM errors during the run; reset it", sram.uncorrected)
    };
    sign(FindingCode::SramErrors, Weight::Damage, text)
}

fn recovery_action(health: &Health) -> Option<Sign> {
    let need = match health.recovery_action? {
        RecoveryAction::None => return None,
        RecoveryAction::GpuReset => "a reset",
        RecoveryAction::NodeReboot => "a reboot of its node",
        RecoveryAction::DrainP2p => "its peer-to-peer traffic drained",
        RecoveryAction::DrainAndReset => "its work drained, and a reset",
        RecoveryAction::Other => "the recovery action in `nvidia-smi -q`",
    };
    sign(FindingCode::RecoveryAction, Weight::Damage, format!("needs {need}, says its driver"))
}

fn pcie(health: &Health) -> Option<Sign> {
    let Pcie { generation, width, most_generation, most_width } = health.pcie?;
    let text = format!(
        "has PCIe {generation} x{width} under load, and could have {most_generation} x{most_width}; \
         reseat it, or check the slot's settings"
    );
    sign(FindingCode::PcieDegraded, Weight::Fault, text)
        .filter(|_| generation < most_generation || width < most_width)
}

fn lost_links(health: &Health) -> Option<Sign> {
    let kinds = [("NVLink", health.nvlink), ("C2C", health.c2c)];
    let (kind, count) = kinds
        .into_iter()
        .find_map(|(kind, links)| Some((kind, links.filter(|links| links.went_down > 0)?.went_down)))?;
    sign(
        FindingCode::LinkDown,
        Weight::Damage,
        format!("lost {count} {kind} link(s) during the run; reset it"),
    )
}

fn overheated_memory(health: &Health) -> Option<Sign> {
    let celsius = health.memory_celsius?;
    let limit = health.memory_limit_celsius.filter(|&limit| limit > 0.0 && celsius >= limit)?;
    let text = format!("has memory at {celsius} C, and its limit is {limit} C; check its cooling");
    sign(FindingCode::HotMemory, Weight::Fault, text)
}

fn busy(health: &Health) -> Option<Sign> {
    let occupancy = health.occupancy.filter(|occupancy| occupancy.busy)?;
    let processes =
        occupancy.processes.filter(|&count| count > 0).map(|count| format!("{count} other process(es)"));
    let memory = occupancy.used_bytes.map(|bytes| format!("{} in use", format_bytes(bytes)));
    let text = format!(
        "is busy, with {}; look for them in `nvidia-smi`",
        processes.iter().chain(&memory).join(" and ")
    );
    sign(FindingCode::GpuBusy, Weight::Suspicious, text)
}

fn xids(health: &Health) -> impl Iterator<Item = Sign> {
    health.xids.iter().filter_map(|&xid| {
        let (weight, meaning) = match xid {
            13 | 31 | 43 | 45 => (Weight::Harmless, "which a program's own error usually causes"),
            48 | 94 | 95 | 140 => (Weight::Damage, "an uncorrectable memory error; drain the node"),
            64 => (Weight::Damage, "a failed row remap; replace it"),
            74 => (Weight::Damage, "an NVLink error; reset it"),
            79 => (Weight::Damage, "for falling off the bus; reboot the node"),
            119 | 120 => (Weight::Damage, "a failure of its GSP; reset it"),
            _ => (Weight::Suspicious, "which the kernel's log explains"),
        };
        sign(FindingCode::Xid, weight, format!("raised Xid {xid} during the run, {meaning}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_or_slow_pcie_link_is_found() {
        let is_found = |generation: u32, width: u32| {
            let link = Pcie { generation, width, most_generation: 5, most_width: 16 };
            pcie(&Health { pcie: Some(link), ..Health::default() }).is_some()
        };
        assert!(!is_found(5, 16) && is_found(5, 8) && is_found(3, 16));
    }
}
