//! The supervisor's child processes: starting them, passing their exchanges on, and noticing one that hangs or dies.

use std::{
    fs::File,
    io::{self, BufReader},
    os::{
        fd::AsRawFd,
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    panic,
    process::ExitStatus,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use serde::Serialize;

use super::protocol::{Message, Problem, Step, Supervisor, read_line, write_line};
use crate::{cluster::world::leave, error::Exit, types::units::duration};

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
    /// Its text is as in `hung for 6 s while starting`.
    pub problem: Problem,
}

/// A worker's part of an exchange that not all members have reached.
struct Pending {
    members: Vec<usize>,
    value: String,
}

struct Child {
    /// `None` once it has ended, when the kernel may give its id to another process.
    id: Option<libc::pid_t>,
    socket: BufReader<UnixStream>,
    step: Step,
    pending: Option<Pending>,
    is_done: bool,
}

/// Processes that do the same work, numbered from 0. Dropping them kills those that are left.
pub struct Children {
    all: Vec<Child>,
}

/// The whole life of a child, which tells the supervisor how its work has ended.
fn live(socket: UnixStream, null: &File, work: impl FnOnce(&'static Supervisor) -> Result<()>) -> ! {
    // SAFETY: neither call has preconditions.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
        // A child that is stuck for good must not hold the pipe of a script that waits for the one line.
        for standard in 0..3 {
            libc::dup2(null.as_raw_fd(), standard);
        }
    }
    let supervisor: &'static Supervisor = Box::leak(Box::new(Supervisor::new(socket)));
    panic::set_hook(Box::new(|panic| {
        supervisor.tell(Message::Failed(anyhow!("{panic}").into()));
        leave(Exit::Broken as u8)
    }));
    supervisor.tell(match work(supervisor) {
        Ok(()) => Message::Done,
        Err(error) => Message::Failed(error.into()),
    });
    leave(Exit::Fine as u8)
}

impl Children {
    /// Forks so many children, which therefore have the supervisor's flags. `work` gets each one's number.
    pub fn start(count: usize, work: impl Fn(usize, &'static Supervisor) -> Result<()>) -> Result<Self> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let mut children = Self { all: Vec::new() };
        for child in 0..count {
            let (socket, other_end) = UnixStream::pair()?;
            // SAFETY: the supervisor has one thread, and has started neither the driver nor MPI.
            let id = match unsafe { libc::fork() } {
                0 => live(other_end, &null, |supervisor| work(child, supervisor)),
                -1 => {
                    return Err(io::Error::last_os_error())
                        .context("cannot start a process of the health check");
                }
                id => Some(id),
            };
            // A child may freeze in the middle of a line.
            socket.set_read_timeout(Some(LEAVING))?;
            let socket = BufReader::new(socket);
            children.all.push(Child {
                id,
                socket,
                step: Step::StartingDriver,
                pending: None,
                is_done: false,
            });
        }
        Ok(children)
    }

    /// A child that cannot hear it has died, which [`Self::next`] finds out.
    pub fn tell(&self, child: usize, order: &impl Serialize) {
        let _ = write_line(self.all[child].socket.get_ref(), order);
    }

    /// A child that has spoken or died, unless none does for so many seconds.
    fn next_speaker(&self, seconds: f64) -> Option<usize> {
        if let Some(child) =
            self.all.iter().position(|child| !child.is_done && !child.socket.buffer().is_empty())
        {
            return Some(child);
        }
        let watch = |child: &Child| libc::pollfd {
            fd: if child.is_done { -1 } else { child.socket.get_ref().as_raw_fd() },
            events: libc::POLLIN,
            revents: 0,
        };
        let mut sockets = self.all.iter().map(watch).collect_vec();
        // SAFETY: the pointer is to as many live values as stated.
        unsafe { libc::poll(sockets.as_mut_ptr(), sockets.len() as _, (1e3 * seconds) as libc::c_int) };
        sockets.iter().position(|socket| socket.revents != 0)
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
            let Some(child) = self.next_speaker(seconds) else {
                let child = starting.or(working.first()).copied().unwrap_or_default();
                let problem = Problem { text: String::new(), is_fault: true };
                return Err(self.failure(child, &format!("hung for {}", duration(seconds)), problem));
            };
            match read_line(&mut self.all[child].socket) {
                Some(Message::Begins(step)) => self.all[child].step = step,
                Some(Message::Compiling) => {}
                Some(Message::Exchange { members, value }) => {
                    self.exchange(child, Pending { members, value })
                }
                Some(Message::Done) => self.all[child].is_done = true,
                Some(Message::Failed(problem)) => return Err(self.failure(child, "failed", problem)),
                Some(result) => return Ok(Some(result)),
                None => {
                    let status = self.all[child].await_exit(Instant::now() + DYING);
                    // A limit on memory, an administrator or a bug may have ended it.
                    let problem = Problem { text: status.iter().join(""), is_fault: false };
                    return Err(self.failure(child, "crashed", problem));
                }
            }
        }
        Ok(None)
    }

    fn failure(&self, child: usize, verb: &str, cause: Problem) -> Failure {
        let separator = if cause.text.is_empty() { "" } else { ": " };
        let text = format!("{verb} while {}{separator}{}", self.all[child].step, cause.text);
        Failure { child, problem: Problem { text, ..cause } }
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
            for member in members {
                self.tell(member, &values);
            }
        }
    }

    /// Kills the children that have not finished, and returns whether all are gone.
    pub fn end(&mut self) -> bool {
        let mut grace = LEAVING;
        for id in self.all.iter().filter(|child| !child.is_done).filter_map(|child| child.id) {
            // SAFETY: the id is that of a child which has not been waited for.
            unsafe { libc::kill(id, libc::SIGKILL) };
            grace = DYING;
        }
        let deadline = Instant::now() + grace;
        let mut are_gone = true;
        for mut child in self.all.drain(..) {
            child.await_exit(deadline);
            are_gone &= child.id.is_none();
        }
        are_gone
    }
}

impl Child {
    fn await_exit(&mut self, deadline: Instant) -> Option<ExitStatus> {
        let id = self.id?;
        let mut status = 0;
        // SAFETY: the pointer is to a live integer.
        while unsafe { libc::waitpid(id, &mut status, libc::WNOHANG) } == 0 {
            if Instant::now() >= deadline {
                return None;
            }
            thread::sleep(Duration::from_millis(5));
        }
        self.id = None;
        Some(ExitStatus::from_raw(status))
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.end();
    }
}
