//! Burn-in: the GPU and the CPU under load at the same time, with every stretch of it checked.

use std::{sync::mpsc, thread};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;

use super::{Benchmark, Case, Cases, Session, collect::Measured, session::Scale, stream};
use crate::{
    check::{Expectation, Fault, Verdict, product_limit},
    device::{Device, Gemm, Matrix, Sensors, Work},
    error::usage,
    math::{Formula, Random},
    measure::{Batch, Policy, Rotation, Subject, Timing, is_cache_resident, measure, typical},
    report::{Burn, Moment, Params, Record, Resolved},
    terms::{
        BenchmarkName, DeviceKind, Dtype, Kernel, Layout, Load, Memory, Regime, Shape, Sizes, StreamTest,
        parse_count,
    },
};

const DEFAULT_SECONDS: f64 = 10.0;
const MOST_MOMENTS: usize = 120;
/// The ranks whose series the report keeps: the wrong ones, then the slowest.
const MOST_SERIES: usize = 16;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// What the GPU does [default: gemm, where there is one]
    #[arg(long)]
    gpu: Option<Load>,
    /// What the CPU does meanwhile [default: gemm]
    #[arg(long)]
    cpu: Option<Load>,
    /// The type of the GPU's GEMM. The other loads are fp64 unless it is fp32 [default: bf16]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// The side of the GEMMs [default: 8192 on the GPU]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    size: Option<usize>,
    /// Bytes of each of STREAM's arrays [default: as in stream]
    #[arg(long, value_name = "SIZE")]
    bytes: Option<Sizes>,
}

/// A burn-in takes too long to be in the suite.
pub fn suite(_: &Session) -> Result<Cases> {
    Ok(Cases::new())
}

impl Benchmark for Options {
    fn cases(&self, session: &Session) -> Result<Cases> {
        let gpu = self.gpu.unwrap_or(if session.on_gpu() { Load::Gemm } else { Load::None });
        let loads = [(DeviceKind::Cuda, gpu), (DeviceKind::Cpu, self.cpu.unwrap_or(Load::Gemm))];
        if gpu != Load::None && !session.on_gpu() {
            usage!("--gpu {gpu} needs a GPU, and this run has none: pass --gpu none");
        }
        let bytes = match self.bytes.as_ref().map(|sizes| &sizes.0[..]) {
            None => None,
            Some(&[bytes]) if bytes >= 8 => Some(bytes),
            Some(_) => usage!("burn takes one --bytes, of at least 8"),
        };
        let task = |(device, load): (DeviceKind, Load)| {
            let on_gpu = device == DeviceKind::Cuda;
            let dtype = match self.dtype {
                dtype if on_gpu && load == Load::Gemm => dtype.unwrap_or(Dtype::Bf16),
                Some(Dtype::Fp32) => Dtype::Fp32,
                _ => Dtype::Fp64,
            };
            let side = match session.scale {
                Scale::Gpu if on_gpu => 8192,
                Scale::Gpu | Scale::LargeCpu => 4096,
                Scale::QuickCpu => 256,
                _ => 1024,
            };
            let array = || {
                stream::default_bytes(session, device, if on_gpu { Memory::Device } else { Memory::System })
            };
            let size = if load == Load::Gemm {
                self.size.unwrap_or(side)
            } else {
                bytes.unwrap_or_else(array) / dtype.bytes()
            };
            Task { device, load, dtype, size, loads: loads.map(|(_, load)| load) }
        };
        let tasks = loads.into_iter().filter(|(_, load)| *load != Load::None).map(task).collect_vec();
        if tasks.is_empty() {
            usage!("nothing is left to burn: pass --cpu or --gpu with gemm or stream");
        }
        Ok(vec![Box::new(BurnIn(tasks))])
    }
}

/// One processor's load.
#[derive(Clone, Copy)]
struct Task {
    device: DeviceKind,
    load: Load,
    dtype: Dtype,
    /// A GEMM's side, or an array's elements.
    size: usize,
    /// The GPU's load and the CPU's.
    loads: [Load; 2],
}

impl Task {
    fn sides(&self) -> [usize; 2] {
        [if self.load == Load::Gemm { self.size } else { 1 }, self.size]
    }

    /// Two inputs, the output and its first value.
    fn bytes(&self) -> usize {
        Matrix::footprint(self.sides(), self.dtype.output()).saturating_mul(4)
    }

