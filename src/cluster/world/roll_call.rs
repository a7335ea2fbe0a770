//! Finding the ranks that hung or crashed, without MPI.
//!
//! MPI belongs to the main thread, which is the one that is stuck. So ranks leave files in a shared folder, and rank 0
//! reads them. At a timeout each rank answers whether it is waiting for others. A rank that crashes leaves its reason.
//! A rank in the middle of a long case leaves a note of a wrong result. If rank 0 itself is silent, the last rank reads the answers in its place.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Group, launcher};
use crate::{report::Lost, types::IdSet};

/// How long the reader waits for one more answer, on a fast file system.
const GRACE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(200);
/// A message names no more hosts than this. The report has them all.
const MOST_HOSTS: usize = 8;

/// What a rank was doing when its time ran out.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub(super) enum Answer {
    Waiting,
    Working,
}

#[derive(Clone, Serialize, Deserialize)]
struct Node {
    host: String,
    slurm_node: Option<String>,
}

/// The result of a roll call.
pub(super) struct Absence {
    /// What is wrong, and what to check.
    pub message: String,
    pub lost: Vec<Lost>,
}

/// One rank's part in a job's roll call. The folder exists only while the job is failing.
pub(super) struct RollCall {
    folder: PathBuf,
    rank: usize,
    /// Each rank's node.
    nodes: Vec<Node>,
}

/// The files of a folder that are named by a rank, with their extensions.
fn by_rank(folder: &Path) -> impl Iterator<Item = (usize, PathBuf)> + use<> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter_map(|path| Some((path.file_stem()?.to_str()?.parse().ok()?, path)))
}

impl RollCall {
    /// All ranks must call it.
    pub fn new(all: &Group, parent: &Path) -> Self {
        let name: String = all.broadcast(Some(format!(".tpbench-{}", uuid::Uuid::new_v4())));
        let own = Node { host: launcher::host(), slurm_node: launcher::slurm_node() };
        Self { folder: parent.join(name), rank: all.rank(), nodes: all.all_gather(&own) }
    }

    pub fn is_root(&self) -> bool {
        self.rank == 0
    }

    fn deputy(&self) -> usize {
        self.nodes.len() - 1
    }

    fn answer_file(&self, rank: usize, answer: Answer) -> PathBuf {
        self.folder.join(format!("{rank}.{answer}"))
    }

