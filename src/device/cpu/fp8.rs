//! fp8 on the CPU. Operands are stored in 8 bits with a GPU's rounding, and widened again for each GEMM.

use std::rc::Rc;

use anyhow::Result;

use super::{
    Cpu,
    memory::{row, row_mut},
    reference,
    threads::Threads,
};
use crate::{
    device::{Device, Gemm, Launch, Matrix, Queue, Work},
    reference::{Cast, Fp8Format, Fp8Pass, Pointwise, Scaling},
    report::Resolved,
    types::Dtype,
};

pub fn run(pool: &Threads, pass: &Fp8Pass<Matrix>) {
    match pass {
        Fp8Pass::Clear(maxima) => reference::set(pool, maxima, 0.0),
        Fp8Pass::Maximum { source, maximum } => raise_maximum(pool, source, Some(maximum)),
        Fp8Pass::Cast(cast) => run_cast(pool, cast),
        Fp8Pass::Transpose { source, target } => transpose(pool, source, target),
    }
}

/// The element of a row of maxima, or of a scale.
fn scalar(matrix: &Matrix, index: usize) -> f32 {
    // SAFETY: such a matrix is fp32, and no kernel is running.
    unsafe { row(matrix.raw(), index, 0..1)[0] }
}

/// Raises a maximum, if there is one, to the largest magnitude in an fp32 matrix.
pub fn raise_maximum(pool: &Threads, source: &Matrix, maximum: Option<&Matrix>) {
    let Some(maximum) = maximum else { return };
    let raw = source.raw();
    let of_threads = pool.split([raw.rows, raw.cols], |rows, cols| {
        // SAFETY: the matrix is fp32, and nothing writes it.
        let values = rows.flat_map(|index| unsafe { row::<f32>(raw, index, cols.clone()) });
        values.fold(0.0, |largest, value| value.abs().max(largest))
    });
    reference::set(pool, maximum, of_threads.into_iter().fold(scalar(maximum, 0), f32::max).into());
}

fn run_cast(pool: &Threads, Cast { source, maxima, inverse_scale, target, transposed }: &Cast<Matrix>) {
    let format = Fp8Format::of(target.dtype()).expect("a cast is to fp8");
    let scale = format.scale((0..maxima.rows()).map(|rank| scalar(maxima, rank)).fold(0.0, f32::max));
    reference::set(pool, inverse_scale, scale.recip().into());
    let [from, to] = [source, target].map(Matrix::raw);
    pool.split([to.rows, to.cols], |rows, cols| {
        for index in rows {
            // SAFETY: the source is fp32 and the target bytes, and each thread has its own of those.
            let (values, bytes) =
                unsafe { (row::<f32>(from, index, cols.clone()), row_mut(to, index, cols.clone())) };
            for (byte, value) in bytes.iter_mut().zip(values) {
                *byte = format.encode(value * scale);
            }
        }
    });
    if let Some(transposed) = transposed {
        transpose(pool, target, transposed);
    }
}

fn transpose(pool: &Threads, source: &Matrix, target: &Matrix) {
    let [from, to] = [source, target].map(Matrix::raw);
    pool.split([to.rows, to.cols], |rows, cols| {
        for col in cols {
            for index in rows.clone() {
                // SAFETY: both matrices hold bytes and lie apart, and each thread has its own part of the target.
                unsafe { row_mut::<u8>(to, index, col..col + 1)[0] = row(from, col, index..index + 1)[0] };
            }
        }
    });
}

/// A GEMM on casts, as an fp32 GEMM on their values.
pub struct ScaledGemm {
    pool: Rc<Threads>,
    gemm: Gemm,
    scaling: Scaling<Matrix>,
    widened: [Matrix; 2],
    multiply: Rc<dyn Launch>,
}

impl ScaledGemm {
    pub fn new(cpu: &Cpu, gemm: &Gemm, scaling: &Scaling<Matrix>) -> Result<Self> {
        let wide = |operand: &Matrix| Matrix::new(cpu, [operand.rows(), operand.cols()], Dtype::Fp32);
        let widened = [wide(&gemm.a)?, wide(&gemm.b)?];
        let [a, b] = widened.clone();
        let multiply = cpu.prepare(&Work::Gemm(Gemm { a, b, scaling: None, ..gemm.clone() }))?;
        Ok(Self { pool: cpu.threads(), gemm: gemm.clone(), scaling: scaling.clone(), widened, multiply })
    }
}

impl Launch for ScaledGemm {
    fn run(&self, queue: Queue) -> Result<()> {
        let Self { pool, gemm, scaling, widened, multiply } = self;
        for (operand, inverse_scale, wide) in
            itertools::izip!([&gemm.a, &gemm.b], &scaling.inverse_scales, widened)
        {
            let function = Pointwise::Scale(scalar(inverse_scale, 0).into());
            reference::pointwise(pool, function, std::slice::from_ref(operand), wide);
        }
        multiply.run(queue)?;
        if let Some(epilogue) = &gemm.epilogue {
            raise_maximum(pool, &epilogue.target, scaling.maximum.as_ref());
        }
        Ok(())
    }

    fn resolved(&self) -> Resolved {
        self.multiply.resolved()
    }
}
