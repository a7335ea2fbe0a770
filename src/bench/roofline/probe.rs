//! One kernel on the roofline: its operands, its analytic counts and its check.

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{
    convolution::Convolution,
    prepared::{Prepared, input},
};
use crate::{
    bench::{Case, Session, collect::Measured, stream},
    check::{Expectation, Verdict, product_limit},
    device::{Gemm, Matrix, Recurrence, Source, Work},
    math::{Formula, Pointwise, Random},
    measure::{Rotation, is_cache_resident, measure},
    report::{self, KernelName, Params, Record, Resolved},
    terms::{
        BenchmarkName, DeviceKind, Dtype, Kernel, Layout, Level, Precision, Regime, Role, Shape, StreamTest,
    },
};

#[derive(Clone, Copy)]
pub enum Kind {
    /// A [`Recurrence`] on arrays of `bytes`, whose steps read from `level`.
    Recur {
        source: Source,
        level: Option<Level>,
        bytes: usize,
        steps: usize,
    },
    Stream {
        test: StreamTest,
        bytes: usize,
    },
    Gemm {
        kernel: Kernel,
        side: usize,
    },
    Convolution {
        images: usize,
    },
}

pub struct Probe {
    pub device: DeviceKind,
    pub role: Role,
    pub name: String,
    pub dtype: Dtype,
    pub kind: Kind,
}

impl Probe {
    /// The roof of memory that it measures.
    fn level(&self) -> Option<Level> {
        match self.kind {
            Kind::Recur { .. } if self.role == Role::Sweep => Some(Level::Dram),
            Kind::Recur { level, .. } => level,
            Kind::Stream { .. } => Some(Level::Dram),
            _ => None,
        }
    }

    fn record(&self) -> Record {
        let Self { device, role, ref name, dtype, .. } = *self;
        let (side, bytes, size) = match self.kind {
            Kind::Gemm { side, .. } => (Some(side), None, side),
            Kind::Recur { bytes, .. } | Kind::Stream { bytes, .. } => (None, Some(bytes), bytes),
            Kind::Convolution { images } => (None, None, images),
        };
        let (kernel, level) = (Some(KernelName::Other(name.clone())), self.level());
        let params = Params {
            role: Some(role),
            level,
            kernel,
            dtype: Some(dtype),
            bytes,
            ..Params::of_shape(side.map(Shape::square))
        };
        Record::planned(BenchmarkName::Roofline, device, &format!("{role}/{name}/{dtype}/{size}"), params)
    }

    /// DRAM's bytes are the least that the work needs: each operand once. L2's follow from a GEMM's tile.
    fn counts(&self, resolved: &Resolved) -> report::Work {
        let (element, on_gpu) = (self.dtype.bytes() as f64, self.device == DeviceKind::Cuda);
        let (flops, dram, near) = match self.kind {
            Kind::Recur { level, bytes, steps, .. } => {
                // The CPU's steps also read and write c.
                let each_step = bytes as f64 * if on_gpu { 1.0 } else { 3.0 };
                (
                    2.0 * (steps * bytes) as f64 / element,
                    3.0 * bytes as f64,
                    level.map(|level| (level, steps as f64 * each_step)),
                )
            }
            Kind::Stream { test, bytes } => {
                let each = if test == StreamTest::Triad { 2.0 } else { 1.0 };
                (each * bytes as f64 / element, (stream::arrays_moved(test) * bytes) as f64, None)
            }
            Kind::Gemm { side, .. } => {
                let (square, flops) = ((side * side) as f64, Shape::square(side).flops());
                let (written, tile) = (
                    square * self.dtype.output().bytes() as f64,
                    resolved.tile.as_ref().and_then(|tile| tile.parse::<Shape>().ok()),
                );
                let sharers = resolved
                    .cluster
                    .as_ref()
                    .and_then(|cluster| format!("{cluster}x1").parse().ok())
                    .unwrap_or(Shape::square(1));
                let read = |tile: Shape| {
                    flops / 2.0
                        * element
                        * (1.0 / (tile.m * sharers.m) as f64 + 1.0 / (tile.n * sharers.n) as f64)
                };
                (flops, 2.0 * square * element + written, tile.map(|tile| (Level::L2, read(tile) + written)))
            }
            Kind::Convolution { images } => {
                (Convolution { images }.flops(), Convolution { images }.elements() as f64 * element, None)
            }
        };
        let precision = match (resolved.kernel, self.dtype) {
            (Some(Kernel::Wmma | Kernel::Mma | Kernel::Wgmma), dtype) => Precision::fastest(dtype),
            (_, Dtype::Fp64) => Precision::Fp64,
            _ => Precision::Fp32,
        };
        report::Work {
            flops: [(precision, flops)].into(),
            bytes: [(Level::Dram, dram)].into_iter().chain(near).collect(),
            ..Default::default()
        }
    }

