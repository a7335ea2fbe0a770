//! What `tpbench plan` was asked, and the layouts that it ranked.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::migrate;
use crate::types::{Dtype, ModelConfig, Overlap, Topology, named_enum};

/// A training job. The report's `layouts` are the ways to run it.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TrainingPlan {
    pub model: ModelConfig,
    pub gpus: usize,
    /// Sequences per optimiser step.
    pub global_batch: usize,
    pub seq_len: usize,
    pub dtype: Dtype,
    pub attention: AttentionForm,
    /// With `backward`, the data-parallel collectives are hidden too.
    pub overlap: Overlap,
    pub gpu_memory_bytes: usize,
    /// The share of that memory which the recommended layout should leave free.
    #[serde(default)]
    pub headroom: f64,
    /// The GPUs of a node, and how they are connected.
    pub ranks_per_node: Option<usize>,
    pub topology: Option<Topology>,
    /// One GPU's peak, of which `mfu` is a share.
    pub peak_flops_per_second: Option<f64>,
    /// If no layout fits: the fewest GPUs above `gpus` on which one does.
    pub fits_from_gpus: Option<usize>,
    /// A faster layout with sequence parallelism, in a saved plan whose `layouts` have none.
    pub with_sequence_parallel: Option<ParallelLayout>,
}

named_enum! {
    /// How a framework computes attention.
    AttentionForm {
        /// In one kernel for each pass, like FlashAttention
        Fused = "fused",
        /// As GEMMs, a softmax and a dropout, with the scores in memory
        Unfused = "unfused",
    }
}

named_enum! {
    /// What the backward pass computes again, so that the forward pass need not keep it.
    Recompute {
        /// Nothing
        None = "none",
        /// The scores of unfused attention
        Selective = "selective",
        /// Every block, from its input
        Full = "full",
    }
}

/// One way to divide a training job among its GPUs, with its predicted step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ParallelLayout {
    /// The tensor-parallel width.
    pub tp: usize,
    /// Pipeline stages.
    pub pp: usize,
    /// The chunks of layers that each stage holds. Above 1, the pipeline is interleaved.
    #[serde(default = "migrate::undivided")]
    pub virtual_stages: usize,
    /// The context-parallel width: the GPUs that divide each sequence.
    #[serde(default = "migrate::undivided")]
    pub cp: usize,
    /// Data-parallel replicas.
    pub dp: usize,
    /// Sequences that pass through the model together.
    pub micro_batch: usize,
    pub recompute: Recompute,
    /// The ZeRO stage. At 1 the replicas divide the optimiser's state, and at 3 also the weights and gradients.
    pub zero: u8,
    pub sequence_parallel: bool,
    /// Whether the tensor-parallel collectives are pipelined with their GEMMs.
    #[serde(default)]
    pub tp_overlap: bool,
    /// The type in which gradients are accumulated and reduced.
    #[serde(default = "migrate::unknown_gradients")]
    pub gradients: Dtype,
    pub fits: bool,
    /// Whether it fits, but without the plan's headroom.
    #[serde(default)]
    pub tight: bool,
    /// Set on one layout, if any fits: the fastest that is not tight, or else the smallest.
    #[serde(default)]
    pub recommended: bool,
    /// What the fullest GPU needs: the sum of `memory`.
    pub memory_bytes: f64,
    pub memory: MemoryParts,
    /// One optimiser step: the sum of `parts`.
    pub seconds: f64,
    /// Of all GPUs together.
    pub tokens_per_second: f64,
    #[serde(default)]
    pub tokens_per_second_per_gpu: f64,
    /// The model's FLOP, without recomputation.
    #[serde(default)]
    pub flops_per_second_per_gpu: f64,
    /// Model FLOP utilisation: `flops_per_second_per_gpu` over a GPU's peak.
    pub mfu: f64,
    pub parts: StepParts,
}

/// Where a step's seconds go. Communication counts only where nothing hides it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepParts {
    /// An average GPU's blocks, recomputation, embedding and output layer, and the optimiser.
    pub compute: f64,
    pub tensor_parallel: f64,
    /// Passing keys and values round the GPUs that divide a sequence.
    #[serde(default)]
    pub context_parallel: f64,
    /// The bubble, waiting for the slowest stage, and transfers between stages.
    pub pipeline: f64,
    /// Reducing gradients and gathering weights.
    pub data_parallel: f64,
}

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MemoryParts {
    pub weights: f64,
    pub gradients: f64,
    pub optimiser: f64,
    pub activations: f64,
    /// For the CUDA context, NCCL's buffers and fragmentation.
    pub margin: f64,
}

impl StepParts {
    pub fn total(&self) -> f64 {
        self.compute + self.tensor_parallel + self.context_parallel + self.pipeline + self.data_parallel
    }
}

impl MemoryParts {
    /// What stays on the GPU from step to step.
    pub fn state(&self) -> f64 {
        self.weights + self.gradients + self.optimiser
    }

    /// Whether a GPU with `bytes` holds it all.
    pub fn fit(&self, bytes: usize) -> bool {
        self.total() <= bytes as f64
    }

    pub fn total(&self) -> f64 {
        self.state() + self.activations + self.margin
    }
}
