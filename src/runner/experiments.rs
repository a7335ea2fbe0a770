//! Running a job's experiments in order, with rank 0 keeping the report.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Result;
use itertools::Itertools;

use super::{
    Finished, Job, Print, Task,
    binding::BoundRank,
    launch, recheck,
    recheck::Origin,
    state::StateWatch,
    timeout,
    writer::{ReportWriter, guard_report},
};
use crate::{
    bench,
    bench::{
        Experiment, Experiments,
        harness::{Devices, Session, measure::accounting},
    },
    cluster::{
        comm,
        world::{Watchdog, World},
    },
    device::Sensors,
    error::{Exit, catch_skipped},
    profiling::{progress, span},
    report::{Excluded, Health, Label, Libraries, PlannedCase, Rank, Record, Report, Run, Status},
    types::DeviceKind,
};

/// The hardware's state is read at the end of a run, and this often between its cases, should the run end early.
const STATE_EVERY: Duration = Duration::from_secs(5);

/// Runs on every rank, and returns the same status on all.
pub fn run(
    job: &Job,
    world: &World,
    bound: BoundRank,
    started: Instant,
    watchdog: &Watchdog,
    print: Print,
) -> Result<Exit> {
    let BoundRank { record, devices, state, excluded } = bound;
    let report = begin_report(job, world, &record, &devices, excluded);
    if matches!(job.task, Task::Topo) {
        world.all.agree(report.map_or(Ok(()), |report| print(Finished::Topo(report))))?;
        return Ok(Exit::Fine);
    }
    let session = Session::new(world, devices, job.settings.clone(), &record);
    let experiments = world.all.agree(list(&job.task, &session))?;
    let names = experiments.iter().map(|experiment| name(&experiment.planned())).collect_vec();
    launch::require_one_plan(world, &names)?;
    if job.settings.dry_run.is_some() {
        report.map_or(Ok(()), |_| print(Finished::DryRun(planned_cases(&experiments))))?;
        return Ok(Exit::Fine);
    }

    if let Some(seconds) = job.settings.duration.filter(|_| world.all.is_root()) {
        launch::warn_of_time_limit(seconds, &experiments);
    }
    let writer = world
        .all
        .agree(report.map(|report| ReportWriter::start(report, job, started, watchdog)).transpose())?;
    guard_report(&world.all, writer.as_ref(), job, watchdog);
    let report = writer.as_ref().map(ReportWriter::shared);
    let announce = |name: &str, seconds: f64| watchdog.expect(name, seconds);
    let save = || {
        watchdog.expect_saving(&world.all, timeout::for_saving(job));
        if let Some(writer) = &writer {
            writer.save_if_due();
        }
    };
    measure_all(job, &session, &experiments, &state, report, announce, save)?;
    let spent = accounting::close(&world.all, started.elapsed().as_secs_f64());
    world.all.idle_barrier();
    watchdog.expect("closing", timeout::for_saving(job));
    let exit = writer.map(|writer| writer.finish(spent, print)).transpose()?;
    session.close()?;
    Ok(world.all.broadcast(exit))
}

/// The one loop over a job's experiments, which then repeats the suspect ones. All ranks must call it.
///
/// Rank 0 has the `report`, and results and the hardware's state go into it. `announce` hears the name of each phase and
/// the seconds that it may take. `save` is called after each experiment.
pub(super) fn measure_all(
    job: &Job,
    session: &Session,
    experiments: &Experiments,
    state: &StateWatch,
    report: Option<&Mutex<Report>>,
    announce: impl Fn(&str, f64),
    save: impl Fn(),
) -> Result<()> {
    let all = &session.world.all;
    let run = |experiment: &dyn Experiment| run_one(experiment, job, session, &announce);
    let keep = |records: Vec<Record>, health: Option<Health>| {
        let Some((report, readings)) = report.zip(all.gather(&health)) else { return };
        let mut report = report.lock().unwrap_or_else(PoisonError::into_inner);
        // These replace the wrong results that were saved while their cases ran.
        report.results.retain(|early| {
            early.status != Status::Failed
                || early.seconds.is_some()
                || records.iter().all(|record| record.name != early.name)
        });
        report.results.extend(records);
        for (rank, health) in report.ranks.iter_mut().zip(readings) {
            rank.health = health.or(rank.health.take());
        }
    };
    let sensors = session.device().sensors();
    let mut earlier = EarlierWork::default();
    let mut origins = Vec::new();
    let mut state_is_due = Instant::now();
    for (index, experiment) in experiments.iter().enumerate() {
        if all.is_root() {
            progress::begin(index, experiments.len(), &name(&experiment.planned()));
        }
        let began = Instant::now();
        let records = earlier.reuse_or(&**experiment, || run(&**experiment))?;
        origins.extend(records.iter().map(|_| Origin { experiment: index, took: began.elapsed() }));
        let mut health = None;
        if Instant::now() >= state_is_due {
            state_is_due = Instant::now() + STATE_EVERY;
            health = state.read(sensors);
        }
        keep(records, health);
        save();
    }
    progress::end();
    recheck::settle(job, session, experiments, report, &origins, run)?;
    announce("the check of the hardware's state", timeout::for_saving(job));
    keep(Vec::new(), state.read(sensors));
    Ok(())
}

