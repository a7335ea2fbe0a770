//! Copying parts of A and B into the order in which the tiles read them.

use std::{ops::Range, slice};

use bytemuck::Zeroable;
use pulp::Simd;

use super::{
    Operand, pieces,
    tile::{Lane, lanes},
};

/// A part of A or B, as strips that each hold a tile's rows or columns.
#[derive(Clone, Copy)]
pub struct Strips<'a, T> {
    pub first: Operand<'a, T>,
    /// The elements from one strip to the next, if they are packed.
    spacing: Option<usize>,
}

impl<'a, T: Copy> Strips<'a, T> {
    pub fn in_place(first: Operand<'a, T>) -> Self {
        Self { first, spacing: None }
    }

    /// Strip number `index`, which begins at row or column `side`.
    #[inline(always)]
    pub fn strip(&self, index: usize, side: usize) -> Operand<'a, T> {
        let offset = self.spacing.map_or(side * self.first.side_step, |spacing| index * spacing);
        Operand { elements: &self.first.elements[offset..], ..self.first }
    }
}

/// Packs the first `rows` and `terms` of an A that is stored along M, where all terms can fall into one set of L1.
#[inline(always)]
pub fn pack_a<'a, T: Copy, const ROWS: usize>(
    to: &'a mut [T],
    from: Operand<T>,
    rows: usize,
    terms: usize,
) -> Strips<'a, T> {
    // Nor should the strips begin in one set.
    let spacing = terms + 1;
    let columns = to.as_chunks_mut::<ROWS>().0;
    for term in 0..terms {
        let (whole, rest) = from.starting_at(0, term).elements[..rows].as_chunks();
        for (strip, column) in whole.iter().enumerate() {
            columns[strip * spacing + term] = *column;
        }
        if !rest.is_empty() {
            columns[whole.len() * spacing + term][..rest.len()].copy_from_slice(rest);
        }
    }
    Strips { first: Operand { elements: to, side_step: 1, term_step: ROWS }, spacing: Some(spacing * ROWS) }
}

/// `cols` in pieces of at most `most`. The last takes a vector from the one before rather than be only one, or less.
#[inline(always)]
pub fn column_pieces(cols: Range<usize>, lanes: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let Range { start, end } = cols;
    let cut = move |at: usize| if start < at && at < end && end - at <= lanes { at - lanes } else { at };
    pieces(cols, most).map(move |piece| cut(piece.start)..cut(piece.end))
}

/// Packs the first `cols` and `terms` of B, in strips of `VECTORS`.
#[inline(always)]
pub fn pack_b<'a, T: Lane, S: Simd, const VECTORS: usize>(
    simd: S,
    to: &'a mut [T],
    from: Operand<T>,
    cols: usize,
    terms: usize,
) -> Strips<'a, T> {
    let lanes = lanes::<T, S>();
    let width = VECTORS * lanes;
    let pitch = width.min(cols.next_multiple_of(lanes));
    for (cols, strip) in column_pieces(0..cols, lanes, width).zip(to.chunks_mut(terms * pitch)) {
        let from = from.starting_at(cols.start, 0);
        if from.side_step == 1 {
            for (term, to) in strip.chunks_exact_mut(pitch).take(terms).enumerate() {
                let from = &from.starting_at(0, term).elements[..cols.len()];
                for vector in 0..VECTORS {
                    let col = (vector * lanes).min(cols.len() - lanes);
                    to[col..][..lanes].copy_from_slice(&from[col..][..lanes]);
                }
            }
        } else {
            for col in (0..cols.len()).step_by(lanes) {
                let col = col.min(cols.len() - lanes);
                transpose(simd, &mut strip[col..], pitch, from.starting_at(col, 0), terms);
            }
        }
    }
    Strips { first: Operand { elements: to, side_step: 1, term_step: pitch }, spacing: Some(terms * pitch) }
}

/// Writes a vector for each of the first `terms` of a B that is stored along K, `pitch` apart.
#[inline(always)]
fn transpose<T: Lane, S: Simd>(simd: S, to: &mut [T], pitch: usize, from: Operand<T>, terms: usize) {
    let lanes = lanes::<T, S>();
    let side = 16 / size_of::<T>();
    assert!(from.holds(lanes, terms));
    let whole = terms / side * side;
    for term in (0..whole).step_by(side) {
        let mut squares: T::Squares<S> = Zeroable::zeroed();
        let rows: &mut [[u32; 4]] = bytemuck::cast_slice_mut(slice::from_mut(&mut squares));
        for col in 0..lanes {
            // SAFETY: the assertion covers every column and term.
            let row = unsafe {
                from.elements.as_ptr().add(col * from.side_step + term).cast::<[u32; 4]>().read_unaligned()
            };
            rows[col % side * (lanes / side) + col / side] = row;
        }
        let squares = [T::transpose(simd, squares)];
        for (offset, vector) in bytemuck::cast_slice::<_, T>(&squares).chunks_exact(lanes).enumerate() {
            to[(term + offset) * pitch..][..lanes].copy_from_slice(vector);
        }
    }
    for term in whole..terms {
        for (col, to) in to[term * pitch..][..lanes].iter_mut().enumerate() {
            *to = *from.at(col, term);
        }
    }
}
