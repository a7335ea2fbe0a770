//! `collective`: sizes, bandwidths, and the formats of nccl-tests and OSU.

use itertools::Itertools;
use serde_json::Value;

use crate::{
    p2p::{assert_printed, rows, scrape},
    support::*,
};

const OPS: [&str; 7] =
    ["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast", "reduce", "send-recv"];

fn of_op<'a>(report: &'a Value, op: &str) -> Vec<&'a Value> {
    results_of(report, "collective").into_iter().filter(|result| result["params"]["op"] == op).collect()
}

#[test]
fn odd_rank_counts_give_no_empty_or_repeated_row() {
    for (ranks, in_blocks) in [(3, vec![48, 96, 240, 100_800]), (7, vec![112, 224, 100_800])] {
        let report = quick_cpu("collective --bytes 0,1,64:256,100803").on_ranks(ranks).passes();
        for op in OPS {
            let whole = ["all-reduce", "broadcast", "reduce", "send-recv"].contains(&op);
            let results = of_op(&report, op);
            let sizes = results.iter().map(|result| count(&result["params"]["bytes"])).collect_vec();
            assert_eq!(sizes, if whole { vec![4, 64, 128, 256, 100_800] } else { in_blocks.clone() }, "{op}");
            for (result, size) in results.iter().zip(sizes) {
                assert!(result["status"] == "passed" && result["rank_count"] == ranks, "{result:#}");
                assert_close(
                    &result["metrics"]["bytes_per_second"],
                    size as f64 / number(&result["seconds"]["median"]),
                );
            }
        }
    }
}

#[test]
fn bus_bandwidth_follows_nccl_tests_on_four_ranks() {
    let report = quick_cpu("collective --bytes 64K --dtype fp64").on_ranks(4).passes();
    for (op, factor) in OPS.into_iter().zip_eq([1.5, 0.75, 0.75, 0.75, 1.0, 1.0, 1.0]) {
        let metrics = &of_op(&report, op)[0]["metrics"];
        assert_close(&metrics["bus_bytes_per_second"], factor * number(&metrics["bytes_per_second"]));
    }
}

#[test]
fn one_rank_has_no_bus_bandwidth() {
    let ran = quick_cpu("collective --bytes 64K").exits(0);
    let report = ran.passed_report();
    for op in OPS {
        let result = of_op(&report, op)[0];
        assert!(
            result["status"] == "passed" && result["metrics"].get("bus_bytes_per_second").is_none(),
            "{result:#}"
        );
    }
    assert!(!ran.stdout.contains("bus"), "{ran}");
}

/// The terms are made in pieces of 2^22 elements.
#[test]
fn a_sum_of_several_pieces_is_right() {
    let report = quick_cpu("collective --op all-reduce,reduce-scatter --bytes 17M").on_ranks(2).passes();
    assert!(
        results_of(&report, "collective").iter().all(|result| result["status"] == "passed"),
        "{report:#}"
    );
}

#[test]
fn a_library_or_type_that_the_cpu_lacks_is_skipped_alone() {
    let launch = quick_cpu("collective --op all-reduce --bytes 1K --comm nccl,mpi --dtype fp32,bf16");
    let report = launch.on_ranks(2).may_skip("--comm mpi").may_skip("bf16").passes();
    let results = results_of(&report, "collective");
    let statuses = results.iter().map(|result| text(&result["status"])).collect_vec();
    assert_eq!(statuses, ["skipped", "passed", "skipped", "skipped"]);
    assert!(
        text(&results[0]["reason"]).contains("--comm mpi") && text(&results[3]["reason"]).contains("bf16")
    );
}

#[test]
fn the_suite_runs_groups_of_sixteen_and_an_all_reduce_on_the_whole_job() {
    let report = quick_cpu("--only collective --warmup 0").on_ranks(17).passes();
    let (whole, narrower): (Vec<_>, Vec<_>) =
        results_of(&report, "collective").into_iter().partition(|result| result["rank_count"] == 17);
    assert_eq!(whole.iter().map(|result| text(&result["params"]["op"])).collect_vec(), ["all-reduce"; 2]);
    assert_eq!(narrower.len(), 1 + OPS.len());
    for result in narrower {
        assert!(result["rank_count"] == 16 && result["members"] == "0-15", "{result:#}");
    }
}

