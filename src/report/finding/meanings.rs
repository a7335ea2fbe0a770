//! What NVML's statuses, Xids and error counters mean.
//!
//! The statuses are those of `nvml.h`. An Xid is damage where NVIDIA's Xid catalogue says to reset the GPU or to
//! restart the node, or where DCGM's health watch fails it. The limits on counters are a judgement.

use super::{FindingCode, Grade};
use crate::report::{ErrorCounter, NvmlStatus};

/// Fewer corrected errors than this are harmless, however short the run.
const MANY: u64 = 100;
/// Errors per second from which a link is suspect, and a GPU's memory faulty.
const SUSPICIOUS_RATE: f64 = 1.0;
/// Errors per second from which a link is faulty, if comparable ones have far fewer.
const FAULTY_RATE: f64 = 100.0;
const TIMES_THE_OTHERS: f64 = 10.0;
/// A shorter run counts as this long, so that one burst is not taken for a rate.
const LEAST_SECONDS: f64 = 5.0;
/// Corrected ECC errors since a GPU's last reset from which it is suspect.
pub const MANY_SINCE_RESET: u64 = 1_000_000;
/// The limit of HPE's own health check of Slingshot NICs.
pub const MOST_RESTARTS_PER_HOUR: usize = 4;

pub(super) struct Meaning {
    pub code: FindingCode,
    pub grade: Grade,
    pub cause: &'static str,
    pub action: &'static str,
}

pub(super) fn of_status(status: NvmlStatus) -> Meaning {
    use {FindingCode::*, NvmlStatus as Status};
    let damage = |code, cause, action| Meaning { code, grade: Grade::DAMAGE, cause, action };
    match status {
        Status::GpuLost => damage(GpuLost, "has fallen off the bus", "reboot the node"),
        Status::Unknown => damage(GpuLost, "gives NVML an unknown error", "reboot the node"),
        Status::InsufficientPower => damage(GpuLost, "lacks power", "check its power cables"),
        Status::IrqIssue => damage(GpuLost, "has lost its interrupts", "reboot the node"),
        Status::ResetRequired => damage(RecoveryAction, "needs a reset, says NVML", "reset it"),
        Status::CorruptedInforom => {
            Meaning { grade: Grade::SUSPECT, ..damage(RecoveryAction, "has a corrupt InfoROM", "flash it") }
        }
    }
}

pub(super) fn of_xid(xid: u64) -> Meaning {
    let (grade, cause, action) = match xid {
        13 | 31 | 43 | 45 => {
            (Grade::NOTE, "which a program's own error usually causes", "ignore it unless it recurs")
        }
        106 | 107 => (Grade::NOTE, "a test message", "ignore it"),
        92 => (Grade::SUSPECT, "a high rate of corrected memory errors", "run `tpbench memtest`"),
        94 => (Grade::SUSPECT, "a memory error that was contained in one program", "run `tpbench memtest`"),
        48 | 95 | 140 => (Grade::DAMAGE, "an uncorrectable memory error", "drain the node"),
        46 | 109 | 158 => (Grade::DAMAGE, "a timeout inside the GPU", "reset it"),
        54 => (Grade::DAMAGE, "for a lack of power", "check its power cables"),
        62 | 119 | 120 => (Grade::DAMAGE, "a failure of its GSP or another controller", "reset it"),
        64 => (Grade::DAMAGE, "a failed row remap", "replace it"),
        74 | 136 | 155 => (Grade::DAMAGE, "an NVLink error", "reset it"),
        79 => (Grade::DAMAGE, "for falling off the bus", "reboot the node"),
        110 | 143 | 156 => (Grade::DAMAGE, "after which it needs a reset", "reset it"),
        _ => (Grade::SUSPECT, "which the kernel's log explains", "read that log"),
    };
    Meaning { code: FindingCode::Xid, grade, cause, action }
}

/// Errors per second.
pub fn error_rate(count: u64, seconds: Option<f64>) -> f64 {
    count as f64 / seconds.unwrap_or(0.0).max(LEAST_SECONDS)
}

/// Of the ECC errors of a GPU during a run. Healthy memory corrects one now and then.
pub(super) fn grade_of_ecc(corrected: u64, uncorrected: u64, seconds: Option<f64>) -> Grade {
    if uncorrected > 0 {
        Grade::DAMAGE
    } else if corrected >= MANY && error_rate(corrected, seconds) >= SUSPICIOUS_RATE {
        Grade::FAULT
    } else {
        Grade::SUSPECT
    }
}

/// Of the growth of a link's counter. `usual_rate` is that of the comparable links.
pub fn grade_of_counter(counter: ErrorCounter, count: u64, rate: f64, usual_rate: f64) -> Grade {
    let stands_out = rate >= TIMES_THE_OTHERS * usual_rate;
    match counter {
        // The link stopped carrying data.
        ErrorCounter::LinkDowned | ErrorCounter::NvlinkRecoveries => Grade::FAULT,
        ErrorCounter::LinkErrorRecovery => Grade::SUSPECT,
        _ if count < MANY || rate < SUSPICIOUS_RATE => Grade::NOTE,
        _ if rate >= FAULTY_RATE && stands_out => Grade::FAULT,
        _ if rate >= FAULTY_RATE || stands_out => Grade::SUSPECT,
        _ => Grade::NOTE,
    }
}
