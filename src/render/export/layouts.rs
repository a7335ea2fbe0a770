//! A plan as CSV, with a row per layout, in base units and under the report's own keys.

use anyhow::Result;
use serde_json::Value;

use crate::report::ParallelLayout;

const COLUMNS: [&str; 21] = [
    "tp",
    "pp",
    "dp",
    "micro_batch",
    "recompute",
    "zero",
    "sequence_parallel",
    "fits",
    "seconds",
    "tokens_per_second",
    "mfu",
    "parts.compute",
    "parts.tensor_parallel",
    "parts.pipeline",
    "parts.data_parallel",
    "memory_bytes",
    "memory.weights",
    "memory.gradients",
    "memory.optimiser",
    "memory.activations",
    "memory.margin",
];

pub fn spreadsheet(layouts: &[ParallelLayout]) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(COLUMNS)?;
    for layout in layouts {
        let layout = serde_json::to_value(layout)?;
        writer.write_record(COLUMNS.map(|column| {
            match column.split('.').fold(&layout, |part, key| &part[key]) {
                Value::String(word) => word.clone(),
                other => other.to_string(),
            }
        }))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}
