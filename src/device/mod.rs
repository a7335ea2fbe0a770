//! What a benchmark asks of a processor. `cpu` and `cuda` each implement it.
//!
//! A [`Device`] allocates each [`Matrix`], and prepares [`Work`] on them into a [`Launch`], which runs on a [`Queue`]
//! and is timed between two [`Event`]s. A [`Gemm`] names a kernel of the [`ladder`] and one of its variants.
//! An [`Attention`] is one pass of causal attention. `cache` keeps compiled kernels and tuning results on disk.
//! `clock` tells the time on the host.

mod attention;
pub mod cache;
pub mod clock;
pub mod counters;
pub mod cpu;
pub mod cuda;
mod gemm;
pub mod ladder;
mod matrix;
pub mod pages;
#[cfg(test)]
pub mod testing;
mod work;

use std::{any::Any, rc::Rc};

use anyhow::Result;
pub use attention::{Attention, AttentionGradients};
pub use gemm::{Gemm, Parts};
pub use matrix::{Allocation, Matrix, Raw};
pub use work::{CustomKernel, STREAM_SCALAR, Work};

use crate::{
    report::{DeviceInfo, Health, Libraries, Resolved, Telemetry},
    types::Memory,
};

/// Elements of a row whose error [`Device::compare`] takes together.
pub const STRIP: usize = 32;

/// An ordered stream of work. Work on different queues may overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queue(pub usize);

impl Queue {
    /// The queue of kernels, and of everything outside a layer's schedule.
    pub const MAIN: Self = Self(0);
    /// Its kernels get only the SMs that those of all other queues leave.
    pub const BACKGROUND: Self = Self(Self::COUNT - 1);
    /// As many as a GPU has channels.
    pub const COUNT: usize = 32;
}

/// Work that is ready to start: running it compiles and allocates nothing.
pub trait Launch {
    /// Puts the work on a queue. The CPU does it before returning.
    fn run(&self, queue: Queue) -> Result<()>;

    /// What was chosen to do the work.
    fn resolved(&self) -> Resolved {
        Resolved::default()
    }
}

impl<F: Fn(Queue) -> Result<()>> Launch for F {
    fn run(&self, queue: Queue) -> Result<()> {
        self(queue)
    }
}

/// One launch that runs others one after another.
pub fn in_order(launches: Vec<Rc<dyn Launch>>) -> Rc<dyn Launch> {
    Rc::new(move |queue: Queue| launches.iter().try_for_each(|launch| launch.run(queue)))
}

/// One launch of a GEMM that starts on each part of A as it arrives, and hands on each part of C.
pub trait SignalledGemm: Launch {
    /// Lets the next launch start on a gated part, once `queue` has come this far.
    fn open(&self, part: usize, queue: Queue) -> Result<()>;

    /// Makes later work on `queue` wait until the last launch has written a part.
    fn wait_for_part(&self, part: usize, queue: Queue) -> Result<()>;
}

/// A point in a queue, on the device's clock.
pub trait Event: Any {
    /// Moves the point to the present end of `queue`.
    fn record(&self, queue: Queue) -> Result<()>;

    /// Makes later work on `queue` wait until the point is reached.
    fn wait_in(&self, queue: Queue) -> Result<()>;

    /// Whether the point has been reached, without waiting.
    fn is_reached(&self) -> Result<bool>;

    /// Waits for the point and returns the seconds since an earlier one of the same device.
    fn seconds_since(&self, earlier: &dyn Event) -> Result<f64>;
}

/// A device's own account of its state.
pub trait Sensors {
    /// Whatever can be read now. It takes well under a millisecond.
    fn read(&self) -> Telemetry;

    /// Notes what shows only right after some load: the PCIe link's state and the memory's temperature.
    fn note_load(&self);

    /// The device's state, with its errors since it was opened. It takes milliseconds.
    fn health(&self) -> Health;
}

/// How far a matrix is from what it should be.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Deviation {
    /// The largest ‖actual − expected‖ / max(‖expected‖, floor) of any strip; infinite for a NaN.
    pub error: f64,
    /// The row and first column of that strip.
    pub at: [usize; 2],
    /// The sum of the squares of all expected elements.
    pub expected_squares: f64,
    /// The largest magnitude among them.
    pub largest_expected: f64,
}

