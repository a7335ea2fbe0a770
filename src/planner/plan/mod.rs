//! The layouts of a training job, ranked by their predicted step.
//!
//! `choices` lists the layouts that divide the model and the batch. For one of them, `memory` says what its fullest
//! GPU holds, and `step` how long it takes, from the costs that `predict` draws from a report.

mod choices;
mod memory;
mod step;

use std::collections::HashMap;

use anyhow::Result;

use self::step::Step;
pub use self::{
    choices::{Choice, Choices, MOST_GPUS},
    memory::memory,
};
use super::predict::{BlockSeconds, Predictor, Simulator};
use crate::{
    layer::{JobInfo, LayerRun, NCCL_SMS, OverlapChoice},
    report::{AttentionForm, DeviceInfo, ParallelLayout, Record, TrainingPlan},
    types::{DeviceKind, Dtype, Kernel, Layer, ModelConfig, Overlap, Regime, Transport},
};

/// The sequence length of a model that takes longer ones, unless a flag gives another.
const USUAL_SEQ_LEN: usize = 8192;
/// FlashAttention takes heads of up to this many columns, in multiples of 8.
const WIDEST_FUSED_HEAD: usize = 256;

/// What is trained, whatever the layout.
#[derive(Clone, Copy)]
pub struct Training {
    pub model: ModelConfig,
    pub seq_len: usize,
    pub dtype: Dtype,
    pub attention: AttentionForm,
}

impl Training {
    /// Attention is taken to be fused where FlashAttention takes the model's heads.
    pub fn new(model: ModelConfig, seq_len: Option<usize>, dtype: Dtype) -> Self {
        let has_kernel = model.head_dim <= WIDEST_FUSED_HEAD && model.head_dim.is_multiple_of(8);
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
            replicas: 1,
            tp: None,
            mode: None,
        }
    }

    /// Whether sequence parallelism can give each GPU of a tensor-parallel group a part of every sequence.
    pub fn can_divide_tokens(&self, Choice { tp, cp, .. }: Choice) -> bool {
        tp > 1 && self.seq_len.is_multiple_of(tp * cp)
    }

    /// A GPU's tokens of a micro-batch.
    fn tokens(&self, choice: Choice) -> f64 {
        (choice.micro_batch * self.seq_len / choice.cp) as f64
    }

    /// The bytes of one number. In fp8, all but the GEMMs' operands stay in bf16.
    fn element_bytes(&self) -> f64 {
        self.dtype.output().bytes() as f64
    }

    /// The bytes of `columns` numbers for each token of a micro-batch.
    fn bytes(&self, choice: Choice, columns: f64) -> f64 {
        self.tokens(choice) * columns * self.element_bytes()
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
}

/// The dense peak on a GPU's data sheet, by which MFU is quoted. Hopper's is below what its highest clock would give.
pub fn quoted_peak(device: &DeviceInfo, dtype: Dtype) -> Option<f64> {
    let derived = device.peak_flops_per_second.get(&dtype).copied().filter(|&peak| peak > 0.0)?;
    if device.compute_capability.as_deref() != Some("9.0") {
        return Some(derived);
    }
    let in_bf16 = match device.is_pcie_card() {
        true if device.name.contains("NVL") => 835e12,
        true => 756e12,
        false => 989e12,
    };
    Some(derived.min(in_bf16 * 2.0 / dtype.bytes() as f64))
}

