//! Bus bandwidth against nodes: a table in text, and charts on a page.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::{
    figures::bus::{self, Point},
    render::{
        View,
        block::{Block, Table, Topic},
        chart::{Axis, Chart, Figure, Hue, Line, MOST_FIGURES, MOST_LINES, Mark, Pen, heights},
        words::{Contrast, bracketed, common_labels, hover, labelled, other_labels},
    },
    report::{FindingCode, Report},
    types::{
        format_bytes,
        units::{Quantity, byte_rate, seconds},
    },
};

const BREAKS_DOWN: &str = "breaks down";

/// The summary has only the longest curve.
pub fn topic(report: &Report, view: View) -> Topic {
    let mut curves = bus::curves(report).into_iter().map(widest_on_each_node_count).collect_vec();
    curves.retain(|curve| curve.len() > 1);
    curves.sort_by_key(|curve| Reverse(curve.len()));
    if view == View::Text {
        curves.truncate(1);
    }
    let tables = curves.iter().flat_map(|curve| table(report, curve));
    if view != View::Html {
        return Topic::new("Bus bandwidth", tables);
    }
    let shown = curves.chunks(MOST_LINES).take(MOST_FIGURES / 2);
    let charts = shown.flat_map(|curves| [bandwidth_chart(report, curves), latency_chart(curves)]).flatten();
    Topic::new("Bus bandwidth", [Block::Figures(charts.collect()), Block::folded("Tables", tables)])
}

fn widest_on_each_node_count(mut curve: Vec<Point>) -> Vec<Point> {
    curve.reverse();
    curve.dedup_by_key(|point| point.nodes);
    curve.reverse();
    curve
}

/// What tells a curve from others, apart from its message size.
fn words(curve: &[Point]) -> Vec<String> {
    let case = curve[0].case;
    let stride = case.stride.map(|stride| format!("stride {stride}"));
    [case.op.to_string(), case.comm.to_string(), case.dtype.to_string()].into_iter().chain(stride).collect()
}

fn words_with_size(curve: &[Point]) -> Vec<String> {
    [words(curve), vec![format_bytes(curve[0].case.bytes)]].concat()
}

fn breaks_down(report: &Report, point: &Point) -> bool {
    let mut cliffs = report.warnings().filter(|finding| finding.code == FindingCode::ScalingCliff);
    cliffs.any(|finding| finding.figures.get("case").is_some_and(|case| *case == point.record.name))
}

fn table(report: &Report, curve: &[Point]) -> [Block; 2] {
    let labels = curve.iter().flat_map(|point| &point.record.labels).unique();
    let title = format!("Bus bandwidth against nodes: {}", words_with_size(curve).join(", "));
    let table = Table::of(curve)
        .right("nodes", |point| Some(point.nodes))
        .right("ranks", |point| Some(point.record.rank_count))
        .right("groups", |point| Some(point.groups))
        .right("bus bandwidth", |point| Some(byte_rate(point.bytes_per_second)))
        .right("slowest group", |point| point.slowest().map(byte_rate))
        .right("latency", |point| point.latency.map(seconds))
        .left("", |point| breaks_down(report, point).then_some(BREAKS_DOWN));
    [Block::Heading(bracketed(title, other_labels(labels, &common_labels(report)))), table.block()]
}

fn bandwidth_chart(report: &Report, curves: &[Vec<Point>]) -> Option<Figure> {
    let mark = |point: &Point| {
        let mark = Mark::at(point.nodes as f64, point.bytes_per_second).hover(hover(point.record));
        Some(if breaks_down(report, point) { mark.label(BREAKS_DOWN) } else { mark })
    };
    let rates = |lines: &[Line]| Axis::from_zero("rate", Quantity::ByteRate, heights(lines));
    chart("Bus bandwidth of the median group", curves, words_with_size, mark, rates)
}

fn latency_chart(curves: &[Vec<Point>]) -> Option<Figure> {
    let mark =
        |point: &Point| Some(Mark::at(point.nodes as f64, point.latency?).hover(seconds(point.latency?)));
    let times = |lines: &[Line]| Axis::from_zero("time", Quantity::Seconds, heights(lines));
    chart("Latency of the smallest message", curves, words, mark, times)
}

/// Nothing unless some curve has two marks. A curve has the same pen in both charts.
fn chart(
    caption: &str,
    curves: &[Vec<Point>],
    words: fn(&[Point]) -> Vec<String>,
    mark: impl Fn(&Point) -> Option<Mark>,
    vertical: impl Fn(&[Line]) -> Axis,
) -> Option<Figure> {
    let names = Contrast::of(curves.iter().map(|curve| words(curve)));
    let line = |(index, (curve, name)): (usize, (&Vec<Point>, &String))| {
        Line::named(
            name,
            Pen::nth(Hue::of(curve[0].record), index, curves.len()),
            curve.iter().filter_map(&mark),
        )
    };
    let lines = curves.iter().zip(&names.own).enumerate().map(line);
    let lines = lines.filter(|line| line.marks.len() > 1).collect_vec();
    if lines.is_empty() {
        return None;
    }
    let nodes =
        Axis::steps("nodes", curves.iter().flatten().map(|point| point.nodes), |nodes| nodes.to_string());
    let records = curves.iter().flatten().map(|point| point.record).collect_vec();
    Some(
        Figure::of_chart(labelled(caption, &records), Chart::new(nodes, vertical(&lines), lines))
            .note(names.shared),
    )
}
