//! How a layer scales: what each width or number of replicas gives, what limits it, and whether its model would fit.

use itertools::Itertools;

use super::{grouped, pop, step};
use crate::{
    layer::WIDEST_BY_DEFAULT,
    render::{
        View,
        block::{Block, Table, Topic},
        chart::{Axis, Chart, Figure, Hue, Line, MOST_FIGURES, MOST_LINES, Mark, Pen, heights},
        words::{Contrast, bracketed, common_labels, other_labels, plural},
    },
    report::{BenchmarkName, Heads, Kind, Label, Point, Report, Series},
    types::{
        DeviceKind, LayerKind, ScalingMode, format_bytes,
        units::{Quantity, byte_rate, percent, ratio, seconds, seconds_between},
    },
};

const SEE_PLAN: &str =
    "For the layout to train with, ask `tpbench plan`: it also weighs pipelines, replicas and ZeRO.";
const POP_KEY: &str = "POP's factors: compute is the kernels' speed against the first row's, balance is load balance, comm is communication";

/// The series with at least `fewest_widths`. A page joins a layer's kernels and overlaps in one chart and one table.
pub fn topic(report: &Report, view: View, fewest_widths: usize) -> Topic {
    let shown = report.scaling.iter().filter(|series| series.points.len() >= fewest_widths);
    let mut blocks = Vec::new();
    if view == View::Html {
        let layers = grouped(shown, |series| {
            (series.mode, series.device, series.layer.title(), series.layer.tp, series.layer.regime)
        });
        for series in layers.iter().flat_map(|layer| layer.chunks(MOST_LINES)).take(MOST_FIGURES) {
            blocks.extend(Study::of(series).blocks(report, view));
        }
    } else {
        blocks.extend(shown.flat_map(|series| Study::of(&[series]).blocks(report, view)));
    }
    if !blocks.is_empty() {
        blocks.push(Block::lines(left_out(report).into_iter().chain(key(report))));
    }
    if matches!(view, View::Tables | View::Markdown) {
        blocks.extend(pop::efficiencies(report.measured(BenchmarkName::Scale), view));
    }
    Topic::new("Scaling", blocks)
}

/// The widths at which a run has not measured a layer, although the job has the ranks.
fn left_out(report: &Report) -> Vec<String> {
    let sharded =
        report.scaling.iter().filter(|series| series.layer.tp.is_none() && report.kind == Kind::Run);
    let widths = sharded.clone().flat_map(|series| &series.points).map(|point| point.rank_count);
    let widths = widths.sorted().dedup().collect_vec();
    let mut lines = Vec::new();
    let strong = sharded.filter(|series| series.mode == ScalingMode::Strong);
    for block in strong.filter_map(|series| series.layer.layer().block).unique() {
        lines.extend(widths.iter().filter(|&&width| !block.splits_over(width)).map(|width| {
            format!(
                "The block leaves out width {width}, which cannot divide its {} query and {} KV heads.",
                block.heads, block.kv_heads
            )
        }));
    }
    if widths.last() == Some(&WIDEST_BY_DEFAULT) && report.ranks.len() > WIDEST_BY_DEFAULT {
        lines.push(format!(
            "Widths above {WIDEST_BY_DEFAULT} are left out: `scale --ranks` runs them, and `scale --tp` adds replicas instead."
        ));
    }
    lines
}

/// What the terms in the series' titles and tables mean, as far as those have them.
fn key(report: &Report) -> impl Iterator<Item = String> {
    let has_settings =
        report.scaling.iter().any(|series| series.layer.chunks.or(series.layer.comm_sms).is_some());
    let has_pop = report.scaling.iter().flat_map(|series| &series.points).any(|point| point.pop.is_some());
    has_settings.then_some(step::OVERLAP_KEY).into_iter().chain(has_pop.then_some(POP_KEY)).map(str::to_owned)
}

/// What a prediction of scaling advises, in a few words.
pub fn answer(report: &Report) -> Option<String> {
    let series = report.scaling.iter().find(|series| gives_advice(report, series))?;
    advice(series).into_iter().next()
}

