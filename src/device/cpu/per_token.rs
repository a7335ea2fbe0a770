//! A block's norms, RoPE and residual connections.

use std::{marker::PhantomData, ops::Range, rc::Rc};

use itertools::izip;
use num_traits::Float;

use super::{
    fp8::raise_maximum,
    memory::{row, row_mut},
    threads::{Threads, share},
};
use crate::{
    device::{Launch, Matrix, Queue, Raw, clock},
    reference::{NORM_EPSILON, NormBackward, NormForward, PerToken, Residual},
    types::Dtype,
};

pub fn prepare(pool: Rc<Threads>, kernel: &PerToken<Matrix>) -> Rc<dyn Launch> {
    match kernel.input().dtype() {
        Dtype::Fp64 => prepare_as::<f64>(pool, kernel.clone()),
        _ => prepare_as::<f32>(pool, kernel.clone()),
    }
}

fn prepare_as<T: Float + Send + Sync + 'static>(
    pool: Rc<Threads>,
    kernel: PerToken<Matrix>,
) -> Rc<dyn Launch> {
    let table: Vec<T> = match kernel {
        PerToken::Rope { rope, .. } => rope.table().into_iter().map(narrow).collect(),
        _ => Vec::new(),
    };
    Rc::new(move |_: Queue| {
        clock::count(kernel.input().extent() as f64);
        let threads = pool.size();
        let tokens = kernel.input().rows();
        let own_tokens = |thread| share(tokens, 1, thread, threads);
        match &kernel.map(Rows::<T>::of, Rows::of) {
            PerToken::Norm(norm) => {
                _ = pool.each(|thread| own_tokens(thread).for_each(|token| normalise(norm, token)))
            }
            PerToken::NormGradient(norm) => {
                sum_over_threads(norm, &pool.each(|thread| norm_backward(norm, own_tokens(thread))));
            }
            PerToken::Rope { rope, input, output } => {
                let turns = |token: usize| &table[token % rope.seq_len * rope.head_dim..][..rope.head_dim];
                pool.each(|thread| {
                    own_tokens(thread).for_each(|token| rotate(input, output, turns(token), token))
                });
            }
            PerToken::Add { input, residual } => {
                pool.each(|thread| own_tokens(thread).for_each(|token| add(input, residual, token)));
            }
        }
        match &kernel {
            PerToken::Norm(norm) => raise_maximum(&pool, &norm.output, norm.maximum.as_ref()),
            PerToken::NormGradient(norm) => raise_maximum(&pool, &norm.d_input, norm.maximum.as_ref()),
            PerToken::Rope { .. } | PerToken::Add { .. } => {}
        }
        Ok(())
    })
}

/// An operand of a running kernel. Operands lie apart, and each token's rows belong to one thread.
struct Rows<T> {
    raw: Raw,
    element: PhantomData<T>,
}

impl<T> Rows<T> {
    fn of(matrix: &Matrix) -> Self {
        assert_eq!(matrix.dtype().bytes(), size_of::<T>());
        Self { raw: matrix.raw(), element: PhantomData }
    }

    fn read(&self, index: usize) -> &[T] {
        // SAFETY: the launch keeps the matrix alive, it holds `T`, and no other thread writes this row.
        unsafe { row(self.raw, index, 0..self.raw.cols) }
    }

    fn write(&self, index: usize, values: impl IntoIterator<Item = T>) {
        // SAFETY: as for `read`, and the values come from other operands.
        let elements = unsafe { row_mut(self.raw, index, 0..self.raw.cols) };
        elements.iter_mut().zip(values).for_each(|(element, value)| *element = value);
    }
}

fn narrow<T: Float>(value: f64) -> T {
    T::from(value).unwrap_or_else(T::nan)
}

/// The mean of `term` over the pairs of elements of two rows. Several running sums let the compiler use SIMD.
fn mean<T: Float>(first: &[T], second: &[T], term: impl Fn(T, T) -> T) -> T {
    const LANES: usize = 16;
    let mut sums = [T::zero(); LANES];
    let mut add = |first: &[T], second: &[T]| {
        izip!(&mut sums, first, second).for_each(|(sum, &a, &b)| *sum = *sum + term(a, b));
    };
    let (first_runs, first_rest) = first.as_chunks::<LANES>();
    let (second_runs, second_rest) = second.as_chunks::<LANES>();
    first_runs.iter().zip(second_runs).for_each(|(first, second)| add(first, second));
    add(first_rest, second_rest);
    sums.into_iter().fold(T::zero(), T::add) / narrow(first.len() as f64)
}

