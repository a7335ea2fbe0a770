//! Findings about the machine, and what `--strict` and `--format hostlist` make of them.

use std::slice;

use itertools::Itertools;
use serde_json::json;

use crate::support::*;

/// Each of two ranks is a node of its own, on a core of its own.
fn two_nodes(arguments: &str) -> Option<Launch> {
    if std::thread::available_parallelism().unwrap().get() < 2 {
        say_skipped("ranks that share a core are not judged");
        return None;
    }
    let rank = "R=${OMPI_COMM_WORLD_RANK:-$PMI_RANK}; CPU=$(python3 -c \"import os; print(sorted(os.sched_getaffinity(0))[$R])\")";
    let gemm = "gemm --device cpu --kernel best --dtype fp32 --size 256:384:+32 --iterations 9";
    Some(
        Launch::of([
            "bash",
            "-c",
            &format!("{rank}; TPBENCH_HOST=n$R exec taskset -c $CPU $0 {gemm} {arguments}"),
        ])
        .args([binary()])
        .on_ranks(2),
    )
}

#[test]
fn a_slow_rank_is_named_fails_a_strict_run_and_is_in_the_hostlist() {
    let Some(launch) = two_nodes("--inject slow:1 --strict --format hostlist") else { return };
    let ran = launch.exits(1);
    assert_eq!(ran.stdout, "n1\n", "{ran}");
    let report = ran.report();
    let finding = list(&report["findings"]).iter().find(|finding| finding["code"] == "slow_rank").unwrap();
    assert!(
        text(&finding["message"]).starts_with("rank 1 (n1): ") && report["run"]["outcome"] == "failed",
        "{report:#}"
    );
}

#[test]
fn a_rank_that_a_tool_slows_is_not_accused() {
    for variable in ["NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NV_SANITIZER_INJECTION_PORT_BASE"] {
        let Some(launch) = two_nodes("--inject slow:1 --format hostlist") else { return };
        let ran = launch.env(variable, "1").exits(0);
        assert!(ran.stdout.is_empty() && has_label(&ran.report()["results"][0], "profiled"), "{ran}");
    }
}

#[test]
fn a_rank_at_half_speed_passes_only_a_tolerance_above_that() {
    for (tolerance, listed) in [("50%", "n1\n"), ("110%", "")] {
        let arguments = format!("--inject slow:1 --tolerance {tolerance} --format hostlist");
        let Some(launch) = two_nodes(&arguments) else { return };
        assert_eq!(launch.exits(0).stdout, listed);
    }
    assert!(tpbench("--tolerance fast").exits(2).stderr.contains("10%"));
}

#[test]
fn a_sites_own_table_replaces_the_published_one() {
    let judge = |table: &str| {
        let launch = with_files("report --strict --expected site.csv --format hostlist", &[real_report()]);
        launch.file("site.csv", table)
    };
    let row = |rate: &str| {
        format!("\u{feff}device,case,published,floor,source\r\n*H200,stream/cuda/*,{rate},0.9,ours\r\n")
    };
    assert_eq!(judge(&row("4000 GB/s")).exits(0).stdout, "");
    assert_eq!(judge(&row("6T")).exits(1).stdout, "vm\n");
    assert!(judge(&row("fast")).exits(2).stderr.contains("line 2: `published` is 'fast'"));
    assert!(judge("case,rate\n").exits(2).stderr.contains("no line is a header"));
}

#[test]
fn the_summary_has_the_verdict_a_line_a_benchmark_and_then_footnotes() {
    let summary = with_files("report", &[real_report()]).exits(0).stdout;
    let mut lines = summary.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    for start in [
        "PASSED: 25 passed, 15 skipped;",
        "gemm cuda best bf16 tn 8192x8192x8192 burst 840 TFLOP/s 1.02 78%",
        "stream cuda triad fp64 2 GiB 4404 GB/s 91%",
        "These layers have no attention",
        "on NVIDIA H200",
        "info: rank 0 (vm): GPU 0000:00:06.0 reached its power cap",
    ] {
        assert!(lines.any(|line| line.starts_with(start)), "no `{start}` in its place:\n{summary}");
    }
    assert!(!summary.contains("naive") && !summary.contains("strong scaling"), "{summary}");
    let tables = with_files("report --format tables", &[real_report()]).exits(0).stdout;
    let words = tables.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        words.contains("naive") && words.contains("1 658019 compute 134.6 GiB 154.2 GiB no yes"),
        "{tables}"
    );
}

