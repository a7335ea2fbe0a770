//! The layouts that Megatron-LM accepts for a model and a batch.
//!
//! They are built one choice at a time, and each rule thins them out. The rule that leaves none is the one to report.

use itertools::{Itertools, iproduct};

use super::Training;
use crate::{
    report::{AttentionForm, Recompute},
    types::{Block, Dtype, ModelConfig, or_default},
};

pub const MOST_GPUS: usize = 1 << 20;
/// The widest group and the largest micro-batch that are tried without being asked for.
const USUAL_LIMIT: usize = 64;
/// Unless asked to, context parallelism leaves a GPU at least this many tokens of each sequence.
const SHORTEST_PART: usize = 2048;

/// One layout, before it has a cost.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub tp: usize,
    pub cp: usize,
    pub pp: usize,
    pub virtual_stages: usize,
    pub dp: usize,
    pub micro_batch: usize,
    /// The micro-batches that each replica runs in a step.
    pub micro_batches: usize,
    pub recompute: Recompute,
    pub zero: u8,
    pub sequence_parallel: bool,
    /// Whether it has `--tp-comm-overlap`.
    pub tp_overlap: bool,
    pub gradients: Dtype,
}

impl Choice {
    /// One tensor-parallel group alone, on one sequence, with full recomputation.
    pub fn leanest(training: &Training, tp: usize) -> Self {
        Self {
            tp,
            cp: 1,
            pp: 1,
            virtual_stages: 1,
            dp: 1,
            micro_batch: 1,
            micro_batches: 1,
            recompute: Recompute::Full,
            // Only the distributed optimiser keeps weights in fp8 alone.
            zero: u8::from(training.dtype == Dtype::Fp8),
            sequence_parallel: false,
            tp_overlap: false,
            gradients: if training.dtype == Dtype::Fp64 { Dtype::Fp64 } else { Dtype::Fp32 },
        }
    }

    /// The GPUs that hold the same weights.
    pub fn replicas(self) -> usize {
        self.dp * self.cp
    }

    pub fn gpus(self) -> usize {
        self.tp * self.cp * self.pp * self.dp
    }
}

/// The values to try. An empty list stands for all that make sense.
#[derive(Clone)]
pub struct Choices {
    pub global_batch: usize,
    pub ranks_per_node: usize,
    /// Whether the framework can communicate while it computes.
    pub can_overlap: bool,
    /// Whether it can pipeline a tensor-parallel GEMM with its collective, as Transformer Engine's userbuffers do.
    pub has_userbuffers: bool,
    pub tp: Vec<usize>,
    pub cp: Vec<usize>,
    pub pp: Vec<usize>,
    pub virtual_stages: Vec<usize>,
    pub micro_batch: Vec<usize>,
    pub recompute: Vec<Recompute>,
    pub zero: Vec<u8>,
    pub sequence_parallel: Vec<bool>,
    pub gradients: Vec<Dtype>,
}

/// At least one layout, or the rule that left none.
type Found = Result<Vec<Choice>, String>;

fn or_up_to(given: &[usize], most: usize) -> Vec<usize> {
    or_default(given, &(1..=most).collect_vec())
}

/// The layouts for which a rule `holds`.
fn require(all: impl IntoIterator<Item = Choice>, holds: impl Fn(&Choice) -> bool, rule: &str) -> Found {
    let kept = all.into_iter().filter(holds).collect_vec();
    if kept.is_empty() { Err(rule.to_owned()) } else { Ok(kept) }
}

impl Choices {
    /// The layouts on exactly `gpus` GPUs.
    pub fn on(&self, training: &Training, gpus: usize) -> Found {
        let all = self.with_replicas(self.of_one_replica(training)?, gpus)?;
        let all = self.with_virtual_stages(&training.model, self.with_micro_batches(all)?)?;

        let ways = iproduct!(all, or_default(&self.sequence_parallel, &[false, true]));
        // A lone GPU has nobody to divide its tokens with, so both ways are the same layout.
        let all = ways
            .filter(|(one, asked)| one.tp > 1 || !asked || self.sequence_parallel == [true])
            .map(|(one, asked)| Choice { sequence_parallel: asked && one.tp > 1, ..one });
        let rule = format!(
            "for sequence parallelism, tp x cp must divide the {} tokens of a sequence",
            training.seq_len
        );
        let all = require(all, |&one| !one.sequence_parallel || training.can_divide_tokens(one), &rule)?;
        Ok(all.into_iter().flat_map(|one| self.with_savings(training, one)).collect())
    }

    /// The GPU count nearest to `gpus` that has a layout.
    pub fn nearest_gpus(&self, training: &Training, gpus: usize) -> Option<usize> {
        let mut counts = self.gpu_counts(training).into_iter().sorted_by_key(|count| count.abs_diff(gpus));
        counts.find(|&count| self.on(training, count).is_ok())
    }

    /// The GPU counts that may have a layout, in ascending order.
    pub(super) fn gpu_counts(&self, training: &Training) -> Vec<usize> {
        let sizes = self.of_one_replica(training).unwrap_or_default().into_iter().map(Choice::gpus).unique();
        let replicas = (1..=self.global_batch).filter(|&dp| self.global_batch.is_multiple_of(dp));
        let counts = iproduct!(sizes, replicas.collect_vec()).map(|(size, dp)| size * dp);
        counts.filter(|&gpus| gpus <= MOST_GPUS).sorted().dedup().collect()
    }

