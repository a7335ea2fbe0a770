//! The sizes of causal attention, and its kernels.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::named_enum;

/// Causal attention over sequences of one length, with grouped KV heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct AttentionShape {
    pub sequences: usize,
    pub seq_len: usize,
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl AttentionShape {
    /// The head dimensions that have GPU kernels. The CPU takes any.
    pub const HEAD_DIMS: [usize; 2] = [64, 128];

    pub fn tokens(self) -> usize {
        self.sequences * self.seq_len
    }

    /// The query heads that share one KV head.
    pub fn group(self) -> usize {
        self.heads / self.kv_heads
    }

    /// The columns of Q, of O and of their gradients.
    pub fn query_width(self) -> usize {
        self.heads * self.head_dim
    }

    /// The columns of K, of V and of their gradients.
    pub fn kv_width(self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// What Q Kᵀ is multiplied by before the softmax.
    pub fn scale(self) -> f64 {
        (self.head_dim as f64).sqrt().recip()
    }

    /// Two GEMMs, of which the causal mask leaves half. FlashAttention and cuDNN count the same way.
    pub fn forward_flops(self) -> f64 {
        let heads = self.sequences as f64 * self.heads as f64;
        2.0 * (self.seq_len as f64).powi(2) * self.head_dim as f64 * heads
    }

    /// Five GEMMs to the forward pass's two, since the scores are computed again.
    pub fn backward_flops(self) -> f64 {
        2.5 * self.forward_flops()
    }

    /// The FLOP of both passes.
    pub fn flops(self) -> f64 {
        self.forward_flops() + self.backward_flops()
    }
}

named_enum! {
    /// An implementation of attention.
    AttentionKernel {
        /// One warp per row, straight from memory
        Naive = "naive",
        /// FlashAttention-2's design: mma.sync, fed by cp.async
        Mma = "mma",
        /// FlashAttention-3's design: Hopper's warpgroup tensor cores, fed by TMA
        Wgmma = "wgmma",
        /// The CPU's kernel: tiles of scores that stay in the cache
        Blocked = "blocked",
        /// The top rung that the device has for the type
        Best = "best",
    }
}
