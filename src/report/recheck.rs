//! A rank's or link's times beyond its median: their spread, the repeats of a live run, and those of earlier runs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Seconds;

/// The times of one rank or link.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Spread {
    pub min: f64,
    pub median: f64,
    pub p95: f64,
}

impl Spread {
    /// Stands in where only the median is known.
    pub(crate) fn flat(median: f64) -> Self {
        Self { min: median, median, p95: median }
    }
}

impl From<Seconds> for Spread {
    fn from(Seconds { min, median, p95, .. }: Seconds) -> Self {
        Self { min, median, p95 }
    }
}

/// One more measurement of a rank or link that looked slow, or of such a rank with a good partner.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recheck {
    /// One rank, or the two ends of a link.
    pub ranks: Vec<usize>,
    pub seconds: Spread,
    /// The times of the healthy ranks or links that were measured beside it. A repeat for an expected rate has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reference: Option<Spread>,
}

/// The medians of a rank or link in the merged runs before its latest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Earlier {
    /// One rank, or the two ends of a link.
    pub ranks: Vec<usize>,
    /// The oldest first.
    pub seconds: Vec<f64>,
}
