//! A line per benchmark.

use std::cmp::Reverse;

use itertools::Itertools;

use super::result_columns;
use crate::{
    render::table::{left, right, table},
    report::{
        BenchmarkName, Label, Record, Report, Status,
        case::{CollectiveCase, HeadlineKind},
    },
    types::{DeviceKind, units::seconds},
};

/// What the results that compete for one line have in common: the benchmark, the device, and the kind of link or regime.
pub fn kind(record: &Record) -> (BenchmarkName, DeviceKind, HeadlineKind) {
    (record.benchmark(), record.device, record.case.definition().headline().kind)
}

/// For each [`kind`]: a wrong result, or else the best of the customary ones.
pub fn headlines(report: &Report) -> Vec<&Record> {
    let headline = |record: &Record| record.case.definition().headline();
    // The suite's other scaling series repeat its `tp` case.
    let is_quoted = |record: &Record| {
        record.benchmark() != BenchmarkName::Scale || headline(record).kind == HeadlineKind::Block
    };
    let measured = report.results.iter().filter(|record| record.seconds.is_some() && is_quoted(record));
    let kinds = Record::grouped(measured, kind);
    let merit = |record: &Record| {
        // A latency is quoted at its smallest size.
        let smallness = quoted_rate(record).is_none().then(|| Reverse(record.swept_bytes()));
        let speed = quoted_rate(record).or_else(|| record.per_second(1.0));
        (record.status == Status::Failed, headline(record).customary, record.rank_count, smallness, speed)
    };
    let best = |records: Vec<_>| records.into_iter().reduce(|a, b| if merit(b) > merit(a) { b } else { a });
    kinds.into_iter().filter_map(best).sorted_by_key(|record| record.benchmark()).collect()
}

/// What tells a case from its benchmark's others, in a few words.
pub fn describe(record: &Record) -> String {
    record.case.definition().summary(record.scope()).join(" ")
}

/// A case's rate, unless it is quoted by its time.
pub fn quoted_rate(record: &Record) -> Option<f64> {
    record.rate().filter(|_| !record.case.of().is_some_and(CollectiveCase::is_latency))
}

/// A case's rate, or else its time.
pub fn result(record: &Record) -> Option<String> {
    quoted_rate(record)
        .map(|rate| record.format_rate(rate))
        .or(record.seconds.map(|time| seconds(time.median)))
}

pub fn render(report: &Report, common: &[Label]) -> String {
    let mut columns = vec![
        left("benchmark", |r: &Record| Some(r.benchmark())),
        left("on", |r: &Record| Some(r.device)),
        left("case", |r: &Record| Some(describe(r))),
        right("result", result),
        right("/cuBLAS", |r: &Record| r.metrics.ratio_to_cublas_text()),
    ];
    columns.extend(result_columns(common));
    table(&headlines(report), columns)
}
