//! A GEMM as a workload. `burn` and `roofline` use it too.

use std::rc::Rc;

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::{
    bench::harness::{
        BufferSet, Candidate, Expected, Operands, Output, Session, Workload, check::gemm_limit,
    },
    device::{Device, Gemm, Matrix, Work},
    reference::Formula,
    report::Record,
    types::{DeviceKind, Dtype, Kernel, Layout, Regime, Shape},
};

/// A GEMM, whichever kernel computes it.
#[derive(Clone, Copy)]
pub struct GemmProblem {
    pub dtype: Dtype,
    pub layout: Layout,
    pub shape: Shape,
}

/// Sets of A and B that several kernels can share. All hold the same values, so one reference serves them all.
pub struct Inputs {
    problem: GemmProblem,
    /// The shape that the matrices are allocated in.
    stored: Shape,
    sets: Vec<InputSet>,
    expected: Rc<Expected>,
}

/// A and B as they are allocated.
struct InputSet {
    a: Matrix,
    b: Matrix,
}

impl GemmProblem {
    pub fn square(dtype: Dtype, side: usize) -> Self {
        Self { dtype, layout: Layout::Nt, shape: Shape::square(side) }
    }

    /// The bytes of one A and one B, with a C for each of `kernels`.
    pub fn set_bytes(self, kernels: usize) -> usize {
        let Shape { m, n, k } = self.shape;
        let [a, b] = self.layout.operands(m, n, k).map(|size| Matrix::footprint(size, self.dtype));
        Matrix::footprint([m, n], self.dtype.output())
            .saturating_mul(kernels)
            .saturating_add(a)
            .saturating_add(b)
    }

    /// The shape with sides that are whole vectors of 16 bytes. Rows are stored that way regardless.
    fn padded(self) -> Shape {
        let Shape { m, n, k } = self.shape;
        let [of_input, of_output] = [self.dtype, self.dtype.output()].map(|dtype| 16 / dtype.bytes());
        Shape::new(m.next_multiple_of(of_output), n.next_multiple_of(of_output), k.next_multiple_of(of_input))
    }

    /// The parts of the allocated A and B that hold the problem.
    fn corners(self, InputSet { a, b }: &InputSet) -> [Matrix; 2] {
        let [size_a, size_b] = self.layout.operands(self.shape.m, self.shape.n, self.shape.k);
        [(a, size_a), (b, size_b)].map(|(matrix, [rows, cols])| matrix.part(0..rows, 0..cols))
    }

    /// On a GPU the matrices are padded with zeros, so that cuBLAS can also run the padded problem.
    pub fn inputs(self, operands: &Operands, sets: usize) -> Result<Inputs> {
        let Self { dtype, layout, shape: Shape { k, .. } } = self;
        let stored = if operands.device.info().kind == DeviceKind::Cuda { self.padded() } else { self.shape };
        let [size_a, size_b] = layout.operands(stored.m, stored.n, stored.k);
        let [data_a, data_b] = [0, 1].map(|index| operands.data(index));
        let set = |_| {
            let set = InputSet { a: operands.output(size_a, dtype)?, b: operands.output(size_b, dtype)? };
            if stored != self.shape {
                operands.device.run(&Work::Zero(set.a.clone()))?;
                operands.device.run(&Work::Zero(set.b.clone()))?;
            }
            let [a, b] = self.corners(&set);
            operands.fill(a, data_a)?;
            operands.fill(b, data_b)?;
            anyhow::Ok(set)
        };
        let formula =
            Formula::product(layout, &Formula::input(data_a, dtype), &Formula::input(data_b, dtype), k);
        let expected = Expected::matrix("C", formula, gemm_limit(dtype, k));
        Ok(Inputs { problem: self, stored, sets: (0..sets).map(set).try_collect()?, expected })
    }
}

impl Inputs {
    /// The GEMM on each set, with a new C. It is a `Skip` if the device lacks the kernel.
    fn gemms(&self, device: &dyn Device, kernel: Kernel) -> Result<Vec<Gemm>> {
        let GemmProblem { dtype, layout, shape } = self.problem;
        let gemm = |set: &InputSet| {
            let c = Matrix::new(device, [self.stored.m, self.stored.n], dtype.output())?;
            let [a, b] = self.problem.corners(set);
            let gemm = Gemm {
                padded: (self.stored != shape).then(|| [set.a.clone(), set.b.clone(), c.clone()]),
                ..Gemm::new(kernel, layout, [&a, &b, &c.part(0..shape.m, 0..shape.n)])
            };
            device.variants(&gemm).map(|_| gemm)
        };
        self.sets.iter().map(gemm).collect()
    }

    fn workload(&self, device: &dyn Device, gemms: Vec<Gemm>) -> Result<Workload> {
        let name = format!("gemm {}", gemms[0].kernel);
        let set = |gemm: Gemm| {
            let outputs = vec![Output { matrix: gemm.c.clone(), expected: Rc::clone(&self.expected) }];
            anyhow::Ok(BufferSet { launch: device.prepare(&Work::Gemm(gemm))?, outputs })
        };
        Ok(Workload { name, sets: gemms.into_iter().map(set).try_collect()? })
    }

    /// The kernel's default variant.
    pub fn untuned(&self, device: &dyn Device, kernel: Kernel) -> Result<Workload> {
        self.workload(device, self.gemms(device, kernel)?)
    }

    /// The kernel's fastest variant on the session's device. All ranks must call it.
    pub fn tuned(
        &self,
        session: &Session,
        mut record: Record,
        kernel: Kernel,
        regime: Regime,
    ) -> Result<Candidate> {
        let all = &session.world.all;
        let mut gemms = all.agree_to_run(self.gemms(session.device(), kernel))?;
        let groups = session.groups(1).context("every rank is in a group of one")?;
        record.resolved.candidates = Some(session.tuner(&groups, regime).tune(&mut gemms)?);
        Ok(Candidate { record, workload: all.agree_to_run(self.workload(session.device(), gemms))? })
    }
}
