//! Where a layer's step spends its time: its timeline, its POP efficiencies, and its communication against its speed.

use std::{cmp::Reverse, collections::HashSet};

use anyhow::Result;
use itertools::Itertools;
use maud::html;

use super::parts::{
    Contrast, Figure, Key, MOST_FIGURES, MOST_LINES, Section, bar, css_percent, figures, legend,
    share_column, stretch, usable,
};
use crate::{
    render::{
        chart::{Axis, Chart, Hue, Line, Mark, Pen, Quantity, css, heights, text_width},
        labelled,
        table::{html_table, left, right},
        text::{
            self, plural, pop,
            step::{OperationRow, operations},
        },
    },
    report::{
        BenchmarkName, Interval, Record, Report,
        case::{LayerCase, overlap_name},
    },
    types::{
        LayerKind, Phase, ScalingMode,
        units::{flop_rate, ratio, seconds},
    },
};

/// About how wide a timeline is, and how much of that an operation needs to show the start of a long name.
const TRACK_PIXELS: f64 = 950.0;
const NAME_PIXELS: f64 = 50.0;
/// Only the first is shown without a click.
const MOST_STEPS: usize = 8;

pub fn section(report: &Report) -> Result<Section> {
    let steps = steps(report);
    let first = steps.iter().take(1).flat_map(Step::figures).collect_vec();
    let across_cases = against_speed(report)?.into_iter().chain(efficiencies(report)).collect_vec();
    let body = html! {
        (figures(&first))
        @if steps.len() > 1 {
            details {
                summary { (plural(steps.len() - 1, "more step")) }
                @for step in &steps[1..] { (figures(&step.figures())) }
            }
        }
        (figures(&across_cases))
    };
    Ok(Section::new("Inside a step", body))
}

/// A point of weak scaling is a layer that no model has.
fn is_weak(record: &Record) -> bool {
    record.case.of().is_some_and(|case: &LayerCase| case.mode == Some(ScalingMode::Weak))
}

/// A result that has a timeline.
struct Step<'a> {
    report: &'a Report,
    record: &'a Record,
    case: &'a LayerCase,
}

/// The steps that are most like a model's come first: a block's, on the most ranks, and the fastest.
fn steps(report: &Report) -> Vec<Step<'_>> {
    let timed = usable(report).filter(|record| !record.timeline.is_empty());
    let distinct = timed.unique_by(|record| record.seconds.map(|time| time.median.to_bits()));
    let steps = distinct.filter_map(|record| Some(Step { report, record, case: record.case.of()? }));
    let likeness = |&Step { record, case, .. }: &Step| {
        (
            !is_weak(record),
            case.kind == LayerKind::Block,
            record.rank_count,
            record.rate().map(|rate| rate as u64),
        )
    };
    steps.sorted_by_key(|step| Reverse(likeness(step))).take(MOST_STEPS).collect()
}

/// One queue of one step.
struct Lane<'a> {
    name: String,
    intervals: Vec<&'a Interval>,
}

