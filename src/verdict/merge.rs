//! Several runs as one: a sweep becomes one scaling series, and a job per node or per GPU becomes one fleet.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    mem,
};

use anyhow::Result;
use itertools::Itertools;

use super::{
    coverage::{self, has_run},
    identity::{Identity, Seat, identities},
    shelf::{Shelf, Shelved, Ticket, without_repeats},
    speed::rows,
};
use crate::report::{
    Earlier, Finding, Gap, GapCause, Health, HostStatus, Label, Merged, MergedRun, Outcome, PerRank, Rank,
    Record, Report, Spread, Status, Telemetry, Worst, case::Judged,
};

/// Joins reports. A run counts once, and where two measured the same, the later one counts.
pub struct Merger {
    shelf: Shelf,
    shelved: Vec<Shelved>,
    /// It stays off the shelf until another follows, since a lone report needs no merging.
    latest: Option<Report>,
}

impl Merger {
    pub fn new() -> Self {
        Self { shelf: Shelf::new(), shelved: Vec::new(), latest: None }
    }

    pub fn add(&mut self, report: Report) -> Result<()> {
        if let Some(earlier) = self.latest.replace(report) {
            self.shelved.push(self.shelf.put(earlier)?);
        }
        Ok(())
    }

    /// `None` if no report was added.
    pub fn finish(self) -> Result<Option<Report>> {
        let Self { mut shelf, mut shelved, latest } = self;
        match latest {
            Some(latest) if !shelved.is_empty() => shelved.push(shelf.put(latest)?),
            lone => return Ok(lone),
        }
        let mut shelved = without_repeats(shelved);
        if shelved.len() == 1 {
            let Shelved { report, results, .. } = shelved.remove(0);
            let results = results.into_iter().map(|ticket| shelf.get(ticket)).try_collect()?;
            return Ok(Some(Report { results, ..report }));
        }
        shelved.sort_by_key(|own| own.report.run.started);
        let mut fleet = Fleet::new(&shelved[0].report);
        for own in shelved {
            fleet.add(own);
        }
        fleet.finish(&mut shelf).map(Some)
    }
}

/// A report that has joined the fleet.
struct Source {
    /// The merged number of each of its ranks.
    numbers: Vec<usize>,
    is_merged: bool,
    /// Those of its ranks whose GPU a later run found replaced.
    replaced: Vec<usize>,
}

/// One run's result for a case.
struct Attempt<'a> {
    record: Record,
    /// The ranks of its run, by their merged numbers.
    ranks: &'a [usize],
    /// Whether its run's gaps already say which hosts caused it to be skipped.
    is_explained: bool,
}

impl Source {
    /// A GPU that was replaced takes all evidence about it along, and with it the groups that it spoiled.
    fn attempt(&self, ranks: &[Rank], record: Record) -> Option<Attempt<'_>> {
        let is_explained = self.is_merged || !record.refused_by.is_empty();
        let mut record = renumbered(record, &self.numbers);
        for &gone in &self.replaced {
            record = without(ranks, record, gone)?;
        }
        Some(Attempt { record, ranks: &self.numbers, is_explained })
    }
}

struct Fleet {
    report: Report,
    merged: Merged,
    /// The number of the rank in each seat, and who has sat there last.
    seats: HashMap<Seat, (usize, Identity)>,
    /// The local ranks in use on each host.
    local_ranks: HashSet<(String, usize)>,
    sources: Vec<Source>,
    /// Each case's results with their places in `sources`, in the order in which the cases first appear.
    cases: Vec<Vec<(usize, Ticket)>>,
    places: HashMap<usize, usize>,
}

impl Fleet {
    fn new(first: &Report) -> Self {
        let mut report = Report { roofs: first.roofs.clone(), ..Report::new(first.run.clone(), Vec::new()) };
        let run = &mut report.run;
        run.seconds = 0.0;
        run.spent = None;
        run.excluded.clear();
        run.lost.clear();
        run.notes.clear();
        Self {
            report,
            merged: Merged::default(),
            seats: HashMap::new(),
            local_ranks: HashSet::new(),
            sources: Vec::new(),
            cases: Vec::new(),
            places: HashMap::new(),
        }
    }

