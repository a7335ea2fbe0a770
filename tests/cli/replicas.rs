//! Data-parallel replicas: `scale --tp`, its check and its figures, and what `predict` and `plan` make of it.

use itertools::Itertools;
use serde_json::Value;

use crate::{injection::drill, models::tiny_llama, overlap::check_pop, support::*};

/// Five sequences, in sizes that no number of ranks divides.
const BLOCK: &str = "--tokens 15 --seq-len 3 --hidden 19 --ffn 23 --heads 4 --kv-heads 2 --head-dim 4";
const COLUMN: &str = "--layer column --tokens 48 --hidden 64 --ffn 256";

fn points(report: &Value) -> impl Iterator<Item = &Value> {
    list(&report["scaling"]).iter().flat_map(|series| list(&series["points"]))
}

/// There is a point for each of `ranks`, made of replicas of width `tp`, with its exposed communication in two parts.
#[track_caller]
pub fn check_replicas(report: &Value, tp: usize, ranks: &[usize]) {
    assert_eq!(points(report).map(|point| count(&point["rank_count"])).collect_vec(), ranks, "{report:#}");
    for point in points(report) {
        let replicas = count(&point["rank_count"]).div_ceil(tp);
        assert_eq!(point["replicas"], replicas, "{point:#}");
        assert_eq!(point.get("gradient_bus_bytes_per_second").is_some(), replicas > 1, "{point:#}");
        let [tensor, data, all] = ["tensor_parallel", "data_parallel", "communication"]
            .map(|part| number(&point[format!("exposed_{part}_seconds")]));
        assert!((tensor + data - all).abs() < 1e-9 && (replicas > 1 || data == 0.0), "{point:#}");
    }
}

#[test]
fn the_block_is_right_in_replicas_on_two_to_eight_ranks() {
    let scale = |flags: &str, ranks| {
        quick_cpu(&format!("scale {BLOCK} --sequence-parallel --warmup 0 {flags}")).on_ranks(ranks).passes()
    };
    let report = scale("--tp 1 --mode strong --ranks 2,3,5 --overlap best", 5);
    check_replicas(&report, 1, &[2, 3, 5]);
    points(&report).for_each(|point| check_pop(point, "cpu"));
    check_replicas(&scale("--tp 2 --mode weak --overlap chunked", 8), 2, &[2, 4, 8]);
    // Each pair of a replica then shares a KV head.
    check_replicas(&scale("--tp 4 --mode strong --ranks 8 --dtype fp32,fp8", 8), 4, &[8, 8]);
}

#[test]
fn a_replica_that_contributes_nothing_fails_the_others() {
    for layer in [BLOCK, COLUMN] {
        let launch = quick_cpu(&format!("scale {layer} --tp 1 --ranks 3 --mode strong"));
        drill(launch.on_ranks(3), "drop:1", |_| vec![0, 1, 2]);
    }
}

#[test]
fn strong_scaling_divides_the_batch_and_weak_scaling_keeps_each_replicas() {
    let ran = quick_cpu(&format!("scale {COLUMN} --tp 2 --overlap none")).on_ranks(4).exits(0);
    let report = ran.passed_report();
    check_replicas(&report, 2, &[2, 4, 2, 4]);
    let results = results_of(&report, "scale");
    assert_eq!(
        results.iter().map(|result| count(&result["params"]["tokens"])).collect_vec(),
        [48, 48, 48, 96]
    );
    assert_eq!(results[3]["case"], "scale/cpu/weak/column/best/fp32/96x64x256/burst/none/mpi/ranks4/tp2");

    let [base, strong, _, weak] = points(&report).collect_vec()[..] else { unreachable!() };
    // A rank's shard of dW, and one row for the roll call.
    let bytes = (128 + 1) * 64 * 4;
    for (point, result, tokens) in [(strong, results[1], 24), (weak, results[3], 48)] {
        assert_scripted(&result["metrics"]["compute_seconds"], 3.0 * scripted_seconds(2 * tokens * 64 * 128));
        assert_scripted(&point["exposed_data_parallel_seconds"], scripted_seconds(bytes));
        assert_scripted(&point["gradient_bus_bytes_per_second"], bytes as f64 / scripted_seconds(bytes));
        assert_close(
            &point["efficiency"],
            tokens as f64 / 48.0 * number(&base["seconds"]) / number(&point["seconds"]),
        );
        assert_close(&point["tokens_per_second"], tokens as f64 / 2.0 / number(&point["seconds"]));
    }
    assert_scripted(&weak["exposed_tensor_parallel_seconds"], number(&base["exposed_communication_seconds"]));
    assert!(
        ran.stdout.contains("48x64x256 per replica of width 2") && ran.stdout.contains("data-parallel"),
        "{ran}"
    );
}

