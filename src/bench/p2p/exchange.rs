//! One test at one size, run over rounds of pairs and reduced to a record with the link matrix.

use std::rc::Rc;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{
    end::{End, Messages, PIECE},
    rounds::{Nodes, Round, in_rounds},
};
use crate::{
    bench::{
        Experiment, NEEDS_TWO_RANKS,
        harness::{
            Collected, Measured, Session,
            check::Checked,
            measure::{Batch, Sampling, Timing, is_cache_resident, measure},
        },
    },
    error::{Skipped, skip},
    report::{
        Case, Label, PairTime, Record, Resolved, Seconds, Worst,
        case::{P2pCase, Scope},
        summarise,
    },
    types::{Buffers, DeviceKind, Link, Method, PairTest, Pairing, Regime, Transport},
};

/// OSU runs fewer iterations above this size.
const LARGE_MESSAGE: usize = 8192;
/// The iterations are timed in this many samples, to give a spread.
const SAMPLES: usize = 5;
/// The most rounds that measuring suspect links again may take.
const MOST_CHOSEN_ROUNDS: usize = 16;

/// The pairs to measure on one kind of link.
pub struct PairRounds {
    pub nodes: Rc<Nodes>,
    /// `None` in mbw-mr, which has its own pairs.
    pub pairing: Option<Pairing>,
    /// In mbw-mr, the farthest of any pair.
    pub link: Link,
    /// None in a job of one rank.
    pub rounds: Vec<Round>,
}

pub struct Exchange {
    pub test: PairTest,
    pub comm: Transport,
    pub buffers: Buffers,
    pub pairs: Rc<PairRounds>,
    pub bytes: usize,
    pub window: usize,
    pub brief: bool,
}

/// What the leading end of a pair reports.
#[derive(Serialize, Deserialize)]
struct PairResult {
    pair: PairTime,
    /// Of the slower end in each sample.
    seconds: Seconds,
    own_mean: f64,
}

/// What one rank has found in all its rounds.
#[derive(Default)]
struct RankSamples {
    timing: Timing,
    checked: Option<Checked>,
    results: Vec<PairResult>,
}

impl Exchange {
    fn kind(&self) -> DeviceKind {
        if self.buffers == Buffers::HostHost { DeviceKind::Cpu } else { DeviceKind::Cuda }
    }

    fn record(&self) -> Record {
        let Self { test, comm, buffers, bytes, .. } = *self;
        let window = test.directions().map(|_| self.window);
        let case =
            P2pCase { test, comm, buffers, link: self.pairs.link, pairs: self.pairs.pairing, bytes, window };
        Record::planned(Case::P2p(case), Scope::on(self.kind()))
    }

    /// OSU's counts of warm-up and timed iterations, unless the flags give others.
    fn sampling(&self, session: &Session) -> Sampling {
        let (warmup, mut iterations) = match (self.test == PairTest::Latency, self.bytes > LARGE_MESSAGE) {
            (false, false) => (10, 100),
            (false, true) => (2, 20),
            (true, false) => (100, 10_000),
            (true, true) => (10, 1000),
        };
        let settings = &session.settings;
        for _ in [settings.quick, self.brief].into_iter().filter(|&shorter| shorter) {
            iterations = usize::next_multiple_of(iterations / 4, SAMPLES);
        }
        let iterations = settings.iterations.unwrap_or(iterations);
        let samples = (1..=SAMPLES).rfind(|&samples| iterations.is_multiple_of(samples)).unwrap_or(1);
        let sampling = session.sampling(Regime::Burst);
        Sampling {
            warmup: settings.warmup.unwrap_or(warmup),
            batch: Batch::Operations(iterations / samples),
            samples: settings.duration.is_none().then_some(samples),
            duration: sampling.duration / self.pairs.rounds.len() as f64,
            rest: 0.0,
            ..sampling
        }
    }

    /// A `Skip` unless this rank has the buffers that the case asks for.
    fn require(&self, session: &Session) -> Result<()> {
        if self.comm == Transport::Nccl && self.buffers != Buffers::DeviceDevice {
            skip!("NCCL moves only GPU buffers: use --buffers dd or --comm mpi");
        }
        if self.kind() == DeviceKind::Cuda && !session.on_gpu() {
            skip!("NCCL and GPU buffers need a GPU: use --buffers hh with --comm mpi");
        }
        let on_host = self.buffers != Buffers::DeviceDevice || self.is_staged(session);
        session.require_memory(DeviceKind::Cpu, if on_host { self.bytes() } else { 0 })
    }

    fn is_staged(&self, session: &Session) -> bool {
        self.kind() == DeviceKind::Cuda && self.comm == Transport::Mpi && !session.cuda_aware
    }

