//! The layout to train with: the recommendation, its Megatron-LM flags, and the layouts that it beat.

use itertools::Itertools;

use crate::{
    render::table::{Column, left, right},
    report::{AttentionForm, MemoryParts, ParallelLayout, Recompute, Report, StepParts, TrainingPlan},
    types::{
        Dtype, Overlap,
        units::{digits, percent, seconds},
    },
};

const SHORTLIST: usize = 8;
/// Flags wrap before this column.
const FLAGS_WIDTH: usize = 100;
pub const CAVEAT: &str = "These times are what the hardware allows. A framework has overheads of its own, so expect a longer step.";

/// The fastest layout of each of the best few grids. If none fits, the smallest instead.
pub fn shortlist(report: &Report) -> Vec<&ParallelLayout> {
    let mut layouts = report.layouts.iter().filter(|layout| layout.fits).collect_vec();
    if layouts.is_empty() {
        layouts = report.layouts.iter().sorted_by(|a, b| a.memory_bytes.total_cmp(&b.memory_bytes)).collect();
    }
    let of_grids =
        layouts.iter().copied().unique_by(|layout| (layout.tp, layout.pp)).take(SHORTLIST).collect_vec();
    layouts.truncate(SHORTLIST);
    if of_grids.len() > 1 { of_grids } else { layouts }
}

pub fn columns() -> Vec<Column<'static, ParallelLayout>> {
    let share = |heading: &str, part: fn(&StepParts) -> f64| {
        right(heading, move |layout: &ParallelLayout| Some(percent(part(&layout.parts) / layout.seconds)))
    };
    vec![
        right("tp", |layout: &ParallelLayout| Some(layout.tp)),
        right("pp", |layout: &ParallelLayout| Some(layout.pp)),
        right("dp", |layout: &ParallelLayout| Some(layout.dp)),
        right("micro-batch", |layout: &ParallelLayout| Some(layout.micro_batch)),
        left("recompute", |layout: &ParallelLayout| Some(layout.recompute)),
        right("ZeRO", |layout: &ParallelLayout| Some(layout.zero)),
        left("SP", |layout: &ParallelLayout| layout.sequence_parallel.then_some("yes")),
        right("step", |layout: &ParallelLayout| Some(seconds(layout.seconds))),
        right("MFU", |layout: &ParallelLayout| Some(percent(layout.mfu))),
        share("compute", |parts| parts.compute),
        share("tensor", |parts| parts.tensor_parallel),
        share("pipeline", |parts| parts.pipeline),
        share("data", |parts| parts.data_parallel),
        right("memory", |layout: &ParallelLayout| Some(gibibytes(layout.memory_bytes))),
        left("", |layout: &ParallelLayout| (!layout.fits).then_some("does not fit")),
    ]
}

/// The answer in its first line, then the reasons and the flags. It is empty for any other report than a plan's.
pub fn recommendation(report: &Report) -> String {
    let layouts = shortlist(report);
    let (Some(plan), Some(&best)) = (&report.plan, layouts.first()) else { return String::new() };
    let TrainingPlan { model, gpus, global_batch, seq_len, dtype, .. } = *plan;
    let mut lines = vec![
        if best.fits {
            format!("PREDICTED: train with {}", name(best))
        } else {
            format!("PREDICTED: {}", shortfall(plan))
        },
        format!(
            "for {model} ({} billion parameters) in {dtype} on {gpus} x {}, with {global_batch} sequences of {seq_len} tokens per step",
            digits(model.parameters() / 1e9),
            gibibytes(plan.gpu_memory_bytes as f64)
        ),
        String::new(),
    ];
    if best.fits {
        lines.extend([
            format!(
                "Step:       {}, {:.0} tokens/s, {} MFU",
                seconds(best.seconds),
                best.tokens_per_second,
                percent(best.mfu)
            ),
            format!("Time:       {}", time(best)),
        ]);
    } else {
        lines.push(format!("Smallest:   {}", name(best)));
    }
    lines.push(format!("Memory:     {}", memory(best)));
    let beside_best = |other: &ParallelLayout| {
        let ratio = best.fits.then(|| format!(" ({:.2}x as long)", other.seconds / best.seconds));
        format!("{}: {}{}", name(other), seconds(other.seconds), ratio.unwrap_or_default())
    };
    lines.extend(
        layouts.get(1).filter(|_| best.fits).map(|other| format!("Runner-up:  {}", beside_best(other))),
    );
    lines.extend(
        plan.with_sequence_parallel.map(|other| format!("With --sequence-parallel: {}", beside_best(&other))),
    );
    if best.fits {
        lines.extend([String::new(), "Megatron-LM:".to_owned(), wrapped(megatron_flags(plan, best))]);
    }
    lines.extend([String::new(), CAVEAT.to_owned()]);
    if plan.attention == AttentionForm::Unfused {
        lines.push(format!(
            "Attention is taken to be unfused, with its scores in memory. If your framework has a fused kernel for heads \
             of {},\npass --attention fused.",
            model.head_dim
        ));
    }
    lines.into_iter().map(|line| line + "\n").collect()
}

