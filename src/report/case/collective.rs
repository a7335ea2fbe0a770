//! A case of `collective`.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::definition::{Amount, Cell, Definition, Figures, Headline, HeadlineKind, Judged, Scope, words};
use super::need::{self, Need, Resource};
use crate::types::{
    Collective, Dtype, Method, Transport, format_bytes,
    units::{byte_rate, seconds_between},
};

/// One collective of one size, over one library.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct CollectiveCase {
    pub op: Collective,
    pub comm: Transport,
    pub dtype: Dtype,
    /// The larger of a rank's two buffers, as nccl-tests counts it.
    pub bytes: usize,
    /// The distance between a group's ranks, counted node by node. Left out where they are neighbours.
    pub stride: Option<NonZeroUsize>,
}

impl CollectiveCase {
    pub(crate) fn stride(&self) -> usize {
        self.stride.map_or(1, NonZeroUsize::get)
    }

    /// Whether it is so small that its time is the library's and the link's latency, and its rate means nothing.
    pub(crate) fn is_latency(&self) -> bool {
        self.bytes <= 1 << 10
    }
}

impl Definition for CollectiveCase {
    fn name(&self, scope: Scope) -> Vec<String> {
        let method = scope.method.filter(|&method| method == Method::Osu);
        let stride = self.stride.map(|stride| format!("stride{stride}"));
        words![self.op, self.comm, self.dtype, self.bytes, format!("ranks{}", scope.ranks); stride, method]
    }

    fn summary(&self, scope: Scope) -> Vec<String> {
        let ranks = (scope.ranks > 1).then(|| format!("on {} ranks", scope.ranks));
        let stride = self.stride.map(|stride| format!("{stride} apart"));
        words![self.op, self.comm, format_bytes(self.bytes); ranks, stride]
    }

    /// MPI broadcasts in place, so on one rank it moves nothing.
    fn work(&self, scope: Scope) -> Option<Amount> {
        let moves = scope.ranks > 1 || self.op != Collective::Broadcast || self.comm != Transport::Mpi;
        moves.then_some(Amount::Bytes(self.bytes as f64))
    }

    fn needs(&self, scope: Scope) -> Vec<Need> {
        // A send uses the links to one peer, as in `p2p`.
        let share = if self.op == Collective::SendRecv { 0.25 } else { 0.35 };
        // An MPI may reduce a GPU's buffers on the host.
        match self.op.bus_factor(scope.ranks).filter(|_| self.comm == Transport::Nccl && scope.ranks > 1) {
            Some(factor) => vec![Resource::PeerLink.at(share, factor * self.bytes as f64), need::launches(6)],
            None => Vec::new(),
        }
    }

    fn topic(&self) -> String {
        format!("{} ({})", self.op, self.comm)
    }

    fn judged(&self, _: Scope) -> Judged {
        Judged::Group
    }

    fn headline(&self) -> Headline {
        let kind = if self.is_latency() { HeadlineKind::SmallCollective } else { HeadlineKind::Main };
        Headline { kind, customary: self.op == Collective::AllReduce }
    }

    fn columns(&self, figures: &Figures) -> Vec<Cell> {
        // Only a prediction has no samples.
        let predicted = figures.seconds.filter(|time| time.samples == 0);
        let rate = |rate: Option<f64>| rate.filter(|_| !self.is_latency()).map(byte_rate);
        vec![
            Cell::words("collective", self.op),
            Cell::words("type", self.dtype),
            Cell::figure("ranks", Some(figures.scope.ranks)),
            Cell::figure("stride", self.stride),
            Cell::figure("size", Some(format_bytes(self.bytes))),
            Cell::words("library", self.comm),
            figures.time("time"),
            Cell::figure("range", predicted.map(|time| seconds_between(time.min, time.p95))),
            Cell::figure("algorithm", rate(figures.metrics.bytes_per_second)),
            Cell::figure("bus", rate(figures.metrics.bus_bytes_per_second)),
        ]
    }
}
