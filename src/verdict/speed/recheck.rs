//! What a live run measures again before it accuses anyone, and what it keeps of the repeats.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::{
    cohort::{Kind, Kinds, Observation, Subject, link, observations},
    evidence::{CaseEvidence, gather},
    outliers::middle,
    symptom::{Confidence, Symptom},
};
use crate::{
    report::{Rank, Recheck, Record, Report, Spread},
    types::Link,
};

/// The most suspect links of one case in a repeat.
const MOST_LINKS: usize = 256;
/// This many links of one rank are enough to tell whether it is at fault.
const MOST_LINKS_PER_RANK: usize = 3;

/// A result to measure again.
pub struct Repeat {
    /// The result's place in the report.
    pub index: usize,
    suspects: HashSet<Subject>,
    /// What the suspects are compared with. `None` if that is an expected rate.
    healthy: Option<HashSet<Subject>>,
    /// Where the case has links: the suspect ones, healthy ones, and each suspect end with a good partner.
    pub pairs: Vec<[usize; 2]>,
}

/// The result with the gravest open symptom among those that `can_repeat`. One confirmed symptom settles a rank or link.
pub fn next(report: &Report, tolerance: f64, can_repeat: impl Fn(usize) -> bool) -> Option<Repeat> {
    let evidence = gather(report, tolerance);
    let symptoms = evidence.iter().flat_map(|case| case.symptoms.values());
    let confirmed = symptoms.filter(|symptom| symptom.confidence == Confidence::Confirmed);
    let confirmed: HashSet<Subject> = confirmed.map(|symptom| symptom.subject).collect();
    let cases = evidence.iter().filter(|case| can_repeat(case.index));
    let open = cases.flat_map(|case| case.symptoms.values().map(move |symptom| (case, symptom)));
    let gravest_first = |a: &Symptom, b: &Symptom| {
        a.ailment.cmp(&b.ailment).then(b.confidence.cmp(&a.confidence)).then(b.excess.total_cmp(&a.excess))
    };
    let open = open
        .filter(|(_, symptom)| symptom.is_open && !confirmed.contains(&symptom.subject))
        .sorted_by(|a, b| gravest_first(a.1, b.1))
        .collect_vec();
    let (case, _) = *open.first()?;
    let suspects =
        open.iter().filter(|(other, _)| other.index == case.index).map(|(_, symptom)| symptom.subject);
    Some(repeat(&report.ranks, case, suspects.collect()))
}

fn repeat(ranks: &[Rank], case: &CaseEvidence, mut suspects: Vec<Subject>) -> Repeat {
    let mut pairs = Vec::new();
    if matches!(suspects[0], Subject::Pair(_)) {
        let mut taken: HashMap<usize, usize> = HashMap::new();
        suspects.retain(|subject| {
            let has_room = subject.ranks().iter().all(|rank| taken.get(rank) < Some(&MOST_LINKS_PER_RANK));
            subject.ranks().iter().for_each(|&rank| *taken.entry(rank).or_default() += usize::from(has_room));
            has_room
        });
        suspects.truncate(MOST_LINKS);
        pairs = with_good_partners(ranks, case, &suspects);
    }
    let healthy = case.excess.keys().copied().filter(|&subject| case.is_normal(subject)).collect();
    Repeat { index: case.index, suspects: suspects.into_iter().collect(), healthy: Some(healthy), pairs }
}

/// Each suspect link `a-b` with a healthy link `c-d` of its kind and, across nodes, with `a-d` and `c-b`.
fn with_good_partners(ranks: &[Rank], case: &CaseEvidence, suspects: &[Subject]) -> Vec<[usize; 2]> {
    let all = observations(ranks, case.record);
    let kinds = Kinds::new(ranks, case.record, &all);
    let healthy = all.iter().map(|seen| seen.subject).filter(|&subject| case.is_normal(subject));
    let healthy = healthy.into_group_map_by(|&subject| kinds.of(subject));
    let mut pairs = Vec::new();
    for (turn, &suspect) in suspects.iter().enumerate() {
        let Subject::Pair([a, b]) = suspect else { continue };
        pairs.push([a, b]);
        let Some(alike) = healthy.get(&kinds.of(suspect)) else { continue };
        let in_turn = || alike.iter().cycle().skip(turn % alike.len()).take(alike.len());
        let is_apart = |other: &&Subject| {
            other
                .ranks()
                .iter()
                .all(|&end| [a, b].iter().all(|&own| link(ranks, [own, end]) == Link::InterNode))
        };
        let apart = in_turn().find(is_apart);
        let Some(&Subject::Pair([c, d])) = apart.or(in_turn().next()) else { continue };
        pairs.push([c, d]);
        if apart.is_some() && link(ranks, [a, b]) == Link::InterNode {
            pairs.extend([[a, d], [c, b]]);
        }
    }
    pairs.into_iter().unique().collect()
}

impl Repeat {
    /// A repeat of ranks or links that fell short of an expected rate, which needs no healthy ones.
    pub fn for_expected_rate(index: usize, mut suspects: Vec<Subject>) -> Self {
        if matches!(suspects.first(), Some(Subject::Pair(_))) {
            suspects.truncate(MOST_LINKS);
        }
        let pairs = suspects.iter().filter_map(|subject| subject.ranks().try_into().ok()).collect();
        Self { index, suspects: suspects.into_iter().collect(), healthy: None, pairs }
    }

    /// The times in `again` of the suspects and of the new pairs, each beside those of the healthy of its kind.
    ///
    /// It is empty if the suspects need a healthy one beside them, and none had one.
    pub fn rechecks(&self, ranks: &[Rank], first: &Record, again: &Record) -> Vec<Recheck> {
        let Some(healthy) = &self.healthy else {
            let tested =
                observations(ranks, again).into_iter().filter(|seen| self.suspects.contains(&seen.subject));
            return tested
                .map(|seen| Recheck {
                    ranks: seen.subject.ranks().to_vec(),
                    seconds: seen.times,
                    reference: None,
                })
                .collect();
        };
        let before = observations(ranks, first);
        let kinds = Kinds::new(ranks, first, &before);
        let known: HashSet<Subject> = before.iter().map(|seen| seen.subject).collect();
        let (tested, others): (Vec<Observation>, Vec<Observation>) = observations(ranks, again)
            .into_iter()
            .partition(|seen| self.suspects.contains(&seen.subject) || !known.contains(&seen.subject));
        let typical = |alike: Vec<Observation>| {
            let of = |part: fn(&Spread) -> f64| middle(alike.iter().map(|seen| part(&seen.times)));
            Spread {
                min: of(|times| times.min),
                median: of(|times| times.median),
                p95: of(|times| times.p95),
            }
        };
        let healthy = others.into_iter().filter(|seen| healthy.contains(&seen.subject));
        let healthy = healthy.into_group_map_by(|seen| kinds.of(seen.subject));
        let references: HashMap<Kind, Spread> =
            healthy.into_iter().map(|(kind, alike)| (kind, typical(alike))).collect();
        let recheck = |&Observation { subject, times }: &Observation| {
            Some(Recheck {
                ranks: subject.ranks().to_vec(),
                seconds: times,
                reference: Some(*references.get(&kinds.of(subject))?),
            })
        };
        let has_suspect =
            tested.iter().any(|seen| self.suspects.contains(&seen.subject) && recheck(seen).is_some());
        if has_suspect { tested.iter().filter_map(recheck).collect() } else { Vec::new() }
    }
}
