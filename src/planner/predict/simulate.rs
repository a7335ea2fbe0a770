//! Rank 0's schedule on a clock. All ranks do the same, so a peer's put ends when this rank's own put with that id does.

use std::collections::HashMap;

use anyhow::Result;
use itertools::Itertools;

use super::{
    estimate::{Estimate, Evidence},
    links::{Call, Links},
    measured_block::speed_beside_casts,
    rates::{Load, Rates},
    traffic::Group,
};
use crate::{
    layer::{Action, BACKGROUND, Communication, Compute, LayerRun, Schedule},
    report::Interval,
    types::{DeviceKind, Phase, Transport},
};

pub struct Simulated {
    pub seconds: Estimate,
    /// The timeline of the likely step.
    pub intervals: Vec<Interval>,
    pub launches: usize,
    /// Each operation's seconds.
    pub costs: Vec<Estimate>,
}

impl Simulated {
    /// The likely seconds of one pass. Where the host's launches set the step, both passes are stretched alike.
    pub fn pass(&self, phase: Phase) -> f64 {
        let end = |last: Phase| {
            latest(
                self.intervals.iter().filter(|interval| interval.phase <= last).map(|interval| interval.end),
            )
        };
        let forward_share = end(Phase::Forward) / end(Phase::Backward);
        self.seconds.likely * if phase == Phase::Forward { forward_share } else { 1.0 - forward_share }
    }

    /// The time during which communication ran, or else compute.
    pub fn busy(&self, communicating: bool) -> f64 {
        Interval::busy(self.intervals.iter().filter(|interval| interval.communicates == communicating))
    }
}

/// Simulates schedules on one machine, and notes what it draws on.
pub struct Simulator<'a> {
    pub(super) rates: &'a Rates<'a>,
    pub(super) links: &'a Links<'a>,
    pub(super) evidence: &'a Evidence,
    /// The host's seconds for each launch.
    pub(super) launch_overhead: f64,
}

/// When an operation runs.
#[derive(Clone, Copy)]
struct Slot {
    start: f64,
    end: f64,
}

