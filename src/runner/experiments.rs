//! Running a job's experiments in order, with rank 0 keeping the report.

use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;

use super::{
    binding::BoundRank,
    job::{Finished, Job, Print, Task},
    launch,
    recheck::{self, Origin},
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
    report::{Excluded, Label, Libraries, PlannedCase, Rank, Record, Report, Run, Status},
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

    let mut writer = world
        .all
        .agree(report.map(|report| ReportWriter::start(report, job, started, watchdog)).transpose())?;
    guard_report(&world.all, writer.as_ref(), job, watchdog);
    let announce = |name: &str, seconds: f64| watchdog.expect(name, seconds);
    let mut earlier = EarlierWork::default();
    let mut origins = Vec::new();
    let sensors = session.device().sensors();
    let mut state_read: Option<Instant> = None;
    for (index, (experiment, name)) in experiments.iter().zip(&names).enumerate() {
        if writer.is_some() {
            progress::begin(index, experiments.len(), name);
        }
        let began = Instant::now();
        let records =
            earlier.reuse_or(&**experiment, || run_one(&**experiment, name, job, &session, announce))?;
        origins.extend(records.iter().map(|_| Origin { experiment: index, took: began.elapsed() }));
        let is_due = state_read.is_none_or(|read| read.elapsed() >= STATE_EVERY);
        state_read = if is_due { Some(Instant::now()) } else { state_read };
        let health = world.all.gather(&is_due.then(|| state.read(sensors)).flatten());
        watchdog.expect_saving(&world.all, timeout::for_saving(job));
        if let Some((writer, health)) = writer.as_mut().zip(health) {
            writer.note_health(health);
            writer.add(records);
        }
    }
    progress::end();
    let repeat = |experiment: &dyn Experiment| {
        run_one(experiment, &name(&experiment.planned()), job, &session, announce)
    };
    recheck::settle(
        job,
        &session,
        &experiments,
        writer.as_ref().map(ReportWriter::shared),
        &origins,
        repeat,
    )?;
    watchdog.expect("reading the hardware's state", timeout::for_saving(job));
    if let Some((writer, health)) = writer.as_ref().zip(world.all.gather(&state.read(sensors))) {
        writer.note_health(health);
    }
    let spent = accounting::close(&world.all, started.elapsed().as_secs_f64());
    world.all.idle_barrier();
    watchdog.expect("closing", timeout::for_saving(job));
    let exit = writer.map(|writer| writer.finish(spent, print)).transpose()?;
    session.close()?;
    Ok(world.all.broadcast(exit))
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
    Some(Report::new(Run { excluded, ..Run::begin(job.settings.seed, job.tags.clone(), libraries) }, ranks))
}

pub(super) fn list(task: &Task, session: &Session) -> Result<Experiments> {
    match task {
        Task::Suite(benchmarks) => {
            benchmarks.iter().map(|&name| bench::suite(name, session)).flatten_ok().collect()
        }
        Task::Benchmark(command) => command.experiments(session),
        Task::Roofline => Ok(bench::roofline::experiments(session)),
        Task::Health => bench::health::experiments(session),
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
pub(super) fn name(planned: &[Record]) -> String {
    let names = planned.iter().map(|record| record.case.name_parts(record.scope())).collect_vec();
    (0..names[0].len())
        .map(|part| names.iter().filter_map(|name| name.get(part)).unique().join(","))
        .join("/")
}

/// `announce` hears the name of the experiment as it begins, and the seconds that it may take.
pub(super) fn run_one(
    experiment: &dyn Experiment,
    name: &str,
    job: &Job,
    session: &Session,
    announce: impl Fn(&str, f64),
) -> Result<Vec<Record>> {
    let all = &session.world.all;
    let planned = experiment.planned();
    let _span = span!(Case, size = experiment.bytes(), "{name}");

    // Free memory is read once all ranks have released the last experiment's.
    all.idle_barrier();
    session.case_timeout.set(timeout::for_cases(job, &planned, experiment.bytes(), session.nodes.widest()));
    announce(name, session.case_timeout.get());
    session.injector().interrupt()?;
    let fits = all.agree_to_run(session.require_memory(planned[0].device, experiment.bytes()));
    let sensors = session.device().sensors();
    let outcome = catch_skipped(fits.and_then(|()| experiment.run(session)))
        .map_err(|error| with_xids(error, sensors))?;
    sensors.inspect(|sensors| sensors.note_load());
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