/// The report without results, on rank 0. A rank keeps its own libraries only where they differ from rank 0's.
fn begin_report(
    job: &Job,
    world: &World,
    rank: &Rank,
    devices: &Devices,
    excluded: Vec<Excluded>,
) -> Option<Report> {
    let mut own = Libraries { mpi: World::library(), ..Libraries::default() };
    devices.measured.describe_libraries(&mut own);
    own.nccl = (rank.device.kind == DeviceKind::Cuda).then(|| comm::nccl_version().ok()).flatten();
    let libraries: Libraries = world.all.broadcast(Some(own.clone()));
    let ranks = world.all.gather(&Rank { libraries: (own != libraries).then_some(own), ..rank.clone() })?;
    Some(Report::new(Run { excluded, ..begin_run(job, libraries) }, ranks))
}

pub(super) fn begin_run(job: &Job, libraries: Libraries) -> Run {
    let drill = job.settings.inject.map(|inject| inject.to_string());
    Run { drill, ..Run::begin(job.settings.seed, job.tags.clone(), libraries) }
}

pub(super) fn list(task: &Task, session: &Session) -> Result<Experiments> {
    match task {
        Task::Suite(benchmarks) => {
            benchmarks.iter().map(|&name| bench::suite(name, session)).flatten_ok().collect()
        }
        Task::Benchmark(command) => command.experiments(session),
        Task::Roofline => Ok(bench::roofline::experiments(session)),
        Task::Health => bench::for_health(session),
        Task::Topo | Task::Doctor => Ok(Experiments::new()),
    }
}

fn planned_cases(experiments: &Experiments) -> Vec<PlannedCase> {
    let cases = experiments.iter().flat_map(|experiment| {
        experiment
            .planned()
            .into_iter()
            .map(|record| PlannedCase { case: record.name, bytes: experiment.bytes() })
    });
    cases.collect()
}

/// One name for an experiment's cases, which lists the parts that differ: `gemm/cuda/naive,cublas/bf16`.
fn name(planned: &[Record]) -> String {
    let names = planned.iter().map(|record| record.case.name_parts(record.scope())).collect_vec();
    (0..names[0].len())
        .map(|part| names.iter().filter_map(|name| name.get(part)).unique().join(","))
        .join("/")
}

fn run_one(
    experiment: &dyn Experiment,
    job: &Job,
    session: &Session,
    announce: impl Fn(&str, f64),
) -> Result<Vec<Record>> {
    let all = &session.world.all;
    let planned = experiment.planned();
    let name = name(&planned);
    let _span = span!(Case, size = experiment.bytes(), "{name}");

    // Free memory is read once all ranks have released the last experiment's.
    all.idle_barrier();
    session.case_timeout.set(timeout::for_cases(job, &planned, experiment.bytes(), session.nodes.widest()));
    announce(&name, session.case_timeout.get());
    session.injector().interrupt()?;
    let fits = all.agree_to_run(session.require_memory(planned[0].device, experiment.bytes()));
    let sensors = session.device().sensors();
    let outcome = catch_skipped(fits.and_then(|()| experiment.run(session)))
        .map_err(|error| with_xids(error, sensors))?;
    if let Some(sensors) = sensors {
        sensors.note_load();
    }
    Ok(outcome
        .unwrap_or_else(|reason| planned.into_iter().map(|record| record.skipped(reason.clone())).collect()))
}

/// A hardware fault usually ends the run, so its Xid goes into the message, which the report keeps.
fn with_xids(error: anyhow::Error, sensors: Option<&dyn Sensors>) -> anyhow::Error {
    let xids = sensors.iter().flat_map(|sensors| sensors.health().xids).join(", ");
    if xids.is_empty() { error } else { error.context(format!("the GPU's driver reported Xid {xids}")) }
}

/// The work that has been measured. Every rank knows what that is, and rank 0 also has its result.
#[derive(Default)]
struct EarlierWork(Vec<Done>);

struct Done {
    identity: Record,
    result: Option<Record>,
}

impl EarlierWork {
    /// The result of the same work under this experiment's name, or else the records that `run` returns.
    fn reuse_or(
        &mut self,
        experiment: &dyn Experiment,
        run: impl FnOnce() -> Result<Vec<Record>>,
    ) -> Result<Vec<Record>> {
        let Some(identity) = experiment.work_identity() else { return run() };
        let Some(done) = self.0.iter().find(|done| done.identity == identity) else {
            let records = run()?;
            self.0.push(Done { identity, result: records.first().cloned() });
            return Ok(records);
        };
        let rename = |(earlier, planned): (Record, Record)| {
            let mut record = Record { name: planned.name, case: planned.case, ..earlier };
            if record.status != Status::Skipped {
                record.labels.insert(Label::Reused);
                record.resolved.reused_from = Some(earlier.name);
            }
            record
        };
        Ok(done.result.clone().into_iter().zip(experiment.planned()).map(rename).collect())
    }
}
