//! Start-up on each rank: taking a GPU, pinning beside it, and opening the devices.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::shared::{DeviceChoice, Shared};
use crate::{
    check::{Drill, Fault},
    device::{
        Device,
        cpu::Cpu,
        cuda::{self, Cuda, Visible},
    },
    placement::{Gpu, Host, Machine, Request, Seat, choose_gpus, choose_nics, plan},
    report::{DeviceInfo, Excluded, Rank},
    terms::{DeviceKind, IdSet},
    world::{World, launcher},
};

/// A rank that is ready to measure.
pub struct Seated {
    pub record: Rank,
    /// The device under test, and the rank's cores.
    pub devices: [Rc<dyn Device>; 2],
    pub excluded: Vec<Excluded>,
}

/// The GPU and the seat of each rank of a node.
pub type Seats = Vec<(Option<Gpu>, Seat)>;

/// Each rank's GPU and seat, from the CPUs that it may use and the GPUs that it sees.
pub fn place(machine: &Machine, ranks: &[(IdSet, Vec<Gpu>)], share_gpu: bool) -> Result<Seats> {
    let gpus = choose_gpus(machine, ranks);
    let distinct = gpus.iter().flatten().sorted().dedup().count();
    ensure!(
        share_gpu || distinct == gpus.iter().flatten().count(),
        "{} ranks on one host have {distinct} GPU(s) between them: start one rank a GPU, or pass --share-gpu",
        ranks.len()
    );
    let requests = ranks
        .iter()
        .zip(&gpus)
        .map(|((allowed, _), gpu)| Request { allowed: allowed.clone(), gpu: gpu.clone() });
    let seats = plan(machine, &requests.collect_vec());
    Ok(gpus.into_iter().zip(seats).collect())
}

/// The record of `local_rank`, among a node's `seats`, with its cores as its device.
pub fn describe(machine: &Machine, host: &str, seats: &[(Option<Gpu>, Seat)], local_rank: usize) -> Rank {
    let (gpu, Seat { cpus, numa }) = &seats[local_rank];
    let cores: IdSet = machine.cores_in(cpus).into_iter().collect();
    let on_same_core =
        |(_, other): &&(_, Seat)| machine.cores_in(&other.cpus).iter().any(|core| cores.contains(core));
    Rank {
        rank: local_rank,
        host: host.to_owned(),
        slurm_node: None,
        local_rank,
        cpus: cpus.clone(),
        numa: numa.iter().copied().collect(),
        threads: cores.len(),
        shares_cores: seats.iter().filter(on_same_core).count() > 1,
        host_cores: Some(machine.cores.len()),
        allowed_cores: None,
        near_gpu: gpu.as_ref().and_then(|gpu| machine.beside(gpu)).map(|beside| beside.meets(cpus)),
        visible_gpus: None,
        nic: choose_nics(machine, seats).swap_remove(local_rank),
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

/// Binds this rank and opens its devices. All ranks must call it, and each gets only its own failure.
fn sit_down(world: &World, host: &Host, shared: &Shared) -> Result<Seated> {
    let (machine, node, allowed) = (&host.machine, &world.node, host.binding().cpus);
    let on_gpus = match shared.device {
        DeviceChoice::Auto => world.all.any(cuda::is_installed()),
        choice => choice == DeviceChoice::Cuda,
    };
    if !on_gpus && shared.device == DeviceChoice::Auto {
        tracing::info!("no NVIDIA driver: running on the CPU");
    }
    let visible = if on_gpus { cuda::visible() } else { Ok(Vec::new()) };
    let ranks = node.all_gather(&(allowed.clone(), visible.iter().flatten().map(identity).collect_vec()));
    let placed = place(machine, &ranks, shared.share_gpu);
    let seat = placed.as_ref().ok().map(|placed| &placed[node.rank()].1);
    let binding_errors = seat.filter(|_| !shared.no_pin).map(|seat| host.bind(seat)).unwrap_or_default();
    let bindings = node.all_gather(&host.binding());
    let (visible, placed) = (visible?, placed?);
    let dead = Some(Drill { fault: Fault::Dead, rank: world.all.rank() });
    ensure!(shared.inject != dead, "--inject asked for its device not to start");

    // Unpinned ranks still run only their share of threads.
    let (gpu, seat) = &placed[node.rank()];
    let thread_cpus = machine.thread_cpus(&seat.cpus);
    let bound = placed.iter().map(|(gpu, _)| gpu.clone()).zip(bindings).collect_vec();
    let mut record = Rank {
        rank: world.all.rank(),
        slurm_node: launcher::slurm_node(),
        threads: thread_cpus.len(),
        allowed_cores: Some(machine.cores_in(&allowed).len()),
        visible_gpus: on_gpus.then_some(visible.len()),
        binding_errors,
        ..describe(machine, &launcher::host(), &bound, node.rank())
    };
    let pin = |thread: usize| {
        if let Some(Err(error)) = (!shared.no_pin).then(|| host.bind_thread(thread_cpus[thread])) {
            tracing::warn!(
                "rank {} cannot pin a thread to CPU {}: {error}",
                record.rank,
                thread_cpus[thread]
            );
        }
    };
    let cpu: Rc<dyn Device> =
        Rc::new(Cpu::new(record.device.clone(), record.threads, &pin).context("cannot start threads")?);
    let device: Rc<dyn Device> = match visible.iter().find(|own| Some(identity(own)) == *gpu) {
        Some(own) => {
            Rc::new(Cuda::open(own).with_context(|| format!("cannot start GPU {}", identity(own).pci))?)
        }
        None => Rc::clone(&cpu),
    };
    record.device = device.info().clone();
    Ok(Seated { record, devices: [device, cpu], excluded: Vec::new() })
}

/// Seats every rank, or names every one that failed. With `--keep-going` their nodes leave the world instead,
/// and get `None`. All ranks must call it.
pub fn take_seat(world: &mut World, host: &Host, shared: &Shared) -> Result<Option<Seated>> {
    let seated = sit_down(world, host, shared);
    let unfit = world.node.any(seated.is_err());
    if !shared.keep_going || !world.all.any(unfit) || !world.all.any(!unfit) {
        return world.all.agree(seated).map(Some);
    }
    let failure = |error: &anyhow::Error| Excluded {
        host: launcher::host(),
        slurm_node: launcher::slurm_node(),
        reason: format!("rank {}: {error:#}", world.all.rank()),
    };
    let excluded = world.all.all_gather(&seated.as_ref().err().map(failure)).into_iter().flatten().collect();
    world.divide(unfit);
    let renumber = |seated: Seated| Seated {
        record: Rank { rank: world.all.rank(), ..seated.record },
        excluded,
        ..seated
    };
    Ok(seated.ok().filter(|_| !unfit).map(renumber))
}
