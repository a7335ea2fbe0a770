//! The CPU's top rung: operands packed for each cache level.
//!
//! A block of B fills about half of L2. A few rows of A stay in L1 while that block streams past them,
//! so each vector of B that is loaded serves every row of the register tile.

use std::{cell::RefCell, io, ops::Range};

use memmap2::MmapMut;
use pulp::{Simd, WithSimd};

use super::{
    Block, Operand, pieces,
    tile::{Lane, Tile},
};
use crate::device::pages::map;

/// The bytes of K in one pass over C, and of a block of B. Processors with 32 vector registers, as AVX-512 and Grace
/// have, come with an L2 of 1 MiB or more; those with 16 may have half of that.
const WIDE_BLOCKING: [usize; 2] = [2560, B_BLOCK_BYTES];
const NARROW_BLOCKING: [usize; 2] = [4096, 320 << 10];
const B_BLOCK_BYTES: usize = 600 << 10;
/// Rows of A that are packed at once. B is packed again for each such band.
const BAND: usize = 4096;

const HUGE_PAGE: usize = 2 << 20;

thread_local! {
    /// Mapped during the warm-up, so that timed runs allocate nothing. On huge pages, B's block
    /// spreads evenly over the sets of L2.
    static PACKS: RefCell<Option<MmapMut>> = const { RefCell::new(None) };
}

/// Whether the processor has SIMD instructions that the tile can use.
pub fn is_suited() -> bool {
    !matches!(pulp::Arch::new(), pulp::Arch::Scalar)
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
        if S::REGISTER_COUNT >= 32 {
            self.run::<S, 8, 3>(simd, WIDE_BLOCKING);
        } else {
            self.run::<S, 6, 2>(simd, NARROW_BLOCKING);
        }
    }
}

impl<T: Lane> Packed<'_, T> {
    /// The packed GEMM with a register tile of `ROWS` x `VECTORS`.
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S, blocking: [usize; 2]) {
        let Self { mut block, a_pack, b_pack } = self;
        let width = VECTORS * size_of::<T::Vector<S>>() / size_of::<T>();
        let [most_terms, b_room] = blocking.map(|bytes| bytes / size_of::<T>());
        let depth = block.k.div_ceil(block.k.div_ceil(most_terms));
        for band in pieces(block.rows.clone(), BAND) {
            for terms in pieces(0..block.k, depth) {
                pack(a_pack, [T::A_PITCH, 1], block.a, band.clone(), terms.clone());
                let panel_length = terms.len() * width;
                for cols in pieces(block.cols.clone(), b_room / (most_terms * width) * width) {
                    for (cols, panel) in pieces(cols.clone(), width).zip(b_pack.chunks_mut(panel_length)) {
                        pack(panel, [1, width], block.b, cols, terms.clone());
                    }
                    for (rows, a) in pieces(band.clone(), ROWS).zip(a_pack.chunks(ROWS * T::A_PITCH)) {
                        let panels = pieces(cols.clone(), width).zip(b_pack.chunks(panel_length));
                        for (index, (cols, b)) in panels.enumerate() {
                            let ahead = a.as_ptr_range().end.wrapping_add(index.min(ROWS - 1) * T::A_PITCH);
                            let rows = rows.clone();
                            let adds = terms.start > 0;
                            Tile::<T, ROWS, VECTORS> { a, b, block: &mut block, rows, cols, adds, ahead }
                                .multiply(simd);
                        }
                    }
                }
            }
        }
    }
}

/// Packs part of an operand, with `steps` as the strides along M or N and along K. The padding past an edge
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

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    /// Each instruction set is a feature of `pulp`, and without it the code falls back silently.
    #[test]
    fn a_processor_with_avx2_runs_simd_code() {
        let has_simd = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        assert_eq!(super::is_suited(), has_simd);
    }
}