/// Advice comes from the series that are most like a model: strong before weak, and then a block before a part of one.
/// Those with replicas answer another question, so they compete only with each other.
fn gives_advice(report: &Report, series: &Series) -> bool {
    let likeness =
        |series: &Series| (series.mode == ScalingMode::Strong, series.layer.kind == LayerKind::Block);
    let mut rivals =
        report.scaling.iter().filter(|other| other.layer.tp.is_some() == series.layer.tp.is_some());
    !series.has_unequal_cores() && rivals.all(|other| likeness(other) <= likeness(series))
}

fn advice(series: &Series) -> Vec<String> {
    let mut usable = series.points.iter().filter(|point| point.is_usable());
    let has_replicas = series.layer.tp.is_some();
    let paying = series.pays_up_to.map(|ranks| {
        let size = if has_replicas { plural(ranks, "rank") } else { format!("width {ranks}") };
        match usable.find(|point| point.rank_count > ranks) {
            Some(Point { rank_count, efficiency, .. }) => {
                format!(
                    "Scaling stops paying past {size}: at {rank_count} the efficiency is {}.",
                    percent(*efficiency)
                )
            }
            None if has_replicas => format!("Scaling still pays at {size}, the most here."),
            None => format!("Scaling still pays at {size}, the widest usable one here."),
        }
    });
    let see_plan = series.layer.config().filter(|_| !has_replicas).map(|_| SEE_PLAN.to_owned());
    paying.into_iter().chain(see_plan).collect()
}

fn unequal_cores(series: &Series) -> Option<String> {
    let cores = series.points.iter().filter_map(|point| point.cores_per_rank).dedup().join(" and ");
    series.has_unequal_cores().then(|| format!(
        "These points had {cores} cores per rank, so there is no advice on width. Give every run the same cores per rank."
    ))
}

/// One layer in one mode, on one or more kernels and overlaps.
struct Study<'a> {
    title: String,
    /// Each with the words that tell it from the others.
    series: Vec<(&'a Series, String)>,
}

