//! What the command line asks of a job, and what the job hands back for printing.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::Result;

use super::{binding::BindingOptions, doctor::Item};
use crate::{
    bench,
    bench::harness::Settings,
    profiling::profiler,
    report::{BenchmarkName, PlannedCase, Report},
    verdict::Criteria,
};

/// Everything that the flags say about a job. It is the same on all ranks.
pub struct Job {
    pub task: Task,
    pub binding: BindingOptions,
    pub settings: Settings,
    pub profiler: profiler::Mode,
    /// The seconds that a case may take, where `--timeout` gave them.
    pub timeout: Option<f64>,
    /// The seconds that starting may take, where `--start-timeout` gave them.
    pub start_timeout: Option<f64>,
    pub output: Option<PathBuf>,
    pub tags: BTreeMap<String, String>,
    pub criteria: Arc<Criteria>,
    pub print_interrupted: PrintInterrupted,
    pub log_level: tracing::Level,
}

/// What a job is to do.
pub enum Task {
    /// These benchmarks, each in short form.
    Suite(Vec<BenchmarkName>),
    Benchmark(Box<bench::Command>),
    Roofline,
    /// Only bind the ranks.
    Topo,
    Doctor,
    Health,
}

/// What rank 0 has at the end of a job.
pub enum Finished {
    Doctor(Vec<Item>),
    /// A report with ranks and no results.
    Topo(Report),
    DryRun(Vec<PlannedCase>),
    Measured {
        report: Report,
        /// Where the report is, or why it could not be saved.
        saved: Result<PathBuf>,
    },
}

/// Prints the end of a job on rank 0. The other ranks wait, since their exit would make the launcher kill it.
pub type Print<'a> = &'a dyn Fn(Finished) -> Result<()>;

/// Prints the report of a run that ended early. The watchdog calls it from its own thread.
pub type PrintInterrupted = Arc<dyn Fn(&Report) -> Result<()> + Send + Sync>;
