//! Burn-in: the GPU and the CPU under load at the same time, with every GEMM checked.
//!
//! The flags give each processor a list of `task`s, which take their samples in turn. A `burner` runs one task's
//! samples, and `checksum` compares each of its results with the first without leaving the device.

mod burner;
mod checksum;
mod task;

use std::{sync::mpsc, thread};

use anyhow::{Context, Result, anyhow};
use itertools::{Itertools, iproduct, izip};

use self::{
    burner::Burner,
    task::{Outcome, Task},
};
use super::{
    Benchmark, Experiment, Experiments,
    harness::{
        Collected, Injector, Measured, Session,
        measure::{Batch, Sampling, measure},
    },
    stream,
};
use crate::{
    cluster::world::Group,
    device::Device,
    error::{catch_skipped, usage},
    report::{Burn, Record, case::BurnCase},
    types::{
        Checking, DeviceKind, Dtype, Kernel, Load, Memory, Regime, Shape, SizeClass, or_default, parse_count,
        parse_count_up_to, parse_memory, parse_seconds,
    },
};

const DEFAULT_SECONDS: f64 = 10.0;
/// The report keeps the time series of this many ranks: first those with wrong results, then the slowest.
const MOST_SERIES: usize = 16;
const MOST_SEEDS: usize = 64;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// What the GPU does [default: gemm, where there is one]
    #[arg(long)]
    gpu: Option<Load>,
    /// What the CPU does meanwhile [default: gemm]
    #[arg(long)]
    cpu: Option<Load>,
    /// Types of the GPU's GEMM, to rotate through. The other loads are fp64 unless the type is fp32 [default: bf16]
    #[arg(long, value_delimiter = ',')]
    dtype: Vec<Dtype>,
    /// Kernels to rotate through, on the GPU if it runs a GEMM and otherwise on the CPU [default: best]
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<Kernel>,
    /// Sets of inputs to rotate through, from --seed on [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_count_up_to::<MOST_SEEDS>)]
    seeds: Option<usize>,
    /// Rest this long before each sample, so that idle alternates with full load
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    idle: Option<f64>,
    /// Which GEMMs to check. every,last runs both in turn, and so shows what checking costs [default: every]
    #[arg(long, value_delimiter = ',')]
    check: Vec<Checking>,
    /// The side of the GEMMs [default: 8192 on the GPU]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    size: Option<usize>,
    /// Bytes of each of STREAM's arrays [default: as in stream]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    bytes: Option<usize>,
}

/// A burn-in takes too long to be in the suite.
pub fn suite(_: &Session) -> Result<Experiments> {
    Ok(Experiments::new())
}

impl Options {
    /// One processor's tasks, while the GPU has the load `gpu`.
    fn tasks(&self, session: &Session, device: DeviceKind, gpu: Load) -> Vec<Task> {
        let cpu = self.cpu.unwrap_or(Load::Gemm);
        let on_gpu = device == DeviceKind::Cuda;
        let load = if on_gpu { gpu } else { cpu };
        if load == Load::None {
            return Vec::new();
        }
        let side = match session.size_class {
            SizeClass::Gpu if on_gpu => 8192,
            SizeClass::Gpu | SizeClass::LargeCpu => 4096,
            SizeClass::QuickCpu => 256,
            _ => 1024,
        };
        let array =
            || stream::default_bytes(session, device, if on_gpu { Memory::Device } else { Memory::System });
        let bytes = (load == Load::Stream).then(|| self.bytes.unwrap_or_else(array));
        let is_main_gemm = load == Load::Gemm && (on_gpu || gpu != Load::Gemm);
        let task = |(dtype, kernel, check): (Dtype, Kernel, Checking)| {
            let dtype =
                if dtype == Dtype::Fp32 || (on_gpu && load == Load::Gemm) { dtype } else { Dtype::Fp64 };
            let case = BurnCase {
                gpu,
                cpu,
                dtype,
                shape: (load == Load::Gemm).then(|| Shape::square(self.size.unwrap_or(side))),
                bytes: bytes.map(|bytes| bytes / dtype.bytes() * dtype.bytes()),
                kernel: Some(kernel).filter(|&kernel| is_main_gemm && kernel != Kernel::Best),
                seeds: self.seeds.filter(|&seeds| seeds > 1),
                check: Some(check).filter(|&check| is_main_gemm && check != Checking::Every),
                idle_milliseconds: self.idle.map(|seconds| (1e3 * seconds).ceil() as u64),
            };
            Task { device, case, seed: session.settings.seed }
        };
        let dtypes = or_default(&self.dtype, &[Dtype::Bf16]);
        let kernels = or_default(&self.kernel, &[Kernel::Best]);
        iproduct!(dtypes, kernels, or_default(&self.check, &[Checking::Every])).map(task).unique().collect()
    }
}

