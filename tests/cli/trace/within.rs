//! Reading only some ranges of a trace.

use serde_json::{Value, json};

use super::{assert_within, causes, model::*};
use crate::support::*;

const MICROSECOND: f64 = 1e-6;
const STEP: f64 = (COMPUTE + 1000.0) * MICROSECOND;

/// A benchmark on two ranks, which rest before each of eight steps. Rank 1 also stalls in the second.
fn benchmark() -> Job {
    let mut late =
        Vec::from_iter(itertools::iproduct!(0..2, 1..8).map(|(rank, step)| (rank, step, 50_000.0)));
    late.push((1, 1, 40_000.0));
    Job { replicas: 2, steps: 8, late, skew: 2500.0, range: "step ", ..Job::default() }
}

/// `trace` on a job with more ranges, each with its name and the first and last step that it holds.
fn with_ranges(job: &Job, ranges: &[(&str, usize, usize)], flags: &str) -> Launch {
    let mut launch = tpbench(&format!("trace . {flags}"));
    for (rank, mut trace) in job.traces().into_iter().enumerate() {
        let events = trace["traceEvents"].as_array_mut().unwrap();
        let steps: Vec<Value> =
            events.iter().filter(|event| event["cat"] == "user_annotation").cloned().collect();
        for &(name, first, last) in ranges {
            let start = number(&steps[first]["ts"]) - 1.0;
            // The host is done long before the GPU.
            let dur = number(&steps[last]["ts"]) + 200.0 - start;
            events.push(json!({"cat": "user_annotation", "name": name, "ts": start, "dur": dur}));
        }
        launch = launch.file(&format!("{rank}.json"), &trace.to_string());
    }
    launch
}

fn step_names(report: &Value) -> Vec<&str> {
    list(&report["trace"]["steps"]).iter().map(|step| text(&step["name"])).collect()
}

#[test]
fn only_the_measured_steps_count_and_not_the_rests_between_them() {
    let whole = benchmark().report();
    assert_eq!(causes(&whole), [("late_rank", vec![1])]);
    assert!(number(&whole["trace"]["pop"]["orchestration"]) < 0.4 && whole["trace"]["within"].is_null());

    let measured = [("measured", 3, 3), ("measured", 5, 5), ("measured", 6, 6)];
    let report = with_ranges(&benchmark(), &measured, "--format json").exits(0).json();
    let trace = &report["trace"];
    assert_eq!(step_names(&report), ["step 3", "step 5", "step 6"]);
    assert_eq!((causes(&report), text(&report["findings"][0]["code"])), (vec![], "compute_bound"));
    assert_within(&trace["seconds"], 3.0 * STEP, 0.01);
    assert_within(&trace["steps"][1]["seconds"], STEP, 0.02);
    assert_within(&trace["pop"]["orchestration"], 1.0, 0.002);
    assert_within(&trace["pop"]["parallel"], COMPUTE * MICROSECOND / STEP, 0.01);
    assert_eq!(trace["gemms"][0]["calls"], 2 * 3 * LAYERS);
    assert!(number(&trace["timelines"][0]["spans"][0]["start"]) < 0.01 * STEP, "{}", trace["timelines"][0]);
    assert!(with_ranges(&benchmark(), &measured, "").exits(0).stdout.contains("within 'measured'"));
}

#[test]
fn a_wait_inside_the_named_ranges_still_counts() {
    let job = Job { steps: 8, late: vec![(2, 1, 90_000.0), (3, 5, 9000.0)], ..Job::default() };
    let ranges = [("warm-up", 0, 1), ("epoch 1", 2, 7)];
    let report = with_ranges(&job, &ranges, "--format json --within epoch").exits(0).json();
    assert_eq!((step_names(&report).len(), causes(&report)), (6, vec![("late_rank", vec![3])]));
    assert_within(&report["trace"]["seconds"], 6.0 * STEP + 0.009, 0.01);
    with_ranges(&job, &ranges, "--within eval")
        .exits(2)
        .says_once(&["--within matches no range", "'epoch 1'"]);
}

#[test]
fn one_case_of_a_benchmark_is_chosen_by_its_range() {
    let ranges =
        [("case a", 0, 3), ("measured", 3, 3), ("case b", 4, 7), ("measured", 5, 5), ("measured", 7, 7)];
    let report = with_ranges(&benchmark(), &ranges, "--format json --within case*b").exits(0).json();
    assert_eq!(step_names(&report), ["step 5", "step 7"]);
    assert_within(&report["trace"]["seconds"], 2.0 * STEP, 0.01);
}
