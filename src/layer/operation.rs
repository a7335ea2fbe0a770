//! What a step is made of: compute and communication on slices of buffers.

use super::{Slice, Team};
use crate::{
    reference::{Epilogue, Fp8Pass, PerToken, Scaling},
    report::Interval,
    types::{AttentionShape, Collective, Layout, Phase, Shape},
};

/// One operation. Those on one queue run in the order of the schedule, and queue 0 has all compute but the
/// casts that run beside it.
#[derive(Clone, Debug, PartialEq)]
pub struct Operation {
    pub name: String,
    pub phase: Phase,
    pub queue: usize,
    /// This block of a GEMM is one launch with the operation before it, where the device can do that.
    pub joined: bool,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// The layer's own work, which one rank alone would do too.
    Compute(Compute),
    /// Work that exists only because the layer is sharded or replicated.
    Communication(Communication),
}

/// A kernel with its operands. A new kind also needs a launch in `bench::tp` and a cost in `planner::predict`.
#[derive(Clone, Debug, PartialEq)]
pub enum Compute {
    Gemm(GemmOp),
    Attention(Box<AttentionOp>),
    PerToken(PerToken<Slice>),
    Fp8(Fp8Pass<Slice>),
    /// Adds `parts` to `target`. All are whole rows.
    Sum {
        parts: Vec<Slice>,
        target: Slice,
    },
}

/// C = A B.
#[derive(Clone, Debug, PartialEq)]
pub struct GemmOp {
    pub layout: Layout,
    pub a: Slice,
    pub b: Slice,
    pub c: Slice,
    pub epilogue: Option<Epilogue<Slice>>,
    pub scaling: Option<Scaling<Slice>>,
    /// It runs beside a collective, and leaves SMs to that collective's kernels.
    pub overlaps_comm: bool,
    /// The share of the SMs that it leaves to casts.
    pub share_for_casts: f64,
}

/// One pass of causal attention on the rank's own heads.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionOp {
    pub shape: AttentionShape,
    pub q: Slice,
    pub k: Slice,
    pub v: Slice,
    pub o: Slice,
    pub log_sum_exp: Slice,
    /// With them this is the backward pass, which reads `o` and `log_sum_exp`.
    pub gradients: Option<AttentionOpGradients>,
    /// The share of the SMs that it leaves to casts.
    pub share_for_casts: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttentionOpGradients {
    pub d_o: Slice,
    pub dq: Slice,
    pub dk: Slice,
    pub dv: Slice,
}

/// A collective, or one step of a collective that is made of copies. All slices are whole rows.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "it is only held in an `Action`, which is as large")]
pub enum Communication {
    /// A library's collective, in place.
    Collective { op: Collective, data: Slice, among: Team },
    /// Tells the peer that it may write `into`.
    ClearToSend { message: Message, into: Slice },
    /// Waits for the peer's clear-to-send, then copies into the peer's memory.
    Put { message: Message, copy: SliceCopy },
    /// Waits for the peer's put.
    Wait { message: Message, into: Slice },
    /// Stands in for a put and a wait: one copy to host memory and one from it, at the same time.
    Emulated { outgoing: SliceCopy, incoming: SliceCopy },
    /// The arithmetic of a reduction, on what the peers have sent.
    Reduce(Compute),
}

#[derive(Clone, Debug, PartialEq)]
pub struct SliceCopy {
    pub from: Slice,
    pub to: Slice,
}

/// One end of a copy between two ranks of a node. Both ends have the same `id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub id: usize,
    pub peer: usize,
}

/// The slices of its own rank that an action touches.
pub struct Accesses<'a> {
    pub reads: Vec<&'a Slice>,
    pub writes: Vec<&'a Slice>,
}

impl Operation {
    /// Its entry in a timeline.
    pub fn interval(&self, start: f64, end: f64) -> Interval {
        let (flops, bytes) = match &self.action {
            Action::Compute(compute) | Action::Communication(Communication::Reduce(compute)) => {
                (compute.flops(), compute.bytes())
            }
            Action::Communication(communication) => (0.0, communication.payload_bytes() as f64),
        };
        Interval {
            name: self.name.clone(),
            phase: self.phase,
            queue: self.queue,
            communicates: self.action.communicates(),
            across_replicas: self.action.crosses_replicas(),
            wait: None,
            start,
            end,
            flops: (flops > 0.0).then_some(flops),
            bytes: (bytes > 0.0).then_some(bytes),
        }
    }
}

