//! A report in each output format.

mod babelstream;
mod bencher;
mod comparison;
mod hostlist;
mod html;
mod markdown;
mod nccl_tests;
mod node_burn;
mod osu;
mod perfetto;
mod prometheus;
mod roofline;
mod spreadsheet;
mod table;
mod text;

use anyhow::Result;
use itertools::Itertools;

pub use comparison::render as comparison;
pub use roofline::plots as roofline_plots;
pub use text::{plan, ranks};

use crate::{
    report::{Record, Report},
    terms::{BenchmarkName, Method, words},
};

words! {
    /// What goes to standard output.
    Format {
        /// A summary for people
        Text = "text",
        /// The same with every case
        Tables = "tables",
        /// The whole report
        Json = "json",
        /// One page with charts, which needs no network
        Html = "html",
        /// The hosts with a fault, for Slurm's --exclude
        Hostlist = "hostlist",
        /// A row a case, for spreadsheets
        Csv = "csv",
        /// The summary, for a ticket
        Markdown = "markdown",
        /// The Bencher Metric Format
        Bencher = "bencher",
        /// Gauges for node_exporter's textfile collector
        Prometheus = "prometheus",
        /// A layer's timelines, for Perfetto; for tp and scale
        Perfetto = "perfetto",
        /// As the OSU Micro-Benchmarks print; for p2p and collective
        Osu = "osu",
        /// As nccl-tests prints; for collective
        NcclTests = "nccl-tests",
        /// As BabelStream prints; for stream
        Babelstream = "babelstream",
        /// As node-burn prints; for burn
        NodeBurn = "node-burn",
    }
}

impl Format {
    /// The only commands that it can print, if it is another tool's format.
    pub fn benchmarks(self) -> Option<&'static [BenchmarkName]> {
        match self {
            Self::Perfetto => Some(&[BenchmarkName::Tp, BenchmarkName::Scale]),
            Self::Osu => Some(&[BenchmarkName::P2p, BenchmarkName::Collective]),
            Self::NcclTests => Some(&[BenchmarkName::Collective]),
            Self::Babelstream => Some(&[BenchmarkName::Stream]),
            Self::NodeBurn => Some(&[BenchmarkName::Burn]),
            _ => None,
        }
    }

    /// How collectives must be timed for it.
    pub fn method(self) -> Option<Method> {
        match self {
            Self::Osu => Some(Method::Osu),
            Self::NcclTests => Some(Method::NcclTests),
            _ => None,
        }
    }

    pub fn render(self, report: &Report) -> Result<String> {
        Ok(match self {
            Self::Text => text::summary(report),
            Self::Tables => text::tables(report),
            Self::Html => html::render(report),
            Self::Prometheus => prometheus::render(report)?,
            Self::Json => serde_json::to_string_pretty(report)? + "\n",
            Self::Hostlist => hostlist::render(report),
            Self::Csv => spreadsheet::render(report)?,
            Self::Markdown => markdown::render(report),
            Self::Bencher => bencher::render(report)?,
            Self::Perfetto => perfetto::render(report)?,
            Self::Osu => osu::render(report),
            Self::NcclTests => nccl_tests::render(report),
            Self::Babelstream => babelstream::render(report),
            Self::NodeBurn => node_burn::render(report),
        })
    }
}

/// A comment line with the labels of any of the records, or nothing.
fn label_comment(records: &[&Record]) -> String {
    let labels = records.iter().flat_map(|record| &record.labels).sorted().dedup().join(", ");
    if labels.is_empty() { labels } else { format!("# Labels: {labels}\n") }
}

/// A C++ kernel's own name, without its namespaces, template arguments or parameters, in at most `most` characters.
/// Where that leaves little, the template arguments stay: libraries name their kernels so.
fn short_name(name: &str, most: usize) -> String {
    let plain = name
        .trim_start_matches("void ")
        .replace("<unnamed>::", "")
        .replace("unnamed>::", "")
        .replace("(anonymous namespace)::", "");
    let (path, rest) = plain.split_at(plain.find(['<', '(']).unwrap_or(plain.len()));
    let own = path.rsplit("::").next().unwrap_or(path);
    let text = if own.len() < 8 && rest.starts_with('<') { format!("{own}{rest}") } else { own.to_owned() };
    let mut short: String = text.chars().filter(|c| !c.is_control()).take(most).collect();
    if text.chars().count() > most {
        short.pop();
        short.push('…');
    }
    short
}
