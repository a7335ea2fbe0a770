//! From flags to an exit status. Only this module prints to standard output.
//!
//! Each command is a file with its flags as `Options` and a function `run`, and a line in `commands!` below. The
//! benchmarks are listed in `bench`, and the groups of flags that commands share are in `flags`. `parse` reads the
//! command line, and `help` lays out its help.
//!
//! `output` saves and prints a report. `folder` loads reports, and `machine` has what `predict` and `plan` share.
//! `measure` turns flags into a job for the runner. A build without the feature `run` has `unavailable` in its place.

mod compare;
mod completions;
#[cfg(feature = "run")]
mod doctor;
#[cfg(feature = "run")]
mod exec;
mod folder;
#[cfg(feature = "run")]
mod health;
mod help;
mod machine;
#[cfg_attr(not(feature = "run"), path = "unavailable.rs")]
mod measure;
mod output;
mod parse;
mod plan;
mod predict;
mod report;
mod roofline;
mod schema;
#[cfg(feature = "run")]
mod suite;
#[cfg(feature = "run")]
mod topo;
mod trace;

use std::{
    env,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result};

#[cfg(all(test, feature = "run"))]
pub use self::suite::job_of;
use crate::{
    error::{Exit, say},
    files::allow_closed_pipe,
    flags::Purpose,
    types::printable,
};

/// Makes each line a command: its name, its module, its heading in the help, and the feature that it needs.
macro_rules! commands {
    ($($name:ident: $module:ident, $purpose:ident $(, needs $feature:literal)?;)+) => {
        /// GEMM, memory, network and tensor-parallel benchmarks for GPU clusters, with every number checked
        #[derive(Debug, clap::Parser)]
        #[command(name = "tpbench", version, max_term_width = 110)]
        enum Command {
            $(
                $(#[cfg(feature = $feature)])?
                #[command(display_order = Purpose::$purpose as usize)]
                $name(Box<$module::Options>),
            )+
            #[cfg(feature = "run")]
            #[command(flatten)]
            Benchmark(Box<crate::bench::Command>),
        }

        impl Command {
            fn run(self) -> Result<Exit> {
                match self {
                    $(
                        $(#[cfg(feature = $feature)])?
                        Self::$name(options) => $module::run(&options),
                    )+
                    #[cfg(feature = "run")]
                    Self::Benchmark(command) => measure::benchmark(&command),
                }
            }
        }
    };
}

commands! {
    Run: suite, Verdict, needs "run";
    Health: health, Verdict, needs "run";
    Report: report, Verdict;
    Compare: compare, Verdict;
    Predict: predict, Layout;
    Plan: plan, Layout;
    Trace: trace, Study;
    Roofline: roofline, Study;
    Doctor: doctor, SetUp, needs "run";
    Topo: topo, SetUp, needs "run";
    Exec: exec, SetUp, needs "run";
    Schema: schema, SetUp;
    Completions: completions, SetUp;
}

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    #[cfg(feature = "run")]
    measure::catch_panics();
    let outcome = parse::command(env::args_os().collect()).map_or_else(measure::refuse, Command::run);
    let exit = outcome.unwrap_or_else(|error| {
        say(format!("tpbench: {error:#}"));
        Exit::of(&error)
    });
    ExitCode::from(exit as u8)
}

/// Writes to standard output. A reader that has gone away, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    let mut output = io::stdout().lock();
    let written = output.write_all(printable(text).as_bytes()).and_then(|()| output.flush());
    allow_closed_pipe(written).context("cannot write to standard output")
}
