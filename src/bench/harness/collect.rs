//! Reducing every rank's samples and checks to one record on rank 0.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Session;
use crate::{
    bench::harness::{
        check::Checked,
        measure::{Draw, Timing},
    },
    cluster::world::Group,
    report::{
        Check, Energy, Label, PerRank, Record, Resolved, Seconds, Spread, Status, Telemetry, Worst, summarise,
    },
    types::DeviceKind,
};

/// What one rank found.
pub struct Measured<'a, Extra = ()> {
    /// The ranks that it worked with, if it did not work alone.
    pub group: Option<&'a Group>,
    pub timing: Timing,
    pub checked: Checked,
    pub resolved: Resolved,
    pub cache_resident: bool,
    /// Whatever else the benchmark wants on rank 0.
    pub extra: Extra,
}

impl Measured<'_> {
    /// What a rank found by itself, with no kernel or library to choose.
    pub fn alone(timing: Timing, checked: Checked, cache_resident: bool) -> Self {
        Self { group: None, timing, checked, resolved: Resolved::default(), cache_resident, extra: () }
    }
}

/// A completed record, on rank 0.
pub struct Collected<Extra> {
    pub record: Record,
    /// The ranks of the median group, each with its `extra`.
    pub median_group: BTreeMap<usize, Extra>,
}

/// What one rank sends to rank 0.
#[derive(Serialize, Deserialize)]
struct RankResult<Extra> {
    rank: usize,
    /// The first rank of its group.
    leader: usize,
    /// Of its own samples.
    own: Spread,
    /// Of the group's slowest rank in each sample.
    seconds: Seconds,
    telemetry: Option<Telemetry>,
    draws: Vec<Draw>,
    checked: Checked,
    labels: BTreeSet<Label>,
    extra: Extra,
}

impl Session<'_> {
    /// Completes `record` on rank 0 with its times, its check and its rate.
    ///
    /// All ranks must call it; those that sat the case out pass `None`.
    pub fn collect<Extra: Serialize + DeserializeOwned>(
        &self,
        record: Record,
        measured: Option<Measured<Extra>>,
    ) -> Option<Collected<Extra>> {
        let rank = self.world.all.rank();
        let resolved = measured.as_ref().map(|measured| measured.resolved.clone()).unwrap_or_default();
        let together = measured.as_ref().and_then(|measured| measured.group).map(Group::size);
        let result = measured.map(|measured| {
            let Measured { group, timing, checked, cache_resident, extra, .. } = measured;
            let samples = &timing.samples;
            let applies = |label: &Label| *label != Label::SharedGpu || record.device == DeviceKind::Cuda;
            let labels = self.labels.iter().copied().filter(applies);
            RankResult {
                rank,
                leader: group.map_or(rank, |group| group.broadcast(Some(rank))),
                own: summarise(samples).into(),
                seconds: summarise(&group.map_or_else(|| samples.clone(), |group| group.max_each(samples))),
                telemetry: timing.telemetry(),
                draws: timing.draws(self.device().info().uuid.as_ref()),
                checked,
                labels: labels.chain(cache_resident.then_some(Label::CacheResident)).collect(),
                extra,
            }
        });
        let results: Vec<RankResult<Extra>> = self.world.all.gather(&result)?.into_iter().flatten().collect();
        let (record, leader) = reduce(record, &results)?;
        let mut record = Record { resolved, rank_count: together.unwrap_or(results.len()), ..record };
        record.set_rate(self.processor(record.device).info());
        let median_group = results.into_iter().filter(|result| result.leader == leader);
        Some(Collected {
            record,
            median_group: median_group.map(|result| (result.rank, result.extra)).collect(),
        })
    }
}

/// The power of all distinct counters of each kind, divided among the ranks.
fn energy<Extra>(results: &[RankResult<Extra>], seconds: f64) -> Vec<Energy> {
    let distinct = results.iter().flat_map(|result| &result.draws).unique_by(|draw| &draw.counter);
    let by_meter = distinct.map(|draw| (draw.meter, draw.watts)).into_group_map();
    let of_meter = |(meter, each): (_, Vec<f64>)| {
        let watts = each.iter().sum::<f64>() / results.len() as f64;
        Energy { meter, counters: each.len(), watts, joules: watts * seconds }
    };
    by_meter.into_iter().map(of_meter).sorted_by_key(|energy| energy.meter).collect()
}

/// The record, and the leader of the median group.
fn reduce<Extra>(record: Record, results: &[RankResult<Extra>]) -> Option<(Record, usize)> {
    let groups: Vec<&RankResult<Extra>> = results
        .iter()
        .filter(|result| result.leader == result.rank)
        .sorted_by(|a, b| a.seconds.median.total_cmp(&b.seconds.median))
        .collect();
    let slowest = groups.last()?;
    let typical = groups[(groups.len() - 1) / 2];
    let ranks_where = |keep: &dyn Fn(&RankResult<Extra>) -> bool| {
        results.iter().filter(|result| keep(result)).map(|result| result.rank).collect::<Vec<_>>()
    };
    let checked = results.iter().map(|result| result.checked.clone()).reduce(Checked::worse)?;
    let failed_ranks = ranks_where(&|result| !result.checked.passed());
    let telemetry: Option<_> = results.iter().map(|result| result.telemetry.clone()).collect();
    let record = Record {
        members: results.iter().map(|result| result.rank).collect(),
        status: if failed_ranks.is_empty() { Status::Passed } else { Status::Failed },
        reason: (!failed_ranks.is_empty()).then(|| checked.reason()),
        labels: results.iter().flat_map(|result| &result.labels).chain(&record.labels).copied().collect(),
        check: Some(Check {
            error: checked.error,
            limit: checked.limit,
            coverage: checked.coverage,
            failed_ranks,
        }),
        seconds: Some(typical.seconds),
        telemetry: typical.telemetry.clone(),
        energy: energy(results, typical.seconds.median),
        worst: (groups.len() > 1).then(|| Worst {
            members: ranks_where(&|result| result.leader == slowest.leader).into_iter().collect(),
            seconds: slowest.seconds.median,
        }),
        per_rank: PerRank {
            seconds: results.iter().map(|result| result.own.median).collect(),
            min: results.iter().map(|result| result.own.min).collect(),
            p95: results.iter().map(|result| result.own.p95).collect(),
            telemetry: telemetry.unwrap_or_default(),
        },
        ..record
    };
    Some((record, typical.leader))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Report, types::Meter};

    #[test]
    fn the_median_group_is_reported_with_the_worst_beside_it() {
        let result = |rank: usize, seconds: f64, error: f64| {
            let checked = Checked::new(error, 0.01, "Y".into());
            let seconds = summarise(&[seconds]);
            RankResult {
                rank,
                leader: rank / 2 * 2,
                own: Spread { min: rank as f64, median: rank as f64, p95: rank as f64 },
                seconds,
                checked,
                telemetry: None,
                draws: vec![Draw {
                    meter: Meter::RaplPackage,
                    counter: format!("socket {}", rank / 3),
                    watts: 120.0,
                }],
                labels: [].into(),
                extra: (),
            }
        };
        let results = [
            result(0, 9.0, 0.0),
            result(1, 9.0, 0.0),
            result(2, 1.0, 0.0),
            result(3, 1.0, 0.5),
            result(4, 2.0, 0.0),
            result(5, 2.0, 0.0),
        ];
        let record = reduce(Report::fixture().results.swap_remove(0), &results).unwrap().0;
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
