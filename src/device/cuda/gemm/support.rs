//! The kernels that run before and after a GEMM, inside its time: repacking and adding up splits.

use std::rc::Rc;

use anyhow::Result;

use super::GemmSpec;
use crate::{
    device::{
        Launch, Matrix, Queue,
        cuda::{compiler::Source, context::Context, launch::KernelLaunch},
    },
    report::Resolved,
    types::{Dtype, Layout, Shape},
};

/// Launches that make up one GEMM, or one pass of attention.
pub struct Pipeline {
    pub steps: Vec<Rc<dyn Launch>>,
    pub resolved: Resolved,
}

impl Launch for Pipeline {
    fn run(&self, queue: Queue) -> Result<()> {
        self.steps.iter().try_for_each(|step| step.run(queue))
    }

    fn resolved(&self) -> Resolved {
        self.resolved.clone()
    }
}

/// Matrices side by side in the shared workspace. They hold nothing between launches.
pub fn scratch<const N: usize>(context: &Context, wanted: [([usize; 2], Dtype); N]) -> Result<[Matrix; N]> {
    let bytes = wanted.map(|(size, dtype)| Matrix::footprint(size, dtype).next_multiple_of(256));
    let workspace = context.workspace(bytes.iter().sum())?;
    Ok(std::array::from_fn(|index| {
        let (size, dtype) = wanted[index];
        Matrix::within(workspace.clone(), bytes[..index].iter().sum(), size, dtype)
    }))
}

impl GemmSpec {
    /// This GEMM with both operands K-major.
    pub(super) fn repacked(self) -> Self {
        Self { layout: Layout::Nt, ..self }
    }

    /// The scratch that [`repack`] needs for A and for B.
    pub(super) fn repack_scratch(self) -> [([usize; 2], Dtype); 2] {
        let Shape { m, n, k } = self.shape;
        let [a, b] = self.layout.k_major();
        [([if a { 0 } else { m }, k], self.dtype), ([if b { 0 } else { n }, k], self.dtype)]
    }

    pub(super) fn transpose_source(self) -> Source {
        self.repacked().source("gemm/transpose.cu")
    }

    pub(super) fn sum_splits_source(self) -> Source {
        self.repacked().source("gemm/sum_splits.cu")
    }
}

/// The operand as it is if `scratch` is empty; otherwise `scratch`, with a step that transposes into it.
pub fn repack(
    context: &Rc<Context>,
    problem: GemmSpec,
    operand: &Matrix,
    scratch: Matrix,
    steps: &mut Vec<Rc<dyn Launch>>,
) -> Result<Matrix> {
    const SIDE: usize = 64;
    if scratch.is_empty() {
        return Ok(operand.clone());
    }
    let kernel = KernelLaunch::new(context, &problem.transpose_source(), "transpose", 256)?;
    let kernel = kernel.blocks(operand.rows().div_ceil(SIDE) * operand.cols().div_ceil(SIDE))?;
    steps.push(Rc::new(kernel.with_pdl().matrix(operand).matrix(&scratch)));
    Ok(scratch)
}

/// Adds the matrices stacked in `partials` into `c`.
pub fn sum_splits(
    context: &Rc<Context>,
    problem: GemmSpec,
    partials: &Matrix,
    c: &Matrix,
) -> Result<Rc<dyn Launch>> {
    let vectors = c.rows() * c.cols().div_ceil(16 / partials.dtype().bytes());
    let kernel = KernelLaunch::new(context, &problem.sum_splits_source(), "sum_splits", 256)?
        .blocks(vectors.div_ceil(32))?;
    Ok(Rc::new(kernel.with_pdl().matrix(partials).matrix(c).arg((partials.rows() / c.rows()) as u32)))
}
