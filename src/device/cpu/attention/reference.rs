//! Attention in fp64, one whole row of scores at a time. It shares no code with the kernel that it checks.

use crate::{
    device::{
        Attention, Matrix, Raw,
        cpu::{
            memory::{row, row_mut},
            threads::Threads,
        },
    },
    types::Dtype,
};

/// One head of one sequence, with a row for each token.
type Head = Vec<Vec<f64>>;

/// An fp32 or fp64 matrix cut into equal blocks, which are read and written as fp64. It must not outlive its `Matrix`.
#[derive(Clone, Copy)]
struct Blocks {
    raw: Raw,
    wide: bool,
    height: usize,
    width: usize,
}

impl Blocks {
    fn new(matrix: &Matrix, height: usize, width: usize) -> Self {
        assert!(matches!(matrix.dtype(), Dtype::Fp32 | Dtype::Fp64));
        Self { raw: matrix.raw(), wide: matrix.dtype() == Dtype::Fp64, height, width }
    }

    fn load(self, down: usize, across: usize) -> Head {
        let cols = || across * self.width..(across + 1) * self.width;
        // SAFETY: `wide` is the view's type, and no thread writes what the pass reads.
        let load_row = |index| unsafe {
            if self.wide {
                row::<f64>(self.raw, index, cols()).to_vec()
            } else {
                row::<f32>(self.raw, index, cols()).iter().map(|&value| value.into()).collect()
            }
        };
        (down * self.height..(down + 1) * self.height).map(load_row).collect()
    }

    fn store(self, down: usize, across: usize, block: &[Vec<f64>]) {
        let cols = || across * self.width..(across + 1) * self.width;
        for (index, values) in (down * self.height..).zip(block) {
            // SAFETY: `wide` is the view's type, and each block has one thread.
            unsafe {
                if self.wide {
                    row_mut(self.raw, index, cols()).copy_from_slice(values);
                } else {
                    let narrow = row_mut::<f32>(self.raw, index, cols());
                    narrow.iter_mut().zip(values).for_each(|(to, &value)| *to = value as f32);
                }
            }
        }
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sums: &mut [f64], factor: f64, terms: &[f64]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

/// Runs `task(sequence, head)` for each head of each sequence.
fn for_each_head(pool: &Threads, sequences: usize, heads: usize, task: impl Fn(usize, usize) + Sync) {
    pool.each(|thread| {
        (thread..sequences * heads).step_by(pool.size()).for_each(|index| task(index / heads, index % heads));
    });
}

pub fn run(pool: &Threads, attention: &Attention) {
    let shape = attention.shape;
    let heads_of = |matrix: &Matrix| Blocks::new(matrix, shape.seq_len, shape.head_dim);
    let [all_q, all_k, all_v, all_o] = [&attention.q, &attention.k, &attention.v, &attention.o].map(heads_of);
    let all_log_sum_exp = Blocks::new(&attention.log_sum_exp, 1, shape.seq_len);
    let zeros = || vec![vec![0.0; shape.head_dim]; shape.seq_len];

    let Some(gradients) = &attention.gradients else {
        return for_each_head(pool, shape.sequences, shape.heads, |sequence, head| {
            let q = all_q.load(sequence, head);
            let [k, v] = [all_k, all_v].map(|all| all.load(sequence, head / shape.group()));
            let mut o = zeros();
            let mut log_sum_exp = vec![0.0; shape.seq_len];
            for i in 0..shape.seq_len {
                let scores: Vec<f64> = k[..=i].iter().map(|key| dot(&q[i], key) * shape.scale()).collect();
                let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
                log_sum_exp[i] =
                    largest + scores.iter().map(|score| (score - largest).exp()).sum::<f64>().ln();
                for (score, value) in scores.iter().zip(&v) {
                    add_scaled(&mut o[i], (score - log_sum_exp[i]).exp(), value);
                }
            }
            all_o.store(sequence, head, &o);
            all_log_sum_exp.store(sequence * shape.heads + head, 0, &[log_sum_exp]);
        });
    };
    let [all_d_o, all_dq, all_dk, all_dv] =
        [&gradients.d_o, &gradients.dq, &gradients.dk, &gradients.dv].map(heads_of);
    for_each_head(pool, shape.sequences, shape.kv_heads, |sequence, kv_head| {
        let [k, v] = [all_k, all_v].map(|all| all.load(sequence, kv_head));
        let mut dk = zeros();
        let mut dv = zeros();
        for head in kv_head * shape.group()..(kv_head + 1) * shape.group() {
            let [q, o, d_o] = [all_q, all_o, all_d_o].map(|all| all.load(sequence, head));
            let log_sum_exp = all_log_sum_exp.load(sequence * shape.heads + head, 0).concat();
            let mut dq = zeros();
            for i in 0..shape.seq_len {
                let delta = dot(&d_o[i], &o[i]);
                for j in 0..=i {
                    let p = (dot(&q[i], &k[j]) * shape.scale() - log_sum_exp[i]).exp();
                    let ds = p * (dot(&d_o[i], &v[j]) - delta) * shape.scale();
                    add_scaled(&mut dv[j], p, &d_o[i]);
                    add_scaled(&mut dk[j], ds, &q[i]);
                    add_scaled(&mut dq[i], ds, &k[j]);
                }
            }
            all_dq.store(sequence, head, &dq);
        }
        all_dk.store(sequence, kv_head, &dk);
        all_dv.store(sequence, kv_head, &dv);
    });
}
