//! `tpbench topo --topology`: where each rank would be bound on another machine.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;

use super::binding::{BindingOptions, describe};
use crate::{
    cluster::placement::{Gpu, Machine, Offer, place},
    error::{Usage, usage},
    report::{DeviceInfo, Rank},
    types::{DeviceChoice, DeviceKind},
};

/// Places ranks on the machine in an hwloc file, as if each could use all its CPUs and GPUs.
pub fn plan_for(path: &Path, ranks: Option<usize>, options: &BindingOptions) -> Result<Vec<Rank>> {
    let machine = Machine::from_xml(path)?;
    let slots = if options.device == DeviceChoice::Cpu { &[][..] } else { &machine.gpus };
    let gpus = slots.iter().map(|slot| slot.gpu.clone()).collect_vec();
    if options.device == DeviceChoice::Cuda && gpus.is_empty() {
        usage!(
            "{} lists no NVIDIA GPU: write it again with `lstopo --whole-io`, or leave out --device cuda",
            path.display()
        );
    }
    let default =
        if gpus.is_empty() { machine.numa_of(&machine.cores_in(&machine.allowed)).len() } else { gpus.len() };
    let offers = vec![Offer { cpus: machine.allowed.clone(), gpus }; ranks.unwrap_or(default)];
    let placed = place(&machine, &offers, options.share_gpu).map_err(|error| Usage(error.to_string()))?;
    let mut records = Vec::new();
    for (rank, placement) in placed.iter().enumerate() {
        let mut record = describe(&machine, machine.host.as_deref().unwrap_or("unnamed"), &placed, rank);
        if let Some(Gpu { pci, uuid, name }) = placement.gpu.clone() {
            record.device = DeviceInfo { pci: Some(pci), uuid, ..DeviceInfo::named(DeviceKind::Cuda, name) };
        }
        records.push(record);
    }
    Ok(records)
}
