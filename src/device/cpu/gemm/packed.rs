//! The CPU's top rung: a GEMM blocked for each cache level.
//!
//! A block of B stays in L2. A strip of a few rows of A stays in L1 while that block streams past it, so each vector of
//! B that is loaded serves every row of the register tile. An operand is packed only where that pays, and the tiles
//! prefetch what comes next, so that a narrow GEMM reads memory while it multiplies.

use std::{cell::RefCell, io, ops::Range};

use memmap2::MmapMut;
use pulp::{Arch, Simd, WithSimd};

use super::{
    Block,
    pack::{Strips, column_pieces, pack_a, pack_b},
    pieces,
    prefetch::{Ahead, Lines},
    tile::{Lane, TURN, Tile, lanes},
};
use crate::device::pages::map;

/// The bytes of K in one pass over C, and of a block of B. Processors with 32 vector registers, as AVX-512 and Grace
/// have, come with an L2 of 1 MiB or more; those with 16 may have half of that.
const WIDE_BLOCKING: [usize; 2] = [2560, B_BLOCK_BYTES];
const NARROW_BLOCKING: [usize; 2] = [4096, 320 << 10];
const B_BLOCK_BYTES: usize = 600 << 10;

/// Up to this many rows, reading B takes a good part of the time. Its blocks are then small, and L2 holds the next too.
const FEW_ROWS: usize = 256;
const SMALL_B_BLOCK_BYTES: usize = 64 << 10;
/// Up to these rows for B, and tiles side by side for A, each element is used too seldom for packing to pay.
const UNPACKED_B_ROWS: usize = 128;
const UNPACKED_A_TILES: usize = 4;
/// The most terms in a pass over a small block of B that is stored along N, and over an A that is stored along M. Each
/// term has cache lines of its own there.
const B_TERMS: usize = 128;
const A_TERMS: usize = 256;
/// Such an A is prefetched and packed this many strips at a time, so that each term fills whole lines.
const A_STRIPS: usize = 4;

/// For a block of B and some strips of A. On a huge page, the block spreads evenly over the sets of L2.
const PACK_BYTES: usize = 2 << 20;

thread_local! {
    /// Mapped during the warm-up, so that timed runs allocate nothing.
    static PACKS: RefCell<Option<MmapMut>> = const { RefCell::new(None) };
}

/// `arch` must have SIMD, and the block be at least a vector wide.
pub fn multiply<T: Lane>(arch: Arch, block: Block<T>) -> io::Result<()> {
    PACKS.with_borrow_mut(|kept| {
        let pages = kept.take().map_or_else(|| map(PACK_BYTES), Ok)?;
        let (b_pack, a_pack) = kept.insert(pages).split_at_mut(B_BLOCK_BYTES);
        let [a_pack, b_pack] = [a_pack, b_pack].map(bytemuck::cast_slice_mut);
        arch.dispatch(Packed { block, a_pack, b_pack });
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
    /// The GEMM with a register tile of `ROWS` x `VECTORS`.
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S, blocking: [usize; 2]) {
        let Self { block, a_pack, b_pack } = self;
        let lanes = lanes::<T, S>();
        let (depth, width) = block.b_block_size(VECTORS * lanes, blocking);
        for terms in pieces(0..block.k, depth) {
            for cols in column_pieces(block.cols.clone(), lanes, width) {
                let mut b = Strips::in_place(block.b.starting_at(cols.start, terms.start));
                if block.b.side_step != 1 || block.rows.len() > UNPACKED_B_ROWS {
                    b = pack_b::<T, S, VECTORS>(simd, b_pack, b.first, cols.len(), terms.len());
                }
                let is_last = cols.end == block.cols.end;
                let (col, term) =
                    if is_last { (block.cols.start, terms.end) } else { (cols.end, terms.start) };
                let mut next_b = Lines::default();
                if block.rows.len() <= FEW_ROWS && term < block.k {
                    let next = block.b.starting_at(col, term);
                    next_b = next.lines(width.min(block.cols.end - col), depth.min(block.k - term));
                }
                block.pass::<S, ROWS, VECTORS>(simd, a_pack, b, next_b, cols, terms.clone());
            }
        }
    }
}

impl<T: Lane> Block<'_, T> {
    /// The terms and the columns of a block of B.
    #[inline(always)]
    fn b_block_size(&self, tile_width: usize, [pass_bytes, b_bytes]: [usize; 2]) -> (usize, usize) {
        let has_few_rows = self.rows.len() <= FEW_ROWS;
        let most_terms = if has_few_rows && self.b.term_step != 1 {
            B_TERMS
        } else if self.a.term_step != 1 {
            A_TERMS
        } else {
            pass_bytes / size_of::<T>()
        };
        let depth = self.k.div_ceil(self.k.div_ceil(most_terms));
        let room = if has_few_rows { SMALL_B_BLOCK_BYTES } else { b_bytes } / size_of::<T>();
        // With few terms, the strips of C that are on their way need the room.
        let tiles = room / (depth.max(B_TERMS) * tile_width);
        (depth, tiles.max(1) * tile_width)
    }

    /// Multiplies every strip of A by one block of B, and prefetches the lines of the next.
    #[inline(always)]
    fn pass<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        a_pack: &mut [T],
        b: Strips<T>,
        next_b: Lines,
        cols: Range<usize>,
        terms: Range<usize>,
    ) {
        let lanes = lanes::<T, S>();
        let c = self.c;
        let tiles = cols.len().div_ceil(VECTORS * lanes);
        let is_along_m = self.a.term_step != 1;
        let band_strips = if is_along_m { A_STRIPS } else { 1 };
        let strip_turns = tiles * terms.len().div_ceil(TURN);
        let mut ahead =
            Ahead { b: next_b.over(self.rows.len().div_ceil(ROWS) * strip_turns), ..Ahead::default() };
        for band in pieces(self.rows.clone(), band_strips * ROWS) {
            if band.end < self.rows.end {
                let next_rows = band.len().min(self.rows.end - band.end);
                let next_a = self.a.starting_at(band.end, terms.start).lines(next_rows, terms.len());
                ahead.a = next_a.over(band_strips * strip_turns);
            }
            let mut a = Strips::in_place(self.a.starting_at(band.start, terms.start));
            if is_along_m && tiles > UNPACKED_A_TILES {
                a = pack_a::<T, ROWS>(a_pack, a.first, band.len(), terms.len());
            }
            for (strip, rows) in pieces(band, ROWS).enumerate() {
                let next_c = (c.address as *const T).wrapping_add(rows.end * c.pitch + cols.start);
                let next_rows = ROWS.min(self.rows.end - rows.end);
                ahead.c = Lines::new(next_c, next_rows, cols.len(), c.pitch).over(strip_turns);
                let a = a.strip(strip, strip * ROWS);
                for (index, own) in column_pieces(cols.clone(), lanes, VECTORS * lanes).enumerate() {
                    let mut tile = Tile {
                        a,
                        b: b.strip(index, own.start - cols.start),
                        terms: terms.len(),
                        c,
                        rows: rows.clone(),
                        cols: own,
                        adds: terms.start > 0,
                        ahead: &mut ahead,
                    };
                    // SAFETY: the tile lies in this thread's block of C.
                    unsafe { tile.multiply::<S, ROWS, VECTORS>(simd) };
                }
            }
        }
    }
}
