//! The layer's passes over whole rows: activations, their gradients, sums and copies.

use num_traits::Float;

use super::{
    memory::{row, row_mut},
    threads::Threads,
};
use crate::{
    device::{Matrix, Raw},
    reference::Epilogue,
    types::{Activation, Dtype},
};

/// GELU's tanh form is x sigmoid(LINEAR x + CUBIC x³).
const LINEAR: f64 = 1.595_769_121_605_730_8;
const CUBIC: f64 = 0.044_715 * LINEAR;

/// Calls `task` on each row of `target`, with that row of each source.
fn for_each_row<T>(
    pool: &Threads,
    target: &Matrix,
    sources: &[&Matrix],
    task: impl Fn(&mut [T], &[&[T]]) + Sync,
) {
    assert!(sources.iter().chain([&target]).all(|matrix| matrix.dtype().bytes() == size_of::<T>()));
    let (target, sources): (Raw, Vec<Raw>) =
        (target.raw(), sources.iter().map(|source| source.raw()).collect());
    pool.each(|thread| {
        let mut rows: Vec<&[T]> = Vec::new();
        for index in super::threads::share(target.rows, 1, thread, pool.size()) {
            rows.clear();
            // SAFETY: the matrices hold `T`, the sources lie apart from the target, and each row has one thread.
            unsafe {
                rows.extend(sources.iter().map(|&source| row(source, index, 0..source.cols)));
                task(row_mut(target, index, 0..target.cols), &rows);
            }
        }
    });
}

pub fn copy(pool: &Threads, from: &Matrix, to: &Matrix) {
    assert_eq!(from.padded_bytes(), to.padded_bytes());
    let [from, to] = [from, to].map(|matrix| Raw { rows: 1, cols: matrix.padded_bytes(), ..matrix.raw() });
    // SAFETY: the matrices lie apart and cover these bytes, and each thread has its own.
    pool.split([1, to.cols], |_, bytes| unsafe {
        row_mut::<u8>(to, 0, bytes.clone()).copy_from_slice(row(from, 0, bytes))
    });
}

pub fn sum(pool: &Threads, parts: &[Matrix], target: &Matrix) {
    fn add<T: Float>(sums: &mut [T], parts: &[&[T]]) {
        parts.iter().for_each(|part| sums.iter_mut().zip(*part).for_each(|(sum, &term)| *sum = *sum + term));
    }
    let parts: Vec<&Matrix> = parts.iter().collect();
    match target.dtype() {
        Dtype::Fp64 => for_each_row(pool, target, &parts, add::<f64>),
        _ => for_each_row(pool, target, &parts, add::<f32>),
    }
}

pub fn epilogue(pool: &Threads, c: &Matrix, epilogue: &Epilogue<Matrix>) {
    let (sources, activation): (Vec<&Matrix>, _) =
        (epilogue.z.iter().chain([c]).collect(), epilogue.activation);
    match c.dtype() {
        Dtype::Fp64 => {
            for_each_row(pool, &epilogue.target, &sources, |to, from| finish::<f64>(activation, to, from))
        }
        _ => for_each_row(pool, &epilogue.target, &sources, |to, from| finish::<f32>(activation, to, from)),
    }
}

/// Writes a row of H from `[Z]`, or of dZ from `[Z, dH]`.
fn finish<T: Float>(activation: Activation, target: &mut [T], sources: &[&[T]]) {
    let [one, linear, cubic] = [1.0, LINEAR, CUBIC].map(|value| T::from(value).unwrap_or_else(T::nan));
    let sigmoid = |x: T| (one + (-x).exp()).recip();
    let gelu_gate = |x: T| sigmoid(x * (linear + cubic * x * x));
    let z = sources[0];
    match (activation, sources.get(1)) {
        (Activation::Gelu, None) => target.iter_mut().zip(z).for_each(|(h, &x)| *h = x * gelu_gate(x)),
        (Activation::Swiglu, None) => {
            target.iter_mut().zip(z.as_chunks().0).for_each(|(h, &[g, u])| *h = g * sigmoid(g) * u);
        }
        (Activation::Gelu, Some(&dh)) => {
            for ((dz, &x), &dh) in target.iter_mut().zip(z).zip(dh) {
                let gate = gelu_gate(x);
                let steepness = linear + (cubic + cubic + cubic) * x * x;
                *dz = dh * gate * (one + x * (one - gate) * steepness);
            }
        }
        (Activation::Swiglu, Some(&dh)) => {
            for ((dz, &[g, u]), &dh) in target.as_chunks_mut().0.iter_mut().zip(z.as_chunks().0).zip(dh) {
                let gate = sigmoid(g);
                *dz = [dh * u * gate * (one + g * (one - gate)), dh * g * gate];
            }
        }
    }
}
