//! Typed access to matrices in host memory.

use std::{ops::Range, slice};

use crate::device::{Matrix, Raw};

pub fn bytes_of(matrix: &Matrix) -> Vec<u8> {
    // SAFETY: a view lies inside its mapping, which it keeps alive, and no kernel is running.
    unsafe { slice::from_raw_parts(matrix.raw().address as *const u8, matrix.extent()) }.to_vec()
}

pub fn write_bytes(matrix: &Matrix, bytes: &[u8]) {
    // SAFETY: as for `bytes_of`.
    let all = unsafe { slice::from_raw_parts_mut(matrix.raw().address as *mut u8, matrix.extent()) };
    all[..bytes.len()].copy_from_slice(bytes);
}

/// Some columns of one row.
///
/// # Safety
/// `matrix` is a live host view with elements of type `T`, and no thread writes these meanwhile.
pub unsafe fn row<'a, T>(matrix: Raw, row: usize, cols: Range<usize>) -> &'a [T] {
    assert!(row < matrix.rows && cols.end <= matrix.cols);
    // SAFETY: the assertion keeps the slice inside the view; the caller answers for the rest.
    unsafe {
        let first = (matrix.address as *const T).add(row * matrix.pitch + cols.start);
        slice::from_raw_parts(first, cols.len())
    }
}

/// Some columns of one row, to write.
///
/// # Safety
/// As for [`row`], and nothing else reads these elements meanwhile.
pub unsafe fn row_mut<'a, T>(matrix: Raw, row: usize, cols: Range<usize>) -> &'a mut [T] {
    assert!(row < matrix.rows && cols.end <= matrix.cols);
    // SAFETY: the assertion keeps the slice inside the view; the caller answers for the rest.
    unsafe {
        let first = (matrix.address as *mut T).add(row * matrix.pitch + cols.start);
        slice::from_raw_parts_mut(first, cols.len())
    }
}
