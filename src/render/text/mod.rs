//! The summary for people.

pub(super) mod advice;
mod layer;
mod links;
mod locality;
pub(super) mod overview;
pub(super) mod plan;
pub(super) mod pop;
pub(super) mod roofline;
pub(super) mod step;

use crate::{
    report::{
        BenchmarkName, Finding, FindingCode, HostStatus, HostVerdict, Label, Outcome, PlannedCase, Rank,
        Record, Report, Series, Status,
        case::{Cell, LayerCase},
    },
    types::{
        IdSet, LayerKind, format_bytes,
        units::{percent, seconds},
    },
};
use itertools::Itertools;

use super::table::{Column, left, right, table};

/// Longer lists are cut, so the summary fits a screen at any number of ranks.
const MOST_LINES: usize = 8;
const WIDTH: usize = 120;

/// How much of each list is printed.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    /// The first few findings, hosts and skips.
    Brief,
    /// All of them, with each kernel's occupancy and each layer's POP efficiencies.
    Full,
}

impl Detail {
    fn most_lines(self) -> usize {
        if self == Self::Brief { MOST_LINES } else { usize::MAX }
    }
}

/// A line per benchmark where there are several, and otherwise every case.
pub fn summary(report: &Report) -> String {
    let measured = report.results.iter().filter(|record| record.seconds.is_some());
    let benchmarks = measured.map(|record| record.benchmark()).filter(|&name| name != BenchmarkName::Scale);
    if benchmarks.unique().count() < 2 {
        return every_case(report, Detail::Brief);
    }
    let common = &common_labels(report);
    let hint = "Every case: tpbench report FILE --format tables\n";
    join(
        [opening(report, common, Detail::Brief), overview::render(report, common)]
            .into_iter()
            .chain(scaling(report, common, |series| series.points.len() > 1))
            .chain([closing(report, Detail::Brief) + hint]),
    )
}

/// Every case and every finding.
pub fn tables(report: &Report) -> String {
    every_case(report, Detail::Full)
}

fn every_case(report: &Report, detail: Detail) -> String {
    if report.plan.is_some() {
        return layouts(report, detail);
    }
    let common = &common_labels(report);
    let of_benchmark = |&benchmark: &BenchmarkName| {
        let records = report.measured(benchmark);
        let own = || cases(&records, common, detail);
        let mut sections = match benchmark {
            BenchmarkName::Scale => scaling(report, common, |_| true),
            BenchmarkName::Roofline => roofline::sections(report),
            BenchmarkName::Stream => vec![own(), locality::render(report)],
            BenchmarkName::P2p => [vec![own()], links::matrices(report)].concat(),
            BenchmarkName::Tp => [vec![own()], step::sections(report, &records)].concat(),
            _ => vec![own()],
        };
        sections.extend((detail == Detail::Full).then(|| pop::render(&records)));
        sections
    };
    // The first few ranks of a large job say nothing about the rest, and a lone rank has no neighbour to be bound against.
    let shows_ranks = detail == Detail::Full && (2..=MOST_LINES).contains(&report.ranks.len());
    join(
        std::iter::once(opening(report, common, detail))
            .chain(BenchmarkName::ALL.iter().flat_map(of_benchmark))
            .chain(shows_ranks.then(|| ranks(&report.ranks)))
            .chain([basis(report), closing(report, detail)]),
    )
}

/// A plan's recommendation, its warnings, and the best layouts or all of them.
fn layouts(report: &Report, detail: Detail) -> String {
    let shown =
        if detail == Detail::Full { report.layouts.iter().collect() } else { plan::shortlist(report) };
    let rest = match detail {
        Detail::Full => basis(report),
        Detail::Brief => format!(
            "All {}, and what they rest on: --format tables\n",
            plural(report.layouts.len(), "layout")
        ),
    };
    let warnings = findings(report.findings.iter(), detail);
    join([plan::recommendation(report), warnings, table(&shown, plan::columns()), rest].into_iter())
}

/// The verdict, the hosts that are not `ok`, and the findings that call for attention.
fn opening(report: &Report, common: &[Label], detail: Detail) -> String {
    let urgent = report.findings.iter().filter(|finding| !is_footnote(finding));
    heading(report, common) + &hosts(report, detail) + &findings(urgent, detail)
}

/// What the run used, and what it left out.
fn closing(report: &Report, detail: Detail) -> String {
    let devices = if report.ranks.is_empty() { String::new() } else { format!("on {}\n", devices(report)) };
    let footnotes = report.findings.iter().filter(|finding| is_footnote(finding));
    let unchecked = report.unchecked_state().map(|line| line + "\n").unwrap_or_default();
    devices + &findings(footnotes, detail) + &unchecked + &skips(report, detail)
}