    /// Each tp, cp and pp that suits the model.
    fn of_one_replica(&self, training: &Training) -> Found {
        let Training { model, seq_len, attention, .. } = *training;
        let ModelConfig { heads, kv_heads, ffn, layers, .. } = model;
        let all = or_up_to(&self.tp, USUAL_LIMIT).into_iter().map(|tp| Choice::leanest(training, tp));
        let all =
            require(all, |one| heads.is_multiple_of(one.tp), &format!("tp must divide the {heads} heads"))?;
        let rule = format!("tp must divide the {kv_heads} KV heads, or be a multiple of them");
        let all = require(all, |one| Block::of(&model, 1).splits_over(one.tp), &rule)?;
        let all =
            require(all, |one| ffn.is_multiple_of(one.tp), &format!("tp must divide the ffn of {ffn}"))?;

        let widths = or_up_to(&self.cp, (seq_len / SHORTEST_PART).clamp(1, USUAL_LIMIT));
        let all = iproduct!(all, widths).map(|(one, cp)| Choice { cp, ..one });
        let rule = format!("2 x cp must divide the {seq_len} tokens of a sequence");
        let all = require(all, |one| one.cp == 1 || seq_len.is_multiple_of(2 * one.cp), &rule)?;
        let rule = "context parallelism needs fused attention";
        let all = require(all, |one| one.cp == 1 || attention == AttentionForm::Fused, rule)?;

        let all = iproduct!(all, or_up_to(&self.pp, layers)).map(|(one, pp)| Choice { pp, ..one });
        require(
            all,
            |one| model.stage_layers(one.pp).is_some(),
            &format!("the {layers} layers must fill pp stages"),
        )
    }

    fn with_replicas(&self, all: Vec<Choice>, gpus: usize) -> Found {
        let node = self.ranks_per_node;
        let rule = format!("tp x cp x pp must divide the {gpus} GPUs");
        let all = require(all, |one| gpus.is_multiple_of(one.gpus()), &rule)?;
        let suits_nodes =
            |one: &Choice| gpus <= node || node.is_multiple_of(one.tp) || one.tp.is_multiple_of(node);
        let rule = format!("tp must divide a node's {node} GPUs or be whole nodes, unless --tp names it");
        let all = require(all, |one| suits_nodes(one) || !self.tp.is_empty(), &rule)?;

        let all = all.into_iter().map(|one| Choice { dp: gpus / one.gpus(), ..one }).collect_vec();
        let replicas = all.iter().map(|one| one.dp).sorted().dedup().join(" or ");
        let rule =
            format!("dp would be {replicas}, and must divide the global batch of {}", self.global_batch);
        require(all, |one| self.global_batch.is_multiple_of(one.dp), &rule)
    }

    fn with_micro_batches(&self, all: Vec<Choice>) -> Found {
        let batch = self.global_batch;
        let all = iproduct!(all, or_up_to(&self.micro_batch, USUAL_LIMIT)).map(|(one, micro_batch)| Choice {
            micro_batch,
            micro_batches: batch / one.dp / micro_batch,
            ..one
        });
        let rule = format!("dp x micro-batch must divide the global batch of {batch}");
        require(all, |one| batch.is_multiple_of(one.dp * one.micro_batch), &rule)
    }

    fn with_virtual_stages(&self, model: &ModelConfig, all: Vec<Choice>) -> Found {
        let all = all.into_iter().flat_map(|one| {
            let counts = or_up_to(&self.virtual_stages, model.layers / one.pp);
            counts.into_iter().map(move |virtual_stages| Choice { virtual_stages, ..one })
        });
        // The embedding and the loss can each take the place of one layer.
        let fills_chunks = |one: &Choice| {
            let layers = model.stage_layers(one.pp * one.virtual_stages);
            layers.is_some_and(|layers| layers.middle - layers.last <= 1)
        };
        let is_plain = |one: &Choice| one.virtual_stages == 1;
        let fewest = if self.can_overlap { 2 } else { 3 };
        let rule = format!("virtual stages need a pipeline of at least {fewest} stages");
        let all = require(all, |one| is_plain(one) || one.pp >= fewest, &rule)?;
        let rule = format!("pp x virtual stages must divide the {} layers, or one or two more", model.layers);
        let all = require(all, |one| is_plain(one) || fills_chunks(one), &rule)?;
        let rule =
            "with virtual stages, pp must divide the number of micro-batches that a replica runs in a step";
        require(all, |one| is_plain(one) || one.micro_batches.is_multiple_of(one.pp), rule)
    }

    /// The ways to save memory, which suit any layout.
    fn with_savings(&self, training: &Training, one: Choice) -> impl Iterator<Item = Choice> {
        // Fused attention keeps no scores, so selective recomputation would save nothing.
        let usual_recompute: &[Recompute] = match training.attention {
            AttentionForm::Fused => &[Recompute::None, Recompute::Full],
            AttentionForm::Unfused => &[Recompute::None, Recompute::Selective, Recompute::Full],
        };
        let usual_zero: &[u8] = match one.replicas() {
            1 => &[one.zero],
            // A stage would gather its weights for every micro-batch. Megatron-LM advises against FSDP with tp or cp.
            _ if one.gpus() > one.dp => &[0, 1],
            _ => &[0, 1, 3],
        };
        let tp_overlap = self.has_userbuffers && one.sequence_parallel && one.tp <= self.ranks_per_node;
        iproduct!(
            or_default(&self.recompute, usual_recompute),
            or_default(&self.zero, usual_zero),
            or_default(&self.gradients, &[one.gradients])
        )
        .map(move |(recompute, zero, gradients)| Choice {
            recompute,
            zero,
            gradients,
            tp_overlap: tp_overlap && zero < 3,
            ..one
        })
    }
}