    fn add(&mut self, Shelved { report, gaps, results }: Shelved) {
        self.merged.gaps.extend(gaps);
        self.report.roster.extend(&report.roster);
        let numbers = (report.ranks.iter().zip(identities(&report.ranks)))
            .map(|(rank, identity)| {
                let libraries =
                    Some(report.libraries_of(rank)).filter(|&own| *own != self.report.run.libraries);
                self.add_rank(Rank { libraries: libraries.cloned(), ..rank.clone() }, identity)
            })
            .collect_vec();
        let renumber = |ranks: &mut dyn Iterator<Item = &usize>| {
            ranks.filter_map(|&rank| numbers.get(rank).copied()).collect_vec()
        };

        let Report { run, merged, .. } = report;
        let is_merged = merged.is_some();
        for ticket in results {
            let place = *self.places.entry(ticket.case).or_insert(self.cases.len());
            self.cases.resize_with(self.places.len(), Vec::new);
            self.cases[place].push((self.sources.len(), ticket));
        }
        let itself = MergedRun { id: run.id, ranks: (0..numbers.len()).collect() };
        for MergedRun { id, ranks } in merged.map_or(vec![itself], |merged| merged.runs) {
            self.merged.runs.push(MergedRun { id, ranks: renumber(&mut ranks.iter()).into_iter().collect() });
        }

        let all = &mut self.report.run;
        all.seconds += run.seconds;
        all.drill = all.drill.take().or(run.drill);
        all.complete &= run.complete;
        all.health_check &= run.health_check;
        if run.outcome == Outcome::TimedOut {
            all.outcome = Outcome::TimedOut;
        }
        all.excluded.extend(run.excluded);
        for mut lost in run.lost {
            lost.ranks = renumber(&mut lost.ranks.iter());
            all.lost.push(lost);
        }
        all.notes.extend(
            run.notes.into_iter().map(|note| Finding { ranks: renumber(&mut note.ranks.iter()), ..note }),
        );
        self.sources.push(Source { numbers, is_merged, replaced: Vec::new() });
    }

    /// Returns the rank's number in the fleet. Jobs of one GPU each all have local rank 0, so later ones get the next free.
    fn add_rank(&mut self, mut rank: Rank, identity: Identity) -> usize {
        let next = self.report.ranks.len();
        let (number, holder) = self.seats.entry(identity.seat.clone()).or_insert((next, identity.clone()));
        let number = *number;
        if mem::replace(holder, identity.clone()) != identity {
            self.forget(number);
        }
        rank.rank = number;
        let ranks = &mut self.report.ranks;
        if let Some(known) = ranks.get_mut(number) {
            *known = Rank {
                health: Health::merged([known.health.take(), rank.health]),
                local_rank: known.local_rank,
                ..rank
            };
        } else {
            while !self.local_ranks.insert((rank.node().to_owned(), rank.local_rank)) {
                rank.local_rank = rank.local_rank.wrapping_add(1);
            }
            ranks.push(rank);
        }
        number
    }

    fn forget(&mut self, rank: usize) {
        self.report.ranks[rank].health = None;
        for source in self.sources.iter_mut().filter(|source| source.numbers.contains(&rank)) {
            source.replaced.push(rank);
        }
    }

    /// Only one case's results are in memory at a time.
    fn finish(self, shelf: &mut Shelf) -> Result<Report> {
        let Self { mut report, mut merged, sources, cases, .. } = self;
        let mut skipped = Vec::new();
        for tickets in cases {
            let mut attempts = Vec::with_capacity(tickets.len());
            for (source, ticket) in tickets {
                attempts.extend(sources[source].attempt(&report.ranks, shelf.get(ticket)?));
            }
            skipped.extend(skipped_unlike_others(&report.ranks, &attempts));
            let records = attempts.into_iter().map(|attempt| attempt.record).collect();
            report.results.extend(combined(&report.ranks, records));
        }
        // A run in which nothing ran is better described by the reason for its first skip.
        let is_vague = |gap: &Gap| gap.cause == GapCause::NothingRan;
        let mut explained: HashSet<String> =
            merged.gaps.iter().filter(|gap| !is_vague(gap)).flat_map(|gap| gap.nodes.clone()).collect();
        let mut skips = Vec::new();
        for mut gap in skipped {
            gap.nodes.retain(|node| !explained.contains(node));
            explained.extend(gap.nodes.iter().cloned());
            if !gap.nodes.is_empty() {
                skips.push(gap);
            }
        }
        merged.gaps.retain(|gap| !is_vague(gap) || !gap.nodes.iter().all(|node| explained.contains(node)));
        merged.gaps.extend(skips);
        Ok(Report { merged: Some(merged), ..report })
    }
}

