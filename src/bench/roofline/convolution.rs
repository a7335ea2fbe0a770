//! One training step of a 3 x 3 convolution: forward, data gradient, weight gradient and SGD update.
//!
//! Rows are pixels and columns are channels, and the images lie one after another with their borders. Each of the
//! nine taps is then a GEMM of rows that are shifted by a constant, and a pass is their sum.

use std::rc::Rc;

use anyhow::Result;
use itertools::{Itertools, iproduct};

use crate::{
    bench::harness::{
        Expected, Input, Operands, Output, Workload,
        check::{compounded_limit, gemm_limit},
    },
    device::{Gemm, Matrix, STREAM_SCALAR, Work, in_order},
    reference::{Formula, Pointwise, Random},
    types::{Dtype, Kernel, Layout, StreamTest},
};

/// The side of an image, border included.
const SIDE: usize = 32;
const CHANNELS: usize = 64;
const TAPS: usize = 9;
/// The distance in pixels from the first tap to the last.
const REACH: usize = 2 * SIDE + 2;
const WEIGHTS: usize = TAPS * CHANNELS * CHANNELS;
const DTYPE: Dtype = Dtype::Fp32;

#[derive(Clone, Copy)]
pub struct Convolution {
    pub images: usize,
}

impl Convolution {
    fn pixels(self) -> usize {
        self.images * SIDE * SIDE
    }

    /// Three passes, the sums over the taps of two of them, and the update.
    pub fn flops(self) -> f64 {
        (3 * 2 * self.pixels() * WEIGHTS + 2 * (TAPS - 1) * self.pixels() * CHANNELS + 2 * WEIGHTS) as f64
    }

    /// The elements of X, Y, their gradients, and the weights before and after.
    pub fn elements(self) -> usize {
        4 * self.pixels() * CHANNELS + 2 * WEIGHTS
    }

    /// dY is taken to be the negative gradient, so the update is STREAM's triad.
    pub fn workload(self, name: &str, operands: &Operands) -> Result<Workload> {
        let device = operands.device;
        let pixels = self.pixels();
        let data = |index: u64, amplitude: f64| Random { amplitude, ..operands.data(index) };
        let limit = compounded_limit(gemm_limit(DTYPE, pixels), TAPS);
        let output = |matrix: Matrix, formula: Formula| Output {
            matrix,
            expected: Expected::matrix(name, formula, limit),
        };
        let Input { matrix: x, formula: of_x } =
            operands.input([pixels + REACH, CHANNELS], DTYPE, data(0, 1.0))?;
        let Input { matrix: dy, formula: of_dy } =
            operands.input([pixels + REACH, CHANNELS], DTYPE, data(1, (pixels as f64).sqrt().recip()))?;
        let Input { matrix: w, formula: of_w } =
            operands.input([TAPS * CHANNELS, CHANNELS], DTYPE, data(2, 1.0))?;
        let matrices = |count: usize, rows: usize| {
            (0..count).map(|_| Matrix::new(device, [rows, CHANNELS], DTYPE)).try_collect::<_, Vec<_>, _>()
        };
        let results = matrices(2, pixels)?;
        let parts = matrices(TAPS - 1, pixels)?;
        let dw = &operands.output([TAPS * CHANNELS, CHANNELS], DTYPE)?;
        let updated = &operands.output([TAPS * CHANNELS, CHANNELS], DTYPE)?;
        let shifts = iproduct!(0..3, 0..3).map(|(down, across)| down * SIDE + across).collect_vec();
        let rows = |matrix: &Matrix, first: usize| matrix.part(first..first + pixels, 0..CHANNELS);
        let gemm =
            |layout: Layout, operands: [&Matrix; 3]| Work::Gemm(Gemm::new(Kernel::Best, layout, operands));

        let mut step = Vec::new();
        let mut outputs = Vec::new();
        for (layout, source, of_source, result) in
            [(Layout::Nt, &x, &of_x, &results[0]), (Layout::Nn, &dy, &of_dy, &results[1])]
        {
            let mut terms = Vec::new();
            for (tap, target) in [result].into_iter().chain(&parts).enumerate() {
                // The gradient flows through the taps mirrored.
                let shift = if layout == Layout::Nt { shifts[tap] } else { REACH - shifts[tap] };
                step.push(gemm(layout, [&rows(source, shift), &w.block(tap, TAPS), target]));
                let of_tap = of_w.below(tap * CHANNELS);
                terms.push(Formula::product(layout, &of_source.below(shift), &of_tap, CHANNELS));
            }
            step.push(Work::Sum { parts: parts.clone(), target: result.clone() });
            outputs.push(output(result.clone(), Formula::sum(terms)));
        }
        for (tap, &shift) in shifts.iter().enumerate() {
            step.push(gemm(Layout::Tn, [&rows(&dy, REACH), &rows(&x, shift), &dw.block(tap, TAPS)]));
            let of_dw = Formula::product(Layout::Tn, &of_dy.below(REACH), &of_x.below(shift), pixels);
            let update = Pointwise::AddScaled(STREAM_SCALAR);
            let of_updated = Formula::pointwise(update, &[&of_w.below(tap * CHANNELS), &of_dw]);
            outputs.push(output(updated.block(tap, TAPS), of_updated));
        }
        let [a, b, c] = [&w, dw, updated]
            .map(|matrix| Matrix::within(Rc::clone(matrix.allocation()), 0, [1, WEIGHTS], DTYPE));
        step.push(Work::Stream { test: StreamTest::Triad, a, b, c, streaming: false });
        let launch = in_order(step.iter().map(|work| device.prepare(work)).try_collect()?);
        Ok(Workload::new(name, launch, outputs))
    }
}
