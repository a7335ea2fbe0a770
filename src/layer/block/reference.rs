//! A block's mathematics, stage by stage.
//!
//! Every weight gradient depends on the whole step for all tokens, so no sample of it can be computed cheaply from the
//! seeds. Each formula therefore starts from the stored results of the stages before it, which have their own checks.
//! Attention has its own check too. The formula of a sum over the ranks is this rank's term.

use std::ops::Range;

use itertools::Itertools;

use super::tensors::{self, NormNames};
use crate::{
    layer::{
        graph::Graph,
        reference::{Reference, product_over},
        sharding::Tensor,
    },
    reference::{Formula, NORM_EPSILON, Pointwise, Rope},
    types::{Block, HeadColumns, Layer, Layout, Norm},
};

/// Gains are uniform in ±1 like any input, and biases are smaller.
const BIAS_AMPLITUDE: f64 = 0.1;

impl Reference {
    pub(in crate::layer) fn block(&mut self, graph: &Graph) {
        let Layer { tokens, hidden, block, .. } = graph.layer;
        let block = block.expect("a block has heads");
        let heads = block.columns_of(graph.config.rank, graph.config.ranks);
        let x = self.own_tokens(Tensor::X);
        let dy = self.tokens(Tensor::DY);

        let norm_1 = self.norm(block.norm, tensors::NORM_1, &x, hidden);
        let o = self.operand(tensors::O, &Formula::stored(tensors::O, attended_rms(block)));
        let wo = self.weights(tensors::WO, block.heads * block.head_dim);
        let a = self.checked(tensors::A, product_over(Layout::Nt, &o, &wo, &heads.query));
        let r = self.checked(tensors::R, Formula::sum([x, a]));
        let norm_2 = self.norm(block.norm, tensors::NORM_2, &r, hidden);
        let mlp = self.mlp(tensors::MLP, &norm_2.output, &norm_2.saved, &self.operand(Tensor::DY, &dy));
        let m = self.checked(tensors::M, mlp.y);
        self.define(Tensor::Y, Formula::sum([r, m]));

        let own_tokens = own_tokens(graph);
        let through_mlp = self.norm_backward(&norm_2, mlp.dx, &own_tokens);
        let dr = self.checked(tensors::DR, Formula::sum([dy, through_mlp]));
        let dr_operand = self.operand(tensors::DR, &dr);
        self.define(tensors::DO, Formula::product(Layout::Nn, &dr_operand, &wo, hidden));
        self.define(tensors::DWO, Formula::product(Layout::Tn, &dr_operand, &o, tokens));
        let dn1 = self.attention_inputs(&graph.layer, block, &heads, &norm_1);
        let through_attention = self.norm_backward(&norm_1, dn1, &own_tokens);
        self.define(Tensor::DX, Formula::sum([dr, through_attention]));
    }

    /// Defines a tensor, and returns it as the step stores it.
    fn checked(&mut self, tensor: Tensor, formula: Formula) -> Formula {
        Formula::stored(tensor, self.define(tensor, formula).rms())
    }

    /// Defines Q, K and V with their weights and gradients, and returns this rank's term of dN1.
    fn attention_inputs(
        &mut self,
        layer: &Layer,
        block: Block,
        heads: &HeadColumns,
        norm: &Normalised,
    ) -> Formula {
        let rope = Rope { seq_len: block.seq_len, head_dim: block.head_dim, inverse: false };
        let inputs = [
            (tensors::Q, &heads.query, Some(tensors::ROTATED_Q)),
            (tensors::K, &heads.key_value, Some(tensors::ROTATED_K)),
            (tensors::V, &heads.key_value, None),
        ];
        Formula::sum(inputs.map(|(names, columns, rotated)| {
            let weights = self.weights(names.weights, layer.hidden);
            let values = self
                .checked(names.values, Formula::product(Layout::Nt, &norm.output, &weights, layer.hidden));
            let from_attention = |tensor: Tensor| Formula::stored(tensor, attended_rms(block));
            if let Some(rotated) = rotated.filter(|_| block.rope) {
                self.define(rotated.values, values.rotated(rope));
                self.define(
                    names.gradient,
                    from_attention(rotated.gradient).rotated(Rope { inverse: true, ..rope }),
                );
            }
            let gradient = self.operand(names.gradient, &from_attention(names.gradient));
            self.define(names.d_weights, Formula::product(Layout::Tn, &gradient, &norm.saved, layer.tokens));
            product_over(Layout::Nn, &gradient, &weights, columns)
        }))
    }

