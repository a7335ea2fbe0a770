//! Host memory, and typed access to the matrices in it.

use std::{io, ops::Range, rc::Rc, slice};

use anyhow::Result;
use memmap2::{Advice, MmapMut, MmapRaw};
use sysinfo::System;

use crate::{
    device::{Allocation, Matrix, Raw},
    error::skip,
    terms::format_bytes,
};

impl Allocation for MmapRaw {
    fn address(&self) -> usize {
        self.as_mut_ptr() as usize
    }

    fn bytes(&self) -> usize {
        self.len()
    }
}

/// Maps fresh pages. Each lands on the NUMA node of the thread that first writes it.
pub fn map(bytes: usize) -> io::Result<MmapMut> {
    let pages = MmapMut::map_anon(bytes)?;
    // Without huge pages the memory still works, so a refusal is no error.
    let _ = pages.advise(Advice::HugePage);
    Ok(pages)
}

pub fn allocate(bytes: usize) -> Result<Rc<dyn Allocation>> {
    match map(bytes) {
        Ok(pages) => Ok(Rc::new(MmapRaw::from(pages))),
        Err(error) => skip!("cannot allocate {} of host memory: {error}", format_bytes(bytes)),
    }
}

/// Host memory that the node's ranks can take between them.
pub fn free_host_bytes() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    let limit = system.cgroup_limits().map(|group| group.total_memory.saturating_sub(group.rss));
    system.available_memory().min(limit.unwrap_or(u64::MAX)) as usize
}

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
