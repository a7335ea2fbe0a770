//! `--inject`: faults on purpose, to show that the checks and the failure paths work.

use std::{
    str::FromStr,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    device::{Device, Matrix, Queue, Work},
    terms::words,
};

/// The side of the tile that `corrupt` zeroes.
const TILE: usize = 16;

words! {
    /// What goes wrong.
    Fault {
        /// One tile of each result is zeroed
        Corrupt = "corrupt",
        /// One element of each result becomes NaN
        Nan = "nan",
        /// Two chunks of each result change places
        Swap = "swap",
        /// The rank contributes zeros
        Drop = "drop",
        /// The rank computes at half its speed
        Slow = "slow",
        /// Each of the rank's transfers first waits 1 ms, and 1 s for each GB
        SlowLink = "slow-link",
        /// The rank panics in its first case
        Panic = "panic",
        /// The rank meets an error there
        Error = "error",
        /// The rank is killed there
        Kill = "kill",
        /// The rank never goes on from there
        Stall = "stall",
        /// The rank's device does not start
        Dead = "dead",
    }
}

/// A fault on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Drill {
    pub fault: Fault,
    pub rank: usize,
}

impl FromStr for Drill {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.split_once(':').and_then(|(fault, rank)| {
            Some(Self { fault: Fault::from_str(fault, true).ok()?, rank: rank.parse().ok()? })
        });
        let faults: Vec<String> = Fault::value_variants().iter().map(Fault::to_string).collect();
        parsed.ok_or_else(|| {
            format!("write FAULT:RANK, such as corrupt:1; the faults are {}", faults.join(", "))
        })
    }
}

impl Fault {
    /// Strikes at the start of a case.
    pub fn interrupt(self) -> Result<()> {
        match self {
            Self::Panic => panic!("--inject asked for this panic"),
            Self::Error => anyhow::bail!("--inject asked for this error"),
            // SAFETY: raising a signal has no preconditions.
            Self::Kill => _ = unsafe { libc::raise(libc::SIGKILL) },
            Self::Stall => loop {
                thread::park();
            },
            _ => {}
        }
        Ok(())
    }

    /// Damages an input before it is used.
    pub fn spoil_input(self, device: &dyn Device, input: &Matrix) -> Result<()> {
        if self == Self::Drop { device.run(&Work::Zero(input.clone())) } else { Ok(()) }
    }

    /// Damages a result before it is checked.
    pub fn spoil_result(self, device: &dyn Device, result: &Matrix) -> Result<()> {
        let (rows, cols) = (result.rows(), result.cols());
        let middle =
            |length: usize, side: usize| (length - side.min(length)) / 2..(length + side.min(length)) / 2;
        match self {
            Self::Corrupt => device.run(&Work::Zero(result.part(middle(rows, TILE), middle(cols, TILE)))),
            Self::Nan => device.run(&Work::Poison(result.part(middle(rows, 1), middle(cols, 1)))),
            Self::Swap => {
                let (rows, width) = (middle(rows, TILE), (cols / 2).min(TILE));
                let (first, last) =
                    (result.part(rows.clone(), 0..width), result.part(rows.clone(), cols - width..cols));
                let spare = Matrix::new(device, [rows.len(), width], result.dtype())?;
                let moves = [(&first, &spare), (&last, &first), (&spare, &last)];
                moves.into_iter().try_for_each(|(from, to)| device.run(&Work::convert(from, to)))
            }
            _ => Ok(()),
        }
    }

    /// Damages a received message before it is checked.
    pub fn spoil_message(self, message: &mut [u8]) {
        let (length, chunk) = (message.len(), (message.len() / 2).min(TILE));
        match self {
            Self::Corrupt => message[length / 2..][..TILE.min(length - length / 2)].fill(0),
            Self::Nan => message[..length.min(4)].fill(0xff),
            Self::Swap => (0..chunk).for_each(|i| message.swap(i, length - chunk + i)),
            _ => {}
        }
    }

    /// Idles for as long as the work that began at `began` has taken, if the rank is to be slow. Gives the seconds.
    pub fn dawdle(self, device: &dyn Device, began: Instant) -> Result<f64> {
        if self == Self::Slow { idle(device, || began.elapsed()) } else { Ok(0.0) }
    }

    /// Idles before a transfer of `bytes`, if the rank's link is to be slow. Gives the seconds.
    pub fn crawl(self, device: &dyn Device, bytes: usize) -> Result<f64> {
        if self == Self::SlowLink && bytes > 0 {
            idle(device, || Duration::from_nanos(1_000_000 + bytes as u64))
        } else {
            Ok(0.0)
        }
    }
}

/// Sleeps once the main queue has drained.
fn idle(device: &dyn Device, time: impl FnOnce() -> Duration) -> Result<f64> {
    let drained = device.event()?;
    drained.record(Queue::MAIN)?;
    drained.seconds_since(&*drained)?;
    let (time, began) = (time(), Instant::now());
    thread::sleep(time);
    Ok(began.elapsed().as_secs_f64())
}
