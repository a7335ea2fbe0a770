//! Two reports side by side, or the history of many, for people.

use itertools::Itertools;
use jiff::Timestamp;

use super::table::{Column, left, right, table};
use crate::{
    types::units::{percent, seconds},
    verdict::{
        compare::{Case, Change, Comparison, Difference},
        history::{History, Offender, Pattern, Point, Track},
    },
};

/// Longer tables are cut. The JSON has every row.
const MOST_ROWS: usize = 40;
/// A sparkline shows the latest runs, up to this many.
const MOST_POINTS: usize = 40;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub(super) fn headline(regressed: bool) -> &'static str {
    if regressed { "REGRESSED" } else { "NO REGRESSION" }
}

pub(super) fn signed_percent(share: f64) -> String {
    format!("{:+.0}%", 100.0 * share)
}

/// A table of the first rows, and a line that counts the rest.
fn first_rows<Row>(rows: &[Row], draw: impl Fn(&[&Row]) -> String) -> String {
    let shown = draw(&rows.iter().take(MOST_ROWS).collect_vec());
    match rows.len().saturating_sub(MOST_ROWS) {
        0 => shown,
        more => format!("{shown}and {more} more, in --format json\n"),
    }
}

fn join(sections: &[String]) -> String {
    sections.iter().filter(|section| !section.is_empty()).join("\n")
}

/// The cases by their change, and what else has become worse.
pub(super) fn counts(Comparison { cases, hardware, new_findings, .. }: &Comparison) -> String {
    let counts = cases
        .iter()
        .map(|case| case.change)
        .dedup_with_count()
        .map(|(count, change)| format!("{count} {change}"));
    let slower = hardware.iter().map(|case| &case.hardware).dedup().count();
    let slower = (slower > 0).then(|| format!("slower GPUs, ranks or links: {slower}"));
    let findings = (!new_findings.is_empty()).then(|| format!("new findings: {}", new_findings.len()));
    [Some(counts.collect_vec().join(", ")), slower, findings].into_iter().flatten().join("; ")
}

pub(super) fn difference_columns() -> Vec<Column<'static, Difference>> {
    vec![
        left("changed", |difference: &Difference| Some(difference.what.clone())),
        left("from", |difference: &Difference| difference.old.clone()),
        left("to", |difference: &Difference| difference.new.clone()),
    ]
}

pub fn comparison(comparison: &Comparison) -> String {
    let Comparison { regressed, cases, hardware, new_findings, differences } = comparison;
    join(&[
        format!("{}: {}\n", headline(*regressed), counts(comparison)),
        first_rows(new_findings, |all| {
            all.iter().map(|finding| format!("new {}: {}\n", finding.severity, finding.message)).collect()
        }),
        case_table(&cases.iter().filter(|case| case.change < Change::Noisy).collect_vec()),
        first_rows(hardware, case_table),
        table(&differences.iter().collect_vec(), difference_columns()),
    ])
}

fn case_table(cases: &[&Case]) -> String {
    table(cases, case_columns())
}

pub(super) fn case_columns() -> Vec<Column<'static, Case>> {
    vec![
        left("hardware", |case: &Case| case.hardware.clone()),
        left("case", |case: &Case| Some(case.case.clone())),
        left("", |case: &Case| Some(case.change)),
        right("old", |case: &Case| case.old.map(seconds)),
        right("new", |case: &Case| case.new.map(seconds)),
        right("time", |case: &Case| Some(signed_percent(case.new? / case.old? - 1.0))),
        right("margin", |case: &Case| case.margin.map(percent)),
        left("", |case: &Case| Some(case.labels.iter().join(", "))),
    ]
}

pub(super) fn when(started: &Timestamp) -> String {
    started.strftime("%Y-%m-%d %H:%M").to_string()
}

/// Taller is slower. The scale spans at least a tenth, so that noise stays flat.
fn sparkline(points: &[Point]) -> String {
    let times = points[points.len().saturating_sub(MOST_POINTS)..].iter().map(|point| point.seconds);
    let least = times.clone().fold(f64::INFINITY, f64::min);
    let range = times.clone().fold(1.1 * least, f64::max) - least;
    times.map(|time| BARS[((time - least) / range * (BARS.len() - 1) as f64).round() as usize]).collect()
}

pub(super) fn story(Track { pattern, slow_runs, points, .. }: &Track) -> String {
    match pattern {
        Pattern::Step => format!("slower since {}", when(&slow_runs[0])),
        Pattern::Repeated => format!("repeatedly slow: {} of {} runs", slow_runs.len(), points.len()),
        Pattern::Drift => format!("drift over {} runs", points.len()),
        Pattern::Once => format!("slow once, on {}", when(&slow_runs[0])),
        Pattern::Steady => "steady".to_owned(),
    }
}

pub(super) fn host_columns() -> Vec<Column<'static, Offender>> {
    vec![
        left("host", |host: &Offender| Some(host.host.clone())),
        left("listed in", |host: &Offender| {
            Some(format!("{} of {} runs", host.listed_runs.len(), host.runs))
        }),
        left("last on", |host: &Offender| host.listed_runs.last().map(when)),
        left("for", |host: &Offender| Some(host.codes.iter().join(", "))),
    ]
}

/// The hardware by its pattern, and the runs' number and dates.
pub(super) fn span(History { runs, hardware, .. }: &History) -> String {
    let span = runs.first().into_iter().chain(runs.last()).map(when).join(" to ");
    let counts = hardware.iter().map(|track| track.pattern).dedup_with_count();
    let counts = counts.map(|(count, pattern)| format!("{count} {pattern}")).join(", ");
    format!("{counts}; {} runs, {span} UTC", runs.len())
}

pub fn history(history: &History) -> String {
    let History { regressed, hardware, hosts, .. } = history;
    let track_table = |tracks: &[&Track]| {
        let columns = vec![
            left("hardware", |track: &Track| Some(track.hardware.clone())),
            left("history", |track: &Track| Some(story(track))),
            right("time", |track: &Track| Some(signed_percent(track.change))),
            left("runs", |track: &Track| Some(sparkline(&track.points))),
            left("case", |track: &Track| Some(track.case.clone())),
        ];
        table(tracks, columns)
    };
    join(&[
        format!("{}: {}\n", headline(*regressed), span(history)),
        first_rows(hosts, |hosts| table(hosts, host_columns())),
        first_rows(hardware, track_table),
    ])
}
