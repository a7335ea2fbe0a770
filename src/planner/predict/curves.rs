//! A report's collectives, as one curve of time against size for each operation, width and library.

use itertools::Itertools;

use super::{
    estimate::{Evidence, doublings},
    traffic::{Cost, Group, PerLink, Traffic},
};
use crate::{
    layer::Communication,
    report::{Case, Record, Report, Status, case::LayerCase},
    types::{Collective, DeviceKind, Dtype, Link, Transport},
};

/// Below this size, a time says more about latency than about bandwidth.
pub const BULK_BYTES: f64 = 65536.0;

/// One measured collective.
struct Sample<'a> {
    record: &'a Record,
    traffic: Traffic,
    comm: Transport,
    dtype: Dtype,
    bytes: usize,
    seconds: f64,
}

/// A `collective` result, or the collectives that a layer and its replicas ran without overlap.
fn samples_of(record: &Record, node: usize) -> Option<Vec<Sample<'_>>> {
    if let Case::Collective(case) = record.case {
        let seconds = record.seconds?.median;
        return Some(vec![Sample {
            record,
            traffic: Group { ranks: record.rank_count, stride: case.stride() }.traffic(case.op, node),
            comm: case.comm,
            dtype: case.dtype,
            bytes: case.bytes,
            seconds,
        }]);
    }
    let case: &LayerCase = record.case.of()?;
    let comm = case.comm?;
    let width = case.width(record.rank_count);
    let schedule = case.serial_schedule(record.device, record.rank_count);
    let serial = record.timeline.first()?.without_overlap();
    let samples = schedule.operations.iter().zip(serial).filter_map(|(operation, interval)| {
        let Communication::Collective { op, data, among } = operation.action.communication()? else {
            return None;
        };
        let traffic = Group::of_team(*among, width).traffic(*op, node);
        let seconds = interval.seconds();
        let sample = Sample { record, traffic, comm, dtype: data.dtype, bytes: data.bytes(), seconds };
        (operation.name == interval.name && (among.neighbours == width || among.replicas > 1))
            .then_some(sample)
    });
    Some(samples.collect())
}

#[derive(Clone, Copy)]
pub struct Point<'a> {
    pub record: &'a Record,
    pub bytes: f64,
    pub seconds: f64,
}

pub struct Curve<'a> {
    pub traffic: Traffic,
    pub comm: Transport,
    pub dtype: Dtype,
    /// At least one, in order of size.
    points: Vec<Point<'a>>,
}

impl<'a> Curve<'a> {
    pub fn all_of(report: &'a Report, device: DeviceKind) -> Vec<Self> {
        let ranks_per_node = report.widest_node();
        let usable = report.results.iter().filter(|record| {
            record.status == Status::Passed
                && record.device == device
                && (2..=report.ranks.len()).contains(&record.rank_count)
        });
        let samples = usable.filter_map(|record| samples_of(record, ranks_per_node)).flatten();
        let mut samples = samples.filter(|sample| sample.bytes > 0 && sample.seconds > 0.0).collect_vec();
        let key = |sample: &Sample| (sample.traffic.ranks, sample.traffic, sample.comm);
        // A layer's collectives include its waits for slower ranks, so they count only where there is nothing else.
        let is_benchmark = |sample: &Sample| matches!(sample.record.case, Case::Collective(_));
        let benchmarked =
            samples.iter().filter(|sample| is_benchmark(sample)).map(key).unique().collect_vec();

        samples.retain(|sample| is_benchmark(sample) || !benchmarked.contains(&key(sample)));
        samples.sort_by_key(|sample| (key(sample), sample.dtype, sample.bytes));
        let point = |same_size: &[Sample<'a>]| Point {
            record: same_size[0].record,
            bytes: same_size[0].bytes as f64,
            seconds: same_size.iter().map(|sample| sample.seconds).sum::<f64>() / same_size.len() as f64,
        };
        let curve = |samples: &[Sample<'a>]| Self {
            traffic: samples[0].traffic,
            comm: samples[0].comm,
            dtype: samples[0].dtype,
            points: samples.chunk_by(|a, b| a.bytes == b.bytes).map(point).collect(),
        };
        samples.chunk_by(|a, b| key(a) == key(b) && a.dtype == b.dtype).map(curve).collect()
    }

