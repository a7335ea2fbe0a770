//! The Bencher Metric Format, for tracking results over time.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::{labels, say_if_drill};
use crate::{
    render::{json, words::bracketed},
    report::{Record, Report, Status},
};

const NANOSECONDS: f64 = 1e9;

#[derive(Serialize)]
struct Latency {
    value: f64,
    lower_value: f64,
    upper_value: f64,
}

#[derive(Serialize)]
struct Rate {
    value: f64,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Measures {
    latency: Latency,
    flops_per_second: Option<Rate>,
    bytes_per_second: Option<Rate>,
    tokens_per_second: Option<Rate>,
}

/// The format has only numbers, so labels go in the name, which keeps a labelled figure out of a clean one's history.
fn benchmark(report: &Report, record: &Record) -> Option<(String, Measures)> {
    let Record { seconds, metrics, .. } = record;
    let [value, lower_value, upper_value] =
        seconds.map(|time| [time.median, time.min, time.p95].map(|seconds| seconds * NANOSECONDS))?;
    let rate = |rate: Option<f64>| rate.map(|value| Rate { value });
    let measures = Measures {
        latency: Latency { value, lower_value, upper_value },
        flops_per_second: rate(metrics.flops_per_second),
        bytes_per_second: rate(metrics.bytes_per_second),
        tokens_per_second: rate(metrics.tokens_per_second),
    };
    Some((bracketed(&record.name, labels(report, &[record])), measures))
}

pub fn bencher(report: &Report) -> Result<String> {
    say_if_drill(report);
    let passed = report.results.iter().filter(|record| record.status == Status::Passed);
    json(&passed.filter_map(|record| benchmark(report, record)).collect::<BTreeMap<_, _>>())
}
