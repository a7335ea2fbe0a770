//! One library's collective as something to time.

use std::rc::Rc;

use anyhow::Result;

use super::data::{Buffers, Placement, Problem};
use crate::{
    bench::harness::{
        Injector, RankGroups, Session,
        check::Checked,
        measure::{Measurable, accounting},
    },
    cluster::{
        comm,
        comm::StreamWaiter,
        world::{Group, waiting},
    },
    device::{Launch, Matrix, Queue, Work, clock},
    error::{Skip, catch_skipped},
    profiling::span,
    reference::Random,
    types::{Collective, DeviceKind, Method, Transport},
};

/// Whether a GPU's buffers reach MPI through the host. tpbench adds 16-bit floats itself, on the host.
pub fn is_staged(session: &Session, problem: Problem, library: Transport) -> bool {
    let own_sum = problem.op.sums() && problem.dtype.bytes() == 2;
    session.on_gpu() && library == Transport::Mpi && (!session.cuda_aware || own_sum)
}

/// A collective that is ready to run on its buffers.
struct Call {
    buffers: Buffers,
    launch: Rc<dyn Launch>,
}

/// Which collective to time, and how.
#[derive(Clone, Copy)]
pub struct Variant {
    pub problem: Problem,
    pub library: Transport,
    pub method: Method,
    pub placement: Placement,
}

pub struct Timed<'a> {
    session: &'a Session<'a>,
    group: &'a Group,
    variant: Variant,
    checked: Call,
    /// A call that overwrites its input can be checked only if it ran once. So the first timed call is `checked`, and
    /// the rest run on these buffers.
    repeated: Option<Call>,
    /// Whether `checked` has run since its input was filled.
    has_run: bool,
    /// For a launch that leaves work on the GPU's queue.
    waiter: Option<StreamWaiter<'a>>,
    injector: Injector,
}

impl<'a> Timed<'a> {
    /// All active ranks must call it. They get `Skipped` together.
    pub fn new(session: &'a Session, groups: &'a RankGroups, variant: Variant) -> Result<Self> {
        let Variant { problem, library, placement, .. } = variant;
        let device = session.device();
        let group = &*groups.own;
        let staged = is_staged(session, problem, library);
        let communicator = match library {
            Transport::Mpi => comm::blocking_mpi(&groups.own, staged.then_some(&session.devices.measured)),
            _ => groups.communicator(library, 0)?,
        };
        let allocate = || {
            if staged {
                let elements = problem.input_elements() + problem.output_elements();
                session.require_memory(DeviceKind::Cpu, elements * problem.dtype.bytes())?;
            }
            let buffers = Buffers::new(device, problem, library, group.rank(), placement)?;
            device.synchronize().map(|()| buffers)
        };
        let call = || {
            let buffers = groups.active.agree_to_run(allocate())?;
            // If one group skips, all the groups do.
            let prepared = catch_skipped(communicator.prepare(problem.op, [&buffers.input, &buffers.output]))
                .and_then(|prepared| Ok(prepared.map_err(|skipped| Skip(skipped.reason))?));
            groups.active.agree_to_run(prepared).map(|launch| Call { buffers, launch })
        };
        let checked = call()?;
        let repeated =
            (placement == Placement::InPlace && problem.overwrites_input()).then(call).transpose()?;
        let queues = staged || library == Transport::Nccl;
        let waiter =
            queues.then(|| StreamWaiter::new(device, &communicator, session.wait_timeout())).transpose()?;
        Ok(Self {
            session,
            group,
            variant,
            checked,
            repeated,
            has_run: false,
            waiter,
            injector: session.injector(),
        })
    }

    fn data(&self) -> Random {
        Random::new(self.session.settings.seed, 0)
    }

    /// The seconds that `count` calls take, back to back, with one wait at the end.
    fn calls(&mut self, count: usize) -> Result<f64> {
        let started = clock::now();
        for _ in 0..count {
            self.injector.delay_transfer(self.session.device(), self.variant.problem.bytes())?;
            let call = self.repeated.as_ref().filter(|_| self.has_run).unwrap_or(&self.checked);
            call.launch.run(Queue::MAIN)?;
            self.has_run = true;
        }
        self.waiter.as_ref().map_or(Ok(()), StreamWaiter::wait)?;
        Ok(clock::since(started).as_secs_f64())
    }

    /// Checks what the timed calls wrote, unless the library does not define that.
    pub fn verify(&self) -> Result<Option<Checked>> {
        let Variant { problem, library, placement, .. } = self.variant;
        let name = match placement {
            Placement::OutOfPlace => "the result",
            Placement::InPlace if problem.op.works_in_place(library) => "the in-place result",
            Placement::InPlace => return Ok(None),
        };
        let device = self.session.device();
        let output = &self.checked.buffers.output;
        self.injector.damage_result(device, output)?;
        // A broadcast's receivers contribute nothing, so one that drops out loses its copy.
        if problem.op == Collective::Broadcast {
            self.injector.damage_input(device, output)?;
        }
        problem.verify(device, self.data(), self.group.rank(), output, name).map(Some)
    }
}

impl Measurable for Timed<'_> {
    fn run(&mut self, calls: usize) -> Result<f64> {
        let Variant { problem, library, method, .. } = self.variant;
        let _span = span!(Communication, size = problem.bytes(), "{library} {}", problem.op);
        let _waiting = waiting();
        let seconds = match method {
            Method::NcclTests => self.calls(calls)?,
            Method::Osu => {
                (0..calls).map(|_| self.calls(1).inspect(|_| self.group.barrier())).sum::<Result<f64>>()?
            }
        };
        accounting::spend(0.0, seconds);
        accounting::count(problem.op, calls, problem.bytes(), seconds);
        Ok(seconds / calls as f64)
    }

    /// The warm-up has run on zeros, so no buffer of the library's holds the result yet.
    fn reset_outputs(&mut self) -> Result<()> {
        let device = self.session.device();
        let fill = |input: &Matrix| self.variant.problem.fill(device, self.data(), self.group.rank(), input);
        let Buffers { input, output } = &self.checked.buffers;
        device.run(&Work::Poison(output.clone()))?;
        fill(input)?;
        self.repeated.iter().try_for_each(|call| fill(&call.buffers.input))?;
        self.injector.damage_input(device, input)?;
        self.injector.note_output(device, output)?;
        self.has_run = false;
        device.synchronize()
    }
}
