//! The result of one case.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Burn, Energy, Pop, Timeline, Times, Trial, Work};
use crate::terms::{
    Activation, BenchmarkName, Buffers, Collective, Company, CopyTest, DeviceKind, Dtype, Engine, IdSet,
    Kernel, LayerKind, Layout, Level, Link, Load, Memory, Model, Overlap, PairTest, Pairing, Regime, Role,
    ScalingMode, StreamTest, Transport, words,
};

words! {
    /// What became of a case.
    Status {
        /// Run and checked
        Passed = "passed",
        Failed = "failed",
        Skipped = "skipped",
        /// Read from a profile, so not checked
        Imported = "imported",
    }
}

words! {
    /// A caveat that follows a figure into every output.
    Label {
        /// Ranks took turns on one GPU
        SharedGpu = "shared_gpu",
        /// Ranks took turns on a core
        Oversubscribed = "oversubscribed",
        /// A fault was injected
        Drill = "drill",
        /// It ran under --profile, so a profiler may have slowed it
        Profiled = "profiled",
        /// The data fits the last-level cache
        CacheResident = "cache_resident",
        /// Host memory stood in for the other ranks
        Emulated = "emulated",
        /// A GPU's data went through host memory to reach MPI
        Staged = "staged",
    }
}

/// One case, over all the ranks that ran it.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    /// The case's name, the same across runs and releases.
    pub case: String,
    pub benchmark: BenchmarkName,
    pub device: DeviceKind,
    pub params: Params,
    pub resolved: Resolved,
    /// The ranks that worked together or, where each worked alone, all that took part.
    pub rank_count: usize,
    /// Every rank that took part, in one group or in several side by side.
    pub members: IdSet,
    pub status: Status,
    /// Why the case failed or was skipped.
    pub reason: Option<String>,
    pub labels: BTreeSet<Label>,
    pub check: Option<Check>,
    /// One operation, on the median rank or group.
    pub seconds: Option<Seconds>,
    /// The slowest rank or group, where there are several.
    pub worst: Option<Worst>,
    pub metrics: Metrics,
    /// The state of the median rank's GPU during the samples.
    pub telemetry: Option<Telemetry>,
    /// Where the case ran for long enough without a rest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub energy: Vec<Energy>,
    pub per_rank: PerRank,
    /// Every pair of ranks that a point-to-point case measured: the link matrix.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pairs: Vec<PairTime>,
    /// A burn-in on each member.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub burn: Vec<Burn>,
    /// A layer's raw times on each rank of the median group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub times: Vec<Times>,
    /// Computed from `times`.
    pub pop: Option<Box<Pop>>,
    pub roofline: Option<Box<Work>>,
    /// A layer's step on the first few ranks of the median group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<Timeline>,
}

impl Record {
    /// A case that has not run.
    pub fn planned(benchmark: BenchmarkName, device: DeviceKind, name: &str, params: Params) -> Self {
        Self {
            case: format!("{benchmark}/{device}/{name}"),
            benchmark,
            device,
            params,
            resolved: Resolved::default(),
            rank_count: 0,
            members: IdSet::default(),
            status: Status::Skipped,
            reason: None,
            labels: BTreeSet::new(),
            check: None,
            seconds: None,
            worst: None,
            metrics: Metrics::default(),
            telemetry: None,
            per_rank: PerRank::default(),
            energy: Vec::new(),
            pairs: Vec::new(),
            burn: Vec::new(),
            times: Vec::new(),
            pop: None,
            roofline: None,
            timeline: Vec::new(),
        }
    }

    /// Every rank number in it.
    pub fn ranks_named(&self) -> impl Iterator<Item = usize> {
        let Self { members, check, worst, pairs, times, timeline, burn, .. } = self;
        (members.iter().copied())
            .chain(check.iter().flat_map(|check| check.failed_ranks.iter().copied()))
            .chain(worst.iter().flat_map(|worst| worst.members.iter().copied()))
            .chain(pairs.iter().flat_map(|pair| pair.ranks))
            .chain(times.iter().map(|times| times.rank))
            .chain(timeline.iter().map(|line| line.rank))
            .chain(burn.iter().map(|burn| burn.rank))
    }

    /// `amount` over the median time, if the case ran and took any.
    pub fn per_second(&self, amount: f64) -> Option<f64> {
        self.seconds.map(|seconds| amount / seconds.median).filter(|rate| rate.is_finite())
    }

