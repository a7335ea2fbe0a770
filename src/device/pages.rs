//! Ordinary host memory: mapping it, binding it to a NUMA node, and how much of it is left.

use std::{fs, io, path::Path, ptr};

use anyhow::Result;
use memmap2::{Advice, MmapMut, MmapRaw};

use super::Allocation;
use crate::{
    error::skip,
    types::{IdSet, format_bytes},
};

const NODES: &str = "/sys/devices/system/node";

impl Allocation for MmapRaw {
    fn address(&self) -> usize {
        self.as_mut_ptr() as usize
    }

    fn bytes(&self) -> usize {
        self.len()
    }
}

/// Maps fresh pages. Each lands on the NUMA node of the thread that first writes it.
pub fn map(bytes: usize) -> io::Result<MmapMut> {
    let pages = MmapMut::map_anon(bytes)?;
    // Without huge pages the memory still works, so a refusal is no error.
    let _ = pages.advise(Advice::HugePage);
    Ok(pages)
}

/// Fresh pages as an allocation. With a `node` they land there, whoever writes them.
pub fn allocate(bytes: usize, node: Option<u16>) -> Result<MmapRaw> {
    let pages = match map(bytes) {
        Ok(pages) => MmapRaw::from(pages),
        Err(error) => skip!("cannot allocate {} of host memory: {error}", format_bytes(bytes)),
    };
    if let Some(node) = node {
        bind(&pages, &[usize::from(node)].into_iter().collect())?;
    }
    Ok(pages)
}

/// Keeps unwritten pages on these NUMA nodes.
///
/// A GH200's driver moves the pages that its GPU uses into HBM, unless their mapping has a policy of its own. The
/// thread's policy does not count.
pub fn bind(pages: &dyn Allocation, nodes: &IdSet) -> Result<()> {
    let mut mask = vec![0_u64; nodes.last().unwrap_or(&0) / 64 + 2];
    nodes.iter().for_each(|node| mask[node / 64] |= 1 << (node % 64));
    let bits = 64 * mask.len();
    // SAFETY: the range is the mapping, and the mask has at least the stated bits.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            pages.address(),
            pages.bytes(),
            libc::MPOL_BIND,
            mask.as_ptr(),
            bits,
            0,
        )
    };
    if status != 0 {
        let error = io::Error::last_os_error();
        skip!("cannot bind memory to NUMA node {nodes}: {error}; the job must be allowed to use it");
    }
    Ok(())
}

/// The NUMA nodes that hold a sample of the pages. It is empty if the kernel does not say.
pub fn residence(pages: &dyn Allocation) -> IdSet {
    const SAMPLES: usize = 1024;
    let addresses: Vec<usize> =
        (0..SAMPLES).map(|index| pages.address() + index * pages.bytes() / SAMPLES).collect();
    let mut nodes = vec![-1_i32; SAMPLES];
    let stay = ptr::null::<i32>();
    // SAFETY: both lists have the stated length. Without target nodes, the call moves nothing.
    unsafe {
        libc::syscall(libc::SYS_move_pages, 0, SAMPLES, addresses.as_ptr(), stay, nodes.as_mut_ptr(), 0)
    };
    nodes.into_iter().filter_map(|node| usize::try_from(node).ok()).collect()
}

fn nodes_with(part: &str) -> IdSet {
    fs::read_to_string(format!("{NODES}/has_{part}"))
        .ok()
        .and_then(|list| list.parse().ok())
        .unwrap_or_default()
}

/// The NUMA nodes that have memory, a GH200's GPUs among them.
pub fn nodes() -> IdSet {
    nodes_with("memory")
}

/// The nodes of a binding that are the host's memory rather than a GPU's, or all of them if none is.
pub fn host_nodes(binding: &IdSet) -> IdSet {
    Some(binding.and(&nodes_with("cpu"))).filter(|nodes| !nodes.is_empty()).unwrap_or_else(|| binding.clone())
}

/// The number after `key` in a file of such lines.
fn field(text: &str, key: &str) -> Option<usize> {
    text.split_whitespace().skip_while(|word| *word != key).nth(1)?.parse().ok()
}

