//! One training step of a tensor-parallel layer, as data. Nothing here runs.
//!
//! `stages` writes a layer as products and transfers, `overlap` orders them on queues, `messages`
//! turns a transfer into copies between peers, and `emulation` says what stands in for those peers.

mod emulation;
mod messages;
mod overlap;
mod schedule;
mod stages;

pub use schedule::*;

use crate::terms::{Activation, Dtype, LayerKind, Overlap};

/// A whole layer, before it is sharded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layer {
    pub kind: LayerKind,
    pub tokens: usize,
    pub hidden: usize,
    /// The width that is divided among the ranks.
    pub ffn: usize,
    pub dtype: Dtype,
    /// Only the MLP has one.
    pub activation: Activation,
    /// Whether the ranks divide the tokens outside the layer.
    pub sequence_parallel: bool,
}

/// How one rank runs a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub rank: usize,
    pub ranks: usize,
    /// `Best` is not a plan, and builds as `None`.
    pub overlap: Overlap,
    /// The pieces of a collective when chunked, and of each rank's shard when fused.
    pub chunks: usize,
    /// The peers are host memory, and this is rank 0.
    pub emulated: bool,
    /// The tokens are padded to a multiple of this.
    granule: usize,
}

impl Plan {
    pub fn new(
        layer: &Layer,
        [rank, ranks]: [usize; 2],
        overlap: Overlap,
        chunks: usize,
        emulated: bool,
    ) -> Self {
        let overlap = if ranks == 1 { Overlap::None } else { overlap };
        let chunks = if matches!(overlap, Overlap::Chunked | Overlap::Fused) { chunks } else { 1 };
        let in_blocks = layer.sequence_parallel || emulated || overlap == Overlap::Fused;
        Self { rank, ranks, overlap, chunks, emulated, granule: chunks * if in_blocks { ranks } else { 1 } }
    }

    /// No overlap, on the same buffers.
    pub fn serial(self) -> Self {
        Self { overlap: Overlap::None, chunks: 1, ..self }
    }

    /// The collectives that one transfer is cut into. Each divides its own rows among the ranks.
    fn rounds(&self) -> usize {
        if self.overlap == Overlap::Chunked { self.chunks } else { 1 }
    }
}

impl Layer {
    /// One rank's step. Steps of different `generations` have the same weights and other tokens.
    pub fn schedule(&self, plan: Plan, seed: u64, generation: u64) -> Schedule {
        // What stands in for the peers is too large to write again between steps.
        let generation = if plan.emulated { 0 } else { generation };
        let (mut step, mut stages) = stages::of(self, plan, seed, generation);
        for transfer in stages.iter_mut().flat_map(|stage| stage.transfers()) {
            messages::equip(&mut step, plan, transfer);
            if plan.emulated {
                emulation::stand_in(&mut step, plan, transfer, self.dtype);
            } else {
                step.results.extend(transfer.outcome(plan));
            }
        }
        step.operations = overlap::order(plan, &stages);
        step.results.retain(|piece| !piece.slice.is_empty());
        step
    }

    /// Elements of the weights, without padding.
    pub fn weights(&self) -> f64 {
        let matrices = if self.kind == LayerKind::Mlp { self.activation.fold() + 1 } else { 1 };
        matrices as f64 * self.hidden as f64 * self.ffn as f64
    }

    /// The products' work in one step, forward and backward, on all ranks together.
    pub fn flops(&self) -> f64 {
        6.0 * self.tokens as f64 * self.weights()
    }
}
