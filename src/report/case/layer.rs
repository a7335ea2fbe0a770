//! A case of `tp` or `scale`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::definition::{Amount, Cell, Definition, Figures, Headline, HeadlineKind, Judged, Scope, words};
use super::need::{self, Need, Resource};
use crate::{
    report::rank::DeviceInfo,
    types::{
        Activation, AttentionKernel, Block, Dtype, Kernel, Layer, LayerKind, Layout, Model, ModelConfig,
        Norm, Overlap, Regime, ScalingMode, Shape, Transport,
        units::{percent, ratio, seconds},
    },
};

/// One training step of a tensor-parallel layer. Its width is the record's `rank_count`, up to `tp`.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct LayerCase {
    /// The scaling series that it is a point of.
    pub mode: Option<ScalingMode>,
    #[serde(rename = "layer")]
    pub kind: LayerKind,
    /// The model that has these widths. In weak scaling they are one rank's.
    pub model: Option<Model>,
    /// The model, if it is not a built-in one.
    pub model_config: Option<ModelConfig>,
    pub activation: Option<Activation>,
    pub sequence_parallel: bool,
    pub overlap: Overlap,
    pub chunks: Option<usize>,
    pub comm_sms: Option<usize>,
    /// Left out where the other ranks are emulated.
    pub comm: Option<Transport>,
    pub emulate_ranks: Option<usize>,
    /// A group that is wider than this is data-parallel replicas of this width, which divide the `tokens`.
    pub tp: Option<usize>,
    pub kernel: Kernel,
    pub dtype: Dtype,
    pub tokens: usize,
    pub hidden: usize,
    pub ffn: usize,
    /// Only a block has this and the following five.
    pub seq_len: Option<usize>,
    pub heads: Option<usize>,
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub norm: Option<Norm>,
    pub rope: Option<bool>,
    pub regime: Regime,
}

/// As in `chunked4-sms16`.
pub fn overlap_name(overlap: Overlap, chunks: Option<usize>, comm_sms: Option<usize>) -> String {
    words![overlap; chunks, comm_sms.map(|count| format!("-sms{count}"))].concat()
}

impl LayerCase {
    /// The whole layer, before it is sharded.
    pub fn layer(&self) -> Layer {
        let Self { kind, tokens, hidden, ffn, dtype, sequence_parallel, .. } = *self;
        let activation = self.activation.unwrap_or(Activation::Swiglu);
        Layer { kind, tokens, hidden, ffn, dtype, activation, sequence_parallel, block: self.block() }
    }

    fn block(&self) -> Option<Block> {
        Some(Block {
            seq_len: self.seq_len?,
            heads: self.heads?,
            kv_heads: self.kv_heads?,
            head_dim: self.head_dim?,
            norm: self.norm?,
            rope: self.rope?,
        })
    }

    /// The ranks of each replica in a group of so many `ranks`.
    pub(crate) fn width(&self, ranks: usize) -> usize {
        self.tp.map_or(ranks, |tp| tp.min(ranks)).max(1)
    }

    pub(crate) fn replicas(&self, ranks: usize) -> usize {
        (ranks / self.width(ranks)).max(1)
    }

    /// The tokens of the replica that has the most.
    pub(crate) fn replica_tokens(&self, ranks: usize) -> usize {
        self.layer().tokens_of(0, self.replicas(ranks)).len()
    }

    /// Whether so many `ranks` are whole replicas, each with a part of the batch. Its block must be valid.
    pub(crate) fn has_whole_replicas(&self, ranks: usize) -> bool {
        let samples = self.tokens / self.layer().sample_tokens();
        self.tp.is_none_or(|tp| {
            tp > 0 && ranks.is_multiple_of(self.width(ranks)) && samples >= self.replicas(ranks)
        })
    }

    /// Whether it has a block's sizes exactly if it is a block, and they fit each other and the `ranks` that it ran on.
    pub(crate) fn has_valid_block(&self, ranks: Option<usize>) -> bool {
        let width = ranks.map(|ranks| self.width(ranks));
        let is_valid =
            |block: Block| block.is_valid(self.tokens) && width.is_none_or(|width| block.splits_over(width));
        self.block().map(is_valid) == (self.kind == LayerKind::Block).then_some(true)
    }

    /// The bytes of one rank's gradients, without padding or copies.
    pub(crate) fn gradient_bytes(&self, ranks: usize) -> f64 {
        self.layer().weights() / self.width(ranks) as f64 * self.dtype.output().bytes() as f64
    }

    /// What its scaling series holds fixed. In weak scaling that is a rank's shard, or with `tp` a replica's batch.
    pub(crate) fn in_series(&self, ranks: usize) -> Self {
        if self.mode != Some(ScalingMode::Weak) {
            return *self;
        }
        if self.tp.is_some() {
            return Self { tokens: self.tokens / self.replicas(ranks), ..*self };
        }
        let part = |whole: usize| whole / ranks.max(1);
        Self { ffn: part(self.ffn), heads: self.heads.map(part), kv_heads: self.kv_heads.map(part), ..*self }
    }

    /// The shapes of its model, built in or not.
    pub fn config(&self) -> Option<ModelConfig> {
        self.model.map(Model::config).or(self.model_config)
    }

    /// As in `mlp-swiglu-sp`.
    fn layer_name(&self) -> String {
        words![self.kind; self.activation, self.sequence_parallel.then_some("sp")].join("-")
    }

    fn sizes(&self) -> String {
        format!("{}x{}x{}", self.tokens, self.hidden, self.ffn)
    }

    pub(crate) fn overlap_name(&self) -> String {
        overlap_name(self.overlap, self.chunks, self.comm_sms)
    }

