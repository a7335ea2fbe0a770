//! From files and folders to numbered processes. The files are read in parallel.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::{Read, Seek},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use flate2::read::MultiGzDecoder;
use itertools::Itertools;
use rayon::prelude::*;

use super::{
    events::{Catalogue, Process, label},
    json::Stream,
    kineto, nsys,
    steps::last_number,
};
use crate::{
    error::{Usage, say, usage},
    files::{decoded, open_input},
    types::format_bytes,
};

const SUFFIXES: [&str; 4] = [".json", ".json.gz", ".sqlite", ".nsys-rep"];
const LARGEST_BYTES: u64 = 64 << 30;
/// A gzip file may unpack to this many times its size, or to `SMALL_BYTES`. Real traces come to about 15 times.
const MOST_EXPANSION: u64 = 200;
const SMALL_BYTES: u64 = 256 << 20;
const MOST_RANKS: usize = 1 << 20;
/// A GPU with less than this share of the events of its file's busiest one is no rank. A process often touches GPU 0.
const STRAY_SHARE: f64 = 0.01;
const RECORD: &str = "record a trace with torch.profiler.profile(activities=[CPU, CUDA]) and export_chrome_trace(), \
    or with nsys profile --trace=cuda,nvtx --export=sqlite";

/// The processes in rank order, and why any file of a folder was left out.
pub fn all(paths: &[PathBuf], catalogue: &Catalogue) -> Result<(Vec<Process>, Vec<String>)> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            files.extend(traces_in(path)?.into_iter().map(|file| (file, true)));
        } else {
            files.push((path.clone(), false));
        }
    }
    let files =
        files.into_iter().unique_by(|(file, _)| file.canonicalize().unwrap_or(file.clone())).collect_vec();
    let outcomes: Vec<_> = files.par_iter().map(|(file, _)| one(file, catalogue)).collect();
    let mut processes = Vec::new();
    let mut errors = Vec::new();
    for ((file, is_in_folder), outcome) in files.iter().zip(outcomes) {
        match outcome {
            Ok(read) => processes.extend(read),
            // A limit on all files together is no fault of this one.
            Err(error) if error.is::<Usage>() => return Err(error),
            Err(error) if *is_in_folder => errors.push(format!("cannot use {}: {error:#}", file.display())),
            Err(error) => usage!("cannot use {}: {error:#}; {RECORD}", file.display()),
        }
    }
    if processes.is_empty() {
        let folders = paths.iter().map(|path| path.display()).join(", ");
        let none = format!("{folders} holds no {} file", SUFFIXES.join(", "));
        usage!("{}; {RECORD}", errors.first().unwrap_or(&none));
    }
    for error in &errors {
        say(format!("tpbench: warning: {error}"));
    }
    Ok((numbered(processes)?, errors))
}

/// A folder's traces, with `rank10` after `rank9`. A `.nsys-rep` gives way to its export.
fn traces_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map_ok(|entry| entry.path()).try_collect());
    let paths: Vec<PathBuf> =
        paths.map_err(|error| Usage(format!("cannot read the folder {}: {error}", folder.display())))?;
    let is_trace = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_exported = name.ends_with(".nsys-rep") && path.with_extension("sqlite").exists();
        !name.starts_with('.') && !is_exported && SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
    };
    Ok(paths
        .into_iter()
        .filter(is_trace)
        .sorted_by_key(|path| (path.as_os_str().len(), path.clone()))
        .collect())
}

/// A file's first bytes decide its format.
fn one(path: &Path, catalogue: &Catalogue) -> Result<Vec<Process>> {
    let metadata = fs::metadata(path)?;
    let bytes = metadata.len();
    ensure!(metadata.is_file(), "it is not a file");
    ensure!(
        bytes <= LARGEST_BYTES,
        "it has {}, and the limit is {}",
        format_bytes(bytes as usize),
        format_bytes(LARGEST_BYTES as usize)
    );
    let mut file = open_input(path)?;
    let mut start = Vec::new();
    file.by_ref().take(16).read_to_end(&mut start)?;
    file.rewind()?;
    let mut processes = if start.starts_with(b"SQLite format 3") {
        nsys::read(path, catalogue)?
    } else if path.extension().is_some_and(|suffix| suffix.eq_ignore_ascii_case("nsys-rep")) {
        nsys::convert(path, catalogue)?
    } else if start.starts_with(&[0x1f, 0x8b]) {
        let most_bytes = (MOST_EXPANSION * bytes).clamp(SMALL_BYTES, LARGEST_BYTES);
        kineto::read(Stream::new(decoded(MultiGzDecoder::new(file)), most_bytes), catalogue)?
    } else {
        kineto::read(Stream::new(decoded(file), LARGEST_BYTES), catalogue)?
    };
    let most = processes.iter().map(|process| process.events.len()).max().unwrap_or(0);
    processes.retain(|process| process.events.len() as f64 >= STRAY_SHARE * most as f64);
    ensure!(most > 0, "it has no GPU events");

    let name = label(&path.file_name().unwrap_or_default().to_string_lossy());
    let is_alone = processes.len() == 1;
    for process in &mut processes {
        process.file = label(&path.to_string_lossy());
        // A file of several ranks has its launcher's rank, which is none of theirs.
        process.rank = process.rank.or_else(|| rank_in(&name)).filter(|_| is_alone);
        process.world_size = process.world_size.filter(|_| is_alone);
        ensure!(
            process.rank.max(process.world_size) < Some(MOST_RANKS),
            "its job passes the limit of {MOST_RANKS} ranks"
        );
    }
    Ok(processes)
}

/// The number in a name such as `rank12.sqlite` or `job_rank-12.json`.
fn rank_in(name: &str) -> Option<usize> {
    let after = name.split_once("rank")?.1.trim_start_matches(['-', '_']);
    last_number(after.split(|letter: char| !letter.is_ascii_digit()).next()?)
}

/// Processes whose traces give no rank get the lowest free numbers, in order.
fn numbered(mut processes: Vec<Process>) -> Result<Vec<Process>> {
    let mut files = HashMap::new();
    for Process { rank, file, .. } in &processes {
        if let Some(rank) = *rank
            && let Some(other) = files.insert(rank, file)
        {
            usage!("{other} and {file} are both of rank {rank}: name the files of one recording of one job");
        }
    }
    let taken: HashSet<usize> = files.into_keys().collect();
    let mut free = (0..).filter(|rank| !taken.contains(rank));
    for process in processes.iter_mut().filter(|process| process.rank.is_none()) {
        process.rank = free.next();
    }
    processes.sort_by_key(|process| process.rank);
    Ok(processes)
}
