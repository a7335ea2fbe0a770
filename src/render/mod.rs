//! Reports in each output format. Nothing here judges: `verdict` has already added the findings.
//!
//! An output for people is a list of `topics`. Each topic is built once, from the pieces in `block` and `chart`, and
//! `print` turns those into text, Markdown or a page. `export` has the outputs for programs.

mod block;
mod chart;
pub mod export;
mod format;
mod health;
mod print {
    pub mod html;
    pub mod markdown;
    pub mod text;
}
mod topics;
mod words;

use anyhow::Result;
use serde::Serialize;

use self::block::{Document, Table};
pub use self::{
    format::Format,
    health::line as health_line,
    topics::roofline::{has_roofline, plots as roofline_plots},
};
use crate::{
    report::{PlannedCase, Rank, Report},
    trace,
    types::format_bytes,
    verdict::{compare::Comparison, history::History},
};

/// An output for people.
#[derive(Clone, Copy, PartialEq)]
pub enum View {
    /// A summary that fits a screen.
    Text,
    /// Text with every case and every finding.
    Tables,
    /// What `Tables` has, for a ticket.
    Markdown,
    /// One page with charts, which needs no network.
    Html,
}

impl View {
    /// The most findings, hosts or skips in a list.
    fn most_lines(self) -> usize {
        if self == Self::Text { 8 } else { usize::MAX }
    }

    /// The most rows of a table that grows with the fleet or the profile. The JSON has every row.
    fn most_rows(self) -> usize {
        if self == Self::Text { 40 } else { 200 }
    }

    fn print(self, mut document: Document) -> Result<String> {
        document.topics.retain(|topic| !topic.blocks.is_empty());
        match self {
            Self::Text | Self::Tables => Ok(print::text::document(&document)),
            Self::Markdown => Ok(print::markdown::document(&document)),
            Self::Html => print::html::document(document),
        }
    }
}

pub fn report(report: &Report, view: View) -> Result<String> {
    view.print(topics::report(report, view)?)
}

pub fn comparison(comparison: &Comparison, view: View) -> Result<String> {
    view.print(topics::compare::document(comparison, view))
}

pub fn traces(comparison: &trace::compare::Comparison, view: View) -> Result<String> {
    view.print(topics::trace::compare::document(comparison, view))
}

pub fn history(history: &History, view: View) -> Result<String> {
    view.print(topics::history::document(history, view))
}

/// Where each rank is bound.
pub fn ranks(ranks: &[Rank]) -> String {
    print::text::block(topics::about::ranks(ranks))
}

/// The cases of a dry run, each with the bytes that a rank needs.
pub fn dry_run(cases: &[PlannedCase]) -> String {
    let table = Table::of(cases)
        .left("case", |planned| Some(&planned.case))
        .right("memory per rank", |planned| Some(format_bytes(planned.bytes)));
    print::text::block(table.block())
}

pub fn json(document: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(document)? + "\n")
}
