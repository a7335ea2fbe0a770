//! Reading the reports that a command names, one by one or by their folder.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use itertools::Itertools;

use crate::{
    error::{Usage, usage},
    files::say,
    report::{Finding, FindingCode, Report, Roster, Severity},
    types::HostList,
    verdict::merge,
};

/// The file in which `slurm/acceptance` lists the hosts that it sent a job to.
const ROSTER: &str = "roster";
/// Far more than the longest host list that is accepted.
const LARGEST_ROSTER_BYTES: u64 = 16 << 20;

/// Several reports as one.
pub struct Loaded {
    pub report: Report,
    /// The files that it came from.
    pub files: Vec<PathBuf>,
}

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

/// A file that is named must be readable. One that is only in a named folder becomes a warning if it is not.
pub fn load(paths: &[PathBuf]) -> Result<Loaded> {
    let mut reports = Vec::new();
    let mut files = Vec::new();
    let mut unreadable = Vec::new();
    for path in paths {
        let is_folder = path.is_dir();
        for file in if is_folder { reports_in(path)? } else { vec![path.clone()] } {
            match Report::load(&file) {
                Ok(report) => reports.push((file.clone(), report)),
                Err(error) if is_folder => unreadable.push(error),
                Err(error) => return Err(error),
            }
            files.push(file);
        }
    }
    unreadable.iter().for_each(warn);
    require_one_kind(&reports)?;
    let Some(mut report) =
        merge(Report::without_repeats(reports.into_iter().map(|(_, report)| report).collect()))
    else {
        let folders = paths.iter().map(|path| path.display()).join(", ");
        usage!(
            "{folders} holds no readable report: name the folder that has the .json files, once a job has run"
        );
    };
    report.run.notes.extend(unreadable.iter().map(|error| Finding {
        code: FindingCode::NotMeasured,
        severity: Severity::Warning,
        ranks: Vec::new(),
        message: format!("{error:#}"),
    }));
    for folder in files.iter().filter_map(|file| file.parent()).unique() {
        report.roster.extend(&roster(folder, &files)?);
    }
    Ok(Loaded { report, files })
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
    let hosts = fs::read_to_string(&path).map_err(|error| error.to_string()).and_then(|text| text.parse());
    let HostList(hosts) =
        hosts.map_err(|error| Usage(format!("cannot read the roster {}: {error}", path.display())))?;
    Ok(Roster { hosts, ..Roster::default() })
}

/// A merged rank has one device, and a profile has no ranks to merge by.
fn require_one_kind(reports: &[(PathBuf, Report)]) -> Result<()> {
    let kinds = reports
        .iter()
        .map(|(file, report)| (file.display(), report.ranks.first().map(|rank| rank.device.kind)));
    for pair in kinds.collect_vec().windows(2) {
        match pair {
            [(file, None), _] | [_, (file, None)] => {
                usage!("{file} is an imported profile: join profiles with `tpbench roofline --ncu FILE...`")
            }
            [(one, Some(kind)), (other, Some(unlike))] if kind != unlike => {
                usage!("{one} ran on {kind} and {other} on {unlike}: merge one kind of device at a time")
            }
            _ => {}
        }
    }
    Ok(())
}
