//! The table of times: a row for each part in each case.

use std::collections::HashMap;

use itertools::Itertools;

use super::noise;
use crate::{
    report::{
        Grade, Health, Part, Rank, Record, Reference, Report, Slowness, Spread,
        case::{Judged, need::Resource},
    },
    types::DeviceKind,
    verdict::launch,
};

pub struct Table<'a> {
    pub ranks: &'a [Rank],
    pub cases: Vec<Case<'a>>,
}

/// The rows of one result.
pub struct Case<'a> {
    /// The result's place in the report.
    pub index: usize,
    pub record: &'a Record,
    /// The logarithm of the factor by which healthy parts may differ in it.
    pub tolerance: f64,
    /// The logarithm of the factor that the scatter of its samples could explain.
    pub noise: f64,
    pub rows: Vec<Row<'a>>,
}

/// A wide group beside the narrower ones inside it.
#[derive(Clone)]
pub struct Subgroups {
    pub check: Check,
    /// The size of the widest of them, and the least bus bandwidth of that size.
    pub ranks: usize,
    pub rate: f64,
    /// The ranks that are in no narrower group across hosts, so that their NICs are untried.
    pub untried: Vec<usize>,
}

/// One part's times in one case, beside each reference that it has.
#[derive(Clone)]
pub struct Row<'a> {
    pub part: Part,
    /// One rank, the two ends of a link with any sender first, or a group.
    pub ranks: Vec<usize>,
    pub times: Spread,
    /// Whether its times say something about the hardware. Other rows are shown, and never accused.
    pub is_evidence: bool,
    pub peers: Option<Check>,
    /// With where the reference comes from.
    pub floor: Option<(Check, &'a str)>,
    pub past: Option<Check>,
    pub subgroups: Option<Subgroups>,
}

/// A row beside one reference.
#[derive(Clone, Copy, Debug)]
pub struct Check {
    /// In seconds.
    pub reference: f64,
    /// The logarithm of its time over the reference.
    pub excess: f64,
    /// The excess beyond which it is slow.
    pub limit: f64,
    /// If only some of its samples or runs are slow, their excess.
    pub unsteady: Option<f64>,
    /// `NOTE` if nothing stands against it.
    pub grade: Grade,
    pub repeats: Repeats,
}

/// What measuring a row again has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Repeats {
    NotNeeded,
    /// It looked slow, and a repeat was normal.
    Cleared,
    /// It looks slow, and has not been repeated often enough to be sure.
    Wanted,
    Confirmed,
}

impl Check {
    pub fn normal(reference: f64, excess: f64, limit: f64) -> Self {
        Self { reference, excess, limit, unsteady: None, grade: Grade::NOTE, repeats: Repeats::NotNeeded }
    }

    pub fn is_slow(&self) -> bool {
        self.grade != Grade::NOTE
    }

    /// Whether a finding tells of it.
    pub fn is_reported(&self) -> bool {
        self.is_slow() || self.repeats == Repeats::Cleared
    }

    /// How many times as long as the reference it takes when it is slow.
    pub fn ratio(&self) -> f64 {
        self.unsteady.unwrap_or(self.excess).exp()
    }
}

impl Row<'_> {
    pub fn new(part: Part, ranks: Vec<usize>, times: Spread) -> Self {
        Self { part, ranks, times, is_evidence: false, peers: None, floor: None, past: None, subgroups: None }
    }

    pub fn is_link(&self) -> bool {
        matches!(self.part, Part::PeerLink | Part::Nic)
    }

    pub fn hosts(&self, all: &[Rank]) -> usize {
        self.ranks.iter().map(|&rank| all[rank].node()).dedup().count()
    }

    /// Each reference that it has.
    pub fn references(&self) -> impl Iterator<Item = (Reference, Check)> {
        let all = [
            (Reference::Peers, self.peers),
            (Reference::Hardware, self.floor.map(|(check, _)| check)),
            (Reference::Past, self.past),
            (Reference::Subgroups, self.subgroups.as_ref().map(|subgroups| subgroups.check)),
        ];
        all.into_iter().filter_map(|(reference, check)| Some((reference, check?)))
    }

    pub fn checks(&self) -> impl Iterator<Item = Check> {
        self.references().map(|(_, check)| check)
    }
}

impl Case<'_> {
    /// Whether a row has peers in this case, and kept up with them.
    pub fn is_normal(&self, row: &Row) -> bool {
        row.is_evidence && row.peers.is_some_and(|check| check.excess <= self.tolerance && !check.is_slow())
    }
}

