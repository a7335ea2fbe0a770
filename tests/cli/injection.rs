//! Every benchmark's check fails on a zeroed tile, a NaN, swapped chunks, a dropped rank and a stale buffer.

use itertools::Itertools;
use serde_json::Value;

use crate::support::*;

pub const FAULTS: [&str; 5] = ["corrupt", "nan", "swap", "drop", "stale"];

/// The collectives in which every rank's result depends on the first rank.
pub const TO_ALL: &str = "all-reduce,all-gather,reduce-scatter,all-to-all,broadcast";

const LAYER: &str = "--layer column --tokens 24 --hidden 40 --ffn 100";

/// Runs a drill in which every case must fail, on the ranks that `wrong` gives for it. Gives the results.
pub fn drill(launch: Launch, inject: &str, wrong: impl Fn(&Value) -> Vec<usize>) -> Vec<Value> {
    let ran = launch.args(["--inject", inject]).exits(1);
    let report = ran.report();
    assert!(report["run"]["outcome"] == "failed" && report["run"]["complete"] == true, "{ran}");
    assert!(ran.stdout.contains("FAILED") && ran.stdout.contains("drill"), "{ran}");
    assert!(list(&report["scaling"]).is_empty(), "a wrong result is no scaling point: {ran}");
    let results = list(&report["results"]);
    assert!(!results.is_empty(), "{ran}");
    for result in results {
        let (case, wrong) = (text(&result["case"]), wrong(result));
        assert!(result["status"] == "failed" && has_label(result, "drill"), "{inject}: {result:#}");
        assert_eq!(counts(&result["check"]["failed_ranks"]), wrong, "{inject}: {result:#}");
        let finding = list(&report["findings"])
            .iter()
            .find(|finding| finding["code"] == "wrong_result" && text(&finding["message"]).contains(case))
            .unwrap_or_else(|| panic!("no finding names {case}: {ran}"));
        // Where other cases show which rank spoiled a group's result, that rank alone is blamed.
        let culprit = vec![inject.split_once(':').unwrap().1.parse().unwrap()];
        assert!([wrong, culprit].contains(&counts(&finding["ranks"])), "{finding:#}");
    }
    results.to_vec()
}

/// A damaged result is wrong on its own rank, and a dropped rank spoils its whole group.
pub fn wrong_in_layer(fault: &str, rank: usize, result: &Value) -> Vec<usize> {
    let width = if fault == "drop" { count(&result["rank_count"]) } else { 1 };
    (rank / width * width..).take(width).collect()
}

fn values_of<'a>(results: &'a [Value], parameter: &str) -> Vec<&'a str> {
    results.iter().map(|result| text(&result["params"][parameter])).unique().collect()
}

#[test]
fn gemm_fails_in_every_type_and_layout() {
    for fault in FAULTS {
        let launch = quick_cpu("gemm --shape 70x90x50 --dtype fp32,fp64 --layout nt,nn,tn").on_ranks(2);
        let results = drill(launch, &format!("{fault}:1"), |_| vec![1]);
        assert_eq!(values_of(&results, "dtype"), ["fp32", "fp64"]);
        assert_eq!(values_of(&results, "layout"), ["nt", "nn", "tn"]);
    }
}

#[test]
fn every_stream_kernel_fails() {
    for fault in FAULTS {
        let launch = quick_cpu("stream --test copy,scale,add,triad,dot --bytes 1M --dtype fp32,fp64");
        let results = drill(launch.on_ranks(2), &format!("{fault}:1"), |_| vec![1]);
        assert_eq!(values_of(&results, "test"), ["copy", "scale", "add", "triad", "dot"]);
    }
}

/// Rank 0 sends and rank 1 receives, so a fault of either shows on rank 1.
#[test]
fn every_p2p_test_fails() {
    for inject in ["corrupt:1", "nan:1", "swap:1", "stale:1", "drop:0"] {
        let launch = quick_cpu("p2p --test bw,bibw,latency,mbw-mr --bytes 8,64K").on_ranks(2);
        assert_eq!(
            values_of(&drill(launch, inject, |_| vec![1]), "test"),
            ["bw", "bibw", "latency", "mbw-mr"]
        );
    }
}

