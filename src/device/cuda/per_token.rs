//! A block's norms, RoPE and residual connections: `kernels/block/`.

use std::rc::Rc;

use anyhow::Result;

use super::{Cuda, compiler::Source, launch::KernelLaunch};
use crate::{
    device::{Device, Launch, Matrix, Work, in_order},
    error::skip,
    reference::{NORM_EPSILON, NormBackward, NormForward, PerToken, Residual, Rope},
    types::Dtype,
};

/// The bytes that a thread loads at once.
const VECTOR_BYTES: usize = 16;
const POINTWISE_THREADS: usize = 128;
/// A norm's block has at most so many threads, which leaves each of them 128 registers.
const MOST_NORM_THREADS: usize = 512;
/// The longest row of a norm, in bytes. Rows of more than 32 KiB work, but spill registers.
const LONGEST_ROW: usize = 1 << 18;

pub fn prepare(gpu: &Cuda, kernel: &PerToken<Matrix>) -> Result<Rc<dyn Launch>> {
    Ok(match kernel {
        PerToken::Norm(norm) => Rc::new(norm_forward(gpu, norm)?),
        PerToken::NormGradient(norm) => norm_backward(gpu, norm)?,
        PerToken::Rope { rope, input, output } => Rc::new(rotate(gpu, *rope, input, output)?),
        PerToken::Add { input, residual } => Rc::new(add(gpu, input, residual)?),
    })
}

/// The norm's kernels for one length of row.
struct NormKernels {
    dtype: Dtype,
    hidden: usize,
    is_centred: bool,
    finds_maximum: bool,
}

impl NormKernels {
    fn new(input: &Matrix, is_centred: bool, finds_maximum: bool) -> Result<Self> {
        let dtype = input.dtype();
        if input.cols() * dtype.bytes() > LONGEST_ROW {
            skip!("a GPU's norm takes a hidden size of at most {} in {dtype}", LONGEST_ROW / dtype.bytes());
        }
        Ok(Self { dtype, hidden: input.cols(), is_centred, finds_maximum })
    }

    /// Whole warps, with two vectors per thread unless the row is too long for that.
    fn threads(&self) -> usize {
        let vectors = (self.hidden * self.dtype.bytes()).div_ceil(VECTOR_BYTES);
        vectors.div_ceil(vectors.div_ceil(MOST_NORM_THREADS).max(2)).next_multiple_of(32)
    }

    fn source(&self) -> Source {
        let source = Source::new("block/norm.cu").with_dtype(self.dtype).with("HIDDEN", self.hidden);
        source
            .with("THREADS", self.threads())
            .with("CENTRED", self.is_centred)
            .with("FINDS_MAXIMUM", self.finds_maximum)
    }
}

fn norm_forward(gpu: &Cuda, norm: &NormForward<Matrix>) -> Result<KernelLaunch> {
    let NormForward { input, residual, gain, bias, output, saved, maximum } = norm;
    let kernels = NormKernels::new(input, bias.is_some(), maximum.is_some())?;
    let kernel = gpu.kernel(&kernels.source(), "norm_forward", kernels.threads())?.blocks(input.rows())?;
    let branch = residual.as_ref().map(|residual| &residual.branch);
    let sum = residual.as_ref().map(|residual| &residual.sum);
    let operands = [Some(input), branch, sum, Some(gain), bias.as_ref(), Some(output), saved.as_ref()];
    let kernel = operands.into_iter().fold(kernel.with_pdl(), KernelLaunch::optional);
    Ok(kernel.arg(NORM_EPSILON).optional_pointer(maximum.as_ref()))
}

