//! The one line that `health` prints. It is short, and free of quotes, so that Slurm can keep it as a drain reason.

use itertools::Itertools;

use crate::{
    report::{Finding, FindingCode, Health, HostStatus, Label, Outcome, Rank, Report, Status},
    types::{DeviceKind, one_line, units::seconds},
};

const MOST_CHARACTERS: usize = 200;

/// The report's outcome, with its gravest reason.
pub fn line(report: &Report) -> String {
    let with_status =
        |status| report.warnings().filter(move |finding| finding.status == status).collect_vec();
    let faults = with_status(HostStatus::Faulty);
    let caveats = caveats(report);
    let line = match report.run.outcome {
        Outcome::Passed => format!("tpbench: ok: {}{caveats}", summary(report)),
        // That is a failure under --strict.
        Outcome::Failed if faults.is_empty() => {
            reason("tpbench: ", &[HostStatus::Suspect, HostStatus::Ok].map(with_status).concat(), &caveats)
        }
        Outcome::Failed => reason("tpbench: ", &faults, &caveats),
        _ => reason("tpbench: UNCHECKED: ", &with_status(HostStatus::Unchecked), &caveats),
    };
    one_line(&line.replace(['"', '\'', '`'], "")) + "\n"
}

fn caveats(report: &Report) -> String {
    let is_scripted = report.results.iter().any(|record| record.labels.contains(&Label::ScriptedClock));
    let labels = [(report.is_drill(), Label::Injected), (is_scripted, Label::ScriptedClock)];
    labels.into_iter().filter(|(applies, _)| *applies).map(|(_, label)| format!(" [{label}]")).collect()
}

/// It leaves the host out. A hang or a crash speaks for itself.
fn sentence(finding: &Finding) -> String {
    let Finding { code, cause, action, .. } = finding;
    if *code == FindingCode::NotMeasured { cause.clone() } else { format!("{code}: {cause}; {action}") }
}

/// The first of the `findings`, cut if the line would be too long, and the count of the others.
fn reason(start: &str, findings: &[&Finding], caveats: &str) -> String {
    let text =
        one_line(&format!("{start}{}", findings.first().map(|first| sentence(first)).unwrap_or_default()));
    let more = if findings.len() > 1 { format!(" (and {} more)", findings.len() - 1) } else { String::new() };
    let room = MOST_CHARACTERS - more.len() - caveats.len();
    if text.chars().count() <= room {
        return format!("{text}{more}{caveats}");
    }
    format!("{}...{more}{caveats}", text.chars().take(room - 3).collect::<String>())
}

/// What passed, and all that was left out.
fn summary(report: &Report) -> String {
    let was_tested = |rank: &&Rank| report.results.iter().any(|record| record.members.contains(&rank.rank));
    let devices = |ranks: Vec<&Rank>| match ranks.first()?.device.kind {
        DeviceKind::Cpu => Some("the CPU and memory".to_owned()),
        DeviceKind::Cuda => {
            Some(format!("{} GPU(s)", ranks.iter().unique_by(|rank| &rank.device.uuid).count()))
        }
    };
    let (tested, untested): (Vec<&Rank>, Vec<&Rank>) = report.ranks.iter().partition(was_tested);
    let (busy, idle): (Vec<&Rank>, Vec<&Rank>) =
        untested.into_iter().partition(|rank| rank.health.as_ref().is_some_and(Health::is_busy));
    let passed = format!("passed {} tests in {}", report.count(Status::Passed), seconds(report.run.seconds));
    let skipped = report.results.iter().find(|record| record.status == Status::Skipped);
    let doubts = report.warnings().filter(|finding| finding.code != FindingCode::GpuBusy).collect_vec();
    let parts = [
        devices(tested).map(|devices| format!("{devices} {passed}")),
        devices(idle).map(|devices| format!("only passive checks of {devices}")),
        devices(busy).map(|devices| format!("only passive checks of {devices} in use")),
        skipped.map(|first| {
            let reason = first.reason.as_deref().unwrap_or_default();
            format!("skipped {} test(s), such as {}: {reason}", report.count(Status::Skipped), first.name)
        }),
        doubts.first().map(|first| format!("{} warning(s): {}", doubts.len(), sentence(first))),
        report.unchecked_state(),
    ];
    parts.into_iter().flatten().join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{GapCause, Setup};

    #[test]
    fn a_long_reason_with_quotes_and_line_breaks_becomes_one_short_plain_line() {
        let mut report = Report::fixture();
        report.run.outcome = Outcome::Failed;
        let fault = |reason| {
            Finding::new(Setup::Undone { cause: GapCause::Lost, reason, status: HostStatus::Faulty })
        };
        report.findings = [format!("a \"b\"\n`c` {}", "é".repeat(300)), "d".to_owned()].map(fault).into();
        let line = line(&report);
        assert!(line.starts_with("tpbench: a b c é") && line.ends_with("é... (and 1 more)\n"), "{line}");
        assert!(line.chars().count() <= MOST_CHARACTERS + 1, "{line}");
    }
}