impl Simulator<'_> {
    /// `comm_sms` SMs are left to the collectives that run beside a GEMM.
    pub(super) fn simulate(
        &self,
        run: &LayerRun,
        schedule: &Schedule,
        comm_sms: Option<usize>,
    ) -> Result<Simulated> {
        let dependencies = schedule.dependencies();
        let launches = schedule.launches().count();
        // The host enqueues ahead of the device, so the slower of the two sets the time.
        let step = |slots: &[Slot]| {
            latest(slots.iter().map(|slot| slot.end)).max(launches as f64 * self.launch_overhead)
        };
        let place = |costs: &[Estimate], bound: fn(&Estimate) -> f64| {
            self.place(run, schedule, &dependencies, costs.iter().map(bound))
        };

        // A GPU's clock depends on how much of the time it computes, which a first pass finds.
        let mut costs = self.costs(run, schedule, comm_sms)?;
        let computing =
            schedule.operations.iter().zip(&costs).filter(|(operation, _)| !operation.action.communicates());
        let duty =
            computing.map(|(_, cost)| cost.likely).sum::<f64>() / step(&place(&costs, |cost| cost.likely));
        for ((action, blocks), cost) in actions(schedule).zip(&mut costs) {
            if let Action::Compute(compute) = action {
                *cost = self.compute(run, compute, blocks, comm_sms, duty)?;
            }
        }

        let slots = place(&costs, |cost| cost.likely);
        let seconds = Estimate {
            low: step(&place(&costs, |cost| cost.low)),
            likely: step(&slots),
            high: step(&place(&costs, |cost| cost.high)),
        };
        let working = schedule.operations.iter().zip(slots).filter(|(_, slot)| slot.end > slot.start);
        let intervals = working.map(|(operation, slot)| operation.interval(slot.start, slot.end)).collect();
        Ok(Simulated { seconds, intervals, launches, costs })
    }

    /// Whether communication can run beside compute. Cores that also drive MPI do one thing at a time.
    pub(super) fn overlaps(run: &LayerRun) -> bool {
        run.device == DeviceKind::Cuda && run.comm != Transport::Mpi
    }

    /// The share of the SMs that is left when `comm_sms` are taken.
    pub(super) fn share_of_sms(&self, comm_sms: Option<usize>) -> f64 {
        let taken = comm_sms.zip(self.rates.device.multiprocessors).filter(|(taken, all)| taken < all);
        taken.map_or(1.0, |(taken, all)| 1.0 - taken as f64 / all as f64)
    }

    /// Starts each operation as early as its queue, its dependencies and its link allow.
    fn place(
        &self,
        run: &LayerRun,
        schedule: &Schedule,
        dependencies: &[Vec<usize>],
        costs: impl Iterator<Item = f64>,
    ) -> Vec<Slot> {
        let overlaps = Self::overlaps(run);
        let queues = schedule.operations.iter().map(|operation| operation.queue + 1).max().unwrap_or(0);
        let mut queue_free = vec![0.0; queues];
        // Replicas on several nodes use the network, which a layer inside a node does not.
        let has_two_links =
            overlaps && self.links.is_in_a_node(run.width) && !self.links.is_in_a_node(run.ranks());
        let mut links_free = [0.0; 2];
        let mut put_ends = HashMap::new();
        let mut slots: Vec<Slot> = Vec::new();
        for (index, (operation, cost)) in schedule.operations.iter().zip(costs).enumerate() {
            if index > 0 && schedule.operations[index - 1].phase != operation.phase {
                queue_free.fill(latest(slots.iter().map(|slot| slot.end)));
            }
            let communication = operation.action.communication();
            let is_hidden = run.device == DeviceKind::Cuda && operation.queue == BACKGROUND;
            let needs_link = !is_hidden && (!overlaps || operation.action.payload_bytes() > 0);
            let link_free =
                &mut links_free[usize::from(has_two_links && operation.action.crosses_replicas())];
            let arrival = match communication {
                Some(Communication::Wait { message, .. }) => put_ends.get(&message.id).copied(),
                _ => None,
            };
            let earlier = dependencies[index].iter().map(|&earlier| slots[earlier].end);
            let start = latest(
                earlier
                    .chain(arrival)
                    .chain(needs_link.then_some(*link_free))
                    .chain([queue_free[operation.queue]]),
            );
            let end = start + cost;
            queue_free[operation.queue] = end;
            if needs_link {
                *link_free = end;
            }
            if let Some(Communication::Put { message, .. }) = communication {
                put_ends.insert(message.id, end);
            }
            slots.push(Slot { start, end });
        }
        slots
    }

    /// Each operation's seconds, on a device that computes without a pause.
    fn costs(&self, run: &LayerRun, schedule: &Schedule, comm_sms: Option<usize>) -> Result<Vec<Estimate>> {
        let cost = |(action, blocks): (&Action, usize)| match action {
            Action::Compute(compute) => self.compute(run, compute, blocks, comm_sms, 1.0),
            Action::Communication(communication) => self.communication(run, communication),
        };
        actions(schedule).map(cost).try_collect()
    }

    /// A GEMM may be one of several `blocks` that are one launch.
    fn compute(
        &self,
        run: &LayerRun,
        compute: &Compute,
        blocks: usize,
        comm_sms: Option<usize>,
        duty: f64,
    ) -> Result<Estimate> {
        let load = Load { duty, ..Load::of(run) };
        let alone = match compute {
            Compute::Gemm(gemm) => {
                let whole = gemm.unsplit(blocks);
                let share_of_sms = self.share_of_sms(comm_sms.filter(|_| gemm.overlaps_comm));
                let estimate =
                    self.rates.gemm(load, whole.shape(), Compute::Gemm(whole).bytes(), self.evidence)?;
                Ok(estimate.map(|seconds| seconds / blocks as f64 / share_of_sms))
            }
            Compute::Attention(pass) => {
                let phase = if pass.gradients.is_some() { Phase::Backward } else { Phase::Forward };
                self.rates.attention(load, pass.shape, phase, self.evidence)
            }
            Compute::PerToken(_) | Compute::Fp8(_) | Compute::Sum { .. } => {
                Ok(self.rates.memory(compute.bytes(), self.evidence))
            }
        };
        Ok(alone?.map(|seconds| seconds / speed_beside_casts(run.device, compute)))
    }

    fn communication(&self, run: &LayerRun, communication: &Communication) -> Result<Estimate> {
        let bytes = communication.payload_bytes() as f64;
        match communication {
            Communication::Collective { op, data, among } => {
                let call =
                    Call { op: *op, group: Group::of_team(*among, run.width), dtype: data.dtype, bytes };
                self.links.collective(call, self.evidence)
            }
            Communication::Put { copy, .. } => {
                self.links.put(run.width, copy.from.dtype, bytes, self.evidence)
            }
            Communication::Emulated { .. } => self.rates.emulated_copies(bytes, self.evidence),
            Communication::Reduce(compute) => self.compute(run, compute, 1, None, 1.0),
            Communication::ClearToSend { .. } | Communication::Wait { .. } => Ok(Estimate::default()),
        }
    }
}

/// Each action, with the number of blocks in its launch.
fn actions(schedule: &Schedule) -> impl Iterator<Item = (&Action, usize)> {
    schedule.launches().flat_map(|blocks| blocks.iter().map(|operation| (&operation.action, blocks.len())))
}

fn latest(times: impl Iterator<Item = f64>) -> f64 {
    times.fold(0.0, f64::max)
}
