//! The summary for people.

use itertools::Itertools;

use super::{
    table::{Column, left, right, table},
    units::{byte_rate, flop_rate, percent, ratio, seconds},
};
use crate::{
    report::{
        Efficiencies, Label, Outcome, Params, Point, Rank, Record, Report, Series, Status, overlap_name,
    },
    terms::{BenchmarkName, IdSet, Overlap, ScalingMode, format_bytes},
};

/// Longer lists are cut, so the summary fits a screen at any number of ranks.
const MOST_LINES: usize = 8;

pub fn summary(report: &Report) -> String {
    let ran = |benchmark: BenchmarkName| {
        report
            .results
            .iter()
            .filter(|record| record.benchmark == benchmark && record.seconds.is_some())
            .collect_vec()
    };
    // Labels that every figure has are said once, in the heading.
    let measured = report.results.iter().filter(|record| record.seconds.is_some());
    let common = measured.map(|record| record.labels.clone()).reduce(|a, b| &a & &b).unwrap_or_default();
    let common = &common.into_iter().collect_vec();
    let sections = [
        heading(report, common) + &ranks(&report.ranks[..report.ranks.len().min(MOST_LINES / 2)]),
        results(&ran(BenchmarkName::Gemm), gemm_columns(), common),
        results(&ran(BenchmarkName::Stream), stream_columns(), common),
        results(&ran(BenchmarkName::P2p), p2p_columns(), common),
        layers(&ran(BenchmarkName::Tp), common),
        report.scaling.iter().map(|series| scaling(series, common)).join("\n"),
        remarks(report),
    ];
    sections.iter().filter(|section| !section.is_empty()).join("\n")
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn heading(report: &Report, labels: &[Label]) -> String {
    let count = |status: Status| report.results.iter().filter(|record| record.status == status).count();
    let verdict = match report.run.outcome {
        Outcome::Passed => "PASSED",
        Outcome::Failed => "FAILED",
        Outcome::NothingRan => "NOTHING RAN",
        Outcome::Incomplete => "INCOMPLETE",
    };
    let counts =
        [Status::Passed, Status::Failed, Status::Skipped].into_iter().filter(|&status| count(status) > 0);
    let counts = counts.map(|status| format!("{} {status}", count(status))).join(", ");
    let hosts = plural(report.ranks.iter().map(|rank| &rank.host).unique().count(), "host");
    let labels = if labels.is_empty() { String::new() } else { format!(" [{}]", labels.iter().join(", ")) };
    format!(
        "{verdict}: {counts}; {} on {hosts}, {}{labels}\n",
        plural(report.ranks.len(), "rank"),
        seconds(report.run.seconds)
    )
}

/// Where each rank sits.
pub fn ranks(ranks: &[Rank]) -> String {
    let notes = |rank: &Rank| {
        let shared = rank.shares_cores.then(|| "shares cores".to_owned());
        Some(
            shared
                .into_iter()
                .chain(rank.binding_errors.iter().map(|error| format!("failed {error}")))
                .join("; "),
        )
    };
    let columns = vec![
        right("rank", |rank: &Rank| Some(rank.rank)),
        left("host", |rank: &Rank| Some(rank.host.clone())),
        left("cpus", |rank: &Rank| Some(rank.cpus.clone())),
        left("numa", |rank: &Rank| Some(rank.numa.iter().copied().collect::<IdSet>())),
        left("device", |rank: &Rank| Some(format!("{}: {}", rank.device.kind, rank.device.name))),
        left("pci", |rank: &Rank| rank.device.pci.clone()),
        left("", notes),
    ];
    table(&ranks.iter().collect_vec(), columns)
}

/// The cases of a dry run, each with the bytes that a rank needs.
pub fn plan(cases: &[(String, usize)]) -> String {
    let columns = vec![
        left("case", |(case, _): &(String, usize)| Some(case.clone())),
        right("memory a rank", |(_, bytes): &(String, usize)| Some(format_bytes(*bytes))),
    ];
    table(&cases.iter().collect_vec(), columns)
}

fn other_labels<'a>(labels: impl IntoIterator<Item = &'a Label>, common: &[Label]) -> String {
    labels.into_iter().filter(|label| !common.contains(label)).join(", ")
}

fn results<'a>(records: &[&Record], mut columns: Vec<Column<'a, Record>>, common: &'a [Label]) -> String {
    let slowest = |record: &Record| {
        let worst = record.worst.as_ref()?;
        Some(format!("+{} ({})", percent(worst.seconds / record.seconds?.median - 1.0), worst.members))
    };
    columns.extend([
        right("of peak", |record: &Record| record.metrics.share_of_peak.map(percent)),
        right("MHz", |record: &Record| Some((record.telemetry.as_ref()?.clock_hertz? / 1e6).round())),
        right("W", |record: &Record| Some(record.telemetry.as_ref()?.watts?.round())),
        left("slowest", slowest),
        left("", |record: &Record| (record.status == Status::Failed).then_some("WRONG")),
        left("", |record: &Record| Some(other_labels(&record.labels, common))),
    ]);
    table(records, columns)
}

type Columns = Vec<Column<'static, Record>>;

