//! Hosts whose hardware or software differs from the majority's, or from the roster.

use std::{collections::BTreeMap, hash::Hash};

use itertools::Itertools;

use crate::{
    report::{Finding, Grade, Hardware, Health, Libraries, Rank, Report, Setup},
    types::{DeviceKind, HostList, format_bytes},
};

/// Drivers and kernels reserve slightly different amounts of the same memory.
const MEMORY_SLACK: f64 = 0.03;

/// A setting that GPUs of one model should share.
struct Setting {
    name: &'static str,
    value: fn(&Health) -> Option<String>,
}

const SETTINGS: [Setting; 4] = [
    Setting { name: "power limit", value: |gpu| gpu.power_limit_watts.map(|watts| format!("{watts} W")) },
    Setting { name: "VBIOS", value: |gpu| gpu.vbios.clone() },
    Setting { name: "GSP firmware", value: |gpu| gpu.firmware.clone() },
    Setting {
        name: "ECC mode",
        value: |gpu| gpu.ecc_enabled.map(|is_on| if is_on { "on" } else { "off" }.to_owned()),
    },
];

pub fn find(report: &Report) -> Vec<Finding> {
    let ranks = report.ranks.iter().collect_vec();
    let mut findings = gpu_counts(report);
    let mut differ = |what, grade, odd: Vec<&Rank>, own: String, usual: String| {
        let odd = odd.iter().map(|rank| rank.rank).collect();
        findings
            .push(Finding::on_ranks(&report.ranks, odd, Hardware::Unlike { what, own, usual }).graded(grade));
    };
    for Minority { ranks, own, usual } in minorities(&ranks, |rank| Some(&rank.device.name)) {
        differ("device", Grade::SUSPECT, ranks, own.clone(), usual.clone());
    }
    let gpus = ranks.iter().copied().filter(|rank| rank.device.kind == DeviceKind::Cuda);
    for (_, model) in
        gpus.into_group_map_by(|rank| &rank.device.name).into_iter().sorted_by_key(|(name, _)| *name)
    {
        let grade = |has_less| if has_less { Grade::FAULT } else { Grade::SUSPECT };
        for Minority { ranks, own, usual } in minorities(&model, |rank| rank.device.multiprocessors) {
            differ("number of SMs", grade(own < usual), ranks, own.to_string(), usual.to_string());
        }
        for Minority { ranks, own, usual } in minorities(&model, |rank| rank.device.memory_bytes) {
            if (own as f64 / usual as f64 - 1.0).abs() > MEMORY_SLACK {
                differ("GPU memory", grade(own < usual), ranks, format_bytes(own), format_bytes(usual));
            }
        }
        for Setting { name, value } in SETTINGS {
            let values: BTreeMap<usize, String> =
                model.iter().filter_map(|rank| Some((rank.rank, value(rank.health.as_ref()?)?))).collect();
            for Minority { ranks, own, usual } in minorities(&model, |rank| values.get(&rank.rank)) {
                differ(name, Grade::SUSPECT, ranks, own.clone(), usual.clone());
            }
        }
    }
    type Version = fn(&Libraries) -> &Option<String>;
    let software: [(&str, Version); 6] = [
        ("driver", |all| &all.driver),
        ("CUDA", |all| &all.cuda),
        ("NVRTC", |all| &all.nvrtc),
        ("cuBLAS", |all| &all.cublas),
        ("NCCL", |all| &all.nccl),
        ("MPI", |all| &all.mpi),
    ];
    for (name, version) in software {
        for Minority { ranks, own, usual } in
            minorities(&ranks, |rank| version(report.libraries_of(rank)).as_ref())
        {
            differ(name, Grade::SUSPECT, ranks, own.clone(), usual.clone());
        }
    }
    findings
}

/// A GPU that is missing, or that no rank used, has not been checked.
fn gpu_counts(report: &Report) -> Vec<Finding> {
    #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
    struct Gpus {
        measured: usize,
        present: usize,
    }
    let count = |ranks: Vec<&Rank>| {
        let measured = ranks.iter().filter_map(|rank| rank.device.uuid.as_ref()).unique().count();
        Gpus {
            measured,
            present: ranks.iter().filter_map(|rank| rank.visible_gpus).fold(measured, usize::max),
        }
    };
    let nodes = report.ranks.iter().into_group_map_by(|rank| rank.node());
    let nodes: BTreeMap<&str, Gpus> = nodes.into_iter().map(|(node, ranks)| (node, count(ranks))).collect();
    let usual = majority(nodes.values().map(|gpus| gpus.present));
    let mut findings = Vec::new();
    for (Gpus { measured, present }, hosts) in
        nodes.into_iter().map(|(node, gpus)| (gpus, node)).into_group_map().into_iter().sorted()
    {
        let hosts = HostList::from_iter(hosts);
        // A host must have the GPUs that are expected, and those of most hosts. A lack comes before a surplus.
        let references = [(report.roster.gpus, true), (usual, false)];
        let references = references.into_iter().filter_map(|(wanted, is_stated)| Some((wanted?, is_stated)));
        let unmet = references.clone().find(|&(wanted, _)| present < wanted);
        // `health` leaves a busy GPU alone, and lists those that a prolog is not shown.
        let unused = report.roster.gpus.filter(|&wanted| measured < wanted && !report.run.health_check);
        if let Some(wanted) = unused.filter(|_| unmet.is_none()) {
            findings.push(Finding::on_hosts(hosts, Setup::UnusedGpus { measured, wanted }));
        } else if let Some((wanted, is_stated)) =
            unmet.or(references.take(1).find(|&(wanted, _)| present > wanted))
        {
            findings.push(Finding::on_hosts(hosts, Hardware::GpuCount { present, wanted, is_stated }));
        }
    }
    findings
}

/// The value that more than half of them have.
pub fn majority<Value: Eq + Hash>(values: impl IntoIterator<Item = Value>) -> Option<Value> {
    let counts = values.into_iter().counts();
    let total: usize = counts.values().sum();
    counts.into_iter().find(|(_, count)| 2 * count > total).map(|(value, _)| value)
}

/// Ranks that share a value which is not the majority's.
pub struct Minority<'a, Value> {
    pub ranks: Vec<&'a Rank>,
    pub own: Value,
    pub usual: Value,
}

pub fn minorities<'a, Value: Copy + Ord + Hash>(
    ranks: &[&'a Rank],
    value: impl Fn(&'a Rank) -> Option<Value>,
) -> Vec<Minority<'a, Value>> {
    let Some(usual) = majority(ranks.iter().filter_map(|rank| value(rank))) else { return Vec::new() };
    let odd = ranks.iter().filter_map(|&rank| Some((value(rank).filter(|&own| own != usual)?, rank)));
    let odd: BTreeMap<Value, Vec<&Rank>> = odd.into_group_map().into_iter().collect();
    odd.into_iter().map(|(own, ranks)| Minority { ranks, own, usual }).collect()
}