impl<'a> Study<'a> {
    fn of(series: &[&'a Series]) -> Self {
        let names = Contrast::of(series.iter().map(|Series { layer, base_rank_count, .. }| {
            let mut words = vec![layer.regime.to_string()];
            words.extend(layer.comm.map(|comm| comm.to_string()));
            words.extend([format!("kernel {}", layer.kernel), format!("overlap {}", layer.overlap_name())]);
            words.extend(
                (*base_rank_count > 1 && Some(*base_rank_count) != layer.tp)
                    .then(|| format!("against {base_rank_count} ranks")),
            );
            words
        }));
        let Series { mode, layer, .. } = series[0];
        let each = match (mode, layer.tp) {
            (ScalingMode::Strong, None) => String::new(),
            (ScalingMode::Weak, None) => " per rank".to_owned(),
            (ScalingMode::Strong, Some(tp)) => format!(" among replicas of width {tp}"),
            (ScalingMode::Weak, Some(tp)) => format!(" per replica of width {tp}"),
        };
        let title = format!("{mode} scaling: {}{each}, {}", layer.title(), names.shared);
        let short_names = names.own.iter().map(|name| name.replace("kernel ", ""));
        Self { title, series: series.iter().copied().zip(short_names).collect() }
    }

    fn blocks(&self, report: &Report, view: View) -> [Block; 6] {
        let advising = self.series.iter().filter(|(series, _)| gives_advice(report, series)).collect_vec();
        let with_fit = if view == View::Html || self.has_replicas() {
            rows(&self.series)
        } else {
            rows(advising.iter().copied())
        };
        let mut sentences = Vec::new();
        for (series, name) in advising {
            sentences.extend(advice(series).into_iter().map(|sentence| (sentence, name)));
        }
        // A sentence that does not hold for every series names those for which it does.
        let attributed = |alike: Vec<(String, &String)>| {
            let sentence = &alike[0].0;
            let names = alike.iter().map(|(_, name)| name).join(", ");
            if alike.len() < self.series.len() { format!("{names}: {sentence}") } else { sentence.clone() }
        };
        [
            Block::Heading(self.title.clone()),
            Block::Figures(
                [self.speed_chart(), self.step_chart()].into_iter().chain(self.exposure_chart()).collect(),
            ),
            speed_table(rows(&self.series), &common_labels(report)),
            Block::lines(self.series.iter().filter_map(|(series, _)| unequal_cores(series)).unique()),
            fit_table(with_fit, self.series[0].0.device),
            Block::lines(grouped(sentences, |(sentence, _)| sentence.clone()).into_iter().map(attributed)),
        ]
    }

    fn has_replicas(&self) -> bool {
        self.series[0].0.layer.tp.is_some()
    }

    fn points(&self) -> impl Iterator<Item = &Point> {
        self.series.iter().flat_map(|(series, _)| &series.points)
    }

    fn lines(&self, height: fn(&Point) -> f64) -> Vec<Line> {
        let kernels_differ = self.series.iter().map(|(series, _)| series.layer.kernel).all_unique();
        let mark = |point: &Point| {
            let hover = format!(
                "{}\n{} per step, speed-up {}, efficiency {}",
                point.case,
                seconds(point.seconds),
                ratio(point.speedup),
                percent(point.efficiency)
            );
            Mark::at(point.rank_count as f64, height(point)).hover(hover)
        };
        let mut lines = Vec::new();
        for (index, (Series { layer, points, .. }, name)) in self.series.iter().enumerate() {
            let pen = if kernels_differ {
                Pen::of_kernel(layer.kernel)
            } else {
                Pen::nth(Hue::Compute, index, self.series.len())
            };
            let name = if name.is_empty() { layer.kernel.to_string() } else { name.clone() };
            lines.push(Line::named(name, pen, points.iter().map(mark)));
        }
        lines
    }

    /// A chart over the widths, whose caption has the labels of any point.
    fn figure(&self, caption: &str, axis: Axis, lines: Vec<Line>) -> Figure {
        let labels = self.points().flat_map(|point| &point.labels).filter(|&&label| label != Label::Reused);
        let widths = self.points().map(|point| point.rank_count);
        let widths =
            Axis::steps(if self.has_replicas() { "ranks" } else { "width (ranks)" }, widths, |width| {
                width.to_string()
            });
        Figure::of_chart(bracketed(caption, labels.sorted().dedup()), Chart::new(widths, axis, lines))
    }

    /// Speed-up or efficiency, against the ideal.
    fn speed_chart(&self) -> Figure {
        let is_strong = self.series[0].0.mode == ScalingMode::Strong;
        let base = self.series.iter().map(|(series, _)| series.base_rank_count).min().unwrap_or(1) as f64;
        let widths = self.points().map(|point| point.rank_count).sorted().dedup().map(|width| width as f64);
        let ideal = widths.map(|width| Mark::at(width, if is_strong { width / base } else { 1.0 }));
        let mut lines = vec![Line::named("ideal", Pen::guide(), ideal)];
        if is_strong {
            lines.extend(self.lines(|point| point.speedup));
            self.figure("Speed-up", Axis::doubling("speed-up", heights(&lines)), lines)
        } else {
            lines.extend(self.lines(|point| point.efficiency));
            self.figure("Efficiency", Axis::from_zero("efficiency", Quantity::Share, heights(&lines)), lines)
        }
    }

    /// The time of a step. A prediction has an upright line over its range.
    fn step_chart(&self) -> Figure {
        let range = |point: &Point| {
            let ends =
                [point.low_seconds?, point.high_seconds?].map(|end| Mark::at(point.rank_count as f64, end));
            Some(Line::unnamed(Pen::line(Hue::Compute.shade(0.0)), ends))
        };
        let mut lines = self.points().filter_map(range).collect_vec();
        let caption =
            if lines.is_empty() { "Time of a step" } else { "Time of a step, with the prediction's range" };
        lines.extend(self.lines(|point| point.seconds));
        self.figure(caption, Axis::fitted("step", Quantity::Seconds, heights(&lines)), lines)
    }

    /// What the two kinds of communication add to the step of replicas. Noise below zero is drawn as zero.
    fn exposure_chart(&self) -> Option<Figure> {
        let mut lines = Vec::new();
        for (index, (series, name)) in self.series.iter().enumerate() {
            let mut add = |kind: &str, hue: Hue, exposed: fn(&Point) -> Option<f64>| {
                let mark = |point: &Point| {
                    let exposed = exposed(point)?;
                    let hover = format!("{}\n{kind}: {}", point.case, seconds(exposed));
                    Some(Mark::at(point.rank_count as f64, exposed.max(0.0)).hover(hover))
                };
                let pen = Pen::nth(hue, index, self.series.len());
                lines.push(Line::named(
                    format!("{kind} {}", name.replace("overlap ", "")).trim_end(),
                    pen,
                    series.points.iter().filter_map(mark),
                ));
            };
            add("tensor-parallel", Hue::Reference, |point| point.exposed_tensor_parallel_seconds);
            add("data-parallel", Hue::Communication, |point| point.exposed_data_parallel_seconds);
        }
        self.has_replicas().then(|| {
            let axis = Axis::from_zero("added to a step", Quantity::Seconds, heights(&lines));
            self.figure("Exposed communication", axis, lines)
        })
    }
}

/// A row for each point, which starts with the name of its series.
fn rows<'a>(series: impl IntoIterator<Item = &'a (&'a Series, String)>) -> Table<(&'a String, &'a Point)> {
    let points =
        series.into_iter().flat_map(|(series, name)| series.points.iter().map(move |point| (name, point)));
    Table::of(points).left("", |(name, _)| Some(name))
}

/// POP's factors are the GPU's where there is one.
fn speed_table(rows: Table<(&String, &Point)>, common: &[Label]) -> Block {
    rows.right("ranks", |(_, point)| Some(point.rank_count))
        .right("step", |(_, point)| Some(seconds(point.seconds)))
        .right("range", |(_, point)| Some(seconds_between(point.low_seconds?, point.high_seconds?)))
        .right("speed-up", |(_, point)| Some(ratio(point.speedup)))
        .shares("efficiency", |(_, point)| Some(point.efficiency))
        .right("comm/compute", |(_, point)| point.communication_to_compute.map(ratio))
        .right("POP: compute", |(_, point)| {
            point.pop.as_ref()?.working().computation_scalability.map(percent)
        })
        .right("balance", |(_, point)| Some(pop::load_balance(point.pop.as_ref()?.working())))
        .right("comm", |(_, point)| Some(percent(point.pop.as_ref()?.working().communication)))
        .right("orchestration", |(_, point)| {
            Some(percent(point.pop.as_ref()?.device.as_ref()?.orchestration))
        })
        .left("", |(_, point)| Some(other_labels(&point.labels, common).join(", ")))
        .block()
}

fn fit_table(rows: Table<(&String, &Point)>, device: DeviceKind) -> Block {
    let device = if device == DeviceKind::Cuda { "GPU" } else { "rank" };
    let heads = |heads| match heads {
        Heads::Divide => "yes",
        Heads::Replicated => "with key and value heads copied",
        Heads::Uneven => "no",
    };
    rows.right("width", |(_, point)| point.replicas.is_none().then_some(point.rank_count))
        .right("ranks", |(_, point)| point.replicas.map(|_| point.rank_count))
        .right("replicas", |(_, point)| point.replicas)
        .right(format!("tokens/s per {device}"), |(_, point)| point.tokens_per_second.map(f64::round))
        .right("exposed: tensor-parallel", |(_, point)| point.exposed_tensor_parallel_seconds.map(seconds))
        .right("data-parallel", |(_, point)| point.exposed_data_parallel_seconds.map(seconds))
        .right("gradients' bus bandwidth", |(_, point)| point.gradient_bus_bytes_per_second.map(byte_rate))
        .left("limited by", |(_, point)| Some(point.limit?.to_string().replace('_', " ")))
        .right(format!("state per {device}"), |(_, point)| {
            Some(format_bytes(point.fit?.state_bytes as usize))
        })
        .right("with activations", |(_, point)| Some(format_bytes(point.fit?.memory_bytes? as usize)))
        .left("fits", |(_, point)| Some(if point.fit?.fits? { "yes" } else { "no" }))
        .left("heads divide", |(_, point)| Some(heads(point.fit?.heads)))
        .block()
}
