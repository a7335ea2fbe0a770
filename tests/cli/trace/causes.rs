//! Each planted cause is found with its cost, and nobody else is named.

use serde_json::json;

use super::{assert_within, causes, finding, model::*};
use crate::support::*;

const MICROSECOND: f64 = 1e-6;

/// The job on 2 to 8 replicas, with and without details in its traces, and with clocks that agree or differ.
fn variants(job: &Job) -> impl Iterator<Item = Job> {
    let variants = [(2, true, 0.0), (3, false, 0.0), (4, true, -7e6), (8, false, 2500.0)];
    (1..).zip(variants).map(|(seed, (replicas, details, skew))| Job {
        seed,
        replicas,
        details,
        skew,
        ..job.clone()
    })
}

#[test]
fn a_healthy_job_names_nobody_and_has_its_known_times() {
    for job in variants(&Job::default()) {
        let report = job.report();
        let trace = &report["trace"];
        assert_eq!(list(&report["findings"]).len(), 1, "{}", report["findings"]);
        assert_eq!(finding(&report, "compute_bound")["figures"]["kernel"], "nvjet_gemm");
        assert_eq!(list(&trace["steps"]).len(), job.steps);
        assert_within(&trace["seconds"], job.steps as f64 * (COMPUTE + job.transfer) * MICROSECOND, 0.02);
        assert_within(&trace["ranks"][1]["compute_seconds"], job.steps as f64 * COMPUTE * MICROSECOND, 0.01);
        assert!(
            (number(&trace["ranks"][1]["clock_offset_seconds"]) - job.skew * MICROSECOND).abs() < MICROSECOND
        );
        assert_eq!(counts(&trace["collectives"][0]["ranks"]), Vec::from_iter(0..job.replicas));
        assert_within(
            &trace["collectives"][0]["transfer_seconds"],
            job.steps as f64 * job.transfer * MICROSECOND,
            1e-3,
        );
    }
}

#[test]
fn a_slow_gpu_is_named_with_its_cost() {
    for (job, slowdown) in variants(&Job::default()).zip([1.15, 1.3, 2.0, 1.2]) {
        let rank = job.replicas - 1;
        let report = Job { slow: vec![(rank, slowdown)], ..job }.report();
        assert_eq!(causes(&report), [("slow_rank", vec![rank])]);
        let figures = &finding(&report, "slow_rank")["figures"];
        assert_within(&figures["slowdown"], slowdown, 0.03);
        assert_within(&figures["cost_seconds"], (slowdown - 1.0) * COMPUTE * MICROSECOND, 0.15);
    }
    let throttled = Job { slow: vec![(1, 1.25)], low_clock: true, ..Job::default() };
    assert_eq!(causes(&throttled.report()), [("slow_rank", vec![1])]);
    let half = Job { slow: vec![(0, 1.4), (3, 1.3)], ..Job::default() };
    assert_eq!(causes(&half.report()), [("slow_rank", vec![0, 3])]);
}

#[test]
fn a_host_that_is_late_in_one_step_is_named_with_that_step() {
    for job in variants(&Job { late: vec![(1, 3, 8000.0)], ..Job::default() }) {
        let report = job.report();
        assert_eq!(causes(&report), [("late_rank", vec![1])]);
        let figures = &finding(&report, "late_rank")["figures"];
        assert_eq!((&figures["worst_step"], &figures["late_steps"]), (&json!("ProfilerStep#3"), &json!(1)));
        assert_within(&figures["worst_seconds"], 8000.0 * MICROSECOND, 0.05);
        assert_eq!(report["trace"]["timelines"][0]["step"], "ProfilerStep#3");
        assert_eq!(report["trace"]["timelines"][0]["rank"], 1);
    }
}

#[test]
fn a_small_delay_counts_only_if_it_repeats() {
    let late_in = |steps: std::ops::Range<usize>| Job {
        late: steps.map(|step| (2, step, 1500.0)).collect(),
        ..Job::default()
    };
    assert_eq!(causes(&late_in(1..2).report()), []);
    assert_eq!(causes(&late_in(1..5).report()), [("late_rank", vec![2])]);
}

#[test]
fn hosts_that_are_all_late_bound_the_step_and_none_is_named() {
    let late = itertools::iproduct!(0..4, 1..5).map(|(rank, step)| (rank, step, 30_000.0)).collect();
    for job in [Job { late, ..Job::default() }, Job { launch: 2500.0, ..Job::default() }] {
        let report = job.report();
        assert_eq!((causes(&report), text(&report["findings"][0]["code"])), (vec![], "launch_bound"));
    }
}

#[test]
fn different_work_accuses_no_gpu() {
    for job in variants(&Job::default()) {
        let packed = Job { packed: true, ..job.clone() }.report();
        assert_eq!(causes(&packed), [("uneven_work", vec![])]);
        assert_eq!(finding(&packed, "uneven_work")["figures"]["kernel"], "flash_fwd_kernel");
        let attention =
            list(&packed["trace"]["kernels"]).iter().find(|kernel| kernel["name"] == "flash_fwd_kernel");
        assert_within(&attention.unwrap()["load_balance"], (1.0 + 3.0 / job.replicas as f64) / 4.0, 0.03);
        assert_eq!(causes(&Job { larger_batch: Some(1), ..job }.report()), [("uneven_work", vec![])]);
    }
}

