//! `p2p`: its tests, its pairs and OSU's format.

use itertools::Itertools;
use serde_json::Value;

use crate::support::*;

const EVERY_TEST: &str = "--test bw,bibw,latency,mbw-mr";

fn pairs(result: &Value) -> Vec<Vec<usize>> {
    list(&result["pairs"]).iter().map(|pair| counts(&pair["ranks"])).collect()
}

/// The number that a site's pattern takes from an output: the first group of its first match.
#[track_caller]
pub fn scrape(pattern: &str, ran: &Ran) -> f64 {
    let script = format!("print $1 if /{pattern}/m");
    let found = Launch::of(["perl", "-0777", "-ne", &script, "output"]).file("output", &ran.stdout).exits(0);
    found.stdout.parse().unwrap_or_else(|_| panic!("{pattern} finds no number: {ran}"))
}

/// The lines that are neither comments nor empty, split into words.
pub fn rows(ran: &Ran) -> Vec<Vec<&str>> {
    let lines = ran.stdout.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| line.split_whitespace().collect()).collect()
}

#[track_caller]
pub fn assert_printed(printed: f64, exact: f64) {
    assert!((printed - exact).abs() <= 0.005_001, "{printed} is not {exact} to two decimals");
}

#[test]
fn every_test_passes_at_empty_and_odd_sizes_with_rates_from_the_bytes_moved() {
    let report = quick_cpu(&format!("p2p {EVERY_TEST} --bytes 0,1,4099 --window 3")).on_ranks(2).passes();
    let results = results_of(&report, "p2p");
    assert_eq!(results.len(), 12);
    for result in results {
        assert_eq!(result["status"], "passed");
        let one_way = number(&result["params"]["bytes"]) / number(&result["seconds"]["median"]);
        match text(&result["params"]["test"]) {
            "latency" => assert!(result["metrics"].get("bytes_per_second").is_none(), "{result:#}"),
            "bibw" => assert_close(&result["metrics"]["bytes_per_second"], 2.0 * one_way),
            _ => assert_close(&result["metrics"]["bytes_per_second"], one_way),
        }
    }
}

#[test]
fn a_message_of_two_gibibytes_arrives_and_is_checked() {
    let ran = tpbench("p2p --test bw --bytes 2G --window 1 --iterations 1 --warmup 0 --device cpu")
        .on_ranks(2)
        .run();
    if ran.stdout.contains("of host memory") {
        return say_skipped("this host cannot hold the buffers");
    }
    let result = &ran.passed_report()["results"][0];
    assert!(result["params"]["bytes"] == 1_u64 << 31 && result["status"] == "passed", "{result:#}");
    assert!(result["check"]["error"] == 0.0 && result["check"]["coverage"] == 1.0, "{result:#}");
}

#[test]
fn message_rate_pairs_the_halves_of_the_job_and_sums_them() {
    let result = &quick_cpu("p2p --test mbw-mr --bytes 1K").on_ranks(5).passes()["results"][0];
    assert_eq!(pairs(result), [[0, 2], [1, 3]]);
    let messages: f64 = list(&result["pairs"]).iter().map(|pair| number(&pair["seconds"]).recip()).sum();
    assert_close(&result["metrics"]["total_messages_per_second"], messages);
    assert_close(&result["metrics"]["total_bytes_per_second"], 1024.0 * messages);
}

#[test]
fn all_pairs_are_measured_once_and_shown_as_a_matrix_or_as_the_slowest() {
    for (ranks, rounds, heading) in
        [(3, 3, "each column's"), (4, 3, "each column's"), (9, 9, "slowest of 36")]
    {
        let ran = quick_cpu("p2p --test latency --pairs all --warmup 1").on_ranks(ranks).exits(0);
        let result = &ran.passed_report()["results"][0];
        assert_eq!(pairs(result), (0..ranks).combinations(2).collect_vec());
        assert!(list(&result["pairs"]).iter().all(|pair| pair["link"] == "intra-node"), "{result:#}");
        assert!(
            result["resolved"]["rounds"] == rounds && result["resolved"]["share_of_pairs"] == 1.0,
            "{result:#}"
        );
        assert!(ran.stdout.contains(heading), "{ran}");
    }
}

#[test]
fn the_suite_measures_every_pair_of_a_node() {
    let report = quick_cpu("--only p2p").on_ranks(4).passes();
    results_of(&report, "p2p").into_iter().for_each(|result| assert_eq!(pairs(result).len(), 6));
}

#[test]
fn a_slow_link_slows_the_pairs_of_its_rank_alone() {
    let launch = quick_cpu("p2p --test bw --bytes 256K --window 8 --pairs all --inject slow-link:1");
    let result = &launch.on_ranks(3).exits(0).report()["results"][0];
    let healthy = scripted_seconds(8 << 18) / 8.0;
    let slow = healthy + link_delay(8 << 18) / 8.0;
    assert_eq!(pairs(result), [[0, 1], [0, 2], [1, 2]]);
    for (pair, seconds) in list(&result["pairs"]).iter().zip([slow, healthy, slow]) {
        assert_scripted(&pair["seconds"], seconds);
    }
    assert!(ids(text(&result["worst"]["members"])).contains(&1), "{result:#}");
}

