//! A layer in fp8, made from the same layer in its wide type.
//!
//! Each operand of a GEMM gets a maximum and a cast, just before it is first needed. Operands of the forward pass become
//! E4M3 and gradients E5M2. The tensor cores read fp8 only K-major, so the cast also writes the transpose.
//!
//! Where the ranks divide a tensor's tokens, they gather their maxima, cast their own tokens and gather those. The
//! transpose is then a pass of its own.

use std::{collections::HashMap, mem};

use itertools::{Itertools, chain};

use super::{
    Compute, GemmOp, Shard, Slice,
    graph::{Graph, Split, Stage, TensorCollective},
    sharding::Form,
};
use crate::{
    reference::{Cast, Fp8Pass, LONGEST_FAST_SUM, PerToken, Scaling},
    types::{Collective, Dtype, Layout, Phase},
};

impl Graph {
    pub(super) fn cast_operands(&mut self) {
        let stages = mem::take(&mut self.stages);
        let gemms = stages.iter().filter(|stage| matches!(stage.compute, Compute::Gemm(_))).count();
        // A linear layer's three GEMMs have three operands between them.
        let maxima = self.typed_matrix(gemms * self.config.ranks, 1, Dtype::Fp32);
        let mut caster = Caster { graph: self, phase: Phase::Forward, maxima, operands: HashMap::new() };
        caster.push("clear maxima", Fp8Pass::Clear(caster.maxima.clone()));
        for stage in stages {
            caster.add(stage);
        }
    }
}

/// Adds a layer's stages to its graph again, with the casts between them.
struct Caster<'a> {
    graph: &'a mut Graph,
    phase: Phase,
    /// For each operand, one row per rank.
    maxima: Slice,
    /// Those that have been cast, by their wide buffers.
    operands: HashMap<usize, Operand>,
}

struct Operand {
    name: String,
    cast: Cast<Slice>,
}

