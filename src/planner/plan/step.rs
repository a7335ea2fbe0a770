//! The time of one optimiser step under the 1F1B schedule, plain or interleaved.
//!
//! The ranks are in Megatron-LM's order: tensor-parallel groups are innermost, then context-parallel groups, then
//! replicas, then pipeline stages.

use anyhow::Result;
use itertools::Itertools;

use super::{
    Choice, Training,
    memory::{Stage, block_parameters, kv_columns, logit_bytes, optimiser_bytes, stages},
};
use crate::{
    layer::LayerRun,
    planner::predict::{BlockSeconds, Group, PassSeconds, Simulator},
    report::{Recompute, StepParts},
    types::{Collective, Dtype, Overlap, Shape},
};

/// How often unfused attention reads or writes its scores: in its GEMMs, the softmax and the dropout.
const SCORE_PASSES_FORWARD: f64 = 6.0;
const SCORE_PASSES_BACKWARD: f64 = 9.0;
/// How often the loss and its gradient read or write the logits.
const LOGIT_PASSES: f64 = 3.0;
/// How often each further step of ring attention reads or writes a tensor of Q's size, to add its part to the result.
const MERGE_PASSES: f64 = 3.0;
/// The share of the exposed tensor-parallel collectives that `--tp-comm-overlap` leaves, with what its split GEMMs lose.
/// It was fitted to NVIDIA's DGX Cloud steps, so that those with and without tensor parallelism have the same factor.
const LEFT_BY_TP_OVERLAP: f64 = 0.6;
/// Megatron-LM reduces gradients in buckets of at least this many parameters, and of a million for each replica.
const SMALLEST_BUCKET: f64 = 40e6;

pub struct Step<'a> {
    pub training: &'a Training,
    pub choice: Choice,
    /// The layout's block, and its simulated time.
    pub run: &'a LayerRun,
    pub block: BlockSeconds,
    pub simulator: &'a Simulator<'a>,
}

/// One micro-batch in one stage.
struct Passes {
    forward: PassSeconds,
    /// With what it computes again.
    backward: PassSeconds,
}

impl Passes {
    fn both(&self) -> PassSeconds {
        self.forward + self.backward
    }
}

