//! The commands that need the machine: their flags as a job for the runner, and what they print.

use std::{panic, path::PathBuf, sync::Arc};

use anyhow::Result;
use clap::ValueEnum;
use itertools::Itertools;
use tracing::Level;

use super::{
    args::{Cli, Command, Suite, Topo},
    print, require_fitting_format, roofline,
    shared::Shared,
};
use crate::{
    bench::harness::{DryRun, Settings},
    cluster::world::launcher,
    error::{Exit, Usage, usage},
    profiling::profiler,
    render,
    render::Format,
    report::{BenchmarkName, Kind, Libraries, PlannedCase, Report, Store},
    runner,
    runner::{BindingOptions, Finished, Item, Job, Task},
    types::Fault,
    verdict::analyse,
};

/// Makes a panic on one rank end the whole job, with one line of message.
pub fn catch_panics() {
    panic::set_hook(Box::new(|panic| runner::abort(Exit::Broken, &panic.to_string().replace('\n', " "))));
}

/// Whether this process is the one of its job that prints.
pub fn is_first_rank() -> bool {
    launcher::rank().is_none_or(|rank| rank == 0)
}

/// Ends with clap's help or error. Under a launcher the ranks first agree, so that an error is printed once.
pub fn refuse(error: clap::Error) -> Result<Exit> {
    if !error.use_stderr() || !runner::has_other_ranks() {
        error.exit();
    }
    let message = error.to_string().trim_start_matches("error: ").trim_end().to_owned();
    runner::run(Err(Usage(message).into()), &|_| Ok(()))
}

pub fn run(cli: &Cli) -> Result<Exit> {
    let shared = &cli.shared;
    match &cli.command {
        Some(Command::Exec(options)) => runner::exec::run(options, &binding_options(shared)),
        Some(Command::Health(options)) => super::health::run(options, job(cli)?, shared),
        Some(Command::Topo(Topo { topology: Some(path), ranks })) => {
            require_fitting_format(cli)?;
            let ranks = runner::topo::plan_for(path, ranks.map(usize::from), &binding_options(shared))?;
            print_topo(Report::new(shared.begin_run(Libraries::default()), ranks), shared)
                .map(|()| Exit::Fine)
        }
        _ => runner::run(job(cli), &|finished| match finished {
            Finished::Doctor(items) => print_doctor(&items, shared.format),
            Finished::Topo(report) => print_topo(report, shared),
            Finished::DryRun(cases) => print_dry_run(&cases, shared.format),
            Finished::Measured { report, saved } => print_results(&report, saved, cli),
        }),
    }
}

fn binding_options(shared: &Shared) -> BindingOptions {
    let Shared { device, share_gpu, no_pin, keep_going, inject, .. } = *shared;
    let dead_rank = inject.filter(|inject| inject.fault == Fault::Dead).map(|inject| inject.rank);
    BindingOptions { device, share_gpu, no_pin, keep_going, dead_rank }
}

fn job(cli: &Cli) -> Result<Job> {
    if cli.command.is_some() && cli.suite != Suite::default() {
        usage!("--only and --skip choose from the suite: write them after `run`, or with no command");
    }
    require_fitting_format(cli)?;
    let shared = &cli.shared;
    let Shared { quick, iterations, duration, seed, inject, cuda_aware, profile, capture, .. } = *shared;
    let format = shared.format;
    let warmup = shared.warmup.map(|warmup| warmup as usize);
    Ok(Job {
        task: match &cli.command {
            Some(Command::Benchmark(command)) => Task::Benchmark(command.clone()),
            Some(Command::Roofline(_)) => Task::Roofline,
            Some(Command::Topo(_)) => Task::Topo,
            Some(Command::Doctor) => Task::Doctor,
            Some(Command::Health(_)) => Task::Health,
            Some(Command::Run(suite)) => suite_task(suite)?,
            _ => suite_task(&cli.suite)?,
        },
        binding: binding_options(shared),
        settings: Settings {
            quick,
            iterations,
            warmup,
            duration,
            seed,
            inject,
            cuda_aware,
            method: shared.format.method(),
            dry_run: shared.dry_run.map(|size| DryRun { size }),
        },
        profiler: profiler::Mode { profile, capture },
        timeout: shared.timeout,
        start_timeout: shared.start_timeout,
        output: shared.output.clone(),
        tags: shared.tag.iter().cloned().collect(),
        criteria: Arc::new(shared.criteria()),
        print_interrupted: Arc::new(move |report| print(&format.render(report)?)),
        log_level: match shared.verbose {
            0 => Level::INFO,
            1 => Level::DEBUG,
            _ => Level::TRACE,
        },
    })
}

/// The job that a command line asks for.
#[cfg(test)]
pub fn job_of(command_line: &str) -> Job {
    job(&clap::Parser::parse_from(command_line.split(' '))).unwrap()
}

fn suite_task(Suite { only, skip }: &Suite) -> Result<Task> {
    let is_chosen = |name: &BenchmarkName| (only.is_empty() || only.contains(name)) && !skip.contains(name);
    let benchmarks = BenchmarkName::value_variants().iter().copied().filter(is_chosen).collect_vec();
    if benchmarks.is_empty() {
        usage!("--only and --skip leave no benchmark to run: take one out of --skip");
    }
    Ok(Task::Suite(benchmarks))
}

fn print_doctor(items: &[Item], format: Format) -> Result<()> {
    let line = |Item { name, found, fix }: &Item| match fix {
        None => format!("ok    {name:15} {found}\n"),
        Some(fix) => format!("LACK  {name:15} {found}\n{:22}fix: {fix}\n", ""),
    };
    print(&if format == Format::Json {
        serde_json::to_string_pretty(items)? + "\n"
    } else {
        items.iter().map(line).collect()
    })
}

/// Prints the ranks of a report without results. It is saved only where `--output` asks.
fn print_topo(mut report: Report, shared: &Shared) -> Result<()> {
    report.run.complete = true;
    report.kind = Kind::Placement;
    analyse(&mut report, &shared.criteria());
    if let Some(path) = &shared.output {
        Store::new(Some(path), &report.run).save(&report)?;
    }
    print(&if shared.format == Format::Text {
        render::ranks(&report.ranks)
    } else {
        shared.format.render(&report)?
    })
}

fn print_dry_run(cases: &[PlannedCase], format: Format) -> Result<()> {
    print(&match format {
        Format::Json => format!("{:#}\n", serde_json::json!({"cases": cases})),
        _ => render::dry_run(cases),
    })
}

/// The results are printed even if they could not be saved.
fn print_results(report: &Report, saved: Result<PathBuf>, cli: &Cli) -> Result<()> {
    let format = cli.shared.format;
    print(&format.render(report)?)?;
    if format.benchmarks().is_some() {
        // Another tool's format has no place for skipped or failed cases.
        for record in report.results.iter().unique_by(|record| &record.reason) {
            if let Some(reason) = &record.reason {
                tracing::warn!("{} {}: {reason}", record.status, record.name);
            }
        }
    }
    let path = saved?;
    tracing::info!("report: {}", path.display());
    if let Some(other) = super::output::format_of(&path) {
        tracing::warn!("a run saves JSON under any name: for the {other} form, use `tpbench report` on it");
    }
    if let Some(Command::Roofline(options)) = &cli.command {
        roofline::save_plots(options, report, &path)?;
    }
    Ok(())
}
