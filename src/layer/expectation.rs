//! A step's inputs and expected results, derived from its graph and its reference.

use itertools::{Itertools, iproduct};

use super::{
    config::{Members, Team},
    data::{Expected, ExpectedSum, Input, StepData},
    emulation,
    graph::{Graph, TensorCollective},
    reference::Reference,
    sharding::{Form, Shard, Tensor},
};
use crate::{
    reference::{Formula, Random},
    types::Collective,
};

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
            stored: graph.stored.clone(),
            ..Self::default()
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
        data.add_replicas(graph, reference);
        data.teams = data.sums.iter().map(|sum| sum.among).unique().collect();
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
            let among = Team::in_one_replica(ranks);
            self.sums.push(ExpectedSum { term: Expected { shard, formula }, among, is_delivered });
        }
    }
}
