//! One pass of causal attention with its operands, as every device takes it.

use super::Matrix;
use crate::types::{AttentionKernel, AttentionShape, Dtype};

/// O = softmax(Q Kᵀ / √head_dim) V, where a token sees itself and the earlier tokens of its sequence.
///
/// Q, K, V, O and their gradients have one row per token, sequence after sequence, and the heads side by side in the
/// columns. Each has its own pitch. Query head h uses KV head h / `shape.group()`.
#[derive(Clone)]
pub struct Attention {
    pub kernel: AttentionKernel,
    pub shape: AttentionShape,
    pub q: Matrix,
    pub k: Matrix,
    pub v: Matrix,
    /// The forward pass writes it, and the backward pass reads it.
    pub o: Matrix,
    /// ln Σ exp(score) of each query, with a row for each head of each sequence. Its type is the data's accumulator.
    /// The forward pass writes it, and the backward pass reads it.
    pub log_sum_exp: Matrix,
    /// With them this is the backward pass, and without them the forward pass.
    pub gradients: Option<AttentionGradients>,
    /// SMs that the forward pass leaves to other kernels, if it keeps one block on each.
    pub reserved_sms: usize,
}

/// The backward pass reads `d_o`, and overwrites the others.
#[derive(Clone)]
pub struct AttentionGradients {
    pub d_o: Matrix,
    pub dq: Matrix,
    pub dk: Matrix,
    pub dv: Matrix,
}

impl Attention {
    /// The rows and columns of `log_sum_exp`.
    pub fn log_sum_exp_size(shape: AttentionShape) -> [usize; 2] {
        [shape.sequences * shape.heads, shape.seq_len]
    }

    pub fn dtype(&self) -> Dtype {
        self.q.dtype()
    }

    /// The forward pass on the same operands.
    pub fn forward(&self) -> Self {
        Self { gradients: None, ..self.clone() }
    }

    /// Q, K, V, O and any gradients.
    pub fn tensors(&self) -> impl Iterator<Item = &Matrix> {
        let gradients = self.gradients.iter().flat_map(|all| [&all.d_o, &all.dq, &all.dk, &all.dv]);
        [&self.q, &self.k, &self.v, &self.o].into_iter().chain(gradients)
    }

    /// Panics unless the matrices have the sizes that the shape gives them.
    pub(super) fn assert_sizes(&self) {
        let shape = self.shape;
        assert!(
            shape.tokens() > 0 && shape.heads > 0 && shape.heads.is_multiple_of(shape.kv_heads),
            "{shape:?}"
        );
        let size = |matrix: &Matrix| [matrix.rows(), matrix.cols()];
        assert_eq!([size(&self.q), size(&self.o)], [[shape.tokens(), shape.query_width()]; 2]);
        assert_eq!([size(&self.k), size(&self.v)], [[shape.tokens(), shape.kv_width()]; 2]);
        assert_eq!(size(&self.log_sum_exp), Self::log_sum_exp_size(shape));
        if let Some(AttentionGradients { d_o, dq, dk, dv }) = &self.gradients {
            assert_eq!([d_o, dq, dk, dv].map(size), [&self.o, &self.q, &self.k, &self.v].map(size));
        }
    }

    /// Panics unless the matrices have the sizes and the one type that a timed kernel needs.
    pub(super) fn assert_consistent(&self) {
        self.assert_sizes();
        assert!(self.tensors().all(|tensor| tensor.dtype() == self.dtype()));
        assert_eq!(self.log_sum_exp.dtype(), self.dtype().accumulator());
    }
}
