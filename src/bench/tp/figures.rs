//! From the samples of a step and its baselines to a record's figures.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::execute::SampleTimes;
use crate::{
    bench::harness::{Collected, Session, measure::Timing},
    cluster::world::Group,
    layer::{LayerRun, StepSeconds},
    report::{GpuTimes, Interval, Label, Record, Timeline, Times},
    statistics::{median, sorted},
    types::{DeviceKind, Transport},
};

/// The ranks whose timelines a record keeps.
const MOST_TIMELINES: usize = 4;

/// One schedule on one rank, in seconds per step.
#[derive(Serialize, Deserialize)]
pub struct ScheduleTimes {
    /// The median of the group's slowest rank.
    step: f64,
    /// About the standard error of `step`.
    noise: f64,
    /// This and the following times are means over the middle half of the samples, so they add up.
    host: f64,
    mpi: f64,
    runtime: f64,
    forward: f64,
    backward: f64,
    compute: f64,
    communication: f64,
    active: f64,
    per_gradient_byte: f64,
    /// The operations of the median sample.
    intervals: Vec<Interval>,
}

impl ScheduleTimes {
    /// All ranks of the group must call it.
    pub fn new(group: &Group, samples: &[SampleTimes], timing: &Timing) -> Self {
        let slowest = group.max_each(&timing.samples);
        let by_time = samples
            .iter()
            .zip(group.max_each(&timing.batches))
            .sorted_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(sample, _)| sample)
            .collect_vec();
        let outliers = (by_time.len() + 1) / 4;
        let middle = &by_time[outliers..by_time.len() - outliers];
        let mean = |part: fn(&SampleTimes) -> f64| {
            middle.iter().map(|sample| part(sample)).sum::<f64>() / middle.len() as f64
        };
        let keeps_timeline = group.rank() < MOST_TIMELINES;
        Self {
            step: median(&slowest),
            noise: noise_of_median(&slowest),
            host: mean(|sample| sample.host),
            mpi: mean(|sample| sample.mpi),
            runtime: mean(|sample| sample.runtime),
            forward: mean(|sample| sample.forward),
            backward: mean(|sample| sample.backward),
            compute: mean(SampleTimes::compute),
            communication: mean(|sample| sample.busy(|interval| interval.communicates)),
            active: mean(|sample| sample.busy(|_| true)),
            per_gradient_byte: mean(|sample| Interval::per_gradient_byte(&sample.intervals)),
            intervals: if keeps_timeline { middle[middle.len() / 2].intervals.clone() } else { Vec::new() },
        }
    }
}

/// The range of the middle half of the samples, over the root of their number.
fn noise_of_median(samples: &[f64]) -> f64 {
    let samples = sorted(samples);
    let quarter = samples.len() / 4;
    (samples[samples.len() - 1 - quarter] - samples[quarter]) / (samples.len() as f64).sqrt()
}

/// Whether the communication that the serial step exposes stands so far above the noise that a share of it means
/// something. No step can really beat its compute alone, so any such lead is noise too.
fn is_exposure_measurable(StepSeconds { step, serial, compute_only, .. }: &StepSeconds, noise: f64) -> bool {
    const LEAST_NOISE: f64 = 0.005;
    const MARGIN: f64 = 5.0;
    serial - compute_only > MARGIN * noise.max(compute_only - step).max(LEAST_NOISE * step)
}

/// One rank's times for a case and its baselines. One that has the schedule of another is not run again.
#[derive(Serialize, Deserialize)]
pub struct StepTimes {
    pub case: ScheduleTimes,
    pub compute_only: Option<ScheduleTimes>,
    pub unreduced: Option<ScheduleTimes>,
    pub serial: Option<ScheduleTimes>,
}

impl StepTimes {
    fn compute_only(&self) -> &ScheduleTimes {
        self.compute_only.as_ref().unwrap_or(&self.case)
    }

    fn unreduced(&self, replicas: usize) -> &ScheduleTimes {
        self.unreduced.as_ref().unwrap_or(if replicas > 1 { self.compute_only() } else { &self.case })
    }

    fn serial(&self) -> &ScheduleTimes {
        self.serial.as_ref().unwrap_or(&self.case)
    }

    fn noise(&self) -> f64 {
        self.case.noise.max(self.compute_only().noise).max(self.serial().noise)
    }

    fn for_pop(&self, rank: usize, device: DeviceKind) -> Times {
        let ScheduleTimes { host, mpi, runtime, forward, backward, compute, active, .. } = self.case;
        let gpu = GpuTimes { runtime, elapsed: (forward + backward).max(active), useful: compute, active };
        Times { rank, elapsed: host, mpi, gpu: (device == DeviceKind::Cuda).then_some(gpu) }
    }

    fn timeline(&self, rank: usize) -> Timeline {
        let serial = self.serial.as_ref().map(|serial| serial.intervals.clone()).unwrap_or_default();
        Timeline { rank, overlapped: self.case.intervals.clone(), serial }
    }
}

impl LayerRun {
    /// Adds the figures of the median group to its record.
    pub(super) fn complete(
        &self,
        session: &Session,
        Collected { mut record, median_group: group }: Collected<StepTimes>,
    ) -> Record {
        let mean =
            |part: &dyn Fn(&StepTimes) -> f64| group.values().map(part).sum::<f64>() / group.len() as f64;
        let seconds = StepSeconds {
            step: mean(&|rank| rank.case.step),
            compute: mean(&|rank| rank.case.compute),
            communication: mean(&|rank| rank.case.communication),
            serial: mean(&|rank| rank.serial().step),
            unreduced: mean(&|rank| rank.unreduced(self.replicas).step),
            per_gradient_byte: mean(&|rank| rank.serial().per_gradient_byte),
            compute_only: mean(&|rank| rank.compute_only().step),
            compute_alone: mean(&|rank| rank.compute_only().compute),
        };
        record.rank_count = self.ranks();
        self.set_metrics(&mut record, &seconds, session.device().info());
        if !is_exposure_measurable(&seconds, mean(&StepTimes::noise)) {
            record.metrics.hidden_share = None;
        }
        record.metrics.forward_seconds = Some(mean(&|rank| rank.case.forward));
        record.metrics.backward_seconds = Some(mean(&|rank| rank.case.backward));
        let staged = self.device == DeviceKind::Cuda && self.comm == Transport::Mpi && self.ranks() > 1;
        record.labels.extend(staged.then_some(Label::Staged));
        let timelines = group.iter().map(|(rank, times)| times.timeline(*rank));
        Record {
            times: group.iter().map(|(rank, times)| times.for_pop(*rank, self.device)).collect(),
            timeline: timelines.filter(|line| !line.overlapped.is_empty()).collect(),
            ..record
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_share_needs_an_exposure_well_above_the_noise() {
        let is_given = |step, serial, samples: &[f64]| {
            let seconds = StepSeconds {
                step,
                serial,
                compute_only: 10.0,
                compute: 10.0,
                compute_alone: 10.0,
                communication: 1.0,
                unreduced: step,
                per_gradient_byte: 0.0,
            };
            is_exposure_measurable(&seconds, noise_of_median(samples))
        };
        let steady = [10.1, 10.2, 10.1, 10.2];
        assert!(is_given(10.1, 12.0, &steady));
        assert!(!is_given(10.1, 12.0, &[9.0, 10.1, 12.5]));
        assert!(!is_given(10.05, 10.1, &[10.05]));
        // It would be 402%.
        assert!(!is_given(6.98, 11.0, &steady));
    }
}
