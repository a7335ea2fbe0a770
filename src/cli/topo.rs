//! `tpbench topo`: where each rank sits, here or on another machine.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;

use super::{
    print,
    seat::{describe, place},
    shared::{DeviceChoice, Shared},
};
use crate::{
    analysis::analyse,
    error::{Exit, Usage, usage},
    placement::Machine,
    render::{self, Format},
    report::{DeviceInfo, Libraries, Outcome, Rank, Report, Run, Store},
    terms::DeviceKind,
};

/// Prints the ranks of a report without results. It is saved only where `--output` asks.
pub fn show(mut report: Report, shared: &Shared) -> Result<()> {
    (report.run.complete, report.run.outcome) = (true, Outcome::Passed);
    analyse(&mut report, &shared.criteria());
    if let Some(path) = &shared.output {
        Store::new(Some(path), &report.run).save(&report)?;
    }
    print(&if shared.format == Format::Text {
        render::ranks(&report.ranks)
    } else {
        shared.format.render(&report)?
    })
}

/// Places ranks on the machine in an hwloc file, as if each could use all its CPUs and GPUs.
pub fn plan_for(path: &Path, ranks: Option<usize>, shared: &Shared) -> Result<Exit> {
    let machine = Machine::from_xml(path)?;
    let gpus = machine
        .gpus
        .iter()
        .filter(|_| shared.device != DeviceChoice::Cpu)
        .map(|(gpu, _)| gpu.clone())
        .collect_vec();
    if shared.device == DeviceChoice::Cuda && gpus.is_empty() {
        usage!(
            "{} lists no NVIDIA GPU: write it again with `lstopo --whole-io`, or leave out --device cuda",
            path.display()
        );
    }
    let default =
        if gpus.is_empty() { machine.numa_of(&machine.cores_in(&machine.allowed)).len() } else { gpus.len() };
    let ranks = vec![(machine.allowed.clone(), gpus); ranks.unwrap_or(default)];
    let placed = place(&machine, &ranks, shared.share_gpu).map_err(|error| Usage(error.to_string()))?;
    let records = placed.iter().map(|(gpu, _)| gpu.clone()).enumerate().map(|(rank, gpu)| {
        let record = describe(&machine, machine.host.as_deref().unwrap_or("unnamed"), &placed, rank);
        let Some(gpu) = gpu else { return record };
        Rank {
            device: DeviceInfo {
                pci: Some(gpu.pci),
                uuid: gpu.uuid,
                ..DeviceInfo::named(DeviceKind::Cuda, gpu.name)
            },
            ..record
        }
    });
    let run = Run::begin(shared.seed, shared.tag.iter().cloned().collect(), Libraries::default());
    show(Report::new(run, records.collect()), shared)?;
    Ok(Exit::Fine)
}
