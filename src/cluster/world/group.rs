//! A set of ranks and the small collectives that steer a run. None of these is ever timed.

use std::{thread, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use mpi::{
    Count,
    collective::SystemOperation,
    datatype::PartitionMut,
    topology::{Color, SimpleCommunicator},
    traits::{AsRaw, Communicator, CommunicatorCollectives, Root},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{launcher, local::LocalGroup, waiting};
use crate::{
    error::{Agreed, Exit, Skip, Skipped},
    types::IdSet,
};

/// A communicator. Every method but `rank`, `size` and `raw` must be called by all its ranks.
pub struct Group(Comm);

enum Comm {
    Mpi(SimpleCommunicator),
    /// The processes of one node, without MPI.
    Local(LocalGroup),
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("plain data serialises")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> T {
    serde_json::from_slice(bytes).expect("every rank runs the same build of tpbench")
}

impl Group {
    pub(super) fn new(comm: SimpleCommunicator) -> Self {
        Self(Comm::Mpi(comm))
    }

    pub(super) fn local(group: LocalGroup) -> Self {
        Self(Comm::Local(group))
    }

    fn mpi(&self) -> &SimpleCommunicator {
        let Comm::Mpi(comm) = &self.0 else { unreachable!("a job without MPI sends no MPI messages") };
        comm
    }

    pub(super) fn split_by_host(&self) -> Self {
        let machine = Self::new(self.mpi().split_shared(self.mpi().rank()));
        let names = machine.all_gather(&launcher::given_host());
        machine
            .split(names.iter().position(|name| *name == names[machine.rank()]), machine.rank())
            .unwrap_or(machine)
    }

    pub fn rank(&self) -> usize {
        match &self.0 {
            Comm::Mpi(comm) => comm.rank() as usize,
            Comm::Local(local) => local.rank,
        }
    }

    pub fn size(&self) -> usize {
        match &self.0 {
            Comm::Mpi(comm) => comm.size() as usize,
            Comm::Local(local) => local.members.len(),
        }
    }

    pub fn is_root(&self) -> bool {
        self.rank() == 0
    }

    /// The handle, for calls that rsmpi's safe interface cannot express.
    pub fn raw(&self) -> mpi::ffi::MPI_Comm {
        self.mpi().as_raw()
    }

    /// Puts ranks with the same `colour` in one group, ordered by `key`. `None` joins no group.
    pub fn split(&self, colour: Option<usize>, key: usize) -> Option<Self> {
        if let Comm::Local(local) = &self.0 {
            return local.split(colour, key).map(Self::local);
        }
        let _waiting = waiting();
        let colour = colour.map_or_else(Color::undefined, |c| Color::with_value(c as Count));
        self.mpi().split_by_color_with_key(colour, key as Count).map(Self::new)
    }

    /// A barrier that releases the ranks as nearly together as MPI can.
    pub fn barrier(&self) {
        if let Comm::Local(local) = &self.0 {
            return local.barrier();
        }
        let _waiting = waiting();
        self.mpi().barrier();
    }

    /// A barrier in which a rank sleeps, leaving its core and the network to those still working.
    pub fn idle_barrier(&self) {
        if let Comm::Local(local) = &self.0 {
            return local.barrier();
        }
        let _waiting = waiting();
        let mut request = self.mpi().immediate_barrier();
        let mut pause = Duration::from_micros(20);
        while let Err(pending) = request.test() {
            request = pending;
            thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(2));
        }
    }

    /// The largest value of any rank, for each position.
    pub fn max_each(&self, values: &[f64]) -> Vec<f64> {
        if let Comm::Local(local) = &self.0 {
            return local.reduce_each(values, f64::max);
        }
        let _waiting = waiting();
        let mut largest = vec![0.0; values.len()];
        self.mpi().all_reduce_into(values, &mut largest[..], SystemOperation::max());
        largest
    }

    /// The sum over the ranks, for each position.
    pub fn sum_each(&self, values: &[f64]) -> Vec<f64> {
        if let Comm::Local(local) = &self.0 {
            return local.reduce_each(values, |sum, value| sum + value);
        }
        let _waiting = waiting();
        let mut sums = vec![0.0; values.len()];
        self.mpi().all_reduce_into(values, &mut sums[..], SystemOperation::sum());
        sums
    }

    /// The largest value of any rank.
    pub fn max(&self, value: f64) -> f64 {
        self.max_each(&[value])[0]
    }

    /// Whether the condition holds on any rank.
    pub fn any(&self, condition: bool) -> bool {
        self.max(f64::from(condition)) > 0.0
    }

    /// The root's value, on every rank. Only the root needs to have one.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: Option<T>) -> T {
        if let Comm::Local(local) = &self.0 {
            return local.broadcast(value);
        }
        let root = self.mpi().process_at_rank(0);
        let _waiting = waiting();
        let mut bytes = value.as_ref().map(encode).unwrap_or_default();
        let mut length = bytes.len();
        root.broadcast_into(&mut length);
        bytes.resize(length, 0);
        root.broadcast_into(&mut bytes[..]);
        decode(&bytes)
    }

    /// Every rank's value in rank order, on the root.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Option<Vec<T>> {
        if let Comm::Local(local) = &self.0 {
            return Some(local.all_gather(value)).filter(|_| self.is_root());
        }
        let root = self.mpi().process_at_rank(0);
        let _waiting = waiting();
        let mine = encode(value);
        let length = mine.len() as Count;
        if !self.is_root() {
            root.gather_into(&length);
            root.gather_varcount_into(&mine[..]);
            return None;
        }
        let mut lengths = vec![0; self.size()];
        root.gather_into_root(&length, &mut lengths[..]);
        let mut total: Count = 0;
        let mut starts = Vec::new();
        for &length in &lengths {
            starts.push(total);
            total = total.checked_add(length).expect("a gather stays under 2 GiB");
        }
        let mut bytes = vec![0_u8; total as usize];
        let mut parts = PartitionMut::new(&mut bytes[..], &lengths[..], &starts[..]);
        root.gather_varcount_into_root(&mine[..], &mut parts);
        let part = |(&start, &length)| decode(&bytes[start as usize..][..length as usize]);
        Some(starts.iter().zip(&lengths).map(part).collect())
    }

    /// Every rank's value in rank order, on every rank.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Vec<T> {
        self.broadcast(self.gather(value))
    }

    /// Succeeds on all ranks or fails on all, with one message that names the ranks at fault.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        if !self.any(outcome.is_err()) {
            return outcome;
        }
        let failure =
            |error| Failure { exit: Exit::of(error), host: launcher::host(), cause: format!("{error:#}") };
        let failures = self.gather(&outcome.as_ref().err().map(failure));
        Err(self.broadcast(failures.map(|failures| describe(&failures))).into())
    }

    /// Turns a [`Skip`] on any rank into the same [`Skipped`] on all. Other errors return at once.
    pub fn agree_to_run<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.as_ref().is_err_and(|error| !error.is::<Skip>()) {
            return outcome;
        }
        self.agree(outcome).map_err(|error| match error.downcast() {
            Ok(Agreed { message, hosts, .. }) => Skipped { reason: message, hosts }.into(),
            Err(error) => error,
        })
    }
}