impl Benchmark for Options {
    fn experiments(&self, session: &Session) -> Result<Experiments> {
        let gpu = self.gpu.unwrap_or(if session.on_gpu() { Load::Gemm } else { Load::None });
        if gpu != Load::None && !session.on_gpu() {
            usage!("--gpu {gpu} needs a GPU, and this run has none: pass --gpu none");
        }
        if self.bytes.is_some_and(|bytes| bytes < 8) {
            usage!("burn needs --bytes of at least 8");
        }
        let lists = [DeviceKind::Cuda, DeviceKind::Cpu].map(|device| self.tasks(session, device, gpu));
        let mut lists = lists.into_iter().filter(|tasks| !tasks.is_empty());
        let Some(main) = lists.next() else {
            usage!("nothing is left to burn: pass --cpu or --gpu with gemm or stream");
        };
        let settings = &session.settings;
        let seconds = settings.duration.unwrap_or(if settings.quick { 0.5 } else { DEFAULT_SECONDS });
        // Each case takes at least three samples.
        let least = 3.0 * main.len() as f64 * self.idle.unwrap_or(0.0);
        if least > seconds && settings.iterations.is_none() {
            usage!(
                "with this --idle, three samples of each case rest for {least} s: pass a longer --duration"
            );
        }
        Ok(vec![Box::new(BurnIn { main, beside: lists.next().unwrap_or_default(), seconds })])
    }
}

struct BurnIn {
    /// The GPU's tasks, or else the CPU's.
    main: Vec<Task>,
    /// The CPU's tasks, if the GPU has some too.
    beside: Vec<Task>,
    seconds: f64,
}

/// One processor's tasks, ready to run.
struct Started<'a> {
    rank: usize,
    device: &'a dyn Device,
    tasks: Vec<Task>,
    burners: Vec<Burner<'a>>,
}

impl Started<'_> {
    /// The tasks share the time of `whole`. The ranks of `in_step` begin each sample together.
    fn burn(mut self, in_step: Option<&Group>, whole: &Sampling) -> Result<Vec<(Task, Outcome)>> {
        let duration = whole.duration / self.tasks.len().max(1) as f64;
        let sampling = Sampling { batch: Batch::Seconds((duration / 20.0).min(1.0)), duration, ..*whole };
        let timings = measure(in_step, &mut self.burners.iter_mut().collect_vec(), &sampling)?;
        let finish = |(task, burner, timing): (Task, _, _)| {
            Ok((task, task.finish(self.rank, self.device, burner, timing)?))
        };
        izip!(self.tasks.clone(), &self.burners, timings).map(finish).collect()
    }
}

