//! The errors that decide what happens next. Any other error is a broken environment. [`say`] tells the user.

use std::{
    fmt::Display,
    io::{self, Write},
};

use serde::{Deserialize, Serialize};

use crate::types::printable;

/// The process's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumIter)]
pub enum Exit {
    Fine = 0,
    WrongResult = 1,
    Usage = 2,
    Broken = 3,
    Timeout = 4,
}

impl Exit {
    /// As the help and the manual word it.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Fine => "success, which without --strict includes a run that finds a slow or faulty host",
            Self::WrongResult => {
                "a wrong result, a regression, a failed health check or, with --strict, a warning"
            }
            Self::Usage => "bad usage or input",
            Self::Broken => "a broken launch or environment, an unfinished run, or nothing could run",
            Self::Timeout => "a timeout",
        }
    }

    /// The status that `error` ends the job with.
    pub fn of(error: &anyhow::Error) -> Self {
        if let Some(agreed) = error.downcast_ref::<Agreed>() {
            agreed.exit
        } else if error.is::<Usage>() {
            Self::Usage
        } else if error.is::<TimedOut>() {
            Self::Timeout
        } else {
            Self::Broken
        }
    }
}

/// Bad flags or a bad input file.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// A wait that outlasted its timeout. The device may never finish what is on it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TimedOut(pub String);

/// An error that is evidence against the hardware, and not against the software or its limits.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceFault(pub String);

/// Work that this rank cannot do. Unless the ranks agree to leave it out, it ends the job.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skip(pub String);

/// A case that its ranks have agreed to leave out.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
pub struct Skipped {
    pub reason: String,
    /// The hosts whose ranks could not run it, if the others could.
    pub hosts: Vec<String>,
}

impl From<String> for Skipped {
    fn from(reason: String) -> Self {
        Self { reason, hosts: Vec::new() }
    }
}

/// Separates an agreed skip from the errors that end the job.
pub fn catch_skipped<T>(outcome: anyhow::Result<T>) -> anyhow::Result<Result<T, Skipped>> {
    outcome.map(Ok).or_else(|error| Ok(Err(error.downcast()?)))
}

/// A failure that every rank knows of, so one rank reports it and all leave in order.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Agreed {
    pub exit: Exit,
    pub message: String,
    /// The hosts of the ranks that failed, unless all did.
    pub hosts: Vec<String>,
}

/// Writes a line to standard error in one piece, so that other ranks' output cannot split it.
///
/// Unlike `eprintln!`, it does not panic on a closed pipe.
pub fn say(line: impl Display) {
    _ = io::stderr().write_all(printable(&format!("{line}\n")).as_bytes());
}

/// Returns a [`Usage`] error.
macro_rules! usage {
    ($($message:tt)+) => { return Err($crate::error::Usage(format!($($message)+)).into()) };
}

/// Returns a [`Skip`] error.
macro_rules! skip {
    ($($message:tt)+) => { return Err($crate::error::Skip(format!($($message)+)).into()) };
}

pub(crate) use {skip, usage};
