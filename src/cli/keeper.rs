//! Rank 0's report, saved as it grows.

use std::time::Instant;

use anyhow::Result;
use itertools::Itertools;

use super::{
    args::{Cli, Command},
    print, roofline,
    shared::Shared,
};
use crate::{
    analysis::{Criteria, analyse},
    error::Exit,
    report::{Health, Outcome, Record, Report, Spent, Status, Store},
    world::Watchdog,
};

pub struct Keeper<'a> {
    report: Report,
    store: Store,
    started: Instant,
    criteria: Criteria,
    watchdog: &'a Watchdog,
    /// Whether a save has failed since the first.
    troubled: bool,
}

impl<'a> Keeper<'a> {
    /// Saves at once, so that an output that cannot be written is found before any measuring.
    pub fn start(report: Report, shared: &Shared, started: Instant, watchdog: &'a Watchdog) -> Result<Self> {
        let mut keeper = Self {
            store: Store::new(shared.output.as_deref(), &report.run),
            report,
            started,
            criteria: shared.criteria(),
            watchdog,
            troubled: false,
        };
        keeper.save().map(|()| keeper)
    }

    fn save(&mut self) -> Result<()> {
        self.report.run.seconds = self.started.elapsed().as_secs_f64();
        analyse(&mut self.report, &self.criteria);
        let (mut at_timeout, store) = (self.report.clone(), self.store.clone());
        if !at_timeout.run.complete {
            at_timeout.run.outcome = Outcome::TimedOut;
        }
        // The message about the stall matters more than this one's failure.
        self.watchdog.on_expiry(move || _ = store.save(&at_timeout));
        self.store.save(&self.report)
    }

    /// A disk that fills up does not stop the run: the summary still shows every result, and room may come back.
    pub fn add(&mut self, records: Vec<Record>, health: Vec<Option<Health>>) {
        self.report.ranks.iter_mut().zip(health).for_each(|(rank, health)| rank.health = health);
        self.report.results.extend(records);
        if let Some(error) = self.save().err().filter(|_| !std::mem::replace(&mut self.troubled, true)) {
            tracing::warn!("going on without saving: {error:#}");
        }
    }

    pub fn finish(mut self, cli: &Cli, spent: Option<Spent>) -> Result<Exit> {
        let format = cli.shared.format;
        let (outcome, exit) = match (cli.shared.exit(&self.report), self.report.count(Status::Passed)) {
            (Exit::Fine, 0) => (Outcome::NothingRan, Exit::Broken),
            (Exit::Fine, _) => (Outcome::Passed, Exit::Fine),
            (exit, _) => (Outcome::Failed, exit),
        };
        (self.report.run.outcome, self.report.run.complete, self.report.run.spent) = (outcome, true, spent);
        let saved = self.save();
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
        if let Some(Command::Roofline(options)) = &cli.command {
            roofline::save_plots(options, &self.report, self.store.path())?;
        }
        Ok(exit)
    }
}
