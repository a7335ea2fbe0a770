//! Reports in each output format. Nothing here judges: `verdict` has already added the findings.
//!
//! An output for people is a list of `topics`. Each topic is built once, from the pieces in `block` and `chart`, and
//! `print` turns those into text, Markdown or a page. `export` has the outputs for programs.

mod block;
mod chart;
pub mod export;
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
    health::line as health_line,
    topics::roofline::{has_roofline, plots as roofline_plots},
};
use crate::{
    report::{BenchmarkName, PlannedCase, Rank, Report},
    types::{Method, format_bytes, named_enum},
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

/// Makes each line a value of `--format`, with the function that prints it and any commands that it is limited to.
macro_rules! formats {
    ($($(#[$about:meta])+ $name:ident = $word:literal, $render:expr $(, for $($benchmark:ident)|+)?;)+) => {
        named_enum! {
            /// What goes to standard output.
            Format { $($(#[$about])+ $name = $word,)+ }
        }

        impl Format {
            pub fn render(self, shown: &Report) -> Result<String> {
                match self {
                    $(Self::$name => $render(shown).printed(),)+
                }
            }

            /// The only commands that it can print, if it is another tool's format.
            pub fn benchmarks(self) -> Option<&'static [BenchmarkName]> {
                let only: &[BenchmarkName] = match self {
                    $(Self::$name => &[$($(BenchmarkName::$benchmark),+)?],)+
                };
                Some(only).filter(|only| !only.is_empty())
            }
        }
    };
}

formats! {
    /// A summary for people
    Text = "text", |shown| report(shown, View::Text);
    /// The summary with a row for every case
    Tables = "tables", |shown| report(shown, View::Tables);
    /// The whole report
    Json = "json", json;
    /// One page with charts, which needs no network
    Html = "html", |shown| report(shown, View::Html);
    /// The faulty and the unchecked hosts, for Slurm's --exclude
    Hostlist = "hostlist", export::hostlist;
    /// A row per case, for spreadsheets
    Csv = "csv", export::csv;
    /// A row per GPU and per NIC, for spreadsheets
    Devices = "devices", export::devices;
    /// A table for --expected, from the healthy hosts
    Expected = "expected", export::expected;
    /// The summary, for a ticket
    Markdown = "markdown", |shown| report(shown, View::Markdown);
    /// The Bencher Metric Format
    Bencher = "bencher", export::bencher;
    /// Gauges for node_exporter's textfile collector
    Prometheus = "prometheus", export::prometheus;
    /// A layer's timelines, for Perfetto; for tp and scale
    Perfetto = "perfetto", export::perfetto, for Tp | Scale;
    /// As the OSU Micro-Benchmarks print; for p2p and collective
    Osu = "osu", export::osu, for P2p | Collective;
    /// As nccl-tests prints; for collective
    NcclTests = "nccl-tests", export::nccl_tests, for Collective;
    /// As BabelStream prints; for stream
    Babelstream = "babelstream", export::babelstream, for Stream;
    /// As node-burn prints; for burn
    NodeBurn = "node-burn", export::node_burn, for Burn;
}

/// What a format's function returns, whether or not it can fail.
trait Printed {
    fn printed(self) -> Result<String>;
}

impl Printed for String {
    fn printed(self) -> Result<String> {
        Ok(self)
    }
}

impl Printed for Result<String> {
    fn printed(self) -> Result<String> {
        self
    }
}

impl Format {
    /// How collectives must be timed for it.
    pub fn method(self) -> Option<Method> {
        match self {
            Self::Osu => Some(Method::Osu),
            Self::NcclTests => Some(Method::NcclTests),
            _ => None,
        }
    }
}
