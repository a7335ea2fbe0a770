//! CSV in base units, with a row per case, per layout, per step and rank of a trace, per GPU and NIC, or per expected rate.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use glob::Pattern;
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::labels;
use crate::{
    error::usage,
    render::words::labelled,
    report::{HostStatus, Kind, Rank, Record, Report, Telemetry},
    verdict::parts::{Device, HealthyRate, healthy_rates, nics, processors},
};

const CASE_COLUMNS: &str = "case benchmark device rank_count members status reason labels";
const DEVICE_COLUMNS: &str = "kind host local_rank id model status celsius watts";
const EXPECTED_COLUMNS: &str = "device case threads published floor source";
const TRACE_COLUMNS: &str = "step rank compute_seconds communication_seconds exposed_communication_seconds copy_seconds \
    busy_seconds idle_seconds";
const LAYOUT_COLUMNS: &str = "tp pp dp micro_batch recompute zero sequence_parallel fits seconds tokens_per_second mfu \
    parts.compute parts.tensor_parallel parts.pipeline parts.data_parallel \
    memory_bytes memory.weights memory.gradients memory.optimiser memory.activations memory.margin \
    virtual_stages cp tp_overlap gradients tight recommended tokens_per_second_per_gpu flops_per_second_per_gpu parts.context_parallel";

/// Each row has a value for each of the `fixed` columns and then for each of the `others`.
fn write(fixed: &str, others: &[String], rows: impl IntoIterator<Item = Vec<Value>>) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(fixed.split(' ').chain(others.iter().map(String::as_str)).map(inert))?;
    for row in rows {
        writer.write_record(row.iter().map(|value| match value {
            Value::Null => String::new(),
            Value::String(text) => inert(text),
            other => other.to_string(),
        }))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Text that a spreadsheet would take for a formula gets an apostrophe in front.
fn inert(text: &str) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text.to_owned() }
}

/// A row of values of any types.
macro_rules! row {
    ($($value:expr),*) => { vec![$(json!($value)),*] };
}

pub fn csv(report: &Report) -> Result<String> {
    match report.kind {
        Kind::Plan => {
            let cell =
                |layout: &Value, column: &str| column.split('.').fold(layout, |part, key| &part[key]).clone();
            let layouts = report.layouts.iter().map(|layout| json!(layout));
            write(
                LAYOUT_COLUMNS,
                &[],
                layouts.map(|layout| LAYOUT_COLUMNS.split(' ').map(|column| cell(&layout, column)).collect()),
            )
        }
        Kind::Trace => {
            let mut rows = Vec::new();
            for step in report.trace.iter().flat_map(|trace| &trace.steps) {
                for time in &step.ranks {
                    let mut cells = json!(time);
                    cells["step"] = json!(step.name);
                    rows.push(TRACE_COLUMNS.split(' ').map(|column| cells[column].take()).collect());
                }
            }
            write(TRACE_COLUMNS, &[], rows)
        }
        _ if report.results.is_empty() => Ok(String::new()),
        _ => cases(report),
    }
}

type Cells = BTreeMap<String, Value>;

/// A part's cells under the report's own keys, so that a new field needs no change here.
fn cells(prefix: &str, part: impl Serialize) -> Cells {
    let fields = if let Value::Object(fields) = json!(part) { fields } else { Map::new() };
    let known = fields.into_iter().filter(|(_, value)| !value.is_null());
    known.map(|(key, value)| (format!("{prefix}.{key}"), value)).collect()
}

/// A case's parameters, times and rates.
fn measured(Record { case, seconds, metrics, .. }: &Record) -> Cells {
    let parts =
        [cells("params", &json!(case)["params"]), cells("seconds", seconds), cells("metrics", metrics)];
    parts.into_iter().flatten().collect()
}

/// What explains a case's time: its scaling, its POP efficiencies and its GPU's sensors.
fn explaining(report: &Report, record: &Record) -> Cells {
    let mut points =
        report.scaling.iter().flat_map(|series| series.points.iter().map(move |point| (series, point)));
    let in_series = points.find(|(_, point)| point.case == record.name);
    let scaling = in_series.map(|(series, point)| {
        json!({
            "base_rank_count": series.base_rank_count, "speedup": point.speedup,
            "efficiency": point.efficiency, "limit": point.limit,
        })
    });
    // A point of a series has two more factors than its result.
    let pop = in_series.and_then(|(_, point)| point.pop.as_ref()).or(record.pop.as_deref());
    let sensors = record.telemetry.as_ref().map(|Telemetry { clock_hertz, watts, celsius, throttle, .. }| {
        let [clock_hertz, watts, celsius] = [clock_hertz, watts, celsius].map(|reading| reading.map(|value| value.to_string()));
        json!({"clock_hertz": clock_hertz, "watts": watts, "celsius": celsius, "throttle": throttle.iter().join(" ")})
    });
    let parts = [
        cells("scaling", scaling),
        cells("pop.host", pop.map(|pop| &pop.host)),
        cells("pop.device", pop.and_then(|pop| pop.device.as_ref())),
        cells("telemetry", sensors),
    ];
    parts.into_iter().flatten().collect()
}

