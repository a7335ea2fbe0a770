//! Data-parallel replicas of a layer. Each takes a share of the batch, and they all-reduce the weights' gradients.
//!
//! The all-reduces have a communicator and a queue of their own, so they run beside the layer's collectives, as in
//! Megatron-LM. Every rank starts all collectives in one order, which is what keeps two communicators from deadlock.
//!
//! One replica's part of a sum over thousands is no larger than the rounding of that sum in bf16. So each gradient
//! travels with a roll call: a few more rows, in which every replica fills its own elements and leaves the others zero.
//! Their sum is exact, and shows a missing replica however many there are.

use std::mem;

use super::{
    Action, Communication, Operation, Shard, Slice, StepConfig, StepData, Team,
    data::{Expected, ExpectedSum, Input},
    graph::{Bucket, Graph},
    list::MAIN,
    reference::Reference,
    sharding::Tensor,
};
use crate::{
    reference::{Formula, Random},
    types::{Collective, Phase},
};

/// The queue of the all-reduces that run beside the backward pass.
pub const GRADIENT_QUEUE: usize = 30;

const ROLL_CALL: Tensor = Tensor::named("the replicas' roll call");

impl Graph {
    /// Declares a whole buffer as gradients of parameters, and adds the rows of the roll call to it.
    pub(super) fn reduce_across_replicas(&mut self, name: Tensor, gradients: &Slice) {
        if self.config.replicas == 1 {
            return;
        }
        let rows = &mut self.buffers[gradients.buffer].rows;
        *rows += self.config.replicas.div_ceil(gradients.cols.len());
        let data = Slice { rows: 0..*rows, ..gradients.clone() };
        self.buckets.push(Bucket { name, roll_call: data.rows(gradients.rows.end..*rows), data });
    }
}

impl Bucket {
    /// The elements of the roll call that are this replica's. Each element is one replica's.
    fn own_answer(&self, StepConfig { replica, replicas, .. }: StepConfig) -> Shard {
        let cols = self.roll_call.cols.len();
        let row = replica / cols;
        let in_row = (replicas - row * cols).min(cols);
        let [first, end] = [0, 1].map(|next| (replica % cols + next) * cols / in_row);
        Shard::at(ROLL_CALL, &self.roll_call.rows(row..row + 1).cols(first..end), row, first)
    }
}

/// Starts each bucket's all-reduce after the last operation that touches it.
pub fn add_reductions(operations: &mut Vec<Operation>, graph: &Graph) {
    let StepConfig { replicas, overlaps_gradients, .. } = graph.config;
    for Bucket { name, data, .. } in &graph.buckets {
        let among = Team { neighbours: 1, replicas };
        let all_reduce = Communication::Collective { op: Collective::AllReduce, data: data.clone(), among };
        let action = Action::Communication(all_reduce);
        let last = operations.iter().rposition(|earlier| earlier.action.shares_data_with(&action));
        let place = last.expect("a stage computes the gradients") + 1;
        for later in &mut operations[place..] {
            if let Action::Compute(compute) = &mut later.action
                && overlaps_gradients
            {
                *compute = compute.clone().beside_comm(true);
            }
        }
        let name = format!("all-reduce {name} of replicas");
        let queue = if overlaps_gradients { GRADIENT_QUEUE } else { MAIN };
        operations.insert(place, Operation { name, phase: Phase::Backward, queue, joined: false, action });
    }
}

impl StepData {
    /// Makes whatever is expected in a bucket this replica's term of a sum, and adds the roll calls.
    pub(super) fn add_replicas(&mut self, graph: &Graph, reference: &Reference) {
        let replicas = graph.config.replicas;
        let is_reduced = |result: &Expected| {
            graph.buckets.iter().any(|bucket| bucket.data.buffer == result.shard.slice.buffer)
        };
        for sum in self.sums.iter_mut().filter(|sum| is_reduced(&sum.term)) {
            sum.among.replicas = replicas;
        }
        let terms: Vec<Expected>;
        (terms, self.results) = mem::take(&mut self.results).into_iter().partition(is_reduced);
        let among = Team { neighbours: 1, replicas };
        self.sums.extend(terms.into_iter().map(|term| ExpectedSum { term, among, is_delivered: true }));

        let values = reference.roll_call();
        for bucket in &graph.buckets {
            let shard = Shard::at(ROLL_CALL, &bucket.roll_call, 0, 0);
            self.fresh.push(Input { shard: shard.clone(), values: Random { amplitude: 0.0, ..values } });
            self.fresh.push(Input { shard: bucket.own_answer(graph.config), values });
            self.exact.push(Expected { shard, formula: Formula::input(values, bucket.data.dtype) });
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::{Itertools, iproduct};

    use super::*;
    use crate::{
        layer::{GroupPosition, OverlapChoice},
        types::{DeviceKind, Dtype, Layer, Model},
    };

    #[test]
    fn every_element_of_a_roll_call_is_answered_by_one_of_thousands_of_replicas() {
        let replicas = 2689;
        let layer = Layer::block(&Model::Llama3_8b.config(), replicas, 1, Dtype::Bf16, false);
        let position = GroupPosition { rank: 0, width: 4, replicas, emulated: false };
        let config = StepConfig::new(&layer, DeviceKind::Cuda, position, OverlapChoice::NONE);
        let buckets = Graph::of(&layer, config).buckets;
        assert_eq!(buckets.len(), 5);
        for bucket in buckets {
            let elements = |slice: Slice| iproduct!(slice.rows, slice.cols).collect_vec();
            let answers = (0..replicas).map(|replica| bucket.own_answer(StepConfig { replica, ..config }));
            let answers = answers.map(|answer| elements(answer.slice)).collect_vec();
            assert!(answers.iter().all(|answer| !answer.is_empty()));
            assert_eq!(answers.concat(), elements(bucket.roll_call));
        }
    }
}
