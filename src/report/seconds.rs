//! The statistics that a report keeps of a set of samples, of a live run's repeats, and of earlier runs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::statistics::{median, sorted};

/// Statistics of the time of one operation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Seconds {
    pub median: f64,
    pub mean: f64,
    pub min: f64,
    pub p95: f64,
    /// Left out by the first release, and where nothing was sampled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max: Option<f64>,
    pub samples: usize,
}

/// Panics if there are no samples. The percentile is by nearest rank.
pub(crate) fn summarise(samples: &[f64]) -> Seconds {
    let samples = sorted(samples);
    let count = samples.len();
    Seconds {
        median: median(&samples),
        mean: samples.iter().sum::<f64>() / count as f64,
        min: samples[0],
        p95: samples[(95 * count).div_ceil(100) - 1],
        max: samples.last().copied(),
        samples: count,
    }
}

/// The times of one rank or link.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Spread {
    pub min: f64,
    pub median: f64,
    pub p95: f64,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_samples() {
        let samples: Vec<f64> = (1..=40).rev().map(f64::from).collect();
        assert_eq!(
            summarise(&samples),
            Seconds { median: 20.5, mean: 20.5, min: 1.0, p95: 38.0, max: Some(40.0), samples: 40 }
        );
        assert_eq!(
            summarise(&[3.0]),
            Seconds { median: 3.0, mean: 3.0, min: 3.0, p95: 3.0, max: Some(3.0), samples: 1 }
        );
    }
}
