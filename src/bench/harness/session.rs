//! What every case of a run has to work with.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use anyhow::Result;

use super::{Injector, Operands, RankGroups, groups::NodeOrder, memory::MemorySharers};
use crate::{
    bench::harness::measure::{Batch, Choices, Sampling, Tuner},
    cluster::{comm, world::World},
    device::{Device, clock},
    error::catch_skipped,
    profiling::profiler,
    report::{Label, Rank},
    types::{DeviceKind, Fault, FaultInjection, Grouping, IdSet, JobSize, Method, Regime, SizeClass},
};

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
    pub inject: Option<FaultInjection>,
    /// Whether MPI takes GPU buffers. `None` asks the library.
    pub cuda_aware: Option<bool>,
    /// The tool whose output is to be printed.
    pub method: Option<Method>,
    pub dry_run: Option<DryRun>,
}

/// A run that lists its cases, and runs none.
#[derive(Clone, Copy, Debug)]
pub struct DryRun {
    /// The job to plan for, in place of the one that is running.
    pub size: Option<JobSize>,
}

/// A rank's processors.
pub struct Devices {
    /// What the run measures.
    pub measured: Rc<dyn Device>,
    /// The rank's cores and host memory. On a run without GPUs it is also `measured`.
    pub host: Rc<dyn Device>,
}

/// One rank's part in a run.
pub struct Session<'a> {
    pub world: &'a World,
    pub devices: Devices,
    pub settings: Settings,
    pub size_class: SizeClass,
    /// The job that cases are planned for. In a dry run, it can be larger than `world`.
    pub nodes: NodeOrder,
    /// Whether MPI takes GPU buffers on all ranks.
    pub cuda_aware: bool,
    /// The seconds that the present case may take.
    pub case_timeout: Cell<f64>,
    /// The caveats that apply to every figure of this rank.
    pub labels: BTreeSet<Label>,
    /// Whether GEMMs take their likeliest variant, and time no others.
    pub skip_tuning: bool,
    pub(super) sharers: MemorySharers,
    groups: RefCell<BTreeMap<Grouping, Option<Rc<RankGroups>>>>,
    tuned: Choices,
}

impl<'a> Session<'a> {
    /// All ranks must call it, each with its own record.
    pub fn new(world: &'a World, devices: Devices, settings: Settings, rank: &Rank) -> Self {
        let sharers = MemorySharers::count(&world.node, rank);
        let kind = devices.measured.info().kind;
        let on_gpu = kind == DeviceKind::Cuda;
        let labels = [
            (on_gpu && sharers.gpu > 1).then_some(Label::SharedGpu),
            rank.shares_cores.then_some(Label::Oversubscribed),
            settings.inject.map(|_| Label::Injected),
            profiler::disturbs_times().then_some(Label::Profiled),
            clock::is_scripted().then_some(Label::ScriptedClock),
        ];
        let lacks_cuda_awareness = !on_gpu || !settings.cuda_aware.unwrap_or_else(comm::mpi_is_cuda_aware);
        let planned_size = settings.dry_run.and_then(|run| run.size);
        Self {
            world,
            devices,
            size_class: SizeClass::new(kind, settings.quick, world.all.any(SizeClass::are_few(rank.threads))),
            cuda_aware: !world.all.any(lacks_cuda_awareness),
            nodes: planned_size.map_or_else(|| NodeOrder::of(world), NodeOrder::planned),
            skip_tuning: settings.quick,
            settings,
            case_timeout: Cell::new(0.0),
            labels: labels.into_iter().flatten().collect(),
            sharers,
            groups: RefCell::default(),
            tuned: Choices::default(),
        }
    }

    /// The device that the run measures.
    pub fn device(&self) -> &dyn Device {
        &*self.devices.measured
    }

    /// The rank's GPU or its cores. On a run without GPUs, both are its cores.
    pub fn processor(&self, kind: DeviceKind) -> &dyn Device {
        if kind == DeviceKind::Cuda { self.device() } else { &*self.devices.host }
    }

    pub fn kind(&self) -> DeviceKind {
        self.device().info().kind
    }

    pub fn on_gpu(&self) -> bool {
        self.kind() == DeviceKind::Cuda
    }

    /// The fault that `--inject` asks of this rank.
    pub fn fault(&self) -> Option<Fault> {
        self.settings.inject.filter(|inject| inject.rank == self.world.all.rank()).map(|inject| inject.fault)
    }

    pub fn injector(&self) -> Injector {
        Injector::new(self.fault())
    }

    /// Makes the inputs and outputs of a workload on `device`.
    pub fn operands<'b>(&self, device: &'b dyn Device) -> Operands<'b> {
        Operands::new(device, self.settings.seed, self.injector())
    }

    /// The sampling for a regime, with the user's flags applied.
    pub fn sampling(&self, regime: Regime) -> Sampling {
        let Settings { quick, iterations, warmup, duration, .. } = self.settings;
        let sampling = Sampling::new(regime, self.on_gpu(), quick);
        Sampling {
            samples: iterations,
            warmup: warmup.unwrap_or(sampling.warmup),
            duration: duration.unwrap_or(sampling.duration),
            reported: true,
            spans_power_window: sampling.spans_power_window && !profiler::replays(),
            batch: if profiler::replays() { Batch::Operations(1) } else { sampling.batch },
            ..sampling
        }
    }

    /// The seconds that a wait on the device may take. The watchdog fires sooner, since it can name the rank at fault.
    pub fn wait_timeout(&self) -> f64 {
        self.case_timeout.get() + WATCHDOG_SECONDS
    }

    /// Whether any rank lacks something. All ranks must call it.
    pub fn lacks(&self, required: Result<()>) -> bool {
        self.world.all.any(required.is_err())
    }

    /// The NUMA nodes that this rank is bound to.
    pub fn numa_nodes(&self) -> &IdSet {
        &self.sharers.numa_nodes
    }

    /// The groups of `width` neighbours. All ranks must call it, and those that are left over get `None`.
    pub fn groups(&self, width: usize) -> Option<Rc<RankGroups>> {
        self.groups_of(Grouping { width, stride: 1 })
    }

    /// As [`Self::groups`], with any stride.
    pub fn groups_of(&self, grouping: Grouping) -> Option<Rc<RankGroups>> {
        let divide = || {
            RankGroups::divide(&self.world.all, &self.nodes, &self.devices.measured, grouping).map(Rc::new)
        };
        self.groups.borrow_mut().entry(grouping).or_insert_with(divide).clone()
    }

    pub fn tuner<'b>(&'b self, groups: &'b RankGroups, regime: Regime) -> Tuner<'b> {
        Tuner {
            device: self.device(),
            ranks: &groups.active,
            peers: &groups.same_model,
            choices: &self.tuned,
            regime,
            skip_tuning: self.skip_tuning,
        }
    }

    /// Waits until the ranks that ran a case are done. If they skipped it, the ranks that sat it out skip it too.
    pub fn rejoin<T>(&self, outcome: Option<Result<T>>) -> Result<Option<T>> {
        let outcome = catch_skipped(outcome.transpose())?;
        self.world.all.idle_barrier();
        let reasons = self.world.all.gather(&outcome.as_ref().err().cloned());
        match self.world.all.broadcast(reasons.map(|reasons| reasons.into_iter().flatten().next())) {
            Some(skipped) => Err(skipped.into()),
            None => Ok(outcome.unwrap_or_default()),
        }
    }

    /// Closes the communicators, on all ranks.
    pub fn close(self) -> Result<()> {
        self.groups.take().values().flatten().try_for_each(|groups| groups.close())
    }
}
