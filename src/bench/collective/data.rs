//! A collective's buffers, what each rank puts into them, and what it must get out.
//!
//! In a sum, rank r gives X(r) - X(r + 1) and the last rank gives X(r), for independent random rows X. The sum is
//! X(0) on any number of ranks, so a check costs no more on thousands, and a missing term is as large as the result.

use std::{ops::Range, rc::Rc};

use anyhow::{Context, Result};

use crate::{
    bench::harness::check::{Checked, Expectation},
    cluster::comm::ring_neighbours,
    device::{Device, Matrix, Work},
    reference::{Formula, Pointwise, Random, Span},
    types::{Collective, Dtype, Transport},
};

/// The most elements of a term of a sum that exist at once.
const PIECE: usize = 1 << 22;
/// Filling and checking take at most this much beside the buffers.
pub const SCRATCH_BYTES: usize = 128 << 20;
/// Well under the error that a missing term causes, which is 1 or more.
const LOOSEST_LIMIT: f64 = 0.5;

/// One collective's buffers, which are single rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub op: Collective,
    pub dtype: Dtype,
    pub ranks: usize,
    /// The elements of one block, or of the buffer where it has no blocks.
    pub count: usize,
}

impl Problem {
    /// The largest whole buffer within `bytes` whose blocks are multiples of `grain` bytes, but never an empty one.
    pub fn within(op: Collective, dtype: Dtype, ranks: usize, bytes: usize, grain: usize) -> Self {
        let blocks = if op.has_blocks() { ranks } else { 1 };
        let grain = if op.has_blocks() { grain } else { dtype.bytes() };
        Self { op, dtype, ranks, count: (bytes / blocks / grain).max(1) * grain / dtype.bytes() }
    }

    /// The elements of the larger of a rank's two buffers.
    pub fn whole(self) -> usize {
        if self.op.has_blocks() { self.count * self.ranks } else { self.count }
    }

    /// The size as nccl-tests quotes it: the larger of a rank's two buffers.
    pub fn bytes(self) -> usize {
        self.whole() * self.dtype.bytes()
    }

    pub fn input_elements(self) -> usize {
        if self.op == Collective::AllGather { self.count } else { self.whole() }
    }

    pub fn output_elements(self) -> usize {
        if self.op == Collective::ReduceScatter { self.count } else { self.whole() }
    }

    /// Whether a call in place leaves other values than its inputs, so that a second call gives another result.
    pub fn overwrites_input(self) -> bool {
        !matches!(self.op, Collective::AllGather | Collective::Broadcast)
    }

    pub fn fill(self, device: &dyn Device, data: Random, rank: usize, input: &Matrix) -> Result<()> {
        if !self.op.sums() || rank == self.ranks - 1 {
            let origin = if self.op == Collective::AllGather { [0, rank * self.count] } else { [rank, 0] };
            return device.run(&Work::fill(input, data, origin));
        }
        let term = || Matrix::new(device, [1, input.cols().min(PIECE)], self.dtype);
        let terms = [term()?, term()?];
        for Span { start, count, .. } in Span::from(0..input.cols()).chunks(PIECE) {
            let arguments = terms.each_ref().map(|term| term.part(0..1, 0..count)).to_vec();
            for (term, row) in arguments.iter().zip(rank..) {
                device.run(&Work::fill(term, data, [row, start]))?;
            }
            let target = input.part(0..1, start..start + count);
            device.run(&Work::Pointwise { function: Pointwise::AddScaled(-1.0), arguments, target })?;
        }
        device.synchronize()
    }

    /// Data that is only moved must be exact. Every term and partial sum is rounded, and in an unlucky order the
    /// partial sums grow as the square root of the number of terms.
    fn limit(self) -> f64 {
        let ranks = self.ranks as f64;
        let roundings = if self.op.sums() { 3.0 * ranks.sqrt() + ranks / 2.0 } else { 0.0 };
        (roundings * self.dtype.roundoff()).min(LOOSEST_LIMIT)
    }

    /// Checks every element of a rank's output.
    pub fn verify(
        self,
        device: &dyn Device,
        data: Random,
        rank: usize,
        output: &Matrix,
        name: &'static str,
    ) -> Result<Checked> {
        let own_block = rank * self.count;
        let block = |sender: usize| output.part(0..1, sender * self.count..(sender + 1) * self.count);
        let parts = match self.op {
            Collective::AllToAll => {
                (0..self.ranks).map(|sender| (block(sender), [sender, own_block])).collect()
            }
            Collective::ReduceScatter => vec![(output.clone(), [0, own_block])],
            Collective::SendRecv => {
                let [_, previous] = ring_neighbours(rank, self.ranks);
                vec![(output.clone(), [previous, 0])]
            }
            // This rank has no output. The first rank's check covers its term.
            Collective::Reduce if rank > 0 => return Ok(Checked::new(0.0, self.limit(), name.to_owned())),
            Collective::AllReduce | Collective::AllGather | Collective::Broadcast | Collective::Reduce => {
                vec![(output.clone(), [0, 0])]
            }
        };
        let formula = &Formula::input(data, self.dtype);
        let mut checks = Vec::new();
        for (part, origin) in parts {
            let expectation = Expectation { name, formula, origin, limit: self.limit() };
            checks.extend(expectation.verify(device, &[&part])?);
        }
        checks.into_iter().reduce(Checked::worse).context("a result has a part")
    }
}

/// Whether a collective's input and output are separate buffers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    OutOfPlace,
    InPlace,
}

/// What one rank's call reads and writes.
pub struct Buffers {
    pub input: Matrix,
    pub output: Matrix,
}

impl Buffers {
    /// Zeroed buffers for `rank`.
    pub fn new(
        device: &dyn Device,
        problem: Problem,
        library: Transport,
        rank: usize,
        placement: Placement,
    ) -> Result<Self> {
        let zeros = |elements: usize| {
            let matrix = Matrix::new(device, [1, elements], problem.dtype)?;
            device.run(&Work::Zero(matrix.clone())).map(|()| matrix)
        };
        if placement == Placement::OutOfPlace {
            let input = zeros(problem.input_elements())?;
            // MPI's broadcast has only one buffer.
            let keeps_input = problem.op == Collective::Broadcast && library == Transport::Mpi && rank == 0;
            let output = if keeps_input { input.clone() } else { zeros(problem.output_elements())? };
            return Ok(Self { input, output });
        }
        // A staged copy moves a block with its padding, so there must be room for that after the last block.
        let element = problem.dtype.bytes();
        let padding = Matrix::footprint([1, 1], problem.dtype) / element;
        let shared = zeros(problem.whole() + padding)?;
        let view = |range: Range<usize>| {
            Matrix::within(
                Rc::clone(shared.allocation()),
                range.start * element,
                [1, range.len()],
                problem.dtype,
            )
        };
        let block = |index: usize| view(index * problem.count..(index + 1) * problem.count);
        let whole = view(0..problem.whole());
        Ok(match problem.op {
            Collective::AllGather => Self { input: block(rank), output: whole },
            // NCCL leaves a rank's block where it was, and MPI moves it to the front.
            Collective::ReduceScatter => {
                Self { input: whole, output: block(if library == Transport::Nccl { rank } else { 0 }) }
            }
            _ => Self { input: whole.clone(), output: whole },
        })
    }
}
