//! The verdict on made-up and on replayed fleets. This file builds the made-up ones.

mod blame;
mod over_time;
mod scores;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::*;

const GEMM: &str = "gemm/cuda/best/bf16/nt/8192x8192x8192/sustained";
const TO_GPU: &str = "copy/cuda/h2d/ce/together/268435456";
const TO_HOST: &str = "copy/cuda/d2h/ce/together/268435456";

/// A made-up run in the first release's format.
#[derive(Clone)]
struct Run(Value);

fn real_result(start: &str) -> Value {
    list(&real_report()["results"])
        .iter()
        .find(|result| text(&result["case"]).starts_with(start))
        .unwrap()
        .clone()
}

impl Run {
    /// `per_host` GPUs on each of the hosts, which are named `n0`, `n1` and so on.
    fn on(hosts: impl IntoIterator<Item = usize>, per_host: usize) -> Self {
        let mut report = real_report();
        let rank = |(rank, (host, local)): (usize, (usize, usize))| {
            let mut own = report["ranks"][0].clone();
            own["rank"] = json!(rank);
            own["host"] = json!(format!("n{host}"));
            own["local_rank"] = json!(local);
            own["visible_gpus"] = json!(per_host);
            own["nic"] = json!(format!("hsn{local}"));
            own["device"]["uuid"] = json!(format!("GPU-{host}-{local}"));
            own["device"]["pci"] = json!(format!("000{local}:01:00.0"));
            own
        };
        report["ranks"] = hosts.into_iter().cartesian_product(0..per_host).enumerate().map(rank).collect();
        report["run"]["id"] = json!(format!("run on {}", report["ranks"][0]["host"]));
        report["results"] = json!([]);
        report["scaling"] = json!([]);
        report["findings"] = json!([]);
        Self(report)
    }

    fn set(mut self, pointer: &str, value: Value) -> Self {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        self.0.pointer_mut(parent).unwrap()[key] = value;
        self
    }

    fn on_night(self, night: usize) -> Self {
        self.set("/run/started", json!(format!("2026-02-{:02}T01:00:00Z", night + 1)))
            .set("/run/id", json!(format!("night {night}")))
    }

    /// Adds a result in which each rank takes `factor` times as long as in `result`.
    fn with(mut self, mut result: Value, factor: impl Fn(usize) -> f64) -> Self {
        let ranks = list(&self.0["ranks"]).len();
        let median = number(&result["seconds"]["median"]);
        let typical = (0..ranks).map(&factor).sorted_by(f64::total_cmp).nth((ranks - 1) / 2).unwrap();
        for key in ["median", "mean", "min", "p95"] {
            result["seconds"][key] = json!(typical * number(&result["seconds"][key]));
        }
        for key in ["/metrics/flops_per_second", "/metrics/bytes_per_second"] {
            result.pointer_mut(key).into_iter().for_each(|rate| *rate = json!(number(rate) / typical));
        }
        result["members"] = json!(format!("0-{}", ranks - 1));
        result["rank_count"] = json!(ranks);
        let telemetry = vec![real_result(GEMM)["telemetry"].clone(); ranks];
        result["per_rank"] = json!({"seconds": (0..ranks).map(|rank| median * factor(rank)).collect_vec(), "telemetry": telemetry});
        self.0["results"].as_array_mut().unwrap().push(result);
        self
    }

    fn case(self, name: &str, factor: impl Fn(usize) -> f64) -> Self {
        self.with(real_result(name), factor)
    }

    fn healthy(self) -> Self {
        self.case(GEMM, |_| 1.0).case(TO_GPU, |_| 1.0)
    }

    /// Adds copies to the GPU at each distance in a host of four, at `rate` of their two ranks.
    fn peer_copies(self, rate: impl Fn([usize; 2]) -> f64) -> Self {
        (1..4).fold(self, |run, distance| {
            let mut result = real_result(TO_GPU);
            result["case"] = json!(format!("copy/cuda/d2d+{distance}/ce/together/268435456"));
            result["params"]["test"] = json!("d2d");
            result["params"]["peer"] = json!(distance);
            let usual = number(&result["metrics"]["bytes_per_second"]);
            run.with(result, |rank| usual / rate([rank, rank / 4 * 4 + (rank + distance) % 4]))
        })
    }

    /// Adds a test of every pair of ranks on different hosts, in which a pair takes `factor` times as long as usual.
    fn links(self, test: &str, factor: impl Fn([usize; 2]) -> f64) -> Self {
        let hosts = list(&self.0["ranks"]).iter().map(|rank| rank["host"].clone()).collect_vec();
        let pairs = (0..hosts.len()).array_combinations().filter(|&[a, b]| hosts[a] != hosts[b]);
        let mut result = real_result(&format!("p2p/cpu/{test}/"));
        result.as_object_mut().unwrap().remove("reason");
        result["case"] = json!(text(&result["case"]).replace("intra-node", "inter-node"));
        result["params"]["link"] = json!("inter-node");
        result["status"] = json!("passed");
        result["seconds"] =
            json!({"median": 2e-4, "mean": 2e-4, "min": 1.99e-4, "p95": 2.01e-4, "samples": 5});
        result["metrics"] = if test == "bw" { json!({"bytes_per_second": 2.1e10}) } else { json!({}) };
        result["pairs"] = pairs
            .map(|ends| json!({"ranks": ends, "link": "inter-node", "seconds": 2e-4 * factor(ends)}))
            .collect();
        self.with(result, |_| 1.0)
    }

    /// Puts hosts of one GPU under switches, so many under each.
    fn under_switches(self, hosts: usize) -> Self {
        (0..list(&self.0["ranks"]).len()).fold(self, |run, rank| {
            run.set(&format!("/ranks/{rank}/switches"), json!(["top", format!("leaf{}", rank / hosts)]))
        })
    }
}

fn slower_if(is_slow: bool, factor: f64) -> f64 {
    if is_slow { factor } else { 1.0 }
}

fn command(command: &str, runs: &[Run]) -> Launch {
    with_files(command, &runs.iter().map(|run| run.0.clone()).collect_vec())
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
