//! The column-parallel linear layer: Y = X Wᵀ, with the rows of W divided among the ranks.

use super::{Action, Layer, Operation, Phase, Piece, Schedule};
use crate::{
    math::{Formula, Random},
    terms::Layout,
};

pub fn schedule(layer: &Layer, seed: u64, rank: usize, ranks: usize) -> Schedule {
    let Layer { tokens, hidden, ffn, dtype, .. } = *layer;
    let width = ffn.div_ceil(ranks);
    // A shard's first feature, and how many of its features are not padding.
    let shard = |rank: usize| (rank * width, ffn.saturating_sub(rank * width).min(width));
    let (first, real) = shard(rank);

    let mut step = Schedule::default();
    let (x, dx) = (step.buffer(tokens, hidden), step.buffer(tokens, hidden));
    let (w, dw) = (step.buffer(width, hidden), step.buffer(width, hidden));
    // Y is gathered shard after shard, as a collective delivers it.
    let (y, dy) = (step.buffer(ranks * tokens, width), step.buffer(tokens, width));

    let data = [0, 1, 2].map(|stream| Random::new(seed, stream));
    step.inputs = vec![
        Piece { name: "X", slice: x.clone(), whole: data[0], origin: [0, 0] },
        Piece { name: "W", slice: w.rows(0..real), whole: data[1], origin: [first, 0] },
        Piece { name: "dY", slice: dy.cols(0..real), whole: data[2], origin: [0, first] },
    ];
    let [whole_x, whole_w, whole_dy] = data.map(|random| Formula::input(random, dtype));
    let whole_y = Formula::product(Layout::Nt, &whole_x, &whole_w, hidden);
    step.results = (0..ranks)
        .map(|owner| (y.block(owner, ranks), shard(owner)))
        .map(|(block, (first, real))| Piece {
            name: "Y",
            slice: block.cols(0..real),
            whole: whole_y.clone(),
            origin: [0, first],
        })
        .chain([
            Piece {
                name: "dX",
                slice: dx.clone(),
                whole: Formula::product(Layout::Nn, &whole_dy, &whole_w, ffn),
                origin: [0, 0],
            },
            Piece {
                name: "dW",
                slice: dw.rows(0..real),
                whole: Formula::product(Layout::Tn, &whole_dy, &whole_x, tokens),
                origin: [first, 0],
            },
        ])
        .collect();

    let actions = [
        (
            "Y",
            Phase::Forward,
            Action::Gemm { layout: Layout::Nt, a: x.clone(), b: w.clone(), c: y.block(rank, ranks) },
        ),
        ("all-gather Y", Phase::Forward, Action::AllGather(y)),
        ("dX", Phase::Backward, Action::Gemm { layout: Layout::Nn, a: dy.clone(), b: w, c: dx.clone() }),
        ("all-reduce dX", Phase::Backward, Action::AllReduce(dx)),
        ("dW", Phase::Backward, Action::Gemm { layout: Layout::Tn, a: dy, b: x, c: dw }),
    ];
    step.operations = (actions.into_iter())
        .filter(|(.., action)| ranks > 1 || !action.communicates())
        .map(|(name, phase, action)| Operation { name, phase, queue: 0, action })
        .collect();
    step
}
