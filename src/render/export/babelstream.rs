//! `stream` as BabelStream prints it: the best sample, in MB of 10^6 bytes.

use super::warning_comment;
use crate::{
    report::{BenchmarkName, Record, Report, Status, case::StreamCase},
    types::{Dtype, StreamTest},
};

fn name(record: &Record) -> Option<&'static str> {
    Some(match record.case.of::<StreamCase>()?.test {
        StreamTest::Copy => "Copy",
        StreamTest::Scale => "Mul",
        StreamTest::Add => "Add",
        StreamTest::Triad => "Triad",
        StreamTest::Dot => "Dot",
    })
}

/// The figures are the median rank's. A wrong result has no row.
fn block(records: &[&Record]) -> Option<String> {
    let first = records[0];
    let case: &StreamCase = first.case.of()?;
    let megabytes = case.bytes as f64 / 1e6;
    let precision = if case.dtype == Dtype::Fp32 { "float" } else { "double" };
    let mut text = format!("Running kernels {} times\nPrecision: {precision}\n", first.seconds?.samples);
    for (label, size) in [("Array", megabytes), ("Total", 3.0 * megabytes)] {
        text += &format!("{label} size: {size:.1} MB\n");
    }
    let row = |cells: [&str; 5]| cells.map(|cell| format!("{cell:<12}")).concat() + "\n";
    text += &row(["Function", "MB/s", "Min (sec)", "Max", "Average"]);
    for record in records.iter().filter(|record| record.status == Status::Passed) {
        let seconds = record.seconds?;
        let best = record.metrics.bytes_per_second? * seconds.median / seconds.min / 1e6;
        let time = |seconds: f64| format!("{seconds:.5}");
        text += &row([
            name(record)?,
            &format!("{best:.3}"),
            &time(seconds.min),
            &time(seconds.slowest()),
            &time(seconds.mean),
        ]);
    }
    Some(text)
}

pub fn babelstream(report: &Report) -> String {
    let arrays = |record: &Record| {
        record
            .case
            .of()
            .map(|case: &StreamCase| (record.device, case.dtype, case.bytes, case.memory, case.threads))
    };
    let records = report.measured(BenchmarkName::Stream);
    let blocks: String = records.chunk_by(|a, b| arrays(a) == arrays(b)).filter_map(block).collect();
    warning_comment(report) + &blocks
}
