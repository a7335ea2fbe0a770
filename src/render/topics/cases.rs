//! A topic for each benchmark, with a row for every case. A new benchmark gets its table from its `Definition`.

use std::collections::HashSet;

use itertools::Itertools;
use maud::html;

use super::{ladder, links, roofline, scaling, step, sweeps};
use crate::{
    render::{
        View,
        block::{Block, Table, Topic},
        chart::{Hue, bar},
        words::{common_labels, other_labels, plural, quoted_rate},
    },
    report::{BenchmarkName, Label, Record, Report, Status, case::StreamCase, some_ranks},
    types::{
        Concurrency,
        units::{digits, percent, signed_percent},
    },
};

/// On a page, a longer table is behind a click.
const OPEN_ROWS: usize = 16;
/// The most ranks in STREAM's locality matrix.
const MOST_RANKS: usize = 8;

pub fn heading(benchmark: BenchmarkName) -> String {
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

pub fn topic(report: &Report, benchmark: BenchmarkName, view: View) -> Topic {
    let records = report.measured(benchmark);
    let mut blocks = match benchmark {
        BenchmarkName::Scale => return scaling::topic(report, view, 1),
        BenchmarkName::Roofline => roofline::blocks(report, view),
        BenchmarkName::Tp if view == View::Html => with_charts(report, &layers(report)),
        _ if view == View::Html => with_charts(report, &records),
        _ => tables(report, &records, view),
    };
    // A page has the links and the steps as topics of their own.
    match benchmark {
        BenchmarkName::Stream => blocks.extend(locality(report)),
        BenchmarkName::P2p if view != View::Html => blocks.extend(links::tables(report)),
        BenchmarkName::Tp if view != View::Html => blocks.extend(step::fastest(report, &records, view)),
        _ => {}
    }
    Topic::new(heading(benchmark), blocks)
}

/// The results of `tp`, and those of `scale` that are in no chart of scaling and repeat no other.
fn layers(report: &Report) -> Vec<&Record> {
    let several = report.scaling.iter().filter(|series| series.points.len() > 1);
    let drawn: HashSet<&String> =
        several.flat_map(|series| &series.points).map(|point| &point.case).collect();
    let mut records = report.measured(BenchmarkName::Tp);
    for record in report.measured(BenchmarkName::Scale) {
        if !drawn.contains(&record.name) && records.iter().all(|known| known.seconds != record.seconds) {
            records.push(record);
        }
    }
    records
}

/// The tables are behind a click if they are long or have charts, unless a result is wrong.
fn with_charts(report: &Report, records: &[&Record]) -> Vec<Block> {
    let right = records.iter().copied().filter(|record| record.status != Status::Failed).collect_vec();
    let mut charts = ladder::figures(&right);
    charts.extend(sweeps::over_size(&right));
    charts.extend(sweeps::over_time(report, records));
    let is_open = right.len() < records.len() || (charts.is_empty() && records.len() <= OPEN_ROWS);
    let tables = tables(report, records, View::Html);
    let mut blocks = vec![Block::Figures(charts)];
    if is_open {
        blocks.extend(tables);
    } else {
        blocks.push(Block::folded(format!("Table of {}", plural(records.len(), "case")), tables));
    }
    blocks
}

/// One benchmark's results, in a table for each title.
fn tables(report: &Report, records: &[&Record], view: View) -> Vec<Block> {
    let title = |record: &Record| record.case.definition().table_title();
    let common = common_labels(report);
    let mut blocks = Vec::new();
    for records in Record::grouped(records.iter().copied(), title) {
        let mut table = case_table(&records);
        if view != View::Text {
            table = table
                .right("registers", |record| record.resolved.registers)
                .right("occupancy", |record| record.resolved.occupancy.map(percent));
        }
        blocks.extend(title(records[0]).map(Block::Heading));
        blocks.push(with_result_columns(table, &common).block());
    }
    blocks
}

/// The columns that the benchmark defines, and a bar for each rate where several can be compared.
fn case_table<'a>(records: &[&'a Record]) -> Table<&'a Record> {
    let cells = |record: &Record| record.case.definition().columns(&record.figures());
    let mut table = Table::of(records.iter().copied());
    for (index, cell) in cells(records[0]).into_iter().enumerate() {
        table = table.column(cell.heading, !cell.is_figure, |record| cells(record).swap_remove(index).text);
    }
    let rate = |record: &Record| quoted_rate(record).filter(|_| record.status != Status::Failed);
    let rates = records.iter().filter_map(|record| rate(record)).collect_vec();
    if rates.len() < 2 || !records.iter().map(|record| record.metrics.flops_per_second.is_some()).all_equal()
    {
        return table;
    }
    let fastest = rates.into_iter().fold(0.0, f64::max);
    table.pictures("", |record| Some(bar(rate(record)? / fastest, Hue::of(record).colour())))
}

/// Adds the columns that end a result's row in every table.
pub fn with_result_columns<'a>(table: Table<&'a Record>, common: &[Label]) -> Table<&'a Record> {
    let slowest = |record: &Record| {
        let worst = record.worst.as_ref()?;
        let longer = signed_percent(worst.seconds / record.seconds?.median - 1.0);
        Some(format!("{} {longer}", some_ranks(&worst.members)))
    };
    let wrong = |record: &Record| (record.status == Status::Failed).then_some("WRONG");
    table
        .right("of peak", |record| record.metrics.share_of_peak.map(percent))
        .right("MHz", |record| Some((record.telemetry.as_ref()?.clock_hertz? / 1e6).round()))
        .right("W", |record| Some(record.telemetry.as_ref()?.watts?.round()))
        .left("slowest", slowest)
        .left("", wrong)
        .drawn(|record| wrong(record).map(|word| html! { b.faulty { (word) } }))
        .left("", |record| Some(other_labels(&record.labels, common).join(", ")))
}

/// Each processor of the first few ranks against each kind of memory, in the last STREAM kernel that ran on one rank at
/// a time.
fn locality(report: &Report) -> Vec<Block> {
    let alone =
        report.measured_cases::<StreamCase>().filter(|(_, case)| case.concurrency == Concurrency::Alone);
    let Some(test) = alone.clone().last().map(|(_, case)| case.test) else { return Vec::new() };
    let results = alone.filter(|(_, case)| case.test == test).collect_vec();
    let members = &results[0].0.members;
    let devices = results.iter().map(|(record, _)| record.device).unique();
    let mut table = Table::of((0..members.len().min(MOST_RANKS)).cartesian_product(devices))
        .right("rank", |(member, _)| members.iter().nth(member))
        .left("", |(_, device)| Some(device));
    for memory in results.iter().map(|(_, case)| case.memory).sorted().dedup() {
        table = table.right(memory, |(member, device)| {
            let (record, _) =
                results.iter().rfind(|(record, case)| record.device == device && case.memory == memory)?;
            Some(digits(record.work()?.value() / record.per_rank.seconds.get(member)? / 1e9))
        });
    }
    vec![Block::Heading(format!("locality: {test} in GB/s, one rank at a time")), table.block()]
}
