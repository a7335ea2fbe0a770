//! Every kernel against the reference, and the check against kernels that are wrong on purpose.

mod far_scores;

use std::env;

use clap::ValueEnum;
use itertools::{Itertools, iproduct};

use super::{
    check::{Reference, check},
    problem::{AttentionProblem, InputSet},
};
use crate::{
    bench::harness::{Injector, Operands, check_outputs},
    device::{
        Attention, AttentionGradients, Device, Matrix, Queue, Work,
        testing::{cpu, on_each_device, values},
    },
    error::Skip,
    reference::{Pointwise, Random},
    types::{AttentionKernel, AttentionShape, DeviceKind, Dtype},
};

on_each_device!(attention_is_right_on_random_shapes, the_gradients_are_the_derivatives_of_the_reference);

fn fill(device: &dyn Device, problem: AttentionProblem, set: &InputSet) {
    problem.fill(&Operands::new(device, 7, Injector::default()), set).unwrap();
}

/// The backward pass on the benchmark's data, before anything has run.
fn on_seeded_data(device: &dyn Device, problem: AttentionProblem) -> Attention {
    let set = problem.new_set(device).unwrap();
    fill(device, problem, &set);
    problem.on_set(device, AttentionKernel::Best, &set).unwrap()
}

/// As in a transformer block, Q, K and V are columns of one matrix, and so are their gradients. No two pitches are
/// equal, and what lies between the rows is NaN.
fn packed(device: &dyn Device, problem: AttentionProblem) -> Attention {
    let AttentionProblem { dtype, shape } = problem;
    let k = shape.query_width()..shape.query_width() + shape.kv_width();
    let v = k.end..k.end + shape.kv_width();
    let padded = |cols: usize, padding: usize| {
        let matrix = Matrix::new(device, [shape.tokens(), cols + padding], dtype).unwrap();
        device.run(&Work::Poison(matrix.clone())).unwrap();
        matrix.part(0..shape.tokens(), 0..cols)
    };
    let split =
        |whole: Matrix| [0..k.start, k.clone(), v.clone()].map(|cols| whole.part(0..shape.tokens(), cols));
    let [dq, dk, dv] = split(padded(v.end, 8));
    let d_o = padded(shape.query_width(), 24);
    let o = padded(shape.query_width(), 40);
    let [q, k, v] = split(padded(v.end, 0));
    let set = InputSet { q, k, v, d_o: d_o.clone() };
    fill(device, problem, &set);
    let gradients = Some(AttentionGradients { d_o, dq, dk, dv });
    Attention { o, gradients, ..problem.on_set(device, AttentionKernel::Best, &set).unwrap() }
}

/// Most lengths are at or beside a multiple of a tile's side.
fn random_problem(device: DeviceKind, case: usize) -> AttentionProblem {
    let draws = Random::new(17, case as u64).row(0);
    let below = |draw: usize, count: usize| (draws(draw).abs() * count as f64) as usize % count;
    let on_gpu = device == DeviceKind::Cuda;
    let longest = if on_gpu { 1280 } else { 256 };
    let seq_len = match case % 5 {
        0 => 1 + below(0, longest),
        1 if case == 1 => 1,
        1 => 1 + below(0, 20),
        _ => 64 * (1 + below(0, longest / 64)) + below(1, 3) - 1,
    };
    let kv_heads = 1 + below(2, if on_gpu { 4 } else { 2 });
    let heads = kv_heads * (1 + below(3, if on_gpu { 8 } else { 2 }));
    let sequences = 1 + below(4, if on_gpu { 4 } else { 2 });
    let head_dim = if on_gpu { AttentionShape::HEAD_DIMS[case % 2] } else { 1 + below(5, 6) };
    let dtype = match (on_gpu, case / 2 % 2) {
        (true, _) if case % 23 == 22 => [Dtype::Fp32, Dtype::Fp64][case / 23 % 2],
        (true, which) => [Dtype::Bf16, Dtype::Fp16][which],
        (false, which) => [Dtype::Fp32, Dtype::Fp64][which],
    };
    AttentionProblem { dtype, shape: AttentionShape { sequences, seq_len, heads, kv_heads, head_dim } }
}

