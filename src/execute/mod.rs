//! Running a layer's schedule on a device, timing each operation.

use std::{rc::Rc, time::Instant};

use anyhow::{Context, Result};
use itertools::Itertools;
use tracing::Span;

use crate::{
    check::{Expectation, Fault, Verdict},
    comm::{Collective, Communicator},
    device::{Device, Event, Gemm, Launch, Matrix, Queue, Sensors, Work},
    layer::{Action, Operation, Phase, Schedule, Slice},
    measure::{Subject, Tuner},
    report::Resolved,
    terms::{Dtype, Kernel},
    trace::{Kind, prepared_span},
};

/// A schedule's buffers on a device, with its inputs in them.
pub struct Buffers<'a> {
    device: &'a dyn Device,
    schedule: &'a Schedule,
    matrices: Vec<Matrix>,
    kernel: Kernel,
    fault: Option<Fault>,
}

impl<'a> Buffers<'a> {
    /// Anything that the device cannot hold or run is a `Skip`, before any rank has communicated.
    pub fn new(
        device: &'a dyn Device,
        schedule: &'a Schedule,
        kernel: Kernel,
        dtype: Dtype,
        fault: Option<Fault>,
    ) -> Result<Self> {
        let matrices = schedule.buffers.iter().map(|&size| Matrix::new(device, size, dtype)).try_collect()?;
        let buffers = Self { device, schedule, matrices, kernel, fault };
        for product in schedule.operations.iter().filter_map(|operation| buffers.product(&operation.action)) {
            device.variants(&product)?;
        }
        buffers.matrices.iter().try_for_each(|matrix| device.run(&Work::Zero(matrix.clone())))?;
        for input in &schedule.inputs {
            let target = buffers.view(&input.slice);
            device.run(&Work::fill(&target, input.whole, input.origin))?;
            fault.map_or(Ok(()), |fault| fault.spoil_input(device, &target))?;
        }
        Ok(buffers)
    }

    fn view(&self, slice: &Slice) -> Matrix {
        self.matrices[slice.buffer].part(slice.rows.clone(), slice.cols.clone())
    }

    fn product(&self, action: &Action) -> Option<Gemm> {
        let Action::Gemm { layout, a, b, c } = action else { return None };
        Some(Gemm::new(self.kernel, *layout, [a, b, c].map(|slice| self.view(slice)).each_ref()))
    }

    /// Compares every result with the unsharded mathematics, and returns the worst.
    pub fn verify(&self, limit: f64) -> Result<Verdict> {
        let mut verdicts = Vec::new();
        for piece in &self.schedule.results {
            let result = self.view(&piece.slice);
            self.fault.map_or(Ok(()), |fault| fault.spoil_result(self.device, &result))?;
            let expectation =
                Expectation { name: piece.name, formula: &piece.whole, origin: piece.origin, limit };
            verdicts.extend(expectation.verify(self.device, &[&result])?);
        }
        verdicts.into_iter().reduce(Verdict::worse).context("a schedule has results")
    }
}

/// Where one step's time went, in seconds.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Breakdown {
    pub forward: f64,
    pub backward: f64,
    pub compute: f64,
    pub communication: f64,
}

struct Ready<'a> {
    operation: &'a Operation,
    launch: Rc<dyn Launch>,
    /// Earlier operations on other queues that it must wait for.
    after: Vec<usize>,
    span: Span,
    start: Box<dyn Event>,
    end: Box<dyn Event>,
}

/// One training step, ready to run any number of times.
pub struct Step<'a> {
    buffers: &'a Buffers<'a>,
    operations: Vec<Ready<'a>>,
    span: Span,
    events: [Box<dyn Event>; 2],
    /// The last step of each sample.
    pub breakdowns: Vec<Breakdown>,
}

