//! Pinning on this machine, as read back from the kernel.

use std::{collections::BTreeSet, fs};

use itertools::Itertools;
use serde_json::Value;

use crate::support::*;

/// A list of this process's, such as `Cpus_allowed_list`.
fn allowed(key: &str) -> BTreeSet<usize> {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    ids(status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).unwrap().trim())
}

fn cpus(rank: &Value) -> BTreeSet<usize> {
    ids(text(&rank["cpus"]))
}

fn topo(flags: &str) -> Launch {
    tpbench(&format!("topo --device cpu --format json {flags}"))
}

fn ranks(launch: Launch) -> Vec<Value> {
    list(&launch.exits(0).json()["ranks"]).to_vec()
}

/// Allowed CPUs on two different cores, if there are two.
fn two_cores() -> Option<[usize; 2]> {
    let all = allowed("Cpus_allowed_list");
    let first = *all.first()?;
    let siblings = format!("/sys/devices/system/cpu/cpu{first}/topology/thread_siblings_list");
    let siblings = fs::read_to_string(siblings).map_or([first].into(), |list| ids(list.trim()));
    let pair = all.difference(&siblings).next().map(|&second| [first, second]);
    if pair.is_none() {
        say_skipped("it needs two cores");
    }
    pair
}

#[test]
fn a_lone_rank_stays_on_allowed_cpus_and_memory() {
    let [rank] = &ranks(topo(""))[..] else { panic!("not one rank") };
    assert!(cpus(rank).is_subset(&allowed("Cpus_allowed_list")), "{rank:#}");
    let (numa, nodes) = (counts(&rank["numa"]), allowed("Mems_allowed_list"));
    assert!(!numa.is_empty() && numa.iter().all(|node| nodes.contains(node)), "{rank:#}");
    assert_eq!(rank["shares_cores"], false);
}

#[test]
fn two_ranks_get_a_core_each() {
    let Some([first, second]) = two_cores() else { return };
    let ranks = ranks(topo("").under(&format!("taskset --cpu-list {first},{second}")).on_ranks(2));
    assert_eq!(ranks.iter().flat_map(cpus).sorted().collect_vec(), [first, second]);
    assert!(ranks.iter().all(|rank| rank["shares_cores"] == false && rank["threads"] == 1), "{ranks:#?}");
}

#[test]
fn no_pin_keeps_the_launchers_binding() {
    let Some([first, second]) = two_cores() else { return };
    let ranks = ranks(topo("--no-pin").under(&format!("taskset --cpu-list {first},{second}")).on_ranks(2));
    assert_eq!(ranks.len(), 2);
    for rank in ranks {
        assert_eq!(cpus(&rank), [first, second].into());
        assert_eq!(rank["shares_cores"], true);
    }
}

#[test]
fn ranks_confined_to_one_cpu_stay_there_and_their_times_are_labelled() {
    let cpu = *allowed("Cpus_allowed_list").last().unwrap();
    let report = quick_cpu("gemm --size 32").under(&format!("taskset --cpu-list {cpu}")).on_ranks(2).passes();
    assert_eq!(list(&report["ranks"]).iter().flat_map(cpus).collect_vec(), [cpu, cpu]);
    let labelled = |result: &&Value| has_label(result, "oversubscribed");
    assert!(results_of(&report, "gemm").iter().all(labelled), "{report:#}");
}

#[test]
fn topo_shows_the_ranks_of_a_real_run_and_saves_nothing() {
    let shown = topo("").on_ranks(3).exits(0);
    assert!(shown.saved().is_empty(), "{shown}");
    assert_eq!(shown.json()["ranks"], quick_cpu("gemm --size 32").on_ranks(3).passes()["ranks"]);
}
