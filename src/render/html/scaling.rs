//! How a layer scales: one chart and one table for all its kernels and overlaps.

use anyhow::Result;
use itertools::Itertools;
use maud::{Markup, html};

use super::parts::{Contrast, Figure, MOST_FIGURES, MOST_LINES, Section, figures, share_column};
use crate::{
    render::{
        chart::{Axis, Chart, Hue, Line, Mark, Pen, Quantity, heights},
        table::{Column, html_table, left, right},
        text::{self, advice, pop},
    },
    report::{Advice, Heads, Label, Point, Report, Series},
    types::{
        DeviceKind, ScalingMode, format_bytes,
        units::{percent, ratio, seconds, seconds_between},
    },
};

/// One layer in one mode, on each kernel and overlap.
struct Study<'a> {
    series: Vec<&'a Series>,
    names: Contrast,
}

/// A series of one width says nothing about scaling, and is left to the layer's table.
pub fn section(report: &Report) -> Result<Section> {
    let key = |series: &Series| (series.mode, series.device, series.layer.title(), series.layer.regime);
    let several = report.scaling.iter().filter(|series| series.points.len() > 1);
    let mut groups = several.clone().into_group_map_by(|series| key(series));
    let groups = several.filter_map(|series| groups.remove(&key(series))).collect_vec();
    let studies = groups.iter().flat_map(|group| group.chunks(MOST_LINES)).take(MOST_FIGURES).map(Study::of);
    let common = text::common_labels(report);
    let parts: Vec<Markup> = studies.map(|study| study.render(report, &common)).try_collect()?;
    Ok(Section::new("Scaling", html! { @for part in parts { (part) } }))
}

/// The page's answer, if the report is a prediction of scaling.
pub fn answer(report: &Report) -> Option<String> {
    let series = report.scaling.iter().find(|series| advice::applies(report, series))?;
    let Some((Advice { width, pipeline_stages }, model)) = series.advice.zip(series.layer.config()) else {
        return advice::sentences(series).into_iter().next();
    };
    let stages =
        if pipeline_stages > 1 { format!(" with {pipeline_stages} pipeline stages") } else { String::new() };
    Some(format!("Use width {width}{stages} for {model}"))
}

