//! Charts of the tensor-parallel layer: how it scales, and where a step's time goes.

use crate::{
    render::text::{self, layer::series_title},
    report::{
        Interval, Pop, Record, Report, Series,
        case::{LayerCase, overlap_name},
    },
    types::{
        ScalingMode,
        units::{flop_rate, percent, ratio, seconds},
    },
};
use itertools::Itertools;
use maud::{Markup, html};
use plotly::common::Position;

use super::{
    MOST_SERIES,
    chart::{Axis, Chart, Point, Span, point},
    figure, labelled, share, usable,
};

/// A name in a box needs this share of a timeline's width for each of its letters.
const LETTER: f64 = 0.016;

fn series_name(series: &Series) -> String {
    let labels = series.points.iter().flat_map(|point| &point.labels).sorted().dedup();
    series_title(series) + &labels.map(|label| format!(" [{label}]")).join("")
}

/// Each series of several widths against its ideal, then the tables and the advice.
pub fn scaling(report: &Report) -> Vec<Markup> {
    let chart = |series: &Series| {
        let strong = series.mode == ScalingMode::Strong;
        let widths =
            series.points.iter().map(|at| (at.rank_count as f64, at.rank_count.to_string())).collect_vec();
        let ideal = |width: f64| if strong { width / series.base_rank_count as f64 } else { 100.0 };
        let mut guide = widths
            .iter()
            .map(|(width, _)| point(*width, ideal(*width), format!("ideal: {}", ideal(*width))))
            .collect_vec();
        guide.last_mut()?.label = "ideal".into();
        let axis = if strong {
            Axis::Steps(
                "speed-up (×)",
                guide.iter().map(|point| (point.at[1], point.at[1].to_string())).collect(),
            )
        } else {
            Axis::FromZero("efficiency (%)")
        };
        let mut chart = Chart::new(series_name(series), Axis::Steps("width (ranks)", widths), axis);
        chart.guide(&guide, Position::TopLeft);
        let points = series.points.iter().map(|at| {
            let hover = format!(
                "{} ranks: {} a step\nspeed-up {}, efficiency {}",
                at.rank_count,
                seconds(at.seconds),
                ratio(at.speedup),
                percent(at.efficiency)
            );
            point(at.rank_count as f64, if strong { at.speedup } else { 100.0 * at.efficiency }, hover)
        });
        chart.line(&series.mode.to_string(), &points.collect_vec());
        figure(chart)
    };
    let charts = report.scaling.iter().filter(|series| series.points.len() > 1).filter_map(chart);
    let advice = (!report.scaling.is_empty()).then(
        || html! { figure.wide { pre { (text::scaling(report, &text::common_labels(report), |_| true).join("\n")) } } },
    );
    charts.take(super::MOST_CHARTS - 1).chain(advice).collect()
}

