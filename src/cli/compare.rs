//! `tpbench compare`: two reports side by side, or a history of many.

use std::{path::PathBuf, slice};

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::{
    folder::{self, Sort},
    print,
};
use crate::{
    error::{Exit, usage},
    flags::FleetJudging,
    render,
    render::View,
    report::Report,
    trace,
    verdict::{Criteria, analyse, compare, compare::Change, history::Collector},
};

/// What changed between two saved reports, or over many
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  tpbench compare before.json after.json --tolerance 3%")]
pub struct Options {
    /// Two reports or folders to compare. More of them, or one folder of runs, give a history
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// What goes to standard output
    #[arg(long, default_value = "text")]
    format: Format,
    #[command(flatten)]
    judging: FleetJudging,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Text,
    Tables,
    Markdown,
    Html,
    Json,
}

impl Format {
    fn print<T: Serialize>(self, found: &T, show: fn(&T, View) -> Result<String>) -> Result<()> {
        print(&match self {
            Self::Text => show(found, View::Text),
            Self::Tables => show(found, View::Tables),
            Self::Markdown => show(found, View::Markdown),
            Self::Html => show(found, View::Html),
            Self::Json => render::json(found),
        }?)
    }
}

/// Two files or folders are compared with each other. More of them, or the entries of one folder, make a history.
pub fn run(Options { files, format, judging }: &Options) -> Result<Exit> {
    let criteria = judging.criteria()?;
    let regressed = match &files[..] {
        [old, new] => compare_two(old, new, &criteria, *format)?,
        [folder] if folder.is_dir() => history(&folder::entries(folder)?, true, &criteria, *format)?,
        [file] => usage!(
            "there is nothing to compare {} with: name two or more reports, or a folder",
            file.display()
        ),
        _ => history(files, false, &criteria, *format)?,
    };
    Ok(if regressed { Exit::WrongResult } else { Exit::Fine })
}

/// A report, or a folder's reports as one fleet.
fn judged(path: &PathBuf, criteria: &Criteria) -> Result<Report> {
    let mut report = if path.is_dir() { folder::load(slice::from_ref(path))? } else { Report::load(path)? };
    analyse(&mut report, criteria);
    Ok(report)
}

fn compare_two(old: &PathBuf, new: &PathBuf, criteria: &Criteria, format: Format) -> Result<bool> {
    let before = judged(old, criteria)?;
    let after = judged(new, criteria)?;
    Sort::of(old, &before).require_same_kind(&Sort::of(new, &after))?;
    if let Some((old, new)) = before.trace.as_ref().zip(after.trace.as_ref()) {
        let comparison = trace::compare::compare(old, new, criteria.tolerance);
        return format.print(&comparison, render::traces).map(|()| comparison.regressed);
    }
    let comparison = compare::compare(&before, &after, criteria);
    if comparison.cases.iter().all(|case| case.change == Change::Unmatched) {
        usage!(
            "{} and {} have no measured case in common: compare runs of one command",
            old.display(),
            new.display()
        );
    }
    format.print(&comparison, render::comparison).map(|()| comparison.regressed)
}

fn history(paths: &[PathBuf], is_folder: bool, criteria: &Criteria, format: Format) -> Result<bool> {
    let mut collector = Collector::default();
    let mut merged_files = Vec::new();
    // When each run started, or `None` for a file that cannot be read.
    let mut starts = Vec::new();
    for path in paths {
        match judged(path, criteria) {
            Ok(report) if !report.is_real_run() && is_folder => {
                folder::pass_over(path, &folder::description(&report))
            }
            Ok(report) if !report.is_real_run() => {
                usage!(
                    "{} is a {}, and a history has only runs: leave it out",
                    path.display(),
                    folder::description(&report)
                )
            }
            Ok(report) if report.merged.is_some() && !path.is_dir() => merged_files.push(path),
            Ok(report) => {
                starts.push((path, Some(report.run.started)));
                collector.add(&report);
            }
            Err(error) if is_folder => {
                folder::warn(&error);
                starts.push((path, None));
            }
            Err(error) => return Err(error),
        }
    }
    // A merged file counts only if its runs are not there by themselves.
    for path in merged_files {
        let report = judged(path, criteria)?;
        if collector.add(&report) {
            starts.push((path, Some(report.run.started)));
        }
    }
    let history = collector.finish(unreadable_latest(starts));
    if history.hardware.is_empty() && history.hosts.is_empty() {
        usage!(
            "no GPU, CPU rank or link has the same case in two of these reports: give runs of one command on the same hosts, made without a profiler"
        );
    }
    format.print(&history, render::history).map(|()| history.regressed)
}

/// The unreadable files that come after the latest readable run: by name if the runs' names follow their order, and
/// otherwise by when they were written.
fn unreadable_latest(mut starts: Vec<(&PathBuf, Option<Timestamp>)>) -> Vec<String> {
    starts.sort();
    if !starts.iter().filter_map(|(_, started)| *started).is_sorted() {
        starts.sort_by_key(|(path, _)| path.metadata().and_then(|file| file.modified()).ok());
    }
    starts
        .iter()
        .rev()
        .take_while(|(_, started)| started.is_none())
        .map(|(path, _)| path.display().to_string())
        .collect()
}
