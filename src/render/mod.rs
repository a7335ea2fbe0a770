//! A report in each output format.
//!
//! Each format is a file with a function from a report to text, and a line in `formats!` below. `text` and `html` are
//! for people, and take each benchmark's columns from its case type; `table` and `chart` draw for them. The others are exports, or copy another tool's
//! output so that existing scripts can parse it. Nothing here prints or judges: `verdict` has already added the findings.

mod chart;
mod comparison;
pub mod export;
mod health;
mod html;
mod markdown;
mod roofline;
mod table;
mod text;

use anyhow::Result;
use serde::Serialize;

pub use health::line as health_line;
pub use roofline::{has_roofline, plots as roofline_plots};
pub use text::{dry_run, ranks};

use self::export::labelled;
use crate::{
    report::{BenchmarkName, Report},
    types::{Method, named_enum},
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

pub fn report(report: &Report, view: View) -> Result<String> {
    match view {
        View::Text => Ok(text::summary(report)),
        View::Tables => Ok(text::tables(report)),
        View::Markdown => Ok(markdown::render(report)),
        View::Html => html::render(report),
    }
}

pub fn comparison(found: &Comparison, view: View) -> Result<String> {
    if view == View::Html { html::history::comparison(found) } else { Ok(comparison::comparison(found)) }
}

pub fn history(found: &History, view: View) -> Result<String> {
    if view == View::Html { html::history::history(found) } else { Ok(comparison::history(found)) }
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
