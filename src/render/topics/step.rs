//! Where a layer's step spends its time: its timeline, its operations and its POP efficiencies.

use std::{cmp::Reverse, collections::HashSet};

use itertools::Itertools;
use maud::html;

use super::{grouped, pop, usable};
use crate::{
    layer::GRADIENT_QUEUE,
    render::{
        View,
        block::{Block, Table, Topic},
        chart::{
            Axis, Chart, Figure, Hue, Line, MOST_FIGURES, MOST_LINES, Mark, Pen, Stretch, Width, bar,
            heights, lanes, legend,
        },
        words::{Contrast, labelled, plural},
    },
    report::{
        BenchmarkName, Interval, Record, Report, Timeline,
        case::{LayerCase, overlap_name},
    },
    types::{
        LayerKind, Overlap, ScalingMode,
        units::{Quantity, byte_rate, flop_rate, ratio, seconds},
    },
};

const MOST_STEPS_IN_TEXT: usize = 4;
const MOST_STEPS_ON_PAGE: usize = 8;
pub const OVERLAP_KEY: &str =
    "an overlap such as chunked4-sms16: its kind, its 4 chunks, and the 16 SMs that it leaves to NCCL";

/// For text: the step of the fastest result of each layer and width.
pub fn fastest(report: &Report, records: &[&Record], view: View) -> Vec<Block> {
    let time = |step: &Step| step.record.seconds.map_or(f64::INFINITY, |seconds| seconds.median);
    let steps = records.iter().filter_map(|record| Step::of(report, record));
    let alike = grouped(steps, |step| (step.case.title(), step.record.rank_count)).into_iter();
    let fastest = alike.filter_map(|steps| steps.into_iter().min_by(|a, b| time(a).total_cmp(&time(b))));
    let mut blocks = fastest.take(MOST_STEPS_IN_TEXT).flat_map(|step| step.blocks()).collect_vec();
    blocks.extend(pop::efficiencies(records.iter().copied(), view));
    blocks.push(key(records));
    blocks
}

/// For a page. It opens with the step that is most like a model's: a block's, on the most ranks, and the fastest.
pub fn topic(report: &Report) -> Topic {
    let steps = usable(report).filter_map(|record| Step::of(report, record));
    let distinct = steps.unique_by(|step| step.record.seconds.map(|time| time.median.to_bits()));
    let likeness = |&Step { record, case, .. }: &Step| {
        let rate = record.rate().map(|rate| rate as u64);
        (!is_weak(record), case.kind == LayerKind::Block, record.rank_count, rate)
    };
    let mut steps = distinct.sorted_by_key(|step| Reverse(likeness(step))).take(MOST_STEPS_ON_PAGE);
    let mut blocks = steps.next().iter().flat_map(Step::blocks).collect_vec();
    blocks.push(Block::folded(plural(steps.len(), "more step"), steps.flat_map(|step| step.blocks())));
    blocks.push(Block::Figures(against_speed(report)));
    let of_tp = usable(report).filter(|record| record.benchmark() == BenchmarkName::Tp);
    blocks.extend(pop::efficiencies(of_tp, View::Html));
    blocks.push(key(&usable(report).filter(|record| !record.timeline.is_empty()).collect_vec()));
    Topic::new("Inside a step", blocks)
}

/// What the terms in the tables of these layers mean, as far as those have them.
fn key(records: &[&Record]) -> Block {
    let any = |applies: fn(&Record) -> bool| records.iter().any(|record| applies(record));
    let terms = [
        (any(has_overlap_settings), OVERLAP_KEY),
        (
            any(ran_another_overlap),
            "an overlap in brackets: the one that ran, since `best` chose it or one rank has none",
        ),
        (
            any(|record| record.rank_count > 1),
            "exposed: what communication adds to the step; hidden: how much of that without overlap is saved",
        ),
        (
            any(|record| record.timeline.iter().any(|line| !line.serial.is_empty())),
            "alone: an operation's time in the step without overlap; slowdown: its time in this step over that",
        ),
        (
            any(|record| {
                record.timeline.iter().flat_map(|line| &line.overlapped).any(|own| own.wait.is_some())
            }),
            "waiting: the part of a fused GEMM's time in which it lacks its input. Slowdown and rate leave it out",
        ),
    ];
    Block::lines(terms.into_iter().filter(|(applies, _)| *applies).map(|(_, line)| line.to_owned()))
}