impl GemmOp {
    pub(super) fn new(layout: Layout, a: &Slice, b: &Slice, c: &Slice) -> Self {
        Self {
            layout,
            a: a.clone(),
            b: b.clone(),
            c: c.clone(),
            epilogue: None,
            scaling: None,
            overlaps_comm: false,
            share_for_casts: 0.0,
        }
    }

    pub fn shape(&self) -> Shape {
        Shape::new(self.c.rows.len(), self.c.cols.len(), self.a.elements() / self.c.rows.len())
    }

    /// Replaces every operand that has one row per token.
    fn map_tokens(&self, rows: impl Fn(&Slice) -> Slice) -> Self {
        let epilogue = self.epilogue.as_ref().map(|epilogue| epilogue.map(&rows));
        Self { a: rows(&self.a), c: rows(&self.c), epilogue, ..self.clone() }
    }

    /// The GEMM of which this is the first of `count` equal blocks.
    pub fn unsplit(&self, count: usize) -> Self {
        self.map_tokens(|slice| {
            let first = slice.rows.start;
            Slice { rows: first..first + count * slice.rows.len(), ..slice.clone() }
        })
    }
}

impl Compute {
    /// The work for the `index`th of `count` equal blocks of tokens.
    pub(super) fn block(&self, index: usize, count: usize) -> Self {
        let block = |slice: &Slice| slice.block(index, count);
        match self {
            Self::Gemm(gemm) => Self::Gemm(gemm.map_tokens(block)),
            Self::Attention(_) => {
                assert_eq!(count, 1, "attention needs all tokens of a sequence");
                self.clone()
            }
            Self::PerToken(kernel) => Self::PerToken(kernel.map(block, Slice::clone)),
            Self::Fp8(pass) => Self::Fp8(pass.map(block, Slice::clone)),
            Self::Sum { parts, target } => {
                Self::Sum { parts: parts.iter().map(block).collect(), target: block(target) }
            }
        }
    }

    /// Sends a GEMM's result elsewhere.
    pub(super) fn writing(self, output: Slice) -> Self {
        match self {
            Self::Gemm(gemm) => Self::Gemm(GemmOp { c: output, ..gemm }),
            _ => unreachable!("only a GEMM's result is gathered by features"),
        }
    }

    /// Says whether earlier launches had other tokens, so that a sum over the tokens must add to theirs.
    pub(super) fn continuing(mut self, continues: bool) -> Self {
        if let Self::PerToken(PerToken::NormGradient(norm)) = &mut self {
            norm.accumulates = continues;
        }
        self
    }

    /// The FLOP of a GEMM or of attention. The other kernels are memory-bound, and count none.
    pub fn flops(&self) -> f64 {
        match self {
            Self::Gemm(gemm) => gemm.shape().flops(),
            Self::Attention(pass) if pass.gradients.is_some() => pass.shape.backward_flops(),
            Self::Attention(pass) => pass.shape.forward_flops(),
            Self::PerToken(_) | Self::Fp8(_) | Self::Sum { .. } => 0.0,
        }
    }

    pub fn share_for_casts(&self) -> f64 {
        match self {
            Self::Gemm(gemm) => gemm.share_for_casts,
            Self::Attention(pass) => pass.share_for_casts,
            Self::PerToken(_) | Self::Fp8(_) | Self::Sum { .. } => 0.0,
        }
    }

    /// The least memory traffic: each operand is read or written once.
    pub fn bytes(&self) -> f64 {
        let Accesses { reads, writes } = self.accesses();
        reads.iter().chain(&writes).map(|slice| slice.bytes() as f64).sum()
    }

    /// Says whether it runs beside a collective. Only a GEMM would otherwise hold every SM until it ends.
    pub(super) fn beside_comm(self, overlaps_comm: bool) -> Self {
        match self {
            Self::Gemm(gemm) => Self::Gemm(GemmOp { overlaps_comm, ..gemm }),
            other => other,
        }
    }

