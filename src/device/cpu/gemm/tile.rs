//! The innermost loop of the CPU's top rung: a tile of C in SIMD registers.

use std::{array, ops::Range};

use bytemuck::{Pod, Zeroable};
use num_traits::Float;
use pulp::{MemMask, Simd, WithSimd};

use super::{Block, Operand};

/// A type that SIMD lanes hold.
pub trait Lane: Float + Pod + Sync {
    type Vector<S: Simd>: Pod;
    fn splat<S: Simd>(self, simd: S) -> Self::Vector<S>;
    /// a b + c
    fn multiply_add<S: Simd>(simd: S, vectors: [Self::Vector<S>; 3]) -> Self::Vector<S>;
    /// As many elements as the slice or a vector holds.
    fn load<S: Simd>(simd: S, from: &[Self]) -> Self::Vector<S>;
    fn store<S: Simd>(simd: S, to: &mut [Self], vector: Self::Vector<S>);
}

macro_rules! lane {
    ($type:ty, $vector:ident, $splat:ident, $multiply_add:ident, $load:ident, $store:ident, $mask:ident) => {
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

            #[inline(always)]
            fn load<S: Simd>(simd: S, from: &[Self]) -> S::$vector {
                simd.$load(from)
            }

            #[inline(always)]
            fn store<S: Simd>(simd: S, to: &mut [Self], vector: S::$vector) {
                // pulp's own partial store writes piece by piece, which is slow beside a short loop over K.
                let mask = MemMask::new(simd.$mask(0, to.len() as _).mask());
                // SAFETY: the mask leaves out every lane past the slice.
                unsafe { simd.$store(mask, to.as_mut_ptr(), vector) };
            }
        }
    };
}
lane!(f32, f32s, splat_f32s, mul_add_e_f32s, partial_load_f32s, mask_store_ptr_f32s, mask_between_m32s);
lane!(f64, f64s, splat_f64s, mul_add_e_f64s, partial_load_f64s, mask_store_ptr_f64s, mask_between_m64s);

/// Terms of K that one turn of the inner loop takes.
const UNROLLED: usize = 4;

/// A few rows of A times one panel of B, into these rows and columns of C.
pub(super) struct Tile<'a, 'b, T> {
    /// It starts at the tile's first row and term.
    pub a: Operand<'a, T>,
    /// For each term, as many whole vectors as hold the columns.
    pub b: &'a [T],
    pub block: &'a mut Block<'b, T>,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub adds: bool,
    /// Some of the next rows of A, to prefetch.
    pub ahead: *const T,
}

impl<T: Lane> Tile<'_, '_, T> {
    /// Takes at most `ROWS` rows and three vectors. At an edge of C, a smaller loop saves the work on padding.
    #[inline(always)]
    pub fn multiply<S: Simd, const ROWS: usize>(self, simd: S) {
        match (self.rows.len(), self.cols.len().div_ceil(lanes::<T, S>())) {
            (..=4, 1) => Registers::<T, 4, 1>(self).multiply(simd),
            (..=4, 2) => Registers::<T, 4, 2>(self).multiply(simd),
            (..=4, _) => Registers::<T, 4, 3>(self).multiply(simd),
            (_, 1) => Registers::<T, ROWS, 1>(self).multiply(simd),
            (_, 2) => Registers::<T, ROWS, 2>(self).multiply(simd),
            _ => Registers::<T, ROWS, 3>(self).multiply(simd),
        }
    }
}

pub const fn lanes<T: Lane, S: Simd>() -> usize {
    size_of::<T::Vector<S>>() / size_of::<T>()
}

/// A tile whose sums take `ROWS` x `VECTORS` registers.
struct Registers<'a, 'b, T, const ROWS: usize, const VECTORS: usize>(Tile<'a, 'b, T>);

impl<T: Lane, const ROWS: usize, const VECTORS: usize> Registers<'_, '_, T, ROWS, VECTORS> {
    /// The loop is a function of its own, so that its accumulators get every register.
    #[inline(never)]
    fn multiply<S: Simd>(self, simd: S) {
        simd.vectorize(self);
    }

