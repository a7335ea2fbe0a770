//! Measuring suspects again before the report accuses them. Rank 0 chooses, and all ranks take part.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Job, Task};
use crate::{
    bench::{Experiment, Experiments, harness::Session},
    device::clock,
    report::{Record, Report, Status},
    types::DeviceKind,
    verdict::speed::repeats::{self, Repeat},
};

/// A case that took longer than this, such as a burn-in, has already shown that its result lasts.
const LONGEST_REPEATED: Duration = Duration::from_secs(30);
/// The repeats may take half as long as the run did, or this long if that is more.
const LEAST_BUDGET: Duration = Duration::from_secs(30);
/// That of `health`, which a job waits for and which NHC ends after half a minute.
const LEAST_BUDGET_OF_HEALTH: Duration = Duration::from_secs(10);
/// The wait before a repeat on a CPU, times the number of earlier repeats, so that a disturbance can pass.
const PAUSE: Duration = Duration::from_millis(200);

/// Where one of the report's results came from.
#[derive(Clone, Copy)]
pub struct Origin {
    pub experiment: usize,
    pub took: Duration,
}

/// What rank 0 tells the others to run.
#[derive(Serialize, Deserialize)]
struct Order {
    experiment: usize,
    pairs: Vec<[usize; 2]>,
    pause: Duration,
}

/// Repeats experiments until every suspect is confirmed or cleared, or the time is spent. All ranks must call it.
///
/// Only rank 0 has the `report`, and an origin for each of its results.
pub fn settle(
    job: &Job,
    session: &Session,
    experiments: &Experiments,
    report: Option<&Mutex<Report>>,
    origins: &[Origin],
    run: impl Fn(&dyn Experiment) -> Result<Vec<Record>>,
) -> Result<()> {
    // A profile should hold each case once.
    if job.profiler.profile || job.profiler.capture {
        return Ok(());
    }
    let spent: Duration = origins.iter().map(|origin| origin.took).sum();
    let least = if matches!(job.task, Task::Health) { LEAST_BUDGET_OF_HEALTH } else { LEAST_BUDGET };
    let deadline = clock::now() + (spent / 2).max(least);
    let mut can_repeat: Vec<bool> = origins.iter().map(|origin| origin.took <= LONGEST_REPEATED).collect();
    let mut repeats_of = vec![0; origins.len()];
    let lock = || report.map(|report| report.lock().unwrap_or_else(PoisonError::into_inner));
    loop {
        let mut next = None;
        let order = lock().map(|mut report| {
            let has_time = clock::now() < deadline;
            report.tolerance = Some(job.criteria.tolerance);
            next = repeats::next(&report, &job.criteria.expected, |index| has_time && can_repeat[index]);
            next.as_ref()
                .map(|repeat| order(&report, repeat, origins[repeat.index], repeats_of[repeat.index]))
        });
        let Some(Order { experiment, pairs, pause }) = session.world.all.broadcast(order) else {
            return Ok(());
        };
        clock::sleep(pause);
        let experiment = &*experiments[experiment];
        let records = run(experiment.between(session, &pairs).as_deref().unwrap_or(experiment))?;
        if let Some((mut report, repeat)) = lock().zip(next) {
            repeats_of[repeat.index] += 1;
            can_repeat[repeat.index] = keep(&mut report, &repeat, records);
        }
    }
}

fn order(report: &Report, repeat: &Repeat, origin: Origin, earlier_repeats: u32) -> Order {
    let record = &report.results[repeat.index];
    tracing::info!("measuring {} again", record.name);
    let pause =
        if record.device == DeviceKind::Cpu { PAUSE * earlier_repeats.min(4) } else { Duration::ZERO };
    Order { experiment: origin.experiment, pairs: repeat.pairs.clone(), pause }
}

/// Adds a repeat to the report, and returns whether it gave any evidence. A wrong result replaces the right one.
fn keep(report: &mut Report, repeat: &Repeat, records: Vec<Record>) -> bool {
    let mut is_evidence = false;
    for again in records {
        let Some(index) = report.results.iter().position(|first| first.name == again.name) else { continue };
        if again.status == Status::Failed {
            report.results[index] = again;
        } else if index == repeat.index {
            let rechecks = repeat.rechecks(&report.ranks, &report.results[index], &again);
            is_evidence = !rechecks.is_empty();
            report.results[index].rechecks.extend(rechecks);
        }
    }
    is_evidence
}
