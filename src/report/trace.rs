//! What `tpbench trace` found in another program's traces.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::DevicePop;
use crate::types::{Dtype, Shape, named_enum};

/// A training job, as its traces show it.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Trace {
    /// From the first GPU event of any rank to the last, without the time between the ranges of `within`.
    pub seconds: f64,
    /// If only what some ranges launch was read, the name of the first.
    pub within: Option<String>,
    /// Over all of `seconds`.
    pub pop: DevicePop,
    /// The job's ranks, with or without a trace, where the traces say.
    pub world_size: Option<usize>,
    /// In rank order.
    pub ranks: Vec<TracedRank>,
    /// If no range marks the steps, the whole trace is the only one.
    pub steps: Vec<TracedStep>,
    /// The compute kernels, longest first.
    pub kernels: Vec<TracedKernel>,
    /// Those inside the steps, longest first.
    pub collectives: Vec<TracedCollective>,
    /// Those whose shapes were recorded, longest first.
    pub gemms: Vec<TracedGemm>,
    /// One step on the rank at fault, if there is one, and on a typical rank.
    pub timelines: Vec<TracedTimeline>,
}

impl Trace {
    /// The mean time of a step.
    pub fn step_seconds(&self) -> f64 {
        self.steps.iter().map(|step| step.seconds).sum::<f64>() / self.steps.len() as f64
    }

    /// The mean of one of a rank's times in a step, over all ranks and steps.
    pub(crate) fn mean_of(&self, time: fn(&RankTime) -> f64) -> f64 {
        let all = self.steps.iter().flat_map(|step| &step.ranks);
        all.clone().map(time).sum::<f64>() / all.count() as f64
    }
}

/// Where one GPU's time went. Compute, exposed communication, copies and idle time add up to the whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RankTime {
    pub rank: usize,
    /// While a kernel ran that does not communicate.
    pub compute_seconds: f64,
    /// While a kernel ran that communicates.
    pub communication_seconds: f64,
    /// The part of that during which no compute kernel ran.
    pub exposed_communication_seconds: f64,
    /// While only copies and memsets ran.
    pub copy_seconds: f64,
    /// While anything ran.
    pub busy_seconds: f64,
    pub idle_seconds: f64,
}

impl RankTime {
    pub fn seconds(&self) -> f64 {
        self.busy_seconds + self.idle_seconds
    }
}

/// One GPU of the job, with its totals over the whole trace.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TracedRank {
    #[serde(flatten)]
    pub time: RankTime,
    pub file: String,
    pub host: Option<String>,
    pub device: Option<String>,
    /// How far its clock was ahead of the first rank's, by the ends of their collectives.
    pub clock_offset_seconds: f64,
}

/// On each GPU, a step runs from the end of the previous step's last kernel to the end of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TracedStep {
    /// Its range's name, as in `ProfilerStep#4`.
    pub name: String,
    /// The median over its ranks.
    pub seconds: f64,
    pub pop: DevicePop,
    /// The ranks that recorded it.
    pub ranks: Vec<RankTime>,
}

/// All launches of one kernel.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TracedKernel {
    pub name: String,
    /// On all ranks together.
    pub launches: usize,
    /// On all ranks together.
    pub seconds: f64,
    /// Of the time of all compute kernels.
    pub share: f64,
    /// Its time in the steps, on the mean rank and in the mean step.
    pub step_seconds: f64,
    /// Its mean time over its longest among the ranks that run it, each summed step by step.
    pub load_balance: Option<f64>,
    /// Its time beside communication over its time alone, for the same rank, grid, and shape or previous kernel.
    pub slowdown_beside_communication: Option<f64>,
    /// Its durations, in four bins per doubling. Empty bins are left out.
    pub histogram: Vec<Bin>,
}

/// The launches that took from `seconds` up to the next bin.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Bin {
    pub seconds: f64,
    pub launches: usize,
}

impl Bin {
    pub(crate) const PER_DOUBLING: f64 = 4.0;
}

/// All calls of one operation and size in one group. Times are summed over the calls.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TracedCollective {
    /// As in `all-reduce`.
    pub op: String,
    /// The process group's description. Without one, `ranks` are those whose calls end together.
    pub group: Option<String>,
    pub group_size: Option<usize>,
    /// Its ranks that have a trace.
    pub ranks: Vec<usize>,
    /// The larger of a rank's two buffers.
    pub bytes: Option<usize>,
    pub calls: usize,
    /// Each call's shortest duration among the ranks.
    pub transfer_seconds: f64,
    /// The rest of the mean rank's time. One rank's trace cannot show it.
    pub waiting_seconds: Option<f64>,
    /// The mean rank's time in it while no compute kernel ran.
    pub exposed_seconds: f64,
    /// Of the median call's transfer.
    pub bus_bytes_per_second: Option<f64>,
    pub machine: Option<MachineRate>,
}

/// All GEMMs of one shape, on all ranks.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TracedGemm {
    #[serde(flatten)]
    pub shape: Shape,
    pub dtype: Dtype,
    pub calls: usize,
    pub seconds: f64,
    pub flops_per_second: f64,
    pub machine: Option<MachineRate>,
}

/// The nearest case in the report of `--against`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MachineRate {
    pub case: String,
    /// Its FLOP/s, or its bus bandwidth.
    pub rate: f64,
    /// Whether it is so like the job's that the rates should agree.
    pub is_alike: bool,
}

named_enum! {
    /// What a GPU event does.
    Work {
        Compute = "compute",
        Communication = "communication",
        /// A copy or a memset
        Copy = "copy",
    }
}

/// One rank's events in one step. Short neighbours are joined.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TracedTimeline {
    pub rank: usize,
    pub step: String,
    pub spans: Vec<Span>,
}

/// In seconds from the earliest start of the step on the ranks shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Span {
    pub name: String,
    pub work: Work,
    pub start: f64,
    pub end: f64,
}
