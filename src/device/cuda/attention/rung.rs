//! What every rung provides, and what the rungs share. See `kernels/attention/operands.cuh`.

use std::rc::Rc;

use anyhow::Result;

use crate::{
    device::{
        Attention, Launch, Matrix, Raw,
        cuda::{architecture::GpuSpec, compiler::Source, context::Context, launch::KernelLaunch},
    },
    types::{AttentionKernel, Dtype},
};

/// One implementation of both passes.
pub trait Rung {
    fn kernel(&self) -> AttentionKernel;

    /// Fails with a `Skip` unless it runs this type on this GPU.
    fn require(&self, spec: GpuSpec, dtype: Dtype) -> Result<()>;

    /// Everything that `prepare` may compile for either pass.
    fn sources(&self, spec: GpuSpec, dtype: Dtype, head_dim: usize) -> Vec<Source>;

    /// The pass as one launch. Its matrices fit its shape, and start on 16 bytes.
    fn prepare(&self, context: &Rc<Context>, attention: &Attention) -> Result<Rc<dyn Launch>>;
}

/// A kernel file with the macros that `attention/operands.cuh` asks for.
pub fn source(file: &'static str, dtype: Dtype, head_dim: usize) -> Source {
    Source::new(file).with_dtype(dtype).with("HEAD_DIM", head_dim)
}

/// Laid out as `Operands` in `kernels/attention/operands.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Operands {
    q: Raw,
    k: Raw,
    v: Raw,
    o: Raw,
    log_sum_exp: Raw,
    d_o: Raw,
    dq: Raw,
    dk: Raw,
    dv: Raw,
    sequences: u32,
    seq_len: u32,
    heads: u32,
    kv_heads: u32,
}

impl KernelLaunch {
    /// Passes attention's `Operands`.
    pub(super) fn operands(self, attention: &Attention) -> Self {
        const ABSENT: Raw = Raw { address: 0, rows: 0, cols: 0, pitch: 0 };
        let Attention { shape, q, k, v, o, log_sum_exp, gradients, .. } = attention;
        let [d_o, dq, dk, dv] = gradients
            .as_ref()
            .map_or([ABSENT; 4], |all| [&all.d_o, &all.dq, &all.dk, &all.dv].map(Matrix::raw));
        let operands = Operands {
            q: q.raw(),
            k: k.raw(),
            v: v.raw(),
            o: o.raw(),
            log_sum_exp: log_sum_exp.raw(),
            d_o,
            dq,
            dk,
            dv,
            sequences: shape.sequences as u32,
            seq_len: shape.seq_len as u32,
            heads: shape.heads as u32,
            kv_heads: shape.kv_heads as u32,
        };
        self.arg(operands).keep(attention.clone())
    }
}
