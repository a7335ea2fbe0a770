//! `report`, `compare` and `schema`, which are about saved reports and start neither MPI nor CUDA.

use std::{path::PathBuf, slice};

use anyhow::Result;
use serde::Serialize;

use super::{
    folder::{self, Loaded},
    output::deliver,
    print,
    shared::Shared,
};
use crate::{
    error::{Exit, usage},
    render,
    render::{Format, View},
    report::Report,
    verdict::{analyse, compare, compare::Change, history::Collector},
};

pub fn report(paths: &[PathBuf], shared: &Shared) -> Result<Exit> {
    let Loaded { mut report, files } = folder::load(paths)?;
    analyse(&mut report, &shared.criteria());
    deliver(&report, &files, shared)
}

/// Two files or folders are compared with each other. More of them, or the entries of one folder, make a history.
pub fn compare(paths: &[PathBuf], shared: &Shared) -> Result<Exit> {
    if !matches!(shared.format, Format::Text | Format::Json | Format::Html) {
        usage!("compare has no {} form: use --format text, json or html", shared.format);
    }
    let regressed = match paths {
        [old, new] => compare_two(old, new, shared)?,
        [folder] if folder.is_dir() => history(&folder::entries(folder)?, true, shared)?,
        [file] => usage!(
            "there is nothing to compare {} with: name two or more reports, or a folder",
            file.display()
        ),
        _ => history(paths, false, shared)?,
    };
    Ok(if regressed { Exit::WrongResult } else { Exit::Fine })
}

/// A report, or a folder's reports as one fleet.
fn judged(path: &PathBuf, shared: &Shared) -> Result<Report> {
    let mut report =
        if path.is_dir() { folder::load(slice::from_ref(path))?.report } else { Report::load(path)? };
    analyse(&mut report, &shared.criteria());
    Ok(report)
}

fn print_as<T: Serialize>(format: Format, found: &T, show: fn(&T, View) -> Result<String>) -> Result<()> {
    print(&match format {
        Format::Json => render::json(found)?,
        Format::Html => show(found, View::Html)?,
        _ => show(found, View::Text)?,
    })
}

fn compare_two(old: &PathBuf, new: &PathBuf, shared: &Shared) -> Result<bool> {
    let before = judged(old, shared)?;
    let after = judged(new, shared)?;
    folder::require_same_kind([(old, &before), (new, &after)])?;
    let comparison = compare::compare(&before, &after, &shared.criteria());
    if comparison.cases.iter().all(|case| case.change == Change::Unmatched) {
        usage!(
            "{} and {} have no measured case in common: compare runs of one command",
            old.display(),
            new.display()
        );
    }
    print_as(shared.format, &comparison, render::comparison).map(|()| comparison.regressed)
}

fn history(paths: &[PathBuf], is_folder: bool, shared: &Shared) -> Result<bool> {
    let mut collector = Collector::new(shared.tolerance);
    for path in paths {
        match judged(path, shared) {
            Ok(report) if !report.is_real_run() && is_folder => folder::pass_over(path, &report),
            Ok(report) if !report.is_real_run() => {
                usage!(
                    "{} is a {}, and a history has only runs: leave it out",
                    path.display(),
                    folder::description(&report)
                )
            }
            Ok(report) => collector.add(&report),
            Err(error) if is_folder => folder::warn(&error),
            Err(error) => return Err(error),
        }
    }
    let history = collector.finish();
    if history.hardware.is_empty() && history.hosts.is_empty() {
        usage!(
            "no GPU, CPU rank or link has the same case in two of these reports: give runs of one command on the same hosts"
        );
    }
    print_as(shared.format, &history, render::history).map(|()| history.regressed)
}

pub fn schema() -> Result<Exit> {
    print(&(serde_json::to_string_pretty(&schemars::schema_for!(Report))? + "\n"))?;
    Ok(Exit::Fine)
}
