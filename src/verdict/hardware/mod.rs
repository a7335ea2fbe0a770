//! What the hardware says about itself.
//!
//! `throttling` reads the sensors of each case. The others read each rank's state from before and after the run: `gpu`
//! what a GPU shows by itself, `peers` how it compares with the GPUs of its model, and `nics` the node's ports. `errors`
//! weighs the growth of any link's error counters. What could not be read is never a finding.

mod errors;
mod gpu;
mod nics;
mod peers;
mod throttling;

use itertools::Itertools;

use super::charge::Charge;
use crate::{
    report::{Finding, FindingCode, Health, HostEcc, HostStatus, Rank, Report, Severity},
    types::DeviceKind,
};

/// How much a sign of trouble counts against its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Weight {
    /// Healthy hardware shows it too.
    Harmless,
    Suspicious,
    Fault,
    /// Data has been lost, or the GPU can no longer be used.
    Damage,
}

impl Weight {
    fn charge(self, finding: Finding) -> Charge {
        let (severity, status) = match self {
            Self::Harmless => (Severity::Info, HostStatus::Ok),
            Self::Suspicious => (Severity::Warning, HostStatus::Suspect),
            Self::Fault => (Severity::Warning, HostStatus::Faulty),
            Self::Damage => (Severity::Error, HostStatus::Faulty),
        };
        Charge::new(Finding { severity, ..finding }, status)
    }
}

/// One GPU with its state, and the first of the ranks that used it.
#[derive(Clone, Copy)]
struct Gpu<'a> {
    rank: &'a Rank,
    health: &'a Health,
}

impl Gpu<'_> {
    /// As in `GPU 0009:01:00.0`.
    fn name(&self) -> String {
        format!("GPU {}", self.rank.device.pci.as_ref().unwrap_or(&self.rank.device.name))
    }

    /// `text` follows the GPU's name.
    fn charge(&self, all: &[Rank], code: FindingCode, weight: Weight, text: &str) -> Charge {
        weight.charge(Finding::about(code, all, vec![self.rank.rank], &format!("{} {text}", self.name())))
    }
}

pub fn find(report: &Report) -> Vec<Charge> {
    let ranks = &report.ranks;
    let on_gpus = ranks.iter().filter(|rank| rank.device.kind == DeviceKind::Cuda);
    let gpus = on_gpus.filter_map(|rank| Some(Gpu { rank, health: rank.health.as_ref()? }));
    let gpus = gpus.unique_by(|gpu| (gpu.rank.node(), &gpu.rank.device.uuid)).collect_vec();
    let throttled = throttling::find(ranks, &report.results).into_iter().map(|finding| {
        if finding.severity == Severity::Info { Weight::Harmless } else { Weight::Fault }.charge(finding)
    });
    let by_itself = gpus.iter().flat_map(|&one| gpu::find(ranks, one));
    throttled
        .chain(by_itself)
        .chain(peers::find(ranks, &gpus))
        .chain(nics::find(report))
        .chain(ranks.iter().filter_map(|rank| host_memory(ranks, rank)))
        .collect()
}

/// A host has so much memory that a healthy one corrects an error now and then.
fn host_memory(ranks: &[Rank], reader: &Rank) -> Option<Charge> {
    let HostEcc { corrected, uncorrected } = reader.health.as_ref()?.host_ecc?;
    let weight = match (corrected, uncorrected) {
        (0, 0) => return None,
        (_, 0) => Weight::Suspicious,
        _ => Weight::Damage,
    };
    let text = format!(
        "host memory had {corrected} corrected and {uncorrected} uncorrected ECC errors during the run; find the module in /sys/devices/system/edac"
    );
    Some(weight.charge(Finding::about(FindingCode::HostEccErrors, ranks, vec![reader.rank], &text)))
}
