//! A schedule's operations as launches, each with what it waits for.

use std::{collections::BTreeMap, rc::Rc};

use anyhow::{Context, Result};
use itertools::Itertools;
use tracing::Span;

use super::StepBuffers;
use crate::{
    bench::harness::measure::Tuner,
    cluster::{
        comm,
        comm::{Communicator, Peers},
    },
    device::{Device, Event, Gemm, Launch, Parts, Queue, SignalledGemm, Work},
    layer::{
        Action, BACKGROUND, Communication, Compute, GRADIENT_QUEUE, Message, Operation, Schedule, SliceCopy,
        Team,
    },
    profiling::{Kind, prepared_span},
};

const _: () = assert!(BACKGROUND == Queue::BACKGROUND.0 && GRADIENT_QUEUE < BACKGROUND);

/// How a rank reaches the others of its group.
#[derive(Clone)]
pub struct Connections<'a> {
    /// For each team and queue that has collectives.
    pub communicators: BTreeMap<(Team, usize), Rc<dyn Communicator>>,
    /// Whether the step has other ranks to wait for.
    pub is_shared: bool,
    /// The SMs that GEMMs leave to overlapped collectives.
    pub reserved_sms: usize,
    pub peers: Option<&'a Peers>,
    /// Copies between ranks on one GPU may be kernels, which a waiting GEMM would shut out.
    pub shares_gpu: bool,
    /// Seconds after which a wait is a fault.
    pub timeout: f64,
}

/// One block of rows of a GEMM that is a single launch.
#[derive(Clone)]
pub struct GemmPart {
    pub gemm: Rc<dyn SignalledGemm>,
    pub index: usize,
}

/// Something on another queue that a launch waits for.
pub enum Dependency {
    /// The end of an earlier launch.
    Launch(usize),
    Part(GemmPart),
}

/// One operation, or all joined blocks of a GEMM, ready to enqueue.
pub struct Prepared {
    /// Joined blocks are one unsplit GEMM here.
    pub operation: Operation,
    pub launch: Rc<dyn Launch>,
    pub dependencies: Vec<Dependency>,
    /// The parts of a later GEMM that may start once this has ended.
    pub opens: Vec<GemmPart>,
    /// Whether it is a GEMM that waits for parts of its input inside the kernel.
    pub is_gated: bool,
    /// Whether another queue waits for its end.
    pub awaited: bool,
    pub span: Span,
    pub start: Box<dyn Event>,
    pub end: Box<dyn Event>,
}

/// Tunes and prepares every operation. All ranks of the connections and the tuner must call it.
pub fn prepare(
    schedule: &Schedule,
    buffers: &StepBuffers,
    connections: &Connections,
    tuner: &Tuner,
) -> Result<Vec<Prepared>> {
    let unsplit =
        schedule.launches().filter(|blocks| blocks.len() == 1).filter_map(|blocks| blocks[0].action.gemm());
    tuner.precompile(&unsplit.map(|gemm| buffers.gemm(gemm, connections.reserved_sms)).collect_vec())?;
    let mut program = Program {
        buffers,
        connections,
        tuner,
        dependencies: schedule.dependencies(),
        prepared: Vec::new(),
        places: Vec::new(),
    };
    for blocks in schedule.launches() {
        if blocks.len() == 1 || !program.add_signalled(blocks)? {
            blocks.iter().try_for_each(|operation| program.add_one(operation))?;
        }
    }
    Ok(program.prepared)
}

/// Where an operation of the schedule runs.
struct Place {
    launch: usize,
    /// Set if it is one block of that launch.
    part: Option<GemmPart>,
}

struct Program<'b> {
    buffers: &'b StepBuffers<'b>,
    connections: &'b Connections<'b>,
    tuner: &'b Tuner<'b>,
    dependencies: Vec<Vec<usize>>,
    prepared: Vec<Prepared>,
    /// One for each operation so far.
    places: Vec<Place>,
}

