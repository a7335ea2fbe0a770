//! The Bencher Metric Format, for tracking results over time.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::labelled;
use crate::report::{Record, Report, Status};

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
fn benchmark(record: &Record) -> Option<(String, Measures)> {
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
    Some((labelled(&record.name, &[record]), measures))
}

pub fn render(report: &Report) -> Result<String> {
    let passed = report.results.iter().filter(|record| record.status == Status::Passed);
    Ok(serde_json::to_string_pretty(&passed.filter_map(benchmark).collect::<BTreeMap<_, _>>())? + "\n")
}
