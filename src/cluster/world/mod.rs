//! The MPI job: starting it, its groups of ranks, and ending it.
//!
//! `launcher` reads what a rank can know before MPI starts. [`World`] starts MPI, and a [`Group`] runs the untimed
//! collectives that steer a run. When a rank hangs or crashes MPI is of no use, so the [`Watchdog`] ends the job from a
//! thread of its own, with `roll_call` and `crash` to tell it who is at fault. `local` gives
//! `health` the same groups without MPI.

mod crash;
mod group;
pub mod launcher;
mod local;
mod roll_call;
mod watchdog;

use std::{
    mem::{self, ManuallyDrop},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
pub use group::Group;
pub use local::Exchange;
use mpi::{Threading, environment::Universe, traits::AsRaw};
pub use watchdog::{Interruption, Watchdog, fail, tell_root, waiting};

/// A started job. Only [`World::finish`] finalises MPI: a rank that fails alone must not wait there.
pub struct World {
    universe: ManuallyDrop<Option<Universe>>,
    /// Every rank.
    pub all: Group,
    /// The ranks on this host.
    pub node: Group,
    /// The ranks that were started, where some have been left out.
    started: Option<Group>,
}

impl World {
    /// Sets MPI's defaults for a job that has so many `cores` on this host. Call it before any thread exists.
    pub fn set_environment(cores: usize) {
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
    }

    /// Starts MPI. `messages_only` says that nothing else will be timed.
    pub fn start(messages_only: bool) -> Result<Self> {
        let _waiting = waiting();
        // Only this thread calls MPI, beside others that compute. At that level Open MPI takes locks, which add a
        // fifth to a small message's latency, so messages alone are timed at the lowest, as OSU times them.
        let level =
            if messages_only && Self::is_open_mpi() { Threading::Single } else { Threading::Funneled };
        let (universe, _) = mpi::initialize_with_threading(level).context("MPI is already started")?;
        let all = Group::new(universe.world());
        let node = all.split_by_host();
        Ok(Self { universe: ManuallyDrop::new(Some(universe)), all, node, started: None })
    }

    /// A world of so many processes of one node, which meet through `exchange`. MPI is not started.
    pub fn local(exchange: &'static dyn Exchange, rank: usize, ranks: usize) -> Self {
        let group = || Group::local(local::LocalGroup::of_all(exchange, rank, ranks));
        Self { universe: ManuallyDrop::new(None), all: group(), node: group(), started: None }
    }

    /// The first line of the MPI library's description of itself.
    pub fn library() -> Option<String> {
        let text = mpi::environment::library_version().ok()?;
        let first = text.split(['\n', ',', '\0']).next()?.trim_matches('=');
        Some(first.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    pub fn is_open_mpi() -> bool {
        Self::library().is_some_and(|name| name.starts_with("Open MPI"))
    }

    /// Goes on without the ranks that are `unfit`, which form a world of their own. Whole nodes must agree.
    pub fn divide(&mut self, unfit: bool) {
        self.started =
            self.all.split(Some(unfit.into()), self.all.rank()).map(|part| mem::replace(&mut self.all, part));
    }

    /// Leaves the job, once every rank has come here.
    pub fn finish(self) {
        self.started.as_ref().unwrap_or(&self.all).idle_barrier();
        drop((self.node, self.all, self.started));
        drop(ManuallyDrop::into_inner(self.universe));
    }
}

/// Ends every rank of the job with `status`, from any one of them.
fn abort(status: u8) -> ! {
    if mpi::environment::is_initialized() && !mpi::environment::is_finalized() {
        let world = mpi::topology::SimpleCommunicator::world();
        if launcher::ranks().is_some_and(|ranks| ranks > 1) {
            // MPI_Abort can itself hang where the network has failed.
            thread::spawn(move || {
                thread::sleep(Duration::from_secs(5));
                leave(status)
            });
            // SAFETY: MPI is running and the handle is the world's.
            unsafe { mpi::ffi::MPI_Abort(world.as_raw(), status.into()) };
        }
    }
    leave(status)
}

/// Ends this process at once.
pub fn leave(status: u8) -> ! {
    // SAFETY: `_exit` has no preconditions. It skips exit handlers, which could wait on a stuck GPU.
    unsafe { libc::_exit(status.into()) }
}
