//! The layers' timelines in the Trace Event Format, which Perfetto opens.

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};

use super::labels;
use crate::report::{Interval, Report};

const MICROSECONDS: f64 = 1e6;

pub fn perfetto(report: &Report) -> Result<String> {
    let mut steps = Vec::new();
    for record in &report.results {
        let labels: String = labels(report, &[record]).iter().map(|label| format!(", {label}")).collect();
        for line in &record.timeline {
            let name = format!("{} [{}{labels}], rank {}", record.name, record.status, line.rank);
            steps.extend([(name.clone(), &line.overlapped), (name + ", without overlap", &line.serial)]);
        }
    }
    steps.retain(|(_, step)| !step.is_empty());
    let events = steps.iter().enumerate().flat_map(|(index, (name, step))| events(index, name, step));
    Ok(json!({"traceEvents": events.collect_vec()}).to_string() + "\n")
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
