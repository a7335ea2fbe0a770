//! Copies between host and GPU and between the GPUs of a node.

use anyhow::Result;
use clap::ValueEnum;
use itertools::{Itertools, iproduct};

use super::{Benchmark, Experiment, Experiments, harness::Session};
use crate::{
    bench::harness::{Candidate, Conditions, Expected, Input, Output, Workload, measure::Sampling},
    cluster::{
        comm::{Peers, allocate_for_peers},
        world::World,
    },
    device::{Device, Matrix, Work},
    error::{catch_skipped, skip, usage},
    report::{
        Case, Label, PairTime, Record,
        case::{CopyCase, Scope},
    },
    types::{Concurrency, CopyTest, DeviceKind, Dtype, Engine, Link, Regime, Sizes, StreamTest, or_default},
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
    company: Vec<Concurrency>,
    /// Bytes of each copy [default: 512M]
    #[arg(long, value_name = "SIZES")]
    bytes: Option<Sizes>,
    /// In d2d, how many ranks further on in its node each rank's target is [default: every distance]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    peer: Option<Sizes>,
}

impl Benchmark for Options {
    fn experiments(&self, session: &Session) -> Result<Experiments> {
        let per_node = session.nodes.widest();
        let is_there = |test: &CopyTest| {
            *test == CopyTest::Local
                || (session.on_gpu() && (*test != CopyTest::DeviceToDevice || per_node > 1))
        };
        let tests = or_default(
            &self.test,
            &CopyTest::value_variants().iter().copied().filter(is_there).collect_vec(),
        );
        let concurrencies = or_default(
            &self.company,
            if per_node == 1 { &[Concurrency::Together] } else { Concurrency::value_variants() },
        );
        let sizes = self
            .bytes
            .clone()
            .map_or(vec![if session.settings.quick { 8 << 20 } else { 512 << 20 }], |sizes| sizes.0);
        if let Some(bytes) = sizes.iter().find(|&&bytes| bytes < DTYPE.bytes()) {
            usage!("{bytes} bytes are too few to copy and check: pass at least --bytes 4");
        }
        let distances = self.peer.clone().map_or((1..per_node.max(2)).collect(), |peers| peers.0);
        let mut cases = Experiments::new();
        for (test, engine, concurrency, bytes) in iproduct!(
            tests,
            or_default(&self.engine, Engine::value_variants()),
            concurrencies,
            sizes.iter().map(|bytes| bytes - bytes % DTYPE.bytes()).unique()
        ) {
            let peers = if test == CopyTest::DeviceToDevice {
                distances.iter().copied().map(Some).collect()
            } else {
                vec![None]
            };
            for peer in peers {
                let case = CopyCase { test, engine, concurrency, peer, bytes };
                cases.push(Box::new(Copying { device: session.kind(), case }));
            }
        }
        Ok(cases)
    }
}

/// The copy engines on all ranks at once: over the host link, and from every GPU of a node to every other.
pub fn suite(session: &Session) -> Result<Experiments> {
    use CopyTest::*;
    let test = match (session.on_gpu(), session.nodes.widest()) {
        (false, _) => vec![Local],
        (true, 1) => vec![HostToDevice, DeviceToHost, BothWays],
        (true, _) => vec![HostToDevice, DeviceToHost, BothWays, DeviceToDevice],
    };
    let bytes = match (session.settings.quick, session.on_gpu()) {
        (true, _) => 8 << 20,
        (false, true) => 256 << 20,
        (false, false) => 128 << 20,
    };
    // Under MPS a node may have dozens of ranks, whose copies measure no link.
    let farthest =
        if session.world.all.any(session.labels.contains(&Label::SharedGpu)) { 3 } else { usize::MAX };
    Options {
        test,
        engine: vec![Engine::CopyEngine],
        company: vec![Concurrency::Together],
        bytes: Some(Sizes(vec![bytes])),
        peer: Some(Sizes((1..session.nodes.widest()).take(farthest).collect())),
    }
    .experiments(session)
}

/// The suite's copies, but with the GPUs of a node taking turns on the host links. GPUs that share a PCIe switch
/// would otherwise look slow beside one whose neighbour is not being tested.
pub fn for_health(session: &Session) -> Result<Experiments> {
    if session.nodes.widest() == 1 {
        return suite(session);
    }
    let copies = |test: Vec<CopyTest>, company: Concurrency| {
        let bytes = Some(Sizes(vec![if session.settings.quick { 8 << 20 } else { 256 << 20 }]));
        Options { test, engine: vec![Engine::CopyEngine], company: vec![company], bytes, peer: None }
            .experiments(session)
    };
    let mut cases = copies(vec![CopyTest::HostToDevice, CopyTest::DeviceToHost], Concurrency::Alone)?;
    cases.extend(copies(vec![CopyTest::DeviceToDevice], Concurrency::Together)?);
    Ok(cases)
}

/// Where one end of a copy is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    PinnedHost,
    Device,
}

#[derive(Clone, Copy)]
struct Direction {
    from: Place,
    to: Place,
}

/// The buffers of one direction.
struct Ends {
    source: Input,
    target: Matrix,
}

struct Copying {
    device: DeviceKind,
    case: CopyCase,
}

