//! What every case of a run has to work with.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use anyhow::Result;

use crate::{
    cache::fingerprint,
    check::{Drill, Fault},
    comm::{self, Communicator},
    device::{Device, pages},
    error::{Skipped, catch_skipped, skip},
    measure::{Batch, Choices, Policy, Tuner},
    report::{Label, Rank, Record},
    terms::{DeviceKind, IdSet, Method, Regime, Transport, format_bytes},
    trace::profiler,
    world::{Group, World},
};

/// From this many threads a rank, the CPU's default sizes are the large ones.
const MANY_THREADS: usize = 16;
/// What the watchdog takes to end a job.
const WATCHDOG_SECONDS: f64 = 30.0;

/// The flags that all benchmarks share.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub quick: bool,
    pub iterations: Option<usize>,
    pub warmup: Option<usize>,
    pub duration: Option<f64>,

    pub seed: u64,
    pub drill: Option<Drill>,
    /// Whether MPI takes GPU buffers. `None` asks the library.
    pub cuda_aware: Option<bool>,
    /// The tool whose output is to be printed.
    pub method: Option<Method>,
}

/// How large a default problem should be. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    QuickCpu,
    SmallCpu,
    LargeCpu,
    QuickGpu,
    Gpu,
}

impl Scale {
    pub fn are_few(threads: usize) -> bool {
        threads < MANY_THREADS
    }

    pub fn new(device: DeviceKind, quick: bool, few_threads: bool) -> Self {
        match (device, quick, few_threads) {
            (DeviceKind::Cuda, true, _) => Self::QuickGpu,
            (DeviceKind::Cuda, false, _) => Self::Gpu,
            (DeviceKind::Cpu, true, _) => Self::QuickCpu,
            (DeviceKind::Cpu, false, true) => Self::SmallCpu,
            (DeviceKind::Cpu, false, false) => Self::LargeCpu,
        }
    }
}

/// The ranks that run groups of one width side by side, as one of them sees it.
pub struct Teams {
    /// The ranks of all the groups.
    pub active: Group,
    /// This rank's group.
    pub own: Rc<Group>,
    /// The active ranks with this rank's model of device.
    alike: Group,
    /// By library and by the multiprocessors that it may take.
    communicators: RefCell<BTreeMap<(Transport, usize), Rc<dyn Communicator>>>,
}

/// One rank's part in a run.
pub struct Session<'a> {
    pub world: &'a World,
    /// What the run measures.
    pub device: Rc<dyn Device>,
    /// The rank's cores and host memory. It is `device` too on a run without GPUs.
    pub host: Rc<dyn Device>,
    pub settings: Settings,
    pub scale: Scale,
    /// All ranks, node by node, each with the first rank of its node.
    pub by_node: Vec<(usize, usize)>,
    /// Whether MPI takes GPU buffers on all ranks.
    pub cuda_aware: bool,
    /// The seconds that the present case may take.
    pub allowed: Cell<f64>,
    /// What applies to every figure of this rank.
    pub(super) labels: BTreeSet<Label>,
    gpu_sharers: usize,
    /// The NUMA nodes that the rank is bound to, and the ranks that are bound to any of them.
    binding: (IdSet, usize),
    teams: RefCell<BTreeMap<usize, Option<Rc<Teams>>>>,
    choices: Choices,
    measured: RefCell<BTreeMap<String, Option<Record>>>,
}

impl<'a> Session<'a> {
    /// All ranks must call it. `seat` is this rank's record.
    pub fn new(
        world: &'a World,
        [device, host]: [Rc<dyn Device>; 2],
        settings: Settings,
        seat: &Rank,
    ) -> Self {
        let uuid = &device.info().uuid;
        let gpu_sharers = world.node.all_gather(uuid).iter().filter(|other| *other == uuid).count();
        let numa: IdSet = seat.numa.iter().copied().collect();
        let numa_sharers = world.node.all_gather(&numa).iter().filter(|other| other.meets(&numa)).count();
        let on_gpu = device.info().kind == DeviceKind::Cuda;
        let labels = [
            (Label::SharedGpu, on_gpu && gpu_sharers > 1),
            (Label::Oversubscribed, seat.shares_cores),
            (Label::Drill, settings.drill.is_some()),
            (Label::Profiled, profiler::mode().profile),
        ];
        let scale =
            Scale::new(device.info().kind, settings.quick, world.all.any(Scale::are_few(seat.threads)));
        let cuda_aware =
            !world.all.any(!on_gpu || !settings.cuda_aware.unwrap_or_else(comm::mpi_is_cuda_aware));
        let node: usize = world.node.broadcast(Some(world.all.rank()));
        let mut by_node: Vec<(usize, usize)> = world.all.all_gather(&node).into_iter().enumerate().collect();
        by_node.sort_by_key(|&(rank, node)| (node, rank));
        let labels = labels.into_iter().filter_map(|(label, applies)| applies.then_some(label)).collect();
        Self {
            world,
            device,
            host,
            settings,
            scale,
            by_node,
            cuda_aware,
            labels,
            gpu_sharers,
            binding: (numa, numa_sharers),
            teams: RefCell::default(),
            allowed: Cell::new(0.0),
            choices: Choices::default(),
            measured: RefCell::default(),
        }
    }

    /// The most ranks on one node.
    pub fn widest_node(&self) -> usize {
        self.by_node.chunk_by(|a, b| a.1 == b.1).map(<[_]>::len).max().unwrap_or(1)
    }

    pub fn kind(&self) -> DeviceKind {
        self.device.info().kind
    }

