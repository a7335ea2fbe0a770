//! The CPU's top rung: operands packed for each cache level.
//!
//! A block of B fills about half of L2. A few rows of A stay in L1 while that block streams past them,
//! so each vector of B that is loaded serves every row of the register tile.

use std::{cell::RefCell, io};

use memmap2::MmapMut;
use pulp::{Simd, WithSimd};

use super::{
    Block, Operand, pieces,
    tile::{Lane, Tile, lanes},
};
use crate::device::pages::map;

/// The bytes of K in one pass over C, and of a block of B. Processors with 32 vector registers, as AVX-512 and Grace
/// have, come with an L2 of 1 MiB or more; those with 16 may have half of that.
const WIDE_BLOCKING: [usize; 2] = [2560, B_BLOCK_BYTES];
const NARROW_BLOCKING: [usize; 2] = [4096, 320 << 10];
const B_BLOCK_BYTES: usize = 600 << 10;
/// The stride of A's packed rows: the most of K in any pass, and a cache line that spreads them over the cache's sets.
const A_PITCH_BYTES: usize = 4096 + 64;
/// Rows of A that are packed at once. B is packed again for each such band.
const BAND: usize = 4096;
/// Where B is one panel, packing it again costs little, and a band that stays in L2 gains more.
const NARROW_BAND: usize = 192;

/// An A that is stored along M and spans no more than this is read where it lies.
const COMPACT_BYTES: usize = 128 << 10;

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
    let a_bytes = (BAND.min(block.rows.len()) + 8) * A_PITCH_BYTES;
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
        let width = VECTORS * lanes::<T, S>();
        let [most_terms, b_room] = blocking.map(|bytes| bytes / size_of::<T>());
        let depth = block.k.div_ceil(block.k.div_ceil(most_terms));
        let block_width = b_room / (most_terms * width) * width;
        // Packing A pays only if several blocks of B pass it, or if its terms lie far apart.
        let is_compact =
            block.a.term_step == 1 || block.k * block.a.term_step * size_of::<T>() <= COMPACT_BYTES;
        let packs_a = !is_compact || block.cols.len() > block_width;
        let band_rows = if packs_a && block.cols.len() <= width { NARROW_BAND } else { BAND };
        for band in pieces(block.rows.clone(), band_rows) {
            for terms in pieces(0..block.k, depth) {
                let a = block.a.starting_at(band.start, terms.start);
                let (a, tile_step) = if packs_a {
                    pack_a::<T, ROWS>(a_pack, a, band.len(), terms.len())
                } else {
                    (a, ROWS * a.side_step)
                };
                let panel_length = terms.len() * width;
                for cols in pieces(block.cols.clone(), block_width) {
                    let b = block.b.starting_at(cols.start, terms.start);
                    if b.side_step == 1 {
                        copy_b::<T, S, VECTORS>(simd, b_pack, b, cols.len(), terms.len());
                    } else {
                        for (cols, panel) in pieces(0..cols.len(), width).zip(b_pack.chunks_mut(panel_length))
                        {
                            transpose_b::<T, S>(panel, b.starting_at(cols.start, 0), cols.len(), terms.len());
                        }
                    }
                    for (tile, rows) in pieces(band.clone(), ROWS).enumerate() {
                        let a = Operand { elements: &a.elements[tile * tile_step..], ..a };
                        let panels = pieces(cols.clone(), width).zip(b_pack.chunks(panel_length));
                        for (index, (cols, b)) in panels.enumerate() {
                            let b = &b[..terms.len() * cols.len().next_multiple_of(lanes::<T, S>())];
                            let ahead = tile_step + index.min(ROWS - 1) * tile_step / ROWS;
                            let ahead = a.elements.as_ptr().wrapping_add(ahead);
                            let rows = rows.clone();
                            let adds = terms.start > 0;
                            Tile { a, b, block: &mut block, rows, cols, adds, ahead }
                                .multiply::<S, ROWS>(simd);
                        }
                    }
                }
            }
        }
    }
}

