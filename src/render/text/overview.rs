//! A line a benchmark.

use itertools::Itertools;

use super::results;
use crate::{
    render::table::{left, right},
    report::{KernelName, Label, Params, Record, Report, Status, Test},
    terms::{
        BenchmarkName, Collective, CopyTest, Kernel, PairTest, Regime, StreamTest, format_bytes,
        units::{ratio, seconds},
    },
};

/// Whether a case is the kind by which its benchmark is usually quoted.
fn is_customary(Params { test, op, kernel, .. }: &Params) -> bool {
    use Test::{Copy, Pair, Stream};
    matches!(test, Some(Stream(StreamTest::Triad) | Copy(CopyTest::HostToDevice) | Pair(PairTest::Bandwidth)))
        || *op == Some(Collective::AllReduce)
        || *kernel == Some(KernelName::Gemm(Kernel::Best))
}

/// For each benchmark, device and kind of link or regime: a wrong result, or else the best of the customary ones.
pub fn headlines(report: &Report) -> Vec<&Record> {
    let measured = report
        .results
        .iter()
        .filter(|record| record.seconds.is_some() && record.benchmark != BenchmarkName::Scale);
    let kinds = Record::grouped(measured, |Record { benchmark, device, params, .. }| {
        let apart = [Test::Pair(PairTest::Latency), Test::Copy(CopyTest::DeviceToDevice)];
        let sustained = *benchmark == BenchmarkName::Gemm && params.regime == Some(Regime::Sustained);
        (*benchmark, *device, params.link, params.test.filter(|test| apart.contains(test)), sustained)
    });
    let merit = |record: &Record| {
        let speed = record.rate().or_else(|| record.per_second(1.0));
        (record.status == Status::Failed, is_customary(&record.params), record.rank_count, speed)
    };
    let best = |records: Vec<_>| records.into_iter().reduce(|a, b| if merit(b) > merit(a) { b } else { a });
    kinds.into_iter().filter_map(best).sorted_by_key(|record| record.benchmark).collect()
}

/// What tells a case from its benchmark's others, in a few words.
pub fn describe(Record { params, benchmark, rank_count, .. }: &Record) -> String {
    fn word(value: Option<impl ToString>) -> Option<String> {
        value.map(|value| value.to_string())
    }
    let together = matches!(benchmark, BenchmarkName::Collective | BenchmarkName::Tp) && *rank_count > 1;
    let words = [
        word(params.test).or(word(params.op)).or(word(params.model)),
        params.layer_name().or(word(params.kernel.as_ref())),
        word(params.buffers).or(word(params.comm.filter(|_| together))),
        word(params.link),
        word(params.dtype.filter(|_| params.op.is_none())),
        word(params.layout),
        word(params.shape()).or(params.bytes.map(format_bytes)),
        word(params.regime),
        together.then(|| format!("on {rank_count} ranks")),
    ];
    words.into_iter().flatten().join(" ")
}

/// A case's rate, or without one its time.
pub fn result(record: &Record) -> Option<String> {
    record.rate().map(|rate| record.format_rate(rate)).or(record.seconds.map(|time| seconds(time.median)))
}

pub fn render(report: &Report, common: &[Label]) -> String {
    let columns = vec![
        left("benchmark", |r: &Record| Some(r.benchmark)),
        left("on", |r: &Record| Some(r.device)),
        left("case", |r: &Record| Some(describe(r))),
        right("result", result),
        right("/cuBLAS", |r: &Record| r.metrics.ratio_to_cublas.map(ratio)),
    ];
    results(&headlines(report), columns, common)
}
