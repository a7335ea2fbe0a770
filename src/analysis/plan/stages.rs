//! A model as pipeline stages, and the parameters that one GPU of each holds.

use super::Choice;
use crate::types::ModelConfig;

/// One pipeline stage, or all those between the first and the last.
#[derive(Clone, Copy)]
pub struct Stage {
    /// How many stages this stands for.
    pub count: usize,
    pub layers: usize,
    /// The micro-batches whose activations it holds at once under 1F1B: one for itself and each later stage.
    pub in_flight: usize,
    pub has_embedding: bool,
    pub has_output: bool,
}

/// In order, from the one with the embedding.
pub fn stages(model: &ModelConfig, Choice { pp, micro_batches, .. }: Choice) -> Vec<Stage> {
    let layers = model.stage_layers(pp).expect("a choice's stages divide the layers");
    let stage = |index: usize, count: usize, layers: usize| Stage {
        count,
        layers,
        in_flight: (pp - index).min(micro_batches),
        has_embedding: index == 0,
        has_output: index == pp - 1,
    };
    let middle = (pp > 2).then(|| stage(1, pp - 2, layers.middle));
    let last = (pp > 1).then(|| stage(pp - 1, 1, layers.last));
    [stage(0, 1, layers.first)].into_iter().chain(middle).chain(last).collect()
}

/// A GPU's columns of K, or of V. It has a whole head even where the width exceeds the KV heads.
pub fn kv_columns(model: &ModelConfig, tp: usize) -> f64 {
    (model.kv_heads.div_ceil(tp) * model.head_dim) as f64
}

/// A GPU's parameters of one block.
pub fn block_parameters(model: &ModelConfig, tp: usize) -> f64 {
    let even_share = (model.kv_heads * model.head_dim) as f64 / tp as f64;
    model.block_parameters() / tp as f64 + 2.0 * model.hidden as f64 * (kv_columns(model, tp) - even_share)
}

impl Stage {
    /// A GPU's parameters. Tied embeddings are stored twice if the first stage is not the last.
    pub fn parameters(&self, model: &ModelConfig, tp: usize) -> f64 {
        let tables = match (self.has_embedding, self.has_output) {
            (true, true) if !model.tied_embeddings => 2.0,
            (false, false) => 0.0,
            _ => 1.0,
        };
        self.layers as f64 * block_parameters(model, tp) + tables * model.embedding_parameters() / tp as f64
    }
}
