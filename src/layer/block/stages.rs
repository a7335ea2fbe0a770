//! A block as the stages that one rank runs.
//!
//! In the backward pass, each GEMM for a dW stands where it can hide a collective.

use std::ops::Range;

use itertools::Itertools;

use super::tensors::{self, InputNames, NormNames};
use crate::{
    layer::{
        AttentionOp, AttentionOpGradients, Compute, GemmOp, Slice,
        graph::{Graph, Split, Stage, TensorCollective},
        sharding::{Shard, Tensor},
        stages::{MlpEnds, backward, forward},
    },
    reference::{NormBackward, NormForward, PerToken, Residual, Rope},
    types::{Block, Collective, HeadColumns, Layout, Norm, Phase},
};

/// One norm's buffers.
struct NormBuffers {
    names: NormNames,
    gain: Slice,
    bias: Option<Slice>,
    output: Slice,
    /// The same as `output`, without sequence parallelism and in fp8.
    saved: Slice,
    d_output: Slice,
    d_gain: Slice,
    d_bias: Option<Slice>,
}

impl NormBuffers {
    fn forward(&self, name: &'static str, input: &Slice, residual: Option<Residual<Slice>>) -> Stage {
        let norm = NormForward {
            input: input.clone(),
            residual,
            gain: self.gain.clone(),
            bias: self.bias.clone(),
            output: self.output.clone(),
            saved: (self.saved != self.output).then(|| self.saved.clone()),
            maximum: None,
        };
        on_own_tokens(name, Phase::Forward, PerToken::Norm(norm))
    }

    fn backward(&self, name: &'static str, input: &Slice, d_residual: &Slice, d_input: &Slice) -> Stage {
        let norm = NormBackward {
            input: input.clone(),
            gain: self.gain.clone(),
            d_output: self.d_output.clone(),
            d_residual: d_residual.clone(),
            d_input: d_input.clone(),
            d_gain: self.d_gain.clone(),
            d_bias: self.d_bias.clone(),
            accumulates: false,
            maximum: None,
        };
        on_own_tokens(name, Phase::Backward, PerToken::NormGradient(norm))
    }

    fn gradients(&self) -> impl Iterator<Item = Shard> {
        let bias = self.d_bias.iter().map(|d_bias| Shard::at(self.names.d_bias, d_bias, 0, 0));
        [Shard::at(self.names.d_gain, &self.d_gain, 0, 0)].into_iter().chain(bias)
    }
}

fn on_own_tokens(name: &'static str, phase: Phase, kernel: PerToken<Slice>) -> Stage {
    Stage { on_own_tokens: true, ..Stage::new(name, phase, Compute::PerToken(kernel)) }
}

/// Where one of Q, K and V lies.
struct Packed {
    names: InputNames,
    /// Its columns of the rank's QKV, which are also its rows of the weights.
    place: Range<usize>,
    /// The column of the whole tensor at which the rank's heads start.
    first: usize,
}

/// What lies between the QKV GEMM and the output projection.
struct AttentionCore {
    qkv: Slice,
    d_qkv: Slice,
    o: Slice,
    d_o: Slice,
    forward: Vec<Stage>,
    backward: Vec<Stage>,
}

