//! Outputs for programs: tables and gauges, and other tools' formats, so that existing scripts can parse them.

mod babelstream;
mod bencher;
pub(super) mod devices;
mod expected;
mod hostlist;
mod layouts;
mod nccl_tests;
mod node_burn;
mod osu;
mod perfetto;
mod prometheus;
mod spreadsheet;

use itertools::Itertools;

pub use self::{
    babelstream::render as babelstream,
    bencher::render as bencher,
    expected::render as expected,
    hostlist::render as hostlist,
    nccl_tests::render as nccl_tests,
    node_burn::render as node_burn,
    osu::render as osu,
    perfetto::render as perfetto,
    prometheus::render as prometheus,
    spreadsheet::{cases as csv, devices},
};
use crate::report::Record;

/// The labels that any of the records has, as a list.
fn labels_of(records: &[&Record]) -> String {
    records.iter().flat_map(|record| &record.labels).sorted().dedup().join(", ")
}

/// A name with the labels that any of its records has.
pub(super) fn labelled(name: impl std::fmt::Display, records: &[&Record]) -> String {
    let labels = labels_of(records);
    if labels.is_empty() { name.to_string() } else { format!("{name} [{labels}]") }
}

/// A comment line with the labels of any of the records, or nothing.
fn label_comment(records: &[&Record]) -> String {
    let labels = labels_of(records);
    if labels.is_empty() { labels } else { format!("# Labels: {labels}\n") }
}
