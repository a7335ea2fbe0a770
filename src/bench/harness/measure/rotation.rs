//! Timing one kernel over several sets of buffers, so that it does not find its data in the cache.

use std::rc::Rc;

use anyhow::Result;

use super::{Measurable, time_kernels};
use crate::{
    bench::harness::{Injector, Output, Workload},
    device::{Device, Launch, Queue, Sensors, Work},
    profiling::span,
    report::Resolved,
};

const MOST_SETS: usize = 128;
/// Launches in one batch, beyond which the batch is repeated instead.
const LONGEST_BATCH: usize = 256;

/// How many sets of `bytes` it takes to fill the last-level cache twice, up to a bound.
pub fn buffer_sets(device: &dyn Device, bytes: usize) -> usize {
    (2 * device.info().cache_bytes.unwrap_or(0)).div_ceil(bytes.max(1)).clamp(1, MOST_SETS)
}

/// Whether a working set is small enough for the last-level cache to serve a good part of it.
pub fn is_cache_resident(device: &dyn Device, bytes: usize) -> bool {
    device.info().cache_bytes.is_some_and(|cache| bytes < 2 * cache)
}

/// A workload's buffer sets, launched in turn.
pub struct Rotation<'a> {
    device: &'a dyn Device,
    workload: Workload,
    /// Launches since the outputs were poisoned. They start at the first set.
    launched: usize,
    last_batch: Option<Batched>,
    injector: Injector,
}

/// Operations that use every set equally often, as one launch.
struct Batched {
    operations: usize,
    launch: Rc<dyn Launch>,
}

impl<'a> Rotation<'a> {
    pub fn new(device: &'a dyn Device, workload: Workload, injector: Injector) -> Self {
        Self { device, workload, launched: 0, last_batch: None, injector }
    }

    /// The outputs that the timed launches wrote, with any injected fault applied.
    pub fn written(&self) -> Result<Vec<Output>> {
        let outputs = self.workload.sets.iter().take(self.launched.max(1)).flat_map(|set| &set.outputs);
        outputs
            .map(|output| self.injector.damage_result(self.device, &output.matrix).map(|()| output.clone()))
            .collect()
    }

    pub fn resolved(&self) -> Resolved {
        Resolved { buffer_sets: Some(self.workload.sets.len()), ..self.workload.sets[0].launch.resolved() }
    }

    /// So many launches, which go round the sets from the `first`.
    fn in_turn(&self, first: usize, count: usize) -> Vec<Rc<dyn Launch>> {
        let sets = &self.workload.sets;
        (first..first + count).map(|index| Rc::clone(&sets[index % sets.len()].launch)).collect()
    }

    /// Launches that run at least `operations`, and how many they do run.
    fn launches(&mut self, operations: usize) -> Result<(Vec<Rc<dyn Launch>>, usize)> {
        if operations < self.workload.sets.len().max(2) {
            return Ok((self.in_turn(self.launched, operations), operations));
        }
        let batches = operations.div_ceil(LONGEST_BATCH);
        let length = operations.div_ceil(batches).next_multiple_of(self.workload.sets.len());
        let launch = match self.last_batch.take() {
            Some(batch) if batch.operations == length => batch.launch,
            _ => self.device.batch(self.in_turn(0, length))?,
        };
        self.last_batch = Some(Batched { operations: length, launch: Rc::clone(&launch) });
        Ok((vec![launch; batches], batches * length))
    }
}

impl Measurable for Rotation<'_> {
    fn run(&mut self, operations: usize) -> Result<f64> {
        let (launches, operations) = self.launches(operations)?;
        let _span = span!(Compute, size = operations, "{}", self.workload.name);
        let enqueue = || launches.iter().try_for_each(|launch| launch.run(Queue::MAIN));
        let seconds = time_kernels(self.device, &self.injector, enqueue)?;
        self.launched += operations;
        Ok(seconds / operations as f64)
    }

    fn sensors(&self) -> Option<&dyn Sensors> {
        self.device.sensors()
    }

    fn reset_outputs(&mut self) -> Result<()> {
        self.launched = 0;
        for output in self.workload.sets.iter().flat_map(|set| &set.outputs) {
            self.device.run(&Work::Poison(output.matrix.clone()))?;
            self.injector.note_output(self.device, &output.matrix)?;
        }
        self.device.synchronize()
    }
}
