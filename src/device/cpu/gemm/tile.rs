//! The innermost loop of the CPU's top rung: a tile of C in SIMD registers.
//!
//! A tile is at least one vector wide. Where its columns end inside a vector, the last vector moves back to overlap the
//! one before, so no load or store needs a mask.

use std::{array, hint, ops::Range};

use bytemuck::{Pod, Zeroable};
use num_traits::Float;
use pulp::{Simd, WithSimd};

use super::{Operand, prefetch::Ahead};
use crate::device::Raw;

/// A type that SIMD lanes hold.
pub trait Lane: Float + Pod + Sync {
    type Vector<S: Simd>: Pod;
    /// As many vectors as 128 bits hold elements.
    type Squares<S: Simd>: Pod;
    fn splat<S: Simd>(self, simd: S) -> Self::Vector<S>;
    /// a b + c
    fn multiply_add<S: Simd>(simd: S, vectors: [Self::Vector<S>; 3]) -> Self::Vector<S>;
    /// Transposes the square matrix that the vectors form in each 128 bits.
    fn transpose<S: Simd>(simd: S, squares: Self::Squares<S>) -> Self::Squares<S>;
}

macro_rules! lane {
    ($type:ty, $vector:ident, $splat:ident, $multiply_add:ident, $deinterleave:ident) => {
        impl Lane for $type {
            type Vector<S: Simd> = S::$vector;
            type Squares<S: Simd> = [S::$vector; 16 / size_of::<$type>()];

            #[inline(always)]
            fn splat<S: Simd>(self, simd: S) -> S::$vector {
                simd.$splat(self)
            }

            #[inline(always)]
            fn multiply_add<S: Simd>(simd: S, [a, b, c]: [S::$vector; 3]) -> S::$vector {
                simd.$multiply_add(a, b, c)
            }

            #[inline(always)]
            fn transpose<S: Simd>(simd: S, squares: Self::Squares<S>) -> Self::Squares<S> {
                simd.$deinterleave(squares)
            }
        }
    };
}
lane!(f32, f32s, splat_f32s, mul_add_e_f32s, deinterleave_shfl_f32s);
lane!(f64, f64s, splat_f64s, mul_add_e_f64s, deinterleave_shfl_f64s);

pub const fn lanes<T: Lane, S: Simd>() -> usize {
    size_of::<T::Vector<S>>() / size_of::<T>()
}

/// Terms of K between two turns at prefetching.
pub const TURN: usize = 8;

/// A few rows of A times a few vectors of B, into these rows and columns of C.
pub(super) struct Tile<'a, T> {
    /// Both start at the tile's first term, and at its first row or column. B is stored along N.
    pub a: Operand<'a, T>,
    pub b: Operand<'a, T>,
    pub terms: usize,
    pub c: Raw,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub adds: bool,
    pub ahead: &'a mut Ahead,
}

impl<T: Lane> Tile<'_, T> {
    /// Takes at most `ROWS` rows and `VECTORS` vectors. Each size has its own loop, so an edge of C wastes no row.
    ///
    /// # Safety
    /// C is a live host view of `T`, and no other thread touches the tile's elements.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize>(&mut self, simd: S) {
        let Self { a, b, terms, c, rows, cols, .. } = self;
        assert!(rows.end <= c.rows && cols.end <= c.cols && cols.len() >= lanes::<T, S>());
        assert!(a.holds(rows.len(), *terms) && b.holds(cols.len(), *terms));
        match cols.len().div_ceil(lanes::<T, S>()) {
            1 => self.with_vectors::<S, ROWS, 1>(simd),
            2 => self.with_vectors::<S, ROWS, 2>(simd),
            _ => self.with_vectors::<S, ROWS, VECTORS>(simd),
        }
    }

    #[inline(always)]
    fn with_vectors<S: Simd, const ROWS: usize, const VECTORS: usize>(&mut self, simd: S) {
        match self.rows.len() {
            1 => Registers::<T, 1, VECTORS>(self).multiply(simd),
            2 => Registers::<T, 2, VECTORS>(self).multiply(simd),
            3 => Registers::<T, 3, VECTORS>(self).multiply(simd),
            4 => Registers::<T, 4, VECTORS>(self).multiply(simd),
            5 => Registers::<T, 5, VECTORS>(self).multiply(simd),
            6 => Registers::<T, 6, VECTORS>(self).multiply(simd),
            7 if ROWS > 7 => Registers::<T, 7, VECTORS>(self).multiply(simd),
            _ => Registers::<T, ROWS, VECTORS>(self).multiply(simd),
        }
    }
}

