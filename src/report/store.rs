//! Where and when a report is saved.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{Report, Run};
use crate::{error::say, files};

/// The place of a report.
#[derive(Clone)]
pub struct Store {
    path: PathBuf,
    /// Whether the file had contents before this run.
    was_occupied: bool,
}

impl Store {
    /// `output`, or a file under `results/` whose name no other run has.
    pub fn new(output: Option<&Path>, run: &Run) -> Self {
        let default = || {
            let started = run.started.strftime("%Y%m%d-%H%M%S");
            PathBuf::from(format!("results/tpbench-{started}-{}.json", &run.id[..8]))
        };
        let path = output.map_or_else(default, Path::to_owned);
        Self { was_occupied: fs::metadata(&path).is_ok_and(|file| file.len() > 0), path }
    }

    /// A file that is this run's to replace.
    pub fn own(path: PathBuf) -> Self {
        files::release_input(&path);
        Self { path, was_occupied: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the file holds an earlier run's report, and this run has no result to put in its place.
    fn keeps_earlier(&self, report: &Report) -> bool {
        self.was_occupied && report.results.is_empty()
    }

    /// Saves a run that goes on. A stream, which takes only one report, and an earlier report are only checked.
    pub fn save_progress(&self, report: &Report) -> Result<()> {
        if self.keeps_earlier(report) || files::is_stream(&self.path) {
            return files::require_writable(&self.path).with_context(|| self.cannot_write());
        }
        self.save(report)
    }

    /// Saves a run that has ended early. Without a result it goes beside an earlier report, which alone would make
    /// the machine look healthy.
    pub fn save_unfinished(&self, report: &Report) -> Result<()> {
        if !self.keeps_earlier(report) || files::is_stream(&self.path) {
            return self.save(report);
        }
        let beside = Self::own(self.path.with_extension("unfinished.json"));
        beside.save(report)?;
        say(format!("report: {}, since {} is an earlier run's", beside.path.display(), self.path.display()));
        Ok(())
    }

    pub fn save(&self, report: &Report) -> Result<()> {
        self.write(&(serde_json::to_string_pretty(report)? + "\n"))
    }

    /// Saves a report that is already rendered.
    pub fn write(&self, text: &str) -> Result<()> {
        files::write_atomically(&self.path, text.as_bytes()).with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write the report to {} (choose another file with --output)", self.path.display())
    }
}
