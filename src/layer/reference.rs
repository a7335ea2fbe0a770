//! The unsharded mathematics of each layer. It knows nothing of buffers, padding or overlap.

use std::{collections::HashMap, ops::Range};

use super::{
    graph::Graph,
    sharding::{Form, MlpNames, Tensor},
};
use crate::{
    reference::{Formula, Node, Pointwise, Random, mix},
    types::{Activation, Dtype, Layer, LayerKind, Layout},
};

/// A formula for each tensor that a step reads or leaves behind.
pub struct Reference {
    layer: Layer,
    wide: Dtype,
    /// The features that a sum over the ranks runs over. They are the rank's own where peers are emulated, and where
    /// formulas read stored results.
    summed_features: Range<usize>,
    /// The row of the whole batch that is this replica's first.
    first_token: usize,
    weight_seed: u64,
    token_seed: u64,
    own_token_seed: u64,
    formulas: HashMap<Tensor, Formula>,
}

impl Reference {
    /// Different `generations` have the same weights and different tokens.
    pub fn of(graph: &Graph, seed: u64, generation: u64) -> Self {
        let mut reference = Self::empty(graph, seed, generation);
        match graph.layer.kind {
            LayerKind::Column => reference.column_layer(),
            LayerKind::Row => reference.row_layer(),
            LayerKind::Mlp => reference.mlp_layer(),
            LayerKind::Block => reference.block(graph),
        }
        reference
    }

    fn empty(graph: &Graph, seed: u64, generation: u64) -> Self {
        let Graph { layer, config, sharding, stored, .. } = graph;
        // Emulated peers keep their tokens in host memory, which is too slow to rewrite between steps. `emulation`
        // overwrites the device's buffers instead.
        let shared_generation = if config.emulated { 0 } else { generation };
        let sums_own_term = config.emulated || !stored.is_empty();
        Self {
            layer: *layer,
            wide: config.wide,
            summed_features: if sums_own_term { sharding.features_of(config.rank) } else { 0..layer.ffn },
            first_token: graph.first_token,
            weight_seed: seed,
            token_seed: mix(seed, shared_generation),
            own_token_seed: mix(seed, generation),
            formulas: HashMap::new(),
        }
    }

    /// Panics if the layer has no such tensor.
    pub fn formula(&self, tensor: Tensor) -> Formula {
        let values = &self.formulas[&tensor.in_form(Form::Values)];
        match tensor.form {
            Form::Values => values.clone(),
            // These are checked with the cast that makes them.
            Form::Fp8 | Form::InverseScale => Formula::stored(tensor, values.rms()),
            Form::Maxima => Formula::stored(tensor, 3.0 * values.rms()),
        }
    }

    /// A tensor as GEMMs read it. In fp8 that is its stored cast, so each GEMM is checked on the operands that it had.
    pub fn operand(&self, tensor: Tensor, values: &Formula) -> Formula {
        if !self.layer.dtype.is_fp8() {
            return values.clone();
        }
        Formula::dequantised(tensor.in_form(Form::Fp8), tensor.in_form(Form::InverseScale), values.rms())
    }

    /// Defines a tensor, and returns it as GEMMs read it.
    fn define_operand(&mut self, tensor: Tensor, formula: Formula) -> Formula {
        let values = self.define(tensor, formula);
        self.operand(tensor, &values)
    }

    /// The values of an input. A computed tensor has none.
    pub fn random(&self, tensor: Tensor) -> Option<Random> {
        if let Node::Input(random, _) = *self.formula(tensor).node() { Some(random) } else { None }
    }

    pub fn define(&mut self, tensor: Tensor, formula: Formula) -> Formula {
        self.formulas.insert(tensor, formula.clone());
        formula
    }

    /// Defines an input that changes with the generation.
    pub fn tokens(&mut self, tensor: Tensor) -> Formula {
        self.seeded_tokens(tensor, self.token_seed)
    }

    /// Defines an input that no peer is sent, and which therefore changes with the generation even in an emulation.
    pub fn own_tokens(&mut self, tensor: Tensor) -> Formula {
        self.seeded_tokens(tensor, self.own_token_seed)
    }

    fn seeded_tokens(&mut self, tensor: Tensor, seed: u64) -> Formula {
        let batch = Random::new(seed, self.formulas.len() as u64);
        self.define(tensor, Formula::input(batch.below(self.first_token), self.wide))
    }

    /// Values that all replicas know, and that change with the generation.
    pub fn roll_call(&self) -> Random {
        Random::new(self.own_token_seed, self.formulas.len() as u64)
    }

    /// Defines X and dY, and returns them as GEMMs read them.
    fn ends(&mut self) -> [Formula; 2] {
        [Tensor::X, Tensor::DY].map(|tensor| {
            let values = self.tokens(tensor);
            self.operand(tensor, &values)
        })
    }

