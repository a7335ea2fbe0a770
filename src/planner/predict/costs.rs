//! The likely seconds of the pieces that a whole training step is made of.

use std::ops::{Add, Mul};

use anyhow::Result;

use super::{links::Call, rates::Load, simulate::Simulator, traffic::Group};
use crate::{
    layer::{Action, Compute, LayerRun},
    types::{Collective, Dtype, Phase, Shape, Topology},
};

/// The time of a forward or a backward pass.
#[derive(Clone, Copy, Debug, Default)]
pub struct PassSeconds {
    /// What it would take without its tensor-parallel collectives.
    pub compute: f64,
    /// What those add.
    pub exposed: f64,
}

impl PassSeconds {
    pub fn total(self) -> f64 {
        self.compute + self.exposed
    }
}

impl Add for PassSeconds {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { compute: self.compute + other.compute, exposed: self.exposed + other.exposed }
    }
}

impl Mul<f64> for PassSeconds {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { compute: self.compute * factor, exposed: self.exposed * factor }
    }
}

/// One simulated block.
#[derive(Clone, Copy, Debug)]
pub struct BlockSeconds {
    pub forward: PassSeconds,
    pub backward: PassSeconds,
    /// Attention's part of each pass.
    pub attention_forward: f64,
    pub attention_backward: f64,
}

impl Simulator<'_> {
    /// The run's first candidate, pass by pass.
    pub fn block(&self, run: &LayerRun) -> Result<BlockSeconds> {
        let choice = run.candidates()[0];
        let schedule = run.whole_layer().schedule(run.config(choice, 0));
        let step = self.simulate(run, &schedule, choice.comm_sms)?;
        let alone = self.simulate(run, &schedule.clone().without_communication(), None)?;
        let pass = |phase: Phase| {
            let compute = alone.pass(phase).min(step.pass(phase));
            PassSeconds { compute, exposed: step.pass(phase) - compute }
        };
        let attention = |phase: Phase| {
            let operations = schedule.operations.iter().zip(&step.costs);
            let attending = operations.filter(|(operation, _)| {
                operation.phase == phase && matches!(operation.action, Action::Compute(Compute::Attention(_)))
            });
            attending.map(|(_, cost)| cost.likely).sum()
        };
        Ok(BlockSeconds {
            forward: pass(Phase::Forward),
            backward: pass(Phase::Backward),
            attention_forward: attention(Phase::Forward),
            attention_backward: attention(Phase::Backward),
        })
    }

    /// A GEMM with the run's kernel and type.
    pub fn gemm(&self, run: &LayerRun, shape: Shape) -> Result<f64> {
        let Shape { m, n, k } = shape;
        let bytes = (m as f64 * (n + k) as f64 + n as f64 * k as f64) * run.layer.dtype.bytes() as f64;
        Ok(self.rates.gemm(Load::of(run), shape, bytes, self.evidence)?.likely)
    }

    /// Reading or writing `bytes` of the device's memory.
    pub fn memory(&self, bytes: f64) -> f64 {
        self.rates.memory(bytes, self.evidence).likely
    }

    pub fn collective(&self, op: Collective, group: Group, dtype: Dtype, bytes: f64) -> Result<f64> {
        Ok(self.links.collective(Call { op, group, dtype, bytes }, self.evidence)?.likely)
    }

    /// The share of its speed that compute keeps while one of the run's collectives is in flight.
    pub fn speed_beside_collectives(&self, run: &LayerRun) -> f64 {
        if Self::overlaps(run) { self.share_of_sms(run.choices[0].comm_sms) } else { 0.0 }
    }

    /// The highest rate of any GEMM in `dtype`.
    pub fn fastest_gemm(&self, dtype: Dtype) -> f64 {
        self.rates.fastest_gemm(dtype)
    }

    /// How the GPUs of a node are taken to be connected.
    pub fn topology(&self) -> Topology {
        self.links.topology
    }
}