    /// # Safety
    /// Each row of `a` can be read at `offset`.
    #[inline(always)]
    unsafe fn add_term<S: Simd>(
        simd: S,
        sums: &mut [[T::Vector<S>; VECTORS]; ROWS],
        a: [*const T; ROWS],
        offset: usize,
        b: &[T::Vector<S>; VECTORS],
    ) {
        prefetch(b.as_ptr().wrapping_add(8 * VECTORS).cast(), size_of_val(b));
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller answers for it.
            let factor = unsafe { *a[row].add(offset) }.splat(simd);
            for (sum, &b) in sums.iter_mut().zip(b) {
                *sum = T::multiply_add(simd, [factor, b, *sum]);
            }
        }
    }
}

impl<T: Lane, const ROWS: usize, const VECTORS: usize> WithSimd for Registers<'_, '_, T, ROWS, VECTORS> {
    type Output = ();

    /// The loop prefetches its part of C and `ahead` a little at a time, since a burst of prefetches would stall it.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Tile { a, b, block, rows, cols, adds, ahead } = self.0;
        let c = block.c_row(rows.start, cols.clone()).as_ptr();
        let b = bytemuck::cast_slice::<T, T::Vector<S>>(b).as_chunks::<VECTORS>().0;
        let (turns, rest) = b.as_chunks::<UNROLLED>();
        // Rows past the edge repeat the last one. Their sums are never stored.
        let last_row = rows.len() - 1;
        assert!(last_row * a.side_step + (b.len() - 1) * a.term_step < a.elements.len());
        let a_rows = array::from_fn(|row| a.elements.as_ptr().wrapping_add(row.min(last_row) * a.side_step));
        let mut offset = 0;
        let mut sums = [[Zeroable::zeroed(); VECTORS]; ROWS];
        for (turn, terms) in turns.iter().enumerate() {
            prefetch(ahead.wrapping_add(turn * UNROLLED).cast(), 1);
            if turn < ROWS {
                // A row of the tile need not start on a cache line.
                prefetch(c.wrapping_add(turn * block.c.pitch).cast(), size_of_val(&sums[0]) + 63);
            }
            for b in terms {
                // SAFETY: the assertion covers every row and term.
                unsafe { Self::add_term(simd, &mut sums, a_rows, offset, b) };
                offset += a.term_step;
            }
        }
        for b in rest {
            // SAFETY: the assertion covers every row and term.
            unsafe { Self::add_term(simd, &mut sums, a_rows, offset, b) };
            offset += a.term_step;
        }
        store(simd, block, rows, cols, sums, adds);
    }
}

/// Writes or adds the sums to C. The first loops have fixed lengths, so that whole vectors go there straight from the registers.
#[inline(always)]
fn store<S: Simd, T: Lane, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    block: &mut Block<T>,
    rows: Range<usize>,
    cols: Range<usize>,
    sums: [[T::Vector<S>; VECTORS]; ROWS],
    adds: bool,
) {
    let one = T::one().splat(simd);
    let has_rest = cols.len() < VECTORS * lanes::<T, S>();
    let whole = if has_rest { VECTORS - 1 } else { VECTORS };
    let rest = cols.start + whole * lanes::<T, S>()..cols.end;
    let mut last_sums = [Zeroable::zeroed(); ROWS];
    for row in 0..ROWS {
        last_sums[row] = sums[row][VECTORS - 1];
        if row < rows.len() {
            let c = block.c_row(rows.start + row, cols.clone()).as_mut_ptr().cast::<T::Vector<S>>();
            for (vector, &sum) in sums[row].iter().enumerate() {
                if vector < whole {
                    // SAFETY: the row holds `whole` vectors.
                    unsafe {
                        let c = c.add(vector);
                        c.write_unaligned(if adds {
                            T::multiply_add(simd, [one, c.read_unaligned(), sum])
                        } else {
                            sum
                        });
                    }
                }
            }
        }
    }
    if has_rest {
        for (row, &sum) in rows.zip(&last_sums) {
            let c = block.c_row(row, rest.clone());
            let sum = if adds { T::multiply_add(simd, [one, T::load(simd, c), sum]) } else { sum };
            T::store(simd, c, sum);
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