    /// Runs every round. All ranks must call it.
    fn run_rounds(&self, session: &Session) -> Result<RankSamples> {
        let all = &session.world.all;
        let mut found = RankSamples::default();
        let groups = session.groups(all.size()).context("every rank is in the group of all")?;
        let nccl = (self.comm == Transport::Nccl).then(|| groups.communicator(self.comm, 0)).transpose()?;
        let Self { test, buffers, bytes, window, .. } = *self;
        let position = groups.own.rank();
        let messages = Messages { test, buffers, bytes, window };
        for round in &self.pairs.rounds {
            let own = round.iter().copied().find(|pair| pair.contains(&position));
            let both = all.split(own.map(|pair| pair[0]), position);
            let at_once = self.test == PairTest::MessageRate;
            let senders_and_receivers = at_once.then(|| all.split(own.map(|_| 0), position)).flatten();
            let end = own.map(|pair| End::new(session, messages, pair, &groups.own, nccl.as_ref()));
            let mut end = all.agree_to_run(end.transpose())?;
            let group = senders_and_receivers.as_ref().or(both.as_ref());
            let timed =
                end.as_mut().map(|end| measure(group, &mut [end], &self.sampling(session))).transpose()?;
            // Checking would take memory bandwidth from the pairs that are still being timed.
            all.idle_barrier();
            let (Some(pair), Some(both), Some(end), Some(timed)) = (own, both, end, timed) else { continue };
            let samples = &timed[0].samples;
            let checked = end.verify()?;
            let seconds = summarise(&both.max_each(samples));
            if pair[0] == position {
                let ranks = pair.map(|position| session.nodes.rank_at(position));
                let pair = PairTime::new(ranks, self.pairs.nodes.link(pair), seconds.into());
                found.results.push(PairResult { pair, seconds, own_mean: summarise(samples).mean });
            }
            found.timing.samples.extend(samples);
            found.checked = found.checked.into_iter().chain([checked]).reduce(Checked::worse);
        }
        Ok(found)
    }

    /// Gives the record the median pair's figures, with the slowest pair beside them.
    fn add_pairs(&self, record: &mut Record, mut results: Vec<PairResult>) {
        results.sort_by(|a, b| a.pair.seconds.total_cmp(&b.pair.seconds));
        let count = results.len();
        let slowest = results[count - 1].pair;
        record.rank_count = 2;
        record.seconds = Some(results[(count - 1) / 2].seconds);
        record.worst = (count > 1)
            .then(|| Worst { members: slowest.ranks.into_iter().collect(), seconds: slowest.seconds });
        record.pairs = results.iter().map(|result| result.pair).sorted_by_key(|pair| pair.ranks).collect();
        record.metrics.rank_mean_seconds =
            Some(results.iter().map(|result| result.own_mean).sum::<f64>() / count as f64);
        if self.test == PairTest::MessageRate {
            let messages: f64 = results.iter().map(|result| result.pair.seconds.recip()).sum();
            record.rank_count = 2 * count;
            record.metrics.total_messages_per_second = Some(messages);
            record.metrics.total_bytes_per_second = Some(messages * self.bytes as f64);
        } else {
            record.resolved.share_of_pairs =
                Some(count as f64 / self.pairs.nodes.pairs_on(self.pairs.link) as f64);
        }
    }

    fn buffer_bytes(&self) -> usize {
        if self.test.is_one_way() { self.bytes } else { 2 * self.bytes }
    }
}

impl Experiment for Exchange {
    fn planned(&self) -> Vec<Record> {
        vec![self.record()]
    }

    /// The buffers, and a piece of a message as it arrived and as it should be.
    fn bytes(&self) -> usize {
        self.buffer_bytes() + 2 * self.bytes.min(PIECE)
    }

    /// The pairs of mbw-mr load the network together, so that test is only ever run whole.
    fn between(&self, session: &Session, pairs: &[[usize; 2]]) -> Option<Box<dyn Experiment>> {
        let PairRounds { ref nodes, pairing, link, .. } = *self.pairs;
        let positions = |&[first, second]: &[usize; 2]| {
            Some([session.nodes.position_of(first)?, session.nodes.position_of(second)?])
        };
        let rounds = in_rounds(pairs.iter().filter_map(positions), MOST_CHOSEN_ROUNDS);
        let pairs = PairRounds { nodes: Rc::clone(nodes), pairing: Some(pairing?), link, rounds };
        Some(Box::new(Self { pairs: Rc::new(pairs), ..*self }))
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let all = &session.world.all;
        if self.pairs.rounds.is_empty() {
            return Err(Skipped::from(NEEDS_TWO_RANKS.to_owned()).into());
        }
        all.agree_to_run(self.require(session))?;
        let RankSamples { timing, checked, results } = self.run_rounds(session)?;
        let device = session.processor(self.kind());
        let cache_resident = is_cache_resident(device, self.buffer_bytes());
        let measured = checked.map(|checked| Measured::alone(timing, checked, cache_resident));
        let collected = session.collect(self.record(), measured);
        let Some((Collected { mut record, .. }, results)) = collected.zip(all.gather(&results)) else {
            return Ok(Vec::new());
        };
        record.resolved = Resolved {
            comm: Some(self.comm),
            method: Some(Method::Osu),
            rounds: Some(self.pairs.rounds.len()),
            ..Resolved::default()
        };
        if self.is_staged(session) {
            record.labels.insert(Label::Staged);
        }
        self.add_pairs(&mut record, results.into_iter().flatten().collect());
        record.set_rate(device.info());
        Ok(vec![record])
    }
}
