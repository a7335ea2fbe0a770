//! Speed-up and efficiency from the results of one layer on groups of several sizes.

use super::{advice, limit::limit, pop};
use crate::{
    report::{DeviceInfo, Point, Rank, Record, Series, Status, case::LayerCase},
    types::{DeviceKind, ScalingMode},
};

/// What the results of one series have in common.
fn common_layer(record: &Record) -> Option<LayerCase> {
    let case: &LayerCase = record.case.of()?;
    case.mode.map(|_| LayerCase { mode: None, emulate_ranks: None, ..case.in_series(record.rank_count) })
}

fn mode(record: &Record) -> Option<ScalingMode> {
    record.case.of::<LayerCase>()?.mode
}

/// A series for each layer and mode. Only results that passed, or were predicted, are points.
pub fn series(ranks: &[Rank], results: &[Record]) -> Vec<Series> {
    let memory = ranks.iter().filter_map(|rank| rank.device.memory_bytes).min();
    let device = ranks.first().map(|rank| &rank.device);
    let usable = results.iter().filter(|record| matches!(record.status, Status::Passed | Status::Predicted));
    let groups = Record::grouped(usable, |record| (mode(record), common_layer(record), record.device));
    let series = groups.into_iter().filter_map(|mut records| {
        records.sort_by_key(|record| record.rank_count);
        let base = records[0];
        let mode = mode(base)?;
        let points: Vec<Point> =
            records.iter().map(|record| point(mode, base, record, device, memory)).collect::<Option<_>>()?;
        let layer = common_layer(base)?;
        let series = Series {
            mode,
            device: base.device,
            layer,
            base_rank_count: base.rank_count,
            pays_up_to: advice::pays_up_to(&points),
            advice: None,
            points,
        };
        Some(if series.has_unequal_cores() { without_advice(series) } else { series })
    });
    series.collect()
}

fn without_advice(mut series: Series) -> Series {
    series.pays_up_to = None;
    series.points.iter_mut().for_each(|point| point.limit = None);
    series
}

fn point(
    mode: ScalingMode,
    base: &Record,
    record: &Record,
    device: Option<&DeviceInfo>,
    memory: Option<usize>,
) -> Option<Point> {
    let growth = record.rank_count as f64 / base.rank_count as f64;
    let case: &LayerCase = record.case.of()?;
    let replicas = case.tp.map(|_| case.replicas(record.rank_count));
    let work = match (mode, replicas) {
        (ScalingMode::Strong, _) => 1.0,
        (ScalingMode::Weak, None) => growth,
        (ScalingMode::Weak, Some(replicas)) => replicas as f64 / case.replicas(base.rank_count) as f64,
    };
    let speedup = record.per_second(work * base.seconds?.median)?;
    let predicted = record.seconds.filter(|_| record.status == Status::Predicted);
    Some(Point {
        rank_count: record.rank_count,
        replicas,
        cores_per_rank: record.resolved.threads.filter(|_| record.device == DeviceKind::Cpu),
        case: record.name.clone(),
        seconds: record.seconds?.median,
        low_seconds: predicted.map(|seconds| seconds.min),
        high_seconds: predicted.map(|seconds| seconds.p95),
        speedup,
        efficiency: speedup / growth,
        communication_to_compute: record.metrics.communication_to_compute,
        tokens_per_second: record.metrics.tokens_per_second,
        exposed_communication_seconds: record.metrics.exposed_communication_seconds,
        exposed_tensor_parallel_seconds: record.metrics.exposed_tensor_parallel_seconds,
        exposed_data_parallel_seconds: record.metrics.exposed_data_parallel_seconds,
        gradient_bus_bytes_per_second: record.metrics.gradient_bus_bytes_per_second,
        pop: record
            .pop
            .clone()
            .zip(base.pop.as_ref())
            .map(|(own, base)| pop::scaled(*own, base, work / growth)),
        limit: limit(record, base, work / growth, device),
        fit: advice::fit(case, record.rank_count.max(1), memory)
            .filter(|_| mode == ScalingMode::Strong && case.tp.is_none()),
        labels: record.labels.iter().copied().collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Report,
        report::{Case, case::Scope, summarise},
    };

    fn result(mode: ScalingMode, rank_count: usize, ffn: usize, seconds: f64) -> Record {
        let case = LayerCase { mode: Some(mode), ffn, ..Report::fixture().scaling[0].layer };
        let planned = Record::planned(Case::Scale(case), Scope::on(DeviceKind::Cpu));
        Record { rank_count, status: Status::Passed, seconds: Some(summarise(&[seconds])), ..planned }
    }

    fn figures(series: &Series) -> Vec<(usize, f64, f64)> {
        series.points.iter().map(|point| (point.rank_count, point.speedup, point.efficiency)).collect()
    }

    #[test]
    fn strong_and_weak_series_have_their_own_formulas() {
        use ScalingMode::*;
        let all = series(
            &[],
            &[
                result(Strong, 4, 64, 4.0),
                result(Strong, 1, 64, 8.0),
                result(Weak, 1, 64, 8.0),
                result(Weak, 4, 256, 10.0),
            ],
        );
        assert_eq!(figures(&all[0]), [(1, 1.0, 1.0), (4, 2.0, 0.5)]);
        assert_eq!(figures(&all[1]), [(1, 1.0, 1.0), (4, 3.2, 0.8)]);
    }

    #[test]
    fn a_width_that_did_not_pass_moves_the_base() {
        let at = |ranks, seconds| result(ScalingMode::Strong, ranks, 64, seconds);
        let all = series(&[], &[at(1, 1.0).skipped("no room".to_owned()), at(2, 6.0), at(8, 2.0)]);
        assert_eq!(all[0].base_rank_count, 2);
        assert_eq!(figures(&all[0]), [(2, 1.0, 1.0), (8, 3.0, 0.75)]);
    }

    #[test]
    fn scaling_pays_while_half_of_each_rank_is_of_use() {
        let at = |ranks, seconds| result(ScalingMode::Strong, ranks, 64, seconds);
        assert_eq!(series(&[], &[at(1, 8.0), at(4, 3.0), at(16, 2.0)])[0].pays_up_to, Some(4));
        assert_eq!(series(&[], &[at(1, 8.0)])[0].pays_up_to, None);
    }
}
