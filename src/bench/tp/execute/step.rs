//! One training step, ready to run any number of times.

use std::mem;

use anyhow::Result;
use itertools::Itertools;
use tracing::Span;

use super::{
    Connections, StepBuffers,
    program::{self, Dependency, Prepared},
};
use crate::{
    bench::harness::measure::{Measurable, Tuner, accounting},
    cluster::{comm, world::waiting},
    device::{Device, Event, Queue, Sensors, clock},
    layer::{Communication, Schedule},
    profiling::{Kind, prepared_span},
    report::{Interval, Resolved},
    types::Phase,
};

/// Where the time of one sample went, in seconds per step.
#[derive(Clone, Debug, Default)]
pub struct SampleTimes {
    /// On the host's clock.
    pub host: f64,
    /// The part of `host` inside MPI.
    pub mpi: f64,
    /// The part of `host` in calls to the device, waits included.
    pub runtime: f64,
    /// The two passes and the operations of the sample's last step, on the device's clock.
    pub forward: f64,
    pub backward: f64,
    pub intervals: Vec<Interval>,
}

impl SampleTimes {
    /// The time during which at least one of the chosen operations ran.
    pub fn busy(&self, chosen: impl Fn(&Interval) -> bool) -> f64 {
        Interval::busy(self.intervals.iter().filter(|interval| chosen(interval)))
    }

    /// The time during which kernels worked.
    pub fn compute(&self) -> f64 {
        let waits: f64 = self.intervals.iter().filter_map(|interval| interval.wait).sum();
        self.busy(|interval| !interval.communicates) - waits
    }

    /// No event can time a wait inside a kernel. It is what a gated GEMM takes beyond its FLOP at the rate that it has
    /// in a step of compute `alone`.
    pub fn find_waits(&mut self, alone: &Self) {
        for gated in self.intervals.iter_mut().filter(|interval| interval.wait.is_some()) {
            let whole = alone.intervals.iter().find(|own| own.name == gated.name && own.phase == gated.phase);
            let work = whole.and_then(|whole| Some(whole.seconds() * gated.flops? / whole.flops?));
            gated.wait = work.map(|work| (gated.seconds() - work).max(0.0));
        }
    }
}

/// The events around a step's two passes.
struct StepEvents {
    start: Box<dyn Event>,
    forward_end: Box<dyn Event>,
    end: Box<dyn Event>,
}

impl StepEvents {
    fn new(device: &dyn Device) -> Result<Self> {
        Ok(Self { start: device.event()?, forward_end: device.event()?, end: device.event()? })
    }
}

/// The host's seconds so far in the current sample.
#[derive(Default)]
struct HostSeconds {
    /// What `--inject slow-link` idled for. It counts as time in MPI.
    link_delay: f64,
    /// In calls to the device and to MPI.
    in_calls: f64,
}

/// The step is a [`Measurable`]. Before a sample's last step, the clock stops and the data changes.
pub struct Step<'a> {
    buffers: &'a StepBuffers<'a>,
    connections: Connections<'a>,
    launches: Vec<Prepared>,
    span: Span,
    /// Whether the record's figures come from this step, and not from a baseline or a trial.
    pub is_reported: bool,
    /// Around each sample's last step, if it is reported and the warm-up is over. `tpbench trace` reads only these.
    measured: Span,
    /// For even steps and for odd ones, since two are in flight.
    events: [StepEvents; 2],
    /// Around all steps of a sample but the last.
    run_up_start: Box<dyn Event>,
    run_up_end: Box<dyn Event>,
    host: HostSeconds,
    /// One for each sample since `reset_outputs`.
    pub samples: Vec<SampleTimes>,
}

impl<'a> Step<'a> {
    /// All ranks of the connections and the tuner must call it, before the buffers are loaded.
    pub fn new(
        schedule: &Schedule,
        buffers: &'a StepBuffers<'a>,
        connections: Connections<'a>,
        tuner: &Tuner,
    ) -> Result<Self> {
        let device = buffers.context.device;
        Ok(Self {
            launches: program::prepare(schedule, buffers, &connections, tuner)?,
            buffers,
            connections,
            span: prepared_span!(Kind::Timed, "step"),
            is_reported: false,
            measured: Span::none(),
            events: [StepEvents::new(device)?, StepEvents::new(device)?],
            run_up_start: device.event()?,
            run_up_end: device.event()?,
            host: HostSeconds::default(),
            samples: Vec::new(),
        })
    }

