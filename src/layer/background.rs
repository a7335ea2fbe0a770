//! Runs casts beside the GEMMs that do not need them.
//!
//! A cast of its own waits for memory while the tensor cores idle. A few SMs can do the same work in the time of a
//! GEMM. So a cast that is not needed at once goes on a queue of low priority, where its blocks take only the SMs that
//! the main queue leaves, and the kernels that run meanwhile leave it a share. If that is too small, the rest of the
//! cast runs on all SMs once something waits for it.

use std::ops::Range;

use super::{Action, Compute, Operation};
use crate::reference::Fp8Pass;

/// The queue of casts that run beside other kernels.
pub const BACKGROUND: usize = 31;

/// About the fp8 FLOP that an SM does in the time that it takes to move one byte. On an H100, the step of Llama-3 8B
/// differs by less than 1% between 100 and 210.
const FLOP_PER_BYTE: f64 = 150.0;
/// The largest share of the SMs that one cast gets.
const LARGEST_SHARE: f64 = 0.2;

pub fn move_casts(operations: &mut [Operation]) {
    // With collectives, the order of the GEMMs is what hides those.
    let may_reorder = operations.iter().all(|operation| !operation.action.communicates());
    for last in 0..operations.len() {
        let Some(job) = job_ending_at(operations, last) else { continue };
        if may_reorder && work(&operations[window(operations, &job)]) == 0.0 {
            hoist_a_gemm_after(operations, last);
        }
        let window = window(operations, &job);
        let beside = work(&operations[window.clone()]);
        // Waiting for the blocks of a fused GEMM would take it apart.
        if beside == 0.0 || operations[window.start - 1].joined {
            continue;
        }
        let mut own = 0.0;
        for operation in &mut operations[job] {
            operation.queue = BACKGROUND;
            if let Action::Compute(compute) = &operation.action {
                own += compute.bytes() * FLOP_PER_BYTE;
            }
        }
        let share = (own / (own + beside)).min(LARGEST_SHARE);
        for operation in &mut operations[window] {
            match &mut operation.action {
                Action::Compute(Compute::Gemm(gemm)) => gemm.share_for_casts += share,
                Action::Compute(Compute::Attention(pass)) if pass.gradients.is_none() => {
                    pass.share_for_casts += share
                }
                _ => {}
            }
        }
    }
}

/// A transpose, or a cast into both layouts with the pass that finds its maximum, if it has one.
fn job_ending_at(operations: &[Operation], last: usize) -> Option<Range<usize>> {
    match operations[last].action.fp8_pass()? {
        Fp8Pass::Transpose { .. } => Some(last..last + 1),
        Fp8Pass::Cast(cast) if cast.transposed.is_some() => match operations[last - 1].action.fp8_pass() {
            Some(Fp8Pass::Maximum { .. }) => Some(last - 1..last + 1),
            _ => Some(last..last + 1),
        },
        _ => None,
    }
}

/// The operations of a job's phase that come after all that it needs, and before all that need it.
fn window(operations: &[Operation], job: &Range<usize>) -> Range<usize> {
    let own = &operations[job.clone()];
    let is_apart = |other: &&Operation| {
        own.iter().all(|own| own.phase == other.phase && !own.action.conflicts_with(&other.action))
    };
    let before = operations[..job.start].iter().rev().take_while(is_apart).count();
    let after = operations[job.end..].iter().take_while(is_apart).count();
    job.start - before..job.end + after
}

/// The time of the kernels that can leave SMs, in fp8 FLOP.
fn work(operations: &[Operation]) -> f64 {
    let of_one = |operation: &Operation| match &operation.action {
        Action::Compute(Compute::Gemm(gemm)) => gemm.shape().flops(),
        Action::Compute(Compute::Attention(pass)) if pass.gradients.is_none() => {
            2.0 * pass.shape.forward_flops()
        }
        _ => 0.0,
    };
    operations.iter().map(of_one).sum()
}

/// Moves the next GEMM that needs nothing from `cast` on to just after that, if its phase has one.
fn hoist_a_gemm_after(operations: &mut [Operation], cast: usize) {
    let is_free = |&index: &usize| {
        let Operation { phase, action, .. } = &operations[index];
        let is_apart =
            |earlier: &Operation| earlier.phase == *phase && !earlier.action.conflicts_with(action);
        action.gemm().is_some() && operations[cast..index].iter().all(is_apart)
    };
    if let Some(gemm) = (cast + 1..operations.len()).find(is_free) {
        operations[cast + 1..=gemm].rotate_right(1);
    }
}
