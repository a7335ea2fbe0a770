//! Which ranks a wrong result is evidence against. One bad rank spoils the results of all that it sends to.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;

use super::inventory::majority;
use crate::{
    report::{
        Finding, Hardware, Rank, Record, Report,
        case::{CollectiveCase, Judged},
        name_ranks,
    },
    types::Collective,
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

pub fn find(report: &Report) -> Vec<Finding> {
    let checksums = report.results.iter().flat_map(|record| odd_checksums(&report.ranks, record));
    failed_checks(report).into_iter().chain(checksums).collect()
}

fn failed_checks(report: &Report) -> Vec<Finding> {
    let Report { ranks, results, .. } = report;
    let failed = results.iter().filter(|record| !failed_ranks(record).is_empty()).collect_vec();
    // The clearest evidence comes first, and explains what it can of the rest. Among links, several wrong ranks
    // can reveal their common partner, where one cannot. In a group, the fewer are wrong, the clearer the cause.
    let clarity = |record: &Record| {
        let wrong = failed_ranks(record).len() as isize;
        match record.judged() {
            Judged::Ranks | Judged::FarMemory => (0, 0),
            Judged::Links | Judged::PeerCopies { .. } => (1, -wrong),
            Judged::Group => {
                let failed = failed_ranks(record).iter().copied().collect();
                let groups = record.groups(ranks);
                let involved = groups.iter().map(|group| involved(record, group, &failed).len());
                (record.rank_count, involved.sum::<usize>() as isize)
            }
        }
    };
    let mut known = BTreeSet::new();
    let mut blames = HashMap::new();
    for record in failed.iter().sorted_by_key(|record| clarity(record)) {
        let blame = blame(ranks, record, &known);
        known.extend(blame.culprits.iter().copied());
        blames.insert(&record.name, blame);
    }
    let mut findings = Vec::new();
    for record in failed {
        let Blame { culprits, suspects } = &blames[&record.name];
        let case = record.name.clone();
        let reason = record.reason.clone().unwrap_or("its check failed".to_owned());
        if !suspects.is_empty() {
            let evidence = Hardware::WrongTogether { case: case.clone(), reason: reason.clone() };
            findings.push(Finding::on_ranks(ranks, suspects.iter().copied().collect(), evidence));
        }
        if !culprits.is_empty() {
            let culprits = culprits.iter().copied().collect_vec();
            let seen_on = (culprits != failed_ranks(record)).then(|| name_ranks(ranks, failed_ranks(record)));
            let evidence = Hardware::WrongResult { case, device: record.device, reason, seen_on };
            findings.push(Finding::on_ranks(ranks, culprits, evidence));
        }
    }
    findings
}

/// Devices of one model whose burn-in gave different bits from the same inputs and the same code.
///
/// A device that is wrong by less than the rounding that its reference allows, and wrong in the same way every time,
/// passes its own checks. Only its peers can show it.
fn odd_checksums(ranks: &[Rank], record: &Record) -> Vec<Finding> {
    let passed = record.burn.iter().filter(|burn| !failed_ranks(record).contains(&burn.rank));
    let checksums = passed.filter_map(|burn| Some((burn.rank, burn.checksum.as_ref()?)));
    let by_recipe = checksums.into_group_map_by(|(_, checksum)| &checksum.recipe);
    let mut findings = Vec::new();
    for (_, alike) in by_recipe.into_iter().sorted_by_key(|(recipe, _)| *recipe) {
        let usual = majority(alike.iter().map(|(_, checksum)| &checksum.value));
        let odd = alike.iter().filter(|(_, checksum)| Some(&checksum.value) != usual);
        let odd = odd.map(|&(rank, _)| rank).sorted().collect_vec();
        if !odd.is_empty() {
            let agreeing = alike.len() - odd.len();
            let evidence =
                Hardware::OddChecksum { case: record.name.clone(), device: record.device, agreeing };
            findings.push(Finding::on_ranks(ranks, odd, evidence));
        }
    }
    findings
}

fn operation(record: &Record) -> Option<Collective> {
    record.case.of().map(|case: &CollectiveCase| case.op)
}

/// The ranks of a group that got a wrong result, with those whose fault only they could show.
fn involved(record: &Record, group: &[usize], failed: &BTreeSet<usize>) -> Vec<usize> {
    let witness = |index: usize| match operation(record) {
        Some(Collective::Reduce) => group[0],
        Some(Collective::SendRecv) => group[(index + 1) % group.len()],
        _ => group[index],
    };
    let is_involved = |&index: &usize| failed.contains(&group[index]) || failed.contains(&witness(index));
    (0..group.len()).filter(is_involved).map(|index| group[index]).collect()
}

fn blame(ranks: &[Rank], record: &Record, known: &BTreeSet<usize>) -> Blame {
    let failed: BTreeSet<usize> = failed_ranks(record).iter().copied().collect();
    let mut blame = Blame::default();
    match record.judged() {
        Judged::Ranks | Judged::FarMemory => blame.culprits = failed,
        Judged::Links | Judged::PeerCopies { .. } => {
            let pairs = record.pairs.iter().map(|pair| pair.ranks).collect_vec();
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
            for group in record.groups(ranks) {
                let wrong = involved(record, &group, &failed);
                let culprits = group.iter().copied().filter(|rank| known.contains(rank)).collect_vec();
                if !wrong.is_empty() && !culprits.is_empty() {
                    blame.culprits.extend(culprits);
                } else if wrong.iter().map(|&rank| ranks[rank].node()).all_equal() {
                    blame.culprits.extend(wrong);
                } else if operation(record) == Some(Collective::SendRecv) {
                    blame.suspects.extend(wrong);
                } else {
                    blame.suspects.extend(group);
                }
            }
        }
    }
    blame
}