    fn prepare(&self, session: &Session) -> Result<Prepared> {
        let (device, all, dtype) = (&*session.device, &session.world.all, self.dtype);
        let mut data = [0, 1].map(|stream| Random::new(session.settings.seed, stream));
        let operands = |size: [usize; 2], data: [Random; 2]| {
            let made = || {
                anyhow::Ok((
                    input(session, size, dtype, data[0])?,
                    input(session, size, dtype, data[1])?,
                    Matrix::new(device, size, dtype.output())?,
                ))
            };
            all.agree_to_run(made())
        };
        let (work, output, limit) = match self.kind {
            Kind::Convolution { images } => return all.agree_to_run(Convolution { images }.prepare(session)),
            Kind::Recur { source, bytes, steps, .. } => {
                data[1].amplitude /= steps as f64;
                let ((a, of_a), (b, of_b), c) = operands([1, bytes / dtype.bytes()], data)?;
                let recurrence = Recurrence { a, b, c: c.clone(), steps, source };
                let kept = recurrence.factor().powi(steps as i32);
                let start = Formula::pointwise(Pointwise::Scale(kept), &[&of_a]);
                let formula = Formula::pointwise(
                    Pointwise::AddScaled((1.0 - kept) / (1.0 - recurrence.factor())),
                    &[&start, &of_b],
                );
                (Work::Recur(recurrence), (c, formula), (8 + steps) as f64 * dtype.roundoff())
            }
            Kind::Stream { test, bytes } => {
                let ((a, _), (b, _), c) = operands([1, bytes / dtype.bytes()], data)?;
                let (formula, limit) =
                    stream::expectation(test, data, dtype).context("the kernel writes an array")?;
                (Work::Stream { test, a, b, c: c.clone(), streaming: true }, (c, formula), limit)
            }
            Kind::Gemm { kernel, side } => {
                let ((a, of_a), (b, of_b), c) = operands([side; 2], data)?;
                let mut sets = [Gemm::new(kernel, Layout::Nt, [&a, &b, &c])];
                all.agree_to_run(device.variants(&sets[0]))?;
                session
                    .tuner(&*session.teams(1).context("every rank is in a group of one")?, Regime::Burst)
                    .tune(&mut sets)?;
                (
                    Work::Gemm(sets[0].clone()),
                    (c, Formula::product(Layout::Nt, &of_a, &of_b, side)),
                    product_limit(dtype, side),
                )
            }
        };
        Ok(Prepared { launch: all.agree_to_run(device.prepare(&work))?, outputs: vec![output], limit })
    }
}

impl Case for Probe {
    fn planned(&self) -> Vec<Record> {
        vec![self.record()]
    }

    fn bytes(&self) -> usize {
        match self.kind {
            Kind::Recur { bytes, .. } | Kind::Stream { bytes, .. } => 3 * bytes,
            Kind::Gemm { side, .. } => 3 * Matrix::footprint([side; 2], self.dtype.output()),
            Kind::Convolution { images } => 3 * Convolution { images }.elements() * self.dtype.bytes(),
        }
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let (all, device, Prepared { launch, outputs, limit }) =
            (&session.world.all, &*session.device, self.prepare(session)?);
        let (matrices, formulas): (Vec<Matrix>, Vec<Formula>) = outputs.into_iter().unzip();
        let mut rotation = Rotation::of_launch(device, self.name.clone(), launch, matrices, session.fault())?;
        let timing = measure(Some(all), &mut [&mut rotation], &session.policy(Regime::Burst))?.remove(0);
        let verify = |(result, formula): (&Matrix, &Formula)| {
            Expectation { name: &self.name, formula, origin: [0, 0], limit }.verify(device, &[result])
        };
        let verdicts: Vec<Verdict> =
            all.agree_to_run(rotation.results()?.iter().zip(&formulas).map(verify).flatten_ok().collect())?;
        let (verdict, resolved) = (
            verdicts.into_iter().reduce(Verdict::worse).context("a kernel has an output")?,
            rotation.resolved(),
        );
        // Where DRAM is not what the kernel is about, the label would only be noise.
        let cache_resident = self.level() == Some(Level::Dram) && is_cache_resident(device, self.bytes());
        let roofline = Some(Box::new(self.counts(&resolved)));
        let measured = Measured { group: None, timing, verdict, resolved, cache_resident, extra: () };
        Ok(session
            .collect(Record { roofline, ..self.record() }, Some(measured))
            .map(|(record, _)| record)
            .into_iter()
            .collect())
    }
}
