//! Hosts that did not do all their work. Silence is never a pass.

use std::collections::{BTreeSet, HashMap, HashSet};

use itertools::Itertools;

use super::charge::{Charge, list};
use crate::{
    report::{
        FindingCode, Gap, HostStatus, Outcome, Rank, Record, Report, Status,
        case::{Judged, LayerCase},
    },
    types::IdSet,
};

/// The reason of the gap that a run leaves if it skips every case.
pub const NOTHING_RAN: &str = "no case could run";

pub fn find(report: &Report) -> Vec<Charge> {
    let same_cause = gaps(report).into_iter().into_group_map_by(|gap| (gap.status, gap.reason.clone()));
    let charge = |((status, reason), gaps): ((HostStatus, String), Vec<Gap>)| {
        let nodes = gaps.into_iter().flat_map(|gap| gap.nodes).sorted().dedup().collect();
        let charge = Charge::on_nodes(FindingCode::NotMeasured, status, nodes, &reason);
        if status.is_listed() { charge } else { charge.informative() }
    };
    let mut charges = same_cause.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)).map(charge).collect_vec();
    charges.extend(report.run.excluded.iter().map(|excluded| {
        let node = excluded.slurm_node.as_ref().unwrap_or(&excluded.host);
        let mut charge =
            Charge::on_nodes(FindingCode::NodeExcluded, HostStatus::Unchecked, vec![node.clone()], "");
        charge.finding.message = format!("{} was left out: {}", excluded.host, excluded.reason);
        charge
    }));
    let explained: HashSet<String> = charges.iter().flat_map(|charge| charge.nodes.clone()).collect();
    charges.extend(ran_fewer_cases(report, &explained));
    charges.extend(absent(report));
    charges
}

/// The work that a run left undone. A merged report has kept that of its runs.
pub fn gaps(report: &Report) -> Vec<Gap> {
    if let Some(merged) = &report.merged {
        return merged.gaps.clone();
    }
    let Report { run, ranks, results, .. } = report;
    let unchecked = |nodes, reason| Gap { nodes, status: HostStatus::Unchecked, reason };
    let lost = run.lost.iter().map(|lost| {
        unchecked([lost.slurm_node.as_ref().unwrap_or(&lost.host).clone()].into(), lost.reason.clone())
    });
    let refusals = results.iter().filter_map(|record| Some((record, refusing_nodes(ranks, record)?)));
    let refusals = refusals
        .unique_by(|(_, nodes)| nodes.clone())
        .map(|(record, nodes)| unchecked(nodes, why_skipped(record)));
    let mut gaps = lost.chain(refusals).collect_vec();

    let mut others: BTreeSet<String> = ranks.iter().map(|rank| rank.node().to_owned()).collect();
    gaps.iter().flat_map(|gap| &gap.nodes).for_each(|node| _ = others.remove(node));
    let ran_nothing = !results.iter().any(has_run);
    let rest = match run.outcome {
        Outcome::TimedOut if run.lost.is_empty() => Some((HostStatus::Unchecked, "the run timed out")),
        _ if !run.complete && run.lost.is_empty() => Some((HostStatus::Unchecked, "the run did not finish")),
        _ if !gaps.is_empty() => Some((HostStatus::Suspect, "another host kept some cases from running")),
        _ if ran_nothing => Some((HostStatus::Unchecked, NOTHING_RAN)),
        _ => None,
    };
    gaps.extend(rest.map(|(status, reason)| Gap { nodes: others, status, reason: reason.to_owned() }));
    gaps.retain(|gap| !gap.nodes.is_empty());
    gaps
}

pub fn has_run(record: &Record) -> bool {
    matches!(record.status, Status::Passed | Status::Failed)
}

pub fn why_skipped(record: &Record) -> String {
    format!("could not run {}: {}", record.name, record.reason.as_deref().unwrap_or("no reason was recorded"))
}

