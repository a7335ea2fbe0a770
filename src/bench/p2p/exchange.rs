//! One test at one size, run over rounds of pairs and reduced to a record with the link matrix.

use std::rc::Rc;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{
    end::{End, Messages, PIECE},
    rounds::{Nodes, Round},
};
use crate::{
    bench::{Case, NEEDS_TWO_RANKS, Session, collect::Measured},
    check::Verdict,
    error::{Skipped, skip},
    measure::{Batch, Policy, Timing, is_cache_resident, measure, summarise},
    report::{Label, PairTime, Params, Record, Resolved, Seconds, Test, Worst},
    terms::{BenchmarkName, Buffers, DeviceKind, Link, Method, PairTest, Pairing, Regime, Transport},
};

/// OSU runs fewer iterations above this size.
const LARGE_MESSAGE: usize = 8192;
/// The iterations are timed in this many samples, to give a spread.
const SAMPLES: usize = 5;

/// The pairs to measure on one kind of link.
pub struct Plan {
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
    pub plan: Rc<Plan>,
    pub bytes: usize,
    pub window: usize,
    pub brief: bool,
}

/// What the leading end of a pair reports.
#[derive(Serialize, Deserialize)]
struct Led {
    pair: PairTime,
    /// Of the slower end in each sample.
    seconds: Seconds,
    own_mean: f64,
}

/// What one rank has found in all its rounds.
#[derive(Default)]
struct Tally {
    timing: Timing,
    verdict: Option<Verdict>,
    led: Vec<Led>,
}

impl Exchange {
    fn kind(&self) -> DeviceKind {
        if self.buffers == Buffers::HostHost { DeviceKind::Cpu } else { DeviceKind::Cuda }
    }

    fn record(&self) -> Record {
        let (Self { test, comm, buffers, bytes, .. }, Plan { pairing, link, .. }) = (self, &*self.plan);
        let window = test.directions().map(|_| self.window);
        let params = Params {
            test: Some(Test::Pair(*test)),
            comm: Some(*comm),
            buffers: Some(*buffers),
            link: Some(*link),
            pairs: *pairing,
            bytes: Some(*bytes),
            window,
            ..Params::default()
        };
        let name = [
            Some(format!("{test}/{buffers}/{link}/{bytes}")),
            window.map(|window| format!("window{window}")),
            (*comm != Transport::Mpi).then(|| comm.to_string()),
            pairing.filter(|&pairing| pairing != Pairing::One).map(|pairing| pairing.to_string()),
        ];
        Record::planned(BenchmarkName::P2p, self.kind(), &name.iter().flatten().join("/"), params)
    }

