//! The kernels that every device has, and the hook for those that only one benchmark runs.

use std::{any::Any, rc::Rc};

use anyhow::{Context, Result};

use super::{Attention, Device, Gemm, Launch, Matrix, cpu::Cpu, cuda::Cuda};
use crate::{
    reference::{Fp8Pass, PerToken, Pointwise, Random, Rope, Span},
    types::{Layout, StreamTest},
};

/// The `s` of scale and triad.
pub const STREAM_SCALAR: f64 = 0.4;

/// One kernel with its operands.
#[derive(Clone)]
pub enum Work {
    Gemm(Gemm),
    Attention(Attention),
    /// A norm, RoPE or a residual connection.
    PerToken(PerToken<Matrix>),
    /// A maximum, a cast or a transpose.
    Fp8(Fp8Pass<Matrix>),
    /// A STREAM-style kernel on matrices of one row. Dot's `c` is one fp64 element.
    Stream {
        test: StreamTest,
        a: Matrix,
        b: Matrix,
        c: Matrix,
        /// On x86-64, c is written without first being read into the caches.
        streaming: bool,
    },
    /// Copies whole rows, with a copy engine where the device has one.
    Copy {
        from: Matrix,
        to: Matrix,
    },
    /// Adds up to 16 matrices of whole rows to `target`.
    Sum {
        parts: Vec<Matrix>,
        target: Matrix,
    },
    /// Writes these rows and columns of a random matrix, rounded to the target's type.
    Fill {
        target: Matrix,
        random: Random,
        rows: Span,
        cols: Span,
    },
    /// Writes zero.
    Zero(Matrix),
    /// Writes NaN.
    Poison(Matrix),
    /// Adds A B to an fp64 `c`, in plain fp64 code that shares nothing with the timed kernels.
    Reference {
        layout: Layout,
        a: Matrix,
        b: Matrix,
        c: Matrix,
    },
    /// A pass of attention on matrices of any types, in plain fp64 code that shares nothing with the timed kernels.
    /// Its `kernel` is ignored.
    AttentionReference(Attention),
    /// Copies every `step`th column of `source`.
    SelectColumns {
        source: Matrix,
        step: usize,
        target: Matrix,
    },
    /// Transposes element by element, in plain code that shares nothing with the timed kernels.
    TransposeReference {
        source: Matrix,
        target: Matrix,
    },
    /// RoPE in plain fp64 code, on a matrix that holds these `tokens`, and whole pairs of columns from `first_col` on.
    RopeReference {
        rope: Rope,
        tokens: Span,
        first_col: usize,
        source: Matrix,
        target: Matrix,
    },
    /// Applies a function of up to three matrices of any types, in fp64, and rounds the result.
    Pointwise {
        function: Pointwise,
        arguments: Vec<Matrix>,
        target: Matrix,
    },
}

impl Work {
    /// Fills a matrix with the part of `random` that starts at `[row, col]`.
    pub fn fill(target: &Matrix, random: Random, [row, col]: [usize; 2]) -> Self {
        let rows = (row..row + target.rows()).into();
        let cols = (col..col + target.cols()).into();
        Self::Fill { target: target.clone(), random, rows, cols }
    }

    /// Copies a matrix into one of the same size and any type.
    pub fn convert(source: &Matrix, target: &Matrix) -> Self {
        let arguments = vec![source.clone()];
        let target = target.clone();
        Self::Pointwise { function: Pointwise::Scale(1.0), arguments, target }
    }
}

/// A kernel with its operands, implemented for each kind of device. Its CUDA source is in `kernels/bench/`.
pub trait CustomKernel {
    fn on_cpu(&self, cpu: &Cpu) -> Result<Rc<dyn Launch>>;

    fn on_gpu(&self, gpu: &Cuda) -> Result<Rc<dyn Launch>>;

    /// The launch for whichever kind `device` is.
    fn prepare(&self, device: &dyn Device) -> Result<Rc<dyn Launch>> {
        let device: &dyn Any = device;
        match device.downcast_ref() {
            Some(gpu) => self.on_gpu(gpu),
            None => self.on_cpu(device.downcast_ref().context("a device is a CPU or a GPU")?),
        }
    }
}