    /// This case, not run because of `reason`.
    pub fn skipped(self, reason: String) -> Self {
        Self { status: Status::Skipped, reason: Some(reason), ..self }
    }
}

/// The value of a `--test` flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(untagged)]
pub enum Test {
    #[strum(transparent)]
    Stream(StreamTest),
    #[strum(transparent)]
    Pair(PairTest),
    #[strum(transparent)]
    Copy(CopyTest),
}

/// One of tpbench's GEMMs, or any other kernel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(untagged)]
pub enum KernelName {
    #[strum(transparent)]
    Gemm(Kernel),
    #[strum(transparent)]
    Other(String),
}

/// A case with its defaults filled in, keyed by the flags' names.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Params {
    pub test: Option<Test>,
    pub mode: Option<ScalingMode>,
    pub layer: Option<LayerKind>,
    /// The model that has these widths. In weak scaling they are one rank's.
    pub model: Option<Model>,
    pub activation: Option<Activation>,
    pub sequence_parallel: Option<bool>,
    pub overlap: Option<Overlap>,
    pub chunks: Option<usize>,
    pub comm_sms: Option<usize>,
    pub comm: Option<Transport>,
    pub emulate_ranks: Option<usize>,
    pub role: Option<Role>,
    /// The roof of memory that a kernel measures.
    pub level: Option<Level>,
    /// Nsight Compute's ID.
    pub launch: Option<u64>,
    pub kernel: Option<KernelName>,
    pub dtype: Option<Dtype>,
    pub layout: Option<Layout>,
    pub m: Option<usize>,
    pub n: Option<usize>,
    pub k: Option<usize>,
    pub tokens: Option<usize>,
    pub hidden: Option<usize>,
    pub ffn: Option<usize>,
    pub regime: Option<Regime>,
    /// The size of an array or a message, as really used.
    pub bytes: Option<usize>,
    pub memory: Option<Memory>,
    pub threads: Option<usize>,
    pub engine: Option<Engine>,
    pub company: Option<Company>,
    /// How many ranks further on in its node a copy's target is.
    pub peer: Option<usize>,
    /// What the GPU and the CPU do in a burn-in.
    pub gpu: Option<Load>,
    pub cpu: Option<Load>,
    pub window: Option<usize>,
    pub link: Option<Link>,
    pub buffers: Option<Buffers>,
    pub pairs: Option<Pairing>,
    pub op: Option<Collective>,
}

impl Params {
    /// As in `mlp-swiglu-sp`.
    pub fn layer_name(&self) -> Option<String> {
        let activation = self.activation.map(|activation| format!("-{activation}")).unwrap_or_default();
        Some(format!(
            "{}{activation}{}",
            self.layer?,
            if self.sequence_parallel == Some(true) { "-sp" } else { "" }
        ))
    }

    /// As in `chunked4-sms16`.
    pub fn overlap_name(&self) -> Option<String> {
        Some(overlap_name(self.overlap?, self.chunks, self.comm_sms))
    }
}

pub fn overlap_name(overlap: Overlap, chunks: Option<usize>, comm_sms: Option<usize>) -> String {
    let chunks = chunks.map(|chunks| chunks.to_string()).unwrap_or_default();
    format!("{overlap}{chunks}{}", comm_sms.map(|count| format!("-sms{count}")).unwrap_or_default())
}

/// What tpbench chose where the case left it open.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resolved {
    /// The kernel that ran.
    pub kernel: Option<Kernel>,
    /// What one block computes in one step, as MxNxK.
    pub tile: Option<String>,
    pub stages: Option<usize>,
    /// Blocks along M and N that share their loads.
    pub cluster: Option<String>,
    pub split_k: Option<usize>,
    /// Whether the activation runs inside the GEMM.
    pub fused_epilogue: Option<bool>,
    /// How many variants were timed to choose this one.
    pub candidates: Option<usize>,
    /// Registers a thread, as launched.
    pub registers: Option<usize>,
    /// Shared memory a block.
    pub shared_bytes: Option<usize>,
    /// Resident threads over the most that a multiprocessor holds.
    pub occupancy: Option<f64>,
    /// Threads of a CPU kernel.
    pub threads: Option<usize>,
    /// Whether a CPU kernel stores past the caches.
    pub streaming_stores: Option<bool>,
    /// Copies of the operands that the launches rotate through.
    pub buffer_sets: Option<usize>,
    pub comm: Option<Transport>,
    /// The overlap that ran, with its settings.
    pub overlap: Option<Overlap>,
    pub chunks: Option<usize>,
    pub comm_sms: Option<usize>,
    /// What `best` tried.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<Trial>,
    /// Products launched in a step. Fused, it is more than the layer has only if the kernel takes no flags.
    pub gemm_launches: Option<usize>,
    /// The peer whose method the case follows.
    pub method: Option<String>,
    /// Rounds of disjoint pairs.
    pub rounds: Option<usize>,
    /// The pairs measured, over all the job's pairs on this kind of link.
    pub share_of_pairs: Option<f64>,
}

