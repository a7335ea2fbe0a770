//! Start-up on each rank: taking a GPU, pinning beside it, and opening the devices.
//!
//! MPI's network library chooses its NIC as it starts, by the rank's cores and its current GPU. So [`bind_early`] places
//! each rank before that, from the launcher's variables alone. Once MPI is up, [`bind_ranks`] has a node's ranks compare
//! their choices, and corrects any that clash.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::state::StateWatch;
use crate::{
    bench::harness::Devices,
    cluster::{
        comm,
        placement::{Binding, Gpu, Host, Machine, Offer, Placement, RankView, place, place_alone},
        world::{Group, World, launcher},
    },
    device::{
        Device, cache, clock,
        cpu::Cpu,
        cuda,
        cuda::{Cuda, Visible, sensors},
    },
    error::DeviceFault,
    report::{DeviceInfo, Excluded, Occupancy, Rank},
    types::{DeviceChoice, DeviceKind, Fault, FaultInjection, IdSet},
};

/// What the flags say about placing the ranks.
#[derive(Clone, Copy, Default)]
pub struct BindingOptions {
    pub device: DeviceChoice,
    /// Several ranks may use one GPU.
    pub share_gpu: bool,
    /// Keep the launcher's binding.
    pub no_pin: bool,
    /// Go on without the nodes on which a rank cannot start.
    pub keep_going: bool,
}

/// A rank before MPI starts.
pub struct EarlyBinding {
    /// The CPUs that the launcher allowed it.
    allowed: IdSet,
    /// The GPU that it has taken.
    gpu: Option<Gpu>,
    /// Others' use of that GPU, before this rank made a context on it.
    occupancy: Option<Occupancy>,
}

impl EarlyBinding {
    /// A rank that has been told its GPU, and is not yet pinned.
    pub fn given(host: &Host, gpu: Option<Gpu>) -> Self {
        Self { allowed: host.binding().cpus, gpu, occupancy: None }
    }
}

/// A rank that is ready to measure.
pub struct BoundRank {
    pub record: Rank,
    pub devices: Devices,
    pub state: StateWatch,
    pub excluded: Vec<Excluded>,
}

/// The record of `local_rank`, among a node's `placements`, with its cores as its device.
pub fn describe(machine: &Machine, host: &str, placements: &[Placement], local_rank: usize) -> Rank {
    let Placement { gpu, binding: Binding { cpus, numa }, nic } = &placements[local_rank];
    let cores: IdSet = machine.cores_in(cpus).into_iter().collect();
    let on_same_core =
        |other: &&Placement| machine.cores_in(&other.binding.cpus).iter().any(|core| cores.contains(core));
    let nic = nic.as_ref().map(|nic| nic.name.clone());
    Rank {
        rank: local_rank,
        host: host.to_owned(),
        slurm_node: None,
        local_rank,
        cpus: cpus.clone(),
        numa: numa.iter().copied().collect(),
        threads: cores.len(),
        shares_cores: placements.iter().filter(on_same_core).count() > 1,
        host_cores: Some(machine.cores.len()),
        allowed_cores: None,
        near_gpu: gpu.as_ref().and_then(|gpu| machine.beside(gpu)).map(|beside| beside.meets(cpus)),
        visible_gpus: None,
        nearest_nic: nic.clone(),
        nic,
        switches: Vec::new(),
        libraries: None,
        binding_errors: Vec::new(),
        health: None,
        device: DeviceInfo {
            cache_bytes: machine.cache_bytes(cpus),
            ..DeviceInfo::named(DeviceKind::Cpu, machine.cpu_model.clone())
        },
    }
}

pub fn identity(gpu: &Visible) -> Gpu {
    Gpu {
        pci: gpu.info.pci.clone().unwrap_or_default(),
        uuid: gpu.info.uuid.clone(),
        name: gpu.info.name.clone(),
    }
}

/// The GPUs that this rank sees, if `device` asks for them on this host.
pub fn visible_gpus(device: DeviceChoice) -> Result<Vec<Visible>> {
    let on_gpus = device == DeviceChoice::Cuda || (device == DeviceChoice::Auto && cuda::is_installed());
    if on_gpus { cuda::visible() } else { Ok(Vec::new()) }
}

