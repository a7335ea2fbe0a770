//! Tiles of tensors and of scores, and the three GEMMs between them. The `gemm` crate does the arithmetic.

use std::{marker::PhantomData, ops::Range};

use num_traits::Float;

use crate::device::{
    Raw,
    cpu::memory::{row, row_mut},
};

/// Tokens in a tile. Two tiles of scores and their operands fit in L2.
pub const SIDE: usize = 128;

/// Some rows and columns of a tensor.
pub struct Tile<T> {
    raw: Raw,
    element: PhantomData<T>,
}

/// A value for each pair of a tile of queries and a tile of keys.
pub struct Scores<T> {
    values: [[T; SIDE]; SIDE],
    queries: usize,
    keys: usize,
}

/// A GEMM's operand, stored in either order.
struct Strided<T> {
    first: *const T,
    rows: usize,
    cols: usize,
    row_step: usize,
    col_step: usize,
}

impl<T> Strided<T> {
    fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows, row_step: self.col_step, col_step: self.row_step, ..self }
    }
}

impl<T: Float + 'static> Tile<T> {
    /// # Safety
    /// `tensor` is a host view of `T` that outlives the tile. No other thread writes these elements meanwhile, or reads
    /// them if the tile is written.
    pub unsafe fn new(tensor: Raw, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= tensor.rows && cols.end <= tensor.cols);
        let address = tensor.address + (rows.start * tensor.pitch + cols.start) * size_of::<T>();
        Self { raw: Raw { address, rows: rows.len(), cols: cols.len(), ..tensor }, element: PhantomData }
    }

    pub fn row(&self, index: usize) -> &[T] {
        // SAFETY: the caller of `new` answers for it.
        unsafe { row(self.raw, index, 0..self.raw.cols) }
    }

    pub fn row_mut(&mut self, index: usize) -> &mut [T] {
        // SAFETY: the caller of `new` answers for it.
        unsafe { row_mut(self.raw, index, 0..self.raw.cols) }
    }

    pub fn zeroed(mut self) -> Self {
        (0..self.raw.rows).for_each(|index| self.row_mut(index).fill(T::zero()));
        self
    }

    fn strided(&self) -> Strided<T> {
        let Raw { address, rows, cols, pitch } = self.raw;
        Strided { first: address as *const T, rows, cols, row_step: pitch, col_step: 1 }
    }

    /// Adds `scores` times a tile of keys' rows to this tile of queries' rows.
    pub fn add_product(&mut self, scores: &Scores<T>, of_keys: &Self) {
        self.multiply(true, T::one(), scores.strided(), of_keys.strided());
    }

    /// Adds `scores`ᵀ times a tile of queries' rows to this tile of keys' rows.
    pub fn add_transposed_product(&mut self, scores: &Scores<T>, of_queries: &Self) {
        self.multiply(true, T::one(), scores.strided().transposed(), of_queries.strided());
    }

    /// Writes `factor` A B, or `adds` it.
    fn multiply(&mut self, adds: bool, factor: T, a: Strided<T>, b: Strided<T>) {
        assert!(a.rows == self.raw.rows && b.cols == self.raw.cols && a.cols == b.rows);
        // SAFETY: the sizes and strides are those of live tiles, of which this one is borrowed to be written.
        unsafe {
            gemm::gemm(
                a.rows,
                b.cols,
                a.cols,
                self.raw.address as *mut T,
                1,
                self.raw.pitch as isize,
                adds,
                a.first,
                a.col_step as isize,
                a.row_step as isize,
                b.first,
                b.col_step as isize,
                b.row_step as isize,
                T::one(),
                factor,
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
    }
}

impl<T: Float + 'static> Scores<T> {
    pub fn new() -> Self {
        Self { values: [[T::zero(); SIDE]; SIDE], queries: 0, keys: 0 }
    }

    /// Becomes `factor` times the dot product of each query's row with each key's row.
    pub fn set_product(&mut self, factor: T, of_queries: &Tile<T>, of_keys: &Tile<T>) {
        self.queries = of_queries.raw.rows;
        self.keys = of_keys.raw.rows;
        let all = Raw { address: self.values.as_mut_ptr() as usize, rows: SIDE, cols: SIDE, pitch: SIDE };
        // SAFETY: the view is `values`, which is borrowed to be written.
        let mut tile = unsafe { Tile::new(all, 0..self.queries, 0..self.keys) };
        tile.multiply(false, factor, of_queries.strided(), of_keys.strided().transposed());
    }

    /// Each query's values.
    pub fn rows_mut(&mut self) -> impl Iterator<Item = &mut [T]> {
        self.values[..self.queries].iter_mut().map(|row| &mut row[..self.keys])
    }

    fn strided(&self) -> Strided<T> {
        let first = self.values.as_flattened().as_ptr();
        Strided { first, rows: self.queries, cols: self.keys, row_step: SIDE, col_step: 1 }
    }
}
