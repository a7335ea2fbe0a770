//! A layout as Megatron-LM's environment and flags. The model's own flags are left to the user's script.

use itertools::Itertools;

use crate::{
    report::{ParallelLayout, Recompute, Report, TrainingPlan},
    types::{Dtype, Overlap, Topology},
};

/// The version whose parser and validation have accepted these settings.
pub const VERSION: &str = "0.20.0 (commit d98e8a64)";
/// Flags wrap before this column.
const WIDTH: usize = 100;

/// Lines for the shell, if the layout needs any, and then the flags as lines that a shell reads as one.
pub fn settings(report: &Report, plan: &TrainingPlan, layout: &ParallelLayout) -> String {
    // Userbuffers refuse to start without NVLink multicast, which takes an NVSwitch and Hopper, unless told to skip it.
    let is_hopper = report.ranks.iter().all(|rank| rank.device.compute_capability.as_deref() == Some("9.0"));
    let has_multicast =
        is_hopper && plan.topology == Some(Topology::Switch) && plan.ranks_per_node >= Some(8);
    let environment: String = chosen([
        (layout.zero == 3, "  unset CUDA_DEVICE_MAX_CONNECTIONS\n"),
        (layout.zero < 3 && (layout.tp > 1 || layout.cp > 1), "  export CUDA_DEVICE_MAX_CONNECTIONS=1\n"),
        (layout.tp_overlap && !has_multicast, "  export UB_SKIPMC=1\n"),
    ])
    .collect();
    let fits_beside = |line: String, flag: String| {
        if line.len() + flag.len() < WIDTH { Ok(format!("{line} {flag}")) } else { Err((line, flag)) }
    };
    let flags = sizes(plan, layout).into_iter().chain(switches(plan, layout).map(str::to_owned));
    environment + &flags.coalesce(fits_beside).map(|line| format!("  {line}")).join(" \\\n")
}

fn chosen<const N: usize>(options: [(bool, &str); N]) -> impl Iterator<Item = &str> {
    options.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text)
}

fn sizes(plan: &TrainingPlan, layout: &ParallelLayout) -> Vec<String> {
    let ParallelLayout { tp, cp, pp, virtual_stages, micro_batch, .. } = *layout;
    let mut flags =
        vec![format!("--tensor-model-parallel-size {tp}"), format!("--pipeline-model-parallel-size {pp}")];
    let chunks = pp.saturating_mul(virtual_stages);
    match plan.model.stage_layers(chunks).filter(|layers| layers.last != layers.middle) {
        // E is the embedding, t a layer and L the loss.
        Some(layers) if virtual_stages > 1 => flags.push(format!(
            "--pipeline-model-parallel-layout 'Et*{}|(t*{}|)*{},t*{}L'",
            layers.first,
            layers.middle,
            chunks - 2,
            layers.last
        )),
        Some(layers) => flags.extend([
            format!("--decoder-first-pipeline-num-layers {}", layers.first),
            format!("--decoder-last-pipeline-num-layers {}", layers.last),
        ]),
        None if virtual_stages > 1 => {
            flags.push(format!("--num-virtual-stages-per-pipeline-rank {virtual_stages}"))
        }
        None => {}
    }
    if cp > 1 {
        flags.push(format!("--context-parallel-size {cp}"));
    }
    flags.push(format!("--micro-batch-size {micro_batch}"));
    flags.push(format!("--global-batch-size {}", plan.global_batch));
    flags.push(format!("--seq-length {}", plan.seq_len));
    flags
}

fn switches(plan: &TrainingPlan, layout: &ParallelLayout) -> impl Iterator<Item = &'static str> {
    let ParallelLayout { recompute, zero, gradients, .. } = *layout;
    let overlaps = plan.overlap != Overlap::None;
    let overlaps_replicas = overlaps && (layout.dp > 1 || layout.cp > 1);
    chosen([
        (layout.sequence_parallel, "--sequence-parallel"),
        (layout.tp_overlap, "--tp-comm-overlap"),
        (recompute == Recompute::Selective, "--recompute-granularity selective"),
        (
            recompute == Recompute::Full,
            "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
        ),
        (zero == 1, "--use-distributed-optimizer"),
        (
            zero == 3,
            "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params --ckpt-format fsdp_dtensor",
        ),
        (overlaps_replicas, "--overlap-grad-reduce"),
        (overlaps_replicas && zero > 0, "--overlap-param-gather"),
        (!overlaps && layout.virtual_stages > 1, "--no-overlap-p2p-communication"),
        (plan.dtype.output() == Dtype::Bf16, "--bf16"),
        (gradients == Dtype::Bf16, "--grad-reduce-in-bf16"),
        (plan.dtype == Dtype::Fp16, "--fp16"),
        (plan.dtype == Dtype::Fp16 && gradients == Dtype::Fp32, "--accumulate-allreduce-grads-in-fp32"),
        (plan.dtype == Dtype::Fp8, "--fp8-format hybrid --fp8-recipe tensorwise"),
        (plan.dtype == Dtype::Fp8 && zero > 0, "--fp8-param-gather"),
    ])
}
