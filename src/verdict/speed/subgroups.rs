//! The fourth reference, for an all-reduce across hosts: the narrower groups that its ranks have also run in.
//!
//! The whole job has no peers, and its floor would depend on a network that no attribute describes. But on a sound
//! network, an all-reduce keeps its bus bandwidth as it grows. A slow host slows its narrower group too, so a wide group
//! that is much slower than all of those points at what lies between them.
//!
//! Data-parallel replicas are judged by their whole step. Only its all-reduces grow with the group, so the step breaks
//! down no sooner than they do.

use std::{collections::HashMap, f64::consts::LN_2};

use itertools::Itertools;

use super::{Case, Check, Repeats, Row, Table, noise::BULK_COLLECTIVE_BYTES, repeats, table::Subgroups};
use crate::{
    report::{
        Grade, Rank, Record,
        case::{CollectiveCase, LayerCase},
    },
    types::{Collective, Method},
};

/// What each doubling of the hosts adds to the latency: two hops of a tree, at a generous 10 µs.
const SECONDS_PER_DOUBLING: f64 = 20e-6;

/// What one group has measured.
#[derive(Clone, Copy)]
struct Group {
    ranks: usize,
    hosts: usize,
    /// The least that its busiest NIC must send, per byte of the buffer. Each rank brings a NIC.
    load: f64,
    seconds: f64,
    rate: f64,
}

impl Group {
    fn of(ranks: &[Rank], case: &Case, row: &Row) -> Option<Self> {
        let on_host = row.ranks.iter().counts_by(|&rank| ranks[rank].node());
        let sent = Collective::AllReduce.bus_factor(on_host.len().max(2))?;
        Some(Self {
            ranks: row.ranks.len(),
            hosts: on_host.len(),
            load: sent / *on_host.values().min()? as f64,
            seconds: row.times.median,
            rate: case.record.bus_rate_at(row.times.median)?,
        })
    }

    /// The time that it would take if it grew to `wide` on a sound network.
    fn grown_to(self, wide: Self) -> f64 {
        let doublings = (wide.hosts as f64 / self.hosts as f64).log2().max(0.0);
        self.seconds * (wide.load / self.load).max(1.0) + doublings * SECONDS_PER_DOUBLING
    }
}

/// What the sizes of one series have in common.
#[derive(PartialEq, Eq, Hash)]
enum Series {
    AllReduce(CollectiveCase, Option<Method>),
    Replicas(Box<LayerCase>),
}

impl Series {
    /// Nothing unless the result has a large all-reduce.
    fn of(record: &Record) -> Option<Self> {
        if let Some(&case) = record.case.of::<CollectiveCase>() {
            let is_bulk = case.op == Collective::AllReduce && case.bytes >= BULK_COLLECTIVE_BYTES;
            return is_bulk.then_some(Self::AllReduce(case, record.resolved.method));
        }
        let case: &LayerCase = record.case.of()?;
        let ranks = record.rank_count;
        let is_bulk = case.replicas(ranks) > 1 && case.gradient_bytes(ranks) >= BULK_COLLECTIVE_BYTES as f64;
        is_bulk.then(|| Self::Replicas(Box::new(case.in_series(ranks))))
    }
}

pub fn compare(table: &mut Table) {
    let ranks = table.ranks;
    let all_reduces = table.cases.iter_mut().filter_map(|case| Some((Series::of(case.record)?, case)));
    for mut series in all_reduces.into_group_map().into_values() {
        series.sort_by_key(|case| case.record.rank_count);
        // The widest group so far of each rank.
        let mut narrower: HashMap<usize, Group> = HashMap::new();
        for case in series {
            for index in 0..case.rows.len() {
                let row = &case.rows[index];
                let Some(group) = Group::of(ranks, case, row).filter(|_| row.is_evidence) else { continue };
                let subgroups = beside_subgroups(case, row, group, &narrower);
                narrower.extend(row.ranks.iter().map(|&rank| (rank, group)));
                case.rows[index].subgroups = subgroups;
            }
        }
    }
}

/// Nothing unless a narrower group spans hosts too: the step from one host to several is slow by design.
fn beside_subgroups(
    case: &Case,
    row: &Row,
    wide: Group,
    narrower: &HashMap<usize, Group>,
) -> Option<Subgroups> {
    let inside = || row.ranks.iter().filter_map(|rank| narrower.get(rank));
    let across_hosts = inside().filter(|group| group.hosts > 1 && group.hosts < wide.hosts);
    let widest = across_hosts.max_by(|a, b| a.ranks.cmp(&b.ranks).then(b.rate.total_cmp(&a.rate)))?;
    let expected = inside().map(|group| group.grown_to(wide)).fold(0.0, f64::max);
    let is_untried = |rank: &usize| narrower.get(rank).is_none_or(|group| group.hosts == 1);
    Some(Subgroups {
        check: check(case, row, expected),
        ranks: widest.ranks,
        rate: widest.rate,
        untried: row.ranks.iter().copied().filter(is_untried).collect(),
    })
}

/// Other jobs' traffic only adds time, so the best sample of the case and of its repeats must be slow.
fn check(case: &Case, row: &Row, expected: f64) -> Check {
    // A library that changes from a ring to a tree can lose up to half of its bandwidth.
    let limit = case.tolerance.max(LN_2);
    let again = case.record.rechecks.iter().filter(|recheck| recheck.ranks == row.ranks).collect_vec();
    let first = (row.times.min / expected).ln();
    let best = again.iter().map(|recheck| (recheck.seconds.min / expected).ln()).fold(first, f64::min);
    let (grade, repeats) = if first <= limit {
        (Grade::NOTE, Repeats::NotNeeded)
    } else if best <= limit {
        (Grade::NOTE, Repeats::Cleared)
    } else if again.len() < repeats::needed(case.record.device) {
        (Grade::SUSPECT, Repeats::Wanted)
    } else {
        (Grade::SUSPECT, Repeats::Confirmed)
    };
    Check { grade, repeats, ..Check::normal(expected, (row.times.median / expected).ln(), limit) }
}