pub fn shortfall(TrainingPlan { gpus, fits_from_gpus, .. }: &TrainingPlan) -> String {
    let remedy = match fits_from_gpus {
        Some(enough) => format!("it takes {enough} GPUs"),
        None => "no number of GPUs helps: allow more layouts, or shorten --seq-len".to_owned(),
    };
    format!("no layout fits on {gpus} GPU{}; {remedy}", if *gpus == 1 { "" } else { "s" })
}

pub fn name(layout: &ParallelLayout) -> String {
    let ParallelLayout { tp, pp, dp, micro_batch, recompute, zero, sequence_parallel, .. } = *layout;
    let divided = if sequence_parallel { ", sequence-parallel" } else { "" };
    format!(
        "tp {tp}, pp {pp}, dp {dp}, micro-batch {micro_batch}, recompute {recompute}, ZeRO {zero}{divided}"
    )
}

pub fn gibibytes(bytes: f64) -> String {
    format!("{} GiB", digits(bytes / f64::from(1 << 30)))
}

fn time(layout: &ParallelLayout) -> String {
    let StepParts { compute, tensor_parallel, pipeline, data_parallel } = layout.parts;
    let parts = [
        ("compute", compute),
        ("tensor-parallel collectives", tensor_parallel),
        ("pipeline bubble and transfers", pipeline),
        ("data-parallel collectives", data_parallel),
    ];
    let present = parts.into_iter().filter(|(_, part)| *part > 0.0);
    present.map(|(name, part)| format!("{} {name}", percent(part / layout.seconds))).join(", ")
}

fn memory(layout: &ParallelLayout) -> String {
    let MemoryParts { weights, gradients, optimiser, activations, margin } = layout.memory;
    let parts = [
        ("weights", weights),
        ("gradients", gradients),
        ("optimiser", optimiser),
        ("activations", activations),
        ("margin", margin),
    ];
    let parts = parts.map(|(name, bytes)| format!("{name} {}", digits(bytes / f64::from(1 << 30))));
    format!("{} per GPU: {}", gibibytes(layout.memory_bytes), parts.join(", "))
}

/// The flags that set the layout. The model's own are left to the user's script.
pub fn megatron_flags(plan: &TrainingPlan, layout: &ParallelLayout) -> Vec<String> {
    let mut flags = vec![
        format!("--tensor-model-parallel-size {}", layout.tp),
        format!("--pipeline-model-parallel-size {}", layout.pp),
        format!("--micro-batch-size {}", layout.micro_batch),
        format!("--global-batch-size {}", plan.global_batch),
        format!("--seq-length {}", plan.seq_len),
    ];
    if let Some(layers) = plan.model.stage_layers(layout.pp).filter(|layers| layers.last != layers.middle) {
        flags.push(format!("--decoder-first-pipeline-num-layers {}", layers.first));
        flags.push(format!("--decoder-last-pipeline-num-layers {}", layers.last));
    }
    let recompute: &[&str] = match layout.recompute {
        Recompute::None => &[],
        Recompute::Selective => {
            &["--recompute-granularity selective", "--recompute-modules core_attn layernorm"]
        }
        Recompute::Full => {
            &["--recompute-granularity full", "--recompute-method uniform", "--recompute-num-layers 1"]
        }
    };
    let zero: &[&str] = match layout.zero {
        0 => &[],
        1 => &["--use-distributed-optimizer"],
        _ => &[
            "--use-megatron-fsdp",
            "--data-parallel-sharding-strategy optim_grads_params",
            "--ckpt-format fsdp_dtensor",
        ],
    };
    let dtype: &[&str] = match plan.dtype {
        Dtype::Bf16 => &["--bf16", "--grad-reduce-in-bf16"],
        Dtype::Fp16 => &["--fp16"],
        _ => &[],
    };
    let overlaps = plan.overlap != Overlap::None && layout.dp > 1;
    let switches = [
        layout.sequence_parallel.then_some("--sequence-parallel"),
        overlaps.then_some("--overlap-grad-reduce"),
        (overlaps && layout.zero > 0).then_some("--overlap-param-gather"),
    ];
    let fixed = [recompute, zero, dtype].concat().into_iter().chain(switches.into_iter().flatten());
    flags.extend(fixed.map(str::to_owned));
    flags
}

/// As lines that a shell reads as one.
pub fn wrapped(flags: Vec<String>) -> String {
    let fits_beside = |line: String, flag: String| {
        if line.len() + flag.len() < FLAGS_WIDTH { Ok(format!("{line} {flag}")) } else { Err((line, flag)) }
    };
    flags.into_iter().coalesce(fits_beside).map(|line| format!("  {line}")).join(" \\\n")
}
