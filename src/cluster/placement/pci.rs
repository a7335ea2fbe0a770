//! The GPUs and NICs in an hwloc topology, and where they are in its PCI tree.

use hwlocality::{
    Topology,
    bitmap::Bitmap,
    object::{
        TopologyObject,
        attributes::ObjectAttributes,
        types::{OSDeviceType, ObjectType},
    },
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::types::IdSet;

const NVIDIA: u16 = 0x10de;
/// The PCI class of display and 3D controllers. NVSwitches are bridges, so they fall outside it.
const GRAPHICS_CLASS: u16 = 0x03;
/// A port's state once it carries traffic, as the verbs library numbers it.
const PORT_ACTIVE: &str = "4";
/// A NIC whose PCIe link has less of the fastest one's rate is for management or storage. One that has merely trained
/// down to half its lanes stays in use, so that it is found.
const SLOWEST_SHARE: f32 = 0.4;

/// A GPU's identity, which is the same in every process, unlike its ordinal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gpu {
    /// As in `0009:01:00.0`.
    pub pci: String,
    /// Tells apart MIG instances, which share a PCI id.
    pub uuid: Option<String>,
    pub name: String,
}

/// A GPU that hwloc has found.
#[derive(Clone, Debug)]
pub struct GpuSlot {
    pub gpu: Gpu,
    pub place: PciPlace,
}

/// Kinds of network, from the least to the most likely to carry MPI's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fabric {
    Ethernet,
    /// RoCE and EFA.
    EthernetRdma,
    /// InfiniBand, Omni-Path and Slingshot.
    Hpc,
}

/// A NIC of the node's fast fabric.
#[derive(Clone, Debug)]
pub struct Nic {
    /// As in `mlx5_0` or `hsn0`.
    pub name: String,
    /// Its first active port, if it is a verbs device.
    pub port: Option<u8>,
    pub(super) place: PciPlace,
    fabric: Fabric,
    is_down: bool,
    /// Of its PCIe link, in GB/s. It is 0 where hwloc does not know.
    link_rate: f32,
}

fn nic(object: &TopologyObject) -> Option<Nic> {
    let ObjectAttributes::OSDevice(device) = object.attributes()? else { return None };
    let function = object.parent()?;
    let ObjectAttributes::PCIDevice(pci) = function.attributes()? else { return None };
    let name = object.name()?.to_string_lossy().into_owned();
    let of_port = |port: u8, key: &str| info(object, &format!("Port{port}{key}"));
    let mut ports = (1..u8::MAX).take_while(|&port| of_port(port, "State").is_some());
    let port = ports.find(|&port| of_port(port, "State").as_deref() == Some(PORT_ACTIVE));
    let fabric = match device.device_type() {
        // Only a subnet manager gives a port a LID.
        OSDeviceType::OpenFabrics if of_port(port.unwrap_or(1), "LID").as_deref() == Some("0x0") => {
            Fabric::EthernetRdma
        }
        OSDeviceType::OpenFabrics => Fabric::Hpc,
        OSDeviceType::Network if name.starts_with("hsn") => Fabric::Hpc,
        OSDeviceType::Network => Fabric::Ethernet,
        _ => return None,
    };
    let is_down = port.is_none() && of_port(1, "State").is_some();
    Some(Nic { name, port, place: PciPlace::of(function)?, fabric, is_down, link_rate: pci.link_speed() })
}

/// The NICs of the fastest fabric that is up.
pub(super) fn nics(topology: &Topology) -> Vec<Nic> {
    let mut nics = topology.os_devices().filter_map(nic).max_set_by_key(|nic| (!nic.is_down, nic.fabric));
    let fastest = nics.iter().map(|nic| nic.link_rate).fold(0.0, f32::max);
    nics.retain(|nic| nic.link_rate == 0.0 || nic.link_rate >= SLOWEST_SHARE * fastest);
    nics
}

/// The NVIDIA GPUs, in PCI order.
pub(super) fn gpus(topology: &Topology) -> Vec<GpuSlot> {
    topology.pci_devices().filter_map(gpu).sorted_by_key(|slot| slot.gpu.clone()).collect()
}

fn gpu(object: &TopologyObject) -> Option<GpuSlot> {
    let Some(ObjectAttributes::PCIDevice(pci)) = object.attributes() else {
        return None;
    };
    if pci.vendor_id() != NVIDIA || pci.class_id() >> 8 != GRAPHICS_CLASS {
        return None;
    }
    let name = object
        .io_children()
        .find_map(|child| info(child, "GPUModel"))
        .or_else(|| info(object, "PCIDevice"))
        .unwrap_or_else(|| format!("NVIDIA device {:04x}", pci.device_id()));
    let gpu = Gpu {
        pci: format!(
            "{:04x}:{:02x}:{:02x}.{:x}",
            pci.domain(),
            pci.bus_id(),
            pci.bus_device(),
            pci.function()
        ),
        uuid: object.io_children().find_map(|child| info(child, "NVIDIAUUID")),
        name,
    };
    Some(GpuSlot { gpu, place: PciPlace::of(object)? })
}

pub(super) fn ids(bitmap: &impl AsRef<Bitmap>) -> IdSet {
    bitmap.as_ref().iter_set().map(usize::from).collect()
}

pub(super) fn cpus_of(object: &TopologyObject) -> IdSet {
    object.cpuset().map(|set| ids(&*set)).unwrap_or_default()
}

/// Where a device is in the PCI tree.
#[derive(Clone, Debug)]
pub struct PciPlace {
    /// The CPUs beside it.
    pub cpus: IdSet,
    /// Its domain and bus as one number. Buses under one switch are numbered together.
    pub bus: u64,
    /// hwloc's ids of the bridges above it.
    bridges: Vec<u64>,
}

impl PciPlace {
    pub(super) fn of(device: &TopologyObject) -> Option<Self> {
        let ObjectAttributes::PCIDevice(pci) = device.attributes()? else { return None };
        let bridges = device.ancestors().filter(|object| object.object_type() == ObjectType::Bridge);
        Some(Self {
            cpus: cpus_of(device.first_non_io_ancestor()?),
            bus: u64::from(pci.domain()) << 8 | u64::from(pci.bus_id()),
            bridges: bridges.map(TopologyObject::global_persistent_index).collect(),
        })
    }

    /// The more bridges two devices have in common, the shorter the path between them.
    pub(super) fn shared_bridges(&self, other: &Self) -> usize {
        self.bridges.iter().filter(|bridge| other.bridges.contains(bridge)).count()
    }
}

pub(super) fn info(object: &TopologyObject, key: &str) -> Option<String> {
    Some(object.info(key)?.to_string_lossy().trim().to_owned())
}