    /// The layer, without the kernel or the overlap that it runs with.
    pub(crate) fn title(&self) -> String {
        let block = self.block().map(|block| match self.config() {
            Some(_) => format!("s{}", block.seq_len),
            None => block.to_string(),
        });
        [words![; self.config()], words![self.layer_name(), self.dtype, self.sizes(); block]]
            .concat()
            .join(" ")
    }
}

impl Definition for LayerCase {
    fn name(&self, scope: Scope) -> Vec<String> {
        let group = match self.comm {
            Some(comm) => words![comm, format!("ranks{}", scope.ranks); self.tp.map(|tp| format!("tp{tp}"))],
            None => words![format!("emulated{}", scope.ranks)],
        };
        let layer = words![self.layer_name(), self.kernel, self.dtype, self.sizes(); self.block()];
        [words![; self.mode], layer, words![self.regime, self.overlap_name()], group].concat()
    }

    fn summary(&self, scope: Scope) -> Vec<String> {
        let shared = scope.ranks > 1;
        let ranks = match self.replicas(scope.ranks) {
            1 => format!("on {} ranks", scope.ranks),
            replicas => format!("on {replicas}x{} ranks", self.width(scope.ranks)),
        };
        let group = words![; self.comm.filter(|_| shared), shared.then_some(ranks)];
        [words![; self.config()], words![self.layer_name(), self.dtype, self.regime], group].concat()
    }

    fn work(&self, scope: Scope) -> Option<Amount> {
        Some(Amount::Flops(self.layer().flops() / scope.ranks as f64))
    }

    fn peak(&self, device: &DeviceInfo) -> Option<f64> {
        device.peak_flops_per_second.get(&self.dtype).copied()
    }

    fn needs(&self, scope: Scope) -> Vec<Need> {
        let Self { kernel, dtype, hidden, regime, .. } = *self;
        let (width, tokens) = (self.width(scope.ranks), self.replica_tokens(scope.ranks));
        let layer = self.layer();
        // All weights as one matrix, in the forward GEMM and the two of the backward pass.
        let features = (layer.weights() / hidden as f64 / width as f64) as usize;
        let shape = Shape::new(tokens, features.next_multiple_of(16).max(16), hidden);
        let gemm = need::gemm(kernel, dtype, Layout::Nt, shape, regime);
        let mut needs: Vec<Need> =
            gemm.iter().map(|need| Need { amount: 3.0 * need.amount, ..*need }).collect();
        let activation_bytes = tokens as f64 * hidden as f64 * dtype.output().bytes() as f64;
        needs.extend([Resource::Memory.at(0.5, 40.0 * activation_bytes), need::launches(40)]);
        if dtype.is_fp8() {
            // A maximum and a cast move 6 bytes for each weight, and for each of their outputs.
            let cast = (hidden as f64 + tokens as f64) * features as f64;
            needs.extend([Resource::Memory.at(0.5, 6.0 * cast), need::launches(20)]);
        }
        if let Some(block) = layer.block {
            let shape = block.attention(tokens, width);
            needs.extend(need::attention(AttentionKernel::Best, dtype.output(), shape, regime));
        }
        // Up to six collectives, each of which moves the activations at most twice.
        let moved = 12.0 * activation_bytes;
        match self.comm {
            _ if scope.ranks <= 1 => {}
            // How fast replicas can reduce depends on the network's topology, which no rank can read.
            _ if scope.ranks > width => needs.clear(),
            None => needs.push(Resource::HostLink { is_shared: true }.at(0.2, moved)),
            Some(Transport::Nccl) => needs.push(Resource::PeerLink.at(0.35, moved)),
            Some(_) => needs.clear(),
        }
        needs
    }

    fn topic(&self) -> String {
        let replicated = if self.tp.is_some() { "data-parallel " } else { "" };
        format!("the {replicated}{} layer ({})", self.kind, self.regime)
    }

    fn judged(&self, scope: Scope) -> Judged {
        if scope.ranks == 1 || self.emulate_ranks.is_some() { Judged::Ranks } else { Judged::Group }
    }

    fn headline(&self) -> Headline {
        let kind = if self.kind == LayerKind::Block { HeadlineKind::Block } else { HeadlineKind::Main };
        Headline { kind, customary: self.kernel == Kernel::Best }
    }

    fn columns(&self, figures: &Figures) -> Vec<Cell> {
        let Figures { metrics, resolved, .. } = figures;
        let shared = figures.scope.ranks > 1;
        // What was asked for, then what ran if that differs. A lone rank has no choice for `best` to make.
        let overlap = resolved.overlap.filter(|_| shared || self.overlap != Overlap::Best).map(|overlap| {
            let ran = overlap_name(overlap, resolved.chunks, resolved.comm_sms);
            if overlap == self.overlap { ran } else { format!("{} ({ran})", self.overlap_name()) }
        });
        let library = self.comm.filter(|_| shared).map(|comm| comm.to_string());
        vec![
            Cell::words("kernel", self.kernel),
            Cell::words("regime", self.regime),
            Cell::words("library", library.unwrap_or_default()),
            Cell::words("overlap", overlap.unwrap_or_default()),
            Cell::figure("ranks", Some(figures.scope.ranks)),
            figures.time("step"),
            Cell::figure("forward", metrics.forward_seconds.filter(|_| !shared).map(seconds)),
            Cell::figure("comm/compute", metrics.communication_to_compute.filter(|_| shared).map(ratio)),
            Cell::figure("exposed", metrics.exposed_communication_seconds.filter(|_| shared).map(seconds)),
            Cell::figure("hidden", metrics.hidden_share.map(percent)),
            figures.rate("rate per rank"),
        ]
    }

    fn table_title(&self) -> Option<String> {
        Some(format!("tp: {}", self.title()))
    }
}
