//! Ranks that hang or crash: the job ends, and its message, report and host list name them.

use std::time::Duration;

use itertools::Itertools;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    stand_ins::{SLOW_DISK, build},
    support::*,
};

/// tpbench on three hosts of one rank each, after a line of shell in which `$RANK` is set. The clock is real,
/// as the watchdog's always is.
fn on_three_hosts(prelude: &str, arguments: &str) -> Launch {
    let script = format!(
        "RANK=${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}
         {prelude}
         TPBENCH_HOST=n$RANK exec $0 {arguments} --device cpu --quick --output r.json"
    );
    Launch::of(["bash", "-c", &script]).args([binary()]).on_ranks(3).env(CLOCK, "")
}

/// Runs `commands` on one rank's process, `$$`, during the first case.
fn meanwhile(rank: usize, commands: &str) -> String {
    format!(
        "[ $RANK = {rank} ] && (until [ -f r.json ]; do sleep 0.1; done; sleep 0.5; {commands}) &>/dev/null &"
    )
}

const LONG_CASE: &str = "gemm --size 64 --duration 30 --format json";

/// Asserts that the saved and the printed report both have this rank as the only one lost, and never pass.
#[track_caller]
fn assert_lost(ran: &Ran, rank: usize, reason: &str) {
    let report = read_json(&ran.folder().join("r.json"));
    let [lost] = list(&report["run"]["lost"]) else { panic!("{report:#}\n{ran}") };
    assert!(lost["host"] == format!("n{rank}") && counts(&lost["ranks"]) == [rank], "{lost:#}\n{ran}");
    assert!(text(&lost["reason"]).contains(reason), "{lost:#}");
    assert!(report["run"]["complete"] == false && report["run"]["outcome"] != "passed", "{report:#}");
    let printed = serde_json::Deserializer::from_str(&ran.stdout).into_iter::<Value>().next();
    assert_eq!(printed.and_then(Result::ok), Some(report), "{ran}");
}

#[track_caller]
fn assert_only_the_report_is_left(ran: &Ran) {
    let left = ran.folder().read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect_vec();
    assert_eq!(left, ["r.json"], "{ran}");
}

#[test]
fn a_stalled_rank_is_named_with_its_case_and_the_others_are_not() {
    for rank in [0, 2] {
        let ran = on_three_hosts("", &format!("tp --inject stall:{rank} --timeout 1 --format json"))
            .alone()
            .exits(4);
        ran.says_once(&["tp/cpu/column", &format!(": rank {rank} on n{rank} did not arrive"), "--timeout"]);
        assert_lost(&ran, rank, "did not arrive: tp/cpu/column");
        assert_eq!(read_json(&ran.folder().join("r.json"))["run"]["outcome"], "timed_out");
        assert_only_the_report_is_left(&ran);
    }
}

/// Its own watchdog is frozen with it. For rank 0, another rank then has to complete the report.
#[test]
fn a_frozen_rank_is_named_too() {
    for rank in [0, 1] {
        let freeze = "kill -STOP $$; until grep -qs lost r.json || ((SECONDS > 60)); do sleep 0.2; done; sleep 2; kill -KILL $$";
        let ran = on_three_hosts(&meanwhile(rank, freeze), &format!("{LONG_CASE} --timeout 2")).exits(4);
        ran.says_once(&["gemm/cpu/", &format!(": rank {rank} on n{rank} did not answer")]);
        assert_lost(&ran, rank, "did not answer");
    }
}

#[test]
fn an_error_or_a_panic_is_in_the_report() {
    for (fault, rank) in [("error", 1), ("panic", 0), ("panic", 2)] {
        let ran = on_three_hosts("", &format!("--inject {fault}:{rank} --format json")).exits(3);
        assert_lost(&ran, rank, &format!("--inject asked for this {fault}"));
        assert_only_the_report_is_left(&ran);
    }
}

#[test]
fn the_host_list_has_only_the_host_that_hung_or_crashed() {
    for (fault, status) in [("stall", 4), ("panic", 3)] {
        let arguments =
            format!("stream --threads 1 --bytes 4K --inject {fault}:1 --timeout 3 --format hostlist");
        let ran = on_three_hosts("", &arguments).exits(status);
        assert_eq!(ran.stdout.lines().next(), Some("n1"), "{ran}");
    }
}

#[test]
fn the_report_of_a_job_that_was_killed_outright_never_passes() {
    let ran = on_three_hosts("", "--inject kill:1").run();
    assert_ne!(ran.status, Some(0), "{ran}");
    let report = read_json(&ran.folder().join("r.json"));
    assert_eq!(report["run"]["complete"], false);
    let judged = with_files("report --format json", &[report]).exits(3).json();
    assert_eq!(judged["run"]["outcome"], "incomplete");
}

#[test]
fn a_segmentation_fault_is_in_the_report() {
    let ran = on_three_hosts(&format!("ulimit -c 0; {}", meanwhile(1, "kill -SEGV $$")), LONG_CASE).run();
    assert_ne!(ran.status, Some(0), "{ran}");
    assert_lost(&ran, 1, "SIGSEGV");
}

#[test]
fn a_slow_file_system_neither_loses_the_message_nor_blames_rank_0() {
    let folder = TempDir::new().unwrap();
    let slow = format!("export LD_PRELOAD={}", build(SLOW_DISK, "", folder.path(), "slow.so").display());
    let ran = on_three_hosts(&slow, "gemm --size 32 --inject stall:1 --timeout 2 --format json").exits(4);
    ran.says_once(&[": rank 1 on n1 did not arrive"]);
    assert_lost(&ran, 1, "did not arrive");
}

/// A save takes longer than a case may, and so long that most cases must go without one.
#[test]
fn saving_counts_against_no_timeout_and_is_rationed() {
    let folder = TempDir::new().unwrap();
    let slow = format!("export LD_PRELOAD={}", build(SLOW_DISK, "", folder.path(), "slow.so").display());
    let ran = on_three_hosts(
        &slow,
        "stream --test copy --threads 1 --bytes 64:256:+8 --iterations 2 --timeout 2.5",
    )
    .exits(0);
    assert!(ran.took < Duration::from_secs(40), "25 cases took {:?}", ran.took);
}

#[test]
fn a_hang_in_mpi_init_ends_the_job() {
    let ran = on_three_hosts("[ $RANK = 2 ] && exec sleep 100", "gemm --start-timeout 1")
        .alone()
        .times_out_starting();
    ran.says_once(&["starting MPI has not finished in 1 s", "--start-timeout"]);
}
