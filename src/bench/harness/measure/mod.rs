//! The one timing loop. Every figure that tpbench reports comes out of [`measure`].

pub mod accounting;
mod energy;
mod rotation;
mod tune;

use std::time::Duration;

use anyhow::Result;
pub use energy::Draw;
use itertools::{Itertools, izip};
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
/// A GPU holds its mean power over the last second at the cap. Under a steady load its clock therefore swings by a
/// tenth, with that period, and a shorter sample would depend on its place in the swing and on what ran before it.
const POWER_WINDOW_SECONDS: f64 = 1.0;
const SUSTAINED_BATCH_SECONDS: f64 = 0.2;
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
    /// Seconds per operation in each batch since the outputs were reset, whether or not it counts toward a sample.
    pub batches: Vec<f64>,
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
    /// Whether a sample is as many batches as fill the window of a GPU's power controller, at the rate that the heating
    /// showed. After another candidate, one more batch comes first, untimed, while the clock settles.
    pub spans_power_window: bool,
    /// Idle time after a sample, as a multiple of the batch's time.
    pub rest: f64,
    /// Samples to take. `None` takes as many as fit in `duration`.
    pub samples: Option<usize>,
    /// Seconds to spend on each candidate, rests included.
    pub duration: f64,
    /// Run the candidates in order, round after round. They then may share outputs, and the last candidate's are
    /// checked. The others are its baselines. Samples of a power window repeat so well that those take part only in
    /// every third round.
    pub in_step: bool,
    /// Whether the samples go into the report. Those of tuning do not.
    pub reported: bool,
}

impl Sampling {
    /// The default for a regime. Bursts on a GPU rest between samples, so that it stays off its power cap.
    pub fn new(regime: Regime, on_gpu: bool, quick: bool) -> Self {
        let (heating, sample_seconds, rest, duration) = match regime {
            Regime::Burst => (0.0, 2e-3, if on_gpu { 4.0 } else { 0.0 }, if quick { 0.03 } else { 0.4 }),
            Regime::Sustained => {
                (HEATING_SECONDS, SUSTAINED_BATCH_SECONDS, 0.0, if quick { 0.6 } else { 2.0 })
            }
        };
        Self {
            warmup: 2,
            heating,
            batch: Batch::Seconds(sample_seconds),
            spans_power_window: on_gpu && regime == Regime::Sustained,
            rest,
            samples: None,
            duration,
            in_step: false,
            reported: false,
        }
    }

    /// This sustained sampling, cut to the least that can choose between candidates.
    pub fn one_sample(self) -> Self {
        Self { heating: SUSTAINED_BATCH_SECONDS, samples: Some(1), warmup: 1, ..self }
    }
}

/// What one sample of a candidate consists of.
#[derive(Clone, Copy)]
struct SamplePlan {
    /// In each batch.
    operations: usize,
    batches: usize,
}

impl SamplePlan {
    /// The sample nearest to the power window, for an operation of so many seconds.
    fn for_power_window(seconds: f64) -> Self {
        let operations = ((SUSTAINED_BATCH_SECONDS / seconds).round() as usize).clamp(1, LARGEST_BATCH);
        let batches = (POWER_WINDOW_SECONDS / (operations as f64 * seconds)).round() as usize;
        Self { operations, batches: batches.clamp(1, 10) }
    }

