//! Attention on the CPU. As in FlashAttention, the scores exist only one tile at a time.
//!
//! A thread takes one tile of an output's rows after another, so no two threads write the same element. The backward
//! pass therefore computes each tile of scores twice: once for dQ, and once for dK and dV.

pub mod reference;
mod tile;

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering},
};

use anyhow::Result;
use itertools::izip;
use num_traits::Float;

use self::tile::{SIDE, Scores, Tile};
use super::{require_native, threads::Threads};
use crate::{
    device::{Attention, Raw},
    error::skip,
    types::{AttentionKernel, AttentionShape, Dtype},
};

/// Fails with a `Skip` unless the CPU can run this pass.
pub fn require(attention: &Attention) -> Result<()> {
    if !matches!(attention.kernel, AttentionKernel::Blocked | AttentionKernel::Best) {
        skip!("{} is a GPU kernel: the CPU has blocked and best", attention.kernel);
    }
    require_native(attention.dtype())?;
    attention.assert_consistent();
    Ok(())
}

pub fn run(pool: &Threads, attention: &Attention) {
    match attention.dtype() {
        Dtype::Fp64 => run_in::<f64>(pool, attention),
        _ => run_in::<f32>(pool, attention),
    }
}

fn run_in<T: Float + Sync + 'static>(pool: &Threads, attention: &Attention) {
    let shape = attention.shape;
    let pass = Pass {
        shape,
        scale: T::from(shape.scale()).unwrap_or_else(T::nan),
        q: attention.q.raw(),
        k: attention.k.raw(),
        v: attention.v.raw(),
        o: attention.o.raw(),
        log_sum_exp: attention.log_sum_exp.raw(),
    };
    let Some(gradients) = &attention.gradients else {
        return for_each_tile(pool, shape, shape.heads, |queries| pass.forward(&queries));
    };
    let [d_o, dq, dk, dv] = [&gradients.d_o, &gradients.dq, &gradients.dk, &gradients.dv].map(|of| of.raw());
    for_each_tile(pool, shape, shape.heads, |queries| pass.query_gradients(&queries, d_o, dq));
    for_each_tile(pool, shape, shape.kv_heads, |keys| pass.key_gradients(&keys, d_o, dk, dv));
}

/// Up to `SIDE` consecutive tokens of one head.
struct Tokens {
    sequence: usize,
    head: usize,
    /// Counted from the start of the sequence.
    positions: Range<usize>,
}

fn tiles(positions: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    positions.clone().step_by(SIDE).map(move |first| first..(first + SIDE).min(positions.end))
}

/// The mask makes the tiles unequal, so the threads take them from a counter.
fn for_each_tile(pool: &Threads, shape: AttentionShape, heads: usize, task: impl Fn(Tokens) + Sync) {
    let per_head = shape.seq_len.div_ceil(SIDE);
    let next = AtomicUsize::new(0);
    pool.each(|_| {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for index in taken.take_while(|&index| index < shape.sequences * heads * per_head) {
            let first = index % per_head * SIDE;
            let positions = first..(first + SIDE).min(shape.seq_len);
            task(Tokens { sequence: index / per_head / heads, head: index / per_head % heads, positions });
        }
    });
}

/// What both passes read or write. The views hold `T`, and outlive it.
struct Pass<T> {
    shape: AttentionShape,
    scale: T,
    q: Raw,
    k: Raw,
    v: Raw,
    o: Raw,
    log_sum_exp: Raw,
}

