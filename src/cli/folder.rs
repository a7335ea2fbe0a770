//! Reading the reports that a command names, one by one or by their folder.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::Result;
use itertools::Itertools;

use crate::{
    error::{Usage, say, usage},
    files::open_input,
    report::{Finding, Kind, Label, Report, Roster, Setup},
    types::{DeviceKind, HostList},
    verdict::Merger,
};

/// The file in which `slurm/acceptance` lists the hosts that it sent a job to.
const ROSTER: &str = "roster";
/// Far more than the longest host list that is accepted.
const LARGEST_ROSTER_BYTES: u64 = 16 << 20;

/// The `.json` files in a folder and the folders in it, in the order of their names. Hidden ones are left out.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map_ok(|entry| entry.path()).try_collect());
    let paths: Vec<PathBuf> =
        paths.map_err(|error| Usage(format!("cannot read the folder {}: {error}", folder.display())))?;
    let is_hidden =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let is_json = |path: &Path| path.extension().is_some_and(|suffix| suffix.eq_ignore_ascii_case("json"));
    Ok(paths
        .into_iter()
        .filter(|path| !is_hidden(path) && (is_json(path) || path.is_dir()))
        .sorted()
        .collect())
}

fn reports_in(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(entries(folder)?.into_iter().filter(|path| !path.is_dir()).collect())
}

pub fn warn(error: &anyhow::Error) {
    say(format!("tpbench: warning: {error:#}"));
}

/// What a report is, for a message. Only reports with the same words belong together.
pub fn description(report: &Report) -> String {
    if report.is_drill() {
        "drill".to_owned()
    } else if report.results.iter().any(|record| record.labels.contains(&Label::ScriptedClock)) {
        "run on a scripted clock".to_owned()
    } else {
        report.kind.to_string()
    }
}

pub fn pass_over(file: &Path, description: &str) {
    say(format!("tpbench: note: {} is a {description}, so it is passed over", file.display()));
}

/// What a report must have in common with those that it is merged or compared with.
pub struct Sort {
    file: PathBuf,
    description: String,
    device: Option<DeviceKind>,
}

impl Sort {
    pub fn of(file: &Path, report: &Report) -> Self {
        let device = report.ranks.first().map(|rank| rank.device.kind);
        Self { file: file.to_owned(), description: description(report), device }
    }

    /// A drill's fault is no real host's.
    pub fn require_same_kind(&self, other: &Self) -> Result<()> {
        if self.description != other.description {
            usage!(
                "{} is a {} and {} a {}, which are not judged together: leave one of them out",
                self.file.display(),
                self.description,
                other.file.display(),
                other.description
            );
        }
        Ok(())
    }

    /// Only runs are merged, and a merged rank has one device.
    fn require_mergeable(&self, other: &Self, kind: Kind) -> Result<()> {
        self.require_same_kind(other)?;
        if let Some((own, others)) = self.device.zip(other.device).filter(|(own, others)| own != others) {
            let [one, other] = [self, other].map(|sort| sort.file.display());
            usage!("{one} ran on {own} and {other} on {others}: merge one kind of device at a time");
        }
        let fix = match kind {
            Kind::Run => return Ok(()),
            Kind::Profile => "join profiles with `tpbench roofline --ncu FILE...`",
            _ => "name one at a time",
        };
        usage!("each of these reports is a {kind}, and only runs are merged: {fix}")
    }
}

/// The reports that `paths` lead to, merged. They are read one at a time.
///
/// A file that is named must be readable, and of the others' kind. In a folder, an unreadable file gives a warning,
/// and all that is not a real run is passed over with a note, unless the folder holds nothing else.
pub fn load(paths: &[PathBuf]) -> Result<Report> {
    let mut merger = Merger::new();
    let mut previous: Option<Sort> = None;
    let mut add = |file: &Path, report: Report| {
        let sort = Sort::of(file, &report);
        if let Some(previous) = &previous {
            previous.require_mergeable(&sort, report.kind)?;
        }
        previous = Some(sort);
        merger.add(report)
    };
    let mut files = Vec::new();
    let mut unreadable = Vec::new();
    let mut others = Vec::new();
    for path in paths {
        let is_folder = path.is_dir();
        for file in if is_folder { reports_in(path)? } else { vec![path.clone()] } {
            match Report::load(&file) {
                Ok(report) if is_folder && !report.is_real_run() => others.push(Sort::of(&file, &report)),
                Ok(report) => add(&file, report)?,
                Err(error) if is_folder => {
                    warn(&error);
                    unreadable.push(error);
                }
                Err(error) => return Err(error),
            }
            files.push(file);
        }
    }
    for Sort { file, description, .. } in &others {
        if others.len() == files.len() {
            add(file, Report::load(file)?)?;
        } else {
            pass_over(file, description);
        }
    }
    let Some(mut report) = merger.finish()? else {
        let folders = paths.iter().map(|path| path.display()).join(", ");
        usage!(
            "{folders} holds no readable report: name the folder that has the .json files, once a job has run"
        );
    };
    for error in unreadable {
        report.run.notes.push(Finding::new(Setup::Unreadable { error: format!("{error:#}") }));
    }
    for folder in files.iter().filter_map(|file| file.parent()).unique() {
        report.roster.extend(&roster(folder, &files)?);
    }
    Ok(report)
}

/// A folder's roster. It applies only if all its reports are among `files`, so that one can be read by itself.
fn roster(folder: &Path, files: &[PathBuf]) -> Result<Roster> {
    let path = folder.join(ROSTER);
    let Some(file) = fs::metadata(&path).ok().filter(|file| file.is_file()) else {
        return Ok(Roster::default());
    };
    let named = files.iter().filter(|file| file.parent() == Some(folder)).unique().count();
    if named < reports_in(&Path::new(".").join(folder))?.len() {
        return Ok(Roster::default());
    }
    if file.len() > LARGEST_ROSTER_BYTES {
        usage!("the roster {} is too large to be a list of hosts: remove it", path.display());
    }
    let hosts = open_input(&path)
        .and_then(io::read_to_string)
        .map_err(|error| error.to_string())
        .and_then(|text| text.parse());
    let HostList(hosts) =
        hosts.map_err(|error| Usage(format!("cannot read the roster {}: {error}", path.display())))?;
    Ok(Roster { hosts, ..Roster::default() })
}