/// The comparison with an independent reference, on the rank that came out worst.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    /// The largest normwise error of any strip. Left out where the result holds NaN or infinity.
    pub error: Option<f64>,
    pub limit: f64,
    /// The share of the elements compared with the reference. All are tested for being finite.
    pub coverage: f64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_ranks: Vec<usize>,
}

/// Statistics of the time of one operation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Seconds {
    pub median: f64,
    pub mean: f64,
    pub min: f64,
    pub p95: f64,
    pub samples: usize,
}

/// The slowest of the ranks or groups that ran a case side by side.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Worst {
    pub members: IdSet,
    /// Its median.
    pub seconds: f64,
}

/// One link of a point-to-point case.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PairTime {
    /// Where messages go one way, the sender is first.
    pub ranks: [usize; 2],
    pub link: Link,
    /// The median time of one message.
    pub seconds: f64,
}

/// Figures derived from the times. Rates are per rank, from the median, without padding.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Metrics {
    /// Of the dominant precision, in one operation.
    pub flops: Option<f64>,
    /// Those FLOP a byte of DRAM.
    pub intensity: Option<f64>,
    pub flops_per_second: Option<f64>,
    pub bytes_per_second: Option<f64>,
    /// A collective's rate as the load on one rank's link. One rank has none.
    pub bus_bytes_per_second: Option<f64>,
    /// The sums over pairs that send at once.
    pub total_bytes_per_second: Option<f64>,
    pub total_messages_per_second: Option<f64>,
    /// One operation as OSU and nccl-tests quote it: each rank's mean, averaged over the ranks that time it.
    pub rank_mean_seconds: Option<f64>,
    /// The rate over the device's derived peak.
    pub share_of_peak: Option<f64>,
    /// The rate over that of cuBLAS, from samples taken in turn with this case's.
    pub ratio_to_cublas: Option<f64>,
    pub forward_seconds: Option<f64>,
    pub backward_seconds: Option<f64>,
    /// Time in a step's products, averaged over the ranks of the median group.
    pub compute_seconds: Option<f64>,
    /// Time in a step's transfers, waits for other ranks included, likewise.
    pub communication_seconds: Option<f64>,
    pub communication_to_compute: Option<f64>,
    pub tokens_per_second: Option<f64>,
    /// A step of the same products, unsplit and with no communication.
    pub compute_only_seconds: Option<f64>,
    /// A step with no overlap.
    pub serial_seconds: Option<f64>,
    /// The step minus `compute_only_seconds`.
    pub exposed_communication_seconds: Option<f64>,
    /// How much of what a step with no overlap exposes is no longer exposed. It can be negative.
    pub hidden_share: Option<f64>,
    /// `compute_seconds` over that of the products alone.
    pub gemm_slowdown: Option<f64>,
    /// The energy of one operation on one rank's device, from `energy`.
    pub joules: Option<f64>,
    pub flops_per_joule: Option<f64>,
    pub bytes_per_joule: Option<f64>,
}

words! {
    /// Why a GPU ran below its highest clock.
    Throttle {
        /// It reached its power limit, which is normal under load
        PowerCap = "power_cap",
        Thermal = "thermal",
        /// The hardware halved the clock, for heat or for power
        Hardware = "hardware",
        /// The power supply asked it to
        PowerBrake = "power_brake",
        /// An administrator set a lower clock
        ClockSetting = "clock_setting",
        SyncBoost = "sync_boost",
    }
}

/// A GPU's state: one reading, or the medians of many with every reason that was seen.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Telemetry {
    pub clock_hertz: Option<f64>,
    pub watts: Option<f64>,
    pub celsius: Option<f64>,
    pub throttle: BTreeSet<Throttle>,
}

/// Lists that follow `members`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PerRank {
    /// The median of each rank's own samples.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub seconds: Vec<f64>,
    /// Left out unless every member has sensors.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub telemetry: Vec<Telemetry>,
}
