//! The summary for people.

mod layer;
mod links;
mod memory;
mod roofline;

use itertools::Itertools;

use super::{
    table::{Column, left, right, table},
    units::{flop_rate, percent, ratio, seconds},
};
use crate::{
    report::{KernelName, Label, Outcome, Rank, Record, Report, Status},
    terms::{BenchmarkName, IdSet, format_bytes},
};

/// Longer lists are cut, so the summary fits a screen at any number of ranks.
const MOST_LINES: usize = 8;
const WIDTH: usize = 120;

pub fn summary(report: &Report) -> String {
    // Labels that every figure has are said once, in the heading.
    let measured = report.results.iter().filter(|record| record.seconds.is_some());
    let common = measured.map(|record| record.labels.clone()).reduce(|a, b| &a & &b).unwrap_or_default();
    let common = &common.into_iter().collect_vec();
    let sections = [
        heading(report, common) + &ranks(&report.ranks[..report.ranks.len().min(MOST_LINES / 2)]),
        results(&report.measured(BenchmarkName::Gemm), gemm_columns(), common),
    ];
    let sections = (sections.into_iter())
        .chain(memory::sections(report, common))
        .chain(links::sections(report, common))
        .chain([layer::layers(&report.measured(BenchmarkName::Tp), common)])
        .chain(report.scaling.iter().map(|series| layer::scaling(series, common)))
        .chain(roofline::sections(report))
        .chain([remarks(report)]);
    sections.filter(|section| !section.is_empty()).join("\n")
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
        Outcome::TimedOut => "TIMED OUT",
    };
    let counts = [Status::Passed, Status::Imported, Status::Failed, Status::Skipped]
        .into_iter()
        .filter(|&status| count(status) > 0);
    let counts = counts.map(|status| format!("{} {status}", count(status))).join(", ");
    if report.ranks.is_empty() {
        return format!("{counts}\n");
    }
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
        left("nic", |rank: &Rank| rank.nic.clone()),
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
        left("gemm", |r: &Record| match (r.params.kernel.as_ref()?, r.resolved.kernel) {
            (asked, Some(ran)) if *asked != KernelName::Gemm(ran) => Some(format!("{asked} ({ran})")),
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

/// The findings, then the skipped cases by reason.
fn remarks(report: &Report) -> String {
    let findings = report.findings.iter().map(|finding| {
        textwrap::fill(
            &format!("{}: {}", finding.severity, finding.message),
            textwrap::Options::new(WIDTH)
                .subsequent_indent("  ")
                .break_words(false)
                .word_splitter(textwrap::WordSplitter::NoHyphenation),
        )
    });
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
