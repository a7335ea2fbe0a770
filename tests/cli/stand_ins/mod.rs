//! Libraries that stand in for hardware which the test machine lacks, and hwloc files of made-up nodes.

mod node;

use std::path::{Path, PathBuf};

use itertools::Itertools;

pub use self::node::{GpuNode, Sysfs};
use crate::support::Launch;

pub const DRIVER: &str = include_str!("driver.c");
pub const SLOW_DISK: &str = include_str!("slow_disk.c");

/// Compiles C into the shared library `folder/name`.
pub fn build(source: &str, flags: &str, folder: &Path, name: &str) -> PathBuf {
    let library = folder.join(name);
    let command = Launch::of(format!("cc -shared -fPIC {flags} source.c -ldl -o").split_whitespace());
    command.args([&library]).file("source.c", source).exits(0);
    library
}

pub fn gpu(bus: u8) -> String {
    format!(
        r#"<object type="PCIDev" pci_busid="0000:{bus:02x}:00.0" pci_type="0302 [10de:2330] [10de:16c1] a1"/>"#
    )
}

/// An InfiniBand NIC whose port is up, with a PCIe link of 63 GB/s.
pub fn nic(bus: u8, name: &str) -> String {
    format!(
        r#"<object type="PCIDev" pci_busid="0000:{bus:02x}:00.0" pci_type="0207 [15b3:1021] [15b3:0041] 00" pci_link_speed="63.0">
<object type="OSDev" name="{name}" osdev_type="3">
<info name="Port1State" value="4"/>
<info name="Port1LID" value="0x7"/>
</object>
</object>"#
    )
}

/// Devices under one host bridge, whose buses start at `bus`.
pub fn bridge(bus: u8, devices: &[String]) -> String {
    let buses = format!("0000:[{bus:02x}-{:02x}]", bus + 15);
    format!(
        "<object type=\"Bridge\" bridge_type=\"0-1\" depth=\"0\" bridge_pci=\"{buses}\">\n{}\n</object>\n",
        devices.join("\n")
    )
}

/// One socket with one core, which is the CPU of the socket's number.
pub struct Socket {
    pub gibibytes: u64,
    pub devices: String,
}

pub fn topology(sockets: &[Socket]) -> String {
    let sets = |bits: usize| {
        ["cpuset", "complete_cpuset", "nodeset", "complete_nodeset"]
            .map(|set| format!("{set}=\"{bits:#010x}\""))
            .join(" ")
    };
    let package = |(index, Socket { gibibytes, devices }): (usize, &Socket)| {
        let own = format!("os_index=\"{index}\" {}", sets(1 << index));
        format!(
            r#"<object type="Package" {own}>
<object type="NUMANode" {own} local_memory="{}"/>
<object type="Core" {own}>
<object type="PU" {own}/>
</object>
{devices}</object>"#,
            gibibytes << 30
        )
    };
    let all = (1 << sockets.len()) - 1;
    format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<topology version="2.0">
<object type="Machine" os_index="0" {} allowed_cpuset="{all:#010x}" allowed_nodeset="{all:#010x}">
{}
</object>
</topology>
"#,
        sets(all),
        sockets.iter().enumerate().map(package).join("\n")
    )
}
