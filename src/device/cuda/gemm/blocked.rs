//! Launching the rungs that take one block a tile: all but `wgmma`. See `kernels/common/block.cuh`.

use std::rc::Rc;

use anyhow::Result;
use itertools::Itertools;

use super::{
    Problem, Variant, Variants,
    support::{Pipeline, scratch, sum_splits},
};
use crate::{
    device::{
        Gemm, Launch, Raw,
        cuda::{call::Call, compiler::Source, context::Context, driver::Chip},
    },
    error::skip,
    report::Resolved,
    terms::{Dtype, Kernel, Shape},
};

const SHORTLIST: usize = 7;
/// The driver takes this much shared memory for each resident block.
const RESERVED_SHARED_BYTES: usize = 1024;
/// Fewer terms than this in a split would not pay for adding the splits up.
const SHORTEST_SPLIT: usize = 256;

/// A tile as M, N and K; the warps along M and N; and the blocks that should share a multiprocessor.
#[derive(Clone, Copy)]
struct Form([usize; 3], [usize; 2], usize);

/// A rung's forms for a type, best for large products first. None where it lacks the type.
fn forms(kernel: Kernel, dtype: Dtype) -> Vec<Form> {
    use Dtype::*;
    let k = 128 / dtype.bytes();
    match (kernel, dtype) {
        (Kernel::Naive | Kernel::Tiled, _) => vec![Form([32, 32, 32], [32, 1], 1)],
        (Kernel::Register, Fp32) => vec![
            Form([128, 256, 8], [2, 4], 1),
            Form([128, 256, 16], [2, 4], 1),
            Form([128, 128, 8], [2, 2], 2),
            Form([256, 128, 8], [2, 4], 1),
            Form([256, 128, 16], [2, 4], 1),
            Form([128, 128, 16], [2, 4], 2),
            Form([64, 64, 16], [2, 2], 4),
        ],
        (Kernel::Register, Fp64) => vec![Form([128, 128, 8], [2, 4], 1), Form([64, 64, 8], [2, 2], 3)],
        (Kernel::Wmma, Fp16 | Bf16) => vec![Form([128, 128, 32], [2, 2], 2)],
        (Kernel::Mma, Fp64) => vec![
            Form([128, 128, k], [2, 4], 1),
            Form([128, 64, k], [2, 2], 2),
            Form([128, 64, k], [4, 2], 1),
            Form([64, 64, k], [2, 2], 3),
        ],
        (Kernel::Mma, Tf32 | Fp16 | Bf16) => vec![
            Form([128, 256, k], [2, 4], 1),
            Form([256, 128, k], [4, 2], 1),
            Form([128, 128, k], [2, 2], 2),
            Form([128, 64, k], [2, 2], 2),
            Form([64, 64, k], [2, 2], 2),
        ],
        _ => Vec::new(),
    }
}

#[derive(Clone, Copy)]
struct Blocked {
    problem: Problem,
    kernel: Kernel,
    form: Form,
    stages: usize,
    splits: usize,
}

/// Laid out as `Product` in `kernels/common/block.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Product([Raw; 4], usize);

pub fn variants(chip: Chip, kernel: Kernel, problem: Problem) -> Result<Variants> {
    let all =
        forms(kernel, problem.dtype).into_iter().filter_map(|form| Blocked::fit(chip, kernel, problem, form));
    let all = all.flat_map(|whole| [Some(whole), whole.split(chip)]).flatten();
    let ranked = all.sorted_by(|a, b| a.cost(chip).total_cmp(&b.cost(chip))).take(SHORTLIST);
    let variants: Variants = ranked.map(|variant| Box::new(variant) as _).collect();
    if variants.is_empty() {
        skip!("{kernel} has no {} form", problem.dtype);
    }
    Ok(variants)
}

impl Blocked {
    /// The form with as many stages as the GPU's shared memory holds, if that is enough.
    fn fit(chip: Chip, kernel: Kernel, problem: Problem, form: Form) -> Option<Self> {
        let Form(_, _, resident) = form;
        let stages = match kernel {
            Kernel::Mma => 3..=4,
            Kernel::Register => 2..=2,
            _ => 1..=1,
        };
        let with = |stages: usize| Self { problem, kernel, form, stages, splits: 1 };
        let fits = |blocks: usize| {
            let room = (chip.shared_bytes + RESERVED_SHARED_BYTES) / blocks - RESERVED_SHARED_BYTES;
            stages.clone().rev().map(with).find(|variant| variant.shared_bytes() <= room)
        };
        (1..=resident).rev().find_map(fits)
    }

