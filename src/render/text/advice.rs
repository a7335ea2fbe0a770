//! What each width of a layer gives, what limits it, and whether its model would fit.

use itertools::Itertools;

use crate::{
    render::table::{left, right, table},
    report::{Heads, Point, Report, Series},
    types::{DeviceKind, LayerKind, ScalingMode, format_bytes, units::percent},
};

pub const CAVEAT: &str =
    "These layers have no attention, so they understate communication: --layer block times a whole block.";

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

pub fn sentences(Series { points, pays_up_to, layer, .. }: &Series) -> Vec<String> {
    let paying = pays_up_to.map(|width| match points.iter().find(|point| point.rank_count > width) {
        Some(next) => format!(
            "Scaling stops paying past width {width}: at {} the efficiency is {}.",
            next.rank_count,
            percent(next.efficiency)
        ),
        None => format!("Scaling still pays at width {width}, the widest here."),
    });
    let known = points.iter().any(|point| point.fit.is_some_and(|fit| fit.fits.is_some()));
    let fitting = layer.config().filter(|_| known).map(|model| {
        let state = format!("The weights, gradients and Adam state of {model}");
        match points.iter().find(|point| point.fit.is_some_and(|fit| fit.fits == Some(true))) {
            Some(point) => format!("{state} fit from width {}, before activations.", point.rank_count),
            None => format!("{state} fit at none of these widths."),
        }
    });
    paying.into_iter().chain(fitting).collect()
}
