//! The values of `--inject`.

use std::{fmt, str::FromStr};

use clap::ValueEnum;

use super::named_enum;

named_enum! {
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
        /// The timed operations leave each result as it was before them
        Stale = "stale",
        /// One tile of a result is zeroed in one sample only, which burn alone can see
        Transient = "transient",
        /// One bit flips in one operation in the middle of a sample, which only burn and memtest can see
        Bitflip = "bitflip",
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
pub struct FaultInjection {
    pub fault: Fault,
    pub rank: usize,
}

impl fmt::Display for FaultInjection {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.fault, self.rank)
    }
}

impl FromStr for FaultInjection {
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
