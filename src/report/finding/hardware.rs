//! Findings about wrong results, and about what the hardware says of itself.

use itertools::Itertools;
use serde::Serialize;

use super::{
    Evidence,
    FindingCode::*,
    Grade, Part, Wording, list,
    meanings::{self, Meaning},
};
use crate::{
    report::{ErrorCounter, NvmlStatus, Pcie, RecoveryAction, Throttle},
    types::{DeviceKind, format_bytes},
};

#[derive(Serialize)]
#[serde(untagged)]
pub enum Hardware {
    /// `seen_on` names the ranks whose results were wrong, if those are not the ones to blame.
    WrongResult {
        case: String,
        device: DeviceKind,
        reason: String,
        seen_on: Option<String>,
    },
    /// Ranks of several hosts were wrong together, and nothing tells them apart.
    WrongTogether {
        case: String,
        reason: String,
    },
    /// `agreeing` devices of the same model have the usual checksum. With none, there is no majority.
    OddChecksum {
        case: String,
        device: DeviceKind,
        agreeing: usize,
    },
    Slowed {
        reason: Throttle,
    },
    Answered {
        status: NvmlStatus,
    },
    /// GPUs that NVML lists and cannot open.
    Unreachable {
        status: NvmlStatus,
        gpus: usize,
    },
    Ecc {
        corrected: u64,
        uncorrected: u64,
        seconds: Option<f64>,
    },
    EarlierEcc {
        corrected: u64,
    },
    EarlierSram {
        uncorrected: u64,
    },
    HostEcc {
        corrected: u64,
        uncorrected: u64,
    },
    RemapFailed,
    RemapPending,
    SramThreshold,
    Sram {
        uncorrected: u64,
    },
    NeedsRecovery {
        action: RecoveryAction,
    },
    SlowPcie(Pcie),
    LinksLost {
        kind: &'static str,
        lost: usize,
    },
    FewLinks {
        kind: &'static str,
        up: usize,
        usual: usize,
    },
    NoNvlink {
        links: usize,
    },
    Unregistered {
        has_failed: bool,
    },
    OverheatedMemory {
        celsius: f64,
        limit_celsius: f64,
    },
    HotterMemory {
        celsius: f64,
        usual_celsius: f64,
    },
    Busy {
        processes: Option<usize>,
        used_bytes: Option<usize>,
    },
    RaisedXid {
        xid: u64,
    },
    /// Of a NIC's `port`, or else of the GPU's links.
    CountedErrors {
        port: Option<String>,
        counter: ErrorCounter,
        count: u64,
    },
    HarmlessErrors {
        on_nics: bool,
        counters: Vec<ErrorCounter>,
    },
    /// `is_stated` if `wanted` comes from `--expect-nics`, and not from the other hosts.
    FewPorts {
        up: usize,
        wanted: usize,
        is_stated: bool,
        down: Vec<String>,
    },
    PortLost {
        port: String,
    },
    /// A port outside the fabric, which is up on most hosts.
    SparePortDown {
        port: String,
    },
    Flapping {
        port: String,
        restarts: usize,
    },
    SlowPort {
        port: String,
        bits_per_second: u64,
        usual: u64,
        source: RateSource,
    },
    /// Hardware or software that differs from the majority's.
    Unlike {
        what: &'static str,
        own: String,
        usual: String,
    },
    /// `is_stated` if `wanted` comes from `--expect-gpus`.
    GpuCount {
        present: usize,
        wanted: usize,
        is_stated: bool,
    },
}

/// Where the rate that a port should have comes from.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RateSource {
    Stated,
    OtherHosts,
    OwnHost,
}