    pub fn answer(&self, answer: Answer) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        fs::write(self.answer_file(self.rank, answer), "")
    }

    fn has_answered(&self, rank: usize) -> bool {
        [Answer::Waiting, Answer::Working].iter().any(|&answer| self.answer_file(rank, answer).exists())
    }

    /// Answers at a timeout. The rank that reads the answers gets the result. The others return only if it fails to
    /// end the job. A rank that is at fault and that rank 0 may not hear calls `blame_self`.
    pub fn call(&self, answer: Answer, what: &str, blame_self: impl FnOnce()) -> Option<Absence> {
        let began = Instant::now();
        let could_answer = self.answer(answer).is_ok();
        // The others' answers take about as long as this one, and queue up in the one folder.
        let timeout = GRACE + 2 * began.elapsed() + Duration::from_millis(self.nodes.len() as u64);
        if !self.is_root() {
            thread::sleep(timeout / 2);
            if answer == Answer::Working && !self.has_answered(0) {
                blame_self();
            }
            thread::sleep(timeout * 2);
            if self.rank != self.deputy() || self.has_answered(0) {
                thread::sleep(timeout * 3);
                while self.has_answered(0) || self.has_answered(self.deputy()) {
                    thread::sleep(timeout);
                }
                return None;
            }
        }
        let mut answers = self.read_answers(timeout);
        answers.insert(self.rank, answer);
        Some(self.absence(&answers, could_answer, what))
    }

    /// Reads until all ranks have answered, or none has for `timeout`.
    fn read_answers(&self, timeout: Duration) -> BTreeMap<usize, Answer> {
        let parse = |(rank, path): (usize, PathBuf)| Some((rank, path.extension()?.to_str()?.parse().ok()?));
        let mut answers = BTreeMap::new();
        let mut last_new = Instant::now();
        loop {
            let is_last_look = last_new.elapsed() > timeout;
            let known = answers.len();
            answers.extend(by_rank(&self.folder).filter_map(parse));
            if answers.len() == self.nodes.len() || (is_last_look && answers.len() == known) {
                return answers;
            }
            if answers.len() > known {
                last_new = Instant::now();
            }
            thread::sleep(POLL);
        }
    }

    fn absence(&self, answers: &BTreeMap<usize, Answer>, could_answer: bool, what: &str) -> Absence {
        let is_near = |rank: &usize| self.nodes[*rank].host == self.nodes[self.rank].host;
        // If no other host is heard from, the folder may not be shared.
        let is_shared = !answers.keys().all(is_near);
        let missing = (0..self.nodes.len()).filter(|rank| !answers.contains_key(rank));
        let silent: IdSet = missing.filter(|rank| could_answer && (is_shared || is_near(rank))).collect();
        let working: IdSet =
            answers.iter().filter(|(_, answer)| **answer == Answer::Working).map(|(&rank, _)| rank).collect();
        let blame = |ranks: IdSet, fault: &str| Absence {
            message: format!("{} {fault}. Check that node", self.name(&ranks)),
            lost: self.lost(ranks.iter().map(|&rank| (rank, format!("{fault}: {what}")))),
        };
        let blame_nobody = |message: &str| Absence { message: message.to_owned(), lost: Vec::new() };
        if !silent.is_empty() {
            blame(silent, "did not answer")
        } else if !working.is_empty() {
            blame(working, "did not arrive")
        } else if answers.len() == self.nodes.len() {
            blame_nobody("every rank is inside a transfer. Check the network and the GPUs")
        } else {
            blame_nobody(
                "no other host answered, and the report's folder may not be shared. Check the other nodes",
            )
        }
    }

    fn name(&self, ranks: &IdSet) -> String {
        let hosts = ranks.iter().map(|&rank| &self.nodes[rank].host).unique().collect_vec();
        format!(
            "rank{} {ranks} on {}{}",
            if ranks.len() > 1 { "s" } else { "" },
            hosts.iter().take(MOST_HOSTS).join(", "),
            if hosts.len() > MOST_HOSTS { " and more" } else { "" }
        )
    }

    /// One entry for each host, with the reason of its first rank.
    fn lost(&self, reasons: impl IntoIterator<Item = (usize, String)>) -> Vec<Lost> {
        let mut hosts = BTreeMap::new();
        for (rank, reason) in reasons.into_iter().sorted() {
            let Some(Node { host, slurm_node }) = self.nodes.get(rank).cloned() else { continue };
            let first = Lost { host: host.clone(), slurm_node, ranks: Vec::new(), reason, faulty: false };
            hosts.entry(host).or_insert(first).ranks.push(rank);
        }
        hosts.into_values().collect()
    }

    fn crash_folder(&self) -> PathBuf {
        self.folder.join("crashed")
    }

    /// Tells rank 0 of this rank's crash, and returns once it has saved the report or seems not to hear.
    pub fn tell_crash(&self, reason: &str) -> io::Result<()> {
        let note = self.crash_folder().join(self.rank.to_string());
        let draft = self.folder.join(format!("draft-{}", self.rank));
        let began = Instant::now();
        fs::create_dir_all(self.crash_folder())?;
        fs::write(&draft, reason)?;
        fs::rename(&draft, &note)?;
        let timeout = 2 * GRACE + 3 * began.elapsed();
        while note.exists() && (began.elapsed() < timeout || self.has_answered(0)) {
            thread::sleep(POLL);
        }
        fs::remove_file(&note)?;
        fs::remove_dir(self.crash_folder())?;
        fs::remove_dir(&self.folder)
    }

    pub fn has_crashes(&self) -> bool {
        by_rank(&self.crash_folder()).next().is_some()
    }

    /// The ranks that have told of a crash, and this one if it has a reason of its own.
    pub fn crashes(&self, own: Option<String>) -> Vec<Lost> {
        let told = by_rank(&self.crash_folder());
        let told = told.filter_map(|(rank, note)| Some((rank, fs::read_to_string(note).ok()?)));
        self.lost(told.chain(own.map(|reason| (self.rank, reason))))
    }

    /// Leaves a note for rank 0, which appears whole or not at all.
    pub fn leave_note(&self, note: &str) -> io::Result<()> {
        let name = format!("{}.{}", self.rank, uuid::Uuid::new_v4());
        let draft = self.folder.join(format!("draft-{name}"));
        fs::create_dir_all(self.note_folder())?;
        fs::write(&draft, note)?;
        fs::rename(draft, self.note_folder().join(name))
    }

    /// The notes that have come since the last call.
    pub fn take_notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for (_, file) in by_rank(&self.note_folder()) {
            notes.extend(fs::read_to_string(&file));
            let _ = fs::remove_file(file);
        }
        notes
    }

    fn note_folder(&self) -> PathBuf {
        self.folder.join("notes")
    }

    /// Removes the folder, which lets the other ranks end the job.
    pub fn close(&self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

#[cfg(test)]
mod tests {
    use super::{Answer::*, *};

    fn roll_call(folder: &Path, rank: usize) -> RollCall {
        let node = |host: &str| Node { host: host.to_owned(), slurm_node: Some(format!("slurm-{host}")) };
        RollCall { folder: folder.join("roll"), rank, nodes: ["a", "a", "b", "c"].map(node).into() }
    }

    #[test]
    fn the_absent_are_named_and_those_that_wait_are_not() {
        let absence = |answers: &[Answer]| {
            let answers = answers.iter().copied().enumerate().collect();
            let Absence { message, lost } = roll_call(Path::new(""), 0).absence(&answers, true, "gemm");
            let lost = lost.into_iter().map(|lost| format!("{} {:?}", lost.slurm_node.unwrap(), lost.ranks));
            format!("[{}] {message}", lost.format(", "))
        };
        assert!(
            absence(&[Waiting, Waiting, Working, Waiting])
                .starts_with("[slurm-b [2]] rank 2 on b did not arrive")
        );
        assert!(absence(&[Waiting; 3]).starts_with("[slurm-c [3]] rank 3 on c did not answer"));
        assert!(
            absence(&[Working, Working, Waiting, Waiting]).starts_with("[slurm-a [0, 1]] ranks 0-1 on a")
        );
        assert!(absence(&[Waiting; 4]).starts_with("[] every rank"));
        assert!(absence(&[Waiting; 2]).starts_with("[] no other host"));
    }
}
