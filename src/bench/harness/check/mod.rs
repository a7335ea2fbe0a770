//! Checking results against formulas, outside the timing.

mod oracle;
#[cfg(test)]
mod tests;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use self::oracle::{Oracle, Stored};
use crate::{
    cluster::world::Group,
    device::{Deviation, Device, Matrix, STRIP, Work},
    profiling::span,
    reference::{Formula, Span},
    types::Dtype,
};

/// Where a full reference costs too much, at least every 13th row is compared, so no tile of 16
/// rows escapes. The steps are odd, so the sampled rows fall on every position in a tile.
const LARGEST_ROW_STEP: usize = 13;
/// Whatever the arithmetic, an error this large is wrong.
const LOOSEST_LIMIT: f64 = 0.1;
/// The most elements of the reference that exist at once.
const CHUNK_ELEMENTS: usize = 1 << 24;

/// About how many elements of references the ranks may send each other in one check.
const SUMMED_ELEMENTS: f64 = (1 << 22) as f64;

/// The outcome of a check on one rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checked {
    /// The largest normwise error; `None` for NaN or infinity.
    pub error: Option<f64>,
    pub limit: f64,
    /// The share of the elements that were compared with the reference.
    pub coverage: f64,
    /// What was checked, and where the error is.
    pub place: String,
}

impl Checked {
    /// A check that covered everything.
    pub fn new(error: f64, limit: f64, place: String) -> Self {
        Self { error: error.is_finite().then_some(error), limit, coverage: 1.0, place }
    }

    pub fn passed(&self) -> bool {
        self.error.is_some_and(|error| error <= self.limit)
    }

    /// The one that is further over, or nearer to, its limit, with the lower coverage of the two.
    pub fn worse(self, other: Self) -> Self {
        let badness =
            |v: &Self| v.error.map_or(f64::INFINITY, |error| error / v.limit.max(f64::MIN_POSITIVE));
        let coverage = self.coverage.min(other.coverage);
        Self { coverage, ..if badness(&other) > badness(&self) { other } else { self } }
    }

    /// Why the check failed.
    pub fn reason(&self) -> String {
        match self.error {
            Some(error) => {
                format!("{} has error {error:.2e}, over the limit of {:.2e}", self.place, self.limit)
            }
            None => format!("{} is NaN or infinite", self.place),
        }
    }
}

/// The normwise error allowed in one GEMM of `k` terms.
///
/// Twice the output's rounding, plus the rounding of the running sum, which grows as √K on scalar
/// units and in proportion to K on tensor cores, since they truncate.
pub fn gemm_limit(dtype: Dtype, k: usize) -> f64 {
    let k = k as f64;
    let sum_roundoff = dtype.accumulator().roundoff();
    let truncation = if dtype == dtype.accumulator() { 0.0 } else { k / 4.0 };
    // tf32 also rounds both inputs, which the reference takes as they are stored.
    let roundings = if dtype == Dtype::Tf32 { 4.0 } else { 2.0 };
    (roundings * dtype.output().roundoff() + (4.0 * k.sqrt() + truncation) * sum_roundoff).min(LOOSEST_LIMIT)
}

/// The limit for a result that has been through `roundings` independent errors of up to `each`.
pub fn compounded_limit(each: f64, roundings: usize) -> f64 {
    (each * (roundings as f64).sqrt()).min(LOOSEST_LIMIT)
}

/// What some part of a result should be.
pub struct Expectation<'a> {
    /// The result's name, for messages.
    pub name: &'a str,
    pub formula: &'a Formula,
    /// The row and column of the formula at which the part starts.
    pub origin: [usize; 2],
    pub limit: f64,
}

/// Where a check takes its reference from, and how long it may take.
#[derive(Clone, Copy)]
pub struct Checker<'a> {
    pub oracle: Oracle<'a>,
    /// So many checks share the time of one.
    pub checks: usize,
    /// If set, the formula is this rank's term of a sum over these ranks, which must all make the same check.
    pub summed_over: Option<&'a Group>,
}

impl<'a> Checker<'a> {
    /// For one check of a formula that follows from its seeds.
    pub fn new(device: &'a dyn Device) -> Self {
        Self { oracle: Oracle::new(device), checks: 1, summed_over: None }
    }

    /// The distance between the rows to compare.
    fn row_step(&self, formula: &Formula, result: &Matrix) -> usize {
        let rows = result.rows() as f64;
        let cols = result.cols() as f64;
        let mut load = formula.cost(rows, cols) / self.oracle.device.reference_budget();
        if let Some(ranks) = self.summed_over {
            load = ranks.max(load.max(rows * cols / SUMMED_ELEMENTS));
        }
        ((self.checks as f64 * load).ceil() as usize | 1).min(LARGEST_ROW_STEP)
    }