#[test]
fn the_suite_reaches_any_job_with_two_more_cases_for_four_times_the_ranks() {
    let cases = |job: &str| {
        let listed = tpbench(&format!("--only collective --device cpu --dry-run={job}")).exits(0).stdout;
        listed.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect_vec()
    };
    let [small, medium, large] = ["64x4", "256x4", "2688x4"].map(cases);
    assert_eq!([medium.len(), large.len()], [small.len() + 2, small.len() + 6]);
    let sizes = large
        .iter()
        .filter_map(|case| case.strip_prefix("collective/cpu/all-reduce/mpi/fp32/16777216/ranks"));
    assert_eq!(sizes.collect_vec(), ["2", "4", "8", "16", "64", "256", "1024", "4096", "10752"]);
}

#[test]
fn groups_of_every_size_run_side_by_side_and_the_other_ranks_rest() {
    let report = quick_cpu("collective --bytes 1K --ranks 2,3 --stride 2").on_ranks(7).passes();
    let results = results_of(&report, "collective");
    assert_eq!(results.len(), 2 * OPS.len());
    for result in results {
        let ranks = count(&result["rank_count"]);
        assert!(text(&result["case"]).ends_with(&format!("/ranks{ranks}/stride2")), "{result:#}");
        assert_eq!(result["members"], if ranks == 2 { "0-3" } else { "0-5" });
    }
}

/// A rank that drops out spoils exactly its group, both as it ran and as the verdict rebuilds it.
#[test]
fn a_stride_takes_every_nth_rank() {
    for (flags, group) in
        [("--stride 2", vec![1, 3, 5]), ("--stride 3", vec![0, 3]), ("--ranks 2", vec![2, 3])]
    {
        let launch =
            quick_cpu(&format!("collective --op all-reduce,reduce --bytes 1K {flags} --inject drop:3"));
        let report = launch.on_ranks(6).exits(1).report();
        assert_eq!(counts(&of_op(&report, "all-reduce")[0]["check"]["failed_ranks"]), group);
        assert_eq!(counts(&of_op(&report, "reduce")[0]["check"]["failed_ranks"]), group[..1]);
        let wrong = list(&report["findings"]).iter().filter(|finding| finding["code"] == "wrong_result");
        assert_eq!(wrong.map(|finding| counts(&finding["ranks"])).collect_vec(), [group.clone(), group]);
    }
}

#[test]
fn groups_that_the_job_cannot_fill_are_refused() {
    let refused = |flags: &str| quick_cpu(&format!("collective {flags}")).exits(2);
    refused("--ranks 2 --stride 3").says_once(&["--ranks 2 with --stride 3 needs 6 ranks", "srun -n6"]);
    refused("--stride 2").says_once(&["--stride 2 needs 2 ranks, and 1 were started"]);
    assert!(refused("--stride 0").stderr.contains("--stride"));
}

#[test]
fn each_size_of_group_has_its_own_table_in_other_tools_formats() {
    for (format, title) in [("nccl-tests", "starting: reduce_perf"), ("osu", "MPI Reduce Latency")] {
        let ran = quick_cpu(&format!("collective --op reduce --bytes 8,64 --ranks 2,4 --format {format}"));
        let ran = ran.on_ranks(4).exits(0);
        assert_eq!(
            [title, "# Groups: 2 ranks, stride 1"].map(|line| ran.stdout.matches(line).count()),
            [2, 1]
        );
    }
}

#[test]
fn a_slow_link_slows_every_collective() {
    let report = quick_cpu("collective --bytes 1M --inject slow-link:1").on_ranks(2).passes();
    for result in results_of(&report, "collective") {
        assert_scripted(&result["seconds"]["min"], scripted_seconds(1 << 20) + link_delay(1 << 20));
        assert!(has_label(result, "drill"), "{result:#}");
    }
}

