//! The summary's tables of layers and their scaling.

use itertools::Itertools;

use super::{Columns, other_labels, results, time};
use crate::{
    render::table::{Column, left, right, table},
    report::{Efficiencies, Label, Params, Point, Record, Series, overlap_name},
    terms::{
        Overlap, ScalingMode,
        units::{flop_rate, percent, ratio, seconds},
    },
};

/// What the rows of a layer's table share: all but the kernel and the overlap.
pub fn layer_title(params: &Params) -> Option<String> {
    let model = params.model.map(|model| format!("{model} ")).unwrap_or_default();
    Some(format!(
        "{model}{} {} {}x{}x{}",
        params.layer_name()?,
        params.dtype?,
        params.tokens?,
        params.hidden?,
        params.ffn?
    ))
}

/// A table for each layer, under its title.
pub fn layers(records: &[&Record], common: &[Label]) -> String {
    let of_one_layer = records.chunk_by(|a, b| layer_title(&a.params) == layer_title(&b.params));
    let titled = |records: &[&Record]| {
        format!(
            "tp: {}\n{}",
            layer_title(&records[0].params).unwrap_or_default(),
            results(records, layer_columns(), common)
        )
    };
    of_one_layer.map(titled).join("\n")
}

fn layer_columns() -> Columns {
    fn shared<T>(record: &Record, figure: Option<T>) -> Option<T> {
        figure.filter(|_| record.rank_count > 1)
    }
    vec![
        left("kernel", |r: &Record| r.params.kernel.clone()),
        left("overlap", |r: &Record| {
            let ran = overlap_name(shared(r, r.resolved.overlap)?, r.resolved.chunks, r.resolved.comm_sms);
            Some(if r.params.overlap == Some(Overlap::Best) { format!("best ({ran})") } else { ran })
        }),
        right("ranks", |r: &Record| Some(r.rank_count)),
        time("step"),
        right("forward", |r: &Record| r.metrics.forward_seconds.filter(|_| r.rank_count == 1).map(seconds)),
        right("comm/compute", |r: &Record| shared(r, r.metrics.communication_to_compute).map(ratio)),
        right("exposed", |r: &Record| shared(r, r.metrics.exposed_communication_seconds).map(seconds)),
        right("hidden", |r: &Record| r.metrics.hidden_share.map(percent)),
        right("rate a rank", |r: &Record| r.metrics.flops_per_second.map(flop_rate)),
    ]
}

/// A table for each series, under its title. POP's factors are the GPU's where there is one.
pub fn scaling(series: &Series, common: &[Label]) -> String {
    fn factor(heading: &'static str, part: fn(&Efficiencies) -> Option<f64>) -> Column<'static, Point> {
        right(heading, move |point: &Point| part(point.pop.as_ref()?.working()).map(percent))
    }
    let columns = vec![
        right("ranks", |point: &Point| Some(point.rank_count)),
        right("step", |point: &Point| Some(seconds(point.seconds))),
        right("speed-up", |point: &Point| Some(ratio(point.speedup))),
        right("efficiency", |point: &Point| Some(percent(point.efficiency))),
        right("comm/compute", |point: &Point| point.communication_to_compute.map(ratio)),
        factor("POP: compute", |tree| tree.computation_scalability),
        factor("balance", |tree| Some(tree.load_balance)),
        factor("comm", |tree| Some(tree.communication)),
        left("", |point: &Point| Some(other_labels(&point.labels, common))),
    ];
    format!("{}\n{}", series_title(series), table(&series.points.iter().collect_vec(), columns))
}

pub fn series_title(series: &Series) -> String {
    let Series { mode, params, base_rank_count, .. } = series;
    let each = if *mode == ScalingMode::Weak { " a rank" } else { "" };
    let base =
        if *base_rank_count > 1 { format!(", against {base_rank_count} ranks") } else { String::new() };
    let (layer, how) = (
        layer_title(params).unwrap_or_default(),
        params
            .kernel
            .as_ref()
            .map(|kernel| format!(", kernel {kernel}"))
            .into_iter()
            .chain(params.overlap_name().map(|name| format!(", overlap {name}")))
            .join(""),
    );
    format!("{mode} scaling: {layer}{each}{how}{base}")
}
