//! One training step of a tensor-parallel layer, as data. Nothing here runs.

mod column;
mod schedule;

pub use schedule::*;

use crate::terms::{Dtype, LayerKind};

/// A whole layer, before it is sharded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layer {
    pub kind: LayerKind,
    pub tokens: usize,
    pub hidden: usize,
    /// The width that is divided among the ranks.
    pub ffn: usize,
    pub dtype: Dtype,
}

impl Layer {
    /// The step of `rank`, of `ranks`, on the data that `seed` gives.
    pub fn schedule(&self, seed: u64, rank: usize, ranks: usize) -> Schedule {
        match self.kind {
            LayerKind::Column => column::schedule(self, seed, rank, ranks),
        }
    }

    /// The work of one step, forward and backward, on all ranks together and without padding.
    pub fn flops(&self) -> f64 {
        6.0 * self.tokens as f64 * self.hidden as f64 * self.ffn as f64
    }
}
