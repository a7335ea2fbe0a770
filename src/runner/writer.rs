//! Rank 0's report, saved as it grows and when the run ends early.

use std::{
    cell::{Cell, RefCell},
    mem,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{Finished, Job, Print};
use crate::{
    cluster::world::{Group, Interruption, Watchdog},
    error::Exit,
    report::{Record, Report, Spent, Store},
    verdict::{Criteria, analyse},
};

/// The share of a run's time that saves between cases may take. All ranks wait while rank 0 saves.
const SAVING_SHARE: f64 = 0.02;
/// How long the watchdog waits for the main thread to let go of the report.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// Decides which cases are followed by a save.
#[derive(Default)]
struct SaveBudget {
    spent: f64,
    /// The last save's seconds, over the results that it held.
    seconds_per_result: Option<f64>,
}

impl SaveBudget {
    /// The first results are always saved, which also shows what a save costs.
    fn allows(&self, results: usize, run_seconds: f64) -> bool {
        self.seconds_per_result
            .is_none_or(|each| self.spent + each * results as f64 <= SAVING_SHARE * run_seconds)
    }

    fn spend(&mut self, results: usize, seconds: f64) {
        self.spent += seconds;
        self.seconds_per_result = Some(seconds / results.max(1) as f64);
    }
}

pub struct ReportWriter<'a> {
    /// Shared with the watchdog.
    report: Arc<Mutex<Report>>,
    store: Store,
    started: Instant,
    criteria: &'a Criteria,
    watchdog: &'a Watchdog,
    budget: RefCell<SaveBudget>,
    /// Whether a failed save has been reported.
    has_warned: Cell<bool>,
}

impl<'a> ReportWriter<'a> {
    /// Saves at once, so that an output that cannot be written is found before any measuring.
    pub fn start(report: Report, job: &'a Job, started: Instant, watchdog: &'a Watchdog) -> Result<Self> {
        let writer = Self {
            store: Store::new(job.output.as_deref(), &report.run),
            report: Arc::new(Mutex::new(report)),
            started,
            criteria: &job.criteria,
            watchdog,
            budget: RefCell::default(),
            has_warned: Cell::new(false),
        };
        writer.save()?;
        let report = Arc::clone(&writer.report);
        let store = writer.store.clone();
        let criteria = Arc::clone(&job.criteria);
        watchdog.on_notes(move |notes| {
            let Some(mut report) = lock_soon(&report).filter(|report| !report.run.complete) else { return };
            for record in notes.iter().filter_map(|note| serde_json::from_str(note).ok()) {
                add_wrong_result(&mut report.results, record);
            }
            report.run.seconds = started.elapsed().as_secs_f64();
            analyse(&mut report, &criteria);
            if let Err(error) = store.save_progress(&report) {
                tracing::warn!("going on without saving: {error:#}");
            }
        });
        Ok(writer)
    }

    pub fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn shared(&self) -> &Mutex<Report> {
        &self.report
    }

    fn save(&self) -> Result<()> {
        let mut report = self.report();
        report.run.seconds = self.started.elapsed().as_secs_f64();
        analyse(&mut report, self.criteria);
        self.store.save_progress(&report)
    }

    /// A disk that fills up does not stop the run: the summary still shows every result, and room may come back.
    pub fn save_if_due(&self) {
        let results = self.report().results.len();
        let mut budget = self.budget.borrow_mut();
        if !budget.allows(results, self.started.elapsed().as_secs_f64()) {
            return;
        }
        let began = Instant::now();
        if let Err(error) = self.save()
            && !self.has_warned.replace(true)
        {
            tracing::warn!("going on without saving: {error:#}");
        }
        budget.spend(results, began.elapsed().as_secs_f64());
    }

