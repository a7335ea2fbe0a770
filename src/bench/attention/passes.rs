//! Timing both passes as one operation, and each by itself.

use anyhow::Result;

use super::problem::Passes;
use crate::{
    bench::harness::{
        Injector, Output,
        measure::{Measurable, Rotation},
    },
    math::median,
    platform::device::{Device, Sensors},
    report::Resolved,
};

/// A sample runs its forward passes and then as many backward passes, which visit the same buffer sets.
pub struct TimedPasses<'a> {
    forward: Rotation<'a>,
    backward: Rotation<'a>,
    /// The forward pass's share of each sample's time.
    forward_shares: Vec<f64>,
}

impl<'a> TimedPasses<'a> {
    pub fn new(device: &'a dyn Device, passes: Passes, injector: &Injector) -> Result<Self> {
        Ok(Self {
            forward: Rotation::new(device, passes.forward, injector.clone())?,
            backward: Rotation::new(device, passes.backward, injector.clone())?,
            forward_shares: Vec::new(),
        })
    }

    pub fn written(&self) -> Result<Vec<Output>> {
        Ok([self.forward.written()?, self.backward.written()?].concat())
    }

    pub fn forward_share(&self) -> f64 {
        median(&self.forward_shares)
    }

    /// What was chosen for the forward pass.
    pub fn resolved(&self) -> Resolved {
        self.forward.resolved()
    }
}

impl Measurable for TimedPasses<'_> {
    fn run(&mut self, operations: usize) -> Result<f64> {
        let forward = self.forward.run(operations)?;
        let both = forward + self.backward.run(operations)?;
        self.forward_shares.push(forward / both);
        Ok(both)
    }

    fn reset_outputs(&mut self) -> Result<()> {
        self.forward_shares.clear();
        self.forward.reset_outputs()?;
        self.backward.reset_outputs()
    }

    fn sensors(&self) -> Option<&dyn Sensors> {
        self.forward.sensors()
    }
}
