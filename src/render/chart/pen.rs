//! The colours and marks of series.
//!
//! A hue means the same everywhere: blue is computing, teal is memory, violet is communication, and grey is something
//! to compare with. Red is slow or faulty, and green and amber are kept for the verdict. Series of one hue differ in
//! shade and in mark.

use plotters::style::RGBColor;

use super::labels::Pixel;
use crate::{
    report::{BenchmarkName, Record},
    types::Kernel,
};

pub const INK: RGBColor = RGBColor(31, 41, 55);

#[derive(Clone, Copy, PartialEq)]
pub enum Hue {
    Compute,
    Memory,
    Communication,
    Reference,
    Slow,
}

impl Hue {
    /// What a result measures.
    pub fn of(record: &Record) -> Self {
        match record.benchmark() {
            BenchmarkName::P2p | BenchmarkName::Collective | BenchmarkName::Copy => Self::Communication,
            _ if record.metrics.flops_per_second.is_some() => Self::Compute,
            _ => Self::Memory,
        }
    }

    /// From 0 for the lightest to 1 for the darkest.
    pub fn shade(self, depth: f64) -> RGBColor {
        let (light, dark) = match self {
            Self::Compute => (RGBColor(140, 190, 245), RGBColor(10, 50, 150)),
            Self::Memory => (RGBColor(90, 205, 220), RGBColor(5, 85, 110)),
            Self::Communication => (RGBColor(205, 165, 245), RGBColor(85, 20, 150)),
            Self::Reference => (RGBColor(190, 196, 206), RGBColor(60, 68, 82)),
            Self::Slow => (RGBColor(240, 145, 135), RGBColor(130, 16, 20)),
        };
        let mix =
            |light: u8, dark: u8| (f64::from(light) + depth * (f64::from(dark) - f64::from(light))) as u8;
        RGBColor(mix(light.0, dark.0), mix(light.1, dark.1), mix(light.2, dark.2))
    }

    pub fn colour(self) -> RGBColor {
        self.shade(0.6)
    }
}

/// As in `#1f2937`.
pub fn css(RGBColor(red, green, blue): RGBColor) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Marker {
    Disc,
    Square,
    Diamond,
    Triangle,
    Wedge,
    Ring,
}

impl Marker {
    const FILLED: [Self; 5] = [Self::Disc, Self::Square, Self::Diamond, Self::Triangle, Self::Wedge];

    /// Its outline, as an SVG path.
    pub(super) fn path(self, Pixel { x, y }: Pixel) -> String {
        let outline = match self {
            Self::Disc => "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
            Self::Ring => "m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
            Self::Square => "m-3.5-3.5h7v7h-7",
            Self::Diamond => "m0-5l5 5l-5 5l-5-5",
            Self::Triangle => "m0-5l5 9h-10",
            Self::Wedge => "m0 5l5-9h-10",
        };
        format!("M{x:.1} {y:.1}{outline}z")
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stroke {
    Solid,
    Dashed,
}

#[derive(Clone, Copy)]
pub struct Pen {
    pub colour: RGBColor,
    pub stroke: Stroke,
    pub marker: Option<Marker>,
}

impl Pen {
    /// A line without marks.
    pub fn line(colour: RGBColor) -> Self {
        Self { colour, stroke: Stroke::Solid, marker: None }
    }

    /// A line to measure the others by.
    pub fn guide() -> Self {
        Self { stroke: Stroke::Dashed, ..Self::line(Hue::Reference.shade(0.3)) }
    }

    pub fn marked(colour: RGBColor, marker: Marker) -> Self {
        Self { marker: Some(marker), ..Self::line(colour) }
    }

    /// The pen of one series among `count` of the same hue.
    pub fn nth(hue: Hue, index: usize, count: usize) -> Self {
        let depth = if count > 1 { 1.0 - index as f64 / (count - 1) as f64 } else { 0.6 };
        Self::marked(hue.shade(depth), Marker::FILLED[index % Marker::FILLED.len()])
    }

    /// A kernel has the same pen in every chart. Higher rungs of the ladder are darker.
    pub fn of_kernel(kernel: Kernel) -> Self {
        let rung = |depth: f64, marker| Self::marked(Hue::Compute.shade(depth), marker);
        match kernel {
            Kernel::Naive => rung(0.0, Marker::Wedge),
            Kernel::Tiled => rung(0.18, Marker::Square),
            Kernel::Register => rung(0.36, Marker::Diamond),
            Kernel::Wmma => rung(0.5, Marker::Triangle),
            Kernel::Mma => rung(0.65, Marker::Square),
            Kernel::Wgmma => rung(0.82, Marker::Diamond),
            Kernel::Best => rung(1.0, Marker::Disc),
            Kernel::Cublas | Kernel::Blas => Self::marked(Hue::Reference.shade(0.45), Marker::Ring),
        }
    }
}
