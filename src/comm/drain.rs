//! Waiting for queued transfers, but not for ever.

use std::{rc::Rc, thread, time::Instant};

use anyhow::Result;

use super::Communicator;
use crate::{
    device::{Device, Event, Queue},
    error::TimedOut,
};

/// Waits for a device's main queue while it watches the communicator that fills it.
pub struct Drain<'a> {
    device: &'a dyn Device,
    communicator: Rc<dyn Communicator>,
    end: Box<dyn Event>,
    patience: f64,
}

impl<'a> Drain<'a> {
    /// A wait may take `patience` seconds.
    pub fn new(device: &'a dyn Device, communicator: &Rc<dyn Communicator>, patience: f64) -> Result<Self> {
        Ok(Self { device, communicator: Rc::clone(communicator), end: device.event()?, patience })
    }

    pub fn wait(&self) -> Result<()> {
        let began = Instant::now();
        self.end.record(Queue::MAIN)?;
        while !self.end.is_reached()? {
            self.health(began).inspect_err(|_| self.device.abandon())?;
            thread::yield_now();
        }
        Ok(())
    }

    fn health(&self, began: Instant) -> Result<()> {
        let patience = self.patience;
        if began.elapsed().as_secs_f64() > patience {
            let cause = format!(
                "a transfer has not finished in {patience:.0} s: check the other ranks, or raise --timeout"
            );
            return Err(TimedOut(cause).into());
        }
        self.communicator.poll()
    }
}
