//! The suite on the CPU, alone and under mpirun: its report and its summary.

use itertools::Itertools;
use serde_json::Value;

use crate::{overlap::check_pop, support::*};

/// Benchmarks that the suite always has.
pub const BENCHMARKS: [&str; 6] = ["gemm", "stream", "p2p", "collective", "tp", "scale"];

#[track_caller]
fn assert_keys(object: &Value, keys: &str) {
    for key in keys.split_whitespace() {
        assert!(object.pointer(&format!("/{key}")).is_some(), "no {key} in {object:#}");
    }
}

/// NaN and infinity would be written as null.
fn holds_null(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(holds_null),
        Value::Object(fields) => fields.values().any(holds_null),
        other => other.is_null(),
    }
}

fn check_run_and_ranks(report: &Value, ranks: usize, device: &str) {
    assert_eq!(report["schema"], 1);
    assert_keys(report, "run ranks results scaling findings");
    assert_keys(&report["run"], "id started complete outcome command version tags libraries/mpi environment");
    assert!(text(&report["run"]["started"]).parse::<jiff::Timestamp>().is_ok());
    assert_eq!(report["run"]["command"][0], "tpbench");
    assert!(!holds_null(report), "{report:#}");
    assert_eq!(list(&report["ranks"]).len(), ranks);
    for (index, rank) in list(&report["ranks"]).iter().enumerate() {
        assert_keys(rank, "host cpus numa device/name");
        assert!(rank["rank"] == index && rank["local_rank"] == index, "{rank:#}");
        assert_eq!(rank["device"]["kind"], device);
    }
}

fn check_result(result: &Value, ranks: usize) {
    assert_keys(result, "case benchmark device params resolved rank_count members status labels metrics");
    let prefix = format!("{}/{}/", text(&result["benchmark"]), text(&result["device"]));
    assert!(text(&result["case"]).starts_with(&prefix), "{result:#}");
    if result["status"] == "skipped" {
        assert!(!text(&result["reason"]).is_empty() && result.get("seconds").is_none(), "{result:#}");
        return;
    }
    assert_eq!(result["status"], "passed", "{result:#}");
    assert!(number(&result["check"]["error"]) <= number(&result["check"]["limit"]), "{result:#}");
    let [min, median, mean, p95] =
        ["min", "median", "mean", "p95"].map(|key| number(&result["seconds"][key]));
    assert!(0.0 < min && min <= median && median <= p95 && mean > 0.0, "{result:#}");
    assert!(count(&result["seconds"]["samples"]) > 0, "{result:#}");
    let members = ids(text(&result["members"]));
    assert!(members.iter().all(|&member| member < ranks), "{result:#}");
    assert_eq!(list(&result["per_rank"]["seconds"]).len(), members.len(), "{result:#}");
}

/// Every series has these widths, and its figures follow from the results that it names.
fn check_scaling(report: &Value, widths: &[usize]) {
    let (series, results) = (list(&report["scaling"]), results_of(report, "scale"));
    let modes = series.iter().map(|series| text(&series["mode"])).sorted().dedup().collect_vec();
    assert_eq!(modes, ["strong", "weak"]);
    let blocks = series.iter().filter(|series| series["params"]["layer"] == "block");
    assert_eq!(blocks.map(|series| text(&series["mode"])).collect_vec(), ["strong"]);
    for series in series {
        let divides = |width: &usize| {
            series["params"].get("heads").is_none_or(|heads| count(heads).is_multiple_of(*width))
        };
        let widths = &widths.iter().copied().filter(divides).collect_vec()[..];
        let points = list(&series["points"]);
        assert_eq!(points.iter().map(|point| count(&point["rank_count"])).collect_vec(), widths);
        for (point, &width) in points.iter().zip(widths) {
            let result = results.iter().find(|result| result["case"] == point["case"]).unwrap();
            let work = if series["mode"] == "weak" { width } else { 1 };
            assert_eq!(count(&result["params"]["ffn"]), work * count(&series["params"]["ffn"]));
            // Every whole group of this width runs.
            assert_eq!(ids(text(&result["members"])).len(), list(&report["ranks"]).len() / width * width);
            assert_eq!(point["seconds"], result["seconds"]["median"]);
            let speedup = work as f64 * number(&points[0]["seconds"]) / number(&point["seconds"]);
            assert_close(&point["speedup"], speedup);
            assert_close(&point["efficiency"], speedup / width as f64);
            let [communication, compute] =
                ["communication_seconds", "compute_seconds"].map(|key| number(&result["metrics"][key]));
            check_pop(point, text(&series["device"]));
            assert_keys(point, "pop/host/global");
            assert_eq!(communication > 0.0, width > 1, "{result:#}");
            assert_close(&point["communication_to_compute"], communication / compute);
        }
    }
}

