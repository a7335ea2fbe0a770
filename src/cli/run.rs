//! Running a command's cases in order, with rank 0 keeping the report.

use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use itertools::Itertools;

use super::{
    allowance,
    args::{Cli, Command, Suite},
    keeper::Keeper,
    launch, print,
    seat::Seated,
    shared::Shared,
    topo,
};
use crate::{
    bench::{self, Case, Session},
    check::Fault,
    comm,
    device::Sensors,
    error::{Exit, catch_skipped, usage},
    measure::ledger,
    render::{self, Format},
    report::{Libraries, Record, Report, Run},
    terms::{BenchmarkName, DeviceKind},
    trace::{progress, span},
    world::{Watchdog, World},
};

/// Runs on every rank, and gives the same status on all.
pub fn run(cli: &Cli, world: &World, seated: Seated, started: Instant, watchdog: &Watchdog) -> Result<Exit> {
    let (shared, Seated { record, devices, excluded }) = (&cli.shared, seated);
    let report = world.all.gather(&record).map(|ranks| {
        let mut libraries = Libraries { mpi: World::library(), ..Libraries::default() };
        devices[0].describe_libraries(&mut libraries);
        libraries.nccl = (record.device.kind == DeviceKind::Cuda).then(comm::nccl_version).flatten();
        Report::new(
            Run { excluded, ..Run::begin(shared.seed, shared.tag.iter().cloned().collect(), libraries) },
            ranks,
        )
    });
    let session = Session::new(world, devices, shared.settings(), &record);
    let cases = world.all.agree(match &cli.command {
        Some(Command::Topo(_)) => {
            return world
                .all
                .agree(report.map_or(Ok(()), |report| topo::show(report, shared)))
                .map(|()| Exit::Fine);
        }
        Some(Command::Benchmark(command)) => command.cases(&session),
        Some(Command::Roofline(_)) => Ok(bench::roofline::cases(&session)),
        Some(Command::Run(suite)) => suite_cases(suite, &session),
        _ => suite_cases(&cli.suite, &session),
    })?;
    let names = cases.iter().map(|case| case_name(&case.planned())).collect_vec();
    launch::require_one_plan(world, &names)?;
    if shared.dry_run {
        report.map_or(Ok(()), |_| print(&list(&cases, shared.format)))?;
        return Ok(Exit::Fine);
    }

    let mut keeper =
        world.all.agree(report.map(|report| Keeper::start(report, shared, started, watchdog)).transpose())?;
    for (index, (case, name)) in cases.iter().zip(&names).enumerate() {
        if keeper.is_some() {
            progress::begin(index, cases.len(), name);
        }
        let records = run_case(&**case, &session, (shared, watchdog), name)?;
        let health = world.all.gather(&session.device.sensors().map(Sensors::health));
        if let Some((keeper, health)) = keeper.as_mut().zip(health) {
            keeper.add(records, health);
        }
    }
    progress::end();
    let spent = ledger::close(&world.all, started.elapsed().as_secs_f64());
    world.all.rest();
    watchdog.expect("closing", allowance::for_start_up(shared));
    let exit = keeper.map(|keeper| keeper.finish(cli, spent)).transpose()?;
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

/// The parts in which the records' names differ are listed: gemm/cuda/naive,cublas/bf16.
fn case_name(planned: &[Record]) -> String {
    let names = planned.iter().map(|record| record.case.split('/').collect_vec()).collect_vec();
    (0..names[0].len())
        .map(|part| names.iter().filter_map(|name| name.get(part)).unique().join(","))
        .join("/")
}

fn run_case(
    case: &dyn Case,
    session: &Session,
    (shared, watchdog): (&Shared, &Watchdog),
    name: &str,
) -> Result<Vec<Record>> {
    let (all, planned) = (&session.world.all, case.planned());
    let _span = span!(Case, size = case.bytes(), "{name}");

    // Free memory is read once all ranks have let go of the last case's.
    all.rest();
    session.allowed.set(allowance::for_case(shared, &planned, case.bytes(), session.widest_node()));
    watchdog.expect(name, session.allowed.get());
    session.fault().map_or(Ok(()), Fault::interrupt)?;
    let outcome = all
        .agree_to_run(session.require_memory(planned[0].device, case.bytes()))
        .and_then(|()| case.run(session));
    Ok(catch_skipped(outcome)?
        .unwrap_or_else(|reason| planned.into_iter().map(|record| record.skipped(reason.clone())).collect()))
}