fn time(heading: &'static str) -> Column<'static, Record> {
    right(heading, |record: &Record| record.seconds.map(|time| seconds(time.median)))
}

fn gemm_columns() -> Columns {
    vec![
        left("gemm", |r: &Record| match (r.params.kernel?, r.resolved.kernel) {
            (asked, Some(ran)) if asked != ran => Some(format!("{asked} ({ran})")),
            (asked, _) => Some(asked.to_string()),
        }),
        left("type", |r: &Record| Some(format!("{} {}", r.params.dtype?, r.params.layout?))),
        left("shape", |r: &Record| Some(format!("{}x{}x{}", r.params.m?, r.params.n?, r.params.k?))),
        left("regime", |r: &Record| r.params.regime),
        time("time"),
        right("rate", |r: &Record| r.metrics.flops_per_second.map(flop_rate)),
        right("/cuBLAS", |r: &Record| r.metrics.ratio_to_cublas.map(ratio)),
    ]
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

/// What the rows of a layer's table share: all but the kernel and the overlap.
fn layer_title(params: &Params) -> Option<String> {
    let model = params.model.map(|model| format!("{model} ")).unwrap_or_default();
    Some(format!(
        "{model}{} {} {}x{}x{}",
        params.layer_name()?,
        params.dtype?,
        params.tokens?,
        params.hidden?,
        params.ffn?
    ))
}

/// A table for each layer, under its title.
fn layers(records: &[&Record], common: &[Label]) -> String {
    let of_one_layer = records.chunk_by(|a, b| layer_title(&a.params) == layer_title(&b.params));
    let titled = |records: &[&Record]| {
        format!(
            "tp: {}\n{}",
            layer_title(&records[0].params).unwrap_or_default(),
            results(records, layer_columns(), common)
        )
    };
    of_one_layer.map(titled).join("\n")
}

fn layer_columns() -> Columns {
    fn shared<T>(record: &Record, figure: Option<T>) -> Option<T> {
        figure.filter(|_| record.rank_count > 1)
    }
    vec![
        left("kernel", |r: &Record| r.params.kernel),
        left("overlap", |r: &Record| {
            let ran = overlap_name(shared(r, r.resolved.overlap)?, r.resolved.chunks, r.resolved.comm_sms);
            Some(if r.params.overlap == Some(Overlap::Best) { format!("best ({ran})") } else { ran })
        }),
        right("ranks", |r: &Record| Some(r.rank_count)),
        time("step"),
        right("forward", |r: &Record| r.metrics.forward_seconds.filter(|_| r.rank_count == 1).map(seconds)),
        right("comm/compute", |r: &Record| shared(r, r.metrics.communication_to_compute).map(ratio)),
        right("exposed", |r: &Record| shared(r, r.metrics.exposed_communication_seconds).map(seconds)),
        right("hidden", |r: &Record| r.metrics.hidden_share.map(percent)),
        right("rate a rank", |r: &Record| r.metrics.flops_per_second.map(flop_rate)),
    ]
}

/// A table for each series, under its title. POP's factors are the GPU's where there is one.
fn scaling(series: &Series, common: &[Label]) -> String {
    fn factor(heading: &'static str, part: fn(&Efficiencies) -> Option<f64>) -> Column<'static, Point> {
        right(heading, move |point: &Point| {
            let pop = point.pop.as_ref()?;
            part(pop.device.as_ref().map_or(&pop.host.common, |device| &device.common)).map(percent)
        })
    }
    let columns = vec![
        right("ranks", |point: &Point| Some(point.rank_count)),
        right("step", |point: &Point| Some(seconds(point.seconds))),
        right("speed-up", |point: &Point| Some(ratio(point.speedup))),
        right("efficiency", |point: &Point| Some(percent(point.efficiency))),
        right("comm/compute", |point: &Point| point.communication_to_compute.map(ratio)),
        factor("POP: compute", |tree| tree.computation_scalability),
        factor("balance", |tree| Some(tree.load_balance)),
        factor("comm", |tree| Some(tree.communication)),
        left("", |point: &Point| Some(other_labels(&point.labels, common))),
    ];
    let Series { mode, params, base_rank_count, .. } = series;
    let each = if *mode == ScalingMode::Weak { " a rank" } else { "" };
    let base =
        if *base_rank_count > 1 { format!(", against {base_rank_count} ranks") } else { String::new() };
    let (layer, how) = (
        layer_title(params).unwrap_or_default(),
        params
            .kernel
            .map(|kernel| format!(", kernel {kernel}"))
            .into_iter()
            .chain(params.overlap_name().map(|name| format!(", overlap {name}")))
            .join(""),
    );
    format!(
        "{mode} scaling: {layer}{each}{how}{base}\n{}",
        table(&series.points.iter().collect_vec(), columns)
    )
}

/// The findings, then the skipped cases by reason.
fn remarks(report: &Report) -> String {
    let findings = report.findings.iter().map(|finding| format!("{}: {}", finding.severity, finding.message));
    let skipped = || report.results.iter().filter(|record| record.status == Status::Skipped);
    let skips = skipped().unique_by(|record| &record.reason).map(|first| {
        let others = skipped().filter(|record| record.reason == first.reason).count() - 1;
        let others = if others > 0 { format!(" and {others} more") } else { String::new() };
        format!("skipped {}{others}: {}", first.case, first.reason.as_deref().unwrap_or_default())
    });
    let mut lines = findings.chain(skips).collect_vec();
    if lines.len() > MOST_LINES {
        let cut = lines.split_off(MOST_LINES).len();
        lines.push(format!("and {cut} more, in the report"));
    }
    lines.into_iter().map(|line| line + "\n").collect()
}
