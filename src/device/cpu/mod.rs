//! The CPU as a device: pinned threads, SIMD and first touch.

mod attention;
mod background;
pub mod blas;
mod crew;
mod fp8;
mod gemm;
mod memory;
mod per_token;
mod reference;
mod rows;
mod stream;
mod threads;

use std::{any::Any, cell::Cell, rc::Rc, time::Instant};

use anyhow::{Context, Result};
pub use background::Background;

pub use self::{
    gemm::Lane,
    memory::{row, row_mut},
    threads::Threads,
};
use super::{
    Allocation, Deviation, Device, Event, Gemm, Launch, Matrix, Queue, Work, clock, in_order, pages,
};
use crate::{
    error::skip,
    report::{DeviceInfo, Resolved},
    types::{Dtype, Memory, Shape},
};

/// A rank's cores.
pub struct Cpu {
    info: DeviceInfo,
    pool: Rc<Threads>,
    background: Rc<Background>,
}

impl Cpu {
    /// Starts `threads` threads, each of which first calls `pin` with its index.
    pub fn new(info: DeviceInfo, threads: usize, pin: &(dyn Fn(usize) + Sync)) -> Result<Self> {
        Ok(Self { info, pool: Rc::new(Threads::new(threads, pin)?), background: Rc::default() })
    }

    pub fn threads(&self) -> Rc<Threads> {
        Rc::clone(&self.pool)
    }

    /// The tasks of every queue but the main one.
    pub fn background(&self) -> Rc<Background> {
        Rc::clone(&self.background)
    }
}

/// Some of a rank's threads. Unlike a device it can be sent to another thread, and become a device there.
pub struct Cores {
    info: DeviceInfo,
    pool: Threads,
}

impl Cores {
    pub fn count(&self) -> usize {
        self.pool.size()
    }

    pub fn only(&self, threads: usize) -> Result<Self> {
        if threads > self.count() {
            skip!("the rank has {} core(s): use fewer --threads, or give it more", self.count());
        }
        Ok(Self { info: self.info.clone(), pool: self.pool.only(threads) })
    }

    pub fn device(self) -> Rc<dyn Device> {
        Rc::new(Cpu { info: self.info, pool: Rc::new(self.pool), background: Rc::default() })
    }
}

/// Fails with a `Skip` for the types that only GPUs have.
fn require_native(dtype: Dtype) -> Result<()> {
    if !matches!(dtype, Dtype::Fp32 | Dtype::Fp64) {
        skip!("the CPU runs fp32 and fp64, not {dtype}");
    }
    Ok(())
}

struct Job {
    pool: Rc<Threads>,
    background: Rc<Background>,
    work: Work,
}

impl Job {
    /// While tasks are in the background, a GEMM runs in panels, and they advance in between. Each panel packs
    /// one operand again, so the longer side is the one to cut.
    fn multiply(&self, gemm: &Gemm) -> Result<()> {
        const PANELS: usize = 8;
        const THINNEST_PANEL: usize = 192;
        let Shape { m, n, .. } = gemm.shape();
        let length = m.max(n);
        let mut first = 0;
        while first < length {
            let thickness = length.div_ceil(PANELS).next_multiple_of(THINNEST_PANEL);
            let end = if self.background.is_idle() { length } else { length.min(first + thickness) };
            let panel = if m >= n { gemm.part(first..end, 0..n) } else { gemm.part(0..m, first..end) };
            gemm::run(&self.pool, &panel)?;
            self.background.advance();
            first = end;
        }
        gemm.epilogue.iter().for_each(|epilogue| rows::epilogue(&self.pool, &gemm.c, epilogue));
        Ok(())
    }
}

/// The FLOP or bytes that a scripted clock counts.
fn size(work: &Work) -> f64 {
    match work {
        Work::Gemm(gemm) => gemm.shape().flops(),
        Work::Attention(pass) if pass.gradients.is_some() => pass.shape.backward_flops(),
        Work::Attention(pass) => pass.shape.forward_flops(),
        Work::Stream { test, a, .. } => (test.arrays_moved() * a.cols() * a.dtype().bytes()) as f64,
        Work::Copy { to, .. } => to.extent() as f64,
        _ => 0.0,
    }
}

impl Launch for Job {
    fn run(&self, _: Queue) -> Result<()> {
        clock::count(size(&self.work));
        let pool = &*self.pool;
        match &self.work {
            Work::Gemm(gemm) => self.multiply(gemm)?,
            Work::Attention(pass) => attention::run(pool, pass),
            Work::AttentionReference(pass) => attention::reference::run(pool, pass),
            Work::PerToken(_) => unreachable!("it has a launch of its own"),
            Work::Fp8(pass) => fp8::run(pool, pass),
            Work::TransposeReference { source, target } => reference::transpose(pool, source, target),
            Work::SelectColumns { source, step, target } => {
                reference::select_columns(pool, source, *step, target)
            }
            Work::RopeReference { rope, tokens, first_col, source, target } => {
                reference::rotate(pool, source, target, |row, col| {
                    rope.angle(tokens.at(row), first_col + col)
                });
            }
            Work::Copy { from, to } => rows::copy(pool, from, to),
            Work::Sum { parts, target } => rows::sum(pool, parts, target),
            Work::Stream { test, a, b, c, streaming } => stream::run(pool, *test, [a, b, c], *streaming),
            Work::Fill { target, random, rows, cols } => reference::fill(pool, target, *random, *rows, *cols),
            Work::Zero(target) => reference::set(pool, target, 0.0),
            Work::Poison(target) => reference::set(pool, target, f64::NAN),
            Work::Reference { layout, a, b, c } => reference::product(pool, *layout, a, b, c),
            Work::Pointwise { function, arguments, target } => {
                reference::pointwise(pool, *function, arguments, target);
            }
        }
        Ok(())
    }

