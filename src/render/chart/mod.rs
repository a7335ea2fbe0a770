//! Charts of lines and marks as SVG, for the page and for files.
//!
//! Plotters draws the axes and the lines. It has no tooltips, turns text only by right angles and does not place
//! labels, so marks and labels are a layer over its picture. A series is named beside its line, not in a legend.

mod axis;
mod figure;
pub mod heat;
mod labels;
mod pen;
mod timeline;

use anyhow::Result;
use itertools::Itertools;
use maud::{Markup, html};
use plotters::{prelude::*, style::text_anchor};

use self::labels::{Area, FONT_SIZE, LINE_HEIGHT, Pixel, Placed, Placer, stack};
pub use self::{
    axis::{Axis, Tick},
    figure::*,
    labels::text_width,
    pen::{Hue, Marker, Pen, Stroke, css},
    timeline::{Stretch, lanes},
};
use super::words::shorten;
use pen::INK;

const FONT: &str = "system-ui, Helvetica, Arial, sans-serif";
/// Plotters divides a font's size by this.
const FONT_SCALE: f64 = 1.24;
const GRID: RGBColor = RGBColor(233, 236, 241);
/// In characters.
const LONGEST_NAME: usize = 30;
/// From the plot's right edge to a series' mark in the margin, and from there to its name.
const KEY_GAP: f64 = 10.0;
const NAME_GAP: f64 = 9.0;

/// A line that ends this near to the right edge reaches the margin.
const NEAR_EDGE: f64 = 40.0;

/// One value.
#[derive(Clone, Default)]
pub struct Mark {
    pub x: f64,
    pub y: f64,
    /// What resting the pointer on it shows.
    pub hover: String,
    /// Printed near it, where there is room.
    pub label: Option<String>,
}

impl Mark {
    pub fn at(x: f64, y: f64) -> Self {
        Self { x, y, ..Self::default() }
    }

    pub fn hover(self, hover: String) -> Self {
        Self { hover, ..self }
    }

    pub fn label(self, label: impl ToString) -> Self {
        Self { label: Some(label.to_string()), ..self }
    }
}

/// Where a series' name goes.
#[derive(Clone, PartialEq)]
pub enum Name {
    /// In the right margin, level with its last value.
    Margin(String),
    /// Along its first segment.
    Along(String),
    None,
}

/// Marks, joined by a line.
pub struct Line {
    pub name: Name,
    pub pen: Pen,
    pub marks: Vec<Mark>,
}

impl Line {
    pub fn named(name: impl ToString, pen: Pen, marks: impl IntoIterator<Item = Mark>) -> Self {
        Self { name: Name::Margin(name.to_string()), ..Self::unnamed(pen, marks) }
    }

    pub fn unnamed(pen: Pen, marks: impl IntoIterator<Item = Mark>) -> Self {
        Self { name: Name::None, pen, marks: marks.into_iter().collect() }
    }

    fn margin_name(&self) -> Option<String> {
        if let Name::Margin(name) = &self.name { Some(shorten(name, LONGEST_NAME)) } else { None }
    }
}

/// The heights of all marks, for an axis to fit.
pub fn heights(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().flat_map(|line| &line.marks).map(|mark| mark.y)
}

pub struct Chart {
    pub width: u32,
    pub height: u32,
    /// Printed in the picture. A chart on the page has a caption instead.
    pub title: Option<String>,
    pub x: Axis,
    pub y: Axis,
    pub lines: Vec<Line>,
}

impl Chart {
    /// A chart of half the page's width.
    pub fn new(x: Axis, y: Axis, lines: Vec<Line>) -> Self {
        Self { width: 560, height: 310, title: None, x, y, lines }
    }

    pub fn svg(mut self) -> Result<String> {
        for line in &mut self.lines {
            line.marks.retain(|mark| self.x.holds(mark.x) && self.y.holds(mark.y));
        }
        self.lines.retain(|line| !line.marks.is_empty());
        let widest = |axis: &Axis| axis.ticks.iter().map(|tick| text_width(&tick.label)).fold(0.0, f64::max);
        let names = self.lines.iter().filter_map(Line::margin_name);
        let right =
            names.map(|name| KEY_GAP + NAME_GAP + text_width(&name)).fold(widest(&self.x) / 2.0, f64::max)
                + 4.0;
        let left = widest(&self.y) + 34.0;
        self.x.thin((widest(&self.x) + 8.0) / (f64::from(self.width) - left - right));

        let mut picture = String::new();
        let overlay = {
            let whole = SVGBackend::with_string(&mut picture, (self.width, self.height)).into_drawing_area();
            whole.fill(&WHITE)?;
            let font = |size: f64| (FONT, size * FONT_SCALE).into_font().color(&INK);
            if let Some(title) = &self.title {
                let corner = text_anchor::Pos::new(text_anchor::HPos::Left, text_anchor::VPos::Top);
                whole.draw_text(&shorten(title, 100), &font(16.0).pos(corner), (10, 12))?;
            }
            let mut plot = ChartBuilder::on(&whole)
                .margin_top(if self.title.is_some() { 44 } else { 10 })
                .margin_right(right as u32)
                .margin_left(4)
                .margin_bottom(4)
                .x_label_area_size(42)
                .y_label_area_size(left as u32)
                .build_cartesian_2d(self.x.clone(), self.y.clone())?;
            plot.configure_mesh()
                .bold_line_style(GRID)
                .axis_style(Hue::Reference.shade(0.0))
                .x_label_formatter(&|&x| self.x.label_at(x))
                .y_label_formatter(&|&y| self.y.label_at(y))
                .x_desc(&self.x.title)
                .y_desc(&self.y.title)
                .label_style(font(FONT_SIZE))
                .axis_desc_style(font(FONT_SIZE))
                .draw()?;
            for Line { pen, marks, .. } in self.lines.iter().filter(|line| line.marks.len() > 1) {
                let points = marks.iter().map(|mark| (mark.x, mark.y));
                match pen.stroke {
                    Stroke::Solid => plot.draw_series(LineSeries::new(points, pen.colour.stroke_width(2)))?,
                    Stroke::Dashed => {
                        plot.draw_series(DashedLineSeries::new(points, 5, 4, pen.colour.into()))?
                    }
                };
            }
            let overlay = self.overlay(&|mark| {
                let (x, y) = plot.backend_coord(&(mark.x, mark.y));
                Pixel { x: x.into(), y: y.into() }
            });
            whole.present()?;
            overlay
        };
        Ok(picture.replace("</svg>", &(overlay.into_string() + "</svg>")))
    }

