//! From flags to an exit status. Only this module prints to standard output.
//!
//! `args` and `shared` declare the flags, `help` lays them out, and `review` checks them as a whole.
//! `saved`, `predict`, `plan` and `roofline` are the commands that only read files. They work in every build, and `output` saves and prints their reports. `measure` turns
//! the other commands into a job for the runner, and prints its results. A build without the feature `run` has
//! `unavailable` in its place, which says how to get those commands.

mod args;
mod folder;
#[cfg(feature = "run")]
mod health;
mod help;
mod machine;
#[cfg(feature = "run")]
mod measure;
mod output;
mod plan;
mod predict;
mod relevance;
mod review;
mod roofline;
mod saved;
mod shared;
#[cfg(not(feature = "run"))]
mod unavailable;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::FromArgMatches;
use itertools::Itertools;

use self::args::{Cli, Command};
#[cfg(all(test, feature = "run"))]
pub use self::measure::job_of;
#[cfg(not(feature = "run"))]
use self::unavailable as measure;
use crate::{
    error::{Exit, usage},
    files::{allow_closed_pipe, say},
    render::Format,
};

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    measure::catch_panics();
    let outcome = match parse() {
        Ok(cli) => read_only(&cli).unwrap_or_else(|| measure::run(&cli)),
        Err(error) => measure::refuse(error),
    };
    let exit = outcome.unwrap_or_else(|error| {
        say(format!("tpbench: {error:#}"));
        Exit::of(&error)
    });
    ExitCode::from(exit as u8)
}

fn parse() -> Result<Cli, clap::Error> {
    let mut program = help::program_with_help();
    let matches = program.try_get_matches_from_mut(std::env::args_os())?;
    review::limit_combinations(&program, &matches)?;
    if measure::is_first_rank() {
        review::warnings(&program, &matches).for_each(|warning| say(format!("tpbench: warning: {warning}")));
    }
    Cli::from_arg_matches(&matches)
}

/// Runs the command if it is one that measures nothing.
fn read_only(cli: &Cli) -> Option<Result<Exit>> {
    let shared = &cli.shared;
    let fitting = || require_fitting_format(cli);
    Some(match cli.command.as_ref()? {
        Command::Roofline(options) if options.reads_files() => {
            fitting().and_then(|()| roofline::read(options, shared))
        }
        Command::Report { files } => fitting().and_then(|()| saved::report(files, shared)),
        Command::Predict(options) => fitting().and_then(|()| predict::run(options, shared)),
        Command::Plan(options) => fitting().and_then(|()| plan::run(options, shared)),
        Command::Compare { files } => saved::compare(files, shared),
        Command::Schema => saved::schema(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut help::program(), "tpbench", &mut script);
            print(&String::from_utf8_lossy(&script)).map(|()| Exit::Fine)
        }
        _ => return None,
    })
}

/// Writes to standard output. A reader that has gone away, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    let mut output = io::stdout().lock();
    let written = output.write_all(text.as_bytes()).and_then(|()| output.flush());
    allow_closed_pipe(written).context("cannot write to standard output")
}

/// Whether the command builds its report from files rather than by measuring.
fn reads_files(cli: &Cli) -> bool {
    match &cli.command {
        Some(Command::Roofline(options)) => options.reads_files(),
        command => matches!(command, Some(Command::Report { .. } | Command::Predict(_) | Command::Plan(_))),
    }
}

fn require_fitting_format(cli: &Cli) -> Result<()> {
    let format = cli.shared.format;
    if let Some(file) = &cli.shared.output
        && matches!(format, Format::Html | Format::Prometheus)
        && output::format_of(file) == Some(format)
        && !reads_files(cli)
    {
        usage!(
            "a run saves its JSON report to --output: for the {format} form, write `> {}`",
            file.display()
        );
    }
    let Some(fitting) = format.benchmarks() else { return Ok(()) };
    let fits = match &cli.command {
        #[cfg(feature = "run")]
        Some(Command::Benchmark(command)) => fitting.contains(&command.name()),
        // A peer's format also decides how a run is measured, so only this one can be printed afterwards.
        Some(Command::Report { .. } | Command::Predict(_)) => format == Format::Perfetto,
        _ => false,
    };
    if !fits {
        let commands = fitting.iter().map(|name| format!("`tpbench {name}`")).join(" or ");
        usage!("--format {format} prints only {commands}: run that, or use --format text or json");
    }
    Ok(())
}