/// A row that one of its references has found slow, if only at first.
#[derive(Clone, Copy)]
pub struct Slow<'a> {
    pub case: &'a Case<'a>,
    pub row: &'a Row<'a>,
    pub reference: Reference,
    pub check: Check,
}

impl Slow<'_> {
    /// Greater for stronger evidence.
    pub fn strength(&self) -> impl Ord + use<> {
        (self.check.grade, self.check.unsteady.is_none(), self.check.repeats)
    }

    pub fn slowness(&self) -> Slowness {
        let Self { case, row, reference, check } = *self;
        Slowness {
            case: case.record.name.clone(),
            work: case.record.topic(),
            device: case.record.device,
            ratio: check.ratio(),
            reference,
            unsteady: check.unsteady.is_some(),
            repeated: match check.repeats {
                Repeats::Confirmed => Some(true),
                Repeats::Cleared => Some(false),
                Repeats::NotNeeded | Repeats::Wanted => None,
            },
            grade: check.grade,
            part: row.part,
        }
    }
}

/// The kind of link between two ranks.
pub fn link_between(ranks: &[Rank], [first, second]: [usize; 2]) -> Part {
    if ranks[first].node() == ranks[second].node() { Part::PeerLink } else { Part::Nic }
}

/// A row for each link, group or rank that a result has timed.
pub fn rows<'a>(ranks: &[Rank], record: &Record) -> Vec<Row<'a>> {
    let mut rows = match record.judged() {
        Judged::Links | Judged::PeerCopies { .. } => record
            .pairs
            .iter()
            .map(|pair| Row::new(link_between(ranks, pair.ranks), pair.ranks.into(), pair.spread()))
            .collect_vec(),
        Judged::Group => {
            let times: HashMap<usize, Spread> = record.member_times().collect();
            let row = |group: Vec<usize>| {
                let own = group.iter().filter_map(|rank| times.get(rank));
                let slowest = *own.max_by(|a, b| a.median.total_cmp(&b.median))?;
                Some(Row::new(Part::Group, group, slowest))
            };
            record.groups(ranks).into_iter().filter_map(row).collect()
        }
        Judged::Ranks | Judged::FarMemory => {
            let part = match record.needs().first().map(|need| need.resource) {
                Some(Resource::HostLink { .. }) if record.device == DeviceKind::Cuda => Part::HostLink,
                _ => Part::of_device(record.device),
            };
            record.member_times().map(|(rank, times)| Row::new(part, vec![rank], times)).collect()
        }
    };
    rows.retain(|row| row.times.min > 0.0);
    rows
}

impl<'a> Table<'a> {
    /// All rows of a report, not yet compared with anything.
    pub fn of(report: &'a Report) -> Self {
        let ranks = &report.ranks;
        let hidden = launch::ranks_with_hidden_peers(report);
        let mut cases = Vec::new();
        for (index, record) in report.results.iter().enumerate().filter(|(_, record)| record.is_evidence()) {
            let on_gpu = record.device == DeviceKind::Cuda;
            let tolerance = noise::tolerance(record, report.tolerance());
            let users =
                record.members.iter().counts_by(|&rank| (ranks[rank].node(), &ranks[rank].device.uuid));
            let has_own_gpu = |rank: &Rank| {
                let is_shared =
                    rank.device.uuid.is_some() && users.get(&(rank.node(), &rank.device.uuid)) > Some(&1);
                !is_shared && !rank.health.as_ref().is_some_and(Health::is_busy)
            };
            let needs_cores = noise::needs_cores(record);
            let is_undisturbed =
                |rank: &Rank| (!on_gpu || has_own_gpu(rank)) && !(needs_cores && rank.shares_cores);
            let mut rows = rows(ranks, record);
            for row in rows.iter_mut().filter(|_| tolerance.is_some() && !record.is_profiled()) {
                // Between GPUs that cannot see each other, the launch has chosen a slow path.
                let is_cut_off = on_gpu
                    && matches!(row.part, Part::PeerLink | Part::Group)
                    && row.ranks.iter().any(|rank| hidden.contains(rank));
                row.is_evidence = !is_cut_off && row.ranks.iter().all(|&rank| is_undisturbed(&ranks[rank]));
            }
            let tolerance = tolerance.unwrap_or(report.tolerance().ln_1p());
            cases.push(Case { index, record, tolerance, noise: 0.0, rows });
        }
        Self { ranks, cases }
    }

    /// Each row whose times say something about the hardware, with its case.
    pub fn evidence(&self) -> impl Iterator<Item = (&Case<'a>, &Row<'a>)> {
        let rows = self.cases.iter().flat_map(|case| case.rows.iter().map(move |row| (case, row)));
        rows.filter(|(_, row)| row.is_evidence)
    }
}