#[test]
fn nccl_tests_patterns_find_the_mean_bus_bandwidth() {
    let ran = quick_cpu("collective --op all-gather --bytes 64K,1M --format nccl-tests").on_ranks(4).exits(0);
    let (report, rows, mut sum) = (ran.passed_report(), rows(&ran), 0.0);
    assert_eq!(rows.len(), 2, "{ran}");
    for (row, result) in rows.iter().zip(of_op(&report, "all-gather")) {
        let (size, mean) =
            (count(&result["params"]["bytes"]), number(&result["metrics"]["rank_mean_seconds"]));
        assert_eq!(row[..5], [&size.to_string(), &(size / 16).to_string(), "float", "none", "-1"]);
        let rate = size as f64 / mean / 1e9;
        for (printed, exact) in row[5..9].iter().zip([1e6 * mean, rate, 0.75 * rate, 0.0]) {
            assert_printed(printed.parse().unwrap(), exact);
        }
        let in_place = number(&result["metrics"]["in_place_seconds"]);
        let in_place_rate = size as f64 / in_place / 1e9;
        for (printed, exact) in
            row[9..].iter().zip_eq([1e6 * in_place, in_place_rate, 0.75 * in_place_rate, 0.0])
        {
            assert_printed(printed.parse().unwrap(), exact);
        }
        sum += 0.75 * (rate + in_place_rate) / 2.0;
    }
    assert_printed(scrape(r"Avg bus bandwidth\s*:\s*(\S+)", &ran), sum / 2.0);
    assert_eq!(scrape(r"Out of bounds values\s*:\s*(0)\s*OK", &ran), 0.0);
}

/// Every collective passed, and has numbers in the in-place columns.
fn assert_measured_in_place(ran: &Ran, cases: usize) {
    let report = ran.passed_report();
    assert_eq!(rows(ran).len(), cases, "{ran}");
    for row in rows(ran) {
        assert!(row[9].parse::<f64>().unwrap() > 0.0 && row[11].parse::<f64>().is_ok(), "{ran}");
    }
    assert!(results_of(&report, "collective").iter().all(|result| result["status"] == "passed"), "{ran}");
}

#[test]
fn every_collective_is_right_in_place_after_many_calls() {
    let launch = quick_cpu("collective --bytes 8,100803 --dtype fp32,fp64 --format nccl-tests");
    assert_measured_in_place(&launch.on_ranks(3).exits(0), 28);
}

#[test]
fn nccl_tests_format_shows_a_failure() {
    let launch = quick_cpu("collective --op all-reduce --bytes 1K --format nccl-tests --inject drop:1");
    let ran = launch.on_ranks(2).exits(1);
    assert!(ran.stdout.contains("Out of bounds values : 2 FAILED") && !ran.stdout.contains("OK"), "{ran}");
}

#[test]
fn osu_sizes_are_one_block_in_all_gather_and_all_to_all() {
    for (op, whole) in OPS.into_iter().zip_eq([24, 72, 24, 72, 24, 24, 24]) {
        let ran = quick_cpu(&format!("collective --op {op} --bytes 24 --format osu")).on_ranks(3).exits(0);
        let result = &ran.passed_report()["results"][0];
        assert!(result["params"]["bytes"] == whole && result["resolved"]["method"] == "osu", "{result:#}");
        assert_eq!(rows(&ran).len(), 1, "{ran}");
        assert_printed(
            scrape(r"^24\s+(\S+)\s+Pass", &ran),
            1e6 * number(&result["metrics"]["rank_mean_seconds"]),
        );
    }
}

mod gpu {
    use super::*;
    use crate::{
        injection::{TO_ALL, drill, wrong_in_collective},
        p2p::gpu::shared_gpu,
    };

    #[test]
    #[ignore = "needs a GPU"]
    fn both_libraries_are_right_on_three_ranks() {
        let report = shared_gpu("collective --bytes 8,1000001 --dtype fp32,bf16 --cuda-aware no", 3).passes();
        assert_eq!(results_of(&report, "collective").len(), 56);
        for result in results_of(&report, "collective") {
            assert_eq!(result["status"], "passed", "{result:#}");
            assert_eq!(has_label(result, "staged"), result["params"]["comm"] == "mpi", "{result:#}");
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn one_rank_is_right_and_fails_every_drill_on_its_result() {
        let launch = || shared_gpu("collective --bytes 4K", 1);
        assert!(
            results_of(&launch().passes(), "collective").iter().all(|result| result["status"] == "passed")
        );
        for fault in ["corrupt", "nan", "swap"] {
            assert_eq!(drill(launch().args(["--comm", "mpi"]), &format!("{fault}:0"), |_| vec![0]).len(), 7);
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn both_libraries_are_right_in_place() {
        let arguments = "collective --bytes 8,100001 --comm mpi,nccl --cuda-aware no --format nccl-tests";
        assert_measured_in_place(&shared_gpu(arguments, 3).exits(0), 28);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_dropped_rank_fails_over_both_libraries() {
        let wrong = |result: &Value| wrong_in_collective("drop", 0, result);
        assert_eq!(
            drill(shared_gpu(&format!("collective --bytes 4K --op {TO_ALL}"), 2), "drop:0", wrong).len(),
            10
        );
    }
}
