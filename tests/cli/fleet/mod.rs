//! The verdict on simulated and on replayed fleets.

mod blame;
mod cliffs;
mod known_inputs;
mod over_time;
mod properties;
mod scenario;
mod scores;

use std::{
    collections::{BTreeSet, HashMap},
    env,
    path::PathBuf,
};

use itertools::Itertools;
use serde_json::{Value, json};

use crate::{simulator::*, support::*};

impl Run {
    fn healthy(self) -> Self {
        self.case(GEMM, |_| 1.0).case(TO_GPU, |_| 1.0)
    }

    /// Adds copies between all GPUs of each host, at `rate` of their two ranks.
    fn peer_copies(self, rate: impl Fn([usize; 2]) -> f64) -> Self {
        let machine = self.machine;
        peer_copies(&machine)
            .into_iter()
            .fold(self, |run, case| run.measure(case, |ends| machine.pair_rate / rate([ends[0], ends[1]])))
    }

    /// Adds a test of every pair of ranks on different hosts, in which a pair takes `factor` times as long as usual.
    fn links(self, test: &'static str, factor: impl Fn([usize; 2]) -> f64) -> Self {
        let case = Case::P2p { test, buffers: "hh", link: "inter-node", pairs: "all" };
        self.measure(case, |ends| factor([ends[0], ends[1]]))
    }
}

fn slower_if(is_slow: bool, factor: f64) -> f64 {
    if is_slow { factor } else { 1.0 }
}

fn command(command: &str, runs: &[Run]) -> Launch {
    with_files(command, &runs.iter().map(|run| run.json.clone()).collect_vec())
}

/// The hosts that are not `ok`, as in `n1 faulty slow_rank`.
fn verdicts(report: &Value) -> Vec<String> {
    let verdict = |host: &Value| {
        format!(
            "{} {} {}",
            text(&host["host"]),
            text(&host["status"]),
            list(&host["codes"]).iter().map(text).join(" ")
        )
    };
    list(&report["hosts"]).iter().filter(|host| host["status"] != "ok").map(verdict).collect()
}

fn warnings(report: &Value) -> Vec<&str> {
    list(&report["findings"])
        .iter()
        .filter(|finding| finding["severity"] != "info")
        .map(|finding| text(&finding["message"]))
        .collect()
}

/// Judges the runs as one. The verdict must be the same when the merged report is read again.
#[track_caller]
fn judged(runs: &[Run]) -> Value {
    let report = command("report --format json", runs).run().json();
    assert_eq!(
        with_files("report --format json", std::slice::from_ref(&report)).run().json()["hosts"],
        report["hosts"]
    );
    report
}

const NOBODY: [&str; 0] = [];

/// One for each seed in `TPBENCH_TEST_SEEDS`, such as `100-119`, or else for seed 1.
fn generators() -> impl Iterator<Item = fastrand::Rng> {
    let seeds = ids(&env::var("TPBENCH_TEST_SEEDS").unwrap_or("1".into()));
    seeds.into_iter().map(|seed| fastrand::Rng::with_seed(seed as u64))
}

fn test_data(folder: &str) -> Option<PathBuf> {
    let path = env::var_os("TPBENCH_TEST_DATA")
        .and_then(|data| PathBuf::from(data).join(folder).canonicalize().ok());
    if path.is_none() {
        say_skipped(&format!("TPBENCH_TEST_DATA has no {folder}"));
    }
    path
}
