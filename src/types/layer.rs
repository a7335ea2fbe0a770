//! The kinds of tensor-parallel layer, and the ways to run one.

use std::ops::Range;

use super::{Block, Dtype, ModelConfig, named_enum};

named_enum! {
    /// A tensor-parallel layer.
    LayerKind {
        /// A linear layer whose output features are sharded
        Column = "column",
        /// A linear layer whose input features are sharded
        Row = "row",
        /// A column layer, an activation and a row layer
        Mlp = "mlp",
        /// A whole transformer block: attention and the MLP, each with its norm and residual
        Block = "block",
    }
}

impl LayerKind {
    /// Whether it is an MLP or holds one.
    pub fn has_mlp(self) -> bool {
        matches!(self, Self::Mlp | Self::Block)
    }
}

named_enum! {
    /// A half of a training step.
    Phase {
        Forward = "forward",
        Backward = "backward",
    }
}

named_enum! {
    /// What stays fixed as ranks are added.
    ScalingMode {
        /// The whole layer, and with --tp the whole batch
        Strong = "strong",
        /// Each rank's shard, or with --tp each replica's batch
        Weak = "weak",
    }
}

named_enum! {
    /// The function between an MLP's two linear layers.
    Activation {
        Swiglu = "swiglu",
        /// In its tanh form
        Gelu = "gelu",
    }
}

impl Activation {
    /// Its inputs per output: two for a gated activation. They are adjacent in a row.
    pub fn fold(self) -> usize {
        if self == Self::Swiglu { 2 } else { 1 }
    }
}

named_enum! {
    /// How a layer's communication is hidden behind its GEMMs.
    Overlap {
        /// One operation after another
        None = "none",
        /// The backward pass's collectives run beside GEMMs that do not need them
        Backward = "backward",
        /// As backward, and the other collectives are pipelined with their GEMMs in --chunks
        Chunked = "chunked",
        /// Copy engines move the shards while one unsplit GEMM runs; inside a node, on GPUs
        Fused = "fused",
        /// Tries the others, and measures the fastest
        Best = "best",
    }
}

/// A whole layer, before it is sharded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layer {
    pub kind: LayerKind,
    pub tokens: usize,
    pub hidden: usize,
    /// The width that is divided among the ranks.
    pub ffn: usize,
    pub dtype: Dtype,
    /// Only a layer with an MLP has one.
    pub activation: Activation,
    /// Whether the ranks divide the tokens outside the layer.
    pub sequence_parallel: bool,
    /// Set exactly where the kind is `Block`.
    pub block: Option<Block>,
}

impl Layer {
    /// A model's block, on `tokens` in sequences of `seq_len`.
    pub fn block(
        model: &ModelConfig,
        tokens: usize,
        seq_len: usize,
        dtype: Dtype,
        sequence_parallel: bool,
    ) -> Self {
        let ModelConfig { hidden, ffn, activation, .. } = *model;
        let block = Some(Block::of(model, seq_len));
        Self { kind: LayerKind::Block, tokens, hidden, ffn, dtype, activation, sequence_parallel, block }
    }

    /// Elements of the linear layers' weights, without padding or copies.
    pub fn weights(&self) -> f64 {
        let matrices = if self.kind.has_mlp() { self.activation.fold() + 1 } else { 1 };
        let projections = |block: Block| 2.0 * (block.heads + block.kv_heads) as f64 * block.head_dim as f64;
        self.hidden as f64 * (matrices as f64 * self.ffn as f64 + self.block.map_or(0.0, projections))
    }

    /// The work of the GEMMs and of attention in one step, forward and backward, on all ranks together.
    pub fn flops(&self) -> f64 {
        let attention = self.block.map_or(0.0, |block| block.attention(self.tokens, 1).flops());
        6.0 * self.tokens as f64 * self.weights() + attention
    }

    /// The tokens that one replica must keep together: a block's sequence, or else one.
    pub(crate) fn sample_tokens(&self) -> usize {
        self.block.map_or(1, |block| block.seq_len)
    }

    /// The share of the tokens that one of so many data-parallel `replicas` takes. No share is larger than the first.
    pub(crate) fn tokens_of(&self, replica: usize, replicas: usize) -> Range<usize> {
        let samples = self.tokens / self.sample_tokens();
        let start = |replica: usize| samples / replicas * replica + replica.min(samples % replicas);
        start(replica) * self.sample_tokens()..start(replica + 1) * self.sample_tokens()
    }

    /// The layer of which this is one of `shards` equal shards.
    pub fn widened(&self, shards: usize) -> Self {
        let block = |own: Block| Block { heads: own.heads * shards, kv_heads: own.kv_heads * shards, ..own };
        Self { ffn: self.ffn * shards, block: self.block.map(block), ..*self }
    }
}
