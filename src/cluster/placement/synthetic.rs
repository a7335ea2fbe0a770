//! Nodes of which no real topology is public, for tests.

use std::ops::Range;

use super::{Gpu, Machine};

fn mask(ids: impl IntoIterator<Item = usize>) -> String {
    let mut words = [0_u32; 10];
    for id in ids {
        words[id / 32] |= 1 << (id % 32);
    }
    words.iter().rev().map(|word| format!("{word:#010x}")).collect::<Vec<_>>().join(",")
}

fn sets(cpus: &Range<usize>, nodes: &[usize]) -> String {
    let cpus = mask(cpus.clone());
    let nodes = mask(nodes.iter().copied());
    format!(r#"cpuset="{cpus}" complete_cpuset="{cpus}" nodeset="{nodes}" complete_nodeset="{nodes}""#)
}

/// A NUMA node.
struct Memory {
    node: usize,
    gib: u64,
    /// More XML attributes.
    extra: &'static str,
}

fn plain(node: usize, gib: u64) -> Memory {
    Memory { node, gib, extra: "" }
}

fn package(index: usize, cpus: Range<usize>, memories: &[Memory], gpus: &[String]) -> String {
    let nodes: Vec<usize> = memories.iter().map(|memory| memory.node).collect();
    let mut xml = format!("<object type=\"Package\" os_index=\"{index}\" {}>\n", sets(&cpus, &nodes));
    for Memory { node, gib, extra } in memories {
        let sets = sets(&cpus, &[*node]);
        let bytes = gib << 30;
        xml += &format!(
            "<object type=\"NUMANode\" os_index=\"{node}\" {sets} local_memory=\"{bytes}\"{extra}/>\n"
        );
    }
    for cpu in cpus {
        let sets = sets(&(cpu..cpu + 1), &nodes);
        xml += &format!(
            "<object type=\"Core\" os_index=\"{cpu}\" {sets}>\n<object type=\"PU\" os_index=\"{cpu}\" {sets}/>\n</object>\n"
        );
    }
    for pci in gpus {
        xml += &format!(
            "<object type=\"PCIDev\" pci_busid=\"{pci}\" pci_type=\"0302 [10de:2342] [10de:1809] a1\"/>\n"
        );
    }
    xml + "</object>\n"
}

fn machine(cpus: usize, nodes: usize, packages: &[String]) -> Machine {
    let nodes: Vec<usize> = (0..nodes).collect();
    let xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<topology version=\"2.0\">\n<object type=\"Machine\" os_index=\"0\" {} allowed_cpuset=\"{}\" allowed_nodeset=\"{}\">\n{}</object>\n</topology>\n",
        sets(&(0..cpus), &nodes),
        mask(0..cpus),
        mask(nodes.iter().copied()),
        packages.concat()
    );
    Machine::from_xml_text(&xml).unwrap()
}

/// Synthetic: four modules, each with DRAM, a node of GPU memory and seven empty ones.
pub fn gh200(gpu_memory_mark: &'static str) -> Machine {
    let module = |i: usize| {
        let mut memories = vec![plain(i, 120), Memory { extra: gpu_memory_mark, ..plain(4 + 8 * i, 96) }];
        memories.extend((5 + 8 * i..12 + 8 * i).map(|node| plain(node, 0)));
        package(i, 72 * i..72 * (i + 1), &memories, &[format!("00{i}9:01:00.0")])
    };
    machine(288, 36, &[0, 1, 2, 3].map(module))
}

/// Synthetic: two NUMA nodes, with all four GPUs on the first.
pub fn leonardo() -> Machine {
    let gpus = ["1d", "56", "8f", "c8"].map(|bus| format!("0000:{bus}:00.0"));
    machine(32, 2, &[package(0, 0..16, &[plain(0, 256)], &gpus), package(1, 16..32, &[plain(1, 256)], &[])])
}

pub fn all_gpus(machine: &Machine) -> Vec<Gpu> {
    machine.gpus.iter().map(|slot| slot.gpu.clone()).collect()
}