impl Step<'_> {
    pub fn parts(&self) -> Result<StepParts> {
        let Choice { pp, virtual_stages, micro_batches, .. } = self.choice;
        let stages = stages(&self.training.model, self.choice);
        let passes: Vec<Passes> = stages.iter().map(|&stage| self.passes(stage)).try_collect()?;
        let ring = self.ring()?;
        let mut mean = PassSeconds::default();
        let mut slowest: f64 = 0.0;
        for (stage, passes) in stages.iter().zip(&passes) {
            mean = mean + passes.both() * (stage.count as f64 / pp as f64);
            slowest = slowest.max(passes.both().total() + ring * stage.layers as f64);
        }
        let mean_ring = ring * self.training.model.layers as f64 / pp as f64;
        let mean_stage = mean.total() + mean_ring;

        // The pipeline fills and drains chunk by chunk. In between, each micro-batch takes the time of the slowest stage.
        let mean_chunk = mean_stage / virtual_stages as f64;
        let bubble =
            (pp - 1) as f64 * mean_chunk + (micro_batches - 1) as f64 * (slowest - mean_stage).max(0.0);
        Ok(StepParts {
            compute: micro_batches as f64 * mean.compute + self.optimiser(&stages),
            tensor_parallel: micro_batches as f64 * mean.exposed,
            context_parallel: micro_batches as f64 * mean_ring,
            pipeline: bubble + self.transfers(mean_chunk)? + self.tied_gradients()?,
            // The first stage ends last, so the others reduce their gradients while they wait.
            data_parallel: self.data_parallel(stages[0], &passes[0])?,
        })
    }

    /// What communication of `seconds` adds if it can run beside `compute`, which then lacks NCCL's SMs.
    fn exposed(&self, seconds: f64, compute: f64) -> f64 {
        let hidden = if self.run.overlap == Overlap::None { 0.0 } else { seconds.min(compute) };
        seconds - hidden * self.simulator.speed_beside_collectives(self.run)
    }

    /// What the transfers between stages add. Only the interleaved schedule has other work to do meanwhile.
    fn transfers(&self, chunk: f64) -> Result<f64> {
        let Choice { pp, virtual_stages, micro_batches, .. } = self.choice;
        let there_and_back = 2.0 * self.between_stages(self.training.residual_bytes(self.choice))?;
        let steady = self.exposed(there_and_back, if virtual_stages > 1 { chunk } else { 0.0 });
        Ok((pp - 1) as f64 * there_and_back + (micro_batches * virtual_stages - 1) as f64 * steady)
    }

    /// What ring attention's transfers add to one block. K and V go round beside attention, backward with their gradients.
    fn ring(&self) -> Result<f64> {
        let Choice { tp, cp, recompute, .. } = self.choice;
        if cp == 1 {
            return Ok(0.0);
        }
        let bytes = self.training.bytes(self.choice, 2.0 * kv_columns(&self.training.model, tp));
        let hop = self.send(tp * (cp - 1), bytes)?;
        let forward_passes = if recompute == Recompute::None { 1.0 } else { 2.0 };
        let each_step = forward_passes * self.exposed(hop, self.block.attention_forward)
            + self.exposed(2.0 * hop, self.block.attention_backward);
        // The gradients need one more hop to reach their owner, and nothing hides it.
        Ok((cp - 1) as f64 * each_step + hop)
    }

    fn passes(&self, stage: Stage) -> Result<Passes> {
        let Passes { forward, backward } = self.block_passes();
        let mut forward = forward * stage.layers as f64;
        let mut backward = backward * stage.layers as f64;
        let Training { model, .. } = self.training;
        let hidden_bytes = self.training.bytes(self.choice, model.hidden as f64);
        let tensor_group = Group::of_neighbours(self.choice.tp);
        // The vocabulary is divided among the group, so each end of the model needs one reduction.
        let reduction = || self.collective(Collective::AllReduce, tensor_group, hidden_bytes);
        if stage.has_embedding {
            forward.exposed += reduction()?;
            forward.compute += self.simulator.memory(2.0 * hidden_bytes);
            backward.compute += self.simulator.memory(3.0 * hidden_bytes);
        }
        if stage.has_output {
            let shape =
                Shape::new(self.run.layer.tokens, model.vocabulary.div_ceil(self.choice.tp), model.hidden);
            // The output layer does not run in fp8.
            let mut wide = self.run.clone();
            wide.layer.dtype = self.training.dtype.wide(self.run.device);
            let gemm = self.simulator.gemm(&wide, shape)?;
            forward.compute +=
                gemm + self.simulator.memory(LOGIT_PASSES * logit_bytes(self.training, self.choice));
            backward.compute += 2.0 * gemm;
            backward.exposed += reduction()?;
        }
        Ok(Passes { forward, backward })
    }

    fn block_passes(&self) -> Passes {
        let BlockSeconds { mut forward, mut backward, mut attention_forward, attention_backward } =
            self.block;
        if self.choice.tp_overlap {
            forward.exposed *= LEFT_BY_TP_OVERLAP;
            backward.exposed *= LEFT_BY_TP_OVERLAP;
        }
        if let Some(scores) = self.training.score_bytes(self.choice) {
            let longer = |passes: f64, fused: f64| (self.simulator.memory(passes * scores) - fused).max(0.0);
            let more = longer(SCORE_PASSES_FORWARD, attention_forward);
            attention_forward += more;
            forward.compute += more;
            backward.compute += longer(SCORE_PASSES_BACKWARD, attention_backward);
        }
        // The block was simulated on a GPU's own part of each sequence. Each other part costs as much attention again.
        let Training { model, .. } = self.training;
        let others = (self.choice.cp - 1) as f64;
        let queries =
            self.training.bytes(self.choice, (model.heads / self.choice.tp * model.head_dim) as f64);
        let merge = self.simulator.memory(MERGE_PASSES * queries);
        forward.compute += others * (attention_forward + merge);
        backward.compute += others * (attention_backward + merge);
        match self.choice.recompute {
            Recompute::None => {}
            Recompute::Selective => backward.compute += (1.0 + others) * attention_forward,
            Recompute::Full => backward = backward + forward,
        }
        Passes { forward, backward }
    }

    /// Adam reads and writes its state. It also takes the gradients' norm, reads and clears them, and writes the weights.
    fn optimiser(&self, stages: &[Stage]) -> f64 {
        let Choice { tp, zero, gradients, .. } = self.choice;
        let most = stages.iter().map(|stage| stage.parameters(&self.training.model, tp)).fold(0.0, f64::max);
        let bytes = 2.0 * optimiser_bytes(self.training)
            + 3.0 * gradients.bytes() as f64
            + self.training.element_bytes();
        self.simulator.memory(bytes * most / if zero > 0 { self.choice.replicas() as f64 } else { 1.0 })
    }

    /// The first and the last stage each hold a copy of tied embeddings, and exchange its gradient.
    fn tied_gradients(&self) -> Result<f64> {
        let Training { model, .. } = self.training;
        let bytes =
            model.embedding_parameters() / self.choice.tp as f64 * self.choice.gradients.bytes() as f64;
        if model.tied_embeddings { self.between_stages(bytes) } else { Ok(0.0) }
    }

    /// What the replicas' collectives add to the step. They go bucket by bucket, beside the first or the last passes.
    fn data_parallel(&self, stage: Stage, Passes { forward, backward }: &Passes) -> Result<f64> {
        let Training { model, dtype, .. } = self.training;
        let Choice { tp, pp, virtual_stages, zero, micro_batches, gradients, .. } = self.choice;
        let replicas = Group { ranks: self.choice.replicas(), stride: tp };
        let parameters = stage.parameters(model, tp);
        let bucket = match zero {
            3 => block_parameters(model, tp),
            _ if self.run.overlap == Overlap::None => parameters,
            _ => SMALLEST_BUCKET.max(1e6 * replicas.ranks as f64),
        };
        let buckets = (parameters / bucket).round().max(1.0);
        let of_all = |op: Collective, dtype: Dtype| {
            anyhow::Ok(buckets * self.collective(op, replicas, parameters / buckets * dtype.bytes() as f64)?)
        };
        // Nothing runs before the embedding has its weights, or after it has its gradient.
        let outermost = (model.embedding_parameters() / tp as f64 / parameters).max(1.0 / buckets).min(1.0);
        // One chunk's buckets go beside its own pass, and those of each other chunk beside `pp` passes of its neighbour.
        let passes = (1 + (virtual_stages - 1) * pp) as f64 / virtual_stages as f64;
        let exposed = |seconds: f64, beside: &PassSeconds| {
            seconds * outermost + self.exposed(seconds * (1.0 - outermost), passes * beside.compute)
        };
        if zero == 0 {
            return Ok(exposed(of_all(Collective::AllReduce, gradients)?, backward));
        }
        let gather = of_all(Collective::AllGather, *dtype)?;
        let scatter = of_all(Collective::ReduceScatter, gradients)?;
        Ok(if zero == 3 {
            micro_batches as f64 * (exposed(gather, forward) + exposed(gather + scatter, backward))
        } else {
            exposed(gather, forward) + exposed(scatter, backward)
        })
    }

    /// The pipeline goes at the pace of its slowest link, which is the one between the job's first and last GPU.
    fn between_stages(&self, bytes: f64) -> Result<f64> {
        if self.choice.pp == 1 { Ok(0.0) } else { self.send(self.choice.gpus() - 1, bytes) }
    }

    /// A transfer to the GPU that is `distance` further on, which is half of an all-gather between the two.
    fn send(&self, distance: usize, bytes: f64) -> Result<f64> {
        self.collective(Collective::AllGather, Group { ranks: 2, stride: distance }, 2.0 * bytes)
    }

    fn collective(&self, op: Collective, group: Group, bytes: f64) -> Result<f64> {
        if group.ranks == 1 {
            Ok(0.0)
        } else {
            self.simulator.collective(op, group, self.training.dtype.wide(self.run.device), bytes)
        }
    }
}