fn has_overlap_settings(record: &Record) -> bool {
    let asked = record.case.of().and_then(|case: &LayerCase| case.chunks.or(case.comm_sms));
    asked.or(record.resolved.chunks).or(record.resolved.comm_sms).is_some()
}

fn ran_another_overlap(record: &Record) -> bool {
    let asked = record.case.of().map(|case: &LayerCase| case.overlap);
    record.resolved.overlap != asked && (record.rank_count > 1 || asked != Some(Overlap::Best))
}

/// A point of weak scaling is a layer that no model has, unless it has replicas.
fn is_weak(record: &Record) -> bool {
    record.case.of().is_some_and(|case: &LayerCase| case.mode == Some(ScalingMode::Weak) && case.tp.is_none())
}

/// A result that has a timeline.
struct Step<'a> {
    report: &'a Report,
    record: &'a Record,
    case: &'a LayerCase,
}

impl<'a> Step<'a> {
    fn of(report: &'a Report, record: &'a Record) -> Option<Self> {
        let case = record.case.of().filter(|_| !record.timeline.is_empty())?;
        Some(Self { report, record, case })
    }

    fn blocks(&self) -> [Block; 4] {
        [
            Block::Heading(format!("step of {}", self.record.name)),
            Block::Figures(Vec::from_iter(self.timeline())),
            self.operations(),
            Block::Lines(self.record.pop.as_deref().map(pop::products).unwrap_or_default()),
        ]
    }

    fn is_memory_bound(&self, interval: &Interval) -> bool {
        let rank = self.report.ranks.get(self.record.timeline[0].rank);
        rank.is_some_and(|rank| interval.is_memory_bound(&rank.device, self.case.dtype))
    }

    fn hue(&self, interval: &Interval) -> Hue {
        if interval.communicates {
            Hue::Communication
        } else if self.is_memory_bound(interval) {
            Hue::Memory
        } else {
            Hue::Compute
        }
    }

    /// A row for all launches of each operation of the first timeline. With overlap, the shares add up to over 100%.
    /// The slowdown and the rate are of its work, without a fused GEMM's waits.
    fn operations(&self) -> Block {
        let Timeline { overlapped: intervals, serial, .. } = &self.record.timeline[0];
        let step = intervals.iter().map(|interval| interval.end).fold(f64::MIN_POSITIVE, f64::max);
        let operations = grouped(intervals, |interval| (&interval.name, interval.phase));
        let time = |launches: &[&Interval]| Interval::busy(launches.iter().copied());
        let longest = operations.iter().map(|launches| time(launches)).fold(0.0, f64::max);
        let wait = |launches: &[&Interval]| launches.iter().filter_map(|launch| launch.wait).sum1::<f64>();
        let work = |launches: &[&Interval]| time(launches) - wait(launches).unwrap_or(0.0);
        let alone = |launches: &[&Interval]| {
            let same =
                serial.iter().filter(|own| own.name == launches[0].name && own.phase == launches[0].phase);
            Some(Interval::busy(same)).filter(|&seconds| seconds > 0.0)
        };
        let rate = |launches: &[&Interval]| {
            let seconds = Some(work(launches)).filter(|&seconds| seconds > 0.0)?;
            let flops: Option<f64> = launches.iter().map(|launch| launch.flops).sum();
            let bytes: Option<f64> = launches.iter().map(|launch| launch.bytes).sum();
            match flops {
                Some(flops) if !self.is_memory_bound(launches[0]) => Some(flop_rate(flops / seconds)),
                _ => Some(byte_rate(bytes? / seconds)),
            }
        };
        Table::of(operations.iter().map(Vec::as_slice))
            .left("pass", |launches| Some(launches[0].phase))
            .left("operation", |launches| Some(&launches[0].name))
            .right("time", |launches| Some(seconds(time(launches))))
            .right("waiting", |launches| wait(launches).map(seconds))
            .right("alone", |launches| alone(launches).map(seconds))
            .right("slowdown", |launches| Some(ratio(work(launches) / alone(launches)?)))
            .right("share", |launches| Some(format!("{:.1}%", 100.0 * (time(launches) / step))))
            .right("rate", rate)
            .pictures("", |launches| Some(bar(time(launches) / longest, self.hue(launches[0]).colour())))
            .block()
    }

