//! How long each phase of a run may take before it counts as stalled.

use super::shared::Shared;
use crate::{
    report::{Params, Record},
    terms::DeviceKind,
};

/// Any phase may take this long: compiling, connecting and tuning fit in it many times over.
const BASE_SECONDS: f64 = 300.0;
/// Operations in a case, beside those that the flags ask for.
const USUAL_OPERATIONS: usize = 50;
/// Several times slower than any link, and than `naive` on one core.
const SLOWEST_RATE: f64 = 2e8;
const SLOWEST_GPU_FLOPS: f64 = 2e11;
/// A year, for no limit.
const UNLIMITED: f64 = 3.2e7;

pub fn for_start_up(shared: &Shared) -> f64 {
    if shared.profile { UNLIMITED } else { shared.timeout.unwrap_or(0.0).max(BASE_SECONDS) }
}

/// `--timeout`, or else a bound from the case's work, where each of `turns` ranks may run it alone.
pub fn for_case(shared: &Shared, planned: &[Record], bytes: usize, turns: usize) -> f64 {
    let operations = USUAL_OPERATIONS + shared.iterations.unwrap_or(0) + shared.warmup.unwrap_or(0) as usize;
    let of_record = |record: &Record| {
        let Params { m, n, k, tokens, hidden, ffn, window, .. } = record.params;
        let volume =
            |sides: [Option<usize>; 3]| sides.iter().map(|side| side.unwrap_or(0) as f64).product::<f64>();
        let flops = 2.0 * volume([m, n, k]) + 18.0 * volume([tokens, hidden, ffn]);
        let one = flops / if record.device == DeviceKind::Cuda { SLOWEST_GPU_FLOPS } else { SLOWEST_RATE }
            + bytes as f64 * window.unwrap_or(1) as f64 / SLOWEST_RATE;
        // A layer has two baselines, and pairs take their turns in rounds.
        let repeats = if record.params.pairs.is_some() { 64 } else { 3 * turns };
        repeats as f64 * shared.duration.unwrap_or(0.0) + operations as f64 * (one + 1e-3)
    };
    let usual = || BASE_SECONDS + planned.iter().map(of_record).sum::<f64>();
    if shared.profile { UNLIMITED } else { shared.timeout.unwrap_or_else(usual) }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::{cli::args::Cli, terms::BenchmarkName};

    #[test]
    fn the_default_grows_with_the_case_and_the_flags_replace_it() {
        let allowed = |flags: &str, side: usize| {
            let params = Params { m: Some(side), n: Some(side), k: Some(side), ..Params::default() };
            let planned = [Record::planned(BenchmarkName::Gemm, DeviceKind::Cuda, "x", params)];
            for_case(&Cli::parse_from(flags.split(' ')).shared, &planned, 0, 1)
        };
        assert!((BASE_SECONDS..BASE_SECONDS + 1.0).contains(&allowed("tpbench", 64)));
        assert!(
            allowed("tpbench", 16384) > 5.0 * BASE_SECONDS && allowed("tpbench --duration 1h", 64) > 3600.0
        );
        assert_eq!(
            [allowed("tpbench --timeout 7", 16384), allowed("tpbench --timeout 7 --profile", 64)],
            [7.0, UNLIMITED]
        );
    }
}
