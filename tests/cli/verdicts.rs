//! Findings about the machine, and what `--strict` and `--format hostlist` make of them.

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
fn a_wide_tolerance_lets_a_slow_rank_pass() {
    let Some(launch) = two_nodes("--inject slow:1 --tolerance 900% --format hostlist") else { return };
    assert_eq!(launch.exits(0).stdout, "\n");
    assert!(tpbench("--tolerance fast").exits(2).stderr.contains("10%"));
}
