//! The command line.

use std::path::PathBuf;

use clap::{ArgAction, Args, Parser, Subcommand, builder::BoolishValueParser};

use crate::{
    bench::{self, Settings},
    check::Drill,
    render::Format,
    terms::{BenchmarkName, parse_count, parse_seconds, words},
};

const EXAMPLES: &str = "\
Examples:
  srun -n4 tpbench                                 the suite, one rank a GPU
  mpirun -n 2 --bind-to none tpbench --quick       a short run
  tpbench gemm --size 4096 --layout nt,nn,tn       one benchmark
  tpbench topo --topology node.xml --ranks 4       placement on another machine

Exit status: 0 fine, 1 a wrong result, 2 bad usage or input, 3 a broken launch or nothing could run,
4 a timeout.";

/// GEMM, memory, network and tensor-parallel benchmarks for GPU supercomputers, with every number checked.
#[derive(Debug, Parser)]
#[command(version, after_help = EXAMPLES, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub suite: Suite,
    #[command(flatten)]
    pub shared: Shared,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// The suite: every benchmark in short form. This is the default
    Run(Suite),
    #[command(flatten)]
    Benchmark(Box<bench::Command>),
    /// Measured roofs with kernels under them, or a profile from Nsight Compute under any roofs
    Roofline(super::roofline::Options),
    /// Where each rank sits: its GPU, cores and memory
    Topo(Topo),
    /// What is found and what is missing, with a fix for each lack
    Doctor,
    /// Pins like tpbench, selects the rank's GPU, then becomes another program
    #[command(
        after_help = "Example:\n  srun -n4 tpbench exec --export-nic 'UCX_NET_DEVICES={}:1' -- ./solver input.toml"
    )]
    Exec(super::exec::Options),
    /// Prints completions for a shell
    #[command(
        after_help = "Example:\n  tpbench completions bash > ~/.local/share/bash-completion/completions/tpbench"
    )]
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Default, PartialEq, Args)]
pub struct Suite {
    /// Run only these benchmarks of the suite
    #[arg(long, value_name = "BENCHMARKS", value_delimiter = ',')]
    pub only: Vec<BenchmarkName>,
    /// Leave these benchmarks out of the suite
    #[arg(long, value_name = "BENCHMARKS", value_delimiter = ',')]
    pub skip: Vec<BenchmarkName>,
}

#[derive(Debug, Args)]
pub struct Topo {
    /// Plan for the machine in this hwloc file, from `lstopo FILE.xml`, without MPI or CUDA
    #[arg(long, value_name = "FILE.xml")]
    pub topology: Option<PathBuf>,
    /// Ranks to plan for [default: one a GPU, or one a NUMA node]
    #[arg(long, value_name = "N", requires = "topology", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub ranks: Option<u16>,
}

words! {
    /// What to run on.
    DeviceChoice {
        /// CUDA, or the CPU on a machine with no NVIDIA driver
        Auto = "auto",
        Cuda = "cuda",
        Cpu = "cpu",
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Shared options")]
pub struct Shared {
    /// What to run on
    #[arg(long, global = true, default_value_t = DeviceChoice::Auto)]
    pub device: DeviceChoice,
    /// Small sizes and few samples
    #[arg(long, global = true)]
    pub quick: bool,
    /// Where to save the report [default: a new file under results/]
    #[arg(long, global = true, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// What goes to standard output
    #[arg(long, global = true, default_value_t = Format::Text)]
    pub format: Format,
    /// Timed samples a case; in p2p, OSU's iterations
    #[arg(long, global = true, value_name = "N", value_parser = parse_count, conflicts_with = "duration")]
    pub iterations: Option<usize>,
    /// Untimed operations before the first sample
    #[arg(long, global = true, value_name = "N")]
    pub warmup: Option<u32>,
    /// How long to sample each case; a bare number is seconds
    #[arg(long, global = true, value_name = "TIME", value_parser = parse_seconds)]
    pub duration: Option<f64>,
    /// How long a case may take [default: 5 minutes, and more for large cases]
    #[arg(long, global = true, value_name = "TIME", value_parser = parse_seconds)]
    pub timeout: Option<f64>,
    /// The seed of all data
    #[arg(long, global = true, value_name = "N", default_value_t = 1)]
    pub seed: u64,
    /// A note to keep in the report; may be repeated
    #[arg(long, global = true, value_name = "KEY=VALUE", value_parser = parse_tag)]
    pub tag: Vec<(String, String)>,
    /// List the cases and their memory, and run none
    #[arg(long, global = true)]
    pub dry_run: bool,
    /// Let several ranks use one GPU. Results are checked, but their times mean little
    #[arg(long, global = true)]
    pub share_gpu: bool,
    /// Whether p2p and collective hand GPU buffers straight to MPI [default: ask the library]
    #[arg(long, global = true, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub cuda_aware: Option<bool>,
    /// Keep the launcher's CPU and memory binding
    #[arg(long, global = true)]
    pub no_pin: bool,
    /// Measure without the nodes on which a rank cannot start
    #[arg(long, global = true)]
    pub keep_going: bool,
    /// For a run under a profiler: no timeout, no CUDA graphs, and Nsight Compute kept off transfers
    #[arg(long, global = true)]
    pub profile: bool,
    /// Mark the timed samples as nsys's capture range, for cudaProfilerApi and for nvtx (capture@tpbench)
    #[arg(long, global = true)]
    pub capture: bool,
    /// A fire drill on one rank: corrupt, nan, swap, drop, slow, slow-link, panic, error, kill, stall or dead
    #[arg(long, global = true, value_name = "FAULT:RANK")]
    pub inject: Option<Drill>,
    /// Say more on standard error: once for tuning, twice for the compiler's output
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub verbose: u8,
}

pub fn parse_tag(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

impl Shared {
    pub fn settings(&self) -> Settings {
        let Self { quick, iterations, duration, seed, inject: drill, .. } = *self;
        Settings {
            quick,
            iterations,
            warmup: self.warmup.map(|warmup| warmup as usize),
            duration,
            seed,
            drill,
            cuda_aware: self.cuda_aware,
            method: self.format.method(),
        }
    }
}
