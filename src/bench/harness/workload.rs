//! How a single-device benchmark declares its buffers, its work and its expected result.

use std::rc::Rc;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{
    Injector,
    check::{Checked, Expectation},
};
use crate::{
    device::{Device, Launch, Matrix, STRIP, Work},
    reference::{Formula, Random},
    types::Dtype,
};

/// Makes a workload's buffers on one device.
pub struct Operands<'a> {
    pub device: &'a dyn Device,
    seed: u64,
    pub injector: Injector,
}

/// A matrix of seeded data, and the formula for its elements.
#[derive(Clone)]
pub struct Input {
    pub matrix: Matrix,
    pub formula: Formula,
}

impl<'a> Operands<'a> {
    pub fn new(device: &'a dyn Device, seed: u64, injector: Injector) -> Self {
        Self { device, seed, injector }
    }

    /// The run's `index`th independent stream of data.
    pub fn data(&self, index: u64) -> Random {
        Random::new(self.seed, index)
    }

    /// Allocates an input and fills it.
    pub fn input(&self, size: [usize; 2], dtype: Dtype, data: Random) -> Result<Input> {
        self.fill(self.output(size, dtype)?, data)
    }

    /// Fills an input that needed a particular kind of memory.
    pub fn fill(&self, matrix: Matrix, data: Random) -> Result<Input> {
        self.device.run(&Work::fill(&matrix, data, [0, 0]))?;
        self.injector.damage_input(self.device, &matrix)?;
        Ok(Input { formula: Formula::input(data, matrix.dtype()), matrix })
    }

    /// Allocates an output. The harness poisons it before the timed launches.
    pub fn output(&self, size: [usize; 2], dtype: Dtype) -> Result<Matrix> {
        Matrix::new(self.device, size, dtype)
    }
}

/// What an output must hold. Outputs that share one `Rc` are checked against one computation of the reference.
pub enum Expected {
    /// A matrix, within a normwise error of `limit`.
    Matrix { name: String, formula: Formula, limit: f64 },
    /// A matrix that a reference has computed whole. A strip's error is relative to at least that of `typical` elements.
    Computed { name: String, reference: Matrix, typical: f64, limit: f64 },
    /// One fp64 element. Its error is relative to the larger of `value` and `typical`.
    Scalar { name: String, value: f64, typical: f64, limit: f64 },
}

impl Expected {
    pub fn matrix(name: impl ToString, formula: Formula, limit: f64) -> Rc<Self> {
        Rc::new(Self::Matrix { name: name.to_string(), formula, limit })
    }

    fn check(&self, device: &dyn Device, results: &[&Matrix]) -> Result<Vec<Checked>> {
        match self {
            Self::Matrix { name, formula, limit } => {
                Expectation { name, formula, origin: [0, 0], limit: *limit }.verify(device, results)
            }
            Self::Computed { name, reference, typical, limit } => {
                let check = |result: &&Matrix| {
                    let found = device.compare(result, reference, typical * (STRIP as f64).sqrt())?;
                    let [row, col] = found.at;
                    Ok(Checked::new(found.error, *limit, format!("{name} at row {row}, column {col}")))
                };
                results.iter().map(check).collect()
            }
            Self::Scalar { name, value, typical, limit } => {
                let check = |result: &&Matrix| {
                    let found: f64 = bytemuck::pod_read_unaligned(&device.download(result)?);
                    Ok(Checked::new((found - value).abs() / typical.max(value.abs()), *limit, name.clone()))
                };
                results.iter().map(check).collect()
            }
        }
    }
}

/// A matrix that a launch writes, and what it must then hold.
#[derive(Clone)]
pub struct Output {
    pub matrix: Matrix,
    pub expected: Rc<Expected>,
}

/// One launch on its own buffers.
pub struct BufferSet {
    pub launch: Rc<dyn Launch>,
    pub outputs: Vec<Output>,
}

/// One operation to time.
pub struct Workload {
    /// For its NVTX ranges.
    pub name: String,
    /// The same operation on different buffers, which are used in turn so that none is found in the cache.
    pub sets: Vec<BufferSet>,
}

impl Workload {
    /// A workload with one set of buffers.
    pub fn new(name: impl ToString, launch: Rc<dyn Launch>, outputs: Vec<Output>) -> Self {
        Self { name: name.to_string(), sets: vec![BufferSet { launch, outputs }] }
    }
}

/// Checks several lists of outputs, none of them empty, and returns the worst outcome in each.
pub fn check_outputs(device: &dyn Device, lists: &[Vec<Output>]) -> Result<Vec<Checked>> {
    let mut outcomes: Vec<Vec<Checked>> = vec![Vec::new(); lists.len()];
    let all =
        lists.iter().enumerate().flat_map(|(list, outputs)| outputs.iter().map(move |output| (list, output)));
    for expected in all.clone().map(|(_, output)| &output.expected).unique_by(|expected| Rc::as_ptr(expected))
    {
        let sharers = all.clone().filter(|(_, output)| Rc::ptr_eq(&output.expected, expected));
        let checked =
            expected.check(device, &sharers.clone().map(|(_, output)| &output.matrix).collect_vec())?;
        for ((list, _), checked) in sharers.zip(checked) {
            outcomes[list].push(checked);
        }
    }
    let worst =
        |list: Vec<Checked>| list.into_iter().reduce(Checked::worse).context("a workload has no output");
    outcomes.into_iter().map(worst).collect()
}
