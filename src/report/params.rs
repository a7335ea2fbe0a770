//! What a case asked for, and what tpbench chose where that left it open.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Trial;
use crate::terms::{
    Activation, Buffers, Collective, Company, CopyTest, Dtype, Engine, Kernel, LayerKind, Layout, Level,
    Link, Load, Memory, Model, Overlap, PairTest, Pairing, Regime, Role, ScalingMode, Shape, StreamTest,
    Transport,
};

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
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::Display,
)]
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
    /// Those of a product.
    pub fn of_shape(shape: Option<Shape>) -> Self {
        let side = |side: fn(Shape) -> usize| shape.map(side);
        Self {
            m: side(|shape| shape.m),
            n: side(|shape| shape.n),
            k: side(|shape| shape.k),
            ..Self::default()
        }
    }

    pub fn shape(&self) -> Option<Shape> {
        Some(Shape::new(self.m?, self.n?, self.k?))
    }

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
    /// In a prediction, the results and flags that it rests on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub basis: Vec<String>,
    /// The peer whose method the case follows.
    pub method: Option<String>,
    /// Rounds of disjoint pairs.
    pub rounds: Option<usize>,
    /// The pairs measured, over all the job's pairs on this kind of link.
    pub share_of_pairs: Option<f64>,
}
