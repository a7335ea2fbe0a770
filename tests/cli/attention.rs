//! The `attention` command: its results, its refusals and its drills.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::{
    gpu::quick_gpu,
    injection::{FAULTS, drill},
    support::*,
};

/// The passes add up to the time, and each rate is its pass's FLOP over its time.
fn check_passes(result: &Value) {
    let [tokens, seq_len, heads, head_dim] =
        ["tokens", "seq_len", "heads", "head_dim"].map(|key| number(&result["params"][key]));
    let forward_flops = 2.0 * tokens * seq_len * heads * head_dim;
    let metrics = &result["metrics"];
    let forward = number(&metrics["forward_seconds"]);
    let backward = number(&metrics["backward_seconds"]);
    assert!(forward > 0.0 && backward > 0.0 && result["check"]["coverage"] == 1.0, "{result:#}");
    assert_close(&result["seconds"]["median"], forward + backward);
    assert_close(&metrics["forward_flops_per_second"], forward_flops / forward);
    assert_close(&metrics["backward_flops_per_second"], 2.5 * forward_flops / backward);
    assert_close(&metrics["flops_per_second"], 3.5 * forward_flops / (forward + backward));
}

#[test]
fn lists_give_a_checked_result_for_each_shape_and_type() {
    let ran = quick_cpu(
        "attention --tokens 130 --seq-len 1,65,130 --heads 4 --kv-heads 2 --head-dim 4 --dtype fp32,fp64",
    )
    .on_ranks(2)
    .exits(0);
    let report = ran.passed_report();
    let results = results_of(&report, "attention");
    assert_eq!(results.len(), 6);
    assert_eq!(results[1]["case"], "attention/cpu/best/fp32/2x65/q4-kv2-d4/burst");
    let params = json!({"kernel": "best", "dtype": "fp32", "tokens": 130, "seq_len": 65, "heads": 4, "kv_heads": 2,
        "head_dim": 4, "regime": "burst"});
    assert_eq!(results[1]["params"], params);
    results.into_iter().for_each(check_passes);
    assert!(ran.stdout.contains("2x65") && ran.stdout.contains("4/2 of 4"), "{ran}");
}

#[test]
fn what_the_cpu_lacks_is_skipped_with_what_it_has() {
    let report = quick_cpu("attention --seq-len 8 --kernel mma,blocked --dtype fp32,bf16").exits(0).report();
    let outcomes = list(&report["results"]).iter().map(|result| result["reason"].as_str()).collect_vec();
    let no_bf16 = Some("the CPU runs fp32 and fp64, not bf16");
    assert_eq!(outcomes, [Some("mma is a GPU kernel: the CPU has blocked and best"), None, no_bf16, no_bf16]);
}

#[test]
fn bad_shapes_are_refused_with_the_fix() {
    for (flags, parts) in [
        ("--tokens 100 --seq-len 64", ["--seq-len 64", "such as 128"]),
        ("--heads 6 --kv-heads 4", ["--kv-heads 4", "1, 2, 3, 6"]),
        ("--dtype fp8", ["fp8", "bf16"]),
    ] {
        quick_cpu(&format!("attention {flags}")).on_ranks(2).exits(2).says_once(&parts);
    }
    for flags in ["--seq-len 0", "--heads 0", "--kv-heads 1G", "--head-dim 0"] {
        quick_cpu(&format!("attention {flags}")).exits(2);
    }
}

#[test]
fn a_shape_beyond_the_memory_is_skipped() {
    let ran = quick_cpu("attention --tokens 1G --heads 4096 --head-dim 4096").exits(3);
    assert!(text(&ran.report()["results"][0]["reason"]).contains("use a smaller size"), "{ran}");
}

#[test]
fn every_drill_fails() {
    for fault in FAULTS {
        let launch = quick_cpu("attention --seq-len 40 --tokens 80 --heads 4 --head-dim 8").on_ranks(2);
        drill(launch, &format!("{fault}:1"), |_| vec![1]);
    }
}

mod gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn the_ladder_passes_and_best_is_its_top_rung() {
        let report =
            quick_gpu("attention --seq-len 333 --tokens 666 --dtype bf16,fp16").may_skip("wgmma").passes();
        let passed =
            list(&report["results"]).iter().filter(|result| result["status"] == "passed").collect_vec();
        passed.iter().copied().for_each(check_passes);
        let [top, best] = passed[passed.len() - 2..] else { unreachable!() };
        assert!(best["params"]["kernel"] == "best" && top["params"]["kernel"] != "naive", "{best:#}");
        assert_eq!(best["resolved"]["kernel"], top["params"]["kernel"]);
        quick_gpu("attention --head-dim 96").exits(2).says_once(&["--head-dim 96", "64 or 128"]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn every_drill_fails() {
        for fault in FAULTS {
            drill(quick_gpu("attention --kernel best"), &format!("{fault}:0"), |_| vec![0]);
        }
    }
}
