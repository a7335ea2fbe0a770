//! The outcome and the answer that a report opens with.

use itertools::Itertools;

use super::{
    answer::{self, Answer},
    fleet::short_names,
    plan, scaling, trace,
};
use crate::{
    render::{
        block::Headline,
        words::{common_labels, devices, plural, shorten},
    },
    report::{FindingCode, HostStatus, Kind, Outcome, Rank, Report, Severity, Status},
    types::units::seconds,
};

/// The answer names up to this many hosts.
const MOST_NAMED: usize = 3;

pub fn of(report: &Report) -> Headline {
    let counts = counts(report);
    let ranks = plural(report.ranks.len(), "rank");
    let machine =
        format!("{ranks} on {}", plural(report.ranks.iter().map(Rank::node).unique().count(), "host"));
    let started = report.run.started.strftime("%Y-%m-%d %H:%M UTC").to_string();
    let tags = report.run.tags.iter().map(|(key, value)| format!("{key}: {value}"));
    let warned = report.warnings().next().map(|_| HostStatus::Suspect);
    let common = Headline {
        labels: common_labels(report).iter().map(ToString::to_string).collect(),
        context: devices(report).into_iter().chain([started]).chain(tags).collect(),
        status: warned,
        ..Headline::default()
    };
    match report.kind {
        Kind::Run => Headline {
            outcome: outcome(report.run.outcome),
            summary: format!("{counts}; {machine}, {}", seconds(report.run.seconds)),
            status: Some(match report.run.outcome {
                Outcome::Failed => HostStatus::Faulty,
                Outcome::Passed | Outcome::Degraded => worst(report).max(warned.unwrap_or(HostStatus::Ok)),
                _ => worst(report).max(HostStatus::Unchecked),
            }),
            ..answered(asked_of_run(report), verdict(report), common)
        },
        Kind::Prediction => Headline {
            outcome: "PREDICTED",
            summary: format!("{counts}; from {machine}"),
            answer: scaling::answer(report).unwrap_or_else(|| {
                format!("{}, simulated from measured rates", plural(report.count(Status::Predicted), "case"))
            }),
            ..common
        },
        Kind::Plan => plan::headline(report, common),
        Kind::Trace => trace::headline(report, common),
        Kind::Profile => Headline {
            outcome: "IMPORTED",
            summary: counts,
            ..answered(answer::of_profile(report), "No launch could be placed".to_owned(), common)
        },
        Kind::Placement => Headline {
            outcome: "NOT MEASURED",
            summary: machine,
            answer: format!("The binding of {ranks}"),
            ..common
        },
    }
}

fn answered(answer: Option<Answer>, otherwise: String, common: Headline) -> Headline {
    match answer {
        Some(Answer { words, source }) => Headline { answer: words, source: Some(source), ..common },
        None => Headline { answer: otherwise, ..common },
    }
}

/// A fault comes before any figure. A benchmark on several hosts also compares them.
fn asked_of_run(report: &Report) -> Option<Answer> {
    let is_sound = report.run.outcome == Outcome::Passed && worst(report) == HostStatus::Ok;
    let mut answer = answer::of_run(report).filter(|_| is_sound)?;
    if report.hosts.len() > 1 {
        answer.words += &format!(". No fault found on {} hosts", report.hosts.len());
    }
    Some(answer)
}

fn outcome(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Passed => "PASSED",
        Outcome::Degraded => "DEGRADED",
        Outcome::Failed => "FAILED",
        Outcome::NothingRan => "NOTHING RAN",
        Outcome::Incomplete => "INCOMPLETE",
        Outcome::TimedOut => "TIMED OUT",
    }
}

/// As in `23 passed, 15 skipped, 1 warning`. A wrong result counts only as `failed`.
fn counts(report: &Report) -> String {
    let statuses = [Status::Passed, Status::Imported, Status::Predicted, Status::Failed, Status::Skipped];
    let mut counts = statuses.map(|status| (report.count(status), status.to_string())).to_vec();
    counts.push((report.results.iter().filter(|record| record.is_reused()).count(), "reused".to_owned()));
    let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, word)| format!("{count} {word}"));
    let findings = [Severity::Error, Severity::Warning].into_iter().filter_map(|severity| {
        let others = report.findings.iter().filter(|finding| finding.code != FindingCode::WrongResult);
        let count = others.filter(|finding| finding.severity == severity).count();
        (count > 0).then(|| plural(count, &severity.to_string()))
    });
    counts.chain(findings).join(", ")
}

/// The worst status of any host.
fn worst(report: &Report) -> HostStatus {
    report.hosts.iter().map(|host| host.status).max().unwrap_or(HostStatus::Ok)
}

/// What is wrong with the run or its hosts, or that nothing is.
fn verdict(report: &Report) -> String {
    let worst = worst(report);
    let total = report.hosts.len();
    let all = report.hosts.iter().zip(short_names(&report.hosts));
    let named = all.filter(|(host, _)| host.status == worst).map(|(_, name)| shorten(name, 64)).collect_vec();
    let names = named.join(", ");
    let hosts = match (worst, named.len()) {
        (HostStatus::Ok, 1) => format!("No fault found on {names}"),
        (HostStatus::Ok, _) => format!("No fault found on {total} hosts"),
        _ if total == 1 => format!("{names} is {worst}"),
        (_, 1) => format!("1 of {total} hosts is {worst}: {names}"),
        (_, count @ ..=MOST_NAMED) => format!("{count} of {total} hosts are {worst}: {names}"),
        (_, count) => format!("{count} of {total} hosts are {worst}"),
    };
    let wrong = report.count(Status::Failed);
    let warnings = report.warnings().count();
    let trouble = match report.run.outcome {
        Outcome::TimedOut => "The run timed out".to_owned(),
        Outcome::Incomplete => "The run did not finish".to_owned(),
        Outcome::NothingRan => "No case could run".to_owned(),
        _ if wrong > 0 => plural(wrong, "wrong result"),
        _ if worst == HostStatus::Ok && warnings > 0 => {
            format!("{hosts}, with {}", plural(warnings, "warning"))
        }
        _ => return hosts,
    };
    if worst == HostStatus::Ok { trouble } else { format!("{trouble}, and {hosts}") }
}
