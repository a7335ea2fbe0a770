//! Where a layer's step spent its time.

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::DeviceInfo;
use crate::types::{Dtype, Overlap, Phase};

/// One operation of a step, in seconds from the step's start on that rank.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Interval {
    pub name: String,
    pub phase: Phase,
    /// Queue 0 has all compute, except for casts to fp8 that run beside it.
    pub queue: usize,
    pub communicates: bool,
    /// Whether it all-reduces the gradients of data-parallel replicas.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub across_replicas: bool,
    pub start: f64,
    pub end: f64,
    /// Of a fused GEMM that waits for its input inside the kernel: how much longer it took than without communication.
    pub wait: Option<f64>,
    /// Of a GEMM or of attention.
    pub flops: Option<f64>,
    /// What a kernel reads and writes at least, or what a transfer sends.
    pub bytes: Option<f64>,
}

impl Interval {
    pub fn seconds(&self) -> f64 {
        self.end - self.start
    }

    /// Whether it is a kernel that only moves data, or whose bytes would take `device` longer than its FLOP.
    pub(crate) fn is_memory_bound(&self, device: &DeviceInfo, dtype: Dtype) -> bool {
        let Some(bytes) = self.bytes.filter(|_| !self.communicates) else { return false };
        let Some(flops) = self.flops else { return true };
        let peaks = device.peak_bytes_per_second.zip(device.peak_flops_per_second.get(&dtype));
        peaks.is_some_and(|(byte_rate, flop_rate)| bytes / byte_rate > flops / flop_rate)
    }

    /// The time of the replicas' all-reduces among `intervals` for each of their bytes, or zero if there are none.
    pub(crate) fn per_gradient_byte(intervals: &[Self]) -> f64 {
        let all_reduces = intervals.iter().filter(|interval| interval.across_replicas);
        let bytes: f64 = all_reduces.clone().filter_map(|interval| interval.bytes).sum();
        Self::busy(all_reduces) / bytes.max(1.0)
    }

    /// The time during which at least one of them ran.
    pub fn busy<'a>(intervals: impl Iterator<Item = &'a Self>) -> f64 {
        let extend = |(sum, reached): (f64, f64), next: &Self| {
            (sum + (next.end - next.start.max(reached)).max(0.0), reached.max(next.end))
        };
        intervals.sorted_by(|a, b| a.start.total_cmp(&b.start)).fold((0.0, 0.0), extend).0
    }
}

/// One rank's typical step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Timeline {
    pub rank: usize,
    pub overlapped: Vec<Interval>,
    /// The same step with no overlap, where that differs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub serial: Vec<Interval>,
}

impl Timeline {
    /// The step in which each operation ran alone.
    pub(crate) fn without_overlap(&self) -> &[Interval] {
        if self.serial.is_empty() { &self.overlapped } else { &self.serial }
    }
}

/// One candidate of `--overlap best`, with its step in a short trial.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Trial {
    pub overlap: Overlap,
    pub chunks: Option<usize>,
    pub comm_sms: Option<usize>,
    pub seconds: f64,
}

/// One candidate of `--overlap best` that could not be tried.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DroppedCandidate {
    pub overlap: Overlap,
    pub chunks: Option<usize>,
    pub comm_sms: Option<usize>,
    pub reason: String,
}

/// One rank's seconds per step, as POP counts them.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Times {
    pub rank: usize,
    /// On the host's clock.
    pub elapsed: f64,
    pub mpi: f64,
    pub gpu: Option<GpuTimes>,
}

/// The same for the rank's GPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuTimes {
    /// The host's time in CUDA's and NCCL's calls, waits included.
    pub runtime: f64,
    /// On the GPU's clock.
    pub elapsed: f64,
    /// While a kernel of the layer ran, less a fused GEMM's waits for its input.
    pub useful: f64,
    /// While a kernel or a transfer ran.
    pub active: f64,
}

/// The efficiency trees of the POP Centre of Excellence. They follow TALP, except that NCCL's kernels are not useful.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pop {
    pub host: HostPop,
    pub device: Option<DevicePop>,
}

impl Pop {
    /// The tree of whatever runs the GEMMs.
    pub fn working(&self) -> &Efficiencies {
        self.device.as_ref().map_or(&self.host.common, |device| &device.common)
    }
}

/// What both trees have. Times are of one step, and averaged over the ranks.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Efficiencies {
    /// Useful over elapsed time: the product of all other factors of the tree.
    pub parallel: f64,
    pub communication: f64,
    pub load_balance: f64,
    /// On scaling points: the base's useful time for a piece of work, over this point's.
    pub computation_scalability: Option<f64>,
    /// On scaling points: parallel efficiency times computation scalability.
    pub global: Option<f64>,
    /// Where the load balance is under 90%: the rank with the most work, for which the others wait.
    pub busiest_rank: Option<usize>,
    pub elapsed_seconds: f64,
    pub useful_seconds: f64,
}

/// parallel = communication × load_balance × offload, and load_balance = in × out.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostPop {
    #[serde(flatten)]
    pub common: Efficiencies,
    /// Inside the nodes.
    pub load_balance_in: f64,
    /// Between the nodes.
    pub load_balance_out: f64,
    /// With a GPU: useful time over that and the time in the GPU's runtime.
    pub offload: Option<f64>,
    pub mpi_seconds: f64,
    pub gpu_runtime_seconds: Option<f64>,
}

/// parallel = communication × load_balance × orchestration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DevicePop {
    #[serde(flatten)]
    pub common: Efficiencies,
    /// The busiest GPU's active time over the elapsed time.
    pub orchestration: f64,
    pub active_seconds: f64,
}
