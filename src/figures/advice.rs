//! What a scaling series means for the choice of a width. What fits is `plan`'s answer.

use crate::{
    planner::plan::{Choice, Training, memory},
    report::{Advice, Fit, Heads, MemoryParts, Point, case::LayerCase},
    types::Block,
};

/// A width pays if its parallel efficiency is at least this.
const WORTHWHILE: f64 = 0.5;

/// The least that a GPU needs to train the layer's whole model as one replica.
fn least_memory(layer: &LayerCase, width: usize, stages: usize) -> Option<MemoryParts> {
    let training = Training::new(layer.config()?, layer.seq_len, layer.dtype.output());
    let sequence_parallel = layer.sequence_parallel && training.can_divide_tokens(width);
    training.model.stage_layers(stages)?;
    Some(memory(&training, Choice::leanest(width, stages, sequence_parallel)))
}

/// The layer's whole model on `width` devices, each with `memory` bytes.
pub fn fit(layer: &LayerCase, width: usize, memory: Option<usize>) -> Option<Fit> {
    let block = Block::of(&layer.config()?, 1);
    let heads = match block.kv_replicas(width) {
        _ if !block.splits_over(width) => Heads::Uneven,
        1 => Heads::Divide,
        _ => Heads::Replicated,
    };
    let least = least_memory(layer, width, 1)?;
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

/// The narrowest width that holds the model. If that no longer pays, the widest that does, with enough pipeline stages.
pub fn advise(layer: &LayerCase, points: &[Point], memory: Option<usize>) -> Option<Advice> {
    let paying = pays_up_to(points)?;
    let mut usable = points.iter().filter(|point| point.is_usable() && point.rank_count <= paying);
    if let Some(point) = usable.find(|point| point.fits()) {
        return Some(Advice { width: point.rank_count, pipeline_stages: 1 });
    }
    let memory = memory?;
    let fits = |&stages: &usize| least_memory(layer, paying, stages).is_some_and(|least| least.fit(memory));
    Some(Advice { width: paying, pipeline_stages: (2..=layer.config()?.layers).find(fits)? })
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
        assert_eq!(((at(8).state_bytes / 1e9).round(), at(8).heads), (141.0, Heads::Divide));
        // At 16 the state alone would fit.
        assert!(at(16).state_bytes < 80e9 && at(16).fits == Some(false));
        assert_eq!((at(32).fits, at(32).heads), (Some(true), Heads::Replicated));
        assert_eq!([at(12).heads, at(128).heads], [Heads::Uneven; 2]);
        assert_eq!(of(Model::Gpt3_175b, 12).heads, Heads::Divide);
    }
}
