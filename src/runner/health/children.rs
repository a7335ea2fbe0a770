//! The supervisor's child processes: starting them, passing their exchanges on, and noticing one that hangs or dies.

use std::{
    env,
    io::{BufRead, BufReader},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{self, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Serialize;

use super::{
    Role,
    protocol::{Message, Step, write_line},
};
use crate::types::units::duration;

/// How long a child that has finished gets to release its GPU.
const LEAVING: Duration = Duration::from_secs(2);
/// How long a child gets to die. One that is stuck in the driver never does.
const DYING: Duration = Duration::from_millis(500);

/// How long all children may be silent, in seconds.
#[derive(Clone, Copy)]
pub struct Patience {
    pub for_driver: f64,
    pub for_step: f64,
}

/// A child that hung, crashed or met an error.
pub struct Failure {
    pub child: usize,
    /// As in `hung for 6 s while starting`.
    pub text: String,
}

/// A worker's part of an exchange that not all members have reached.
struct Pending {
    members: Vec<usize>,
    value: String,
}

struct Child {
    process: process::Child,
    socket: UnixStream,
    step: Step,
    pending: Option<Pending>,
    is_done: bool,
}

struct Heard {
    child: usize,
    /// `None` once the child has closed its socket.
    message: Option<Message>,
}

/// Processes of one role, numbered from 0. Dropping them kills those that are left.
pub struct Children {
    all: Vec<Child>,
    heard: Receiver<Heard>,
}

impl Children {
    /// Starts a child for each of the orders, which is the first thing that it hears.
    pub fn start(role: Role, orders: &[impl Serialize]) -> Result<Self> {
        let (sender, heard) = mpsc::channel();
        let mut children = Self { all: Vec::new(), heard };
        for (child, order) in orders.iter().enumerate() {
            let (socket, other_end) = UnixStream::pair()?;
            // A child that is stuck for good must not hold the pipe of a script that waits for the one line.
            let process = Command::new(env::current_exe()?)
                .args(["health", "--role", &role.to_string()])
                .env_remove("TPBENCH_EXPECTED")
                .stdin(OwnedFd::from(other_end))
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .context("cannot start a process of the health check")?;
            let lines = BufReader::new(socket.try_clone()?).lines();
            let sender = sender.clone();
            thread::spawn(move || {
                let messages = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok());
                messages
                    .map(Some)
                    .chain([None])
                    .try_for_each(|message| sender.send(Heard { child, message }).ok())
            });
            children.all.push(Child {
                process,
                socket,
                step: Step::StartingDriver,
                pending: None,
                is_done: false,
            });
            children.tell(child, order);
        }
        Ok(children)
    }

    /// A child that cannot hear it has died, which [`Self::next`] finds out.
    pub fn tell(&self, child: usize, order: &impl Serialize) {
        let _ = write_line(&self.all[child].socket, order);
    }

    /// The next message that carries a result, or `None` once all children are done.
    ///
    /// The ranks wait for each other at every step. So when all have been silent for too long, one that is not
    /// waiting is the one that hangs.
    pub fn next(&mut self, patience: Patience) -> Result<Option<Message>, Failure> {
        while self.all.iter().any(|child| !child.is_done) {
            let working =
                self.all.iter().positions(|child| !child.is_done && child.pending.is_none()).collect_vec();
            let starting =
                working.iter().find(|&&child| matches!(self.all[child].step, Step::StartingDriver));
            let seconds = if starting.is_some() { patience.for_driver } else { patience.for_step };
            let Ok(Heard { child, message }) = self.heard.recv_timeout(Duration::from_secs_f64(seconds))
            else {
                let child = starting.or(working.first()).copied().unwrap_or_default();
                return Err(self.failure(child, &format!("hung for {}", duration(seconds)), ""));
            };
            match message {
                Some(Message::Begins(step)) => self.all[child].step = step,
                Some(Message::Compiling) => {}
                Some(Message::Exchange { members, value }) => {
                    self.exchange(child, Pending { members, value })
                }
                Some(Message::Done) => self.all[child].is_done = true,
                Some(Message::Failed(cause)) => return Err(self.failure(child, "failed", &cause)),
                Some(result) => return Ok(Some(result)),
                None if self.all[child].is_done => {}
                None => {
                    let status = self.all[child].await_exit(Instant::now() + DYING);
                    return Err(self.failure(child, "crashed", &status.iter().join("")));
                }
            }
        }
        Ok(None)
    }

    fn failure(&self, child: usize, verb: &str, cause: &str) -> Failure {
        let separator = if cause.is_empty() { "" } else { ": " };
        Failure { child, text: format!("{verb} while {}{separator}{cause}", self.all[child].step) }
    }

    /// Answers all members of an exchange once the last of them has arrived.
    fn exchange(&mut self, child: usize, pending: Pending) {
        let members = pending.members.clone();
        self.all[child].pending = Some(pending);
        let has_arrived =
            |&member: &usize| self.all[member].pending.as_ref().is_some_and(|own| own.members == members);
        if members.iter().all(has_arrived) {
            let values = members
                .iter()
                .filter_map(|&member| Some(self.all[member].pending.take()?.value))
                .collect_vec();
            members.iter().for_each(|&member| self.tell(member, &values));
        }
    }

    /// Kills the children that have not finished, and returns whether all are gone.
    pub fn end(&mut self) -> bool {
        let mut unfinished = self.all.iter_mut().filter(|child| !child.is_done).peekable();
        let deadline = Instant::now() + if unfinished.peek().is_some() { DYING } else { LEAVING };
        unfinished.for_each(|child| _ = child.process.kill());
        let statuses = self.all.drain(..).map(|mut child| child.await_exit(deadline)).collect_vec();
        statuses.iter().all(Option::is_some)
    }
}

impl Child {
    fn await_exit(&mut self, deadline: Instant) -> Option<process::ExitStatus> {
        loop {
            let status = self.process.try_wait().ok()?;
            if status.is_some() || Instant::now() >= deadline {
                return status;
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.end();
    }
}