/// Whether a finding describes normal behaviour, and so goes after the results.
pub(super) fn is_footnote(finding: &Finding) -> bool {
    finding.code == FindingCode::PowerCap
}

/// As in `4 x NVIDIA GH200`. Ranks that share a GPU or a host's CPU count it once.
pub(super) fn devices(report: &Report) -> String {
    let distinct = report.ranks.iter().unique_by(|rank| (rank.node(), &rank.device.uuid, &rank.device.name));
    let models = distinct.counts_by(|rank| &rank.device.name);
    let by_count = models.into_iter().sorted_by_key(|&(name, count)| (std::cmp::Reverse(count), name));
    let describe =
        |(name, count): (&String, usize)| if count > 1 { format!("{count} x {name}") } else { name.clone() };
    by_count.map(describe).join(", ")
}

/// One benchmark's results, in a table for each title.
fn cases(records: &[&Record], common: &[Label], detail: Detail) -> String {
    let title = |record: &Record| record.case.definition().table_title();
    let titled_table = |records: &[&Record]| {
        let mut columns = case_columns(records[0]);
        columns.extend(kernel_columns().into_iter().filter(|_| detail == Detail::Full));
        columns.extend(result_columns(common));
        title(records[0]).into_iter().chain([table(records, columns)]).join("\n")
    };
    records.chunk_by(|a, b| title(a) == title(b)).map(titled_table).join("\n")
}

/// The columns that `example`'s benchmark defines.
pub(super) fn case_columns(example: &Record) -> Vec<Column<'static, Record>> {
    let cells = |record: &Record| record.case.definition().columns(&record.figures());
    let column = |(index, cell): (usize, Cell)| {
        let text = move |record: &Record| cells(record).swap_remove(index).text;
        if cell.is_figure { right(cell.heading, text) } else { left(cell.heading, text) }
    };
    cells(example).into_iter().enumerate().map(column).collect()
}

/// How a GPU kernel was launched.
pub(super) fn kernel_columns() -> Vec<Column<'static, Record>> {
    vec![
        right("registers", |record: &Record| record.resolved.registers),
        right("occupancy", |record: &Record| record.resolved.occupancy.map(percent)),
    ]
}

fn join(sections: impl Iterator<Item = String>) -> String {
    sections.filter(|section| !section.is_empty()).join("\n")
}

/// The labels that every result has. They are printed once, in the heading.
pub(super) fn common_labels(report: &Report) -> Vec<Label> {
    let measured = report.results.iter().filter(|record| record.seconds.is_some());
    measured.map(|record| record.labels.clone()).reduce(|a, b| &a & &b).into_iter().flatten().collect()
}

/// What the figures of a layer leave out.
pub(super) fn caveat(report: &Report) -> Option<&'static str> {
    let timed = report.results.iter().filter(|record| record.seconds.is_some());
    let kinds = timed.filter_map(|record| record.case.of().map(|case: &LayerCase| case.kind)).collect_vec();
    (!kinds.is_empty() && !kinds.contains(&LayerKind::Block)).then_some(advice::CAVEAT)
}

/// The series that are `shown`, each with the advice on it.
fn scaling(report: &Report, common: &[Label], shown: fn(&Series) -> bool) -> Vec<String> {
    let of_series = |series| {
        let advice = advice::applies(report, series).then(|| advice::render(series));
        [layer::scaling(series, common), advice.unwrap_or_default()]
    };
    report
        .scaling
        .iter()
        .filter(|series| shown(series))
        .flat_map(of_series)
        .chain(caveat(report).map(|caveat| format!("{caveat}\n")))
        .collect()
}

pub(super) fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The verdict, in one line.
fn heading(report: &Report, labels: &[Label]) -> String {
    let counts = counts(report);
    if report.ranks.is_empty() {
        return format!("{counts}\n");
    }
    let machine = machine(report);
    let tail = if labels.is_empty() { String::new() } else { format!(" [{}]", labels.iter().join(", ")) };
    if labels.contains(&Label::Predicted) {
        return format!("PREDICTED: {counts}; from {machine}{tail}\n");
    }
    format!(
        "{}: {counts}; {machine}, {}{tail}\n",
        outcome_word(report.run.outcome),
        seconds(report.run.seconds)
    )
}

/// As in `23 passed, 15 skipped, 1 warning`.
pub(super) fn counts(report: &Report) -> String {
    let statuses = [Status::Passed, Status::Imported, Status::Predicted, Status::Failed, Status::Skipped];
    let counts =
        statuses.map(|status| (report.count(status), status)).into_iter().filter(|(count, _)| *count > 0);
    let warnings =
        Some(report.warnings().count()).filter(|&count| count > 0).map(|count| plural(count, "warning"));
    let reused = report.results.iter().filter(|record| record.is_reused()).count();
    let reused = (reused > 0).then(|| format!("{reused} reused"));
    counts.map(|(count, status)| format!("{count} {status}")).chain(reused).chain(warnings).join(", ")
}

