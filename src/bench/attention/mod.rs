//! Causal attention, forward and backward. The kernels of one problem share their inputs and are timed in turn.
//!
//! `flags` turns the command line into problems, `problem` makes their data and times them, and `check` holds
//! their references.

pub mod check;
mod flags;
mod problem;
#[cfg(test)]
mod tests;

use anyhow::Result;
use itertools::{Itertools, iproduct, izip};

pub use self::flags::Options;
use self::problem::{AttentionProblem, TimedPasses};
use super::{
    Benchmark, Experiment, Experiments,
    harness::{
        Collected, Measured, Session, check_outputs,
        measure::{buffer_sets, is_cache_resident, measure},
    },
};
use crate::{
    error::catch_skipped,
    profiling::span,
    report::{
        Case, Record,
        case::{AttentionCase, Scope},
    },
    types::{AttentionKernel, AttentionShape, DeviceKind, Regime},
};

impl Benchmark for Options {
    fn experiments(&self, session: &Session) -> Result<Experiments> {
        let device = session.kind();
        let problems = self.problems(device, session.size_class)?;
        let comparison = |(regime, problem)| {
            Box::new(Comparison { device, kernels: self.kernels(device), problem, regime }) as _
        };
        Ok(iproduct!(self.regimes(), problems).map(comparison).collect())
    }
}

/// The top rung on the default shape.
pub fn suite(session: &Session) -> Result<Experiments> {
    Options::of_suite(session.size_class).experiments(session)
}

/// Several kernels on one problem.
struct Comparison {
    device: DeviceKind,
    kernels: Vec<AttentionKernel>,
    problem: AttentionProblem,
    regime: Regime,
}

impl Comparison {
    fn record(&self, kernel: AttentionKernel) -> Record {
        let case = AttentionCase::new(kernel, self.problem.dtype, self.problem.shape, self.regime);
        Record::planned(Case::Attention(case), Scope::on(self.device))
    }
}

impl Experiment for Comparison {
    fn planned(&self) -> Vec<Record> {
        self.kernels.iter().map(|&kernel| self.record(kernel)).collect()
    }

    fn bytes(&self) -> usize {
        self.problem.bytes(self.kernels.len())
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let device = session.device();
        let all = &session.world.all;
        let sets = buffer_sets(device, self.problem.set_bytes());
        let setup = span!(Setup, "set-up");
        let inputs = all.agree_to_run(self.problem.inputs(&session.operands(device), sets))?;
        let mut records = Vec::new();
        let mut planned = Vec::new();
        let mut candidates = Vec::new();
        for &kernel in &self.kernels {
            match catch_skipped(all.agree_to_run(inputs.passes(device, kernel)))? {
                Ok(passes) => {
                    planned.push(self.record(kernel));
                    candidates.push(TimedPasses::new(device, passes, &session.injector()));
                }
                Err(reason) => records.push(self.record(kernel).skipped(reason)),
            }
        }
        drop(setup);

        let timings =
            measure(Some(all), &mut candidates.iter_mut().collect_vec(), &session.sampling(self.regime))?;
        let written: Result<Vec<_>> = candidates.iter().map(TimedPasses::written).try_collect();
        let checks = all.agree_to_run(written.and_then(|written| check_outputs(device, &written)))?;
        let cache_resident = is_cache_resident(device, sets * self.problem.set_bytes());
        for (record, passes, timing, checked) in izip!(planned, &candidates, timings, checks) {
            let extra = passes.forward_share();
            let measured =
                Measured { group: None, timing, checked, resolved: passes.resolved(), cache_resident, extra };
            records.extend(
                session.collect(record, Some(measured)).map(|found| with_passes(found, self.problem.shape)),
            );
        }
        let kernel_of = |record: &Record| record.case.of().map(|case: &AttentionCase| case.kernel);
        records
            .sort_by_key(|record| self.kernels.iter().position(|&kernel| kernel_of(record) == Some(kernel)));
        Ok(records)
    }
}

/// Divides the record's time between the passes, by the forward pass's share on the median rank.
fn with_passes(Collected { mut record, median_group }: Collected<f64>, shape: AttentionShape) -> Record {
    if let Some((seconds, forward_share)) = record.seconds.zip(median_group.into_values().next()) {
        let forward = seconds.median * forward_share;
        let backward = seconds.median - forward;
        record.metrics.forward_seconds = Some(forward);
        record.metrics.backward_seconds = Some(backward);
        record.metrics.forward_flops_per_second = Some(shape.forward_flops() / forward);
        record.metrics.backward_flops_per_second = Some(shape.backward_flops() / backward);
    }
    record
}