#[test]
fn the_way_back_is_checked_too() {
    for inject in ["corrupt:0", "drop:1"] {
        drill(quick_cpu("p2p --test latency,bibw --bytes 8").on_ranks(2), inject, |_| vec![0]);
    }
}

#[test]
fn a_fault_in_any_round_of_pairs_fails() {
    drill(quick_cpu("p2p --test bw --bytes 1K --pairs all").on_ranks(4), "drop:1", |_| vec![2, 3]);
}

/// A damaged result is wrong on its own rank. A dropped rank spoils all that it sends to.
pub fn wrong_in_collective(fault: &str, rank: usize, result: &Value) -> Vec<usize> {
    let only_receives = result["params"]["op"] == "broadcast" && rank > 0;
    if only_receives { vec![rank] } else { wrong_in_layer(fault, rank, result) }
}

#[test]
fn every_collective_fails_at_every_size() {
    // MPI broadcasts in place, so nothing is written on its root that could be stale.
    for (fault, rank) in
        FAULTS.into_iter().cartesian_product([0, 2]).filter(|&injected| injected != ("stale", 0))
    {
        let launch = quick_cpu(&format!("collective --bytes 8,100K --dtype fp32 --op {TO_ALL}")).on_ranks(3);
        let results =
            drill(launch, &format!("{fault}:{rank}"), |result| wrong_in_collective(fault, rank, result));
        assert_eq!((values_of(&results, "op").len(), results.len()), (5, 10));
    }
}

/// Only a receiver can see that something is wrong, so its senders are accused with it.
#[test]
fn reduce_and_send_recv_fail_on_the_receiver() {
    for (op, sender, receiver, accused) in [("reduce", 2, 0, vec![0, 1, 2]), ("send-recv", 1, 2, vec![1, 2])]
    {
        for fault in FAULTS {
            let rank = if fault == "drop" { sender } else { receiver };
            let launch = quick_cpu(&format!("collective --op {op} --bytes 8,100K --inject {fault}:{rank}"));
            let report = launch.on_ranks(3).exits(1).report();
            let wrong =
                list(&report["results"]).iter().map(|result| counts(&result["check"]["failed_ranks"]));
            assert_eq!(wrong.collect_vec(), [[receiver]; 2], "{op} {fault}");
            assert_eq!(counts(&report["findings"][0]["ranks"]), accused, "{op} {fault}");
        }
    }
}

#[test]
fn the_layer_fails() {
    for fault in FAULTS {
        let launch = quick_cpu(&format!("tp {LAYER}")).on_ranks(3);
        drill(launch, &format!("{fault}:2"), |result| wrong_in_layer(fault, 2, result));
    }
}

#[test]
fn every_scaling_point_fails_in_the_faulty_group_alone() {
    for fault in FAULTS {
        let launch = quick_cpu(&format!("scale {LAYER} --mode strong,weak --ranks 1,2,4")).on_ranks(4);
        let results = drill(launch, &format!("{fault}:2"), |result| wrong_in_layer(fault, 2, result));
        assert_eq!(results.len(), 6);
    }
}

/// The samples after the damaged one are right again, so a check of the last alone would pass.
#[test]
fn a_burn_catches_a_fault_in_one_sample_and_says_when() {
    let results = drill(
        tpbench("burn --device cpu --quick --size 64 --iterations 6 --warmup 0"),
        "transient:0",
        |_| vec![0],
    );
    let right =
        list(&results[0]["burn"][0]["series"]).iter().map(|moment| moment["right"] == true).collect_vec();
    assert_eq!(right, [true, false, true, true, true, true]);
}

#[test]
fn a_lone_process_fails_too() {
    drill(quick_cpu("gemm --size 64"), "nan:0", |_| vec![0]);
}

#[test]
fn a_slow_rank_is_labelled_but_right() {
    let report = quick_cpu(&format!("tp {LAYER} --inject slow:1")).on_ranks(2).exits(0).report();
    for result in results_of(&report, "tp") {
        assert!(result["status"] == "passed" && has_label(result, "drill"), "{result:#}");
    }
}