/// As in `8 ranks on 2 hosts`.
pub(super) fn machine(report: &Report) -> String {
    let hosts = plural(report.ranks.iter().map(Rank::node).unique().count(), "host");
    format!("{} on {hosts}", plural(report.ranks.len(), "rank"))
}

pub(super) fn outcome_word(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Passed => "PASSED",
        Outcome::Degraded => "DEGRADED",
        Outcome::Failed => "FAILED",
        Outcome::NothingRan => "NOTHING RAN",
        Outcome::Incomplete => "INCOMPLETE",
        Outcome::TimedOut => "TIMED OUT",
    }
}

/// A line for each status but `ok` that a host has.
fn hosts(report: &Report, detail: Detail) -> String {
    let most = detail.most_lines();
    let line = |status: HostStatus| {
        let nodes =
            report.hosts.iter().filter(|host| host.status == status).map(HostVerdict::node).collect_vec();
        let more =
            if nodes.len() > most { format!(" and {} more", nodes.len() - most) } else { String::new() };
        (!nodes.is_empty()).then(|| format!("{status}: {}{more}\n", nodes.iter().take(most).join(", ")))
    };
    [HostStatus::Faulty, HostStatus::Unchecked, HostStatus::Suspect].into_iter().filter_map(line).collect()
}

/// Where each rank is bound.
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
        left("nic", |rank: &Rank| rank.nic.clone().or(rank.nearest_nic.clone())),
        left("", notes),
    ];
    table(&ranks.iter().collect_vec(), columns)
}

/// The cases of a dry run, each with the bytes that a rank needs.
pub fn dry_run(cases: &[PlannedCase]) -> String {
    let columns = vec![
        left("case", |planned: &PlannedCase| Some(planned.case.clone())),
        right("memory per rank", |planned: &PlannedCase| Some(format_bytes(planned.bytes))),
    ];
    table(&cases.iter().collect_vec(), columns)
}

fn other_labels<'a>(labels: impl IntoIterator<Item = &'a Label>, common: &[Label]) -> String {
    labels.into_iter().filter(|label| !common.contains(label)).join(", ")
}

/// The columns that end a result's row in every table.
pub(super) fn result_columns(common: &[Label]) -> Vec<Column<'_, Record>> {
    let slowest = |record: &Record| {
        let worst = record.worst.as_ref()?;
        Some(format!("+{} ({})", percent(worst.seconds / record.seconds?.median - 1.0), worst.members))
    };
    vec![
        right("of peak", |record: &Record| record.metrics.share_of_peak.map(percent)),
        right("MHz", |record: &Record| Some((record.telemetry.as_ref()?.clock_hertz? / 1e6).round())),
        right("W", |record: &Record| Some(record.telemetry.as_ref()?.watts?.round())),
        left("slowest", slowest),
        left("", |record: &Record| (record.status == Status::Failed).then_some("WRONG")).highlighted(),
        left("", move |record: &Record| Some(other_labels(&record.labels, common))),
    ]
}

fn findings<'a>(findings: impl Iterator<Item = &'a Finding>, detail: Detail) -> String {
    let wrapping = textwrap::Options::new(WIDTH)
        .subsequent_indent("  ")
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    let line =
        |finding: &Finding| textwrap::fill(&format!("{}: {}", finding.severity, finding.message), &wrapping);
    first_lines(findings.map(line).collect(), detail)
}

/// What a prediction rests on.
fn basis(report: &Report) -> String {
    let all = report.results.iter().flat_map(|record| &record.resolved.basis).unique();
    all.map(|source| format!("from {source}\n")).collect()
}

/// The skipped cases by reason.
fn skips(report: &Report, detail: Detail) -> String {
    let skipped = report.results.iter().filter(|record| record.status == Status::Skipped);
    let line = |alike: Vec<&Record>| {
        let others = if alike.len() > 1 { format!(" and {} more", alike.len() - 1) } else { String::new() };
        format!("skipped {}{others}: {}", alike[0].name, alike[0].reason.as_deref().unwrap_or_default())
    };
    first_lines(Record::grouped(skipped, |record| &record.reason).into_iter().map(line).collect(), detail)
}

fn first_lines(mut lines: Vec<String>, detail: Detail) -> String {
    if lines.len() > detail.most_lines() {
        let cut = lines.split_off(detail.most_lines()).len();
        lines.push(format!("and {cut} more, in --format tables"));
    }
    lines.into_iter().map(|line| line + "\n").collect()
}
