//! A memory test: patterns written to most of the free memory, and read back.
//!
//! One operation writes a pattern, replaces it with its complement while verifying it, and verifies what is left. Each
//! of those is a `pass` over all the memory, so the caches cannot answer for it.

mod pass;

use std::{iter, rc::Rc};

use anyhow::Result;
use clap::ValueEnum;
use itertools::Itertools;

use self::pass::{Access, Contents, FaultLog, LINE_BYTES, Pass};
use super::{
    Benchmark, Experiment, Experiments,
    harness::{
        Injector, Live, Measured, Session,
        check::Checked,
        measure::{Batch, Measurable, Sampling, is_cache_resident, measure, time_kernels},
    },
};
use crate::{
    device::{CustomKernel, Device, Launch, Matrix, Queue, Sensors},
    error::usage,
    reference::mix,
    report::{
        Case, Record,
        case::{MemtestCase, Scope, TestedMemory},
    },
    types::{DeviceKind, Dtype, IdSet, Memory, Pattern, Regime, or_default, parse_memory},
};

const SHARE_OF_FREE: f64 = 0.9;
const QUICK_BYTES: usize = 16 << 20;
/// The words that moving inversions repeat, in turn. With their complements, they give any two bits all four values.
const BACKGROUNDS: [u64; 7] = [
    0x5555_5555_5555_5555,
    0x3333_3333_3333_3333,
    0x0f0f_0f0f_0f0f_0f0f,
    0x00ff_00ff_00ff_00ff,
    0x0000_ffff_0000_ffff,
    0x0000_0000_ffff_ffff,
    0xffff_ffff_ffff_ffff,
];

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// What to write [default: all]
    #[arg(long, value_delimiter = ',')]
    pattern: Vec<Pattern>,
    /// Bytes to test on each rank [default: 90% of its share of the free memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    bytes: Option<usize>,
    /// device for the GPU's memory, or system for the host's, which the CPU tests [default: the device's own]
    #[arg(long, value_delimiter = ',')]
    memory: Vec<Memory>,
}

/// It takes too long to be in the suite.
pub fn suite(_: &Session) -> Result<Experiments> {
    Ok(Experiments::new())
}

/// The random pattern on a little of the host's memory.
pub fn for_health(session: &Session) -> Result<Experiments> {
    let bytes = if session.settings.quick { 1 << 20 } else { 256 << 20 };
    Options { pattern: vec![Pattern::Random], bytes: Some(bytes), memory: vec![Memory::System] }
        .experiments(session)
}

impl Benchmark for Options {
    fn experiments(&self, session: &Session) -> Result<Experiments> {
        let given = match self.bytes {
            None => session.settings.quick.then_some(QUICK_BYTES),
            Some(bytes) if bytes >= LINE_BYTES => Some(bytes - bytes % LINE_BYTES),
            Some(_) => usage!("memtest needs --bytes of at least {LINE_BYTES}"),
        };
        let own = if session.on_gpu() { Memory::Device } else { Memory::System };
        let test = |memory: Memory| {
            let device = match memory {
                Memory::Device if session.on_gpu() => DeviceKind::Cuda,
                Memory::Device => {
                    usage!("--memory device needs a GPU, and this run has none: pass --memory system")
                }
                Memory::System => DeviceKind::Cpu,
                other => usage!("memtest cannot test {other} memory: pass --memory device or system"),
            };
            let own_bytes = given.map_or_else(|| session.free_memory(device).map(most_of), Ok)?;
            Ok(Box::new(MemoryTest {
                device,
                memory,
                patterns: or_default(&self.pattern, Pattern::value_variants()),
                own_bytes,
                least_bytes: -session.world.all.max(-(own_bytes as f64)) as usize,
            }) as _)
        };
        or_default(&self.memory, &[own]).into_iter().map(test).collect()
    }
}

