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
mod memtest;
mod p2p;
pub mod roofline;
mod scale;
mod stream;
mod tp;

use anyhow::Result;
use clap::Subcommand;
use itertools::Itertools;

use self::harness::Session;
use crate::{
    flags::{Measuring, Mpi, Purpose, also_prints},
    render::Format,
    report::{BenchmarkName, Record},
};

/// Cases that are set up and measured together, such as several kernels on one GEMM.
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

/// The short tests of `tpbench health`. They are cases of the other benchmarks, so a site's `--expected` covers them.
///
/// On GPUs the copies come last, since the state of the PCIe links is best read right after them.
pub fn for_health(session: &Session) -> Result<Experiments> {
    let last = if session.on_gpu() { copy::for_health(session) } else { memtest::for_health(session) };
    [gemm::for_health(session), stream::for_health(session), last].into_iter().flatten_ok().collect()
}

/// Makes each line a command and a part of the suite. Its module has `Options` and `suite`. The line also has its
/// heading in the help, any formats of its own, whether it takes `--cuda-aware`, and an example.
macro_rules! benchmarks {
    ($(
        $(#[$about:meta])+
        $name:ident: $module:ident, $purpose:ident, $(prints $($format:ident)|+,)? $(takes $mpi:ident,)? $example:literal;
    )+) => {
        /// A benchmark as a command.
        #[derive(Clone, Debug, Subcommand)]
        pub enum Command {
            $(
                $(#[$about])+
                #[command(
                    display_order = Purpose::$purpose as usize,
                    after_help = concat!("Example:\n  srun -n4 tpbench ", $example),
                    mut_arg("format", also_prints(&[$($(Format::$format),+)?]))
                )]
                $name {
                    #[command(flatten)]
                    options: $module::Options,
                    #[command(flatten)]
                    measuring: Measuring,
                    $(#[command(flatten)] $mpi: Mpi,)?
                },
            )+
        }

        impl Command {
            pub fn name(&self) -> BenchmarkName {
                match self {
                    $(Self::$name { .. } => BenchmarkName::$name,)+
                }
            }

            pub fn measuring(&self) -> &Measuring {
                let ($(Self::$name { measuring, .. })|+) = self;
                measuring
            }

            pub fn mpi(&self) -> Mpi {
                match self {
                    $($(Self::$name { $mpi, .. } => *$mpi,)?)+
                    _ => Mpi::default(),
                }
            }

            pub fn experiments(&self, session: &Session) -> Result<Experiments> {
                match self {
                    $(Self::$name { options, .. } => options.experiments(session),)+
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
    /// GEMMs on each rank's device, beside cuBLAS or a BLAS
    Gemm: gemm, Study, "gemm --shape 16x14336x4096 --kernel best,cublas --dtype bf16";
    /// Causal attention with grouped KV heads, forward and backward
    Attention: attention, Study, "attention --tokens 8192 --seq-len 2048,8192 --heads 32 --kv-heads 8 --kernel mma,best";
    /// STREAM-style memory bandwidth: copy, scale, add, triad and dot
    Stream: stream, Study, prints Babelstream, "stream --memory all";
    /// Copies between host and GPU and between GPUs, by copy engine and by kernel
    Copy: copy, Study, "copy --test h2d,d2d --company together";
    /// OSU-style bandwidth and latency between pairs of ranks, over MPI or NCCL
    P2p: p2p, Study, prints Osu, takes mpi, "p2p --test bw --bytes 4M --buffers dd --pairs all";
    /// Collectives over MPI and NCCL side by side, with algorithm and bus bandwidth
    Collective: collective, Study, prints Osu | NcclTests, takes mpi,
        "collective --op all-reduce --bytes 8:1G --format nccl-tests";
    /// A tensor-parallel layer, forward and backward
    Tp: tp, Layout, prints Perfetto, "tp --model llama3-70b --sequence-parallel --overlap none,best";
    /// The layer on groups of growing width: strong and weak scaling
    Scale: scale, Layout, prints Perfetto, "scale --model llama3-70b --mode strong --ranks 1,2,4";
    /// The GPU and the CPU under load at once, checked throughout
    Burn: burn, Verdict, prints NodeBurn, "burn --gpu gemm --cpu stream --duration 10m";
    /// Patterns written to the device's free memory and verified
    Memtest: memtest, Verdict, "memtest --memory device,system --duration 1m";
}
