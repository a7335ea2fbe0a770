//! One reading of a GPU's error counters and links, and what has changed between two.

use std::collections::BTreeMap;

use nvml_wrapper::{
    Device,
    enum_wrappers::device::{EccCounter, MemoryError},
    error::NvmlError,
};

use super::nvml::{Field, SramStatus, field, link_field, sram_status};
use crate::{
    platform::counters::Counts,
    report::{ErrorCounter, GpuLinks, Health, RecoveryAction, RowRemaps, Sram},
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
    is_lost: bool,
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

fn row_remaps(gpu: &Device) -> Option<RowRemaps> {
    Some(RowRemaps {
        after_corrected_errors: field(gpu, Field::RemappedAfterCorrected)?,
        after_uncorrected_errors: field(gpu, Field::RemappedAfterUncorrected)?,
        pending: field(gpu, Field::RemapPending)? != 0,
        failed: field(gpu, Field::RemapFailed)? != 0,
    })
}

/// The numbers are those of `nvmlDeviceGpuRecoveryAction_t`.
fn recovery_action(gpu: &Device) -> Option<RecoveryAction> {
    Some(match field(gpu, Field::RecoveryAction)? {
        0 => RecoveryAction::None,
        1 => RecoveryAction::GpuReset,
        2 => RecoveryAction::NodeReboot,
        3 => RecoveryAction::DrainP2p,
        4 => RecoveryAction::DrainAndReset,
        _ => RecoveryAction::Other,
    })
}

fn nvlink_states(gpu: &Device) -> LinkStates {
    let state = |link: u32| {
        let is_active = gpu.link_wrapper_for(link).is_active().ok()?;
        Some((link, is_active || link_field(gpu, Field::NvlinkState, link) == Some(ASLEEP)))
    };
    (0..MOST_LINKS).filter_map(state).collect()
}

fn c2c_states(gpu: &Device) -> LinkStates {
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
    pub fn take(gpu: &Device, has_c2c: bool) -> Self {
        let ecc = |kind| gpu.total_ecc_errors(kind, EccCounter::Volatile);
        let uncorrected = ecc(MemoryError::Uncorrected);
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
            is_lost: matches!(uncorrected, Err(NvmlError::GpuLost)),
            ecc_corrected: ecc(MemoryError::Corrected).ok(),
            ecc_uncorrected: uncorrected.ok(),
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
            lost: self.is_lost,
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
