//! The page's frame, and the pieces that its sections are made of.

use anyhow::Result;
use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, Render, html};

use crate::{
    render::{
        chart::{Chart, Hue, Name, css},
        labelled,
        table::{Column, right},
        text::overview,
    },
    report::{HostStatus, Record, Report, Status},
    types::units::{percent, seconds},
};

/// The page may run only its own scripts, and fetch nothing.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'";
/// A section shows this many figures, and has up to `MOST_FIGURES` behind a click.
const OPEN_FIGURES: usize = 6;
pub const MOST_FIGURES: usize = 24;
/// In one chart.
pub const MOST_LINES: usize = 8;

/// The banner that opens a page.
pub struct Verdict {
    /// Gives the banner its colour. A page that judges nothing has none.
    pub status: Option<HostStatus>,
    pub outcome: String,
    /// The answer, in a few words.
    pub answer: String,
    pub details: Markup,
}

/// A section without a body is left out.
pub struct Section {
    pub heading: String,
    pub body: Markup,
}

impl Section {
    pub fn new(heading: impl ToString, body: Markup) -> Self {
        Self { heading: heading.to_string(), body }
    }

    fn id(&self) -> String {
        self.heading.to_lowercase().replace(' ', "-")
    }
}

pub struct Page {
    pub verdict: Verdict,
    pub sections: Vec<Section>,
}

impl Page {
    pub fn render(mut self) -> String {
        self.sections.retain(|section| !section.body.0.is_empty());
        let Verdict { status, outcome, answer, details } = &self.verdict;
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { "tpbench: " (answer) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    header class=[status] {
                        p.outcome { "tpbench · " b { (outcome) } }
                        h1 { (answer) }
                        (details)
                    }
                    nav aria-label="Contents" {
                        @for section in &self.sections { a href={ "#" (section.id()) } { (section.heading) } }
                    }
                    main {
                        @for section in &self.sections {
                            section id=(section.id()) { h2 { (section.heading) } (section.body) }
                        }
                    }
                    script { (PreEscaped(include_str!("page.js"))) }
                }
            }
        };
        page.into_string() + "\n"
    }
}

pub struct Figure {
    pub caption: String,
    /// How to read it.
    pub note: Option<String>,
    pub is_wide: bool,
    pub body: Markup,
}

impl Figure {
    /// A figure of half the page's width.
    pub fn new(caption: impl ToString, body: Markup) -> Self {
        Self { caption: caption.to_string(), note: None, is_wide: false, body }
    }

    /// The name of a chart's only series goes into the caption.
    pub fn of_chart(caption: impl ToString, mut chart: Chart) -> Result<Self> {
        let mut caption = caption.to_string();
        if let Ok(only) = chart.lines.iter_mut().filter(|line| line.name != Name::None).exactly_one()
            && let Name::Margin(name) = std::mem::replace(&mut only.name, Name::None)
            && !name.is_empty()
        {
            caption = format!("{caption}: {name}");
        }
        Ok(Self::new(caption, html! { div.chart { (PreEscaped(chart.svg()?)) } }))
    }

    pub fn wide(self) -> Self {
        Self { is_wide: true, ..self }
    }

    pub fn note(self, note: impl ToString) -> Self {
        Self { note: Some(note.to_string()), ..self }
    }
}

impl Render for Figure {
    fn render(&self) -> Markup {
        html! {
            figure.wide[self.is_wide] {
                figcaption { (self.caption) @if let Some(note) = &self.note { small { (note) } } }
                (self.body)
            }
        }
    }
}

/// Figures side by side, or nothing if there are none.
pub fn figures(all: &[Figure]) -> Markup {
    let (open, rest) = all.split_at(all.len().min(OPEN_FIGURES));
    let grid = |figures: &[Figure]| html! { div.figures { @for figure in figures { (figure) } } };
    html! {
        @if !open.is_empty() { (grid(open)) }
        @if !rest.is_empty() { details { summary { (rest.len()) " more" } (grid(rest)) } }
    }
}

/// A bar that is `share` of its track long.
pub fn bar(share: f64, colour: &str) -> Markup {
    html! { span.bar { i style={ "width:" (css_percent(share)) ";background:" (colour) } {} } }
}

/// The style of a box on a track. Its `start` and `length` are shares of the track.
pub fn stretch(start: f64, length: f64, hue: Hue) -> String {
    format!("left:{};width:{};background:{}", css_percent(start), css_percent(length), css(hue.colour()))
}

pub fn css_percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share.clamp(0.0, 1.0))
}

/// A column of percentages, each beside its bar.
pub fn share_column<'a, Row>(
    heading: &str,
    share: impl Fn(&Row) -> Option<f64> + Copy + 'a,
) -> Column<'a, Row> {
    right(heading, move |row| share(row).map(percent)).drawn(move |row| {
        html! {
            @if let Some(share) = share(row) {
                span.share { (percent(share)) (bar(share, &css(Hue::Reference.shade(0.35)))) }
            }
        }
    })
}

/// One colour of a legend.
pub struct Key {
    pub name: String,
    pub colour: String,
}

/// Nothing if there is only one colour to explain.
pub fn legend(keys: &[Key]) -> Markup {
    html! {
        @if keys.len() > 1 {
            p.legend { @for Key { name, colour } in keys { span { i style={ "background:" (colour) } {} (name) } } }
        }
    }
}

/// The results that a chart may show. A wrong one has no speed.
pub fn usable(report: &Report) -> impl Iterator<Item = &Record> + Clone {
    report.results.iter().filter(|record| record.status != Status::Failed && record.seconds.is_some())
}

/// What resting the pointer on a result shows.
pub fn hover(record: &Record) -> String {
    let figures = [
        overview::quoted_rate(record).map(|rate| record.format_rate(rate)),
        record.metrics.share_of_peak.map(|share| format!("{} of peak", percent(share))),
        record.seconds.map(|time| seconds(time.median)),
    ];
    format!("{}\n{}", labelled(&record.name, &[record]), figures.iter().flatten().join(", "))
}

/// Tells descriptions apart: the words that they all share, and each one's other words.
pub struct Contrast {
    pub shared: String,
    pub own: Vec<String>,
}

impl Contrast {
    pub fn of(descriptions: &[Vec<String>]) -> Self {
        let is_shared = |word: &&String| descriptions.iter().all(|words| words.contains(word));
        Self {
            shared: descriptions.first().into_iter().flatten().filter(is_shared).join(", "),
            own: descriptions
                .iter()
                .map(|words| words.iter().filter(|word| !is_shared(word)).join(", "))
                .collect(),
        }
    }
}
