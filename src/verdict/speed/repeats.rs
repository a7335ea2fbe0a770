//! What a live run measures again before it accuses anyone, and what those repeats say.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::{
    Case, Check, Repeats, Row, Table, noise,
    peers::Kinds,
    table::{link_between, rows},
};
use crate::{
    import::expected::Expected,
    report::{Grade, Part, Rank, Recheck, Record, Report, Spread},
    statistics::lower_median,
    types::DeviceKind,
};

/// The most suspect links of one case in a repeat.
const MOST_LINKS: usize = 256;
/// This many links of one rank are enough to tell whether it is at fault.
const MOST_LINKS_PER_RANK: usize = 3;

/// How often a slow result must repeat to be confirmed.
pub(super) fn needed(device: DeviceKind) -> usize {
    if device == DeviceKind::Cuda { 3 } else { 5 }
}

/// A result's repeats, by the ranks of their rows.
pub(super) fn by_row(record: &Record) -> HashMap<&[usize], Vec<&Recheck>> {
    record.rechecks.iter().into_group_map_by(|recheck| &recheck.ranks[..])
}

/// A repeat's times, and those of the healthy peers beside it.
type Beside = (Spread, Spread);

/// Lets the repeats confirm or clear the rows that stand out from their peers.
pub(super) fn apply(table: &mut Table) {
    for case in table.cases.iter_mut().filter(|case| !case.record.rechecks.is_empty()) {
        let mut rechecks = by_row(case.record);
        let beside = |all: Vec<&Recheck>| {
            all.iter().filter_map(|one| Some((one.seconds, one.reference?))).collect_vec()
        };
        for row in &mut case.rows {
            let repeats = beside(rechecks.remove(&row.ranks[..]).unwrap_or_default());
            if let Some(check) =
                row.peers.as_mut().filter(|check| check.repeats == Repeats::Wanted && !repeats.is_empty())
            {
                settle(check, &repeats, case.record.device, row.part);
            }
        }
        // The other repeats are of new links, from a suspect to a good partner.
        for (ends, all) in rechecks.into_iter().sorted_by_key(|(ends, _)| *ends) {
            let repeats = beside(all);
            if let (&[first, second], Some(&(times, healthy))) = (ends, repeats.first()) {
                let row = Row::new(link_between(table.ranks, [first, second]), ends.into(), times);
                let check = Check::normal(healthy.median, least_excess(&repeats), case.tolerance);
                case.rows.push(Row { is_evidence: true, peers: Some(check), ..row });
            }
        }
    }
    doubt_the_unrepeated(table);
}

/// Noise only adds time, so a row's best sample of all is held to the usual best of the healthy.
fn least_excess(repeats: &[Beside]) -> f64 {
    let best = repeats.iter().map(|(own, _)| own.min).fold(f64::INFINITY, f64::min);
    (best / lower_median(repeats.iter().map(|(_, healthy)| healthy.min))).ln()
}

fn settle(check: &mut Check, repeats: &[Beside], device: DeviceKind, part: Part) {
    let excess = least_excess(repeats);
    // The worst samples of a link between CPUs also hold every pause of either process.
    let tail_limit = if device == DeviceKind::Cuda { check.limit } else { 2.0 * check.limit };
    let tails = repeats.iter().map(|(own, healthy)| (own.p95 / healthy.p95).ln());
    let slow_tails = tails.filter(|&tail| tail > tail_limit).collect_vec();
    // A fault that comes and goes may miss one repeat.
    let may_be_unsteady = noise::should_be_steady(device, part) && repeats.len() - slow_tails.len() < 2;
    if excess <= check.limit && !may_be_unsteady {
        check.repeats = if check.is_slow() { Repeats::Cleared } else { Repeats::NotNeeded };
        check.grade = Grade::NOTE;
    } else if repeats.len() >= needed(device) {
        let unsteady = (excess <= check.limit).then(|| lower_median(slow_tails));
        *check = Check { excess, unsteady, grade: Grade::FAULT, repeats: Repeats::Confirmed, ..*check };
    }
}

/// A live run cannot repeat everything. If every repeated case of a rank was normal, its other cases are only hints.
fn doubt_the_unrepeated(table: &mut Table) {
    let ranks_with = |repeats| -> HashSet<usize> {
        let rows =
            table.evidence().filter(|(_, row)| row.peers.is_some_and(|check| check.repeats == repeats));
        rows.flat_map(|(_, row)| row.ranks.iter().copied()).collect()
    };
    let cleared = &ranks_with(Repeats::Cleared) - &ranks_with(Repeats::Confirmed);
    for row in table.cases.iter_mut().flat_map(|case| &mut case.rows) {
        if let Some(check) = row.peers.as_mut().filter(|check| check.repeats == Repeats::Wanted)
            && row.ranks.iter().all(|rank| cleared.contains(rank))
        {
            check.grade = check.grade.min(Grade::HINT);
        }
    }
}

/// A result to measure again.
pub struct Repeat {
    /// The result's place in the report.
    pub index: usize,
    /// Rows, by their ranks.
    suspects: HashSet<Vec<usize>>,
    healthy: HashSet<Vec<usize>>,
    /// Where the case has links: the suspect ones, healthy ones, and each suspect end with a good partner.
    pub pairs: Vec<[usize; 2]>,
}

