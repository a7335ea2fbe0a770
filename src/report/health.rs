//! The state of a rank's GPU and of its node's NICs and memory, read before and after a run.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Telemetry;
use crate::types::named_enum;

named_enum! {
    /// A part of the state that a driver may refuse to show.
    Probe {
        /// All of a GPU's state
        Nvml = "nvml",
        Ecc = "ecc",
        RowRemaps = "row_remaps",
        RecoveryAction = "recovery_action",
        Sram = "sram",
        Xid = "xid",
        Nvlink = "nvlink",
        NvlinkErrors = "nvlink_errors",
        C2c = "c2c",
        C2cErrors = "c2c_errors",
        PcieReplays = "pcie_replays",
        MemoryTemperature = "memory_temperature",
        OtherProcesses = "other_processes",
        PowerLimit = "power_limit",
        Vbios = "vbios",
        Firmware = "firmware",
        NicState = "nic_state",
        NicErrors = "nic_errors",
        HostEcc = "host_ecc",
    }
}

named_enum! {
    /// An error counter of a link. A NIC's has the name of its file in sysfs.
    ErrorCounter {
        PcieReplays = "pcie_replays",
        NvlinkReplays = "nvlink_replays",
        NvlinkRecoveries = "nvlink_recoveries",
        NvlinkCrc = "nvlink_crc",
        C2cCrc = "c2c_crc",
        C2cReplays = "c2c_replays",
        C2cBackToBackReplays = "c2c_back_to_back_replays",
        LinkDowned = "link_downed",
        LinkErrorRecovery = "link_error_recovery",
        SymbolError = "symbol_error",
        PortRcvErrors = "port_rcv_errors",
        UncorrectedCodewords = "hni_pcs_uncorrected_cw",
        TxReplays = "hni_llr_tx_replay_event",
        RxReplays = "hni_llr_rx_replay_event",
    }
}

/// How much each counter that could be read grew during the run.
pub type LinkErrors = BTreeMap<ErrorCounter, u64>;

named_enum! {
    /// What the driver says must be done before a GPU can be relied on again.
    RecoveryAction {
        None = "none",
        GpuReset = "gpu_reset",
        NodeReboot = "node_reboot",
        DrainP2p = "drain_p2p",
        DrainAndReset = "drain_and_reset",
        /// An action of a later driver
        Other = "other",
    }
}

named_enum! {
    /// An error status of NVML that says something about the GPU, and not about the query.
    NvmlStatus {
        GpuLost = "gpu_is_lost",
        ResetRequired = "reset_required",
        InsufficientPower = "insufficient_power",
        IrqIssue = "irq_issue",
        CorruptedInforom = "corrupted_inforom",
        /// It counts only where NVML cannot open a GPU that it lists
        Unknown = "unknown",
    }
}

named_enum! {
    /// How far a GPU behind an NVSwitch has come in registering with the fabric manager.
    Registration {
        Pending = "pending",
        Failed = "failed",
        Done = "done",
    }
}

/// What was read of a rank's GPU, and of its node. Counts of errors are those since the run began.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    /// The time between the first reading and the last.
    pub seconds: Option<f64>,
    /// Whether the driver has lost touch with the GPU.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lost: bool,
    /// What NVML answered in place of a reading.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub statuses: BTreeSet<NvmlStatus>,
    /// NVML's answer for each GPU of the node that it lists and cannot open. Only the first rank of `health` has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreachable_gpus: Vec<NvmlStatus>,
    /// Errors between the GPU's last reset and the run.
    pub ecc_corrected_before: Option<u64>,
    pub sram_uncorrected_before: Option<u64>,
    pub ecc_corrected: Option<u64>,
    pub ecc_uncorrected: Option<u64>,
    pub row_remaps: Option<RowRemaps>,
    pub sram: Option<Sram>,
    pub recovery_action: Option<RecoveryAction>,
    /// The codes of the driver's Xid events.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub xids: BTreeSet<u64>,
    /// Left out on a GH200, whose data takes another link, and on a GPU that ran nothing.
    pub pcie: Option<Pcie>,
    pub nvlink: Option<GpuLinks>,
    pub fabric: Option<Registration>,
    /// Whether MIG divides this GPU or, in `health`, any of its node. That turns NVLinks off.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mig: bool,
    /// The links to a Grace CPU.
    pub c2c: Option<GpuLinks>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub link_errors: LinkErrors,
    /// Its clock and its reasons, if heat or power held it back outside the timed cases.
    pub throttled: Option<Telemetry>,
    /// The memory's highest temperature.
    pub memory_celsius: Option<f64>,
    /// The temperature of the memory at which the driver slows the GPU.
    pub memory_limit_celsius: Option<f64>,
    /// Other programs' use of the GPU before the run.
    pub occupancy: Option<Occupancy>,
    pub power_limit_watts: Option<u32>,
    pub vbios: Option<String>,
    /// The version of the GSP's firmware.
    pub firmware: Option<String>,
    pub ecc_enabled: Option<bool>,
    /// The node's InfiniBand and Slingshot ports. Only its first rank has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Port>,
    /// Errors in the node's own memory. Only its first rank has them.
    pub host_ecc: Option<HostEcc>,
    /// What could not be read. That is neither a pass nor a fault.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unchecked: BTreeSet<Probe>,
}

