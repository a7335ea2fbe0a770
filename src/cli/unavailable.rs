//! What a build without the feature `run` answers to the commands that measure.

use anyhow::Result;

use super::args::{Cli, Command};
use crate::{
    error::{Exit, usage},
    report::BenchmarkName,
};

/// There are no other ranks to stop, so a panic needs no handling.
pub fn catch_panics() {}

pub fn is_first_rank() -> bool {
    true
}

pub fn refuse(error: clap::Error) -> Result<Exit> {
    error.exit()
}

pub fn run(cli: &Cli) -> Result<Exit> {
    if let Some(Command::Other(words)) = &cli.command
        && !["exec", "health"].contains(&words[0].as_str())
        && !BenchmarkName::ALL.iter().any(|name| name.to_string() == words[0])
    {
        usage!("there is no command '{}': `tpbench --help` lists them", words[0]);
    }
    usage!(
        "this command needs a build with the feature `run`, and this one only reads files (report, compare, predict, \
         schema and roofline --ncu): build tpbench again without --no-default-features, on a machine with MPI and hwloc"
    )
}
