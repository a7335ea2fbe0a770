//! What a collective asks of a machine's links, by NCCL's algorithms. Nothing here reads a report.
//!
//! The constants were fitted to the machines that `docs/figures.md` names.

use crate::{
    layer::Team,
    types::{Collective, Link, Topology},
};

/// Inside a node, an all-gather or a reduce-scatter reaches this share of an all-reduce's bus bandwidth.
const ONE_PASS_EFFICIENCY: f64 = 0.85;
/// Two ranks on a switch reach this share of the bus bandwidth of a whole node.
const PAIR_EFFICIENCY: f64 = 0.8;

/// A value for each kind of link.
#[derive(Clone, Copy, Debug)]
pub struct PerLink<T> {
    pub intra_node: T,
    pub inter_node: T,
}

impl<T: Copy> PerLink<T> {
    pub fn from_fn(value: impl Fn(Link) -> T) -> Self {
        Self { intra_node: value(Link::IntraNode), inter_node: value(Link::InterNode) }
    }

    pub fn get(&self, link: Link) -> T {
        match link {
            Link::IntraNode => self.intra_node,
            Link::InterNode => self.inter_node,
        }
    }
}

/// The seconds of one hop of NCCL.
pub const TYPICAL_HOP: PerLink<f64> = PerLink { intra_node: 0.9e-6, inter_node: 8e-6 };
/// The seconds that a GPU takes to start and end a collective.
pub const GPU_STARTUP: f64 = 6e-6;

/// The ranks of a collective.
#[derive(Clone, Copy)]
pub struct Group {
    pub ranks: usize,
    /// The distance from each to the next. The ranks between them form like groups, which communicate at the same time.
    pub stride: usize,
}

impl Group {
    pub fn of_neighbours(ranks: usize) -> Self {
        Self { ranks, stride: 1 }
    }

    /// The ranks of a collective of a layer that is `width` ranks wide.
    pub(super) fn of_team(team: Team, width: usize) -> Self {
        Self { ranks: team.ranks(), stride: if team.replicas > 1 { width } else { 1 } }
    }

    /// Its collective, on nodes of so many ranks. Across nodes, a group has only the NICs of its own ranks.
    pub(super) fn traffic(self, op: Collective, node: usize) -> Traffic {
        let Self { ranks, stride } = self;
        let ranks_per_node = if (ranks - 1) * stride < node { node } else { (node / stride).max(1) };
        Traffic { op, ranks, ranks_per_node }
    }
}

/// A collective on a group whose ranks fill one node before the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Traffic {
    pub op: Collective,
    pub ranks: usize,
    pub ranks_per_node: usize,
}

impl Traffic {
    /// The group's ranks on one node.
    pub fn local_ranks(self) -> usize {
        self.ranks.min(self.ranks_per_node)
    }

    pub fn nodes(self) -> usize {
        self.ranks.div_ceil(self.ranks_per_node)
    }

    /// The slowest kind of link that it crosses.
    pub fn link(self) -> Link {
        if self.nodes() > 1 { Link::InterNode } else { Link::IntraNode }
    }

    /// Two nodes can each reduce locally and then exchange halves, which sends less between them than a ring.
    pub fn is_two_node_all_reduce(self) -> bool {
        self.op == Collective::AllReduce && self.nodes() == 2 && self.ranks_per_node > 1
    }

    /// The hops that a small message takes, one after another. An all-reduce crosses nodes on a tree, and an
    /// all-to-all goes straight to every peer. A send-recv is one hop, and the others follow a ring.
    pub fn hops(self) -> PerLink<f64> {
        let nodes = self.nodes() as f64;
        let local_hops = self.local_ranks() as f64 - 1.0;
        match self.op {
            Collective::AllReduce => {
                PerLink { intra_node: 2.0 * local_hops, inter_node: 2.0 * nodes.log2().ceil() }
            }
            Collective::AllToAll => PerLink { intra_node: local_hops, inter_node: nodes.log2().ceil() },
            Collective::SendRecv => PerLink::from_fn(|link| f64::from(link == self.link())),
            _ => PerLink { intra_node: self.ranks as f64 - nodes, inter_node: nodes - 1.0 },
        }
    }