    fn resolved(&self) -> Resolved {
        if let Work::Gemm(gemm) = &self.work {
            return gemm::resolved(&self.pool, gemm);
        }
        let streaming_stores =
            if let Work::Stream { streaming, .. } = self.work { Some(streaming) } else { None };
        Resolved { streaming_stores, threads: Some(self.pool.size()), ..Resolved::default() }
    }
}

struct Moment {
    background: Rc<Background>,
    /// `None` until the background tasks before it have finished.
    time: Rc<Cell<Option<Instant>>>,
}

impl Moment {
    fn wait(&self) -> Instant {
        self.background.advance_until(|| self.time.get().is_some());
        self.time.get().unwrap_or_else(clock::now)
    }
}

impl Event for Moment {
    fn record(&self, queue: Queue) -> Result<()> {
        if matches!(queue, Queue::MAIN | Queue::BACKGROUND) || self.background.is_idle() {
            self.time.set(Some(clock::now()));
        } else {
            self.time.set(None);
            let time = Rc::clone(&self.time);
            self.background.push(move || {
                time.set(Some(clock::now()));
                true
            });
        }
        Ok(())
    }

    /// Background tasks already run in order, and after earlier kernels, which run at once on either of their queues.
    fn wait_in(&self, queue: Queue) -> Result<()> {
        if matches!(queue, Queue::MAIN | Queue::BACKGROUND) {
            self.wait();
        }
        Ok(())
    }

    fn is_reached(&self) -> Result<bool> {
        self.background.advance();
        Ok(self.time.get().is_some())
    }

    fn seconds_since(&self, earlier: &dyn Event) -> Result<f64> {
        let earlier: &Self = (earlier as &dyn Any).downcast_ref().context("not a CPU event")?;
        Ok((self.wait() - earlier.wait()).as_secs_f64())
    }
}

impl Device for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(pages::free())
    }

    fn allocate(&self, bytes: usize) -> Result<Rc<dyn Allocation>> {
        self.allocate_in(Memory::System, bytes)
    }

    fn allocate_in(&self, memory: Memory, bytes: usize) -> Result<Rc<dyn Allocation>> {
        Ok(Rc::new(match memory {
            Memory::System => pages::allocate(bytes, None)?,
            Memory::Numa(node) => pages::allocate(bytes, Some(node))?,
            _ => skip!("{memory} memory needs a GPU: the CPU has system and numa:N"),
        }))
    }

    fn cores(&self) -> Option<Cores> {
        Some(Cores { info: self.info.clone(), pool: Threads::clone(&self.pool) })
    }

    fn variants(&self, gemm: &Gemm) -> Result<Vec<String>> {
        gemm::require(gemm)?;
        Ok(vec![gemm.kernel.to_string()])
    }

    fn prepare(&self, work: &Work) -> Result<Rc<dyn Launch>> {
        match work {
            Work::Gemm(gemm @ Gemm { scaling: Some(scaling), .. }) => {
                return Ok(Rc::new(fp8::ScaledGemm::new(self, gemm, scaling)?));
            }
            Work::Gemm(gemm) => gemm::require(gemm)?,
            Work::Fp8(_) => {}
            Work::Attention(pass) => attention::require(pass)?,
            Work::AttentionReference(pass) => {
                pass.assert_sizes();
                require_native(pass.dtype())?;
            }
            Work::PerToken(kernel) => {
                require_native(kernel.input().dtype())?;
                return Ok(per_token::prepare(self.threads(), kernel));
            }
            Work::Stream { a: first, .. } | Work::Sum { target: first, .. } => require_native(first.dtype())?,
            Work::SelectColumns { source: first, .. }
            | Work::TransposeReference { source: first, .. }
            | Work::RopeReference { source: first, .. }
            | Work::Fill { target: first, .. }
            | Work::Copy { to: first, .. }
            | Work::Zero(first)
            | Work::Poison(first)
            | Work::Reference { a: first, .. }
            | Work::Pointwise { target: first, .. } => {
                // It can store fp8, though it cannot compute in it.
                if !first.dtype().is_fp8() {
                    require_native(first.dtype())?;
                }
            }
        }
        Ok(Rc::new(Job { pool: Rc::clone(&self.pool), background: self.background(), work: work.clone() }))
    }

    fn batch(&self, launches: Vec<Rc<dyn Launch>>) -> Result<Rc<dyn Launch>> {
        Ok(in_order(launches))
    }

    fn event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(Moment { background: self.background(), time: Rc::new(Cell::new(Some(clock::now()))) }))
    }

    fn synchronize(&self) -> Result<()> {
        self.background.advance_until(|| self.background.is_idle());
        Ok(())
    }

    fn download(&self, matrix: &Matrix) -> Result<Vec<u8>> {
        Ok(memory::bytes_of(matrix))
    }

    fn upload(&self, matrix: &Matrix, bytes: &[u8]) -> Result<()> {
        memory::write_bytes(matrix, bytes);
        Ok(())
    }

    fn compare(&self, actual: &Matrix, expected: &Matrix, floor: f64) -> Result<Deviation> {
        Ok(reference::compare(&self.pool, actual, expected, floor))
    }

    fn reference_budget(&self) -> f64 {
        6e8 * self.pool.size() as f64
    }
}
