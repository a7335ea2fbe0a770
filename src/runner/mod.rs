//! One job from start to end, on every rank.
//!
//! `cli` turns the flags into a [`Job`], and [`run`] takes it from there. `binding` pins each rank before
//! MPI starts, and opens its devices once `launch` has checked that all ranks agree. `experiments` then runs the
//! benchmarks in order, each under a watchdog whose limit comes from `timeout`, while `writer` saves rank 0's report
//! and `state` watches the GPU and the NICs.
//! Nothing here prints to standard output: the results go back to `cli` as a [`Finished`]. `doctor`, `topo` and `exec`
//! are the commands that use only part of this start-up, and `health` runs the same loop without MPI.

mod binding;
mod doctor;
pub mod exec;
mod experiments;
pub mod health;
mod launch;
mod recheck;
mod state;
mod timeout;
pub mod topo;
mod writer;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use anyhow::Result;

use self::binding::EarlyBinding;
pub use self::{binding::BindingOptions, doctor::Item};
pub use crate::cluster::world::fail as abort;
use crate::{
    bench,
    bench::harness::Settings,
    cluster::{
        comm,
        placement::Host,
        world::{Watchdog, World, launcher},
    },
    device::cpu::blas,
    error::{Agreed, Exit, say, usage},
    profiling::{self, profiler, progress, span},
    report::{BenchmarkName, PlannedCase, Report},
    verdict::Criteria,
};

/// Runs a job on this rank, and returns the same status on all. If the flags were bad, `job` is their error: the
/// ranks then start MPI only to agree on it, so that it is printed once.
pub fn run(job: Result<Job>, print: Print) -> Result<Exit> {
    comm::set_environment(job.as_ref().is_ok_and(|job| job.binding.share_gpu));
    for (name, value) in blas::ENVIRONMENT {
        launcher::set_default(name, value);
    }
    let host = Host::detect()?;
    // A rank that its launcher has bound sees only its own cores; otherwise it sees the whole job's.
    let job_cpus =
        if launcher::has_bound_ranks() { host.machine.allowed.clone() } else { host.binding().cpus };
    // SAFETY: ignoring a signal has no preconditions. A write past a limit on file size then fails as on a full disk.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    if launch::lacks_plugin() {
        launch::explain_mismatch(1, 0);
        return Ok(Exit::Broken);
    }
    World::set_environment(host.machine.cores_in(&job_cpus).len());
    let watchdog = Watchdog::start()?;
    let start_timeout = job.as_ref().map_or(timeout::BASE_SECONDS, timeout::for_start_up);
    watchdog.expect("starting the GPU", start_timeout);
    // `doctor` shows the launcher's own binding.
    let to_bind = job.as_ref().ok().filter(|job| !matches!(job.task, Task::Doctor));
    let early = to_bind.map(|job| binding::bind_early(&host, &job.binding));
    watchdog.expect("starting MPI", start_timeout);
    let messages_only = matches!(&job, Ok(Job { task: Task::Benchmark(command), .. })
        if matches!(command.name(), BenchmarkName::P2p | BenchmarkName::Collective));
    let mut world = World::start(messages_only)?;
    if launcher::ranks().is_some_and(|started| started != world.all.size()) {
        launch::explain_mismatch(world.all.size(), world.all.rank());
        world.finish();
        return Ok(Exit::Broken);
    }
    let job = launch::require_one_program(&world).and_then(|()| {
        world.all.agree(job.and_then(|job| require_injected_rank(&job, world.all.size()).map(|()| job)))
    });
    let outcome = job.and_then(|job| match &early {
        Some(early) => run_in(&mut world, &job, &host, early, &watchdog, print),
        None => match doctor::examine(&world, &host) {
            Some(items) => print(Finished::Doctor(items)).map(|()| Exit::Fine),
            None => Ok(Exit::Fine),
        },
    });
    let exit = outcome.unwrap_or_else(|error| {
        if !error.is::<Agreed>() {
            abort(Exit::of(&error), &format!("{error:#}"));
        }
        if world.all.is_root() {
            progress::end();
            say(format!("tpbench: {error:#}"));
        }
        Exit::of(&error)
    });
    // Ranks that `--keep-going` left out wait here for the whole run.
    drop(watchdog);
    world.finish();
    Ok(exit)
}

fn require_injected_rank(job: &Job, ranks: usize) -> Result<()> {
    if let Some(inject) = job.settings.inject.filter(|inject| inject.rank >= ranks) {
        usage!("--inject names rank {}, but the ranks are 0 to {}", inject.rank, ranks - 1);
    }
    Ok(())
}

fn run_in(
    world: &mut World,
    job: &Job,
    host: &Host,
    early: &EarlyBinding,
    watchdog: &Watchdog,
    print: Print,
) -> Result<Exit> {
    let started = Instant::now();
    profiler::set(job.profiler);
    profiling::start(job.log_level);
    let _span = span!(Run, "tpbench");
    // The report's folder is the likeliest to be shared by all nodes.
    let folder = job.output.as_deref().and_then(Path::parent).filter(|folder| !folder.starts_with("/dev"));
    let begin = |world: &World| {
        profiling::speak(world.all.is_root());
        watchdog.join(&world.all, folder.unwrap_or(Path::new(".")));
        watchdog.expect("start-up", timeout::for_start_up(job));
    };
    begin(world);
    let launched = world.all.size();
    let Some(bound) = binding::bind_ranks(world, host, early, &job.binding, job.settings.inject)? else {
        return Ok(Exit::Fine);
    };
    if world.all.size() < launched {
        begin(world);
    }
    experiments::run(job, world, bound, started, watchdog, print)
}

/// Whether a launcher started this process as one of several.
pub fn has_other_ranks() -> bool {
    launcher::ranks().is_some_and(|ranks| ranks > 1)
}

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
