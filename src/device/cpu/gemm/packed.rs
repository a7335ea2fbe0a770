//! The CPU's top rung: operands packed for each cache level, and a tile of C in SIMD registers.
//!
//! A block of B fills about half of L2. A few rows of A stay in L1 while that block streams past them,
//! so each vector of B that is loaded serves every row of the register tile.

use std::{cell::RefCell, io, ops::Range};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;
use num_traits::Float;
use pulp::{Simd, WithSimd};

use super::{Block, Operand, pieces};
use crate::device::pages::map;

/// For an L2 of 1 MiB, which processors with 32 vector registers have.
const B_BLOCK_BYTES: usize = 600 << 10;
/// Rows of A that are packed at once. B is packed again for each such band.
const BAND: usize = 4096;

/// A type that SIMD lanes hold.
pub trait Lane: Float + Pod + Sync {
    /// Terms of K in one pass over C.
    const DEPTH: usize = 2560 / size_of::<Self>();
    /// From one packed row of A to the next. The extra cache line spreads the rows over the cache's sets.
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

const HUGE_PAGE: usize = 2 << 20;

thread_local! {
    /// Mapped during the warm-up, so that timed runs allocate nothing. On huge pages, B's block
    /// spreads evenly over the sets of L2.
    static PACKS: RefCell<Option<MmapMut>> = const { RefCell::new(None) };
}

/// Whether the processor has the 32 vector registers that the tile needs, as AVX-512 and Grace do.
pub fn is_suited() -> bool {
    struct Registers;
    impl WithSimd for Registers {
        type Output = usize;
        fn with_simd<S: Simd>(self, _: S) -> usize {
            S::REGISTER_COUNT
        }
    }
    pulp::Arch::new().dispatch(Registers) >= 32
}

pub fn multiply<T: Lane>(block: Block<T>) -> io::Result<()> {
    let a_bytes = (BAND.min(block.rows.len()) + 8) * T::A_PITCH * size_of::<T>();
    let bytes = (B_BLOCK_BYTES + a_bytes).next_multiple_of(HUGE_PAGE);
    PACKS.with_borrow_mut(|kept| {
        let pages = kept.take().filter(|pages| pages.len() >= bytes).map_or_else(|| map(bytes), Ok)?;
        let (b_pack, a_pack) = kept.insert(pages).split_at_mut(B_BLOCK_BYTES);
        let [a_pack, b_pack] = [a_pack, b_pack].map(bytemuck::cast_slice_mut);
        pulp::Arch::new().dispatch(Packed { block, a_pack, b_pack });
        Ok(())
    })
}

struct Packed<'a, T> {
    block: Block<'a, T>,
    a_pack: &'a mut [T],
    b_pack: &'a mut [T],
}

impl<T: Lane> WithSimd for Packed<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.run::<S, 8, 3>(simd);
    }
}

