//! The versions, settings and bindings that differ between two reports, which often explain a change.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use serde::Serialize;

use crate::report::{Rank, Report};

/// Variables that differ between any two jobs.
const PER_JOB: [&str; 3] = ["SLURM_JOB_", "SLURM_STEP_", "NCCL_HOSTID"];

/// A setting, a version or a binding that differs.
#[serde_with::skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Difference {
    pub what: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

/// Settings by their names.
pub type Settings = BTreeMap<String, String>;

/// A report's software and settings, and its bindings on the hosts that `other` has too.
pub fn of(report: &Report, other: &Report) -> Settings {
    software(report).into_iter().chain(bindings(report, other)).collect()
}

pub fn differences(before: &Settings, after: &Settings) -> Vec<Difference> {
    let names =
        before.keys().merge(after.keys()).dedup().filter(|name| before.get(*name) != after.get(*name));
    names
        .map(|name| Difference {
            what: name.clone(),
            old: before.get(name).cloned(),
            new: after.get(name).cloned(),
        })
        .collect()
}

pub fn software(report: &Report) -> Settings {
    // In a merged report, each rank has the software of its own latest run.
    let used = report.ranks.iter().map(|rank| report.libraries_of(rank)).next_back();
    let libraries = serde_json::to_value(used.unwrap_or(&report.run.libraries))
        .and_then(serde_json::from_value::<BTreeMap<String, String>>)
        .unwrap_or_default();
    let is_per_job = |name: &str| PER_JOB.iter().any(|prefix| name.starts_with(prefix));
    let settings = report.run.environment.clone().into_iter().filter(|(name, _)| !is_per_job(name));
    let own = [("tpbench", report.run.version.clone()), ("ranks", report.ranks.len().to_string())];
    own.map(|(name, value)| (name.to_owned(), value)).into_iter().chain(libraries).chain(settings).collect()
}

fn bindings(report: &Report, other: &Report) -> Settings {
    let hosts: HashSet<&String> = other.ranks.iter().map(|rank| &rank.host).collect();
    let binding = |Rank { host, local_rank, cpus, numa, device, .. }: &Rank| {
        let gpu = [&device.pci, &device.uuid].into_iter().flatten().map(|id| format!(" {id}")).join("");
        (
            format!("{host}, local rank {local_rank}"),
            format!("CPUs {cpus}, NUMA {}, {}{gpu}", numa.iter().join(","), device.name),
        )
    };
    report.ranks.iter().filter(|rank| hosts.contains(&rank.host)).map(binding).collect()
}
