//! The benchmarks, and the harness that they share.
//!
//! Each benchmark is a module with `Options`, which are its flags, and a `suite` function. Both turn into a list of
//! [`Experiment`]s, which the runner executes one after another on all ranks. An experiment sets up its buffers, uses
//! the [`harness`] to time and check them, and returns records. `benchmarks!` below makes each module a command.

mod attention;
mod burn;
mod collective;
mod copy;
mod gemm;
pub mod harness;
pub mod health;
mod memtest;
mod p2p;
pub mod roofline;
mod scale;
mod stream;
mod tp;

use anyhow::Result;
use clap::Subcommand;

use self::harness::Session;
use crate::report::{BenchmarkName, Record};

/// Experiments that are set up and measured together, such as several kernels on one GEMM.
pub trait Experiment {
    /// The records, without results.
    fn planned(&self) -> Vec<Record>;

    /// The bytes of its device's memory that one rank needs at least.
    fn bytes(&self) -> usize;

    /// A record that stands for the work done. An experiment with the same one as an earlier experiment reuses that
    /// result instead of running.
    fn work_identity(&self) -> Option<Record> {
        None
    }

    /// This experiment on only these pairs of ranks, if it measures links and can choose them.
    fn between(&self, _session: &Session, _pairs: &[[usize; 2]]) -> Option<Box<dyn Experiment>> {
        None
    }

    /// Runs on all ranks, and returns the records on rank 0. The error `Skipped` skips them all.
    fn run(&self, session: &Session) -> Result<Vec<Record>>;
}

/// Why a job of one rank measures no link.
const NEEDS_TWO_RANKS: &str = "needs two ranks: use srun -n2 or mpirun -n 2";

pub type Experiments = Vec<Box<dyn Experiment>>;

/// A benchmark's flags.
trait Benchmark {
    fn experiments(&self, session: &Session) -> Result<Experiments>;
}

/// Makes each line a command and a part of the suite. Its module has `Options` and `suite`.
macro_rules! benchmarks {
    ($($(#[$about:meta])+ $name:ident: $module:ident, $example:literal;)+) => {
        /// A benchmark as a command.
        #[derive(Clone, Debug, Subcommand)]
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

            pub fn experiments(&self, session: &Session) -> Result<Experiments> {
                match self {
                    $(Self::$name(options) => options.experiments(session),)+
                }
            }
        }

        /// A benchmark's cases in the suite.
        pub fn suite(name: BenchmarkName, session: &Session) -> Result<Experiments> {
            match name {
                $(BenchmarkName::$name => $module::suite(session),)+
                BenchmarkName::Roofline => Ok(Experiments::new()),
            }
        }
    };
}

benchmarks! {
    /// GEMMs on each rank's device, beside cuBLAS
    Gemm: gemm, "gemm --shape 16x14336x4096 --kernel best,cublas --dtype bf16";
    /// Causal attention with grouped KV heads, forward and backward
    Attention: attention, "attention --tokens 8192 --seq-len 2048,8192 --heads 32 --kv-heads 8 --kernel mma,best";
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
    /// Patterns written to the device's free memory and verified
    Memtest: memtest, "memtest --memory device,system --duration 1m";
}