/// What the launcher has told and given this rank. Call it before binding.
pub fn own_view(host: &Host, visible: &[Visible]) -> RankView {
    let local_rank = launcher::local_rank().unwrap_or(0);
    let cpus = host.binding().cpus;
    RankView {
        local_rank,
        ranks_on_host: launcher::ranks_on_this_host().unwrap_or(1).max(local_rank + 1),
        is_bound: launcher::has_bound_ranks()
            && host.machine.cores_in(&cpus).len() < host.machine.cores.len(),
        offer: Offer { cpus, gpus: visible.iter().map(identity).collect() },
    }
}

/// Pins this rank, asks for its NIC and makes its GPU current, as far as it can tell which they are.
///
/// It ignores failures, since [`bind_ranks`] meets them again when all ranks can agree on one message.
pub fn bind_early(host: &Host, options: &BindingOptions) -> EarlyBinding {
    let allowed = host.binding().cpus;
    let mut occupancy = None;
    let mut bind = || {
        if super::has_other_ranks() {
            launcher::local_rank().and(launcher::ranks_on_this_host())?;
        }
        let visible = visible_gpus(options.device).ok()?;
        let guess = place_alone(&host.machine, &own_view(host, &visible), options.share_gpu).ok()?;
        // MPI keeps streams in the context that it starts in, so a GPU that may change is better taken afterwards.
        let Placement { gpu, binding, nic } = Some(guess.placement).filter(|_| !guess.gpu_is_arbitrary)?;
        if !options.no_pin {
            host.bind(&binding);
        }
        if let Some(nic) = nic.filter(|_| host.machine.nics.len() > 1) {
            comm::ask_for_nic(&nic);
        }
        let own = visible.iter().find(|own| Some(identity(own)) == gpu)?;
        occupancy = sensors::occupancy(own);
        // A GPU that fails here stays this rank's, so that it is named rather than passed over.
        let _ = own.make_current();
        gpu
    };
    EarlyBinding { gpu: bind(), allowed, occupancy }
}

/// The node's placements. Ranks keep the GPUs that they took before MPI started, unless those clash.
fn place_node(
    node: &Group,
    machine: &Machine,
    early: &EarlyBinding,
    visible: &[Visible],
    share_gpu: bool,
) -> Result<Vec<Placement>> {
    let offer = |gpus: Vec<Gpu>| node.all_gather(&Offer { cpus: early.allowed.clone(), gpus });
    let all = visible.iter().map(identity).collect_vec();
    let kept = offer(early.gpu.clone().map_or_else(|| all.clone(), |gpu| vec![gpu]));
    let free = offer(all);
    place(machine, &kept, false).or_else(|_| place(machine, &free, share_gpu))
}

/// Other jobs' use of this rank's GPU. All ranks of the node must call it before they open their devices.
///
/// Each rank looks before it makes a context, but may see that of another rank. The first to look sees none of them,
/// so the least use that any has seen counts.
fn occupancy(node: &Group, early: &EarlyBinding, own: Option<&Visible>) -> Option<Occupancy> {
    let sightings =
        [early.gpu.clone().zip(early.occupancy), own.map(identity).zip(own.and_then(sensors::occupancy))];
    let all = node.all_gather(&sightings).into_iter().flatten().flatten();
    let own = own.map(identity)?;
    all.filter(|(gpu, _)| *gpu == own).map(|(_, occupancy)| occupancy).min()
}

/// Lets the first rank on each model of GPU write the cache. All ranks must call it.
fn choose_cache_writers(all: &Group, gpu: Option<&Gpu>) {
    let first_of_each =
        |models: Vec<Option<String>>| (0..models.len()).unique_by(|&rank| &models[rank]).collect();
    let writers: Vec<usize> = all.broadcast(all.gather(&gpu.map(|gpu| gpu.name.clone())).map(first_of_each));
    cache::allow_writing(writers.contains(&all.rank()));
}

