//! Bandwidth and latency between pairs of ranks, by the method of the OSU Micro-Benchmarks.

mod end;
mod exchange;
mod rounds;

use std::rc::Rc;

use anyhow::Result;
use itertools::{Itertools, iproduct};

use self::{
    exchange::{Exchange, Plan},
    rounds::Nodes,
};
use super::{Benchmark, Cases, Session, or_default};
use crate::terms::{Buffers, Link, PairTest, Pairing, Sizes, Transport, parse_count};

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
    #[arg(long, value_name = "N", value_parser = parse_window)]
    window: Option<usize>,
    /// Which pairs to measure, in all tests but mbw-mr [default: one]
    #[arg(long)]
    pairs: Option<Pairing>,
    /// Whether to run a quarter of the iterations.
    #[arg(skip)]
    brief: bool,
}

fn parse_window(text: &str) -> Result<usize, String> {
    Some(parse_count(text)?)
        .filter(|&window| window <= 1 << 16)
        .ok_or_else(|| "use a window of at most 64K".to_owned())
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
    fn plans(&self, test: PairTest, nodes: &Rc<Nodes>) -> Vec<Rc<Plan>> {
        let pairing = (test != PairTest::MessageRate).then(|| self.pairs.unwrap_or(Pairing::One));
        let plan = |link, rounds| Rc::new(Plan { nodes: Rc::clone(nodes), pairing, link, rounds });
        let mut plans = match pairing {
            Some(pairing) => [Link::IntraNode, Link::InterNode]
                .map(|link| plan(link, nodes.rounds(pairing, link)))
                .to_vec(),
            None => {
                let farthest = nodes.halves().into_iter().map(|pair| nodes.link(pair)).max();
                Vec::from_iter(farthest.map(|link| plan(link, vec![nodes.halves()])))
            }
        };
        plans.retain(|plan| !plan.rounds.is_empty());
        if plans.is_empty() { vec![plan(Link::IntraNode, Vec::new())] } else { plans }
    }
}

impl Benchmark for Options {
    fn cases(&self, session: &Session) -> Result<Cases> {
        let sizes = session.by_node.iter().map(|&(_, node)| node).dedup_with_count().map(|(ranks, _)| ranks);
        let nodes = Rc::new(Nodes::new(sizes));
        let (window, brief) = (self.window.unwrap_or(OSU_WINDOW), self.brief);
        let mut cases = Cases::new();
        for (test, comm) in iproduct!(
            or_default(&self.test, &[PairTest::Bandwidth, PairTest::Latency]),
            or_default(&self.comm, &[Transport::Mpi])
        ) {
            let usual = if comm == Transport::Nccl { Buffers::DeviceDevice } else { Buffers::HostHost };
            for (buffers, plan, bytes) in iproduct!(
                or_default(&self.buffers, &[usual]),
                self.plans(test, &nodes),
                self.sizes(test, session.settings.quick)
            ) {
                cases.push(Box::new(Exchange { test, comm, buffers, plan, bytes, window, brief }));
            }
        }
        Ok(cases)
    }
}

/// Bandwidth and latency of host buffers between near pairs, and the bandwidth of GPU buffers.
pub fn suite(session: &Session) -> Result<Cases> {
    let host = Options { pairs: Some(Pairing::Near), brief: true, ..Options::default() };
    let mut cases = host.cases(session)?;
    if session.on_gpu() {
        let (test, buffers) = (vec![PairTest::Bandwidth], vec![Buffers::DeviceDevice]);
        cases.extend(Options { test, buffers, window: Some(16), ..host }.cases(session)?);
    }
    Ok(cases)
}