    /// Returns the mean seconds of an operation, and adds each batch's to `batches`.
    fn take(self, candidate: &mut (impl Measurable + ?Sized), batches: &mut Vec<f64>) -> Result<f64> {
        let times: Vec<f64> = (0..self.batches).map(|_| candidate.run(self.operations)).try_collect()?;
        batches.extend(&times);
        Ok(times.iter().sum::<f64>() / times.len() as f64)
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
    let when_hot = heat(candidates, &batches, sampling.heating, &slowest)?;
    let mut plans = batches.into_iter().map(|operations| SamplePlan { operations, batches: 1 }).collect_vec();
    if sampling.spans_power_window {
        plans = when_hot.into_iter().map(|seconds| SamplePlan::for_power_window(slowest(seconds))).collect();
    }
    candidates.iter_mut().try_for_each(|candidate| candidate.reset_outputs())?;
    drop(warm_up);

    let _capture = sampling.reported.then(profiler::capture);
    let _timed = span!(Timed, "timed");
    let mut timings = vec![Timing::default(); candidates.len()];
    let mut spent = vec![0.0; candidates.len()];
    let mut order: Vec<usize> = (0..candidates.len()).collect();
    let mut previous = candidates.len().saturating_sub(1);
    while !order.is_empty() {
        for &index in &order {
            let plan = plans[index];
            if sampling.spans_power_window && index != previous {
                timings[index].batches.push(candidates[index].run(plan.operations)?);
            }
            previous = index;
            if let Some(group) = group {
                group.barrier();
            }
            let started = clock::now();
            let Timing { energy, batch, batches, metered, .. } = &mut timings[index];
            let seconds = energy.during(|| plan.take(&mut *candidates[index], batches))?;
            *batch = plan.operations * plan.batches;
            *metered += if sampling.rest > 0.0 { 0.0 } else { clock::since(started).as_secs_f64() };
            timings[index].samples.push(seconds);
            timings[index].readings.extend(candidates[index].sensors().map(Sensors::read));
            if sampling.rest > 0.0 {
                clock::sleep(Duration::from_secs_f64(
                    (sampling.rest * seconds * plan.operations as f64).min(LONGEST_REST),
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
        } else if let Some(&last) = order.last().filter(|last| goes_on(last)) {
            let skips_baselines =
                sampling.spans_power_window && timings[last].samples.len() % FEWEST_SAMPLES > 0;
            order = (if skips_baselines { last } else { 0 }..=last).collect();
        } else {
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

/// Runs the candidates in turn for `seconds`, and returns the mean seconds that an operation of each took.
fn heat(
    candidates: &mut [&mut (impl Measurable + ?Sized)],
    batches: &[usize],
    seconds: f64,
    slowest: &dyn Fn(f64) -> f64,
) -> Result<Vec<f64>> {
    let began = clock::now();
    let mut totals = vec![0.0; candidates.len()];
    let mut rounds = 0.0;
    while seconds > 0.0 && (rounds == 0.0 || slowest(clock::since(began).as_secs_f64()) < seconds) {
        for (candidate, &batch, total) in izip!(candidates.iter_mut(), batches, &mut totals) {
            *total += candidate.run(batch)?;
        }
        rounds += 1.0;
    }
    Ok(totals.into_iter().map(|total| total / rounds).collect())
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
    fn a_sustained_sample_on_a_gpu_lasts_a_second_and_follows_a_batch_of_its_own_kernel() {
        let log = RefCell::default();
        let mut slow = Logged('a', 0.1, &log);
        let mut fast = Logged('b', 0.05, &log);
        let sampling =
            Sampling { heating: 1e-9, samples: Some(2), ..Sampling::new(Regime::Sustained, true, true) };
        let timings = measure(None, &mut [&mut slow, &mut fast], &sampling).unwrap();
        let log = log.borrow();
        let timed = log.iter().skip_while(|entry| *entry != "arm-b").skip(1).dedup_with_count();
        assert_eq!(timed.map(|(count, entry)| format!("{count}x{entry}")).join(" "), "6xa2 11xb4 6xa2");
        assert_eq!(
            timings.iter().map(|timing| (timing.samples.len(), timing.batch)).collect_vec(),
            [(2, 10), (2, 20)]
        );
    }

    #[test]
    fn sustained_baselines_take_every_third_turn_and_never_the_last() {
        let log = RefCell::default();
        let mut baseline = Logged('a', 0.1, &log);
        let mut case = Logged('b', 0.1, &log);
        let sampling = Sampling {
            heating: 1e-9,
            samples: Some(5),
            in_step: true,
            ..Sampling::new(Regime::Sustained, true, true)
        };
        measure(None, &mut [&mut baseline, &mut case], &sampling).unwrap();
        let log = log.borrow();
        let timed = log.iter().skip_while(|entry| *entry != "arm-b").skip(1).dedup_with_count();
        assert_eq!(timed.map(|(count, entry)| format!("{count}x{entry}")).join(" "), "6xa2 16xb2 6xa2 11xb2");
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
