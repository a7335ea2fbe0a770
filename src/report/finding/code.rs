//! The kinds of finding. The manual's table of findings is generated from these comments.
//!
//! A comment ends with `Host:` and the status that the finding gives its hosts, unless that is always `ok`.

use crate::types::named_enum;

named_enum! {
    /// The kind of a finding.
    FindingCode {
        /// A result failed its check. Host: faulty; suspect if several hosts are wrong together
        WrongResult = "wrong_result",
        /// A GPU, its host link or a rank's CPU takes longer than its peers, or than in earlier runs. Host: faulty;
        /// ok in a trace
        SlowRank = "slow_rank",
        /// One link is slow, or the links of a GPU, a NIC or a host are. Host: faulty; suspect for one link between
        /// two hosts
        SlowLink = "slow_link",
        /// One group of ranks is slower than the others, or the links of one switch are. Host: faulty for a group
        /// inside one host, else suspect
        SlowGroup = "slow_group",
        /// An all-reduce across hosts is slow from some size of group on, while the narrower groups inside are fine. Host: suspect, unless all groups of that size are slow
        ScalingCliff = "scaling_cliff",
        /// A GPU or a link is slow part of the time. Host: faulty if it repeats, else suspect
        Unsteady = "unsteady",
        /// In merged runs, most hosts have become slower at once
        FleetSlower = "fleet_slower",
        /// A host left work undone, or an input cannot be read. Host: unchecked; suspect if another host held it up;
        /// faulty if its GPU hung or failed
        NotMeasured = "not_measured",
        /// A host's GPUs, firmware, settings or libraries differ from the majority's. Host: unchecked with fewer
        /// GPUs; faulty with fewer SMs or less memory; else suspect
        UnlikeHardware = "unlike_hardware",
        /// A rate is under the floor of its hardware, or of a table of expected rates. Host: faulty, unless the rate
        /// depends on several hosts
        BelowExpectation = "below_expectation",
        /// Heat, a hardware slowdown or the power brake slowed a GPU. Host: faulty
        Throttled = "throttled",
        /// A GPU reached its power cap, which is normal under load
        PowerCap = "power_cap",
        /// A GPU's memory errors grew, or a million have been corrected since its last reset. Host: faulty if any was
        /// uncorrected or they are frequent, else suspect
        EccErrors = "ecc_errors",
        /// A GPU's PCIe link is narrower or slower under load than it could be. Host: faulty
        PcieDegraded = "pcie_degraded",
        /// A GPU has fallen off the bus, or lacks power or interrupts. Host: faulty
        GpuLost = "gpu_lost",
        /// A remap of a GPU's memory row is pending, or has failed. Host: faulty
        RowRemap = "row_remap",
        /// The driver asks for a reset, a reboot or a drain. Host: faulty; suspect for a corrupt InfoROM
        RecoveryAction = "recovery_action",
        /// A GPU has uncorrected SRAM errors. Host: faulty; suspect if all were before the run
        SramErrors = "sram_errors",
        /// The driver raised an Xid during the run. Host: faulty if the GPU needs a reset; ok if a program usually
        /// causes it; else suspect
        Xid = "xid",
        /// A GPU's memory is at its temperature limit, or much hotter than that of the others. Host: faulty at the
        /// limit, else suspect
        HotMemory = "hot_memory",
        /// Another process was using a GPU when the run began. Host: suspect
        GpuBusy = "gpu_busy",
        /// An NVLink or C2C link went down, or fewer are up than on the other GPUs. Host: faulty; suspect for a PCIe
        /// card
        LinkDown = "link_down",
        /// NVLink, C2C or PCIe errors grew. Host: from ok to faulty, by their kind and rate
        LinkErrors = "link_errors",
        /// A GPU is not registered with the NVSwitch fabric manager. Host: faulty if it failed to, else suspect
        FabricUnregistered = "fabric_unregistered",
        /// A NIC's port went down, or fewer are up than expected. Host: faulty; suspect if a NIC is only absent
        NicDown = "nic_down",
        /// A NIC's port runs at a lower rate than expected. Host: faulty; suspect if only the host's other ports say
        /// so
        NicDegraded = "nic_degraded",
        /// A port's errors grew, or its link keeps restarting. Host: from ok to faulty, by their kind and rate
        NicErrors = "nic_errors",
        /// Errors in the host's memory grew. Host: faulty; suspect if all were corrected
        HostEccErrors = "host_ecc_errors",
        /// A burn-in gave other bits on one device than on the rest of its model. Host: faulty; suspect without a
        /// majority
        ChecksumMismatch = "checksum_mismatch",
        /// NCCL is much slower than MPI between nodes, so it seems to use TCP sockets
        NcclSockets = "nccl_sockets",
        /// The GPUs of one node exchange data no faster than the network, so NVLink is not in use
        PeersAtNicSpeed = "peers_at_nic_speed",
        /// In a sweep, a message size has under half the rate of the one before
        BandwidthCliff = "bandwidth_cliff",
        /// `--keep-going` left a node out. Host: unchecked
        NodeExcluded = "node_excluded",
        /// A node has more ranks than cores, so they take turns
        MoreRanksThanCores = "more_ranks_than_cores",
        /// The cores of several ranks overlap
        SharedCores = "shared_cores",
        /// None of a rank's cores is beside its GPU
        FarCores = "far_cores",
        /// The launcher allows a rank only one core
        OneCore = "one_core",
        /// The system refused to bind a rank to its cores or memory
        BindingRefused = "binding_refused",
        /// A rank cannot see the other ranks' GPUs, which can cut off NVLink
        HiddenPeers = "hidden_peers",
        /// MPI was not given the NIC that is nearest to a rank
        FarNic = "far_nic",
        /// This NCCL is older than 2.17, and ignores `--comm-sms`
        CommSmsIgnored = "comm_sms_ignored",
        /// An ncu profile's tensor FLOP are estimated from a count of instructions
        TensorEstimate = "tensor_estimate",
        /// An ncu profile was cut short, so its last launch is left out
        InterruptedProfile = "interrupted_profile",
        /// A spreadsheet has rounded an ncu profile's counters
        RoundedProfile = "rounded_profile",
        /// The peaks of several ncu profiles differ, so none is used
        MixedProfiles = "mixed_profiles",
        /// An ncu profile lacks the counters for some of its FLOP, so a rate is too low
        UncountedWork = "uncounted_work",
        /// A row of the `--expected` table matches nothing
        UnusedExpectation = "unused_expectation",
        /// A prediction or a plan had to assume something that was not measured
        RoughPrediction = "rough_prediction",
        /// In a trace, a rank's host starts its work late
        LateRank = "late_rank",
        /// In a trace, the ranks are given different work
        UnevenWork = "uneven_work",
        /// In a trace, communication that does not overlap with compute takes much of a step
        ExposedCommunication = "exposed_communication",
        /// In a trace, the GPUs wait for their hosts for much of a step
        LaunchBound = "launch_bound",
        /// In a trace, copies that do not overlap with kernels take much of a step
        CopyBound = "copy_bound",
        /// In a trace, compute kernels are the largest part of a step
        ComputeBound = "compute_bound",
        /// In a trace, a GEMM or a collective is slower than in the report of `--against`
        BelowMachine = "below_machine",
        /// Some of a job's ranks have no trace
        MissingRanks = "missing_ranks",
        /// No range marks a trace's steps, so it counts as one step
        NoSteps = "no_steps",
    }
}
