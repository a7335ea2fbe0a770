//! The time of one optimiser step under the 1F1B schedule.
//!
//! The ranks are in Megatron-LM's order: tensor-parallel groups are innermost, and pipeline stages outermost.

use anyhow::Result;
use itertools::Itertools;

use super::{
    Choice, Training,
    memory::{Stage, block_parameters, logit_bytes, optimiser_bytes, stages},
};
use crate::{
    layer::LayerRun,
    planner::predict::{BlockSeconds, Group, PassSeconds, Simulator},
    report::{Recompute, StepParts},
    types::{Collective, Overlap, Shape},
};

/// How often unfused attention reads or writes its scores: in its GEMMs, the softmax and the dropout.
const SCORE_PASSES_FORWARD: f64 = 6.0;
const SCORE_PASSES_BACKWARD: f64 = 9.0;
/// How often the loss and its gradient read or write the logits.
const LOGIT_PASSES: f64 = 3.0;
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
        let Choice { pp, micro_batches, .. } = self.choice;
        let stages = stages(&self.training.model, self.choice);
        let passes: Vec<Passes> = stages.iter().map(|&stage| self.passes(stage)).try_collect()?;
        let weighted = stages
            .iter()
            .zip(&passes)
            .map(|(stage, passes)| passes.both() * (stage.count as f64 / pp as f64));
        let mean = weighted.fold(PassSeconds::default(), |sum, part| sum + part);
        let slowest = passes.iter().map(|passes| passes.both().total()).fold(mean.total(), f64::max);

        // The first micro-batch passes through every stage. Each other one adds the time of the slowest stage.
        let bubble = (pp - 1) as f64 * mean.total() + (micro_batches - 1) as f64 * (slowest - mean.total());
        let transfers =
            2.0 * (micro_batches + pp - 2) as f64 * self.send(self.training.residual_bytes(self.choice))?;
        Ok(StepParts {
            compute: micro_batches as f64 * mean.compute + self.optimiser(&stages),
            tensor_parallel: micro_batches as f64 * mean.exposed,
            pipeline: bubble + transfers + self.tied_gradients()?,
            // The first stage ends last, so the others reduce their gradients while they wait.
            data_parallel: self.data_parallel(stages[0], &passes[0])?,
        })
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
            let gemm = self.simulator.gemm(self.run, shape)?;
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
        if let Some(scores) = self.training.score_bytes(self.choice) {
            let longer = |passes: f64, fused: f64| (self.simulator.memory(passes * scores) - fused).max(0.0);
            let more = longer(SCORE_PASSES_FORWARD, attention_forward);
            attention_forward += more;
            forward.compute += more;
            backward.compute += longer(SCORE_PASSES_BACKWARD, attention_backward);
        }
        match self.choice.recompute {
            Recompute::None => {}
            Recompute::Selective => {
                let norms = self.simulator.memory(4.0 * self.training.residual_bytes(self.choice));
                backward.compute += attention_forward + norms;
            }
            Recompute::Full => backward = backward + forward,
        }
        Passes { forward, backward }
    }

    /// Adam reads and writes its state. It also takes the gradients' norm, reads and clears them, and writes the weights.
    fn optimiser(&self, stages: &[Stage]) -> f64 {
        let Choice { tp, dp, zero, .. } = self.choice;
        let most = stages.iter().map(|stage| stage.parameters(&self.training.model, tp)).fold(0.0, f64::max);
        let bytes = 2.0 * optimiser_bytes(self.training) + 4.0 * self.training.dtype.bytes() as f64;
        self.simulator.memory(bytes * most / if zero > 0 { dp as f64 } else { 1.0 })
    }

    /// The first and the last stage each hold a copy of tied embeddings, and exchange its gradient.
    fn tied_gradients(&self) -> Result<f64> {
        let Training { model, dtype, .. } = self.training;
        let bytes = model.embedding_parameters() / self.choice.tp as f64 * dtype.bytes() as f64;
        if model.tied_embeddings { self.send(bytes) } else { Ok(0.0) }
    }

    /// What the replicas' collectives add to the step. They go bucket by bucket, beside a micro-batch's passes.
    fn data_parallel(&self, stage: Stage, Passes { forward, backward }: &Passes) -> Result<f64> {
        let Training { model, dtype, .. } = self.training;
        let Choice { tp, dp, zero, micro_batches, .. } = self.choice;
        let parameters = stage.parameters(model, tp);
        let overlaps = self.run.overlap != Overlap::None;
        let bucket = match zero {
            3 => block_parameters(model, tp),
            _ if overlaps => SMALLEST_BUCKET.max(1e6 * dp as f64),
            _ => parameters,
        };
        let buckets = (parameters / bucket).round().max(1.0);
        let of_all = |op: Collective| {
            let bytes = parameters / buckets * dtype.bytes() as f64;
            anyhow::Ok(buckets * self.collective(op, Group { ranks: dp, stride: tp }, bytes)?)
        };
        // Nothing runs before the embedding has its weights, or after it has its gradient.
        let outermost = (model.embedding_parameters() / tp as f64 / parameters).max(1.0 / buckets).min(1.0);
        let exposed = |seconds: f64, beside: &PassSeconds| {
            let hidden = if overlaps { (seconds * (1.0 - outermost)).min(beside.compute) } else { 0.0 };
            seconds - hidden * self.simulator.speed_beside_collectives(self.run)
        };
        if zero == 0 {
            return Ok(exposed(of_all(Collective::AllReduce)?, backward));
        }
        let gather = of_all(Collective::AllGather)?;
        let scatter = of_all(Collective::ReduceScatter)?;
        Ok(if zero == 3 {
            micro_batches as f64 * (exposed(gather, forward) + exposed(gather + scatter, backward))
        } else {
            exposed(gather, forward) + exposed(scatter, backward)
        })
    }

    /// One GPU's transfer to another stage, which is half of an all-gather between the two. The pipeline goes at the pace
    /// of its slowest link, which is the one between the job's first and last GPU.
    fn send(&self, bytes: f64) -> Result<f64> {
        let Choice { tp, pp, dp, .. } = self.choice;
        let pair = Group { ranks: pp.min(2), stride: tp * dp * pp - 1 };
        self.collective(Collective::AllGather, pair, 2.0 * bytes)
    }

    fn collective(&self, op: Collective, group: Group, bytes: f64) -> Result<f64> {
        if group.ranks == 1 {
            Ok(0.0)
        } else {
            self.simulator.collective(op, group, self.training.dtype, bytes)
        }
    }
}