    pub fn largest(&self) -> Point<'a> {
        self.points[self.points.len() - 1]
    }

    pub fn shows_bandwidth(&self) -> bool {
        self.largest().bytes >= BULK_BYTES
    }

    pub fn covers(&self, bytes: f64) -> bool {
        (self.points[0].bytes..=self.largest().bytes).contains(&bytes)
    }

    /// The fastest of the small messages. The smallest alone is often an outlier, being the first to run.
    pub fn latency(&self) -> Option<Point<'a>> {
        let small = self.points.iter().take_while(|point| point.bytes < BULK_BYTES);
        small.copied().min_by(|a, b| a.seconds.total_cmp(&b.seconds))
    }

    /// The cost that passes through its largest point.
    pub fn cost(&self, latency: f64) -> Cost {
        let Point { bytes, seconds, .. } = self.largest();
        Cost::explaining(self.traffic.link(), latency.min(0.9 * seconds), bytes, seconds)
    }

    /// The measured sizes on either side of `bytes`. Outside the curve both are its nearest end.
    fn neighbours(&self, bytes: f64) -> [Point<'a>; 2] {
        let below = self.points.iter().rfind(|point| point.bytes <= bytes).unwrap_or(&self.points[0]);
        let above = self.points.iter().find(|point| point.bytes >= bytes).unwrap_or(below);
        [*below, *above]
    }

    /// Measured time over `cost`'s, interpolated in the logarithm of the size.
    pub fn correction(&self, cost: Cost, bytes: f64, evidence: &Evidence) -> f64 {
        let [below, above] = self.neighbours(bytes);
        let of = |point: Point| {
            evidence.cite(point.record);
            point.seconds / cost.seconds(point.bytes)
        };
        let span = doublings(above.bytes, below.bytes);
        let weight = if span > 0.0 { doublings(bytes, below.bytes) / span } else { 0.0 };
        of(below).powf(1.0 - weight) * of(above).powf(weight)
    }

    /// How far off a prediction from this curve may be, as in `Estimate::new`. It grows with the distance in size, in
    /// width and in operation. Both must cross the same kind of link.
    pub fn spread(&self, traffic: Traffic, bytes: f64) -> f64 {
        const SMOOTH_BYTES: f64 = (8 << 20) as f64;
        const REPEAT: f64 = 0.03;
        const PER_DOUBLING_OF_WIDTH: PerLink<f64> = PerLink { intra_node: 0.14, inter_node: 0.07 };
        const RING_TO_RING: f64 = 0.1;
        const OTHER_PATTERN: f64 = 0.5;
        let is_ring =
            |op| matches!(op, Collective::AllReduce | Collective::AllGather | Collective::ReduceScatter);
        let by_op = match (self.traffic.op, traffic.op) {
            (measured, asked) if measured == asked => 0.0,
            (measured, asked) if is_ring(measured) && is_ring(asked) => RING_TO_RING,
            _ => OTHER_PATTERN,
        };
        let [below, above] = self.neighbours(bytes);
        let in_size = doublings(bytes, below.bytes).min(doublings(bytes, above.bytes));
        // Libraries change protocol more erratically across nodes, and at small sizes.
        let is_smooth = traffic.link() == Link::IntraNode && bytes >= SMOOTH_BYTES;
        let by_size = if is_smooth { 0.03 } else { 0.12 } * in_size.sqrt();
        let in_width = doublings(traffic.ranks as f64, self.traffic.ranks as f64)
            + doublings(traffic.local_ranks() as f64, self.traffic.local_ranks() as f64)
                * f64::from(traffic.link() == Link::InterNode);
        REPEAT + by_op + by_size + PER_DOUBLING_OF_WIDTH.get(traffic.link()) * in_width
    }
}