    /// Defines weights, and returns them as GEMMs read them. A GEMM over `k` terms then gives values near 1, where
    /// activations bend.
    pub fn weights(&mut self, tensor: Tensor, k: usize) -> Formula {
        let values = self.parameters(tensor, 3.0 / (k as f64).sqrt());
        self.operand(tensor, &values)
    }

    /// Defines an input that never changes, uniform in ±`amplitude`.
    pub fn parameters(&mut self, tensor: Tensor, amplitude: f64) -> Formula {
        let random = Random { amplitude, ..Random::new(self.weight_seed, self.formulas.len() as u64) };
        self.define(tensor, Formula::input(random, self.wide))
    }

    fn column_layer(&mut self) {
        let Layer { tokens, hidden, .. } = self.layer;
        let [x, dy] = self.ends();
        let w = self.weights(Tensor::W, hidden);
        self.define(Tensor::Y, Formula::product(Layout::Nt, &x, &w, hidden));
        self.define(Tensor::DX, product_over(Layout::Nn, &dy, &w, &self.summed_features));
        self.define(Tensor::DW, Formula::product(Layout::Tn, &dy, &x, tokens));
    }

    fn row_layer(&mut self) {
        let Layer { tokens, hidden, ffn, .. } = self.layer;
        let [x, dy] = self.ends();
        let w = self.weights(Tensor::W, ffn);
        self.define(Tensor::Y, product_over(Layout::Nt, &x, &w, &self.summed_features));
        self.define(Tensor::DX, Formula::product(Layout::Nn, &dy, &w, hidden));
        self.define(Tensor::DW, Formula::product(Layout::Tn, &dy, &x, tokens));
    }

    fn mlp_layer(&mut self) {
        let [x, dy] = self.ends();
        let MlpSums { y, dx } = self.mlp(MlpNames::ALONE, &x, &x, &dy);
        self.define(Tensor::Y, y);
        self.define(Tensor::DX, dx);
    }

    /// Defines an MLP's weights and their gradients, which are computed from `saved_x`. All three are as GEMMs read them.
    pub fn mlp(
        &mut self,
        MlpNames { weights, gradients }: MlpNames,
        x: &Formula,
        saved_x: &Formula,
        dy: &Formula,
    ) -> MlpSums {
        let features = self.summed_features.clone();
        let Layer { tokens, hidden, ffn, activation, .. } = self.layer;
        let w = self.weights(weights.gate, hidden);
        let v = self.weights(weights.down, ffn);
        let z = Formula::product(Layout::Nt, x, &w, hidden);
        let dh = Formula::product(Layout::Nn, dy, &v, hidden);
        let (h, dz, dx_through_up) = match activation {
            Activation::Gelu => (
                Formula::pointwise(Pointwise::Gelu, &[&z]),
                Formula::pointwise(Pointwise::GeluGradient, &[&z, &dh]),
                None,
            ),
            Activation::Swiglu => {
                let u = self.weights(weights.up, hidden);
                let up = Formula::product(Layout::Nt, x, &u, hidden);
                let d_up =
                    self.define_operand(Tensor::DZ[1], Formula::pointwise(Pointwise::Swiglu, &[&z, &dh]));
                self.define(gradients.up, Formula::product(Layout::Tn, &d_up, saved_x, tokens));
                (
                    Formula::pointwise(Pointwise::Swiglu, &[&z, &up]),
                    Formula::pointwise(Pointwise::SwigluGradient, &[&z, &up, &dh]),
                    Some(product_over(Layout::Nn, &d_up, &u, &features)),
                )
            }
        };
        let h = self.define_operand(Tensor::H, h);
        let dz = self.define_operand(Tensor::DZ[0], dz);
        self.define(gradients.down, Formula::product(Layout::Tn, dy, &h, tokens));
        self.define(gradients.gate, Formula::product(Layout::Tn, &dz, saved_x, tokens));
        MlpSums {
            y: product_over(Layout::Nt, &h, &v, &features),
            dx: Formula::sum([product_over(Layout::Nn, &dz, &w, &features)].into_iter().chain(dx_through_up)),
        }
    }
}

/// An MLP's two results that are sums over its features.
pub struct MlpSums {
    pub y: Formula,
    pub dx: Formula,
}

/// A GEMM that sums only these `terms`.
pub fn product_over(layout: Layout, a: &Formula, b: &Formula, terms: &Range<usize>) -> Formula {
    let from_first = |operand: &Formula, k_major| {
        if k_major { operand.right_of(terms.start) } else { operand.below(terms.start) }
    };
    let [a_k_major, b_k_major] = layout.k_major();
    Formula::product(layout, &from_first(a, a_k_major), &from_first(b, b_k_major), terms.len())
}
