//! A child that runs the tests on one device, as one rank of a job without MPI.

use std::{
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::protocol::{Assignment, Injected, Message, Step, Supervisor};
use crate::{
    bench::{
        Experiment,
        harness::{Session, Settings},
    },
    cluster::{placement::Host, world::World},
    device::cuda,
    report::{Libraries, Report, Run},
    runner::{
        BindingOptions, Job,
        binding::{BoundRank, EarlyBinding, bind_rank, visible_gpus},
        experiments::{list, name, run_one},
        recheck,
        recheck::Origin,
    },
    types::{DeviceChoice, Fault, FaultInjection},
    verdict::Criteria,
};

/// How long each case is sampled. That gives about ten samples on a GPU.
const CASE_SECONDS: f64 = 0.1;
const HEARTBEAT: Duration = Duration::from_millis(100);

/// The default job with the supervisor's flags.
fn assigned(job: Job, assignment: &Assignment) -> Job {
    let Assignment { no_pin, quick, iterations, warmup, duration, seed, tolerance, .. } = *assignment;
    let inject = assignment.injected.as_ref().map(|&Injected { fault, rank }| FaultInjection { fault, rank });
    let duration = duration.or((!quick).then_some(CASE_SECONDS));
    Job {
        binding: BindingOptions {
            device: if assignment.gpu.is_some() { DeviceChoice::Cuda } else { DeviceChoice::Cpu },
            share_gpu: true,
            no_pin,
            keep_going: false,
            dead_rank: inject.filter(|inject| inject.fault == Fault::Dead).map(|inject| inject.rank),
        },
        settings: Settings {
            quick,
            iterations,
            warmup,
            duration,
            seed,
            inject,
            cuda_aware: Some(false),
            ..job.settings
        },
        criteria: Arc::new(Criteria {
            tolerance,
            expected: assignment.expected.clone(),
            roster: Default::default(),
            strict: false,
        }),
        ..job
    }
}

pub fn serve(supervisor: &'static Supervisor, job: Job) -> Result<()> {
    let assignment: Assignment = supervisor.hear();
    let job = assigned(job, &assignment);
    // With a cold cache, compiling takes longer than any step may, and is no fault of the node's.
    thread::spawn(|| {
        loop {
            thread::sleep(HEARTBEAT);
            if cuda::is_compiling() {
                supervisor.tell(Message::Compiling);
            }
        }
    });
    let host = Host::detect()?;
    visible_gpus(job.binding.device)?;
    supervisor.tell(Message::Begins(Step::OpeningDevice));
    let world = World::local(supervisor, assignment.rank, assignment.ranks);
    let bound = bind_rank(&world, &host, &EarlyBinding::given(&host, assignment.gpu), &job.binding)?;
    test(supervisor, &world, &job, bound)?;
    supervisor.tell(Message::Done);
    Ok(())
}

fn test(supervisor: &Supervisor, world: &World, job: &Job, bound: BoundRank) -> Result<()> {
    let BoundRank { record, devices, state, .. } = bound;
    let begin = |ranks| {
        Mutex::new(Report::new(
            Run::begin(job.settings.seed, Default::default(), Libraries::default()),
            ranks,
        ))
    };
    let report = world.all.gather(&record).map(begin);
    let publish = |change: &mut dyn FnMut(&mut Report)| {
        if let Some(report) = &report {
            let mut report = report.lock().unwrap_or_else(PoisonError::into_inner);
            change(&mut report);
            supervisor.tell(Message::Results(Box::new(report.clone())));
        }
    };
    let mut session = Session::new(world, devices, job.settings.clone(), &record);
    session.skip_tuning = true;
    let experiments = list(&job.task, &session)?;
    let announce = |name: &str, _| supervisor.tell(Message::Begins(Step::Running(name.to_owned())));
    let run = |experiment: &dyn Experiment| {
        run_one(experiment, &name(&experiment.planned()), job, &session, announce)
    };
    let mut origins = Vec::new();
    for (index, experiment) in experiments.iter().enumerate() {
        let began = Instant::now();
        let mut records = run(&**experiment)?;
        origins.extend(records.iter().map(|_| Origin { experiment: index, took: began.elapsed() }));
        publish(&mut |report| report.results.append(&mut records));
    }
    recheck::settle(job, &session, &experiments, report.as_ref(), &origins, run)?;
    let mut states = world.all.gather(&state.read(session.device().sensors())).unwrap_or_default();
    publish(&mut |report| {
        report.ranks.iter_mut().zip(states.drain(..)).for_each(|(rank, health)| rank.health = health)
    });
    Ok(())
}
