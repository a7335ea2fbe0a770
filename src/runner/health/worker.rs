//! A child that runs the tests on one device, as one rank of a job without MPI.

use std::{
    sync::{Mutex, PoisonError},
    thread,
    time::Duration,
};

use anyhow::Result;

use super::protocol::{Message, Step, Supervisor};
use crate::{
    bench::harness::Session,
    cluster::{
        placement::{Gpu, Host},
        world::World,
    },
    device::cuda,
    report::Report,
    runner::{
        BindingOptions, Job,
        binding::{BoundRank, EarlyBinding, bind_rank, visible_gpus},
        experiments::{list, measure_all},
    },
    types::DeviceChoice,
};

/// How long each case is sampled. That gives about ten samples on a GPU.
const CASE_SECONDS: f64 = 0.1;
const HEARTBEAT: Duration = Duration::from_millis(100);

/// Tests `gpu`, or else the CPU. The first worker fills in a copy of the supervisor's `report`.
pub fn serve(
    supervisor: &Supervisor,
    world: &World,
    job: &Job,
    gpu: Option<Gpu>,
    report: &Report,
) -> Result<()> {
    let host = Host::detect()?;
    let device = if gpu.is_some() { DeviceChoice::Cuda } else { DeviceChoice::Cpu };
    visible_gpus(device)?;
    supervisor.tell(Message::Begins(Step::OpeningDevice));
    let binding = BindingOptions { device, share_gpu: true, ..job.binding };
    let BoundRank { record, devices, state, .. } =
        bind_rank(world, &host, &EarlyBinding::given(&host, gpu), &binding, job.settings.inject)?;
    let report = world.all.gather(&record).map(|ranks| Mutex::new(Report { ranks, ..report.clone() }));

    let mut settings = job.settings.clone();
    settings.cuda_aware = Some(false);
    if !settings.quick {
        settings.duration.get_or_insert(CASE_SECONDS);
    }
    let mut session = Session::new(world, devices, settings, &record);
    session.skip_tuning = true;
    let announce = |name: &str, _| supervisor.tell(Message::Begins(Step::Running(name.to_owned())));
    let publish = || {
        if let Some(report) = &report {
            let report = report.lock().unwrap_or_else(PoisonError::into_inner);
            supervisor.tell(Message::Results(Box::new(report.clone())));
        }
    };
    measure_all(job, &session, &list(&job.task, &session)?, &state, report.as_ref(), announce, publish)?;
    publish();
    Ok(())
}

/// With a cold cache, compiling takes longer than any step may, and is no fault of the node's.
pub fn announce_compiling(supervisor: &'static Supervisor) {
    thread::spawn(|| {
        loop {
            thread::sleep(HEARTBEAT);
            if cuda::is_compiling() {
                supervisor.tell(Message::Compiling);
            }
        }
    });
}
