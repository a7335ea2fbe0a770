//! The few facts about a node that placement needs, taken from an hwloc topology.

use std::{io::Read, path::Path};

use anyhow::{Context, Result};
use hwlocality::{
    Topology,
    object::{TopologyObject, attributes::ObjectAttributes, types::ObjectType},
    topology::builder::{BuildFlags, TopologyBuilder, TypeFilter},
};
use itertools::Itertools;

use super::pci::{self, Gpu, GpuSlot, Nic, cpus_of, ids, info};
use crate::{error::usage, files::open_input, types::IdSet};

/// A core with its hardware threads.
#[derive(Clone, Debug)]
pub struct Core {
    pub cpus: IdSet,
    /// The nearest NUMA node of host memory.
    pub numa: usize,
}

/// One node.
#[derive(Clone, Debug)]
pub struct Machine {
    pub host: Option<String>,
    pub cpu_model: String,
    /// In topological order, so neighbours share the most.
    pub cores: Vec<Core>,
    /// The CPUs that the job's control group allows.
    pub allowed: IdSet,
    /// NVIDIA GPUs in PCI order.
    pub gpus: Vec<GpuSlot>,
    pub nics: Vec<Nic>,
    /// The last-level caches.
    caches: Vec<Cache>,
}

/// Loads the whole node, so that ranks in different control groups see the same one.
pub(super) fn load(builder: TopologyBuilder) -> Result<Topology> {
    Ok(builder
        .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
        .with_type_filter(ObjectType::Bridge, TypeFilter::KeepImportant)?
        .with_type_filter(ObjectType::PCIDevice, TypeFilter::KeepImportant)?
        .with_type_filter(ObjectType::OSDevice, TypeFilter::KeepImportant)?
        .build()?)
}

#[derive(Clone, Debug)]
struct Cache {
    cpus: IdSet,
    bytes: usize,
}

/// A NUMA node that host memory may come from.
struct HostMemory {
    node: usize,
    cpus: IdSet,
    /// It has memory, and the job may use it.
    is_usable: bool,
}

impl Machine {
    /// Reads a file that `lstopo FILE.xml` wrote.
    pub fn from_xml(path: &Path) -> Result<Self> {
        let name = path.display();
        let mut bytes = Vec::new();
        if let Err(error) = open_input(path).and_then(|mut file| file.read_to_end(&mut bytes)) {
            usage!("cannot read the topology {name}: {error}");
        }
        // hwloc's own XML reader takes neither a byte-order mark nor carriage returns.
        let text = String::from_utf8_lossy(&bytes).replace(['\u{feff}', '\r'], "");
        match Self::from_xml_text(text.trim_start()) {
            Ok(machine) => Ok(machine),
            Err(_) if text.contains("<topology version=\"3.") => usage!(
                "{name} is in hwloc 3's format, which this hwloc cannot read: write it again with \
                 `lstopo --export-xml-flags v2 --of xml`"
            ),
            Err(_) => usage!(
                "{name} is not a topology that this hwloc reads: write one on that machine with `lstopo --of xml`"
            ),
        }
    }

    pub(super) fn from_xml_text(xml: &str) -> Result<Self> {
        Self::from_topology(&load(Topology::builder().from_xml(xml)?)?)
    }

    pub(super) fn from_topology(topology: &Topology) -> Result<Self> {
        let memories = host_memories(topology);
        let mut cores: Vec<Core> = Vec::new();
        for unit in topology.objects_with_type(ObjectType::PU) {
            let core = unit.ancestors().find(|object| object.object_type() == ObjectType::Core);
            let cpus = cpus_of(core.unwrap_or(unit));
            if cores.last().is_none_or(|last| last.cpus != cpus) {
                // A core whose own NUMA node has no memory takes the nearest that has.
                let within =
                    |part: &TopologyObject| memories.iter().find(|memory| memory.cpus.meets(&cpus_of(part)));
                let home = within(unit).or_else(|| unit.ancestors().find_map(within));
                let numa = home.context("hwloc found no host memory")?.node;
                cores.push(Core { cpus, numa });
            }
        }
        let levels = [ObjectType::L3Cache, ObjectType::L2Cache, ObjectType::L1Cache];
        let caches = levels
            .into_iter()
            .map(|level| topology.objects_with_type(level).filter_map(cache).collect::<Vec<_>>())
            .find(|caches| !caches.is_empty());
        let package_model = topology.objects_with_type(ObjectType::Package).find_map(|p| info(p, "CPUModel"));
        let root = topology.root_object();
        Ok(Self {
            host: info(root, "HostName"),
            cpu_model: package_model
                .or_else(|| info(root, "Architecture"))
                .unwrap_or_else(|| "CPU".to_owned()),
            cores,
            allowed: ids(&*topology.allowed_cpuset()),
            gpus: pci::gpus(topology),
            nics: pci::nics(topology),
            caches: caches.unwrap_or_default(),
        })
    }

    /// The indices of the cores that hold any of `cpus`.
    pub fn cores_in(&self, cpus: &IdSet) -> Vec<usize> {
        (0..self.cores.len()).filter(|&core| self.cores[core].cpus.meets(cpus)).collect()
    }

    /// The host NUMA nodes of these cores.
    pub fn numa_of(&self, cores: &[usize]) -> IdSet {
        cores.iter().map(|&core| self.cores[core].numa).collect()
    }

    /// One CPU of each core in `cpus`: where compute threads go.
    pub fn thread_cpus(&self, cpus: &IdSet) -> Vec<usize> {
        self.cores.iter().filter_map(|core| core.cpus.and(cpus).first().copied()).collect()
    }

    /// The CPUs beside a GPU, if hwloc knows the GPU.
    pub fn beside(&self, gpu: &Gpu) -> Option<&IdSet> {
        self.gpus.iter().find(|slot| slot.gpu.pci == gpu.pci).map(|slot| &slot.place.cpus)
    }

    /// The bytes of last-level cache that `cpus` can fill, if hwloc knows.
    pub fn cache_bytes(&self, cpus: &IdSet) -> Option<usize> {
        let within = self.caches.iter().filter(|cache| cache.cpus.meets(cpus));
        within.map(|cache| cache.bytes).reduce(|a, b| a + b)
    }
}

/// The NUMA nodes that host memory may come from, best first.
///
/// A GH200's GPU memory and its empty MIG nodes list the same CPUs as the DRAM beside them. hwloc
/// marks GPU memory only where the driver tells it, so ties go to the lowest number, which Linux
/// gives to the node that has the CPUs.
fn host_memories(topology: &Topology) -> Vec<HostMemory> {
    let allowed = ids(&*topology.allowed_nodeset());
    let nodes = topology
        .objects_with_type(ObjectType::NUMANode)
        .filter(|node| node.subtype().is_none_or(|subtype| subtype != c"GPUMemory"))
        .filter_map(|node| {
            let Some(ObjectAttributes::NUMANode(attributes)) = node.attributes() else {
                return None;
            };
            let number = node.os_index()?;
            let is_usable = attributes.local_memory().is_some() && allowed.contains(&number);
            Some(HostMemory { node: number, cpus: cpus_of(node), is_usable })
        });
    let mut usable = nodes.filter(|memory| !memory.cpus.is_empty()).max_set_by_key(|memory| memory.is_usable);
    usable.sort_by_key(|memory| (memory.cpus.len(), memory.node));
    usable
}

fn cache(object: &TopologyObject) -> Option<Cache> {
    let Some(ObjectAttributes::Cache(attributes)) = object.attributes() else {
        return None;
    };
    Some(Cache { cpus: cpus_of(object), bytes: attributes.size()?.get() as usize })
}
