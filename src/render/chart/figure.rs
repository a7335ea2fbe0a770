//! A picture with its caption, and the bars and legends that are drawn in HTML instead of SVG.

use itertools::Itertools;
use maud::{Markup, html};
use plotters::style::RGBColor;

use super::{Chart, Hue, Name, css};

/// The most figures of one kind on a page.
pub const MOST_FIGURES: usize = 24;
/// The most series in one chart.
pub const MOST_LINES: usize = 8;

pub enum Picture {
    Chart(Box<Chart>),
    Drawing(Markup),
}

/// How much of the page's width a figure takes. page.css has a class for each.
#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Width {
    Third,
    Half,
    Whole,
}

pub struct Figure {
    pub caption: String,
    /// How to read it.
    pub note: String,
    pub width: Width,
    pub picture: Picture,
}

impl Figure {
    pub fn new(caption: impl ToString, drawing: Markup) -> Self {
        let picture = Picture::Drawing(drawing);
        Self { caption: caption.to_string(), note: String::new(), width: Width::Half, picture }
    }

    /// The name of a chart's only series goes into the caption.
    pub fn of_chart(mut caption: String, mut chart: Chart) -> Self {
        if let Ok(only) = chart.lines.iter_mut().filter(|line| line.name != Name::None).exactly_one()
            && let Name::Margin(name) = std::mem::replace(&mut only.name, Name::None)
            && !name.is_empty()
        {
            caption = format!("{caption}: {name}");
        }
        Self { caption, note: String::new(), width: Width::Half, picture: Picture::Chart(Box::new(chart)) }
    }

    pub fn width(self, width: Width) -> Self {
        Self { width, ..self }
    }

    pub fn note(self, note: impl ToString) -> Self {
        Self { note: note.to_string(), ..self }
    }
}

/// Gives charts that stand side by side one kind of vertical axis, where they have the choice.
pub fn match_axes(figures: &mut [Figure]) {
    let mut axes = Vec::new();
    for figure in figures {
        if let Picture::Chart(chart) = &mut figure.picture {
            axes.push(&mut chart.y);
        }
    }
    if axes.iter().any(|axis| axis.is_logarithmic()) {
        for axis in axes {
            axis.prefer_logarithmic();
        }
    }
}

/// A bar that is `share` of its track long.
pub fn bar(share: f64, colour: RGBColor) -> Markup {
    html! { span.bar { i style={ "width:" (css_percent(share)) ";background:" (css(colour)) } {} } }
}

/// The style of a box on a track. Its `start` and `length` are shares of the track.
pub fn stretch(start: f64, length: f64, hue: Hue) -> String {
    format!("left:{};width:{};background:{}", css_percent(start), css_percent(length), css(hue.colour()))
}

pub fn css_percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share.clamp(0.0, 1.0))
}

/// Names with their colours, or nothing if there is only one colour to explain.
pub fn legend(keys: &[(&str, RGBColor)]) -> Markup {
    html! {
        @if keys.len() > 1 {
            p.legend { @for (name, colour) in keys { span { i style={ "background:" (css(*colour)) } {} (name) } } }
        }
    }
}
