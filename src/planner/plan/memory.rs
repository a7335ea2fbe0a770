//! A model as pipeline stages, and what a GPU of each holds while it trains with Adam. `scale` asks here too.
//!
//! It counts what Megatron-LM keeps on Transformer Engine's layers, with the flags that `plan` prints.

use super::{Choice, Training};
use crate::{
    report::{MemoryParts, Recompute},
    types::{Dtype, ModelConfig},
};

const FP32_BYTES: f64 = 4.0;
/// The share that is added for the CUDA context, NCCL's buffers and fragmentation: about 5 GiB on a full 80 GiB GPU.
const MARGIN: f64 = 0.07;
/// Unfused attention keeps the softmax's output, the dropout's output and a mask of half their size.
const KEPT_SCORES: f64 = 2.5;
/// With `--tp-comm-overlap`, Transformer Engine holds so many buffers of a micro-batch's gathered tokens.
const USERBUFFERS: f64 = 10.0;

/// The memory of the fullest GPU.
pub fn memory(training: &Training, choice: Choice) -> MemoryParts {
    let of_stages =
        stages(&training.model, choice).into_iter().map(|stage| of_stage(training, choice, stage));
    of_stages.max_by(|a, b| a.total().total_cmp(&b.total())).expect("there is a stage")
}

fn of_stage(training: &Training, choice: Choice, stage: Stage) -> MemoryParts {
    let model = &training.model;
    let parameters = stage.parameters(model, choice.tp);
    let divided = parameters / choice.replicas() as f64;
    // ZeRO 3 holds two gathered layers: the one at work, and the next.
    let gathered = block_parameters(model, choice.tp) + largest_layer(training, choice);
    let held = if choice.zero == 3 { (divided + gathered).min(parameters) } else { parameters };
    let updated = if choice.zero > 0 { divided } else { parameters };

    // An fp8 weight is kept with its transpose. Only the distributed optimiser lets those two replace the bf16 one.
    let copies = if training.dtype == Dtype::Fp8 && choice.zero == 0 { 2.0 } else { 1.0 };
    let weights = copies * training.element_bytes() * held;
    let gradients = choice.gradients.bytes() as f64 * held;
    let activations = activations(training, choice, stage);
    // Adam makes an fp32 copy of 16-bit gradients, at a time when the activations are gone.
    let widened = if choice.gradients.bytes() == 2 { FP32_BYTES * updated } else { 0.0 };
    let optimiser = optimiser_bytes(training) * updated + (widened - activations).max(0.0);
    let margin = MARGIN * (weights + gradients + optimiser + activations);
    MemoryParts { weights, gradients, optimiser, activations, margin }
}

fn largest_layer(Training { model, .. }: &Training, Choice { tp, .. }: Choice) -> f64 {
    block_parameters(model, tp).max(model.embedding_parameters() / tp as f64)
}

/// For each parameter: two moments and, unless the weights are as exact, a master copy.
pub fn optimiser_bytes(training: &Training) -> f64 {
    let element = training.element_bytes();
    if element < FP32_BYTES { 3.0 * FP32_BYTES } else { 2.0 * element }
}

/// The bytes of a GPU's logits for a micro-batch, with the fp32 copy that the loss works on.
pub fn logit_bytes(training: &Training, choice: Choice) -> f64 {
    let logits = training.tokens(choice) * training.model.vocabulary as f64 / choice.tp as f64;
    logits * (training.element_bytes() + FP32_BYTES)
}

/// What one block keeps of a micro-batch for its backward pass, apart from attention's scores.
fn block_activations(training: &Training, choice: Choice) -> f64 {
    let model = &training.model;
    let residual = training.residual_bytes(choice);
    let divided = |columns: usize| training.bytes(choice, columns as f64 / choice.tp as f64);
    let queries = divided(model.heads * model.head_dim);
    // The inputs of the two norms, and the masks of Megatron-LM's two dropouts, at a byte per number.
    let outside = 2.0 * residual + 2.0 * residual / training.element_bytes();
    let attention = 2.0 * queries + training.bytes(choice, 2.0 * kv_columns(model, choice.tp));
    let activation = divided(model.activation.fold() * model.ffn);
    let gemm_inputs = 2.0 * residual + divided(model.ffn);
    // The output projection shares its input with attention, unless it needs that in fp8.
    let gemm_inputs = if training.dtype == Dtype::Fp8 { (gemm_inputs + queries) / 2.0 } else { gemm_inputs };
    outside + attention + activation + gemm_inputs
}

