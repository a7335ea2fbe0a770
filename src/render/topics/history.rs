//! Each GPU's, link's and host's record over many runs.

use itertools::Itertools;
use jiff::Timestamp;
use maud::{Markup, html};

use super::compare::headline;
use crate::{
    error::Exit,
    render::{
        View,
        block::{Block, Document, Topic, first_rows},
        chart::{Axis, Chart, Figure, Hue, Line, MOST_LINES, Mark, Pen, Tick, Width, heat, heights},
        words::{first_few, plural},
    },
    report::HostStatus,
    types::{
        HostList,
        units::{Quantity, ratio, seconds, signed_percent},
    },
    verdict::history::{FleetChange, History, Offender, Pattern, Point, Track},
};

/// A table's row shows the latest runs, up to this many.
const MOST_RUNS: usize = 40;
const MOST_DIFFERENCES: usize = 6;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn document(history: &History, view: View) -> Document {
    let History { regressed, runs, fleet_changes, hardware, hosts, .. } = history;
    let (steady, changed): (Vec<_>, Vec<_>) =
        hardware.iter().partition(|track| track.pattern == Pattern::Steady);
    let alone = changed.iter().copied().filter(|track| !track.fleet_wide).collect_vec();
    let mut lines = gaps(history);
    lines.extend(fleet_changes.iter().map(|change| fleet_line(change, &hardware[change.example])));
    let answer = match (lines.first(), &changed[..], &hosts[..]) {
        (Some(line), ..) => line.clone(),
        (_, [only], _) => format!("{}: {}", only.hardware, story(only)),
        (_, [_, ..], _) => {
            format!("{} of {} GPUs, ranks, links and groups have been slow", changed.len(), hardware.len())
        }
        (_, [], [_, ..]) => format!("{} faulty or unchecked in some run", plural(hosts.len(), "host")),
        (_, [], []) => format!("Nothing has slowed over {} runs", runs.len()),
    };
    let mut blocks = vec![Block::Figures(Vec::from_iter(chart(
        runs,
        if changed.is_empty() { &steady } else { &changed },
    )))];
    blocks.extend(changed.first().map(|_| Block::Drawing(heat::scale("its baseline"))));
    blocks.extend(track_table(runs, if view == View::Text { alone } else { changed }, view));
    if matches!(view, View::Html | View::Tables) {
        blocks.push(Block::folded(format!("{} steady", steady.len()), track_table(runs, steady, view)));
    }
    let topics = vec![
        Topic::new("The fleet", [Block::Lines(lines)]),
        Topic::new("Hardware over time", blocks),
        Topic::new("Listed hosts", host_table(runs, hosts, view)),
    ];
    Document { headline: headline(*regressed, counts(history), answer), topics }
}

/// What the latest run leaves unknown.
fn gaps(History { unreadable, absent_hosts, latest_outcome, .. }: &History) -> Vec<String> {
    let mut lines = unreadable
        .iter()
        .map(|file| format!("{file} may be the latest run, and cannot be read"))
        .collect_vec();
    if !absent_hosts.is_empty() {
        lines.push(format!("absent from the latest run: {}", HostList(absent_hosts.clone()).brief()));
    }
    if let Some(outcome) = latest_outcome.filter(|outcome| outcome.exit() != Exit::Fine) {
        lines.push(format!("the outcome of the latest run is {outcome}"));
    }
    lines
}

/// As in `all 16 GPUs: slower since 2026-02-05 01:00, +30% in CASE; then driver changed from 550 to 560`.
fn fleet_line(FleetChange { hardware, change, differences, .. }: &FleetChange, example: &Track) -> String {
    let value = |value: &Option<String>| value.clone().unwrap_or("nothing".to_owned());
    let changed =
        differences.iter().map(|one| format!("{} from {} to {}", one.what, value(&one.old), value(&one.new)));
    let cause = match differences[..] {
        [] => "no recorded software or setting changed in that run".to_owned(),
        _ => format!("changed in that run: {}", first_few(changed, MOST_DIFFERENCES)),
    };
    format!("{hardware}: {}, {} in {}; {cause}", story(example), signed_percent(*change), example.case)
}

/// The hardware by its pattern, and the runs' number and dates.
fn counts(History { runs, hardware, .. }: &History) -> String {
    let span = runs.first().into_iter().chain(runs.last()).map(when).join(" to ");
    let counts = hardware.iter().map(|track| track.pattern).dedup_with_count();
    let words = |pattern| match pattern {
        Pattern::Step => "suddenly slower",
        Pattern::Repeated => "repeatedly slow",
        Pattern::Drift => "gradually slower",
        Pattern::Once => "slow once",
        Pattern::Steady => "steady",
    };
    let counts = counts.map(|(count, pattern)| format!("{count} {}", words(pattern))).join(", ");
    format!("{counts}; {} runs, {span} UTC", runs.len())
}

fn when(started: &Timestamp) -> String {
    started.strftime("%Y-%m-%d %H:%M").to_string()
}

