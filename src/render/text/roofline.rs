//! The summary's tables of roofs and of the kernels under them.

use itertools::Itertools;

use crate::{
    figures::roofline::{Point, Summed, kernels},
    render::{
        short_name,
        table::{Column, left, right, table},
    },
    report::{Report, Roof, Roofs},
    types::{
        Level, Role,
        units::{byte_rate, digits, flop_rate, percent, seconds},
    },
};

const MOST_KERNELS: usize = 40;

/// A row of the table of roofs.
pub struct NamedRoof {
    name: String,
    format_rate: fn(f64) -> String,
    roof: Roof,
}

pub fn sections(report: &Report) -> Vec<String> {
    let roofs = roof_rows(&report.roofs);
    let kernels = kernel_rows(report);
    let more = match kernels.len().saturating_sub(MOST_KERNELS) {
        0 => String::new(),
        more => format!("and {more} more kernels, in the report\n"),
    };
    vec![
        table(&roofs.iter().collect_vec(), roof_columns()),
        table(&kernels.iter().take(MOST_KERNELS).collect_vec(), kernel_columns()) + &more,
    ]
}

pub fn roof_rows(roofs: &Roofs) -> Vec<NamedRoof> {
    let compute = roofs.compute.iter().map(|(precision, &roof)| NamedRoof {
        name: precision.to_string(),
        format_rate: flop_rate,
        roof,
    });
    let memory = roofs.memory.iter().map(|(level, &roof)| NamedRoof {
        name: level.to_string(),
        format_rate: byte_rate,
        roof,
    });
    compute.chain(memory).collect()
}

pub fn roof_columns() -> Vec<Column<'static, NamedRoof>> {
    vec![
        left("roof", |row: &NamedRoof| Some(row.name.clone())),
        right("rate", |row: &NamedRoof| Some((row.format_rate)(row.roof.rate))),
        right("derived peak", |row: &NamedRoof| row.roof.derived_peak.map(row.format_rate)),
        right("of peak", |row: &NamedRoof| row.roof.derived_peak.map(|peak| percent(row.roof.rate / peak))),
        right("ridge, FLOP/B", |row: &NamedRoof| row.roof.ridge.map(digits)),
    ]
}

/// As in `2.00 GFLOP/s at 4.00`, with the FLOP per byte last.
fn format_point(Point { intensity, rate }: Point) -> String {
    let at = if intensity.is_finite() { format!(" at {}", digits(intensity)) } else { String::new() };
    flop_rate(rate) + &at
}

pub fn kernel_rows(report: &Report) -> Vec<Summed> {
    kernels(report).into_iter().filter(|kernel| kernel.role != Some(Role::Roof)).collect()
}

/// The rate is that of the dominant precision. A kernel with scalar and tensor FLOP also has both points of the plots.
pub fn kernel_columns() -> Vec<Column<'static, Summed>> {
    vec![
        left("kernel", |kernel: &Summed| Some(short_name(&kernel.name, 36))),
        right("launches", |kernel: &Summed| kernel.role.is_none().then_some(kernel.launches)),
        right("time", |kernel: &Summed| Some(seconds(kernel.seconds))),
        left("mostly", |kernel: &Summed| kernel.work.precision),
        right("FLOP/B", |kernel: &Summed| kernel.work.intensity.get(&Level::Dram).copied().map(digits)),
        right("rate", |kernel: &Summed| kernel.rate().map(flop_rate)),
        left("bound", |kernel: &Summed| {
            Some(format!(
                "{}{}",
                kernel.work.bound?,
                kernel.work.level.map(|level| format!(" ({level})")).unwrap_or_default()
            ))
        }),
        right("of roof", |kernel: &Summed| kernel.work.share_of_roof.map(percent)),
        right("scalar only, at FLOP/B", |kernel: &Summed| kernel.scalar_point(Level::Dram).map(format_point)),
        right("with tensor, at FLOP/B", |kernel: &Summed| {
            kernel.scalar_point(Level::Dram).and(kernel.point(Level::Dram)).map(format_point)
        }),
    ]
}
