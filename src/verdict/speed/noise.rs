//! The one model of noise: how far the times of healthy hardware differ, among peers and from run to run.
//!
//! Times are compared as natural logarithms, so that a difference is a factor.

use std::f64::consts::LN_2;

use itertools::Itertools;

use crate::{
    report::{Label, Part, Record, Spread, case::Judged},
    statistics::lower_median,
    types::DeviceKind,
};

/// ln 1.5. On a shared machine, one core can be this much slower than another for seconds on end.
pub const NOISY_CPU: f64 = 0.405;
/// ln 1.5. Healthy latencies differ by more than rates do, with the number of hops and the distance between cores.
const LATENCY: f64 = 0.405;
/// ln 1.25. A group's time also holds every wait of one rank for another.
const GROUP: f64 = 0.223;
/// Below this size, a message's rate depends mostly on the software.
const BULK_BYTES: usize = 64 << 10;
/// A collective divides its bytes into many messages.
pub const BULK_COLLECTIVE_BYTES: usize = 16 * BULK_BYTES;
/// A time this many standard deviations from the usual one is no noise.
pub const DEVIATIONS: f64 = 6.0;

/// With fewer parts, their own scatter does not show a case's noise.
const FEWEST_PARTS: usize = 8;
/// The least share of the values that can be the reference for the rest.
const LEAST_REFERENCE: usize = 16;
/// Among up to this many values, one alone can be the reference.
const FEW: usize = 4;
/// ln 1.5. A gap this wide is not explained by scatter among the slow values.
const WIDE_GAP: f64 = 0.405;

/// How far healthy parts may differ in a result, given `--tolerance` as a fraction. `None` if its times say nothing about
/// the hardware.
pub fn tolerance(record: &Record, usual: f64) -> Option<f64> {
    let bytes = record.swept_bytes();
    let least = match record.judged() {
        // A staged message also crosses two host links, so it does not measure the link between the ranks.
        _ if record.labels.contains(&Label::Staged) => return None,
        Judged::FarMemory => return None,
        Judged::Ranks => 0.0,
        Judged::Links if record.work().is_none() => LATENCY,
        Judged::Links | Judged::PeerCopies { .. } if bytes < Some(BULK_BYTES) => return None,
        Judged::Links | Judged::PeerCopies { .. } => 0.0,
        Judged::Group if record.rank_count < 2 => return None,
        Judged::Group if record.device == DeviceKind::Cpu => LN_2,
        Judged::Group if bytes.is_some_and(|bytes| bytes < BULK_COLLECTIVE_BYTES) => LN_2,
        Judged::Group => GROUP,
    };
    Some(usual.ln_1p().max(least))
}

/// Whether a rank that waits for a core takes longer. A GPU works on by itself, but ranks that communicate wait for each
/// other's CPUs.
pub fn needs_cores(record: &Record) -> bool {
    record.device == DeviceKind::Cpu || matches!(record.judged(), Judged::Links | Judged::Group)
}

/// The time that stands for a set of samples. Other programs disturb a CPU for whole cases, and noise only adds time.
pub fn level(device: DeviceKind, times: Spread) -> f64 {
    if device == DeviceKind::Cpu { times.min } else { times.median }
}

/// Whether uneven times are a fault. A CPU and its shared memory are disturbed all the time.
pub fn should_be_steady(device: DeviceKind, part: Part) -> bool {
    device == DeviceKind::Cuda || part == Part::Nic
}

/// The difference between two medians that the scatter of their samples could explain.
///
/// A GPU's median is steady if its samples are tight on either side. A CPU gets more room, since other programs
/// disturb it for longer than a case lasts.
pub fn of_samples(device: DeviceKind, times: Spread) -> f64 {
    let below = (times.median / times.min).ln();
    let above = (times.p95 / times.median).ln();
    match device {
        DeviceKind::Cuda => 2.0 * below.min(above),
        DeviceKind::Cpu => (3.0 * below).max(1.5 * above),
    }
}

/// The standard deviation of normal noise, from the median absolute deviation.
pub fn robust_deviation(values: &[f64]) -> f64 {
    let centre = lower_median(values.iter().copied());
    // Of an even number of deviations, take the upper middle one: the lower may be the centre's own zero.
    -1.4826 * lower_median(values.iter().map(|value| -(value - centre).abs()))
}

/// The standard deviation of a figure of all parts in one case. It is zero if they are too few to show it.
pub fn of_many(values: &[f64]) -> f64 {
    if values.len() >= FEWEST_PARTS { robust_deviation(values) } else { 0.0 }
}

/// How far a set of samples spreads.
pub fn range(times: Spread) -> f64 {
    (times.p95 / times.min).ln()
}

/// How far beyond the noise a value must lie.
#[derive(Clone, Copy, PartialEq)]
pub enum Threshold {
    /// Far enough to accuse on this measurement alone.
    Accuse,
    /// Far enough to be worth measuring again.
    Repeat,
}

impl Threshold {
    /// In standard deviations. Small groups get a lower threshold, since the tolerance then does most of the work.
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

/// Splits comparable values into the healthy and the slow. There must be at least one.
///
/// This is a forward search for outliers. It starts from the fastest values, and takes in the next one for as long as
/// that is within the tolerance or within the noise of those already taken. The rest are slow. The reference is therefore
/// the fast group even where most are slow, and slow values never widen the noise that they are judged by.
pub fn split(values: impl IntoIterator<Item = f64>, tolerance: f64, threshold: Threshold) -> Split {
    let sorted = values.into_iter().sorted_by(f64::total_cmp).collect_vec();
    let least = if sorted.len() <= FEW { 1 } else { (sorted.len() / LEAST_REFERENCE).max(2) };
    // A lucky few, far ahead of the rest, are neither the reference nor a part of its noise.
    let lucky = (1..least).rfind(|&count| sorted[count] - sorted[count - 1] > tolerance).unwrap_or(0);
    let sorted = &sorted[lucky..];

    let mut mean = 0.0;
    let mut squares = 0.0;
    let mut healthy = 0;
    for &value in sorted {
        let so_far = Healthy { count: healthy, mean, squares };
        if healthy >= least
            && value - mean > tolerance
            && so_far.rejects(&sorted[healthy..], tolerance, threshold)
        {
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
struct Healthy {
    count: usize,
    mean: f64,
    /// The sum of the squared deviations from the mean.
    squares: f64,
}

impl Healthy {
    /// Whether all of `rest`, which is sorted, is slow.
    fn rejects(&self, rest: &[f64], tolerance: f64, threshold: Threshold) -> bool {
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
        excess > (lead * tolerance).max(tolerance + 0.8 * noise).max(threshold.deviations(freedom) * noise)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slow(times: &[f64]) -> Vec<f64> {
        let split = split(times.iter().map(|time| time.ln()), 1.1_f64.ln(), Threshold::Accuse);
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
