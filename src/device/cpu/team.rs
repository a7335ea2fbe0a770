//! A rank's compute threads, with work divided the same way every time so that first touch holds.

use std::ops::Range;

use anyhow::Result;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// One thread a core. A team of one is the calling thread.
pub struct Team {
    pool: Option<ThreadPool>,
}

/// Part `index` of `parts` near-equal parts of `0..length`, cut at multiples of `unit`.
pub fn share(length: usize, unit: usize, index: usize, parts: usize) -> Range<usize> {
    let cut = |index: usize| (length.div_ceil(unit) * index / parts * unit).min(length);
    cut(index)..cut(index + 1)
}

impl Team {
    pub fn new(threads: usize, pin: &(dyn Fn(usize) + Sync)) -> Result<Self> {
        if threads <= 1 {
            return Ok(Self { pool: None });
        }
        let name = |index: usize| format!("tpbench-{index}");
        let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(name).build()?;
        pool.broadcast(|thread| pin(thread.index()));
        Ok(Self { pool: Some(pool) })
    }

    pub fn size(&self) -> usize {
        self.pool.as_ref().map_or(1, ThreadPool::current_num_threads)
    }

    /// Runs `task` once on every thread, with that thread's index.
    pub fn each<T: Send>(&self, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        match &self.pool {
            Some(pool) => pool.broadcast(|thread| task(thread.index())),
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