impl Caster<'_> {
    fn push(&mut self, name: &str, pass: Fp8Pass<Slice>) -> &mut Stage {
        self.graph.stages.push(Stage::new(name, self.phase, Compute::Fp8(pass)));
        self.graph.stages.last_mut().expect("the stage")
    }

    fn add(&mut self, mut stage: Stage) {
        self.phase = stage.phase;
        if let Compute::Gemm(gemm) = &mut stage.compute {
            // What is gathered comes last, so that the other casts hide the exchange of its maxima.
            for wide in [&gemm.a, &gemm.b] {
                let is_gathered = stage.before.as_ref().is_some_and(|gather| gather.data == *wide);
                if !is_gathered && !self.operands.contains_key(&wide.buffer) {
                    self.cast_whole(wide);
                }
            }
            for gather in chain(&mut stage.prefetch, &mut stage.before) {
                self.cast_own_tokens(gather);
            }
            *gemm = self.scaled(gemm);
        }
        self.graph.stages.push(stage);
    }

    /// A GEMM whose operands have been cast, on those casts.
    fn scaled(&mut self, gemm: &GemmOp) -> GemmOp {
        let [a_k_major, b_k_major] = gemm.layout.k_major();
        let scaling = Scaling {
            inverse_scales: [&gemm.a, &gemm.b]
                .map(|wide| self.operands[&wide.buffer].cast.inverse_scale.clone()),
            fast_accumulation: self.phase == Phase::Forward && gemm.shape().k <= LONGEST_FAST_SUM,
            maximum: None,
        };
        let a = self.k_major(&gemm.a, a_k_major);
        let b = self.k_major(&gemm.b, b_k_major);
        GemmOp { layout: Layout::Nt, a, b, scaling: Some(scaling), ..gemm.clone() }
    }

    /// The cast of `wide` if that is K-major, or else its transpose.
    fn k_major(&mut self, wide: &Slice, is_k_major: bool) -> Slice {
        let Operand { name, cast } = self.operands.get_mut(&wide.buffer).expect("it has been cast");
        if is_k_major {
            return cast.target.clone();
        }
        if let Some(transposed) = &cast.transposed {
            return transposed.clone();
        }
        let source = cast.target.clone();
        let target = self.graph.typed_matrix(source.cols.len(), source.rows.len(), source.dtype);
        cast.transposed = Some(target.clone());
        let name = format!("transpose {name}");
        self.push(&name, Fp8Pass::Transpose { source, target: target.clone() });
        target
    }

    /// Casts a buffer that the rank has all of, into both layouts.
    fn cast_whole(&mut self, wide: &Slice) {
        let Graph { weights, inputs, stored, results, .. } = &*self.graph;
        let shards =
            chain!(weights, inputs, stored, results).filter(|shard| shard.slice.buffer == wide.buffer);
        let shards = shards.unique_by(|shard| shard.tensor).cloned().collect_vec();
        let name = shards.iter().dedup_by(|a, b| a.slice == b.slice).map(|shard| shard.tensor).join("+");
        let maximum = self.next_maxima().rows(0..1);
        self.find_maximum(&name, wide, &maximum);
        let mut cast = self.new_cast(wide, maximum);
        cast.transposed = Some(self.graph.typed_matrix(wide.cols.len(), wide.rows.len(), cast.target.dtype));
        self.add_cast(Operand { name, cast }, shards);
    }

    /// Casts the rank's own tokens of a gathered buffer, and has `gather` move the cast instead.
    fn cast_own_tokens(&mut self, gather: &mut TensorCollective) {
        let wide = &gather.data;
        let name = gather.tensor.to_string();
        let cast = match self.operands.get(&wide.buffer) {
            // A tensor that is gathered again keeps its scale.
            Some(Operand { cast, .. }) => {
                let target = self.graph.typed_matrix(wide.rows.len(), wide.cols.len(), cast.target.dtype);
                Cast { target, transposed: None, ..cast.clone() }
            }
            None => {
                let maxima = self.next_maxima();
                let tensor = gather.tensor.in_form(Form::Maxima);
                let exchange = self.graph.collective(Collective::AllGather, tensor, &maxima, Split::Maxima);
                let own = maxima.block(self.graph.config.rank, self.graph.config.ranks);
                let finder = self.find_maximum(&name, wide, &own);
                finder.on_own_tokens = true;
                finder.shared = Some(TensorCollective { rounds: 1, ..exchange });
                self.graph.stored.push(Shard::at(tensor, &maxima, 0, 0));
                self.new_cast(wide, maxima)
            }
        };
        let whole = self.graph.sharding.token_rows(gather.tensor, wide, 0);
        gather.tensor.form = Form::Fp8;
        gather.data = cast.target.clone();
        self.add_cast(Operand { name, cast }, vec![whole]).on_own_tokens = true;
    }

    fn next_maxima(&self) -> Slice {
        let ranks = self.graph.config.ranks;
        self.maxima.rows(self.operands.len() * ranks..(self.operands.len() + 1) * ranks)
    }

    /// Has the stage that writes `wide` find its maximum, or else adds one that does. Returns that stage.
    fn find_maximum(&mut self, name: &str, wide: &Slice, maximum: &Slice) -> &mut Stage {
        for (index, stage) in self.graph.stages.iter_mut().enumerate() {
            if let Some(place) = place_for_maximum(&mut stage.compute, wide) {
                *place = Some(maximum.clone());
                return &mut self.graph.stages[index];
            }
        }
        self.push(&format!("max {name}"), Fp8Pass::Maximum { source: wide.clone(), maximum: maximum.clone() })
    }

    fn new_cast(&mut self, wide: &Slice, maxima: Slice) -> Cast<Slice> {
        let dtype = if self.phase == Phase::Forward { Dtype::Fp8 } else { Dtype::E5m2 };
        let target = self.graph.typed_matrix(wide.rows.len(), wide.cols.len(), dtype);
        let inverse_scale = self.graph.typed_matrix(1, 1, Dtype::Fp32);
        Cast { source: wide.clone(), maxima, inverse_scale, target, transposed: None }
    }

    /// Adds the stage of a cast, and lets formulas read what it makes of the wide buffer's `shards`.
    fn add_cast(&mut self, operand: Operand, shards: Vec<Shard>) -> &mut Stage {
        let Cast { source, inverse_scale, target, .. } = &operand.cast;
        for shard in shards {
            let slice = Slice { buffer: target.buffer, dtype: target.dtype, ..shard.slice };
            self.graph.stored.push(Shard::at(shard.tensor.in_form(Form::InverseScale), inverse_scale, 0, 0));
            self.graph.stored.push(Shard { tensor: shard.tensor.in_form(Form::Fp8), slice, ..shard });
        }
        // No formula starts from the seeds of an input that is cast, so the input itself is compared with them.
        let Graph { weights, inputs, results, .. } = &mut *self.graph;
        results
            .extend(chain(&*weights, &*inputs).filter(|input| input.slice.buffer == source.buffer).cloned());

        let name = format!("cast {}", operand.name);
        let pass = Fp8Pass::Cast(operand.cast.clone());
        self.operands.insert(source.buffer, operand);
        self.push(&name, pass)
    }
}

/// Where a kernel takes a maximum, if it writes `wide` and can find one while it does.
fn place_for_maximum<'a>(compute: &'a mut Compute, wide: &Slice) -> Option<&'a mut Option<Slice>> {
    match compute {
        Compute::Gemm(GemmOp { epilogue: Some(epilogue), scaling: Some(scaling), .. })
            if epilogue.target == *wide =>
        {
            Some(&mut scaling.maximum)
        }
        Compute::PerToken(PerToken::Norm(norm)) if norm.output == *wide => Some(&mut norm.maximum),
        Compute::PerToken(PerToken::NormGradient(norm)) if norm.d_input == *wide => Some(&mut norm.maximum),
        _ => None,
    }
}