/// The hosts that made the others skip a case, unless every rank refused it.
///
/// Since the first release, the reason for such a skip has a line like `ranks 2-3 on n1, n2: ...` for each cause.
pub fn refusing_nodes(ranks: &[Rank], record: &Record) -> Option<BTreeSet<String>> {
    let reason = record.reason.as_ref().filter(|_| record.status == Status::Skipped)?;
    let mut count = 0;
    let mut nodes = BTreeSet::new();
    for line in reason.lines() {
        let Some((ids, hosts)) = line.split_once(": ").and_then(|(who, _)| who.split_once(" on ")) else {
            continue;
        };
        let ids = ids.strip_prefix("ranks ").or(ids.strip_prefix("rank "));
        let Some(ids) = ids.and_then(|ids| ids.parse::<IdSet>().ok()) else { continue };
        count += ids.len();
        // A group of ranks counts from its own first, so a number is trusted only if the host agrees.
        let hosts: HashSet<&str> = hosts.split(", ").collect();
        let on_hosts = |rank: &&Rank| hosts.contains(rank.host.as_str());
        let numbered = ids.iter().filter_map(|&id| ranks.get(id)).filter(on_hosts).collect_vec();
        let named = if numbered.is_empty() { ranks.iter().filter(on_hosts).collect() } else { numbered };
        nodes.extend(named.iter().map(|rank| rank.node().to_owned()));
    }
    (!nodes.is_empty() && count < ranks.len()).then_some(nodes)
}

/// GPUs, or hosts without any, that ran only a part of the cases that such hardware most often ran.
fn ran_fewer_cases(report: &Report, explained: &HashSet<String>) -> Vec<Charge> {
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
    let mut charges = Vec::new();
    for units in with_cases.into_group_map().into_values() {
        let by_cases: HashMap<BTreeSet<usize>, Vec<Vec<&Rank>>> = units.into_iter().into_group_map();
        let some = by_cases.iter().filter(|(cases, _)| !cases.is_empty());
        let Some((usual, _)) = some.max_by_key(|&(cases, units)| (units.len(), cases.len(), cases)) else {
            continue;
        };
        for (cases, units) in by_cases.iter().filter(|(cases, _)| *cases != usual && cases.is_subset(usual)) {
            let short = units.iter().flatten().filter(|rank| !explained.contains(rank.node()));
            let short = short.map(|rank| rank.rank).sorted().collect_vec();
            let missing = usual.difference(cases).map(|&index| &results[index].name).collect_vec();
            let text = format!("ran less than the others, with no result for {}", list(&missing));
            if !short.is_empty() {
                charges.push(Charge::on_ranks(
                    FindingCode::NotMeasured,
                    HostStatus::Unchecked,
                    ranks,
                    short,
                    &text,
                ));
            }
        }
    }
    charges.sort_by(|a, b| a.finding.ranks.cmp(&b.finding.ranks));
    charges
}

/// The hosts of the roster that the report knows nothing of. A roster may give either name, and leave out the domain.
fn absent(report: &Report) -> Option<Charge> {
    let of_ranks = report.ranks.iter().map(|rank| (&rank.host, &rank.slurm_node));
    let of_excluded = report.run.excluded.iter().map(|node| (&node.host, &node.slurm_node));
    let of_lost = report.run.lost.iter().map(|node| (&node.host, &node.slurm_node));
    let names = of_ranks
        .chain(of_excluded)
        .chain(of_lost)
        .flat_map(|(host, slurm_node)| [Some(host.as_str()), host.split('.').next(), slurm_node.as_deref()]);
    let present: HashSet<&str> = names.flatten().collect();
    let absent =
        report.roster.hosts.iter().filter(|host| !present.contains(host.as_str())).cloned().collect_vec();
    let text = "expected, but in no report; check the job's state and its log";
    (!absent.is_empty())
        .then(|| Charge::on_nodes(FindingCode::NotMeasured, HostStatus::Unchecked, absent, text))
}
