//! CSV in base units, with a row per case or a row per GPU and NIC.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use super::devices::{Device, nics, processors};
use crate::report::{Limit, Rank, Record, Report, Telemetry};

/// The cells that every table has, in their order.
fn leading(record: &Record) -> [(&'static str, String); 8] {
    [
        ("case", record.name.clone()),
        ("benchmark", record.benchmark().to_string()),
        ("device", record.device.to_string()),
        ("rank_count", record.rank_count.to_string()),
        ("members", record.members.to_string()),
        ("status", record.status.to_string()),
        ("reason", record.reason.clone().unwrap_or_default()),
        ("labels", record.labels.iter().join(" ")),
    ]
}

/// Text that a spreadsheet would take for a formula gets an apostrophe in front.
fn inert(text: String) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

type Cells = BTreeMap<String, String>;

/// A part's cells under the report's own keys, so that a new field needs no change here.
fn cells(prefix: &str, part: &impl Serialize) -> Result<Cells> {
    let fields: Option<Map<String, Value>> = serde_json::from_value(serde_json::to_value(part)?)?;
    let cell = |value: Value| match value {
        Value::String(text) => inert(text),
        other => other.to_string(),
    };
    Ok(fields.into_iter().flatten().map(|(key, value)| (format!("{prefix}.{key}"), cell(value))).collect())
}

/// A case's parameters, times and rates.
fn measured(Record { case, seconds, metrics, .. }: &Record) -> Result<Cells> {
    let parts = [
        cells("params", &serde_json::to_value(case)?["params"])?,
        cells("seconds", seconds)?,
        cells("metrics", metrics)?,
    ];
    Ok(parts.into_iter().flatten().collect())
}

/// A case's place in its scaling series.
#[skip_serializing_none]
#[derive(Serialize)]
struct ScalingCells {
    base_rank_count: usize,
    speedup: f64,
    efficiency: f64,
    limit: Option<Limit>,
}

/// What explains a case's time: its scaling, its POP efficiencies and its GPU's sensors.
fn explaining(report: &Report, record: &Record) -> Result<Cells> {
    let in_series = report
        .scaling
        .iter()
        .find_map(|series| Some((series, series.points.iter().find(|point| point.case == record.name)?)));
    let scaling = in_series.map(|(series, point)| ScalingCells {
        base_rank_count: series.base_rank_count,
        speedup: point.speedup,
        efficiency: point.efficiency,
        limit: point.limit,
    });
    // A point of a series has two more factors than its result.
    let pop = in_series.and_then(|(_, point)| point.pop.as_ref()).or(record.pop.as_deref());
    let mut sensors = Cells::new();
    if let Some(Telemetry { clock_hertz, watts, celsius, throttle, .. }) = &record.telemetry {
        let readings = [("clock_hertz", clock_hertz), ("watts", watts), ("celsius", celsius)];
        let known = readings.into_iter().filter_map(|(key, reading)| Some((key, (*reading)?.to_string())));
        let all = known.chain([("throttle", throttle.iter().join(" "))]);
        sensors.extend(all.map(|(key, text)| (format!("telemetry.{key}"), text)));
    }
    let parts = [
        cells("scaling", &scaling)?,
        cells("pop.host", &pop.map(|pop| &pop.host))?,
        cells("pop.device", &pop.and_then(|pop| pop.device.as_ref()))?,
        sensors,
    ];
    Ok(parts.into_iter().flatten().collect())
}

/// The columns that explain a time come last, so that the others stay where the first release had them.
pub fn cases(report: &Report) -> Result<String> {
    if report.plan.is_some() {
        return super::layouts::spreadsheet(&report.layouts);
    }
    let Some(first) = report.results.first() else { return Ok(String::new()) };
    let mut rows: Vec<Cells> = report.results.iter().map(measured).try_collect()?;
    let explanations: Vec<Cells> =
        report.results.iter().map(|record| explaining(report, record)).try_collect()?;
    let keys_of = |rows: &[Cells]| rows.iter().flat_map(Cells::keys).unique().sorted().cloned().collect_vec();
    let keys = [keys_of(&rows), keys_of(&explanations)].concat();
    rows.iter_mut().zip(explanations).for_each(|(row, explanation)| row.extend(explanation));
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(leading(first).map(|(key, _)| key.to_owned()).iter().chain(&keys))?;
    for (record, row) in report.results.iter().zip(&rows) {
        let rest = keys.iter().map(|key| row.get(key).cloned().unwrap_or_default());
        writer.write_record(leading(record).into_iter().map(|(_, text)| inert(text)).chain(rest))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// The columns that come before a column for each case.
#[derive(Default, Serialize)]
struct DeviceCells {
    kind: &'static str,
    host: String,
    local_rank: Option<usize>,
    id: String,
    model: String,
    status: String,
    celsius: Option<f64>,
    watts: Option<f64>,
}

const DEVICE_HEADINGS: [&str; 8] =
    ["kind", "host", "local_rank", "id", "model", "status", "celsius", "watts"];

/// A host that has no rank gets a row too, so that none goes missing.
pub fn devices(report: &Report) -> Result<String> {
    let cells = |kind, device: &Device| DeviceCells {
        kind,
        host: inert(device.rank.node().to_owned()),
        status: device.status.to_string(),
        celsius: device.celsius,
        watts: device.watts,
        ..DeviceCells::default()
    };
    let processors = processors(report).into_iter().map(|device| {
        let Rank { local_rank, device: info, .. } = device.rank;
        let cells = DeviceCells {
            local_rank: Some(*local_rank),
            id: inert(info.uuid.clone().unwrap_or_default()),
            model: inert(info.name.clone()),
            ..cells(if info.uuid.is_some() { "gpu" } else { "cpu" }, &device)
        };
        (cells, device.rates)
    });
    let nics = nics(report).into_iter().map(|nic| {
        (
            DeviceCells {
                id: inert(nic.rank.likely_nic().unwrap_or_default().to_owned()),
                ..cells("nic", &nic)
            },
            nic.rates,
        )
    });
    let present: HashSet<&str> = report.ranks.iter().map(Rank::node).collect();
    let absent = report.hosts.iter().filter(|host| !present.contains(host.node())).map(|host| {
        let name = inert(host.node().to_owned());
        (
            DeviceCells {
                kind: "host",
                host: name,
                status: host.status.to_string(),
                ..DeviceCells::default()
            },
            Vec::new(),
        )
    });
    let rows = processors.chain(nics).chain(absent).collect_vec();
    let cases =
        rows.iter().flat_map(|(_, rates)| rates).map(|&(record, _)| record).unique_by(|record| &record.name);
    let cases = cases.collect_vec();

    let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
    let case_headings = cases.iter().map(|&record| inert(super::labelled(&record.name, &[record])));
    writer.write_record(DEVICE_HEADINGS.map(str::to_owned).into_iter().chain(case_headings))?;
    for (cells, rates) in &rows {
        let rates: HashMap<&String, f64> = rates.iter().map(|&(record, rate)| (&record.name, rate)).collect();
        writer.serialize((cells, cases.iter().map(|record| rates.get(&record.name)).collect_vec()))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}
