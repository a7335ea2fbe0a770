//! A rank's compute threads, with work divided the same way every time so that each works on the pages that it first touched.

use std::{ops::Range, sync::Arc};

use anyhow::Result;

use super::crew::Crew;

/// One thread per core. A rank with one core uses the calling thread.
#[derive(Clone)]
pub struct Threads {
    crew: Option<Arc<Crew>>,
    size: usize,
}

/// Part `index` of `parts` near-equal parts of `0..length`, cut at multiples of `unit`.
pub fn share(length: usize, unit: usize, index: usize, parts: usize) -> Range<usize> {
    let cut = |index: usize| (length.div_ceil(unit) * index / parts * unit).min(length);
    cut(index)..cut(index + 1)
}

impl Threads {
    /// Only the calling thread.
    pub const CALLER: Self = Self { crew: None, size: 1 };

    pub fn new(threads: usize, pin: &(dyn Fn(usize) + Sync)) -> Result<Self> {
        if threads <= 1 {
            return Ok(Self::CALLER);
        }
        Ok(Self { crew: Some(Arc::new(Crew::new(threads, pin)?)), size: threads })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// `size` of its threads, evenly spaced.
    pub fn only(&self, size: usize) -> Self {
        Self { size, ..self.clone() }
    }

    /// Runs `task` once on every thread, with that thread's index.
    pub fn each<T: Send>(&self, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        match &self.crew {
            Some(crew) => crew.each(self.size, task),
            None => vec![task(0)],
        }
    }

    /// Gives each thread its rows and columns of a matrix: whole rows, unless there are too few.
    pub fn split<T: Send>(
        &self,
        [rows, cols]: [usize; 2],
        task: impl Fn(Range<usize>, Range<usize>) -> T + Sync,
    ) -> Vec<T> {
        /// A whole number of pages and of strips, in either type.
        const COLUMNS: usize = 1024;
        let threads = self.size();
        self.each(|index| {
            if rows >= threads {
                task(share(rows, 1, index, threads), 0..cols)
            } else {
                task(0..rows, share(cols, COLUMNS, index, threads))
            }
        })
    }
}
