//! A report's times by the hardware that they belong to, so that they can be followed from run to run.

use itertools::Itertools;

use super::{
    merge::{Identity, identities},
    speed::{Observation, have_own_hardware, observations, tolerance_for},
};
use crate::report::{Rank, Record, Report, Spread, case::Judged};

/// One GPU or CPU rank, or the two ends of a link.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Hardware(Vec<Identity>);

pub struct Part {
    pub hardware: Hardware,
    /// As in `nid001 GPU 0009:01:00.0`.
    pub name: String,
    pub times: Spread,
}

pub struct TrackedCase<'a> {
    pub record: &'a Record,
    /// The logarithm of the tolerance for this case.
    pub tolerance: f64,
    pub parts: Vec<Part>,
}

fn name(rank: &Rank) -> String {
    match rank.device.pci.as_ref().or(rank.device.uuid.as_ref()) {
        Some(gpu) => format!("{} GPU {gpu}", rank.node()),
        None => format!("{} local rank {}", rank.node(), rank.local_rank),
    }
}

/// The results whose times say something about single GPUs or links.
pub fn tracked(report: &Report, tolerance: f64) -> impl Iterator<Item = TrackedCase<'_>> {
    let ranks = &report.ranks;
    let identities = identities(ranks);
    let eligible = have_own_hardware(ranks);
    let results =
        report.results.iter().filter(|record| record.is_evidence() && record.judged() != Judged::Group);
    results.filter_map(move |record| {
        let tolerance = tolerance_for(record, tolerance.ln_1p())?;
        let part = |Observation { subject, times }| {
            let ends = subject.ranks();
            ends.iter().all(|&rank| eligible[rank]).then(|| Part {
                hardware: Hardware(ends.iter().map(|&rank| identities[rank].clone()).collect()),
                name: ends.iter().map(|&rank| name(&ranks[rank])).join(" to "),
                times,
            })
        };
        Some(TrackedCase {
            record,
            tolerance,
            parts: observations(ranks, record).into_iter().filter_map(part).collect(),
        })
    })
}