/// The share of `free` to test, rounded up by under 1%, so that devices of one model get the same size and case name.
fn most_of(free: usize) -> usize {
    let grain = (free / 256).next_power_of_two().max(LINE_BYTES);
    ((SHARE_OF_FREE * free as f64) as usize).max(1).next_multiple_of(grain)
}

/// The patterns on one allocation.
struct MemoryTest {
    device: DeviceKind,
    memory: Memory,
    patterns: Vec<Pattern>,
    own_bytes: usize,
    least_bytes: usize,
}

impl MemoryTest {
    fn record(&self, pattern: Pattern) -> Record {
        let case = MemtestCase { pattern, memory: self.memory, bytes: self.least_bytes };
        Record::planned(Case::Memtest(case), Scope::on(self.device))
    }

    fn sampling(&self, session: &Session) -> Sampling {
        let settings = &session.settings;
        let usual = if settings.quick { 2 } else { BACKGROUNDS.len() };
        Sampling {
            warmup: settings.warmup.unwrap_or(0),
            batch: Batch::Seconds(0.005),
            rest: 0.0,
            samples: settings.iterations.or(settings.duration.is_none().then_some(usual)),
            ..session.sampling(Regime::Burst)
        }
    }

    fn test(&self, session: &Session, memory: &Matrix, pattern: Pattern) -> Result<Option<Record>> {
        let all = &session.world.all;
        let device = session.processor(self.device);
        let mut tester = Tester {
            device,
            memory: memory.clone(),
            log: all.agree_to_run(FaultLog::allocate(device))?,
            pattern,
            seed: session.settings.seed,
            injector: session.injector(),
            rank: all.rank(),
            live: Live::new(self.record(pattern), all.rank()),
            time_scale: self.least_bytes as f64 / self.own_bytes as f64,
            operations: 0,
            samples: None,
        };
        let timing = measure(Some(all), &mut [&mut tester], &self.sampling(session))?.remove(0);
        let own = tester.tested()?;
        let tested = all.gather(&own);
        let measured = Measured::alone(timing, checked(&own), is_cache_resident(device, self.own_bytes));
        let collected = session.collect(self.record(pattern), Some(measured)).zip(tested);
        Ok(collected.map(|(collected, memtest)| Record {
            reason: memtest.iter().find_map(reason),
            memtest,
            ..collected.record
        }))
    }
}

fn checked(tested: &TestedMemory) -> Checked {
    Checked::new(tested.wrong_words as f64, 0.0, "the memory".to_owned())
}

fn reason(tested: &TestedMemory) -> Option<String> {
    let fault = tested.faults.first()?;
    let bits: IdSet = fault.bits.iter().map(|&bit| bit as usize).collect();
    Some(format!(
        "{} wrong word(s), first at address {} with bit(s) {bits}: wrote {}, read {}",
        tested.wrong_words, fault.address, fault.expected, fault.found
    ))
}

impl Experiment for MemoryTest {
    fn planned(&self) -> Vec<Record> {
        self.patterns.iter().map(|&pattern| self.record(pattern)).collect()
    }

    fn bytes(&self) -> usize {
        self.own_bytes
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let words = self.own_bytes / size_of::<u64>();
        let memory = session.world.all.agree_to_run(Matrix::new(
            session.processor(self.device),
            [1, words],
            Dtype::Fp64,
        ))?;
        self.patterns.iter().map(|&pattern| self.test(session, &memory, pattern)).flatten_ok().collect()
    }
}

/// One pattern's operations. The log keeps the faults of the warm-up too.
struct Tester<'a> {
    device: &'a dyn Device,
    memory: Matrix,
    log: Matrix,
    pattern: Pattern,
    seed: u64,
    injector: Injector,
    rank: usize,
    live: Live,
    /// Turns the time for this rank's memory into that for the case's size.
    time_scale: f64,
    operations: usize,
    /// The samples so far, once the warm-up has ended.
    samples: Option<usize>,
}

/// One operation's passes.
struct Operation {
    write: Rc<dyn Launch>,
    verifying: Vec<Rc<dyn Launch>>,
}

