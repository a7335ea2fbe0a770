//! What communication costs on a machine: `traffic`'s formulas, anchored to the nearest measurement.
//!
//! A link's bandwidth comes from a flag, or else from the nearest curve of a collective, or else from a pair of ranks.
//! A curve also corrects the formula size by size, so a measured point predicts itself.

use anyhow::Result;
use itertools::Itertools;

use super::{
    curves::{BULK_BYTES, Curve},
    estimate::{Caveat, Estimate, Evidence, doublings},
    traffic::{Cost, GPU_STARTUP, Group, PerLink, TYPICAL_HOP, Traffic},
};
use crate::{
    error::skip,
    report::{Case, Label, Record, Report, Status, case::P2pCase},
    types::{
        Buffers, Collective, CopyTest, DeviceKind, Dtype, Link, PairTest, Topology, Transport,
        units::{byte_rate, seconds},
    },
};

/// The spread of a prediction that rests on a link's rate alone, with no collective measured on it.
const RATE_ONLY_SPREAD: f64 = 0.27;

/// What the user says of the machine. Each value overrides what the report shows.
#[derive(Debug)]
pub struct LinkFlags {
    pub ranks_per_node: usize,
    pub topology: Option<Topology>,
    pub latency: PerLink<Option<f64>>,
    pub bandwidth: PerLink<Option<f64>>,
}

/// One collective to predict.
#[derive(Clone, Copy)]
pub struct Call {
    pub op: Collective,
    pub group: Group,
    pub dtype: Dtype,
    pub bytes: f64,
}

/// A measured figure with its result.
#[derive(Clone, Copy)]
struct Measurement<'a> {
    record: &'a Record,
    value: f64,
}

/// One rank's bandwidth on one kind of link, as [`Traffic::load`] means it.
struct Bandwidth<'a> {
    bytes_per_second: f64,
    spread: f64,
    /// The curve that it was solved from, with the cost that explains that curve.
    curve: Option<(&'a Curve<'a>, Cost)>,
}

/// A machine's links, as one library uses them.
pub struct Links<'a> {
    flags: &'a LinkFlags,
    device: DeviceKind,
    curves: Vec<Curve<'a>>,
    pair_latency: PerLink<Option<Measurement<'a>>>,
    pair_bandwidth: PerLink<Option<Measurement<'a>>>,
    /// The ranks on a node of the report, which the flags may differ from.
    measured_node: usize,
    /// From a flag or from measurements.
    known_topology: Option<Topology>,
    pub topology: Topology,
}

fn passed(report: &Report) -> impl Iterator<Item = &Record> {
    report.results.iter().filter(|record| record.status == Status::Passed)
}

/// A hop of MPI takes about a pair's latency. A pair's latency over NCCL is mostly the launch of a kernel.
fn pair_latency(report: &Report, device: DeviceKind, link: Link) -> Option<Measurement<'_>> {
    let small = passed(report).filter_map(|record| {
        let case: &P2pCase = record.case.of()?;
        let fits = case.test == PairTest::Latency && case.link == link && case.comm == Transport::Mpi;
        let measurement = Measurement { record, value: record.seconds?.median };
        let distance = (record.device != device, case.bytes);
        (fits && (case.bytes as f64) < BULK_BYTES && measurement.value > 0.0)
            .then_some((distance, measurement))
    });
    small.min_by_key(|(distance, _)| *distance).map(|(_, measurement)| measurement)
}

/// The best rate of one pair on the library's own path. Across nodes, host buffers also show the NIC's rate.
fn pair_bandwidth(
    report: &Report,
    device: DeviceKind,
    comm: Transport,
    link: Link,
) -> Option<Measurement<'_>> {
    let is_staged = device == DeviceKind::Cuda && comm == Transport::Mpi;
    let offers = passed(report).filter_map(|record| {
        let pair =
            record.case.of().filter(|case: &&P2pCase| case.test == PairTest::Bandwidth && case.link == link);
        let is_peer_copy = link == Link::IntraNode
            && matches!(record.case, Case::Copy(copy) if copy.test == CopyTest::DeviceToDevice);
        let own_path = record.device == device && record.labels.contains(&Label::Staged) == is_staged;
        let shows_nic = link == Link::InterNode && pair.is_some_and(|case| case.buffers == Buffers::HostHost);
        let value = record.metrics.bytes_per_second.filter(|&rate| rate > 0.0)?;
        ((pair.is_some() || is_peer_copy) && (own_path || shows_nic))
            .then_some((own_path, Measurement { record, value }))
    });
    offers
        .max_by(|a, b| a.0.cmp(&b.0).then(a.1.value.total_cmp(&b.1.value)))
        .map(|(_, measurement)| measurement)
}

