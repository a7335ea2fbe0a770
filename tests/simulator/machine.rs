//! Healthy nodes. Rates are in bytes per second, one way.

/// One kind of node, with a rank for each GPU.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub name: &'static str,
    pub gpus: usize,
    pub sockets: usize,
    /// The NUMA node of each GPU, repeated if it is too short.
    pub numa: &'static [usize],
    /// The major compute capability: 8 or 9.
    pub capability: usize,
    pub sms: usize,
    pub hertz: f64,
    pub watts: f64,
    pub memory_gib: usize,
    pub memory_peak: f64,
    /// The shares of their peaks that a bf16 GEMM reaches at first and at the power limit, and that triad reaches.
    pub burst: f64,
    pub sustained: f64,
    pub triad: f64,
    pub host_triad: f64,
    /// A GH200 has C2C instead.
    pub pcie_generation: Option<usize>,
    pub to_gpu: f64,
    pub to_host: f64,
    pub nvlinks: usize,
    /// Between two GPUs, over NVLink.
    pub pair_rate: f64,
    /// The bus bandwidth of an all-reduce of 64 MiB, over NVLink.
    pub bus_rate: f64,
    pub nic_rate: f64,
    pub variation: Option<Variation>,
}

/// The GPU of `results/h200-suite.json`, with the H100's links.
pub const H200: Machine = Machine {
    name: "NVIDIA H200",
    gpus: 1,
    sockets: 1,
    numa: &[0],
    capability: 9,
    sms: 132,
    hertz: 1.98e9,
    watts: 700.0,
    memory_gib: 140,
    memory_peak: 4814e9,
    burst: 0.79,
    sustained: 0.65,
    triad: 0.915,
    host_triad: 104e9,
    pcie_generation: Some(5),
    to_gpu: 55e9,
    to_host: 55e9,
    nvlinks: 18,
    pair_rate: 370e9,
    bus_rate: 310e9,
    nic_rate: 49e9,
    variation: None,
};

/// As on Alps. The rates of GEMMs, memory and NICs are the references of eth-cscs/cscs-reframe-tests.
pub const GH200: Machine = Machine {
    name: "NVIDIA GH200 120GB",
    gpus: 4,
    sockets: 4,
    numa: &[0, 1, 2, 3],
    watts: 660.0,
    memory_gib: 95,
    memory_peak: 4023e9,
    burst: 0.77,
    sustained: 0.53,
    host_triad: 425e9,
    pcie_generation: None,
    to_gpu: 380e9,
    to_host: 296e9,
    pair_rate: 130e9,
    bus_rate: 280e9,
    nic_rate: 24e9,
    ..H200
};

/// As on JUWELS Booster, with the medians of the A100s that SuperBench accepted.
pub const A100: Machine = Machine {
    name: "NVIDIA A100-SXM4-40GB",
    gpus: 4,
    sockets: 2,
    numa: &[3, 1, 7, 5],
    capability: 8,
    sms: 108,
    hertz: 1.41e9,
    watts: 400.0,
    memory_gib: 40,
    memory_peak: 1555e9,
    burst: 0.85,
    sustained: 0.80,
    triad: 0.89,
    host_triad: 35e9,
    pcie_generation: Some(4),
    to_gpu: 26e9,
    to_host: 25e9,
    nvlinks: 12,
    pair_rate: 90e9,
    bus_rate: 185e9,
    nic_rate: 24e9,
    variation: None,
};

/// Eight on an NVSwitch, with the links that xxrjun/nccl-tests-cluster measured.
pub const H100: Machine = Machine {
    name: "NVIDIA H100 80GB HBM3",
    gpus: 8,
    sockets: 2,
    numa: &[0, 0, 0, 0, 1, 1, 1, 1],
    memory_gib: 79,
    memory_peak: 3352e9,
    burst: 0.74,
    sustained: 0.61,
    host_triad: 55e9,
    bus_rate: 370e9,
    ..H200
};

/// Cards without bridges. Their rates at 250 W are estimates.
pub const PCIE: Machine = Machine {
    name: "NVIDIA A100-PCIE-40GB",
    numa: &[0, 0, 1, 1],
    watts: 250.0,
    burst: 0.80,
    sustained: 0.66,
    nvlinks: 0,
    nic_rate: 12e9,
    ..A100
};

/// A GPU of which tpbench knows no peak and no link, so that only its peers can accuse it.
pub const UNKNOWN: Machine = Machine { name: "GPU", gpus: 4, pcie_generation: None, nvlinks: 0, ..H200 };

pub const MACHINES: [Machine; 4] = [GH200, A100, H100, PCIE];

/// A way in which a whole healthy fleet, or its launch, may differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Variation {
    /// The site allows 70% of the usual power.
    PowerCap,
    /// Each rank has 3 of a GPU's 7 slices, with half of its memory. Slices cannot reach each other.
    Mig,
    /// Every two GPUs share a link to the host.
    SharedPcieSwitch,
    /// Each rank sees only its own GPU, so GPUs exchange through the host.
    HiddenPeers,
    /// The ranks are not pinned, and take turns on cores.
    SharedCores,
    /// A profiler slows each rank by another amount.
    Profiled,
}

pub const VARIATIONS: [Variation; 6] = {
    use Variation::*;
    [PowerCap, Mig, SharedPcieSwitch, HiddenPeers, SharedCores, Profiled]
};

impl Machine {
    pub fn with(self, variation: Variation) -> Self {
        let varied = Self { variation: Some(variation), ..self };
        match variation {
            Variation::PowerCap => Self {
                watts: 0.7 * self.watts,
                burst: 0.9 * self.burst,
                sustained: 0.8 * self.sustained,
                ..varied
            },
            // The peak that follows from the memory's clock and bus may still be the whole GPU's.
            Variation::Mig => Self {
                sms: self.sms * 3 / 7,
                memory_gib: self.memory_gib / 2,
                triad: self.triad / 2.0,
                ..varied
            },
            _ => varied,
        }
    }

    pub fn has(&self, variation: Variation) -> bool {
        self.variation == Some(variation)
    }

    /// Whether the ranks of a node exchange over NVLink.
    pub fn uses_nvlink(&self) -> bool {
        self.nvlinks > 0 && !self.has(Variation::HiddenPeers) && !self.has(Variation::Mig)
    }

    pub fn socket_of(&self, rank: usize) -> usize {
        rank % self.gpus * self.sockets / self.gpus
    }

    /// In FLOP per second.
    pub fn peak(&self, dtype: &str) -> f64 {
        let per_clock_of_a100 = if dtype == "bf16" { 2048 } else { 128 };
        (per_clock_of_a100 * (self.capability - 7) * self.sms) as f64 * self.hertz
    }
}
