//! The timing loop: exactly on the scripted clock, and within bounds that no load can break on the real one.

use crate::support::*;

const GEMM: &str = "gemm --device cpu --kernel best --dtype fp32 --size 100";

#[test]
fn a_scripted_run_says_so_and_a_real_one_does_not() {
    let scripted = quick_cpu("").on_ranks(2).exits(0);
    assert!(scripted.stdout.lines().next().unwrap().contains("scripted_clock"), "{scripted}");
    for result in list(&scripted.passed_report()["results"]) {
        assert!(has_label(result, "scripted_clock"), "{result:#}");
    }
    let real = quick_cpu("").on_the_real_clock().exits(0);
    assert!(!real.stdout.contains("scripted_clock"), "{real}");
    let report = crate::suite::check_suite(&real, 1, "cpu");
    assert!(!list(&report["results"]).iter().any(|result| has_label(result, "scripted_clock")), "{real}");
}

#[test]
fn a_rate_that_is_no_number_or_out_of_range_is_refused() {
    for rate in ["yes", "0", "1", "nan"] {
        let ran = tpbench(GEMM).env(CLOCK, rate).on_ranks(2).exits(2);
        ran.says_once(&[CLOCK, "unset it"]);
        assert!(ran.saved().is_empty(), "{ran}");
    }
}

/// A GEMM takes 30 ms here, and three warm up and size the samples. A burst takes one per sample for 0.4 s. A sustained
/// run takes seven per sample, to fill 0.2 s: for 3 s untimed, and then for 2 s.
#[test]
fn each_regime_warms_up_and_samples_for_its_time() {
    for (regime, samples, gemms) in [("burst", 14, 3 + 14), ("sustained", 10, 3 + 7 * (15 + 10))] {
        let report = tpbench(&format!("{GEMM} --regime {regime}")).env(CLOCK, "1e8").passes();
        let seconds = &report["results"][0]["seconds"];
        for figure in ["min", "median", "mean", "p95"] {
            assert_scripted(&seconds[figure], 0.03);
        }
        assert_eq!(seconds["samples"], samples, "{regime}");
        assert_scripted(&report["run"]["spent"]["compute"], 0.03 * f64::from(gemms));
    }
}

#[test]
fn a_slow_rank_takes_twice_as_long_in_every_benchmark_of_one_device() {
    for benchmark in [
        "gemm --size 32",
        "stream --bytes 4K",
        "attention --seq-len 8",
        "memtest --bytes 4K",
        "burn --size 32",
    ] {
        let report = quick_cpu(&format!("{benchmark} --inject slow:1")).on_ranks(2).exits(0).report();
        for result in list(&report["results"]) {
            let seconds = &result["per_rank"]["seconds"];
            assert_scripted(&seconds[1], 2.0 * number(&seconds[0]));
        }
    }
}

/// The samples fill most of the duration, and cannot add up to more than the run took.
#[test]
fn real_samples_add_up_to_the_real_time() {
    let ran = tpbench(&format!("{GEMM} --duration 1")).on_the_real_clock().exits(0);
    let run = &ran.passed_report()["run"];
    let sampled = number(&run["spent"]["compute"]);
    let whole = number(&run["seconds"]);
    assert!(0.5 < sampled && sampled < whole && (1.0..ran.took.as_secs_f64()).contains(&whole), "{run:#}");
}

#[test]
fn a_real_delay_shows_in_every_sample_of_a_transfer() {
    for transfer in ["collective --op all-reduce", "p2p --test bw --window 1"] {
        let launch = quick_cpu(&format!("{transfer} --bytes 1M --inject slow-link:1")).on_ranks(2);
        let ran = launch.on_the_real_clock().exits(0);
        let seconds = number(&ran.report()["results"][0]["seconds"]["min"]);
        assert!((link_delay(1 << 20)..ran.took.as_secs_f64()).contains(&seconds), "{ran}");
    }
}
