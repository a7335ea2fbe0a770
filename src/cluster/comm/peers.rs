//! Copies straight into the memory of a node's other GPUs, over CUDA IPC. No SM takes part.
//!
//! Each message has two flags, which hold the number of the last step that set them: the receiver's
//! clear-to-send, and the sender's notice of arrival. Streams set them and wait for them.

use std::{cell::Cell, rc::Rc};

use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{allocate_for_peers, as_kind};
use crate::{
    cluster::world::{Group, launcher},
    device::{
        Allocation, Device, Launch, Matrix, Queue, Work,
        cuda::{Cuda, Memory},
    },
    error::{Skip, skip},
    types::Dtype,
};

/// The flags of one message, as offsets in bytes.
#[derive(Clone, Copy)]
enum Flag {
    /// The receiver is ready for it.
    ClearToSend = 0,
    /// The sender's copy is complete.
    Arrived = 4,
}

const FLAG_BYTES_PER_MESSAGE: usize = 8;

/// What one rank shares: its allocations, or their IPC handles.
#[derive(Clone, Serialize, Deserialize)]
struct Shared<T> {
    memory: T,
    flags: T,
}

/// One allocation on every rank of a group, as this rank sees them.
pub struct Peers {
    gpu: Rc<Cuda>,
    rank: usize,
    /// Each rank's memory and its flags.
    all: Vec<Shared<Rc<dyn Allocation>>>,
    step: Rc<Cell<u32>>,
}

impl Peers {
    /// Shares `memory`, which comes from [`allocate_for_peers`] and has one size on all ranks, with flags for so many
    /// `messages`.
    ///
    /// All of `active` must call it, each for its `group`. They get `Skipped` if any cannot reach a peer.
    pub fn connect(
        device: &Rc<dyn Device>,
        [active, group]: [&Group; 2],
        memory: &Rc<dyn Allocation>,
        messages: usize,
    ) -> Result<Self> {
        let on_one_host = group.all_gather(&launcher::host()).iter().all_equal();
        let offer = || {
            let gpu = as_kind::<Cuda>(device)
                .ok_or(Skip("fused overlap needs GPUs with copy engines: use --overlap chunked".into()))?;
            if !on_one_host {
                skip!(
                    "fused overlap works inside a node, and this group spans several: use --overlap chunked"
                );
            }
            if 2 * group.size() > Queue::COUNT {
                skip!("fused overlap has queues for {} ranks: use --overlap chunked", Queue::COUNT / 2);
            }
            let flags = allocate_for_peers(&**device, FLAG_BYTES_PER_MESSAGE * messages)?;
            device.run(&Work::Zero(Matrix::within(Rc::clone(&flags), 0, [1, 2 * messages], Dtype::Fp32)))?;
            device.synchronize()?;
            let handles = Shared { memory: Memory::export(&**memory)?, flags: Memory::export(&*flags)? };
            anyhow::Ok((handles, Shared { memory: Rc::clone(memory), flags }, gpu))
        };
        let (handles, own, gpu) = active.agree_to_run(offer())?;
        let open = |(rank, handles): (usize, &Shared<Vec<u8>>)| {
            if rank == group.rank() {
                return anyhow::Ok(own.clone());
            }
            Ok(Shared {
                memory: Rc::new(Memory::import(&handles.memory, own.memory.bytes())?),
                flags: Rc::new(Memory::import(&handles.flags, own.flags.bytes())?),
            })
        };
        let all =
            active.agree_to_run(group.all_gather(&handles).iter().enumerate().map(open).try_collect())?;
        Ok(Self { gpu, rank: group.rank(), all, step: Rc::default() })
    }

    /// Lets go of the peers' memory before any of them frees it. All ranks of the group must call it.
    pub fn close(mut self, group: &Group) {
        let _own = self.all.swap_remove(self.rank);
        self.all.clear();
        group.idle_barrier();
    }

    pub fn memory(&self, peer: usize) -> Rc<dyn Allocation> {
        Rc::clone(&self.all[peer].memory)
    }

    /// Starts a step, in which each message may be sent once.
    pub fn begin_step(&self) {
        self.step.update(|step| step.wrapping_add(1));
    }

    /// Sets one of a peer's flags, or without a peer waits for this rank's own.
    fn flag(&self, peer: Option<usize>, id: usize, which: Flag) -> impl Launch + use<> {
        let gpu = Rc::clone(&self.gpu);
        let step = Rc::clone(&self.step);
        let flags = Rc::clone(&self.all[peer.unwrap_or(self.rank)].flags);
        let call = if peer.is_some() { Cuda::set_flag } else { Cuda::await_flag };
        move |queue: Queue| {
            call(&gpu, flags.address() + FLAG_BYTES_PER_MESSAGE * id + which as usize, step.get(), queue)
        }
    }

    pub fn clear_to_send(&self, peer: usize, id: usize) -> Rc<dyn Launch> {
        Rc::new(self.flag(Some(peer), id, Flag::ClearToSend))
    }

    /// Once it is clear to send, copies `from` into `to`, which is in the peer's [`memory`](Self::memory).
    pub fn put(&self, peer: usize, id: usize, from: Matrix, to: Matrix) -> Result<Rc<dyn Launch>> {
        let cleared = self.flag(None, id, Flag::ClearToSend);
        let announce = self.flag(Some(peer), id, Flag::Arrived);
        let copy = self.gpu.prepare(&Work::Copy { from, to })?;
        Ok(Rc::new(move |queue: Queue| {
            [&cleared, &*copy, &announce].into_iter().try_for_each(|step: &dyn Launch| step.run(queue))
        }))
    }

    pub fn wait(&self, id: usize) -> Rc<dyn Launch> {
        Rc::new(self.flag(None, id, Flag::Arrived))
    }
}
