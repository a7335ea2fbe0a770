//! Copies between host and GPU and between the GPUs of a node.

use std::rc::Rc;

use anyhow::Result;
use clap::ValueEnum;
use itertools::{Itertools, iproduct};

use super::{Benchmark, Case, Cases, Session, collect::Measured, or_default};
use crate::{
    check::{Expectation, Verdict},
    comm::Peers,
    device::{Device, Launch, Matrix, Work},
    error::{Skipped, catch_skipped, skip, usage},
    math::{Formula, Random},
    measure::{Policy, Rotation, is_cache_resident, measure, measure_alone},
    report::{Params, Record, Resolved, Test},
    terms::{BenchmarkName, Company, CopyTest, DeviceKind, Dtype, Engine, Regime, Sizes, StreamTest},
};

/// The bytes are seeded numbers of this type, so that the usual check applies.
const DTYPE: Dtype = Dtype::Fp32;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// What to copy between [default: all that the node has]
    #[arg(long, value_delimiter = ',')]
    test: Vec<CopyTest>,
    /// What moves the bytes [default: ce,kernel]
    #[arg(long, value_delimiter = ',')]
    engine: Vec<Engine>,
    /// How many of a node's ranks copy at once [default: alone,together]
    #[arg(long, value_delimiter = ',')]
    company: Vec<Company>,
    /// Bytes of each copy [default: 512M]
    #[arg(long, value_name = "SIZES")]
    bytes: Option<Sizes>,
    /// In d2d, how many ranks further on in its node each rank's target is [default: every distance]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    peer: Option<Sizes>,
}

impl Benchmark for Options {
    fn cases(&self, session: &Session) -> Result<Cases> {
        let per_node = session.widest_node();
        let is_there = |test: &CopyTest| {
            *test == CopyTest::Local
                || (session.on_gpu() && (*test != CopyTest::DeviceToDevice || per_node > 1))
        };
        let tests = or_default(
            &self.test,
            &CopyTest::value_variants().iter().copied().filter(is_there).collect_vec(),
        );
        let companies = or_default(&self.company, &Company::value_variants()[usize::from(per_node == 1)..]);
        let sizes = self
            .bytes
            .clone()
            .map_or(vec![if session.settings.quick { 8 << 20 } else { 512 << 20 }], |sizes| sizes.0);
        if let Some(bytes) = sizes.iter().find(|&&bytes| bytes < DTYPE.bytes()) {
            usage!("{bytes} bytes are too few to copy and check: pass at least --bytes 4");
        }
        let distances = self.peer.clone().map_or((1..per_node.max(2)).collect(), |peers| peers.0);
        let mut cases = Cases::new();
        for (test, engine, company, elements) in iproduct!(
            tests,
            or_default(&self.engine, Engine::value_variants()),
            companies,
            sizes.iter().map(|bytes| bytes / DTYPE.bytes()).unique()
        ) {
            let peers = if test == CopyTest::DeviceToDevice {
                distances.iter().copied().map(Some).collect()
            } else {
                vec![None]
            };
            cases.extend(peers.into_iter().map(|peer| {
                Box::new(Transfer { device: session.kind(), test, engine, company, peer, elements }) as _
            }));
        }
        Ok(cases)
    }
}

/// The copy engines on all ranks at once: over the host link, and to the next GPU.
pub fn suite(session: &Session) -> Result<Cases> {
    use CopyTest::*;
    let has_peers = session.widest_node() > 1;
    let test = if session.on_gpu() {
        &[HostToDevice, DeviceToHost, BothWays, DeviceToDevice][..3 + usize::from(has_peers)]
    } else {
        &[Local]
    };
    let bytes = match (session.settings.quick, session.on_gpu()) {
        (true, _) => 8 << 20,
        (false, true) => 256 << 20,
        (false, false) => 128 << 20,
    };
    let (bytes, peer) = (Some(Sizes(vec![bytes])), Some(Sizes(vec![1])));
    Options {
        test: test.to_vec(),
        engine: vec![Engine::CopyEngine],
        company: vec![Company::Together],
        bytes,
        peer,
    }
    .cases(session)
}

struct Transfer {
    device: DeviceKind,
    test: CopyTest,
    engine: Engine,
    company: Company,
    peer: Option<usize>,
    elements: usize,
}

impl Transfer {
    fn copy_bytes(&self) -> usize {
        self.elements * DTYPE.bytes()
    }