fn activations(training: &Training, choice: Choice, stage: Stage) -> f64 {
    let without_scores = block_activations(training, choice);
    let whole_block = without_scores + KEPT_SCORES * training.score_bytes(choice).unwrap_or(0.0);
    let kept = match choice.recompute {
        Recompute::None => whole_block,
        Recompute::Selective => without_scores,
        Recompute::Full => training.residual_bytes(choice),
    };
    // The block at work has all of its activations, and gradients of about half their size.
    let at_work = 1.5 * whole_block - kept;
    let logits = if stage.has_output { logit_bytes(training, choice) } else { 0.0 };
    let buffers = if choice.tp_overlap {
        USERBUFFERS * training.bytes(choice, training.model.hidden as f64)
    } else {
        0.0
    };
    stage.layers as f64 * stage.in_flight * kept + at_work + logits + buffers
}

/// One pipeline stage, or all those between the first and the last.
#[derive(Clone, Copy)]
pub struct Stage {
    /// How many stages this stands for.
    pub count: usize,
    /// Of all its virtual stages together.
    pub layers: usize,
    /// The most micro-batches whose activations it holds at once. With interleaving, some have passed only a part of it.
    pub in_flight: f64,
    pub has_embedding: bool,
    pub has_output: bool,
}

/// In order, from the one with the embedding.
pub fn stages(model: &ModelConfig, Choice { pp, virtual_stages, micro_batches, .. }: Choice) -> Vec<Stage> {
    let chunk = model.stage_layers(pp * virtual_stages).expect("a choice's stages divide the layers");
    let stage = |index: usize, count: usize, own_chunk: usize| {
        let later = pp - 1 - index;
        // The forward passes of chunks that Megatron-LM's schedules run before the first backward pass.
        let warm_up = if virtual_stages == 1 { later } else { 2 * later + (virtual_stages - 1) * pp };
        Stage {
            count,
            layers: own_chunk + (virtual_stages - 1) * chunk.middle,
            in_flight: ((warm_up + 1) as f64 / virtual_stages as f64).min(micro_batches as f64),
            has_embedding: index == 0,
            has_output: later == 0,
        }
    };
    let middle = (pp > 2).then(|| stage(1, pp - 2, chunk.middle));
    let last = (pp > 1).then(|| stage(pp - 1, 1, chunk.last));
    [stage(0, 1, chunk.first)].into_iter().chain(middle).chain(last).collect()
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
    use crate::types::Model;

    fn of(model: Model, dtype: Dtype, change: impl Fn(Choice) -> Choice) -> MemoryParts {
        let training = Training::new(model.config(), None, dtype);
        memory(&training, change(Choice::leanest(&training, 1)))
    }

    /// The first four are in the guide to Megatron-LM's distributed optimiser: 18, 6 + 12 / d, 20 and 4 + 16 / d.
    #[test]
    fn the_state_of_a_parameter_is_megatrons() {
        let per_parameter = |dtype, gradients, zero| {
            let memory =
                of(Model::Llama3_405b, dtype, |lean| Choice { dp: 2, cp: 2, zero, gradients, ..lean });
            (memory.state() / Model::Llama3_405b.parameters()).round()
        };
        assert_eq!([0, 1, 3].map(|zero| per_parameter(Dtype::Bf16, Dtype::Fp32, zero)), [18.0, 9.0, 5.0]);
        assert_eq!([0, 1].map(|zero| per_parameter(Dtype::Bf16, Dtype::Bf16, zero)), [20.0, 8.0]);
        assert_eq!([0, 1].map(|zero| per_parameter(Dtype::Fp8, Dtype::Fp32, zero)), [20.0, 9.0]);
    }

    /// Korthikanti et al. count 34 bytes per token and hidden column, and 1 + (p - 1) / pv times that for interleaving.
    #[test]
    fn the_first_stage_holds_the_activations_of_every_layer() {
        let blocks = |recompute, virtual_stages, micro_batches| {
            let choice = |lean| Choice {
                tp: 8,
                pp: 8,
                sequence_parallel: true,
                recompute,
                virtual_stages,
                micro_batches,
                ..lean
            };
            of(Model::Gpt3_175b, Dtype::Bf16, choice).activations / (34.0 * 2048.0 * 12288.0 / 8.0)
        };
        assert_eq!([64, 2].map(|micro_batches| blocks(Recompute::None, 1, micro_batches)), [96.5, 24.5]);
        assert_eq!(blocks(Recompute::None, 4, 64), 96.0 * (1.0 + 7.0 / 32.0) + 0.5);
        assert_eq!(blocks(Recompute::Selective, 1, 64), 96.5);
    }

    #[test]
    fn copied_kv_heads_count_on_every_gpu() {
        let whole =
            |tp| tp as f64 * of(Model::Llama3_70b, Dtype::Bf16, |lean| Choice { tp, ..lean }).weights / 2.0;
        assert_eq!(whole(16) - whole(8), 80.0 * 2.0 * 8192.0 * 1024.0);
    }
}
