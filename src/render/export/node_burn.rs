//! `burn` as node-burn prints it in batch mode: a line per rank and processor, with all its work over all its time.

use super::warning_comment;
use crate::{
    report::{BenchmarkName, Burn, Record, Report, case::BurnCase},
    types::DeviceKind,
};

/// A rank with a wrong result has no line, so a count of the lines fails.
fn line(report: &Report, record: &Record, burn: &Burn) -> Option<String> {
    let Burn { rank, operations, seconds, .. } = *burn;
    if record.check.as_ref()?.failed_ranks.contains(&rank) {
        return None;
    }
    let case: &BurnCase = record.case.of()?;
    let host = &report.ranks.get(rank)?.host;
    let rate = record.work()?.value() * operations as f64 / seconds / 1e9;
    let processor = if record.device == DeviceKind::Cuda { "gpu" } else { "cpu" };
    let start = format!("{host}:{processor} {operations:6} iterations, {rate:8.2}");
    Some(match case.shape {
        Some(shape) => {
            let gigabytes = 3.0 * (shape.m as f64).powi(2) * case.dtype.bytes() as f64 / 1e9;
            format!("{start} GFlops, {seconds:8.1} seconds, {gigabytes:8.3} Gbytes\n")
        }
        None => format!("{start} GB/s, {seconds:8.1} seconds\n"),
    })
}

pub fn node_burn(report: &Report) -> String {
    let mut text = warning_comment(report);
    for record in report.measured(BenchmarkName::Burn) {
        text.extend(record.burn.iter().filter_map(|burn| line(report, record, burn)));
    }
    text
}
