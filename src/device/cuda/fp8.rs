//! The maxima, casts and transposes of an fp8 layer: `kernels/fp8/`.

use std::rc::Rc;

use anyhow::Result;

use super::{compiler::Source, context::Context, launch::KernelLaunch};
use crate::{
    device::Matrix,
    reference::{Cast, Fp8Pass},
    types::Dtype,
};

const THREADS: usize = 256;
/// The side of the tile that a block takes.
const SIDE: usize = 128;

/// The kernels for casts to one format. Those that do not cast are the same in both.
pub fn source(dtype: Dtype) -> Source {
    Source::new("fp8/cast.cu").with_dtype(dtype)
}

pub fn prepare(context: &Rc<Context>, pass: &Fp8Pass<Matrix>) -> Result<KernelLaunch> {
    let over_tiles = |name: &str, dtype: Dtype, matrix: &Matrix| {
        let tiles = matrix.rows().div_ceil(SIDE) * matrix.cols().div_ceil(SIDE);
        let kernel = KernelLaunch::new(context, &source(dtype), name, THREADS)?.blocks(tiles)?;
        anyhow::Ok(kernel.with_pdl().matrix(matrix))
    };
    Ok(match pass {
        Fp8Pass::Clear(maxima) => KernelLaunch::new(context, &source(Dtype::Fp8), "clear_maxima", THREADS)?
            .with_pdl()
            .matrix(maxima),
        Fp8Pass::Maximum { source, maximum } => {
            over_tiles("find_maximum", Dtype::Fp8, source)?.pointer(maximum)
        }
        Fp8Pass::Cast(Cast { source, maxima, inverse_scale, target, transposed }) => {
            let kernel = over_tiles("cast", target.dtype(), source)?.matrix(maxima).pointer(inverse_scale);
            kernel.matrix(target).optional(transposed.as_ref())
        }
        Fp8Pass::Transpose { source, target } => over_tiles("transpose", Dtype::Fp8, source)?.matrix(target),
    })
}
