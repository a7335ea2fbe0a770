//! A model as pipeline stages, and what a GPU of each holds while it trains with Adam. `scale`'s advice asks here too.

use super::{Choice, Training};
use crate::{
    report::{MemoryParts, Recompute},
    types::ModelConfig,
};

const FP32_BYTES: f64 = 4.0;
/// The share that is added for the CUDA context, NCCL's buffers and fragmentation: about 5 GiB on a full 80 GiB GPU.
const MARGIN: f64 = 0.07;
/// Unfused attention keeps the softmax's output, the dropout's output and a mask of half their size.
const KEPT_SCORES: f64 = 2.5;

/// The memory of the fullest GPU.
pub fn memory(training: &Training, choice: Choice) -> MemoryParts {
    let of_stages =
        stages(&training.model, choice).into_iter().map(|stage| of_stage(training, choice, stage));
    of_stages.max_by(|a, b| a.total().total_cmp(&b.total())).expect("there is a stage")
}

fn of_stage(training: &Training, choice: Choice, stage: Stage) -> MemoryParts {
    let Training { model, dtype, .. } = training;
    let element = dtype.bytes() as f64;
    let parameters = stage.parameters(model, choice.tp);
    let divided = parameters / choice.dp as f64;
    // ZeRO 3 holds two gathered layers: the one at work, and the next.
    let gathered = block_parameters(model, choice.tp) + largest_layer(training, choice);
    let weights = element * if choice.zero == 3 { (divided + gathered).min(parameters) } else { parameters };
    let optimiser = optimiser_bytes(training) * if choice.zero > 0 { divided } else { parameters };
    let activations = activations(training, choice, stage);
    let margin = MARGIN * (2.0 * weights + optimiser + activations);
    MemoryParts { weights, gradients: weights, optimiser, activations, margin }
}

fn largest_layer(Training { model, .. }: &Training, Choice { tp, .. }: Choice) -> f64 {
    block_parameters(model, tp).max(model.embedding_parameters() / tp as f64)
}

/// For each parameter: two moments and, unless the weights are as exact, a master copy.
pub fn optimiser_bytes(training: &Training) -> f64 {
    let element = training.dtype.bytes() as f64;
    if element < FP32_BYTES { 3.0 * FP32_BYTES } else { 2.0 * element }
}

/// The bytes of a GPU's logits for a micro-batch, with the fp32 copy that the loss works on.
pub fn logit_bytes(training: &Training, choice: Choice) -> f64 {
    let logits = training.tokens(choice) * training.model.vocabulary as f64 / choice.tp as f64;
    logits * (training.dtype.bytes() as f64 + FP32_BYTES)
}

fn activations(training: &Training, choice: Choice, stage: Stage) -> f64 {
    let model = &training.model;
    let residual = training.residual_bytes(choice);
    // Q and attention's output, then the activation's inputs and output.
    let divided = 2 * model.heads * model.head_dim + (model.activation.fold() + 1) * model.ffn;
    let inside =
        training.bytes(choice, divided as f64 / choice.tp as f64 + 2.0 * kv_columns(model, choice.tp));
    // Each of the two norms has an input and an output.
    let whole_block = 4.0 * residual + inside + KEPT_SCORES * training.score_bytes(choice).unwrap_or(0.0);
    let kept = match choice.recompute {
        Recompute::None => whole_block,
        Recompute::Selective => 2.0 * residual + inside,
        Recompute::Full => residual,
    };
    // The block at work has all of its activations, and gradients of about half their size.
    let at_work = 1.5 * whole_block - kept;
    let logits = if stage.has_output { logit_bytes(training, choice) } else { 0.0 };
    (stage.layers * stage.in_flight) as f64 * kept + at_work + logits
}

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{Dtype, Model};

    fn of(model: Model, choice: Choice) -> MemoryParts {
        memory(&Training::new(model.config(), None, Dtype::Bf16), choice)
    }

    #[test]
    fn zero_divides_the_state_as_its_paper_says() {
        let per_parameter = |zero| {
            let state =
                of(Model::Llama3_405b, Choice { dp: 4, zero, ..Choice::leanest(1, 1, false) }).state();
            (state / Model::Llama3_405b.parameters() * 10.0).round() / 10.0
        };
        assert_eq!([0, 1, 3].map(per_parameter), [16.0, 4.0 + 12.0 / 4.0, 16.0 / 4.0 + 0.1]);
    }

    /// Korthikanti et al. count 34 bytes per token and hidden column. Two of them are dropout masks.
    #[test]
    fn the_first_stage_holds_the_activations_of_every_layer() {
        let choice = Choice { recompute: Recompute::None, ..Choice::leanest(8, 8, true) };
        let block = 32.0 * 2048.0 * 12288.0 / 8.0;
        assert_eq!(of(Model::Gpt3_175b, choice).activations, 96.5 * block);
        assert_eq!(of(Model::Gpt3_175b, Choice { micro_batches: 2, ..choice }).activations, 24.5 * block);
    }

    #[test]
    fn copied_kv_heads_count_on_every_gpu() {
        let whole = |tp| tp as f64 * of(Model::Llama3_70b, Choice::leanest(tp, 1, false)).weights / 2.0;
        assert_eq!(whole(16) - whole(8), 80.0 * 2.0 * 8192.0 * 1024.0);
    }
}
