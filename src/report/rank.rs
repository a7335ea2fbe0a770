//! Where each rank was bound, and what it computed on.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Health, Libraries};
use crate::types::{DeviceKind, Dtype, HostList, IdSet};

/// One process.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rank {
    pub rank: usize,
    pub host: String,
    /// Slurm's name for the host, where that differs.
    pub slurm_node: Option<String>,
    pub local_rank: usize,
    /// The CPUs that it may run on, as the kernel reports them after pinning.
    pub cpus: IdSet,
    /// The NUMA nodes that its host memory may come from, likewise.
    pub numa: Vec<usize>,
    /// Its compute threads: one per core.
    pub threads: usize,
    /// Whether another rank may run on one of its cores.
    pub shares_cores: bool,
    /// The cores of its host, and those that the launcher allowed it.
    pub host_cores: Option<usize>,
    pub allowed_cores: Option<usize>,
    /// Whether any of its cores is beside its GPU, where that is known.
    pub near_gpu: Option<bool>,
    /// The GPUs that the driver shows it.
    pub visible_gpus: Option<usize>,
    /// The NIC that MPI was asked to use, or several with commas, or the node's only one. Left out where MPI chose.
    pub nic: Option<String>,
    /// The NIC of the fast fabric that is nearest to its GPU, or to its cores.
    pub nearest_nic: Option<String>,
    /// The switches above its host, from the top one down, where Slurm knows them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub switches: Vec<String>,
    /// Its software, where that differs from the run's.
    pub libraries: Option<Libraries>,
    /// Why a binding was not applied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub binding_errors: Vec<String>,
    pub device: DeviceInfo,
    pub health: Option<Health>,
}

impl Rank {
    /// Whether its GPU is a module on a board whose NVLinks join all GPUs alike. A MIG slice cannot use them.
    pub(crate) fn has_nvlink_board(&self) -> bool {
        let links = self.health.as_ref().and_then(|health| health.nvlink);
        !self.device.is_pcie_card()
            && !self.device.is_named("mig")
            && links.is_none_or(|links| links.present > 0)
    }

    /// As in `GPU 0009:01:00.0 (serial 1654922006536)`.
    pub(crate) fn gpu_name(&self) -> String {
        let DeviceInfo { name, pci, serial, .. } = &self.device;
        let serial = serial.as_ref().map(|serial| format!(" (serial {serial})")).unwrap_or_default();
        format!("GPU {}{serial}", pci.as_ref().unwrap_or(name))
    }
}

/// A GPU, or a rank's share of the CPU.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DeviceInfo {
    pub kind: DeviceKind,
    pub name: String,
    pub uuid: Option<String>,
    /// The number on the board, by which a vendor replaces it.
    pub serial: Option<String>,
    /// Domain, bus, device and function, as in `0009:01:00.0`.
    pub pci: Option<String>,
    /// As in `9.0`.
    pub compute_capability: Option<String>,
    pub multiprocessors: Option<usize>,
    /// The highest clock of the SMs.
    pub clock_hertz: Option<f64>,
    pub memory_bytes: Option<usize>,
    /// The last-level cache within the rank's reach.
    pub cache_bytes: Option<usize>,
    /// Dense rates at `clock_hertz`, derived from the device's attributes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub peak_flops_per_second: BTreeMap<Dtype, f64>,
    /// What the memory's clock and bus width allow.
    pub peak_bytes_per_second: Option<f64>,
}

impl DeviceInfo {
    /// Whether its name has this word, in any letter case.
    pub(crate) fn is_named(&self, word: &str) -> bool {
        self.name.split([' ', '-']).any(|own| own.eq_ignore_ascii_case(word))
    }

    /// Whether it is a PCIe card, on which NVLink needs a bridge to one other card.
    pub(crate) fn is_pcie_card(&self) -> bool {
        self.is_named("pcie") || self.is_named("nvl")
    }

    /// A device of which only the name is known.
    pub(crate) fn named(kind: DeviceKind, name: String) -> Self {
        Self {
            kind,
            name,
            uuid: None,
            serial: None,
            pci: None,
            compute_capability: None,
            multiprocessors: None,
            clock_hertz: None,
            memory_bytes: None,
            cache_bytes: None,
            peak_flops_per_second: BTreeMap::new(),
            peak_bytes_per_second: None,
        }
    }
}

/// As in `ranks 2-3 (nid001)`.
pub(crate) fn name_ranks(ranks: &[Rank], these: &[usize]) -> String {
    let noun = if these.len() > 1 { "ranks" } else { "rank" };
    let ids: IdSet = these.iter().copied().collect();
    let hosts: HostList = these.iter().map(|&rank| ranks[rank].node()).collect();
    format!("{noun} {ids} ({})", hosts.brief())
}