/// The result with the gravest row that repeats could still settle, among those that `can_repeat`.
pub fn next(report: &Report, expected: &Expected, can_repeat: impl Fn(usize) -> bool) -> Option<Repeat> {
    let table = Table::judged(report, expected);
    // One confirmed case settles a part.
    let rows = || table.cases.iter().flat_map(|case| &case.rows);
    let confirmed = rows().filter(|row| row.checks().any(|check| check.repeats == Repeats::Confirmed));
    let confirmed: HashSet<&[usize]> = confirmed.map(|row| &row.ranks[..]).collect();
    let mut open = Vec::new();
    for case in table.cases.iter().filter(|case| can_repeat(case.index)) {
        let rechecks = by_row(case.record);
        for row in case.rows.iter().filter(|row| !confirmed.contains(&row.ranks[..])) {
            let done = rechecks.get(&row.ranks[..]).map_or(0, Vec::len);
            let wanted =
                row.checks().filter(|check| check.repeats == Repeats::Wanted).max_by_key(|check| check.grade);
            if let Some(check) = wanted.filter(|_| done < needed(case.record.device)) {
                // A case that has been begun comes first: turning to the next worst each time would settle none.
                open.push(((done, check.grade, check.unsteady.is_none()), check.ratio(), case, row));
            }
        }
    }
    open.sort_by(|a, b| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)));
    let (.., case, _) = *open.first()?;
    let suspects = open.iter().filter(|(.., other, _)| other.index == case.index).map(|&(.., row)| row);
    Some(Repeat::of(table.ranks, case, suspects.collect()))
}

/// The first of the suspect links, up to the limits for a repeat and for each rank.
fn first_links<'a, 'b>(suspects: Vec<&'a Row<'b>>) -> Vec<&'a Row<'b>> {
    let mut links_of: HashMap<usize, usize> = HashMap::new();
    let mut chosen = Vec::new();
    for link in suspects {
        if chosen.len() < MOST_LINKS
            && link.ranks.iter().all(|end| links_of.get(end) < Some(&MOST_LINKS_PER_RANK))
        {
            for &end in &link.ranks {
                *links_of.entry(end).or_default() += 1;
            }
            chosen.push(link);
        }
    }
    chosen
}

/// Each suspect link `a-b` with a healthy link `c-d` of its kind and, across nodes, with `a-d` and `c-b`.
fn with_good_partners(ranks: &[Rank], case: &Case, suspects: &[&Row]) -> Vec<[usize; 2]> {
    let ends = |link: &Row| [link.ranks[0], link.ranks[1]];
    let kinds = Kinds::new(ranks, case.record, &case.rows);
    let healthy = case.rows.iter().filter(|row| case.is_normal(row)).into_group_map_by(|row| kinds.of(row));
    let mut pairs = Vec::new();
    for (index, suspect) in suspects.iter().enumerate() {
        let [a, b] = ends(suspect);
        pairs.push([a, b]);
        let Some(alike) = healthy.get(&kinds.of(suspect)) else { continue };
        let partners =
            || alike.iter().cycle().skip(index % alike.len()).take(alike.len()).map(|link| ends(link));
        let is_elsewhere = |end: usize| [a, b].iter().all(|&own| ranks[own].node() != ranks[end].node());
        match partners().find(|&[c, d]| is_elsewhere(c) && is_elsewhere(d)) {
            Some([c, d]) if suspect.part == Part::Nic => pairs.extend([[c, d], [a, d], [c, b]]),
            elsewhere => pairs.extend(elsewhere.or(partners().next())),
        }
    }
    pairs.into_iter().unique().collect()
}

impl Repeat {
    fn of(ranks: &[Rank], case: &Case, mut suspects: Vec<&Row>) -> Self {
        let mut pairs = Vec::new();
        if suspects[0].is_link() {
            suspects = first_links(suspects);
            pairs = with_good_partners(ranks, case, &suspects);
        }
        let suspects: HashSet<Vec<usize>> = suspects.iter().map(|row| row.ranks.clone()).collect();
        let healthy = case.rows.iter().filter(|row| case.is_normal(row) && !suspects.contains(&row.ranks));
        Self { index: case.index, healthy: healthy.map(|row| row.ranks.clone()).collect(), suspects, pairs }
    }

    /// The times in `again` of the suspects and of the new pairs, each beside those of any healthy rows of its kind.
    pub fn rechecks(&self, ranks: &[Rank], first: &Record, again: &Record) -> Vec<Recheck> {
        let before = rows(ranks, first);
        let kinds = Kinds::new(ranks, first, &before);
        let known: HashSet<&Vec<usize>> = before.iter().map(|row| &row.ranks).collect();
        let again = rows(ranks, again);
        let healthy = again
            .iter()
            .filter(|row| self.healthy.contains(&row.ranks))
            .into_group_map_by(|row| kinds.of(row));
        let typical = |alike: &[&Row]| Spread {
            min: lower_median(alike.iter().map(|row| row.times.min)),
            median: lower_median(alike.iter().map(|row| row.times.median)),
            p95: lower_median(alike.iter().map(|row| row.times.p95)),
        };
        let references: HashMap<_, Spread> =
            healthy.into_iter().map(|(kind, alike)| (kind, typical(&alike))).collect();
        if !again.iter().any(|row| self.suspects.contains(&row.ranks)) {
            return Vec::new();
        }
        let tested =
            again.iter().filter(|row| self.suspects.contains(&row.ranks) || !known.contains(&row.ranks));
        let recheck = |row: &Row| Recheck {
            ranks: row.ranks.clone(),
            seconds: row.times,
            reference: references.get(&kinds.of(row)).copied(),
        };
        tested.map(recheck).collect()
    }
}