impl<T: Lane> Packed<'_, T> {
    /// With a register tile of `ROWS` x `VECTORS`.
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S) {
        let Self { mut block, a_pack, b_pack } = self;
        let width = VECTORS * size_of::<T::Vector<S>>() / size_of::<T>();
        let b_room = b_pack.len();
        let depth = block.k.div_ceil(block.k.div_ceil(T::DEPTH));
        for band in pieces(block.rows.clone(), BAND) {
            for terms in pieces(0..block.k, depth) {
                pack(a_pack, [T::A_PITCH, 1], block.a, band.clone(), terms.clone());
                let panel_length = terms.len() * width;
                for cols in pieces(block.cols.clone(), b_room / (T::DEPTH * width) * width) {
                    for (cols, panel) in pieces(cols.clone(), width).zip(b_pack.chunks_mut(panel_length)) {
                        pack(panel, [1, width], block.b, cols, terms.clone());
                    }
                    for (rows, a) in pieces(band.clone(), ROWS).zip(a_pack.chunks(ROWS * T::A_PITCH)) {
                        let mut next_a = a.as_ptr_range().end.cast::<u8>();
                        for (cols, b) in pieces(cols.clone(), width).zip(b_pack.chunks(panel_length)) {
                            let c = (block.c_row(rows.start, cols.clone()).as_ptr(), block.c.pitch);
                            let sums = tile::<S, T, ROWS, VECTORS>(simd, a, b, c, &mut next_a);
                            for (row, sums) in rows.clone().zip(&sums) {
                                store(simd, block.c_row(row, cols.clone()), sums, terms.start > 0);
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Copies part of an operand to where `steps` put each side and each term. What lies past an edge
/// keeps its old values, since its sums are never stored.
#[inline(always)]
fn pack<T: Copy>(
    to: &mut [T],
    steps: [usize; 2],
    from: Operand<T>,
    sides: Range<usize>,
    terms: Range<usize>,
) {
    let first = &from.elements[sides.start * from.side_step + terms.start * from.term_step..];
    // Runs are contiguous in the operand.
    let (runs, length, pitch, [across, along]) = if from.term_step == 1 {
        (sides.len(), terms.len(), from.side_step, steps)
    } else {
        (terms.len(), sides.len(), from.term_step, [steps[1], steps[0]])
    };
    let run = |index: usize| &first[index * pitch..][..length];
    if along == 1 {
        return (0..runs).for_each(|index| to[index * across..][..length].copy_from_slice(run(index)));
    }
    // A transposition, eight runs at a time, so that each write fills neighbouring elements.
    let whole = if across == 1 { runs / 8 * 8 } else { 0 };
    for index in (0..whole).step_by(8) {
        let eight: [&[T]; 8] = std::array::from_fn(|offset| run(index + offset));
        for position in 0..length {
            to[position * along + index..][..8].copy_from_slice(&eight.map(|run| run[position]));
        }
    }
    for index in whole..runs {
        to[index * across..].iter_mut().step_by(along).zip(run(index)).for_each(|(to, from)| *to = *from);
    }
}

/// The product of `ROWS` packed rows of A and one panel of B.
///
/// Meanwhile it fetches its tile of C, and a little of the next rows of A. Asked for all at once,
/// those would stall the multiplication.
#[inline(always)]
fn tile<S: Simd, T: Lane, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    a: &[T],
    b: &[T],
    (c, pitch): (*const T, usize),
    next_a: &mut *const u8,
) -> [[T::Vector<S>; VECTORS]; ROWS] {
    let a = &a[..ROWS * T::A_PITCH];
    let b = bytemuck::cast_slice::<T, T::Vector<S>>(b).as_chunks::<VECTORS>().0;
    let mut sums = [[Zeroable::zeroed(); VECTORS]; ROWS];
    let b = &b[..b.len().min(T::DEPTH)];
    for (part, terms) in pieces(0..b.len(), b.len().div_ceil(ROWS)).enumerate() {
        prefetch(c.wrapping_add(part * pitch).cast(), size_of_val(&sums[0]));
        for term in terms.start..terms.end.min(b.len()) {
            prefetch(b.as_ptr().wrapping_add(term + 8).cast(), size_of_val(&sums[0]));
            prefetch(*next_a, 1);
            *next_a = next_a.wrapping_add(size_of::<T>());
            for (row, sums) in sums.iter_mut().enumerate() {
                let factor = a[row * T::A_PITCH + term].splat(simd);
                for (sum, &b) in sums.iter_mut().zip(&b[term]) {
                    *sum = T::multiply_add(simd, [factor, b, *sum]);
                }
            }
        }
    }
    sums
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

/// Asks for the cache lines of some bytes. Other architectures are left to their own prefetchers.
#[inline(always)]
fn prefetch(_first: *const u8, _bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0.._bytes).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has the instruction, and it faults on no address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(_first.wrapping_add(offset).cast()) };
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    /// Each instruction set is a feature of `pulp`, and without it the code falls back silently.
    #[test]
    fn a_processor_with_avx2_runs_simd_code() {
        let has_simd = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        assert_eq!(!matches!(pulp::Arch::new(), pulp::Arch::Scalar), has_simd);
    }
}
