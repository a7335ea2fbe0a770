//! `--inject`: faults on purpose, to show that the checks and the failure paths work.

use std::{
    cell::RefCell,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::{
    device::{Device, Matrix, Queue, Work, clock},
    types::Fault,
};

/// The side of the tile that `corrupt` zeroes.
const TILE: usize = 16;

/// Causes one rank's fault at the points where a benchmark calls it. Without a fault, every method does nothing.
#[derive(Clone, Default)]
pub struct Injector {
    fault: Option<Fault>,
    /// For `stale`: the outputs as they were before the timed operations.
    snapshots: RefCell<Vec<Snapshot>>,
}

#[derive(Clone)]
struct Snapshot {
    output: Matrix,
    contents: Matrix,
}

impl Injector {
    pub fn new(fault: Option<Fault>) -> Self {
        Self { fault, snapshots: RefCell::default() }
    }

    /// Whether the rank contributes zeros in place of its inputs.
    pub fn drops_inputs(&self) -> bool {
        self.fault == Some(Fault::Drop)
    }

    /// Call it at the start of a case.
    pub fn interrupt(&self) -> Result<()> {
        match self.fault {
            Some(Fault::Panic) => panic!("--inject asked for this panic"),
            Some(Fault::Error) => anyhow::bail!("--inject asked for this error"),
            // SAFETY: raising a signal has no preconditions.
            Some(Fault::Kill) => _ = unsafe { libc::raise(libc::SIGKILL) },
            Some(Fault::Stall) => loop {
                thread::park();
            },
            _ => {}
        }
        Ok(())
    }

    /// Damages an input before it is used.
    pub fn damage_input(&self, device: &dyn Device, input: &Matrix) -> Result<()> {
        if self.drops_inputs() { device.run(&Work::Zero(input.clone())) } else { Ok(()) }
    }

    /// Call it for each output once that is ready for the timed operations.
    pub fn note_output(&self, device: &dyn Device, output: &Matrix) -> Result<()> {
        if self.fault == Some(Fault::Stale) {
            let contents = Matrix::new(device, [output.rows(), output.cols()], output.dtype())?;
            device.run(&Work::convert(output, &contents))?;
            let mut snapshots = self.snapshots.borrow_mut();
            snapshots.retain(|earlier| earlier.output.raw() != output.raw());
            snapshots.push(Snapshot { output: output.clone(), contents });
        }
        Ok(())
    }

    /// Damages the result of the second of the samples that are checked one by one.
    pub fn damage_sample(&self, device: &dyn Device, result: &Matrix, sample: usize) -> Result<()> {
        let strikes = self.fault == Some(Fault::Transient) && sample == 1;
        Self::new(strikes.then_some(Fault::Corrupt)).damage_result(device, result)
    }

    /// Whether one bit is to flip in the middle of this sample.
    pub fn flips_bit_in(&self, sample: usize) -> bool {
        self.fault == Some(Fault::Bitflip) && sample == 0
    }

    /// Flips the lowest bit of a matrix's middle element.
    pub fn flip_bit(&self, device: &dyn Device, matrix: &Matrix) -> Result<()> {
        let row = matrix.rows() / 2;
        let col = matrix.cols() / 2;
        let element = matrix.part(row..row + 1, col..col + 1);
        let mut bytes = device.download(&element)?;
        bytes[0] ^= 1;
        device.upload(&element, &bytes)
    }

    /// Whether the timed operations' writes are to be lost.
    pub fn loses_writes(&self) -> bool {
        self.fault == Some(Fault::Stale)
    }

    /// Undoes the timed operations' writes to an output, if the results are to be stale.
    pub fn restore_output(&self, device: &dyn Device, output: &Matrix) -> Result<()> {
        let snapshots = self.snapshots.borrow();
        let snapshot = snapshots.iter().find(|snapshot| snapshot.output.raw() == output.raw());
        snapshot.map_or(Ok(()), |snapshot| device.run(&Work::convert(&snapshot.contents, output)))
    }

    /// Damages a result before it is checked.
    pub fn damage_result(&self, device: &dyn Device, result: &Matrix) -> Result<()> {
        let rows = result.rows();
        let cols = result.cols();
        let middle =
            |length: usize, side: usize| (length - side.min(length)) / 2..(length + side.min(length)) / 2;
        match self.fault {
            Some(Fault::Corrupt) => {
                device.run(&Work::Zero(result.part(middle(rows, TILE), middle(cols, TILE))))
            }
            Some(Fault::Nan) => device.run(&Work::Poison(result.part(middle(rows, 1), middle(cols, 1)))),
            Some(Fault::Swap) => {
                let rows = middle(rows, TILE);
                let width = (cols / 2).min(TILE);
                let first = result.part(rows.clone(), 0..width);
                let last = result.part(rows.clone(), cols - width..cols);
                let spare = Matrix::new(device, [rows.len(), width], result.dtype())?;
                let moves = [(&first, &spare), (&last, &first), (&spare, &last)];
                moves.into_iter().try_for_each(|(from, to)| device.run(&Work::convert(from, to)))
            }
            _ => self.restore_output(device, result),
        }
    }

    /// Damages a received message before it is checked.
    pub fn damage_message(&self, message: &mut [u8]) {
        let length = message.len();
        let chunk = (message.len() / 2).min(TILE);
        match self.fault {
            Some(Fault::Corrupt) => message[length / 2..][..TILE.min(length - length / 2)].fill(0),
            Some(Fault::Nan) => message[..length.min(4)].fill(0xff),
            Some(Fault::Swap) => {
                let (front, last) = message.split_at_mut(length - chunk);
                front[..chunk].swap_with_slice(last);
            }
            _ => {}
        }
    }

    /// Idles for as long as the work that began at `began` has taken, if the rank is to be slow. Returns the delay.
    pub fn delay_compute(&self, device: &dyn Device, began: Instant) -> Result<f64> {
        if self.fault == Some(Fault::Slow) { idle(device, || clock::since(began)) } else { Ok(0.0) }
    }

    /// Idles before a transfer of `bytes`, if the rank's link is to be slow. Returns the delay.
    pub fn delay_transfer(&self, device: &dyn Device, bytes: usize) -> Result<f64> {
        if self.fault == Some(Fault::SlowLink) && bytes > 0 {
            idle(device, || Duration::from_nanos(1_000_000 + bytes as u64))
        } else {
            Ok(0.0)
        }
    }
}

/// Sleeps once the main queue has drained.
fn idle(device: &dyn Device, time: impl FnOnce() -> Duration) -> Result<f64> {
    let drained = device.event()?;
    drained.record(Queue::MAIN)?;
    drained.seconds_since(&*drained)?;
    let time = time();
    let began = clock::now();
    clock::sleep(time);
    Ok(clock::since(began).as_secs_f64())
}
