//! The innermost loop of the CPU's top rung: a tile of C in SIMD registers.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use num_traits::Float;
use pulp::{Simd, WithSimd};

use super::Block;

/// A type that SIMD lanes hold.
pub trait Lane: Float + Pod + Sync {
    /// The most terms of K in one pass over C.
    const DEPTH: usize = 4096 / size_of::<Self>();
    /// The stride of A's packed rows. The extra cache line spreads the rows over the cache's sets.
    const A_PITCH: usize = Self::DEPTH + 64 / size_of::<Self>();
    type Vector<S: Simd>: Pod;
    fn splat<S: Simd>(self, simd: S) -> Self::Vector<S>;
    /// a b + c
    fn multiply_add<S: Simd>(simd: S, vectors: [Self::Vector<S>; 3]) -> Self::Vector<S>;
}

macro_rules! lane {
    ($type:ty, $vector:ident, $splat:ident, $multiply_add:ident) => {
        impl Lane for $type {
            type Vector<S: Simd> = S::$vector;

            #[inline(always)]
            fn splat<S: Simd>(self, simd: S) -> S::$vector {
                simd.$splat(self)
            }

            #[inline(always)]
            fn multiply_add<S: Simd>(simd: S, [a, b, c]: [S::$vector; 3]) -> S::$vector {
                simd.$multiply_add(a, b, c)
            }
        }
    };
}
lane!(f32, f32s, splat_f32s, mul_add_e_f32s);
lane!(f64, f64s, splat_f64s, mul_add_e_f64s);

/// Terms of K that one turn of the inner loop takes.
const UNROLLED: usize = 4;

/// `ROWS` packed rows of A times one panel of B, into these rows and columns of C.
pub(super) struct Tile<'a, 'b, T, const ROWS: usize, const VECTORS: usize> {
    pub a: &'a [T],
    pub b: &'a [T],
    pub block: &'a mut Block<'b, T>,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub adds: bool,
    /// Some of the next rows of A, to prefetch.
    pub ahead: *const T,
}

impl<T: Lane, const ROWS: usize, const VECTORS: usize> Tile<'_, '_, T, ROWS, VECTORS> {
    /// The loop is a function of its own, so that its accumulators get every register.
    #[inline(never)]
    pub fn multiply<S: Simd>(self, simd: S) {
        simd.vectorize(self);
    }

    #[inline(always)]
    fn add_term<S: Simd>(
        simd: S,
        sums: &mut [[T::Vector<S>; VECTORS]; ROWS],
        a: &[T],
        term: usize,
        b: &[T::Vector<S>; VECTORS],
    ) {
        prefetch(b.as_ptr().wrapping_add(8 * VECTORS).cast(), size_of_val(b));
        for (row, sums) in sums.iter_mut().enumerate() {
            let factor = a[row * T::A_PITCH + term].splat(simd);
            for (sum, &b) in sums.iter_mut().zip(b) {
                *sum = T::multiply_add(simd, [factor, b, *sum]);
            }
        }
    }
}

impl<T: Lane, const ROWS: usize, const VECTORS: usize> WithSimd for Tile<'_, '_, T, ROWS, VECTORS> {
    type Output = ();

    /// The loop prefetches its part of C and `ahead` a little at a time, since a burst of prefetches would stall it.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { a, b, block, rows, cols, adds, ahead } = self;
        let a = &a[..ROWS * T::A_PITCH];
        let c = block.c_row(rows.start, cols.clone()).as_ptr();
        let b = bytemuck::cast_slice::<T, T::Vector<S>>(b).as_chunks::<VECTORS>().0;
        let (turns, rest) = b[..b.len().min(T::DEPTH)].as_chunks::<UNROLLED>();
        let mut sums = [[Zeroable::zeroed(); VECTORS]; ROWS];
        for (turn, terms) in turns.iter().enumerate() {
            prefetch(ahead.wrapping_add(turn * UNROLLED).cast(), 1);
            if turn % 4 == 0 && turn / 4 < ROWS {
                // A row of the tile need not start on a cache line.
                prefetch(c.wrapping_add(turn / 4 * block.c.pitch).cast(), size_of_val(&sums[0]) + 63);
            }
            for (offset, b) in terms.iter().enumerate() {
                Self::add_term(simd, &mut sums, a, turn * UNROLLED + offset, b);
            }
        }
        for (offset, b) in rest.iter().enumerate() {
            Self::add_term(simd, &mut sums, a, turns.len() * UNROLLED + offset, b);
        }
        // Only a copy is indexed, so the accumulators can stay in registers.
        let finished = sums;
        for (row, sums) in rows.zip(&finished) {
            store(simd, block.c_row(row, cols.clone()), sums, adds);
        }
    }
}

#[inline(always)]
fn store<S: Simd, T: Lane, const VECTORS: usize>(
    simd: S,
    c: &mut [T],
    sums: &[T::Vector<S>; VECTORS],
    add: bool,
) {
    match bytemuck::try_cast_slice_mut::<T, T::Vector<S>>(c) {
        Ok(c) if c.len() == VECTORS => {
            for (c, &sum) in c.iter_mut().zip(sums) {
                *c = if add { T::multiply_add(simd, [T::one().splat(simd), *c, sum]) } else { sum };
            }
        }
        _ => {
            for (c, &sum) in c.iter_mut().zip(bytemuck::cast_slice::<_, T>(sums)) {
                *c = if add { *c + sum } else { sum };
            }
        }
    }
}

/// Prefetches some bytes. Other architectures are left to their own prefetchers.
#[inline(always)]
fn prefetch(_first: *const u8, _bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0.._bytes).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has the instruction, and it faults on no address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(_first.wrapping_add(offset).cast()) };
    }
}
