//! The overlap strategies. Each puts a stage's compute and its collectives on queues, in some order.

use std::mem;

use itertools::iproduct;

use super::{
    Schedule, StepConfig,
    graph::{Graph, Stage},
    list::{MAIN, OperationList},
    messages::{Route, routes},
};
use crate::types::{Collective, Overlap, Phase};

/// The queue of overlapped collectives, which has the higher priority.
const SIDE: usize = 1;

pub fn schedule(graph: Graph) -> Schedule {
    let config = graph.config;
    let strategy = match config.overlap {
        Overlap::None | Overlap::Best => none,
        Overlap::Backward => backward,
        Overlap::Chunked => chunked,
        Overlap::Fused => fused,
    };
    let divides_tokens = graph.is_sequence_parallel();
    let mut list = OperationList::new(config);
    for mut stages in graph.stages.chunk_by(|a, b| a.phase == b.phase) {
        list.begin(stages[0].phase);
        while let [stage, rest @ ..] = stages {
            stages = rest;
            match rest {
                [between, next, rest @ ..]
                    if config.overlap == Overlap::Fused && is_relay(stage, between, next) =>
                {
                    relay(&mut list, stage, between, next);
                    stages = rest;
                }
                _ if stage.on_own_tokens && divides_tokens => {
                    (0..config.rounds).for_each(|round| list.own_tokens(stage, round));
                }
                _ => strategy(&mut list, stage),
            }
            let queue = if config.overlap == Overlap::None { MAIN } else { SIDE };
            stage.shared_gradients.iter().for_each(|all_reduce| list.all_rounds(all_reduce, queue));
        }
    }
    Schedule { buffers: graph.buffers, operations: list.finish() }
}

fn none(list: &mut OperationList, stage: &Stage) {
    stage.before.iter().chain(&stage.prefetch).for_each(|gather| list.all_rounds(gather, MAIN));
    list.compute(stage, stage.compute.clone());
    stage.after.iter().for_each(|collective| list.all_rounds(collective, MAIN));
}

/// Splits nothing. In the backward pass a prefetch runs beside its own stage, and a reduction beside the next.
fn backward(list: &mut OperationList, stage: &Stage) {
    if stage.phase == Phase::Forward {
        return none(list, stage);
    }
    stage.before.iter().for_each(|gather| list.all_rounds(gather, MAIN));
    stage.prefetch.iter().for_each(|gather| list.all_rounds(gather, SIDE));
    let follows_collective = mem::replace(&mut list.collective_in_flight, stage.after.is_some());
    list.compute(stage, stage.compute.clone().beside_comm(follows_collective || stage.prefetch.is_some()));
    stage.after.iter().for_each(|collective| list.all_rounds(collective, SIDE));
}

/// Adds to `backward`: a stage that would wait for a collective, or be waited for, runs in chunks beside it.
fn chunked(list: &mut OperationList, stage: &Stage) {
    let after = stage.after.as_ref().filter(|_| stage.is_urgent);
    if stage.before.is_none() && after.is_none() {
        return backward(list, stage);
    }
    stage.before.iter().chain(&stage.prefetch).for_each(|gather| list.all_rounds(gather, SIDE));
    let StepConfig { rank, ranks, rounds, .. } = list.config;
    for round in 0..rounds {
        let mut compute = stage.compute.block(round, rounds).beside_comm(true);
        if let Some(gather) = after.filter(|collective| collective.op == Collective::AllGather) {
            compute = compute.writing(gather.round(round).block(rank, ranks));
        }
        list.compute(stage, compute);
        stage.after.iter().for_each(|collective| list.round(collective, round, SIDE));
    }
    list.collective_in_flight = stage.phase == Phase::Backward && after.is_some();
}

/// The blocks of tokens of a fused stage, numbered from the top. Each rank has `chunks` of them in each round.
struct TokenBlocks(StepConfig);

impl TokenBlocks {
    fn index(&self, round: usize, owner: usize, chunk: usize) -> usize {
        (round * self.0.ranks + owner) * self.0.chunks + chunk
    }

