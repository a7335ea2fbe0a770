//! One training step of a tensor-parallel layer, as data. Nothing here runs.
//!
//! A layer is written twice, and the two meet only in the names of their tensors. `stages` lists what one rank
//! computes and which collectives surround that, as a `graph`. `reference` states the unsharded mathematics.
//! `block` does both for a whole transformer block, and `fp8` puts casts around the GEMMs of any layer.
//!
//! From the graph, `overlap` makes a [`Schedule`]: operations on queues, each of them compute or communication, and
//! each naming the typed slices that it reads and writes. `background` has casts run beside GEMMs. Where no library runs
//! a collective, `messages` turns it into copies between peers. `replicas` adds the all-reduces of the gradients of
//! data-parallel replicas. `bench::tp` executes a schedule, and `planner::predict` simulates it.
//!
//! From the graph and the reference, `data` derives the inputs to write and the results to expect.
//! It uses `sharding` to find a rank's part of each tensor, and `emulation` for what emulated peers send. `run`
//! leads from a layer to its case and its figures.

mod background;
mod block;
mod config;
mod data;
mod emulation;
mod expectation;
mod fp8;
mod graph;
mod list;
mod messages;
mod operation;
mod overlap;
mod reference;
mod replicas;
mod run;
mod schedule;
mod sharding;
mod slice;
mod stages;

pub use background::BACKGROUND;
pub use config::{GroupPosition, OverlapChoice, StepConfig, Team};
pub use data::{Expected, Input, StepData};

pub use operation::{
    Action, AttentionOp, AttentionOpGradients, Communication, Compute, GemmOp, Message, Operation, SliceCopy,
};
pub use replicas::GRADIENT_QUEUE;
pub use run::{JobInfo, LayerRun, NCCL_SMS, StepSeconds, WIDEST_BY_DEFAULT};
pub use schedule::Schedule;
#[cfg(test)]
pub use sharding::Form;
pub use sharding::Shard;
pub use slice::{Buffer, Location, Slice};

use self::{graph::Graph, reference::Reference};
use crate::types::Layer;

/// All that one rank needs to run a step and check it.
pub struct RankStep {
    pub rank: usize,
    pub schedule: Schedule,
    /// The same weights with two sets of tokens. Steps alternate between them, so stale results are wrong.
    pub generations: [StepData; 2],
}

impl RankStep {
    fn new(graph: Graph, reference: impl Fn(&Graph, u64) -> Reference) -> Self {
        let generations = [0, 1].map(|generation| StepData::new(&graph, &reference(&graph, generation)));
        Self { rank: graph.config.rank, schedule: overlap::schedule(graph), generations }
    }
}

impl Layer {
    /// One rank's operations, without any data.
    pub(crate) fn schedule(&self, config: StepConfig) -> Schedule {
        overlap::schedule(Graph::of(self, config))
    }

    pub(crate) fn step(&self, config: StepConfig, seed: u64) -> RankStep {
        RankStep::new(Graph::of(self, config), |graph, generation| Reference::of(graph, seed, generation))
    }
}
