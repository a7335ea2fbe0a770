//! The layouts of a training job, ranked by their predicted step.
//!
//! `choices` lists the layouts that divide the model and the batch. `memory` cuts the model into pipeline stages for
//! one of them. `memory` says what its fullest GPU holds, and `step` how long it takes, from the costs that `predict`
//! draws from a report.

mod choices;
mod memory;
mod step;

use std::{cmp::Reverse, collections::HashMap};

use anyhow::Result;
use itertools::Itertools;

use self::step::Step;
pub use self::{
    choices::{Choice, Choices},
    memory::memory,
};
use super::predict::{BlockSeconds, Predictor, Simulator};
use crate::{
    layer::{JobInfo, LayerRun, NCCL_SMS, OverlapChoice},
    report::{AttentionForm, ParallelLayout, Record, TrainingPlan},
    types::{AttentionShape, DeviceKind, Dtype, Kernel, Layer, ModelConfig, Overlap, Regime, Transport},
};

/// The sequence length of a model that takes longer ones, unless a flag gives another.
const USUAL_SEQ_LEN: usize = 8192;

/// What is trained, whatever the layout.
#[derive(Clone, Copy)]
pub struct Training {
    pub model: ModelConfig,
    pub seq_len: usize,
    pub dtype: Dtype,
    pub attention: AttentionForm,
}

impl Training {
    /// Attention is taken to be fused where tpbench has a kernel for the model's heads.
    pub fn new(model: ModelConfig, seq_len: Option<usize>, dtype: Dtype) -> Self {
        let has_kernel = AttentionShape::HEAD_DIMS.contains(&model.head_dim);
        Self {
            model,
            seq_len: seq_len.unwrap_or(model.context.min(USUAL_SEQ_LEN)),
            dtype,
            attention: if has_kernel { AttentionForm::Fused } else { AttentionForm::Unfused },
        }
    }

    /// One sequence in one block on one GPU. A group would overlap its collectives as `overlap` says.
    pub fn block(&self, job: &JobInfo, kernel: Kernel, overlap: Overlap) -> LayerRun {
        let comm_sms = (job.library == Transport::Nccl && overlap != Overlap::None).then_some(NCCL_SMS);
        LayerRun {
            device: job.device,
            layer: Layer::block(&self.model, self.seq_len, self.seq_len, self.dtype, false),
            model: Some(self.model),
            kernel,
            regime: if job.device == DeviceKind::Cuda { Regime::Sustained } else { Regime::Burst },
            comm: job.library,
            overlap,
            choices: vec![OverlapChoice { overlap, chunks: None, comm_sms }],
            width: 1,
            mode: None,
        }
    }

    /// Whether sequence parallelism can give each of `tp` GPUs a part of every sequence.
    pub fn can_divide_tokens(&self, tp: usize) -> bool {
        tp > 1 && self.seq_len.is_multiple_of(tp)
    }

    fn tokens(&self, choice: Choice) -> f64 {
        (choice.micro_batch * self.seq_len) as f64
    }

    /// The bytes of `columns` numbers for each token of a micro-batch.
    fn bytes(&self, choice: Choice, columns: f64) -> f64 {
        self.tokens(choice) * columns * self.dtype.bytes() as f64
    }

    /// The bytes of a GPU's part of a micro-batch, between two blocks.
    fn residual_bytes(&self, choice: Choice) -> f64 {
        let sharers = if choice.sequence_parallel { choice.tp } else { 1 };
        self.bytes(choice, self.model.hidden as f64 / sharers as f64)
    }

    /// The bytes of a GPU's attention scores for a micro-batch in one block. A fused kernel never stores them.
    fn score_bytes(&self, choice: Choice) -> Option<f64> {
        let columns = self.model.heads.div_ceil(choice.tp) as f64 * self.seq_len as f64;
        (self.attention == AttentionForm::Unfused).then(|| self.bytes(choice, columns))
    }

    /// The FLOP that the model needs for one token, forward and backward. The causal mask halves attention's.
    fn flops_per_token(&self) -> f64 {
        let model = &self.model;
        let attention = (self.seq_len * model.heads * model.head_dim) as f64;
        6.0 * (model.layers as f64 * (model.block_parameters() + attention) + model.embedding_parameters())
    }
}

/// Ranks the layouts of one job on one machine.
pub struct Planner {
    pub training: Training,
    pub choices: Choices,
    pub gpus: usize,
    pub gpu_memory: usize,
    /// The model's block. Each layout gives it its own width and tokens.
    pub block: LayerRun,
}

/// What goes into a plan's report.
pub struct Ranking {
    pub plan: TrainingPlan,
    pub layouts: Vec<ParallelLayout>,
    /// One block of the recommended layout. It carries what that layout's step rests on.
    pub block: Record,
}

