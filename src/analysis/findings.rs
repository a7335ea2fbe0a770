//! What a reader of the report should know.

use itertools::Itertools;

use super::launch;
use crate::{
    report::{Excluded, Finding, FindingCode, Rank, Record, Report, Severity},
    terms::IdSet,
};

/// A message names no more hosts than this. A finding's `ranks` has them all.
const MOST_HOSTS: usize = 8;

pub fn find(Report { run, ranks, results, .. }: &Report) -> Vec<Finding> {
    let wrong = results.iter().filter_map(|record| wrong_result(ranks, record));
    wrong
        .chain(run.excluded.iter().map(excluded))
        .chain(run.notes.iter().cloned())
        .chain(launch::find(ranks))
        .collect()
}

/// As in `ranks 2-3 (nid001)`.
pub(super) fn about(ranks: &[Rank], these: &[usize]) -> String {
    let hosts = these.iter().filter_map(|&rank| Some(ranks.get(rank)?.host.as_str())).unique().collect_vec();
    let more = if hosts.len() > MOST_HOSTS {
        format!(" and {} more", hosts.len() - MOST_HOSTS)
    } else {
        String::new()
    };
    let (noun, ids) =
        (if these.len() > 1 { "ranks" } else { "rank" }, these.iter().copied().collect::<IdSet>());
    format!("{noun} {ids} ({}{more})", hosts.iter().take(MOST_HOSTS).join(", "))
}

fn wrong_result(ranks: &[Rank], record: &Record) -> Option<Finding> {
    let failed =
        record.check.as_ref().map(|check| &check.failed_ranks).filter(|failed| !failed.is_empty())?;
    Some(Finding {
        code: FindingCode::WrongResult,
        severity: Severity::Error,
        ranks: failed.clone(),
        message: format!(
            "{} is wrong on {}: {}",
            record.case,
            about(ranks, failed),
            record.reason.as_deref()?
        ),
    })
}

fn excluded(Excluded { host, reason }: &Excluded) -> Finding {
    Finding {
        code: FindingCode::NodeExcluded,
        severity: Severity::Warning,
        ranks: Vec::new(),
        message: format!("{host} was left out: {reason}"),
    }
}
