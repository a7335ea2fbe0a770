//! A collective as copies from every rank straight to every other, which uses all of a node's links.

use itertools::{Itertools, iproduct};

use super::{
    Buffer, Communication, Compute, Location, Message, Slice, SliceCopy, StepConfig, config::Members,
};
use crate::types::Collective;

/// The most parts that one sum takes.
const SUMMED_AT_ONCE: usize = 16;

/// One all-to-all set of copies: a scatter or a gather. An all-reduce has one of each.
///
/// Its buffers have the shape of the collective's data, and block i of their rows is for peer i.
#[derive(Clone, Copy)]
pub struct CopyPhase {
    /// Where a scatter's parts land, to be summed. A gather's land in the data.
    pub landing: Option<usize>,
    pub mailboxes: Option<Mailboxes>,
}

/// The buffers in host memory that stand in for the peers.
#[derive(Clone, Copy)]
pub struct Mailboxes {
    /// What they are sent.
    pub outbox: usize,
    /// What they send.
    pub inbox: usize,
}

/// One chunk that this rank sends, and the one that it receives meanwhile.
pub struct Route {
    pub chunk: usize,
    pub to: usize,
    pub from: usize,
}

/// Every peer gets a chunk before any gets the next.
pub fn routes(Members { rank, ranks, .. }: Members, chunks: usize) -> impl Iterator<Item = Route> {
    iproduct!(0..chunks, 1..ranks).map(move |(chunk, distance)| Route {
        chunk,
        to: (rank + distance) % ranks,
        from: (rank + ranks - distance) % ranks,
    })
}

pub struct Queued {
    pub queue: usize,
    pub communication: Communication,
}

impl CopyPhase {
    /// The phases of a collective on `data`. `add` makes a buffer and returns its index.
    pub fn all_of(
        op: Collective,
        config: StepConfig,
        data: Buffer,
        mut add: impl FnMut(Buffer) -> usize,
    ) -> Vec<Self> {
        let on_host = Buffer { location: Location::PinnedHost, ..data };
        let mut phase = |is_scatter: bool| Self {
            landing: is_scatter.then(|| add(data)),
            mailboxes: config.emulated.then(|| Mailboxes { outbox: add(on_host), inbox: add(on_host) }),
        };
        let scatter = op.sums().then(|| phase(true));
        let gather = (op != Collective::ReduceScatter).then(|| phase(false));
        scatter.into_iter().chain(gather).collect()
    }

    pub fn is_scatter(self) -> bool {
        self.landing.is_some()
    }

    /// The copies of `data`, in `chunks` per peer, with message ids from `first_id` on.
    ///
    /// Emulated copies share one link, so they all go on `queue`. Real ones have two queues per peer.
    pub fn copies(
        self,
        members: Members,
        data: &Slice,
        chunks: usize,
        queue: usize,
        first_id: usize,
    ) -> Vec<Queued> {
        let mut clears = Vec::new();
        let mut puts = Vec::new();
        let mut waits = Vec::new();
        for (id, Route { chunk, to, from }) in (first_id..).zip(routes(members, chunks)) {
            let rows = |owner: usize| data.block(owner, members.ranks).block(chunk, chunks);
            let landing = |owner: usize| rows(owner).inside(self.landing.unwrap_or(data.buffer));
            let source = rows(if self.is_scatter() { to } else { members.rank });
            if let Some(Mailboxes { outbox, inbox }) = self.mailboxes {
                let outgoing = SliceCopy { from: source, to: rows(to).inside(outbox) };
                let incoming = SliceCopy { from: rows(from).inside(inbox), to: landing(from) };
                puts.push(Queued { queue, communication: Communication::Emulated { outgoing, incoming } });
                continue;
            }
            let distance = (to + members.ranks - members.rank) % members.ranks;
            let sending = |communication| Queued { queue: 2 * distance - 1, communication };
            let receiving = |communication| Queued { queue: 2 * distance, communication };
            let copy = SliceCopy { from: source, to: landing(members.rank) };
            let message = Message { id, peer: members.first + from };
            clears.push(receiving(Communication::ClearToSend { message, into: landing(from) }));
            puts.push(sending(Communication::Put {
                message: Message { id, peer: members.first + to },
                copy,
            }));
            waits.push(receiving(Communication::Wait { message, into: landing(from) }));
        }
        clears.into_iter().chain(puts).chain(waits).collect()
    }

    /// What completes a scatter once its copies have landed. A gather needs nothing.
    pub fn sums(self, members: Members, data: &Slice) -> Vec<Communication> {
        let Some(landing) = self.landing else { return Vec::new() };
        let parts =
            routes(members, 1).map(|route| data.block(route.to, members.ranks).inside(landing)).collect_vec();
        let target = data.block(members.rank, members.ranks);
        let sum = |parts: &[Slice]| Compute::Sum { parts: parts.to_vec(), target: target.clone() };
        parts.chunks(SUMMED_AT_ONCE).map(sum).map(Communication::Reduce).collect()
    }
}
