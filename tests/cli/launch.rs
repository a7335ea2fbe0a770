//! Checks of the launch, faults while a job runs, and what they leave of the report.

use std::time::Duration;

use itertools::Itertools;
use serde_json::Value;

use crate::support::*;

/// Runs `script` in a shell, with tpbench as `$0`.
fn shell(script: &str) -> Launch {
    Launch::of(["bash", "-c", script]).args([binary()])
}

/// Two ranks on each of the nodes n0 and n1.
fn on_two_nodes(arguments: &str) -> Launch {
    let rank = "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}";
    shell(&format!("TPBENCH_HOST=n$(({rank} / 2)) exec $0 {arguments} --device cpu --quick --iterations 2"))
        .on_ranks(4)
}

fn codes(report: &Value) -> Vec<&str> {
    list(&report["findings"]).iter().map(|finding| text(&finding["code"])).collect()
}

#[test]
fn a_world_of_one_under_a_launcher_of_four_is_refused() {
    for variable in ["SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"] {
        let ran = quick_cpu("gemm --size 32").env(variable, "4").exits(3);
        ran.says_once(&["4 tasks", "world of 1", "--mpi="]);
        assert!(ran.saved().is_empty() && ran.stdout.is_empty(), "{ran}");
    }
    quick_cpu("gemm --size 32").env("SLURM_NTASKS", "4").passes();
}

#[test]
fn ranks_with_other_flags_or_devices_are_refused() {
    for [usual, odd] in [["--seed 1", "--seed 2"], ["--device cpu", "--device cuda"]] {
        let flags = format!("$([ ${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}} = 2 ] && echo {odd} || echo {usual})");
        let ran = shell(&format!("exec $0 gemm {flags}")).on_ranks(3).exits(3);
        ran.says_once(&["rank 2 on", "give all ranks the same"]);
        assert!(ran.saved().is_empty(), "{ran}");
    }
}

#[test]
fn a_dead_device_is_named_and_keep_going_measures_without_its_node() {
    on_two_nodes("gemm --size 32 --inject dead:3").exits(3).says_once(&["rank 3 on n1", "not to start"]);
    for (dead, excluded, kept) in [(0, "n0", "n1"), (3, "n1", "n0")] {
        let ran =
            on_two_nodes(&format!("gemm --size 32 --inject dead:{dead} --keep-going")).degraded().exits(0);
        let report = ran.passed_report();
        assert_eq!(
            list(&report["ranks"])
                .iter()
                .map(|rank| (count(&rank["rank"]), text(&rank["host"])))
                .collect_vec(),
            [(0, kept), (1, kept)]
        );
        assert!(
            report["run"]["excluded"][0]["host"] == excluded && codes(&report).contains(&"node_excluded"),
            "{report:#}"
        );
        assert!(ran.stdout.contains(&format!("{excluded}: it was left out: rank {dead}")), "{ran}");
    }
    quick_cpu("--inject dead:0 --keep-going").exits(3).says_once(&["not to start"]);
}

#[test]
fn the_suite_measures_links_inside_and_between_nodes() {
    let report = on_two_nodes("--only p2p,tp").passes();
    for link in ["intra-node", "inter-node"] {
        let result =
            results_of(&report, "p2p").into_iter().find(|result| result["params"]["link"] == link).unwrap();
        let pairs = list(&result["pairs"]).iter().map(|pair| counts(&pair["ranks"])).collect_vec();
        assert!(pairs.iter().all(|pair| (pair[0] / 2 == pair[1] / 2) == (link == "intra-node")), "{pairs:?}");
        assert_eq!(
            pairs.concat().into_iter().counts().into_values().collect_vec(),
            [1 + usize::from(link == "inter-node"); 4]
        );
    }
}

