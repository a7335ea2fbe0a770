//! Each collective's bus bandwidth against the size of its groups.

use itertools::Itertools;

use crate::report::{Record, Report, Status, case::CollectiveCase};

/// One collective on the groups of one size.
pub struct Point<'a> {
    /// At the largest message size.
    pub record: &'a Record,
    pub case: CollectiveCase,
    /// Of the median group.
    pub bytes_per_second: f64,
    pub nodes: usize,
    pub groups: usize,
    /// The time of the smallest message, if that is small enough to show the latency.
    pub latency: Option<f64>,
}

impl Point<'_> {
    /// The bus bandwidth of the slowest group, where there are several.
    pub fn slowest(&self) -> Option<f64> {
        self.record.rate_at(self.record.worst.as_ref()?.seconds)
    }
}

/// A curve for each operation, library, type and stride, from its narrowest groups to its widest.
pub fn curves(report: &Report) -> Vec<Vec<Point<'_>>> {
    let passed = report.measured_cases::<CollectiveCase>().map(|(record, _)| record);
    let passed = passed.filter(|record| record.status == Status::Passed);
    let alike = Record::grouped(passed, |record| (record.device, record.sweep(), record.resolved.method));
    alike.into_iter().map(|records| curve(report, records)).filter(|curve| !curve.is_empty()).collect()
}

fn curve<'a>(report: &Report, mut records: Vec<&'a Record>) -> Vec<Point<'a>> {
    records.sort_by_key(|record| (record.rank_count, record.swept_bytes()));
    let by_size = records.chunk_by(|a, b| a.rank_count == b.rank_count);
    let mut points = by_size.filter_map(|sweep| point(report, sweep)).collect_vec();
    // Blocks are rounded, so one message size differs a little from one size of group to the next.
    let largest = points.iter().map(|point| point.case.bytes).max().unwrap_or(0);
    points.retain(|point| point.case.bytes > largest / 2);
    points
}

/// `sweep` has the results of one size of group, the smallest message first.
fn point<'a>(report: &Report, sweep: &[&'a Record]) -> Option<Point<'a>> {
    let record = *sweep.last()?;
    let case: CollectiveCase = *record.case.of().filter(|case: &&CollectiveCase| !case.is_latency())?;
    let groups = record.groups(&report.ranks);
    let nodes = |group: &Vec<usize>| group.iter().map(|&rank| report.ranks[rank].node()).dedup().count();
    let small = sweep[0].seconds.filter(|_| sweep[0].case.of().is_some_and(CollectiveCase::is_latency));
    Some(Point {
        record,
        case,
        bytes_per_second: record.metrics.bus_bytes_per_second?,
        nodes: groups.iter().map(nodes).max()?,
        groups: groups.len(),
        latency: small.map(|time| time.median),
    })
}
