//! The overlap strategies. Each puts a stage's compute and its collectives on queues, in some order.

use std::mem;

use itertools::iproduct;

use super::{
    Compute, Schedule, StepConfig, background,
    graph::{Graph, Stage, TensorCollective},
    list::{MAIN, OperationList},
    messages::{Route, routes},
    replicas,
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
            if config.overlap == Overlap::Fused
                && let Some((relay, rest)) = Relay::at_start_of(stages)
            {
                relay.schedule(&mut list);
                stages = rest;
                continue;
            }
            stages = rest;
            if stage.on_own_tokens && divides_tokens {
                (0..config.rounds).for_each(|round| list.own_tokens(stage, round));
            } else if let Compute::Fp8(_) = stage.compute {
                list.compute(stage, stage.compute.clone());
            } else {
                strategy(&mut list, stage);
            }
            let queue = if config.overlap == Overlap::None { MAIN } else { SIDE };
            stage.shared.iter().for_each(|collective| list.all_rounds(collective, queue));
        }
    }
    let mut operations = list.finish();
    if config.reduces_gradients {
        replicas::add_reductions(&mut operations, &graph);
    }
    background::move_casts(&mut operations);
    Schedule { buffers: graph.buffers, operations }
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
        (0..rounds).for_each(|round| send_round(list, gather, round));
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

/// The stages of a sequence-parallel block from the output projection to the end of the MLP, which `fused` runs as a
/// software pipeline over the rounds.
///
/// The projection is too short to hide its reduce-scatter, so the rounds of all three collectives take turns on the link.
/// The down GEMM of one round hides the all-gather of the next, and only the last round's output is left to send.
/// An fp8 block has no such pipeline, since a cast needs the maximum of all rounds.
struct Relay<'a> {
    projection: &'a Stage,
    norm: &'a Stage,
    up: &'a Stage,
    down: &'a Stage,
    reduce_projection: &'a TensorCollective,
    gather_norm: &'a TensorCollective,
    reduce_down: &'a TensorCollective,
}

impl<'a> Relay<'a> {
    /// Also returns the stages that follow it.
    fn at_start_of(stages: &'a [Stage]) -> Option<(Self, &'a [Stage])> {
        let [projection, norm, up, down, rest @ ..] = stages else { return None };
        let relay = Self {
            projection,
            norm,
            up,
            down,
            reduce_projection: projection.after.as_ref()?,
            gather_norm: up.before.as_ref()?,
            reduce_down: down.after.as_ref()?,
        };
        norm.on_own_tokens.then_some((relay, rest))
    }

    fn schedule(&self, list: &mut OperationList) {
        let Self { projection, up, down, reduce_projection, reduce_down, .. } = self;
        let rounds = list.config.rounds;
        let within_round = TokenBlocks(StepConfig { rounds: 1, ..list.config });
        list.blocks(projection, &projection.compute, &TokenBlocks(list.config).as_they_leave());
        send_round(list, reduce_projection, 0);
        self.feed_mlp(list, 0);
        for round in 0..rounds {
            list.blocks(up, &up.compute.block(round, rounds), &within_round.as_they_arrive());
            let compute = down.compute.block(round, rounds);
            if round + 1 < rounds {
                self.feed_mlp(list, round + 1);
                list.compute(down, compute);
            } else {
                list.blocks(down, &compute, &within_round.as_they_leave());
            }
            send_round(list, reduce_down, round);
            list.postpone(list.sums(reduce_down, reduce_down.copy_phases[0], round, MAIN));
        }
    }

    /// Sums, normalises and gathers one round of the projection's output, then starts to reduce the next.
    fn feed_mlp(&self, list: &mut OperationList, round: usize) {
        let reduction = self.reduce_projection;
        for sum in list.sums(reduction, reduction.copy_phases[0], round, MAIN) {
            list.push(sum);
        }
        list.own_tokens(self.norm, round);
        send_round(list, self.gather_norm, round);
        if round + 1 < list.config.rounds {
            send_round(list, reduction, round + 1);
        }
    }
}

/// The copies of one round of an all-gather or a reduce-scatter.
fn send_round(list: &mut OperationList, collective: &TensorCollective, round: usize) {
    list.copies(collective, collective.copy_phases[0], round, list.config.chunks, SIDE);
}