/// A tile whose sums take `ROWS` x `VECTORS` registers, and whose bounds have been checked.
struct Registers<'a, 'b, T, const ROWS: usize, const VECTORS: usize>(&'a mut Tile<'b, T>);

impl<T: Lane, const ROWS: usize, const VECTORS: usize> Registers<'_, '_, T, ROWS, VECTORS> {
    /// The loop is a function of its own, so that its accumulators get every register.
    #[inline(never)]
    fn multiply<S: Simd>(self, simd: S) {
        simd.vectorize(self);
    }
}

impl<T: Lane, const ROWS: usize, const VECTORS: usize> WithSimd for Registers<'_, '_, T, ROWS, VECTORS> {
    type Output = ();

    /// The loop over a turn is not unrolled: the compiler would then run out of registers for the addresses of A.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Tile { a, b, terms, .. } = *self.0;
        let mut offsets = [self.0.cols.len() - lanes::<T, S>(); VECTORS];
        for (vector, offset) in offsets[..VECTORS - 1].iter_mut().enumerate() {
            *offset = vector * lanes::<T, S>();
        }
        // If the compiler saw their even spacing, it would reach each row from the one before, in a chain of additions.
        let a_rows: [usize; ROWS] = hint::black_box(array::from_fn(|row| row * a.side_step));
        let mut a_term = a.elements.as_ptr();
        let mut b_term = b.elements.as_ptr();
        let mut sums = [[Zeroable::zeroed(); VECTORS]; ROWS];
        let mut left = terms;
        while left > 0 {
            self.0.ahead.take_turn();
            let turn = left.min(TURN);
            left -= turn;
            for _ in 0..turn {
                // SAFETY: B holds the tile's terms and columns.
                let vectors: [T::Vector<S>; VECTORS] = offsets
                    .map(|offset| unsafe { b_term.add(offset).cast::<T::Vector<S>>().read_unaligned() });
                for (sums, row) in sums.iter_mut().zip(a_rows) {
                    // SAFETY: A holds the tile's terms and rows.
                    let factor = unsafe { *a_term.add(row) }.splat(simd);
                    for (sum, &vector) in sums.iter_mut().zip(&vectors) {
                        *sum = T::multiply_add(simd, [factor, vector, *sum]);
                    }
                }
                a_term = a_term.wrapping_add(a.term_step);
                b_term = b_term.wrapping_add(b.term_step);
            }
        }

        let Tile { c, ref rows, ref cols, adds, .. } = *self.0;
        let one = T::one().splat(simd);
        let mut c_row = (c.address as *mut T).wrapping_add(rows.start * c.pitch + cols.start);
        for mut sums in sums {
            let places = offsets.map(|offset| c_row.wrapping_add(offset).cast::<T::Vector<S>>());
            // A row is read whole before it is written, so overlapping lanes get the same value twice.
            if adds {
                for (sum, place) in sums.iter_mut().zip(places) {
                    // SAFETY: the place is in the tile.
                    *sum = T::multiply_add(simd, [one, unsafe { place.read_unaligned() }, *sum]);
                }
            }
            for (sum, place) in sums.into_iter().zip(places) {
                // SAFETY: the place is in the tile.
                unsafe { place.write_unaligned(sum) };
            }
            c_row = c_row.wrapping_add(c.pitch);
        }
    }
}
