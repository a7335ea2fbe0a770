//! The flags that all benchmarks share.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::{suite::BENCHMARKS, support::*};

fn cases(records: &Value) -> Vec<String> {
    list(records).iter().map(|record| text(&record["case"]).to_owned()).collect()
}

/// The cases that two ranks would run.
fn planned(arguments: &str) -> Vec<String> {
    cases(&quick_cpu(&format!("{arguments} --dry-run --format json")).on_ranks(2).exits(0).json()["cases"])
}

fn benchmarks(cases: &[String]) -> BTreeSet<&str> {
    cases.iter().filter_map(|case| case.split('/').next()).collect()
}

#[test]
fn only_runs_just_the_named_benchmarks() {
    let report = quick_cpu("--only stream,gemm").passes();
    assert_eq!(benchmarks(&cases(&report["results"])), ["gemm", "stream"].into());
}

#[test]
fn skip_leaves_out_just_the_named_benchmarks() {
    let mut all = planned("");
    assert!(benchmarks(&all).is_superset(&BENCHMARKS.into()), "{all:?}");
    all.retain(|case| !case.starts_with("gemm/") && !case.starts_with("scale/"));
    assert_eq!(planned("run --skip gemm,scale"), all);
    assert_eq!(benchmarks(&planned("--only gemm,tp --skip gemm")), ["tp"].into());
}

#[test]
fn a_dry_run_lists_the_cases_of_the_real_one() {
    assert_eq!(planned(""), cases(&quick_cpu("").on_ranks(2).passes()["results"]));
}

#[test]
fn a_dry_run_plans_for_ranks_that_are_not_running() {
    let alone =
        |arguments: &str| cases(&quick_cpu(&format!("{arguments} --format json")).exits(0).json()["cases"]);
    assert_eq!(alone("--dry-run=2"), planned(""));
    let has = |arguments: &str, part: &str| alone(arguments).iter().any(|case| case.contains(part));
    assert!(has("p2p --pairs near --dry-run=8", "inter") && !has("p2p --pairs near --dry-run=1x8", "inter"));
    assert_eq!(alone("scale --mode strong --ranks 1:64 --dry-run").len(), 7);
    assert_eq!(alone("scale --mode strong --dry-run=2688x4").len(), 5);
    for size in ["0", "4x", "many", "65537", "1024x1024"] {
        assert!(quick_cpu(&format!("--dry-run={size}")).exits(2).stderr.contains("from 1 to 65536 ranks"));
    }
}

/// The drill would panic in the first case.
#[test]
fn a_dry_run_gives_the_memory_and_runs_and_saves_nothing() {
    let arguments = "stream --test triad --dtype fp64 --bytes 1024G --dry-run --inject panic:0";
    let ran = quick_cpu(arguments).on_ranks(2).exits(0);
    assert_eq!(ran.stdout.matches("stream/cpu/triad/").count(), 1, "{ran}");
    assert!(ran.saved().is_empty(), "{ran}");
    let plan = quick_cpu(arguments).args(["--format", "json"]).exits(0).json();
    assert_eq!(plan["cases"][0]["bytes"], 3_u64 << 40);
}

#[test]
fn lists_multiply_into_cases_with_stable_names() {
    let names = planned("gemm --kernel best --dtype fp32 --regime burst --size 1K:2K --layout nt,tn");
    let expected = ["nt/1024x1024x1024", "nt/2048x2048x2048", "tn/1024x1024x1024", "tn/2048x2048x2048"];
    let expected = expected.map(|problem| format!("gemm/cpu/best/fp32/{problem}/burst"));
    assert_eq!(names.into_iter().sorted().collect_vec(), expected);
}

#[test]
fn a_range_of_sizes_gives_one_case_for_each() {
    let cases: [(&str, &[usize]); 3] = [
        ("64M:70M:+2M", &[64 << 20, 66 << 20, 68 << 20, 70 << 20]),
        ("4294967296", &[1 << 32]),
        ("0:4", &[0, 1, 2, 4]),
    ];
    for (range, sizes) in cases {
        let expected = sizes.iter().map(|size| format!("p2p/cpu/latency/hh/intra-node/{size}")).collect_vec();
        assert_eq!(planned(&format!("p2p --test latency --bytes {range}")), expected);
    }
}

#[test]
fn tags_and_settings_are_reported_but_no_other_variables() {
    let launch = quick_cpu("gemm --size 32 --tag site=alps --tag flags=a=b --seed 7")
        .env("NCCL_PROTO", "Simple")
        .env("NCCL_API_TOKEN", "hidden-value")
        .env("UNRELATED", "hidden-value");
    let report = launch.passes();
    assert_eq!(report["run"]["tags"], json!({"site": "alps", "flags": "a=b"}));
    assert_eq!(report["run"]["seed"], 7);
    assert_eq!(report["run"]["environment"]["NCCL_PROTO"], "Simple");
    assert!(!report.to_string().contains("hidden-value"), "{report:#}");
}

#[test]
fn iterations_sets_the_samples() {
    let report = tpbench("gemm --size 32 --device cpu --quick --iterations 7").on_ranks(2).passes();
    assert!(results_of(&report, "gemm").iter().all(|result| result["seconds"]["samples"] == 7), "{report:#}");
}

#[test]
fn output_names_the_only_file_saved() {
    let ran = quick_cpu("gemm --size 32 --output new/report.json").on_ranks(2).exits(0);
    assert_eq!(read_json(&ran.folder().join("new/report.json"))["run"]["complete"], true);
    assert_eq!(ran.folder().join("new").read_dir().unwrap().count(), 1);
    assert!(ran.saved().is_empty() && ran.stderr.contains("new/report.json"), "{ran}");
}

/// On one rank, `tp` and both kinds of scaling are the same step.
#[test]
fn one_measurement_counts_once_and_its_reuse_is_marked() {
    let ran = quick_cpu("--only tp,scale").exits(0);
    let report = ran.passed_report();
    let is_of_mlp = |result: &&serde_json::Value| result["params"]["layer"] != "block";
    let results: Vec<_> = list(&report["results"]).iter().filter(is_of_mlp).collect();
    let [first, others @ ..] = &results[..] else { panic!("{ran}") };
    assert!(!has_label(first, "reused") && others.len() == 2, "{report:#}");
    for other in others {
        assert!(has_label(other, "reused") && other["resolved"]["reused_from"] == first["case"], "{other:#}");
        assert_eq!(other["seconds"], first["seconds"]);
    }
    assert!(ran.stdout.contains("2 passed, 2 reused"), "{ran}");
}
