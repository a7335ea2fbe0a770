//! `predict --op`, on machines that the tests make up.

use itertools::{Itertools, iproduct};
use serde_json::{Value, json};

use crate::support::*;

const MIB: usize = 1 << 20;

struct Measured {
    op: &'static str,
    ranks: usize,
    bytes: usize,
    seconds: f64,
}

/// An all-reduce of 256 MiB at a bus bandwidth of `rate`.
fn all_reduce(ranks: usize, rate: f64) -> Measured {
    let bytes = 256 * MIB;
    let seconds = 2.0 * (ranks - 1) as f64 / ranks as f64 * bytes as f64 / rate;
    Measured { op: "all-reduce", ranks, bytes, seconds }
}

/// A report of `nodes` nodes of four GPUs with these collectives.
fn machine(nodes: usize, measured: impl IntoIterator<Item = Measured>) -> Value {
    let mut report = real_report();
    let rank = |index: usize| {
        let mut rank = report["ranks"][0].clone();
        rank["rank"] = index.into();
        rank["local_rank"] = (index % 4).into();
        rank["host"] = format!("n{}", index / 4).into();
        rank
    };
    report["ranks"] = (0..4 * nodes).map(rank).collect();
    let result = |Measured { op, ranks, bytes, seconds }| {
        json!({
            "case": format!("collective/cuda/{op}/nccl/fp32/{bytes}/ranks{ranks}"),
            "benchmark": "collective", "device": "cuda", "status": "passed", "labels": [],
            "params": {"op": op, "comm": "nccl", "dtype": "fp32", "bytes": bytes},
            "resolved": {}, "rank_count": ranks, "members": format!("0-{}", ranks - 1),
            "check": {"error": 0.0, "limit": 1e-6, "coverage": 1.0},
            "seconds": {"median": seconds, "mean": seconds, "min": seconds, "p95": seconds, "samples": 1},
            "metrics": {"bytes_per_second": bytes as f64 / seconds},
            "per_rank": {"seconds": vec![seconds; ranks]},
        })
    };
    report["results"] = measured.into_iter().map(result).collect();
    report["scaling"] = json!([]);
    report
}

fn predict(flags: &str, report: &Value) -> Launch {
    with_files(&format!("predict {flags}"), std::slice::from_ref(report))
}

fn predicted(flags: &str, report: &Value) -> Value {
    predict(&format!("{flags} --format json"), report).exits(0).json()
}

/// In GB/s.
fn bus_rates(flags: &str, report: &Value) -> Vec<f64> {
    let rate = |result: &Value| number(&result["metrics"]["bus_bytes_per_second"]) / 1e9;
    list(&predicted(flags, report)["results"]).iter().map(rate).collect()
}

#[track_caller]
fn assert_within_a_tenth(got: &[f64], want: &[f64]) {
    assert!(
        got.iter().zip_eq(want).all(|(got, want)| (got / want - 1.0).abs() < 0.1),
        "{got:?} is not {want:?}"
    );
}

#[test]
fn every_measured_point_predicts_itself() {
    let ops = ["all-reduce", "all-gather", "all-to-all"];
    let points =
        iproduct!(ops, [2, 4, 8, 16], [8, MIB, 64 * MIB]).enumerate().map(|(index, (op, ranks, bytes))| {
            let irregular = 1.0 + (index * 7 % 11) as f64 / 10.0;
            Measured { op, ranks, bytes, seconds: irregular * (2e-5 + bytes as f64 / 1e11) }
        });
    let report = machine(4, points);
    let prediction = predicted(&format!("--op {} --ranks 2:16 --bytes 8,1M,64M", ops.join(",")), &report);
    for (got, want) in list(&prediction["results"]).iter().zip_eq(list(&report["results"])) {
        assert!(got["case"] == want["case"] && got["status"] == "predicted", "{got:#}");
        assert_close(&got["seconds"]["median"], number(&want["seconds"]["median"]));
    }
    with_files("report", &[prediction]).exits(0);
}