/// Ranks the layouts of one job on one machine.
pub struct Planner {
    pub training: Training,
    pub choices: Choices,
    pub gpus: usize,
    pub gpu_memory: usize,
    /// The share of that memory which the recommended layout leaves free.
    pub headroom: f64,
    /// One GPU's FLOP/s. Where it is not known, as on a CPU, the fastest GEMM stands in.
    pub peak: Option<f64>,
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
    /// There must be a candidate. The predictor is left with the warnings of the recommended layout.
    pub fn rank(&self, candidates: &[Choice], predictor: &mut Predictor) -> Result<Ranking> {
        let comm = self.block.comm;
        let mut ranked = predictor.explore(comm, |simulator| self.layouts(candidates, simulator))?;
        let memory_at = |&index: &usize| ranked[index].1.memory_bytes;
        let smallest = (0..ranked.len()).min_by(|a, b| memory_at(a).total_cmp(&memory_at(b)));
        let roomy = ranked.iter().position(|(_, layout)| layout.fits && !layout.tight);
        let (best, layout) = &mut ranked[roomy.or(smallest).expect("there is a candidate")];
        layout.recommended = layout.fits;
        let run = self.block_of(*best);
        let block = predictor
            .layer_among(&run, |simulator| self.layout(*best, simulator.block(&run)?, simulator).map(drop))?;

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
            headroom: self.headroom,
            ranks_per_node: Some(self.choices.ranks_per_node),
            topology: Some(predictor.explore(comm, |simulator| simulator.topology())),
            peak_flops_per_second: Some(predictor.explore(comm, |simulator| self.peak(simulator))),
            fits_from_gpus: if layout.fits { None } else { self.fewest_gpus_that_fit() },
            with_sequence_parallel: None,
        };
        Ok(Ranking { plan, layouts: ranked.into_iter().map(|(_, layout)| layout).collect(), block })
    }

    /// Fastest first, and of equally fast ones the smallest.
    fn layouts(&self, candidates: &[Choice], simulator: &Simulator) -> Result<Vec<(Choice, ParallelLayout)>> {
        let mut blocks = HashMap::new();
        let mut layouts = Vec::new();
        for &choice in candidates {
            let key = (choice.tp, choice.cp, choice.micro_batch, choice.sequence_parallel);
            let block = blocks
                .get(&key)
                .map_or_else(|| simulator.block(&self.block_of(choice)), |&block| Ok(block))?;
            blocks.insert(key, block);
            layouts.push((choice, self.layout(choice, block, simulator)?));
        }
        layouts.sort_by(|(_, a), (_, b)| {
            a.seconds.total_cmp(&b.seconds).then(a.memory_bytes.total_cmp(&b.memory_bytes))
        });
        Ok(layouts)
    }

    fn block_of(&self, Choice { tp, cp, micro_batch, sequence_parallel, .. }: Choice) -> LayerRun {
        let Training { model, seq_len, dtype, .. } = self.training;
        let layer = Layer::block(&model, micro_batch * seq_len / cp, seq_len / cp, dtype, sequence_parallel);
        LayerRun { width: tp, layer, ..self.block.clone() }
    }

    fn peak(&self, simulator: &Simulator) -> f64 {
        self.peak.unwrap_or_else(|| simulator.fastest_gemm(self.training.dtype))
    }

    fn layout(&self, choice: Choice, block: BlockSeconds, simulator: &Simulator) -> Result<ParallelLayout> {
        let run = &self.block_of(choice);
        let parts = Step { training: &self.training, choice, run, block, simulator }.parts()?;
        let memory = memory(&self.training, choice);
        let fits = memory.fit(self.gpu_memory);
        let tokens_per_second = (self.choices.global_batch * self.training.seq_len) as f64 / parts.total();
        let tokens_per_second_per_gpu = tokens_per_second / self.gpus as f64;
        let flops_per_second_per_gpu =
            tokens_per_second_per_gpu * self.training.model.flops_per_token(self.training.seq_len);
        Ok(ParallelLayout {
            tp: choice.tp,
            pp: choice.pp,
            virtual_stages: choice.virtual_stages,
            cp: choice.cp,
            dp: choice.dp,
            micro_batch: choice.micro_batch,
            recompute: choice.recompute,
            zero: choice.zero,
            sequence_parallel: choice.sequence_parallel,
            tp_overlap: choice.tp_overlap,
            gradients: choice.gradients,
            fits,
            tight: fits && memory.total() > (1.0 - self.headroom) * self.gpu_memory as f64,
            recommended: false,
            memory_bytes: memory.total(),
            memory,
            seconds: parts.total(),
            tokens_per_second,
            tokens_per_second_per_gpu,
            flops_per_second_per_gpu,
            mfu: flops_per_second_per_gpu / self.peak(simulator),
            parts,
        })
    }

    /// More than were asked for, and in whole nodes once they exceed one.
    fn fewest_gpus_that_fit(&self) -> Option<usize> {
        let node = self.choices.ranks_per_node;
        let smallest = self.choices.micro_batch.iter().copied().min().unwrap_or(1);
        let lean = Choices { micro_batch: vec![smallest], ..self.choices.clone() };
        let fits = |choice: Choice| memory(&self.training, choice).fit(self.gpu_memory);
        (lean.gpu_counts(&self.training).into_iter())
            .filter(|&gpus| gpus > self.gpus && (gpus < node || gpus.is_multiple_of(node)))
            .find(|&gpus| lean.on(&self.training, gpus).is_ok_and(|all| all.into_iter().any(fits)))
    }
}
