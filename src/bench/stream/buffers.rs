//! The STREAM kernels as workloads. `burn` and `roofline` use them too.

use std::rc::Rc;

use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;

use crate::{
    bench::harness::{Expected, Input, Operands, Output, Workload},
    device::{Device, Matrix, STREAM_SCALAR, Work},
    reference::{Formula, Pointwise, Random, Span},
    types::{Dtype, StreamTest},
};

/// How a kernel on an x86-64 CPU writes its output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    Cached,
    /// Non-temporal, so the output is not read first.
    Streaming,
}

/// STREAM's three arrays.
pub struct Buffers {
    pub a: Input,
    b: Input,
    c: Matrix,
    /// The elements of `a` and of `b`.
    data: [Random; 2],
}

impl Buffers {
    /// Arrays in the device's own memory.
    pub fn new(operands: &Operands, dtype: Dtype, bytes: usize) -> Result<Self> {
        Self::in_arrays(operands, || operands.output([1, bytes / dtype.bytes()], dtype))
    }

    /// Arrays that `allocate` makes. The device of `operands` is the first to write to all three.
    pub fn in_arrays(operands: &Operands, allocate: impl Fn() -> Result<Matrix>) -> Result<Self> {
        let data = [0, 1].map(|index| operands.data(index));
        let [a, b, c] = [allocate()?, allocate()?, allocate()?];
        let buffers = Self { a: operands.fill(a, data[0])?, b: operands.fill(b, data[1])?, c, data };
        operands.device.run(&Work::Zero(buffers.c.clone()))?;
        operands.device.synchronize()?;
        Ok(buffers)
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Matrix> {
        [&self.a.matrix, &self.b.matrix, &self.c].into_iter()
    }

    pub fn workload(&self, device: &dyn Device, test: StreamTest, stores: Stores) -> Result<Workload> {
        let [a, b] = [&self.a.formula, &self.b.formula];
        let in_c = |formula: Formula| Output {
            matrix: self.c.clone(),
            expected: Expected::matrix("c", formula, 4.0 * self.c.dtype().roundoff()),
        };
        let output = match test {
            StreamTest::Copy => in_c(a.clone()),
            StreamTest::Scale => in_c(Formula::pointwise(Pointwise::Scale(STREAM_SCALAR), &[a])),
            StreamTest::Add => in_c(Formula::pointwise(Pointwise::AddScaled(1.0), &[a, b])),
            StreamTest::Triad => in_c(Formula::pointwise(Pointwise::AddScaled(STREAM_SCALAR), &[a, b])),
            StreamTest::Dot => {
                Output { matrix: Matrix::new(device, [1, 1], Dtype::Fp64)?, expected: self.dot() }
            }
        };
        let launch = device.prepare(&Work::Stream {
            test,
            a: self.a.matrix.clone(),
            b: self.b.matrix.clone(),
            c: output.matrix.clone(),
            streaming: stores == Stores::Streaming,
        })?;
        Ok(Workload::new(format!("stream {test}"), launch, vec![output]))
    }

    /// The data is centred on zero, so the sum is only √n large, and a few missing terms show.
    fn dot(&self) -> Rc<Expected> {
        let dtype = self.c.dtype();
        let elements = self.c.cols();
        let [a, b] = self.data.map(|random| random.row(0));
        let stored = |value: f64| if dtype == Dtype::Fp32 { f64::from(value as f32) } else { value };
        let runs = Span::from(0..elements).chunks(1 << 14).collect_vec();
        let sum =
            |run: &Span| (run.start..run.at(run.count)).map(|i| stored(a(i)) * stored(b(i))).sum::<f64>();
        Rc::new(Expected::Scalar {
            name: "the dot product".to_owned(),
            value: runs.par_iter().map(sum).collect::<Vec<_>>().iter().sum(),
            typical: self.data[0].rms() * self.data[1].rms() * (elements as f64).sqrt(),
            // Runs of up to 128 terms are summed in the arrays' type, and the rest in fp64.
            limit: 64.0 * dtype.roundoff() + 4.0 * (elements as f64).sqrt() * Dtype::Fp64.roundoff(),
        })
    }
}
