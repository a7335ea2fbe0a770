//! Whether a case fits, given that a node's ranks share its memory.

use anyhow::Result;

use super::Session;
use crate::{
    cluster::world::Group,
    device::pages,
    error::skip,
    report::Rank,
    types::{DeviceKind, IdSet, format_bytes},
};

/// How many ranks draw on each memory that this rank uses.
pub struct MemorySharers {
    pub gpu: usize,
    host: usize,
    /// The NUMA nodes that this rank is bound to.
    pub numa_nodes: IdSet,
    /// The ranks that are bound to any of those.
    numa: usize,
}

impl MemorySharers {
    /// All ranks of `node` must call it, each with its own record.
    pub fn count(node: &Group, rank: &Rank) -> Self {
        let uuid = &rank.device.uuid;
        let numa_nodes: IdSet = rank.numa.iter().copied().collect();
        Self {
            gpu: node.all_gather(uuid).iter().filter(|other| *other == uuid).count(),
            host: node.size(),
            numa: node.all_gather(&numa_nodes).iter().filter(|other| other.meets(&numa_nodes)).count(),
            numa_nodes,
        }
    }
}

impl Session<'_> {
    /// This rank's even share of the free memory of `kind`.
    pub fn free_memory(&self, kind: DeviceKind) -> Result<usize> {
        let MemorySharers { gpu, host, ref numa_nodes, numa } = self.sharers;
        if kind == DeviceKind::Cuda {
            return Ok(self.device().free_bytes()? / gpu);
        }
        let within_binding = pages::free_within(numa_nodes).map_or(usize::MAX, |free| free / numa);
        Ok(within_binding.min(self.devices.host.free_bytes()? / host))
    }

    /// A `Skip` unless every rank that shares the memory of `kind` can have `bytes` of it.
    pub fn require_memory(&self, kind: DeviceKind, bytes: usize) -> Result<()> {
        let MemorySharers { gpu, host, ref numa_nodes, numa } = self.sharers;
        if kind == DeviceKind::Cuda {
            return require_room(bytes, gpu, "GPU memory", self.device().free_bytes()?);
        }
        require_room(bytes, host, "host memory", self.devices.host.free_bytes()?)?;
        // The binding is strict, so the kernel would kill the rank rather than use another NUMA node.
        pages::free_within(numa_nodes)
            .map_or(Ok(()), |free| require_room(bytes, numa, &format!("NUMA {numa_nodes}"), free))
    }
}

/// A `Skip` unless each of `sharers` can have `bytes`.
pub fn require_room(bytes: usize, sharers: usize, memory: &str, free: usize) -> Result<()> {
    let needed = bytes.saturating_mul(sharers);
    if needed > free {
        let needed = format_bytes(needed);
        let free = format_bytes(free);
        skip!("needs {needed} of {memory} for {sharers} rank(s), and {free} is free: use a smaller size");
    }
    Ok(())
}
