//! From flags to an exit status. Only this module prints.

mod allowance;
mod args;
mod doctor;
mod exec;
mod keeper;
mod launch;
mod predict;
mod roofline;
mod run;
mod saved;
mod seat;
mod shared;
mod topo;

use std::{
    io::{self, Write},
    panic,
    path::Path,
    process::ExitCode,
    time::Instant,
};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use itertools::Itertools;
use tracing::Level;

use self::args::{Cli, Command, Suite, Topo};
use crate::{
    comm,
    error::{Agreed, Exit, Usage, usage},
    placement::Host,
    render::Format,
    terms::BenchmarkName,
    trace::{self, profiler, progress, span},
    world::{self, Watchdog, World, launcher},
};

pub fn main() -> ExitCode {
    panic::set_hook(Box::new(|panic| abort(Exit::Broken, &panic.to_string().replace('\n', " "))));
    let parsed = match Cli::try_parse() {
        Err(error) if !error.use_stderr() || launcher::ranks().is_none_or(|ranks| ranks == 1) => error.exit(),
        // Under a launcher the ranks first agree, so that the error is printed once.
        parsed => parsed
            .map_err(|error| Usage(error.to_string().trim_start_matches("error: ").trim_end().to_owned())),
    };
    let outcome = parsed.as_ref().ok().and_then(run_alone).unwrap_or_else(|| run_job(parsed));
    let exit = outcome.unwrap_or_else(|error| {
        eprintln!("tpbench: {error:#}");
        Exit::of(&error)
    });
    ExitCode::from(exit as u8)
}

/// Runs a command that starts no MPI, if it is one.
fn run_alone(cli: &Cli) -> Option<Result<Exit>> {
    let (shared, fitting) = (&cli.shared, || require_fitting_format(cli));
    Some(match cli.command.as_ref()? {
        Command::Topo(Topo { topology: Some(path), ranks }) => {
            fitting().and_then(|()| topo::plan_for(path, ranks.map(usize::from), shared))
        }
        Command::Roofline(options) if !options.ncu.is_empty() => {
            fitting().and_then(|()| roofline::import(options, shared))
        }
        Command::Report { files } => fitting().and_then(|()| saved::report(files, shared)),
        Command::Predict(options) => fitting().and_then(|()| predict::run(options, shared)),
        Command::Compare { old, new } => saved::comparison([old, new], shared),
        Command::Schema => saved::schema(),
        Command::Exec(options) => exec::run(options, shared),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "tpbench", &mut script);
            print(&String::from_utf8_lossy(&script)).map(|()| Exit::Fine)
        }
        _ => return None,
    })
}

/// Ends the whole job from this rank alone.
fn abort(exit: Exit, cause: &str) -> ! {
    progress::end();
    let rank = launcher::rank().filter(|_| launcher::ranks() > Some(1));
    let who = rank.map(|rank| format!("rank {rank} on {}: ", launcher::host())).unwrap_or_default();
    // One write, so that other ranks' output cannot split the line.
    let _ = io::stderr().write_all(format!("tpbench: {who}{cause}\n").as_bytes());
    world::abort(exit as u8)
}

/// Ends a job that has stalled. One rank has the message, which names the ranks at fault.
fn time_out(message: Option<&str>) -> ! {
    progress::end();
    message.inspect(|message| _ = io::stderr().write_all(format!("tpbench: {message}\n").as_bytes()));
    world::abort(Exit::Timeout as u8)
}

/// Writes to standard output. A reader that has gone away, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    let mut output = io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

