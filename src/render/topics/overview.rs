//! One result per benchmark: a table in text, and tiles on a page.

use std::cmp::Reverse;

use itertools::Itertools;
use maud::html;

use super::cases::with_result_columns;
use crate::{
    render::{
        block::{Block, Headline, Table, Topic},
        chart::{Hue, bar},
        words::{common_labels, describe, other_labels, quoted_rate},
    },
    report::{BenchmarkName, Kind, Record, Report, Status, case::HeadlineKind},
    types::{
        DeviceKind,
        units::{percent, ratio, seconds},
    },
};

/// What the results that compete for one line have in common: the benchmark, the device, and the kind of link or regime.
pub fn kind(record: &Record) -> (BenchmarkName, DeviceKind, HeadlineKind) {
    (record.benchmark(), record.device, record.case.definition().headline().kind)
}

/// Whether it is a case that people usually quote.
pub fn is_customary(record: &Record) -> bool {
    record.case.definition().headline().customary
}

/// For each [`kind`]: a wrong result, or else the best of the customary ones.
pub fn chosen(report: &Report) -> Vec<&Record> {
    // The suite's other scaling series repeat its `tp` case.
    let is_quoted =
        |record: &Record| record.benchmark() != BenchmarkName::Scale || kind(record).2 == HeadlineKind::Block;
    let measured = report.results.iter().filter(|record| record.seconds.is_some() && is_quoted(record));
    let kinds = Record::grouped(measured, kind);
    let merit = |record: &Record| {
        // A latency is quoted at its smallest size.
        let smallness = quoted_rate(record).is_none().then(|| Reverse(record.swept_bytes()));
        let speed = quoted_rate(record).or_else(|| record.per_second(1.0));
        (record.status == Status::Failed, is_customary(record), record.rank_count, smallness, speed)
    };
    let best = |records: Vec<_>| records.into_iter().reduce(|a, b| if merit(b) > merit(a) { b } else { a });
    kinds.into_iter().filter_map(best).sorted_by_key(|record| record.benchmark()).collect()
}

/// A case's rate, or else its time.
fn result(record: &Record) -> Option<String> {
    let rate = quoted_rate(record).map(|rate| record.format_rate(rate));
    rate.or(record.seconds.map(|time| seconds(time.median)))
}

pub fn table(report: &Report) -> Topic {
    let table = Table::of(chosen(report))
        .left("benchmark", |record| Some(record.benchmark()))
        .left("on", |record| Some(record.device))
        .left("case", |record| Some(describe(record)))
        .right("result", result)
        .right("/cuBLAS", |record| record.metrics.ratio_to_cublas_text())
        .right("/BLAS", |record| record.metrics.ratio_to_blas_text());
    Topic::new("Results", [with_result_columns(table, &common_labels(report)).block()])
}

/// A rate beside the device's peak and the libraries' rates.
pub fn comparisons(Record { metrics, .. }: &Record) -> Vec<String> {
    let of_peak = metrics.share_of_peak.map(|share| format!("{} of peak", percent(share)));
    let of_cublas = metrics.ratio_to_cublas.map(|value| format!("{}× cuBLAS", ratio(value)));
    let of_blas = metrics.ratio_to_blas.map(|value| format!("{}× BLAS", ratio(value)));
    [of_peak, of_cublas, of_blas].into_iter().flatten().collect()
}

/// A wrong result shows no speed. The roofline has its chart instead of a tile, and a lone tile would repeat the headline.
pub fn tiles(report: &Report, headline: &Headline) -> Topic {
    let mut records = chosen(report);
    records.retain(|record| record.benchmark() != BenchmarkName::Roofline || record.status == Status::Failed);
    let is_quoted =
        |record| headline.source.as_ref().is_some_and(|source| source.starts_with(&describe(record)));
    if matches!(records[..], [only] if is_quoted(only) || report.kind == Kind::Prediction) {
        records.clear();
    }
    let common = common_labels(report);
    let tile = |record: &Record| {
        let is_wrong = record.status == Status::Failed;
        let share = record.metrics.share_of_peak.filter(|_| !is_wrong);
        let mut notes = if is_wrong { Vec::new() } else { comparisons(record) };
        notes.extend(other_labels(&record.labels, &common));
        html! {
            div.faulty[is_wrong] title=(record.name) {
                (record.benchmark()) " on " (record.device)
                b { @if is_wrong { "WRONG" } @else { (result(record).unwrap_or_default()) } }
                small { (describe(record)) }
                @if let Some(share) = share { (bar(share, Hue::of(record).colour())) }
                small { (notes.join(" · ")) }
            }
        }
    };
    let tiles = html! { @if !records.is_empty() { div.tiles { @for record in records { (tile(record)) } } } };
    Topic::new("Results", [Block::Drawing(tiles)])
}
