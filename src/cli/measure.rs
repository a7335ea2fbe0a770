//! What the commands that need the machine share: their flags as a job for the runner, and the printing of its results.

use std::{
    panic,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use itertools::Itertools;
use tracing::Level;

use super::print;
use crate::{
    bench,
    bench::harness::{DryRun, Settings},
    error::{Exit, Usage, usage},
    flags::{Binding, DEFAULT_SEED, Launch, Measuring, Mpi, Output, Placing, Sampling, Strictness},
    profiling::profiler,
    render,
    render::Format,
    report::Report,
    runner,
    runner::{BindingOptions, Finished, Job, Task},
};

/// Makes a panic on one rank end the whole job, with one line of message.
pub fn catch_panics() {
    panic::set_hook(Box::new(|panic| runner::abort(Exit::Broken, &panic.to_string().replace('\n', " "))));
}

/// Under a launcher the ranks first agree on an error in the flags, so that it is printed once.
pub fn refuse(error: Usage) -> Result<Exit> {
    if runner::has_other_ranks() { runner::run(Err(error.into()), &|_| Ok(())) } else { Err(error.into()) }
}

/// A job with no flags.
pub fn plain_job(task: Task) -> Job {
    Job {
        task,
        binding: BindingOptions::default(),
        settings: Settings { seed: DEFAULT_SEED, ..Settings::default() },
        profiler: profiler::Mode::default(),
        timeout: None,
        start_timeout: None,
        output: None,
        tags: Default::default(),
        criteria: Arc::new(Strictness::default().criteria()),
        print_interrupted: Arc::new(|_| Ok(())),
        log_level: Level::INFO,
    }
}

impl Placing {
    pub(super) fn options(self) -> BindingOptions {
        BindingOptions { device: self.device, no_pin: self.no_pin, ..BindingOptions::default() }
    }
}

impl Binding {
    pub(super) fn options(&self) -> BindingOptions {
        BindingOptions { share_gpu: self.share_gpu, ..self.placing.options() }
    }
}

impl Sampling {
    pub(super) fn settings(&self) -> Settings {
        let Self { quick, iterations, warmup, duration, seed } = *self;
        let warmup = warmup.map(|warmup| warmup as usize);
        Settings { quick, iterations, warmup, duration, seed, ..Settings::default() }
    }
}

impl Launch {
    pub(super) fn job(&self, task: Task) -> Job {
        let inject = self.drill.inject;
        let plain = plain_job(task);
        Job {
            binding: BindingOptions { keep_going: self.keep_going, ..self.binding.options() },
            settings: Settings { inject, ..plain.settings },
            timeout: self.timeout,
            start_timeout: self.start_timeout,
            log_level: match self.verbose {
                0 => Level::INFO,
                1 => Level::DEBUG,
                _ => Level::TRACE,
            },
            ..plain
        }
    }
}

impl Measuring {
    pub(super) fn job(&self, task: Task, mpi: Mpi) -> Result<Job> {
        let format = self.output.format;
        if let Some(file) = &self.output.file
            && matches!(format, Format::Html | Format::Prometheus)
            && self.output.format_of_suffix() == Some(format)
        {
            usage!(
                "a run saves its JSON report to --output: for the {format} form, write `> {}`",
                file.display()
            );
        }
        Ok(Job {
            settings: Settings {
                inject: self.launch.drill.inject,
                cuda_aware: mpi.cuda_aware,
                method: format.method(),
                dry_run: self.dry_run.map(|size| DryRun { size }),
                ..self.sampling.settings()
            },
            profiler: profiler::Mode { profile: self.profile, capture: self.capture },
            output: self.output.file.clone(),
            tags: self.tags.by_key(),
            criteria: Arc::new(self.judging.criteria()?),
            print_interrupted: Arc::new(move |report| print(&format.render(report)?)),
            ..self.launch.job(task)
        })
    }
}

pub fn benchmark(command: &bench::Command) -> Result<Exit> {
    let flags = command.measuring();
    run(flags.job(Task::Benchmark(Box::new(command.clone())), command.mpi()), &flags.output, |_, _| Ok(()))
}

/// Runs a job of cases and prints its results. Rank 0 then calls `finish` with the report and the file that holds it.
pub fn run(job: Result<Job>, output: &Output, finish: impl Fn(&Report, &Path) -> Result<()>) -> Result<Exit> {
    runner::run(job, &|finished| match finished {
        Finished::DryRun(cases) if output.format == Format::Json => {
            print(&render::json(&serde_json::json!({"cases": cases}))?)
        }
        Finished::DryRun(cases) => print(&render::dry_run(&cases)),
        Finished::Measured { report, saved } => finish(&report, &print_results(&report, saved, output)?),
        Finished::Doctor(_) | Finished::Topo(_) => unreachable!("the job has cases"),
    })
}

/// The results are printed even if they could not be saved.
fn print_results(report: &Report, saved: Result<PathBuf>, output: &Output) -> Result<PathBuf> {
    print(&output.format.render(report)?)?;
    if !Format::COMMON.contains(&output.format) {
        // Another tool's format has no place for skipped or failed cases.
        for record in report.results.iter().unique_by(|record| &record.reason) {
            if let Some(reason) = &record.reason {
                tracing::warn!("{} {}: {reason}", record.status, record.name);
            }
        }
    }
    let path = saved?;
    tracing::info!("report: {}", path.display());
    if let Some(other) = output.format_of_suffix() {
        tracing::warn!("a run saves JSON under any name: for the {other} form, use `tpbench report` on it");
    }
    Ok(path)
}
