//! What each width of a layer gives, what limits it, and whether its model would fit.

use itertools::Itertools;

use crate::{
    render::table::{left, right, table},
    report::{Advice, Heads, Point, Report, Series},
    types::{DeviceKind, LayerKind, ScalingMode, format_bytes, units::percent},
};

pub const CAVEAT: &str =
    "These layers have no attention, so they understate communication: --layer block times a whole block.";

const SEE_PLAN: &str = "`tpbench plan` ranks whole layouts, with data parallelism and ZeRO.";

/// Advice comes from the series that are most like a model: strong before weak, and then a block before a part of one.
pub fn applies(report: &Report, series: &Series) -> bool {
    let likeness =
        |series: &Series| (series.mode == ScalingMode::Strong, series.layer.kind == LayerKind::Block);
    !series.has_unequal_cores() && report.scaling.iter().all(|other| likeness(other) <= likeness(series))
}

pub fn render(series: &Series) -> String {
    let device = if series.device == DeviceKind::Cuda { "GPU" } else { "rank" };
    let columns = vec![
        right("width", |point: &Point| Some(point.rank_count)),
        right(format!("tokens/s per {device}"), |point: &Point| point.tokens_per_second.map(f64::round)),
        left("limited by", |point: &Point| point.limit.map(|limit| limit.to_string().replace('_', " "))),
        right(format!("state per {device}"), |point: &Point| {
            Some(format_bytes(point.fit?.state_bytes as usize))
        }),
        right("with activations", |point: &Point| Some(format_bytes(point.fit?.memory_bytes? as usize))),
        left("fits", |point: &Point| Some(if point.fit?.fits? { "yes" } else { "no" })),
        left("heads divide", |point: &Point| {
            Some(match point.fit?.heads {
                Heads::Divide => "yes",
                Heads::Replicated => "with key and value heads copied",
                Heads::Uneven => "no",
            })
        }),
    ];
    table(&series.points.iter().collect_vec(), columns)
        + &sentences(series).iter().map(|line| format!("{line}\n")).join("")
}

pub fn sentences(series: &Series) -> Vec<String> {
    let mut usable = series.points.iter().filter(|point| point.is_usable());
    let paying = series.pays_up_to.map(|width| match usable.find(|point| point.rank_count > width) {
        Some(next) => format!(
            "Scaling stops paying past width {width}: at {} the efficiency is {}.",
            next.rank_count,
            percent(next.efficiency)
        ),
        None => format!("Scaling still pays at width {width}, the widest usable one here."),
    });
    let answer = answer(series).map(|answer| [answer, SEE_PLAN.to_owned()]);
    paying.into_iter().chain(answer.into_iter().flatten()).collect()
}

/// One sentence on where the model fits, which never contradicts the one on what pays.
fn answer(Series { points, layer, advice, .. }: &Series) -> Option<String> {
    let model = layer
        .config()
        .filter(|_| points.iter().any(|point| point.fit.is_some_and(|fit| fit.fits.is_some())))?;
    let state = format!("weights, gradients, Adam state and activations of {model}");
    let narrowest = points.iter().find(|point| point.is_usable() && point.fits());
    Some(match (*advice, narrowest) {
        (Some(Advice { width, pipeline_stages: 1 }), _) => {
            format!("Use width {width}: with full recomputation, the {state} fit from width {width}.")
        }
        (Some(Advice { width, pipeline_stages }), _) => format!(
            "Use width {width} with {pipeline_stages} pipeline stages: the {state} need at least that many, even with full recomputation."
        ),
        (None, Some(point)) => {
            format!("With full recomputation, the {state} fit from width {}.", point.rank_count)
        }
        (None, None) => format!("The {state} fit at none of these widths."),
    })
}
