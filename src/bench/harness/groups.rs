//! Dividing the job into groups of one width, and keeping their communicators.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use anyhow::Result;
use itertools::Itertools;

use crate::{
    cluster::{
        comm,
        comm::Communicator,
        world::{Group, World},
    },
    device::{Device, cache::fingerprint},
    layer::Team,
    types::{Grouping, JobSize, Transport},
};

/// The groups of one width that run side by side, as one of their ranks sees them.
pub struct RankGroups {
    /// The ranks of all the groups.
    pub active: Group,
    /// This rank's group.
    pub own: Rc<Group>,
    /// The active ranks whose device is the same model as this rank's.
    pub same_model: Group,
    device: Rc<dyn Device>,
    communicators: RefCell<BTreeMap<CommunicatorKey, Rc<dyn Communicator>>>,
    /// The same ranks in narrower groups.
    parts: RefCell<BTreeMap<Team, Rc<Self>>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CommunicatorKey {
    library: Transport,
    sms: usize,
}

impl RankGroups {
    /// Divides `all` into groups that fill a node before they span two. Ranks that are left over get `None`.
    pub(super) fn divide(
        all: &Group,
        nodes: &NodeOrder,
        device: &Rc<dyn Device>,
        grouping: Grouping,
    ) -> Option<Self> {
        let position = nodes.position_of(all.rank())?;
        let span = grouping.span();
        let active = all.split((position < all.size() / span * span).then_some(0), position)?;
        let own = active.split(Some(grouping.group_at(position)), position)?;
        Self::new(active, own, device)
    }

    fn new(active: Group, own: Group, device: &Rc<dyn Device>) -> Option<Self> {
        let model = fingerprint([format!("{} {:?}", device.info().name, device.info().multiprocessors)]);
        let same_model = active.split(usize::from_str_radix(&model[..7], 16).ok(), active.rank())?;
        let own = Rc::new(own);
        let device = Rc::clone(device);
        Some(Self {
            active,
            own,
            same_model,
            device,
            communicators: RefCell::default(),
            parts: RefCell::default(),
        })
    }

    /// Each group cut into teams of this shape, which must fill it. All active ranks must call it.
    pub fn parts(self: &Rc<Self>, team: Team) -> Rc<Self> {
        if team.ranks() == self.own.size() {
            return Rc::clone(self);
        }
        let divide = || {
            let position = self.active.rank();
            let in_group = self.own.rank();
            let in_replica = in_group % (self.own.size() / team.replicas);
            let own =
                self.active.split(Some(position - in_group + in_replica / team.neighbours), position)?;
            Self::new(self.active.split(Some(0), position)?, own, &self.device)
        };
        let mut parts = self.parts.borrow_mut();
        Rc::clone(parts.entry(team).or_insert_with(|| Rc::new(divide().expect("no rank is left over"))))
    }

    /// This group's communicator, connected on first use. See [`comm::connect`]. All active ranks must call it.
    pub fn communicator(&self, library: Transport, sms: usize) -> Result<Rc<dyn Communicator>> {
        let key = CommunicatorKey { library, sms };
        if let Some(communicator) = self.communicators.borrow().get(&key) {
            return Ok(Rc::clone(communicator));
        }
        self.active.agree_to_run(comm::require(self.device.info().kind, library))?;
        let communicator = comm::connect(&self.device, &self.own, library, sms)?;
        self.communicators.borrow_mut().insert(key, Rc::clone(&communicator));
        Ok(communicator)
    }

    /// Closes the communicators. All active ranks must call it.
    pub(super) fn close(&self) -> Result<()> {
        self.parts.take().values().try_for_each(|parts| parts.close())?;
        self.communicators.take().into_values().try_for_each(|communicator| communicator.close())
    }
}

/// All ranks in order of their nodes. A rank's index in that order is its position.
pub struct NodeOrder {
    ranks: Vec<usize>,
    sizes: Vec<usize>,
}

impl NodeOrder {
    /// All ranks must call it.
    pub fn of(world: &World) -> Self {
        let first_on_node: usize = world.node.broadcast(Some(world.all.rank()));
        let nodes = world.all.all_gather(&first_on_node);
        Self {
            ranks: (0..nodes.len()).sorted_by_key(|&rank| nodes[rank]).collect(),
            sizes: nodes.iter().sorted().dedup_with_count().map(|(ranks, _)| ranks).collect(),
        }
    }

    /// The ranks of a job that is not running.
    pub fn planned(JobSize { ranks, ranks_per_node }: JobSize) -> Self {
        let ranks = (0..ranks).collect_vec();
        Self { sizes: ranks.chunks(ranks_per_node).map(<[usize]>::len).collect(), ranks }
    }

    /// The number of ranks on all nodes.
    pub fn ranks(&self) -> usize {
        self.ranks.len()
    }

    pub fn rank_at(&self, position: usize) -> usize {
        self.ranks[position]
    }

    pub fn position_of(&self, rank: usize) -> Option<usize> {
        self.ranks.iter().position(|&other| other == rank)
    }

    /// The number of ranks on each node.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// The most ranks on one node.
    pub fn widest(&self) -> usize {
        self.sizes.iter().copied().max().unwrap_or(1)
    }
}
