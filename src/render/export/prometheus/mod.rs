//! Gauges for node_exporter's textfile collector. `gauges` lists them, and this file writes the text format.
//!
//! A large fleet has some hundred thousand series, which take several times the report's memory in a client library's
//! registry. So each gauge is written before the next is computed.

mod gauges;

use std::collections::BTreeMap;

use itertools::Itertools;

pub use self::gauges::gauges;
use crate::{
    figures::bus,
    report::Report,
    verdict::parts::{Device, nics, processors},
};

pub struct Gauge {
    pub name: String,
    pub labels: Vec<&'static str>,
    pub help: &'static str,
    fill: Box<Fill>,
}

type Fill = dyn Fn(&Source, &mut Series);

/// A report, with what several gauges need of it.
struct Source<'a> {
    report: &'a Report,
    processors: Vec<Device<'a>>,
    nics: Vec<Device<'a>>,
    curves: Vec<Vec<bus::Point<'a>>>,
}

/// One gauge's values by their labels. node_exporter refuses a file in which those repeat, so the last value counts.
struct Series<'a> {
    names: &'a [&'static str],
    values: BTreeMap<Box<str>, f64>,
}

impl Series<'_> {
    /// An unknown value makes no series.
    fn set(&mut self, labels: &[&dyn ToString], value: impl Into<Option<f64>>) {
        let Some(value) = value.into() else { return };
        let by_name = self.names.iter().zip_eq(labels).sorted_by_key(|(name, _)| *name);
        let pairs =
            by_name.map(|(name, label)| format!("{name}=\"{}\"", escaped(&label.to_string()))).join(",");
        self.values.insert(if pairs.is_empty() { pairs } else { format!("{{{pairs}}}") }.into(), value);
    }
}

fn escaped(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

pub fn prometheus(report: &Report) -> String {
    let source =
        Source { report, processors: processors(report), nics: nics(report), curves: bus::curves(report) };
    let mut text = String::new();
    for Gauge { name, labels, help, fill } in gauges().into_iter().sorted_by(|a, b| a.name.cmp(&b.name)) {
        let mut series = Series { names: &labels, values: BTreeMap::new() };
        fill(&source, &mut series);
        if !series.values.is_empty() {
            text += &format!("# HELP {name} {help}\n# TYPE {name} gauge\n");
        }
        text.extend(series.values.into_iter().map(|(labels, value)| format!("{name}{labels} {value}\n")));
    }
    text
}