/// The columns that explain a time come last, so that the others stay where the first release had them.
fn cases(report: &Report) -> Result<String> {
    let parts =
        report.results.iter().map(|record| [measured(record), explaining(report, record)]).collect_vec();
    let keys_of = |part: usize| parts.iter().flat_map(move |own| own[part].keys()).unique().sorted().cloned();
    let keys = keys_of(0).chain(keys_of(1)).collect_vec();
    let rows = report.results.iter().zip(&parts).map(|(record, parts)| {
        let Record { name, device, rank_count, members, status, reason, .. } = record;
        let labels = labels(report, &[record]).iter().join(" ");
        let mut row =
            row![name, record.benchmark(), device, rank_count, members.to_string(), status, reason, labels];
        row.extend(keys.iter().map(|key| json!(parts.iter().find_map(|part| part.get(key)))));
        row
    });
    write(CASE_COLUMNS, &keys, rows)
}

/// A host that has no rank gets a row too, so that none goes missing. A drill has a last column that says so.
pub fn devices(report: &Report) -> Result<String> {
    let mut rows = Vec::new();
    for Device { rank, status, rates, celsius, watts } in processors(report) {
        let Rank { local_rank, device, .. } = rank;
        let kind = if device.uuid.is_some() { "gpu" } else { "cpu" };
        rows.push((
            row![kind, rank.node(), local_rank, device.uuid, device.name, status, celsius, watts],
            rates,
        ));
    }
    for Device { rank, status, rates, .. } in nics(report) {
        rows.push((row!["nic", rank.node(), "", rank.likely_nic(), "", status, "", ""], rates));
    }
    let present: HashSet<&str> = report.ranks.iter().map(Rank::node).collect();
    for host in report.hosts.iter().filter(|host| !present.contains(host.node())) {
        rows.push((row!["host", host.node(), "", "", "", host.status, "", ""], Vec::new()));
    }
    let cases = rows.iter().flat_map(|(_, rates)| rates).map(|&(record, _)| record);
    let cases = cases.unique_by(|record| &record.name).collect_vec();
    let mut headings = cases.iter().map(|&record| labelled(&record.name, &[record])).collect_vec();
    headings.extend(report.is_drill().then(|| "drill".to_owned()));
    let rows = rows.into_iter().map(|(mut row, rates)| {
        let rates: HashMap<&String, f64> = rates.iter().map(|&(record, rate)| (&record.name, rate)).collect();
        row.extend(cases.iter().map(|record| json!(rates.get(&record.name))));
        row.extend(report.run.drill.iter().map(|fault| json!(fault)));
        row
    });
    write(DEVICE_COLUMNS, &headings, rows)
}

/// A site's table for `--expected`, from the healthy hosts of a report.
pub fn expected(report: &Report) -> Result<String> {
    if report.is_drill() {
        usage!(
            "this report is a drill, so it has no rate to expect: give the report of a run without --inject"
        );
    }
    if report.hosts.iter().all(|host| host.status != HostStatus::Ok) {
        usage!(
            "no host of this report is ok, so it has no rate to expect: see its findings, and give the report of a healthy run"
        );
    }
    let rates = healthy_rates(report);
    if rates.is_empty() {
        usage!(
            "no healthy host has a rate to expect: give a full run's report, without --quick or --share-gpu"
        );
    }
    let day = report.run.started.strftime("%Y-%m-%d").to_string();
    let rows = rates.into_iter().map(|HealthyRate { device, record, threads, rate, count, floor }| {
        let source = format!("the median of {count} at this site on {day}");
        row![pattern_of(device), pattern_of(&record.name), threads, format!("{rate:.0}"), floor, source]
    });
    write(EXPECTED_COLUMNS, &[], rows)
}

/// A pattern that matches just this name. A first character that starts a formula or a comment goes in brackets.
fn pattern_of(name: &str) -> String {
    match name.strip_prefix(['=', '+', '-', '@', '#']) {
        Some(rest) => format!("[{}]{}", &name[..1], Pattern::escape(rest)),
        None => Pattern::escape(name),
    }
}
