//! A case of `p2p`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::definition::{Amount, Cell, Definition, Figures, Headline, HeadlineKind, Judged, Scope, words};
use super::need::{self, Need, Resource};
use crate::{
    report::metrics::PairTime,
    types::{
        Buffers, Link, PairTest, Pairing, Transport, format_bytes,
        units::{byte_rate, digits},
    },
};

/// One OSU-style test at one message size, on the pairs of one kind of link.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct P2pCase {
    pub test: PairTest,
    pub comm: Transport,
    pub buffers: Buffers,
    pub link: Link,
    /// Left out in mbw-mr, which has its own pairs.
    pub pairs: Option<Pairing>,
    pub bytes: usize,
    /// Messages in flight. Left out in latency.
    pub window: Option<usize>,
}

impl P2pCase {
    /// As in `GPU-to-GPU bandwidth nccl`.
    pub(crate) fn title(&self) -> String {
        words![self.buffers.in_words(), self.test.in_words(); self.comm_unless_mpi()].join(" ")
    }

    fn comm_unless_mpi(&self) -> Option<Transport> {
        Some(self.comm).filter(|&comm| comm != Transport::Mpi)
    }
}

impl Definition for P2pCase {
    fn name(&self, _: Scope) -> Vec<String> {
        let window = self.window.map(|window| format!("window{window}"));
        let pairs = self.pairs.filter(|&pairs| pairs != Pairing::One);
        words![self.test, self.buffers, self.link, self.bytes; window, self.comm_unless_mpi(), pairs]
    }

    fn summary(&self, _: Scope) -> Vec<String> {
        words![self.buffers.in_words(), self.test.in_words(), self.link, format_bytes(self.bytes)]
    }

    fn legend(&self, _: Scope) -> Option<Vec<String>> {
        let window = self.window.map(|window| format!("window of {window}"));
        let pairs = self.pairs.filter(|&pairs| pairs != Pairing::One).map(|pairs| format!("{pairs} pairs"));
        Some(words![self.test.in_words(), self.buffers.in_words(), self.link, self.comm; window, pairs])
    }

    /// An operation is one message in each direction that the test uses.
    fn work(&self, _: Scope) -> Option<Amount> {
        Some(Amount::Bytes(self.test.directions()? as f64 * self.bytes as f64))
    }

    fn needs(&self, _: Scope) -> Vec<Need> {
        let link = match (self.link, self.buffers) {
            _ if !matches!(self.test, PairTest::Bandwidth | PairTest::BothWays) => return Vec::new(),
            (Link::IntraNode, Buffers::DeviceDevice) => Resource::PeerLink,
            (Link::InterNode, Buffers::HostHost | Buffers::DeviceDevice) => Resource::Network,
            _ => return Vec::new(),
        };
        vec![link.at(0.25, self.bytes as f64), need::launches(2)]
    }

    fn topic(&self) -> String {
        format!("p2p {} ({})", self.test.in_words(), self.buffers.in_words())
    }

    fn judged(&self, _: Scope) -> Judged {
        Judged::Links
    }

    fn headline(&self) -> Headline {
        let kind = match self.test {
            PairTest::Latency => HeadlineKind::Latency(self.link),
            _ => HeadlineKind::Bandwidth(self.link),
        };
        Headline { kind, customary: self.test == PairTest::Bandwidth }
    }

    fn columns(&self, figures: &Figures) -> Vec<Cell> {
        let pairs = match figures.pairs {
            [PairTime { ranks: [first, second], .. }] => format!("{first},{second}"),
            pairs => format!("{} pairs", pairs.len()),
        };
        vec![
            Cell::words("p2p", self.title()),
            Cell::words("link", self.link),
            Cell::words("ranks", pairs),
            Cell::figure("message", Some(format_bytes(self.bytes))),
            figures.time("time"),
            figures.rate("rate"),
            Cell::figure("all pairs", figures.metrics.total_bytes_per_second.map(byte_rate)),
            Cell::figure("M msg/s", figures.metrics.total_messages_per_second.map(|rate| digits(rate / 1e6))),
        ]
    }
}
