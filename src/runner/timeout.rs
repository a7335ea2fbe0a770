//! How long each phase of a run may take before it counts as stalled.

use super::Job;
use crate::{
    bench::harness::Settings,
    report::{
        Record,
        case::{Amount, P2pCase},
    },
    types::DeviceKind,
};

/// Any phase may take this long: compiling, connecting and tuning fit in it many times over.
pub const BASE_SECONDS: f64 = 300.0;
/// Operations in a case, beside those that the flags ask for.
const USUAL_OPERATIONS: usize = 50;
/// Several times slower than any link, and than `naive` on one core.
const SLOWEST_RATE: f64 = 2e8;
const SLOWEST_GPU_FLOPS: f64 = 2e11;
/// A year, for no limit.
const UNLIMITED: f64 = 3.2e7;

pub fn for_start_up(job: &Job) -> f64 {
    job.start_timeout.unwrap_or_else(|| for_saving(job))
}

pub fn for_saving(job: &Job) -> f64 {
    if job.profiler.profile { UNLIMITED } else { job.timeout.unwrap_or(0.0).max(BASE_SECONDS) }
}

/// `--timeout`, or else a bound from the cases' work. They use `bytes` of memory, and `turns` ranks may each run alone.
pub fn for_cases(job: &Job, planned: &[Record], bytes: usize, turns: usize) -> f64 {
    let bound = || {
        BASE_SECONDS + planned.iter().map(|record| longest(&job.settings, record, bytes, turns)).sum::<f64>()
    };
    if job.profiler.profile { UNLIMITED } else { job.timeout.unwrap_or_else(bound) }
}

/// The longest that a working machine could take to sample one case.
fn longest(settings: &Settings, record: &Record, bytes: usize, turns: usize) -> f64 {
    let p2p = record.case.of::<P2pCase>();
    let flops = if let Some(Amount::Flops(flops)) = record.work() { flops } else { 0.0 };
    let computing = flops / if record.device == DeviceKind::Cuda { SLOWEST_GPU_FLOPS } else { SLOWEST_RATE };
    let moving = bytes as f64 * p2p.and_then(|p2p| p2p.window).unwrap_or(1) as f64 / SLOWEST_RATE;
    let operations = USUAL_OPERATIONS + settings.iterations.unwrap_or(0) + settings.warmup.unwrap_or(0);
    // A layer has two baselines, and pairs take their turns in rounds.
    let repeats = if p2p.is_some() { 64 } else { 3 * turns };
    repeats as f64 * settings.duration.unwrap_or(0.0) + operations as f64 * (computing + moving + 1e-3)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cli::job_of,
        report::{
            Case,
            case::{GemmCase, Scope},
        },
        types::{Dtype, Kernel, Layout, Regime, Shape},
    };

    #[test]
    fn the_default_grows_with_the_case_and_the_flags_replace_it() {
        let allowed = |flags: &str, side: usize| {
            let shape = Shape::square(side);
            let case = GemmCase {
                kernel: Kernel::Best,
                dtype: Dtype::Bf16,
                layout: Layout::Nt,
                shape,
                regime: Regime::Burst,
            };
            for_cases(&job_of(flags), &[Record::planned(Case::Gemm(case), Scope::on(DeviceKind::Cuda))], 0, 1)
        };
        assert!((BASE_SECONDS..BASE_SECONDS + 1.0).contains(&allowed("tpbench", 64)));
        assert!(
            allowed("tpbench", 16384) > 5.0 * BASE_SECONDS && allowed("tpbench --duration 1h", 64) > 3600.0
        );
        assert_eq!(allowed("tpbench --timeout 7", 16384), 7.0);
        assert_eq!(allowed("tpbench --timeout 7 --profile", 64), UNLIMITED);
    }
}