/// The hosts that skipped a case which the same kind of device ran in a job that was no larger.
fn skipped_unlike_others(ranks: &[Rank], attempts: &[Attempt]) -> Vec<Gap> {
    let (ran, skipped): (Vec<&Attempt>, Vec<&Attempt>) =
        attempts.iter().partition(|attempt| has_run(&attempt.record));
    let Some(smallest) = ran.iter().map(|attempt| attempt.ranks.len()).min() else { return Vec::new() };
    let done: HashSet<usize> = ran.iter().flat_map(|attempt| attempt.ranks.iter().copied()).collect();
    let able: HashSet<&String> = done.iter().map(|&rank| &ranks[rank].device.name).collect();
    let gap = |attempt: &Attempt| {
        let short = attempt
            .ranks
            .iter()
            .filter(|&rank| !done.contains(rank) && able.contains(&ranks[*rank].device.name));
        let nodes: BTreeSet<String> = short.map(|&rank| ranks[rank].node().to_owned()).collect();
        Gap {
            nodes,
            cause: GapCause::Skipped,
            status: HostStatus::Unchecked,
            reason: coverage::why_skipped(&attempt.record),
        }
    };
    skipped
        .into_iter()
        .filter(|attempt| !attempt.is_explained && attempt.ranks.len() >= smallest)
        .map(gap)
        .collect()
}

/// What a record holds for one of its members.
struct Member {
    times: Spread,
    telemetry: Option<Telemetry>,
}

fn members(record: &Record) -> impl Iterator<Item = (usize, Member)> {
    let telemetry = |index: usize| record.per_rank.telemetry.get(index).cloned();
    record
        .member_times()
        .enumerate()
        .map(move |(index, (rank, times))| (rank, Member { times, telemetry: telemetry(index) }))
}

fn with_members(record: Record, members: BTreeMap<usize, Member>) -> Record {
    let list = |part: fn(Spread) -> f64| members.values().map(|member| part(member.times)).collect();
    let telemetry: Option<_> = members.values().map(|member| member.telemetry.clone()).collect();
    let per_rank = PerRank {
        seconds: list(|times| times.median),
        min: list(|times| times.min),
        p95: list(|times| times.p95),
        telemetry: telemetry.unwrap_or_default(),
    };
    Record { members: members.into_keys().collect(), per_rank, ..record }
}

fn renumbered(mut record: Record, numbers: &[usize]) -> Record {
    let members = members(&record).map(|(rank, member)| (numbers[rank], member)).collect();
    if let Some(worst) = &mut record.worst {
        worst.members = worst.members.iter().map(|&rank| numbers[rank]).collect();
    }
    for rank in record.lone_ranks() {
        *rank = numbers[*rank];
    }
    with_members(record, members)
}

