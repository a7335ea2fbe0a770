//! Each layer as the stages that one rank runs. `reference` says what they must compute.
//!
//! Rows are tokens, and the ranks divide the features of the ffn:
//!
//! | linear layer | forward   | backward               |
//! |--------------|-----------|------------------------|
//! | column       | Z = X Wᵀ  | dX = dZ W, dW = dZᵀ X  |
//! | row          | Y = H Vᵀ  | dH = dY V, dV = dYᵀ H  |
//!
//! Y and dX are sums over the ranks. The MLP is the column layer, H = activation(Z), and the row layer.
//! `block` has the stages of a whole transformer block.

use super::{
    Compute, GemmOp, Slice, StepConfig,
    graph::{Graph, Split, Stage},
    sharding::{MlpNames, Tensor},
};
use crate::{
    reference::Epilogue,
    types::{Collective, Layer, LayerKind, Layout, Phase},
};

pub fn forward(name: &'static str, gemm: GemmOp) -> Stage {
    Stage::new(name, Phase::Forward, Compute::Gemm(gemm))
}

pub fn backward(name: &'static str, gemm: GemmOp) -> Stage {
    Stage::new(name, Phase::Backward, Compute::Gemm(gemm))
}

/// A linear layer's weights and their gradient.
struct Weights {
    values: Slice,
    gradient: Slice,
}

/// The GEMMs of an MLP, whose buffers have been added to a graph.
pub struct MlpGemms {
    /// Z and H.
    pub up: GemmOp,
    pub down: GemmOp,
    /// dZ.
    pub down_dgrad: GemmOp,
    pub down_wgrad: GemmOp,
    pub up_dgrad: GemmOp,
    pub up_wgrad: GemmOp,
}

/// What an MLP reads and writes, with one row per token and `hidden` columns.
pub struct MlpEnds<'a> {
    pub x: &'a Slice,
    /// Where the backward pass finds X.
    pub saved_x: &'a Slice,
    pub y: &'a Slice,
    pub dy: &'a Slice,
    pub dx: &'a Slice,
}

impl Graph {
    pub fn of(layer: &Layer, config: StepConfig) -> Self {
        let mut graph = Self::empty(layer, config);
        graph.stages = match layer.kind {
            LayerKind::Column => graph.column_layer(),
            LayerKind::Row => graph.row_layer(),
            LayerKind::Mlp => graph.mlp(),
            LayerKind::Block => graph.block(),
        };
        if layer.dtype.is_fp8() {
            graph.cast_operands();
        }
        if config.uses_copies() {
            graph.add_copy_phases();
        }
        graph
    }

    fn column_layer(&mut self) -> Vec<Stage> {
        let StepConfig { rank, ranks, .. } = self.config;
        let w = self.column_weights(&[Tensor::W], &[Tensor::DW]);
        let x = self.per_token(self.layer.hidden);
        let saved_x = self.saved_input(&x);
        let dx = self.per_token(self.layer.hidden);
        let dy = self.per_token(self.sharding.features);
        self.inputs.push(self.own_features(Tensor::DY, &dy));
        let (y, gather_y) = if self.layer.sequence_parallel || ranks == 1 {
            let y = self.per_token(self.sharding.features);
            self.results.push(self.own_features(Tensor::Y, &y));
            (y, None)
        } else {
            let all = self.matrix(ranks * self.sharding.tokens, self.sharding.features);
            let gather = self.collective(Collective::AllGather, Tensor::Y, &all, Split::Features);
            (all.block(rank, ranks), Some(gather))
        };
        vec![
            Stage {
                before: self.replicated_input(Tensor::X, &x),
                after: gather_y,
                ..forward("Y", GemmOp::new(Layout::Nt, &x, &w.values, &y))
            },
            Stage {
                prefetch: self.regathered_input(Tensor::X, &saved_x),
                after: self.reduced_result(Tensor::DX, &dx),
                ..backward("dX", GemmOp::new(Layout::Nn, &dy, &w.values, &dx))
            },
            backward("dW", GemmOp::new(Layout::Tn, &dy, &saved_x, &w.gradient)),
        ]
    }

    fn row_layer(&mut self) -> Vec<Stage> {
        let w = self.row_weights(Tensor::W, Tensor::DW);
        let x = self.per_token(self.sharding.features);
        let dx = self.per_token(self.sharding.features);
        let y = self.per_token(self.layer.hidden);
        let dy = self.per_token(self.layer.hidden);
        self.inputs.push(self.own_features(Tensor::X, &x));
        self.results.push(self.own_features(Tensor::DX, &dx));
        vec![
            Stage {
                after: self.reduced_result(Tensor::Y, &y),
                ..forward("Y", GemmOp::new(Layout::Nt, &x, &w.values, &y))
            },
            Stage {
                before: self.replicated_input(Tensor::DY, &dy),
                ..backward("dX", GemmOp::new(Layout::Nn, &dy, &w.values, &dx))
            },
            backward("dW", GemmOp::new(Layout::Tn, &dy, &x, &w.gradient)),
        ]
    }

