//! GEMM on the CPU: each thread multiplies its own block of C with the `gemm` crate's SIMD kernels.

use anyhow::Result;
use num_traits::Float;

use super::{
    require_native,
    team::{Team, share},
};
use crate::{
    device::{Gemm, Raw},
    error::skip,
    terms::{Dtype, Kernel, Shape},
};

/// Fails with a `Skip` unless the CPU can run this product.
pub fn require(product: &Gemm) -> Result<()> {
    if product.kernel != Kernel::Best {
        skip!("{} is a GPU kernel", product.kernel);
    }
    require_native(product.dtype())
}

pub fn run(team: &Team, product: &Gemm) {
    match product.dtype() {
        Dtype::Fp64 => multiply::<f64>(team, product),
        _ => multiply::<f32>(team, product),
    }
}

/// The rows and columns of a grid of `threads` blocks that are as nearly square as can be.
fn grid(threads: usize, m: usize, n: usize) -> (usize, usize) {
    let grids = (1..=threads).filter(|&rows| threads.is_multiple_of(rows)).map(|rows| (rows, threads / rows));
    grids.min_by_key(|&(rows, cols)| m.div_ceil(rows) + n.div_ceil(cols)).unwrap_or((1, 1))
}

fn multiply<T: Float + 'static>(team: &Team, product: &Gemm) {
    let Shape { m, n, k } = product.shape();
    let (a, b, c) = (product.a.raw(), product.b.raw(), product.c.raw());
    let [a_k_major, b_k_major] = product.layout.k_major();
    // Elements to the next row or column of C, and to the next term of the sum.
    let strides = |operand: Raw, k_major: bool| if k_major { (operand.pitch, 1) } else { (1, operand.pitch) };
    let ((a_next, a_term), (b_next, b_term)) = (strides(a, a_k_major), strides(b, b_k_major));
    let (grid_rows, grid_cols) = grid(team.size(), m, n);
    team.each(|index| {
        let rows = share(m, 8, index / grid_cols, grid_rows);
        let cols = share(n, 16, index % grid_cols, grid_cols);
        if rows.is_empty() || cols.is_empty() {
            return;
        }
        // SAFETY: `Gemm::new` matched the views' sizes and types, and the threads' blocks are disjoint.
        unsafe {
            gemm::gemm(
                rows.len(),
                cols.len(),
                k,
                (c.address as *mut T).add(rows.start * c.pitch + cols.start),
                1,
                c.pitch as isize,
                false,
                (a.address as *const T).add(rows.start * a_next),
                a_term as isize,
                a_next as isize,
                (b.address as *const T).add(cols.start * b_next),
                b_next as isize,
                b_term as isize,
                T::zero(),
                T::one(),
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
    });
}