    pub fn on_gpu(&self) -> bool {
        self.kind() == DeviceKind::Cuda
    }

    /// The fault that this rank is to show.
    pub fn fault(&self) -> Option<Fault> {
        self.settings.drill.filter(|drill| drill.rank == self.world.all.rank()).map(|drill| drill.fault)
    }

    /// The sampling for a regime, with the user's flags applied.
    pub fn policy(&self, regime: Regime) -> Policy {
        let Settings { quick, iterations, warmup, duration, .. } = self.settings;
        let policy = Policy::new(regime, self.on_gpu(), quick);
        Policy {
            samples: iterations,
            warmup: warmup.unwrap_or(policy.warmup),
            duration: duration.unwrap_or(policy.duration),
            reported: true,
            batch: if profiler::replays() { Batch::Operations(1) } else { policy.batch },
            ..policy
        }
    }

    /// The seconds that a wait on the device may take. The watchdog, which knows more, fires sooner.
    pub fn patience(&self) -> f64 {
        self.allowed.get() + WATCHDOG_SECONDS
    }

    /// Whether any rank lacks something. All ranks must call it.
    pub fn lacks(&self, required: Result<()>) -> bool {
        self.world.all.any(required.is_err())
    }

    /// Rank 0's record of some `work`, which is measured unless it already has been.
    pub fn once(
        &self,
        work: String,
        measure: impl FnOnce() -> Result<Option<Record>>,
    ) -> Result<Option<Record>> {
        if let Some(known) = self.measured.borrow().get(&work) {
            return Ok(known.clone());
        }
        measure().inspect(|record| {
            self.measured.borrow_mut().insert(work, record.clone());
        })
    }

    /// A `Skip` unless every rank that shares the memory of `kind` can have `bytes` of it.
    pub fn require_memory(&self, kind: DeviceKind, bytes: usize) -> Result<()> {
        if kind == DeviceKind::Cuda {
            return require_room(bytes, self.gpu_sharers, "GPU memory", self.device.free_bytes()?);
        }
        require_room(bytes, self.world.node.size(), "host memory", self.host.free_bytes()?)?;
        // The binding is strict, so the kernel would kill the rank rather than use another NUMA node.
        let (numa, sharers) = &self.binding;
        pages::free_within(numa)
            .map_or(Ok(()), |free| require_room(bytes, *sharers, &format!("NUMA {numa}"), free))
    }

    /// Divides the ranks into groups of `width` that fill a node before they span two.
    ///
    /// All ranks must call it. Those left over get `None`.
    pub fn teams(&self, width: usize) -> Option<Rc<Teams>> {
        let all = &self.world.all;
        let divide = || {
            let position = self.by_node.iter().position(|&(rank, _)| rank == all.rank())?;
            let active = all.split((position < all.size() / width * width).then_some(0), position)?;
            let info = self.device.info();
            let model = fingerprint([format!("{} {:?}", info.name, info.multiprocessors)]);
            let alike = active.split(usize::from_str_radix(&model[..7], 16).ok(), position)?;
            let own = Rc::new(active.split(Some(position / width), position)?);
            Some(Rc::new(Teams { active, own, alike, communicators: RefCell::default() }))
        };
        self.teams.borrow_mut().entry(width).or_insert_with(divide).clone()
    }

    /// The group's communicator, connected on first use. See [`comm::connect`]. All active ranks must call it.
    pub fn communicator(
        &self,
        teams: &Teams,
        library: Transport,
        multiprocessors: usize,
    ) -> Result<Rc<dyn Communicator>> {
        let (mut known, key) = (teams.communicators.borrow_mut(), (library, multiprocessors));
        if let Some(communicator) = known.get(&key) {
            return Ok(Rc::clone(communicator));
        }
        teams.active.agree_to_run(comm::require(self.kind(), library))?;
        Ok(Rc::clone(known.entry(key).or_insert(comm::connect(
            &self.device,
            &teams.own,
            library,
            multiprocessors,
        )?)))
    }

    pub fn tuner<'b>(&'b self, teams: &'b Teams, regime: Regime) -> Tuner<'b> {
        Tuner {
            device: &*self.device,
            peers: &teams.alike,
            choices: &self.choices,
            regime,
            hasty: self.settings.quick,
        }
    }

    /// Rejoins the ranks that sat a case out with those that ran it, and shares a skip with them.
    pub fn rejoin<T>(&self, outcome: Option<Result<T>>) -> Result<Option<T>> {
        let outcome = catch_skipped(outcome.transpose())?;
        self.world.all.rest();
        let reasons = self.world.all.gather(&outcome.as_ref().err().cloned());
        match self.world.all.broadcast(reasons.map(|reasons| reasons.into_iter().flatten().next())) {
            Some(reason) => Err(Skipped(reason).into()),
            None => Ok(outcome.unwrap_or_default()),
        }
    }

    /// Closes the communicators, on all ranks.
    pub fn close(self) -> Result<()> {
        self.teams
            .take()
            .values()
            .flatten()
            .flat_map(|teams| teams.communicators.take().into_values())
            .try_for_each(|comm| comm.close())
    }
}

/// A `Skip` unless each of `sharers` can have `bytes`.
pub(super) fn require_room(bytes: usize, sharers: usize, memory: &str, free: usize) -> Result<()> {
    let needed = bytes.saturating_mul(sharers);
    if needed > free {
        let (needed, free) = (format_bytes(needed), format_bytes(free));
        skip!("needs {needed} of {memory} for {sharers} rank(s), and {free} is free: use a smaller size");
    }
    Ok(())
}