/// A result without what it says of one rank, if anything is left.
fn without(ranks: &[Rank], mut record: Record, gone: usize) -> Option<Record> {
    if !record.members.contains(&gone) {
        return Some(record);
    }
    let affected = match record.judged() {
        // Groups that interleave go together, since the rest could not be told apart.
        Judged::Group => {
            let groups = record.groups(ranks);
            groups.chunks(record.grouping().stride).map(<[_]>::concat).find(|span| span.contains(&gone))?
        }
        _ => vec![gone],
    };
    let partners = record.pairs.iter().filter(|pair| pair.ranks.contains(&gone)).flat_map(|pair| pair.ranks);
    let spoiled: HashSet<usize> = partners.chain(affected.iter().copied()).collect();
    if let Some(check) = record.check.as_mut().filter(|_| record.status == Status::Failed) {
        check.failed_ranks.retain(|rank| !spoiled.contains(rank));
        if check.failed_ranks.is_empty() {
            record = Record { status: Status::Passed, reason: None, check: None, ..record };
        }
    }
    record.pairs.retain(|pair| !pair.ranks.contains(&gone));
    record.rechecks.retain(|recheck| !recheck.ranks.contains(&gone));
    record.earlier.retain(|earlier| !earlier.ranks.contains(&gone));
    record.burn.retain(|burn| burn.rank != gone);
    record.memtest.retain(|tested| tested.rank != gone);
    record.worst.take_if(|worst| worst.members.contains(&gone));
    let left: BTreeMap<usize, Member> =
        members(&record).filter(|(rank, _)| !affected.contains(rank)).collect();
    (!left.is_empty()).then(|| with_members(record, left))
}

/// One case of several runs, with the median run's figures. A wrong result in any of them stays wrong.
fn combined(ranks: &[Rank], mut records: Vec<Record>) -> Option<Record> {
    let median = |record: &Record| record.seconds.map_or(0.0, |seconds| seconds.median);
    // Times under a profiler or on a shared GPU are no evidence, and must not replace those that are.
    let is_disturbed = |record: &Record| {
        record.status == Status::Passed && (record.is_profiled() || record.labels.contains(&Label::SharedGpu))
    };
    if records.iter().any(|record| has_run(record) && !is_disturbed(record)) {
        records.retain(|record| !is_disturbed(record));
    }
    let ran = records.iter().filter(|record| has_run(record)).collect_vec();
    if records.len() == 1 || ran.is_empty() {
        return records.pop();
    }
    let mut record =
        (*ran.iter().sorted_by(|a, b| median(a).total_cmp(&median(b))).nth((ran.len() - 1) / 2)?).clone();
    let worst = |record: &&Record| {
        record.worst.clone().unwrap_or(Worst { members: record.members.clone(), seconds: median(record) })
    };
    record.worst = ran.iter().map(worst).max_by(|a, b| a.seconds.total_cmp(&b.seconds));
    record.labels = ran.iter().flat_map(|record| &record.labels).copied().collect();
    let latest_first = || ran.iter().rev();
    record.pairs =
        latest_first().flat_map(|record| &record.pairs).unique_by(|pair| pair.ranks).copied().collect();
    record.burn =
        latest_first().flat_map(|record| &record.burn).unique_by(|burn| burn.rank).cloned().collect();

    let tested = latest_first().flat_map(|record| &record.memtest).sorted_by_key(|own| own.wrong_words == 0);
    record.memtest = tested.unique_by(|own| own.rank).cloned().collect();

    let mut history: BTreeMap<Vec<usize>, Vec<f64>> = BTreeMap::new();
    record.rechecks.clear();
    for run in &ran {
        for Earlier { ranks, seconds } in &run.earlier {
            history.entry(ranks.clone()).or_default().extend(seconds);
        }
        for row in rows(ranks, run) {
            history.entry(row.ranks).or_default().push(row.times.median);
        }
        record.rechecks.retain(|recheck| !recheck.ranks.iter().all(|rank| run.members.contains(rank)));
        record.rechecks.extend(run.rechecks.iter().cloned());
    }
    let before_latest = |(ranks, mut seconds): (Vec<usize>, Vec<f64>)| {
        seconds.pop();
        (!seconds.is_empty()).then_some(Earlier { ranks, seconds })
    };
    record.earlier = history.into_iter().filter_map(before_latest).collect();

    if let Some(wrong) = ran.iter().find(|record| record.status == Status::Failed) {
        let failed = ran.iter().flat_map(|record| &record.check).flat_map(|check| &check.failed_ranks);
        let failed = failed.copied().sorted().dedup().collect_vec();
        record.status = Status::Failed;
        record.reason = wrong.reason.clone();
        record.check = wrong.check.clone();
        if let Some(check) = &mut record.check {
            check.failed_ranks = failed;
        }
    }
    Some(with_members(record, ran.into_iter().flat_map(members).collect()))
}
