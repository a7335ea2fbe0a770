//! Splitting comparable times into the healthy and the slow. All values are natural logarithms of times.
//!
//! This is a forward search. It starts from the fastest values, and takes in the next one for as long as that is
//! within the tolerance or within the noise of those already taken. The rest are slow. The reference is therefore the
//! fast group even where most are slow, and slow values never widen the noise that they are judged by.

use itertools::Itertools;

/// The least share of the values that can be the reference for the rest.
const LEAST_REFERENCE: usize = 16;
/// Among up to this many values, one alone can be the reference.
const FEW: usize = 4;
/// ln 1.5. A gap this wide is not explained by scatter among the slow values.
const WIDE_GAP: f64 = 0.405;

pub use crate::statistics::lower_median as middle;

/// The standard deviation of normal noise, from the median absolute deviation.
pub fn robust_deviation(values: &[f64]) -> f64 {
    let centre = middle(values.iter().copied());
    // Negating picks the upper of two middle deviations, since one of them is the centre's own zero.
    -1.4826 * middle(values.iter().map(|value| -(value - centre).abs()))
}

/// How far beyond the noise a value must lie.
#[derive(Clone, Copy, PartialEq)]
pub enum Bar {
    /// Far enough to accuse on this measurement alone.
    Accuse,
    /// Far enough to be worth measuring again.
    Recheck,
}

impl Bar {
    /// In standard deviations. Small groups get a lower bar, since the tolerance then does most of the work.
    fn deviations(self, degrees_of_freedom: usize) -> f64 {
        let to_accuse = (3.9 + 0.45 * degrees_of_freedom as f64).min(6.5);
        if self == Self::Accuse { to_accuse } else { to_accuse / 2.0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Split {
    /// The median of the healthy values.
    pub reference: f64,
    pub healthy: usize,
    /// The least slow value, or infinity.
    least_slow: f64,
}

impl Split {
    pub fn is_slow(&self, value: f64) -> bool {
        value >= self.least_slow
    }
}

/// There must be at least one value. `tolerance` is a logarithm too.
pub fn split(values: impl IntoIterator<Item = f64>, tolerance: f64, bar: Bar) -> Split {
    let sorted = values.into_iter().sorted_by(f64::total_cmp).collect_vec();
    let least = if sorted.len() <= FEW { 1 } else { (sorted.len() / LEAST_REFERENCE).max(2) };
    // A lucky few, far ahead of the rest, are neither the reference nor a part of its noise.
    let lucky = (1..least).rfind(|&count| sorted[count] - sorted[count - 1] > tolerance).unwrap_or(0);
    let sorted = &sorted[lucky..];

    let mut mean = 0.0;
    let mut squares = 0.0;
    let mut healthy = 0;
    for &value in sorted {
        let core = Core { count: healthy, mean, squares };
        if healthy >= least && value - mean > tolerance && core.rejects(&sorted[healthy..], tolerance, bar) {
            break;
        }
        healthy += 1;
        let step = value - mean;
        mean += step / healthy as f64;
        squares += step * (value - mean);
    }
    Split {
        reference: sorted[(healthy - 1) / 2].midpoint(sorted[healthy / 2]),
        healthy,
        least_slow: sorted.get(healthy).copied().unwrap_or(f64::INFINITY),
    }
}

/// The values that count as healthy so far.
struct Core {
    count: usize,
    mean: f64,
    /// The sum of the squared deviations from the mean.
    squares: f64,
}

impl Core {
    /// Whether all of `rest`, which is sorted, is slow.
    fn rejects(&self, rest: &[f64], tolerance: f64, bar: Bar) -> bool {
        let excess = rest[0] - self.mean;
        let mut squares = self.squares;
        let mut freedom = self.count - 1;
        // A few fast values can agree by chance, so then the scatter of the others counts as noise too.
        if self.count <= FEW && rest.len() >= self.count && excess < WIDE_GAP {
            squares += robust_deviation(rest).powi(2) * (rest.len() - 1) as f64;
            freedom += rest.len() - 1;
        }
        let noise = (squares / freedom.max(1) as f64 * (1.0 + 1.0 / self.count as f64)).sqrt();
        // One or two fast values may only be lucky, so they need a wider lead.
        let lead = match self.count {
            1 if rest.len() > 1 => 2.0,
            1 | 2 => 1.5,
            _ => 1.0,
        };
        excess > (lead * tolerance).max(tolerance + 0.8 * noise).max(bar.deviations(freedom) * noise)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slow(times: &[f64]) -> Vec<f64> {
        let split = split(times.iter().map(|time| time.ln()), 1.1_f64.ln(), Bar::Accuse);
        times.iter().copied().filter(|time| split.is_slow(time.ln())).collect()
    }

    #[test]
    fn the_fast_are_the_reference_unless_they_are_a_lucky_few() {
        assert_eq!(slow(&[1.0, 1.25, 1.26, 1.25]), [1.25, 1.26, 1.25]);
        assert_eq!(slow(&[1.0, 1.01, 1.3, 1.31, 1.3, 1.32, 1.3, 1.3]).len(), 6);
        assert_eq!(slow(&[0.87, 1.0, 1.01, 1.0]), [0.0; 0]);
        assert_eq!(slow(&[0.7, 1.0, 1.01, 1.0, 0.99, 1.0, 1.0, 1.16]), [1.16]);
    }

    #[test]
    fn one_slow_value_hides_no_other_and_scatter_is_not_slowness() {
        assert_eq!(slow(&[1.0, 1.01, 0.99, 1.0, 1.2, 9.0]), [1.2, 9.0]);
        assert_eq!(slow(&[1.0, 1.1, 0.92, 1.22]), [0.0; 0]);
    }
}
