//! The headline figures, and a section for each benchmark. A new benchmark gets its table from its `Definition`.

use std::collections::HashSet;

use anyhow::Result;
use itertools::Itertools;
use maud::{Markup, html};

use super::{
    burn, ladder,
    parts::{Figure, Section, bar, figures},
    sweeps,
};
use crate::{
    render::{
        chart::{Hue, css},
        roofline::Roofline,
        table::{html_table, left},
        text::{self, overview, plural},
    },
    report::{BenchmarkName, Label, Record, Report, Status},
    types::units::{percent, ratio},
};

/// A longer table is behind a click.
const OPEN_ROWS: usize = 16;

fn heading(benchmark: BenchmarkName) -> String {
    let heading = match benchmark {
        BenchmarkName::Gemm => "GEMM",
        BenchmarkName::Stream => "Memory",
        BenchmarkName::Copy => "Copies",
        BenchmarkName::P2p => "Point to point",
        BenchmarkName::Collective => "Collectives",
        BenchmarkName::Tp => "Layer",
        BenchmarkName::Burn => "Burn-in",
        BenchmarkName::Memtest => "Memory test",
        _ => &benchmark.to_string(),
    };
    heading[..1].to_uppercase() + &heading[1..]
}

/// A tile for each line of the text summary. A wrong result has no speed, and a plan has its layouts instead.
pub fn headlines(report: &Report) -> Section {
    let records = if report.plan.is_some() { Vec::new() } else { overview::headlines(report) };
    let records = records
        .into_iter()
        .filter(|record| record.benchmark() != BenchmarkName::Roofline || record.status == Status::Failed)
        .collect_vec();
    let common = text::common_labels(report);
    let tile = |record: &Record| {
        let is_wrong = record.status == Status::Failed;
        let share = record.metrics.share_of_peak.filter(|_| !is_wrong);
        let against_cublas = record.metrics.ratio_to_cublas.filter(|_| !is_wrong);
        let labels = record.labels.iter().filter(|label| !common.contains(label)).map(ToString::to_string);
        let notes = (share.map(|share| format!("{} of peak", percent(share))).into_iter())
            .chain(against_cublas.map(|value| format!("{}× cuBLAS", ratio(value))))
            .chain(labels);
        html! {
            div.faulty[is_wrong] title=(record.name) {
                (record.benchmark()) " on " (record.device)
                b { @if is_wrong { "WRONG" } @else { (overview::result(record).unwrap_or_default()) } }
                small { (overview::describe(record)) }
                @if let Some(share) = share { (bar(share, &css(Hue::of(record).colour()))) }
                small { (notes.collect_vec().join(" · ")) }
            }
        }
    };
    Section::new(
        "Results",
        html! { @if !records.is_empty() { div.tiles { @for record in records { (tile(record)) } } } },
    )
}

/// The layer's section also has the results of `scale` that are in no chart of scaling, and repeat no other.
fn records_of(report: &Report, benchmark: BenchmarkName) -> Vec<&Record> {
    let several = report.scaling.iter().filter(|series| series.points.len() > 1);
    let drawn: HashSet<&String> =
        several.flat_map(|series| &series.points).map(|point| &point.case).collect();
    let mut records = report.measured(benchmark);
    match benchmark {
        BenchmarkName::Scale => records.clear(),
        BenchmarkName::Tp => {
            for record in report.measured(BenchmarkName::Scale) {
                if !drawn.contains(&record.name)
                    && records.iter().all(|known| known.seconds != record.seconds)
                {
                    records.push(record);
                }
            }
        }
        _ => {}
    }
    records
}

pub fn sections(report: &Report) -> Result<Vec<Section>> {
    let common = text::common_labels(report);
    let section = |&benchmark: &BenchmarkName| {
        if benchmark == BenchmarkName::Roofline {
            return Ok(Section::new(heading(benchmark), roofline(report)?));
        }
        let records = records_of(report, benchmark);
        let right = records.iter().copied().filter(|record| record.status != Status::Failed).collect_vec();
        let mut charts = ladder::figures(&right)?;
        charts.extend(sweeps::figures(&right)?);
        charts.extend(burn::figures(report, &records)?);
        let is_open = right.len() < records.len() || (charts.is_empty() && records.len() <= OPEN_ROWS);
        let body = html! {
            (figures(&charts))
            @if is_open { (tables(&records, &common)) }
            @else {
                details { summary { "Table of " (plural(records.len(), "case")) } (tables(&records, &common)) }
            }
        };
        Ok(Section::new(heading(benchmark), body))
    };
    BenchmarkName::ALL.iter().map(section).collect()
}

/// The text's tables, with a bar for each rate where several can be compared.
fn tables(records: &[&Record], common: &[Label]) -> Markup {
    let title = |record: &Record| record.case.definition().table_title();
    let table = |records: &[&Record]| {
        let rate =
            |record: &Record| overview::quoted_rate(record).filter(|_| record.status != Status::Failed);
        let rates = records.iter().filter_map(|record| rate(record)).collect_vec();
        let fastest = rates.iter().copied().fold(0.0, f64::max);
        let is_comparable = rates.len() > 1
            && records.iter().map(|record| record.metrics.flops_per_second.is_some()).all_equal();
        let bars = left("", move |record: &Record| rate(record).filter(|_| is_comparable)).drawn(move |record| {
            html! { @if let Some(rate) = rate(record) { (bar(rate / fastest, &css(Hue::of(record).colour()))) } }
        });
        let mut columns = text::case_columns(records[0]);
        columns.push(bars);
        columns.extend(text::kernel_columns());
        columns.extend(text::result_columns(common));
        html! {
            @if let Some(title) = title(records[0]) { p.note { (title) } }
            (html_table(records, columns))
        }
    };
    html! { @for records in Record::grouped(records.iter().copied(), title) { (table(&records)) } }
}

fn roofline(report: &Report) -> Result<Markup> {
    let Some(roofline) = Roofline::of(report) else { return Ok(html! {}) };
    let figure = Figure::of_chart(roofline.title.clone(), roofline.chart())?.wide();
    let roofs = text::roofline::roof_rows(&report.roofs);
    let kernels = text::roofline::kernel_rows(report);
    Ok(html! {
        (figures(&[figure]))
        @if !kernels.is_empty() {
            details open[report.ranks.is_empty()] {
                summary { "Table of " (plural(kernels.len(), "kernel")) }
                (html_table(&roofs.iter().collect_vec(), text::roofline::roof_columns()))
                (html_table(&kernels.iter().collect_vec(), text::roofline::kernel_columns()))
            }
        }
    })
}
