//! From all the evidence to the findings, a status for each host, and the run's outcome.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use itertools::Itertools;

use super::{
    coverage, hardware, health_check, inventory, launch, network,
    speed::{self, Table},
    unused_rows, wrong,
};
use crate::{
    import::expected::Expected,
    report::{
        Finding, FindingCode, HostStatus, HostVerdict, Kind, Outcome, Part, RankVerdict, Report, Roster,
        Status,
    },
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

/// Sets the report's findings, gravest first, its hosts and its outcome.
pub fn judge(report: &mut Report, criteria: &Criteria) {
    let mut findings = report.run.notes.clone();
    match report.kind {
        Kind::Run => {
            report.roster.extend(&criteria.roster);
            report.tolerance = Some(criteria.tolerance);
            findings.extend(findings_of_run(report, criteria));
        }
        Kind::Placement => findings.extend(launch::find(report)),
        Kind::Prediction | Kind::Plan | Kind::Profile | Kind::Trace => {}
    }
    if report.run.health_check {
        findings = findings.into_iter().filter_map(health_check::regraded).collect();
    }
    findings.sort_by_key(|finding| Reverse(finding.grade()));
    report.findings = findings;
    report.hosts = if report.kind == Kind::Run { hosts(report) } else { Vec::new() };
    report.run.outcome = outcome(report, criteria.strict);
}

fn findings_of_run(report: &mut Report, criteria: &Criteria) -> Vec<Finding> {
    let table = Table::judged(report, &criteria.expected);
    let findings = [
        wrong::find(report),
        coverage::find(report),
        speed::findings(&table),
        hardware::find(report),
        inventory::find(report),
        network::find(report),
        unused_rows::find(report, &criteria.expected),
        launch::find(report),
    ]
    .concat();
    report.unjudged = speed::unjudged(&table);
    findings
}

/// The headline and the exit status both follow from this.
fn outcome(report: &Report, strict: bool) -> Outcome {
    let is_wrong = report.count(Status::Failed) > 0
        || report.findings.iter().any(|finding| finding.code == FindingCode::ChecksumMismatch);
    let has_cases = !matches!(report.kind, Kind::Plan | Kind::Placement | Kind::Trace);
    if report.run.health_check {
        health_check::outcome(report, strict)
    } else if report.run.outcome == Outcome::TimedOut {
        Outcome::TimedOut
    } else if !report.run.complete {
        Outcome::Incomplete
    } else if is_wrong {
        Outcome::Failed
    } else if has_cases && report.results.iter().all(|record| record.status == Status::Skipped) {
        Outcome::NothingRan
    } else if strict && report.warnings().next().is_some() {
        Outcome::Failed
    } else if report.hosts.iter().any(|host| host.status.is_listed()) {
        Outcome::Degraded
    } else {
        Outcome::Passed
    }
}

/// Every host that the report knows of, in the order of their names, with the gravest status that a finding gives it.
fn hosts(report: &Report) -> Vec<HostVerdict> {
    let unjudged = |host: &String, slurm_node: &Option<String>| HostVerdict {
        host: host.clone(),
        slurm_node: slurm_node.clone(),
        status: HostStatus::Ok,
        codes: BTreeSet::new(),
        ranks: Vec::new(),
    };
    let known = report.host_names().map(|(host, slurm_node)| unjudged(host, slurm_node));
    let mut hosts: BTreeMap<String, HostVerdict> = known.map(|host| (host.node().to_owned(), host)).collect();
    let ranks_of_host: HashMap<&str, Vec<usize>> =
        report.ranks.iter().map(|rank| (rank.node(), rank.rank)).into_group_map();
    let mut ranks: BTreeMap<usize, RankVerdict> = BTreeMap::new();
    for finding in report.findings.iter().filter(|finding| finding.status != HostStatus::Ok) {
        for name in &finding.hosts {
            let host = hosts.entry(name.clone()).or_insert_with(|| unjudged(name, &None));
            host.status = host.status.max(finding.status);
            host.codes.insert(finding.code);
        }
        let is_on_whole_hosts = finding.ranks.is_empty();
        let of_hosts = finding.hosts.iter().filter_map(|host| ranks_of_host.get(host.as_str())).flatten();
        for &rank in finding.ranks.iter().chain(of_hosts.filter(|_| is_on_whole_hosts)) {
            let verdict = ranks.entry(rank).or_insert(RankVerdict {
                rank,
                device: HostStatus::Ok,
                nic: HostStatus::Ok,
            });
            if finding.part != Part::Nic {
                verdict.device = verdict.device.max(finding.status);
            }
            if finding.part == Part::Nic || is_on_whole_hosts {
                verdict.nic = verdict.nic.max(finding.status);
            }
        }
    }
    for verdict in ranks.into_values() {
        hosts.entry(report.ranks[verdict.rank].node().to_owned()).and_modify(|host| host.ranks.push(verdict));
    }
    hosts.into_values().collect()
}
