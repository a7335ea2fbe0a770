//! Memory, copies and burn-in.

use itertools::Itertools;

use crate::{
    injection::{FAULTS, drill},
    support::*,
};

#[test]
fn small_arrays_are_marked_and_default_ones_are_past_the_cache() {
    let report = quick_cpu("stream --test triad --bytes 1M").passes();
    assert!(has_label(&report["results"][0], "cache_resident"), "{report:#}");
    let plan = tpbench("stream --test triad --device cpu --dry-run --format json").exits(0).json();
    assert!(
        count(&plan["cases"][0]["bytes"]) >= 3 * 4 * count(&report["ranks"][0]["device"]["cache_bytes"]),
        "{plan:#}"
    );
}

/// The dropped rank's arrays are zero, and so is its dot.
#[test]
fn a_long_fp32_dot_passes_and_a_dot_of_zero_fails() {
    let launch = || quick_cpu("stream --test dot --dtype fp32 --bytes 256M");
    assert_eq!(launch().passes()["results"][0]["params"]["bytes"], 4 << 26);
    drill(launch(), "drop:0", |_| vec![0]);
}

#[test]
fn arrays_of_any_length_are_right_on_any_threads() {
    let report = quick_cpu("stream --dtype fp32,fp64 --bytes 8,4100,1000004 --threads 1,2,100000")
        .may_skip("--threads")
        .passes();
    for result in results_of(&report, "stream") {
        if count(&result["params"]["threads"]) <= count(&report["ranks"][0]["threads"]) {
            assert!(
                result["status"] == "passed" && result["resolved"]["threads"] == result["params"]["threads"],
                "{result:#}"
            );
        } else {
            assert!(text(&result["reason"]).contains("--threads"), "{result:#}");
        }
    }
}

#[test]
fn a_size_that_the_nodes_ranks_cannot_hold_is_refused_with_both_amounts() {
    let ran = quick_cpu("stream --test copy --bytes 1024G").on_ranks(2).exits(3);
    assert!(
        ran.stdout.contains("needs 6 TiB of host memory for 2 rank(s)") && ran.stdout.contains("is free"),
        "{ran}"
    );
}

#[test]
fn all_memories_give_the_locality_matrix() {
    let ran = quick_cpu("stream --memory all --bytes 1M").on_ranks(2).exits(0);
    let report = ran.passed_report();
    let memories = results_of(&report, "stream")
        .into_iter()
        .map(|result| text(&result["params"]["memory"]))
        .collect_vec();
    assert!(memories[0] == "system" && memories[1].starts_with("numa:"), "{memories:?}");
    assert_eq!(
        ran.stdout
            .split_once("locality: triad")
            .unwrap()
            .1
            .lines()
            .filter(|line| line.contains("cpu "))
            .count(),
        2,
        "{ran}"
    );
}

#[test]
fn a_memory_that_is_not_there_says_so() {
    for (memory, status, why) in
        [("numa:999", 3, "no NUMA node 999"), ("pinned", 3, "needs a GPU"), ("numa:x", 2, "numa:N")]
    {
        let ran = quick_cpu(&format!("stream --memory {memory}")).exits(status);
        assert!(ran.stdout.contains(why) || ran.stderr.contains(why), "{ran}");
    }
}

#[test]
fn copies_are_checked_alone_and_together() {
    let launch = || quick_cpu("copy --bytes 100004").on_ranks(2);
    let report = launch().passes();
    assert_eq!(results_of(&report, "copy").len(), 4);
    let result = &report["results"][0];
    assert_close(&result["metrics"]["bytes_per_second"], 100_004.0 / number(&result["seconds"]["median"]));
    for fault in FAULTS {
        drill(launch(), &format!("{fault}:1"), |_| vec![1]);
    }
}

#[test]
fn a_burn_lasts_its_duration_and_keeps_a_series() {
    let report =
        tpbench("burn --device cpu --quick --cpu stream --bytes 64K --duration 0.6").on_ranks(2).passes();
    for (rank, burn) in list(&report["results"][0]["burn"]).iter().enumerate() {
        let series = list(&burn["series"]);
        assert!(
            burn["rank"] == rank && series.len() >= 3 && series.iter().all(|moment| moment["right"] == true),
            "{burn:#}"
        );
        assert!(series.iter().map(|moment| number(&moment["seconds"])).is_sorted(), "{burn:#}");
        // It ends with the sample that passes the duration, and a sample is a twentieth of that.
        assert!((0.59..0.64).contains(&number(&burn["seconds"])), "{burn:#}");
    }
}