impl Tester<'_> {
    /// What the log holds so far.
    fn tested(&self) -> Result<TestedMemory> {
        let log = FaultLog::read(self.device, &self.log)?;
        let bytes = self.memory.cols() * size_of::<u64>();
        Ok(TestedMemory {
            rank: self.rank,
            bytes,
            wrong_words: log.wrong_words,
            faults: log.faults(&self.memory),
        })
    }

    /// Each operation has its own background or seed.
    fn operation(&self, index: usize) -> Result<Operation> {
        let seed = match self.pattern {
            Pattern::Inversions => BACKGROUNDS[index % BACKGROUNDS.len()],
            _ => mix(self.seed, index as u64),
        };
        let pass = |access: Access, earlier_inversions: usize| {
            let is_inverted = earlier_inversions % 2 == 1;
            let contents = Contents { pattern: self.pattern, seed, is_inverted };
            // The second inversion runs backwards.
            let is_descending = access == Access::Invert && is_inverted;
            Pass { memory: self.memory.clone(), log: self.log.clone(), access, contents, is_descending }
                .prepare(self.device)
        };
        let inversions = self.pattern.inversions();
        let verifying = (0..inversions).map(|earlier| pass(Access::Invert, earlier));
        Ok(Operation {
            write: pass(Access::Write, 0)?,
            verifying: verifying.chain(iter::once(pass(Access::Verify, inversions))).try_collect()?,
        })
    }

    /// The write of the operation in the middle of a sample, with whatever `--inject` does to it.
    fn write_with_faults(&self, write: &dyn Launch, sample: usize) -> Result<()> {
        let Self { device, memory, injector, .. } = self;
        if !injector.loses_writes() {
            write.run(Queue::MAIN)?;
        }
        if injector.flips_bit_in(sample) {
            injector.flip_bit(*device, memory)?;
        }
        injector.damage_input(*device, memory)?;
        injector.damage_result(*device, memory)?;
        injector.damage_sample(*device, memory, sample)
    }
}

impl Measurable for Tester<'_> {
    fn run(&mut self, count: usize) -> Result<f64> {
        let operations: Vec<Operation> =
            (self.operations..self.operations + count).map(|index| self.operation(index)).try_collect()?;
        let seconds = time_kernels(self.device, &self.injector, || {
            for (index, Operation { write, verifying }) in operations.iter().enumerate() {
                match self.samples.filter(|_| index == count / 2) {
                    Some(sample) => self.write_with_faults(&**write, sample)?,
                    None => write.run(Queue::MAIN)?,
                }
                verifying.iter().try_for_each(|pass| pass.run(Queue::MAIN))?;
            }
            Ok(())
        })?;
        self.operations += count;
        self.samples = self.samples.map(|samples| samples + 1);
        let each = self.time_scale * seconds / count as f64;
        let tested = self.tested()?;
        self.live.sampled(each, &checked(&tested), reason(&tested));
        Ok(each)
    }

    fn reset_outputs(&mut self) -> Result<()> {
        self.samples = Some(0);
        Ok(())
    }

    fn sensors(&self) -> Option<&dyn Sensors> {
        self.device.sensors()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_least_90_percent_of_the_free_memory_is_tested_and_some_is_left() {
        for free in [1 << 20, 5_000_000_000, 84_500_000_001, 149_000_000_000, 1 << 40] {
            let share = most_of(free) as f64 / free as f64;
            assert!(
                (0.9..0.91).contains(&share) && most_of(free).is_multiple_of(LINE_BYTES),
                "{free}: {share}"
            );
        }
    }

    #[test]
    fn the_backgrounds_make_any_two_bits_both_equal_and_different() {
        for [low, high] in (0..64).array_combinations() {
            let differences = BACKGROUNDS.map(|word| (word >> low ^ word >> high) & 1);
            assert!(differences.contains(&0) && differences.contains(&1), "bits {low} and {high}");
        }
    }
}
