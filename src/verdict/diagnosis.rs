//! Whether one node should be drained, from the report of its health check.
//!
//! That needs more than a fleet's verdict does. Work that was left out, a doubt, and the speed of a GPU that another
//! job is using all drain nothing.

use super::judge::{Criteria, judge};
use crate::report::{Finding, FindingCode, Health, HostStatus, Outcome, Rank, Report, Severity};

/// Sentences about one node, gravest first. They name GPUs rather than ranks, and leave the host out.
pub struct Diagnosis {
    /// The reasons to drain it.
    pub faults: Vec<String>,
    pub doubts: Vec<String>,
}

/// Judges the report. Its outcome is `failed` if there is a fault.
pub fn diagnose(report: &mut Report, criteria: &Criteria) -> Diagnosis {
    judge(report, criteria);
    let ranks = &report.ranks;
    let is_busy = |&rank: &usize| ranks[rank].health.as_ref().is_some_and(Health::is_busy);
    let counts = |finding: &&Finding| match finding.code {
        FindingCode::NotMeasured => false,
        FindingCode::SlowRank
        | FindingCode::SlowLink
        | FindingCode::Unsteady
        | FindingCode::BelowExpectation
            if finding.ranks.iter().any(is_busy) =>
        {
            false
        }
        _ => finding.severity >= Severity::Warning && finding.status != HostStatus::Ok,
    };
    // Without NVLink between all of them, some pairs of GPUs are slower than others by design.
    let has_nvlink =
        |rank: &Rank| rank.health.as_ref().and_then(|health| health.nvlink).is_some_and(|links| links.up > 0);
    let has_even_links = ranks.iter().any(|rank| has_nvlink(rank) && !rank.device.is_pcie_card());
    let is_fault = |finding: &&Finding| {
        finding.status.is_listed() && (has_even_links || finding.code != FindingCode::SlowLink)
    };
    let (faults, doubts): (Vec<&Finding>, Vec<&Finding>) =
        report.findings.iter().filter(counts).partition(|finding| criteria.strict || is_fault(finding));
    let sentence = |finding: &Finding| format!("{}: {}; {}", finding.code, finding.cause, finding.action);
    let lost = report.run.lost.iter().map(|lost| lost.reason.clone());
    // Damage comes before a hang or a crash, which it most likely explains.
    let (damage, others): (Vec<&Finding>, Vec<&Finding>) =
        faults.into_iter().partition(|finding| finding.severity == Severity::Error);
    let diagnosis = Diagnosis {
        faults: damage
            .into_iter()
            .map(sentence)
            .chain(lost)
            .chain(others.into_iter().map(sentence))
            .collect(),
        doubts: doubts
            .into_iter()
            .filter(|finding| finding.code != FindingCode::GpuBusy)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        report::{
            Case, GpuLinks, Occupancy, PairTime, PerRank, Record, Spread, Status,
            case::{CopyCase, Scope},
            summarise,
        },
        types::{Concurrency, CopyTest, DeviceKind, Engine, Link},
    };

    /// Four GPUs that copy to each other or from the host. Whatever involves GPU 2 takes three times as long.
    fn node_with_slow_copies(between_gpus: bool) -> Report {
        let mut report = Report::fixture();
        let rank = |rank: usize| {
            let mut own = Rank { rank, local_rank: rank, ..report.ranks[0].clone() };
            own.device.uuid = Some(format!("GPU-{rank}"));
            own.device.pci = Some(format!("0000:{rank}0:00.0"));
            own.health = Some(Health {
                nvlink: Some(GpuLinks { present: 18, up: 18, went_down: 0 }),
                ..Health::default()
            });
            own
        };
        report.ranks = (0..4).map(rank).collect();
        let record = |peer: Option<usize>| {
            let test = if peer.is_some() { CopyTest::DeviceToDevice } else { CopyTest::HostToDevice };
            let case = CopyCase {
                test,
                engine: Engine::CopyEngine,
                concurrency: Concurrency::Together,
                peer,
                bytes: 1 << 28,
            };
            let seconds =
                |rank: usize| if rank == 2 || (rank + peer.unwrap_or(0)) % 4 == 2 { 3e-3 } else { 1e-3 };
            let pair = |rank| {
                Some(PairTime::new([rank, (rank + peer?) % 4], Link::IntraNode, Spread::flat(seconds(rank))))
            };
            Record {
                pairs: (0..4).filter_map(pair).collect(),
                status: Status::Passed,
                members: (0..4).collect(),
                seconds: Some(summarise(&[1e-3; 10])),
                per_rank: PerRank { seconds: (0..4).map(seconds).collect(), ..PerRank::default() },
                ..Record::planned(Case::Copy(case), Scope::group(DeviceKind::Cuda, 4))
            }
        };
        report.results =
            if between_gpus { (1..4).map(Some).map(record).collect() } else { vec![record(None)] };
        report
    }

    fn diagnosis(mut report: Report) -> Diagnosis {
        let criteria = Criteria {
            tolerance: 0.1,
            expected: Default::default(),
            roster: Default::default(),
            strict: false,
        };
        diagnose(&mut report, &criteria)
    }

    #[test]
    fn a_slow_gpu_is_a_fault_unless_another_job_has_taken_it() {
        let mut report = node_with_slow_copies(false);
        let faults = diagnosis(report.clone()).faults;
        assert!(faults[0].starts_with("slow_rank: GPU 0000:20:00.0 takes 3.00x as long"), "{faults:?}");
        let occupancy = Some(Occupancy { busy: true, used_bytes: None, processes: Some(1) });
        report.ranks[2].health = Some(Health { occupancy, ..Health::default() });
        assert_eq!(diagnosis(report).faults, [""; 0]);
    }

    #[test]
    fn slow_links_are_a_fault_only_where_all_pairs_should_be_alike() {
        let mut report = node_with_slow_copies(true);
        let faults = diagnosis(report.clone()).faults;
        assert!(faults[0].starts_with("slow_link: GPU 0000:20:00.0"), "{faults:?}");
        report.ranks.iter_mut().for_each(|rank| rank.device.name = "NVIDIA A100-PCIE-40GB".to_owned());
        let Diagnosis { faults, doubts } = diagnosis(report);
        assert!(faults.is_empty() && doubts[0].starts_with("slow_link"), "{faults:?} {doubts:?}");
    }
}