/// Packs the first `rows` and `terms` of A, without transposing them. Returns the first tile's rows, and the distance
/// from one tile to the next.
#[inline(always)]
fn pack_a<'a, T: Copy, const ROWS: usize>(
    to: &'a mut [T],
    from: Operand<T>,
    rows: usize,
    terms: usize,
) -> (Operand<'a, T>, usize) {
    if from.term_step == 1 {
        let pitch = A_PITCH_BYTES / size_of::<T>();
        for (row, to) in to.chunks_mut(pitch).take(rows).enumerate() {
            to[..terms].copy_from_slice(&from.starting_at(row, 0).elements[..terms]);
        }
        return (Operand { elements: to, side_step: pitch, term_step: 1 }, ROWS * pitch);
    }
    let columns = to.as_chunks_mut::<ROWS>().0;
    // Eight terms at a time, so that the writes fill whole cache lines.
    for some_terms in pieces(0..terms, 8) {
        for (tile, rows) in pieces(0..rows, ROWS).enumerate() {
            for term in some_terms.clone() {
                let source = from.starting_at(rows.start, term).elements;
                let column = &mut columns[tile * terms + term];
                match source.first_chunk() {
                    Some(whole) => *column = *whole,
                    None => column[..rows.len()].copy_from_slice(&source[..rows.len()]),
                }
            }
        }
    }
    (Operand { elements: to, side_step: 1, term_step: ROWS }, ROWS * terms)
}

/// Packs the first `cols` and `terms` of a B that is stored along N, in panels of `VECTORS`. The padding of the last
/// panel may hold any values, since its sums are never stored.
#[inline(always)]
fn copy_b<T: Lane, S: Simd, const VECTORS: usize>(
    simd: S,
    to: &mut [T],
    from: Operand<T>,
    cols: usize,
    terms: usize,
) {
    let lanes = lanes::<T, S>();
    let to = bytemuck::cast_slice_mut::<T, T::Vector<S>>(to);
    let whole_panels = cols / (VECTORS * lanes);
    let whole_cols = whole_panels * VECTORS * lanes;
    let (whole, edge) = to.split_at_mut(whole_panels * VECTORS * terms);
    let whole = whole.as_chunks_mut::<VECTORS>().0;
    let edge_vectors = (cols - whole_cols).div_ceil(lanes);
    for term in 0..terms {
        let (panels, rest) = from.starting_at(0, term).elements.split_at(whole_cols);
        let panels = bytemuck::cast_slice::<T, T::Vector<S>>(panels).as_chunks::<VECTORS>().0;
        for (index, panel) in panels.iter().enumerate() {
            whole[index * terms + term] = *panel;
        }
        for (to, source) in edge[term * edge_vectors..][..edge_vectors].iter_mut().zip(rest.chunks(lanes)) {
            let is_whole = source.len() == lanes;
            *to = if is_whole { bytemuck::cast_slice(source)[0] } else { T::load(simd, source) };
        }
    }
}

/// Packs the first `cols` and `terms` of a B that is stored along K, as one panel. It takes eight columns at a time,
/// so that each write fills neighbouring elements.
#[inline(always)]
fn transpose_b<T: Lane, S: Simd>(to: &mut [T], from: Operand<T>, cols: usize, terms: usize) {
    let width = cols.next_multiple_of(lanes::<T, S>());
    let column = |col: usize| &from.elements[col * from.side_step..][..terms];
    let whole = cols / 8 * 8;
    for col in (0..whole).step_by(8) {
        let eight: [&[T]; 8] = std::array::from_fn(|offset| column(col + offset));
        for term in 0..terms {
            to[term * width + col..][..8].copy_from_slice(&eight.map(|column| column[term]));
        }
    }
    for col in whole..cols {
        for (to, from) in to[col..].iter_mut().step_by(width).zip(column(col)) {
            *to = *from;
        }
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