    /// What was chosen for the first GEMM, and whether every epilogue is fused.
    pub fn resolved(&self) -> Resolved {
        let gemms = self.launches.iter().filter(|prepared| prepared.operation.action.gemm().is_some());
        let all = gemms.map(|prepared| prepared.launch.resolved()).collect_vec();
        Resolved {
            fused_epilogue: all.iter().filter_map(|gemm| gemm.fused_epilogue).min(),
            gemm_launches: Some(all.len()),
            ..all.into_iter().next().unwrap_or_default()
        }
    }

    fn enqueue(&mut self, step: usize, timed: bool) -> Result<()> {
        let _step = self.span.enter();
        let StepEvents { start, forward_end, end } = &self.events[step % 2];
        self.connections.peers.inspect(|peers| peers.begin_step());
        start.record(Queue::MAIN)?;
        for (phase, start, end) in [(Phase::Forward, start, forward_end), (Phase::Backward, forward_end, end)]
        {
            let mut last_on_queue: [Option<&Prepared>; Queue::COUNT] = [None; _];
            for prepared in self.launches.iter().filter(|prepared| prepared.operation.phase == phase) {
                let _span = prepared.span.enter();
                let queue = Queue(prepared.operation.queue);
                let began = clock::now();
                if queue != Queue::MAIN && last_on_queue[queue.0].replace(prepared).is_none() {
                    start.wait_in(queue)?;
                }
                let delays = self.launch(prepared, timed)?;
                self.host.link_delay += delays.link;
                self.host.in_calls += clock::since(began).as_secs_f64() - delays.compute;
            }
            last_on_queue.iter().flatten().try_for_each(|last| last.end.wait_in(Queue::MAIN))?;
            end.record(Queue::MAIN)?;
        }
        Ok(())
    }

    /// Puts one launch on its queue. With `timed` it is between its two events.
    fn launch(&self, prepared: &Prepared, timed: bool) -> Result<InjectedDelays> {
        let Prepared { operation, start, end, .. } = prepared;
        let StepBuffers { context, injector, .. } = self.buffers;
        let queue = Queue(operation.queue);
        for dependency in &prepared.dependencies {
            match dependency {
                Dependency::Launch(earlier) => self.launches[*earlier].end.wait_in(queue)?,
                Dependency::Part(part) => part.gemm.wait_for_part(part.index, queue)?,
            }
        }
        if timed {
            start.record(queue)?;
        }
        let began = clock::now();
        let link = injector.delay_transfer(context.device, operation.action.payload_bytes())?;
        prepared.launch.run(queue)?;
        let compute = if operation.action.communicates() {
            0.0
        } else {
            injector.delay_compute(context.device, began)?
        };
        prepared.opens.iter().try_for_each(|part| part.gemm.open(part.index, queue))?;
        // An event between two kernels defeats programmatic dependent launch, so it is recorded only where needed.
        if timed || prepared.awaited || queue != Queue::MAIN {
            end.record(queue)?;
        }
        Ok(InjectedDelays { link, compute })
    }

    fn await_step(&mut self, step: usize) -> Result<()> {
        let began = clock::now();
        let Connections { communicators, timeout, .. } = &self.connections;
        let communicators = communicators.values().map(|communicator| &**communicator);
        let unfinished = || {
            let stuck = self.launches.iter().find(|prepared| !prepared.end.is_reached().unwrap_or(false));
            stuck.map_or("a step", |prepared| &prepared.operation.name)
        };
        let end = &*self.events[step % 2].end;
        comm::wait_for_event(self.buffers.context.device, end, communicators, *timeout, unfinished)?;
        self.host.in_calls += clock::since(began).as_secs_f64();
        Ok(())
    }

    /// Adds `steps` steps like the timed one to the run's time accounting.
    fn account_for(&self, sample: &SampleTimes, steps: usize) -> Result<()> {
        let compute = sample.busy(|interval| !interval.communicates);
        accounting::spend(steps as f64 * compute, steps as f64 * (sample.busy(|_| true) - compute));
        for Prepared { operation, start, end, .. } in &self.launches {
            let call = match operation.action.communication() {
                Some(Communication::Collective { op, .. }) => op.to_string(),
                Some(Communication::Put { .. } | Communication::Emulated { .. }) => "peer-copy".to_owned(),
                _ => continue,
            };
            let seconds = steps as f64 * end.seconds_since(&**start)?;
            accounting::count(call, steps, operation.action.payload_bytes(), seconds);
        }
        Ok(())
    }

