//! Moving data between ranks: collectives on device memory behind one trait, and MPI point-to-point.

mod mpi;
mod nccl;
mod pair;

use std::{any::Any, rc::Rc};

use anyhow::Result;

pub use nccl::{share_gpu_environment, version as nccl_version};
pub use pair::Pair;

use crate::{
    device::{Device, Launch, Matrix, cuda::Cuda},
    terms::{DeviceKind, Transport},
    world::Group,
};

/// A collective, in place, on a matrix of whole rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Each rank's block of rows goes to every rank.
    AllGather,
    /// Every rank gets the sum over the ranks.
    AllReduce,
}

/// The ranks of a group, as their devices reach each other.
pub trait Communicator {
    fn transport(&self) -> Transport;

    /// Work that all ranks must run, in the same order.
    fn prepare(&self, collective: Collective, data: &Matrix) -> Result<Rc<dyn Launch>>;

    /// Ends the connection for good, on all ranks. Dropping does not: a failing rank would wait there.
    fn close(&self) -> Result<()> {
        Ok(())
    }
}

/// A `Skip` if devices of this kind have no way to reach each other.
pub fn require(kind: DeviceKind) -> Result<()> {
    if kind == DeviceKind::Cuda { nccl::require() } else { Ok(()) }
}

/// Connects a group's devices: NCCL between GPUs, MPI between CPUs. All its ranks must call it.
pub fn connect(device: &Rc<dyn Device>, group: &Rc<Group>) -> Result<Box<dyn Communicator>> {
    Ok(match (Rc::clone(device) as Rc<dyn Any>).downcast::<Cuda>() {
        Ok(gpu) => Box::new(nccl::Nccl::connect(gpu, group)?),
        Err(_) => Box::new(mpi::Mpi(Rc::clone(group))),
    })
}

/// The elements of a matrix's rows, with the padding at their ends.
fn padded_elements(data: &Matrix) -> usize {
    data.rows() * data.raw().pitch
}
