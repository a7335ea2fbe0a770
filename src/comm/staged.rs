//! Collectives between GPUs through pinned host memory and MPI. The host waits for each, so none overlaps.

use std::rc::Rc;

use anyhow::Result;

use super::{Communicator, mpi::Mpi};
use crate::{
    device::{Device, Launch, Matrix, Queue, Work},
    terms::Collective,
};

pub struct Staged {
    pub gpu: Rc<dyn Device>,
    pub mpi: Mpi,
}

impl Communicator for Staged {
    fn prepare(&self, collective: Collective, [from, to]: [&Matrix; 2]) -> Result<Rc<dyn Launch>> {
        let gpu = &*self.gpu;
        let [sent, received] = self
            .mpi
            .group
            .agree_to_run(from.pinned_twin(gpu).and_then(|sent| Ok([sent, to.pinned_twin(gpu)?])))?;
        let exchange = self.mpi.prepare(collective, [&sent, &received])?;
        let down = gpu.prepare(&Work::Copy { from: from.clone(), to: sent })?;
        let (up, copied) = (gpu.prepare(&Work::Copy { from: received, to: to.clone() })?, gpu.event()?);
        Ok(Rc::new(move |queue: Queue| {
            down.run(queue)?;
            copied.record(queue)?;
            copied.seconds_since(&*copied)?;
            exchange.run(Queue::MAIN)?;
            up.run(queue)
        }))
    }
}