impl<'a> Links<'a> {
    pub fn new(report: &'a Report, flags: &'a LinkFlags, comm: Transport) -> Self {
        let gpu = &report.ranks[0].device;
        let device = gpu.kind;
        let mut links = Self {
            flags,
            device,
            curves: Curve::all_of(report, device).into_iter().filter(|curve| curve.comm == comm).collect(),
            pair_latency: PerLink::from_fn(|link| {
                pair_latency(report, device, link).filter(|_| comm == Transport::Mpi)
            }),
            pair_bandwidth: PerLink::from_fn(|link| pair_bandwidth(report, device, comm, link)),
            measured_node: if report.ranks.len() > 1 { report.widest_node() } else { flags.ranks_per_node },
            known_topology: None,
            topology: Topology::Switch,
        };
        // Boards of four GPUs have no NVSwitch.
        let is_small_board = device == DeviceKind::Cuda
            && (gpu.name.contains("GH200") || (3..=4).contains(&report.widest_node()));
        links.known_topology = flags.topology.or_else(|| links.measured_topology());
        links.topology =
            links.known_topology.unwrap_or(if is_small_board { Topology::Mesh } else { Topology::Switch });
        links
    }

    /// In a mesh, a rank's bandwidth grows with its peers. It takes two measured widths inside a node to tell.
    fn measured_topology(&self) -> Option<Topology> {
        let in_node =
            self.curves.iter().filter(|curve| curve.traffic.nodes() == 1 && curve.shows_bandwidth());
        let groups = in_node.filter(|curve| curve.traffic.op == Collective::AllReduce).map(|curve| {
            let largest = curve.largest();
            (curve.traffic.ranks, curve.traffic.bus_factor() * largest.bytes / largest.seconds)
        });
        let widths = groups.chain(self.pair_bandwidth.intra_node.map(|pair| (2, pair.value))).collect_vec();
        let &(narrow, narrow_rate) = widths.iter().min_by_key(|(ranks, _)| *ranks)?;
        let &(wide, wide_rate) =
            widths.iter().max_by_key(|(ranks, _)| *ranks).filter(|(wide, _)| *wide > narrow)?;
        let in_a_mesh = (wide - 1) as f64 / (narrow - 1) as f64;
        Some(if wide_rate / narrow_rate > in_a_mesh.sqrt() { Topology::Mesh } else { Topology::Switch })
    }

    pub fn is_in_a_node(&self, neighbours: usize) -> bool {
        neighbours <= self.flags.ranks_per_node
    }

    pub fn collective(&self, call: Call, evidence: &Evidence) -> Result<Estimate> {
        let traffic = call.group.traffic(call.op, self.flags.ranks_per_node);
        let bandwidth = self.bandwidth(traffic, call, evidence)?;
        let mut latency = self.latency(traffic, self.flags.latency, evidence);
        let mut correction = 1.0;
        if let Some((curve, cost)) = bandwidth.curve {
            latency *= cost.latency / self.measured_latency(curve.traffic, evidence);
            correction = curve.correction(cost, call.bytes, evidence);
        }
        let per_byte = self.seconds_per_byte(traffic, call, &bandwidth, evidence)?;
        let seconds = per_byte.map(|seconds_per_byte| {
            correction * Cost { link: traffic.link(), latency, seconds_per_byte }.seconds(call.bytes)
        });
        let estimate = Estimate::new(seconds.likely, bandwidth.spread);
        Ok(Estimate { high: estimate.high.max(seconds.high), ..estimate })
    }

    /// One copy into a peer of the node, while all of the group's links are in use.
    pub fn put(&self, ranks: usize, dtype: Dtype, bytes: f64, evidence: &Evidence) -> Result<Estimate> {
        let traffic = Traffic { op: Collective::AllReduce, ranks, ranks_per_node: self.flags.ranks_per_node };
        let call =
            Call { op: traffic.op, group: Group::of_neighbours(ranks), dtype, bytes: bytes * ranks as f64 };
        let bandwidth = self.bandwidth(traffic, call, evidence)?;
        let transfer = bytes / bandwidth.bytes_per_second / traffic.usable_share(self.topology);
        Ok(Estimate::new(self.hop(Link::IntraNode, self.flags.latency) + transfer, bandwidth.spread))
    }