impl Program<'_> {
    fn device(&self) -> &dyn Device {
        self.buffers.context.device
    }

    fn operation_at(&self, place: &Place) -> &Operation {
        &self.prepared[place.launch].operation
    }

    fn tuned(&self, gemm: Gemm) -> Result<Gemm> {
        let mut sets = [gemm];
        self.tuner.tune(&mut sets)?;
        Ok(sets[0].clone())
    }

    /// Adds a launch that follows the operations `after`, and returns its index.
    fn add(&mut self, operation: &Operation, launch: Rc<dyn Launch>, after: &[usize]) -> Result<usize> {
        let dependencies = after.iter().map(|&earlier| match &self.places[earlier] {
            Place { part: Some(part), .. } => Dependency::Part(part.clone()),
            &Place { launch, part: None } => {
                self.prepared[launch].awaited = true;
                Dependency::Launch(launch)
            }
        });
        let dependencies = dependencies.collect();
        let action = &operation.action;
        let kind = if action.communicates() { Kind::Communication } else { Kind::Compute };
        let size = action.gemm().map_or(action.payload_bytes(), |gemm| gemm.shape().flops() as usize);
        self.prepared.push(Prepared {
            operation: operation.clone(),
            launch,
            dependencies,
            opens: Vec::new(),
            is_gated: false,
            awaited: false,
            span: prepared_span!(kind, size = size, "{}", operation.name),
            start: self.device().event()?,
            end: self.device().event()?,
        });
        Ok(self.prepared.len() - 1)
    }

    fn add_one(&mut self, operation: &Operation) -> Result<()> {
        let launch = match &operation.action {
            Action::Compute(compute) => self.compute(compute)?,
            Action::Communication(communication) => {
                self.communication(communication, Queue(operation.queue))?
            }
        };
        let mut after = self.dependencies[self.places.len()].clone();
        if self.connections.shares_gpu
            && matches!(operation.action.communication(), Some(Communication::ClearToSend { .. }))
        {
            // A peer's GEMM that waits for this rank's data holds every SM. It starts once its own puts are done, so
            // they are held back until the norm that makes that data has run.
            let last_kernel =
                self.places.iter().rposition(|place| self.operation_at(place).queue == Queue::MAIN.0);
            after.extend(
                last_kernel.filter(|&index| self.operation_at(&self.places[index]).action.gemm().is_none()),
            );
        }
        let launch = self.add(operation, launch, &after)?;
        self.places.push(Place { launch, part: None });
        Ok(())
    }

    /// Adds the joined blocks of a GEMM as one launch. Returns false if the device cannot run them so.
    fn add_signalled(&mut self, blocks: &[Operation]) -> Result<bool> {
        let own = self.places.len()..self.places.len() + blocks.len();
        let gemms = blocks.iter().filter_map(|block| block.action.gemm());
        let top = gemms.clone().min_by_key(|gemm| gemm.c.rows.start).context("only GEMMs are joined")?;
        let order = gemms.map(|gemm| (gemm.c.rows.start - top.c.rows.start) / top.c.rows.len()).collect_vec();
        // One operation can open a part's gate. A part that needs several holds up the whole launch instead.
        let mut gated = Vec::new();
        let mut openers = Vec::new();
        let mut after = Vec::new();
        for (&part, needed) in order.iter().zip(&self.dependencies[own.clone()]) {
            let is_cast = |&&earlier: &&usize| self.operation_at(&self.places[earlier]).queue == BACKGROUND;
            let (casts, needed): (Vec<usize>, Vec<usize>) = needed.iter().partition(is_cast);
            after.extend(casts);
            if let [opener] = needed[..] {
                gated.push(part);
                openers.push(opener);
            } else {
                after.extend(needed);
            }
        }
        let parts = Parts {
            order,
            gated,
            awaited: self.dependencies.iter().flatten().any(|earlier| own.contains(earlier)),
            timeout: 2.0 * self.connections.timeout,
        };
        let unsplit = top.unsplit(blocks.len());
        let whole = self.tuned(self.buffers.gemm(&unsplit, self.connections.reserved_sms))?;
        let Some(gemm) = self.tuner.ranks.agree_to_run(self.device().signalled(&whole, &parts))? else {
            return Ok(false);
        };
        let part = |index: usize| GemmPart { gemm: Rc::clone(&gemm), index };
        for (&index, opener) in parts.gated.iter().zip(openers) {
            self.prepared[self.places[opener].launch].opens.push(part(index));
        }
        if self.connections.shares_gpu && !parts.gated.is_empty() {
            after.extend(self.places.iter().positions(|place| self.operation_at(place).action.is_put()));
        }
        let operation = Operation { action: Action::Compute(Compute::Gemm(unsplit)), ..blocks[0].clone() };
        let launch = self.add(&operation, gemm.clone(), &after)?;
        self.prepared[launch].is_gated = !parts.gated.is_empty();
        self.places.extend(parts.order.iter().map(|&index| Place { launch, part: Some(part(index)) }));
        Ok(true)
    }

    fn compute(&self, compute: &Compute) -> Result<Rc<dyn Launch>> {
        match self.buffers.work(compute, self.connections.reserved_sms) {
            Work::Gemm(gemm) => self.tuner.prepare(gemm),
            other => self.tuner.ranks.agree_to_run(self.device().prepare(&other)),
        }
    }

    fn communication(&self, communication: &Communication, queue: Queue) -> Result<Rc<dyn Launch>> {
        let Connections { communicators, peers, .. } = self.connections;
        let peers = || peers.context("a message needs peers");
        let view = |slice| self.buffers.view(slice);
        match communication {
            Communication::Collective { op, data, among } => {
                // Replicas only all-reduce, for which a rank's place does not matter.
                let ends =
                    comm::in_place(*op, &view(data), [self.buffers.step.rank % among.ranks(), among.ranks()]);
                let communicator = communicators.get(&(*among, queue.0));
                communicator.context("a collective needs a communicator")?.prepare(*op, ends.each_ref())
            }
            Communication::ClearToSend { message, .. } => {
                Ok(peers()?.clear_to_send(message.peer, message.id))
            }
            Communication::Put { message: Message { id, peer }, copy } => {
                let to = self.buffers.view_in(&copy.to, &peers()?.memory(*peer));
                peers()?.put(*peer, *id, view(&copy.from), to)
            }
            Communication::Wait { message, .. } => Ok(peers()?.wait(message.id)),
            Communication::Emulated { outgoing, incoming } => {
                let copy = |SliceCopy { from, to }: &SliceCopy| {
                    self.device()
                        .prepare(&Work::Copy { from: self.buffers.view(from), to: self.buffers.view(to) })
                };
                self.device().at_once(copy(outgoing)?, copy(incoming)?)
            }
            Communication::Reduce(compute) => self.compute(compute),
        }
    }
}
