//! The child that finds the node's GPUs, and reads their state and the NICs' before and after the tests.
//!
//! It makes no CUDA context, so it can watch a GPU that another job is using, and it outlives a worker that a fault ends.

use std::env;

use anyhow::Result;
use itertools::Itertools;

use super::protocol::{LastReading, Message, Step, Supervisor, Survey};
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
        let now = self.gpu.as_ref().filter(|_| looks_for_jobs).and_then(occupancy);
        health.occupancy = now.filter(|now| now.busy).or(health.occupancy);
        Some(health)
    }
}

/// The GPUs to check. What is wrong with them as a whole goes into `survey`.
fn find_gpus(host: &Host, census: &Census, device: DeviceChoice, survey: &mut Survey) -> Vec<Visible> {
    if census.lost > 0 {
        survey
            .faults
            .push(format!("gpu_lost: {} GPU(s) have fallen off the bus; reboot the node", census.lost));
    }
    let are_hidden = env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty());
    if device == DeviceChoice::Cpu || (device == DeviceChoice::Auto && are_hidden) {
        return Vec::new();
    }
    match cuda::visible() {
        Ok(gpus) => return gpus,
        Err(error) if census.answering > 0 && !cuda::can_start() => {
            survey.obstacle = Some(format!("{error:#}"))
        }
        Err(error) if census.answering > 0 => {
            survey.faults.push(format!("the driver does not start: {error:#}"))
        }
        // A driver that has not loaded looks like a container that was given no GPU, so only `--expect-gpus` can tell.
        Err(error) if device == DeviceChoice::Cuda || !host.machine.gpus.is_empty() => {
            survey.obstacle = Some(format!("{error:#}"));
        }
        Err(_) => {}
    }
    Vec::new()
}

pub fn serve(supervisor: &Supervisor, device: DeviceChoice) -> Result<()> {
    let host = Host::detect()?;
    let mut survey = Survey::default();
    let census = sensors::census();
    let gpus = find_gpus(&host, &census, device, &mut survey);
    let gpus = gpus.into_iter().sorted_by_key(identity).collect_vec();
    if let Some(error) = gpus.iter().find_map(|gpu| cuda::require_usable(gpu).err()) {
        survey.obstacle = Some(format!("{error:#}"));
    }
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
    for (index, one) in watched.iter().enumerate() {
        let on_cpu = describe(&host.machine, &launcher::host(), &placements, index);
        survey.ranks.push(Rank {
            slurm_node: launcher::slurm_node(),
            visible_gpus: Some(present),
            health: one.read(supervisor, false),
            device: one.gpu.as_ref().map_or(on_cpu.device.clone(), |gpu| DeviceInfo {
                serial: sensors::serial(&gpu.info),
                ..gpu.info.clone()
            }),
            ..on_cpu
        });
    }
    supervisor.tell(Message::Survey(Box::new(survey)));

    let LastReading { looks_for_jobs } = supervisor.hear();
    supervisor
        .tell(Message::States(watched.iter().map(|one| one.read(supervisor, looks_for_jobs)).collect()));
    Ok(())
}
