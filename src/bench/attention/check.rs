//! What attention's outputs must hold: every element of O, the log-sum-exp, dQ, dK and dV, against fp64.

use std::rc::Rc;

use anyhow::{Result, ensure};

use crate::{
    bench::harness::{
        Expected, Output,
        check::{Checked, compounded_limit, gemm_limit},
        check_outputs,
    },
    device::{Attention, AttentionGradients, Device, Matrix, Work},
    profiling::{progress, span},
    types::Dtype,
};

/// A score's error is as many roundings as the score is large, and the exponential makes it the weight's.
const SCORE_ROUNDINGS: f64 = 512.0;
/// With one key per query, the terms of dQ and dK cancel. An error counts against at least this share of a term.
const SMALLEST_SHARE: f64 = 0.03;

/// The forward pass in fp64.
pub struct Reference {
    /// With its results.
    pass: Attention,
    limit: f64,
    o: Rc<Expected>,
    log_sum_exp: Rc<Expected>,
}

/// The backward pass's results in fp64.
pub struct ReferenceGradients {
    dq: Rc<Expected>,
    dk: Rc<Expected>,
    dv: Rc<Expected>,
}

/// Checks the outputs of a finished pass, and for a backward pass also those of its forward pass, from its stored inputs.
pub fn check(device: &dyn Device, attention: &Attention) -> Result<Checked> {
    let reference = Reference::compute(device, attention)?;
    let mut outputs = reference.outputs(attention);
    if let Some(gradients) = &attention.gradients {
        outputs.extend(reference.gradients(device, &attention.o, &gradients.d_o)?.outputs(gradients));
    }
    Ok(check_outputs(device, &[outputs])?.remove(0))
}

fn rms(device: &dyn Device, matrix: &Matrix) -> Result<f64> {
    Ok((device.compare(matrix, matrix, 1.0)?.expected_squares / (matrix.rows() * matrix.cols()) as f64)
        .sqrt())
}

fn wide_like(device: &dyn Device, matrix: &Matrix) -> Result<Matrix> {
    Matrix::new(device, [matrix.rows(), matrix.cols()], Dtype::Fp64)
}

fn expect(
    device: &dyn Device,
    name: &str,
    reference: &Matrix,
    smallest_rms: f64,
    limit: f64,
) -> Result<Rc<Expected>> {
    let typical = rms(device, reference)?.max(smallest_rms).max(f32::MIN_POSITIVE.into());
    Ok(Rc::new(Expected::Computed { name: name.into(), reference: reference.clone(), typical, limit }))
}

fn output(matrix: &Matrix, expected: &Rc<Expected>) -> Output {
    Output { matrix: matrix.clone(), expected: Rc::clone(expected) }
}

impl Reference {
    /// From the Q, K and V of `attention`, which must not change while the reference is in use.
    pub fn compute(device: &dyn Device, attention: &Attention) -> Result<Self> {
        let _span = span!(Check, "attention reference");
        let o = wide_like(device, &attention.o)?;
        let pass =
            Attention { o, log_sum_exp: wide_like(device, &attention.log_sum_exp)?, ..attention.forward() };
        device.run(&Work::AttentionReference(pass.clone()))?;
        // The longest sum is dK's, over a group's queries. Its weights are rounded too.
        let of_sum = gemm_limit(pass.dtype(), pass.shape.seq_len * pass.shape.group());
        let limit = compounded_limit(of_sum, 4) + SCORE_ROUNDINGS * pass.dtype().accumulator().roundoff();
        Ok(Self {
            o: expect(device, "O", &pass.o, 0.0, limit)?,
            // Its error is absolute, even where it is near zero.
            log_sum_exp: expect(device, "the log-sum-exp", &pass.log_sum_exp, 1.0, limit)?,
            pass,
            limit,
        })
    }

    /// A device that returned zero for everything would agree with its own reference.
    pub fn require_plausible(&self, device: &dyn Device) -> Result<()> {
        ensure!(
            rms(device, &self.pass.o)? > 0.0,
            "the reference for O came out as all zeros or NaN, so the device computes wrongly: check it with its vendor's diagnostics"
        );
        Ok(())
    }

    /// What a forward pass writes, each with what it must hold.
    pub fn outputs(&self, attention: &Attention) -> Vec<Output> {
        vec![output(&attention.o, &self.o), output(&attention.log_sum_exp, &self.log_sum_exp)]
    }

    /// The gradients that follow from a kernel's own `o`, which is checked by itself.
    ///
    /// The backward pass subtracts dO · O from numbers that are nearly equal to it, which magnifies O's rounding about
    /// tenfold. From the exact O, the limit would have to be so loose as to pass a dropped tile.
    pub fn gradients(&self, device: &dyn Device, o: &Matrix, d_o: &Matrix) -> Result<ReferenceGradients> {
        let _span = span!(Check, "attention reference");
        progress::beat();
        let Attention { q, k, v, shape, .. } = &self.pass;
        let dq = wide_like(device, q)?;
        let dk = wide_like(device, k)?;
        let dv = wide_like(device, v)?;
        let gradients =
            AttentionGradients { d_o: d_o.clone(), dq: dq.clone(), dk: dk.clone(), dv: dv.clone() };
        let backward = Attention { o: o.clone(), gradients: Some(gradients), ..self.pass.clone() };
        device.run(&Work::AttentionReference(backward))?;
        let smallest_ds = SMALLEST_SHARE * rms(device, d_o)? * rms(device, v)?;
        let smallest_dk = smallest_ds * rms(device, q)? * (shape.group() as f64).sqrt();
        Ok(ReferenceGradients {
            dq: expect(device, "dQ", &dq, smallest_ds * rms(device, k)?, self.limit)?,
            dk: expect(device, "dK", &dk, smallest_dk, self.limit)?,
            dv: expect(device, "dV", &dv, 0.0, self.limit)?,
        })
    }
}

impl ReferenceGradients {
    /// What a backward pass writes, each with what it must hold.
    pub fn outputs(&self, gradients: &AttentionGradients) -> Vec<Output> {
        vec![
            output(&gradients.dq, &self.dq),
            output(&gradients.dk, &self.dk),
            output(&gradients.dv, &self.dv),
        ]
    }
}
