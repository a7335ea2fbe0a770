//! The layouts that Megatron-LM accepts for a model and a batch.

use itertools::{Itertools, iproduct};

use super::Training;
use crate::{
    report::{ParallelLayout, Recompute},
    types::{Block, or_default},
};

/// The widest group and the largest micro-batch that are tried without being asked for.
const USUAL_LIMIT: usize = 64;

/// One layout, before it has a cost.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub tp: usize,
    pub pp: usize,
    pub dp: usize,
    pub micro_batch: usize,
    /// The micro-batches that each replica runs in a step.
    pub micro_batches: usize,
    pub recompute: Recompute,
    pub zero: u8,
    pub sequence_parallel: bool,
}

impl Choice {
    /// The layout of one replica that needs the least memory, with its pipeline full.
    pub fn leanest(tp: usize, pp: usize, sequence_parallel: bool) -> Self {
        let recompute = Recompute::Full;
        Self { tp, pp, dp: 1, micro_batch: 1, micro_batches: pp, recompute, zero: 0, sequence_parallel }
    }

    pub(super) fn of(layout: &ParallelLayout, global_batch: usize) -> Self {
        let ParallelLayout { tp, pp, dp, micro_batch, recompute, zero, sequence_parallel, .. } = *layout;
        let micro_batches = global_batch / dp / micro_batch;
        Self { tp, pp, dp, micro_batch, micro_batches, recompute, zero, sequence_parallel }
    }
}

/// How the GPUs are divided.
#[derive(Clone, Copy)]
pub struct Grid {
    tp: usize,
    pp: usize,
    dp: usize,
}

impl Grid {
    pub fn gpus(self) -> usize {
        self.tp * self.pp * self.dp
    }
}

/// The values to try. An empty list stands for all that make sense.
#[derive(Clone)]
pub struct Choices {
    pub global_batch: usize,
    pub ranks_per_node: usize,
    pub tp: Vec<usize>,
    pub pp: Vec<usize>,
    pub micro_batch: Vec<usize>,
    pub recompute: Vec<Recompute>,
    pub zero: Vec<u8>,
    pub sequence_parallel: Vec<bool>,
}

fn or_up_to(given: &[usize], most: usize) -> Vec<usize> {
    or_default(given, &(1..=most).collect_vec())
}

impl Choices {
    /// The layouts on exactly `gpus` GPUs.
    pub fn on(&self, training: &Training, gpus: usize) -> impl Iterator<Item = Choice> {
        let grids = self.grids(training).filter(move |grid| grid.gpus() == gpus);
        grids.flat_map(|grid| self.of_grid(training, grid))
    }

    /// The GPU count nearest to `gpus` that has a layout.
    pub fn nearest_gpus(&self, training: &Training, gpus: usize) -> Option<usize> {
        let grids = self.grids(training).sorted_by_key(|grid| grid.gpus().abs_diff(gpus));
        grids.into_iter().find(|&grid| self.of_grid(training, grid).next().is_some()).map(Grid::gpus)
    }

    /// The grids of any number of GPUs.
    pub(super) fn grids(&self, Training { model, .. }: &Training) -> impl Iterator<Item = Grid> {
        let node = self.ranks_per_node;
        let widths = or_up_to(&self.tp, USUAL_LIMIT)
            .into_iter()
            .filter(|&tp| Block::of(model, 1).splits_over(tp) && model.ffn.is_multiple_of(tp));
        let depths =
            or_up_to(&self.pp, model.layers).into_iter().filter(|&pp| model.stage_layers(pp).is_some());
        let replicas = (1..=self.global_batch).filter(|&dp| self.global_batch.is_multiple_of(dp));
        iproduct!(widths, depths.collect_vec(), replicas.collect_vec())
            .map(|(tp, pp, dp)| Grid { tp, pp, dp })
            .filter(move |grid| {
                let straddles_nodes =
                    grid.gpus() > node && !node.is_multiple_of(grid.tp) && !grid.tp.is_multiple_of(node);
                !straddles_nodes || !self.tp.is_empty()
            })
    }

    pub(super) fn of_grid(
        &self,
        training: &Training,
        Grid { tp, pp, dp }: Grid,
    ) -> impl Iterator<Item = Choice> {
        let per_replica = self.global_batch / dp;
        let usual_zero: &[u8] = match (dp, pp) {
            (1, _) => &[0],
            (_, 1) => &[0, 1, 3],
            // A stage would gather its weights again for every micro-batch, which no framework offers.
            _ => &[0, 1],
        };
        let can_divide_tokens = training.can_divide_tokens(tp);
        let sequence_parallel = or_default(&self.sequence_parallel, &[false]).into_iter();
        iproduct!(
            or_up_to(&self.micro_batch, USUAL_LIMIT)
                .into_iter()
                .filter(move |&size| per_replica.is_multiple_of(size)),
            or_default(&self.recompute, &[Recompute::None, Recompute::Selective, Recompute::Full]),
            or_default(&self.zero, usual_zero),
            sequence_parallel.map(|asked| asked && can_divide_tokens).unique().collect_vec()
        )
        .map(move |(micro_batch, recompute, zero, sequence_parallel)| Choice {
            tp,
            pp,
            dp,
            micro_batch,
            micro_batches: per_replica / micro_batch,
            recompute,
            zero,
            sequence_parallel,
        })
    }
}
