//! `tpbench health`: one node, all its GPUs at once, with no launcher and no MPI.
//!
//! A process that calls a broken driver can hang beyond any signal. So the process that the user starts, the
//! supervisor, never calls the driver, and leaves all work to its `children`. One is the `monitor`, which reads the
//! hardware's state. The others are a `worker` for each idle GPU. They run the suite's own loop as the ranks of a job,
//! whose collectives the supervisor passes on. `protocol` has the messages.

mod children;
mod monitor;
mod protocol;
mod worker;

use std::{iter, time::Instant};

use anyhow::{Result, anyhow};
use itertools::Itertools;

use self::{
    children::{Children, Failure, Patience},
    protocol::{LastReading, Message, Problem, Survey},
};
use super::{Job, experiments::begin_run, require_injected_rank};
use crate::{
    cluster::{
        placement::Gpu,
        world::{World, launcher},
    },
    error::usage,
    report::{Health, Libraries, Lost, Outcome, Rank, Record, Report, Run, Status, case::Judged},
    types::{DeviceKind, parse_count_up_to},
    verdict::analyse,
};

/// Without `--timeout`: the seconds of silence after which a GPU counts as hung.
const GPU_STEP_SECONDS: f64 = 6.0;
/// A CPU shares its cores with jobs. The driver may have to initialise every GPU as it starts.
const SLOW_STEP_SECONDS: f64 = 30.0;
/// What the monitor gets for each GPU once the node has failed anyway.
const AFTERMATH_SECONDS: f64 = 1.0;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Only read the state of the GPUs and NICs, and run no test
    #[arg(long)]
    passive: bool,
    /// Ranks on each GPU, or on the CPU. More than one tries the tests of pairs on a lone GPU
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = parse_count_up_to::<8>)]
    ranks_per_device: usize,
}

/// Checks this node, and judges it. It returns in bounded time, whatever becomes of the driver.
pub fn examine(options: &Options, job: &Job) -> Result<Report> {
    if launcher::ranks_on_this_host() > Some(1) {
        usage!(
            "health checks all the GPUs of a node itself: start it once per node, as with srun --ntasks-per-node=1"
        );
    }
    let started = Instant::now();
    let mut report =
        Report::new(Run { health_check: true, ..begin_run(job, Libraries::default()) }, Vec::new());
    let mut monitor = Children::start(1, |_, supervisor| monitor::serve(supervisor, job.binding.device))?;
    match monitor.next(patience(job, DeviceKind::Cuda)) {
        Ok(Some(Message::Survey(survey))) => test_surveyed(options, job, *survey, &mut monitor, &mut report)?,
        other => note_monitor_failure(&mut report, other.err()),
    }
    drop(monitor);
    report.run.complete = report.run.lost.is_empty();
    report.run.seconds = started.elapsed().as_secs_f64();
    analyse(&mut report, &job.criteria);
    Ok(report)
}

fn patience(job: &Job, device: DeviceKind) -> Patience {
    let usual = if device == DeviceKind::Cuda { GPU_STEP_SECONDS } else { SLOW_STEP_SECONDS };
    Patience {
        for_driver: job.start_timeout.or(job.timeout).unwrap_or(SLOW_STEP_SECONDS),
        for_step: job.timeout.unwrap_or(usual + job.settings.duration.unwrap_or(0.0)),
    }
}

fn note_problem(report: &mut Report, ranks: Vec<usize>, subject: &str, Problem { text, is_fault }: Problem) {
    let reason = format!("{subject}{text}");
    report.run.lost.push(Lost {
        host: launcher::host(),
        slurm_node: launcher::slurm_node(),
        ranks,
        reason,
        faulty: is_fault,
    });
}

fn note_monitor_failure(report: &mut Report, failure: Option<Failure>) {
    let problem = failure.map_or_else(|| anyhow!("gave no answer").into(), |failure| failure.problem);
    note_problem(report, Vec::new(), "the check ", problem);
}

fn has_failed(report: &Report, job: &Job) -> bool {
    let mut report = report.clone();
    analyse(&mut report, &job.criteria);
    report.run.outcome == Outcome::Failed
}

