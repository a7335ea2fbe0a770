//! A fleet with noise and faults. The noise of a time follows from the seed, the part, the case and the night alone, so
//! two clusters that differ in a fault differ in nothing else.

use std::{f64::consts::TAU, ops::Range};

use fastrand::Rng;
use itertools::Itertools;
use serde_json::{Value, json};

use super::{Case, Machine, Resource, Run};

pub const HOSTS_PER_SWITCH: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Nothing but the times shows it.
    Slow(Resource),
    /// Only the NVLinks between a GPU and its neighbour are slow.
    SlowPair,
    /// A PCIe link has half of its lanes.
    NarrowPcie,
    /// A GPU slows down for heat.
    Hot,
    EccErrors,
    FailedRemap,
    PortWentDown,
    WrongResults,
    /// A rank stalls after the first case, and the job times out.
    Hang,
}

pub const FAULTS: [Fault; 15] = {
    use {Fault::*, Resource::*};
    [
        Slow(Compute),
        Slow(Memory),
        Slow(HostMemory),
        Slow(HostLink),
        Slow(Nvlink),
        Slow(Nic),
        Slow(Collectives),
        SlowPair,
        NarrowPcie,
        Hot,
        EccErrors,
        FailedRemap,
        PortWentDown,
        WrongResults,
        Hang,
    ]
};

/// Which GPUs, with their cores and NICs, have a fault.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Part,
    /// The first three quarters of a node.
    MostOfNode,
    Node,
    /// All hosts under one switch.
    Switch,
    Fleet,
}

#[derive(Clone, Copy, Debug)]
pub struct Planted {
    pub fault: Fault,
    pub reach: Reach,
    /// A GPU within its reach, counted through the fleet.
    pub gpu: usize,
    /// How many times as long the slowed resource takes.
    pub factor: f64,
    /// The first night that has it.
    pub since: usize,
}

impl Planted {
    pub fn new(fault: Fault, reach: Reach, gpu: usize, factor: f64) -> Self {
        Self { fault, reach, gpu, factor, since: 0 }
    }

    pub fn reaches(&self, machine: &Machine, gpu: usize) -> bool {
        let in_same = |size: usize| gpu / size == self.gpu / size;
        match self.reach {
            Reach::Part => gpu == self.gpu,
            Reach::MostOfNode => in_same(machine.gpus) && 4 * (gpu % machine.gpus) < 3 * machine.gpus,
            Reach::Node => in_same(machine.gpus),
            Reach::Switch => in_same(HOSTS_PER_SWITCH * machine.gpus),
            Reach::Fleet => true,
        }
    }

    /// How many times as long it makes a case take on these GPUs.
    pub fn slowdown(&self, machine: &Machine, case: Case, gpus: &[usize]) -> f64 {
        let (resource, factor) = match self.fault {
            Fault::Slow(resource) => (resource, self.factor),
            Fault::SlowPair => (Resource::Nvlink, self.factor),
            Fault::Hot => (Resource::Compute, self.factor),
            Fault::NarrowPcie if machine.pcie_generation.is_some() => (Resource::HostLink, 2.0),
            _ => return 1.0,
        };
        let has_partner = |gpu: usize| self.fault != Fault::SlowPair || gpus.contains(&(gpu ^ 1));
        if !gpus.iter().any(|&gpu| self.reaches(machine, gpu) && has_partner(gpu)) {
            return 1.0;
        }
        1.0 + (factor - 1.0) * case.reliance(machine, gpus, resource)
    }
}

#[derive(Clone, Debug)]
pub struct Cluster {
    pub machine: Machine,
    pub hosts: usize,
    pub seed: u64,
    pub faults: Vec<Planted>,
}

impl Cluster {
    pub fn new(machine: Machine, hosts: usize, seed: u64) -> Self {
        Self { machine, hosts, seed, faults: Vec::new() }
    }

    pub fn with(mut self, fault: Planted) -> Self {
        self.faults.push(fault);
        self
    }

