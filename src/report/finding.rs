//! What a reader of the report should know.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rank::{Rank, name_ranks};
use crate::types::named_enum;

named_enum! {
    /// How much a finding matters.
    Severity {
        Info = "info",
        Warning = "warning",
        Error = "error",
    }
}

named_enum! {
    /// The kind of a finding.
    FindingCode {
        WrongResult = "wrong_result",
        SlowRank = "slow_rank",
        SlowLink = "slow_link",
        SlowGroup = "slow_group",
        Unsteady = "unsteady",
        NotMeasured = "not_measured",
        UnlikeHardware = "unlike_hardware",
        BelowExpectation = "below_expectation",
        Throttled = "throttled",
        PowerCap = "power_cap",
        EccErrors = "ecc_errors",
        PcieDegraded = "pcie_degraded",
        GpuLost = "gpu_lost",
        RowRemap = "row_remap",
        RecoveryAction = "recovery_action",
        SramErrors = "sram_errors",
        Xid = "xid",
        HotMemory = "hot_memory",
        GpuBusy = "gpu_busy",
        LinkDown = "link_down",
        LinkErrors = "link_errors",
        NicDown = "nic_down",
        NicDegraded = "nic_degraded",
        NicErrors = "nic_errors",
        HostEccErrors = "host_ecc_errors",
        ChecksumMismatch = "checksum_mismatch",
        NcclSockets = "nccl_sockets",
        PeersAtNicSpeed = "peers_at_nic_speed",
        BandwidthCliff = "bandwidth_cliff",
        NodeExcluded = "node_excluded",
        MoreRanksThanCores = "more_ranks_than_cores",
        SharedCores = "shared_cores",
        FarCores = "far_cores",
        OneCore = "one_core",
        BindingRefused = "binding_refused",
        HiddenPeers = "hidden_peers",
        FarNic = "far_nic",
        CommSmsIgnored = "comm_sms_ignored",
        TensorEstimate = "tensor_estimate",
        InterruptedProfile = "interrupted_profile",
        RoundedProfile = "rounded_profile",
        MixedProfiles = "mixed_profiles",
        UncountedWork = "uncounted_work",
        UnusedExpectation = "unused_expectation",
        RoughPrediction = "rough_prediction",
    }
}

/// Something that a reader of the report should know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub code: FindingCode,
    pub severity: Severity,
    pub ranks: Vec<usize>,
    pub message: String,
}

impl Finding {
    /// A warning about some of `all` ranks. Its message names them and their hosts before `text`.
    pub(crate) fn about(code: FindingCode, all: &[Rank], ranks: Vec<usize>, text: &str) -> Self {
        Self {
            code,
            severity: Severity::Warning,
            message: format!("{}: {text}", name_ranks(all, &ranks)),
            ranks,
        }
    }
}
