//! The layers' timelines in the Trace Event Format, which Perfetto opens.

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::report::{Interval, Record, Report};

const MICROSECONDS: f64 = 1e6;

/// Each saved step, with a name.
fn steps(record: &Record) -> impl Iterator<Item = (String, &[Interval])> {
    let notes = [record.status.to_string()].into_iter().chain(record.labels.iter().map(ToString::to_string));
    let case = format!("{} [{}]", record.name, notes.format(", "));
    let steps = record.timeline.iter().flat_map(move |line| {
        [("", &line.overlapped), (", without overlap", &line.serial)]
            .map(|(kind, step)| (format!("{case}, rank {}{kind}", line.rank), step.as_slice()))
    });
    steps.filter(|(_, step)| !step.is_empty())
}

/// A step is a process and a queue is a thread. Both count from 1, since 0 is the kernel's in Perfetto.
fn events(index: usize, name: &str, step: &[Interval]) -> Vec<Value> {
    let process = index + 1;
    let heading = json!({"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}});
    let queues = step.iter().map(|interval| interval.queue).unique().map(|queue| {
        let name = format!("queue {queue}");
        json!({"ph": "M", "name": "thread_name", "pid": process, "tid": queue + 1, "args": {"name": name}})
    });
    let slices = step.iter().map(|Interval { name, phase, queue, communicates, start, end, .. }| {
        json!({
            "ph": "X", "name": name, "pid": process, "tid": queue + 1,
            "cat": if *communicates { "communication" } else { "compute" },
            "ts": start * MICROSECONDS, "dur": (end - start) * MICROSECONDS, "args": {"phase": phase},
        })
    });
    [heading].into_iter().chain(queues).chain(slices).collect()
}

pub fn render(report: &Report) -> Result<String> {
    let steps = report.results.iter().flat_map(steps).enumerate();
    let events = steps.flat_map(|(index, (name, step))| events(index, &name, step)).collect_vec();
    Ok(json!({"traceEvents": events}).to_string() + "\n")
}
