//! The MPI job: starting it, its groups of ranks, and ending it.

mod group;
pub mod launcher;

use std::mem::ManuallyDrop;

use anyhow::{Context, Result};
use mpi::{Threading, environment::Universe, traits::AsRaw};

pub use group::Group;

/// A started job. Only [`World::finish`] finalises MPI: a rank that fails alone must not wait there.
pub struct World {
    universe: ManuallyDrop<Universe>,
    /// Every rank.
    pub all: Group,
    /// The ranks on this host.
    pub node: Group,
}

impl World {
    /// Starts MPI. Call it before any thread exists.
    ///
    /// `cores` is how many cores the job has on this host.
    pub fn start(cores: usize) -> Result<Self> {
        if launcher::ranks_on_this_host().is_some_and(|ranks| ranks > cores) {
            // A small all-reduce takes a thousand times longer when waiting ranks spin on shared cores.
            launcher::set_default("OMPI_MCA_mpi_yield_when_idle", "1");
        }
        if launcher::ranks().is_none() {
            // A lone process needs no helper daemon.
            launcher::set_default("OMPI_MCA_ess_singleton_isolated", "1");
        }
        // tpbench prints the cause of an abort itself; Open MPI's banner would bury it.
        launcher::set_default("OMPI_MCA_orte_execute_quiet", "1");
        // Only this thread calls MPI. At any higher level Open MPI takes locks, which add a fifth to a small
        // message's latency.
        let (universe, _) =
            mpi::initialize_with_threading(Threading::Single).context("MPI is already started")?;
        let all = Group::new(universe.world());
        let node = all.split_by_host();
        Ok(Self { universe: ManuallyDrop::new(universe), all, node })
    }

    /// The first line of the MPI library's description of itself.
    pub fn library() -> Option<String> {
        let text = mpi::environment::library_version().ok()?;
        let first = text.split(['\n', ',', '\0']).next()?;
        Some(first.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// Leaves the job, once every rank has come here.
    pub fn finish(self) {
        self.all.rest();
        drop((self.node, self.all));
        drop(ManuallyDrop::into_inner(self.universe));
    }
}

/// Ends every rank of the job with `status`, from any one of them.
pub fn abort(status: u8) -> ! {
    if mpi::environment::is_initialized() && !mpi::environment::is_finalized() {
        let world = mpi::topology::SimpleCommunicator::world();
        if launcher::ranks().is_some_and(|ranks| ranks > 1) {
            // SAFETY: MPI is running and the handle is the world's.
            unsafe { mpi::ffi::MPI_Abort(world.as_raw(), status.into()) };
        }
    }
    // SAFETY: `_exit` has no preconditions. It skips exit handlers, which could wait on a stuck GPU.
    unsafe { libc::_exit(status.into()) }
}
