//! Two traces of one job, step against step.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use crate::report::{DevicePop, Trace};

/// A kernel is listed if its time changes by the tolerance, and by this share of the old step.
const NOTABLE: f64 = 0.002;

#[derive(Serialize)]
pub struct Comparison {
    /// Whether the new step is longer by more than the tolerance.
    pub regressed: bool,
    pub old: Side,
    pub new: Side,
    /// The old step's compute time, summed over its ranks, over the new step's.
    pub computation_scalability: f64,
    /// Those that changed, the largest change first.
    pub kernels: Vec<KernelChange>,
}

#[derive(Serialize)]
pub struct Side {
    pub ranks: usize,
    pub step_seconds: f64,
    pub pop: DevicePop,
}

/// A kernel's time per rank and step. It is 0 where the kernel did not run.
#[derive(Serialize)]
pub struct KernelChange {
    pub name: String,
    pub old_seconds: f64,
    pub new_seconds: f64,
}

pub fn compare(old: &Trace, new: &Trace, tolerance: f64) -> Comparison {
    // Ranks without a trace are taken to be like those with one.
    let ranks = |trace: &Trace| trace.ranks.len().max(trace.world_size.unwrap_or(0));
    let side = |trace: &Trace| Side {
        ranks: ranks(trace),
        step_seconds: trace.step_seconds(),
        pop: trace.pop.clone(),
    };
    let compute = |trace: &Trace| trace.mean_of(|time| time.compute_seconds) * ranks(trace) as f64;
    let mut times: BTreeMap<&String, [f64; 2]> = BTreeMap::new();
    for (place, trace) in [old, new].into_iter().enumerate() {
        for kernel in &trace.kernels {
            times.entry(&kernel.name).or_default()[place] = kernel.step_seconds;
        }
    }
    let least = NOTABLE * old.step_seconds();
    let change = |kernel: &KernelChange| (kernel.new_seconds - kernel.old_seconds).abs();
    let kernels = times
        .into_iter()
        .map(|(name, [old_seconds, new_seconds])| KernelChange {
            name: name.clone(),
            old_seconds,
            new_seconds,
        })
        .filter(|kernel| change(kernel) > least.max(tolerance * kernel.old_seconds))
        .sorted_by(|a, b| change(b).total_cmp(&change(a)));
    Comparison {
        regressed: new.step_seconds() > (1.0 + tolerance) * old.step_seconds(),
        old: side(old),
        new: side(new),
        computation_scalability: compute(old) / compute(new),
        kernels: kernels.collect(),
    }
}
