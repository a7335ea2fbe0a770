//! Hosts that did not do all their work. Silence is never a pass.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, HashSet},
};

use itertools::Itertools;

use crate::{
    report::{
        Finding, Gap, GapCause, HostStatus, Outcome, Rank, Record, Report, Setup, Status,
        case::{Judged, LayerCase},
    },
    types::HostList,
};

pub fn find(report: &Report) -> Vec<Finding> {
    let alike = gaps(report).into_iter().into_group_map_by(|gap| (gap.status, gap.cause, gap.reason.clone()));
    let mut findings = Vec::new();
    for ((status, cause, reason), gaps) in alike.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)) {
        let hosts = gaps.into_iter().flat_map(|gap| gap.nodes).collect();
        findings.push(Finding::on_hosts(hosts, Setup::Undone { cause, reason, status }));
    }
    for excluded in &report.run.excluded {
        let host = HostList::from_iter([excluded.slurm_node.as_ref().unwrap_or(&excluded.host)]);
        findings.push(Finding::on_hosts(host, Setup::LeftOut { reason: excluded.reason.clone() }));
    }
    let explained: HashSet<String> = findings.iter().flat_map(|finding| finding.hosts.clone()).collect();
    findings.extend(ran_fewer_cases(report, &explained));
    findings.extend(absent(report));
    findings
}

/// The work that a run left undone. A merged report has kept that of its runs.
pub fn gaps(report: &Report) -> Vec<Gap> {
    if let Some(merged) = &report.merged {
        return merged.gaps.clone();
    }
    let Report { run, ranks, results, .. } = report;
    let unchecked = |nodes, cause, reason| Gap { nodes, cause, status: HostStatus::Unchecked, reason };
    let mut gaps = Vec::new();
    for lost in &run.lost {
        let node = lost.slurm_node.as_ref().unwrap_or(&lost.host).clone();
        let status = if lost.faulty { HostStatus::Faulty } else { HostStatus::Unchecked };
        gaps.push(Gap { nodes: [node].into(), cause: GapCause::Lost, status, reason: lost.reason.clone() });
    }
    for record in
        results.iter().filter(|record| !record.refused_by.is_empty()).unique_by(|record| &record.refused_by)
    {
        let refusing: HashSet<&String> = record.refused_by.iter().collect();
        let nodes =
            ranks.iter().filter(|rank| refusing.contains(&rank.host)).map(|rank| rank.node().to_owned());
        gaps.push(unchecked(nodes.collect(), GapCause::Skipped, why_skipped(record)));
    }

    let named: HashSet<&str> = gaps.iter().flat_map(|gap| &gap.nodes).map(String::as_str).collect();
    let all: BTreeSet<&str> = ranks.iter().map(Rank::node).collect();
    let others = all.iter().filter(|node| !named.contains(*node)).map(|&node| node.to_owned()).collect();
    let is_unexplained = run.lost.is_empty();
    let rest = if run.outcome == Outcome::TimedOut && is_unexplained {
        Some((GapCause::Unfinished, HostStatus::Unchecked, "the run timed out"))
    } else if !run.complete && is_unexplained {
        // One lost rank, or the user, can end a whole job. That is no reason to exclude all its hosts.
        let status = if all.len() > 1 { HostStatus::Suspect } else { HostStatus::Unchecked };
        Some((GapCause::Unfinished, status, "the run did not finish"))
    } else if !gaps.is_empty() {
        Some((GapCause::HeldUp, HostStatus::Suspect, "another host kept some cases from running"))
    } else if run.health_check && results.is_empty() {
        Some((GapCause::Passive, HostStatus::Ok, "only its state was read"))
    } else if !results.iter().any(has_run) {
        Some((GapCause::NothingRan, HostStatus::Unchecked, "no case could run"))
    } else {
        None
    };
    if let Some((cause, status, reason)) = rest {
        gaps.push(Gap { nodes: others, cause, status, reason: reason.to_owned() });
    }
    gaps.retain(|gap| !gap.nodes.is_empty());
    gaps
}

pub fn has_run(record: &Record) -> bool {
    matches!(record.status, Status::Passed | Status::Failed)
}

pub fn why_skipped(record: &Record) -> String {
    format!("could not run {}: {}", record.name, record.reason.as_deref().unwrap_or("no reason was recorded"))
}

/// GPUs, or hosts without any, that ran only a part of the cases that such hardware most often ran.
fn ran_fewer_cases(report: &Report, explained: &HashSet<String>) -> Vec<Finding> {
    let Report { ranks, results, .. } = report;
    let mut cases_of_rank = vec![Vec::new(); ranks.len()];
    // A layer's cases depend on the size of the job.
    let is_owed = |record: &Record| {
        has_run(record) && record.judged() == Judged::Ranks && record.case.of::<LayerCase>().is_none()
    };
    for (index, record) in results.iter().enumerate().filter(|(_, record)| is_owed(record)) {
        record.members.iter().for_each(|&rank| cases_of_rank[rank].push(index));
    }
    let units = ranks.iter().into_group_map_by(|rank| (rank.node(), &rank.device.uuid));
    let with_cases = units.into_values().map(|unit| {
        let cases: BTreeSet<usize> =
            unit.iter().flat_map(|rank| &cases_of_rank[rank.rank]).copied().collect();
        (&unit[0].device.name, (cases, unit))
    });
    let mut findings = Vec::new();
    for units in with_cases.into_group_map().into_values() {
        let by_cases: HashMap<BTreeSet<usize>, Vec<Vec<&Rank>>> = units.into_iter().into_group_map();
        let some = by_cases.iter().filter(|(cases, _)| !cases.is_empty());
        let Some((usual, _)) = some.max_by_key(|&(cases, units)| (units.len(), Reverse(cases.len()), cases))
        else {
            continue;
        };
        for (cases, units) in by_cases.iter().filter(|(cases, _)| *cases != usual && cases.is_subset(usual)) {
            let short = units.iter().flatten().filter(|rank| !explained.contains(rank.node()));
            let short = short.map(|rank| rank.rank).sorted().collect_vec();
            let missing = usual.difference(cases).map(|&index| results[index].name.clone()).collect();
            if !short.is_empty() {
                findings.push(Finding::on_ranks(ranks, short, Setup::FewerCases { missing }));
            }
        }
    }
    findings.sort_by(|a, b| a.ranks.cmp(&b.ranks));
    findings
}

/// The hosts of the roster that the report knows nothing of. Either of them may leave out a host's domain.
fn absent(report: &Report) -> Option<Finding> {
    let names =
        report.host_names().flat_map(|(host, slurm_node)| [Some(host), slurm_node.as_ref()]).flatten();
    let names: HashSet<&str> = names.map(String::as_str).collect();
    let short_names: HashSet<&str> = names.iter().map(|name| without_domain(name)).collect();
    let is_present = |host: &str| {
        short_names.contains(host) || names.contains(host) || names.contains(without_domain(host))
    };
    let absent: HostList = report.roster.hosts.iter().filter(|host| !is_present(host)).collect();
    (!absent.0.is_empty()).then(|| Finding::on_hosts(absent, Setup::Absent))
}

fn without_domain(host: &str) -> &str {
    host.split_once('.').map_or(host, |(name, _)| name)
}
