//! The list that an overlap strategy adds a stage's operations to.

use itertools::Itertools;

use super::{
    Action, Communication, Compute, Operation, StepConfig, Team,
    graph::{Stage, TensorCollective},
    messages::{CopyPhase, Queued},
};
use crate::types::Phase;

/// The queue of all compute.
pub const MAIN: usize = 0;

pub struct OperationList {
    pub config: StepConfig,
    /// Whether the last stage left a collective running on another queue.
    pub collective_in_flight: bool,
    phase: Phase,
    operations: Vec<Operation>,
    /// Sums that would make the main queue wait for their copies. They run once something needs them, or else at the
    /// end of the phase.
    postponed: Vec<Operation>,
}

impl OperationList {
    pub fn new(config: StepConfig) -> Self {
        Self {
            config,
            collective_in_flight: false,
            phase: Phase::Forward,
            operations: Vec::new(),
            postponed: Vec::new(),
        }
    }

    /// Ends the phase before it.
    pub fn begin(&mut self, phase: Phase) {
        self.operations.append(&mut self.postponed);
        self.phase = phase;
    }

    pub fn finish(mut self) -> Vec<Operation> {
        self.operations.append(&mut self.postponed);
        self.operations
    }

    fn operation(&self, name: String, queue: usize, action: Action) -> Operation {
        Operation { name, phase: self.phase, queue, joined: false, action }
    }

    pub fn postpone(&mut self, sums: Vec<Operation>) {
        self.postponed.extend(sums);
    }

    fn release_postponed_for(&mut self, action: &Action) {
        if let Some(last) = self.postponed.iter().rposition(|sum| sum.action.conflicts_with(action)) {
            self.operations.extend(self.postponed.drain(..=last));
        }
    }

    pub fn push(&mut self, operation: Operation) {
        self.release_postponed_for(&operation.action);
        self.operations.push(operation);
    }

    pub fn compute(&mut self, stage: &Stage, compute: Compute) {
        self.push(self.operation(stage.name.clone(), MAIN, Action::Compute(compute)));
    }

    /// A stage on the tokens that the rank owns in one round.
    pub fn own_tokens(&mut self, stage: &Stage, round: usize) {
        let StepConfig { rank, ranks, rounds, .. } = self.config;
        self.compute(stage, stage.compute.block(round, rounds).block(rank, ranks).continuing(round > 0));
    }

    /// A stage's `compute` as equal blocks of tokens, in this order. The blocks of a GEMM are joined into one launch.
    pub fn blocks(&mut self, stage: &Stage, compute: &Compute, order: &[usize]) {
        self.release_postponed_for(&Action::Compute(compute.clone()));
        for (turn, &block) in order.iter().enumerate() {
            let action = Action::Compute(compute.block(block, order.len()));
            let joined = turn > 0 && action.gemm().is_some();
            self.push(Operation { joined, ..self.operation(stage.name.clone(), MAIN, action) });
        }
    }

    pub fn all_rounds(&mut self, collective: &TensorCollective, queue: usize) {
        (0..collective.rounds).for_each(|round| self.round(collective, round, queue));
    }

    /// One round of a collective: a call to a library, or else copies and sums.
    pub fn round(&mut self, collective: &TensorCollective, round: usize, queue: usize) {
        if collective.copy_phases.is_empty() {
            let among = Team::in_one_replica(collective.members.ranks);
            let call = Communication::Collective { op: collective.op, data: collective.round(round), among };
            self.push(self.operation(collective.name(), queue, Action::Communication(call)));
        }
        for &phase in &collective.copy_phases {
            self.copies(collective, phase, round, 1, queue);
            self.sums(collective, phase, round, queue).into_iter().for_each(|sum| self.push(sum));
        }
    }

    pub fn copies(
        &mut self,
        collective: &TensorCollective,
        phase: CopyPhase,
        round: usize,
        chunks: usize,
        queue: usize,
    ) {
        let first_id = self.operations.iter().filter(|earlier| earlier.action.is_put()).count();
        let copies = phase.copies(collective.members, &collective.round(round), chunks, queue, first_id);
        for Queued { queue, communication } in copies {
            self.push(self.operation(collective.name(), queue, Action::Communication(communication)));
        }
    }

    /// Returns them without adding them to the list.
    pub fn sums(
        &self,
        collective: &TensorCollective,
        phase: CopyPhase,
        round: usize,
        queue: usize,
    ) -> Vec<Operation> {
        let named =
            |sum| self.operation(format!("sum {}", collective.tensor), queue, Action::Communication(sum));
        phase.sums(collective.members, &collective.round(round)).into_iter().map(named).collect_vec()
    }
}
