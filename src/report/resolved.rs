//! What tpbench chose where a case left it open.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::{As, DisplayFromStr, skip_serializing_none};

use super::{DroppedCandidate, Trial};
use crate::types::{Cluster, Kernel, Method, Overlap, Shape, Transport};

/// What tpbench chose where the case left it open.
#[skip_serializing_none]
#[serde_with::apply(Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resolved {
    /// The kernel that ran.
    pub kernel: Option<Kernel>,
    /// The BLAS that ran: its name and version, and its file.
    pub library: Option<String>,
    /// What one block computes in one step, as MxNxK.
    #[serde(default, with = "As::<Option<DisplayFromStr>>")]
    #[schemars(with = "Option<String>")]
    pub tile: Option<Shape>,
    pub stages: Option<usize>,
    /// Blocks along M and N that share their loads.
    #[serde(default, with = "As::<Option<DisplayFromStr>>")]
    #[schemars(with = "Option<String>")]
    pub cluster: Option<Cluster>,
    pub split_k: Option<usize>,
    /// The shape that cuBLAS ran, as MxNxK, where padding the sides with zeros made it faster.
    #[serde(default, with = "As::<Option<DisplayFromStr>>")]
    #[schemars(with = "Option<String>")]
    pub padded_to: Option<Shape>,
    /// Whether the activation runs inside the GEMM.
    pub fused_epilogue: Option<bool>,
    /// How many variants were timed to choose this one.
    pub candidates: Option<usize>,
    /// Registers per thread, as launched.
    pub registers: Option<usize>,
    /// Shared memory per block.
    pub shared_bytes: Option<usize>,
    /// Resident threads over the most that an SM holds.
    pub occupancy: Option<f64>,
    /// Threads of a CPU kernel.
    pub threads: Option<usize>,
    /// Whether a CPU kernel uses non-temporal stores.
    pub streaming_stores: Option<bool>,
    /// Copies of the operands that the launches rotate through.
    pub buffer_sets: Option<usize>,
    pub comm: Option<Transport>,
    /// The overlap that ran, with its settings.
    pub overlap: Option<Overlap>,
    pub chunks: Option<usize>,
    pub comm_sms: Option<usize>,
    /// What `best` tried.
    pub trials: Vec<Trial>,
    /// What `best` could not try, and why.
    pub dropped: Vec<DroppedCandidate>,
    /// GEMM launches per step. With fused overlap, a kernel that cannot wait on flags needs one launch per part.
    pub gemm_launches: Option<usize>,
    /// In a prediction, the results and flags that it rests on.
    pub basis: Vec<String>,
    /// The peer whose method the case follows.
    #[schemars(with = "Option<String>")]
    pub method: Option<Method>,
    /// The case whose measurement this result repeats, since both are the same work.
    pub reused_from: Option<String>,
    /// Rounds of disjoint pairs.
    pub rounds: Option<usize>,
    /// The pairs measured, over all the job's pairs on this kind of link.
    pub share_of_pairs: Option<f64>,
}