/// Each block sums its own rows' terms of the parameters' gradients, and a second kernel adds up the blocks'.
fn norm_backward(gpu: &Cuda, norm: &NormBackward<Matrix>) -> Result<Rc<dyn Launch>> {
    let NormBackward { input, gain, d_output, d_residual, d_input, d_gain, d_bias, accumulates, maximum } =
        norm;
    let kernels = NormKernels::new(input, d_bias.is_some(), maximum.is_some())?;
    let kernel = gpu.kernel(&kernels.source(), "norm_backward", kernels.threads())?;
    let resident = kernel.resident_blocks()?.max(1) * gpu.context.spec.sms;
    let blocks = input.rows().div_ceil(input.rows().div_ceil(resident));
    let gradients: Vec<&Matrix> = [d_gain].into_iter().chain(d_bias).collect();
    let size = [gradients.len() * blocks, input.cols()];
    let workspace = gpu.context.workspace(Matrix::footprint(size, d_gain.dtype()))?;
    let partials = Matrix::within(workspace, 0, size, d_gain.dtype());

    let operands = [input, gain, d_output, d_residual, d_input, &partials];
    let kernel = operands.into_iter().fold(kernel.blocks(blocks)?.with_pdl(), KernelLaunch::matrix);
    let mut launches: Vec<Rc<dyn Launch>> =
        vec![Rc::new(kernel.arg(NORM_EPSILON).optional_pointer(maximum.as_ref()))];
    for (index, gradient) in gradients.iter().enumerate() {
        let sum = gpu.kernel(&kernels.source(), "sum_partials", 1024)?.blocks(input.cols().div_ceil(32))?;
        let sum = sum.with_pdl().matrix(&partials.block(index, gradients.len())).matrix(gradient);
        launches.push(Rc::new(sum.arg(u32::from(*accumulates))));
    }
    Ok(in_order(launches))
}

fn rope_source(dtype: Dtype) -> Source {
    Source::new("block/rope.cu").with_dtype(dtype)
}

fn rotate(gpu: &Cuda, rope: Rope, input: &Matrix, output: &Matrix) -> Result<KernelLaunch> {
    let dtype = input.dtype();
    if !(rope.head_dim * dtype.bytes()).is_multiple_of(VECTOR_BYTES) {
        skip!("a GPU's RoPE needs heads of a multiple of {VECTOR_BYTES} bytes");
    }
    let device: &dyn Device = gpu;
    let size = [rope.seq_len, rope.head_dim];
    let exact = Matrix::new(device, size, Dtype::Fp64)?;
    let table = Matrix::new(device, size, dtype.accumulator())?;
    device.upload(&exact, bytemuck::cast_slice(&rope.table()))?;
    device.run(&Work::convert(&exact, &table))?;
    device.synchronize()?;

    let blocks_per_row = (input.cols() * dtype.bytes()).div_ceil(VECTOR_BYTES * POINTWISE_THREADS);
    let kernel = gpu.kernel(&rope_source(dtype), "rope", POINTWISE_THREADS)?;
    Ok(kernel.blocks(input.rows() * blocks_per_row)?.with_pdl().matrix(input).matrix(output).matrix(&table))
}

fn residual_source(dtype: Dtype) -> Source {
    Source::new("block/residual.cu").with_dtype(dtype)
}

fn add(gpu: &Cuda, input: &Matrix, Residual { branch, sum }: &Residual<Matrix>) -> Result<KernelLaunch> {
    let vectors = input.padded_bytes() / VECTOR_BYTES;
    let kernel = gpu.kernel(&residual_source(input.dtype()), "residual", POINTWISE_THREADS)?;
    let kernel = kernel.blocks(vectors.div_ceil(POINTWISE_THREADS))?.with_pdl();
    Ok(kernel.pointer(input).pointer(branch).pointer(sum).arg(vectors))
}

/// The norms of the built-in models, a ragged one in each other type, and the other kernels in those types.
#[cfg(test)]
pub fn sources(finds_maximum: bool) -> Vec<Source> {
    use clap::ValueEnum;

    use crate::types::{Model, Norm};

    let of_models = Model::value_variants().iter().map(|model| NormKernels {
        dtype: Dtype::Bf16,
        hidden: model.config().hidden,
        is_centred: model.config().norm == Norm::Layer,
        finds_maximum,
    });
    let dtypes = [Dtype::Fp16, Dtype::Fp32, Dtype::Fp64];
    let ragged =
        dtypes.map(|dtype| NormKernels { dtype, hidden: 1001, is_centred: true, finds_maximum: false });
    let pointwise =
        [Dtype::Bf16, Dtype::Fp64].into_iter().flat_map(|dtype| [rope_source(dtype), residual_source(dtype)]);
    let reference = Source::new(super::reference::COLUMNS);
    of_models.chain(ragged).map(|kernels| kernels.source()).chain(pointwise).chain([reference]).collect()
}