    pub fn accesses(&self) -> Accesses<'_> {
        match self {
            Self::Gemm(GemmOp { a, b, c, epilogue, scaling, .. }) => {
                let mut reads = vec![a, b];
                let mut writes = vec![c];
                if let Some(scaling) = scaling {
                    reads.extend(&scaling.inverse_scales);
                    writes.extend(&scaling.maximum);
                }
                if let Some(epilogue) = epilogue {
                    reads.extend(&epilogue.z);
                    writes.push(&epilogue.target);
                }
                Accesses { reads, writes }
            }
            Self::Attention(pass) => {
                let AttentionOp { q, k, v, o, log_sum_exp, gradients, .. } = &**pass;
                match gradients {
                    None => Accesses { reads: vec![q, k, v], writes: vec![o, log_sum_exp] },
                    Some(AttentionOpGradients { d_o, dq, dk, dv }) => {
                        Accesses { reads: vec![q, k, v, o, log_sum_exp, d_o], writes: vec![dq, dk, dv] }
                    }
                }
            }
            Self::PerToken(kernel) => Accesses { reads: kernel.reads(), writes: kernel.writes() },
            Self::Fp8(pass) => Accesses { reads: pass.reads(), writes: pass.writes() },
            Self::Sum { parts, target } => {
                Accesses { reads: parts.iter().chain([target]).collect(), writes: vec![target] }
            }
        }
    }
}

impl Communication {
    fn accesses(&self) -> Accesses<'_> {
        match self {
            Self::Collective { data, .. } => Accesses { reads: vec![data], writes: vec![data] },
            Self::ClearToSend { into, .. } | Self::Wait { into, .. } => {
                Accesses { reads: vec![], writes: vec![into] }
            }
            Self::Put { copy, .. } => Accesses { reads: vec![&copy.from], writes: vec![] },
            Self::Emulated { outgoing, incoming } => Accesses {
                reads: vec![&outgoing.from, &incoming.from],
                writes: vec![&outgoing.to, &incoming.to],
            },
            Self::Reduce(compute) => compute.accesses(),
        }
    }

    /// The bytes that it moves between ranks: a collective's whole buffer, or what a copy sends.
    pub fn payload_bytes(&self) -> usize {
        match self {
            Self::Collective { data, .. } => data.bytes(),
            Self::Put { copy, .. } | Self::Emulated { outgoing: copy, .. } => copy.from.bytes(),
            Self::ClearToSend { .. } | Self::Wait { .. } | Self::Reduce(_) => 0,
        }
    }
}

impl Action {
    pub fn accesses(&self) -> Accesses<'_> {
        match self {
            Self::Compute(compute) => compute.accesses(),
            Self::Communication(communication) => communication.accesses(),
        }
    }

    /// Whether it matters which of the two comes first. Collectives must keep one order on all ranks, except that one
    /// across the replicas may run beside one inside a replica.
    pub(super) fn conflicts_with(&self, other: &Self) -> bool {
        let are_collectives = self.is_collective() && other.is_collective();
        (are_collectives && self.crosses_replicas() == other.crosses_replicas())
            || self.shares_data_with(other)
    }

    /// Whether one of the two writes what the other reads or writes.
    pub(super) fn shares_data_with(&self, other: &Self) -> bool {
        let meet =
            |these: &[&Slice], those: &[&Slice]| these.iter().any(|a| those.iter().any(|b| a.overlaps(b)));
        let ours = self.accesses();
        let theirs = other.accesses();
        meet(&ours.writes, &theirs.reads)
            || meet(&ours.reads, &theirs.writes)
            || meet(&ours.writes, &theirs.writes)
    }

    pub fn gemm(&self) -> Option<&GemmOp> {
        if let Self::Compute(Compute::Gemm(gemm)) = self { Some(gemm) } else { None }
    }

    pub fn fp8_pass(&self) -> Option<&Fp8Pass<Slice>> {
        if let Self::Compute(Compute::Fp8(pass)) = self { Some(pass) } else { None }
    }

    pub fn attention(&self) -> Option<&AttentionOp> {
        if let Self::Compute(Compute::Attention(pass)) = self { Some(pass) } else { None }
    }

    pub fn communication(&self) -> Option<&Communication> {
        if let Self::Communication(communication) = self { Some(communication) } else { None }
    }

    pub fn communicates(&self) -> bool {
        self.communication().is_some()
    }

    /// The ranks of a library's collective.
    pub fn team(&self) -> Option<Team> {
        if let Self::Communication(Communication::Collective { among, .. }) = self {
            Some(*among)
        } else {
            None
        }
    }

    pub fn is_collective(&self) -> bool {
        self.team().is_some()
    }

    pub fn crosses_replicas(&self) -> bool {
        self.team().is_some_and(|team| team.replicas > 1)
    }

    pub fn is_put(&self) -> bool {
        matches!(self, Self::Communication(Communication::Put { .. }))
    }

    pub fn payload_bytes(&self) -> usize {
        self.communication().map_or(0, Communication::payload_bytes)
    }
}
