//! STREAM-style memory bandwidth. Every element differs, and each kernel is checked on its own.

use anyhow::{Context, Result};
use clap::ValueEnum;
use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use super::{Benchmark, Case, Cases, Session, collect::Measured, or_default};
use crate::{
    check::{Expectation, Verdict},
    device::{Matrix, STREAM_SCALAR, Work},
    error::usage,
    math::{Formula, Pointwise, Random, Span},
    measure::{Rotation, is_cache_resident, measure},
    report::{Params, Record, Resolved, Test},
    terms::{BenchmarkName, DeviceKind, Dtype, Regime, Sizes, StreamTest},
};

/// Assumed where the system does not say.
const TYPICAL_CACHE_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Kernels to run [default: all]
    #[arg(long, value_delimiter = ',')]
    test: Vec<StreamTest>,
    /// Bytes of each array [default: 2G on a GPU; four times the last-level cache on the CPU]
    #[arg(long, value_name = "SIZES")]
    bytes: Option<Sizes>,
    /// fp32 or fp64 [default: fp64]
    #[arg(long, value_delimiter = ',', hide_possible_values = true)]
    dtype: Vec<Dtype>,
}

impl Benchmark for Options {
    fn cases(&self, session: &Session) -> Result<Cases> {
        let cache = session.device.info().cache_bytes.unwrap_or(TYPICAL_CACHE_BYTES);
        let past_cache = session.world.all.max(4.0 * cache as f64) as usize;
        let default = match (session.on_gpu(), session.settings.quick) {
            (true, false) => past_cache.max(2 << 30),
            (false, true) => 8 << 20,
            _ => past_cache,
        };
        let sizes = self.bytes.clone().map_or(vec![default], |sizes| sizes.0);
        let arrays = iproduct!(or_default(&self.dtype, &[Dtype::Fp64]), sizes).map(|(dtype, bytes)| {
            if !matches!(dtype, Dtype::Fp32 | Dtype::Fp64) {
                usage!("stream has no {dtype} form: pass --dtype fp32 or fp64");
            }
            if bytes < dtype.bytes() {
                usage!("{bytes} bytes hold no {dtype} element: pass at least --bytes {}", dtype.bytes());
            }
            anyhow::Ok((dtype, bytes / dtype.bytes()))
        });
        let (tests, device) = (or_default(&self.test, StreamTest::value_variants()), session.kind());
        let case =
            |(dtype, elements)| Box::new(Arrays { device, tests: tests.clone(), dtype, elements }) as _;
        Ok(arrays.collect::<Result<Vec<_>>>()?.into_iter().unique().map(case).collect())
    }
}

/// The kernels on one set of three arrays.
struct Arrays {
    device: DeviceKind,
    tests: Vec<StreamTest>,
    dtype: Dtype,
    elements: usize,
}

/// The arrays that a kernel reads or writes. As in STREAM, reads for ownership are not counted.
fn arrays_moved(test: StreamTest) -> usize {
    match test {
        StreamTest::Copy | StreamTest::Scale | StreamTest::Dot => 2,
        StreamTest::Add | StreamTest::Triad => 3,
    }
}

impl Arrays {
    fn array_bytes(&self) -> usize {
        self.elements * self.dtype.bytes()
    }

    fn record(&self, test: StreamTest) -> Record {
        let (dtype, bytes) = (self.dtype, self.array_bytes());
        let params = Params {
            test: Some(Test::Stream(test)),
            dtype: Some(dtype),
            bytes: Some(bytes),
            ..Params::default()
        };
        Record::planned(BenchmarkName::Stream, self.device, &format!("{test}/{dtype}/{bytes}"), params)
    }

    /// a, b, c, and the element that dot writes.
    fn allocate(&self, session: &Session, data: [Random; 2]) -> Result<[Matrix; 4]> {
        let device = &*session.device;
        let array = || Matrix::new(device, [1, self.elements], self.dtype);
        let arrays = [array()?, array()?, array()?, Matrix::new(device, [1, 1], Dtype::Fp64)?];
        for (array, random) in arrays.iter().zip(data) {
            device.run(&Work::fill(array, random, [0, 0]))?;
            session.fault().map_or(Ok(()), |fault| fault.spoil_input(device, array))?;
        }
        Ok(arrays)
    }

    fn verify(
        &self,
        session: &Session,
        test: StreamTest,
        data: [Random; 2],
        result: &Matrix,
    ) -> Result<Verdict> {
        let [a, b] = &data.map(|random| Formula::input(random, self.dtype));
        let formula = &match test {
            StreamTest::Copy => a.clone(),
            StreamTest::Scale => Formula::pointwise(Pointwise::Scale(STREAM_SCALAR), &[a]),
            StreamTest::Add => Formula::pointwise(Pointwise::AddScaled(1.0), &[a, b]),
            StreamTest::Triad => Formula::pointwise(Pointwise::AddScaled(STREAM_SCALAR), &[a, b]),
            StreamTest::Dot => {
                return Ok(
                    self.verify_dot(data, bytemuck::pod_read_unaligned(&session.device.download(result)?))
                );
            }
        };
        let expectation =
            Expectation { name: "c", formula, origin: [0, 0], limit: 4.0 * self.dtype.roundoff() };
        expectation.verify(&*session.device, &[result])?.pop().context("one verdict a result")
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
        3 * self.array_bytes()
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let (all, device) = (&session.world.all, &*session.device);
        let data = [0, 1].map(|stream| Random::new(session.settings.seed, stream));
        let [a, b, c, sum] = all.agree_to_run(self.allocate(session, data))?;
        let mut records = Vec::new();
        for &test in self.tests.iter().sorted() {
            let output = if test == StreamTest::Dot { &sum } else { &c };
            if let Some(fault) = session.fault().filter(|_| test == StreamTest::Dot) {
                // Dot's result has no tiles or chunks, so the drill strikes an array. Dot runs last.
                fault.spoil_result(device, &a)?;
            }
            let work = Work::Stream { test, a: a.clone(), b: b.clone(), c: output.clone() };
            let mut rotation = Rotation::new(
                device,
                format!("stream {test}"),
                vec![(work, output.clone())],
                session.fault(),
            )?;
            let timing = measure(Some(all), &mut [&mut rotation], &session.policy(Regime::Burst))?.remove(0);
            let verdict = all.agree_to_run(self.verify(session, test, data, &rotation.results()?[0]))?;
            let moved = arrays_moved(test) * self.array_bytes();
            let resolved = Resolved { buffer_sets: None, ..rotation.resolved() };
            let cache_resident = is_cache_resident(device, moved);
            let measured = Measured { group: None, timing, verdict, resolved, cache_resident, extra: () };
            if let Some((mut record, _)) = session.collect(self.record(test), Some(measured)) {
                let rate = record.per_second(moved as f64);
                record.metrics.bytes_per_second = rate;
                record.metrics.share_of_peak =
                    rate.zip(device.info().peak_bytes_per_second).map(|(rate, peak)| rate / peak);
                records.push(record);
            }
        }
        Ok(records)
    }
}
pub fn suite(session: &Session) -> Result<Cases> {
    Options::default().cases(session)
}