impl Graph {
    pub(in crate::layer) fn block(&mut self) -> Vec<Stage> {
        let block = self.layer.block.expect("a block has heads");
        let hidden = self.layer.hidden;
        let ranks = self.config.ranks;
        let heads = block.columns_of(self.config.rank, ranks);
        let inputs = packed_inputs(&heads);
        let [x, a, r, m, y, dy, dr, dx] = [hidden; _].map(|cols| self.per_token(cols));
        let norm_gradients =
            self.typed_matrix(hidden.next_multiple_of(ranks), 4, self.layer.dtype.accumulator());
        let norm_1 = self.norm(block.norm, tensors::NORM_1, &norm_gradients.cols(0..2));
        let norm_2 = self.norm(block.norm, tensors::NORM_2, &norm_gradients.cols(2..4));
        let core = self.attention_core(block, &inputs);
        let ends =
            MlpEnds { x: &norm_2.output, saved_x: &norm_2.saved, y: &m, dy: &dy, dx: &norm_2.d_output };
        let mlp = self.mlp_gemms(tensors::MLP, ends);

        let [wo, dwo] = [heads.query.len(); _].map(|cols| self.matrix(hidden, cols));
        self.weights.push(Shard::at(tensors::WO, &wo, 0, heads.query.start));
        self.results.push(Shard::at(tensors::DWO, &dwo, 0, heads.query.start));
        let kv_sharers = block.kv_replicas(ranks);
        let wqkv = self.matrix(core.qkv.cols.len(), hidden);
        let kv_rows = (2 * heads.key_value.len()).next_multiple_of(kv_sharers);
        let padded_dwqkv = self.matrix(heads.query.len() + kv_rows, hidden);
        let dwqkv = padded_dwqkv.rows(wqkv.rows.clone());
        let rows_of =
            |tensor, all: &Slice, own: &Packed| Shard::at(tensor, &all.rows(own.place.clone()), own.first, 0);
        self.weights.extend(inputs.iter().map(|input| rows_of(input.names.weights, &wqkv, input)));
        let [dwq, dwk, dwv] = inputs.each_ref().map(|input| rows_of(input.names.d_weights, &dwqkv, input));
        self.results.push(dwq);
        let dwkv = padded_dwqkv.rows(heads.query.len()..padded_dwqkv.rows.end);
        self.reduce_across_replicas(tensors::QKV_GRADIENTS, &padded_dwqkv);
        self.reduce_across_replicas(tensors::DWO, &dwo);
        self.reduce_across_replicas(tensors::NORM_GRADIENTS, &norm_gradients);

        self.inputs.extend(self.own_tokens(Tensor::X, &x));
        for (tensor, data) in [(tensors::R, &r), (Tensor::Y, &y), (Tensor::DX, &dx)] {
            self.results.extend(self.own_tokens(tensor, data));
        }
        self.store(tensors::R, &r, 0);
        let all_norm_gradients = norm_1.gradients().chain(norm_2.gradients()).collect_vec();
        let norm_sharers = if self.is_sequence_parallel() { ranks } else { 1 };

        let mut stages = vec![
            norm_1.forward("norm 1", &x, None),
            Stage {
                before: self.gathered(norm_1.names.output, &norm_1.output),
                ..forward("QKV", GemmOp::new(Layout::Nt, &norm_1.output, &wqkv, &core.qkv))
            },
        ];
        stages.extend(core.forward);
        stages.extend([
            Stage {
                after: self.reduced(tensors::A, &a),
                ..forward("projection", GemmOp::new(Layout::Nt, &core.o, &wo, &a))
            },
            norm_2.forward("residual + norm 2", &x, Some(Residual { branch: a, sum: r.clone() })),
            Stage { before: self.gathered(norm_2.names.output, &norm_2.output), ..forward("MLP up", mlp.up) },
            Stage { after: self.reduced(tensors::M, &m), ..forward("MLP down", mlp.down) },
            on_own_tokens(
                "residual",
                Phase::Forward,
                PerToken::Add { input: r.clone(), residual: Residual { branch: m, sum: y } },
            ),
            Stage {
                before: self.replicated_input(Tensor::DY, &dy),
                prefetch: self.gathered(norm_2.names.saved, &norm_2.saved),
                ..backward("MLP down dgrad", mlp.down_dgrad)
            },
            Stage {
                after: self.reduced(norm_2.names.d_output, &norm_2.d_output),
                ..backward("MLP up dgrad", mlp.up_dgrad)
            },
            backward("MLP down wgrad", mlp.down_wgrad),
            norm_2.backward("norm 2 backward", &r, &dy, &dr),
            Stage { prefetch: self.gathered(tensors::DR, &dr), ..backward("MLP up wgrad", mlp.up_wgrad) },
            Stage {
                prefetch: self.gathered(norm_1.names.saved, &norm_1.saved),
                ..backward("projection dgrad", GemmOp::new(Layout::Nn, &dr, &wo, &core.d_o))
            },
        ]);
        stages.extend(core.backward);
        stages.extend([
            Stage {
                after: self.reduced(norm_1.names.d_output, &norm_1.d_output),
                is_urgent: true,
                ..backward("QKV dgrad", GemmOp::new(Layout::Nn, &core.d_qkv, &wqkv, &norm_1.d_output))
            },
            Stage {
                shared: self.summed_gradients(tensors::KV_GRADIENTS, &dwkv, vec![dwk, dwv], kv_sharers),
                ..backward("QKV wgrad", GemmOp::new(Layout::Tn, &core.d_qkv, &norm_1.saved, &dwqkv))
            },
            backward("projection wgrad", GemmOp::new(Layout::Tn, &dr, &core.o, &dwo)),
            Stage {
                shared: self.summed_gradients(
                    tensors::NORM_GRADIENTS,
                    &norm_gradients,
                    all_norm_gradients,
                    norm_sharers,
                ),
                ..norm_1.backward("norm 1 backward", &x, &dr, &dx)
            },
        ]);
        stages
    }

    /// `gradients` has a column for the gain and one for the bias.
    fn norm(&mut self, norm: Norm, names: NormNames, gradients: &Slice) -> NormBuffers {
        let hidden = self.layer.hidden;
        let mut parameter = |tensor| {
            let row = self.matrix(1, hidden);
            self.weights.push(Shard::at(tensor, &row, 0, 0));
            row
        };
        let gain = parameter(names.gain);
        let bias = (norm == Norm::Layer).then(|| parameter(names.bias));
        let column = |index: usize| gradients.rows(0..hidden).cols(index..index + 1);
        let d_bias = bias.as_ref().map(|_| column(1));
        let [output, d_output] = [hidden; _].map(|cols| self.per_token(cols));
        let saved = self.saved_input(&output);
        NormBuffers { names, gain, bias, output, saved, d_output, d_gain: column(0), d_bias }
    }