#[test]
fn part_of_a_mesh_has_part_of_its_bandwidth() {
    let flags = "--bytes 256M --ranks 2,3,4";
    let whole_node = machine(1, [all_reduce(4, 330e9)]);
    assert_within_a_tenth(&bus_rates(flags, &whole_node), &[115.0, 220.0, 330.0]);
    assert_within_a_tenth(
        &bus_rates(&format!("{flags} --intra-node-topology switch"), &whole_node),
        &[280.0, 330.0, 330.0],
    );
    let switch = machine(1, [all_reduce(2, 300e9), all_reduce(4, 330e9)]);
    assert_within_a_tenth(&bus_rates(flags, &switch), &[300.0, 330.0, 330.0]);
    let given = format!("{flags} --intra-node-bandwidth 360G --intra-node-topology mesh");
    assert_within_a_tenth(&bus_rates(&given, &real_report()), &[115.0, 220.0, 320.0]);
}

#[test]
fn only_an_all_reduce_on_two_nodes_beats_the_nics() {
    let links = "--bytes 4G --ranks 8,16 --intra-node-bandwidth 340G --inter-node-bandwidth 25G";
    let rates = bus_rates(&format!("{links} --op all-reduce,all-gather"), &real_report());
    assert_within_a_tenth(&rates, &[120.0, 100.0, 100.0, 100.0]);

    let gather =
        Measured { op: "all-gather", seconds: all_reduce(8, 90e9).seconds / 2.0, ..all_reduce(8, 90e9) };
    let two_nodes = machine(2, [all_reduce(8, 140e9), gather]);
    assert_within_a_tenth(&bus_rates("--bytes 256M --ranks 8,16", &two_nodes), &[140.0, 90.0]);
}

#[test]
fn small_messages_have_less_bandwidth_and_the_range_widens_with_distance() {
    let report = machine(4, [all_reduce(16, 90e9)]);
    let rates = bus_rates("--ranks 16 --bytes 1M,16M,256M", &report);
    assert!(rates[0] < 0.5 * rates[1] && rates[1] < 0.9 * rates[2], "{rates:?}");
    for flags in ["--ranks 16,64,1024 --bytes 256M", "--ranks 16 --bytes 256M,64M,1M"] {
        let width = |result: &Value| {
            let [low, likely, high] = ["min", "median", "p95"].map(|key| number(&result["seconds"][key]));
            assert!(low < likely && likely < high, "{result:#}");
            high / low
        };
        let widths = list(&predicted(flags, &report)["results"]).iter().map(width).collect_vec();
        assert!(widths.is_sorted_by(|a, b| a < b), "{flags}: {widths:?}");
    }
}

#[test]
fn each_warning_stands_once_above_the_table() {
    let summary =
        predict("--ranks 16,32,64 --bytes 64M,1G", &machine(2, [all_reduce(8, 140e9)])).exits(0).stdout;
    let (above, below) = summary.split_once(" range ").unwrap_or_else(|| panic!("{summary}"));
    for warning in ["only two nodes", "no inter-node latency"] {
        assert!(above.matches(warning).count() == 1 && !below.contains(warning), "{warning}: {summary}");
    }
    assert!(
        above.contains("at widths 16 to 64") && below.contains("from collective/cuda/all-reduce"),
        "{summary}"
    );
}

#[test]
fn questions_without_an_answer_are_refused() {
    let report = machine(1, [all_reduce(4, 330e9)]);
    for (flags, cause) in [
        ("--op all-reduce --model llama3-8b", "--model"),
        ("--bytes 0", "at least 1"),
        ("--bytes 1M --ranks 1", "two ranks"),
        ("--bytes 1M --ranks 8", "--inter-node-bandwidth"),
        ("--bytes 1:1000:+1 --ranks 1:1000:+1", "too many cases"),
    ] {
        let ran = predict(flags, &report).exits(2);
        assert!(ran.stderr.contains(cause), "{ran}");
    }
}

#[test]
fn the_suite_measures_several_sizes_at_each_width() {
    let planned = tpbench("--only collective --device cpu --dry-run").on_ranks(4).exits(0).stdout;
    for (op, bytes, ranks) in iproduct!(["all-reduce", "all-gather"], [64 << 10, 4 * MIB, 16 * MIB], [2, 4]) {
        let case = format!("collective/cpu/{op}/mpi/fp32/{bytes}/ranks{ranks} ");
        assert_eq!(planned.matches(&case).count(), 1, "{case}: {planned}");
    }
}