impl Step<'_> {
    fn figures(&self) -> Vec<Figure> {
        let rows = operations(self.report, self.record);
        let passes = rows.iter().map(|row| row.phase).unique().map(|phase| self.operations(&rows, phase));
        self.timeline().into_iter().chain(passes).collect()
    }

    fn hue(&self, interval: &Interval) -> Hue {
        let rank = self.report.ranks.get(self.record.timeline[0].rank);
        match rank.is_some_and(|rank| interval.is_memory_bound(&rank.device, self.case.dtype)) {
            _ if interval.communicates => Hue::Communication,
            true => Hue::Memory,
            false => Hue::Compute,
        }
    }

    /// The operations of one pass, with bars on the scale of the whole step's.
    fn operations(&self, all: &[OperationRow], phase: Phase) -> Figure {
        let longest = all.iter().map(|row| row.seconds).fold(0.0, f64::max);
        let intervals = &self.record.timeline[0].overlapped;
        let bars = left("", |row: &OperationRow| Some(row.seconds)).drawn(|row| {
            let first = intervals.iter().find(|interval| interval.name == row.name && interval.phase == phase);
            html! { @if let Some(first) = first { (bar(row.seconds / longest, &css(self.hue(first).colour()))) } }
        });
        let columns =
            text::step::columns().into_iter().filter(|column| column.heading() != "pass").chain([bars]);
        let rows = all.iter().filter(|row| row.phase == phase).collect_vec();
        Figure::new(
            labelled(format!("The {phase} pass"), &[self.record]),
            html_table(&rows, columns.collect()),
        )
    }

    /// One rank's step, over the same step with no overlap.
    fn timeline(&self) -> Option<Figure> {
        let Self { record, case, .. } = *self;
        let line = &record.timeline[0];
        let resolved = &record.resolved;
        let ran = overlap_name(resolved.overlap?, resolved.chunks, resolved.comm_sms);
        let mut lanes = Vec::new();
        for (overlap, step) in [(ran.as_str(), &line.overlapped), ("none", &line.serial)] {
            let prefix = if record.rank_count > 1 { format!("overlap {overlap}, ") } else { String::new() };
            let queues = step
                .iter()
                .into_group_map_by(|interval| interval.queue)
                .into_iter()
                .sorted_by_key(|&(queue, _)| queue);
            lanes.extend(
                queues.map(|(queue, intervals)| Lane { name: format!("{prefix}queue {queue}"), intervals }),
            );
        }
        let all = || lanes.iter().flat_map(|lane| &lane.intervals);
        let axis = Axis::linear(
            "time",
            Quantity::Seconds,
            0.0..all().map(|interval| interval.end).reduce(f64::max)?,
        );
        let hues =
            [(Hue::Compute, "compute"), (Hue::Memory, "memory-bound"), (Hue::Communication, "communication")];
        let present = hues.into_iter().filter(|&(hue, _)| all().any(|interval| self.hue(interval) == hue));
        let keys =
            present.map(|(hue, name)| Key { name: name.to_owned(), colour: css(hue.colour()) }).collect_vec();
        let body = html! {
            (legend(&keys))
            div.rows.timeline {
                @for Lane { name, intervals } in &lanes {
                    span { (name) }
                    span.track {
                        @for interval @ Interval { name, phase, start, end, .. } in intervals {
                            @let share = axis.share(end - start);
                            i style=(stretch(axis.share(*start), share, self.hue(interval)))
                                title={ (name) ", " (phase) "\n" (seconds(end - start)) " from " (seconds(*start)) } {
                                    @if share * TRACK_PIXELS > NAME_PIXELS.min(text_width(name) + 6.0) { (name) }
                                }
                        }
                    }
                }
                span { small { (axis.title) } }
                div.ruler {
                    @for tick in &axis.ticks {
                        small style={ "left:" (css_percent(axis.share(tick.value))) } { (tick.label) }
                    }
                }
            }
        };
        let caption = labelled(format!("Timeline of {} on kernel {}", case.title(), case.kernel), &[record]);
        let figure = Figure::new(caption, body).wide();
        Some(if record.rank_count > 1 {
            figure.note(format!("Rank {} of {}.", line.rank, record.rank_count))
        } else {
            figure
        })
    }
}

