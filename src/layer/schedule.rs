//! A list of operations on slices of buffers. Dependencies follow from the slices alone.

use std::ops::Range;

use crate::{
    math::{Formula, Random},
    terms::Layout,
};

/// Some rows and columns of one of a schedule's buffers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub buffer: usize,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

fn within(outer: &Range<usize>, inner: Range<usize>) -> Range<usize> {
    assert!(inner.end <= outer.len());
    outer.start + inner.start..outer.start + inner.end
}

impl Slice {
    /// Some rows, counted from the slice's first.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self { rows: within(&self.rows, rows), ..self.clone() }
    }

    /// Some columns, counted from the slice's first.
    pub fn cols(&self, cols: Range<usize>) -> Self {
        Self { cols: within(&self.cols, cols), ..self.clone() }
    }

    /// The `index`th of `count` equal blocks of rows.
    pub fn block(&self, index: usize, count: usize) -> Self {
        let height = self.rows.len() / count;
        self.rows(index * height..(index + 1) * height)
    }

    fn overlaps(&self, other: &Self) -> bool {
        let meet = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
        self.buffer == other.buffer && meet(&self.rows, &other.rows) && meet(&self.cols, &other.cols)
    }
}

/// What an operation does. Collectives work in place, on whole rows.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Gemm {
        layout: Layout,
        a: Slice,
        b: Slice,
        c: Slice,
    },
    /// Each rank's block of rows goes to every rank.
    AllGather(Slice),
    /// Every rank gets the sum over the ranks.
    AllReduce(Slice),
}

impl Action {
    /// The slices that it reads, and those that it writes.
    fn accesses(&self) -> [Vec<&Slice>; 2] {
        match self {
            Self::Gemm { a, b, c, .. } => [vec![a, b], vec![c]],
            Self::AllGather(data) | Self::AllReduce(data) => [vec![data], vec![data]],
        }
    }

    /// Whether the result depends on which of the two comes first.
    fn conflicts_with(&self, other: &Self) -> bool {
        let ([reads, writes], [other_reads, other_writes]) = (self.accesses(), other.accesses());
        let meet =
            |these: &[&Slice], those: &[&Slice]| these.iter().any(|a| those.iter().any(|b| a.overlaps(b)));
        meet(&writes, &other_reads) || meet(&reads, &other_writes) || meet(&writes, &other_writes)
    }

    pub fn writes(&self) -> Vec<&Slice> {
        let [_, writes] = self.accesses();
        writes
    }

    pub fn communicates(&self) -> bool {
        !matches!(self, Self::Gemm { .. })
    }
}

/// The half of the step that an operation belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Forward,
    Backward,
}

/// One operation. Those on one queue run in the order of the list.
#[derive(Clone, Debug, PartialEq)]
pub struct Operation {
    pub name: &'static str,
    pub phase: Phase,
    pub queue: usize,
    pub action: Action,
}

/// A slice that holds part of an unsharded matrix.
#[derive(Clone, Debug)]
pub struct Piece<T> {
    pub name: &'static str,
    pub slice: Slice,
    pub whole: T,
    /// The row and column of the whole at which the slice starts.
    pub origin: [usize; 2],
}

/// One rank's step. Buffers start as zero, which is all that padding ever holds.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    /// The rows and columns of each buffer.
    pub buffers: Vec<[usize; 2]>,
    pub inputs: Vec<Piece<Random>>,
    pub operations: Vec<Operation>,
    /// What the step must leave behind.
    pub results: Vec<Piece<Formula>>,
}

impl Schedule {
    /// Adds a buffer, and returns all of it.
    pub(super) fn buffer(&mut self, rows: usize, cols: usize) -> Slice {
        self.buffers.push([rows, cols]);
        Slice { buffer: self.buffers.len() - 1, rows: 0..rows, cols: 0..cols }
    }

    /// For each operation, the earlier ones that must finish before it starts.
    pub fn dependencies(&self) -> Vec<Vec<usize>> {
        let operations = &self.operations;
        let of = |later: usize| {
            (0..later)
                .filter(|&earlier| operations[earlier].action.conflicts_with(&operations[later].action))
                .collect()
        };
        (0..operations.len()).map(of).collect()
    }
}
