//! Dividing the job into groups of one width, and keeping their communicators.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use anyhow::Result;

use super::nodes::NodeOrder;
use crate::{
    platform::{
        cache::fingerprint,
        comm::{self, Communicator},
        device::Device,
        world::Group,
    },
    types::Transport,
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
    /// The same ranks in narrower groups, by width.
    parts: RefCell<BTreeMap<usize, Rc<Self>>>,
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
        width: usize,
    ) -> Option<Self> {
        Self::by_position(all, nodes.position_of(all.rank())?, device, width)
    }

    fn by_position(all: &Group, position: usize, device: &Rc<dyn Device>, width: usize) -> Option<Self> {
        let active = all.split((position < all.size() / width * width).then_some(0), position)?;
        let model = fingerprint([format!("{} {:?}", device.info().name, device.info().multiprocessors)]);
        let same_model = active.split(usize::from_str_radix(&model[..7], 16).ok(), position)?;
        let own = Rc::new(active.split(Some(position / width), position)?);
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

    /// Each group cut into parts of `width` neighbours, which must divide it. All active ranks must call it.
    pub fn parts(&self, width: usize) -> Rc<Self> {
        let divide = || Self::by_position(&self.active, self.active.rank(), &self.device, width);
        let mut parts = self.parts.borrow_mut();
        Rc::clone(parts.entry(width).or_insert_with(|| Rc::new(divide().expect("no rank is left over"))))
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