/// Checks a run of the whole suite on up to 4 ranks of one host, and gives its report.
pub fn check_suite(ran: &Ran, ranks: usize, device: &str) -> Value {
    let report = ran.passed_report();
    check_run_and_ranks(&report, ranks, device);
    let results = list(&report["results"]);
    assert!(results.iter().map(|result| text(&result["case"])).all_unique(), "{ran}");
    results.iter().for_each(|result| check_result(result, ranks));
    for benchmark in BENCHMARKS {
        let passed = results_of(&report, benchmark).iter().any(|result| result["status"] == "passed");
        assert_eq!(passed, !["p2p", "collective"].contains(&benchmark) || ranks > 1, "{benchmark}: {ran}");
    }
    let widths = [1, 2, 4].into_iter().filter(|&width| width < ranks).chain([ranks]).collect_vec();
    check_scaling(&report, &widths);
    report
}

/// The summary is printed once, quotes the block, and fits a screen.
pub fn check_summary(ran: &Ran) {
    assert_eq!(ran.stdout.matches("PASSED").count(), 1, "{ran}");
    assert!(ran.stdout.lines().any(|line| line.starts_with("scale ") && line.contains("block")), "{ran}");
    assert!(ran.stdout.lines().count() <= 55, "the summary is too long: {ran}");
    assert!(ran.stdout.lines().all(|line| line.chars().count() <= 120), "the summary is too wide: {ran}");
}

fn passes_on(launch: Launch, ranks: usize) {
    let ran = launch.exits(0);
    check_suite(&ran, ranks, "cpu");
    check_summary(&ran);
}

#[test]
fn passes_without_a_launcher() {
    passes_on(quick_cpu(""), 1);
}

#[test]
fn passes_on_one_rank() {
    passes_on(quick_cpu("").on_ranks(1), 1);
}

#[test]
fn passes_on_two_ranks() {
    passes_on(quick_cpu("run").on_ranks(2), 2);
}

#[test]
fn passes_on_three_ranks() {
    passes_on(quick_cpu("").on_ranks(3), 3);
}

#[test]
fn passes_on_four_ranks() {
    passes_on(quick_cpu("").on_ranks(4), 4);
}

#[test]
fn json_output_is_the_saved_report_and_nothing_else() {
    let ran = quick_cpu("--format json -vv").on_ranks(2).exits(0);
    assert_eq!(ran.json(), check_suite(&ran, 2, "cpu"));
}

#[test]
fn rates_are_the_work_over_the_median_time() {
    let cases = [
        ("gemm --shape 30x50x70 --dtype fp32", "flops_per_second", 2 * 30 * 50 * 70),
        ("stream --test copy --bytes 64K", "bytes_per_second", 2 * 65536),
        ("stream --test triad --bytes 64K", "bytes_per_second", 3 * 65536),
        ("p2p --test bw --bytes 1K", "bytes_per_second", 1024),
        // Three GEMMs, on each of two ranks, and the padding of an odd ffn is not work.
        ("tp --layer column --tokens 8 --hidden 16 --ffn 33", "flops_per_second", 3 * 2 * 8 * 16 * 33 / 2),
    ];
    for (arguments, rate, work) in cases {
        let result = &quick_cpu(arguments).on_ranks(2).passes()["results"][0];
        assert_close(&result["metrics"][rate], f64::from(work) / number(&result["seconds"]["median"]));
    }
}
