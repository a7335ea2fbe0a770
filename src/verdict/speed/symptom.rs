//! One rank or link that looks slow in one case, and what repeating the measurement says about it.

use super::{
    cohort::{Subject, link},
    outliers::middle,
};
use crate::{
    report::{Rank, Record, Spread},
    types::{DeviceKind, Link},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Ailment {
    /// Even its best samples are slow.
    Slow,
    /// It is slow part of the time.
    Unsteady,
}

/// How far a symptom can be trusted, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Confidence {
    /// It is within the noise. A live run measures it again, and nothing is reported.
    Faint,
    /// It was measured again, and did not repeat.
    Cleared,
    /// It is beyond the noise, but rests on too few samples or too few peers.
    Doubtful,
    /// It is beyond the noise, and was not measured again.
    Strong,
    /// It repeated.
    Confirmed,
}

#[derive(Clone, Copy, Debug)]
pub struct Symptom {
    pub subject: Subject,
    pub ailment: Ailment,
    pub confidence: Confidence,
    /// The logarithm of its time over the reference.
    pub excess: f64,
    /// The excess that a repeat must show.
    pub limit: f64,
    /// Whether more repeats would settle it.
    pub is_open: bool,
}

/// A repeat's times, beside those of the healthy.
pub struct Compared {
    pub seconds: Spread,
    pub reference: Spread,
}

/// How often a slow result must repeat to be confirmed.
pub fn repeats_to_confirm(device: DeviceKind) -> usize {
    if device == DeviceKind::Cuda { 3 } else { 5 }
}

/// Whether uneven times are a fault. A CPU and its shared memory are disturbed all the time.
pub fn should_be_steady(ranks: &[Rank], record: &Record, subject: Subject) -> bool {
    record.device == DeviceKind::Cuda
        || matches!(subject, Subject::Pair(ends) if link(ranks, ends) == Link::InterNode)
}

impl Symptom {
    /// Confirms or clears it by its repeats, or leaves it open.
    pub fn settle(&mut self, repeats: &[Compared], device: DeviceKind, should_be_steady: bool) {
        if repeats.is_empty() {
            return;
        }
        // Noise only adds time, so its best sample of all must be slower than the usual best of the healthy.
        let best = repeats.iter().map(|repeat| repeat.seconds.min).fold(f64::INFINITY, f64::min);
        let excess = (best / middle(repeats.iter().map(|repeat| repeat.reference.min))).ln();
        let tails = repeats.iter().map(|repeat| (repeat.seconds.p95 / repeat.reference.p95).ln());
        let uneven: Vec<f64> =
            tails.filter(|&tail| should_be_steady && tail > self.tail_limit(device)).collect();
        // A fault that comes and goes may miss one repeat.
        let may_be_unsteady = should_be_steady && repeats.len() - uneven.len() < 2;
        if excess <= self.limit && !may_be_unsteady {
            self.confidence = self.confidence.min(Confidence::Cleared);
        } else if repeats.len() < repeats_to_confirm(device) {
            return;
        } else if excess > self.limit {
            *self = Self { ailment: Ailment::Slow, confidence: Confidence::Confirmed, excess, ..*self };
        } else {
            let excess = middle(uneven);
            *self = Self { ailment: Ailment::Unsteady, confidence: Confidence::Confirmed, excess, ..*self };
        }
        self.is_open = false;
    }

    /// The worst samples of a link between CPUs also hold every pause of either process.
    fn tail_limit(&self, device: DeviceKind) -> f64 {
        if device == DeviceKind::Cuda { self.limit } else { 2.0 * self.limit }
    }

    /// As in `1.78x`.
    pub fn factor(&self) -> String {
        format!("{:.2}x", self.excess.exp())
    }
}