    /// The bytes that cross each link of a ring, per byte of the buffer.
    pub fn bus_factor(self) -> f64 {
        self.op.bus_factor(self.ranks).unwrap_or(0.0)
    }

    /// The share of a rank's bandwidth inside a node that this group can use.
    pub fn usable_share(self, topology: Topology) -> f64 {
        match topology {
            _ if self.local_ranks() == self.ranks_per_node => 1.0,
            Topology::Mesh => (self.ranks - 1) as f64 / (self.ranks_per_node - 1) as f64,
            Topology::Switch if self.ranks == 2 => PAIR_EFFICIENCY,
            Topology::Switch => 1.0,
        }
    }

    /// Divided by one rank's bandwidth on [`Self::link`], this gives the seconds per byte of the buffer.
    pub fn load(self, topology: Topology) -> f64 {
        let local_ranks = self.local_ranks() as f64;
        match (self.link(), self.op) {
            (Link::IntraNode, Collective::AllReduce) => self.bus_factor() / self.usable_share(topology),
            // A send has only the links to one peer, or its own rank's NIC.
            (Link::IntraNode, Collective::SendRecv) => 1.0 / Self { ranks: 2, ..self }.usable_share(topology),
            (Link::InterNode, Collective::SendRecv) => 1.0,
            (Link::IntraNode, _) => self.bus_factor() / self.usable_share(topology) / ONE_PASS_EFFICIENCY,
            (Link::InterNode, Collective::AllToAll) => 1.0 - local_ranks / self.ranks as f64,
            // A ring leaves each node once, and all of the node's NICs share that traffic.
            (Link::InterNode, _) => self.bus_factor() / local_ranks,
        }
    }
}

/// A collective's time as a function of its size: latency + transfer + ramp √(latency transfer).
///
/// The last term is the filling and draining of a pipeline with the best size of chunk. It is why bandwidth goes on
/// rising long after latency has ceased to matter.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub link: Link,
    pub latency: f64,
    pub seconds_per_byte: f64,
}

const RAMP: PerLink<f64> = PerLink { intra_node: 1.2, inter_node: 0.6 };

impl Cost {
    /// The cost with this latency at which `bytes` take `seconds`, which must be longer than the latency.
    pub fn explaining(link: Link, latency: f64, bytes: f64, seconds: f64) -> Self {
        let half = RAMP.get(link) * latency.sqrt() / 2.0;
        let transfer = ((half * half + seconds - latency).sqrt() - half).powi(2);
        Self { link, latency, seconds_per_byte: transfer / bytes }
    }

    pub fn seconds(self, bytes: f64) -> f64 {
        let transfer = self.seconds_per_byte * bytes;
        self.latency + transfer + RAMP.get(self.link) * (self.latency * transfer).sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::{Collective::*, *};

    fn on(op: Collective, ranks: usize) -> Traffic {
        Traffic { op, ranks, ranks_per_node: 4 }
    }

    #[test]
    fn a_nodes_nics_share_a_rings_whole_bus_factor() {
        assert_eq!(on(AllGather, 8).load(Topology::Switch), 7.0 / 8.0 / 4.0);
        assert_eq!(on(AllReduce, 16).load(Topology::Switch), 2.0 * 15.0 / 16.0 / 4.0);
    }

    #[test]
    fn an_all_gather_has_a_rings_hops_and_an_all_reduce_a_trees() {
        assert_eq!(on(AllGather, 64).hops().inter_node, 15.0);
        assert_eq!(on(AllReduce, 64).hops().inter_node, 8.0);
    }

    #[test]
    fn a_send_recv_has_one_hop_over_one_peers_links_or_one_nic() {
        assert_eq!(on(SendRecv, 64).hops().inter_node, 1.0);
        assert_eq!([4, 64].map(|ranks| on(SendRecv, ranks).load(Topology::Mesh)), [3.0, 1.0]);
    }

    #[test]
    fn a_cost_gives_back_the_time_that_it_explains() {
        let cost = Cost::explaining(Link::IntraNode, 1e-5, 1e7, 1e-4);
        assert!((cost.seconds(1e7) - 1e-4).abs() < 1e-15, "{cost:?}");
    }
}
