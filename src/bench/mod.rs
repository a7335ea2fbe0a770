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

/// Makes each line a command and a part of the suite. Its module has `Options` and `suite`.
macro_rules! benchmarks {
    ($($(#[$about:meta])+ $name:ident: $module:ident, $example:literal;)+) => {
        /// A benchmark as a command.
        #[derive(Debug, Subcommand)]
        pub enum Command {
            $(
                $(#[$about])+
                #[command(after_help = concat!("Example:\n  srun -n4 tpbench ", $example))]
                $name($module::Options),
            )+
        }

        impl Command {
            pub fn name(&self) -> BenchmarkName {
                match self {
                    $(Self::$name(_) => BenchmarkName::$name,)+
                }
            }

            pub fn cases(&self, session: &Session) -> Result<Cases> {
                match self {
                    $(Self::$name(options) => options.cases(session),)+
                }
            }
        }

        /// A benchmark's cases in the suite.
        pub fn suite(name: BenchmarkName, session: &Session) -> Result<Cases> {
            match name {
                $(BenchmarkName::$name => $module::suite(session),)+
                BenchmarkName::Roofline => Ok(Cases::new()),
            }
        }
    };
}

benchmarks! {
    /// Matrix products on each rank's device, beside cuBLAS
    Gemm: gemm, "gemm --shape 16x14336x4096 --kernel best,cublas --dtype bf16";
    /// STREAM-style memory bandwidth: copy, scale, add, triad and dot
    Stream: stream, "stream --memory all";
    /// Copies between host and GPU and between GPUs, by copy engine and by kernel
    Copy: copy, "copy --test h2d,d2d --company together";
    /// OSU-style bandwidth and latency between pairs of ranks, over MPI or NCCL
    P2p: p2p, "p2p --test bw --bytes 4M --buffers dd --pairs all";
    /// Collectives over MPI and NCCL side by side, with algorithm and bus bandwidth
    Collective: collective, "collective --op all-reduce --bytes 8:1G --format nccl-tests";
    /// A tensor-parallel layer, forward and backward
    Tp: tp, "tp --model llama3-70b --sequence-parallel --overlap none,best";
    /// The layer on groups of growing width: strong and weak scaling
    Scale: scale, "scale --model llama3-70b --mode strong --ranks 1,2,4";
    /// The GPU and the CPU under load at once, checked throughout
    Burn: burn, "burn --gpu gemm --cpu stream --duration 10m";
}

/// A list flag's values without repeats, or `default` if it was not given.
fn or_default<T: Clone + Eq + std::hash::Hash>(given: &[T], default: &[T]) -> Vec<T> {
    itertools::Itertools::unique(if given.is_empty() { default } else { given }.iter().cloned()).collect()
}