/// Two nodes, whose only measured link between them is that of the replicas' all-reduce.
#[test]
fn predict_and_plan_take_the_network_from_measured_replicas() {
    let series = "--layer column --tokens 64 --hidden 256 --ffn 256 --tp 2 --mode weak --overlap none";
    let mut report = quick_cpu(&format!("scale {series}")).on_ranks(4).passes();
    for (index, rank) in report["ranks"].as_array_mut().unwrap().iter_mut().enumerate() {
        rank["host"] = format!("n{}", index / 2).into();
        rank["local_rank"] = (index % 2).into();
    }
    let predict = format!("predict {series} --format json");
    let predicted = with_files(&predict, std::slice::from_ref(&report)).exits(0).json();
    check_replicas(&predicted, 2, &[2, 4, 8, 16, 32, 64, 128]);
    let exposed =
        |report| points(report).map(|point| number(&point["exposed_data_parallel_seconds"])).collect_vec();
    assert!(exposed(&predicted).is_sorted_by(|fewer, more| fewer < more), "{predicted:#}");
    assert_scripted(&exposed(&predicted)[1].into(), exposed(&report)[1]);

    let plan = |report: &Value| {
        let job = "--gpus 4 --tp 2 --pp 1 --cp 1 --zero 0 --global-batch 2 --seq-len 8 --gpu-memory 1G";
        with_files(&format!("plan --model tiny.json {job} --format json"), std::slice::from_ref(report))
            .file("tiny.json", &tiny_llama().to_string())
    };
    let data_parallel =
        |report: &Value| number(&plan(report).exits(0).json()["layouts"][0]["parts"]["data_parallel"]);
    let as_measured = data_parallel(&report);
    let step = report["results"][1]["timeline"][0]["overlapped"].as_array_mut().unwrap();
    let all_reduce = step.iter_mut().find(|interval| interval["across_replicas"] == true).unwrap();
    all_reduce["end"] = (number(&all_reduce["end"]) + 1e-2).into();
    assert!(data_parallel(&report) > 10.0 * as_measured);
    report["results"].as_array_mut().unwrap().pop();
    plan(&report).exits(2).says_once(&["no inter-node bandwidth"]);
}

#[test]
fn what_cannot_be_divided_into_replicas_is_refused_with_a_remedy() {
    quick_cpu("scale --tp 2").exits(2).says_once(&["--tp 2 is more than the 1", "srun -n2"]);
    quick_cpu("scale --tp 4 --ranks 6 --dry-run=8").exits(2).says_once(&["--ranks 6", "a multiple of 4"]);
    let launch = quick_cpu("scale --tp 1 --mode strong --tokens 3 --seq-len 3 --hidden 8 --ffn 8");
    let report = launch.on_ranks(2).may_skip("2 replicas a whole sequence: use at least --tokens 6").passes();
    assert_eq!(report["results"][1]["status"], "skipped");
    // A batch that no flag sets grows instead.
    let listed = quick_cpu("scale --tp 2 --mode strong --layer block --dry-run=8").exits(0);
    assert_eq!(listed.stdout.matches("/512x256x512/s128-").count(), 3, "{listed}");
}

#[test]
fn the_suite_has_the_block_on_the_whole_job_in_steps_of_four_times() {
    let sizes = |job: &str, tp: &str| {
        let listed = quick_cpu(&format!("--only scale --dry-run={job}")).exits(0).stdout;
        let names = listed.split_whitespace().filter_map(|name| name.strip_suffix(tp)?.rsplit_once("/ranks"));
        names.map(|(_, ranks)| ranks.parse::<usize>().unwrap()).collect_vec()
    };
    assert_eq!(sizes("2688x4", "/tp4"), [4, 16, 64, 256, 1024, 4096, 10752]);
    // The block's four heads cannot be divided among six ranks.
    assert_eq!(sizes("5x6", "/tp2"), [6, 24, 30]);
    assert!(sizes("1x4", "/tp4").is_empty());
}