    fn norm(&mut self, norm: Norm, names: NormNames, input: &Formula, hidden: usize) -> Normalised {
        let rows = Rows { norm, hidden };
        let centred = rows.centred(input);
        let variance =
            Formula::pointwise(Pointwise::Offset(NORM_EPSILON), &[&rows.mean(&centred.times(&centred))]);
        let scale = Formula::pointwise(Pointwise::InverseRoot, &[&variance]);
        let unit = centred.times(&scale);
        let gain = in_every_row(&self.parameters(names.gain, 1.0));
        let bias = (norm == Norm::Layer).then(|| in_every_row(&self.parameters(names.bias, BIAS_AMPLITUDE)));
        let output = self.checked(names.output, Formula::sum([unit.times(&gain)].into_iter().chain(bias)));
        let saved = self.checked(names.saved, output.clone());
        let output = self.operand(names.output, &output);
        let saved = self.operand(names.saved, &saved);
        Normalised { names, rows, scale, unit, gain, output, saved }
    }

    /// Defines the gradients of a norm's output and parameters, and returns that of its input.
    fn norm_backward(
        &mut self,
        norm: &Normalised,
        d_output: Formula,
        own_tokens: &[Range<usize>],
    ) -> Formula {
        let Normalised { names, rows, scale, unit, gain, .. } = norm;
        let d_output = self.checked(names.d_output, d_output);
        let over_own_tokens = |terms: &Formula| {
            let of_run = |tokens| product_over(Layout::Tn, terms, &Formula::constant(1.0), tokens);
            Formula::sum(own_tokens.iter().map(of_run))
        };
        self.define(names.d_gain, over_own_tokens(&d_output.times(unit)));
        self.define(names.d_bias, over_own_tokens(&d_output));
        let d_unit = d_output.times(gain);
        rows.centred(&d_unit).minus(&unit.times(&rows.mean(&d_unit.times(unit)))).times(scale)
    }
}

/// What a norm's backward pass needs of its forward pass.
struct Normalised {
    names: NormNames,
    rows: Rows,
    /// One over each row's root mean square, in every column.
    scale: Formula,
    /// The input, centred and scaled.
    unit: Formula,
    gain: Formula,
    /// As GEMMs read it, like `saved`.
    output: Formula,
    saved: Formula,
}

/// The rows that a norm works on.
struct Rows {
    norm: Norm,
    hidden: usize,
}

impl Rows {
    /// Each row's mean, in every column.
    fn mean(&self, matrix: &Formula) -> Formula {
        let sums = Formula::product(Layout::Nt, matrix, &Formula::constant(1.0), self.hidden);
        Formula::product(Layout::Nt, &sums, &Formula::constant(1.0 / self.hidden as f64), 1)
    }

    /// LayerNorm subtracts each row's mean, and RMSNorm does not.
    fn centred(&self, matrix: &Formula) -> Formula {
        if self.norm == Norm::Layer { matrix.minus(&self.mean(matrix)) } else { matrix.clone() }
    }
}

fn in_every_row(row: &Formula) -> Formula {
    Formula::product(Layout::Nn, &Formula::constant(1.0), row, 1)
}

/// The typical size of attention's results. Token i averages i values of size 1.
fn attended_rms(block: Block) -> f64 {
    let length = block.seq_len as f64;
    ((1.0 + length.ln()) / length).sqrt()
}

/// The runs of tokens that the rank normalises.
fn own_tokens(graph: &Graph) -> Vec<Range<usize>> {
    let of_x = graph.inputs.iter().filter(|input| input.tensor == Tensor::X);
    of_x.map(|own| own.first_row..own.first_row + own.slice.rows.len()).collect_vec()
}