fn story(Track { pattern, current, slow_runs, points, .. }: &Track) -> String {
    let story = match pattern {
        Pattern::Step => format!("slower since {}", when(&slow_runs[0])),
        Pattern::Repeated => format!("repeatedly slow: {} of {} runs", slow_runs.len(), points.len()),
        Pattern::Drift => format!("drift over {} runs", points.len()),
        Pattern::Once => format!("slow once, on {}", when(&slow_runs[0])),
        Pattern::Steady => return "steady".to_owned(),
    };
    if *current { story } else { format!("{story} (past)") }
}

fn track_table(runs: &[Timestamp], tracks: Vec<&Track>, view: View) -> [Block; 2] {
    let cells = |track: &Track| {
        let baseline = track.baseline_seconds;
        Some(run_cells(runs, |run| {
            let slowdown = track.points.iter().find(|point| point.started == *run)?.seconds / baseline;
            let is_slow = track.pattern == Pattern::Drift || track.slow_runs.contains(run);
            let level = if is_slow { heat::level(slowdown) } else { 0 };
            Some(
                html! { i class={ "slow" (level) } title={ (when(run)) ": " (ratio(slowdown)) "× as long" } {} },
            )
        }))
    };
    first_rows(tracks, view.most_rows(), |table| {
        table
            .left("hardware", |track| Some(&track.hardware))
            .left("history", |track| Some(story(track)))
            .right("time", |track| Some(signed_percent(track.change)))
            .left("runs", |track| Some(sparkline(&track.points)))
            .drawn(cells)
            .left("case", |track| Some(&track.case))
    })
}

fn host_table(runs: &[Timestamp], hosts: &[Offender], view: View) -> [Block; 2] {
    let cell = |run: &Timestamp| html! { i class=(HostStatus::Faulty) title={ (when(run)) ": faulty or unchecked" } {} };
    first_rows(hosts, view.most_rows(), |table| {
        table
            .left("host", |host| Some(&host.host))
            .left("listed in", |host| Some(format!("{} of {} runs", host.listed_runs.len(), host.runs)))
            .left("last on", |host| host.listed_runs.last().map(when))
            .left("", |host| (!host.current).then_some("(past)"))
            .left("for", |host| Some(host.codes.iter().join(", ")))
            .pictures("runs", |host| {
                Some(run_cells(runs, |run| host.listed_runs.contains(run).then(|| cell(run))))
            })
    })
}

/// A small box for each of the latest runs, which is blank where `cell` gives none.
fn run_cells(runs: &[Timestamp], cell: impl Fn(&Timestamp) -> Option<Markup>) -> Markup {
    let latest = &runs[runs.len().saturating_sub(MOST_RUNS)..];
    html! { span.runs { @for run in latest { (cell(run).unwrap_or(html! { i {} })) } } }
}

/// Taller is slower. The scale spans at least a tenth, so that noise stays flat.
fn sparkline(points: &[Point]) -> String {
    let times = points[points.len().saturating_sub(MOST_RUNS)..].iter().map(|point| point.seconds);
    let least = times.clone().fold(f64::INFINITY, f64::min);
    let range = times.clone().fold(1.1 * least, f64::max) - least;
    times.map(|time| BARS[((time - least) / range * (BARS.len() - 1) as f64).round() as usize]).collect()
}

/// The first few tracks, each against its own baseline.
fn chart(runs: &[Timestamp], tracks: &[&Track]) -> Option<Figure> {
    let tracks = tracks.chunks(MOST_LINES).next()?;
    let place = |started: &Timestamp| runs.partition_point(|run| run < started) as f64;
    let mut lines = Vec::new();
    for (index, track @ Track { hardware, case, pattern, points, .. }) in tracks.iter().enumerate() {
        let baseline = track.baseline_seconds;
        let marks = points.iter().map(|point| {
            let hover = format!("{hardware}\n{case}\n{} on {}", seconds(point.seconds), when(&point.started));
            Mark::at(place(&point.started), point.seconds / baseline).hover(hover)
        });
        let hue = if *pattern == Pattern::Steady { Hue::Reference } else { Hue::Slow };
        lines.push(Line::named(hardware, Pen::nth(hue, index, tracks.len()), marks));
    }
    let is_daily = runs.iter().map(|run| run.strftime("%F").to_string()).all_unique();
    let format = if is_daily { "%m-%d" } else { "%m-%d %H:%M" };
    let ticks = runs.iter().map(|run| Tick { value: place(run), label: run.strftime(format).to_string() });
    let dates = Axis::named("start of the run (UTC)", ticks.collect());
    let range = heights(&lines).fold(0.97, f64::min) - 0.02..heights(&lines).fold(1.1, f64::max) + 0.02;
    let slowdowns = Axis::linear("times as long as its baseline", Quantity::Number, range);
    let chart = Chart { width: 1100, height: 340, ..Chart::new(dates, slowdowns, lines) };
    Some(Figure::of_chart("Time of each run".to_owned(), chart).note("Higher is slower.").width(Width::Whole))
}