#[test]
fn poor_placement_is_a_finding_and_no_failure() {
    let report = quick_cpu("gemm --size 32").under("taskset -c 0").passes();
    assert_eq!(
        codes(&report).contains(&"one_core"),
        count(&report["ranks"][0]["host_cores"]) > 1,
        "{report:#}"
    );
    let report = quick_cpu("gemm --size 32").under("taskset -c 0").on_ranks(2).passes();
    assert!(
        codes(&report).iter().any(|code| ["shared_cores", "more_ranks_than_cores"].contains(code)),
        "{report:#}"
    );
}

#[test]
fn an_error_or_a_killed_rank_ends_the_job_at_once() {
    for fault in ["error", "kill", "panic"] {
        let ran = quick_cpu(&format!("--inject {fault}:1")).on_ranks(3).alone().run();
        assert!(ran.status != Some(0) && ran.took < Duration::from_secs(10), "{:?}: {ran}", ran.took);
        assert_eq!(ran.report()["run"]["complete"], false);
    }
}

#[test]
fn a_wrong_result_names_its_rank_host_and_case() {
    let report = on_two_nodes("gemm --size 32 --kernel best --dtype fp32 --inject nan:2").exits(1).report();
    let finding = &report["findings"][0];
    assert_eq!(finding["code"], "wrong_result");
    assert!(counts(&finding["ranks"]) == [2] && list(&finding["hosts"]) == ["n1"], "{finding:#}");
    assert!(text(&finding["message"]).contains("gemm/cpu/best/fp32/nt/32x32x32/burst"), "{finding:#}");
}

const MANY_CASES: &str = "gemm --device cpu --kernel best --size 16:9000:+1 --duration 0.05 --output r.json";

fn assert_partial(ran: &Ran) {
    let report = read_json(&ran.folder().join("r.json"));
    assert!(report["run"]["complete"] == false && report["results"][0]["status"] == "passed", "{ran}");
}

#[test]
fn a_signal_leaves_a_whole_report_of_the_finished_results() {
    for signal in ["TERM", "KILL"] {
        let wait = "until grep -qs passed r.json; do sleep 0.05; done";
        assert_partial(&shell(&format!("$0 {MANY_CASES} & {wait}; kill -{signal} $!; wait")).run());
    }
}

/// A limit on the size of files, set once MPI has started, fails a write as a full disk does.
#[test]
fn a_full_disk_keeps_the_last_report_and_the_summary_has_the_rest() {
    let limit = "until [ -f r.json ]; do sleep 0.01; done; prlimit --pid $! --fsize=20000";
    let ran = shell(&format!("$0 {} & {limit}; wait $!", MANY_CASES.replace("9000", "40")))
        .on_the_real_clock()
        .exits(3);
    ran.says_once(&["cannot write the report"]);
    assert!(ran.stdout.contains("50 passed"), "{ran}");
    assert_partial(&ran);
}

#[test]
fn jobs_of_one_second_take_different_names() {
    let ran = shell("for job in 1 2 3; do $0 gemm --device cpu --quick --size 8 & done; wait").exits(0);
    assert_eq!(ran.saved().len(), 3, "{ran}");
}

#[test]
fn the_report_says_where_the_time_went() {
    let report = quick_cpu("--only gemm,p2p,tp --profile").on_ranks(2).on_the_real_clock().exits(0).report();
    let spent = &report["run"]["spent"];
    let parts = ["compute", "communication", "other"].map(|part| number(&spent[part]));
    assert!(
        parts.iter().all(|&part| part > 0.0)
            && parts.iter().sum::<f64>() <= number(&report["run"]["seconds"]),
        "{spent:#}"
    );
    let calls = list(&spent["calls"]);
    assert_eq!(
        calls.iter().map(|calls| text(&calls["call"])).collect_vec(),
        ["all-gather", "all-reduce", "send-receive"]
    );
    assert!(list(&report["results"]).iter().all(|result| has_label(result, "profiled")), "{report:#}");

    let report = quick_cpu("collective --op all-reduce --bytes 4K").on_ranks(2).passes();
    let calls = &report["run"]["spent"]["calls"][0];
    assert_close(&calls["bytes"], 4096.0 * number(&calls["count"]));
}
