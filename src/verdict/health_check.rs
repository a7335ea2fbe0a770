//! How a run of `health` is judged. Its failure drains a node, so only evidence about the hardware fails it.

use crate::report::{Finding, FindingCode, Grade, HostStatus, Outcome, Part, Report};

/// A finding with the grade that it has in a check of a whole node, if it applies there.
pub fn regraded(finding: Finding) -> Option<Finding> {
    match (finding.code, finding.status) {
        // No launcher hides GPUs from `health`, so those that it does not find are gone.
        (FindingCode::UnlikeHardware, HostStatus::Unchecked) => Some(finding.graded(Grade::DAMAGE)),
        // It leaves a busy GPU alone on purpose.
        (FindingCode::NotMeasured, HostStatus::Unchecked) if !finding.ranks.is_empty() => {
            Some(finding.graded(Grade::NOTE))
        }
        // Advice about a launch has no use where there is none.
        _ if finding.part == Part::Job && !finding.ranks.is_empty() => None,
        _ => Some(finding),
    }
}

pub fn outcome(report: &Report, strict: bool) -> Outcome {
    let has_host = |status| report.hosts.iter().any(|host| host.status == status);
    let has_warning = report.warnings().any(|finding| finding.status != HostStatus::Unchecked);
    if has_host(HostStatus::Faulty) || (strict && has_warning) {
        Outcome::Failed
    } else if has_host(HostStatus::Unchecked) {
        Outcome::Incomplete
    } else {
        Outcome::Passed
    }
}