/// Binds this rank and opens its devices. All ranks must call it, and each gets only its own failure.
pub fn bind_rank(
    world: &World,
    host: &Host,
    early: &EarlyBinding,
    options: &BindingOptions,
    inject: Option<FaultInjection>,
) -> Result<BoundRank> {
    let World { all, node, .. } = world;
    let machine = &host.machine;
    let on_gpus = match options.device {
        DeviceChoice::Auto => all.any(cuda::is_installed()),
        choice => choice == DeviceChoice::Cuda,
    };
    if !on_gpus && options.device == DeviceChoice::Auto {
        tracing::info!("no NVIDIA driver: running on the CPU");
    }
    let visible = if on_gpus { cuda::visible() } else { Ok(Vec::new()) };
    let placements =
        place_node(node, machine, early, visible.as_deref().unwrap_or_default(), options.share_gpu);
    let own = placements.as_ref().ok().map(|placements| &placements[node.rank()]);
    let binding_errors =
        own.filter(|_| !options.no_pin).map(|own| host.bind(&own.binding)).unwrap_or_default();
    let applied = node.all_gather(&host.binding());
    choose_cache_writers(all, own.and_then(|own| own.gpu.as_ref()));
    let is_own = |gpu: &&Visible| own.is_some_and(|own| own.gpu == Some(identity(gpu)));
    let own_gpu = visible.iter().flatten().find(is_own).cloned();
    let occupancy = occupancy(node, early, own_gpu.as_ref());
    if !on_gpus {
        clock::script_if_asked()?;
    }
    let visible = visible?;
    let mut placements = placements?;
    ensure!(
        !inject.is_some_and(|inject| inject.fault == Fault::Dead && inject.rank == all.rank()),
        DeviceFault("--inject asked for its device not to start".to_owned())
    );

    // Unpinned ranks still run only their share of threads.
    let thread_cpus = machine.thread_cpus(&placements[node.rank()].binding.cpus);
    for (placement, binding) in placements.iter_mut().zip(applied) {
        placement.binding = binding;
    }
    let only_nic = || machine.nics.iter().exactly_one().ok().map(|nic| nic.name.clone());
    let mut record = Rank {
        rank: all.rank(),
        slurm_node: launcher::slurm_node(),
        switches: launcher::switches(),
        threads: thread_cpus.len(),
        allowed_cores: Some(machine.cores_in(&early.allowed).len()),
        visible_gpus: on_gpus.then_some(visible.len()),
        nic: comm::requested_nics().or_else(only_nic),
        binding_errors,
        ..describe(machine, &launcher::host(), &placements, node.rank())
    };
    let pin = |thread: usize| {
        let cpu = thread_cpus[thread];
        if !options.no_pin
            && let Err(error) = host.bind_thread(cpu)
        {
            tracing::warn!("rank {} cannot pin a thread to CPU {cpu}: {error}", record.rank);
        }
    };
    let cpu: Rc<dyn Device> =
        Rc::new(Cpu::new(record.device.clone(), record.threads, &pin).context("cannot start threads")?);
    let device: Rc<dyn Device> = match &own_gpu {
        Some(own) => {
            Rc::new(Cuda::open(own).with_context(|| format!("cannot start GPU {}", identity(own).pci))?)
        }
        None => Rc::clone(&cpu),
    };
    record.device = DeviceInfo { serial: sensors::serial(device.info()), ..device.info().clone() };
    let state = StateWatch::begin(record.device.kind, occupancy, node.is_root());
    record.health = state.read(device.sensors());
    Ok(BoundRank { record, devices: Devices { measured: device, host: cpu }, state, excluded: Vec::new() })
}

/// Binds every rank, or names every one that failed. With `--keep-going` their nodes leave the world instead,
/// and get `None`. All ranks must call it.
pub fn bind_ranks(
    world: &mut World,
    host: &Host,
    early: &EarlyBinding,
    options: &BindingOptions,
    inject: Option<FaultInjection>,
) -> Result<Option<BoundRank>> {
    let bound = bind_rank(world, host, early, options, inject);
    let unfit = world.node.any(bound.is_err());
    if !options.keep_going || !world.all.any(unfit) || !world.all.any(!unfit) {
        return world.all.agree(bound).map(Some);
    }
    let failure = |error: &anyhow::Error| Excluded {
        host: launcher::host(),
        slurm_node: launcher::slurm_node(),
        reason: format!("rank {}: {error:#}", world.all.rank()),
    };
    let excluded = world.all.all_gather(&bound.as_ref().err().map(failure)).into_iter().flatten().collect();
    world.divide(unfit);
    let renumber = |bound: BoundRank| BoundRank {
        record: Rank { rank: world.all.rank(), ..bound.record },
        excluded,
        ..bound
    };
    Ok(bound.ok().filter(|_| !unfit).map(renumber))
}