    /// The timed step's operations, except those that only set or await a flag.
    fn intervals(&self, origin: &dyn Event) -> Result<Vec<Interval>> {
        let working = self.launches.iter().filter(|prepared| {
            let communication = prepared.operation.action.communication();
            !matches!(communication, Some(Communication::ClearToSend { .. } | Communication::Wait { .. }))
        });
        let interval = |Prepared { operation, start, end, is_gated, .. }: &Prepared| {
            let interval = operation.interval(start.seconds_since(origin)?, end.seconds_since(origin)?);
            Ok(Interval { wait: is_gated.then_some(0.0), ..interval })
        };
        working.map(interval).collect()
    }
}

/// The seconds that `--inject` idled for, as a slow link and as a slow rank.
struct InjectedDelays {
    link: f64,
    compute: f64,
}

impl Measurable for Step<'_> {
    fn run(&mut self, steps: usize) -> Result<f64> {
        let began = clock::now();
        let mpi_before = comm::seconds_in_mpi();
        let last = steps - 1;
        let _waiting = self.connections.is_shared.then(waiting);
        self.run_up_start.record(Queue::MAIN)?;
        for step in 0..last {
            self.enqueue(step, false)?;
            // The host stays one step ahead: the device never runs dry, and no queue fills up.
            step.checked_sub(1).map_or(Ok(()), |earlier| self.await_step(earlier))?;
        }
        self.run_up_end.record(Queue::MAIN)?;
        let refreshing = clock::now();
        self.buffers.refresh()?;
        let paused = clock::since(refreshing);
        self.measured.clone().in_scope(|| self.enqueue(last, true))?;
        self.await_step(last)?;

        let host = (clock::since(began) - paused).as_secs_f64();
        let per_step = |seconds: f64| seconds / steps as f64;
        let HostSeconds { link_delay, in_calls } = mem::take(&mut self.host);
        let mpi = link_delay + comm::seconds_in_mpi() - mpi_before;
        let StepEvents { start, forward_end, end } = &self.events[last % 2];
        let sample = SampleTimes {
            host: per_step(host),
            mpi: per_step(mpi),
            runtime: per_step((in_calls - mpi).max(0.0)),
            forward: forward_end.seconds_since(&**start)?,
            backward: end.seconds_since(&**forward_end)?,
            intervals: self.intervals(&**start)?,
        };
        self.account_for(&sample, steps)?;
        let run_up = if last > 0 { self.run_up_end.seconds_since(&*self.run_up_start)? } else { 0.0 };
        let seconds = per_step(run_up + sample.forward + sample.backward);
        self.samples.push(sample);
        Ok(seconds)
    }

    fn sensors(&self) -> Option<&dyn Sensors> {
        self.buffers.context.device.sensors()
    }

    fn reset_outputs(&mut self) -> Result<()> {
        self.samples.clear();
        if self.is_reported {
            self.measured = prepared_span!(Kind::Timed, "measured");
        }
        self.buffers.poison()?;
        self.buffers.context.device.synchronize()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interval(name: &str, start: f64, end: f64) -> Interval {
        Interval {
            name: name.to_owned(),
            phase: Phase::Forward,
            queue: 0,
            communicates: false,
            across_replicas: false,
            start,
            end,
            wait: None,
            flops: Some(2.0),
            bytes: None,
        }
    }

    fn sample(intervals: &[Interval]) -> SampleTimes {
        SampleTimes { intervals: intervals.to_vec(), ..SampleTimes::default() }
    }

    #[test]
    fn overlapping_intervals_count_once() {
        let spans = [(6.0, 7.0), (1.0, 4.0), (2.0, 3.0), (3.0, 5.0)];
        assert_eq!(sample(&spans.map(|(start, end)| interval("", start, end))).busy(|_| true), 5.0);
    }

    /// `up` runs in two launches, and `down` is slowed but never waits.
    #[test]
    fn the_waits_inside_a_fused_gemm_are_not_compute() {
        let half = |start, end| Interval { wait: Some(0.0), flops: Some(1.0), ..interval("up", start, end) };
        let mut fused = sample(&[half(0.0, 7.0), half(7.0, 8.5), interval("down", 8.5, 13.5)]);
        fused.find_waits(&sample(&[interval("up", 0.0, 4.0), interval("down", 4.0, 8.0)]));
        assert_eq!(
            fused.intervals.iter().map(|interval| interval.wait).collect_vec(),
            [Some(5.0), Some(0.0), None]
        );
        assert_eq!(fused.compute(), 8.5);
    }
}