#[test]
fn a_benchmark_opens_with_its_answer_unless_there_is_a_fault() {
    let mut report = real_report();
    report["results"].as_array_mut().unwrap().retain(|result| result["benchmark"] == "stream");
    let printed = with_files("report", &[report]).exits(0).stdout;
    assert_eq!(printed.lines().nth(1), Some("Memory: 4404 GB/s, 91% of peak (triad fp64 2 GiB)"));
    let drill = include_str!("../fixtures/f77087b/drill.json");
    let printed = tpbench("report drill.json --format markdown").file("drill.json", drill).exits(1).stdout;
    assert!(printed.starts_with("# FAILED: 1 wrong result") && !printed.contains("warning"), "{printed}");
}

#[test]
fn control_characters_in_a_name_never_reach_the_terminal() {
    let name = "n1\x1b[2J\u{9b}\x07\nPASSED";
    let mut report = real_report();
    report["ranks"][0]["host"] = json!(name);
    report["ranks"][0]["device"]["name"] = json!(name);
    report["run"]["complete"] = json!(false);
    let is_plain = |text: &str| !text.contains(|letter: char| letter.is_control() && letter != '\n');
    for format in ["text", "tables", "markdown", "html", "hostlist", "devices", "prometheus", "json"] {
        let ran = with_files(&format!("report --format {format}"), slice::from_ref(&report)).exits(3);
        assert!(is_plain(&ran.stdout) && ran.stdout.contains("u001b"), "{format}: {ran}");
        match format {
            "text" | "tables" | "markdown" | "hostlist" => assert!(!ran.stdout.contains("\nPASSED"), "{ran}"),
            "json" => assert_eq!(ran.json()["ranks"][0]["host"], name),
            _ => {}
        }
    }
    assert!(is_plain(&tpbench("report").args([name]).exits(2).stderr));
}

#[test]
fn progress_is_a_bar_on_a_terminal_and_lines_in_a_log() {
    let run = || quick_cpu("stream --test copy --bytes 64K,128K").env("TERM", "xterm");
    let log = run().exits(0).stderr;
    assert!(log.contains("[2/2] stream/cpu/") && !log.contains('\x1b'), "{log}");
    let on_terminal = "import pty, sys; pty.spawn(sys.argv[1:])";
    let screen = run().file("terminal.py", on_terminal).under("python3 terminal.py").exits(0).stdout;
    assert!(screen.contains("] 1/2 ") && screen.contains("PASSED") && !screen.contains("[2/2]"), "{screen}");
}

#[test]
fn ranks_and_links_under_the_sites_table_are_measured_again() {
    let table = "device,case,published,floor\n*,*,900T,0.9\n";
    for (case, ranks) in
        [("gemm --kernel best", json!([[0], [1]])), ("p2p --test bw --bytes 1M", json!([[0, 1]]))]
    {
        let launch = quick_cpu(&format!("{case} --expected site.csv")).file("site.csv", table);
        let report = launch.on_ranks(2).degraded().passes();
        let rechecks =
            list(&report["results"]).iter().filter_map(|result| result.get("rechecks")).flat_map(list);
        let repeated = rechecks.map(|recheck| &recheck["ranks"]).collect_vec();
        assert_eq!(repeated, [list(&ranks); 5].into_iter().flatten().collect_vec(), "{report:#}");
        assert_eq!(report["hosts"][0]["status"], "faulty");
        assert!(report["findings"].to_string().contains("it repeated"), "{report:#}");
    }
}
