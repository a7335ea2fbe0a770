//! Moving data between ranks: collectives, point-to-point messages, and copies between a node's GPUs.
//!
//! A [`Communicator`] turns a collective or a [`Route`] into a launch. `mpi` and `nccl` implement it, and `staged` wraps
//! MPI for GPUs whose memory `awareness` says that it cannot take. [`Peers`] needs neither library: it copies straight
//! into other GPUs' `shared_memory`. `ucx` reads and sets the settings of the network library under MPI.

mod awareness;
mod bytes;
mod mpi;
mod nccl;
mod pair;
mod peers;
mod shared_memory;
mod staged;
mod ucx;

use std::{any::Any, rc::Rc};

use anyhow::Result;
pub use awareness::{cuda_awareness_fix, mpi_is_cuda_aware};
pub use nccl::version as nccl_version;
pub use nccl::{StreamWaiter, wait_for_event};
pub use pair::Route;
pub use peers::Peers;
pub use shared_memory::allocate_for_peers;
pub use ucx::{ask_for_nic, requested_nics};

use self::mpi::Mpi;
use crate::{
    cluster::world::{Group, launcher},
    device::{Device, Launch, Matrix, Queue, cpu::Cpu, cuda::Cuda},
    error::skip,
    types::{Collective, DeviceKind, Transport},
};

/// The ranks of a group, as their devices reach each other.
pub trait Communicator {
    /// Work that all ranks must run, in the same order, from one matrix of whole rows to another.
    /// The two lie apart, or as [`in_place`] gives them. If both are single rows, blocks are runs of columns.
    ///
    /// MPI's broadcast writes nothing on the first rank, and a reduce writes only there.
    fn prepare(&self, collective: Collective, ends: [&Matrix; 2]) -> Result<Rc<dyn Launch>>;

    /// One iteration of an exchange, which the peer must run too. MPI finishes it; NCCL only queues it.
    fn messages(&self, route: Route) -> Result<Rc<dyn Launch>>;

    /// Fails if work in flight has failed, and so will never finish.
    fn poll(&self) -> Result<()> {
        Ok(())
    }

    /// Ends the connection for good, on all ranks. Dropping does not: a failing rank would wait there.
    fn close(&self) -> Result<()> {
        Ok(())
    }
}

/// What a collective reads and writes when it works within `data`.
pub fn in_place(collective: Collective, data: &Matrix, [rank, ranks]: [usize; 2]) -> [Matrix; 2] {
    match collective {
        Collective::AllGather => [data.block(rank, ranks), data.clone()],
        Collective::ReduceScatter => [data.clone(), data.block(rank, ranks)],
        Collective::AllReduce | Collective::Broadcast | Collective::Reduce => [data.clone(), data.clone()],
        Collective::AllToAll | Collective::SendRecv => {
            unreachable!("no schedule holds {collective}, which cannot work in place")
        }
    }
}

/// The ranks that `rank` sends to and receives from in a send-recv.
pub fn ring_neighbours(rank: usize, ranks: usize) -> [usize; 2] {
    [(rank + 1) % ranks, (rank + ranks - 1) % ranks]
}

/// The elements that a collective reads and writes. The padding of rows goes along, unless both are single rows.
fn elements(ends: [&Matrix; 2]) -> [usize; 2] {
    let flat = ends.iter().all(|matrix| matrix.rows() == 1);
    ends.map(|matrix| if flat { matrix.cols() } else { matrix.padded_elements() })
}

/// Sets the defaults of NCCL and the CUDA driver. Call it before any thread exists.
pub fn set_environment(share_gpu: bool) {
    if share_gpu {
        nccl::share_gpu_environment();
    } else {
        // A hardware channel for each queue, so that one that waits does not hold up the others. Under MPS all ranks of
        // a GPU draw on one pool of channels, which four ranks would exhaust.
        launcher::set_default("CUDA_DEVICE_MAX_CONNECTIONS", &Queue::COUNT.to_string());
    }
}

/// A `Skip` unless devices of this kind can use the library.
pub fn require(kind: DeviceKind, library: Transport) -> Result<()> {
    match (kind, library) {
        (DeviceKind::Cuda, Transport::Nccl) => nccl::require(),
        (DeviceKind::Cpu, Transport::Nccl) => skip!("NCCL connects GPUs: pass --comm mpi"),
        _ => Ok(()),
    }
}

fn as_kind<T: Device>(device: &Rc<dyn Device>) -> Option<Rc<T>> {
    (Rc::clone(device) as Rc<dyn Any>).downcast().ok()
}

/// Connects a group's devices. NCCL takes at most `sms` SMs, unless that is 0. All ranks must call it.
pub fn connect(
    device: &Rc<dyn Device>,
    group: &Rc<Group>,
    library: Transport,
    sms: usize,
) -> Result<Rc<dyn Communicator>> {
    let mpi = Mpi { group: Rc::clone(group), background: as_kind::<Cpu>(device).map(|cpu| cpu.background()) };
    Ok(match as_kind::<Cuda>(device) {
        Some(gpu) if library == Transport::Nccl => Rc::new(nccl::Nccl::connect(gpu, group, sms)?),
        Some(_) => Rc::new(staged::Staged { gpu: Rc::clone(device), mpi }),
        None => Rc::new(mpi),
    })
}

/// MPI with calls that block. Buffers go to it as they are, or with `staging` through that GPU's pinned memory.
pub fn blocking_mpi(group: &Rc<Group>, staging: Option<&Rc<dyn Device>>) -> Rc<dyn Communicator> {
    let mpi = Mpi { group: Rc::clone(group), background: None };
    match staging {
        Some(gpu) => Rc::new(staged::Staged { gpu: Rc::clone(gpu), mpi }),
        None => Rc::new(mpi),
    }
}

/// The seconds that this rank has spent inside MPI's collectives.
pub fn seconds_in_mpi() -> f64 {
    mpi::SECONDS_INSIDE.get()
}
