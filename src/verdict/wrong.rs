//! Which ranks a wrong result is evidence against. One bad rank spoils the results of all that it sends to.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;

use crate::{
    report::{Finding, FindingCode, HostStatus, Rank, Record, Report, Severity, case::Judged, name_ranks},
    verdict::{charge::Charge, speed},
};

/// The ranks that may have caused the wrong results of one record.
#[derive(Default)]
struct Blame {
    culprits: BTreeSet<usize>,
    /// Ranks of several hosts that were wrong together, with nothing to tell them apart.
    suspects: BTreeSet<usize>,
}

fn failed_ranks(record: &Record) -> &[usize] {
    record.check.as_ref().map_or(&[], |check| &check.failed_ranks)
}

pub fn find(report: &Report) -> Vec<Charge> {
    let Report { ranks, results, .. } = report;
    let failed = results.iter().filter(|record| !failed_ranks(record).is_empty()).collect_vec();
    // The clearest evidence comes first, and explains what it can of the rest. Among links, several wrong ranks
    // can reveal their common partner, where one cannot. In a group, the fewer are wrong, the clearer the cause.
    let clarity = |record: &Record| {
        let wrong = failed_ranks(record).len() as isize;
        match record.judged() {
            Judged::Ranks | Judged::FarMemory => (0, 0),
            Judged::Links | Judged::PeerCopies { .. } => (1, -wrong),
            Judged::Group => (record.rank_count, wrong),
        }
    };
    let mut known = BTreeSet::new();
    let mut blames = HashMap::new();
    for record in failed.iter().sorted_by_key(|record| clarity(record)) {
        let blame = blame(ranks, record, &known);
        known.extend(blame.culprits.iter().copied());
        blames.insert(&record.name, blame);
    }
    let charges = |record: &&Record| {
        let Blame { culprits, suspects } = &blames[&record.name];
        [(culprits, HostStatus::Faulty), (suspects, HostStatus::Suspect)]
            .into_iter()
            .filter(|(blamed, _)| !blamed.is_empty())
            .map(|(blamed, status)| charge(ranks, record, blamed.iter().copied().collect(), status))
            .collect_vec()
    };
    failed.iter().flat_map(charges).collect()
}

fn charge(ranks: &[Rank], record: &Record, blamed: Vec<usize>, status: HostStatus) -> Charge {
    let failed = failed_ranks(record);
    let cause = match status {
        HostStatus::Suspect => "; run `tpbench gemm` on these hosts to find the one at fault".to_owned(),
        _ if blamed == failed => String::new(),
        _ => format!("; the evidence points at {}", name_ranks(ranks, &blamed)),
    };
    let reason = record.reason.as_deref().unwrap_or("its check failed");
    let message = format!("{} is wrong on {}: {reason}{cause}", record.name, name_ranks(ranks, failed));
    Charge::new(
        Finding { code: FindingCode::WrongResult, severity: Severity::Error, ranks: blamed, message },
        status,
    )
}

fn blame(ranks: &[Rank], record: &Record, known: &BTreeSet<usize>) -> Blame {
    let failed: BTreeSet<usize> = failed_ranks(record).iter().copied().collect();
    let mut blame = Blame::default();
    match record.judged() {
        Judged::Ranks | Judged::FarMemory => blame.culprits = failed,
        Judged::Links | Judged::PeerCopies { .. } => {
            let pairs = speed::pairs(ranks, record).into_iter().map(|pair| pair.ranks).collect_vec();
            let receivers = pairs.iter().map(|&[sender, receiver]| (sender, receiver)).into_group_map();
            let partners = pairs.iter().flat_map(|&[a, b]| [(a, b), (b, a)]).into_group_map();
            let partners_of = |rank: &usize| partners.get(rank).into_iter().flatten().copied();
            let are_all_wrong = |ranks: &Vec<usize>| {
                !ranks.iter().all_equal() && ranks.iter().all(|rank| failed.contains(rank))
            };
            // A rank with a right result, all of whose partners or receivers got a wrong one, has sent them bad data.
            let spoils = |rank: &usize| {
                !failed.contains(rank)
                    && partners.get(rank).into_iter().chain(receivers.get(rank)).any(are_all_wrong)
            };
            for rank in &failed {
                let is_known =
                    partners_of(rank).chain([*rank]).filter(|rank| known.contains(rank)).collect_vec();
                let senders = partners_of(rank).filter(spoils).collect_vec();
                blame.culprits.extend(
                    [is_known, senders].into_iter().find(|all| !all.is_empty()).unwrap_or(vec![*rank]),
                );
            }
        }
        Judged::Group => {
            let mut first_on_node = HashMap::new();
            let by_node = record
                .members
                .iter()
                .map(|&rank| (*first_on_node.entry(ranks[rank].node()).or_insert(rank), rank));
            let members = by_node.sorted().map(|(_, rank)| rank).collect_vec();
            for group in members.chunks(record.rank_count.max(1)) {
                let wrong = group.iter().copied().filter(|rank| failed.contains(rank)).collect_vec();
                let culprits = group.iter().copied().filter(|rank| known.contains(rank)).collect_vec();
                if !wrong.is_empty() && !culprits.is_empty() {
                    blame.culprits.extend(culprits);
                } else if wrong.iter().map(|&rank| ranks[rank].node()).all_equal() {
                    blame.culprits.extend(wrong);
                } else {
                    blame.suspects.extend(group);
                }
            }
        }
    }
    blame
}
