//! What the supervisor and its children say to each other: lines of JSON over a socket that is each child's stdin.

use std::{
    io::{self, BufRead, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    process,
    sync::{Mutex, PoisonError},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    cluster::{placement::Gpu, world::Exchange},
    error::Exit,
    import::expected::Expected,
    report::{Health, Libraries, Rank, Report},
    types::{DeviceChoice, Fault},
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
    /// A worker has run all its tests.
    Done,
    Failed(String),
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
    /// Faults that belong to no rank, such as a GPU that has fallen off the bus.
    pub faults: Vec<String>,
    /// Why no test can run, through no fault of the hardware.
    pub obstacle: Option<String>,
}

/// The supervisor's request for the monitor's last reading.
#[derive(Serialize, Deserialize)]
pub struct LastReading {
    /// Whether the workers have left, so that a GPU in use must have been taken by another job during the tests.
    pub looks_for_jobs: bool,
}

/// What a worker is to do. It carries the flags, since a file that one of them names may be readable only once.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub rank: usize,
    pub ranks: usize,
    pub gpu: Option<Gpu>,
    pub no_pin: bool,
    pub quick: bool,
    pub iterations: Option<usize>,
    pub warmup: Option<usize>,
    pub duration: Option<f64>,
    pub seed: u64,
    pub tolerance: f64,
    pub expected: Expected,
    pub injected: Option<Injected>,
}

#[derive(Serialize, Deserialize)]
pub struct Injected {
    pub fault: Fault,
    pub rank: usize,
}

/// What the monitor is to look at.
#[derive(Serialize, Deserialize)]
pub struct Commission {
    pub device: DeviceChoice,
}

pub fn write_line(mut socket: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(value)? + "\n").as_bytes())
}

/// A child's end of its socket. The child ends as soon as the supervisor is gone.
pub struct Supervisor(Mutex<UnixStream>);

impl Supervisor {
    pub fn connect() -> io::Result<Self> {
        Ok(Self(Mutex::new(io::stdin().as_fd().try_clone_to_owned()?.into())))
    }

    pub fn tell(&self, message: Message) {
        if write_line(&self.0.lock().unwrap_or_else(PoisonError::into_inner), &message).is_err() {
            process::exit(Exit::Broken as i32);
        }
    }

    pub fn hear<T: DeserializeOwned>(&self) -> T {
        let line = io::stdin().lock().lines().next().and_then(Result::ok);
        line.and_then(|line| serde_json::from_str(&line).ok())
            .unwrap_or_else(|| process::exit(Exit::Broken as i32))
    }
}

impl Exchange for Supervisor {
    fn all_gather(&self, members: &[usize], value: String) -> Vec<String> {
        self.tell(Message::Exchange { members: members.to_vec(), value });
        self.hear()
    }
}