/// Runs the tests, unless the state alone fails the node, and then reads the state again.
fn test_surveyed(
    options: &Options,
    job: &Job,
    survey: Survey,
    monitor: &mut Children,
    report: &mut Report,
) -> Result<()> {
    let Survey { ranks: surveyed, libraries, obstacle } = survey;
    report.run.libraries = libraries;
    report.ranks = surveyed.clone();
    // A passive check needs to see the GPUs, but not to run on them.
    if let Some(obstacle) = obstacle
        && !(options.passive && surveyed[0].device.kind == DeviceKind::Cuda)
    {
        note_problem(report, Vec::new(), "", obstacle);
    }
    let runs_tests = !options.passive && report.run.lost.is_empty() && !has_failed(report, job);
    let idle =
        surveyed.iter().filter(|rank| runs_tests && !rank.health.as_ref().is_some_and(Health::is_busy));
    let tested = idle.flat_map(|rank| iter::repeat_n(rank, options.ranks_per_device)).collect_vec();
    let looks_for_jobs = !tested.is_empty() && run_workers(job, &tested, report)?;

    let mut patience = patience(job, DeviceKind::Cuda);
    if report.run.lost.iter().any(|lost| lost.faulty) {
        patience.for_step = AFTERMATH_SECONDS;
    }
    monitor.tell(0, &LastReading { looks_for_jobs });
    let states = match monitor.next(patience) {
        Ok(Some(Message::States(states))) => states,
        other => {
            note_monitor_failure(report, other.err());
            surveyed.iter().map(|rank| rank.health.clone()).collect()
        }
    };
    for (seen, state) in surveyed.iter().zip(states) {
        for rank in report.ranks.iter_mut().filter(|rank| rank.device.uuid == seen.device.uuid) {
            rank.visible_gpus = seen.visible_gpus;
            rank.health = with_load(state.clone(), rank.health.take());
        }
    }
    Ok(())
}

/// The monitor's state of a GPU, with what only its worker has seen under load.
fn with_load(monitored: Option<Health>, under_load: Option<Health>) -> Option<Health> {
    let monitored = monitored?;
    let under_load = under_load.unwrap_or_default();
    Some(Health {
        pcie: under_load.pcie,
        memory_celsius: under_load.memory_celsius.or(monitored.memory_celsius),
        ..monitored
    })
}

/// Runs a worker on the device of each of `tested`, and makes those the first ranks of the report. Returns whether all
/// have finished and left their devices.
fn run_workers(job: &Job, tested: &[&Rank], report: &mut Report) -> Result<bool> {
    require_injected_rank(job, tested.len())?;
    let gpu = |rank: &Rank| {
        Some(Gpu {
            pci: rank.device.pci.clone()?,
            uuid: rank.device.uuid.clone(),
            name: rank.device.name.clone(),
        })
    };
    let mut workers = Children::start(tested.len(), |rank, supervisor| {
        worker::announce_compiling(supervisor);
        worker::serve(
            supervisor,
            &World::local(supervisor, rank, tested.len()),
            job,
            gpu(tested[rank]),
            report,
        )
    })?;
    let mut ranks = tested.iter().copied().cloned().collect_vec();
    let has_finished = loop {
        match workers.next(patience(job, tested[0].device.kind)) {
            Ok(Some(Message::Results(so_far))) => Report { ranks, results: report.results, .. } = *so_far,
            Ok(_) => break true,
            Err(Failure { child, problem }) => {
                let rank = tested[child];
                let device = if gpu(rank).is_some() { rank.gpu_name() } else { "the CPU".to_owned() };
                note_problem(report, vec![child], &format!("{device} "), problem);
                break false;
            }
        }
    };
    // Two GPUs need not reach each other. Any other test that could not run leaves the node unchecked.
    let is_owed = |record: &&Record| !matches!(record.judged(), Judged::PeerCopies { .. });
    if let Some(skipped) =
        report.results.iter().filter(is_owed).find(|record| record.status == Status::Skipped)
    {
        let problem = anyhow!("could not run {}: {}", skipped.name, skipped.reason.iter().join(""));
        note_problem(report, Vec::new(), "", problem.into());
    }
    let untested =
        report.ranks.iter().filter(|rank| tested.iter().all(|other| other.device.uuid != rank.device.uuid));
    let numbered = ranks.into_iter().chain(untested.cloned()).enumerate();
    report.ranks = numbered.map(|(number, rank)| Rank { rank: number, local_rank: number, ..rank }).collect();
    Ok(workers.end() && has_finished)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_for_nhc_outwaits_a_healthy_node_whose_driver_starts_slowly() {
        let line = include_str!("../../../docs/health.md").split("check_cmd_status -t ").nth(1).unwrap();
        let seconds: f64 = line.split(' ').next().unwrap().parse().unwrap();
        // The tests may take 10 s, and their repeats as long. Slurm ends a health check after 60 s.
        assert!((SLOW_STEP_SECONDS + 20.0..60.0).contains(&seconds));
    }
}
