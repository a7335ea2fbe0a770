//! GEMM on the CPU. Each thread multiplies its own block of C, on one of three rungs.

mod pack;
mod packed;
mod prefetch;
#[cfg(test)]
mod tests;
mod tile;

use std::{io, ops::Range};

use anyhow::{Context, Result};
use num_traits::Float;
use pulp::Arch;

use self::prefetch::Lines;
pub use self::tile::Lane;
use super::{
    blas::Blas,
    memory::{row, row_mut},
    require_native,
    threads::{Threads, share},
};
use crate::{
    device::{Gemm, Raw},
    error::skip,
    report::Resolved,
    types::{Dtype, Kernel, Shape},
};

/// The columns of the widest vector. No tile is narrower than a vector.
const THIN: usize = 16;
/// A thread is worth its start from this many multiply-adds times the bytes of an element, which take about 6 us.
const THREADS_WORTH: f64 = 3e6;
/// Reading an element of A or B takes about as long as this many multiply-adds.
const READ_COST: usize = 16;

/// Fails with a `Skip` unless the CPU can run this GEMM.
pub fn require(gemm: &Gemm) -> Result<()> {
    if !matches!(gemm.kernel, Kernel::Naive | Kernel::Tiled | Kernel::Best | Kernel::Blas) {
        skip!("{} is a GPU kernel: the CPU has naive, tiled, best and blas", gemm.kernel);
    }
    if gemm.kernel == Kernel::Blas {
        Blas::for_gemm(gemm)?;
    }
    if gemm.scaling.is_some() { Ok(()) } else { require_native(gemm.dtype()) }
}

pub fn run(pool: &Threads, gemm: &Gemm) -> Result<()> {
    if gemm.kernel == Kernel::Blas {
        Blas::for_gemm(gemm)?.run(pool.size(), gemm);
        return Ok(());
    }
    let pool = match useful_threads(gemm) {
        ..=1 => Threads::CALLER,
        useful => pool.only(useful.min(pool.size())),
    };
    match gemm.dtype() {
        Dtype::Fp64 => multiply::<f64>(&pool, Arch::new(), gemm),
        _ => multiply::<f32>(&pool, Arch::new(), gemm),
    }
}

pub fn resolved(pool: &Threads, gemm: &Gemm) -> Resolved {
    if gemm.kernel == Kernel::Blas {
        return Blas::get().map(|blas| blas.resolved(pool.size())).unwrap_or_default();
    }
    Resolved { kernel: Some(gemm.kernel), threads: Some(pool.size()), ..Resolved::default() }
}

fn useful_threads(gemm: &Gemm) -> usize {
    let work = gemm.shape().flops() / 2.0 * gemm.dtype().bytes() as f64;
    if gemm.kernel == Kernel::Best { (work / THREADS_WORTH) as usize } else { usize::MAX }
}

/// The rows and columns of the grid of `threads` blocks whose largest block is done soonest.
fn grid(threads: usize, m: usize, n: usize) -> (usize, usize) {
    let grids = (1..=threads).filter(|&rows| threads.is_multiple_of(rows)).map(|rows| (rows, threads / rows));
    let cost = |&(rows, cols): &(usize, usize)| {
        let height = m.div_ceil(rows);
        let width = (n / THIN).div_ceil(cols) * THIN + n % THIN;
        height * width + READ_COST * (height + width)
    };
    grids.min_by_key(cost).unwrap_or((1, 1))
}

/// A or B, indexed by row or column of C and by term of the sum, whatever its layout.
#[derive(Clone, Copy)]
struct Operand<'a, T> {
    elements: &'a [T],
    side_step: usize,
    term_step: usize,
}

impl<T: Copy> Operand<'_, T> {
    /// # Safety
    /// `raw` is a live host view of `T` that nothing writes meanwhile.
    unsafe fn new(raw: Raw, k_major: bool) -> Self {
        let length = (raw.rows - 1) * raw.pitch + raw.cols;
        // SAFETY: a view's rows lie in one mapping; the caller answers for the rest.
        let elements = unsafe { row(Raw { cols: length, ..raw }, 0, 0..length) };
        let (side_step, term_step) = if k_major { (raw.pitch, 1) } else { (1, raw.pitch) };
        Self { elements, side_step, term_step }
    }

    /// The part from this row or column of C and this term on.
    #[inline(always)]
    fn starting_at(self, side: usize, term: usize) -> Self {
        Self { elements: &self.elements[side * self.side_step + term * self.term_step..], ..self }
    }

    /// Whether it has so many rows or columns of C and so many terms, of which there are some.
    #[inline(always)]
    fn holds(&self, sides: usize, terms: usize) -> bool {
        (sides - 1) * self.side_step + (terms - 1) * self.term_step < self.elements.len()
    }

    /// The cache lines of its first rows or columns of C and its first terms.
    #[inline(always)]
    fn lines(&self, sides: usize, terms: usize) -> Lines {
        let first = self.elements.as_ptr();
        if self.term_step == 1 {
            Lines::new(first, sides, terms, self.side_step)
        } else {
            Lines::new(first, terms, sides, self.term_step)
        }
    }

    fn at(&self, side: usize, term: usize) -> &T {
        &self.elements[side * self.side_step + term * self.term_step]
    }
}

