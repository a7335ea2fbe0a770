//! Reducing every rank's samples and verdict to one record on rank 0.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Session;
use crate::{
    check::Verdict,
    measure::{Draw, Timing, median, summarise},
    report::{Check, Energy, Label, PerRank, Record, Resolved, Seconds, Status, Telemetry, Worst},
    terms::DeviceKind,
    world::Group,
};

/// What one rank found.
pub struct Measured<'a, Extra = ()> {
    /// The ranks that it worked with, if it did not work alone.
    pub group: Option<&'a Group>,
    pub timing: Timing,
    pub verdict: Verdict,
    pub resolved: Resolved,
    pub cache_resident: bool,
    /// Whatever else the benchmark wants on rank 0.
    pub extra: Extra,
}

#[derive(Serialize, Deserialize)]
struct Share<Extra> {
    /// The first rank of its group.
    leader: usize,
    own_median: f64,
    /// Of the group's slowest rank in each sample.
    seconds: Seconds,
    telemetry: Option<Telemetry>,
    draws: Vec<Draw>,
    verdict: Verdict,
    labels: BTreeSet<Label>,
    extra: Extra,
}

impl Session<'_> {
    /// Completes `record` on rank 0, all but its metrics, and returns it with the median group's ranks and extras.
    ///
    /// All ranks must call it; those that sat the case out pass `None`.
    pub(super) fn collect<Extra: Serialize + DeserializeOwned>(
        &self,
        record: Record,
        measured: Option<Measured<Extra>>,
    ) -> Option<(Record, Vec<(usize, Extra)>)> {
        let (rank, mut resolved) = (self.world.all.rank(), Resolved::default());
        let together = measured.as_ref().and_then(|measured| measured.group).map(Group::size);
        let share = measured.map(|measured| {
            let Measured { group, timing, verdict, cache_resident, extra, .. } = measured;
            let samples = &timing.samples;
            resolved = measured.resolved;
            let applies = |label: &Label| *label != Label::SharedGpu || record.device == DeviceKind::Cuda;
            let labels = self.labels.iter().copied().filter(applies);
            Share {
                leader: group.map_or(rank, |group| group.broadcast(Some(rank))),
                own_median: median(samples),
                seconds: summarise(&group.map_or_else(|| samples.clone(), |group| group.max_each(samples))),
                telemetry: timing.telemetry(),
                draws: timing.draws(self.device.info().uuid.as_ref()),
                verdict,
                labels: labels.chain(cache_resident.then_some(Label::CacheResident)).collect(),
                extra,
            }
        });
        let shares = self.world.all.gather(&share)?.into_iter().enumerate();
        let shares: Vec<(usize, Share<Extra>)> =
            shares.filter_map(|(rank, share)| Some((rank, share?))).collect();
        let (record, leader) = reduce(record, &shares)?;
        let record = Record { resolved, rank_count: together.unwrap_or(shares.len()), ..record };
        let typical = shares.into_iter().filter(|(_, share)| share.leader == leader);
        Some((record, typical.map(|(rank, share)| (rank, share.extra)).collect()))
    }
}

/// The power of all distinct counters of each kind, divided among the ranks.
fn energy<Extra>(shares: &[(usize, Share<Extra>)], seconds: f64) -> Vec<Energy> {
    let distinct = shares.iter().flat_map(|(_, share)| &share.draws).unique_by(|draw| &draw.counter);
    let by_meter = distinct
        .map(|draw| (draw.meter, draw.watts))
        .into_group_map()
        .into_iter()
        .sorted_by_key(|(meter, _)| *meter);
    let of_meter = |(meter, each): (_, Vec<f64>)| {
        let watts = each.iter().sum::<f64>() / shares.len() as f64;
        Energy { meter, counters: each.len(), watts, joules: watts * seconds }
    };
    by_meter.map(of_meter).collect()
}

/// The record, and the leader of the median group.
fn reduce<Extra>(record: Record, shares: &[(usize, Share<Extra>)]) -> Option<(Record, usize)> {
    let groups: Vec<&Share<Extra>> = (shares.iter())
        .filter_map(|(rank, share)| (share.leader == *rank).then_some(share))
        .sorted_by(|a, b| a.seconds.median.total_cmp(&b.seconds.median))
        .collect();
    let (slowest, typical) = (groups.last()?, groups[(groups.len() - 1) / 2]);
    let ranks_where = |keep: &dyn Fn(&Share<Extra>) -> bool| {
        shares.iter().filter(|(_, share)| keep(share)).map(|(rank, _)| *rank).collect::<Vec<_>>()
    };
    let verdict = shares.iter().map(|(_, share)| share.verdict.clone()).reduce(Verdict::worse)?;
    let failed_ranks = ranks_where(&|share| !share.verdict.passed());
    let record = Record {
        members: ranks_where(&|_| true).into_iter().collect(),
        status: if failed_ranks.is_empty() { Status::Passed } else { Status::Failed },
        reason: (!failed_ranks.is_empty()).then(|| verdict.reason()),
        labels: shares.iter().flat_map(|(_, share)| &share.labels).chain(&record.labels).copied().collect(),
        check: Some(Check {
            error: verdict.error,
            limit: verdict.limit,
            coverage: verdict.coverage,
            failed_ranks,
        }),
        seconds: Some(typical.seconds),
        telemetry: typical.telemetry.clone(),
        energy: energy(shares, typical.seconds.median),
        worst: (groups.len() > 1).then(|| Worst {
            members: ranks_where(&|share| share.leader == slowest.leader).into_iter().collect(),
            seconds: slowest.seconds.median,
        }),
        per_rank: PerRank {
            seconds: shares.iter().map(|(_, share)| share.own_median).collect(),
            telemetry: shares
                .iter()
                .map(|(_, share)| share.telemetry.clone())
                .collect::<Option<_>>()
                .unwrap_or_default(),
        },
        ..record
    };
    Some((record, typical.leader))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        report::Params,
        terms::{BenchmarkName, Meter},
    };

    #[test]
    fn the_median_group_is_reported_with_the_worst_beside_it() {
        let share = |rank: usize, seconds: f64, error: f64| {
            let verdict = Verdict::new(error, 0.01, "Y".into());
            let seconds = summarise(&[seconds]);
            (
                rank,
                Share {
                    leader: rank / 2 * 2,
                    own_median: rank as f64,
                    seconds,
                    verdict,
                    telemetry: None,
                    draws: vec![Draw {
                        meter: Meter::RaplPackage,
                        counter: format!("socket {}", rank / 3),
                        watts: 120.0,
                    }],
                    labels: [].into(),
                    extra: (),
                },
            )
        };
        let shares = [
            share(0, 9.0, 0.0),
            share(1, 9.0, 0.0),
            share(2, 1.0, 0.0),
            share(3, 1.0, 0.5),
            share(4, 2.0, 0.0),
            share(5, 2.0, 0.0),
        ];
        let record =
            reduce(Record::planned(BenchmarkName::Tp, DeviceKind::Cpu, "x", Params::default()), &shares)
                .unwrap()
                .0;
        assert_eq!(record.seconds.unwrap().median, 2.0);
        assert_eq!(record.worst, Some(Worst { members: "0-1".parse().unwrap(), seconds: 9.0 }));
        // Six ranks read two counters.
        assert_eq!(
            record.energy,
            [Energy { meter: Meter::RaplPackage, counters: 2, watts: 40.0, joules: 80.0 }]
        );
        assert_eq!(record.per_rank.seconds, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        assert_eq!((record.status, record.check.unwrap().failed_ranks), (Status::Failed, vec![3]));
    }
}
