//! Which part of an unsharded tensor a rank's slice holds.

use std::{fmt, ops::Range};

use super::{Slice, StepConfig};
use crate::{reference::Span, types::Layer};

/// An unsharded matrix, by the name that messages and timelines give it. A layer's stages say where it is stored, and
/// its reference says what it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    pub name: &'static str,
    pub form: Form,
}

/// A tensor itself, or one of the things that an fp8 layer derives from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    Values,
    /// Scaled and rounded.
    Fp8,
    /// Each rank's largest magnitude.
    Maxima,
    InverseScale,
}

impl fmt::Display for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let prefix = match self.form {
            Form::Values => "",
            Form::Fp8 => "fp8 ",
            Form::Maxima => "max ",
            Form::InverseScale => "inverse scale of ",
        };
        write!(out, "{prefix}{}", self.name)
    }
}

impl Tensor {
    pub const fn named(name: &'static str) -> Self {
        Self { name, form: Form::Values }
    }

    pub fn in_form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    pub const X: Self = Self::named("X");
    pub const Y: Self = Self::named("Y");
    /// The weights of a lone linear layer, and of the MLP's first one. With SwiGLU they are the gate's.
    pub const W: Self = Self::named("W");
    /// SwiGLU's up weights.
    pub const U: Self = Self::named("U");
    /// The MLP's down weights.
    pub const V: Self = Self::named("V");
    /// The output of the MLP's activation.
    pub const H: Self = Self::named("H");
    /// The gradients of the activation's inputs. Only SwiGLU has the second.
    pub const DZ: [Self; 2] = [Self::named("dZ"), Self::named("dZup")];
    pub const DX: Self = Self::named("dX");
    pub const DY: Self = Self::named("dY");
    pub const DW: Self = Self::named("dW");
    pub const DU: Self = Self::named("dU");
    pub const DV: Self = Self::named("dV");
}

/// The names of an MLP's weights, or of their gradients. A GELU has no `up`, and its first weights are `gate`.
#[derive(Clone, Copy)]
pub struct MlpTensors {
    pub gate: Tensor,
    pub up: Tensor,
    pub down: Tensor,
}

/// The names of an MLP's weights and of their gradients.
#[derive(Clone, Copy)]
pub struct MlpNames {
    pub weights: MlpTensors,
    pub gradients: MlpTensors,
}

impl MlpNames {
    /// Those of the layer that is only an MLP.
    pub const ALONE: Self = Self {
        weights: MlpTensors { gate: Tensor::W, up: Tensor::U, down: Tensor::V },
        gradients: MlpTensors { gate: Tensor::DW, up: Tensor::DU, down: Tensor::DV },
    };
}

/// A slice that holds part of a tensor, and no padding.
#[derive(Clone, Debug)]
pub struct Shard {
    pub tensor: Tensor,
    pub slice: Slice,
    /// More than 1 where the rows of several tensors are interleaved.
    pub row_step: usize,
    /// More than 1 where the columns of several tensors are interleaved.
    pub col_step: usize,
    /// The row and column of the tensor at which the slice starts.
    pub first_row: usize,
    pub first_col: usize,
}

impl Shard {
    /// Its rows of the buffer.
    pub fn rows(&self) -> Span {
        let count = self.slice.rows.len().div_ceil(self.row_step);
        Span { start: self.slice.rows.start, step: self.row_step, count }
    }

    /// The part that lies in the rows of `block`, of a shard whose rows are not interleaved.
    pub(super) fn within(&self, block: &Slice) -> Self {
        let own = &self.slice.rows;
        let clamp = |row: usize| row.clamp(block.rows.start, block.rows.end);
        let rows = clamp(own.start)..clamp(own.end);
        let first_row = self.first_row + rows.start.saturating_sub(own.start);
        Self { slice: Slice { rows, ..self.slice.clone() }, first_row, ..self.clone() }
    }

    /// A slice without padding that starts at this row and column of the tensor.
    pub(super) fn at(tensor: Tensor, slice: &Slice, first_row: usize, first_col: usize) -> Self {
        Self { tensor, slice: slice.clone(), row_step: 1, col_step: 1, first_row, first_col }
    }
}

/// How a layer's tokens and ffn features are padded and divided. Rank i has the ith run of `features`.
#[derive(Clone, Copy)]
pub struct Sharding {
    /// All tokens of a replica, with padding, which makes them as many in every replica.
    pub tokens: usize,
    /// One rank's features, with padding.
    pub features: usize,
    real_tokens: usize,
    real_features: usize,
}

impl Sharding {
    pub fn new(layer: &Layer, config: StepConfig) -> Self {
        let tokens_of = |replica| layer.tokens_of(replica, config.replicas).len();
        Self {
            tokens: tokens_of(0).next_multiple_of(config.token_multiple),
            features: layer.ffn.div_ceil(config.ranks),
            real_tokens: tokens_of(config.replica),
            real_features: layer.ffn,
        }
    }

    fn real_features_of(&self, rank: usize) -> usize {
        self.real_features.saturating_sub(rank * self.features).min(self.features)
    }

    /// The features of the ffn that `rank` has.
    pub fn features_of(&self, rank: usize) -> Range<usize> {
        rank * self.features..rank * self.features + self.real_features_of(rank)
    }

    /// A slice with one row per token, from `first_token` on, and all columns of the tensor.
    pub fn token_rows(&self, tensor: Tensor, slice: &Slice, first_token: usize) -> Shard {
        let real = self.real_tokens.saturating_sub(first_token).min(slice.rows.len());
        Shard::at(tensor, &slice.rows(0..real), first_token, 0)
    }

    /// A slice with one row per token, from `first_token` on, and one column per feature of `rank`.
    pub fn activations(&self, tensor: Tensor, slice: &Slice, first_token: usize, rank: usize) -> Shard {
        let shard = self.token_rows(tensor, &slice.cols(0..self.real_features_of(rank)), first_token);
        Shard { first_col: rank * self.features, ..shard }
    }

    /// A slice with one row per feature of `rank` for each of `tensors`, interleaved.
    pub fn weight_rows(&self, tensors: &[Tensor], slice: &Slice, rank: usize) -> Vec<Shard> {
        let end = tensors.len() * self.real_features_of(rank);
        let shard = |(index, &tensor): (usize, &Tensor)| Shard {
            row_step: tensors.len(),
            ..Shard::at(tensor, &slice.rows(index.min(end)..end), rank * self.features, 0)
        };
        tensors.iter().enumerate().map(shard).collect()
    }

    /// A slice with all tokens, and one column per feature of `rank` for each of `tensors`, interleaved.
    pub fn interleaved_activations(&self, tensors: &[Tensor], slice: &Slice, rank: usize) -> Vec<Shard> {
        let end = tensors.len() * self.real_features_of(rank);
        let shard = |(index, &tensor): (usize, &Tensor)| Shard {
            col_step: tensors.len(),
            first_col: rank * self.features,
            ..self.token_rows(tensor, &slice.cols(index.min(end)..end), 0)
        };
        tensors.iter().enumerate().map(shard).collect()
    }

    /// A slice with all rows of the tensor, and one column per feature of `rank`.
    pub fn weight_columns(&self, tensor: Tensor, slice: &Slice, rank: usize) -> Shard {
        Shard::at(tensor, &slice.cols(0..self.real_features_of(rank)), 0, rank * self.features)
    }
}
