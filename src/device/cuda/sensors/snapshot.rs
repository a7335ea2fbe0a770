//! Readings of a GPU's state: its error counters and links, what changed between two, and whether another job uses it.

use std::collections::BTreeMap;

use nvml_wrapper::{
    enum_wrappers::device::{ComputeMode, EccCounter, MemoryError},
    enums::device::UsedGpuMemory,
};

use super::{
    nvml,
    nvml::{Field, Gpu, SramStatus, field, link_field, sram_status},
};
use crate::{
    device::{counters::Counts, cuda::Visible},
    report::{ErrorCounter, GpuLinks, Health, Occupancy, RecoveryAction, RowRemaps, Sram},
};

/// `NVML_NVLINK_MAX_LINKS`.
const MOST_LINKS: u32 = 36;
/// `NVML_NVLINK_STATE_SLEEP`: the link is idle and saves power.
const ASLEEP: u64 = 2;

const NVLINK_COUNTERS: [(ErrorCounter, Field); 3] = [
    (ErrorCounter::NvlinkReplays, Field::NvlinkReplays),
    (ErrorCounter::NvlinkRecoveries, Field::NvlinkRecoveries),
    (ErrorCounter::NvlinkCrc, Field::NvlinkCrc),
];
const C2C_COUNTERS: [(ErrorCounter, Field); 3] = [
    (ErrorCounter::C2cCrc, Field::C2cCrc),
    (ErrorCounter::C2cReplays, Field::C2cReplays),
    (ErrorCounter::C2cBackToBackReplays, Field::C2cBackToBackReplays),
];

/// Whether each link that answers is up, by its number.
type LinkStates = BTreeMap<u32, bool>;

pub struct Snapshot {
    /// Since the driver was loaded.
    ecc_corrected: Option<u64>,
    ecc_uncorrected: Option<u64>,
    row_remaps: Option<RowRemaps>,
    sram: Option<SramStatus>,
    recovery_action: Option<RecoveryAction>,
    nvlink: LinkStates,
    c2c: LinkStates,
    counts: Counts,
}

fn row_remaps(gpu: &Gpu) -> Option<RowRemaps> {
    Some(RowRemaps {
        after_corrected_errors: field(gpu, Field::RemappedAfterCorrected)?,
        after_uncorrected_errors: field(gpu, Field::RemappedAfterUncorrected)?,
        pending: field(gpu, Field::RemapPending)? != 0,
        failed: field(gpu, Field::RemapFailed)? != 0,
    })
}

/// The numbers are those of `nvmlDeviceGpuRecoveryAction_t`.
fn recovery_action(gpu: &Gpu) -> Option<RecoveryAction> {
    Some(match field(gpu, Field::RecoveryAction)? {
        0 => RecoveryAction::None,
        1 => RecoveryAction::GpuReset,
        2 => RecoveryAction::NodeReboot,
        3 => RecoveryAction::DrainP2p,
        4 => RecoveryAction::DrainAndReset,
        _ => RecoveryAction::Other,
    })
}

fn nvlink_states(gpu: &Gpu) -> LinkStates {
    let state = |link: u32| {
        let is_active = gpu.ask(|gpu| gpu.link_wrapper_for(link).is_active())?;
        Some((link, is_active || link_field(gpu, Field::NvlinkState, link) == Some(ASLEEP)))
    };
    (0..MOST_LINKS).filter_map(state).collect()
}

fn c2c_states(gpu: &Gpu) -> LinkStates {
    let links = field(gpu, Field::C2cLinkCount).unwrap_or(0).min(MOST_LINKS.into()) as u32;
    (0..links).filter_map(|link| Some((link, link_field(gpu, Field::C2cLinkStatus, link)? != 0))).collect()
}

fn links_since(now: &LinkStates, start: &LinkStates) -> Option<GpuLinks> {
    (!now.is_empty()).then(|| GpuLinks {
        present: now.len(),
        up: now.values().filter(|&&is_up| is_up).count(),
        went_down: now.iter().filter(|&(link, &is_up)| !is_up && start.get(link) == Some(&true)).count(),
    })
}

