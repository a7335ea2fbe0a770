//! Row-major views of device memory.

use std::{ops::Range, rc::Rc};

use anyhow::Result;

use super::{Device, Work};
use crate::{error::skip, reference::Span, types::Dtype};

/// Rows start on multiples of this many bytes, as TMA and 16-byte loads need.
const ROW_ALIGNMENT: usize = 16;

/// Memory on a device, freed on drop.
pub trait Allocation {
    fn address(&self) -> usize;

    fn bytes(&self) -> usize;
}

/// A view without its owner, as kernels take it. `kernels/common/matrix.cuh` has the same layout.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Raw {
    pub address: usize,
    pub rows: usize,
    pub cols: usize,
    /// Elements from one row to the next.
    pub pitch: usize,
}

/// A view that keeps its memory alive. Views of one allocation may overlap.
#[derive(Clone)]
pub struct Matrix {
    allocation: Rc<dyn Allocation>,
    raw: Raw,
    dtype: Dtype,
}

fn pitch(cols: usize, dtype: Dtype) -> usize {
    cols.next_multiple_of(ROW_ALIGNMENT / dtype.bytes())
}

impl Matrix {
    /// The bytes that [`Matrix::new`] takes, or `usize::MAX` if that many cannot be counted.
    pub fn footprint([rows, cols]: [usize; 2], dtype: Dtype) -> usize {
        rows.saturating_mul(pitch(cols, dtype) * dtype.bytes())
    }

    /// Allocates a matrix with undefined contents.
    pub fn new(device: &dyn Device, [rows, cols]: [usize; 2], dtype: Dtype) -> Result<Self> {
        let bytes = Self::footprint([rows, cols], dtype);
        if bytes > isize::MAX as usize {
            skip!("a {rows}x{cols} matrix exceeds the address space");
        }
        Ok(Self::within(device.allocate(bytes.max(ROW_ALIGNMENT))?, 0, [rows, cols], dtype))
    }

    /// A matrix that starts `offset` bytes into an allocation. Panics if it does not fit.
    pub fn within(
        allocation: Rc<dyn Allocation>,
        offset: usize,
        [rows, cols]: [usize; 2],
        dtype: Dtype,
    ) -> Self {
        assert!(offset + Self::footprint([rows, cols], dtype) <= allocation.bytes());
        let raw = Raw { address: allocation.address() + offset, rows, cols, pitch: pitch(cols, dtype) };
        Self { allocation, raw, dtype }
    }

    /// A matrix of the same size and type in pinned host memory.
    pub fn pinned_twin(&self, device: &dyn Device) -> Result<Self> {
        Ok(Self::within(
            device.allocate_pinned(self.padded_bytes().max(ROW_ALIGNMENT))?,
            0,
            [self.rows(), self.cols()],
            self.dtype,
        ))
    }

    /// A copy of every `step`th column, or with a step of 1 the matrix itself.
    pub fn every_nth_column(&self, device: &dyn Device, step: usize) -> Result<Self> {
        if step == 1 {
            return Ok(self.clone());
        }
        let target = Self::new(device, [self.rows(), self.cols().div_ceil(step)], self.dtype)?;
        device.run(&Work::SelectColumns { source: self.clone(), step, target: target.clone() })?;
        Ok(target)
    }

    /// The first element of an fp32 matrix, once the main queue has drained.
    pub fn first_fp32(&self, device: &dyn Device) -> Result<f32> {
        Ok(bytemuck::pod_read_unaligned(&device.download(&self.part(0..1, 0..1))?))
    }

    pub fn allocation(&self) -> &Rc<dyn Allocation> {
        &self.allocation
    }

    pub fn raw(&self) -> Raw {
        self.raw
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn rows(&self) -> usize {
        self.raw.rows
    }

    pub fn cols(&self) -> usize {
        self.raw.cols
    }

    pub fn is_empty(&self) -> bool {
        self.rows() == 0 || self.cols() == 0
    }

    /// The largest power of two, up to 256, that divides the first element's address.
    pub fn alignment(&self) -> usize {
        1 << (self.raw.address | 256).trailing_zeros()
    }

    /// Bytes from the first element to the end of the last.
    pub fn extent(&self) -> usize {
        let elements = self.rows().checked_sub(1).map_or(0, |rows| rows * self.raw.pitch + self.cols());
        elements * self.dtype.bytes()
    }

    /// The elements of its rows, with the padding at their ends.
    pub fn padded_elements(&self) -> usize {
        self.rows() * self.raw.pitch
    }

    pub fn padded_bytes(&self) -> usize {
        self.padded_elements() * self.dtype.bytes()
    }

    /// The `index`th of `count` equal blocks of rows.
    pub fn block(&self, index: usize, count: usize) -> Self {
        let height = self.rows() / count;
        self.part(index * height..(index + 1) * height, 0..self.cols())
    }

    /// Some rows and columns of this view. Panics if they lie outside it.
    pub fn part(&self, rows: impl Into<Span>, cols: Range<usize>) -> Self {
        let rows: Span = rows.into();
        let rows_fit = rows.count == 0 || rows.at(rows.count - 1) < self.rows();
        assert!(rows_fit && cols.end <= self.cols(), "{rows:?} x {cols:?} is outside {:?}", self.raw);
        let raw = Raw {
            address: self.raw.address + (rows.start * self.raw.pitch + cols.start) * self.dtype.bytes(),
            rows: rows.count,
            cols: cols.len(),
            pitch: self.raw.pitch * rows.step,
        };
        Self { allocation: Rc::clone(&self.allocation), raw, dtype: self.dtype }
    }
}