/// One thread's part of a GEMM. No other thread touches these elements of C.
struct Block<'a, T> {
    a: Operand<'a, T>,
    b: Operand<'a, T>,
    c: Raw,
    rows: Range<usize>,
    cols: Range<usize>,
    k: usize,
}

fn multiply<T: Lane>(pool: &Threads, arch: Arch, gemm: &Gemm) -> Result<()> {
    let Shape { m, n, k } = gemm.shape();
    let [a_k_major, b_k_major] = gemm.layout.k_major();
    // SAFETY: `T` is the GEMM's type, and its views outlive this call.
    let (a, b) =
        unsafe { (Operand::<T>::new(gemm.a.raw(), a_k_major), Operand::new(gemm.b.raw(), b_k_major)) };
    let c = gemm.c.raw();
    let kernel = gemm.kernel;
    let (grid_rows, grid_cols) = grid(pool.size(), m, n);

    let outcomes = pool.each(|index| {
        let rows = share(m, 1, index / grid_cols, grid_rows);
        let mut cols = share(n / THIN * THIN, THIN, index % grid_cols, grid_cols);
        // The last block takes the odd columns, so that none is thin unless C is.
        if index % grid_cols == grid_cols - 1 {
            cols.end = n;
        }
        let mut block = Block { a, b, c, rows, cols, k };
        match kernel {
            _ if block.rows.is_empty() || block.cols.is_empty() => {}
            Kernel::Naive => block.naive(),
            Kernel::Tiled => block.tiled(),
            _ if m == 1 || block.cols.len() < THIN || matches!(arch, Arch::Scalar) => block.by_library(),
            _ => packed::multiply(arch, block)?,
        }
        Ok(())
    });
    outcomes.into_iter().collect::<io::Result<()>>().context("no memory to pack a GEMM's operands")
}

#[inline(always)]
fn pieces(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(most).map(move |first| first..(first + most).min(range.end))
}

impl<T: Float + 'static> Block<'_, T> {
    #[inline(always)]
    fn c_row(&mut self, index: usize, cols: Range<usize>) -> &mut [T] {
        // SAFETY: C holds `T`, and callers stay inside this thread's block.
        unsafe { row_mut(self.c, index, cols) }
    }

    /// One sum at a time. Each addition waits for the one before.
    fn naive(&mut self) {
        let a = self.a;
        let b = self.b;
        let k = self.k;
        for i in self.rows.clone() {
            for (j, c) in self.cols.clone().zip(self.c_row(i, self.cols.clone())) {
                *c = (0..k).fold(T::zero(), |sum, term| sum + *a.at(i, term) * *b.at(j, term));
            }
        }
    }

    /// A tile of B stays in the L1 cache while all rows of A pass it, and its columns fill SIMD lanes.
    fn tiled(&mut self) {
        const SIDE: usize = 64;
        let a = self.a;
        let b = self.b;
        for cols in pieces(self.cols.clone(), SIDE) {
            self.rows.clone().for_each(|i| self.c_row(i, cols.clone()).fill(T::zero()));
            for terms in pieces(0..self.k, SIDE) {
                let mut tile = [[T::zero(); SIDE]; SIDE];
                for (to, term) in tile.iter_mut().zip(terms.clone()) {
                    to.iter_mut().zip(cols.clone()).for_each(|(to, j)| *to = *b.at(j, term));
                }
                for i in self.rows.clone() {
                    let mut sums = [T::zero(); SIDE];
                    for (b_row, term) in tile.iter().zip(terms.clone()) {
                        let factor = *a.at(i, term);
                        sums.iter_mut().zip(b_row).for_each(|(sum, &b)| *sum = *sum + factor * b);
                    }
                    self.c_row(i, cols.clone()).iter_mut().zip(sums).for_each(|(c, sum)| *c = *c + sum);
                }
            }
        }
    }

    /// The `gemm` crate, which has kernels for one row, for a few columns and for older processors.
    fn by_library(&mut self) {
        let a = self.a;
        let b = self.b;
        let first_row = self.rows.start;
        let first_col = self.cols.start;
        // SAFETY: the sizes and strides describe this block of C and the operands' parts for it.
        unsafe {
            gemm::gemm(
                self.rows.len(),
                self.cols.len(),
                self.k,
                (self.c.address as *mut T).add(first_row * self.c.pitch + first_col),
                1,
                self.c.pitch as isize,
                false,
                a.elements[first_row * a.side_step..].as_ptr(),
                a.term_step as isize,
                a.side_step as isize,
                b.elements[first_col * b.side_step..].as_ptr(),
                b.side_step as isize,
                b.term_step as isize,
                T::zero(),
                T::one(),
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
    }
}