/// `TPBENCH_TEST_SHAPES` shortens the sweep, for slow tools such as compute-sanitizer.
fn attention_is_right_on_random_shapes(device: &dyn Device) {
    let kind = device.info().kind;
    let default = if kind == DeviceKind::Cuda { 160 } else { 12 };
    let count = env::var("TPBENCH_TEST_SHAPES").map_or(default, |count| count.parse().unwrap());
    let rungs = AttentionKernel::value_variants().iter().filter(|&&kernel| kernel != AttentionKernel::Best);
    for case in 0..count {
        let problem = random_problem(kind, case);
        let operands = if case % 3 == 0 { on_seeded_data(device, problem) } else { packed(device, problem) };
        let ran =
            rungs.clone().filter(|&&kernel| assert_right(device, &Attention { kernel, ..operands.clone() }));
        let on_tensor_cores = problem.dtype.bytes() == 2;
        assert!(ran.count() > usize::from(on_tensor_cores), "too few kernels ran {problem:?}");
    }
}

/// Runs and checks both passes. Returns whether the device has the kernel.
fn assert_right(device: &dyn Device, attention: &Attention) -> bool {
    let forward = match device.prepare(&Work::Attention(attention.forward())) {
        Err(error) if error.is::<Skip>() => return false,
        prepared => prepared.unwrap(),
    };
    let backward = device.prepare(&Work::Attention(attention.clone())).unwrap();
    let both = device.batch(vec![forward, backward]).unwrap();
    let AttentionGradients { dq, dk, dv, .. } = attention.gradients.as_ref().unwrap();
    // Twice, since a launch must not depend on what the last one left in its scratch.
    for _ in 0..2 {
        for output in [&attention.o, &attention.log_sum_exp, dq, dk, dv] {
            device.run(&Work::Poison(output.clone())).unwrap();
        }
        both.run(Queue::MAIN).unwrap();
    }
    let checked = check(device, attention).unwrap();
    let name = format!("{} {} {:?}", attention.kernel, attention.dtype(), attention.shape);
    assert!(checked.passed(), "{name}: {}", checked.reason());
    true
}

fn dot(device: &dyn Device, a: &Matrix, b: &Matrix) -> f64 {
    values(device, a).concat().iter().zip(values(device, b).concat()).map(|(a, b)| a * b).sum()
}

/// Central differences of dO · O, along a random direction in each of Q, K and V.
fn the_gradients_are_the_derivatives_of_the_reference(device: &dyn Device) {
    const STEP: f64 = 1e-5;
    let shape = AttentionShape { sequences: 2, seq_len: 70, heads: 4, kv_heads: 2, head_dim: 5 };
    let attention = on_seeded_data(device, AttentionProblem { dtype: Dtype::Fp64, shape });
    let AttentionGradients { d_o, dq, dk, dv } = attention.gradients.as_ref().unwrap();
    device.run(&Work::AttentionReference(attention.forward())).unwrap();
    device.run(&Work::AttentionReference(attention.clone())).unwrap();
    for (input, gradient) in [(&attention.q, dq), (&attention.k, dk), (&attention.v, dv)] {
        let direction = Matrix::new(device, [input.rows(), input.cols()], Dtype::Fp64).unwrap();
        device.run(&Work::fill(&direction, Random::new(3, 0), [0, 0])).unwrap();
        let loss_after = |step: f64| {
            let arguments = vec![input.clone(), direction.clone()];
            device
                .run(&Work::Pointwise {
                    function: Pointwise::AddScaled(step),
                    arguments,
                    target: input.clone(),
                })
                .unwrap();
            device.run(&Work::AttentionReference(attention.forward())).unwrap();
            dot(device, d_o, &attention.o)
        };
        let slope = (loss_after(STEP) - loss_after(-2.0 * STEP)) / (2.0 * STEP);
        loss_after(STEP);
        let expected = dot(device, gradient, &direction);
        assert!(expected.abs() > 0.1 && (slope - expected).abs() < 1e-6, "{slope} against {expected}");
    }
}

/// A mistake that a kernel could make. All but the last are confined to late queries of the last head.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mistake {
    DroppedTile,
    HiddenDiagonal,
    VisibleNextKey,
    /// Query head h uses KV head h % kv_heads.
    WrongGroup,
}

