//! A report in today's format, built one result at a time.

use itertools::Itertools;
use serde_json::{Value, json};

use super::{Case, H200, Machine, UNKNOWN, Variation, bus_factor};

const CORES_PER_RANK: usize = 12;

/// One job's report. Its hosts are named `n0`, `n1` and so on.
#[derive(Clone)]
pub struct Run {
    pub json: Value,
    pub machine: Machine,
}

impl Run {
    /// A complete run without results, in which every GPU and NIC is in a good state.
    pub fn new(machine: Machine, hosts: impl IntoIterator<Item = usize>) -> Self {
        let seats = hosts.into_iter().cartesian_product(0..machine.gpus);
        let ranks = seats.enumerate().map(|(number, (host, local))| rank(&machine, number, host, local));
        let json = json!({
            "schema": 1,
            "kind": "run",
            "run": {
                "seconds": 80.0, "complete": true, "outcome": "passed", "command": ["tpbench"], "version": "0.1.0",
                "seed": 1, "tags": {"simulated": "yes"}, "environment": {},
                "libraries": {"mpi": "Open MPI v4.1.6", "cuda": "13.0", "driver": "580.178.04", "nccl": "2.28.3"},
            },
            "ranks": ranks.collect_vec(),
            "results": [], "scaling": [], "findings": [],
        });
        Self { json, machine }.on_night(0)
    }

    /// On hosts with so many H200s each.
    pub fn on(hosts: impl IntoIterator<Item = usize>, gpus: usize) -> Self {
        Self::new(Machine { gpus, ..H200 }, hosts)
    }

    pub fn ranks(&self) -> usize {
        self.json["ranks"].as_array().unwrap().len()
    }

    /// Sets what a JSON pointer names, whose parent must exist.
    pub fn set(mut self, pointer: &str, value: Value) -> Self {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        self.json.pointer_mut(parent).unwrap()[key] = value;
        self
    }

    /// Counted from the first of February.
    pub fn on_night(self, night: usize) -> Self {
        let started = "2026-02-01T01:00:00Z".parse::<jiff::Timestamp>().unwrap()
            + jiff::SignedDuration::from_hours(24 * night as i64);
        let id = format!("night {night} on {}", self.json["ranks"][0]["host"].as_str().unwrap());
        self.set("/run/started", json!(started.to_string())).set("/run/id", json!(id))
    }

    /// Gives each host the name that follows from its place in the job.
    pub fn named(mut self, name: impl Fn(usize) -> String) -> Self {
        for rank in 0..self.ranks() {
            self.json["ranks"][rank]["host"] = json!(name(rank / self.machine.gpus));
        }
        self
    }

    /// Puts so many hosts under each switch.
    pub fn under_switches(mut self, hosts: usize) -> Self {
        for rank in 0..self.ranks() {
            let leaf = format!("leaf{}", rank / self.machine.gpus / hosts);
            self.json["ranks"][rank]["switches"] = json!(["top", leaf]);
        }
        self
    }

    /// Adds a case of lone ranks, each of which takes `factor` times as long as it should.
    pub fn case(self, case: Case, factor: impl Fn(usize) -> f64) -> Self {
        self.measure(case, |ranks| factor(ranks[0]))
    }

    /// Adds any case, if the job has the ranks for it. `factor` gets a rank, a pair or a group.
    pub fn measure(self, case: Case, factor: impl Fn(&[usize]) -> f64) -> Self {
        let machine = self.machine;
        let time =
            |ranks: Vec<usize>| Timed { seconds: case.seconds(&machine, &ranks) * factor(&ranks), ranks };
        let times = case.subjects(&machine, self.ranks()).into_iter().map(time).collect_vec();
        self.with_times(case, &times)
    }

    pub fn with_times(mut self, case: Case, times: &[Timed]) -> Self {
        if !times.is_empty() {
            self.json["results"].as_array_mut().unwrap().push(result(&self.machine, case, times));
        }
        self
    }
}

/// The median time of a rank, a pair or a group.
pub struct Timed {
    pub ranks: Vec<usize>,
    pub seconds: f64,
}

