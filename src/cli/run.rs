//! Running a command's cases in order, with rank 0 keeping the report.

use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use itertools::Itertools;

use super::{
    args::{Cli, Command, Shared, Suite},
    print,
    seat::{Seated, take_seat},
    topo,
};
use crate::{
    analysis::analyse,
    bench::{self, Case, Session},
    check::Fault,
    comm,
    error::{Exit, catch_skipped, usage},
    placement::Host,
    render::{self, Format},
    report::{Libraries, Outcome, Record, Report, Run, Status, Store},
    terms::{BenchmarkName, DeviceKind},
    trace::span,
    world::World,
};

/// Runs on every rank, and gives the same status on all.
pub fn run(cli: &Cli, world: &World, host: &Host) -> Result<Exit> {
    let (started, shared) = (Instant::now(), &cli.shared);
    let _span = span!(Run, "tpbench");
    let Seated { record, devices } = take_seat(world, host, shared)?;
    let report = world.all.gather(&record).map(|ranks| {
        let mut libraries = Libraries { mpi: World::library(), ..Libraries::default() };
        devices[0].describe_libraries(&mut libraries);
        libraries.nccl = (record.device.kind == DeviceKind::Cuda).then(comm::nccl_version).flatten();
        Report::new(Run::begin(shared.seed, shared.tag.iter().cloned().collect(), libraries), ranks)
    });
    let session = Session::new(world, devices, shared.settings(), record.threads, record.shares_cores);
    let cases = world.all.agree(match &cli.command {
        Some(Command::Topo(_)) => {
            return world
                .all
                .agree(report.map_or(Ok(()), |report| topo::show(report, shared)))
                .map(|()| Exit::Fine);
        }
        Some(Command::Benchmark(command)) => command.cases(&session),
        Some(Command::Run(suite)) => suite_cases(suite, &session),
        None => suite_cases(&cli.suite, &session),
    })?;
    if shared.dry_run {
        report.map_or(Ok(()), |_| print(&list(&cases, shared.format)))?;
        return Ok(Exit::Fine);
    }

    let mut keeper =
        world.all.agree(report.map(|report| Keeper::start(report, shared, started)).transpose())?;
    for (index, case) in cases.iter().enumerate() {
        let records = run_case(&**case, &session, &format!("[{}/{}]", index + 1, cases.len()))?;
        keeper.as_mut().map_or(Ok(()), |keeper| keeper.add(records))?;
    }
    let exit = keeper.map(|keeper| keeper.finish(shared.format)).transpose()?;
    session.close()?;
    Ok(world.all.broadcast(exit))
}

fn suite_cases(suite: &Suite, session: &Session) -> Result<Vec<Box<dyn Case>>> {
    let chosen = |name: &&BenchmarkName| {
        (suite.only.is_empty() || suite.only.contains(name)) && !suite.skip.contains(name)
    };
    let names = BenchmarkName::value_variants().iter().filter(chosen).collect_vec();
    if names.is_empty() {
        usage!("--only and --skip leave no benchmark to run: take one out of --skip");
    }
    names.into_iter().map(|&name| bench::suite(name, session)).flatten_ok().collect()
}

fn list(cases: &[Box<dyn Case>], format: Format) -> String {
    let planned = cases
        .iter()
        .flat_map(|case| case.planned().into_iter().map(|record| (record.case, case.bytes())))
        .collect_vec();
    match format {
        Format::Json => {
            let cases = planned.iter().map(|(case, bytes)| serde_json::json!({"case": case, "bytes": bytes}));
            format!("{:#}\n", serde_json::json!({"cases": cases.collect_vec()}))
        }
        _ => render::plan(&planned),
    }
}

fn run_case(case: &dyn Case, session: &Session, position: &str) -> Result<Vec<Record>> {
    let (all, planned) = (&session.world.all, case.planned());
    // The parts in which the records' names differ are listed: gemm/cuda/naive,cublas/bf16.
    let names = planned.iter().map(|record| record.case.split('/').collect_vec()).collect_vec();
    let name = (0..names[0].len())
        .map(|part| names.iter().filter_map(|name| name.get(part)).unique().join(","))
        .join("/");
    tracing::info!("{position} {name}");
    let _span = span!(Case, "{name}");
    assert!(session.fault() != Some(Fault::Panic), "--inject asked for this panic");
    // Free memory is read once all ranks have let go of the last case's.
    all.rest();
    let outcome = all
        .agree_to_run(session.require_memory(planned[0].device, case.bytes()))
        .and_then(|()| case.run(session));
    Ok(catch_skipped(outcome)?
        .unwrap_or_else(|reason| planned.into_iter().map(|record| record.skipped(reason.clone())).collect()))
}

/// Rank 0's report, saved as it grows.
struct Keeper {
    report: Report,
    store: Store,
    started: Instant,
}

impl Keeper {
    /// Saves at once, so that an output that cannot be written is found before any measuring.
    fn start(report: Report, shared: &Shared, started: Instant) -> Result<Self> {
        let mut keeper = Self { store: Store::new(shared.output.as_deref(), &report.run), report, started };
        keeper.add(Vec::new())?;
        Ok(keeper)
    }

    fn add(&mut self, records: Vec<Record>) -> Result<()> {
        self.report.results.extend(records);
        self.report.run.seconds = self.started.elapsed().as_secs_f64();
        analyse(&mut self.report);
        self.store.save(&self.report)
    }

    fn finish(mut self, format: Format) -> Result<Exit> {
        let any = |status: Status| self.report.results.iter().any(|record| record.status == status);
        let (outcome, exit) = match (any(Status::Failed), any(Status::Passed)) {
            (true, _) => (Outcome::Failed, Exit::WrongResult),
            (false, true) => (Outcome::Passed, Exit::Fine),
            (false, false) => (Outcome::NothingRan, Exit::Broken),
        };
        (self.report.run.outcome, self.report.run.complete) = (outcome, true);
        let saved = self.add(Vec::new());
        print(&format.render(&self.report)?)?;
        if format.benchmarks().is_some() {
            // Another tool's format has no place for them.
            for record in self.report.results.iter().unique_by(|record| &record.reason) {
                if let Some(reason) = &record.reason {
                    tracing::warn!("{} {}: {reason}", record.status, record.case);
                }
            }
        }
        saved?;
        tracing::info!("report: {}", self.store.path().display());
        Ok(exit)
    }
}
