//! Each topic once, as blocks, and the order of the topics in each view of a report.

pub mod about;
mod answer;
mod bus;
mod cases;
pub mod compare;
mod findings;
mod fleet;
mod headline;
pub mod history;
mod hosts;
mod ladder;
mod links;
mod megatron;
mod overview;
mod plan;
mod pop;
pub mod roofline;
mod scaling;
mod step;
mod sweeps;
pub mod trace;

use std::hash::Hash;

use anyhow::Result;
use itertools::Itertools;

use self::fleet::Fleet;
use super::{
    View,
    block::{Block, Document},
};
use crate::report::{BenchmarkName, Kind, Record, Report, Status};

/// A page follows its reader's questions: what is wrong, how fast it is, and why. The summary of several benchmarks has
/// a line for each, and other text has every case.
pub fn report(report: &Report, view: View) -> Result<Document> {
    if let Some(traced) = &report.trace {
        return Ok(Document { headline: headline::of(report), topics: trace::topics(report, traced, view) });
    }
    let headline = headline::of(report);
    let mut topics = match report.kind {
        Kind::Plan => {
            vec![plan::recommendation(report), findings::topic(report, view), plan::layouts(report, view)]
        }
        Kind::Run if view == View::Html => {
            let fleet = Fleet::of(report);
            vec![hosts::topic(&fleet)?, overview::tiles(report, &headline), links::topic(&fleet)]
        }
        _ if view == View::Html => vec![findings::topic(report, view), overview::tiles(report, &headline)],
        _ => vec![findings::topic(report, view)],
    };
    if report.kind == Kind::Plan && view != View::Html {
        topics.extend((view != View::Text).then(|| about::basis(report)));
        return Ok(Document { headline, topics });
    }
    let benchmarks = BenchmarkName::ALL.iter();
    let of_benchmark = |&benchmark: &BenchmarkName| cases::topic(report, benchmark, view);
    let mut about = about::run(report, view);
    if view == View::Html {
        topics.extend([scaling::topic(report, view, 2), bus::topic(report, view), step::topic(report)]);
        topics.extend(benchmarks.filter(|&&name| name != BenchmarkName::Scale).map(of_benchmark));
    } else if view == View::Text && has_several_benchmarks(report) {
        topics.extend([overview::table(report), scaling::topic(report, view, 2), bus::topic(report, view)]);
        about.blocks.push(Block::Lines(vec!["Every case: tpbench report FILE --format tables".to_owned()]));
    } else {
        topics.extend(benchmarks.map(of_benchmark));
        topics.push(bus::topic(report, view));
    }
    topics.extend([about::placement(report, view), about::basis(report), about]);
    Ok(Document { headline, topics })
}

fn has_several_benchmarks(report: &Report) -> bool {
    let measured = report.results.iter().filter(|record| record.seconds.is_some());
    !measured.map(Record::benchmark).filter(|&name| name != BenchmarkName::Scale).all_equal()
}

/// The results that a chart may show. A wrong one has no speed.
fn usable(report: &Report) -> impl Iterator<Item = &Record> + Clone {
    report.results.iter().filter(|record| record.status != Status::Failed && record.seconds.is_some())
}

/// The items in groups that share a key, in the order in which the keys first appear.
fn grouped<T, Key: Eq + Hash>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> Key) -> Vec<Vec<T>> {
    let groups = items.into_iter().enumerate().into_group_map_by(|(_, item)| key(item));
    let in_order = groups.into_values().sorted_by_key(|group| group[0].0);
    in_order.map(|group| group.into_iter().map(|(_, item)| item).collect()).collect()
}