/// Why one rank cannot go on.
#[derive(Serialize, Deserialize)]
struct Failure {
    exit: Exit,
    host: String,
    cause: String,
}

/// The first failure's status, and one line for each cause, with its ranks unless they all say the same.
fn describe(outcomes: &[Option<Failure>]) -> Agreed {
    let failures: Vec<_> =
        outcomes.iter().enumerate().filter_map(|(rank, failure)| Some((rank, failure.as_ref()?))).collect();
    let (_, first) = failures[0];
    let have_all_failed = failures.len() == outcomes.len();
    if have_all_failed && failures.iter().all(|(_, failure)| failure.cause == first.cause) {
        return Agreed { exit: first.exit, message: first.cause.clone(), hosts: Vec::new() };
    }
    let by_cause = failures.iter().into_group_map_by(|(_, failure)| &failure.cause);
    let mut lines = by_cause.into_iter().sorted_by_key(|(_, ranks)| ranks[0].0).map(|(cause, ranks)| {
        let ids: IdSet = ranks.iter().map(|(rank, _)| *rank).collect();
        let hosts = ranks.iter().map(|(_, failure)| &failure.host).unique().join(", ");
        format!("rank{} {ids} on {hosts}: {cause}", if ids.len() > 1 { "s" } else { "" })
    });
    let hosts = failures.iter().filter(|_| !have_all_failed).map(|(_, failure)| failure.host.clone());
    Agreed { exit: first.exit, message: lines.join("\n"), hosts: hosts.unique().collect() }
}