/// What one NUMA node has free, or holds only as cached files.
pub fn free_on(node: u16) -> Result<usize> {
    match free_under(Path::new(NODES), [usize::from(node)]) {
        Some(free) => Ok(free),
        None => skip!("there is no NUMA node {node}: those with memory are {}", nodes()),
    }
}

/// What the nodes of a binding have free. `None` if the binding leaves no node out.
pub fn free_within(binding: &IdSet) -> Option<usize> {
    free_under(Path::new(NODES), binding.iter().copied())
        .filter(|_| !binding.is_empty() && !binding.is_superset(&nodes()))
}

fn free_under(folder: &Path, nodes: impl IntoIterator<Item = usize>) -> Option<usize> {
    let of_node = |node| {
        let text = fs::read_to_string(folder.join(format!("node{node}/meminfo"))).ok()?;
        let kinds = ["MemFree:", "Active(file):", "Inactive(file):"];
        Some(kinds.iter().filter_map(|key| field(&text, key)).sum::<usize>() << 10)
    };
    nodes.into_iter().map(of_node).sum()
}

/// What the node's ranks can take between them.
pub fn free() -> usize {
    let memory = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let available = field(&memory, "MemAvailable:").map_or(usize::MAX, |kibibytes| kibibytes << 10);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    available.min(room_in_groups(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(usize::MAX))
}

/// The least room in this process's control group or any above it. Slurm limits the job's, not the task's.
fn room_in_groups(root: &Path, groups: &str) -> Option<usize> {
    let of_line = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, [limit, usage], prefix) = match controllers {
            "" => ("", ["memory.max", "memory.current"], ""),
            "memory" => ("memory", ["memory.limit_in_bytes", "memory.usage_in_bytes"], "total_"),
            _ => return None,
        };
        let room = |group: &Path| {
            let read = |name: &str| fs::read_to_string(root.join(mount).join(group).join(name)).ok();
            let number = |name: &str| read(name)?.trim().parse::<usize>().ok();
            let statistics = read("memory.stat").unwrap_or_default();
            let cached = ["active_file", "inactive_file"]
                .iter()
                .filter_map(|key| field(&statistics, &format!("{prefix}{key}")));
            Some(number(limit)?.saturating_sub(number(usage)?.saturating_sub(cached.sum())))
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(room).min()
    };
    groups.lines().filter_map(of_line).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bound_pages_are_found_on_their_node_once_written() {
        let first = nodes().first().map(|&node| node as u16);
        let Ok(pages) = allocate(4 << 20, first) else {
            return eprintln!("SKIPPED: mbind is not allowed here");
        };
        assert!(residence(&pages).is_empty());
        // SAFETY: the range is the mapping.
        unsafe { pages.as_mut_ptr().write_bytes(1, pages.len()) };
        assert_eq!(residence(&pages), first.map(usize::from).into_iter().collect());
    }

    #[test]
    fn a_binding_has_the_free_and_cached_memory_of_its_own_nodes() {
        let root = tempfile::tempdir().unwrap();
        for node in [0, 1, 4] {
            let text = format!(
                "Node {node} MemTotal: 900 kB\nNode {node} MemFree: 100 kB\nNode {node} Inactive(file): 20 kB\n"
            );
            crate::files::write_atomically(&root.path().join(format!("node{node}/meminfo")), text.as_bytes())
                .unwrap();
        }
        assert_eq!(free_under(root.path(), [0, 1]), Some(240 << 10));
        assert_eq!(free_under(root.path(), [0, 2]), None);
    }

    #[test]
    fn a_limit_on_any_enclosing_group_counts_and_cached_files_do_not() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "700\n"),
            ("job/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"),
            ("job/step/task/memory.max", "max\n"),
            ("job/step/task/memory.current", "10\n"),
            ("memory/slurm/memory.limit_in_bytes", "500\n"),
            ("memory/slurm/memory.usage_in_bytes", "100\n"),
        ] {
            crate::files::write_atomically(&root.path().join(file), text.as_bytes()).unwrap();
        }
        assert_eq!(room_in_groups(root.path(), "0::/job/step/task\n"), Some(600));
        assert_eq!(room_in_groups(root.path(), "5:cpuset:/x\n4:memory:/slurm/job\n"), Some(400));
        assert_eq!(room_in_groups(root.path(), "0::/\n"), None);
    }
}