    /// The range is wider than a point only where two measured nodes leave open how more would do.
    fn seconds_per_byte(
        &self,
        traffic: Traffic,
        call: Call,
        bandwidth: &Bandwidth,
        evidence: &Evidence,
    ) -> Result<Estimate> {
        let exactly = |seconds: f64| Ok(Estimate::new(seconds, 0.0));
        let mut ring = traffic.load(self.topology) / bandwidth.bytes_per_second;
        if traffic.nodes() == 1 {
            return exactly(ring);
        }
        let node =
            Traffic { ranks: traffic.local_ranks(), ranks_per_node: self.flags.ranks_per_node, ..traffic };
        let in_node =
            || anyhow::Ok(node.load(self.topology) / self.bandwidth(node, call, evidence)?.bytes_per_second);
        match bandwidth.curve.map(|(curve, _)| curve.traffic) {
            None if node.ranks == 1 => {}
            None => ring = ring.max(in_node()? * traffic.bus_factor() / node.bus_factor()),
            Some(measured) if !measured.is_two_node_all_reduce() => {}
            Some(_) if traffic.is_two_node_all_reduce() => return exactly(ring),
            // The measured all-reduce may have beaten the ring. The asked collective cannot, so the NICs bound it.
            Some(measured) => {
                let slowest = ring * measured.bus_factor();
                let Some(nic) = self.ring_bandwidth(evidence) else {
                    evidence.warn(Caveat::BeyondTwoNodes);
                    return Ok(Estimate { low: ring, likely: ring, high: slowest });
                };
                return exactly((traffic.load(self.topology) / nic).clamp(ring, slowest));
            }
        }
        if traffic.is_two_node_all_reduce()
            && let Ok(in_node) = in_node()
        {
            let exchange = 1.0 / traffic.local_ranks() as f64 / bandwidth.bytes_per_second;
            return exactly(ring.min(in_node + exchange));
        }
        exactly(ring)
    }

    /// One rank's bandwidth across nodes: the most that a pair shows, or a collective that is always a ring.
    fn ring_bandwidth(&self, evidence: &Evidence) -> Option<f64> {
        let ring = self.curves.iter().find(|curve| {
            let is_ring = matches!(curve.traffic.op, Collective::AllGather | Collective::ReduceScatter);
            is_ring && curve.traffic.nodes() > 1 && curve.shows_bandwidth()
        });
        let of_pair =
            self.pair_bandwidth.inter_node.inspect(|pair| evidence.cite(pair.record)).map(|pair| pair.value);
        let of_ring = ring.map(|curve| self.solve(curve, 0.0, evidence).bytes_per_second);
        of_ring.into_iter().chain(of_pair).reduce(f64::max)
    }

    fn solve<'b>(&'b self, curve: &'b Curve, spread: f64, evidence: &Evidence) -> Bandwidth<'b> {
        evidence.cite(curve.largest().record);
        let cost = curve.cost(self.measured_latency(curve.traffic, evidence));
        let bytes_per_second = curve.traffic.load(self.topology) / cost.seconds_per_byte;
        Bandwidth { bytes_per_second, spread, curve: Some((curve, cost)) }
    }

    /// Names the other link too if it is unknown, so that one correction of the command is enough.
    fn missing_bandwidth(&self, needed: Link) -> String {
        let example = |link: Link| {
            format!("--{link}-bandwidth {}", if link == Link::IntraNode { "300GB/s" } else { "25GB/s" })
        };
        let is_known = |link: Link| {
            self.flags.bandwidth.get(link).is_some()
                || self.pair_bandwidth.get(link).is_some()
                || self.curves.iter().any(|curve| curve.traffic.link() == link && curve.shows_bandwidth())
        };
        let ranks = self.flags.ranks_per_node;
        let other = match needed {
            Link::IntraNode if !is_known(Link::InterNode) => {
                format!(". Several nodes need a second, as in {}", example(Link::InterNode))
            }
            Link::InterNode if ranks > 1 && !is_known(Link::IntraNode) => {
                format!(". Ranks that share a node need a second, as in {}", example(Link::IntraNode))
            }
            _ => String::new(),
        };
        format!(
            "the report has no {needed} bandwidth, and nodes have {ranks} rank(s): give one, as in {}, or change \
             --ranks-per-node{other}",
            example(needed)
        )
    }

