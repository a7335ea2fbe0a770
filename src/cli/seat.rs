//! Start-up on each rank: taking a GPU, pinning beside it, and opening the devices.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::args::{DeviceChoice, Shared};
use crate::{
    device::{
        Device,
        cpu::Cpu,
        cuda::{self, Cuda, Visible},
    },
    placement::{Gpu, Host, Machine, Request, Seat, choose_gpus, plan},
    report::{DeviceInfo, Rank},
    terms::{DeviceKind, IdSet},
    world::{World, launcher},
};

/// A rank that is ready to measure.
pub struct Seated {
    pub record: Rank,
    /// The device under test, and the rank's cores.
    pub devices: [Rc<dyn Device>; 2],
}

/// Each rank's GPU and seat, from the CPUs that it may use and the GPUs that it sees.
pub fn place(
    machine: &Machine,
    ranks: &[(IdSet, Vec<Gpu>)],
    share_gpu: bool,
) -> Result<Vec<(Option<Gpu>, Seat)>> {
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
pub fn describe(machine: &Machine, host: &str, seats: &[Seat], local_rank: usize) -> Rank {
    let Seat { cpus, numa } = &seats[local_rank];
    let cores: IdSet = machine.cores_in(cpus).into_iter().collect();
    let on_same_core = |other: &&Seat| machine.cores_in(&other.cpus).iter().any(|core| cores.contains(core));
    Rank {
        rank: local_rank,
        host: host.to_owned(),
        local_rank,
        cpus: cpus.clone(),
        numa: numa.iter().copied().collect(),
        threads: cores.len(),
        shares_cores: seats.iter().filter(on_same_core).count() > 1,
        binding_errors: Vec::new(),
        device: DeviceInfo {
            cache_bytes: machine.cache_bytes(cpus),
            ..DeviceInfo::named(DeviceKind::Cpu, machine.cpu_model.clone())
        },
    }
}

fn identity(gpu: &Visible) -> Gpu {
    Gpu {
        pci: gpu.info.pci.clone().unwrap_or_default(),
        uuid: gpu.info.uuid.clone(),
        name: gpu.info.name.clone(),
    }
}

/// The GPUs that this rank sees, or none if the whole job runs on the CPU.
fn visible_gpus(world: &World, choice: DeviceChoice) -> Result<Vec<Visible>> {
    let wanted = match choice {
        DeviceChoice::Auto => world.all.any(cuda::is_installed()),
        choice => choice == DeviceChoice::Cuda,
    };
    if !wanted && choice == DeviceChoice::Auto {
        tracing::info!("no NVIDIA driver: running on the CPU");
    }
    world.all.agree(if wanted { cuda::visible() } else { Ok(Vec::new()) })
}

/// All ranks must call it.
pub fn take_seat(world: &World, host: &Host, shared: &Shared) -> Result<Seated> {
    let (machine, node) = (&host.machine, &world.node);
    let visible = visible_gpus(world, shared.device)?;
    let ranks = node.all_gather(&(host.binding().cpus, visible.iter().map(identity).collect_vec()));
    let (gpu, seat) = world.all.agree(place(machine, &ranks, shared.share_gpu))?.swap_remove(node.rank());

    let binding_errors = if shared.no_pin { Vec::new() } else { host.bind(&seat) };
    let bindings = node.all_gather(&host.binding());
    let mut record = Rank {
        rank: world.all.rank(),
        binding_errors,
        ..describe(machine, &launcher::host(), &bindings, node.rank())
    };
    // Unpinned ranks still run only their share of threads.
    let thread_cpus = machine.thread_cpus(&seat.cpus);
    record.threads = thread_cpus.len();
    let pin = |thread: usize| {
        if let Some(Err(error)) = (!shared.no_pin).then(|| host.bind_thread(thread_cpus[thread])) {
            tracing::warn!(
                "rank {} cannot pin a thread to CPU {}: {error}",
                record.rank,
                thread_cpus[thread]
            );
        }
    };
    let open = || {
        let cpu: Rc<dyn Device> =
            Rc::new(Cpu::new(record.device.clone(), record.threads, &pin).context("cannot start threads")?);
        let Some(gpu) = &gpu else { return Ok([Rc::clone(&cpu), cpu]) };
        let Some(own) = visible.iter().find(|own| identity(own) == *gpu) else {
            bail!("GPU {} has vanished", gpu.pci)
        };
        Ok([Rc::new(Cuda::open(own).with_context(|| format!("cannot start GPU {}", gpu.pci))?), cpu])
    };
    let devices = world.all.agree(open())?;
    record.device = devices[0].info().clone();
    Ok(Seated { record, devices })
}
