//! Timing, checking and collecting workloads that each rank runs on one device.

use anyhow::Result;
use itertools::{Itertools, izip};

use super::{
    Collected, Measured, Session, Workload, check_outputs,
    measure::{Rotation, Sampling, is_cache_resident, measure, measure_alone},
};
use crate::{
    device::Device,
    report::{RatioInterval, Record, Resolved},
    types::Concurrency,
};

/// A workload, with the planned record that its result completes.
pub struct Candidate {
    pub record: Record,
    pub workload: Workload,
}

/// A candidate's record, with its speed-up over a baseline on the median rank.
pub struct Compared {
    pub record: Record,
    pub speed_up: Option<RatioInterval>,
}

/// How the candidates of one comparison run.
pub struct Conditions<'a> {
    pub device: &'a dyn Device,
    pub concurrency: Concurrency,
    pub sampling: Sampling,
    /// The bytes that a candidate cycles through, where it matters whether they fit the last-level cache.
    pub working_set: Option<usize>,
}

impl Session<'_> {
    /// Times the candidates in turn, checks what the timed launches wrote, and returns their records on rank 0.
    ///
    /// All ranks must call it.
    pub fn time_and_check(&self, conditions: &Conditions, candidates: Vec<Candidate>) -> Result<Vec<Record>> {
        let compared = self.time_against(None, conditions, candidates)?;
        Ok(compared.into_iter().map(|compared| compared.record).collect())
    }

    /// [`Self::time_and_check`], with each other candidate's speed-up over the one at the index `baseline`.
    pub fn time_against(
        &self,
        baseline: Option<usize>,
        conditions: &Conditions,
        candidates: Vec<Candidate>,
    ) -> Result<Vec<Compared>> {
        let Conditions { device, concurrency, ref sampling, working_set } = *conditions;
        let all = &self.world.all;
        let mut planned = Vec::new();
        let mut rotations = Vec::new();
        for Candidate { record, workload } in candidates {
            planned.push(record);
            rotations.push(Rotation::new(device, workload, self.injector()));
        }
        let mut timed = rotations.iter_mut().collect_vec();
        let timings = match concurrency {
            Concurrency::Together => measure(Some(all), &mut timed, sampling)?,
            Concurrency::Alone => measure_alone(&self.world.node, &mut timed, sampling)?,
        };
        let written: Result<Vec<_>> = rotations.iter().map(Rotation::written).try_collect();
        let checks = all.agree_to_run(written.and_then(|written| check_outputs(device, &written)))?;

        let cache_resident = working_set.is_some_and(|bytes| is_cache_resident(device, bytes));
        let speed_up = |index: usize| {
            let baseline = baseline.filter(|&baseline| baseline != index)?;
            RatioInterval::of_speed_up(&timings[index].samples, &timings[baseline].samples)
        };
        let speed_ups = (0..timings.len()).map(speed_up).collect_vec();
        let complete = |(record, rotation, timing, checked, extra): (Record, &Rotation, _, _, _)| {
            let resolved = Resolved { candidates: record.resolved.candidates, ..rotation.resolved() };
            let measured = Measured { group: None, timing, checked, resolved, cache_resident, extra };
            let Collected { record, median_group } = self.collect(record, Some(measured))?;
            Some(Compared { record, speed_up: median_group.into_values().next().flatten() })
        };
        Ok(izip!(planned, &rotations, timings, checks, speed_ups).filter_map(complete).collect())
    }
}
