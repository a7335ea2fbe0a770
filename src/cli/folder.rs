//! Reading the reports that a command names, one by one or by their folder.

use std::{
    fs, io, mem,
    path::{Path, PathBuf},
};

use anyhow::Result;
use itertools::Itertools;

use crate::{
    error::{Usage, say, usage},
    files::open_input,
    report::{Finding, Kind, Label, Report, Roster, Setup},
    types::HostList,
    verdict::merge,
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

pub fn reports_in(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(entries(folder)?.into_iter().filter(|path| !path.is_dir()).collect())
}

pub fn warn(error: &anyhow::Error) {
    say(format!("tpbench: warning: {error:#}"));
}

/// The reports that a command's paths lead to.
#[derive(Default)]
pub struct Found {
    pub reports: Vec<(PathBuf, Report)>,
    /// The files of a folder that could not be read.
    pub unreadable: Vec<(PathBuf, anyhow::Error)>,
    /// Every file that was looked at.
    files: Vec<PathBuf>,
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

/// A file that is named must be readable, and of the others' kind. In a folder, an unreadable file gives a warning,
/// and all that is not a real run is passed over with a note, unless the folder holds nothing else.
pub fn find(paths: &[PathBuf]) -> Result<Found> {
    let mut found = Found::default();
    let mut others = Vec::new();
    for path in paths {
        let is_folder = path.is_dir();
        for file in if is_folder { reports_in(path)? } else { vec![path.clone()] } {
            found.files.push(file.clone());
            match Report::load(&file) {
                Ok(report) if is_folder && !report.is_real_run() => others.push((file, report)),
                Ok(report) => found.reports.push((file, report)),
                Err(error) if is_folder => {
                    warn(&error);
                    found.unreadable.push((file, error));
                }
                Err(error) => return Err(error),
            }
        }
    }
    if found.reports.is_empty() && found.unreadable.is_empty() {
        found.reports = mem::take(&mut others);
    }
    for (file, report) in &others {
        pass_over(file, report);
    }
    require_one_kind(&found.reports)?;
    Ok(found)
}

pub fn pass_over(file: &Path, report: &Report) {
    say(format!("tpbench: note: {} is a {}, so it is passed over", file.display(), description(report)));
}

/// The reports that [`find`] finds, merged.
pub fn load(paths: &[PathBuf]) -> Result<Report> {
    let Found { reports, unreadable, files } = find(paths)?;
    let reports = reports.into_iter().map(|(_, report)| report).collect_vec();
    if let [first, _, ..] = &reports[..]
        && first.kind != Kind::Run
    {
        let fix = match first.kind {
            Kind::Profile => "join profiles with `tpbench roofline --ncu FILE...`",
            _ => "name one at a time",
        };
        usage!("each of these reports is a {}, and only runs are merged: {fix}", first.kind);
    }
    let Some(mut report) = merge(reports) else {
        let folders = paths.iter().map(|path| path.display()).join(", ");
        usage!(
            "{folders} holds no readable report: name the folder that has the .json files, once a job has run"
        );
    };
    for (_, error) in unreadable {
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

/// A drill's fault is no real host's, and a merged rank has one device.
fn require_one_kind(reports: &[(PathBuf, Report)]) -> Result<()> {
    for ((one_file, one), (other_file, other)) in reports.iter().tuple_windows() {
        require_same_kind([(one_file, one), (other_file, other)])?;
        if let Some((own, others)) = one.ranks.first().zip(other.ranks.first())
            && own.device.kind != others.device.kind
        {
            usage!(
                "{} ran on {} and {} on {}: merge one kind of device at a time",
                one_file.display(),
                own.device.kind,
                other_file.display(),
                others.device.kind
            );
        }
    }
    Ok(())
}

pub fn require_same_kind(reports: [(&Path, &Report); 2]) -> Result<()> {
    let [(one, kind), (other, unlike)] = reports.map(|(file, report)| (file.display(), description(report)));
    if kind != unlike {
        usage!(
            "{one} is a {kind} and {other} a {unlike}, which are not judged together: leave one of them out"
        );
    }
    Ok(())
}
