//! Bandwidth and latency between pairs of ranks, by the method of the OSU Micro-Benchmarks.

mod end;
mod exchange;
mod rounds;

use std::rc::Rc;

use anyhow::Result;
use itertools::iproduct;

use self::{
    exchange::{Exchange, PairRounds},
    rounds::Nodes,
};
use super::{Benchmark, Experiments, harness::Session};
use crate::types::{Buffers, Link, PairTest, Pairing, Sizes, Transport, or_default, parse_count_up_to};

const OSU_WINDOW: usize = 64;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// What to measure [default: bw,latency]
    #[arg(long, value_delimiter = ',')]
    test: Vec<PairTest>,
    /// Message sizes [default: 1:4M; with --pairs near or all, 8 for latency and 4M for the others]
    #[arg(long, value_name = "SIZES")]
    bytes: Option<Sizes>,
    /// Where the two ranks' buffers lie [default: hh, and dd for nccl]
    #[arg(long, value_delimiter = ',')]
    buffers: Vec<Buffers>,
    /// What carries the messages [default: mpi]
    #[arg(long, value_delimiter = ',')]
    comm: Vec<Transport>,
    /// Messages in flight, in all tests but latency [default: 64]
    #[arg(long, value_name = "N", value_parser = parse_count_up_to::<{ 1 << 16 }>)]
    window: Option<usize>,
    /// Which pairs to measure, in all tests but mbw-mr [default: one]
    #[arg(long)]
    pairs: Option<Pairing>,
    /// Whether to run a quarter of the iterations.
    #[arg(skip)]
    brief: bool,
}

impl Options {
    fn sizes(&self, test: PairTest, quick: bool) -> Vec<usize> {
        match (&self.bytes, self.pairs.unwrap_or(Pairing::One)) {
            (Some(sizes), _) => sizes.0.clone(),
            (None, Pairing::One) => {
                (0..=22).step_by(if quick { 4 } else { 1 }).map(|power| 1 << power).collect()
            }
            (None, _) if test == PairTest::Latency => vec![8],
            (None, _) => vec![if quick { 256 << 10 } else { 4 << 20 }],
        }
    }

    /// One for each kind of link that the job has. A job of one rank gets one without rounds.
    fn pair_sets(&self, test: PairTest, nodes: &Rc<Nodes>) -> Vec<Rc<PairRounds>> {
        let pairing = (test != PairTest::MessageRate).then(|| self.pairs.unwrap_or(Pairing::One));
        let pairs = |link, rounds| Rc::new(PairRounds { nodes: Rc::clone(nodes), pairing, link, rounds });
        let mut pair_sets = match pairing {
            Some(pairing) => [Link::IntraNode, Link::InterNode]
                .map(|link| pairs(link, nodes.rounds(pairing, link)))
                .to_vec(),
            None => {
                let farthest = nodes.halves().into_iter().map(|pair| nodes.link(pair)).max();
                Vec::from_iter(farthest.map(|link| pairs(link, vec![nodes.halves()])))
            }
        };
        pair_sets.retain(|pairs| !pairs.rounds.is_empty());
        if pair_sets.is_empty() { vec![pairs(Link::IntraNode, Vec::new())] } else { pair_sets }
    }
}

impl Benchmark for Options {
    fn experiments(&self, session: &Session) -> Result<Experiments> {
        let nodes = Rc::new(Nodes::new(session.nodes.sizes().iter().copied()));
        let window = self.window.unwrap_or(OSU_WINDOW);
        let brief = self.brief;
        let mut cases = Experiments::new();
        for (test, comm) in iproduct!(
            or_default(&self.test, &[PairTest::Bandwidth, PairTest::Latency]),
            or_default(&self.comm, &[Transport::Mpi])
        ) {
            let usual = if comm == Transport::Nccl { Buffers::DeviceDevice } else { Buffers::HostHost };
            for (buffers, pairs, bytes) in iproduct!(
                or_default(&self.buffers, &[usual]),
                self.pair_sets(test, &nodes),
                self.sizes(test, session.settings.quick)
            ) {
                cases.push(Box::new(Exchange { test, comm, buffers, pairs, bytes, window, brief }));
            }
        }
        Ok(cases)
    }
}

/// Bandwidth and latency of host buffers between near pairs, and the bandwidth of GPU buffers.
pub fn suite(session: &Session) -> Result<Experiments> {
    let host = Options { pairs: Some(Pairing::Near), brief: true, ..Options::default() };
    let mut cases = host.experiments(session)?;
    if session.on_gpu() {
        let test = vec![PairTest::Bandwidth];
        let buffers = vec![Buffers::DeviceDevice];
        cases.extend(Options { test, buffers, window: Some(16), ..host }.experiments(session)?);
    }
    Ok(cases)
}