/// The efficiencies of the layers that are in no scaling table.
fn efficiencies(report: &Report) -> Option<Figure> {
    let records = usable(report)
        .filter(|record| record.benchmark() == BenchmarkName::Tp && pop::applies(record))
        .collect_vec();
    let words = |record: &&Record| {
        let case: &LayerCase = record.case.of()?;
        Some(vec![case.title(), case.kernel.to_string(), format!("overlap {}", case.overlap_name())])
    };
    let names = Contrast::of(&records.iter().filter_map(words).collect_vec());
    let rows = names.own.iter().zip(records.iter().copied()).collect_vec();
    type Row<'a> = (&'a String, &'a Record);
    let mut columns = vec![
        left("", |(name, _): &Row| Some(name.to_string())),
        right("ranks", |(_, record): &Row| Some(record.rank_count)),
    ];
    columns.extend(pop::FACTORS.map(|pop::Factor { name, value }| {
        share_column(name, move |(_, record): &Row| value(record.pop.as_ref()?))
    }));
    let caption = labelled("POP efficiencies", &records);
    let figure = Figure::new(caption, html_table(&rows.iter().collect_vec(), columns))
        .note([names.shared.as_str(), pop::FORMULA].iter().filter(|part| !part.is_empty()).join(": "));
    (!rows.is_empty()).then_some(Figure { is_wide: names.own.iter().any(|name| name.len() > 12), ..figure })
}

/// The faster a layer's kernel, the more its communication weighs.
fn against_speed(report: &Report) -> Result<Vec<Figure>> {
    let shared = usable(report).filter(|record| record.rank_count > 1 && !is_weak(record));
    let shared = shared.filter(|record| record.metrics.communication_to_compute > Some(0.0));
    let layers = Record::grouped(shared, |record| record.case.of().map(LayerCase::title));
    layers
        .into_iter()
        .filter_map(|records| layer_against_speed(records).transpose())
        .take(MOST_FIGURES)
        .collect()
}

/// A line for each width and overlap that ran on several kernels.
fn layer_against_speed(records: Vec<&Record>) -> Result<Option<Figure>> {
    let title = records[0].case.of().map(LayerCase::title).unwrap_or_default();
    let words = |record: &Record| {
        let case: &LayerCase = record.case.of()?;
        Some(vec![format!("{} ranks", record.rank_count), format!("overlap {}", case.overlap_name())])
    };
    let kernel = |record: &Record| record.case.of().map(|case: &LayerCase| case.kernel);
    let mut layers = Record::grouped(records, words);
    layers.retain(|records| !records.iter().map(|record| kernel(record)).all_equal());
    layers.sort_by_key(|records| Reverse(records[0].rank_count));
    layers.truncate(MOST_LINES);
    if layers.is_empty() {
        return Ok(None);
    }
    let names = Contrast::of(&layers.iter().filter_map(|records| words(records[0])).collect_vec());
    let mark = |record: &&Record| {
        let rate = record.rate()? * record.seconds?.median / record.metrics.compute_seconds?;
        let weight = record.metrics.communication_to_compute?;
        let hover =
            format!("{}\n{}, communication {} times compute", record.name, flop_rate(rate), ratio(weight));
        Some(Mark::at(rate, weight).hover(hover).label(kernel(record)?))
    };
    let line = |(index, (records, name)): (usize, (&Vec<&Record>, &String))| {
        let marks = records
            .iter()
            .unique_by(|record| kernel(record))
            .filter_map(mark)
            .sorted_by(|a, b| a.x.total_cmp(&b.x));
        Line::named(name, Pen::nth(Hue::Communication, index, layers.len()), marks)
    };
    let mut lines = layers.iter().zip(&names.own).enumerate().map(line).collect_vec();
    // A kernel is at about the same rate on every line, so its name is printed once.
    let mut named = HashSet::new();
    for mark in lines.iter_mut().flat_map(|line| &mut line.marks) {
        mark.label.take_if(|label| !named.insert(label.clone()));
    }
    let rates = lines.iter().flat_map(|line| &line.marks).map(|mark| mark.x);
    let speed = Axis::logarithmic("the kernels' rate per rank", Quantity::FlopRate, rates);
    let weight = Axis::logarithmic("communication / compute", Quantity::Number, heights(&lines));
    let caption = labelled("Communication against kernel speed", &layers.concat());
    Ok(Some(
        Figure::of_chart(caption, Chart::new(speed, weight, lines))?
            .note(format!("{title} {}", names.shared)),
    ))
}
