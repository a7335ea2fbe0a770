//! Maps of hosts in the page's one scale of slowness, from pale for the usual time to dark red.

use std::cmp::Reverse;

use itertools::Itertools;
use maud::{Markup, html};

use super::text_width;
use crate::{report::HostStatus, verdict::parts::Time};

/// The slowdowns at which the colour gets darker. page.css has a class `slow0`, `slow1` and so on for each level.
pub const LEVELS: [f64; 5] = [1.05, 1.1, 1.25, 1.5, 2.0];
/// In a larger map, only the slow cells have a tooltip.
const MOST_TOOLTIPS: usize = 1100;
/// The least distance between the names of rows, and between the slanted names of columns.
const ROW_NAME_GAP: f64 = 15.0;
const COLUMN_NAME_GAP: f64 = 26.0;

pub fn level(slowdown: f64) -> usize {
    LEVELS.iter().filter(|&&threshold| slowdown >= threshold).count()
}

/// A time that is within the noise has no colour.
pub fn level_of(time: &Time) -> usize {
    if time.is_slow { level(time.ratio()) } else { 0 }
}

/// The scale. `usual` says what the times are compared with.
pub fn scale(usual: &str) -> Markup {
    html! {
        p.legend {
            span { i.slow0 {} "within noise of " (usual) }
            @for (index, threshold) in LEVELS.iter().enumerate() {
                span {
                    i class={ "slow" (index + 1) } {} (threshold) "×"
                    @if index + 1 == LEVELS.len() { " as long or more" }
                }
            }
        }
    }
}

/// A row or a column.
pub struct Band {
    pub name: String,
    /// Where there is no room for every name, the worst statuses go first. A rank's band has no status of its own.
    pub status: HostStatus,
}

impl Band {
    /// The name of a band that is not `ok` is bold, and so wider.
    fn width(&self) -> f64 {
        text_width(&self.name) * if self.status == HostStatus::Ok { 1.0 } else { 1.14 }
    }
}

#[derive(Clone)]
pub struct Cell {
    pub row: usize,
    pub column: usize,
    pub level: usize,
    pub hover: String,
    /// Printed in the cell, if it fits.
    pub text: String,
    /// The host that a click leads to, if any.
    pub host: Option<usize>,
}

pub struct Map<'a> {
    pub rows: &'a [Band],
    pub columns: &'a [Band],
    pub cell_width: f64,
    pub cell_height: f64,
    pub cells: Vec<Cell>,
}

/// The bands that get their name printed, when each is `size` wide.
fn named(bands: &[Band], size: f64, gap: f64) -> Vec<usize> {
    let apart = (gap / size).ceil() as usize;
    let mut chosen: Vec<usize> = Vec::new();
    for index in (0..bands.len()).sorted_by_key(|&index| Reverse(bands[index].status)) {
        if chosen.iter().all(|other| other.abs_diff(index) >= apart) {
            chosen.push(index);
        }
    }
    chosen
}

impl Map<'_> {
    pub fn svg(&self) -> Markup {
        let Self { rows, columns, cell_width, cell_height, ref cells } = *self;

        let widest = |bands: &[Band]| bands.iter().map(Band::width).fold(0.0, f64::max);
        let is_slanted = widest(columns) + 6.0 > cell_width;
        let slant = if is_slanted { widest(columns) * std::f64::consts::FRAC_1_SQRT_2 } else { 0.0 };
        let left = widest(rows).max(slant) + 10.0;
        let map_height = cell_height * rows.len() as f64;
        let width = (left + cell_width * columns.len() as f64 + 8.0).ceil();
        let height = (map_height + slant + 32.0).ceil();
        // Small cells overlap a little, so that rounding leaves no seam between them.
        let gap = |size: f64| if size >= 8.0 { 1.0 } else { -0.2 };
        let middle_of_column = |column: usize| format!("{:.1}", left + (column as f64 + 0.5) * cell_width);
        let middle_of_row = |row: usize| format!("{:.1}", (row as f64 + 0.5) * cell_height);
        let outline = |cell: &Cell| {
            let x = left + cell.column as f64 * cell_width;
            let y = cell.row as f64 * cell_height;
            format!(
                "M{x:.1} {y:.1}h{0:.1}v{1:.1}h-{0:.1}z",
                cell_width - gap(cell_width),
                cell_height - gap(cell_height)
            )
        };
        let (plain, linked): (Vec<_>, Vec<_>) =
            cells.iter().partition(|cell| cell.level == 0 && cells.len() > MOST_TOOLTIPS);
        let has_room =
            cell_height >= 18.0 && cells.iter().all(|cell| text_width(&cell.text) + 4.0 < cell_width);
        html! {
            div.chart.map {
                svg width=(width) height=(height) viewBox={ "0 -8 " (width) " " (height) } {
                    rect x=(left.round()) width=((cell_width * columns.len() as f64).round()) height=(map_height) {}
                    path.slow0 d=(plain.into_iter().map(outline).join("")) {}
                    @for cell in linked {
                        a href=[cell.host.map(|host| format!("#host-{host}"))] class={ "slow" (cell.level) } tabindex="-1" {
                            title { (cell.hover) }
                            path d=(outline(cell)) {}
                            @if has_room {
                                text x=(middle_of_column(cell.column)) y=(middle_of_row(cell.row))
                                    text-anchor="middle" {
                                    (cell.text)
                                }
                            }
                        }
                    }
                    @for row in named(rows, cell_height, ROW_NAME_GAP) {
                        text class=(rows[row].status) x=(format!("{:.1}", left - 6.0)) y=(middle_of_row(row))
                            text-anchor="end" {
                            (rows[row].name)
                        }
                    }
                    @for column in named(columns, cell_width, COLUMN_NAME_GAP) {
                        @let turn = if is_slanted { " rotate(-45)" } else { "" };
                        text class=(columns[column].status) text-anchor=(if is_slanted { "end" } else { "middle" })
                            transform={ "translate(" (middle_of_column(column)) " " (map_height + 10.0) ")" (turn) } {
                                (columns[column].name)
                            }
                    }
                }
            }
        }
    }
}