impl<'a> Step<'a> {
    /// Tunes and prepares every operation. All ranks of the communicator and the tuner must call it.
    pub fn new(buffers: &'a Buffers<'a>, comm: Option<&dyn Communicator>, tuner: &Tuner) -> Result<Self> {
        let (device, schedule) = (buffers.device, buffers.schedule);
        let mut operations = Vec::new();
        for (operation, mut after) in schedule.operations.iter().zip(schedule.dependencies()) {
            let collective = |collective: Collective, data: &Slice| {
                comm.context("a collective needs several ranks")?.prepare(collective, &buffers.view(data))
            };
            let launch = match &operation.action {
                Action::AllGather(data) => collective(Collective::AllGather, data)?,
                Action::AllReduce(data) => collective(Collective::AllReduce, data)?,
                action @ Action::Gemm { .. } => {
                    let mut sets: Vec<Gemm> = buffers.product(action).into_iter().collect();
                    tuner.tune(&mut sets)?;
                    device.prepare(&Work::Gemm(sets.remove(0)))?
                }
            };
            // Running it now loads its code, connects its ranks, and gives the next tuning real data.
            launch.run(Queue(operation.queue))?;
            device.synchronize()?;
            after.retain(|&earlier| schedule.operations[earlier].queue != operation.queue);
            let kind = if operation.action.communicates() { Kind::Communication } else { Kind::Compute };
            let span = prepared_span!(kind, "{}", operation.name);
            operations.push(Ready {
                operation,
                launch,
                after,
                span,
                start: device.event()?,
                end: device.event()?,
            });
        }
        let (span, events) = (prepared_span!(Kind::Timed, "step"), [device.event()?, device.event()?]);
        Ok(Self { buffers, operations, span, events, breakdowns: Vec::new() })
    }

    /// What was chosen for the first product.
    pub fn resolved(&self) -> Resolved {
        let first = self.operations.iter().find(|ready| !ready.operation.action.communicates());
        first.map(|ready| ready.launch.resolved()).unwrap_or_default()
    }

    fn enqueue(&self) -> Result<()> {
        let _step = self.span.enter();
        for Ready { operation, launch, after, span, start, end } in &self.operations {
            let (_span, queue) = (span.enter(), Queue(operation.queue));
            after.iter().try_for_each(|&earlier| self.operations[earlier].end.hold(queue))?;
            let began = Instant::now();
            start.record(queue)?;
            launch.run(queue)?;
            if self.buffers.fault == Some(Fault::Slow) && !operation.action.communicates() {
                Fault::dawdle(self.buffers.device, began)?;
            }
            end.record(queue)?;
        }
        Ok(())
    }

    fn breakdown(&self) -> Result<Breakdown> {
        let (mut parts, mut whole) = (Breakdown::default(), 0.0_f64);
        for Ready { operation, start, end, .. } in &self.operations {
            let (took, ended) =
                (end.seconds_since(&**start)?, end.seconds_since(&*self.operations[0].start)?);
            *if operation.action.communicates() { &mut parts.communication } else { &mut parts.compute } +=
                took;
            whole = whole.max(ended);
            if operation.phase == Phase::Forward {
                parts.forward = parts.forward.max(ended);
            }
        }
        Ok(Breakdown { backward: whole - parts.forward, ..parts })
    }
}

impl Subject for Step<'_> {
    fn run(&mut self, operations: usize) -> Result<f64> {
        let [start, end] = &self.events;
        start.record(Queue::MAIN)?;
        (0..operations).try_for_each(|_| self.enqueue())?;
        end.record(Queue::MAIN)?;
        let seconds = end.seconds_since(&**start)? / operations as f64;
        self.breakdowns.push(self.breakdown()?);
        Ok(seconds)
    }

    fn sensors(&self) -> Option<&dyn Sensors> {
        self.buffers.device.sensors()
    }

    fn arm(&mut self) -> Result<()> {
        self.breakdowns.clear();
        let Buffers { device, schedule, .. } = *self.buffers;
        let written = schedule.operations.iter().flat_map(|operation| operation.action.writes());
        written.map(|slice| Work::Poison(self.buffers.view(slice))).try_for_each(|work| device.run(&work))?;
        device.synchronize()
    }
}
