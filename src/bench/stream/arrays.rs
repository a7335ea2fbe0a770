//! The kernels on one set of three arrays.

use std::rc::Rc;

use anyhow::{Context, Result};
use itertools::Itertools;
use rayon::prelude::*;

use crate::{
    bench::{Case, Session, collect::Measured, session::require_room},
    check::{Expectation, Verdict},
    device::{Device, Matrix, STREAM_SCALAR, Work, pages},
    error::skip,
    math::{Formula, Pointwise, Random, Span},
    measure::{Policy, Rotation, Subject, is_cache_resident, measure, measure_alone, median},
    report::{Params, Record, Resolved, Test},
    terms::{BenchmarkName, Company, DeviceKind, Dtype, Memory, Regime, StreamTest},
};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Arrays {
    pub processor: DeviceKind,
    pub memory: Memory,
    pub threads: Option<usize>,
    /// The ranks of a node take turns.
    pub alone: bool,
    pub tests: Vec<StreamTest>,
    pub dtype: Dtype,
    pub elements: usize,
}

/// The arrays that a kernel reads or writes. As in STREAM, reads for ownership are not counted.
pub fn arrays_moved(test: StreamTest) -> usize {
    match test {
        StreamTest::Copy | StreamTest::Scale | StreamTest::Dot => 2,
        StreamTest::Add | StreamTest::Triad => 3,
    }
}

/// What a kernel writes to c from arrays of this data, and the error allowed. Dot writes no array.
pub fn expectation(test: StreamTest, data: [Random; 2], dtype: Dtype) -> Option<(Formula, f64)> {
    let [a, b] = &data.map(|random| Formula::input(random, dtype));
    let formula = match test {
        StreamTest::Copy => a.clone(),
        StreamTest::Scale => Formula::pointwise(Pointwise::Scale(STREAM_SCALAR), &[a]),
        StreamTest::Add => Formula::pointwise(Pointwise::AddScaled(1.0), &[a, b]),
        StreamTest::Triad => Formula::pointwise(Pointwise::AddScaled(STREAM_SCALAR), &[a, b]),
        StreamTest::Dot => return None,
    };
    Some((formula, 4.0 * dtype.roundoff()))
}

impl Arrays {
    fn array_bytes(&self) -> usize {
        self.elements * self.dtype.bytes()
    }

    fn record(&self, test: StreamTest) -> Record {
        let (&Self { dtype, memory, threads, .. }, bytes) = (self, self.array_bytes());
        let company = if self.alone { Company::Alone } else { Company::Together };
        let params = Params {
            test: Some(Test::Stream(test)),
            dtype: Some(dtype),
            bytes: Some(bytes),
            memory: Some(memory),
            threads,
            company: Some(company),
            ..Params::default()
        };
        let threads = threads.map(|threads| format!("/threads{threads}")).unwrap_or_default();
        Record::planned(
            BenchmarkName::Stream,
            self.processor,
            &format!("{test}/{dtype}/{bytes}/{memory}/{company}{threads}"),
            params,
        )
    }

    /// The device that runs the kernels, if the memory has room for all ranks.
    fn device(&self, session: &Session) -> Result<Rc<dyn Device>> {
        let bytes = 3 * self.array_bytes();
        match self.memory {
            Memory::Device if self.processor == DeviceKind::Cpu => skip!(
                "the CPU cannot run on a GPU's memory: on a GH200, name that memory's node as --memory numa:N"
            ),
            Memory::Numa(node) => {
                require_room(
                    bytes,
                    session.world.node.size(),
                    &format!("NUMA node {node}"),
                    pages::free_on(node)?,
                )?;
            }
            Memory::Managed | Memory::SystemGpu => session.require_memory(session.kind(), bytes)?,
            _ => {}
        }
        if self.memory != Memory::Device {
            session.require_memory(DeviceKind::Cpu, bytes)?;
        }
        match (self.processor, self.threads) {
            (DeviceKind::Cuda, _) if !session.on_gpu() => skip!("this run has no GPU"),
            (DeviceKind::Cuda, _) => Ok(Rc::clone(&session.device)),
            (DeviceKind::Cpu, None) => Ok(Rc::clone(&session.host)),
            (DeviceKind::Cpu, Some(threads)) => {
                Ok(session.host.cores().context("the host is a CPU")?.only(threads)?.device())
            }
        }
    }

    /// a, b, c, and the element that dot writes.
    fn allocate(&self, session: &Session, device: &dyn Device, data: [Random; 2]) -> Result<[Matrix; 4]> {
        let (gpu, cpu) =
            (&*session.device, if self.processor == DeviceKind::Cpu { device } else { &*session.host });
        let (owner, toucher) = match self.memory {
            Memory::System | Memory::Numa(_) => (device, cpu),
            Memory::SystemGpu => (gpu, gpu),
            _ => (gpu, device),
        };
        let size = [1, self.elements];
        let array = || {
            owner
                .allocate_in(self.memory, Matrix::footprint(size, self.dtype))
                .map(|memory| Matrix::within(memory, 0, size, self.dtype))
        };
        let arrays = [array()?, array()?, array()?, Matrix::new(device, [1, 1], Dtype::Fp64)?];
        for (array, random) in arrays.iter().zip(data) {
            toucher.run(&Work::fill(array, random, [0, 0]))?;
            session.fault().map_or(Ok(()), |fault| fault.spoil_input(toucher, array))?;
        }
        toucher.run(&Work::Zero(arrays[2].clone()))?;
        toucher.synchronize()?;
        Ok(arrays)
    }

