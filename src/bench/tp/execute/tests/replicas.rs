//! Data-parallel replicas against one rank on the whole batch.

use super::{
    block::{GPT_LIKE, LLAMA_LIKE, small},
    *,
};
use crate::{layer::GRADIENT_QUEUE, types::Block};

/// Every kind of layer, with a batch that 3 and 4 replicas divide unevenly.
fn layers() -> impl Iterator<Item = Layer> + Clone {
    [false, true].into_iter().flat_map(|sequence_parallel| {
        let blocks =
            [LLAMA_LIKE, GPT_LIKE].map(|like| small(Block { seq_len: 2, ..like }, sequence_parallel));
        let others = KINDS.map(|kind| layer(kind, sequence_parallel));
        blocks.into_iter().chain(others).map(|layer| Layer { tokens: 22, ..layer })
    })
}

fn job(layer: Layer, [ranks, replicas]: [usize; 2], overlap: Overlap) -> Job {
    Job { layer, ranks, replicas, overlap, chunks: 2, emulated: false }
}

/// Each size of group meets every layer, and each overlap in turn.
#[test]
fn their_gradients_are_those_of_one_rank_on_the_whole_batch() {
    let groups = [[1, 2], [1, 3], [2, 2], [1, 5], [2, 3], [1, 7], [4, 2], [2, 4], [1, 8]];
    for (index, (layer, group)) in iproduct!(layers(), groups).enumerate() {
        let job = job(layer, group, OVERLAPS[index % OVERLAPS.len()]);
        assert!(is_right(job, Sabotage::None, at_random(index as u64)), "{job:?}");
    }
}

#[test]
fn their_lists_run_strictly_in_order() {
    for overlap in OVERLAPS {
        assert_runs_in_order(job(small(LLAMA_LIKE, true), [4, 2], overlap));
    }
}

#[test]
fn the_gradient_of_every_weight_is_a_sum_over_them() {
    for layer in layers() {
        let data = &job(layer, [2, 2], Overlap::Backward).steps()[0].generations[0];
        let weights = data.constant.iter().map(|input| format!("d{}", input.shard.tensor));
        let summed = data.sums.iter().filter(|sum| sum.among.replicas == 2);
        let summed = summed.map(|sum| sum.term.shard.tensor.to_string()).unique();
        assert_eq!(summed.sorted().collect_vec(), weights.sorted().collect_vec(), "{layer:?}");
    }
}

#[test]
fn an_all_reduce_that_does_not_wait_for_its_gradient_is_found() {
    let job = job(layer(LayerKind::Mlp, false), [1, 2], Overlap::Backward);
    assert_eq!(remove_each_dependency(job), 2);
}

#[test]
fn an_all_reduce_waits_only_for_its_gradient_and_nothing_waits_for_it() {
    let schedule = &job(small(LLAMA_LIKE, false), [2, 2], Overlap::Backward).steps()[0].schedule;
    let all = &schedule.operations;
    let mut awaited = Vec::new();
    for (operation, dependencies) in all.iter().zip(schedule.dependencies()) {
        assert_eq!(operation.queue == GRADIENT_QUEUE, operation.action.crosses_replicas());
        assert!(dependencies.iter().all(|&earlier| all[earlier].queue != GRADIENT_QUEUE));
        if operation.queue == GRADIENT_QUEUE {
            awaited.extend(dependencies.iter().map(|&earlier| all[earlier].name.as_str()));
        }
    }
    assert_eq!(
        awaited,
        ["MLP down wgrad", "MLP up wgrad", "QKV wgrad", "projection wgrad", "norm 1 backward"]
    );
}
