//! The kernels that run before and after a GEMM, inside its time: repacking and adding up splits.

use std::rc::Rc;

use anyhow::Result;

use super::GemmSpec;
use crate::{
    device::{
        Gemm, Launch, Matrix, Queue,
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

    /// Which of A and B a kernel must have transposed first, if it reads only K-major those that it `needs` so.
    pub(super) fn to_repack(self, needs: [bool; 2]) -> [bool; 2] {
        [0, 1].map(|operand| needs[operand] && !self.layout.k_major()[operand])
    }

    /// Whether the next launch's blocks may start and wait while this GEMM runs. They crowd onto the SMs that it leaves
    /// free, which are either reserved, or too few for the transposes that a run of such GEMMs begins with.
    pub(super) fn admits_next(self, repacked: [bool; 2]) -> bool {
        self.reserved_sms == 0 && !repacked.contains(&true)
    }

    /// The scratch that [`repack`] needs for A and for B.
    pub(super) fn repack_scratch(self, [a, b]: [bool; 2]) -> [([usize; 2], Dtype); 2] {
        let Shape { m, n, k } = self.shape;
        [([if a { m } else { 0 }, k], self.dtype), ([if b { n } else { 0 }, k], self.dtype)]
    }

    pub(super) fn transpose_source(self) -> Source {
        self.repacked().source("gemm/transpose.cu").with("SIDE", self.transpose_side())
    }

    /// The side of a tile of 16 KiB.
    fn transpose_side(self) -> usize {
        if self.dtype.is_fp8() { 128 } else { 64 }
    }

    pub(super) fn sum_splits_source(self) -> Source {
        self.repacked().source("gemm/sum_splits.cu")
    }
}

/// A and B as a kernel gets them. One whose `scratch` is not empty is transposed into it, by a step that this adds.
pub fn repack(
    context: &Rc<Context>,
    gemm: &Gemm,
    scratch: [Matrix; 2],
    steps: &mut Vec<Rc<dyn Launch>>,
) -> Result<[Matrix; 2]> {
    let problem = GemmSpec::of(gemm);
    let side = problem.transpose_side();
    let [a_blocks, b_blocks] =
        scratch.each_ref().map(|to| to.rows().div_ceil(side) * to.cols().div_ceil(side));
    let [for_a, for_b] = scratch;
    if a_blocks + b_blocks > 0 {
        let kernel = KernelLaunch::new(context, &problem.transpose_source(), "transpose", 256)?;
        let kernel = [&gemm.a, &gemm.b, &for_a, &for_b].into_iter().fold(kernel, KernelLaunch::matrix);
        steps.push(Rc::new(kernel.arg(a_blocks as u32).blocks(a_blocks + b_blocks)?.with_pdl()));
    }
    Ok([(&gemm.a, for_a), (&gemm.b, for_b)]
        .map(|(stored, packed)| if packed.is_empty() { stored.clone() } else { packed }))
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