    /// OSU's counts of warm-up and timed iterations, unless the flags give others.
    fn policy(&self, session: &Session) -> Policy {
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
        let policy = session.policy(Regime::Burst);
        Policy {
            warmup: settings.warmup.unwrap_or(warmup),
            batch: Batch::Operations(iterations / samples),
            samples: settings.duration.is_none().then_some(samples),
            duration: policy.duration / self.plan.rounds.len() as f64,
            rest: 0.0,
            ..policy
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
    fn tally(&self, session: &Session) -> Result<Tally> {
        let (all, mut tally) = (&session.world.all, Tally::default());
        let teams = session.teams(all.size()).context("every rank is in the group of all")?;
        let nccl =
            (self.comm == Transport::Nccl).then(|| session.communicator(&teams, self.comm, 0)).transpose()?;
        let Self { test, buffers, bytes, window, .. } = *self;
        let (position, messages) = (teams.own.rank(), Messages { test, buffers, bytes, window });
        for round in &self.plan.rounds {
            let own = round.iter().copied().find(|pair| pair.contains(&position));
            let both = all.split(own.map(|pair| pair[0]), position);
            let at_once = self.test == PairTest::MessageRate;
            let senders_and_receivers = at_once.then(|| all.split(own.map(|_| 0), position)).flatten();
            let end = own.map(|pair| End::new(session, messages, pair, &teams.own, nccl.as_ref()));
            let mut end = all.agree_to_run(end.transpose())?;
            let team = senders_and_receivers.as_ref().or(both.as_ref());
            let timed =
                end.as_mut().map(|end| measure(team, &mut [end], &self.policy(session))).transpose()?;
            // Checking would take memory bandwidth from the pairs that are still being timed.
            all.rest();
            let (Some(pair), Some(both), Some(end), Some(timed)) = (own, both, end, timed) else { continue };
            let (samples, verdict) = (&timed[0].samples, end.verify()?);
            let seconds = summarise(&both.max_each(samples));
            if pair[0] == position {
                let ranks = pair.map(|position| session.by_node[position].0);
                let pair = PairTime { ranks, link: self.plan.nodes.link(pair), seconds: seconds.median };
                tally.led.push(Led { pair, seconds, own_mean: summarise(samples).mean });
            }
            tally.timing.samples.extend(samples);
            tally.verdict = tally.verdict.into_iter().chain([verdict]).reduce(Verdict::worse);
        }
        Ok(tally)
    }

    /// Gives the record the median pair's figures, with the slowest pair beside them.
    fn add_pairs(&self, record: &mut Record, mut led: Vec<Led>) {
        led.sort_by(|a, b| a.pair.seconds.total_cmp(&b.pair.seconds));
        let (count, slowest) = (led.len(), led[led.len() - 1].pair);
        record.rank_count = 2;
        record.seconds = Some(led[(count - 1) / 2].seconds);
        record.worst = (count > 1)
            .then(|| Worst { members: slowest.ranks.into_iter().collect(), seconds: slowest.seconds });
        record.pairs = led.iter().map(|led| led.pair).sorted_by_key(|pair| pair.ranks).collect();
        record.metrics.rank_mean_seconds =
            Some(led.iter().map(|led| led.own_mean).sum::<f64>() / count as f64);
        record.metrics.bytes_per_second =
            self.test.directions().and_then(|directions| record.per_second((directions * self.bytes) as f64));
        if self.test == PairTest::MessageRate {
            let messages: f64 = led.iter().map(|led| led.pair.seconds.recip()).sum();
            record.rank_count = 2 * count;
            record.metrics.total_messages_per_second = Some(messages);
            record.metrics.total_bytes_per_second = Some(messages * self.bytes as f64);
        } else {
            record.resolved.share_of_pairs =
                Some(count as f64 / self.plan.nodes.pairs_on(self.plan.link) as f64);
        }
    }

    fn buffer_bytes(&self) -> usize {
        if self.test.is_one_way() { self.bytes } else { 2 * self.bytes }
    }
}

impl Case for Exchange {
    fn planned(&self) -> Vec<Record> {
        vec![self.record()]
    }

    /// The buffers, and a piece of a message as it arrived and as it should be.
    fn bytes(&self) -> usize {
        self.buffer_bytes() + 2 * self.bytes.min(PIECE)
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let all = &session.world.all;
        if self.plan.rounds.is_empty() {
            return Err(Skipped(NEEDS_TWO_RANKS.to_owned()).into());
        }
        all.agree_to_run(self.require(session))?;
        let Tally { timing, verdict, led } = self.tally(session)?;
        let device = if self.kind() == DeviceKind::Cuda { &session.device } else { &session.host };
        let measured = verdict.map(|verdict| Measured {
            group: None,
            timing,
            verdict,
            resolved: Resolved::default(),
            cache_resident: is_cache_resident(&**device, self.buffer_bytes()),
            extra: (),
        });
        let (collected, led) = (session.collect(self.record(), measured), all.gather(&led));
        let Some(((mut record, _), led)) = collected.zip(led) else { return Ok(Vec::new()) };
        record.resolved = Resolved {
            comm: Some(self.comm),
            method: Some(Method::Osu.to_string()),
            rounds: Some(self.plan.rounds.len()),
            ..Resolved::default()
        };
        record.labels.extend(self.is_staged(session).then_some(Label::Staged));
        self.add_pairs(&mut record, led.into_iter().flatten().collect());
        Ok(vec![record])
    }
}