    /// One job on some of its hosts.
    pub fn run(&self, hosts: Range<usize>, cases: &[Case], night: usize) -> Run {
        let machine = &self.machine;
        let first = hosts.start * machine.gpus;
        let faults = self.faults.iter().filter(|fault| fault.since <= night).collect_vec();
        let mut run = Run::new(*machine, hosts).on_night(night);
        for &case in cases {
            let name = case.name();
            run = run.measure(case, |ranks| {
                let gpus = ranks.iter().map(|rank| first + rank).collect_vec();
                let slowdown: f64 = faults.iter().map(|fault| fault.slowdown(machine, case, &gpus)).product();
                slowdown * self.noise(case, &name, &gpus, night)
            });
        }
        for fault in faults {
            for rank in (0..run.ranks()).filter(|rank| fault.reaches(machine, first + rank)) {
                show(fault.fault, &mut run.json, rank, machine.gpus);
            }
        }
        run
    }

    /// The factor by which chance changes the time of a case, whose `name` this is.
    pub fn noise(&self, case: Case, name: &str, gpus: &[usize], night: usize) -> f64 {
        // A GPU that is slow in one GEMM is as slow in the others.
        let kind = if case.computes() { "compute" } else { name };
        let mut of_part = self.generator(kind, gpus, 0);
        let mut of_run = self.generator(name, gpus, 1 + night);
        let noise = case.noise();
        let disturbance =
            if case.is_disturbed(&self.machine) { 1.0 + 2.0 * of_run.f64().powi(3) } else { 1.0 };
        disturbance * log_normal(&mut of_part, noise.parts) * log_normal(&mut of_run, noise.runs)
    }

    fn generator(&self, name: &str, gpus: &[usize], night: usize) -> Rng {
        let words = name.bytes().map(usize::from).chain(gpus.iter().copied()).chain([night]);
        Rng::with_seed(words.fold(self.seed, |state, word| Rng::with_seed(state).u64(..) ^ word as u64))
    }
}

/// A factor whose log is normal, by the Box-Muller transform.
pub fn log_normal(random: &mut Rng, deviation: f64) -> f64 {
    let radius = (-2.0 * (1.0 - random.f64()).ln()).sqrt();
    (deviation * radius * (TAU * random.f64()).cos()).exp()
}

/// Writes what a rank's fault leaves in a report besides its times.
fn show(fault: Fault, report: &mut Value, rank: usize, per_host: usize) {
    let health = &mut report["ranks"][rank]["health"];
    match fault {
        Fault::Slow(_) | Fault::SlowPair => {}
        Fault::NarrowPcie => {
            if let Some(pcie) = health.get_mut("pcie") {
                pcie["width"] = json!(8);
            }
        }
        Fault::EccErrors => health["ecc_uncorrected"] = json!(1),
        Fault::FailedRemap => health["row_remaps"]["failed"] = json!(true),
        Fault::PortWentDown => {
            report["ranks"][rank - rank % per_host]["health"]["ports"][rank % per_host]["up"] = json!(false);
        }
        Fault::Hot => {
            for result in lone_gemms(report) {
                let hertz = result["per_rank"]["telemetry"][rank]["clock_hertz"].as_f64().unwrap().min(1e9);
                result["per_rank"]["telemetry"][rank] = json!({
                    "clock_hertz": hertz, "watts": 240.0, "celsius": 88.0, "throttle": ["thermal"],
                    "slowdown": {"readings": 20, "clock_hertz": hertz},
                });
            }
        }
        Fault::WrongResults => {
            for result in lone_gemms(report) {
                result["status"] = json!("failed");
                result["reason"] = json!("C has an error of 0.5, over its limit of 0.01");
                result["check"]["error"] = json!(0.5);
                push(&mut result["check"]["failed_ranks"], json!(rank));
            }
        }
        Fault::Hang => {
            let lost =
                json!({"host": report["ranks"][rank]["host"], "ranks": [rank], "reason": "it stalled"});
            push(&mut report["run"]["lost"], lost);
            report["run"]["complete"] = json!(false);
            report["run"]["outcome"] = json!("timed_out");
            report["results"].as_array_mut().unwrap().truncate(1);
        }
    }
}

fn lone_gemms(report: &mut Value) -> impl Iterator<Item = &mut Value> {
    let results = report["results"].as_array_mut().unwrap().iter_mut();
    results.filter(|result| result["benchmark"] == "gemm" || result["benchmark"] == "burn")
}

/// Adds to a list that may not exist yet.
fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}
