//! What to write into a step's buffers and what must be there afterwards, derived from its graph and its reference.

use itertools::iproduct;

use super::{
    config::Members,
    emulation,
    graph::{Graph, TensorCollective},
    reference::Reference,
    sharding::{Form, Shard, Tensor},
};
use crate::{
    reference::{Formula, Random},
    types::Collective,
};

#[derive(Clone, Debug)]
pub struct Input {
    pub shard: Shard,
    pub values: Random,
}

#[derive(Clone, Debug)]
pub struct Expected {
    pub shard: Shard,
    pub formula: Formula,
}

/// A result whose formula is this rank's term of a sum over so many neighbouring `ranks`.
#[derive(Clone, Debug)]
pub struct ExpectedSum {
    pub term: Expected,
    pub ranks: usize,
    /// Whether the sum is delivered to this rank. If not, the rank only adds its term for the others.
    pub is_delivered: bool,
}

#[derive(Clone, Debug, Default)]
pub struct StepData {
    /// Written once.
    pub constant: Vec<Input>,
    /// Written again before a step that is checked, so that whatever an earlier step left behind is wrong.
    pub fresh: Vec<Input>,
    pub results: Vec<Expected>,
    /// The same blocks in the same order on all ranks, which check them together.
    pub sums: Vec<ExpectedSum>,
    /// Where the formulas find the results that they read back.
    pub stored: Vec<Shard>,
}

impl StepData {
    /// Every result that this rank must hold after a step.
    pub fn delivered(&self) -> impl Iterator<Item = &Shard> + Clone {
        let sums = self.sums.iter().filter(|sum| sum.is_delivered).map(|sum| &sum.term);
        self.results.iter().chain(sums).map(|result| &result.shard)
    }
}

impl StepData {
    pub(super) fn new(graph: &Graph, reference: &Reference) -> Self {
        let input = |shard: &Shard| Input {
            shard: shard.clone(),
            values: reference.random(shard.tensor).expect("the reference defines it as an input"),
        };
        let expected = |shard: Shard| Expected { formula: reference.formula(shard.tensor), shard };
        let mut data = Self {
            constant: graph.weights.iter().map(input).collect(),
            fresh: graph.inputs.iter().map(input).collect(),
            results: graph.results.iter().cloned().map(expected).collect(),
            sums: Vec::new(),
            stored: graph.stored.clone(),
        };
        // Weights stay the same, so a cast that did not run would leave the right values. It leaves a wrong scale.
        for shard in graph.stored.iter().filter(|stored| stored.tensor.form == Form::InverseScale) {
            data.fresh.push(Input { shard: shard.clone(), values: Random::new(0, 0) });
        }
        for collective in graph.collectives() {
            for tensor in collective.tensors() {
                if graph.config.emulated {
                    emulation::add_peers(&mut data, graph, reference, collective, tensor);
                    continue;
                }
                // A gathered input is checked through what is computed from it.
                if reference.random(tensor).is_none() {
                    data.add_blocks(graph, collective, tensor, &reference.formula(tensor));
                }
            }
        }
        data.results.retain(|result| !result.shard.slice.is_empty());
        data.sums.retain(|sum| !sum.term.shard.slice.is_empty());
        data
    }

    /// Expects the blocks that a collective leaves on this rank.
    ///
    /// A formula that reads stored results can be evaluated only by the rank that has them. So each rank evaluates its
    /// own term, and a gathered block is a sum of one term.
    fn add_blocks(
        &mut self,
        graph: &Graph,
        collective: &TensorCollective,
        tensor: Tensor,
        formula: &Formula,
    ) {
        let Members { rank, ranks, .. } = collective.members;
        for (round, owner) in iproduct!(0..collective.rounds, 0..ranks) {
            let shard = graph.block_of(collective, tensor, round, owner);
            let is_delivered = owner == rank || collective.op != Collective::ReduceScatter;
            if graph.stored.is_empty() {
                self.results.extend(is_delivered.then(|| Expected { shard, formula: formula.clone() }));
                continue;
            }
            let is_stored = graph.stored.iter().any(|stored| stored.tensor == tensor);
            let formula = match collective.op {
                Collective::AllGather if owner != rank => Formula::constant(0.0),
                Collective::AllGather if is_stored => Formula::stored(tensor, formula.rms()),
                _ => formula.clone(),
            };
            self.sums.push(ExpectedSum { term: Expected { shard, formula }, ranks, is_delivered });
        }
    }
}
