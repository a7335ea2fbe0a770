//! Bandwidth and latency between two ranks, by the method of the OSU Micro-Benchmarks.

use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use itertools::{Itertools, iproduct};

use super::{Benchmark, Case, Cases, Session, collect::Measured, or_default};
use crate::{
    check::{Fault, Verdict},
    comm::Pair,
    device::{Device, Matrix, Work},
    error::Skipped,
    math::mix,
    measure::{Batch, Policy, Subject, is_cache_resident, measure},
    report::{Params, Record, Resolved, Test},
    terms::{BenchmarkName, DeviceKind, Dtype, Link, PairTest, Regime, Sizes, Transport, parse_count},
    trace::span,
    world::Group,
};

const OSU_WINDOW: usize = 64;
/// OSU runs fewer iterations above this size.
const LARGE_MESSAGE: usize = 8192;
/// The iterations are timed in this many samples, to give a spread.
const SAMPLES: usize = 5;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// What to measure [default: bw,latency]
    #[arg(long, value_delimiter = ',')]
    test: Vec<PairTest>,
    /// Message sizes [default: 1:4M]
    #[arg(long, value_name = "SIZES")]
    bytes: Option<Sizes>,
    /// Messages in flight in bw [default: 64]
    #[arg(long, value_name = "N", value_parser = parse_window)]
    window: Option<usize>,
}

fn parse_window(text: &str) -> Result<usize, String> {
    Some(parse_count(text)?)
        .filter(|&window| window <= 1 << 16)
        .ok_or_else(|| "use a window of at most 64K".to_owned())
}

impl Benchmark for Options {
    fn cases(&self, session: &Session) -> Result<Cases> {
        let default =
            (0..=22).step_by(if session.settings.quick { 4 } else { 1 }).map(|power| 1 << power).collect();
        let sizes = self.bytes.clone().map_or(default, |sizes| sizes.0);
        let nodes = || session.by_node.iter().tuple_windows();
        let inside = nodes().find(|(a, b)| a.1 == b.1).map(|(a, b)| (Link::IntraNode, Some([a.0, b.0])));
        let across = nodes().find(|(a, b)| a.1 != b.1).map(|(a, b)| (Link::InterNode, Some([a.1, b.0])));
        let links = or_default(&inside.into_iter().chain(across).collect_vec(), &[(Link::IntraNode, None)]);
        let exchanges = iproduct!(links, or_default(&self.test, PairTest::value_variants()), sizes);
        let window = self.window.unwrap_or(OSU_WINDOW);
        Ok(exchanges
            .map(|((link, ranks), test, bytes)| Box::new(Exchange { test, link, ranks, bytes, window }) as _)
            .collect())
    }
}

/// Each test at the size that it is usually quoted for.
pub fn suite(session: &Session) -> Result<Cases> {
    let at = |test: PairTest, bytes: usize| Options {
        test: vec![test],
        bytes: Some(Sizes(vec![bytes])),
        window: None,
    };
    let large = if session.settings.quick { 256 << 10 } else { 4 << 20 };
    let mut cases = at(PairTest::Bandwidth, large).cases(session)?;
    cases.extend(at(PairTest::Latency, 8).cases(session)?);
    Ok(cases)
}

struct Exchange {
    test: PairTest,
    link: Link,
    /// `None` in a job of one rank.
    ranks: Option<[usize; 2]>,
    bytes: usize,
    window: usize,
}

/// One rank's end of an exchange. An operation is one iteration, and its time that of one message.
struct End<'a> {
    exchange: &'a Exchange,
    pair: Pair<'a>,
    host: &'a dyn Device,
    received: Matrix,
}

impl Subject for End<'_> {
    fn run(&mut self, operations: usize) -> Result<f64> {
        let _span = span!(Communication, "p2p {}", self.exchange.test);
        let (iteration, messages): (fn(&mut Pair), usize) = match self.exchange.test {
            PairTest::Bandwidth => (|pair| pair.stream(), self.exchange.window),
            PairTest::Latency => (|pair| pair.ping_pong(), 2),
        };
        let started = Instant::now();
        (0..operations).for_each(|_| iteration(&mut self.pair));
        Ok(started.elapsed().as_secs_f64() / (operations * messages) as f64)
    }

    fn arm(&mut self) -> Result<()> {
        self.host.run(&Work::Zero(self.received.clone()))
    }
}

