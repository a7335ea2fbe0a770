//! The values of `--format` that print a report. Each command says which of them it offers.

use anyhow::Result;

use super::{View, export};
use crate::{
    report::Report,
    types::{Method, named_enum},
};

named_enum! {
    /// What goes to standard output.
    Format {
        /// A summary for people
        Text = "text",
        /// The summary with a row for every case
        Tables = "tables",
        /// The whole report
        Json = "json",
        /// One page with charts, which needs no network
        Html = "html",
        /// The faulty and the unchecked hosts, for Slurm's --exclude
        Hostlist = "hostlist",
        /// A row per case, for spreadsheets
        Csv = "csv",
        /// A row per GPU and per NIC, for spreadsheets
        Devices = "devices",
        /// A table for --expected, from the healthy hosts
        Expected = "expected",
        /// The summary, for a ticket
        Markdown = "markdown",
        /// The Bencher Metric Format
        Bencher = "bencher",
        /// Gauges for node_exporter's textfile collector
        Prometheus = "prometheus",
        /// A layer's timelines, for Perfetto
        Perfetto = "perfetto",
        /// As the OSU Micro-Benchmarks print
        Osu = "osu",
        /// As nccl-tests prints
        NcclTests = "nccl-tests",
        /// As BabelStream prints
        Babelstream = "babelstream",
        /// As node-burn prints
        NodeBurn = "node-burn",
    }
}

impl Format {
    /// Those that can print any report.
    pub const COMMON: &[Self] = &[
        Self::Text,
        Self::Tables,
        Self::Json,
        Self::Html,
        Self::Hostlist,
        Self::Csv,
        Self::Devices,
        Self::Expected,
        Self::Markdown,
        Self::Bencher,
        Self::Prometheus,
    ];

    pub fn render(self, report: &Report) -> Result<String> {
        Ok(match self {
            Self::Text => super::report(report, View::Text)?,
            Self::Tables => super::report(report, View::Tables)?,
            Self::Markdown => super::report(report, View::Markdown)?,
            Self::Html => super::report(report, View::Html)?,
            Self::Json => super::json(report)?,
            Self::Hostlist => export::hostlist(report),
            Self::Csv => export::csv(report)?,
            Self::Devices => export::devices(report)?,
            Self::Expected => export::expected(report)?,
            Self::Bencher => export::bencher(report)?,
            Self::Prometheus => export::prometheus(report),
            Self::Perfetto => export::perfetto(report)?,
            Self::Osu => export::osu(report),
            Self::NcclTests => export::nccl_tests(report),
            Self::Babelstream => export::babelstream(report),
            Self::NodeBurn => export::node_burn(report),
        })
    }

    /// How collectives must be timed for it.
    pub fn method(self) -> Option<Method> {
        match self {
            Self::Osu => Some(Method::Osu),
            Self::NcclTests => Some(Method::NcclTests),
            _ => None,
        }
    }
}
