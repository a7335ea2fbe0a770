//! What a scaling series means for the choice of a width. What fits is `plan`'s answer.

use crate::{
    planner::plan::{self, Choice, Training},
    report::{Fit, Heads, Point, case::LayerCase},
    types::Block,
};

/// A width pays if its parallel efficiency is at least this.
const WORTHWHILE: f64 = 0.5;

/// The layer's whole model on `width` devices, each with `memory` bytes.
pub fn fit(layer: &LayerCase, width: usize, memory: Option<usize>) -> Option<Fit> {
    let training = Training::new(layer.config()?, layer.seq_len, layer.dtype);
    let block = Block::of(&training.model, 1);
    let heads = match block.kv_replicas(width) {
        _ if !block.splits_over(width) => Heads::Uneven,
        1 => Heads::Divide,
        _ => Heads::Replicated,
    };
    let mut leanest = Choice::leanest(&training, width);
    leanest.sequence_parallel = layer.sequence_parallel && training.can_divide_tokens(leanest);
    let least = plan::memory(&training, leanest);
    Some(Fit {
        state_bytes: least.state(),
        memory_bytes: Some(least.total()),
        fits: memory.map(|memory| least.fit(memory)),
        heads,
    })
}

/// The usable width with the most speed-up among those that are still efficient.
pub fn pays_up_to(points: &[Point]) -> Option<usize> {
    let efficient = points.iter().filter(|point| point.is_usable() && point.efficiency >= WORTHWHILE);
    let best = efficient.max_by(|a, b| a.speedup.total_cmp(&b.speedup));
    best.filter(|_| points.len() > 1).map(|point| point.rank_count)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Report, types::Model};

    #[test]
    fn llama_70b_needs_thirty_two_gpus_of_80_gib_and_then_copies_its_key_heads() {
        let of = |model, width| {
            let layer = LayerCase { model: Some(model), ..Report::fixture().scaling[0].layer };
            fit(&layer, width, Some(80 << 30)).unwrap()
        };
        let at = |width| of(Model::Llama3_70b, width);
        assert_eq!(((at(8).state_bytes / 1e9).round(), at(8).heads), (159.0, Heads::Divide));
        // At 16 the state alone would fit.
        assert!(at(16).state_bytes < (80_u64 << 30) as f64 && at(16).fits == Some(false));
        assert_eq!((at(32).fits, at(32).heads), (Some(true), Heads::Replicated));
        assert_eq!([at(12).heads, at(128).heads], [Heads::Uneven; 2]);
        assert_eq!(of(Model::Gpt3_175b, 12).heads, Heads::Divide);
    }
}
