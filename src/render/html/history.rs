//! The pages of `compare`: two reports side by side, or the history of many.

use anyhow::Result;
use itertools::Itertools;
use jiff::Timestamp;
use maud::{Markup, html};

use super::{
    heat,
    parts::{Figure, MOST_LINES, Page, Section, Verdict, figures},
};
use crate::{
    render::{
        chart::{Axis, Chart, Hue, Line, Mark, Pen, Quantity, Tick, heights},
        comparison as words,
        comparison::when,
        table::{html_table, left, right},
        text::plural,
    },
    report::HostStatus,
    types::units::{ratio, seconds},
    verdict::{
        compare::{Change, Comparison},
        history::{History, Offender, Pattern, Track},
        speed::middle,
    },
};

/// Longer tables are cut. The JSON has every row.
const MOST_ROWS: usize = 200;
/// A table's row has a cell for each of the latest runs, up to this many.
const MOST_RUNS: usize = 60;

fn verdict(regressed: bool, answer: String, facts: String) -> Verdict {
    Verdict {
        status: Some(if regressed { HostStatus::Faulty } else { HostStatus::Ok }),
        outcome: words::headline(regressed).to_owned(),
        answer,
        details: html! { p.facts { (facts) } },
    }
}

fn first_rows<Row>(rows: &[&Row], table: impl FnOnce(&[&Row]) -> Markup) -> Markup {
    html! {
        (table(&rows[..rows.len().min(MOST_ROWS)]))
        @if rows.len() > MOST_ROWS { p.note { (rows.len() - MOST_ROWS) " more are in --format json." } }
    }
}

pub fn comparison(comparison: &Comparison) -> Result<String> {
    let Comparison { regressed, cases, hardware, new_findings, differences } = comparison;
    let (changed, unchanged): (Vec<_>, Vec<_>) = cases.iter().partition(|case| case.change < Change::Noisy);
    let table = |rows: &[&_]| first_rows(rows, |rows| html_table(rows, words::case_columns()));
    let findings = html! {
        @if !new_findings.is_empty() {
            ul.findings {
                @for finding in new_findings {
                    li.suspect { b { (finding.severity) " · " (finding.code) } " " (finding.message) }
                }
            }
        }
    };
    let sections = vec![
        Section::new("New findings", findings),
        Section::new("Changed cases", table(&changed)),
        Section::new("Slower hardware", table(&hardware.iter().collect_vec())),
        Section::new(
            "Changed settings",
            html_table(&differences.iter().collect_vec(), words::difference_columns()),
        ),
        Section::new("Other cases", table(&unchanged)),
    ];
    let answer = if *regressed {
        "The new run is worse than the old one"
    } else {
        "The new run is no worse than the old one"
    };
    Ok(Page { verdict: verdict(*regressed, answer.to_owned(), words::counts(comparison)), sections }.render())
}

pub fn history(history: &History) -> Result<String> {
    let History { regressed, runs, hardware, hosts } = history;
    let (steady, changed): (Vec<_>, Vec<_>) =
        hardware.iter().partition(|track| track.pattern == Pattern::Steady);
    let latest = &runs[runs.len().saturating_sub(MOST_RUNS)..];
    let drawn = if changed.is_empty() { &steady } else { &changed };
    let charts =
        if drawn.is_empty() { Vec::new() } else { vec![chart(runs, &drawn[..drawn.len().min(MOST_LINES)])?] };
    let track_table = |tracks: &[&Track]| first_rows(tracks, |tracks| track_table(latest, tracks));
    let of_hardware = html! {
        (figures(&charts))
        @if !changed.is_empty() { (heat::scale("its early runs")) (track_table(&changed)) }
        @if !steady.is_empty() { details { summary { (steady.len()) " steady" } (track_table(&steady)) } }
    };
    let sections = vec![
        Section::new("Hardware over time", of_hardware),
        Section::new(
            "Listed hosts",
            first_rows(&hosts.iter().collect_vec(), |hosts| host_table(latest, hosts)),
        ),
    ];
    let answer = match (&changed[..], &hosts[..]) {
        ([only], _) => format!("{}: {}", only.hardware, words::story(only)),
        ([_, ..], _) => {
            format!("{} of {} GPUs, ranks and links have been slow", changed.len(), hardware.len())
        }
        ([], [_, ..]) => format!("{} faulty or unchecked in some run", plural(hosts.len(), "host")),
        ([], []) => format!("Nothing has slowed over {} runs", runs.len()),
    };
    Ok(Page { verdict: verdict(*regressed, answer, words::span(history)), sections }.render())
}

