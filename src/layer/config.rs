//! How one rank runs a layer.

use crate::{
    report::DroppedCandidate,
    types::{DeviceKind, Dtype, Layer, Overlap},
};

/// An overlap with its settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverlapChoice {
    pub overlap: Overlap,
    pub chunks: Option<usize>,
    /// The SMs that GEMMs leave to NCCL while both run.
    pub comm_sms: Option<usize>,
}

impl OverlapChoice {
    pub const NONE: Self = Self { overlap: Overlap::None, chunks: None, comm_sms: None };

    /// The report's note that `best` could not try this candidate.
    pub fn dropped(self, reason: String) -> DroppedCandidate {
        DroppedCandidate { overlap: self.overlap, chunks: self.chunks, comm_sms: self.comm_sms, reason }
    }
}

/// A rank's place in its group, which is one replica of the layer after another.
#[derive(Clone, Copy, Debug)]
pub struct GroupPosition {
    pub rank: usize,
    /// The ranks of each replica.
    pub width: usize,
    pub replicas: usize,
    /// Host memory stands in for the other ranks, and this is rank 0.
    pub emulated: bool,
}

/// All that a rank's schedule depends on, besides the layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepConfig {
    /// Its place among the `ranks` of its replica.
    pub rank: usize,
    pub ranks: usize,
    pub replica: usize,
    pub replicas: usize,
    /// Whether the replicas all-reduce their gradients, and whether they do so beside the backward pass.
    pub(super) reduces_gradients: bool,
    pub(super) overlaps_gradients: bool,
    /// Host memory stands in for the other ranks.
    pub emulated: bool,
    /// `Best` has no schedule of its own, and builds as `None`.
    pub overlap: Overlap,
    /// The type of the layer's tensors. Only in fp8 do the GEMMs read another.
    pub(super) wide: Dtype,
    /// How many smaller collectives each collective on tokens is cut into. Each round divides its own rows among the
    /// ranks.
    pub(super) rounds: usize,
    /// When fused, the chunks of each rank's shard of a round.
    pub(super) chunks: usize,
    /// The tokens are padded to a multiple of this.
    pub(super) token_multiple: usize,
}

impl StepConfig {
    pub fn new(
        layer: &Layer,
        device: DeviceKind,
        GroupPosition { rank, width: ranks, replicas, emulated }: GroupPosition,
        choice: OverlapChoice,
    ) -> Self {
        let overlap = if ranks == 1 { Overlap::None } else { choice.overlap };
        let is_split = matches!(overlap, Overlap::Chunked | Overlap::Fused);
        let parts = choice.chunks.filter(|_| is_split).unwrap_or(1);
        // In rounds, a block's all-gather can begin before the reduce-scatter that feeds it has ended.
        let has_rounds = overlap == Overlap::Chunked || (layer.block.is_some() && layer.sequence_parallel);
        let rounds = if has_rounds { parts } else { 1 };
        let has_block_per_rank = layer.sequence_parallel || emulated || overlap == Overlap::Fused;
        let token_multiple = parts * if has_block_per_rank { ranks } else { 1 };
        let wide = layer.dtype.wide(device);
        Self {
            rank: rank % ranks,
            ranks,
            replica: rank / ranks,
            replicas,
            reduces_gradients: true,
            overlaps_gradients: choice.overlap != Overlap::None,
            emulated,
            overlap,
            wide,
            rounds,
            chunks: parts / rounds,
            token_multiple,
        }
    }

    /// No overlap, on the same buffers.
    pub fn serial(self) -> Self {
        Self { overlap: Overlap::None, overlaps_gradients: false, rounds: 1, chunks: 1, ..self }
    }

    /// Each replica by itself, on the same buffers.
    pub fn unreduced(self) -> Self {
        Self { reduces_gradients: false, ..self }
    }

    /// The `ranks` neighbours that this rank is one of.
    pub(super) fn neighbours(&self, ranks: usize) -> Members {
        let rank = self.rank % ranks;
        Members { rank, ranks, first: self.rank - rank }
    }

    /// All ranks of the layer.
    pub(super) fn everyone(&self) -> Members {
        self.neighbours(self.ranks)
    }

    /// Whether collectives are copies between peers, and not calls to a library.
    pub(super) fn uses_copies(&self) -> bool {
        self.emulated || self.overlap == Overlap::Fused
    }
}

/// The ranks that take part in a collective or a sum: so many neighbours in each of so many replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Team {
    pub neighbours: usize,
    /// One, or all of the group's.
    pub replicas: usize,
}

impl Team {
    pub fn in_one_replica(neighbours: usize) -> Self {
        Self { neighbours, replicas: 1 }
    }

    pub fn ranks(self) -> usize {
        self.neighbours * self.replicas
    }
}

/// The ranks of one collective inside a replica: all of them, or those that hold the same KV head.
#[derive(Clone, Copy, Debug)]
pub struct Members {
    /// This rank's place among them.
    pub rank: usize,
    pub ranks: usize,
    /// The first one's rank in the layer's group.
    pub first: usize,
}
