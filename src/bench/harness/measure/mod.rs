//! The one timing loop. Every figure that tpbench reports comes out of [`measure`].

pub mod accounting;
mod energy;
mod rotation;
mod tune;

use std::time::Duration;

use anyhow::Result;
pub use energy::Draw;
pub use rotation::{Rotation, buffer_sets, is_cache_resident};
pub use tune::{Choices, Tuner};

use self::energy::EnergyUsed;
use crate::{
    bench::harness::Injector,
    cluster::world::{Group, launcher},
    device::{Device, Queue, Sensors, clock},
    profiling::{profiler, progress, span},
    report::{Slowdown, Telemetry},
    statistics::median,
    types::{Meter, Regime},
};

/// A GPU's clocks swing for about this long after load begins.
const HEATING_SECONDS: f64 = 3.0;
const FEWEST_SAMPLES: usize = 3;
const LONGEST_REST: f64 = 0.1;
/// Energy counters change about ten times per second.
const SHORTEST_METERED: f64 = 0.3;
/// More operations than this in a sample would mean that the clock is not advancing.
const LARGEST_BATCH: usize = 1 << 22;

/// Something to time.
pub trait Measurable {
    /// Runs at least `operations` back to back, waits for them, and returns the seconds of one.
    fn run(&mut self, operations: usize) -> Result<f64>;

    /// Ends the warm-up: poisons the outputs, so that the check sees what the timed runs wrote.
    fn reset_outputs(&mut self) -> Result<()>;

    /// The sensors to read after each sample.
    fn sensors(&self) -> Option<&dyn Sensors> {
        None
    }
}

/// Times the kernels that `enqueue` puts on the main queue, with any injected delay, and adds them to the run's account.
pub fn time_kernels(
    device: &dyn Device,
    injector: &Injector,
    enqueue: impl FnOnce() -> Result<()>,
) -> Result<f64> {
    let start = device.event()?;
    let end = device.event()?;
    let began = clock::now();
    start.record(Queue::MAIN)?;
    enqueue()?;
    injector.delay_compute(device, began)?;
    end.record(Queue::MAIN)?;
    let seconds = end.seconds_since(&*start)?;
    accounting::spend(seconds, 0.0);
    Ok(seconds)
}

/// What the loop recorded for one candidate.
#[derive(Clone, Debug, Default)]
pub struct Timing {
    /// Seconds per operation.
    pub samples: Vec<f64>,
    /// Operations per sample.
    pub batch: usize,
    /// One for each sample, where there are sensors.
    pub readings: Vec<Telemetry>,
    /// Seconds of samples with no rests between them.
    metered: f64,
    energy: EnergyUsed,
}

/// The medians of some readings, with every reason to throttle that they saw.
pub fn typical(readings: &[Telemetry]) -> Option<Telemetry> {
    let of = |part: fn(&Telemetry) -> Option<f64>| {
        let values: Vec<f64> = readings.iter().filter_map(part).collect();
        (!values.is_empty()).then(|| median(&values))
    };
    (!readings.is_empty()).then(|| Telemetry {
        clock_hertz: of(|reading| reading.clock_hertz),
        watts: of(|reading| reading.watts),
        celsius: of(|reading| reading.celsius),
        throttle: readings.iter().flat_map(|reading| reading.throttle.iter().copied()).collect(),
        slowdown: Slowdown::longest_in(readings),
    })
}

impl Timing {
    pub fn telemetry(&self) -> Option<Telemetry> {
        typical(&self.readings)
    }

    /// The power on each counter, if the samples were long enough. `gpu` is the UUID of the sensors' GPU.
    pub fn draws(&self, gpu: Option<&String>) -> Vec<Draw> {
        if self.metered < SHORTEST_METERED {
            return Vec::new();
        }
        let watts = self.telemetry().and_then(|typical| typical.watts);
        let nvml =
            gpu.zip(watts).map(|(gpu, watts)| Draw { meter: Meter::Nvml, counter: gpu.clone(), watts });
        nvml.into_iter().chain(self.energy.draws(&launcher::host())).collect()
    }
}

/// How much work makes a sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Batch {
    /// As many operations as take this long.
    Seconds(f64),
    /// A count that a peer's method fixes.
    Operations(usize),
}

/// How to sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Untimed operations before the first sample.
    pub warmup: usize,
    /// Seconds under load before the first sample.
    pub heating: f64,
    pub batch: Batch,
    /// Idle time after a sample, as a multiple of the batch's time.
    pub rest: f64,
    /// Samples to take. `None` takes as many as fit in `duration`.
    pub samples: Option<usize>,
    /// Seconds to spend on each candidate, rests included.
    pub duration: f64,
    /// Run all candidates in every round, in order. They then may share outputs, and the last candidate's are checked.
    pub in_step: bool,
    /// Whether the samples go into the report. Those of tuning do not.
    pub reported: bool,
}

impl Sampling {
    /// The default for a regime. Bursts on a GPU rest between samples, so that it stays off its power cap.
    pub fn new(regime: Regime, on_gpu: bool, quick: bool) -> Self {
        let (heating, sample_seconds, rest, duration) = match regime {
            Regime::Burst => (0.0, 2e-3, if on_gpu { 4.0 } else { 0.0 }, if quick { 0.03 } else { 0.4 }),
            // A sample outlasts the power controller's response, so no candidate inherits another's clock.
            Regime::Sustained => (HEATING_SECONDS, 0.2, 0.0, if quick { 0.6 } else { 2.0 }),
        };
        Self {
            warmup: 2,
            heating,
            batch: Batch::Seconds(sample_seconds),
            rest,
            samples: None,
            duration,
            in_step: false,
            reported: false,
        }
    }
}