    /// The FLOP or the bytes of one operation.
    fn work(&self) -> f64 {
        if self.load == Load::Gemm {
            Shape::square(self.size).flops()
        } else {
            (stream::arrays_moved(StreamTest::Triad) * self.size * self.dtype.bytes()) as f64
        }
    }

    fn record(&self) -> Record {
        let Self { device, load, dtype, size, loads: [gpu, cpu] } = *self;
        let (side, bytes) =
            if load == Load::Gemm { (Some(size), None) } else { (None, Some(size * dtype.bytes())) };
        let params = Params {
            gpu: Some(gpu),
            cpu: Some(cpu),
            dtype: Some(dtype),
            bytes,
            ..Params::of_shape(side.map(Shape::square))
        };
        let other = if device == DeviceKind::Cuda { cpu } else { gpu };
        Record::planned(
            BenchmarkName::Burn,
            device,
            &format!("{load}/{dtype}/{}/beside-{other}", bytes.unwrap_or(size)),
            params,
        )
    }

    /// Runs the load once, and checks that result against the reference.
    fn start<'a>(&self, device: &'a dyn Device, seed: u64, fault: Option<Fault>) -> Result<Burner<'a>> {
        let (data, matrix) = ([0, 1].map(|stream| Random::new(seed, stream)), |dtype| {
            Matrix::new(device, self.sides(), dtype)
        });
        let [a, b, c, first] = [
            matrix(self.dtype)?,
            matrix(self.dtype)?,
            matrix(self.dtype.output())?,
            matrix(self.dtype.output())?,
        ];
        for (input, random) in [&a, &b].into_iter().zip(data) {
            device.run(&Work::fill(input, random, [0, 0]))?;
            fault.map_or(Ok(()), |fault| fault.spoil_input(device, input))?;
        }
        let (work, (formula, limit)) = if self.load == Load::Gemm {
            let [of_a, of_b] = data.map(|random| Formula::input(random, self.dtype));
            let expected =
                (Formula::product(Layout::Nt, &of_a, &of_b, self.size), product_limit(self.dtype, self.size));
            (Work::Gemm(Gemm::new(Kernel::Best, Layout::Nt, [&a, &b, &c])), expected)
        } else {
            let expected =
                stream::expectation(StreamTest::Triad, data, self.dtype).context("triad writes an array")?;
            (Work::Stream { test: StreamTest::Triad, a, b, c: c.clone(), streaming: true }, expected)
        };
        device.run(&work)?;
        device.run(&Work::Copy { from: c.clone(), to: first.clone() })?;
        let verdict = Expectation { name: "the first result", formula: &formula, origin: [0, 0], limit }
            .verify(device, &[&first])?
            .remove(0);
        let rotation = Rotation::new(device, format!("burn {}", self.load), vec![(work, c)], fault)?;
        Ok(Burner {
            task: *self,
            device,
            rotation,
            first,
            typical: formula.rms(),
            verdict,
            right: Vec::new(),
        })
    }
}

/// A load whose every sample must repeat the first result exactly, as all its kernels do when healthy.
struct Burner<'a> {
    task: Task,
    device: &'a dyn Device,
    rotation: Rotation<'a>,
    first: Matrix,
    typical: f64,
    verdict: Verdict,
    /// For each sample.
    right: Vec<bool>,
}

impl Subject for Burner<'_> {
    fn run(&mut self, operations: usize) -> Result<f64> {
        self.rotation.arm()?;
        let seconds = self.rotation.run(operations)?;
        let found = self.device.compare(&self.rotation.results()?[0], &self.first, self.typical)?;
        let verdict = Verdict::new(
            found.error,
            0.0,
            format!("a repeated result at row {}, column {}", found.at[0], found.at[1]),
        );
        self.right.push(verdict.passed());
        self.verdict = self.verdict.clone().worse(verdict);
        Ok(seconds)
    }

    fn arm(&mut self) -> Result<()> {
        self.right.clear();
        Ok(())
    }

    fn sensors(&self) -> Option<&dyn Sensors> {
        self.device.sensors()
    }
}

/// What one processor found.
struct Outcome {
    timing: Timing,
    verdict: Verdict,
    resolved: Resolved,
    cache_resident: bool,
    series: Vec<Moment>,
}