impl Copying {
    fn directions(&self) -> &'static [Direction] {
        const UP: Direction = Direction { from: Place::PinnedHost, to: Place::Device };
        const DOWN: Direction = Direction { from: Place::Device, to: Place::PinnedHost };
        match self.case.test {
            CopyTest::HostToDevice => &[UP],
            CopyTest::DeviceToHost => &[DOWN],
            CopyTest::BothWays => &[UP, DOWN],
            CopyTest::DeviceToDevice | CopyTest::Local => {
                &[Direction { from: Place::Device, to: Place::Device }]
            }
        }
    }

    fn bytes_in(&self, place: Place) -> usize {
        let ends = self.directions().iter().flat_map(|direction| [direction.from, direction.to]);
        ends.filter(|&end| end == place).count() * self.case.bytes
    }

    fn size(&self) -> [usize; 2] {
        [1, self.case.bytes / DTYPE.bytes()]
    }

    fn record(&self) -> Record {
        Record::planned(Case::Copy(self.case), Scope::on(self.device))
    }

    fn allocate(&self, session: &Session) -> Result<Vec<Ends>> {
        let CopyCase { test, peer, .. } = self.case;
        if test != CopyTest::Local && !session.on_gpu() {
            skip!("{test} needs a GPU: the CPU has --test local");
        }
        if let Some(distance) = peer.filter(|&distance| distance >= session.nodes.widest()) {
            skip!("needs {} ranks on a node", distance + 1);
        }
        if peer.is_some() && session.world.node.size() == 1 {
            skip!("needs 2 ranks on each node");
        }
        session.require_memory(DeviceKind::Cpu, self.bytes_in(Place::PinnedHost))?;
        let device = session.device();
        let buffer = |place: Place| {
            let bytes = Matrix::footprint(self.size(), DTYPE);
            let memory = match place {
                Place::PinnedHost => device.allocate_pinned(bytes),
                Place::Device if peer.is_some() => allocate_for_peers(device, bytes),
                Place::Device => device.allocate(bytes),
            };
            memory.map(|memory| Matrix::within(memory, 0, self.size(), DTYPE))
        };
        let operands = session.operands(device);
        let ends = |(direction, index): (&Direction, u64)| {
            let source = operands.fill(buffer(direction.from)?, operands.data(index))?;
            Ok(Ends { source, target: buffer(direction.to)? })
        };
        // Each direction of each rank has its own data.
        self.directions().iter().zip(2 * session.world.all.rank() as u64..).map(ends).collect()
    }

    fn workload(&self, device: &dyn Device, directions: &[Ends]) -> Result<Workload> {
        let launch = |Ends { source, target }: &Ends| {
            let from = source.matrix.clone();
            let to = target.clone();
            device.prepare(&match self.case.engine {
                Engine::CopyEngine => Work::Copy { from, to },
                Engine::Kernel => {
                    Work::Stream { test: StreamTest::Copy, a: from.clone(), b: from, c: to, streaming: false }
                }
            })
        };
        let output = |Ends { source, target }: &Ends| Output {
            matrix: target.clone(),
            expected: Expected::matrix("the copy", source.formula.clone(), 0.0),
        };
        let together = directions.iter().map(launch).reduce(|first, second| device.at_once(first?, second?));
        let together = together.expect("a copy has a direction")?;
        Ok(Workload::new(
            format!("copy {}", self.case.test),
            together,
            directions.iter().map(output).collect(),
        ))
    }

    fn measure(&self, session: &Session, directions: &[Ends]) -> Result<Vec<Record>> {
        let conditions = Conditions {
            device: session.device(),
            concurrency: self.case.concurrency,
            // An idle link drops to a lower speed.
            sampling: Sampling { rest: 0.0, ..session.sampling(Regime::Burst) },
            working_set: (self.case.test == CopyTest::Local).then_some(2 * self.case.bytes),
        };
        let workload = session.world.all.agree_to_run(self.workload(session.device(), directions))?;
        session.time_and_check(&conditions, vec![Candidate { record: self.record(), workload }])
    }
}

impl Experiment for Copying {
    fn planned(&self) -> Vec<Record> {
        vec![self.record()]
    }

    fn bytes(&self) -> usize {
        self.bytes_in(Place::Device)
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let World { all, node, .. } = session.world;
        let directions = all.agree_to_run(self.allocate(session))?;
        let Some(distance) = self.case.peer else { return self.measure(session, &directions) };
        let Ends { source, target } = &directions[0];
        let peers = Peers::connect(&session.devices.measured, [all, node], target.allocation(), 0)?;
        let receiver = receiver(node.rank(), node.size(), distance);
        let target = Matrix::within(peers.memory(receiver), 0, self.size(), DTYPE);
        let records = catch_skipped(self.measure(session, &[Ends { source: source.clone(), target }]))?;
        peers.close(node);
        let mut records = records?;
        if let Some(receivers) = all.gather(&node.all_gather(&all.rank())[receiver]) {
            // Each rank has timed the link to its receiver.
            let pair = |(sender, times)| PairTime::new([sender, receivers[sender]], Link::IntraNode, times);
            for record in &mut records {
                record.pairs = record.member_times().map(pair).collect();
            }
        }
        Ok(records)
    }
}

/// The local rank that `sender` copies to. On a node with too few ranks for `distance`, a shorter one is repeated.
fn receiver(sender: usize, ranks_on_node: usize, distance: usize) -> usize {
    (sender + 1 + (distance - 1) % (ranks_on_node - 1)) % ranks_on_node
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_distances_of_the_widest_node_cover_every_link_of_any_node() {
        for ranks in 2..=8 {
            let round = |distance| (0..ranks).map(move |sender| (sender, receiver(sender, ranks, distance)));
            assert!((1..8).all(|distance| round(distance).map(|(_, receiver)| receiver).all_unique()));
            let links = (1..8).flat_map(round).unique().collect_vec();
            assert!(links.iter().all(|(sender, receiver)| sender != receiver));
            assert_eq!(links.len(), ranks * (ranks - 1));
        }
    }
}
