//! Where a layer's step spent its time: a table of its operations, then its POP trees.

use itertools::Itertools;

use crate::{
    render::table::{Column, left, right, table},
    report::{Efficiencies, Interval, Pop, Record, Report, case::LayerCase},
    types::{
        Phase,
        units::{byte_rate, flop_rate, percent, seconds},
    },
};

/// A sweep explains only its first few layers.
const MOST_STEPS: usize = 4;

/// All launches of one operation of a step.
pub struct OperationRow {
    pub name: String,
    pub phase: Phase,
    pub seconds: f64,
    /// Of the step. With overlap the shares add up to more than 1.
    share: f64,
    rate: Option<String>,
}

/// The steps of the fastest result of each layer and width.
pub fn sections(report: &Report, records: &[&Record]) -> Vec<String> {
    let layer_of = |record: &Record| (record.case.of().map(LayerCase::title), record.rank_count);
    let time = |record: &Record| record.seconds.map_or(f64::INFINITY, |seconds| seconds.median);
    let timed = records.iter().copied().filter(|record| !record.timeline.is_empty());
    let alike = Record::grouped(timed, layer_of).into_iter();
    let fastest = alike.filter_map(|records| records.into_iter().min_by(|a, b| time(a).total_cmp(&time(b))));
    let section = |record: &Record| {
        let operations = table(&operations(report, record).iter().collect_vec(), columns());
        format!(
            "step of {}\n{operations}{}",
            record.name,
            record.pop.as_deref().map(trees).unwrap_or_default()
        )
    };
    fastest.take(MOST_STEPS).map(section).collect()
}

/// The operations of the first timeline, in the order in which they are enqueued.
pub fn operations(report: &Report, record: &Record) -> Vec<OperationRow> {
    let Some(timeline) = record.timeline.first() else { return Vec::new() };
    let intervals = &timeline.overlapped;
    let step = intervals.iter().map(|interval| interval.end).fold(0.0, f64::max);
    let hardware = report.ranks.get(timeline.rank).zip(record.case.of::<LayerCase>());
    let row = |first: &Interval| {
        let launches =
            || intervals.iter().filter(|other| other.name == first.name && other.phase == first.phase);
        let seconds = Interval::busy(launches());
        let rate = |amount: fn(&Interval) -> Option<f64>| {
            launches().map(amount).sum::<Option<f64>>().filter(|_| seconds > 0.0).map(|total| total / seconds)
        };
        let is_memory_bound =
            hardware.is_some_and(|(rank, case)| first.is_memory_bound(&rank.device, case.dtype));
        let arithmetic = rate(|launch| launch.flops).filter(|_| !is_memory_bound).map(flop_rate);
        OperationRow {
            name: first.name.clone(),
            phase: first.phase,
            seconds,
            share: if step > 0.0 { seconds / step } else { 0.0 },
            rate: arithmetic.or_else(|| rate(|launch| launch.bytes).map(byte_rate)),
        }
    };
    intervals.iter().unique_by(|interval| (&interval.name, interval.phase)).map(row).collect()
}

pub fn columns() -> Vec<Column<'static, OperationRow>> {
    vec![
        left("pass", |row: &OperationRow| Some(row.phase)),
        left("operation", |row: &OperationRow| Some(row.name.clone())),
        right("time", |row: &OperationRow| Some(seconds(row.seconds))),
        right("share", |row: &OperationRow| Some(format!("{:.1}%", 100.0 * row.share))),
        right("rate", |row: &OperationRow| row.rate.clone()),
    ]
}

/// Each tree as a product of its factors.
fn trees(Pop { host, device }: &Pop) -> String {
    let factors = |common: &Efficiencies| {
        format!(
            "load balance {} x communication {}",
            percent(common.load_balance),
            percent(common.communication)
        )
    };
    let of_device = device.as_ref().map(|own| {
        format!(
            "POP device: parallel efficiency {} = {} x orchestration {}\n",
            percent(own.common.parallel),
            factors(&own.common),
            percent(own.orchestration)
        )
    });
    // A host that only launches kernels has an offload efficiency near 0, which as a factor would hide the others.
    let of_host = match host.offload {
        None => format!("parallel efficiency {} = {}", percent(host.common.parallel), factors(&host.common)),
        Some(offload) => format!(
            "MPI parallel efficiency {} = {}; offload {}",
            percent(host.common.load_balance * host.common.communication),
            factors(&host.common),
            percent(offload)
        ),
    };
    format!("{}POP host: {of_host}\n", of_device.unwrap_or_default())
}