    /// The marks and all labels.
    fn overlay(&self, pixel: &dyn Fn(&Mark) -> Pixel) -> Markup {
        let top_left = pixel(&Mark::at(self.x.low, self.y.high));
        let bottom_right = pixel(&Mark::at(self.x.high, self.y.low));
        let mut placer = Placer::new(Area {
            centre: Pixel { x: top_left.x.midpoint(bottom_right.x), y: top_left.y.midpoint(bottom_right.y) },
            width: bottom_right.x - top_left.x,
            height: bottom_right.y - top_left.y,
        });
        for line in &self.lines {
            let pixels = line.marks.iter().map(pixel);
            for (start, end) in pixels.clone().tuple_windows() {
                placer.avoid_line(start, end);
            }
            for centre in pixels.filter(|_| line.pen.marker.is_some()) {
                placer.avoid_mark(centre);
            }
        }
        let mut labels = Vec::new();
        for line in &self.lines {
            if let (Name::Along(name), [start, end, ..]) = (&line.name, &line.marks[..]) {
                let start = pixel(start);
                let placed =
                    placer.along(start, pixel(end), name).or_else(|| placer.beside(pixel(end), name));
                labels.extend(placed.map(|placed| label(pixel(end), placed, name)));
            }
        }
        for mark in self.lines.iter().flat_map(|line| &line.marks).sorted_by(|a, b| b.y.total_cmp(&a.y)) {
            let Some(text) = &mark.label else { continue };
            labels.extend(placer.beside(pixel(mark), text).map(|placed| label(pixel(mark), placed, text)));
        }
        html! {
            g font-family=(FONT) font-size=(FONT_SIZE) fill=(css(INK)) {
                (self.margin(pixel, top_left.y, bottom_right))
                @for label in labels { (label) }
                @for line in &self.lines {
                    @for mark in &line.marks { (marker(line.pen, pixel(mark), &mark.hover)) }
                }
            }
        }
    }

    /// The names in the right margin. A line that reaches the margin is joined to its name, and any other has its
    /// mark there.
    fn margin(&self, pixel: &dyn Fn(&Mark) -> Pixel, top: f64, bottom_right: Pixel) -> Markup {
        let named =
            self.lines.iter().filter_map(|line| Some((line, line.margin_name()?, pixel(line.marks.last()?))));
        let named = named.sorted_by(|a, b| a.2.y.total_cmp(&b.2.y)).collect_vec();
        let wanted = named.iter().map(|(.., end)| end.y).collect_vec();
        let heights = stack(&wanted, top, bottom_right.y - LINE_HEIGHT / 2.0);
        html! {
            @for ((line, name, end), y) in named.iter().zip(heights) {
                @let key = Pixel { x: bottom_right.x + KEY_GAP, y };
                @if bottom_right.x - end.x < NEAR_EDGE {
                    (leader(*end, Pixel { x: key.x + 4.0, y }))
                } @else {
                    (marker(line.pen, key, ""))
                }
                text x=(key.x + NAME_GAP) y=(format!("{y:.1}")) dy="0.35em" { (name) }
            }
        }
    }
}

fn marker(pen: Pen, centre: Pixel, hover: &str) -> Markup {
    let is_hollow = pen.marker == Some(Marker::Ring);
    let outline = if is_hollow { pen.colour } else { WHITE };
    html! {
        @if let Some(marker) = pen.marker {
            path d=(marker.path(centre)) fill=(css(pen.colour)) fill-opacity=[is_hollow.then_some(0)]
                stroke=(css(outline)) stroke-width=(if is_hollow { 1.6 } else { 0.6 }) {
                @if !hover.is_empty() { title { (hover) } }
            }
        }
    }
}

fn leader(from: Pixel, to: Pixel) -> Markup {
    let path = format!("M{:.1} {:.1}L{:.1} {:.1}", from.x, from.y, to.x, to.y);
    html! { path d=(path) stroke=(css(Hue::Reference.shade(0.2))) stroke-width="0.8" {} }
}

/// A label with a white edge, which keeps it legible over the grid.
fn label(mark: Pixel, Placed { anchor, alignment, degrees, leader: tip }: Placed, text: &str) -> Markup {
    let transform = format!("translate({:.1} {:.1}) rotate({degrees:.1})", anchor.x, anchor.y);
    html! {
        @if let Some(tip) = tip { (leader(mark, tip)) }
        text transform=(transform) text-anchor=(alignment) dy="0.35em" stroke="#fff" stroke-width="3"
            paint-order="stroke" {
            (text)
        }
    }
}