/// The best state that a GPU's link was seen in, and the best that the GPU and its slot allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Pcie {
    pub generation: u32,
    pub width: u32,
    pub most_generation: u32,
    pub most_width: u32,
}

/// The rows of a GPU's memory that spare rows have replaced over its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RowRemaps {
    pub after_corrected_errors: u64,
    pub after_uncorrected_errors: u64,
    /// Whether a remap waits for the next reset.
    pub pending: bool,
    /// Whether a remap has ever failed.
    pub failed: bool,
}

/// Errors in a GPU's caches and registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Sram {
    pub uncorrected: u64,
    /// Whether the errors of its whole life have passed NVIDIA's threshold.
    pub threshold_exceeded: bool,
}

/// A GPU's links of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GpuLinks {
    /// All whose state can be read. A board may leave some unused.
    pub present: usize,
    pub up: usize,
    /// Those that were up before the run, and down after it.
    pub went_down: usize,
}

/// Other programs' use of a GPU.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Occupancy {
    /// Whether the figures below amount to another job.
    pub busy: bool,
    pub used_bytes: Option<usize>,
    /// A container may hide them.
    pub processes: Option<usize>,
}

/// ECC errors in a host's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HostEcc {
    pub corrected: u64,
    pub uncorrected: u64,
}

/// One port of a NIC.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Port {
    /// As in `mlx5_0:1` or `cxi0`.
    pub name: String,
    /// The NIC's board id or part number.
    pub model: Option<String>,
    /// Whether its link layer is Ethernet, as with RoCE, in place of InfiniBand or Slingshot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ethernet: bool,
    /// Whether it is an SR-IOV function of another NIC.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub virtual_function: bool,
    /// Whether it was up before the run.
    pub was_up: Option<bool>,
    /// Whether it was up after the run.
    pub up: Option<bool>,
    pub bits_per_second: Option<u64>,
    /// How often a Slingshot link has restarted in the last hour. Its driver remembers ten times.
    pub restarts_in_last_hour: Option<usize>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub errors: LinkErrors,
}

fn add_errors(sum: &mut LinkErrors, more: &LinkErrors) {
    for (&counter, &count) in more {
        let total = sum.entry(counter).or_default();
        *total = total.saturating_add(count);
    }
}

impl Health {
    pub(crate) fn is_busy(&self) -> bool {
        self.occupancy.is_some_and(|occupancy| occupancy.busy)
    }

    /// Two runs on one GPU: the errors and events of both, and the later one's state.
    pub(crate) fn merged(runs: [Option<Self>; 2]) -> Option<Self> {
        runs.into_iter().flatten().reduce(|earlier, later| later.with_events_of(&earlier))
    }

    fn with_events_of(mut self, earlier: &Self) -> Self {
        let sum = |a: Option<u64>, b: Option<u64>| a.into_iter().chain(b).reduce(u64::saturating_add);
        self.seconds = self.seconds.into_iter().chain(earlier.seconds).sum1();
        self.lost |= earlier.lost;
        self.ecc_corrected = sum(earlier.ecc_corrected, self.ecc_corrected);
        self.ecc_uncorrected = sum(earlier.ecc_uncorrected, self.ecc_uncorrected);
        self.statuses.extend(&earlier.statuses);
        self.xids.extend(&earlier.xids);
        add_errors(&mut self.link_errors, &earlier.link_errors);
        if let Some((sram, before)) = self.sram.as_mut().zip(earlier.sram) {
            sram.uncorrected = sram.uncorrected.saturating_add(before.uncorrected);
        }
        if let Some((ecc, before)) = self.host_ecc.as_mut().zip(earlier.host_ecc) {
            ecc.corrected = ecc.corrected.saturating_add(before.corrected);
            ecc.uncorrected = ecc.uncorrected.saturating_add(before.uncorrected);
        }
        for (links, before) in [(&mut self.nvlink, earlier.nvlink), (&mut self.c2c, earlier.c2c)] {
            if let Some((links, before)) = links.as_mut().zip(before) {
                links.went_down = links.went_down.max(before.went_down);
            }
        }
        for before in &earlier.ports {
            if let Some(port) = self.ports.iter_mut().find(|port| port.name == before.name) {
                add_errors(&mut port.errors, &before.errors);
            }
        }
        self
    }
}
