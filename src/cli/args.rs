//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use super::shared::Shared;
use crate::report::BenchmarkName;

const EXAMPLES: &str = "\
Examples:
  srun -n4 tpbench                              the suite, one rank per GPU
  mpirun -n 2 --bind-to none tpbench --quick    a short run
  tpbench gemm --size 4096 --layout nt,nn,tn    one benchmark
  tpbench run --help                            a command's flags

Exit status: 0 fine, 1 a wrong result, a regression, a failed health check or, with --strict,
a warning, 2 bad usage or input, 3 a broken launch or nothing could run, 4 a timeout.";

/// GEMM, memory, network and tensor-parallel benchmarks for GPU clusters, with every number checked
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
    #[command(after_help = "Example:\n  srun -n4 tpbench --skip scale --strict")]
    Run(Suite),
    #[cfg(feature = "run")]
    #[command(flatten)]
    Benchmark(Box<crate::bench::Command>),
    /// Checks this node in under 10 s, with no launcher, and prints one line
    #[command(after_help = "Example:\n  tpbench health --expect-gpus 4 --expect-nics 4")]
    #[cfg(feature = "run")]
    Health(crate::runner::health::Options),
    /// The roofline of a device, or of any profile from Nsight Compute
    Roofline(super::roofline::Options),
    /// Where each rank is bound: its GPU, cores and memory
    #[command(
        after_help = "Examples:\n  srun -n4 tpbench topo\n  tpbench topo --topology node.xml --ranks 4"
    )]
    Topo(Topo),
    /// Merges saved reports, judges them again and prints them
    #[command(after_help = "Example:\n  tpbench report results/*.json --format hostlist")]
    Report {
        /// Reports, or folders of them
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// What changed between two saved reports, or over many
    #[command(after_help = "Example:\n  tpbench compare before.json after.json --tolerance 3%")]
    Compare {
        /// Two reports or folders to compare. More of them, or one folder of runs, give a history
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// How a layer would scale, simulated on the rates in a saved report
    Predict(Box<super::predict::Options>),
    /// The layout to train a model with, ranked on the rates in a saved report
    Plan(Box<super::plan::Options>),
    /// Prints the report's JSON Schema
    #[command(after_help = "Example:\n  tpbench schema > report.schema.json")]
    Schema,
    /// Checks the libraries, GPUs and binding, and says how to fix what is missing
    Doctor,
    /// Pins like tpbench, selects the rank's GPU, then becomes another program
    #[command(
        after_help = "Example:\n  srun -n4 tpbench exec --export-nic 'UCX_NET_DEVICES={}:1' -- ./solver input.toml"
    )]
    #[cfg(feature = "run")]
    Exec(crate::runner::exec::Options),
    /// Prints completions for a shell
    #[command(
        after_help = "Example:\n  tpbench completions bash > ~/.local/share/bash-completion/completions/tpbench"
    )]
    Completions { shell: clap_complete::Shell },
    /// A command that only the measuring half declares, or a mistyped one.
    #[cfg(not(feature = "run"))]
    #[command(external_subcommand)]
    Other(Vec<String>),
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
    /// Ranks to plan for [default: one per GPU, or one per NUMA node]
    #[arg(long, value_name = "N", requires = "topology", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub ranks: Option<u16>,
}
