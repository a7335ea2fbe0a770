//! What `burn` and `memtest` show while they run, and keep when they are stopped.

use serde_json::{Value, json};

use super::saved;
use crate::support::*;

/// Runs for 90 s, unless it gets `signal` once the report has the wrong result and the log a rate.
pub fn stopped(launcher: &str, arguments: &str, signal: &str) -> Ran {
    let script = format!(
        "set -m; {launcher} $0 {arguments} --duration 90s --output r.json 2>log &
         until grep -qs wrong_result r.json && grep -q 'so far: ' log; do kill -0 $! || break; sleep 0.05; done
         kill -{signal} $!; wait; cat log >&2"
    );
    Launch::of(["bash", "-c", &script]).args([binary()]).on_the_real_clock().run()
}

/// Asserts that the log and the report both name the rank, and returns each host's status.
#[track_caller]
pub fn assert_keeps_the_fault(ran: &Ran, rank: usize, unit: &str) -> Value {
    let lines = || ran.stderr.lines();
    let is_alarm =
        |line: &&str| line.starts_with(&format!("rank {rank} on ")) && line.contains(" is wrong: ");
    assert_eq!(lines().filter(is_alarm).count(), 1, "{ran}");
    assert!(lines().any(|line| line.contains("so far: ") && line.contains(unit)), "{ran}");
    let report = saved(ran);
    let finding = &report["findings"][0];
    assert!(finding["code"] == "wrong_result" && counts(&finding["ranks"]) == [rank], "{report:#}");
    assert!(
        report["run"]["outcome"] == "incomplete" && report["results"][0]["status"] == "failed",
        "{report:#}"
    );
    for format in ["text", "html", "csv", "prometheus"] {
        with_files(&format!("report --format {format}"), std::slice::from_ref(&report)).exits(3);
    }
    list(&report["hosts"]).iter().map(|host| host["status"].clone()).collect()
}

#[test]
fn a_burn_or_a_memory_test_that_is_stopped_or_killed_keeps_its_wrong_result() {
    let burn = "burn --device cpu --size 45 --inject bitflip:0";
    let memtest = "memtest --device cpu --bytes 64K --inject bitflip:0";
    for (arguments, signal, unit) in
        [(burn, "INT", "FLOP/s"), (burn, "KILL", "FLOP/s"), (memtest, "TERM", "B/s")]
    {
        let ran = stopped("", arguments, signal);
        assert_eq!(assert_keeps_the_fault(&ran, 0, unit), json!(["faulty"]));
        assert!(signal == "KILL" || ran.stdout.contains("gave a wrong result"), "{ran}");
    }
}

#[test]
fn a_burn_that_ends_has_one_result_for_its_wrong_ranks_and_leaves_no_other_file() {
    let ran = quick_cpu("burn --size 45 --inject bitflip:1 --output r.json").on_ranks(2).exits(1);
    let report = saved(&ran);
    let [result] = list(&report["results"]) else { panic!("{report:#}") };
    assert!(result["members"] == "0-1" && counts(&result["check"]["failed_ranks"]) == [1], "{result:#}");
    assert_eq!(std::fs::read_dir(ran.folder()).unwrap().count(), 1, "{ran}");
}