/// Times candidates in turn.
///
/// The ranks of `group` take every sample together, with the same number of operations.
/// Without a group the rank measures by itself.
pub fn measure(
    group: Option<&Group>,
    candidates: &mut [&mut (impl Measurable + ?Sized)],
    sampling: &Sampling,
) -> Result<Vec<Timing>> {
    let slowest = |seconds: f64| group.map_or(seconds, |group| group.max(seconds));
    let warm_up = span!(WarmUp, "warm-up");
    let mut batches = Vec::new();
    for candidate in candidates.iter_mut() {
        batches.push(calibrate(&mut **candidate, sampling, &slowest)?);
    }
    let heating = clock::now();
    while sampling.heating > 0.0 && slowest(clock::since(heating).as_secs_f64()) < sampling.heating {
        for (candidate, &batch) in candidates.iter_mut().zip(&batches) {
            candidate.run(batch)?;
        }
    }
    candidates.iter_mut().try_for_each(|candidate| candidate.reset_outputs())?;
    drop(warm_up);

    let _capture = sampling.reported.then(profiler::capture);
    let _timed = span!(Timed, "timed");
    let mut timings = vec![Timing::default(); candidates.len()];
    let mut spent = vec![0.0; candidates.len()];
    let mut order: Vec<usize> = (0..candidates.len()).collect();
    while !order.is_empty() {
        for &index in &order {
            if let Some(group) = group {
                group.barrier();
            }
            let started = clock::now();
            let Timing { energy, batch, metered, .. } = &mut timings[index];
            let seconds = energy.during(|| candidates[index].run(batches[index]))?;
            *batch = batches[index];
            *metered += if sampling.rest > 0.0 { 0.0 } else { clock::since(started).as_secs_f64() };
            timings[index].samples.push(seconds);
            timings[index].readings.extend(candidates[index].sensors().map(Sensors::read));
            if sampling.rest > 0.0 {
                clock::sleep(Duration::from_secs_f64(
                    (sampling.rest * seconds * batches[index] as f64).min(LONGEST_REST),
                ));
            }
            spent[index] += clock::since(started).as_secs_f64();
        }
        progress::beat();
        let goes_on = |&index: &usize| match sampling.samples {
            Some(wanted) => timings[index].samples.len() < wanted,
            None => {
                timings[index].samples.len() < FEWEST_SAMPLES || slowest(spent[index]) < sampling.duration
            }
        };
        if !sampling.in_step {
            order.retain(goes_on);
            // Back and forth, so that no candidate always follows the same one.
            order.reverse();
        } else if !order.last().is_some_and(goes_on) {
            break;
        }
    }
    Ok(timings)
}

/// Times the candidates on one rank of `node` after another, while the other ranks sleep.
pub fn measure_alone(
    node: &Group,
    candidates: &mut [&mut (impl Measurable + ?Sized)],
    sampling: &Sampling,
) -> Result<Vec<Timing>> {
    let mut timings = Vec::new();
    for turn in 0..node.size() {
        node.idle_barrier();
        if turn == node.rank() {
            timings = measure(None, candidates, sampling)?;
        }
    }
    node.idle_barrier();
    // The node's energy would be divided among ranks that slept.
    Ok(timings.into_iter().map(|timing| Timing { energy: EnergyUsed::default(), ..timing }).collect())
}

/// Warms a candidate up, and returns the operations in one of its samples.
fn calibrate(
    candidate: &mut (impl Measurable + ?Sized),
    sampling: &Sampling,
    slowest: &dyn Fn(f64) -> f64,
) -> Result<usize> {
    if sampling.warmup > 0 {
        candidate.run(sampling.warmup)?;
    }
    let target = match sampling.batch {
        Batch::Operations(count) => return Ok(count),
        Batch::Seconds(target) => target,
    };
    // A lone launch is mostly overhead, so the estimate is refined on growing batches.
    let mut batch = 1;
    loop {
        let fitting = ((target / slowest(candidate.run(batch)?)).ceil() as usize).clamp(1, LARGEST_BATCH);
        if fitting <= 8 * batch {
            return Ok(fitting);
        }
        batch *= 8;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    struct Logged<'a>(char, f64, &'a RefCell<Vec<String>>);

    impl Measurable for Logged<'_> {
        fn run(&mut self, operations: usize) -> Result<f64> {
            self.2.borrow_mut().push(format!("{}{operations}", self.0));
            Ok(self.1)
        }

        fn reset_outputs(&mut self) -> Result<()> {
            self.2.borrow_mut().push(format!("arm-{}", self.0));
            Ok(())
        }
    }

    #[test]
    fn rivals_are_warmed_armed_and_then_alternate_in_batches_of_equal_time() {
        let log = RefCell::default();
        let mut slow = Logged('a', 0.5, &log);
        let mut fast = Logged('b', 1.0 / 32.0, &log);
        let sampling = Sampling {
            batch: Batch::Seconds(1.0),
            samples: Some(3),
            ..Sampling::new(Regime::Burst, false, true)
        };
        let timings = measure(None, &mut [&mut slow, &mut fast], &sampling).unwrap();
        let samples: Vec<_> = timings.into_iter().map(|timing| timing.samples).collect();
        assert_eq!(samples, [[0.5; 3], [1.0 / 32.0; 3]]);
        assert_eq!(log.borrow().join(" "), "a2 a1 b2 b1 b8 arm-a arm-b a2 b32 b32 a2 a2 b32");
    }
}
