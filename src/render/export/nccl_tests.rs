//! The tables of nccl-tests: means over calls and ranks, and GB of 10^9 bytes.

use super::{group_comment, label_comment, sweeps};
use crate::{
    report::{BenchmarkName, Record, Report, case::CollectiveCase},
    types::{Collective, Dtype},
};

const HEADER: &str = "\
#
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)
";
/// The in-place columns of a report that has no such times.
const NOT_MEASURED: &str = "      N/A     N/A     N/A    N/A";

/// One table for each series of sizes.
pub fn nccl_tests(report: &Report) -> String {
    let records = report.measured(BenchmarkName::Collective);
    let series = sweeps(&records);
    series.iter().filter_map(|series| table(report, series)).collect()
}

/// A row of a table, with what the footer needs of it.
struct Row {
    text: String,
    /// Out of place, and in place where that was measured.
    bus_bandwidths: Vec<f64>,
    /// The ranks whose result was wrong in either form.
    wrong: usize,
}

fn table(report: &Report, series: &[&Record]) -> Option<String> {
    let case: &CollectiveCase = series[0].case.of()?;
    let program = match case.op {
        Collective::AllReduce => "all_reduce_perf",
        Collective::AllGather => "all_gather_perf",
        Collective::ReduceScatter => "reduce_scatter_perf",
        Collective::AllToAll => "alltoall_perf",
        Collective::Broadcast => "broadcast_perf",
        Collective::Reduce => "reduce_perf",
        Collective::SendRecv => "sendrecv_perf",
    };
    let mut text = format!("# Collective test starting: {program}\n# Library: {}\n", case.comm);
    text += &group_comment(report, series[0]);
    text += &format!("{}#\n# Using devices\n", label_comment(report, series));
    for rank in &report.ranks {
        let pci = rank.device.pci.as_ref().map(|pci| format!("[{pci}] ")).unwrap_or_default();
        text += &format!("#  Rank {:2} on {:>10} {pci}{}\n", rank.rank, rank.host, rank.device.name);
    }
    let rows: Vec<Row> = series.iter().filter_map(|record| row(record)).collect();
    text += HEADER;
    text.extend(rows.iter().map(|row| row.text.as_str()));
    let wrong: usize = rows.iter().map(|row| row.wrong).sum();
    let bus_bandwidths = rows.iter().flat_map(|row| &row.bus_bandwidths);
    let average = bus_bandwidths.clone().sum::<f64>() / bus_bandwidths.count() as f64;
    text += &format!("# Out of bounds values : {wrong} {}\n", if wrong == 0 { "OK" } else { "FAILED" });
    text += &format!("# Avg bus bandwidth    : {average:.6}\n#\n# Collective test concluded: {program}\n");
    Some(text)
}

fn row(record: &Record) -> Option<Row> {
    let CollectiveCase { op, comm, dtype, bytes, .. } = *record.case.of()?;
    let ranks = record.rank_count;
    let seconds = record.metrics.rank_mean_seconds?;
    let count = bytes / dtype.bytes() / if op.has_blocks() { ranks } else { 1 };
    let name = match dtype {
        Dtype::Fp64 => "double",
        Dtype::Fp32 | Dtype::Tf32 => "float",
        Dtype::Fp16 => "half",
        Dtype::Bf16 => "bfloat16",
        Dtype::Fp8 => "f8e4m3",
        Dtype::E5m2 => "f8e5m2",
    };
    let reduction = if op.sums() { "sum" } else { "none" };
    let root = if matches!(op, Collective::Broadcast | Collective::Reduce) { 0 } else { -1 };
    let bandwidth =
        |seconds: f64| record.metrics.bytes_per_second.map_or(0.0, |_| bytes as f64 / seconds / 1e9);
    let bus_bandwidth = |seconds: f64| bandwidth(seconds) * op.bus_factor(ranks).unwrap_or(0.0);
    let columns = |seconds: f64, wrong: &str| {
        format!(
            "  {:7.2}  {:6.2}  {:6.2}  {wrong:>5}",
            1e6 * seconds,
            bandwidth(seconds),
            bus_bandwidth(seconds)
        )
    };
    let wrong = record.check.as_ref()?.failed_ranks.len();
    let in_place = record.metrics.in_place_seconds;
    let wrong_in_place = if op.works_in_place(comm) { wrong.to_string() } else { "N/A".to_owned() };
    let text = format!(
        "{bytes:12}  {count:12}  {name:>8}  {reduction:>6}  {root:6}{}{}\n",
        columns(seconds, &wrong.to_string()),
        in_place.map_or(NOT_MEASURED.to_owned(), |seconds| columns(seconds, &wrong_in_place))
    );
    Some(Row {
        text,
        bus_bandwidths: [seconds].into_iter().chain(in_place).map(bus_bandwidth).collect(),
        wrong,
    })
}