fn run_job(parsed: Result<Cli, Usage>) -> Result<Exit> {
    if parsed.as_ref().is_ok_and(|cli| cli.shared.share_gpu) {
        comm::share_gpu_environment();
    }
    comm::queue_environment();
    let host = Host::detect()?;
    // A rank that its launcher has bound sees only its own cores; otherwise it sees the whole job's.
    let job_cpus =
        if launcher::has_bound_ranks() { host.machine.allowed.clone() } else { host.binding().cpus };
    // SAFETY: ignoring a signal has no preconditions. A write past a limit on file size then fails as on a full disk.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    if let Err(message) = launch::require_a_plugin() {
        message.inspect(|message| eprintln!("tpbench: {message}"));
        return Ok(Exit::Broken);
    }
    let messages_only = matches!(&parsed, Ok(Cli { command: Some(Command::Benchmark(command)), .. })
        if matches!(command.name(), BenchmarkName::P2p | BenchmarkName::Collective));
    let mut world = World::start(host.machine.cores_in(&job_cpus).len(), messages_only)?;
    if let Err(message) = launch::require_whole_world(&world) {
        message.inspect(|message| eprintln!("tpbench: {message}"));
        world.finish();
        return Ok(Exit::Broken);
    }
    let cli = launch::require_one_program(&world)
        .and_then(|()| world.all.agree(parsed.map_err(Into::into).and_then(|cli| validate(cli, &world))));
    let outcome = cli.and_then(|cli| run_on(&mut world, &cli, &host));
    let exit = outcome.unwrap_or_else(|error| {
        if !error.is::<Agreed>() {
            abort(Exit::of(&error), &format!("{error:#}"));
        }
        if world.all.is_root() {
            progress::end();
            eprintln!("tpbench: {error:#}");
        }
        Exit::of(&error)
    });
    world.finish();
    Ok(exit)
}

fn run_on(world: &mut World, cli: &Cli, host: &Host) -> Result<Exit> {
    let (started, shared) = (Instant::now(), &cli.shared);
    profiler::set(profiler::Mode { profile: shared.profile, capture: shared.capture });
    trace::start([Level::INFO, Level::DEBUG, Level::TRACE][usize::from(shared.verbose.min(2))]);
    trace::speak(world.all.is_root());
    if matches!(cli.command, Some(Command::Doctor)) {
        return if world.all.is_root() { doctor::show(world, host, shared.format) } else { Ok(()) }
            .map(|()| Exit::Fine);
    }
    let _span = span!(Run, "tpbench");
    // The report's folder is the likeliest to be shared by all nodes.
    let folder = shared
        .output
        .as_deref()
        .and_then(Path::parent)
        .filter(|folder| *folder != Path::new("/dev"))
        .unwrap_or(Path::new("."));
    let watch = |world: &World| {
        let watchdog = if shared.profile {
            Watchdog::default()
        } else {
            Watchdog::start(&world.all, folder.to_owned(), time_out)
        };
        watchdog.expect("start-up", allowance::for_start_up(shared));
        watchdog
    };
    let (mut watchdog, ranks) = (watch(world), world.all.size());
    let Some(seated) = seat::take_seat(world, host, shared)? else { return Ok(Exit::Fine) };
    if world.all.size() < ranks {
        watchdog = watch(world);
        trace::speak(world.all.is_root());
    }
    run::run(cli, world, seated, started, &watchdog)
}

fn validate(cli: Cli, world: &World) -> Result<Cli> {
    if cli.command.is_some() && cli.suite != Suite::default() {
        usage!("--only and --skip choose from the suite: write them after `run`, or with no command");
    }
    if let Some(drill) = cli.shared.inject.filter(|drill| drill.rank >= world.all.size()) {
        usage!("--inject names rank {}, but the ranks are 0 to {}", drill.rank, world.all.size() - 1);
    }
    require_fitting_format(&cli)?;
    Ok(cli)
}

fn require_fitting_format(cli: &Cli) -> Result<()> {
    let format = cli.shared.format;
    if let Some(file) = cli.shared.rendered_output()
        && !matches!(cli.command, Some(Command::Report { .. } | Command::Predict(_)))
    {
        usage!(
            "a run saves its JSON report to --output: for the {format} form, write `> {}`",
            file.display()
        );
    }
    let Some(fitting) = format.benchmarks() else { return Ok(()) };
    let fits = match &cli.command {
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