    /// The kernel, with whichever kind of store is faster on the slowest rank.
    fn rotation<'a>(
        &self,
        session: &Session,
        device: &'a dyn Device,
        test: StreamTest,
        [a, b, c]: [&Matrix; 3],
    ) -> Result<Rotation<'a>> {
        let with = |streaming: bool| {
            let work = Work::Stream { test, a: a.clone(), b: b.clone(), c: c.clone(), streaming };
            Rotation::new(device, format!("stream {test}"), vec![(work, c.clone())], session.fault())
        };
        let (mut plain, all) = (with(false)?, &session.world.all);
        if self.processor == DeviceKind::Cuda || test == StreamTest::Dot || !cfg!(target_arch = "x86_64") {
            return Ok(plain);
        }
        let (mut streaming, policy) = (
            with(true)?,
            Policy { warmup: 0, samples: Some(3), reported: false, ..session.policy(Regime::Burst) },
        );
        let timings = measure(Some(all), &mut [&mut plain as &mut dyn Subject, &mut streaming], &policy)?;
        let [cached, past_cache] = [0, 1].map(|which| median(&all.max_each(&timings[which].samples)));
        Ok(if past_cache < cached { streaming } else { plain })
    }

    fn verify(
        &self,
        device: &dyn Device,
        test: StreamTest,
        data: [Random; 2],
        result: &Matrix,
    ) -> Result<Verdict> {
        let Some((formula, limit)) = &expectation(test, data, self.dtype) else {
            return Ok(self.verify_dot(data, bytemuck::pod_read_unaligned(&device.download(result)?)));
        };
        Expectation { name: "c", formula, origin: [0, 0], limit: *limit }
            .verify(device, &[result])?
            .pop()
            .context("one verdict a result")
    }

    /// The data is centred on zero, so the sum is only √n large, and a few missing terms show.
    fn verify_dot(&self, data: [Random; 2], result: f64) -> Verdict {
        let ([a, b], narrow) = (data.map(|random| random.row(0)), self.dtype == Dtype::Fp32);
        let stored = |value: f64| if narrow { f64::from(value as f32) } else { value };
        let runs = Span::from(0..self.elements).chunks(1 << 14).collect_vec();
        let sum =
            |run: &Span| (run.start..run.at(run.count)).map(|i| stored(a(i)) * stored(b(i))).sum::<f64>();
        let expected: f64 = runs.par_iter().map(sum).collect::<Vec<_>>().iter().sum();
        let typical = data[0].rms() * data[1].rms() * (self.elements as f64).sqrt();
        // Runs of up to 128 terms are summed in the arrays' type, and the rest in fp64.
        let limit =
            64.0 * self.dtype.roundoff() + 4.0 * (self.elements as f64).sqrt() * Dtype::Fp64.roundoff();
        Verdict::new(
            (result - expected).abs() / typical.max(expected.abs()),
            limit,
            "the dot product".to_owned(),
        )
    }
}

impl Case for Arrays {
    fn planned(&self) -> Vec<Record> {
        self.tests.iter().map(|&test| self.record(test)).collect()
    }

    fn bytes(&self) -> usize {
        if self.processor == DeviceKind::Cpu || self.memory == Memory::Device {
            3 * self.array_bytes()
        } else {
            0
        }
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let (all, policy) = (&session.world.all, Policy { rest: 0.0, ..session.policy(Regime::Burst) });
        let (device, data) = (
            &*all.agree_to_run(self.device(session))?,
            [0, 1].map(|stream| Random::new(session.settings.seed, stream)),
        );
        let [a, b, c, sum] = all.agree_to_run(self.allocate(session, device, data))?;
        let mut records = Vec::new();
        for &test in self.tests.iter().sorted() {
            let output = if test == StreamTest::Dot { &sum } else { &c };
            if let Some(fault) = session.fault().filter(|_| test == StreamTest::Dot) {
                // Dot's result has no tiles or chunks, so the drill strikes an array. Dot runs last.
                fault.spoil_result(device, &a)?;
            }
            let mut rotation = self.rotation(session, device, test, [&a, &b, output])?;
            let timing = if self.alone {
                measure_alone(&session.world.node, &mut rotation, &policy)?
            } else {
                measure(Some(all), &mut [&mut rotation], &policy)?.remove(0)
            };
            let verdict = all.agree_to_run(self.verify(device, test, data, &rotation.results()?[0]))?;
            let moved = arrays_moved(test) * self.array_bytes();
            let resolved = Resolved { buffer_sets: None, ..rotation.resolved() };
            let measured = Measured {
                group: None,
                timing,
                verdict,
                resolved,
                cache_resident: is_cache_resident(device, moved),
                extra: (),
            };
            if let Some((mut record, _)) = session.collect(self.record(test), Some(measured)) {
                let (rate, peak) = (
                    record.per_second(moved as f64),
                    device.info().peak_bytes_per_second.filter(|_| self.memory == Memory::Device),
                );
                record.metrics.bytes_per_second = rate;
                record.metrics.share_of_peak = rate.zip(peak).map(|(rate, peak)| rate / peak);
                records.push(record);
            }
        }
        Ok(records)
    }
}