/// Both passes of one sequence as a kernel with a `mistake` would compute them, written to the outputs of `attention`.
fn imitate(device: &dyn Device, attention: &Attention, mistake: Option<Mistake>) {
    let AttentionShape { seq_len, heads, kv_heads, head_dim, .. } = attention.shape;
    let gradients = attention.gradients.as_ref().unwrap();
    let [q, k, v, d_o] =
        [&attention.q, &attention.k, &attention.v, &gradients.d_o].map(|of| values(device, of));
    let [mut o, mut dq, mut dk, mut dv] =
        [&q, &q, &k, &v].map(|like| vec![vec![0.0; like[0].len()]; seq_len]);
    let mut log_sum_exp = vec![vec![0.0; seq_len]; heads];
    let scale = attention.shape.scale();
    for (head, i) in iproduct!(0..heads, 0..seq_len) {
        let is_late = head == heads - 1 && i + 32 >= seq_len;
        let sees = |&j: &usize| match mistake {
            Some(Mistake::DroppedTile) if is_late => j <= i && !(32..64).contains(&j),
            Some(Mistake::HiddenDiagonal) if is_late => j < i,
            Some(Mistake::VisibleNextKey) if is_late => j <= i + 1,
            _ => j <= i,
        };
        let kv_head =
            if mistake == Some(Mistake::WrongGroup) { head % kv_heads } else { head * kv_heads / heads };
        let cols = || (head * head_dim..).zip(kv_head * head_dim..).take(head_dim);
        let dot =
            |of_query: &[f64], of_key: &[f64]| cols().map(|(a, b)| of_query[a] * of_key[b]).sum::<f64>();
        let keys = (0..seq_len).filter(sees).collect_vec();
        let weights = keys.iter().map(|&j| (scale * dot(&q[i], &k[j])).exp()).collect_vec();
        let total: f64 = weights.iter().sum();
        let delta: f64 =
            keys.iter().zip(&weights).map(|(&j, weight)| weight / total * dot(&d_o[i], &v[j])).sum();
        log_sum_exp[head][i] = total.ln();
        for (&j, weight) in keys.iter().zip(weights) {
            let p = weight / total;
            let ds = scale * p * (dot(&d_o[i], &v[j]) - delta);
            for (a, b) in cols() {
                o[i][a] += p * v[j][b];
                dq[i][a] += ds * k[j][b];
                dk[j][b] += ds * q[i][a];
                dv[j][b] += p * d_o[i][a];
            }
        }
    }
    let AttentionGradients { dq: to_dq, dk: to_dk, dv: to_dv, .. } = gradients;
    for (target, rows) in
        [(&attention.o, o), (&attention.log_sum_exp, log_sum_exp), (to_dq, dq), (to_dk, dk), (to_dv, dv)]
    {
        device.upload(target, bytemuck::cast_slice(&rows.concat())).unwrap();
    }
}

/// Each of O, dQ, dK and dV shows each mistake by itself, at several times the limit of bf16, which is the loosest.
#[test]
fn the_check_fails_on_a_dropped_tile_a_shifted_mask_and_a_wrong_kv_group() {
    const LIMIT_OF_BF16: f64 = 0.016;
    let device = &*cpu();
    let shape = AttentionShape { sequences: 1, seq_len: 160, heads: 4, kv_heads: 2, head_dim: 32 };
    let attention = on_seeded_data(device, AttentionProblem { dtype: Dtype::Fp64, shape });
    let gradients = attention.gradients.as_ref().unwrap();
    imitate(device, &attention, None);
    assert!(check(device, &attention).unwrap().passed());

    let reference = Reference::compute(device, &attention).unwrap();
    let mut outputs = reference.gradients(device, &attention.o, &gradients.d_o).unwrap().outputs(gradients);
    outputs.push(reference.outputs(&attention).remove(0));
    let alone = outputs.into_iter().map(|output| vec![output]).collect_vec();
    for mistake in
        [Mistake::DroppedTile, Mistake::HiddenDiagonal, Mistake::VisibleNextKey, Mistake::WrongGroup]
    {
        imitate(device, &attention, Some(mistake));
        for checked in check_outputs(device, &alone).unwrap() {
            assert!(
                !checked.passed() && checked.error > Some(3.0 * LIMIT_OF_BF16),
                "{mistake:?}: {checked:?}"
            );
        }
    }
}
