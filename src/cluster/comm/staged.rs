//! Transfers between GPUs through pinned host memory and MPI. The host waits for each, so none overlaps.

use std::rc::Rc;

use anyhow::Result;

use super::{
    Communicator, Route,
    mpi::Mpi,
    pair::{Pair, Staging},
};
use crate::{
    device::{Device, Launch, Matrix, Queue, Work},
    types::Collective,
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
        let up = gpu.prepare(&Work::Copy { from: received, to: to.clone() })?;
        let copied = gpu.event()?;
        let broadcasts = collective == Collective::Broadcast;
        let is_root = self.mpi.group.is_root();
        let down = (!broadcasts || is_root).then_some(down);
        let receives = if is_root { !broadcasts } else { collective != Collective::Reduce };
        let up = receives.then_some(up);
        Ok(Rc::new(move |queue: Queue| {
            down.iter().try_for_each(|down| down.run(queue))?;
            copied.record(queue)?;
            copied.seconds_since(&*copied)?;
            exchange.run(Queue::MAIN)?;
            up.iter().try_for_each(|up| up.run(queue))
        }))
    }

    fn messages(&self, route: Route) -> Result<Rc<dyn Launch>> {
        let gpu = &*self.gpu;
        let sent = route.sent.pinned_twin(gpu)?;
        let received = route.received.pinned_twin(gpu)?;
        let staging = Staging {
            gpu: Rc::clone(&self.gpu),
            down: gpu.prepare(&Work::Copy { from: route.sent.clone(), to: sent.clone() })?,
            up: gpu.prepare(&Work::Copy { from: received.clone(), to: route.received.clone() })?,
        };
        Ok(Rc::new(Pair::new(&self.mpi.group, Route { sent, received, ..route }, Some(staging))))
    }
}