#[test]
fn a_burn_fails_every_drill_and_its_series_shows_when() {
    for (fault, load) in FAULTS.into_iter().zip(["gemm", "stream"].into_iter().cycle()) {
        let results =
            drill(quick_cpu(&format!("burn --cpu {load}")).on_ranks(2), &format!("{fault}:1"), |_| vec![1]);
        assert_eq!(results[0]["burn"][1]["series"][0]["right"], fault == "drop", "{fault}");
    }
}

#[test]
fn the_babelstream_format_has_the_best_sample_and_nothing_else() {
    let ran = quick_cpu("stream --bytes 1M --format babelstream").exits(0);
    assert!(ran.stdout.starts_with("# Labels: ") && ran.stdout.contains("scripted_clock\n"), "{ran}");
    let rows = ran.stdout.lines().skip(5).map(|line| line.split_whitespace().collect_vec()).collect_vec();
    assert_eq!(
        rows.iter().map(|row| row[0]).collect_vec(),
        ["Function", "Copy", "Mul", "Add", "Triad", "Dot"]
    );
    let best = number(&ran.report()["results"][3]["seconds"]["min"]);
    assert_eq!(rows[4][1], format!("{:.3}", 3.0 * 1_048_576.0 / best / 1e6));
}

#[test]
fn the_node_burn_format_has_a_line_a_rank_with_its_mean() {
    for (load, unit, work) in
        [("gemm --size 100", "GFlops,", 2e6), ("stream --bytes 1M", "GB/s,", 3_145_728.0)]
    {
        let ran = quick_cpu(&format!("burn --cpu {load} --format node-burn")).on_ranks(2).exits(0);
        let report = ran.report();
        // The first line is the comment on the scripted clock.
        assert_eq!(ran.stdout.lines().count(), 3, "{ran}");
        for (line, burn) in ran.stdout.lines().skip(1).zip(list(&report["results"][0]["burn"])) {
            let rate = format!("{:.2}", work * number(&burn["operations"]) / number(&burn["seconds"]) / 1e9);
            let start = format!("{}:cpu", text(&report["ranks"][0]["host"]));
            assert_eq!(
                line.split_whitespace().take(5).collect_vec(),
                [&start, &burn["operations"].to_string(), "iterations,", &rate, unit]
            );
        }
    }
}

mod gpu {
    use super::*;
    use crate::gpu::quick_gpu;

    #[test]
    #[ignore = "needs a GPU"]
    fn every_memory_is_measured_or_skipped_with_its_reason() {
        let report =
            quick_gpu("stream --memory all --test triad,dot --bytes 8M").may_skip("pageable").passes();
        for result in results_of(&report, "stream") {
            let pageable = text(&result["params"]["memory"]).starts_with("system");
            assert!(
                result["status"] == "passed" || (pageable && text(&result["reason"]).contains("pageable")),
                "{result:#}"
            );
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn triad_is_right_to_the_last_of_over_four_billion_elements() {
        let bytes = 4 * ((1_u64 << 32) + 7);
        let ran = quick_gpu(&format!("stream --test triad --dtype fp32 --bytes {bytes}")).run();
        if ran.stdout.contains("is free") {
            return say_skipped("the GPU does not have 48 GiB free");
        }
        let result = &ran.passed_report()["results"][0];
        assert!(result["params"]["bytes"] == bytes && result["check"]["coverage"] == 1.0, "{result:#}");
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn every_copy_is_right_and_fails_a_drill() {
        let launch = || quick_gpu("copy --bytes 1000004 --share-gpu").on_ranks(2);
        let report = launch().passes();
        assert_eq!(
            results_of(&report, "copy").iter().filter(|result| result["status"] == "passed").count(),
            20
        );
        drill(launch(), "corrupt:1", |_| vec![1]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn both_processors_burn_at_once_with_power_and_energy() {
        let report = tpbench("burn --device cuda --quick --cpu stream --duration 1").passes();
        let [gpu, cpu] = results_of(&report, "burn")[..] else { panic!("{report:#}") };
        assert!(gpu["device"] == "cuda" && cpu["device"] == "cpu", "{report:#}");
        assert!(
            ["watts", "clock_hertz", "celsius"]
                .iter()
                .all(|&key| number(&gpu["burn"][0]["series"][0][key]) > 0.0),
            "{gpu:#}"
        );
        assert!(number(&gpu["metrics"]["flops_per_joule"]) > 0.0, "{gpu:#}");
    }
}