    fn attention_core(&mut self, block: Block, inputs: &[Packed; 3]) -> AttentionCore {
        let [query, key, value] = inputs;
        let shape = block.attention(self.layer.tokens, self.config.ranks);
        let [qkv, d_qkv] = [value.place.end; _].map(|cols| self.per_token(cols));
        let [o, d_o] = [query.place.len(); _].map(|cols| self.per_token(cols));
        let statistic = self.layer.dtype.accumulator();
        let log_sum_exp = self.typed_matrix(shape.sequences * shape.heads, shape.seq_len, statistic);
        let real = |all: &Slice| all.rows(0..shape.tokens());
        let part = |all: &Slice, input: &Packed| real(all).cols(input.place.clone());
        for input in inputs {
            self.store_result(input.names.values, &part(&qkv, input), input.first);
            self.store(input.names.gradient, &part(&d_qkv, input), input.first);
        }
        self.store(tensors::O, &o, query.first);
        self.store_result(tensors::DO, &d_o, query.first);

        let mut forward = Vec::new();
        let mut backward = Vec::new();
        let [mut qk, mut d_qk] = [&qkv, &d_qkv].map(|all| real(all).cols(0..key.place.end));
        if block.rope {
            let [rotated, d_rotated] = [key.place.end; _].map(|cols| self.matrix(shape.tokens(), cols));
            for (input, names) in [(query, tensors::ROTATED_Q), (key, tensors::ROTATED_K)] {
                self.store_result(names.values, &part(&rotated, input), input.first);
                self.store(names.gradient, &part(&d_rotated, input), input.first);
                self.results.push(Shard::at(input.names.gradient, &part(&d_qkv, input), 0, input.first));
            }
            let rotate = |inverse, input, output| {
                let rope = Rope { seq_len: block.seq_len, head_dim: block.head_dim, inverse };
                Compute::PerToken(PerToken::Rope { rope, input, output })
            };
            forward.push(Stage::new("RoPE", Phase::Forward, rotate(false, qk, rotated.clone())));
            backward.push(Stage::new(
                "RoPE backward",
                Phase::Backward,
                rotate(true, d_rotated.clone(), d_qk),
            ));
            qk = rotated;
            d_qk = d_rotated;
        }
        let pass = |gradients| {
            Compute::Attention(Box::new(AttentionOp {
                shape,
                q: part(&qk, query),
                k: part(&qk, key),
                v: part(&qkv, value),
                o: real(&o),
                log_sum_exp: log_sum_exp.clone(),
                gradients,
                share_for_casts: 0.0,
            }))
        };
        let gradients = AttentionOpGradients {
            d_o: real(&d_o),
            dq: part(&d_qk, query),
            dk: part(&d_qk, key),
            dv: part(&d_qkv, value),
        };
        forward.push(Stage::new("attention", Phase::Forward, pass(None)));
        backward.insert(0, Stage::new("attention backward", Phase::Backward, pass(Some(gradients))));
        AttentionCore { qkv, d_qkv, o, d_o, forward, backward }
    }

    /// Lets formulas read back a tensor that has a row per token, and of which `data` starts at `first_col`.
    fn store(&mut self, tensor: Tensor, data: &Slice, first_col: usize) {
        self.stored.push(Shard { first_col, ..self.sharding.token_rows(tensor, data, 0) });
    }

    /// Stores a tensor, and checks all its tokens.
    fn store_result(&mut self, tensor: Tensor, data: &Slice, first_col: usize) {
        self.store(tensor, data, first_col);
        self.results.extend(self.stored.last().cloned());
    }

    /// Declares a result of which the rank computes its own tokens and needs all. Returns its all-gather, if any.
    fn gathered(&mut self, tensor: Tensor, data: &Slice) -> Option<TensorCollective> {
        self.store(tensor, data, 0);
        self.results.extend(self.own_tokens(tensor, data));
        self.is_sequence_parallel()
            .then(|| self.collective(Collective::AllGather, tensor, data, Split::Tokens))
    }

    /// Declares a sum over the ranks that later stages read. Returns its reduction, if any.
    fn reduced(&mut self, tensor: Tensor, data: &Slice) -> Option<TensorCollective> {
        self.store(tensor, data, 0);
        self.reduced_result(tensor, data)
    }
}

/// Q, K and V side by side, so that one GEMM makes them.
fn packed_inputs(HeadColumns { query, key_value }: &HeadColumns) -> [Packed; 3] {
    let mut end = 0;
    [(tensors::Q, query), (tensors::K, key_value), (tensors::V, key_value)].map(|(names, columns)| {
        end += columns.len();
        Packed { names, place: end - columns.len()..end, first: columns.start }
    })
}
