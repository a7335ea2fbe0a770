//! The cases of the suite, `health` and `burn`: who runs them, what they use, and how long they take on a healthy node.

use itertools::{Itertools, iproduct};
use serde_json::{Value, json};

use super::{Machine, Variation};

const COPY_BYTES: usize = 256 << 20;
const MESSAGE_BYTES: usize = 4 << 20;
const COLLECTIVE_BYTES: usize = 64 << 20;
/// One hop of a collective from host to host.
const HOP_SECONDS: f64 = 8e-6;
/// The share of a ring's bandwidth that a tree reaches.
const TREE_EFFICIENCY: f64 = 0.65;
/// The most ranks in one of the suite's groups, apart from its series of all-reduces.
const WIDEST: usize = 16;

/// What a fault can slow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Compute,
    Memory,
    HostMemory,
    HostLink,
    Nvlink,
    Nic,
    /// Whatever only collectives need of a node, such as its NVSwitch's reductions.
    Collectives,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Case {
    Gemm {
        kernel: &'static str,
        dtype: &'static str,
        layout: &'static str,
        side: usize,
        regime: &'static str,
    },
    Burn,
    Stream {
        test: &'static str,
    },
    HostTriad,
    HostCopy {
        test: &'static str,
        company: &'static str,
    },
    PeerCopy {
        distance: usize,
    },
    P2p {
        test: &'static str,
        buffers: &'static str,
        link: &'static str,
        pairs: &'static str,
    },
    AllReduce {
        width: usize,
    },
    Layer {
        width: usize,
    },
}

use Case::*;

pub const GEMM: Case = Gemm { kernel: "best", dtype: "bf16", layout: "nt", side: 8192, regime: "sustained" };
pub const TO_GPU: Case = HostCopy { test: "h2d", company: "together" };
pub const TO_HOST: Case = HostCopy { test: "d2h", company: "together" };

const fn burst(kernel: &'static str, dtype: &'static str, layout: &'static str, side: usize) -> Case {
    Gemm { kernel, dtype, layout, side, regime: "burst" }
}

/// The suite's 22 cases that each rank runs by itself.
pub fn solitary_cases() -> Vec<Case> {
    let sizes = [("fp64", "nt", 4096), ("bf16", "nt", 4096)];
    let sizes = sizes.into_iter().chain(["nt", "nn", "tn"].map(|layout| ("bf16", layout, 8192)));
    let mut cases = iproduct!(sizes, ["best", "cublas"])
        .map(|((dtype, layout, side), kernel)| burst(kernel, dtype, layout, side))
        .collect_vec();
    cases.extend([burst("naive", "bf16", "nt", 4096), GEMM]);
    cases.push(Gemm { kernel: "cublas", dtype: "bf16", layout: "nt", side: 8192, regime: "sustained" });
    cases.extend(["copy", "scale", "add", "triad", "dot"].map(|test| Stream { test }));
    cases.extend([HostTriad, TO_GPU, TO_HOST, HostCopy { test: "both", company: "together" }]);
    cases
}

/// The suite, with all-reduce standing for all collectives and the MLP for all layers.
pub fn suite(machine: &Machine, hosts: usize) -> Vec<Case> {
    let mut cases = solitary_cases();
    cases.extend(peer_copies(machine));
    let tests = [("bw", "hh"), ("latency", "hh"), ("bw", "dd")];
    for ((test, buffers), link) in iproduct!(tests, ["intra-node", "inter-node"]) {
        cases.push(P2p { test, buffers, link, pairs: "near" });
    }
    if !machine.has(Variation::Mig) {
        let ranks = hosts * machine.gpus;
        let widths = [2, machine.gpus, 2 * machine.gpus, WIDEST].map(|width| width.min(ranks));
        let widths = widths.into_iter().filter(|&width| width > 1).unique().collect_vec();
        cases.extend(all_reduces(machine, hosts));
        cases.extend(widths.iter().filter(|width| width.is_power_of_two()).map(|&width| Layer { width }));
    }
    cases
}

/// On a few narrow groups, and from one host to the whole job in steps of four times.
pub fn all_reduces(machine: &Machine, hosts: usize) -> Vec<Case> {
    let steps = (0..8).map(|step| machine.gpus << (2 * step));
    let widths =
        [2, 2 * machine.gpus, WIDEST].into_iter().chain(steps).map(|width| width.min(hosts * machine.gpus));
    widths.filter(|&width| width > 1).sorted().dedup().map(|width| AllReduce { width }).collect()
}