impl Burner<'_> {
    fn burn(mut self, policy: &Policy) -> Result<Outcome> {
        let timing = measure(None, &mut [&mut self], policy)?.remove(0);
        let (count, mut seconds) = (timing.samples.len(), 0.0);
        let each = count.div_ceil(MOST_MOMENTS);
        let series = (0..count).step_by(each).map(|first| {
            let stretch = first..count.min(first + each);
            let spent: f64 = timing.samples[stretch.clone()].iter().sum();
            seconds += spent * timing.batch as f64;
            Moment {
                seconds,
                rate: self.task.work() * stretch.len() as f64 / spent,
                right: self.right[stretch.clone()].iter().all(|&right| right),
                telemetry: timing.readings.get(stretch).and_then(typical).unwrap_or_default(),
            }
        });
        let (series, resolved) =
            (series.collect(), Resolved { buffer_sets: None, ..self.rotation.resolved() });
        let cache_resident = is_cache_resident(self.device, self.task.bytes() / 4 * 3);
        Ok(Outcome { timing, verdict: self.verdict, resolved, cache_resident, series })
    }
}

/// The GPU's task if it has one, then the CPU's if it has one.
struct BurnIn(Vec<Task>);

impl BurnIn {
    /// The second task gets a thread of its own, and leaves one core to the thread that drives the GPU.
    fn burn(&self, session: &Session, policy: &Policy) -> Result<Vec<Outcome>> {
        let (seed, fault, all) = (session.settings.seed, session.fault(), &session.world.all);
        let cores = session.host.cores().context("the host is a CPU")?;
        let cores = cores.only(cores.count().max(2) - 1)?;
        thread::scope(|scope| {
            let ((report, ready), (release, released)) = (mpsc::channel(), mpsc::channel());
            let second = self.0.get(1).map(|task| {
                scope.spawn(move || {
                    let cpu = cores.device();
                    let (burner, state) = match task.start(&*cpu, seed, fault) {
                        Ok(burner) => (Some(burner), Ok(())),
                        Err(error) => (None, Err(error)),
                    };
                    report.send(state).ok()?;
                    released.recv().ok().and(burner).map(|burner| burner.burn(policy))
                })
            });
            let device = if self.0[0].device == DeviceKind::Cuda { &session.device } else { &session.host };
            let first = self.0[0].start(&**device, seed, fault);
            let first =
                all.agree_to_run(first.and_then(|first| ready.recv().unwrap_or(Ok(())).map(|()| first)))?;
            let _ = release.send(());
            let first = first.burn(policy);
            let second = second.map(|thread| {
                thread.join().ok().flatten().unwrap_or_else(|| Err(anyhow!("the CPU's load ended early")))
            });
            [first].into_iter().chain(second).collect()
        })
    }
}

impl Case for BurnIn {
    fn planned(&self) -> Vec<Record> {
        self.0.iter().map(Task::record).collect()
    }

    fn bytes(&self) -> usize {
        self.0[0].bytes()
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let all = &session.world.all;
        all.agree_to_run(
            self.0.iter().try_for_each(|task| session.require_memory(task.device, task.bytes())),
        )?;
        let duration =
            session.settings.duration.unwrap_or(if session.settings.quick { 0.5 } else { DEFAULT_SECONDS });
        let policy = Policy {
            heating: 0.0,
            batch: Batch::Seconds((duration / 20.0).min(1.0)),
            duration,
            ..session.policy(Regime::Sustained)
        };
        let mut records = Vec::new();
        for (task, Outcome { timing, verdict, resolved, cache_resident, series }) in
            self.0.iter().zip(self.burn(session, &policy)?)
        {
            let seconds = series.last().map_or(0.0, |last| last.seconds);
            let burns = all.gather(&Burn {
                rank: all.rank(),
                operations: timing.samples.len() * timing.batch,
                seconds,
                series,
            });
            let measured = Measured { group: None, timing, verdict, resolved, cache_resident, extra: () };
            let Some(((mut record, _), mut burns)) =
                session.collect(task.record(), Some(measured)).zip(burns)
            else {
                continue;
            };
            let health = |burn: &Burn| {
                (
                    burn.series.iter().all(|moment| moment.right),
                    (1e6 * burn.operations as f64 / burn.seconds) as u64,
                )
            };
            burns
                .iter_mut()
                .sorted_by_key(|burn| health(burn))
                .skip(MOST_SERIES)
                .for_each(|burn| burn.series.clear());
            let rate = record.per_second(task.work());
            *if task.load == Load::Gemm {
                &mut record.metrics.flops_per_second
            } else {
                &mut record.metrics.bytes_per_second
            } = rate;
            records.push(Record { burn: burns, ..record });
        }
        Ok(records)
    }
}