fn rank(machine: &Machine, number: usize, host: usize, local: usize) -> Value {
    let shares_cores = machine.has(Variation::SharedCores);
    let cores = machine.gpus * CORES_PER_RANK;
    let own = if shares_cores { 0..cores } else { local * CORES_PER_RANK..(local + 1) * CORES_PER_RANK };
    let mut rank = json!({
        "rank": number, "host": format!("n{host}"), "local_rank": local,
        "cpus": format!("{}-{}", own.start, own.end - 1), "numa": [machine.numa[local % machine.numa.len()]],
        "threads": CORES_PER_RANK, "shares_cores": shares_cores, "host_cores": cores, "allowed_cores": cores,
        "visible_gpus": if machine.has(Variation::HiddenPeers) { 1 } else { machine.gpus },
        "near_gpu": true, "nic": format!("hsn{local}"), "nearest_nic": format!("hsn{local}"),
        "device": {"kind": "cuda", "name": machine.name, "uuid": format!("GPU-{host}-{local}")},
    });
    if machine.name != UNKNOWN.name {
        rank["device"] = device(machine, host, local);
        rank["health"] = health(machine, local);
    }
    rank
}

fn device(machine: &Machine, host: usize, local: usize) -> Value {
    let slice =
        if machine.has(Variation::Mig) { format!(" MIG 3g.{}gb", machine.memory_gib) } else { String::new() };
    json!({
        "kind": "cuda", "name": format!("{}{slice}", machine.name), "uuid": format!("GPU-{host}-{local}"),
        "serial": format!("16549{host:07}{local}"), "pci": format!("000{local}:01:00.0"),
        "compute_capability": format!("{}.0", machine.capability), "multiprocessors": machine.sms,
        "clock_hertz": machine.hertz, "memory_bytes": machine.memory_gib << 30, "cache_bytes": 40 << 20,
        "peak_flops_per_second": {"fp64": machine.peak("fp64"), "fp32": machine.peak("fp32"), "bf16": machine.peak("bf16")},
        "peak_bytes_per_second": machine.memory_peak,
    })
}

fn health(machine: &Machine, local: usize) -> Value {
    let mut health = json!({
        "seconds": 80.0, "ecc_corrected": 0, "ecc_uncorrected": 0, "recovery_action": "none",
        "row_remaps": {"after_corrected_errors": 0, "after_uncorrected_errors": 0, "pending": false, "failed": false},
        "nvlink": {"present": machine.nvlinks.max(12), "up": machine.nvlinks, "went_down": 0},
        "memory_celsius": 66.0, "memory_limit_celsius": 95.0, "occupancy": {"busy": false},
        "power_limit_watts": machine.watts.round() as u32, "ecc_enabled": true,
    });
    match machine.pcie_generation {
        Some(generation) => {
            health["pcie"] = json!({"generation": generation, "width": 16, "most_generation": generation, "most_width": 16});
        }
        None => health["c2c"] = json!({"present": 10, "up": 10, "went_down": 0}),
    }
    if local == 0 {
        let bits = (machine.nic_rate / 12.5e9).ceil() as u64 * 100_000_000_000;
        let port =
            |nic| json!({"name": format!("cxi{nic}"), "was_up": true, "up": true, "bits_per_second": bits});
        health["ports"] = (0..machine.gpus.max(4)).map(port).collect();
    }
    health
}

/// To a picosecond, so that a report has the same digits with every maths library.
fn rounded(seconds: f64) -> f64 {
    (seconds * 1e12).round() / 1e12
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let sorted = values.sorted_by(f64::total_cmp).collect_vec();
    rounded(sorted[(sorted.len() - 1) / 2])
}