pub fn health_cases(machine: &Machine) -> Vec<Case> {
    let gemms = [("bf16", 8192), ("fp64", 4096), ("fp32", 4096)];
    let mut cases = gemms.map(|(dtype, side)| burst("best", dtype, "nt", side)).to_vec();
    cases.push(Stream { test: "triad" });
    cases.extend(["h2d", "d2h"].map(|test| HostCopy { test, company: "alone" }));
    cases.extend(peer_copies(machine));
    cases
}

pub fn peer_copies(machine: &Machine) -> Vec<Case> {
    let distances = if machine.has(Variation::Mig) { 0..0 } else { 1..machine.gpus };
    distances.map(|distance| PeerCopy { distance }).collect()
}

impl Case {
    /// The ranks, pairs or groups that it times in a job of so many ranks.
    pub fn subjects(self, machine: &Machine, ranks: usize) -> Vec<Vec<usize>> {
        let gpus = machine.gpus;
        let pairs_inside = |host: usize| (host * gpus..(host + 1) * gpus).combinations(2);
        match self {
            PeerCopy { distance } => {
                (0..ranks).map(|rank| vec![rank, rank / gpus * gpus + (rank + distance) % gpus]).collect()
            }
            P2p { link: "intra-node", .. } => (0..ranks / gpus).flat_map(pairs_inside).collect(),
            P2p { pairs: "all", .. } => {
                (0..ranks).combinations(2).filter(|ends| ends[0] / gpus != ends[1] / gpus).collect()
            }
            P2p { .. } if ranks == gpus => Vec::new(),
            // A ring. Of two hosts the next is also the one before, so the way back goes to the next place.
            P2p { .. } => {
                let shift = |rank: usize| usize::from(ranks == 2 * gpus && rank >= gpus);
                let partner = |rank: usize| (rank / gpus + 1) * gpus % ranks + (rank + shift(rank)) % gpus;
                let pairs = (0..ranks).map(|rank| vec![rank, partner(rank)]);
                pairs.unique_by(|ends| [ends[0].min(ends[1]), ends[0].max(ends[1])]).collect()
            }
            AllReduce { width } | Layer { width } => {
                (0..ranks / width).map(|group| (group * width..(group + 1) * width).collect()).collect()
            }
            _ => (0..ranks).map(|rank| vec![rank]).collect(),
        }
    }

    /// The FLOP or bytes of one operation on one rank.
    pub fn work(self) -> f64 {
        let work = match self {
            Gemm { side, .. } => 2 * side.pow(3),
            Burn => 2 * 8192_usize.pow(3),
            Stream { test: "add" | "triad" } | HostTriad => 3 << 31,
            Stream { .. } => 2 << 31,
            HostCopy { test: "both", .. } => 2 * COPY_BYTES,
            HostCopy { .. } | PeerCopy { .. } => COPY_BYTES,
            P2p { test: "latency", .. } => 8,
            P2p { .. } => MESSAGE_BYTES,
            AllReduce { .. } => COLLECTIVE_BYTES,
            Layer { width } => 18 * 8192 * 4096 * 14336 / width,
        };
        work as f64
    }

