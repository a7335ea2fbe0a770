//! The summary's tables of memory, copies and burn-in.

use super::{Columns, results, time};
use crate::{
    render::{
        table::{left, right},
        units::byte_rate,
    },
    report::{Label, Record, Report},
    terms::{BenchmarkName, format_bytes},
};

pub fn sections(report: &Report, common: &[Label]) -> Vec<String> {
    vec![results(&report.measured(BenchmarkName::Stream), stream_columns(), common)]
}

fn stream_columns() -> Columns {
    vec![
        left("stream", |r: &Record| r.params.test),
        left("type", |r: &Record| r.params.dtype),
        right("array", |r: &Record| r.params.bytes.map(format_bytes)),
        time("time"),
        right("rate", |r: &Record| r.metrics.bytes_per_second.map(byte_rate)),
    ]
}
