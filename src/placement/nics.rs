//! The network adapter that is nearest to each rank.

use hwlocality::{
    Topology,
    object::{TopologyObject, attributes::ObjectAttributes, types::OSDeviceType},
};

use super::{Gpu, Machine, Seat, machine::cpus_of};
use crate::terms::IdSet;

/// An adapter of the fastest kind that the node has.
#[derive(Clone, Debug)]
pub struct Nic {
    /// As in `mlx5_0` or `hsn0`.
    pub name: String,
    pub cpus: IdSet,
    /// Its PCI domain and bus.
    pub bus: [u32; 2],
}

/// InfiniBand's and Slingshot's adapters, or without any the others.
pub(super) fn find(topology: &Topology) -> Vec<Nic> {
    let describe = |object: &TopologyObject| {
        let (ObjectAttributes::OSDevice(device), ObjectAttributes::PCIDevice(pci)) =
            (object.attributes()?, object.parent()?.attributes()?)
        else {
            return None;
        };
        let name = object.name()?.to_string_lossy().into_owned();
        let fast = match device.device_type() {
            OSDeviceType::OpenFabrics => true,
            OSDeviceType::Network => name.starts_with("hsn"),
            _ => return None,
        };
        Some((
            fast,
            Nic {
                name,
                cpus: cpus_of(object.first_non_io_ancestor()?),
                bus: [u32::from(pci.domain()), pci.bus_id().into()],
            },
        ))
    };
    let (fast, others): (Vec<_>, Vec<_>) =
        topology.os_devices().filter_map(describe).partition(|(fast, _)| *fast);
    if fast.is_empty() { others } else { fast }.into_iter().map(|(_, nic)| nic).collect()
}

/// For each rank, the least used adapter beside its GPU or its cores. Buses under one switch are numbered
/// together, so ties go to the closest number.
pub fn choose_nics(machine: &Machine, ranks: &[(Option<Gpu>, Seat)]) -> Vec<Option<String>> {
    let mut users = vec![0; machine.nics.len()];
    let choose = |(gpu, seat): &(Option<Gpu>, Seat)| {
        let home = gpu.as_ref().and_then(|gpu| machine.beside(gpu)).unwrap_or(&seat.cpus);
        let numbers = gpu
            .iter()
            .flat_map(|gpu| gpu.pci.split(':').filter_map(|part| u32::from_str_radix(part, 16).ok()));
        let distance = |nic: &Nic| {
            numbers.clone().zip(nic.bus).map(|(own, theirs)| own.abs_diff(theirs)).collect::<Vec<_>>()
        };
        let (index, nic) = machine
            .nics
            .iter()
            .enumerate()
            .min_by_key(|&(index, nic)| (!nic.cpus.meets(home), users[index], distance(nic)))?;
        users[index] += 1;
        Some(nic.name.clone())
    };
    ranks.iter().map(choose).collect()
}
