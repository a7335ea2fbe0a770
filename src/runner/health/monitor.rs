//! The child that finds the node's GPUs, and reads their state and the NICs' before and after the tests.
//!
//! It makes no CUDA context, so it can watch a GPU that another job is using, and it outlives a worker that a fault ends.

use std::env;

use anyhow::Result;
use itertools::Itertools;

use super::protocol::{LastReading, Message, Problem, Step, Supervisor, Survey};
use crate::{
    cluster::{
        placement::{Host, Offer, place},
        world::launcher,
    },
    device::{
        Sensors, cuda,
        cuda::{
            Visible, sensors,
            sensors::{Census, Monitor},
        },
    },
    report::{DeviceInfo, Health, Occupancy, Rank},
    runner::{
        binding::{describe, identity},
        state::StateWatch,
    },
    types::{DeviceChoice, DeviceKind},
};

/// A GPU, or the CPU of a node without any.
struct Watched {
    gpu: Option<Visible>,
    monitor: Option<Monitor>,
    state: StateWatch,
}

fn announce(supervisor: &Supervisor, gpu: Option<&Visible>) {
    let subject = gpu.map_or_else(|| "the node".to_owned(), |gpu| format!("GPU {}", identity(gpu).pci));
    supervisor.tell(Message::Begins(Step::Reading(subject)));
}

/// A GPU that a worker would not be let into counts as busy too.
fn occupancy(gpu: &Visible) -> Option<Occupancy> {
    sensors::occupancy(gpu).map(|found| Occupancy { busy: found.busy || sensors::is_reserved(gpu), ..found })
}

impl Watched {
    fn begin(supervisor: &Supervisor, gpu: Option<Visible>, watches_node: bool) -> Self {
        announce(supervisor, gpu.as_ref());
        let kind = if gpu.is_some() { DeviceKind::Cuda } else { DeviceKind::Cpu };
        let state = StateWatch::begin(kind, gpu.as_ref().and_then(occupancy), watches_node);
        Self { monitor: gpu.as_ref().and_then(Monitor::open), gpu, state }
    }

    fn read(&self, supervisor: &Supervisor, looks_for_jobs: bool) -> Option<Health> {
        announce(supervisor, self.gpu.as_ref());
        let mut health = self.state.read(self.monitor.as_ref().map(|monitor| monitor as &dyn Sensors))?;
        // The memory in use and the utilisation may still be the workers' own, so only a process shows a new job.
        if looks_for_jobs
            && let Some(now) = self.gpu.as_ref().and_then(occupancy)
            && now.processes > Some(0)
        {
            health.occupancy = Some(now);
        }
        Some(health)
    }
}

/// The state of each GPU, with what NVML's census has found on the whole node.
fn read_all(
    supervisor: &Supervisor,
    watched: &[Watched],
    census: &Census,
    looks_for_jobs: bool,
) -> Vec<Option<Health>> {
    let mut states = watched.iter().map(|one| one.read(supervisor, looks_for_jobs)).collect_vec();
    for health in states.iter_mut().flatten() {
        health.mig |= census.has_mig;
    }
    if !census.unreachable.is_empty() {
        states[0].get_or_insert_default().unreachable_gpus = census.unreachable.clone();
    }
    states
}

/// The GPUs to check, in the order of the PCI bus. It is no error if a node has none.
fn find_gpus(host: &Host, census: &Census, device: DeviceChoice) -> Result<Vec<Visible>> {
    let are_hidden = env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty());
    if device == DeviceChoice::Cpu || (device == DeviceChoice::Auto && are_hidden) {
        return Ok(Vec::new());
    }
    // A driver that has not loaded looks like a container that was given no GPU, so only `--expect-gpus` can tell.
    let should_have_gpus =
        census.answering > 0 || device == DeviceChoice::Cuda || !host.machine.gpus.is_empty();
    match cuda::visible() {
        Ok(gpus) => Ok(gpus.into_iter().sorted_by_key(identity).collect()),
        Err(error) if should_have_gpus => Err(error),
        Err(_) => Ok(Vec::new()),
    }
}

pub fn serve(supervisor: &Supervisor, device: DeviceChoice) -> Result<()> {
    let host = Host::detect()?;
    let mut survey = Survey::default();
    let census = sensors::census();
    let (gpus, error) = match find_gpus(&host, &census, device) {
        Ok(gpus) => (gpus, None),
        Err(error) => (Vec::new(), Some(error)),
    };
    survey.obstacle =
        error.or_else(|| gpus.iter().find_map(|gpu| cuda::require_usable(gpu).err())).map(Problem::from);
    if !gpus.is_empty() {
        cuda::describe_driver(&mut survey.libraries);
    }
    // A job's prolog is shown only the job's GPUs.
    let shows_all = env::var_os("CUDA_VISIBLE_DEVICES").is_none() && !census.has_mig && !gpus.is_empty();
    let present = if shows_all { gpus.len() } else { gpus.len().max(census.answering) };

    let devices = if gpus.is_empty() { vec![None] } else { gpus.into_iter().map(Some).collect() };
    let offer =
        |gpu: &Option<Visible>| Offer { cpus: host.binding().cpus, gpus: gpu.iter().map(identity).collect() };
    let placements = place(&host.machine, &devices.iter().map(offer).collect_vec(), true)?;
    let watched =
        devices.into_iter().enumerate().map(|(index, gpu)| Watched::begin(supervisor, gpu, index == 0));
    let watched = watched.collect_vec();
    let states = read_all(supervisor, &watched, &census, false);
    for (index, (one, health)) in watched.iter().zip(states).enumerate() {
        let on_cpu = describe(&host.machine, &launcher::host(), &placements, index);
        survey.ranks.push(Rank {
            slurm_node: launcher::slurm_node(),
            visible_gpus: Some(present),
            health,
            device: one.gpu.as_ref().map_or(on_cpu.device.clone(), |gpu| DeviceInfo {
                serial: sensors::serial(&gpu.info),
                ..gpu.info.clone()
            }),
            ..on_cpu
        });
    }
    supervisor.tell(Message::Survey(Box::new(survey)));

    let LastReading { looks_for_jobs } = supervisor.hear();
    supervisor.tell(Message::States(read_all(supervisor, &watched, &census, looks_for_jobs)));
    Ok(())
}
