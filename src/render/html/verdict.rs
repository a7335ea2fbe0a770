//! The answer that the page opens with.

use itertools::Itertools;
use maud::html;

use super::{fleet::Fleet, layouts, parts::Verdict, scaling};
use crate::{
    render::{
        chart::shorten,
        text::{self, plural},
    },
    report::{HostStatus, Outcome, Report, Status},
    types::units::duration,
};

/// The answer names up to this many hosts.
const MOST_NAMED: usize = 3;

pub fn of(fleet: &Fleet) -> Verdict {
    let report = fleet.report;
    let is_measured = !report.hosts.is_empty();
    let gravest = fleet.hosts.iter().map(|host| host.status()).max().unwrap_or(HostStatus::Ok);
    let has_warnings = report.warnings().next().is_some();
    let status = match report.run.outcome {
        Outcome::Failed => Some(HostStatus::Faulty),
        _ if !is_measured => has_warnings.then_some(HostStatus::Suspect),
        Outcome::Passed | Outcome::Degraded => {
            Some(gravest.max(if has_warnings { HostStatus::Suspect } else { HostStatus::Ok }))
        }
        _ => Some(gravest.max(HostStatus::Unchecked)),
    };
    let labels = text::common_labels(report);
    let facts = [
        text::counts(report),
        if is_measured || report.results.is_empty() { text::machine(report) } else { String::new() },
        text::devices(report),
        report.run.started.strftime("%Y-%m-%d %H:%M UTC").to_string(),
        if is_measured { duration(report.run.seconds) } else { String::new() },
    ];
    let caveats = labels.iter().map(ToString::to_string);
    let tags = report.run.tags.iter().map(|(key, value)| format!("{key}: {value}"));
    Verdict {
        status,
        outcome: outcome(report).to_owned(),
        answer: if is_measured { about_hosts(fleet, gravest) } else { without_hosts(report) },
        details: html! {
            p.facts {
                (facts.iter().filter(|fact| !fact.is_empty()).join(" · "))
                @for tag in caveats.chain(tags) { " " span.tag { (tag) } }
            }
        },
    }
}

fn outcome(report: &Report) -> &'static str {
    match report.run.outcome {
        _ if report.count(Status::Predicted) > 0 => "PREDICTED",
        _ if report.count(Status::Imported) > 0 => "IMPORTED",
        _ if report.hosts.is_empty() && report.results.is_empty() => "NOT MEASURED",
        outcome => text::outcome_word(outcome),
    }
}

fn about_hosts(fleet: &Fleet, gravest: HostStatus) -> String {
    let report = fleet.report;
    let total = fleet.hosts.len();
    let hosts = fleet.with_status(gravest);
    let names =
        hosts.iter().take(MOST_NAMED).map(|&host| shorten(fleet.hosts[host].short_name, 64)).join(", ");
    let verb = if hosts.len() == 1 { "is" } else { "are" };
    let status = match gravest {
        HostStatus::Ok if total == 1 => format!("No fault found on {names}"),
        HostStatus::Ok => format!("No fault found on {total} hosts"),
        _ if total == 1 => format!("{names} is {gravest}"),
        _ if hosts.len() <= MOST_NAMED => {
            format!("{} of {total} hosts {verb} {gravest}: {names}", hosts.len())
        }
        _ => format!("{} of {total} hosts are {gravest}", hosts.len()),
    };
    let wrong = report.count(Status::Failed);
    let trouble = match report.run.outcome {
        Outcome::TimedOut => "The run timed out".to_owned(),
        Outcome::Incomplete => "The run did not finish".to_owned(),
        Outcome::NothingRan => "No case could run".to_owned(),
        _ if wrong > 0 => plural(wrong, "wrong result"),
        _ => match report.warnings().count() {
            warnings @ 1.. if gravest == HostStatus::Ok => {
                return format!("{status}, with {}", plural(warnings, "warning"));
            }
            _ => return status,
        },
    };
    if gravest == HostStatus::Ok { trouble } else { format!("{trouble}, and {status}") }
}

/// A prediction, an imported profile, or only the ranks' binding.
fn without_hosts(report: &Report) -> String {
    if let Some(answer) = layouts::answer(report).or_else(|| scaling::answer(report)) {
        answer
    } else if report.count(Status::Predicted) > 0 {
        format!("{}, simulated from measured rates", plural(report.count(Status::Predicted), "case"))
    } else if report.count(Status::Imported) > 0 {
        format!("A profile of {}", plural(text::roofline::kernel_rows(report).len(), "kernel"))
    } else if report.results.is_empty() && !report.ranks.is_empty() {
        format!("The binding of {}", plural(report.ranks.len(), "rank"))
    } else {
        "No case has a result".to_owned()
    }
}
