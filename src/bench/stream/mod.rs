//! STREAM-style memory bandwidth. Every element differs, and each kernel is checked on its own.

mod arrays;
mod buffers;

use std::str::FromStr;

use anyhow::Result;
pub use buffers::{Buffers, Stores};
use clap::ValueEnum;
use itertools::{Itertools, iproduct};

use self::arrays::Arrays;
use super::{Benchmark, Experiments, harness::Session};
use crate::{
    device::pages,
    error::usage,
    types::{Concurrency, DeviceKind, Dtype, Memory, Sizes, StreamTest, or_default},
};

/// Assumed where the system does not say.
const TYPICAL_CACHE_BYTES: usize = 64 << 20;

/// One memory, or all of them.
#[derive(Clone, Copy, Debug)]
struct MemoryChoice(Option<Memory>);

impl FromStr for MemoryChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (text != "all").then(|| text.parse()).transpose().map(Self)
    }
}

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Kernels to run [default: all; triad with --memory all]
    #[arg(long, value_delimiter = ',')]
    test: Vec<StreamTest>,
    /// Bytes of each array [default: four times the last-level cache, and at least 2G in a GPU's memory]
    #[arg(long, value_name = "SIZES")]
    bytes: Option<Sizes>,
    /// fp32 or fp64 [default: fp64]
    #[arg(long, value_delimiter = ',', hide_possible_values = true)]
    dtype: Vec<Dtype>,
    /// Where the arrays lie: device, pinned, system, system-gpu, managed, numa:N, or all for the locality
    /// matrix [default: the processor's own]
    #[arg(long, value_delimiter = ',')]
    memory: Vec<MemoryChoice>,
    /// What runs the kernels [default: the rank's device; both with --memory all]
    #[arg(long, value_delimiter = ',')]
    processor: Vec<DeviceKind>,
    /// Threads of the CPU's kernels [default: one per core]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    threads: Option<Sizes>,
}

/// The bytes of an array that the processor's caches cannot help with. All ranks must call it.
pub fn default_bytes(session: &Session, processor: DeviceKind, memory: Memory) -> usize {
    let device = session.processor(processor);
    let past_cache =
        session.world.all.max(4.0 * device.info().cache_bytes.unwrap_or(TYPICAL_CACHE_BYTES) as f64) as usize;
    match (memory, session.settings.quick) {
        (Memory::Device, false) => past_cache.max(2 << 30),
        (Memory::Device, true) | (_, false) => past_cache,
        _ => 8 << 20,
    }
}

impl Options {
    fn memories(&self, session: &Session, processor: DeviceKind) -> Vec<Memory> {
        let all = || {
            let usable = |memory: &Memory| match memory {
                Memory::System => true,
                Memory::Device => processor == DeviceKind::Cuda,
                _ => session.on_gpu(),
            };
            let nodes: Vec<u16> =
                session.world.all.broadcast(Some(pages::nodes().iter().map(|&node| node as u16).collect()));
            Memory::KINDS.into_iter().filter(usable).chain(nodes.into_iter().map(Memory::Numa)).collect()
        };
        let given = self.memory.iter().flat_map(|choice| choice.0.map_or_else(all, |memory| vec![memory]));
        or_default(
            &given.collect_vec(),
            &[if processor == DeviceKind::Cuda { Memory::Device } else { Memory::System }],
        )
    }
}

impl Benchmark for Options {
    fn experiments(&self, session: &Session) -> Result<Experiments> {
        let matrix = self.memory.iter().any(|choice| choice.0.is_none());
        let usual = if self.threads.is_some() { DeviceKind::Cpu } else { session.kind() };
        let processors =
            or_default(&self.processor, &if matrix { vec![usual, DeviceKind::Cpu] } else { vec![usual] });
        let tests =
            or_default(&self.test, if matrix { &[StreamTest::Triad] } else { StreamTest::value_variants() });
        let mut cases = Vec::new();
        for (processor, dtype) in iproduct!(processors, or_default(&self.dtype, &[Dtype::Fp64])) {
            if !matches!(dtype, Dtype::Fp32 | Dtype::Fp64) {
                usage!("stream has no {dtype} form: pass --dtype fp32 or fp64");
            }
            let threads = match &self.threads {
                Some(counts) if processor == DeviceKind::Cpu => counts.0.iter().copied().map(Some).collect(),
                _ => vec![None],
            };
            for (memory, threads) in iproduct!(self.memories(session, processor), threads) {
                let default = || Sizes(vec![default_bytes(session, processor, memory)]);
                for bytes in self.bytes.clone().unwrap_or_else(default).0 {
                    if bytes < dtype.bytes() {
                        usage!(
                            "{bytes} bytes hold no {dtype} element: pass at least --bytes {}",
                            dtype.bytes()
                        );
                    }
                    let alone = matrix || matches!(memory, Memory::Numa(_));
                    cases.push(Arrays {
                        processor,
                        memory,
                        threads,
                        concurrency: if alone { Concurrency::Alone } else { Concurrency::Together },
                        tests: tests.clone(),
                        dtype,
                        elements: bytes / dtype.bytes(),
                    });
                }
            }
        }
        Ok(cases.into_iter().unique().map(|case| Box::new(case) as _).collect())
    }
}

/// Every kernel on the device, and in a GPU job also triad on the CPU.
pub fn suite(session: &Session) -> Result<Experiments> {
    let mut cases = Options::default().experiments(session)?;
    if session.on_gpu() {
        let on_cpu =
            Options { test: vec![StreamTest::Triad], processor: vec![DeviceKind::Cpu], ..Options::default() };
        cases.extend(on_cpu.experiments(session)?);
    }
    Ok(cases)
}

/// Triad on the device.
pub fn for_health(session: &Session) -> Result<Experiments> {
    Options { test: vec![StreamTest::Triad], ..Options::default() }.experiments(session)
}