    /// One rank's step, over the same step with no overlap.
    fn timeline(&self) -> Option<Figure> {
        let record = self.record;
        let line = &record.timeline[0];
        let resolved = &record.resolved;
        let ran = overlap_name(resolved.overlap?, resolved.chunks, resolved.comm_sms);
        let mut queues_shown = Vec::new();
        for (overlap, step) in [(ran.as_str(), &line.overlapped), ("none", &line.serial)] {
            let prefix = if record.rank_count > 1 { format!("overlap {overlap}, ") } else { String::new() };
            let queues = grouped(step, |interval| interval.queue);
            for intervals in queues.into_iter().sorted_by_key(|lane| lane[0].queue) {
                let stretches =
                    intervals.iter().map(|&interval @ Interval { name, phase, start, end, .. }| Stretch {
                        name,
                        hover: format!("{name}, {phase}"),
                        start: *start,
                        end: *end,
                        hue: self.hue(interval),
                    });
                let lane = match intervals[0].queue {
                    GRADIENT_QUEUE if intervals[0].across_replicas => "replicas".to_owned(),
                    queue => format!("queue {queue}"),
                };
                queues_shown.push((format!("{prefix}{lane}"), stretches.collect_vec()));
            }
        }
        let all = || queues_shown.iter().flat_map(|(_, stretches)| stretches);
        let hues =
            [(Hue::Compute, "compute"), (Hue::Memory, "memory-bound"), (Hue::Communication, "communication")];
        let present = hues.into_iter().filter(|&(hue, _)| all().any(|stretch| stretch.hue == hue));
        let body = html! {
            (legend(&present.map(|(hue, name)| (name, hue.colour())).collect_vec()))
            (lanes(&queues_shown)?)
        };
        let rank = (record.rank_count > 1).then(|| format!("Rank {} of {}.", line.rank, record.rank_count));
        let figure = Figure::new(labelled("Timeline", &[record]), body).width(Width::Whole);
        Some(figure.note(rank.unwrap_or_default()))
    }
}

/// The faster a layer's kernel, the more its communication weighs.
fn against_speed(report: &Report) -> Vec<Figure> {
    let shared = usable(report).filter(|record| record.rank_count > 1 && !is_weak(record));
    let shared = shared.filter(|record| record.metrics.communication_to_compute > Some(0.0));
    let layers = Record::grouped(shared, |record| record.case.of().map(LayerCase::title));
    layers.into_iter().filter_map(layer_against_speed).take(MOST_FIGURES).collect()
}

/// A line for each width and overlap that ran on several kernels.
fn layer_against_speed(records: Vec<&Record>) -> Option<Figure> {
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
        return None;
    }
    let names = Contrast::of(layers.iter().filter_map(|records| words(records[0])));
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
        if !named.insert(mark.label.clone()) {
            mark.label = None;
        }
    }
    let rates = lines.iter().flat_map(|line| &line.marks).map(|mark| mark.x);
    let speed = Axis::logarithmic("the kernels' rate per rank", Quantity::FlopRate, rates);
    let weight = Axis::logarithmic("communication / compute", Quantity::Number, heights(&lines));
    let caption = labelled("Communication against kernel speed", &layers.concat());
    let note = format!("{title} {}", names.shared);
    Some(Figure::of_chart(caption, Chart::new(speed, weight, lines)).note(note))
}
