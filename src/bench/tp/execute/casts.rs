//! The check of an fp8 step's maxima, scales, casts and transposes. Each must be exact, in every element.

use anyhow::Result;
use itertools::Itertools;

use super::StepBuffers;
use crate::{
    bench::harness::check::Checked,
    device::{Matrix, Work},
    layer::Slice,
    reference::{Cast, Fp8Format, Fp8Pass, Pointwise},
};

impl StepBuffers<'_> {
    pub(super) fn verify_casts(&self) -> Result<Vec<Checked>> {
        let mut checks = Vec::new();
        for operation in &self.step.schedule.operations {
            let name = &operation.name;
            match operation.action.fp8_pass() {
                Some(Fp8Pass::Cast(cast)) => {
                    checks.push(self.verify_maximum(name, &cast.maxima)?);
                    checks.extend(self.verify_cast(name, cast)?);
                    if let Some(transposed) = &cast.transposed {
                        checks.push(self.verify_transpose(name, &cast.target, transposed)?);
                    }
                }
                Some(Fp8Pass::Transpose { source, target }) => {
                    checks.push(self.verify_transpose(name, source, target)?)
                }
                _ => {}
            }
        }
        Ok(checks)
    }

    /// The rank's own maximum is the largest magnitude of all that it casts with these `maxima`. The other ranks' are
    /// checked with the all-gather that brings them.
    fn verify_maximum(&self, name: &str, maxima: &Slice) -> Result<Checked> {
        let device = self.context.device;
        let mut largest = 0.0_f64;
        for operation in &self.step.schedule.operations {
            if let Some(Fp8Pass::Cast(cast)) = operation.action.fp8_pass()
                && cast.maxima == *maxima
            {
                let source = self.view(&cast.source);
                largest = largest.max(device.compare(&source, &source, 1.0)?.largest_expected);
            }
        }
        let own = if maxima.rows.len() == 1 { 0 } else { self.step.rank };
        let found = self.view(&maxima.rows(own..own + 1)).first_fp32(device)?;
        Ok(exactly(found, largest as f32, format!("the maximum of {name}")))
    }

    /// The scale follows from the largest of the maxima, and each element from the scale.
    fn verify_cast(&self, name: &str, cast: &Cast<Slice>) -> Result<[Checked; 2]> {
        let device = self.context.device;
        let mut maxima = (0..cast.maxima.rows.len())
            .map(|row| self.view(&cast.maxima.rows(row..row + 1)).first_fp32(device));
        let maximum = maxima.fold_ok(0.0, f32::max)?;
        let scale = Fp8Format::of(cast.target.dtype).expect("a cast is to fp8").scale(maximum);
        let inverse_scale = self.view(&cast.inverse_scale).first_fp32(device)?;
        let elements =
            self.equals(format!("the result of {name}"), &cast.target, |target| Work::Pointwise {
                function: Pointwise::Scale(scale.into()),
                arguments: vec![self.view(&cast.source)],
                target,
            })?;
        Ok([exactly(inverse_scale, scale.recip(), format!("the scale of {name}")), elements])
    }

    fn verify_transpose(&self, name: &str, source: &Slice, transposed: &Slice) -> Result<Checked> {
        let transpose = |target| Work::TransposeReference { source: self.view(source), target };
        self.equals(format!("the transposed result of {name}"), transposed, transpose)
    }

    /// Compares a slice with what `reference` writes into a matrix like it.
    fn equals(&self, name: String, actual: &Slice, reference: impl Fn(Matrix) -> Work) -> Result<Checked> {
        let device = self.context.device;
        let expected = Matrix::new(device, [actual.rows.len(), actual.cols.len()], actual.dtype)?;
        device.run(&reference(expected.clone()))?;
        let deviation = device.compare(&self.view(actual), &expected, 1.0)?;
        let [row, col] = deviation.at;
        Ok(Checked::new(
            deviation.error,
            0.0,
            format!("{name} at row {}, column {col}", actual.rows.start + row),
        ))
    }
}

fn exactly(found: f32, expected: f32, place: String) -> Checked {
    let error = if found == expected { 0.0 } else { ((found - expected) / expected).abs() };
    Checked::new(error.into(), 0.0, place)
}