impl BurnIn {
    /// Starts the main tasks that all ranks can run. The others are added to `skipped`.
    fn start<'a>(&self, session: &'a Session, skipped: &mut Vec<Record>) -> Result<Started<'a>> {
        let all = &session.world.all;
        let device = session.processor(self.main[0].device);
        let mut started = Started { rank: all.rank(), device, tasks: Vec::new(), burners: Vec::new() };
        for task in &self.main {
            match catch_skipped(all.agree_to_run(task.start(all.rank(), device, session.injector())))? {
                Ok(burner) => {
                    started.tasks.push(*task);
                    started.burners.push(burner);
                }
                Err(reason) => skipped.push(task.record().skipped(reason)),
            }
        }
        Ok(started)
    }

    /// The tasks beside the GPU's get a thread of their own, and leave one core to the thread that drives the GPU.
    fn burn(&self, session: &Session, skipped: &mut Vec<Record>) -> Result<Vec<(Task, Outcome)>> {
        let sampling = &Sampling {
            heating: 0.0,
            spans_power_window: false,
            duration: self.seconds,
            ..session.sampling(Regime::Sustained)
        };
        let all = &session.world.all;
        let rank = all.rank();
        let fault = session.fault();
        let cores = session.devices.host.cores().context("the host is a CPU")?;
        let cores = cores.only(cores.count().max(2) - 1)?;
        thread::scope(|scope| {
            let (report, ready) = mpsc::channel();
            let (release, released) = mpsc::channel();
            let beside = (!self.beside.is_empty()).then(move || {
                scope.spawn(move || {
                    let cpu = cores.device();
                    let burners = self
                        .beside
                        .iter()
                        .map(|task| task.start(rank, &*cpu, Injector::new(fault)))
                        .try_collect();
                    let (burners, state) = match burners {
                        Ok(burners) => (Some(burners), Ok(())),
                        Err(error) => (None, Err(error)),
                    };
                    report.send(state).ok()?;
                    let burners = released.recv().ok().and(burners)?;
                    Some(
                        Started { rank, device: &*cpu, tasks: self.beside.clone(), burners }
                            .burn(None, sampling),
                    )
                })
            });
            let main = self.start(session, skipped)?;
            all.agree_to_run(ready.recv().unwrap_or(Ok(())))?;
            let _ = release.send(());
            // The stress on a node's power supply is greatest when all its GPUs go from idle to full load at once.
            let in_step = self.main[0].case.idle_milliseconds.map(|_| &session.world.node);
            let main = main.burn(in_step, sampling);
            let beside = beside.map(|thread| {
                thread.join().ok().flatten().unwrap_or_else(|| Err(anyhow!("the CPU's load ended early")))
            });
            [main].into_iter().chain(beside).flatten_ok().collect()
        })
    }
}

fn bytes_of(tasks: &[Task]) -> usize {
    tasks.iter().map(Task::bytes).fold(0, usize::saturating_add)
}

/// Every rank's outcome of a task as one record, on rank 0.
fn collect(session: &Session, task: Task, outcome: Outcome) -> Option<Record> {
    let Outcome { timing, checked, mismatch, resolved, cache_resident, burn } = outcome;
    let burns = session.world.all.gather(&burn);
    let mismatch = session.world.all.gather(&mismatch).into_iter().flatten().flatten().next();
    let measured = Measured { group: None, timing, checked, resolved, cache_resident, extra: () };
    let (Collected { record, .. }, mut burns) = session.collect(task.record(), Some(measured)).zip(burns)?;
    let worst_first = |burn: &Burn| {
        (burn.series.iter().all(|moment| moment.right), (1e6 * burn.operations as f64 / burn.seconds) as u64)
    };
    for burn in burns.iter_mut().sorted_by_key(|burn| worst_first(burn)).skip(MOST_SERIES) {
        burn.series.clear();
    }
    Some(Record { burn: burns, reason: mismatch.or(record.reason), ..record })
}

impl Experiment for BurnIn {
    fn planned(&self) -> Vec<Record> {
        self.main.iter().chain(&self.beside).map(Task::record).collect()
    }

    fn bytes(&self) -> usize {
        bytes_of(&self.main)
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        session.world.all.agree_to_run(session.require_memory(DeviceKind::Cpu, bytes_of(&self.beside)))?;
        let mut skipped = Vec::new();
        let outcomes = self.burn(session, &mut skipped)?;
        let records = outcomes.into_iter().filter_map(|(task, outcome)| collect(session, task, outcome));
        Ok(records.chain(skipped).collect())
    }
}