/// What `sender` sends. No byte is 0 or 255, so a cleared or a NaN-filled buffer never matches.
fn message(seed: u64, sender: usize, bytes: usize) -> impl Iterator<Item = u8> {
    let seed = mix(seed, sender as u64);
    (0..).flat_map(move |word| mix(seed, word).to_le_bytes()).map(|byte| byte.clamp(1, 254)).take(bytes)
}

impl Exchange {
    fn record(&self) -> Record {
        let Self { test, link, bytes, .. } = *self;
        let window = (test == PairTest::Bandwidth).then_some(self.window);
        let params = Params {
            test: Some(Test::Pair(test)),
            link: Some(link),
            bytes: Some(bytes),
            window,
            ..Params::default()
        };
        let window = window.map(|window| format!("/window{window}")).unwrap_or_default();
        Record::planned(
            BenchmarkName::P2p,
            DeviceKind::Cpu,
            &format!("{test}/hh/{link}/{bytes}{window}"),
            params,
        )
    }

    /// OSU's counts of warm-up and timed iterations, unless the flags give others.
    fn policy(&self, session: &Session) -> Policy {
        let (warmup, iterations) = match (self.test, self.bytes > LARGE_MESSAGE) {
            (PairTest::Bandwidth, false) => (10, 100),
            (PairTest::Bandwidth, true) => (2, 20),
            (PairTest::Latency, false) => (100, 10_000),
            (PairTest::Latency, true) => (10, 1000),
        };
        let settings = &session.settings;
        let iterations =
            settings.iterations.unwrap_or(if settings.quick { iterations / 4 } else { iterations });
        let samples = (1..=SAMPLES).rfind(|&samples| iterations.is_multiple_of(samples)).unwrap_or(1);
        Policy {
            warmup: settings.warmup.unwrap_or(warmup),
            batch: Batch::Operations(iterations / samples),
            samples: settings.duration.is_none().then_some(samples),
            rest: 0.0,
            ..session.policy(Regime::Burst)
        }
    }

    fn measure<'a>(&self, session: &Session, pair: &'a Group) -> Result<Measured<'a>> {
        let (host, seed, fault) = (&*session.host, session.settings.seed, session.fault());
        let buffer = || Matrix::new(host, [1, self.bytes.div_ceil(8)], Dtype::Fp64);
        let [sent, received] = pair.agree_to_run(buffer().and_then(|first| Ok([first, buffer()?])))?;
        host.upload(&sent, &message(seed, pair.rank(), self.bytes).collect_vec())?;
        fault.map_or(Ok(()), |fault: Fault| fault.spoil_input(host, &sent))?;
        let mut end = End {
            exchange: self,
            pair: Pair::new(pair, [sent, received.clone()], self.bytes, self.window),
            host,
            received,
        };
        let timing = measure(Some(pair), &mut [&mut end], &self.policy(session))?.remove(0);

        let receives = self.test == PairTest::Latency || !pair.is_root();
        let mut got = host.download(&end.received)?;
        got.truncate(if receives { self.bytes } else { 0 });
        fault.inspect(|fault| fault.spoil_message(&mut got));
        let wrong = got
            .iter()
            .zip(message(seed, 1 - pair.rank(), self.bytes))
            .filter(|(got, want)| *got != want)
            .count();
        Ok(Measured {
            group: Some(pair),
            timing,
            verdict: Verdict::new(
                wrong as f64 / self.bytes.max(1) as f64,
                0.0,
                "the received message".to_owned(),
            ),
            resolved: Resolved {
                comm: Some(Transport::Mpi),
                method: Some("osu".to_owned()),
                ..Resolved::default()
            },
            cache_resident: is_cache_resident(host, 2 * self.bytes),
            extra: (),
        })
    }
}

impl Case for Exchange {
    fn planned(&self) -> Vec<Record> {
        vec![self.record()]
    }

    /// Two buffers, and the copy that is checked.
    fn bytes(&self) -> usize {
        3 * self.bytes
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let all = &session.world.all;
        let ranks = self
            .ranks
            .ok_or_else(|| Skipped("needs two ranks: start it with srun -n2 or mpirun -n 2".to_owned()))?;
        let pair = all.split(ranks.contains(&all.rank()).then_some(0), all.rank());
        let measured = session.rejoin(pair.as_ref().map(|pair| self.measure(session, pair)))?;
        let Some((mut record, _)) = session.collect(self.record(), measured) else { return Ok(Vec::new()) };
        if self.test == PairTest::Bandwidth {
            record.metrics.bytes_per_second = record.per_second(self.bytes as f64);
        }
        Ok(vec![record])
    }
}
