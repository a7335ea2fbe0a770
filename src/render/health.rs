//! The one line that `health` prints. It is short, and free of quotes, so that Slurm can keep it as a drain reason.

use itertools::Itertools;

use crate::{
    report::{Health, Rank, Report, Status},
    types::{DeviceKind, units::seconds},
    verdict::Diagnosis,
};

const MOST_CHARACTERS: usize = 200;

/// `obstacle` is what kept the tests from running, through no fault of the hardware.
pub fn line(report: &Report, diagnosis: &Diagnosis, obstacle: Option<&str>) -> String {
    let line = match (&diagnosis.faults[..], obstacle) {
        ([first], _) => shortened(&format!("tpbench: {first}"), ""),
        ([first, more @ ..], _) => {
            shortened(&format!("tpbench: {first}"), &format!(" (and {} more)", more.len()))
        }
        ([], Some(obstacle)) => shortened(&format!("tpbench: UNCHECKED: {obstacle}"), ""),
        ([], None) => format!("tpbench: ok: {}", summary(report, diagnosis)),
    };
    line.chars()
        .filter(|&one| !"\"'`".contains(one))
        .map(|one| if one.is_control() { ' ' } else { one })
        .chain(['\n'])
        .collect()
}

/// `text` and then `ending`, with the text cut if both would be too long.
fn shortened(text: &str, ending: &str) -> String {
    let room = MOST_CHARACTERS - ending.len();
    if text.chars().count() <= room {
        return format!("{text}{ending}");
    }
    format!("{}...{ending}", text.chars().take(room - 3).collect::<String>())
}

/// What passed, and all that was left out.
fn summary(report: &Report, diagnosis: &Diagnosis) -> String {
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
    let parts = [
        devices(tested).map(|devices| format!("{devices} {passed}")),
        devices(idle).map(|devices| format!("only passive checks of {devices}")),
        devices(busy).map(|devices| format!("only passive checks of {devices} in use")),
        skipped.map(|first| {
            let reason = first.reason.as_deref().unwrap_or_default();
            format!("skipped {} test(s), such as {}: {reason}", report.count(Status::Skipped), first.name)
        }),
        diagnosis.doubts.first().map(|first| format!("{} warning(s): {first}", diagnosis.doubts.len())),
        report.unchecked_state(),
    ];
    parts.into_iter().flatten().join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_reason_with_quotes_and_line_breaks_becomes_one_short_plain_line() {
        let faults = vec![format!("a \"b\"\n`c` {}", "é".repeat(300)), "d".to_owned()];
        let line = line(&Report::fixture(), &Diagnosis { faults, doubts: Vec::new() }, None);
        assert!(line.starts_with("tpbench: a b c é") && line.ends_with("é... (and 1 more)\n"), "{line}");
        assert!(line.chars().count() <= MOST_CHARACTERS + 1, "{line}");
    }
}