    fn own(&self) -> impl Iterator<Item = usize> {
        iproduct!(0..self.0.rounds, 0..self.0.chunks)
            .map(|(round, chunk)| self.index(round, self.0.rank, chunk))
    }

    /// The peers' blocks in the order of their copies. `peer` chooses the end of each copy.
    fn of_peers(&self, peer: fn(&Route) -> usize) -> impl Iterator<Item = usize> {
        (0..self.0.rounds).flat_map(move |round| {
            routes(self.0.everyone(), self.0.chunks)
                .map(move |route| self.index(round, peer(&route), route.chunk))
        })
    }

    /// After a gather: the rank's own first, then the peers' as they arrive.
    fn as_they_arrive(&self) -> Vec<usize> {
        self.own().chain(self.of_peers(|route| route.from)).collect()
    }

    /// Before a reduction: the peers' first, which leave as they are finished.
    fn as_they_leave(&self) -> Vec<usize> {
        self.of_peers(|route| route.to).chain(self.own()).collect()
    }
}

/// Copies run beside one launch of the stage, which takes its blocks of tokens in the order that they need.
fn fused(list: &mut OperationList, stage: &Stage) {
    let StepConfig { ranks, rounds, chunks, .. } = list.config;
    let blocks = TokenBlocks(list.config);
    let mut block_order = vec![0];
    if let Some(gather) = &stage.before {
        (0..rounds).for_each(|round| list.copies(gather, gather.copy_phases[0], round, chunks, SIDE));
        block_order = blocks.as_they_arrive();
    }
    stage.prefetch.iter().for_each(|gather| list.all_rounds(gather, SIDE));
    let Some(collective) = &stage.after else { return list.blocks(stage, &stage.compute, &block_order) };
    let chunks_per_peer = match collective.op {
        // The GEMM for dW follows, and hides all of this one.
        Collective::ReduceScatter if !stage.is_urgent => 1,
        Collective::AllGather => {
            block_order = (0..ranks * chunks).collect();
            ranks * chunks
        }
        _ => {
            block_order = blocks.as_they_leave();
            chunks
        }
    };
    list.blocks(stage, &stage.compute, &block_order);
    let first = collective.copy_phases[0];
    for round in 0..rounds {
        list.copies(collective, first, round, chunks_per_peer, SIDE);
        let sums = list.sums(collective, first, round, MAIN);
        match collective.copy_phases.get(1) {
            Some(&gather) => {
                sums.into_iter().for_each(|sum| list.push(sum));
                list.copies(collective, gather, round, 1, SIDE);
            }
            None => list.postpone(sums),
        }
    }
}

fn is_relay(first: &Stage, between: &Stage, second: &Stage) -> bool {
    first.after.is_some() && between.on_own_tokens && second.before.is_some()
}

/// Fuses a reduce-scatter, a stage `between` on the rank's own tokens, and the all-gather of its result.
///
/// The first GEMM is too short to hide its reduce-scatter. So the rounds of the two collectives take turns on the link,
/// and the second GEMM starts on one round while the next is still being reduced.
fn relay(list: &mut OperationList, first: &Stage, between: &Stage, second: &Stage) {
    let StepConfig { rounds, chunks, .. } = list.config;
    let (Some(reduction), Some(gather)) = (&first.after, &second.before) else {
        unreachable!("a relay has both")
    };
    list.blocks(first, &first.compute, &TokenBlocks(list.config).as_they_leave());
    let within_round = TokenBlocks(StepConfig { rounds: 1, ..list.config }).as_they_arrive();
    for round in 0..rounds {
        let scatter = reduction.copy_phases[0];
        list.copies(reduction, scatter, round, chunks, SIDE);
        list.sums(reduction, scatter, round, MAIN).into_iter().for_each(|sum| list.push(sum));
        list.own_tokens(between, round);
        list.copies(gather, gather.copy_phases[0], round, chunks, SIDE);
        list.blocks(second, &second.compute.block(round, rounds), &within_round);
    }
}