/// The median of its first third, which a later step or drift does not move.
fn early_seconds(track: &Track) -> f64 {
    middle(track.points.iter().take(track.points.len().div_ceil(3)).map(|point| point.seconds))
}

fn chart(runs: &[Timestamp], tracks: &[&Track]) -> Result<Figure> {
    let place = |started: &Timestamp| runs.partition_point(|run| run < started) as f64;
    let line = |(index, track): (usize, &&Track)| {
        let early = early_seconds(track);
        let marks = track.points.iter().map(|point| {
            let hover = format!(
                "{}\n{}\n{} on {}",
                track.hardware,
                track.case,
                seconds(point.seconds),
                when(&point.started)
            );
            Mark::at(place(&point.started), point.seconds / early).hover(hover)
        });
        Line::named(
            &track.hardware,
            Pen::nth(
                if track.pattern == Pattern::Steady { Hue::Reference } else { Hue::Slow },
                index,
                tracks.len(),
            ),
            marks,
        )
    };
    let lines = tracks.iter().enumerate().map(line).collect_vec();
    let is_daily = runs.iter().map(|run| run.strftime("%F").to_string()).all_unique();
    let tick = |run: &Timestamp| Tick {
        value: place(run),
        label: run.strftime(if is_daily { "%m-%d" } else { "%m-%d %H:%M" }).to_string(),
    };
    let dates = Axis::named("start of the run (UTC)", runs.iter().map(tick).collect());
    let range = heights(&lines).fold(0.97, f64::min) - 0.02..heights(&lines).fold(1.1, f64::max) + 0.02;
    let chart =
        Chart::new(dates, Axis::linear("times as long as in its early runs", Quantity::Number, range), lines);
    Ok(Figure::of_chart("Time of each run", Chart { width: 1100, height: 340, ..chart })?
        .note("Higher is slower.")
        .wide())
}

/// One run's cell in a row.
struct RunCell {
    class: String,
    hover: String,
}

fn run_cells(runs: &[Timestamp], cell: impl Fn(&Timestamp) -> Option<RunCell>) -> Markup {
    html! {
        span.runs {
            @for run in runs {
                @if let Some(RunCell { class, hover }) = cell(run) {
                    i class=(class) title={ (when(run)) ": " (hover) } {}
                } @else {
                    i {}
                }
            }
        }
    }
}

fn track_table(runs: &[Timestamp], tracks: &[&Track]) -> Markup {
    let cells = |track: &Track| {
        let early = early_seconds(track);
        run_cells(runs, |run| {
            let slowdown = track.points.iter().find(|point| point.started == *run)?.seconds / early;
            let is_slow = track.pattern == Pattern::Drift || track.slow_runs.contains(run);
            let level = if is_slow { heat::level(slowdown) } else { 0 };
            Some(RunCell { class: format!("slow{level}"), hover: format!("{}× as long", ratio(slowdown)) })
        })
    };
    let columns = vec![
        left("hardware", |track: &Track| Some(track.hardware.clone())),
        left("history", |track: &Track| Some(words::story(track))),
        right("time", |track: &Track| Some(words::signed_percent(track.change))),
        left("runs", |track: &Track| Some(track.points.len())).drawn(cells),
        left("case", |track: &Track| Some(track.case.clone())),
    ];
    html_table(tracks, columns)
}

fn host_table(runs: &[Timestamp], hosts: &[&Offender]) -> Markup {
    let cells = |host: &Offender| {
        run_cells(runs, |run| {
            host.listed_runs.contains(run).then(|| RunCell {
                class: HostStatus::Faulty.to_string(),
                hover: "faulty or unchecked".to_owned(),
            })
        })
    };
    let mut columns = words::host_columns();
    columns.push(left("runs", |host: &Offender| Some(host.runs)).drawn(cells));
    html_table(hosts, columns)
}
