//! `tpbench run`, which is also what `tpbench` does with no command.

use anyhow::Result;
use clap::ValueEnum;

use super::measure;
use crate::{
    error::{Exit, usage},
    flags::{Measuring, Mpi},
    report::BenchmarkName,
    runner::{Job, Task},
};

/// The suite: every benchmark in short form. This is the default
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  srun -n4 tpbench --skip scale --strict")]
pub struct Options {
    /// Run only these benchmarks of the suite
    #[arg(long, value_name = "BENCHMARKS", value_delimiter = ',')]
    only: Vec<BenchmarkName>,
    /// Leave these benchmarks out of the suite
    #[arg(long, value_name = "BENCHMARKS", value_delimiter = ',')]
    skip: Vec<BenchmarkName>,
    #[command(flatten)]
    measuring: Measuring,
    #[command(flatten)]
    mpi: Mpi,
}

pub fn run(options: &Options) -> Result<Exit> {
    measure::run(job(options), &options.measuring.output, |_, _| Ok(()))
}

fn job(Options { only, skip, measuring, mpi }: &Options) -> Result<Job> {
    let mut benchmarks = BenchmarkName::value_variants().to_vec();
    benchmarks.retain(|name| (only.is_empty() || only.contains(name)) && !skip.contains(name));
    if benchmarks.is_empty() {
        usage!("--only and --skip leave no benchmark to run: take one out of --skip");
    }
    measuring.job(Task::Suite(benchmarks), *mpi)
}

/// The job that a command line of the suite asks for.
#[cfg(test)]
pub fn job_of(command_line: &str) -> Job {
    match super::parse::command(command_line.split(' ').map(Into::into).collect()) {
        Ok(super::Command::Run(options)) => job(&options).unwrap(),
        other => panic!("{other:?}"),
    }
}