impl Snapshot {
    pub fn take(gpu: &Gpu, has_c2c: bool) -> Self {
        let ecc = |kind| gpu.ask(|gpu| gpu.total_ecc_errors(kind, EccCounter::Volatile));
        let nvlink = nvlink_states(gpu);
        let c2c = if has_c2c { c2c_states(gpu) } else { LinkStates::new() };
        let mut counts = Counts::default();
        counts.insert(ErrorCounter::PcieReplays, 0, field(gpu, Field::PcieReplays));
        for (states, counters) in [(&nvlink, NVLINK_COUNTERS), (&c2c, C2C_COUNTERS)] {
            for (&link, _) in states.iter().filter(|&(_, &is_up)| is_up) {
                for (counter, field) in counters {
                    counts.insert(counter, link, link_field(gpu, field, link));
                }
            }
        }
        Self {
            ecc_corrected: ecc(MemoryError::Corrected),
            ecc_uncorrected: ecc(MemoryError::Uncorrected),
            row_remaps: row_remaps(gpu),
            sram: sram_status(gpu),
            recovery_action: recovery_action(gpu),
            nvlink,
            c2c,
            counts,
        }
    }

    /// This state, with the errors since `start`. A counter that was reset meanwhile is left out.
    pub fn since(&self, start: &Self) -> Health {
        let growth = |now: Option<u64>, before: Option<u64>| now?.checked_sub(before?);
        let uncorrected = |sram: &SramStatus| {
            sram.volatile_uncorrected_parity.saturating_add(sram.volatile_uncorrected_sec_ded)
        };
        Health {
            ecc_corrected_before: start.ecc_corrected,
            sram_uncorrected_before: start.sram.as_ref().map(uncorrected),
            ecc_corrected: growth(self.ecc_corrected, start.ecc_corrected),
            ecc_uncorrected: growth(self.ecc_uncorrected, start.ecc_uncorrected),
            row_remaps: self.row_remaps.or(start.row_remaps),
            sram: self.sram.as_ref().zip(start.sram.as_ref()).map(|(now, before)| Sram {
                uncorrected: uncorrected(now).saturating_sub(uncorrected(before)),
                threshold_exceeded: now.threshold_exceeded != 0,
            }),
            recovery_action: self.recovery_action.or(start.recovery_action),
            nvlink: links_since(&self.nvlink, &start.nvlink),
            c2c: links_since(&self.c2c, &start.c2c),
            link_errors: self.counts.since(&start.counts),
            ..Health::default()
        }
    }
}

/// A CUDA context takes more than this. An idle MPS server and a display take less.
const LEAST_JOB_BYTES: u64 = 200 << 20;

/// Call it before this process has a context on the GPU: in a container, NVML's process ids do not tell whose one is.
pub fn occupancy(visible: &Visible) -> Option<Occupancy> {
    let gpu = nvml::instance(&visible.info)?;
    let is_job =
        |memory: &UsedGpuMemory| !matches!(*memory, UsedGpuMemory::Used(bytes) if bytes < LEAST_JOB_BYTES);
    let processes = gpu.running_compute_processes().ok();
    let processes =
        processes.map(|all| all.iter().filter(|process| is_job(&process.used_gpu_memory)).count());
    let used = gpu.memory_info().ok().map(|memory| memory.used);
    // A GH200's memory is a NUMA node, which cached files can fill.
    let is_working = || gpu.utilization_rates().is_ok_and(|rates| rates.gpu > 0);
    let has_hidden_job = used >= Some(LEAST_JOB_BYTES) && (!visible.is_coherent() || is_working());
    (processes.is_some() || used.is_some()).then_some(Occupancy {
        busy: processes > Some(0) || has_hidden_job,
        used_bytes: used.map(|bytes| bytes as usize),
        processes,
    })
}

/// Whether the GPU's compute mode would refuse one more process.
pub fn is_reserved(visible: &Visible) -> bool {
    let Some(gpu) = nvml::whole_gpu(&visible.info) else { return false };
    match gpu.compute_mode() {
        Ok(ComputeMode::Prohibited) => true,
        Ok(ComputeMode::ExclusiveProcess) => {
            gpu.running_compute_processes_count().is_ok_and(|count| count > 0)
        }
        _ => false,
    }
}
