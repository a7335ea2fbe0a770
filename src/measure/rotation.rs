//! Timing one kernel over several sets of buffers, so that it does not find its data in the cache.

use std::{rc::Rc, time::Instant};

use anyhow::Result;

use super::{Subject, ledger};
use crate::{
    check::Fault,
    device::{Device, Event, Launch, Matrix, Queue, Sensors, Work},
    report::Resolved,
    trace::span,
};

const MOST_SETS: usize = 128;
/// Launches in one batch, beyond which the batch is repeated instead.
const LONGEST_LAP: usize = 256;

/// How many sets of `bytes` it takes to fill the last-level cache twice, up to a bound.
pub fn buffer_sets(device: &dyn Device, bytes: usize) -> usize {
    (2 * device.info().cache_bytes.unwrap_or(0)).div_ceil(bytes.max(1)).clamp(1, MOST_SETS)
}

/// Whether a working set is small enough for the last-level cache to serve a good part of it.
pub fn is_cache_resident(device: &dyn Device, bytes: usize) -> bool {
    device.info().cache_bytes.is_some_and(|cache| bytes < 2 * cache)
}

/// One launch and its outputs for each set, run in turn.
pub struct Rotation<'a> {
    device: &'a dyn Device,
    name: String,
    sets: Vec<(Rc<dyn Launch>, Vec<Matrix>)>,
    /// Launches since the outputs were poisoned. They start at the first set.
    launched: usize,
    /// A whole number of turns as one launch, and its length.
    lap: Option<(usize, Rc<dyn Launch>)>,
    events: [Box<dyn Event>; 2],
    fault: Option<Fault>,
}

impl<'a> Rotation<'a> {
    /// `sets` pairs each launch with the matrix that it writes.
    pub fn new(
        device: &'a dyn Device,
        name: String,
        sets: Vec<(Work, Matrix)>,
        fault: Option<Fault>,
    ) -> Result<Self> {
        let sets = sets.into_iter().map(|(work, output)| Ok((device.prepare(&work)?, vec![output])));
        Self::of_sets(device, name, sets.collect::<Result<_>>()?, fault)
    }

    /// One set, of any launch.
    pub fn of_launch(
        device: &'a dyn Device,
        name: String,
        launch: Rc<dyn Launch>,
        outputs: Vec<Matrix>,
        fault: Option<Fault>,
    ) -> Result<Self> {
        Self::of_sets(device, name, vec![(launch, outputs)], fault)
    }

    fn of_sets(
        device: &'a dyn Device,
        name: String,
        sets: Vec<(Rc<dyn Launch>, Vec<Matrix>)>,
        fault: Option<Fault>,
    ) -> Result<Self> {
        Ok(Self {
            device,
            name,
            sets,
            launched: 0,
            lap: None,
            events: [device.event()?, device.event()?],
            fault,
        })
    }

    /// The outputs that the timed launches wrote, after a drill has had its way with them.
    pub fn results(&self) -> Result<Vec<Matrix>> {
        let written =
            self.sets.iter().take(self.launched.max(1)).flat_map(|(_, outputs)| outputs).map(|output| {
                self.fault.map_or(Ok(()), |fault| fault.spoil_result(self.device, output))?;
                Ok(output.clone())
            });
        written.collect()
    }

    pub fn resolved(&self) -> Resolved {
        Resolved { buffer_sets: Some(self.sets.len()), ..self.sets[0].0.resolved() }
    }

    fn turns(&self, first: usize, count: usize) -> Vec<Rc<dyn Launch>> {
        (first..first + count).map(|turn| Rc::clone(&self.sets[turn % self.sets.len()].0)).collect()
    }

    /// Launches that run at least `operations`, and how many they do run.
    fn launches(&mut self, operations: usize) -> Result<(Vec<Rc<dyn Launch>>, usize)> {
        if operations < self.sets.len().max(2) {
            return Ok((self.turns(self.launched, operations), operations));
        }
        let laps = operations.div_ceil(LONGEST_LAP);
        let length = operations.div_ceil(laps).next_multiple_of(self.sets.len());
        let lap = match self.lap.take() {
            Some((built, lap)) if built == length => lap,
            _ => self.device.batch(self.turns(0, length))?,
        };
        self.lap = Some((length, Rc::clone(&lap)));
        Ok((vec![lap; laps], laps * length))
    }
}

impl Subject for Rotation<'_> {
    fn run(&mut self, operations: usize) -> Result<f64> {
        let (launches, operations) = self.launches(operations)?;
        let _span = span!(Compute, size = operations, "{}", self.name);
        let [start, end] = &self.events;
        let began = Instant::now();
        start.record(Queue::MAIN)?;
        launches.iter().try_for_each(|launch| launch.run(Queue::MAIN))?;
        self.fault.map(|fault| fault.dawdle(self.device, began)).transpose()?;
        end.record(Queue::MAIN)?;
        self.launched += operations;
        let seconds = end.seconds_since(&**start)?;
        ledger::spend(seconds, 0.0);
        Ok(seconds / operations as f64)
    }

    fn sensors(&self) -> Option<&dyn Sensors> {
        self.device.sensors()
    }

    fn arm(&mut self) -> Result<()> {
        self.launched = 0;
        self.sets
            .iter()
            .flat_map(|(_, outputs)| outputs)
            .try_for_each(|output| self.device.run(&Work::Poison(output.clone())))?;
        self.device.synchronize()
    }
}
