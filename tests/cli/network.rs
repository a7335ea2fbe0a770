//! Several hosts on one machine, each with its own name and network namespace, joined by cables of a known speed.

use itertools::Itertools;
use serde_json::Value;

use crate::{replicas::check_replicas, support::*};

const CABLE_BYTES_PER_SECOND: f64 = 400e6 / 8.0;

/// See `network.sh`.
fn on_hosts(slots: &str, slow: &str, launch: Launch) -> Option<Launch> {
    let search = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
    let trial = "ip link add one type veth peer name two && tc qdisc add dev one root tbf rate 1mbit burst 9kb limit 9kb";
    let able =
        Launch::of(["unshare", "--net", "--mount", "--uts", "sh", "-c", trial]).env("PATH", &search).run();
    if able.status != Some(0) || !is_open_mpi() {
        say_skipped(&format!("it needs Open MPI, and root with iproute2, veth and tbf: {}", able.stderr));
        return None;
    }
    let launch = launch.file("network.sh", include_str!("network.sh")).env("PATH", search);
    Some(launch.under(&format!("unshare --net --mount --uts bash network.sh {slots} {slow}")))
}

fn hosts(report: &Value) -> Vec<&str> {
    list(&report["ranks"]).iter().map(|rank| text(&rank["host"])).collect()
}

#[test]
fn slow_link_names_the_host_with_the_slow_cable_once() {
    let p2p = quick_cpu("p2p --test bw --pairs all --bytes 512K --window 4 --strict --format hostlist");
    let Some(launch) = on_hosts("1,1,1,1", "n2", p2p.on_the_real_clock()) else { return };
    let ran = launch.exits(1);
    let report = ran.report();
    assert_eq!((hosts(&report), ran.stdout.as_str()), (vec!["n0", "n1", "n2", "n3"], "n2\n"), "{ran}");
    // A link that was disturbed once, and that the repeats cleared, is information.
    let accusations = list(&report["findings"]).iter().filter(|finding| finding["severity"] != "info");
    let [finding] = accusations.collect_vec()[..] else { panic!("{report:#}") };
    assert!(
        finding["code"] == "slow_link" && text(&finding["message"]).contains("3 of its 3 inter-node"),
        "{finding}"
    );
    assert!(number(&report["results"][0]["metrics"]["bytes_per_second"]) < 1.1 * CABLE_BYTES_PER_SECOND);
}

#[test]
fn a_slow_trunk_between_two_halves_is_found_at_its_size() {
    let all_reduce = || {
        tpbench(
            "collective --op all-reduce --bytes 1M --ranks 2,4 --device cpu --iterations 1 --warmup 0 --strict",
        )
    };
    let Some(launch) = on_hosts("1,1,1,1", "trunk", all_reduce().on_the_real_clock()) else { return };
    let report = launch.exits(1).report();
    let warnings = list(&report["findings"]).iter().filter(|finding| finding["severity"] != "info");
    let [finding] = warnings.collect_vec()[..] else { panic!("{report:#}") };
    assert!(text(&finding["message"]).contains("breaks down at 4 ranks on 4 hosts"), "{finding}");
    assert!(finding["figures"]["repeated"] == true && list(&finding["hosts"]).is_empty(), "{finding}");
    on_hosts("1,1,1,1", "none", all_reduce().on_the_real_clock()).unwrap().passes();
}

#[test]
fn replicas_are_right_across_hosts_and_find_a_slow_trunk() {
    let layer = "--layer column --tokens 2 --hidden 512 --ffn 512 --overlap none --device cpu";
    let scale =
        tpbench(&format!("scale {layer} --tp 1 --mode weak --ranks 2,4 --iterations 1 --warmup 0 --strict"));
    let Some(launch) = on_hosts("1,1,1,1", "trunk", scale.on_the_real_clock()) else { return };
    let report = launch.exits(1).report();
    check_replicas(&report, 1, &[2, 4]);
    assert_eq!(report["scaling"][0]["points"][1]["limit"], "data_parallel");
    let warnings = list(&report["findings"]).iter().filter(|finding| finding["severity"] != "info");
    let [finding] = warnings.collect_vec()[..] else { panic!("{report:#}") };
    let cause = "the data-parallel column layer (burst) breaks down at 4 ranks on 4 hosts";
    assert!(text(&finding["message"]).starts_with(cause), "{finding}");
    // The trunk has a twentieth of a cable's rate.
    assert!(number(&finding["figures"]["rate"]) < 0.1 * CABLE_BYTES_PER_SECOND, "{finding}");
}

#[test]
fn the_suite_crosses_nodes_of_unequal_size() {
    let Some(launch) = on_hosts("2,1,1", "none", quick_cpu("--warmup 0")) else { return };
    let report = launch.passes();
    assert_eq!(hosts(&report), ["n0", "n0", "n1", "n2"]);
    assert!(list(&report["results"]).iter().all(|result| result["status"] == "passed"), "{report:#}");
    let links = results_of(&report, "p2p").into_iter().map(|result| text(&result["params"]["link"]));
    assert_eq!(links.unique().collect_vec(), ["intra-node", "inter-node"]);
}
