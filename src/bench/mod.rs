//! The benchmarks. Each file lists its cases from its flags, runs one, checks it and returns records.

mod burn;
mod collect;
mod collective;
mod copy;
mod gemm;
mod p2p;
pub mod roofline;
mod scale;
mod session;
mod stream;
mod tp;

use anyhow::Result;
use clap::Subcommand;

pub use session::{Scale, Session, Settings};
pub use tp::{LayerOptions, Venue};

use crate::{report::Record, terms::BenchmarkName};

/// Work that is set up and measured in one go, and gives one record or several.
pub trait Case {
    /// The records, without results.
    fn planned(&self) -> Vec<Record>;

    /// The bytes of its device's memory that one rank needs at least.
    fn bytes(&self) -> usize;

    /// Runs on all ranks, and returns the records on rank 0. `Skipped` stands for all of them.
    fn run(&self, session: &Session) -> Result<Vec<Record>>;
}

/// Why a job of one rank measures no link.
const NEEDS_TWO_RANKS: &str = "needs two ranks: use srun -n2 or mpirun -n 2";

pub type Cases = Vec<Box<dyn Case>>;

/// A benchmark's flags.
trait Benchmark {
    fn cases(&self, session: &Session) -> Result<Cases>;
}

/// A benchmark as a command.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Matrix products on each rank's device, beside cuBLAS
    #[command(
        after_help = "Example:\n  srun -n4 tpbench gemm --shape 16x14336x4096 --kernel best,cublas --dtype bf16"
    )]
    Gemm(gemm::Options),
    /// STREAM-style memory bandwidth: copy, scale, add, triad and dot
    #[command(after_help = "Example:\n  srun -n4 tpbench stream --memory all")]
    Stream(stream::Options),
    /// Copies between host and GPU and between GPUs, by copy engine and by kernel
    #[command(after_help = "Example:\n  srun -n4 tpbench copy --test h2d,d2d --company together")]
    Copy(copy::Options),
    /// OSU-style bandwidth and latency between pairs of ranks, over MPI or NCCL
    #[command(after_help = "Example:\n  srun -n4 tpbench p2p --test bw --bytes 4M --buffers dd --pairs all")]
    P2p(p2p::Options),
    /// Collectives over MPI and NCCL side by side, with algorithm and bus bandwidth
    #[command(
        after_help = "Example:\n  srun -n4 tpbench collective --op all-reduce --bytes 8:1G --format nccl-tests"
    )]
    Collective(collective::Options),
    /// A tensor-parallel layer, forward and backward
    #[command(
        after_help = "Example:\n  srun -n4 tpbench tp --model llama3-70b --sequence-parallel --overlap none,best"
    )]
    Tp(tp::Options),
    /// The layer on groups of growing width: strong and weak scaling
    #[command(
        after_help = "Example:\n  srun -n4 tpbench scale --model llama3-70b --mode strong --ranks 1,2,4"
    )]
    Scale(scale::Options),
    /// The GPU and the CPU under load at once, checked throughout
    #[command(after_help = "Example:\n  srun -n4 tpbench burn --gpu gemm --cpu stream --duration 10m")]
    Burn(burn::Options),
}

impl Command {
    pub fn name(&self) -> BenchmarkName {
        match self {
            Self::Gemm(_) => BenchmarkName::Gemm,
            Self::Stream(_) => BenchmarkName::Stream,
            Self::Copy(_) => BenchmarkName::Copy,
            Self::P2p(_) => BenchmarkName::P2p,
            Self::Collective(_) => BenchmarkName::Collective,
            Self::Tp(_) => BenchmarkName::Tp,
            Self::Scale(_) => BenchmarkName::Scale,
            Self::Burn(_) => BenchmarkName::Burn,
        }
    }

    pub fn cases(&self, session: &Session) -> Result<Cases> {
        let benchmark: &dyn Benchmark = match self {
            Self::Gemm(options) => options,
            Self::Stream(options) => options,
            Self::Copy(options) => options,
            Self::P2p(options) => options,
            Self::Collective(options) => options,
            Self::Tp(options) => options,
            Self::Scale(options) => options,
            Self::Burn(options) => options,
        };
        benchmark.cases(session)
    }
}

/// A benchmark's cases in the suite.
pub fn suite(name: BenchmarkName, session: &Session) -> Result<Cases> {
    match name {
        BenchmarkName::Gemm => gemm::suite(session),
        BenchmarkName::Stream => stream::suite(session),
        BenchmarkName::Copy => copy::suite(session),
        BenchmarkName::P2p => p2p::suite(session),
        BenchmarkName::Collective => collective::suite(session),
        BenchmarkName::Tp => tp::suite(session),
        BenchmarkName::Scale => scale::Options::default().cases(session),
        BenchmarkName::Burn | BenchmarkName::Roofline => Ok(Vec::new()),
    }
}

/// A list flag's values without repeats, or `default` if it was not given.
fn or_default<T: Clone + Eq + std::hash::Hash>(given: &[T], default: &[T]) -> Vec<T> {
    itertools::Itertools::unique(if given.is_empty() { default } else { given }.iter().cloned()).collect()
}
