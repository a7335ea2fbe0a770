//! The untimed GPU kernels that make data and check results: `kernels/check/`.

use std::rc::Rc;

use anyhow::Result;

use super::{compiler::Source, context::Context, launch::KernelLaunch};
use crate::{
    device::{Allocation, Deviation, Launch, Matrix, Queue},
    reference::{Pointwise, Random, Rope, Span},
    types::Layout,
};

const FILL: &str = "check/fill.cu";
const POINTWISE: &str = "check/pointwise.cu";
const REFERENCE: &str = "check/reference.cu";
const COMPARE: &str = "check/compare.cu";
/// Only a block's check needs it, so it is compiled on first use.
pub const COLUMNS: &str = "check/columns.cu";
const THREADS: usize = 256;

pub fn sources() -> [Source; 4] {
    [FILL, POINTWISE, REFERENCE, COMPARE].map(Source::new)
}

/// Enough blocks for one thread an element, up to a grid that fills the GPU.
fn blocks_for(context: &Context, matrix: &Matrix) -> usize {
    (matrix.rows() * matrix.cols()).div_ceil(THREADS).clamp(1, 8 * context.spec.sms)
}

fn over_elements(
    context: &Rc<Context>,
    file: &'static str,
    name: &str,
    matrix: &Matrix,
) -> Result<KernelLaunch> {
    Ok(KernelLaunch::new(context, &Source::new(file), name, THREADS)?
        .blocks(blocks_for(context, matrix))?
        .values(matrix))
}

pub fn fill(
    context: &Rc<Context>,
    target: &Matrix,
    random: Random,
    rows: Span,
    cols: Span,
) -> Result<KernelLaunch> {
    let kernel = over_elements(context, FILL, "fill_random", target)?;
    Ok(kernel
        .arg(random.seed)
        .arg(random.amplitude)
        .arg([rows.start, rows.step])
        .arg([cols.start, cols.step]))
}

pub fn set(context: &Rc<Context>, target: &Matrix, value: f64) -> Result<KernelLaunch> {
    Ok(over_elements(context, FILL, "fill_constant", target)?.arg(value))
}

pub fn pointwise(
    context: &Rc<Context>,
    function: Pointwise,
    arguments: &[Matrix],
    target: &Matrix,
) -> Result<KernelLaunch> {
    let (code, scalar): (u32, f64) = match function {
        Pointwise::Scale(s) => (0, s),
        Pointwise::AddScaled(s) => (1, s),
        Pointwise::Gelu => (2, 0.0),
        Pointwise::GeluGradient => (3, 0.0),
        Pointwise::Swiglu => (4, 0.0),
        Pointwise::SwigluGradient => (5, 0.0),
        Pointwise::Offset(s) => (6, s),
        Pointwise::Multiply => (7, 0.0),
        Pointwise::InverseRoot => (8, 0.0),
    };
    let kernel = over_elements(context, POINTWISE, "pointwise", target)?.arg(code).arg(scalar);
    Ok(arguments.iter().cycle().take(3).fold(kernel, KernelLaunch::values))
}

pub fn select_columns(
    context: &Rc<Context>,
    source: &Matrix,
    step: usize,
    target: &Matrix,
) -> Result<KernelLaunch> {
    Ok(over_elements(context, COLUMNS, "select_columns", target)?.values(source).arg(step))
}

pub fn transpose(context: &Rc<Context>, source: &Matrix, target: &Matrix) -> Result<KernelLaunch> {
    Ok(over_elements(context, COLUMNS, "transpose", target)?.values(source))
}

pub fn rotate(
    context: &Rc<Context>,
    Rope { seq_len, head_dim, inverse }: Rope,
    tokens: Span,
    first_col: usize,
    source: &Matrix,
    target: &Matrix,
) -> Result<KernelLaunch> {
    let direction: f64 = if inverse { -1.0 } else { 1.0 };
    let kernel = over_elements(context, COLUMNS, "rotate", target)?.values(source);
    let kernel = kernel.arg(tokens.start).arg(tokens.step).arg(first_col);
    Ok(kernel.arg(seq_len).arg(head_dim).arg(Rope::THETA).arg(direction))
}

pub fn gemm(
    context: &Rc<Context>,
    layout: Layout,
    a: &Matrix,
    b: &Matrix,
    c: &Matrix,
) -> Result<KernelLaunch> {
    const SIDE: usize = 64;
    let [a_k_major, b_k_major] = layout.k_major().map(u32::from);
    let kernel = KernelLaunch::new(context, &Source::new(REFERENCE), "reference", THREADS)?;
    let kernel = kernel.blocks(c.rows().div_ceil(SIDE) * c.cols().div_ceil(SIDE))?;
    Ok(kernel.values(a).arg(a_k_major).values(b).arg(b_k_major).matrix(c))
}

pub fn compare(context: &Rc<Context>, actual: &Matrix, expected: &Matrix, floor: f64) -> Result<Deviation> {
    type OfWarp = [f64; 5];
    let bytes = blocks_for(context, actual) * THREADS / 32 * size_of::<OfWarp>();
    let results = context.workspace(bytes)?;
    let kernel = over_elements(context, COMPARE, "compare", actual)?;
    kernel.values(expected).arg(floor).arg(results.address()).run(Queue::MAIN)?;
    let results = context.download(results.address(), bytes)?;
    let deviations = results.chunks_exact(size_of::<OfWarp>()).map(|bytes| {
        let [error, row, col, expected_squares, largest_expected]: OfWarp =
            bytemuck::pod_read_unaligned(bytes);
        Deviation { error, at: [row as usize, col as usize], expected_squares, largest_expected }
    });
    Ok(deviations.fold(Deviation::default(), Deviation::merge))
}