/// Each factor with its depth in the tree: it is the product of those indented under it.
type Factor = (usize, &'static str, fn(&Pop) -> Option<f64>);

const FACTORS: [Factor; 8] = [
    (0, "global efficiency", |pop| pop.working().global),
    (1, "computation scalability", |pop| pop.working().computation_scalability),
    (1, "parallel efficiency", |pop| Some(pop.working().parallel)),
    (2, "communication", |pop| Some(pop.working().communication)),
    (2, "orchestration", |pop| Some(pop.device.as_ref()?.orchestration)),
    (2, "load balance", |pop| Some(pop.working().load_balance)),
    (3, "inside nodes", |pop| pop.device.is_none().then_some(pop.host.load_balance_in)),
    (3, "between nodes", |pop| pop.device.is_none().then_some(pop.host.load_balance_out)),
];

/// One tree per scaling series. A report without series gets one per layer.
pub fn pop(report: &Report) -> Vec<Markup> {
    let tree = |title: String, widths: Vec<(usize, &Pop)>| {
        let factors =
            FACTORS.iter().filter(|(.., factor)| widths.iter().any(|(_, pop)| factor(pop).is_some()));
        (!widths.is_empty()).then(|| {
            html! {
                figure {
                    figcaption { (title) }
                    table {
                        tr { th.words { "width (ranks)" } @for (width, _) in &widths { th { (width) } } }
                        @for (depth, name, factor) in factors {
                            tr {
                                td.words style={ "padding-left:" (12 + 18 * depth) "px" } { (name) }
                                @for (_, pop) in &widths { (share(factor(pop))) }
                            }
                        }
                    }
                }
            }
        })
    };
    if report.scaling.is_empty() {
        let of_record = |record: &Record| {
            tree(labelled(&record.name, &[record]), vec![(record.rank_count, record.pop.as_deref()?)])
        };
        return usable(report).filter_map(of_record).collect();
    }
    let of_series = |series: &Series| {
        tree(
            series_name(series),
            series.points.iter().filter_map(|at| Some((at.rank_count, at.pop.as_ref()?))).collect(),
        )
    };
    report.scaling.iter().filter_map(of_series).collect()
}

/// One rank's step for the widest cases, over the same step with no overlap.
pub fn timelines(report: &Report) -> Vec<Markup> {
    let timed = usable(report).filter(|record| !record.timeline.is_empty());
    let distinct = timed.unique_by(|record| record.seconds.map(|time| time.median.to_bits())).collect_vec();
    let widest = distinct.iter().map(|record| record.rank_count).max();
    distinct.into_iter().filter(|record| Some(record.rank_count) == widest).filter_map(timeline).collect()
}

fn timeline(record: &Record) -> Option<Markup> {
    let line = &record.timeline[0];
    let resolved = &record.resolved;
    let ran = overlap_name(resolved.overlap?, resolved.chunks, resolved.comm_sms);
    let steps = [(ran.as_str(), &line.overlapped), ("none", &line.serial)];
    let all = steps
        .iter()
        .flat_map(|&(name, step)| step.iter().map(move |interval| ((name, interval.queue), interval)));
    let rows = all
        .clone()
        .map(|(row, _)| row)
        .sorted_by_key(|&(name, queue)| (name != ran, queue))
        .dedup()
        .collect_vec();
    let length = all.clone().map(|(_, interval)| interval.end).fold(0.0, f64::max);
    let names = rows.iter().map(|(name, queue)| format!("{name}: {queue}")).collect();
    let case: &LayerCase = record.case.of()?;
    let layer = case.title();
    let kernel = case.kernel;
    let title =
        labelled(format!("{layer} on {kernel}, rank {} of {}", line.rank, record.rank_count), &[record]);
    let mut chart = Chart::new(title, Axis::FromZero("time (ms)"), Axis::Rows("overlap: queue", names));
    for (kind, communicating) in [("GEMM", false), ("transfer", true)] {
        let span = |(row, Interval { name, phase, start, end, .. }): ((&str, usize), &Interval)| Span {
            row: rows.iter().position(|known| *known == row).unwrap_or(0),
            ends: [start * 1e3, end * 1e3],
            hover: format!("{name}, {phase}\n{} from {}", seconds(end - start), seconds(*start)),
            label: Some(name.clone())
                .filter(|_| end - start > length * LETTER * name.len() as f64)
                .unwrap_or_default(),
        };
        chart.spans(
            kind,
            &all.clone()
                .filter(|(_, interval)| interval.communicates == communicating)
                .map(span)
                .collect_vec(),
        );
    }
    figure(chart)
}

/// The faster a layer's kernel, the more its communication weighs.
pub fn against_speed(report: &Report) -> Vec<Markup> {
    let shared = usable(report)
        .filter(|record| record.rank_count > 1 && record.metrics.communication_to_compute > Some(0.0));
    let layers = Record::grouped(shared, |record| {
        record.case.of().map(|case: &LayerCase| (case.title(), record.rank_count, case.overlap))
    });
    let speed = Axis::Log("the GEMMs' rate per rank (TFLOP/s)");
    let weight = Axis::Log("communication over compute (×)");
    let layers = layers
        .into_iter()
        .filter(|records| {
            !records.iter().map(|record| record.case.of().map(|case: &LayerCase| case.kernel)).all_equal()
        })
        .collect_vec();
    let mut chart = Chart::new(labelled("One layer on several kernels", &layers.concat()), speed, weight);
    for records in layers.iter().take(MOST_SERIES) {
        let place = |record: &&Record| {
            let rate = record.rate()? * record.seconds?.median / record.metrics.compute_seconds?;
            let weight = record.metrics.communication_to_compute?;
            let label = record.case.of::<LayerCase>()?.kernel.to_string();
            let hover = format!(
                "{}\n{}, communication {} times compute",
                record.name,
                flop_rate(rate),
                ratio(weight)
            );
            Some(Point { label, ..point(rate / 1e12, weight, hover) })
        };
        let points =
            records.iter().filter_map(place).sorted_by(|a, b| a.at[0].total_cmp(&b.at[0])).collect_vec();
        let title = records[0].case.of().map(LayerCase::title).unwrap_or_default();
        chart.line(&format!("{title}\non {} ranks", records[0].rank_count), &points);
    }
    figure(chart).into_iter().collect()
}
