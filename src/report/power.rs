//! What sensors say: a GPU's clock, power and throttling, energy, and a burn-in's readings over time.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    statistics::median,
    types::{Meter, named_enum},
};

named_enum! {
    /// Why a GPU ran below its highest clock.
    Throttle {
        /// It reached its power limit, which is normal under load
        PowerCap = "power_cap",
        Thermal = "thermal",
        /// The hardware halved the clock, for heat or for power
        Hardware = "hardware",
        /// The power supply asked it to
        PowerBrake = "power_brake",
        /// An administrator set a lower clock
        ClockSetting = "clock_setting",
        SyncBoost = "sync_boost",
    }
}

impl Throttle {
    /// Whether it points to a fault in cooling or power, rather than to a setting or a normal limit.
    pub(crate) fn is_fault(self) -> bool {
        matches!(self, Self::Thermal | Self::Hardware | Self::PowerBrake)
    }
}

/// The longest unbroken series of readings that showed heat, a hardware slowdown or the power brake.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Slowdown {
    pub readings: usize,
    /// The median clock in them.
    pub clock_hertz: Option<f64>,
}

impl Slowdown {
    /// A shorter one is no evidence: the driver also reports a hardware slowdown whenever the clock changes.
    pub(crate) const FEWEST_READINGS: usize = 3;

    pub(crate) fn longest_in(readings: &[Telemetry]) -> Option<Self> {
        let stretches = readings.split(|reading| !reading.throttle.iter().any(|cause| cause.is_fault()));
        let longest = stretches.max_by_key(|stretch| stretch.len()).filter(|stretch| !stretch.is_empty())?;
        let clocks: Vec<f64> = longest.iter().filter_map(|reading| reading.clock_hertz).collect();
        Some(Self { readings: longest.len(), clock_hertz: (!clocks.is_empty()).then(|| median(&clocks)) })
    }
}

/// A GPU's state: one reading, or the medians of many with every reason that was seen.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Telemetry {
    pub clock_hertz: Option<f64>,
    pub watts: Option<f64>,
    pub celsius: Option<f64>,
    pub throttle: BTreeSet<Throttle>,
    pub slowdown: Option<Slowdown>,
}

/// What one kind of counter measured during a case, divided among the ranks that took part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Energy {
    pub meter: Meter,
    /// Distinct counters. One that ranks share is counted once.
    pub counters: usize,
    pub watts: f64,
    /// For one operation.
    pub joules: f64,
}

/// One rank's burn-in on one processor.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Burn {
    pub rank: usize,
    pub operations: usize,
    /// The time that they took together.
    pub seconds: f64,
    /// The results that were compared with the first.
    pub checked: Option<usize>,
    pub checksum: Option<Checksum>,
    /// Kept only for the slowest ranks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub series: Vec<Moment>,
}

/// A hash of the results that a burn-in repeats.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Checksum {
    pub value: String,
    /// A hash of the seed, the device's model, the kernel and the software. Equal recipes must give equal values.
    pub recipe: String,
}

/// A stretch of a burn-in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Moment {
    /// Seconds under load at its end.
    pub seconds: f64,
    /// FLOP or bytes per second, as in the result's metrics.
    pub rate: f64,
    /// Whether every check in it passed.
    pub right: bool,
    #[serde(flatten)]
    pub telemetry: Telemetry,
}
