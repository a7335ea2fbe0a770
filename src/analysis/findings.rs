//! What a reader of the report should know.

use itertools::Itertools;

use crate::{
    report::{Finding, FindingCode, Rank, Record, Severity},
    terms::IdSet,
};

pub fn find(ranks: &[Rank], results: &[Record]) -> Vec<Finding> {
    results.iter().filter_map(|record| wrong_result(ranks, record)).collect()
}

fn wrong_result(ranks: &[Rank], record: &Record) -> Option<Finding> {
    let failed =
        record.check.as_ref().map(|check| &check.failed_ranks).filter(|failed| !failed.is_empty())?;
    let hosts = failed.iter().filter_map(|&rank| Some(&ranks.get(rank)?.host)).unique().join(", ");
    let (noun, ids) =
        (if failed.len() > 1 { "ranks" } else { "rank" }, failed.iter().copied().collect::<IdSet>());
    Some(Finding {
        code: FindingCode::WrongResult,
        severity: Severity::Error,
        ranks: failed.clone(),
        message: format!("{} is wrong on {noun} {ids} ({hosts}): {}", record.case, record.reason.as_deref()?),
    })
}
