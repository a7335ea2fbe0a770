//! The node that this process runs on: applying a binding, and reading it back.

use anyhow::{Context, Result};
use hwlocality::{
    Topology,
    bitmap::Bitmap,
    cpu::{binding::CpuBindingFlags, cpuset::CpuSet},
    memory::{
        binding::{MemoryBindingFlags, MemoryBindingPolicy},
        nodeset::NodeSet,
    },
};

use super::{Binding, Machine, machine::load, pci::ids};
use crate::types::IdSet;

/// This node.
pub struct Host {
    topology: Topology,
    pub machine: Machine,
}

fn bitmap<'a>(ids: impl IntoIterator<Item = &'a usize>) -> Bitmap {
    let mut bitmap = Bitmap::new();
    for &id in ids {
        bitmap.set(id);
    }
    bitmap
}

impl Host {
    pub fn detect() -> Result<Self> {
        let topology = load(Topology::builder()).context("hwloc cannot read this machine")?;
        Ok(Self { machine: Machine::from_topology(&topology)?, topology })
    }

    /// Binds every thread of the process, and the memory of this thread and of those it starts.
    ///
    /// Returns what the kernel refused.
    pub fn bind(&self, binding: &Binding) -> Vec<String> {
        let cpus =
            self.topology.bind_cpu(&CpuSet::from(bitmap(binding.cpus.iter())), CpuBindingFlags::PROCESS);
        let nodes = NodeSet::from(bitmap(binding.numa.iter()));
        // Strict, or a full node would spill into the GPU's memory on a GH200.
        let flags = MemoryBindingFlags::THREAD | MemoryBindingFlags::STRICT;
        let memory = self.topology.bind_memory(&nodes, MemoryBindingPolicy::Bind, flags);
        let cpus = cpus.err().map(|error| format!("binding to CPUs {}: {error}", binding.cpus));
        let memory = memory.err().map(|error| format!("binding to NUMA {}: {error}", binding.numa));
        cpus.into_iter().chain(memory).collect()
    }

    /// Binds the calling thread to one CPU.
    pub fn bind_thread(&self, cpu: usize) -> Result<()> {
        Ok(self.topology.bind_cpu(&CpuSet::from(bitmap([&cpu])), CpuBindingFlags::THREAD)?)
    }

    /// The calling thread's binding, as the kernel reports it.
    pub fn binding(&self) -> Binding {
        let cpus = self.topology.cpu_binding(CpuBindingFlags::THREAD).map(|set| ids(&set));
        let allowed_nodes: IdSet = ids(&*self.topology.allowed_nodeset());
        let nodes = self.topology.memory_binding::<NodeSet>(MemoryBindingFlags::THREAD);
        Binding {
            cpus: cpus.map_or_else(|_| self.machine.allowed.clone(), |cpus| cpus.and(&self.machine.allowed)),
            numa: nodes.map_or_else(|_| allowed_nodes.clone(), |(set, _)| ids(&set).and(&allowed_nodes)),
        }
    }
}