impl<T: Float + 'static> Pass<T> {
    fn tile(&self, tensor: Raw, tokens: &Tokens) -> Tile<T> {
        let AttentionShape { seq_len, head_dim, .. } = self.shape;
        let first = tokens.sequence * seq_len + tokens.positions.start;
        let cols = tokens.head * head_dim..(tokens.head + 1) * head_dim;
        // SAFETY: the view holds `T`, and a thread writes only the tokens that `for_each_tile` gave it.
        unsafe { Tile::new(tensor, first..first + tokens.positions.len(), cols) }
    }

    /// The queries' log-sum-exp, as one row.
    fn log_sum_exp(&self, queries: &Tokens) -> Tile<T> {
        let row = queries.sequence * self.shape.heads + queries.head;
        // SAFETY: as in `tile`.
        unsafe { Tile::new(self.log_sum_exp, row..row + 1, queries.positions.clone()) }
    }

    /// The tiles of keys that these queries see.
    fn keys_of(&self, queries: &Tokens) -> impl Iterator<Item = Tokens> {
        let sequence = queries.sequence;
        let head = queries.head / self.shape.group();
        tiles(0..queries.positions.end).map(move |positions| Tokens { sequence, head, positions })
    }

    /// Writes the scaled scores, with minus infinity where a key comes after its query.
    fn score(&self, queries: &Tokens, keys: &Tokens, scores: &mut Scores<T>) {
        scores.set_product(self.scale, &self.tile(self.q, queries), &self.tile(self.k, keys));
        for (row, position) in scores.rows_mut().zip(queries.positions.clone()) {
            let seen = (position + 1 - keys.positions.start).min(row.len());
            row[seen..].fill(T::neg_infinity());
        }
    }

    /// The online softmax: whenever a row's largest score grows, what it has summed so far is scaled down.
    fn forward(&self, queries: &Tokens) {
        let mut o = self.tile(self.o, queries).zeroed();
        let mut scores = Scores::new();
        let mut largest = [T::neg_infinity(); SIDE];
        let mut sums = [T::zero(); SIDE];
        for keys in self.keys_of(queries) {
            self.score(queries, &keys, &mut scores);
            for (index, (row, largest, sum)) in izip!(scores.rows_mut(), &mut largest, &mut sums).enumerate()
            {
                let grown = row.iter().fold(*largest, |most, &score| most.max(score));
                let shrink = (*largest - grown).exp();
                row.iter_mut().for_each(|score| *score = (*score - grown).exp());
                *sum = row.iter().fold(*sum * shrink, |sum, &weight| sum + weight);
                *largest = grown;
                o.row_mut(index).iter_mut().for_each(|value| *value = *value * shrink);
            }
            o.add_product(&scores, &self.tile(self.v, &keys));
        }
        for (index, log_sum_exp) in self.log_sum_exp(queries).row_mut(0).iter_mut().enumerate() {
            o.row_mut(index).iter_mut().for_each(|value| *value = *value / sums[index]);
            *log_sum_exp = largest[index] + sums[index].ln();
        }
    }

    /// Writes the probabilities P, and dS: the gradient of the unscaled scores.
    fn differentiate(
        &self,
        queries: &Tokens,
        keys: &Tokens,
        d_o: Raw,
        p: &mut Scores<T>,
        ds: &mut Scores<T>,
    ) {
        let d_o = self.tile(d_o, queries);
        let o = self.tile(self.o, queries);
        let log_sum_exp = self.log_sum_exp(queries);
        self.score(queries, keys, p);
        ds.set_product(T::one(), &d_o, &self.tile(self.v, keys));
        for (index, (p, ds, &log_sum_exp)) in
            izip!(p.rows_mut(), ds.rows_mut(), log_sum_exp.row(0)).enumerate()
        {
            let delta = d_o.row(index).iter().zip(o.row(index)).fold(T::zero(), |sum, (&a, &b)| sum + a * b);
            for (p, ds) in p.iter_mut().zip(ds) {
                *p = (*p - log_sum_exp).exp();
                *ds = *p * (*ds - delta) * self.scale;
            }
        }
    }

    fn query_gradients(&self, queries: &Tokens, d_o: Raw, dq: Raw) {
        let mut dq = self.tile(dq, queries).zeroed();
        let mut p = Scores::new();
        let mut ds = Scores::new();
        for keys in self.keys_of(queries) {
            self.differentiate(queries, &keys, d_o, &mut p, &mut ds);
            dq.add_product(&ds, &self.tile(self.k, &keys));
        }
    }

    fn key_gradients(&self, keys: &Tokens, d_o: Raw, dk: Raw, dv: Raw) {
        let mut dk = self.tile(dk, keys).zeroed();
        let mut dv = self.tile(dv, keys).zeroed();
        let mut p = Scores::new();
        let mut ds = Scores::new();
        let group = self.shape.group();
        for head in keys.head * group..(keys.head + 1) * group {
            for positions in tiles(keys.positions.start..self.shape.seq_len) {
                let queries = Tokens { sequence: keys.sequence, head, positions };
                self.differentiate(&queries, keys, d_o, &mut p, &mut ds);
                dv.add_transposed_product(&p, &self.tile(d_o, &queries));
                dk.add_transposed_product(&ds, &self.tile(self.q, &queries));
            }
        }
    }
}
