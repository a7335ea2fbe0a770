//! The summary's table of a scaling series.

use itertools::Itertools;

use super::other_labels;
use crate::{
    render::table::{Column, left, right, table},
    report::{Efficiencies, Label, Point, Series},
    types::{
        ScalingMode,
        units::{percent, ratio, seconds, seconds_between},
    },
};

/// A table for each series, under its title. POP's factors are the GPU's where there is one.
pub fn scaling(series: &Series, common: &[Label]) -> String {
    fn factor(heading: &'static str, part: fn(&Efficiencies) -> Option<f64>) -> Column<'static, Point> {
        right(heading, move |point: &Point| part(point.pop.as_ref()?.working()).map(percent))
    }
    let columns = vec![
        right("ranks", |point: &Point| Some(point.rank_count)),
        right("step", |point: &Point| Some(seconds(point.seconds))),
        right("range", |point: &Point| Some(seconds_between(point.low_seconds?, point.high_seconds?))),
        right("speed-up", |point: &Point| Some(ratio(point.speedup))),
        right("efficiency", |point: &Point| Some(percent(point.efficiency))),
        right("comm/compute", |point: &Point| point.communication_to_compute.map(ratio)),
        factor("POP: compute", |tree| tree.computation_scalability),
        factor("balance", |tree| Some(tree.load_balance)),
        factor("comm", |tree| Some(tree.communication)),
        left("", |point: &Point| Some(other_labels(&point.labels, common))),
    ];
    format!(
        "{}\n{}{}",
        series_title(series),
        table(&series.points.iter().collect_vec(), columns),
        unequal_cores(series)
    )
}

fn unequal_cores(series: &Series) -> String {
    if !series.has_unequal_cores() {
        return String::new();
    }
    let cores = series.points.iter().filter_map(|point| point.cores_per_rank).dedup().join(" and ");
    format!(
        "These points had {cores} cores per rank, so there is no advice on width. Give every run the same cores per rank.\n"
    )
}

pub fn series_title(series: &Series) -> String {
    let Series { mode, layer, base_rank_count, .. } = series;
    let each = if *mode == ScalingMode::Weak { " per rank" } else { "" };
    let base =
        if *base_rank_count > 1 { format!(", against {base_rank_count} ranks") } else { String::new() };
    let library = layer.comm.map(|comm| format!(", {comm}")).unwrap_or_default();
    format!(
        "{mode} scaling: {}{each}, {}{library}, kernel {}, overlap {}{base}",
        layer.title(),
        layer.regime,
        layer.kernel,
        layer.overlap_name()
    )
}