    /// The typical size of an element of the reference.
    fn typical(&self, formula: &Formula) -> f64 {
        let own = formula.rms();
        self.summed_over.map_or(own, |ranks| ranks.sum_each(&[own * own])[0].sqrt())
    }

    /// A sum passes through the host and MPI, which share nothing with the collective that it checks on a GPU.
    fn reference(&self, formula: &Formula, rows: Span, cols: Span) -> Result<Matrix> {
        let own = self.oracle.evaluate(formula, rows, cols);
        let Some(ranks) = self.summed_over else { return own };
        let device = self.oracle.device;
        let widen = |term: Matrix| {
            let wide = Matrix::new(device, [rows.count, cols.count], Dtype::Fp64)?;
            device.run(&Work::convert(&term, &wide)).map(|()| wide)
        };
        let wide = ranks.agree_to_run(own.and_then(widen))?;
        let bytes = device.download(&wide)?;
        let mut term = vec![0.0; bytes.len() / size_of::<f64>()];
        bytemuck::cast_slice_mut(&mut term).copy_from_slice(&bytes);
        device.upload(&wide, bytemuck::cast_slice(&ranks.sum_each(&term)))?;
        Ok(wide)
    }
}

impl Expectation<'_> {
    /// Checks results that should all be this part, for the price of one reference.
    ///
    /// Each strip of 32 elements must be within the limit, relative to the larger of its own norm
    /// and that of a typical strip.
    pub fn verify(&self, device: &dyn Device, results: &[&Matrix]) -> Result<Vec<Checked>> {
        self.verify_with(&Checker::new(device), results)
    }

    /// Checks results as `verify` does, on the terms of a `checker`.
    pub fn verify_with(&self, checker: &Checker, results: &[&Matrix]) -> Result<Vec<Checked>> {
        let _span = span!(Check, "check {}", self.name);
        self.verify_every(checker.row_step(self.formula, results[0]), checker, results)
    }

    /// Compares every `step`th row and the last, and tests the others for being finite.
    fn verify_every(&self, step: usize, checker: &Checker, results: &[&Matrix]) -> Result<Vec<Checked>> {
        let device = checker.oracle.device;
        let rows = results[0].rows();
        let cols = results[0].cols();
        let sampled = Span { start: 0, step, count: rows.div_ceil(step) };
        let last = rows.saturating_sub(1);
        // The last row is the likeliest to be missed, and may be all that an edge tile holds.
        let last = (!last.is_multiple_of(step)).then(|| Span::from(last..rows));
        let chunk_cols = cols.clamp(1, if rows > 1 { 1 << 13 } else { CHUNK_ELEMENTS });
        let floor = checker.typical(self.formula) * (STRIP as f64).sqrt();

        let mut worst = vec![Deviation::default(); results.len()];
        for rows in sampled.chunks(CHUNK_ELEMENTS / chunk_cols.max(1 << 11)).chain(last) {
            for cols in Span::from(0..cols).chunks(chunk_cols) {
                let expected = checker.reference(
                    self.formula,
                    rows.shifted(self.origin[0]),
                    cols.shifted(self.origin[1]),
                )?;
                for (result, worst) in results.iter().zip(&mut worst) {
                    let found = device.compare(
                        &result.part(rows, cols.start..cols.at(cols.count)),
                        &expected,
                        floor,
                    )?;
                    *worst =
                        worst.merge(Deviation { at: [rows.at(found.at[0]), cols.at(found.at[1])], ..found });
                }
            }
        }
        let compared = sampled.count + usize::from(last.is_some());
        let verdict = |(result, mut worst): (&&Matrix, Deviation)| {
            if checker.summed_over.is_none() && self.formula.is_seeded() {
                self.require_plausible(worst.expected_squares, compared * cols)?;
            }
            if step > 1 {
                // A matrix differs from itself only where it is not finite.
                worst = worst.merge(device.compare(result, result, floor)?);
            }
            let [row, col] = [0, 1].map(|axis| self.origin[axis] + worst.at[axis]);
            let place = format!("{} at row {row}, column {col}", self.name);
            let coverage = if rows == 0 { 1.0 } else { compared as f64 / rows as f64 };
            Ok(Checked { coverage, ..Checked::new(worst.error, self.limit, place) })
        };
        results.iter().zip(worst).map(verdict).collect()
    }

    /// A device that returned zero for everything would agree with its own reference.
    fn require_plausible(&self, squares: f64, elements: usize) -> Result<()> {
        anyhow::ensure!(
            elements < STRIP || squares > 0.0,
            "the reference for {} came out as all zeros or NaN, so the device computes wrongly: check it with its vendor's diagnostics",
            self.name
        );
        Ok(())
    }
}