    /// For each direction, whether its source and its target are on the host.
    fn directions(&self) -> &'static [[bool; 2]] {
        match self.test {
            CopyTest::HostToDevice => &[[true, false]],
            CopyTest::DeviceToHost => &[[false, true]],
            CopyTest::BothWays => &[[true, false], [false, true]],
            CopyTest::DeviceToDevice | CopyTest::Local => &[[false, false]],
        }
    }

    fn bytes_on(&self, host: bool) -> usize {
        self.directions().iter().flatten().filter(|&&end| end == host).count() * self.copy_bytes()
    }

    fn record(&self) -> Record {
        let (&Self { test, engine, company, peer, .. }, bytes) = (self, self.copy_bytes());
        let params = Params {
            test: Some(Test::Copy(test)),
            engine: Some(engine),
            company: Some(company),
            peer,
            bytes: Some(bytes),
            ..Params::default()
        };
        let peer = peer.map(|distance| format!("+{distance}")).unwrap_or_default();
        Record::planned(
            BenchmarkName::Copy,
            self.device,
            &format!("{test}{peer}/{engine}/{company}/{bytes}"),
            params,
        )
    }

    /// Each direction's source, with its data in it, and its target.
    fn allocate(&self, session: &Session, data: &[Random]) -> Result<Vec<[Matrix; 2]>> {
        let (device, size) = (&*session.device, [1, self.elements]);
        if self.test != CopyTest::Local && !session.on_gpu() {
            skip!("{} needs a GPU: the CPU has --test local", self.test);
        }
        if let Some(distance) = self.peer.filter(|&distance| distance >= session.world.node.size()) {
            skip!("needs {} ranks on each node", distance + 1);
        }
        session.require_memory(DeviceKind::Cpu, self.bytes_on(true))?;
        let end = |on_host: bool| {
            // A peer maps whole allocations, so small ones are rounded up to be one each.
            let bytes = Matrix::footprint(size, DTYPE).next_multiple_of(2 << 20);
            anyhow::Ok(Matrix::within(
                if on_host { device.allocate_pinned(bytes)? } else { device.allocate(bytes)? },
                0,
                size,
                DTYPE,
            ))
        };
        let direction = |(&[from, to], &random): (&[bool; 2], _)| {
            let from = end(from)?;
            device.run(&Work::fill(&from, random, [0, 0]))?;
            session.fault().map_or(Ok(()), |fault| fault.spoil_input(device, &from))?;
            Ok([from, end(to)?])
        };
        self.directions().iter().zip(data).map(direction).collect()
    }

    fn launch(&self, device: &dyn Device, directions: &[[Matrix; 2]]) -> Result<Rc<dyn Launch>> {
        let one = |[from, to]: [Matrix; 2]| {
            device.prepare(&match self.engine {
                Engine::CopyEngine => Work::Copy { from, to },
                Engine::Kernel => {
                    Work::Stream { test: StreamTest::Copy, a: from.clone(), b: from, c: to, streaming: false }
                }
            })
        };
        directions
            .iter()
            .cloned()
            .map(one)
            .reduce(|first, second| device.at_once(first?, second?))
            .expect("a copy has a direction")
    }

    fn measure(
        &self,
        session: &Session,
        directions: &[[Matrix; 2]],
        data: &[Random],
    ) -> Result<Measured<'static>> {
        let (all, device) = (&session.world.all, &*session.device);
        let outputs = directions.iter().map(|[_, to]| to.clone()).collect();
        let mut rotation = Rotation::of_launch(
            device,
            format!("copy {}", self.test),
            self.launch(device, directions)?,
            outputs,
            session.fault(),
        )?;
        // An idle link drops to a lower speed.
        let policy = Policy { rest: 0.0, ..session.policy(Regime::Burst) };
        let timing = match self.company {
            Company::Alone => measure_alone(&session.world.node, &mut rotation, &policy)?,
            Company::Together => measure(Some(all), &mut [&mut rotation], &policy)?.remove(0),
        };
        let verify = |(copied, &random): (&Matrix, _)| {
            let formula = &Formula::input(random, DTYPE);
            Expectation { name: "the copy", formula, origin: [0, 0], limit: 0.0 }.verify(device, &[copied])
        };
        let verdicts: Vec<Verdict> =
            all.agree_to_run(rotation.results()?.iter().zip(data).map(verify).flatten_ok().collect())?;
        let verdict = verdicts.into_iter().reduce(Verdict::worse).expect("a copy has a direction");
        let cache_resident = self.test == CopyTest::Local && is_cache_resident(device, 2 * self.copy_bytes());
        Ok(Measured {
            group: None,
            timing,
            verdict,
            resolved: Resolved::default(),
            cache_resident,
            extra: (),
        })
    }
}

impl Case for Transfer {
    fn planned(&self) -> Vec<Record> {
        vec![self.record()]
    }

    fn bytes(&self) -> usize {
        self.bytes_on(false)
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let (all, node) = (&session.world.all, &session.world.node);
        let data =
            [0, 1].map(|direction| Random::new(session.settings.seed, 2 * all.rank() as u64 + direction));
        let directions = all.agree_to_run(self.allocate(session, &data))?;
        let measured = match self.peer {
            None => self.measure(session, &directions, &data)?,
            Some(distance) => {
                let [from, to] = &directions[0];
                let peers = Peers::connect(&session.device, [all, node], to.allocation(), 0)?;
                let theirs = Matrix::within(
                    peers.memory((node.rank() + distance) % node.size()),
                    0,
                    [1, self.elements],
                    DTYPE,
                );
                let measured = catch_skipped(self.measure(session, &[[from.clone(), theirs]], &data))?;
                peers.close(node);
                measured.map_err(Skipped)?
            }
        };
        let Some((mut record, _)) = session.collect(self.record(), Some(measured)) else {
            return Ok(Vec::new());
        };
        record.metrics.bytes_per_second = record.per_second((directions.len() * self.copy_bytes()) as f64);
        Ok(vec![record])
    }
}
