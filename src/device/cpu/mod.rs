//! The CPU as a device: pinned threads, SIMD and first touch.

mod gemm;
mod memory;
mod reference;
mod stream;
mod team;

use std::{any::Any, cell::Cell, rc::Rc, time::Instant};

use anyhow::{Context, Result};

use self::team::Team;
use super::{Allocation, Deviation, Device, Event, Gemm, Launch, Matrix, Queue, Work};
use crate::{
    error::skip,
    report::{DeviceInfo, Resolved},
    terms::Dtype,
};

/// A rank's cores.
pub struct Cpu {
    info: DeviceInfo,
    team: Rc<Team>,
}

impl Cpu {
    /// Starts `threads` threads, each of which first calls `pin` with its index.
    pub fn new(info: DeviceInfo, threads: usize, pin: &(dyn Fn(usize) + Sync)) -> Result<Self> {
        Ok(Self { info, team: Rc::new(Team::new(threads, pin)?) })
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
    team: Rc<Team>,
    work: Work,
}

impl Launch for Job {
    fn run(&self, _: Queue) -> Result<()> {
        let team = &*self.team;
        match &self.work {
            Work::Gemm(product) => gemm::run(team, product)?,
            Work::Stream { test, a, b, c } => stream::run(team, *test, a, b, c),
            Work::Fill { target, random, rows, cols } => reference::fill(team, target, *random, *rows, *cols),
            Work::Zero(target) => reference::set(team, target, 0.0),
            Work::Poison(target) => reference::set(team, target, f64::NAN),
            Work::Reference { layout, a, b, c } => reference::product(team, *layout, a, b, c),
            Work::Pointwise { function, arguments, target } => {
                reference::pointwise(team, *function, arguments, target);
            }
        }
        Ok(())
    }

    fn resolved(&self) -> Resolved {
        let kernel = if let Work::Gemm(product) = &self.work { Some(product.kernel) } else { None };
        Resolved { kernel, threads: Some(self.team.size()), ..Resolved::default() }
    }
}

struct Moment(Cell<Instant>);

impl Event for Moment {
    fn record(&self, _: Queue) -> Result<()> {
        self.0.set(Instant::now());
        Ok(())
    }

    fn hold(&self, _: Queue) -> Result<()> {
        Ok(())
    }

    fn seconds_since(&self, earlier: &dyn Event) -> Result<f64> {
        let earlier: &Self = (earlier as &dyn Any).downcast_ref().context("not a CPU event")?;
        Ok((self.0.get() - earlier.0.get()).as_secs_f64())
    }
}

impl Device for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(memory::free_host_bytes())
    }

    fn allocate(&self, bytes: usize) -> Result<Rc<dyn Allocation>> {
        memory::allocate(bytes)
    }

    fn variants(&self, product: &Gemm) -> Result<Vec<String>> {
        gemm::require(product)?;
        Ok(vec![product.kernel.to_string()])
    }

    fn prepare(&self, work: &Work) -> Result<Rc<dyn Launch>> {
        match work {
            Work::Gemm(product) => gemm::require(product)?,
            Work::Stream { a: first, .. }
            | Work::Fill { target: first, .. }
            | Work::Zero(first)
            | Work::Poison(first)
            | Work::Reference { a: first, .. }
            | Work::Pointwise { target: first, .. } => require_native(first.dtype())?,
        }
        Ok(Rc::new(Job { team: Rc::clone(&self.team), work: work.clone() }))
    }

    fn batch(&self, launches: Vec<Rc<dyn Launch>>) -> Result<Rc<dyn Launch>> {
        Ok(Rc::new(move |queue: Queue| launches.iter().try_for_each(|launch| launch.run(queue))))
    }

    fn event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(Moment(Cell::new(Instant::now()))))
    }

    fn synchronize(&self) -> Result<()> {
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
        Ok(reference::compare(&self.team, actual, expected, floor))
    }

    fn reference_budget(&self) -> f64 {
        6e8 * self.team.size() as f64
    }
}