impl<'a> Study<'a> {
    fn of(series: &[&'a Series]) -> Self {
        let words = |Series { layer, .. }: &&Series| {
            let overlap = format!("overlap {}", layer.overlap_name());
            [layer.regime.to_string(), layer.kernel.to_string(), overlap]
                .into_iter()
                .chain(layer.comm.map(|comm| comm.to_string()))
                .collect()
        };
        Self { series: series.to_vec(), names: Contrast::of(&series.iter().map(words).collect_vec()) }
    }

    fn render(&self, report: &Report, common: &[Label]) -> Result<Markup> {
        let Series { mode, layer, device, .. } = self.series[0];
        let each = if *mode == ScalingMode::Weak { " per rank" } else { "" };
        let advised =
            self.series.iter().zip(&self.names.own).filter(|(series, _)| advice::applies(report, series));
        let sentences = advised.flat_map(|(series, name)| {
            advice::sentences(series).into_iter().map(move |sentence| (sentence, name))
        });
        let sentences = sentences.collect_vec();
        Ok(html! {
            div.study {
                h3 {
                    (if *mode == ScalingMode::Weak { "Weak" } else { "Strong" }) " scaling of "
                    (layer.title()) (each)
                    small { (self.names.shared) " on " (device) }
                }
                @for sentence in sentences.iter().map(|(sentence, _)| sentence).unique() {
                    @let names = sentences.iter().filter(|(own, _)| own == sentence).map(|(_, name)| name).collect_vec();
                    p.advice {
                        @if names.len() < self.series.len() { b { (names.iter().join(", ")) ": " } } (sentence)
                    }
                }
                @if self.series.iter().any(|series| series.has_unequal_cores()) {
                    p.advice {
                        "These widths had different numbers of cores per rank, so there is no advice on width."
                    }
                }
                (figures(&[self.speed()?, self.steps()?]))
                (self.table(common))
            }
        })
    }

    fn lines(&self, height: fn(&Point) -> f64) -> Vec<Line> {
        let kernels_differ = self.series.iter().map(|series| series.layer.kernel).all_unique();
        let line = |(index, (series, name)): (usize, (&&Series, &String))| {
            let mark = |point: &Point| {
                let figures = format!(
                    "{} per step, speed-up {}, efficiency {}",
                    seconds(point.seconds),
                    ratio(point.speedup),
                    percent(point.efficiency)
                );
                Mark::at(point.rank_count as f64, height(point)).hover(format!("{}\n{figures}", point.case))
            };
            let pen = if kernels_differ {
                Pen::of_kernel(series.layer.kernel)
            } else {
                Pen::nth(Hue::Compute, index, self.series.len())
            };
            Line::named(
                if name.is_empty() { series.layer.kernel.to_string() } else { name.clone() },
                pen,
                series.points.iter().map(mark),
            )
        };
        self.series.iter().zip(&self.names.own).enumerate().map(line).collect()
    }

    /// A caption, with the labels that any point has.
    fn labelled(&self, caption: &str) -> String {
        let points = self.series.iter().flat_map(|series| &series.points);
        let labels = points
            .flat_map(|point| &point.labels)
            .filter(|&&label| label != Label::Reused)
            .sorted()
            .dedup()
            .join(", ");
        if labels.is_empty() { caption.to_owned() } else { format!("{caption} [{labels}]") }
    }

    fn widths(&self) -> Axis {
        let widths = self.series.iter().flat_map(|series| &series.points).map(|point| point.rank_count);
        Axis::steps("width (ranks)", widths, |width| width.to_string())
    }

    /// Speed-up or efficiency, against the ideal.
    fn speed(&self) -> Result<Figure> {
        let widths = self.widths();
        let is_strong = self.series[0].mode == ScalingMode::Strong;
        let base = self.series.iter().map(|series| series.base_rank_count).min().unwrap_or(1) as f64;
        let ideal = widths
            .ticks
            .iter()
            .map(|tick| Mark::at(tick.value, if is_strong { tick.value / base } else { 1.0 }));
        let mut lines = vec![Line::named("ideal", Pen::guide(), ideal)];
        lines.extend(self.lines(if is_strong { |point| point.speedup } else { |point| point.efficiency }));
        let (caption, axis) = if is_strong {
            ("Speed-up", Axis::doubling("speed-up", heights(&lines)))
        } else {
            ("Efficiency", Axis::from_zero("efficiency", Quantity::Share, heights(&lines)))
        };
        Figure::of_chart(self.labelled(caption), Chart::new(widths, axis, lines))
    }

    /// The time of a step. A prediction has an upright line over its range.
    fn steps(&self) -> Result<Figure> {
        let range = |point: &Point| {
            let ends =
                [point.low_seconds?, point.high_seconds?].map(|end| Mark::at(point.rank_count as f64, end));
            Some(Line::unnamed(Pen::line(Hue::Compute.shade(0.0)), ends))
        };
        let mut lines = self.series.iter().flat_map(|series| &series.points).filter_map(range).collect_vec();
        let caption =
            if lines.is_empty() { "Time of a step" } else { "Time of a step, with the prediction's range" };
        lines.extend(self.lines(|point| point.seconds));
        let times = Axis::fitted("step", Quantity::Seconds, heights(&lines));
        Figure::of_chart(self.labelled(caption), Chart::new(self.widths(), times, lines))
    }

    fn table(&self, common: &[Label]) -> Markup {
        struct Row<'a> {
            name: &'a str,
            point: &'a Point,
        }
        let named = self.series.iter().zip(&self.names.own);
        let rows = named
            .flat_map(|(series, name)| series.points.iter().map(move |point| Row { name, point }))
            .collect_vec();
        let device = if self.series[0].device == DeviceKind::Cuda { "GPU" } else { "rank" };
        let mut columns: Vec<Column<Row>> = vec![
            left("", |row: &Row| Some(row.name.to_owned())),
            right("width", |row: &Row| Some(row.point.rank_count)),
            right("step", |row: &Row| Some(seconds(row.point.seconds))),
            right("range", |row: &Row| {
                Some(seconds_between(row.point.low_seconds?, row.point.high_seconds?))
            }),
            right("speed-up", |row: &Row| Some(ratio(row.point.speedup))),
            share_column("efficiency", |row: &Row| Some(row.point.efficiency)),
            right(format!("tokens/s per {device}"), |row: &Row| row.point.tokens_per_second.map(f64::round)),
            right("comm / compute", |row: &Row| row.point.communication_to_compute.map(ratio)),
            left("limited by", |row: &Row| row.point.limit.map(|limit| limit.to_string().replace('_', " "))),
            right(format!("memory per {device}"), |row: &Row| {
                let fit = row.point.fit?;
                let verdict = if fit.fits == Some(false) { ", too large" } else { "" };
                Some(format_bytes(fit.memory_bytes.unwrap_or(fit.state_bytes) as usize) + verdict)
            }),
            left("heads", |row: &Row| match row.point.fit?.heads {
                Heads::Divide => None,
                Heads::Replicated => Some("KV copied"),
                Heads::Uneven => Some("do not divide"),
            }),
            right("POP: compute", |row: &Row| {
                row.point.pop.as_ref()?.working().computation_scalability.map(percent)
            }),
        ];
        let factors = pop::FACTORS.into_iter().skip(1);
        columns.extend(factors.map(|factor| {
            right(factor.name, move |row: &Row| (factor.value)(row.point.pop.as_ref()?).map(percent))
        }));
        columns.push(left("", |row: &Row| {
            Some(row.point.labels.iter().filter(|label| !common.contains(label)).join(", "))
        }));
        html_table(&rows.iter().collect_vec(), columns)
    }
}
