//! What the supervisor and its children say to each other: lines of JSON over a socket for each child.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    sync::{Mutex, PoisonError},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    cluster::world::{Exchange, leave},
    error::{DeviceFault, Exit, TimedOut},
    report::{Health, Libraries, Rank, Report},
};

/// From a child to the supervisor. Any message shows that the child is not hung.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// It begins this step.
    Begins(Step),
    Compiling,
    /// A worker waits for the values of all `members`.
    Exchange {
        members: Vec<usize>,
        value: String,
    },
    /// The first worker's results so far.
    Results(Box<Report>),
    Survey(Box<Survey>),
    /// The monitor's last reading, for each rank of its survey.
    States(Vec<Option<Health>>),
    /// It has done all its work.
    Done,
    Failed(Problem),
}

/// Why some of the check could not be done.
#[derive(Serialize, Deserialize)]
pub struct Problem {
    pub text: String,
    /// Whether it is evidence against the hardware.
    pub is_fault: bool,
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        Self { text: format!("{error:#}"), is_fault: error.is::<DeviceFault>() || error.is::<TimedOut>() }
    }
}

#[derive(Clone, Serialize, Deserialize, strum::Display)]
pub enum Step {
    /// This can take many seconds on a healthy node, if nothing keeps the driver loaded.
    #[strum(to_string = "starting the driver")]
    StartingDriver,
    #[strum(to_string = "reading the state of {0}")]
    Reading(String),
    #[strum(to_string = "starting")]
    OpeningDevice,
    #[strum(to_string = "running {0}")]
    Running(String),
}

/// What the monitor finds before any test.
#[derive(Default, Serialize, Deserialize)]
pub struct Survey {
    /// One for each GPU, or else one for the CPU, with its state.
    pub ranks: Vec<Rank>,
    pub libraries: Libraries,
    /// Why no test can run.
    pub obstacle: Option<Problem>,
}

/// The supervisor's request for the monitor's last reading.
#[derive(Serialize, Deserialize)]
pub struct LastReading {
    /// Whether the workers have left, so that a GPU in use must have been taken by another job during the tests.
    pub looks_for_jobs: bool,
}

pub fn write_line(mut socket: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(value)? + "\n").as_bytes())
}

/// `None` once the other end has closed the socket.
pub fn read_line<T: DeserializeOwned>(socket: impl BufRead) -> Option<T> {
    serde_json::from_str(&socket.lines().next()?.ok()?).ok()
}

/// A child's end of its socket. The child ends as soon as the supervisor is gone.
pub struct Supervisor {
    socket: UnixStream,
    /// Keeps the lines of two threads apart.
    writing: Mutex<()>,
}

impl Supervisor {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, writing: Mutex::new(()) }
    }

    pub fn tell(&self, message: Message) {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        write_line(&self.socket, &message).unwrap_or_else(|_| leave(Exit::Broken as u8));
    }

    /// The supervisor sends one line at a time, and only to a child that waits for it.
    pub fn hear<T: DeserializeOwned>(&self) -> T {
        read_line(BufReader::new(&self.socket)).unwrap_or_else(|| leave(Exit::Broken as u8))
    }
}

impl Exchange for Supervisor {
    fn all_gather(&self, members: &[usize], value: String) -> Vec<String> {
        self.tell(Message::Exchange { members: members.to_vec(), value });
        self.hear()
    }
}