#[test]
fn causes_that_come_together_are_told_apart() {
    let job = Job {
        replicas: 8,
        packed: true,
        slow: vec![(6, 2.2)],
        late: vec![(7, 2, 60_000.0)],
        ..Job::default()
    };
    let report = job.report();
    let mut found = causes(&report);
    found.sort();
    assert_eq!(found, [("late_rank", vec![7]), ("slow_rank", vec![6]), ("uneven_work", vec![])]);
}

#[test]
fn pipeline_stages_are_compared_only_in_what_they_share() {
    for job in variants(&Job { stages: 3, ..Job::default() }) {
        // The last stage also has the model's head.
        assert_eq!(causes(&job.report()), [("uneven_work", vec![])]);
        for rank in [0, 3 * job.replicas - 1] {
            let report = Job { slow: vec![(rank, 1.4)], ..job.clone() }.report();
            let mut named = causes(&report);
            named.retain(|(_, ranks)| !ranks.is_empty());
            assert_eq!(named, [("slow_rank", vec![rank])]);
        }
    }
}

#[test]
fn missing_ranks_are_stated_and_those_that_waited_for_them_are_not_named() {
    let job = Job { replicas: 8, slow: vec![(5, 2.0)], ..Job::default() };
    let without = job.launch("trace 0.json 1.json 7.json --format json").exits(0).json();
    assert_eq!(causes(&without), []);
    assert!(text(&finding(&without, "missing_ranks")["message"]).starts_with("only 3 of 8 ranks"));
    let with = job.launch("trace 5.json 1.json --output saved.json").exits(0);
    let saved = tpbench("report --format json").args([with.folder().join("saved.json")]).exits(0).json();
    assert_eq!(causes(&saved), [("slow_rank", vec![5])]);
}

#[test]
fn exposed_collectives_are_named_by_their_group_with_their_bus_bandwidth() {
    let report = Job { transfer: 30_000.0, ..Job::default() }.report();
    assert_eq!(report["findings"][0]["figures"]["most"], "all-reduce in dp (4 ranks)");
    let bus = 1.5 * 2.0 * GRADIENTS as f64 / 0.03;
    assert_within(&report["trace"]["collectives"][0]["bus_bytes_per_second"], bus, 1e-3);
}

#[test]
fn other_names_of_steps_and_of_communication_can_be_given() {
    let job = Job {
        all_reduce_name: "ep::combine<8>(int)",
        range: "batch ",
        slow: vec![(2, 1.5)],
        ..Job::default()
    };
    let report = job.launch("trace . --format json --communication ep::*<8> --step atch").exits(0).json();
    assert_eq!(causes(&report), [("slow_rank", vec![2])]);
    assert_eq!(
        (text(&report["trace"]["collectives"][0]["op"]), text(&report["trace"]["steps"][4]["name"])),
        ("combine<8>(int)", "batch 4")
    );
    assert_eq!(list(&job.report()["trace"]["steps"]).len(), job.steps);
    job.launch("trace . --step iteration").exits(2).says_once(&["--step matches no range", "'batch 0'"]);
}

/// Rank 0's kernels take 1.3 times as long in the half of the steps in which a collective runs beside them.
#[test]
fn a_kernel_that_is_slower_beside_communication_is_no_slow_gpu() {
    let mut traces = Job { replicas: 2, steps: 6, ..Job::default() }.traces();
    let slower = Job { replicas: 2, steps: 6, slow: vec![(0, 1.3)], ..Job::default() }.traces();
    let early = |event: &&serde_json::Value| number(&event["ts"]) < 1e9 + 3.0 * (COMPUTE + 1000.0);
    let mut events = Vec::from_iter(list(&traces[0]["traceEvents"]).iter().filter(early).cloned());
    let middle = list(&slower[0]["traceEvents"]).len() / 2;
    events.truncate(middle);
    events.extend_from_slice(&list(&slower[0]["traceEvents"])[middle..]);
    let from = number(&slower[0]["traceEvents"][middle]["ts"]);
    events.push(json!({"cat": "kernel", "name": "nccl_wait", "ts": from, "dur": 1e6, "args": {"device": 0, "stream": 9}}));
    traces[0]["traceEvents"] = json!(events);
    let launch = tpbench("trace . --format json")
        .file("0.json", &traces[0].to_string())
        .file("1.json", &traces[1].to_string());
    let report = launch.exits(0).json();
    assert!(causes(&report).iter().all(|(code, _)| *code != "slow_rank"), "{}", report["findings"]);
    assert_within(&report["trace"]["kernels"][0]["slowdown_beside_communication"], 1.3, 0.03);
}