    fn bandwidth(&self, traffic: Traffic, call: Call, evidence: &Evidence) -> Result<Bandwidth<'_>> {
        let link = traffic.link();
        let from_rate =
            |bytes_per_second: f64| Bandwidth { bytes_per_second, spread: RATE_ONLY_SPREAD, curve: None };
        // `ranks` is the width inside a node at which the bandwidth is known.
        let known_at = |ranks: usize| {
            let depends_on_topology = link == Link::IntraNode && ranks != traffic.ranks;
            if depends_on_topology && self.known_topology.is_none() && self.device == DeviceKind::Cuda {
                evidence.warn(Caveat::AssumedTopology(self.topology));
            }
        };
        if let Some(rate) = self.flags.bandwidth.get(link) {
            evidence.cite_flag(format!("--{link}-bandwidth {}", byte_rate(rate)));
            known_at(traffic.ranks_per_node);
            return Ok(from_rate(rate));
        }
        let usable = self.curves.iter().filter(|curve| {
            let is_this = curve.traffic == traffic && curve.covers(call.bytes);
            curve.traffic.link() == link && (curve.shows_bandwidth() || is_this)
        });
        let nearest = usable.map(|curve| (curve.spread(traffic, call.bytes), curve)).min_by(|a, b| {
            a.0.total_cmp(&b.0).then((a.1.dtype != call.dtype).cmp(&(b.1.dtype != call.dtype)))
        });
        if let Some((spread, curve)) = nearest {
            known_at(curve.traffic.ranks);
            return Ok(self.solve(curve, spread, evidence));
        }
        let Some(pair) = self.pair_bandwidth.get(link) else {
            skip!("{}", self.missing_bandwidth(link));
        };
        evidence.cite(pair.record);
        known_at(2);
        let is_one_of_many = link == Link::IntraNode && self.topology == Topology::Mesh;
        Ok(from_rate(pair.value * if is_one_of_many { (self.measured_node.max(2) - 1) as f64 } else { 1.0 }))
    }

    fn hop(&self, link: Link, given: PerLink<Option<f64>>) -> f64 {
        given
            .get(link)
            .or(self.pair_latency.get(link).map(|pair| pair.value))
            .unwrap_or(TYPICAL_HOP.get(link))
    }

    fn measured_latency(&self, traffic: Traffic, evidence: &Evidence) -> f64 {
        self.latency(traffic, PerLink::from_fn(|_| None), evidence)
    }

    /// The time of the smallest message: its hops, scaled to fit the nearest small collective that was measured.
    fn latency(&self, traffic: Traffic, given: PerLink<Option<f64>>, evidence: &Evidence) -> f64 {
        let startup = if self.device == DeviceKind::Cuda { GPU_STARTUP } else { 0.0 };
        let of_hops = |traffic: Traffic, given: PerLink<Option<f64>>| {
            let hops = traffic.hops();
            startup
                + hops.intra_node * self.hop(Link::IntraNode, given)
                + hops.inter_node * self.hop(Link::InterNode, given)
        };
        let link = traffic.link();
        if let Some(hop) = given.get(link) {
            evidence.cite_flag(format!("--{link}-latency {}", seconds(hop)));
            return of_hops(traffic, given);
        }
        let pair = self.pair_latency.get(link).inspect(|pair| evidence.cite(pair.record));
        let distance = |measured: Traffic| {
            (doublings(measured.ranks as f64, traffic.ranks as f64), measured.op != traffic.op)
        };
        let nearest = (self.curves.iter().filter(|curve| curve.traffic.link() == link))
            .filter_map(|curve| Some((curve.traffic, curve.latency()?)))
            .reduce(|best, next| if distance(next.0) < distance(best.0) { next } else { best });
        if let Some((measured, point)) = nearest {
            evidence.cite(point.record);
            return of_hops(traffic, given) * point.seconds / of_hops(measured, PerLink::from_fn(|_| None));
        }
        if pair.is_none() && self.flags.latency.get(link).is_none() {
            evidence.warn(Caveat::AssumedLatency(link));
        }
        of_hops(traffic, given)
    }
}
