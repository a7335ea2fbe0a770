//! A case of `attention`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::definition::{Amount, Cell, Definition, Figures, Headline, HeadlineKind, Judged, Scope, words};
use super::need::{self, Need};
use crate::{
    report::rank::DeviceInfo,
    types::{
        AttentionKernel, AttentionShape, Dtype, Regime,
        units::{flop_rate, seconds},
    },
};

/// One kernel on the forward and backward passes of causal attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct AttentionCase {
    pub kernel: AttentionKernel,
    pub dtype: Dtype,
    /// In all sequences together.
    pub tokens: usize,
    pub seq_len: usize,
    /// Query heads.
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub regime: Regime,
}

impl AttentionCase {
    pub fn new(kernel: AttentionKernel, dtype: Dtype, shape: AttentionShape, regime: Regime) -> Self {
        let AttentionShape { seq_len, heads, kv_heads, head_dim, .. } = shape;
        Self { kernel, dtype, tokens: shape.tokens(), seq_len, heads, kv_heads, head_dim, regime }
    }

    pub fn shape(&self) -> AttentionShape {
        let Self { tokens, seq_len, heads, kv_heads, head_dim, .. } = *self;
        AttentionShape {
            sequences: tokens.checked_div(seq_len).unwrap_or(0),
            seq_len,
            heads,
            kv_heads,
            head_dim,
        }
    }

    /// The sequences and their length, such as `4x2048`.
    fn batch(&self) -> String {
        format!("{}x{}", self.shape().sequences, self.seq_len)
    }
}

impl Definition for AttentionCase {
    fn name(&self, _: Scope) -> Vec<String> {
        let heads = format!("q{}-kv{}-d{}", self.heads, self.kv_heads, self.head_dim);
        words![self.kernel, self.dtype, self.batch(), heads, self.regime]
    }

    fn work(&self, _: Scope) -> Option<Amount> {
        Some(Amount::Flops(self.shape().flops()))
    }

    fn peak(&self, device: &DeviceInfo) -> Option<f64> {
        device.peak_flops_per_second.get(&self.dtype).copied()
    }

    fn needs(&self, _: Scope) -> Vec<Need> {
        need::attention(self.kernel, self.dtype, self.shape(), self.regime)
    }

    fn topic(&self) -> String {
        format!("attention ({})", self.regime)
    }

    fn judged(&self, _: Scope) -> Judged {
        Judged::Ranks
    }

    fn headline(&self) -> Headline {
        let kind =
            if self.regime == Regime::Sustained { HeadlineKind::Sustained } else { HeadlineKind::Main };
        Headline { kind, customary: self.kernel == AttentionKernel::Best }
    }

    fn columns(&self, figures: &Figures) -> Vec<Cell> {
        let kernel = match figures.resolved.kernel {
            Some(ran) if self.kernel == AttentionKernel::Best => format!("{} ({ran})", self.kernel),
            _ => self.kernel.to_string(),
        };
        let metrics = figures.metrics;
        vec![
            Cell::words("attention", kernel),
            Cell::words("type", self.dtype),
            Cell::words("tokens", self.batch()),
            Cell::words("heads", format!("{}/{} of {}", self.heads, self.kv_heads, self.head_dim)),
            Cell::words("regime", self.regime),
            Cell::figure("forward", metrics.forward_seconds.map(seconds)),
            Cell::figure("backward", metrics.backward_seconds.map(seconds)),
            Cell::figure("forward rate", metrics.forward_flops_per_second.map(flop_rate)),
            Cell::figure("backward rate", metrics.backward_flops_per_second.map(flop_rate)),
            figures.rate("both"),
        ]
    }
}
