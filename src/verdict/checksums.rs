//! Devices of one model whose burn-in gave different bits from the same inputs and the same code.
//!
//! A device that is wrong by less than the rounding that its reference allows, and wrong in the same way every time,
//! passes its own checks. Only its peers can show it.

use itertools::Itertools;

use crate::{
    report::{Finding, FindingCode, HostStatus, Rank, Record, Report, Severity},
    verdict::{charge::Charge, inventory::majority},
};

pub fn find(report: &Report) -> Vec<Charge> {
    report.results.iter().flat_map(|record| of_record(&report.ranks, record)).collect()
}

fn of_record(ranks: &[Rank], record: &Record) -> Vec<Charge> {
    let has_failed = |rank: &usize| record.check.iter().any(|check| check.failed_ranks.contains(rank));
    let passed = record.burn.iter().filter(|burn| !has_failed(&burn.rank));
    let checksums = passed.filter_map(|burn| Some((burn.rank, burn.checksum.as_ref()?)));
    let by_recipe = checksums.into_group_map_by(|(_, checksum)| &checksum.recipe);
    let mut charges = Vec::new();
    for (_, alike) in by_recipe.into_iter().sorted_by_key(|(recipe, _)| *recipe) {
        let usual = majority(alike.iter().map(|(_, checksum)| &checksum.value));
        let odd = alike.iter().filter(|(_, checksum)| Some(&checksum.value) != usual);
        let odd = odd.map(|&(rank, _)| rank).sorted().collect_vec();
        if odd.is_empty() {
            continue;
        }
        let others = alike.len() - odd.len();
        let (status, text) = match usual {
            Some(_) => (
                HostStatus::Faulty,
                format!("differs from that of {others} other devices of the same model; drain the node"),
            ),
            None => (
                HostStatus::Suspect,
                "differs among them, with no majority; run it beside more devices".to_owned(),
            ),
        };
        let text = format!("the checksum of {} {text}", record.name);
        let finding = Finding::about(FindingCode::ChecksumMismatch, ranks, odd, &text);
        charges.push(Charge::new(Finding { severity: Severity::Error, ..finding }, status));
    }
    charges
}
