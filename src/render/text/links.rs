//! The summary's tables of point-to-point and collective results.

use itertools::Itertools;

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
    vec![results(&report.measured(BenchmarkName::P2p), p2p_columns(), common)]
}

fn p2p_columns() -> Columns {
    vec![
        left("p2p", |r: &Record| r.params.test),
        left("link", |r: &Record| r.params.link),
        left("ranks", |r: &Record| Some(r.members.iter().join(","))),
        right("message", |r: &Record| r.params.bytes.map(format_bytes)),
        time("time"),
        right("rate", |r: &Record| r.metrics.bytes_per_second.map(byte_rate)),
    ]
}