impl Deviation {
    /// The deviation of two parts taken together.
    pub fn merge(self, other: Self) -> Self {
        let worse = if other.error > self.error { other } else { self };
        Self {
            expected_squares: self.expected_squares + other.expected_squares,
            largest_expected: self.largest_expected.max(other.largest_expected),
            ..worse
        }
    }
}

/// A GPU, or a rank's share of the CPU.
pub trait Device: Any {
    fn info(&self) -> &DeviceInfo;

    /// Adds the versions of the libraries behind this device.
    fn describe_libraries(&self, _libraries: &mut Libraries) {}

    fn sensors(&self) -> Option<&dyn Sensors> {
        None
    }

    /// Bytes that can be allocated now, by all the ranks that share this memory together.
    fn free_bytes(&self) -> Result<usize>;

    /// Memory with undefined contents. Running out of it is a `Skip`.
    fn allocate(&self, bytes: usize) -> Result<Rc<dyn Allocation>>;

    /// Host memory that the device can copy to and run kernels on.
    fn allocate_pinned(&self, bytes: usize) -> Result<Rc<dyn Allocation>> {
        self.allocate(bytes)
    }

    /// Memory of any kind. A kind that the device cannot reach is a `Skip`.
    fn allocate_in(&self, memory: Memory, bytes: usize) -> Result<Rc<dyn Allocation>>;

    /// A CPU's threads.
    fn cores(&self) -> Option<cpu::Cores> {
        None
    }

    /// Changes with the source of the kernels that the device compiles.
    fn kernels_fingerprint(&self) -> &str {
        ""
    }

    /// A name for each way of running a GEMM, likeliest winner first, for `Gemm::variant`.
    ///
    /// A kernel or type that the device lacks is a `Skip`.
    fn variants(&self, gemm: &Gemm) -> Result<Vec<String>>;

    /// Compiles several GEMMs' kernels at once, which is quicker than as `prepare` meets them.
    fn precompile(&self, _gemms: &[Gemm]) -> Result<()> {
        Ok(())
    }

    /// Does whatever must happen before `work` can start. Running out of memory for scratch is a `Skip`.
    fn prepare(&self, work: &Work) -> Result<Rc<dyn Launch>>;

    /// A GEMM as a [`SignalledGemm`], on its own variant or the likeliest that can be one, if any can.
    fn signalled(&self, _product: &Gemm, _parts: &Parts) -> Result<Option<Rc<dyn SignalledGemm>>> {
        Ok(None)
    }

    /// One launch that runs many in order, with as little between them as the device allows.
    fn batch(&self, launches: Vec<Rc<dyn Launch>>) -> Result<Rc<dyn Launch>>;

    fn event(&self) -> Result<Box<dyn Event>>;

    /// Gives up on work that is stuck: from now on, freeing memory does not wait for it.
    fn abandon(&self) {}

    /// Waits for every queue.
    fn synchronize(&self) -> Result<()>;

    /// The bytes of a matrix's rows, pitch included, once the main queue has drained.
    fn download(&self, matrix: &Matrix) -> Result<Vec<u8>>;

    /// Writes the first bytes of a matrix, after what is on the main queue.
    fn upload(&self, matrix: &Matrix, bytes: &[u8]) -> Result<()>;

    /// Compares strip by strip, once the main queue has drained. See [`Deviation`].
    fn compare(&self, actual: &Matrix, expected: &Matrix, floor: f64) -> Result<Deviation>;

    /// Multiply-adds of `Work::Reference` that take a fraction of a second.
    fn reference_budget(&self) -> f64;
}

impl dyn Device {
    /// Prepares work and puts it on the main queue.
    pub fn run(&self, work: &Work) -> Result<()> {
        self.prepare(work)?.run(Queue::MAIN)
    }

    /// Two launches side by side, as one. The first runs on a queue of its own.
    pub fn at_once(&self, first: Rc<dyn Launch>, second: Rc<dyn Launch>) -> Result<Rc<dyn Launch>> {
        const TWIN: Queue = Queue(Queue::COUNT - 2);
        let fork = self.event()?;
        let join = self.event()?;
        Ok(Rc::new(move |queue: Queue| {
            fork.record(queue)?;
            fork.wait_in(TWIN)?;
            first.run(TWIN)?;
            second.run(queue)?;
            join.record(TWIN)?;
            join.wait_in(queue)
        }))
    }
}