impl Evidence for Hardware {
    fn wording(&self) -> Wording {
        let gpu = |grade: Grade, code, cause: &str, action: &str| grade.words(code, Part::Gpu, cause, action);
        let nic = |grade: Grade, code, cause: &str, action: &str| grade.words(code, Part::Nic, cause, action);
        let reference = |wanted: &usize, is_stated: &bool| match is_stated {
            true => format!("{wanted} are expected"),
            false => format!("most hosts have {wanted}"),
        };
        match self {
            Self::WrongResult { case, device, reason, seen_on } => {
                let cause = match seen_on {
                    None => format!("gave a wrong result in {case}: {reason}"),
                    Some(others) => format!("made {case} wrong on {others}: {reason}"),
                };
                Grade::DAMAGE.words(WrongResult, Part::of_device(*device), cause, "drain the node")
            }
            Self::WrongTogether { case, reason } => Grade::UNTRACED.words(
                WrongResult,
                Part::Group,
                format!("{case} is wrong: {reason}"),
                "run `tpbench gemm` on these hosts to find the one at fault",
            ),
            Self::OddChecksum { case, device, agreeing: 0 } => Grade::UNTRACED.words(
                ChecksumMismatch,
                Part::of_device(*device),
                format!("has a checksum of {case} that differs from the others', with no majority"),
                "run it beside more devices",
            ),
            Self::OddChecksum { case, device, agreeing } => Grade::DAMAGE.words(
                ChecksumMismatch,
                Part::of_device(*device),
                format!("has a checksum of {case} that differs from that of {agreeing} other devices of the same model"),
                "drain the node",
            ),
            Self::Slowed { reason } => {
                let slowed = |by: &str, action| gpu(Grade::FAULT, Throttled, &format!("was slowed by {by}"), action);
                match reason {
                    Throttle::Thermal => slowed("heat", "check its cooling"),
                    Throttle::Hardware => slowed("its hardware", "check its cooling and power supply"),
                    Throttle::PowerBrake => slowed("the power brake", "check the node's power supply"),
                    Throttle::PowerCap | Throttle::ClockSetting | Throttle::SyncBoost => {
                        gpu(Grade::NOTE, PowerCap, "reached its power cap", "that is normal under load")
                    }
                }
            }
            Self::Answered { status } => {
                let Meaning { code, grade, cause, action } = meanings::of_status(*status);
                gpu(grade, code, cause, action)
            }
            Self::Unreachable { status, gpus } => {
                let Meaning { code, grade, cause, action } = meanings::of_status(*status);
                let subject = if *gpus > 1 { format!("each of {gpus} GPUs") } else { "a GPU".to_owned() };
                grade.words(code, Part::Host, format!("{subject} {cause}"), action)
            }
            Self::Ecc { corrected, uncorrected, seconds } => {
                let cause = format!("had {corrected} corrected and {uncorrected} uncorrected ECC errors during the run");
                let grade = meanings::grade_of_ecc(*corrected, *uncorrected, *seconds);
                gpu(grade, EccErrors, &cause, if grade == Grade::SUSPECT { "run `tpbench memtest`" } else { "drain the node" })
            }
            Self::EarlierEcc { corrected } => {
                let cause = format!("has corrected {corrected} ECC errors since its last reset");
                gpu(Grade::SUSPECT, EccErrors, &cause, "run `tpbench memtest`")
            }
            Self::EarlierSram { uncorrected } => {
                let cause = format!("has had {uncorrected} uncorrected SRAM errors since its last reset");
                gpu(Grade::SUSPECT, SramErrors, &cause, "reset it")
            }
            // A host has so much memory that a healthy one corrects an error now and then.
            Self::HostEcc { corrected, uncorrected } => if *uncorrected == 0 { Grade::SUSPECT } else { Grade::DAMAGE }.words(
                HostEccErrors,
                Part::Cpu,
                format!("host memory had {corrected} corrected and {uncorrected} uncorrected ECC errors during the run"),
                "find the module in /sys/devices/system/edac",
            ),
            Self::RemapFailed => gpu(Grade::DAMAGE, RowRemap, "has a failed row remap", "replace it"),
            Self::RemapPending => gpu(Grade::FAULT, RowRemap, "has a pending row remap", "reset it"),
            Self::SramThreshold => {
                gpu(Grade::DAMAGE, SramErrors, "has passed NVIDIA's threshold for SRAM errors", "replace it")
            }
            Self::Sram { uncorrected } => {
                let cause = format!("had {uncorrected} uncorrected SRAM errors during the run");
                gpu(Grade::DAMAGE, SramErrors, &cause, "reset it")
            }
            Self::NeedsRecovery { action } => {
                let (need, action) = match action {
                    RecoveryAction::GpuReset => ("a reset", "reset it"),
                    RecoveryAction::NodeReboot => ("a reboot of its node", "reboot the node"),
                    RecoveryAction::DrainP2p => ("its peer-to-peer traffic drained", "drain the node"),
                    RecoveryAction::DrainAndReset => ("its work drained, and a reset", "drain the node, and reset it"),
                    RecoveryAction::None | RecoveryAction::Other => ("a recovery action", "look it up in `nvidia-smi -q`"),
                };
                gpu(Grade::DAMAGE, super::FindingCode::RecoveryAction, &format!("needs {need}, says its driver"), action)
            }
            Self::SlowPcie(Pcie { generation, width, most_generation, most_width }) => Grade::FAULT.words(
                PcieDegraded,
                Part::HostLink,
                format!("has PCIe {generation} x{width} under load, and could have {most_generation} x{most_width}"),
                "reseat it, or check the slot's settings",
            ),
            Self::LinksLost { kind, lost } => {
                gpu(Grade::DAMAGE, LinkDown, &format!("lost {lost} {kind} link(s) during the run"), "reset it")
            }
            Self::FewLinks { kind, up, usual } => {
                let cause = format!("has {up} {kind} links up, where other GPUs have {usual}");
                gpu(Grade::FAULT, LinkDown, &cause, "reset or reseat it")
            }
            Self::NoNvlink { links } => {
                gpu(Grade::FAULT, LinkDown, &format!("has none of its {links} NVLink links up"), "reset or reseat it")
            }
            Self::Unregistered { has_failed } => {
                let (grade, verb) = if *has_failed { (Grade::FAULT, "has failed to register") } else { (Grade::SUSPECT, "has not yet registered") };
                gpu(grade, FabricUnregistered, &format!("{verb} with the NVSwitch fabric"), "check nvidia-fabricmanager")
            }
            Self::OverheatedMemory { celsius, limit_celsius } => {
                let cause = format!("has memory at {celsius} C, and its limit is {limit_celsius} C");
                gpu(Grade::FAULT, HotMemory, &cause, "check its cooling")
            }
            Self::HotterMemory { celsius, usual_celsius } => {
                let cause = format!("has memory at {celsius} C, where other GPUs have {usual_celsius} C");
                gpu(Grade::SUSPECT, HotMemory, &cause, "check its cooling")
            }
            Self::Busy { processes, used_bytes } => {
                let processes = processes.map(|count| format!("{count} other process(es)"));
                let memory = used_bytes.map(|bytes| format!("{} in use", format_bytes(bytes)));
                let cause = format!("is busy, with {}", processes.iter().chain(&memory).join(" and "));
                gpu(Grade::SUSPECT, GpuBusy, &cause, "look for them in `nvidia-smi`")
            }
            Self::RaisedXid { xid } => {
                let Meaning { code, grade, cause, action } = meanings::of_xid(*xid);
                gpu(grade, code, &format!("raised Xid {xid} during the run, {cause}"), action)
            }
            Self::CountedErrors { port, counter, count } => {
                let cause = format!("counted {count} {counter} during the run");
                match port {
                    Some(port) => nic(Grade::FAULT, NicErrors, &format!("port {port} {cause}"), "check that link"),
                    None => gpu(Grade::FAULT, LinkErrors, &cause, "check that link"),
                }
            }
            Self::HarmlessErrors { on_nics, counters } => Grade::NOTE.words(
                if *on_nics { NicErrors } else { LinkErrors },
                if *on_nics { Part::Nic } else { Part::PeerLink },
                format!("links corrected some errors, too few to blame any: {}", counters.iter().join(", ")),
                "watch whether they grow",
            ),
            Self::FewPorts { up, wanted, is_stated, down } => {
                let count = format!("has {up} NIC ports up, where {}", reference(wanted, is_stated));
                let (grade, cause, action) = match (down.is_empty(), is_stated) {
                    (false, _) => (Grade::FAULT, format!("down: {}", list(down)), "check the cables"),
                    (true, true) => (Grade::FAULT, "a NIC is missing".to_owned(), "look for it in `lspci`"),
                    (true, false) => (Grade::SUSPECT, "a NIC may be missing".to_owned(), "look for it in `lspci`"),
                };
                nic(grade, NicDown, &format!("{count}; {cause}"), action)
            }
            Self::PortLost { port } => {
                nic(Grade::FAULT, NicDown, &format!("port {port} went down during the run"), "check its cable")
            }
            Self::SparePortDown { port } => {
                let cause = format!("port {port}, outside the fabric, is down, and up on most hosts");
                nic(Grade::SUSPECT, NicDown, &cause, "check its cable")
            }
            Self::Flapping { port, restarts } => {
                let cause = format!("port {port} is flapping, with {restarts} link restarts in the last hour");
                nic(Grade::FAULT, NicErrors, &cause, "check its cable")
            }
            Self::SlowPort { port, bits_per_second, usual, source } => {
                let (grade, others) = match source {
                    RateSource::Stated => (Grade::FAULT, "it is expected"),
                    RateSource::OtherHosts => (Grade::FAULT, "that of most hosts runs"),
                    RateSource::OwnHost => (Grade::SUSPECT, "most of the host's ports run"),
                };
                let [rate, usual] = [bits_per_second, usual].map(|&bits| bits as f64 / 1e9);
                let cause = format!("port {port} runs at {rate} Gb/s, where {others} at {usual}");
                nic(grade, NicDegraded, &cause, "check its cable")
            }
            Self::Unlike { what, own, usual } => Grade::SUSPECT.words(
                UnlikeHardware,
                Part::Host,
                format!("its {what} is {own}, where most have {usual}"),
                "compare its hardware, software and MIG or MPS settings with the others'",
            ),
            Self::GpuCount { present, wanted, is_stated } => if present < wanted { Grade::UNCHECKED } else { Grade::SUSPECT }.words(
                UnlikeHardware,
                Part::Host,
                format!("has {present} GPUs, where {}", reference(wanted, is_stated)),
                "compare `nvidia-smi -L` with `lspci`",
            ),
        }
    }
}
