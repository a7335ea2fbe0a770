//! What a reader of the report should know.

use itertools::Itertools;

use super::{launch, outliers};
use crate::report::{Excluded, Finding, FindingCode, Rank, Record, Report, Severity, Throttle, name_ranks};

pub fn find(Report { run, ranks, results, .. }: &Report, tolerance: f64) -> Vec<Finding> {
    let wrong = results.iter().filter_map(|record| wrong_result(ranks, record));
    wrong
        .chain(outliers::find(ranks, results, tolerance))
        .chain(throttled(ranks, results))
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

/// Reaching the power cap is normal under load, so it is not among these.
fn throttled(ranks: &[Rank], results: &[Record]) -> Vec<Finding> {
    let causes = [
        (Throttle::Thermal, "heat; check its cooling"),
        (Throttle::Hardware, "its hardware; check its cooling and power supply"),
        (Throttle::PowerBrake, "the power brake; check the node's power supply"),
    ];
    let of_cause = |(cause, text): (Throttle, &str)| {
        let readings =
            results.iter().flat_map(|record| record.members.iter().zip(&record.per_rank.telemetry));
        let found = readings
            .filter(|(_, gpu)| gpu.throttle.contains(&cause))
            .map(|(&rank, _)| rank)
            .sorted()
            .dedup()
            .collect_vec();
        let message = format!("{}: the GPU was slowed by {text}", name_ranks(ranks, &found));
        (!found.is_empty()).then_some(Finding {
            code: FindingCode::Throttled,
            severity: Severity::Warning,
            ranks: found,
            message,
        })
    };
    causes.into_iter().filter_map(of_cause).collect()
}

fn excluded(Excluded { host, reason }: &Excluded) -> Finding {
    Finding {
        code: FindingCode::NodeExcluded,
        severity: Severity::Warning,
        ranks: Vec::new(),
        message: format!("{host} was left out: {reason}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heat_is_a_finding_and_the_power_cap_is_not() {
        let mut report: Report =
            serde_json::from_str(include_str!("../../tests/fixtures/report-v1.json")).unwrap();
        assert!(
            report
                .results
                .iter()
                .flat_map(|record| &record.per_rank.telemetry)
                .any(|gpu| gpu.throttle.contains(&Throttle::PowerCap))
        );
        assert_eq!(find(&report, 0.1), []);
        report.results[0].per_rank.telemetry[0].throttle.insert(Throttle::Thermal);
        assert_eq!(
            find(&report, 0.1).iter().map(|finding| finding.code).collect_vec(),
            [FindingCode::Throttled]
        );
    }
}
