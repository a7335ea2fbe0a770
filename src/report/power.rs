//! Energy, and a burn-in's course over time.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Telemetry;
use crate::terms::Meter;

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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Burn {
    pub rank: usize,
    pub operations: usize,
    /// The time that they took together.
    pub seconds: f64,
    /// Kept only for the slowest ranks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub series: Vec<Moment>,
}

/// A stretch of a burn-in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Moment {
    /// Seconds under load at its end.
    pub seconds: f64,
    /// FLOP or bytes a second, as in the result's metrics.
    pub rate: f64,
    /// Whether every check in it passed.
    pub right: bool,
    #[serde(flatten)]
    pub telemetry: Telemetry,
}