fn result(machine: &Machine, case: Case, times: &[Timed]) -> Value {
    // A copy is timed by its sender alone.
    let timers = if matches!(case, Case::PeerCopy { .. }) { 1 } else { usize::MAX };
    let by_rank =
        times.iter().flat_map(|time| time.ranks.iter().take(timers).map(|&rank| (rank, time.seconds)));
    let by_rank = by_rank.into_group_map().into_iter().sorted_by_key(|(rank, _)| *rank);
    let (members, own): (Vec<usize>, Vec<f64>) =
        by_rank.map(|(rank, seconds)| (rank, median(seconds.into_iter()))).unzip();
    let noise = case.noise();
    let scaled = |factor: f64| own.iter().map(|seconds| rounded(factor * seconds)).collect_vec();
    let typical = median(times.iter().map(|time| time.seconds));
    let (name, params) = case.described();
    let labels = [(Variation::SharedCores, "oversubscribed"), (Variation::Profiled, "profiled")];
    let labels = labels.into_iter().filter(|(variation, _)| machine.has(*variation)).map(|(_, label)| label);
    let mut result = json!({
        "case": name, "benchmark": name.split('/').next(), "params": params,
        "device": if case.is_on_cpu() { "cpu" } else { "cuda" }, "resolved": {},
        "rank_count": if timers == 1 || times[0].ranks.len() == 1 { members.len() } else { times[0].ranks.len() },
        "members": members.iter().join(","), "status": "passed", "labels": labels.collect_vec(),
        "check": {"error": 0.0, "limit": 0.01, "coverage": 1.0},
        "seconds": {
            "median": typical, "mean": typical, "min": rounded(noise.min * typical), "p95": rounded(noise.p95 * typical),
            "samples": 10,
        },
        "metrics": metrics(case, typical),
        "per_rank": {"seconds": own, "min": scaled(noise.min), "p95": scaled(noise.p95)},
    });
    if matches!(case, Case::PeerCopy { .. } | Case::P2p { .. }) {
        let link = params["link"].as_str().unwrap_or("intra-node");
        let pair = |Timed { ranks, seconds }: &Timed| {
            let [min, seconds, p95] = [noise.min, 1.0, noise.p95].map(|factor| rounded(factor * seconds));
            json!({"ranks": ranks, "link": link, "seconds": seconds, "min": min, "p95": p95})
        };
        result["pairs"] = times.iter().map(pair).collect();
    } else if !case.is_on_cpu() && times[0].ranks.len() == 1 {
        result["telemetry"] = telemetry(machine, case, typical);
        result["per_rank"]["telemetry"] =
            own.iter().map(|&seconds| telemetry(machine, case, seconds)).collect();
    }
    if matches!(case, Case::AllReduce { .. }) && times.len() > 1 {
        let slowest = times.iter().max_by(|a, b| a.seconds.total_cmp(&b.seconds)).unwrap();
        result["worst"] =
            json!({"members": slowest.ranks.iter().join(","), "seconds": rounded(slowest.seconds)});
    }
    if case == Case::Burn {
        let burn =
            |(rank, seconds)| json!({"rank": rank, "operations": (60.0 / seconds) as usize, "seconds": 60.0});
        result["burn"] = members.iter().zip(&own).map(burn).collect();
    }
    result
}

fn metrics(case: Case, seconds: f64) -> Value {
    let rate = case.work() / seconds;
    match case {
        Case::P2p { test: "latency", .. } => json!({}),
        Case::AllReduce { width } => {
            json!({"bytes_per_second": rate, "bus_bytes_per_second": rate * bus_factor(width)})
        }
        _ if case.computes() => json!({"flops_per_second": rate}),
        _ => json!({"bytes_per_second": rate}),
    }
}

/// A sustained GEMM runs at the power limit, and its rate follows its clock.
fn telemetry(machine: &Machine, case: Case, seconds: f64) -> Value {
    if matches!(case, Case::Gemm { regime: "sustained", .. } | Case::Burn) {
        let share = case.work() / seconds / machine.peak("bf16");
        let hertz = (machine.hertz * (share / 0.88).min(1.0)).round();
        json!({"clock_hertz": hertz, "watts": machine.watts, "celsius": 66.0, "throttle": ["power_cap"]})
    } else {
        json!({"clock_hertz": machine.hertz, "watts": 0.5 * machine.watts, "celsius": 48.0, "throttle": []})
    }
}
