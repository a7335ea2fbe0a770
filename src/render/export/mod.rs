//! Outputs for programs: tables and gauges, and other tools' formats, so that existing scripts can parse them.

mod babelstream;
mod bencher;
mod nccl_tests;
mod node_burn;
mod osu;
mod perfetto;
mod prometheus;
mod spreadsheet;

use std::collections::BTreeSet;

use itertools::Itertools;

#[cfg(test)]
pub use self::prometheus::gauges;
pub use self::{
    babelstream::babelstream,
    bencher::bencher,
    nccl_tests::nccl_tests,
    node_burn::node_burn,
    osu::osu,
    perfetto::perfetto,
    prometheus::prometheus,
    spreadsheet::{csv, devices, expected},
};
use crate::{
    error::say,
    report::{BenchmarkName, Label, Record, Report},
    types::{HostList, one_line},
};

/// The faulty and the unchecked hosts, for Slurm's `--exclude`.
pub fn hostlist(report: &Report) -> String {
    say_if_drill(report);
    let listed: HostList =
        report.hosts.iter().filter(|host| host.status.is_listed()).map(|host| host.node()).collect();
    if listed.0.is_empty() { String::new() } else { one_line(&listed.to_string()) + "\n" }
}

/// Marks a drill on standard error, for an output that may have no place for the mark.
fn say_if_drill(report: &Report) {
    if let Some(fault) = &report.run.drill {
        say(format!("tpbench: this is a drill (--inject {fault}), and says nothing about the machine"));
    }
}

/// The labels that any of the records has. In a drill, they include `drill`.
fn labels(report: &Report, records: &[&Record]) -> BTreeSet<Label> {
    let own = records.iter().flat_map(|record| record.labels.iter().copied());
    own.chain(report.is_drill().then_some(Label::Injected)).collect()
}

/// A comment line with the labels of any of the records, or nothing.
fn label_comment(report: &Report, records: &[&Record]) -> String {
    let labels = labels(report, records).iter().join(", ");
    if labels.is_empty() { labels } else { format!("# Labels: {labels}\n") }
}

/// The records of each table of sizes. Each size of group of a collective has its own.
fn sweeps<'a>(records: &[&'a Record]) -> Vec<Vec<&'a Record>> {
    Record::grouped(records.iter().copied(), |record| (record.sweep(), group_size(record)))
}

fn group_size(record: &Record) -> Option<usize> {
    (record.benchmark() == BenchmarkName::Collective).then_some(record.rank_count)
}

/// A comment line for a collective that ran in groups smaller than the job, or nothing.
fn group_comment(report: &Report, record: &Record) -> String {
    let smaller = group_size(record).filter(|&ranks| ranks < report.ranks.len());
    smaller
        .map(|ranks| format!("# Groups: {ranks} ranks, stride {}\n", record.grouping().stride))
        .unwrap_or_default()
}

/// For a format that has no comments of its own: a comment line only if the figures are not the machine's.
fn warning_comment(report: &Report) -> String {
    let is_scripted = report.results.iter().any(|record| record.labels.contains(&Label::ScriptedClock));
    if report.is_drill() || is_scripted {
        label_comment(report, &report.results.iter().collect_vec())
    } else {
        String::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Other people's scripts parse these, so they must stay as the first release printed them.
    #[test]
    fn the_peers_formats_are_as_released_and_mark_a_drill_by_a_comment() {
        let check = |file: &str, print: fn(&Report) -> String| {
            let path = std::path::Path::new("tests/fixtures/released").join(file);
            let mut report = Report::load(&path.with_extension("json")).unwrap();
            assert_eq!(print(&report), std::fs::read_to_string(path.with_extension("txt")).unwrap());
            report.run.drill = Some("slow:0".to_owned());
            assert!(print(&report).lines().any(|line| line.starts_with("# Labels: drill")), "{file}");
        };
        check("osu-p2p", osu);
        check("osu-collective", osu);
        check("nccl-tests", nccl_tests);
        check("babelstream", babelstream);
        check("node-burn", node_burn);
    }
}
