//! The summary's tables of memory, copies and burn-in.

use itertools::Itertools;

use super::{Columns, MOST_LINES, results, time};
use crate::{
    render::table::{left, right, table},
    report::{Label, Moment, Record, Report},
    terms::{
        BenchmarkName, Company, DeviceKind, format_bytes,
        units::{byte_rate, digits, percent},
    },
};

pub fn sections(report: &Report, common: &[Label]) -> Vec<String> {
    let stream = report.measured(BenchmarkName::Stream);
    vec![
        results(&stream, stream_columns(), common),
        locality(&stream),
        results(&report.measured(BenchmarkName::Copy), copy_columns(), common),
        results(&report.measured(BenchmarkName::Burn), burn_columns(), common),
    ]
}

fn stream_columns() -> Columns {
    vec![
        left("stream", |r: &Record| r.params.test),
        left("on", |r: &Record| Some(format!("{} {}", r.device, r.params.memory?))),
        right("threads", |r: &Record| r.params.threads),
        left("type", |r: &Record| r.params.dtype),
        right("array", |r: &Record| r.params.bytes.map(format_bytes)),
        time("time"),
        right("rate", |r: &Record| r.metrics.bytes_per_second.map(byte_rate)),
    ]
}

/// Each of the first ranks' processors against each memory, on the last kernel that ran alone.
fn locality(stream: &[&Record]) -> String {
    let alone = || stream.iter().filter(|record| record.params.company == Some(Company::Alone));
    let Some(test) = alone().next_back().and_then(|record| record.params.test) else { return String::new() };
    let records = alone().filter(|record| record.params.test == Some(test)).collect_vec();
    let ranks = records[0].members.iter().copied().take(MOST_LINES).enumerate();
    let rows = ranks.cartesian_product(records.iter().map(|record| record.device).unique()).collect_vec();
    type Row = ((usize, usize), DeviceKind);
    let mut columns =
        vec![right("rank", |((_, rank), _): &Row| Some(*rank)), left("", |(_, device): &Row| Some(*device))];
    for memory in records.iter().filter_map(|record| record.params.memory).sorted().dedup() {
        let records = &records;
        columns.push(right(memory, move |&((position, _), device): &Row| {
            let record = records
                .iter()
                .rfind(|record| (record.device, record.params.memory) == (device, Some(memory)))?;
            Some(digits(
                record.metrics.bytes_per_second? * record.seconds?.median
                    / record.per_rank.seconds.get(position)?
                    / 1e9,
            ))
        }));
    }
    format!("locality: {test} in GB/s, one rank at a time\n{}", table(&rows.iter().collect_vec(), columns))
}

fn copy_columns() -> Columns {
    vec![
        left("copy", |r: &Record| {
            Some(format!(
                "{}{}",
                r.params.test?,
                r.params.peer.map(|distance| format!(" +{distance}")).unwrap_or_default()
            ))
        }),
        left("engine", |r: &Record| r.params.engine),
        left("ranks", |r: &Record| r.params.company),
        right("size", |r: &Record| r.params.bytes.map(format_bytes)),
        time("time"),
        right("rate", |r: &Record| r.metrics.bytes_per_second.map(byte_rate)),
    ]
}

fn burn_columns() -> Columns {
    fn moments(record: &Record) -> impl Iterator<Item = &Moment> {
        record.burn.iter().flat_map(|burn| &burn.series)
    }
    vec![
        left("burn", |r: &Record| {
            Some(format!(
                "{} {}",
                r.device,
                if r.device == DeviceKind::Cuda { r.params.gpu? } else { r.params.cpu? }
            ))
        }),
        left("type", |r: &Record| r.params.dtype),
        right("rate", |r: &Record| r.rate().map(|rate| r.format_rate(rate))),
        right("at worst", |r: &Record| {
            let lowest = moments(r).map(|moment| moment.rate).reduce(f64::min)?;
            Some(percent(lowest / r.rate()?))
        }),
        right("hottest", |r: &Record| {
            moments(r)
                .filter_map(|moment| moment.telemetry.celsius)
                .reduce(f64::max)
                .map(|celsius| format!("{celsius} C"))
        }),
        left("throttled", |r: &Record| {
            Some(moments(r).flat_map(|moment| &moment.telemetry.throttle).sorted().dedup().join(", "))
        }),
    ]
}