/// What turns a row into one with a root mean square of 1.
#[derive(Clone, Copy)]
struct Statistics<T> {
    centre: T,
    scale: T,
}

impl<T: Float> Statistics<T> {
    fn of(row: &[T], is_centred: bool) -> Self {
        let centre = if is_centred { mean(row, row, |x, _| x) } else { T::zero() };
        let variance = mean(row, row, |x, _| (x - centre) * (x - centre));
        Self { centre, scale: (variance + narrow(NORM_EPSILON)).sqrt().recip() }
    }

    fn unit(self, x: T) -> T {
        (x - self.centre) * self.scale
    }
}

fn add<T: Float>(input: &Rows<T>, Residual { branch, sum }: &Residual<Rows<T>>, token: usize) {
    sum.write(token, input.read(token).iter().zip(branch.read(token)).map(|(&x, &added)| x + added));
}

fn rotate<T: Float>(input: &Rows<T>, output: &Rows<T>, turns: &[T], token: usize) {
    let pairs = input.read(token).as_chunks().0.iter().zip(turns.as_chunks().0.iter().cycle());
    output.write(
        token,
        pairs.flat_map(|(&[x, y], &[cosine, sine])| [x * cosine - y * sine, x * sine + y * cosine]),
    );
}

fn normalise<T: Float>(norm: &NormForward<Rows<T>>, token: usize) {
    let NormForward { input, residual, gain, bias, output, saved, .. } = norm;
    residual.iter().for_each(|residual| add(input, residual, token));
    let row = residual.as_ref().map_or(input, |residual| &residual.sum).read(token);
    let statistics = Statistics::of(row, bias.is_some());
    let scaled = row.iter().zip(gain.read(0)).map(|(&x, &gain)| statistics.unit(x) * gain);
    match bias {
        Some(bias) => output.write(token, scaled.zip(bias.read(0)).map(|(x, &bias)| x + bias)),
        None => output.write(token, scaled),
    }
    saved.iter().for_each(|saved| saved.write(token, output.read(token).iter().copied()));
}

/// One thread's terms of a norm's gradients.
struct ParameterGradients<T> {
    gain: Vec<T>,
    bias: Vec<T>,
}

fn norm_backward<T: Float>(norm: &NormBackward<Rows<T>>, tokens: Range<usize>) -> ParameterGradients<T> {
    let gain = norm.gain.read(0);
    let is_centred = norm.d_bias.is_some();
    let mut d_unit = vec![T::zero(); gain.len()];
    let mut sums = ParameterGradients { gain: d_unit.clone(), bias: d_unit.clone() };
    for token in tokens {
        let row = norm.input.read(token);
        let statistics = Statistics::of(row, is_centred);
        let columns =
            izip!(row, norm.d_output.read(token), gain, &mut d_unit, &mut sums.gain, &mut sums.bias);
        for (&x, &dy, &gain, d_unit, d_gain, d_bias) in columns {
            *d_unit = dy * gain;
            *d_gain = *d_gain + dy * statistics.unit(x);
            *d_bias = *d_bias + dy;
        }
        let offset = if is_centred { mean(&d_unit, row, |d, _| d) } else { T::zero() };
        let slope = mean(&d_unit, row, |d, x| d * statistics.unit(x));
        let d_input = izip!(row, &d_unit, norm.d_residual.read(token))
            .map(|(&x, &d, &passed)| passed + statistics.scale * (d - offset - statistics.unit(x) * slope));
        norm.d_input.write(token, d_input);
    }
    sums
}

fn sum_over_threads<T: Float>(norm: &NormBackward<Rows<T>>, terms: &[ParameterGradients<T>]) {
    let sum_into = |column: &Rows<T>, part: fn(&ParameterGradients<T>) -> &[T]| {
        for index in 0..column.raw.rows {
            let earlier = if norm.accumulates { column.read(index)[0] } else { T::zero() };
            column.write(index, [terms.iter().fold(earlier, |sum, term| sum + part(term)[index])]);
        }
    };
    sum_into(&norm.d_gain, |term| &term.gain);
    norm.d_bias.iter().for_each(|d_bias| sum_into(d_bias, |term| &term.bias));
}