    /// The same with K split, where the tiles alone leave most of the GPU idle.
    fn split(self, chip: Chip) -> Option<Self> {
        let splits =
            (chip.multiprocessors * self.form.2 / self.tiles()).min(self.problem.shape.k / SHORTEST_SPLIT);
        (splits > 1 && !matches!(self.kernel, Kernel::Naive | Kernel::Tiled))
            .then_some(Self { splits, ..self })
    }

    fn tiles(&self) -> usize {
        let (Shape { m, n, .. }, [bm, bn, _]) = (self.problem.shape, self.form.0);
        m.div_ceil(bm) * n.div_ceil(bn)
    }

    /// The busiest multiprocessor's multiply-adds, with a charge for loads, which small tiles do more of.
    fn cost(&self, chip: Chip) -> f64 {
        let [bm, bn, _] = self.form.0;
        let blocks = (self.tiles() * self.splits).div_ceil(chip.multiprocessors);
        let terms = self.problem.shape.k / self.splits + if self.splits > 1 { SHORTEST_SPLIT } else { 32 };
        blocks as f64 * terms as f64 * (bm * bn + 16 * (bm + bn)) as f64
    }

    fn threads(&self) -> usize {
        32 * self.form.1.iter().product::<usize>()
    }

    /// Dynamic shared memory. The lower rungs declare theirs.
    fn shared_bytes(&self) -> usize {
        let ([bm, bn, bk], element) = (self.form.0, self.problem.dtype.bytes());
        match self.kernel {
            Kernel::Mma => self.stages * (bm + bn) * bk * element,
            Kernel::Register => self.stages * ((bm + bn) * element + 32) * bk,
            _ => 0,
        }
    }

    fn source(&self) -> Source {
        let Form([bm, bn, bk], [warps_m, warps_n], resident) = self.form;
        let file = match self.kernel {
            Kernel::Naive => "gemm/naive.cu",
            Kernel::Tiled => "gemm/tiled.cu",
            Kernel::Register => "gemm/register.cu",
            Kernel::Wmma => "gemm/wmma.cu",
            _ => "gemm/mma.cu",
        };
        (self.problem.source(file).with("BM", bm).with("BN", bn).with("BK", bk))
            .with("WARPS_M", warps_m)
            .with("WARPS_N", warps_n)
            .with("THREADS", self.threads())
            .with("RESIDENT", resident)
            .with("STAGES", self.stages)
    }
}

impl Variant for Blocked {
    fn name(&self) -> String {
        let (tile, warps) = (self.form.0.iter().join("x"), self.form.1.iter().join("x"));
        format!("{}-{tile}-warps{warps}-stages{}-split{}", self.kernel, self.stages, self.splits)
    }

    fn sources(&self) -> Vec<Source> {
        [self.source()]
            .into_iter()
            .chain((self.splits > 1).then(|| self.problem.sum_splits_source()))
            .collect()
    }

    fn prepare(&self, context: &Rc<Context>, product: &Gemm) -> Result<Rc<dyn Launch>> {
        let Gemm { a, b, c, .. } = product;
        let rows = if self.splits > 1 { self.splits * c.rows() } else { 0 };
        let [partials] = scratch(context, [([rows, c.cols()], self.problem.dtype.accumulator())])?;
        let matrices = [a, b, c, &partials].map(Clone::clone);
        let call = Call::new(context, &self.source(), &format!("gemm_{}", self.kernel), self.threads())?;
        let call = call.shared(self.shared_bytes())?.blocks(self.tiles() * self.splits)?.overlapped();
        let call =
            call.arg(Product(matrices.each_ref().map(|matrix| matrix.raw()), self.splits)).keep(matrices);
        let resolved = Resolved {
            kernel: Some(self.kernel),
            tile: Some(self.form.0.iter().join("x")),
            stages: Some(self.stages),
            split_k: Some(self.splits),
            ..call.resolved()
        };
        let mut steps: Vec<Rc<dyn Launch>> = vec![Rc::new(call)];
        if self.splits > 1 {
            steps.push(sum_splits(context, self.problem, &partials, c)?);
        }
        Ok(Rc::new(Pipeline { steps, resolved }))
    }
}