#[test]
fn gpu_buffers_without_a_gpu_are_skipped_with_the_fix() {
    let report = quick_cpu("p2p --test bw --bytes 8 --buffers hh,dd,hd,dh --comm mpi,nccl --cuda-aware yes");
    let report = report.on_ranks(2).may_skip("use --buffers").passes();
    let results = results_of(&report, "p2p");
    assert_eq!(results.len(), 8);
    assert!(
        results[1..].iter().all(|result| text(&result["reason"]).contains("use --buffers")),
        "{report:#}"
    );
}

#[test]
fn osu_patterns_find_the_mean_bandwidth_and_latency() {
    for (test, title) in [("bw", "Bandwidth"), ("bibw", "Bi-Directional Bandwidth"), ("latency", "Latency")] {
        let ran = quick_cpu(&format!("p2p --test {test} --bytes 256,4M --window 4 --format osu"))
            .on_ranks(2)
            .exits(0);
        assert!(ran.stdout.starts_with(&format!("\n# OSU MPI {title} Test v7.4\n")), "{ran}");
        assert_eq!(rows(&ran).iter().map(Vec::len).collect_vec(), [3, 3], "{ran}");
        for result in results_of(&ran.passed_report(), "p2p") {
            let (size, mean) =
                (count(&result["params"]["bytes"]), number(&result["metrics"]["rank_mean_seconds"]));
            let expected = match test {
                "latency" => 1e6 * mean,
                "bw" => size as f64 / 1e6 / mean,
                _ => 2.0 * size as f64 / 1e6 / mean,
            };
            assert_printed(scrape(&format!(r"^{size}\s+(\S+)"), &ran), expected);
            assert_printed(scrape(&format!(r"{size}\s+(\S+)"), &ran), expected);
            assert_eq!(scrape(&format!("^({size}).*Pass"), &ran), size as f64);
        }
    }
}

#[test]
fn osu_message_rate_counts_all_pairs() {
    let ran = quick_cpu("p2p --test mbw-mr --bytes 256 --format osu").on_ranks(4).exits(0);
    let mean = number(&ran.passed_report()["results"][0]["metrics"]["rank_mean_seconds"]);
    assert!(ran.stdout.contains("# [ pairs: 2 ] [ window size: 64 ]"), "{ran}");
    assert_printed(scrape(r"^256\s+(\S+)", &ran), 2.0 * 256e-6 / mean);
    assert_printed(scrape(r"^256\s+\S+\s+(\S+)", &ran), 2.0 / mean);
}

#[test]
fn osu_format_shows_a_failure_and_leaves_a_skip_to_standard_error() {
    let failed = quick_cpu("p2p --test bw --bytes 256 --format osu --inject swap:1").on_ranks(2).exits(1);
    assert!(rows(&failed)[0][2] == "Fail" && failed.stdout.contains("drill"), "{failed}");
    let skipped = quick_cpu("p2p --format osu").exits(3);
    assert!(skipped.stdout.is_empty() && skipped.stderr.contains("two ranks"), "{skipped}");
}

pub mod gpu {
    use std::env;

    use super::*;
    use crate::injection::drill;

    /// A short run on ranks that share the first visible GPU.
    pub fn shared_gpu(arguments: &str, ranks: usize) -> Launch {
        let visible = env::var("CUDA_VISIBLE_DEVICES").unwrap_or_else(|_| "0".to_owned());
        tpbench(&format!(
            "{arguments} --device cuda --share-gpu --quick --iterations 2 --warmup 1 --timeout 30"
        ))
        .env("CUDA_VISIBLE_DEVICES", visible.split(',').next().unwrap())
        .on_ranks(ranks)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_buffers_are_staged_for_an_mpi_that_cannot_take_them() {
        let arguments =
            format!("p2p {EVERY_TEST} --buffers hh,dd,hd,dh --bytes 0,4099,17M --window 2 --cuda-aware no");
        let report = shared_gpu(&arguments, 2).passes();
        assert_eq!(results_of(&report, "p2p").len(), 48);
        for result in results_of(&report, "p2p") {
            assert_eq!(result["status"], "passed", "{result:#}");
            assert_eq!(has_label(result, "staged"), result["params"]["buffers"] != "hh", "{result:#}");
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn every_pair_exchanges_over_nccl_and_over_the_mpi_that_is_found() {
        let arguments =
            format!("p2p {EVERY_TEST} --comm mpi,nccl --buffers dd --pairs all --bytes 4099 --window 2");
        let report = shared_gpu(&arguments, 3).passes();
        assert_eq!(results_of(&report, "p2p").len(), 8);
        for result in results_of(&report, "p2p") {
            assert_eq!(result["status"], "passed", "{result:#}");
            assert_eq!(pairs(result).len(), if result["params"]["test"] == "mbw-mr" { 1 } else { 3 });
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_dropped_message_fails_over_both_libraries() {
        let launch =
            shared_gpu(&format!("p2p {EVERY_TEST} --comm mpi,nccl --buffers dd --bytes 1K --window 2"), 2);
        assert_eq!(drill(launch, "drop:0", |_| vec![1]).len(), 8);
    }
}