    /// Saves the complete report, has it printed, and returns the job's status.
    pub fn finish(self, spent: Option<Spent>, print: Print) -> Result<Exit> {
        let mut report = self.report();
        report.run.complete = true;
        report.run.spent = spent;
        report.run.seconds = self.started.elapsed().as_secs_f64();
        analyse(&mut report, self.criteria);
        let exit = report.run.outcome.exit();
        let saved = self.store.save(&report).map(|()| self.store.path().to_owned());
        self.watchdog.forget_report();
        print(Finished::Measured { report: report.clone(), saved })?;
        Ok(exit)
    }
}

/// Adds one rank's wrong result in a case that is still running. It has no times, and lasts until the case ends.
fn add_wrong_result(results: &mut Vec<Record>, wrong: Record) {
    let Some(known) = results.iter_mut().find(|known| known.name == wrong.name) else {
        return results.push(wrong);
    };
    if let Some(check) = known.check.as_mut().filter(|_| known.seconds.is_none()) {
        known.members = known.members.iter().chain(wrong.members.iter()).copied().collect();
        known.rank_count = known.members.len();
        check.failed_ranks = known.members.iter().copied().collect();
    }
}

/// Has the report saved and printed if the run ends early. All ranks must call it, rank 0 with its writer.
///
/// Should rank 0 be the one that is lost, another rank completes the report that it last saved.
pub fn guard_report(all: &Group, writer: Option<&ReportWriter>, job: &Job, watchdog: &Watchdog) {
    let saved_as =
        writer.map(|writer| (writer.store.path().as_os_str().to_owned(), writer.report().run.id.clone()));
    let (path, run_id) = all.broadcast(saved_as);
    let path = PathBuf::from(path);
    let live = writer.map(|writer| (Arc::clone(&writer.report), writer.store.clone(), writer.started));
    let criteria = Arc::clone(&job.criteria);
    let print = Arc::clone(&job.print_interrupted);
    let conclude = move |report: &mut Report, store: &Store, Interruption { outcome, lost }| {
        report.run.outcome = outcome;
        report.run.lost = lost;
        analyse(report, &criteria);
        // Side by side, since the launcher may soon kill the job and either may block. The message about the
        // interruption matters more than a failure of theirs.
        thread::scope(|scope| {
            scope.spawn(|| store.save_unfinished(report));
            let _ = print(report);
        });
    };
    watchdog.on_interruption(move |interruption| match &live {
        Some((report, store, started)) => {
            let Some(mut report) = lock_soon(report).filter(|report| !report.run.complete) else { return };
            report.run.seconds = started.elapsed().as_secs_f64();
            conclude(&mut report, store, interruption);
            // The main thread may wake up, and must not save over this.
            mem::forget(report);
        }
        None => {
            let saved = path.is_file().then(|| Report::load(&path).ok()).flatten();
            let Some(mut report) = saved.filter(|report| report.run.id == run_id && !report.run.complete)
            else {
                return;
            };
            let store = Store::own(path.clone());
            conclude(&mut report, &store, interruption);
        }
    });
}

/// The main thread holds the report while it saves, and for ever if it crashed then.
fn lock_soon(report: &Mutex<Report>) -> Option<MutexGuard<'_, Report>> {
    let began = Instant::now();
    while began.elapsed() < LOCK_TIMEOUT {
        if let Ok(report) = report.try_lock() {
            return Some(report);
        }
        thread::sleep(Duration::from_millis(1));
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 60 cases of two seconds are followed by a save, and the share of the run that those take.
    fn saves(seconds_per_result: f64) -> (usize, f64) {
        let mut budget = SaveBudget::default();
        let mut count = 0;
        for results in 1..=60 {
            if budget.allows(results, 2.0 * results as f64 + budget.spent) {
                budget.spend(results, seconds_per_result * results as f64);
                count += 1;
            }
        }
        (count, budget.spent / (120.0 + budget.spent))
    }

    #[test]
    fn a_small_report_is_saved_after_every_case_and_a_large_one_within_its_share() {
        assert_eq!(saves(1e-4).0, 60);
        let (count, share) = saves(0.02);
        assert!(count > 3 && share <= SAVING_SHARE, "{count} saves take {share}");
        assert_eq!(saves(1.0).0, 1);
    }
}
