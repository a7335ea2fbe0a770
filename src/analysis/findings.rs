//! What a reader of the report should know.

use super::launch;
use crate::report::{Excluded, Finding, FindingCode, Rank, Record, Report, Severity, name_ranks};

pub fn find(Report { run, ranks, results, .. }: &Report) -> Vec<Finding> {
    let wrong = results.iter().filter_map(|record| wrong_result(ranks, record));
    wrong
        .chain(run.excluded.iter().map(excluded))
        .chain(run.notes.iter().cloned())
        .chain(launch::find(ranks))
        .collect()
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
            name_ranks(ranks, failed),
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
