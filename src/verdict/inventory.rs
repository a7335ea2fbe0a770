//! Hosts whose hardware or software differs from the majority's, or from the roster.

use std::{collections::BTreeMap, hash::Hash};

use itertools::Itertools;

use crate::{
    report::{FindingCode, Health, HostStatus, Libraries, Rank, Report},
    types::{DeviceKind, format_bytes},
    verdict::charge::Charge,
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

pub fn find(report: &Report) -> Vec<Charge> {
    let ranks = report.ranks.iter().collect_vec();
    let mut charges = gpu_counts(report);
    let mut differ = |status, odd: Vec<&Rank>, text: String| {
        let odd = odd.iter().map(|rank| rank.rank).collect();
        charges.push(Charge::on_ranks(FindingCode::UnlikeHardware, status, &report.ranks, odd, &text));
    };
    for Minority { ranks, own, usual } in minorities(&ranks, |rank| Some(&rank.device.name)) {
        differ(HostStatus::Suspect, ranks, format!("has {own}, where most have {usual}"));
    }
    let gpus = ranks.iter().copied().filter(|rank| rank.device.kind == DeviceKind::Cuda);
    for (_, model) in
        gpus.into_group_map_by(|rank| &rank.device.name).into_iter().sorted_by_key(|(name, _)| *name)
    {
        let status = |has_less| if has_less { HostStatus::Faulty } else { HostStatus::Suspect };
        for Minority { ranks, own, usual } in minorities(&model, |rank| rank.device.multiprocessors) {
            differ(
                status(own < usual),
                ranks,
                format!("the GPU has {own} SMs, where most have {usual}; check MIG and MPS"),
            );
        }
        for Minority { ranks, own, usual } in minorities(&model, |rank| rank.device.memory_bytes) {
            if (own as f64 / usual as f64 - 1.0).abs() > MEMORY_SLACK {
                let text =
                    format!("the GPU has {}, where most have {}", format_bytes(own), format_bytes(usual));
                differ(status(own < usual), ranks, text);
            }
        }
        for Setting { name, value } in SETTINGS {
            let values: BTreeMap<usize, String> =
                model.iter().filter_map(|rank| Some((rank.rank, value(rank.health.as_ref()?)?))).collect();
            for Minority { ranks, own, usual } in minorities(&model, |rank| values.get(&rank.rank)) {
                differ(
                    HostStatus::Suspect,
                    ranks,
                    format!("the GPU's {name} is {own}, where most have {usual}"),
                );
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
            differ(HostStatus::Suspect, ranks, format!("has {name} {own}, where most have {usual}"));
        }
    }
    charges
}

/// A GPU that is missing, or that no rank used, has not been checked.
fn gpu_counts(report: &Report) -> Vec<Charge> {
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
    let complaint = |&Gpus { measured, present }: &Gpus| {
        let unlike = |wanted: usize, text: String| {
            let status = if present < wanted { HostStatus::Unchecked } else { HostStatus::Suspect };
            (present != wanted).then_some((FindingCode::UnlikeHardware, status, text))
        };
        match report.roster.gpus {
            Some(wanted) if present >= wanted && measured < wanted => {
                let text = format!("{measured} of the {wanted} expected GPUs ran; start one rank per GPU");
                Some((FindingCode::NotMeasured, HostStatus::Unchecked, text))
            }
            Some(wanted) => unlike(wanted, format!("has {present} GPUs, where {wanted} are expected")),
            None => usual.and_then(|usual| {
                unlike(usual, format!("has {present} GPUs, where most hosts have {usual}"))
            }),
        }
    };
    let alike =
        nodes.iter().filter_map(|(&node, gpus)| Some((complaint(gpus)?, node.to_owned()))).into_group_map();
    alike
        .into_iter()
        .sorted()
        .map(|((code, status, text), nodes)| Charge::on_nodes(code, status, nodes, &text))
        .collect()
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
