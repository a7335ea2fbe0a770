//! What `burn` checks, rotates through, and compares between ranks.

use itertools::Itertools;
use serde_json::{Value, json};

use super::findings;
use crate::support::*;

/// Asserts that one bit of one GEMM in the middle of a sample fails the burn-in, but only if every GEMM is checked.
pub fn assert_catches_one_flipped_bit(launch: Launch) {
    let report = launch.args("--check every,last --inject bitflip:0".split(' ')).exits(1).report();
    let [every, last] = results_of(&report, "burn")[..] else { panic!("{report:#}") };
    assert!(
        every["status"] == "failed" && every["check"]["error"] == 1.0 && last["status"] == "passed",
        "{report:#}"
    );
    assert!(
        text(&every["reason"]).starts_with("a result differs from the first in the 32 KiB from row"),
        "{every:#}"
    );
    let burn = &every["burn"][0];
    let right = list(&burn["series"]).iter().map(|moment| moment["right"] == true).collect_vec();
    assert!(!right[0] && right[1..].iter().all(|&right| right), "{burn:#}");
    assert!(count(&burn["checked"]) >= count(&burn["operations"]), "{burn:#}");
    assert_eq!(last["burn"][0]["checked"], last["seconds"]["samples"]);
}

#[test]
fn one_bit_of_one_gemm_in_the_middle_of_a_sample_is_caught() {
    assert_catches_one_flipped_bit(tpbench("burn --device cpu --quick --size 45 --iterations 3"));
}

#[test]
fn types_kernels_and_seeds_rotate_and_a_kernel_that_is_lacking_is_skipped() {
    let launch = quick_cpu("burn --size 45 --dtype fp32,fp64 --kernel best,tiled,wgmma --seeds 2");
    let report = launch.may_skip("").passes();
    let passed = list(&report["results"]).iter().filter(|result| result["status"] == "passed").collect_vec();
    let names = [
        "fp32/45/beside-none/seeds2",
        "fp32/45/beside-none/tiled/seeds2",
        "fp64/45/beside-none/seeds2",
        "fp64/45/beside-none/tiled/seeds2",
    ];
    assert_eq!(
        passed.iter().map(|result| &text(&result["case"])["burn/cpu/gemm/".len()..]).collect_vec(),
        names
    );
    assert!(
        passed.iter().all(|result| result["burn"][0]["checked"] == result["burn"][0]["operations"]),
        "{report:#}"
    );
    assert!(passed[1]["resolved"]["kernel"] == "tiled" && list(&report["results"]).len() == 6, "{report:#}");
}

#[test]
fn idle_alternates_with_load() {
    let report =
        tpbench("burn --device cpu --quick --size 32 --idle 0.2 --iterations 3").on_the_real_clock().passes();
    let loaded = number(&report["results"][0]["burn"][0]["seconds"]);
    assert!(number(&report["run"]["seconds"]) >= 0.6 + loaded, "{report:#}");
    tpbench("burn --device cpu --idle 1m").exits(2).says_once(&["--duration"]);
}

#[test]
fn the_rank_whose_checksum_differs_is_named() {
    let run = |seed: u64| {
        quick_cpu(&format!("burn --size 45 --seed {seed}")).env("TPBENCH_HOST", format!("n{seed}"))
    };
    let mut report = run(1).on_ranks(3).passes();
    let checksums = |report: &Value| {
        list(&report["results"][0]["burn"]).iter().map(|burn| burn["checksum"].clone()).collect_vec()
    };
    assert!(checksums(&report).iter().all_equal(), "{report:#}");
    // A run with other inputs is not compared.
    let other = run(2).passes();
    assert_ne!(checksums(&other)[0]["value"], checksums(&report)[0]["value"]);
    let judge = |reports: &[Value], status| {
        findings(&with_files("report --format json", reports).exits(status).json())
    };
    assert_eq!(judge(&[report.clone(), other], 0), [""; 0]);

    report["results"][0]["burn"][1]["checksum"]["value"] = json!("odd");
    assert_eq!(judge(&[report.clone()], 1), ["error checksum_mismatch [1]"]);
    report["results"][0]["burn"][2]["checksum"]["value"] = json!("another");
    assert_eq!(judge(&[report], 1), ["error checksum_mismatch [0, 1, 2]"]);
}
