//! How sure a ratio of two rates is.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::statistics::sorted;

/// The chance that the true median lies outside an interval, where there are enough pairs.
const RISK: f64 = 0.05;

/// Where the median ratio of paired samples lies, by the sign test.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RatioInterval {
    pub low: f64,
    pub high: f64,
    /// From 6 pairs on, the confidence is at least 95%. With fewer, the interval is the range of their ratios.
    pub pairs: usize,
}

impl RatioInterval {
    /// How many times as fast as a baseline a candidate is, from the seconds of samples that they took in turn.
    ///
    /// A single pair gives no interval.
    pub fn of_speed_up(candidate: &[f64], baseline: &[f64]) -> Option<Self> {
        let ratios: Vec<f64> = baseline.iter().zip(candidate).map(|(baseline, own)| baseline / own).collect();
        let ratios = sorted(&ratios);
        let pairs = ratios.len();
        // The number of ratios below the median is binomial. Its logarithm does not underflow for many pairs.
        let tails = (0..pairs / 2).scan((-(pairs as f64) * 2_f64.ln(), 0.0), |(log_chance, tail), below| {
            *tail += log_chance.exp();
            *log_chance += ((pairs - below) as f64 / (below + 1) as f64).ln();
            Some(*tail)
        });
        let dropped = tails.take_while(|tail| 2.0 * tail <= RISK).count().saturating_sub(1);
        (pairs > 1).then(|| Self { low: ratios[dropped], high: ratios[pairs - 1 - dropped], pairs })
    }

    /// The smallest interval that also holds `ratio`.
    pub fn including(self, ratio: f64) -> Self {
        Self { low: self.low.min(ratio), high: self.high.max(ratio), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bounds_are_the_ranks_in_tables_of_the_sign_test() {
        let bounds = |pairs: usize| {
            let baseline: Vec<f64> = (1..=pairs).rev().map(|rank| rank as f64).collect();
            RatioInterval::of_speed_up(&vec![1.0; pairs], &baseline).map(|found| (found.low, found.high))
        };
        assert_eq!(bounds(1), None);
        assert_eq!(bounds(3), Some((1.0, 3.0)));
        assert_eq!(bounds(10), Some((2.0, 9.0)));
        assert_eq!(bounds(20), Some((6.0, 15.0)));
        assert_eq!(bounds(100), Some((40.0, 61.0)));
        assert_eq!(bounds(2000), Some((956.0, 1045.0)));
    }

    #[test]
    fn a_drift_that_both_share_does_not_widen_it() {
        let found = RatioInterval::of_speed_up(&[1.0, 2.0, 4.0], &[1.5, 3.0, 6.0, 9.0]);
        assert_eq!(found, Some(RatioInterval { low: 1.5, high: 1.5, pairs: 3 }));
    }
}