    fn mlp(&mut self) -> Vec<Stage> {
        let [x, dx, y, dy] = [self.layer.hidden; _].map(|cols| self.per_token(cols));
        let saved_x = self.saved_input(&x);
        let gemms =
            self.mlp_gemms(MlpNames::ALONE, MlpEnds { x: &x, saved_x: &saved_x, y: &y, dy: &dy, dx: &dx });
        vec![
            Stage { before: self.replicated_input(Tensor::X, &x), ..forward("Z", gemms.up) },
            Stage { after: self.reduced_result(Tensor::Y, &y), ..forward("Y", gemms.down) },
            Stage {
                before: self.replicated_input(Tensor::DY, &dy),
                prefetch: self.regathered_input(Tensor::X, &saved_x),
                ..backward("dZ", gemms.down_dgrad)
            },
            backward("dV", gemms.down_wgrad),
            Stage { after: self.reduced_result(Tensor::DX, &dx), ..backward("dX", gemms.up_dgrad) },
            backward("dW", gemms.up_wgrad),
        ]
    }

    pub(super) fn mlp_gemms(&mut self, MlpNames { weights, gradients }: MlpNames, ends: MlpEnds) -> MlpGemms {
        let MlpEnds { x, saved_x, y, dy, dx } = ends;
        let activation = self.layer.activation;
        let fold = activation.fold();
        let w =
            self.column_weights(&[weights.gate, weights.up][..fold], &[gradients.gate, gradients.up][..fold]);
        let v = self.row_weights(weights.down, gradients.down);
        let [z, dz] = [fold * self.sharding.features; _].map(|cols| self.per_token(cols));
        let [h, dh] = [self.sharding.features; _].map(|cols| self.per_token(cols));
        // The reference has only what is cast from these two, so they need checks of their own.
        if self.layer.dtype.is_fp8() {
            self.results.push(self.own_features(Tensor::H, &h));
            self.results.extend(self.sharding.interleaved_activations(
                &Tensor::DZ[..fold],
                &dz,
                self.config.rank,
            ));
        }
        let activate = Some(Epilogue { activation, z: None, target: h.clone() });
        let gradient = Some(Epilogue { activation, z: Some(z.clone()), target: dz.clone() });
        MlpGemms {
            up: GemmOp { epilogue: activate, ..GemmOp::new(Layout::Nt, x, &w.values, &z) },
            down: GemmOp::new(Layout::Nt, &h, &v.values, y),
            down_dgrad: GemmOp { epilogue: gradient, ..GemmOp::new(Layout::Nn, dy, &v.values, &dh) },
            down_wgrad: GemmOp::new(Layout::Tn, dy, &h, &v.gradient),
            up_dgrad: GemmOp::new(Layout::Nn, &dz, &w.values, dx),
            up_wgrad: GemmOp::new(Layout::Tn, &dz, saved_x, &w.gradient),
        }
    }

    /// Where the backward pass finds X. Sequence parallelism keeps only a shard of it, and gathers it again.
    /// In fp8 it is the cast that makes the second copy.
    pub(super) fn saved_input(&mut self, x: &Slice) -> Slice {
        if self.is_sequence_parallel() && !self.layer.dtype.is_fp8() {
            self.per_token(self.layer.hidden)
        } else {
            x.clone()
        }
    }

    /// The weights of a column layer. The rows of several matrices are interleaved, so one GEMM applies them all.
    fn column_weights(&mut self, tensors: &[Tensor], gradients: &[Tensor]) -> Weights {
        let rows = tensors.len() * self.sharding.features;
        let values = self.matrix(rows, self.layer.hidden);
        let gradient = self.matrix(rows, self.layer.hidden);
        self.weights.extend(self.sharding.weight_rows(tensors, &values, self.config.rank));
        self.results.extend(self.sharding.weight_rows(gradients, &gradient, self.config.rank));
        self.reduce_across_replicas(gradients[0], &gradient);
        Weights { values, gradient }
    }

    fn row_weights(&mut self, tensor: Tensor, its_gradient: Tensor) -> Weights {
        let values = self.matrix(self.layer.hidden, self.sharding.features);
        let gradient = self.matrix(self.layer.hidden, self.sharding.features);
        self.weights.push(self.sharding.weight_columns(tensor, &values, self.config.rank));
        self.results.push(self.sharding.weight_columns(its_gradient, &gradient, self.config.rank));
        self.reduce_across_replicas(its_gradient, &gradient);
        Weights { values, gradient }
    }
}