    /// One operation of these ranks on healthy nodes, without noise.
    pub fn seconds(self, machine: &Machine, ranks: &[usize]) -> f64 {
        let crosses_sockets = !ranks.iter().map(|&rank| machine.socket_of(rank)).all_equal();
        let by_socket = |near: f64, far: f64| if crosses_sockets { far } else { near };
        let is_shared = machine.has(Variation::SharedPcieSwitch) && machine.pcie_generation.is_some();
        let host_share = if is_shared { 0.5 } else { 1.0 };
        let through_host = host_share * machine.to_host.min(55e9) * by_socket(0.8, 0.45);
        let inside = |over_nvlink: f64| if machine.uses_nvlink() { over_nvlink } else { through_host };
        let rate = match self {
            Gemm { kernel: "naive", .. } => 0.054 * machine.peak("fp32"),
            Gemm { dtype: "fp64", .. } => 0.9 * machine.peak("fp64"),
            Gemm { dtype: "fp32", .. } => 0.75 * machine.peak("fp32"),
            Gemm { regime: "burst", .. } => machine.burst * machine.peak("bf16"),
            Gemm { .. } | Burn => machine.sustained * machine.peak("bf16"),
            Stream { .. } => machine.triad * machine.memory_peak,
            HostTriad => machine.host_triad,
            HostCopy { test, company } => {
                let alone = match test {
                    "h2d" => machine.to_gpu,
                    "d2h" => machine.to_host,
                    _ => 1.3 * machine.to_gpu,
                };
                if company == "alone" { alone } else { host_share * alone }
            }
            P2p { test: "latency", link: "intra-node", .. } => return by_socket(0.25e-6, 0.6e-6),
            P2p { test: "latency", .. } => return 2.3e-6,
            P2p { link: "inter-node", .. } => machine.nic_rate,
            P2p { buffers: "hh", .. } => by_socket(18e9, 10e9),
            P2p { .. } | PeerCopy { .. } => inside(machine.pair_rate),
            AllReduce { width } => {
                let of_node = inside(if width == 2 { 0.75 * machine.pair_rate } else { machine.bus_rate });
                let of_nics = if width > machine.gpus { 4.0 * machine.nic_rate } else { of_node };
                // As NCCL does, it takes the faster of a ring and a tree.
                let transfer = self.work() * bus_factor(width) / of_node.min(of_nics);
                let hosts = width.div_ceil(machine.gpus) as f64;
                let ring = transfer + 2.0 * (hosts - 1.0) * HOP_SECONDS;
                return ring.min(transfer / TREE_EFFICIENCY + 2.0 * hosts.log2() * HOP_SECONDS);
            }
            Layer { width } => {
                let compute = self.work() / (machine.sustained * machine.peak("bf16"));
                return compute + 2.0 * AllReduce { width }.seconds(machine, ranks);
            }
        };
        self.work() / rate
    }

    /// The share of its time that depends on a resource of these ranks.
    pub fn reliance(self, machine: &Machine, ranks: &[usize], resource: Resource) -> f64 {
        use Resource::*;
        let among_gpus = if machine.uses_nvlink() { Nvlink } else { HostLink };
        let used: &[Resource] = match self {
            Gemm { .. } | Burn => &[Compute],
            Stream { .. } => &[Memory],
            HostTriad => &[HostMemory],
            HostCopy { .. } => &[HostLink],
            P2p { link: "inter-node", .. } => &[Nic],
            P2p { buffers: "hh", .. } => &[],
            P2p { .. } | PeerCopy { .. } => &[among_gpus],
            AllReduce { width } if width > machine.gpus => &[among_gpus, Collectives, Nic],
            AllReduce { .. } => &[among_gpus, Collectives],
            Layer { width } => {
                let transfer = AllReduce { width };
                let share = 2.0 * transfer.seconds(machine, ranks) / self.seconds(machine, ranks);
                let of_transfers = share * transfer.reliance(machine, ranks, resource);
                return if resource == Compute { 1.0 - share } else { of_transfers };
            }
        };
        f64::from(used.contains(&resource))
    }

    /// How much it varies, after the H200's reports, SuperBench's A100s and Longhorn's V100s.
    pub fn noise(self) -> Noise {
        let noise = |parts, runs, min, p95| Noise { parts, runs, min, p95 };
        match self {
            Gemm { regime: "sustained", .. } | Burn | Layer { .. } => noise(0.02, 0.005, 0.98, 1.02),
            Gemm { .. } | PeerCopy { .. } => noise(0.007, 0.005, 0.995, 1.005),
            Stream { .. } => noise(0.003, 0.001, 0.997, 1.003),
            HostTriad => noise(0.01, 0.03, 0.9, 1.03),
            HostCopy { test: "both", .. } => noise(0.01, 0.04, 0.85, 1.05),
            HostCopy { .. } => noise(0.01, 0.005, 0.99, 1.01),
            P2p { test: "latency", .. } => noise(0.03, 0.06, 0.95, 1.1),
            P2p { buffers: "hh", link: "intra-node", .. } => noise(0.01, 0.04, 0.93, 1.05),
            // Wide groups take different routes. This is an estimate.
            AllReduce { width } if width > WIDEST => noise(0.08, 0.03, 0.95, 1.15),
            P2p { .. } | AllReduce { .. } => noise(0.005, 0.015, 0.985, 1.02),
        }
    }

