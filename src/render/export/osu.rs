//! The tables of the OSU Micro-Benchmarks 7.4, as they print with validation on: means, and MB of 10^6 bytes.

use itertools::Itertools;

use super::{group_comment, label_comment, sweeps};
use crate::{
    report::{
        BenchmarkName, Record, Report, Status,
        case::{CollectiveCase, P2pCase},
    },
    types::{Collective, DeviceKind, Dtype, PairTest, Transport},
};

const LATENCY: &[&str] = &["Avg Latency(us)"];
const BANDWIDTH: &[&str] = &["Bandwidth (MB/s)"];

/// One table for each series of sizes.
pub fn osu(report: &Report) -> String {
    let records = [BenchmarkName::P2p, BenchmarkName::Collective].map(|name| report.measured(name)).concat();
    let series = sweeps(&records);
    let several_links =
        !records.iter().map(|record| record.case.of().map(|case: &P2pCase| case.link)).all_equal();
    series.iter().filter_map(|series| table(report, series, several_links)).collect()
}

fn pair_test(record: &Record) -> Option<PairTest> {
    record.case.of().map(|case: &P2pCase| case.test)
}

/// The test's name, and the headings of its figures.
fn headings(record: &Record) -> Option<(&'static str, &'static [&'static str])> {
    Some(match pair_test(record) {
        Some(PairTest::Bandwidth) => ("Bandwidth", BANDWIDTH),
        Some(PairTest::BothWays) => ("Bi-Directional Bandwidth", BANDWIDTH),
        Some(PairTest::Latency) => ("Latency", LATENCY),
        Some(PairTest::MessageRate) => ("Multiple Bandwidth / Message Rate", &["MB/s", "Messages/s"]),
        None => match record.case.of::<CollectiveCase>()?.op {
            Collective::AllReduce => ("Allreduce Latency", LATENCY),
            Collective::AllGather => ("Allgather Latency", LATENCY),
            Collective::ReduceScatter => ("Reduce_scatter Latency", LATENCY),
            Collective::AllToAll => ("All-to-All Personalized Exchange Latency", LATENCY),
            Collective::Broadcast => ("Broadcast Latency", LATENCY),
            Collective::Reduce => ("Reduce Latency", LATENCY),
            // OSU has no such test.
            Collective::SendRecv => ("Sendrecv Latency", LATENCY),
        },
    })
}

fn table(report: &Report, series: &[&Record], name_link: bool) -> Option<String> {
    let first = series[0];
    let p2p: Option<&P2pCase> = first.case.of();
    let collective: Option<&CollectiveCase> = first.case.of();
    let (title, columns) = headings(first)?;
    let library = match (p2p.map(|case| case.comm).or(collective.map(|case| case.comm))?, first.device) {
        (Transport::Nccl, _) => "NCCL",
        (_, DeviceKind::Cuda) => "MPI-CUDA",
        (_, DeviceKind::Cpu) => "MPI",
    };
    let mut text = format!("\n# OSU {library} {title} Test v7.4\n");
    if pair_test(first) == Some(PairTest::MessageRate) {
        text += &format!("# [ pairs: {} ] [ window size: {} ]\n", first.pairs.len(), p2p?.window?);
    }
    if let Some(buffers) = p2p.map(|case| case.buffers).filter(|_| first.device == DeviceKind::Cuda) {
        let [send, receive] = buffers.on_gpu().map(|on_gpu| if on_gpu { "DEVICE (D)" } else { "HOST (H)" });
        text += &format!("# Send Buffer on {send} and Receive Buffer on {receive}\n");
    }
    if let Some(link) = p2p.map(|case| case.link).filter(|_| name_link) {
        text += &format!("# Link: {link}\n");
    }
    text += &group_comment(report, first);
    let datatype = match collective.map(|case| case.dtype) {
        None => "MPI_CHAR".to_owned(),
        Some(Dtype::Fp32) => "MPI_FLOAT".to_owned(),
        Some(Dtype::Fp64) => "MPI_DOUBLE".to_owned(),
        Some(other) => other.to_string(),
    };
    text += &format!("{}# Datatype: {datatype}.\n", label_comment(report, series));
    text += &line("# Size", columns.iter().map(ToString::to_string), "Validation");
    text.extend(series.iter().filter_map(|record| row(record)));
    Some(text)
}

fn row(record: &Record) -> Option<String> {
    let bytes = record.swept_bytes()?;
    let seconds = record.metrics.rank_mean_seconds?;
    let megabytes = bytes as f64 / 1e6;
    let figures = match pair_test(record) {
        Some(PairTest::Bandwidth) => vec![megabytes / seconds],
        Some(PairTest::BothWays) => vec![2.0 * megabytes / seconds],
        Some(PairTest::MessageRate) => {
            let messages = record.pairs.len() as f64 / seconds;
            vec![megabytes * messages, messages]
        }
        Some(PairTest::Latency) | None => vec![1e6 * seconds],
    };
    let size =
        bytes / record.case.of().map_or(1, |case: &CollectiveCase| case.op.osu_blocks(record.rank_count));
    let verdict = if record.status == Status::Passed { "Pass" } else { "Fail" };
    Some(line(&size.to_string(), figures.iter().map(|figure| format!("{figure:.2}")), verdict))
}

fn line(size: &str, figures: impl Iterator<Item = String>, verdict: &str) -> String {
    format!("{size:<10}{}{verdict:>20}\n", figures.map(|figure| format!("{figure:>20}")).join(""))
}
