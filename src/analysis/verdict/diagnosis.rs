//! Whether one node should be drained, from the report of its health check.
//!
//! That needs more than a fleet's verdict does. Work that was left out, a doubt, and the speed of a GPU that another
//! job is using all drain nothing.

use itertools::Itertools;

use super::{Criteria, judge_with_charges};
use crate::{
    analysis::charge::Charge,
    report::{Finding, FindingCode, Health, HostStatus, Outcome, Rank, Report, Severity, name_ranks},
};

/// Sentences about one node, gravest first. They name GPUs rather than ranks, and leave the host out.
pub struct Diagnosis {
    /// The reasons to drain it.
    pub faults: Vec<String>,
    pub doubts: Vec<String>,
}

/// Judges the report. Its outcome is `failed` if there is a fault.
pub fn diagnose(report: &mut Report, criteria: &Criteria) -> Diagnosis {
    let charges = judge_with_charges(report, criteria);
    let ranks = &report.ranks;
    let is_busy = |&rank: &usize| ranks[rank].health.as_ref().is_some_and(Health::is_busy);
    let counts = |Charge { finding, status, .. }: &&Charge| match finding.code {
        FindingCode::NotMeasured => false,
        FindingCode::SlowRank
        | FindingCode::SlowLink
        | FindingCode::Unsteady
        | FindingCode::BelowExpectation
            if finding.ranks.iter().any(is_busy) =>
        {
            false
        }
        _ => finding.severity >= Severity::Warning && *status != HostStatus::Ok,
    };
    let (faults, doubts): (Vec<&Charge>, Vec<&Charge>) =
        charges.iter().filter(counts).partition(|charge| criteria.strict || charge.status.is_listed());
    let sentence = |charge: &Charge| sentence(ranks, &charge.finding, &charge.nodes);
    let lost = report.run.lost.iter().map(|lost| lost.reason.clone());
    // Damage comes before a hang or a crash, which it most likely explains.
    let (damage, others): (Vec<&Charge>, Vec<&Charge>) =
        faults.into_iter().partition(|charge| charge.finding.severity == Severity::Error);
    let diagnosis = Diagnosis {
        faults: damage
            .into_iter()
            .map(sentence)
            .chain(lost)
            .chain(others.into_iter().map(sentence))
            .collect(),
        doubts: doubts
            .into_iter()
            .filter(|charge| charge.finding.code != FindingCode::GpuBusy)
            .map(sentence)
            .collect(),
    };
    report.run.outcome = match report.run.outcome {
        _ if !diagnosis.faults.is_empty() => Outcome::Failed,
        Outcome::Passed => Outcome::Passed,
        _ => Outcome::Degraded,
    };
    diagnosis
}

fn sentence(ranks: &[Rank], finding: &Finding, nodes: &[String]) -> String {
    let subject = if finding.ranks.is_empty() { nodes.join(", ") } else { name_ranks(ranks, &finding.ranks) };
    let text = finding.message.strip_prefix(&format!("{subject}: ")).unwrap_or(&finding.message);
    let is_about_node = matches!(
        finding.code,
        FindingCode::NicDown | FindingCode::NicDegraded | FindingCode::NicErrors | FindingCode::HostEccErrors
    );
    let gpus = finding.ranks.iter().filter_map(|&rank| ranks[rank].device.pci.as_ref()).unique().join(", ");
    if gpus.is_empty() || is_about_node || text.starts_with("GPU ") {
        format!("{}: {text}", finding.code)
    } else {
        format!("{}: GPU {gpus}: {text}", finding.code)
    }
}