impl Planner {
    /// `None` if no layout divides the job. The predictor is left with the warnings of the recommended layout.
    pub fn rank(&self, predictor: &mut Predictor) -> Result<Option<Ranking>> {
        let comm = self.block.comm;
        let layouts = predictor.explore(comm, |simulator| self.layouts(&self.choices, simulator))?;
        let fitting = layouts.iter().find(|layout| layout.fits);
        let Some(best) =
            fitting.or(layouts.first()).map(|layout| Choice::of(layout, self.choices.global_batch))
        else {
            return Ok(None);
        };
        let block = predictor.layer_among(&self.block_of(best), |simulator| {
            self.layout(best, simulator.block(&self.block_of(best))?, simulator).map(drop)
        })?;

        let in_parallel = Choices { sequence_parallel: vec![true], ..self.choices.clone() };
        let others = predictor.explore(comm, |simulator| self.layouts(&in_parallel, simulator))?;
        let with_sequence_parallel = others
            .into_iter()
            .find(|other| other.fits)
            .filter(|other| fitting.is_none_or(|best| other.seconds < 0.99 * best.seconds));
        let Training { model, seq_len, dtype, attention } = self.training;
        let plan = TrainingPlan {
            model,
            gpus: self.gpus,
            global_batch: self.choices.global_batch,
            seq_len,
            dtype,
            attention,
            overlap: self.block.overlap,
            gpu_memory_bytes: self.gpu_memory,
            fits_from_gpus: if fitting.is_none() { self.fewest_gpus_that_fit() } else { None },
            with_sequence_parallel,
        };
        Ok(Some(Ranking { plan, layouts, block }))
    }

    /// Fastest first, and of equally fast ones the smallest.
    fn layouts(&self, choices: &Choices, simulator: &Simulator) -> Result<Vec<ParallelLayout>> {
        let mut blocks = HashMap::new();
        let mut layouts = Vec::new();
        for choice in choices.on(&self.training, self.gpus) {
            let key = (choice.tp, choice.micro_batch, choice.sequence_parallel);
            let block = blocks
                .get(&key)
                .map_or_else(|| simulator.block(&self.block_of(choice)), |&block| Ok(block))?;
            blocks.insert(key, block);
            layouts.push(self.layout(choice, block, simulator)?);
        }
        layouts
            .sort_by(|a, b| a.seconds.total_cmp(&b.seconds).then(a.memory_bytes.total_cmp(&b.memory_bytes)));
        Ok(layouts)
    }

    fn block_of(&self, Choice { tp, micro_batch, sequence_parallel, .. }: Choice) -> LayerRun {
        let mut run = LayerRun { width: tp, ..self.block.clone() };
        run.layer.tokens = micro_batch * self.training.seq_len;
        run.layer.sequence_parallel = sequence_parallel;
        run
    }

    fn layout(&self, choice: Choice, block: BlockSeconds, simulator: &Simulator) -> Result<ParallelLayout> {
        let Choice { tp, pp, dp, micro_batch, recompute, zero, sequence_parallel, .. } = choice;
        let run = &self.block_of(choice);
        let parts = Step { training: &self.training, choice, run, block, simulator }.parts()?;
        let memory = memory(&self.training, choice);
        let tokens_per_second = (self.choices.global_batch * self.training.seq_len) as f64 / parts.total();
        let peak = self.gpus as f64 * simulator.peak_flops_per_second(self.training.dtype);
        Ok(ParallelLayout {
            tp,
            pp,
            dp,
            micro_batch,
            recompute,
            zero,
            sequence_parallel,
            fits: memory.fit(self.gpu_memory),
            memory_bytes: memory.total(),
            memory,
            seconds: parts.total(),
            tokens_per_second,
            mfu: tokens_per_second * self.training.flops_per_token() / peak,
            parts,
        })
    }

    /// More than were asked for, and in whole nodes once they exceed one.
    fn fewest_gpus_that_fit(&self) -> Option<usize> {
        let node = self.choices.ranks_per_node;
        let grids = self.choices.grids(&self.training).filter(|grid| grid.gpus() > self.gpus);
        let by_memory = |choice: &Choice| {
            (choice.micro_batch, Reverse((choice.recompute, choice.zero, choice.sequence_parallel)))
        };
        let fits = |choice: Choice| memory(&self.training, choice).fit(self.gpu_memory);
        (grids.filter(|grid| grid.gpus() < node || grid.gpus().is_multiple_of(node)))
            .sorted_by_key(|grid| grid.gpus())
            .find(|&grid| self.choices.of_grid(&self.training, grid).min_by_key(by_memory).is_some_and(fits))
            .map(|grid| grid.gpus())
    }
}
