//! Reports that wait to be merged. A folder can hold gigabytes of them, so their results wait in a temporary file.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
    io::{Read, Seek, SeekFrom, Write},
    mem,
};

use anyhow::{Context, Result};
use itertools::Itertools;
use tempfile::SpooledTempFile;

use super::{coverage, identity::runs};
use crate::report::{Gap, Record, Report};

/// Up to this many bytes of results stay in memory, and need no temporary file.
const SPOOLED_BYTES: usize = 16 << 20;

pub struct Shelf {
    file: SpooledTempFile,
    /// A number for each case's name.
    cases: HashMap<String, usize>,
}

/// A report without its results.
pub struct Shelved {
    pub report: Report,
    pub gaps: Vec<Gap>,
    pub results: Vec<Ticket>,
}

/// What fetches one result from the shelf.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub case: usize,
    start: u64,
    length: usize,
    /// The same for two copies of a result.
    fingerprint: u64,
}

impl Shelf {
    pub fn new() -> Self {
        Self { file: SpooledTempFile::new(SPOOLED_BYTES), cases: HashMap::new() }
    }

    pub fn put(&mut self, mut report: Report) -> Result<Shelved> {
        let gaps = coverage::gaps(&report);
        let end = self.file.seek(SeekFrom::End(0))?;
        let mut json = Vec::new();
        let mut results = Vec::with_capacity(report.results.len());
        for record in mem::take(&mut report.results) {
            let before = json.len();
            serde_json::to_writer(&mut json, &record)?;
            let fingerprint = fingerprint(&record);
            let next = self.cases.len();
            let case = *self.cases.entry(record.name).or_insert(next);
            results.push(Ticket {
                case,
                start: end + before as u64,
                length: json.len() - before,
                fingerprint,
            });
        }
        let fix = "cannot keep the reports in a temporary file: set TMPDIR to a folder with room for them";
        self.file.write_all(&json).context(fix)?;
        Ok(Shelved { report, gaps, results })
    }

    pub fn get(&mut self, ticket: Ticket) -> Result<Record> {
        let mut json = vec![0; ticket.length];
        self.file.seek(SeekFrom::Start(ticket.start))?;
        self.file.read_exact(&mut json)?;
        Ok(serde_json::from_str(str::from_utf8(&json)?)?)
    }
}

fn fingerprint(record: &Record) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&record.name, record.status).hash(&mut hasher);
    for (_, times) in record.member_times() {
        [times.min, times.median, times.p95].map(f64::to_bits).hash(&mut hasher);
    }
    hasher.finish()
}

/// The reports, such that no run counts twice. Single runs are preferred to a merged report that has no others.
pub fn without_repeats(all: Vec<Shelved>) -> Vec<Shelved> {
    let (merged, single): (Vec<_>, Vec<_>) = all.into_iter().partition(|own| own.report.merged.is_some());
    let mut kept: Vec<Shelved> = Vec::new();
    let mut ids = HashSet::new();
    for own in single {
        if ids.insert(own.report.run.id.clone()) {
            kept.push(own);
        } else if !kept.iter().any(|other| repeats(&own, other)) {
            kept.retain(|other| !repeats(other, &own));
            kept.push(own);
        }
    }
    for own in merged.into_iter().sorted_by_key(|own| Reverse(runs(&own.report).len())) {
        let its_runs: HashSet<_> = runs(&own.report).into_iter().collect();
        let known: HashSet<_> = kept.iter().flat_map(|other| runs(&other.report)).collect();
        if !its_runs.is_subset(&known) {
            kept.retain(|other| !runs(&other.report).iter().all(|run| its_runs.contains(run)));
            kept.push(own);
        }
    }
    kept
}

/// Whether `own` is a copy of `other`, or an earlier state of the same run.
fn repeats(own: &Shelved, other: &Shelved) -> bool {
    let hosts = own.report.ranks.iter().map(|rank| &rank.host);
    own.report.run.id == other.report.run.id
        && hosts.eq(other.report.ranks.iter().map(|rank| &rank.host))
        && own.results.len() <= other.results.len()
        && own.report.run.complete <= other.report.run.complete
        && own.results.iter().zip(&other.results).all(|(own, others)| own.fingerprint == others.fingerprint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_come_back_unchanged_from_memory_and_from_the_file() {
        let report = Report::fixture();
        let mut shelf = Shelf { file: SpooledTempFile::new(100_000), ..Shelf::new() };
        let mut tickets = Vec::new();
        while !shelf.file.is_rolled() {
            tickets.push(shelf.put(report.clone()).unwrap().results);
            for own in &tickets {
                assert_eq!(
                    own.iter().map(|&ticket| shelf.get(ticket).unwrap()).collect_vec(),
                    report.results
                );
            }
        }
        assert!(tickets.len() > 1);
    }
}
