//! From all the evidence to the findings, a status for each host, and the run's outcome.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use itertools::Itertools;

use super::{
    charge::{Charge, Component},
    checksums, coverage, expected, hardware, inventory, launch, network, speed, unused_rows, wrong,
};
use crate::{
    import::expected::Expected,
    report::{Finding, FindingCode, HostStatus, HostVerdict, Outcome, RankVerdict, Report, Roster, Status},
};

/// What a machine is judged by.
pub struct Criteria {
    /// How much longer than comparable ranks or links one may take, as a fraction.
    pub tolerance: f64,
    pub expected: Expected,
    pub roster: Roster,
    /// Whether a warning fails the command.
    pub strict: bool,
}

/// Sets the report's findings, hosts and outcome.
pub fn judge(report: &mut Report, criteria: &Criteria) {
    judge_with_charges(report, criteria);
}

/// [`judge`], which also returns the charges behind the findings, gravest first.
pub(super) fn judge_with_charges(report: &mut Report, criteria: &Criteria) -> Vec<Charge> {
    let is_derived = |status| report.count(status) > 0;
    let is_measurement =
        !report.ranks.is_empty() && !is_derived(Status::Predicted) && !is_derived(Status::Imported);
    let mut charges = wrong::find(report);
    if is_measurement {
        report.roster.extend(&criteria.roster);
        charges.extend(coverage::find(report));
    }
    charges.extend(speed::find(report, criteria.tolerance));
    let slow = charges
        .iter()
        .filter(|charge| charge.finding.code == FindingCode::SlowRank && charge.status.is_listed());
    let slow: BTreeSet<usize> = slow.flat_map(|charge| charge.finding.ranks.iter().copied()).collect();
    charges.extend(expected::find(report, &criteria.expected, &slow));
    charges.extend(hardware::find(report));
    charges.extend(checksums::find(report));
    charges.extend(inventory::find(report));
    let about_settings = network::find(report)
        .into_iter()
        .chain(unused_rows::find(report, &criteria.expected))
        .chain(report.run.notes.clone())
        .chain(launch_findings(report));
    charges.extend(about_settings.map(|finding| Charge::new(finding, HostStatus::Ok)));
    charges.sort_by_key(|charge| Reverse((charge.finding.severity, charge.status)));

    report.hosts = if is_measurement { hosts(report, &charges) } else { Vec::new() };
    report.findings = charges.iter().map(|charge| charge.finding.clone()).collect();
    report.run.outcome = outcome(report, criteria.strict);
    charges
}

/// The headline and the exit status both follow from this.
fn outcome(report: &Report, strict: bool) -> Outcome {
    match report.run.outcome {
        Outcome::TimedOut => Outcome::TimedOut,
        _ if !report.run.complete => Outcome::Incomplete,
        _ if report.count(Status::Failed) > 0 => Outcome::Failed,
        _ if report.warnings().any(|finding| finding.code == FindingCode::ChecksumMismatch) => {
            Outcome::Failed
        }
        _ if report.results.iter().all(|record| record.status == Status::Skipped) => Outcome::NothingRan,
        _ if strict && report.warnings().next().is_some() => Outcome::Failed,
        _ if report.hosts.iter().any(|host| host.status.is_listed()) => Outcome::Degraded,
        _ => Outcome::Passed,
    }
}

/// Separate jobs on one host cannot see each other's GPUs, and need not.
fn launch_findings(report: &Report) -> Vec<Finding> {
    let mut findings = launch::find(&report.ranks);
    findings.extend(launch::ignored_sm_limit(report));
    if let Some(merged) = &report.merged {
        let hides_peers = merged.runs.iter().any(|run| {
            let ranks = run.ranks.iter().filter_map(|&rank| report.ranks.get(rank)).cloned().collect_vec();
            launch::find(&ranks).iter().any(|finding| finding.code == FindingCode::HiddenPeers)
        });
        findings.retain(|finding| hides_peers || finding.code != FindingCode::HiddenPeers);
    }
    findings
}

/// Every host that the report knows of, in the order of their names, with the gravest status that a charge gives it.
fn hosts(report: &Report, charges: &[Charge]) -> Vec<HostVerdict> {
    let unjudged = |host: &String, slurm_node: &Option<String>| HostVerdict {
        host: host.clone(),
        slurm_node: slurm_node.clone(),
        status: HostStatus::Ok,
        codes: BTreeSet::new(),
        ranks: Vec::new(),
    };
    let mut hosts: BTreeMap<String, HostVerdict> = (report.ranks.iter())
        .map(|rank| unjudged(&rank.host, &rank.slurm_node))
        .chain(report.run.excluded.iter().map(|node| unjudged(&node.host, &node.slurm_node)))
        .chain(report.run.lost.iter().map(|node| unjudged(&node.host, &node.slurm_node)))
        .map(|host| (host.node().to_owned(), host))
        .collect();
    let ranks_of_node: HashMap<&str, Vec<usize>> =
        report.ranks.iter().map(|rank| (rank.node(), rank.rank)).into_group_map();
    let mut ranks: BTreeMap<usize, RankVerdict> = BTreeMap::new();
    for charge in charges.iter().filter(|charge| charge.status != HostStatus::Ok) {
        let mut raise = |rank: usize, component: Component| {
            let verdict = ranks.entry(rank).or_insert(RankVerdict {
                rank,
                device: HostStatus::Ok,
                nic: HostStatus::Ok,
            });
            let status = if component == Component::Nic { &mut verdict.nic } else { &mut verdict.device };
            *status = charge.status.max(*status);
        };
        charge.finding.ranks.iter().for_each(|&rank| raise(rank, charge.component));
        for &rank in charge.nodes.iter().filter_map(|node| ranks_of_node.get(node.as_str())).flatten() {
            raise(rank, Component::Device);
            raise(rank, Component::Nic);
        }
        let of_ranks = charge.finding.ranks.iter().map(|&rank| report.ranks[rank].node().to_owned());
        for node in of_ranks.chain(charge.nodes.iter().cloned()) {
            let host = hosts.entry(node).or_insert_with_key(|node| unjudged(node, &None));
            host.status = host.status.max(charge.status);
            host.codes.insert(charge.finding.code);
        }
    }
    for verdict in ranks.into_values() {
        hosts.entry(report.ranks[verdict.rank].node().to_owned()).and_modify(|host| host.ranks.push(verdict));
    }
    hosts.into_values().collect()
}