    /// Whether the launch makes its times erratic: all under a profiler, and on shared cores those that need the CPU.
    pub fn is_disturbed(self, machine: &Machine) -> bool {
        let needs_cpu = matches!(self, HostTriad | P2p { .. } | AllReduce { .. } | Layer { .. });
        machine.has(Variation::Profiled) || (machine.has(Variation::SharedCores) && needs_cpu)
    }

    pub fn is_on_cpu(self) -> bool {
        matches!(self, HostTriad | P2p { buffers: "hh", .. })
    }

    pub fn computes(self) -> bool {
        matches!(self, Gemm { .. } | Burn | Layer { .. })
    }

    /// Its name in a report, and its parameters.
    pub fn described(self) -> (String, Value) {
        let device = if self.is_on_cpu() { "cpu" } else { "cuda" };
        let stream = |test: &str, memory: &str| {
            let bytes = 1_usize << 31;
            (
                format!("stream/{device}/{test}/fp64/{bytes}/{memory}/together"),
                json!({"test": test, "dtype": "fp64", "bytes": bytes, "memory": memory, "company": "together"}),
            )
        };
        match self {
            Gemm { kernel, dtype, layout, side, regime } => (
                format!("gemm/cuda/{kernel}/{dtype}/{layout}/{side}x{side}x{side}/{regime}"),
                json!({"kernel": kernel, "dtype": dtype, "layout": layout, "m": side, "n": side, "k": side, "regime": regime}),
            ),
            Burn => (
                "burn/cuda/gemm/bf16/8192/beside-none".to_owned(),
                json!({"gpu": "gemm", "cpu": "none", "dtype": "bf16", "m": 8192, "n": 8192, "k": 8192}),
            ),
            Stream { test } => stream(test, "device"),
            HostTriad => stream("triad", "system"),
            HostCopy { test, company } => (
                format!("copy/cuda/{test}/ce/{company}/{COPY_BYTES}"),
                json!({"test": test, "engine": "ce", "company": company, "bytes": COPY_BYTES}),
            ),
            PeerCopy { distance } => (
                format!("copy/cuda/d2d+{distance}/ce/together/{COPY_BYTES}"),
                json!({"test": "d2d", "engine": "ce", "company": "together", "peer": distance, "bytes": COPY_BYTES}),
            ),
            P2p { test, buffers, link, pairs } => {
                let bytes = self.work() as usize;
                let window = (test == "bw").then_some(if buffers == "hh" { 64 } else { 16 });
                let in_name = window.map(|window| format!("/window{window}")).unwrap_or_default();
                (
                    format!("p2p/{device}/{test}/{buffers}/{link}/{bytes}{in_name}/{pairs}"),
                    json!({"test": test, "comm": "mpi", "buffers": buffers, "link": link, "pairs": pairs, "bytes": bytes, "window": window}),
                )
            }
            AllReduce { width } => (
                format!("collective/cuda/all-reduce/nccl/fp32/{COLLECTIVE_BYTES}/ranks{width}"),
                json!({"op": "all-reduce", "comm": "nccl", "dtype": "fp32", "bytes": COLLECTIVE_BYTES}),
            ),
            Layer { width } => (
                format!("tp/cuda/mlp-swiglu/best/bf16/8192x4096x14336/sustained/none/nccl/ranks{width}"),
                json!({
                    "layer": "mlp", "activation": "swiglu", "sequence_parallel": false, "overlap": "none", "comm": "nccl",
                    "kernel": "best", "dtype": "bf16", "tokens": 8192, "hidden": 4096, "ffn": 14336, "regime": "sustained",
                }),
            ),
        }
    }

    pub fn name(self) -> String {
        self.described().0
    }
}

/// An all-reduce's bus bandwidth over its algorithm bandwidth.
pub fn bus_factor(width: usize) -> f64 {
    2.0 * (width - 1) as f64 / width as f64
}

pub struct Noise {
    /// The standard deviations of the log of the time: between parts, and between runs of one part.
    pub parts: f64,
    pub runs: f64,
    /// A run's best sample and its 95th percentile, over its median.
    pub min: f64,
    pub p95: f64,
}
