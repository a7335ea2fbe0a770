//! A node's NICs, and which of them each rank gets.

use std::cmp::Reverse;

use hwlocality::{
    Topology,
    object::{TopologyObject, attributes::ObjectAttributes, types::OSDeviceType},
};
use itertools::Itertools;

use super::{
    machine::{Machine, PciPlace, info},
    plan::{Binding, Request},
};
use crate::types::IdSet;

/// A port's state once it carries traffic, as the verbs library numbers it.
const PORT_ACTIVE: &str = "4";
/// A NIC whose PCIe link has less of the fastest one's rate is for management or storage. One that has merely trained
/// down to half its lanes stays in use, so that it is found.
const SLOWEST_SHARE: f32 = 0.4;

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

fn describe(object: &TopologyObject) -> Option<Nic> {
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
pub(super) fn find(topology: &Topology) -> Vec<Nic> {
    let mut nics =
        topology.os_devices().filter_map(describe).max_set_by_key(|nic| (!nic.is_down, nic.fabric));
    let fastest = nics.iter().map(|nic| nic.link_rate).fold(0.0, f32::max);
    nics.retain(|nic| nic.link_rate == 0.0 || nic.link_rate >= SLOWEST_SHARE * fastest);
    nics
}

/// For each rank, the NIC nearest to its GPU or its cores. Only equally near NICs are spread over their users.
///
/// Each of the node's GPUs gets its NIC whether or not a rank uses it, so a rank needs to know only its own GPU.
pub(super) fn choose(machine: &Machine, requests: &[Request], bindings: &[Binding]) -> Vec<Option<Nic>> {
    let nearest = |users: &mut [usize], cpus: &IdSet, gpu: Option<&PciPlace>| {
        let (index, nic) = machine.nics.iter().enumerate().min_by_key(|&(index, nic)| {
            let shared_bridges = gpu.map(|gpu| gpu.shared_bridges(&nic.place));
            let bus_distance = gpu.map(|gpu| gpu.bus.abs_diff(nic.place.bus));
            (!nic.place.cpus.meets(cpus), Reverse(shared_bridges), users[index], bus_distance)
        })?;
        users[index] += 1;
        Some(nic.clone())
    };
    let mut gpus_on = vec![0; machine.nics.len()];
    let of_gpus = machine.gpus.iter().map(|slot| nearest(&mut gpus_on, &slot.place.cpus, Some(&slot.place)));
    let of_gpus = of_gpus.collect_vec();
    let mut ranks_on = vec![0; machine.nics.len()];
    let of_rank = |(request, binding): (&Request, &Binding)| {
        let is_own = |pci: &str| request.gpu.as_ref().is_some_and(|gpu| gpu.pci == pci);
        match machine.gpus.iter().position(|slot| is_own(&slot.gpu.pci)) {
            Some(gpu) => of_gpus[gpu].clone(),
            None => nearest(&mut ranks_on, &binding.cpus, None),
        }
    };
    requests.iter().zip(bindings).map(of_rank).collect()
}
