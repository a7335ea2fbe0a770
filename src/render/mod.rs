//! A report in each output format.
//!
//! Each format is a file with a function from a report to text, and a line in `formats!` below. `text` and `html` are
//! for people, and take each benchmark's columns from its case type; `table` and `chart` draw for them. The others are exports, or copy another tool's
//! output so that existing scripts can parse it. Nothing here prints or judges: `verdict` has already added the findings.

mod babelstream;
mod bencher;
mod chart;
mod comparison;
mod devices;
mod expected;
mod health;
mod hostlist;
mod html;
mod layouts;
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

pub use comparison::{comparison, history};
pub use health::line as health_line;
pub use html::history::{comparison as comparison_page, history as history_page};
pub use roofline::{has_roofline, plots as roofline_plots};
pub use text::{dry_run, ranks};

use crate::{
    report::{BenchmarkName, Record, Report},
    types::{Method, named_enum},
};

/// Makes each line a value of `--format`, with the function that prints it and any commands that it is limited to.
macro_rules! formats {
    ($($(#[$about:meta])+ $name:ident = $word:literal, $render:expr $(, for $($benchmark:ident)|+)?;)+) => {
        named_enum! {
            /// What goes to standard output.
            Format { $($(#[$about])+ $name = $word,)+ }
        }

        impl Format {
            pub fn render(self, report: &Report) -> Result<String> {
                match self {
                    $(Self::$name => $render(report).printed(),)+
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
    Text = "text", text::summary;
    /// The summary with a row for every case
    Tables = "tables", text::tables;
    /// The whole report
    Json = "json", json;
    /// One page with charts, which needs no network
    Html = "html", html::render;
    /// The faulty and the unchecked hosts, for Slurm's --exclude
    Hostlist = "hostlist", hostlist::render;
    /// A row per case, for spreadsheets
    Csv = "csv", spreadsheet::cases;
    /// A row per GPU and per NIC, for spreadsheets
    Devices = "devices", spreadsheet::devices;
    /// A table for --expected, from the healthy hosts
    Expected = "expected", expected::render;
    /// The summary, for a ticket
    Markdown = "markdown", markdown::render;
    /// The Bencher Metric Format
    Bencher = "bencher", bencher::render;
    /// Gauges for node_exporter's textfile collector
    Prometheus = "prometheus", prometheus::render;
    /// A layer's timelines, for Perfetto; for tp and scale
    Perfetto = "perfetto", perfetto::render, for Tp | Scale;
    /// As the OSU Micro-Benchmarks print; for p2p and collective
    Osu = "osu", osu::render, for P2p | Collective;
    /// As nccl-tests prints; for collective
    NcclTests = "nccl-tests", nccl_tests::render, for Collective;
    /// As BabelStream prints; for stream
    Babelstream = "babelstream", babelstream::render, for Stream;
    /// As node-burn prints; for burn
    NodeBurn = "node-burn", node_burn::render, for Burn;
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

fn json(report: &Report) -> Result<String> {
    Ok(serde_json::to_string_pretty(report)? + "\n")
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

/// The labels that any of the records has, as a list.
fn labels_of(records: &[&Record]) -> String {
    records.iter().flat_map(|record| &record.labels).sorted().dedup().join(", ")
}

/// A name with the labels that any of its records has.
fn labelled(name: impl std::fmt::Display, records: &[&Record]) -> String {
    let labels = labels_of(records);
    if labels.is_empty() { name.to_string() } else { format!("{name} [{labels}]") }
}

/// A comment line with the labels of any of the records, or nothing.
fn label_comment(records: &[&Record]) -> String {
    let labels = labels_of(records);
    if labels.is_empty() { labels } else { format!("# Labels: {labels}\n") }
}

/// A C++ kernel's own name, without its namespaces, template arguments or parameters, in at most `most` characters.
/// A very short name keeps its template arguments, since some libraries put the real name there.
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

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    /// Other people's scripts parse these, so they must stay as the first release printed them.
    #[test]
    fn the_peers_formats_are_as_released() {
        let files = [
            ("osu", "osu-p2p"),
            ("osu", "osu-collective"),
            ("nccl-tests", "nccl-tests"),
            ("babelstream", "babelstream"),
            ("node-burn", "node-burn"),
        ];
        for (format, file) in files {
            let path = std::path::Path::new("tests/fixtures/released").join(file);
            let report = Report::load(&path.with_extension("json")).unwrap();
            let printed = Format::from_str(format, false).unwrap().render(&report).unwrap();
            assert_eq!(printed, std::fs::read_to_string(path.with_extension("txt")).unwrap());
        }
    }
}
