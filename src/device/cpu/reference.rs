//! The untimed CPU kernels that make data and check results, all in fp64.

use std::ops::Range;

use super::{
    memory::{row, row_mut},
    threads::Threads,
};
use crate::{
    device::{Deviation, Matrix, Raw, STRIP},
    reference::{Fp8Format, Pointwise, Random, Span},
    types::{Dtype, Layout},
};

/// Elements that are converted to fp64 at a time: a whole number of strips.
const RUN: usize = 8 * STRIP;

/// A matrix of fp64, fp32 or fp8, read and written as fp64. It must not outlive its `Matrix`.
#[derive(Clone, Copy)]
struct Values {
    raw: Raw,
    element: Element,
}

#[derive(Clone, Copy)]
enum Element {
    Fp64,
    Fp32,
    Fp8(Fp8Format),
}

impl Values {
    fn of(matrix: &Matrix) -> Self {
        let element = match matrix.dtype() {
            Dtype::Fp64 => Element::Fp64,
            Dtype::Fp32 => Element::Fp32,
            other => Element::Fp8(Fp8Format::of(other).expect("a type that the CPU has")),
        };
        Self { raw: matrix.raw(), element }
    }

    fn size(self) -> [usize; 2] {
        [self.raw.rows, self.raw.cols]
    }

    fn read(self, index: usize, cols: Range<usize>, run: &mut [f64]) {
        // SAFETY: `element` is the view's type, and the kernels here write no run that another thread reads.
        unsafe {
            match self.element {
                Element::Fp64 => run[..cols.len()].copy_from_slice(row(self.raw, index, cols)),
                Element::Fp32 => {
                    run.iter_mut()
                        .zip(row::<f32>(self.raw, index, cols))
                        .for_each(|(to, &from)| *to = from.into());
                }
                Element::Fp8(format) => {
                    let bytes = row::<u8>(self.raw, index, cols);
                    run.iter_mut().zip(bytes).for_each(|(to, &from)| *to = format.decode(from).into());
                }
            }
        }
    }

    fn load(self, index: usize, cols: Range<usize>) -> [f64; RUN] {
        let mut run = [0.0; RUN];
        self.read(index, cols, &mut run);
        run
    }

    fn at(self, index: usize, col: usize) -> f64 {
        let mut one = [0.0];
        self.read(index, col..col + 1, &mut one);
        one[0]
    }

    /// Writes `value(0)`, `value(1)` and so on.
    fn store(self, index: usize, cols: Range<usize>, value: impl Fn(usize) -> f64) {
        // SAFETY: `element` is the view's type, and `Threads::split` gives each thread its own elements.
        unsafe {
            match self.element {
                Element::Fp64 => {
                    let run = row_mut::<f64>(self.raw, index, cols);
                    run.iter_mut().enumerate().for_each(|(i, to)| *to = value(i));
                }
                Element::Fp32 => {
                    let run = row_mut::<f32>(self.raw, index, cols);
                    run.iter_mut().enumerate().for_each(|(i, to)| *to = value(i) as f32);
                }
                Element::Fp8(format) => {
                    let run = row_mut::<u8>(self.raw, index, cols);
                    run.iter_mut().enumerate().for_each(|(i, to)| *to = format.encode(value(i) as f32));
                }
            }
        }
    }
}

fn runs(cols: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    cols.clone().step_by(RUN).map(move |first| first..(first + RUN).min(cols.end))
}

fn for_each_run(pool: &Threads, matrix: Values, task: impl Fn(usize, Range<usize>) + Sync) {
    pool.split(matrix.size(), |rows, cols| {
        rows.for_each(|row| runs(cols.clone()).for_each(|run| task(row, run)));
    });
}

pub fn fill(pool: &Threads, target: &Matrix, random: Random, rows: Span, cols: Span) {
    let target = Values::of(target);
    for_each_run(pool, target, |row, run| {
        let value = random.row(rows.at(row));
        target.store(row, run.clone(), |i| value(cols.at(run.start + i)));
    });
}

pub fn set(pool: &Threads, target: &Matrix, value: f64) {
    let target = Values::of(target);
    for_each_run(pool, target, |row, run| target.store(row, run, |_| value));
}

pub fn pointwise(pool: &Threads, function: Pointwise, arguments: &[Matrix], target: &Matrix) {
    let arguments: Vec<Values> = arguments.iter().map(Values::of).collect();
    let target = Values::of(target);
    for_each_run(pool, target, |row, run| {
        let load = |index: usize| arguments.get(index).map_or([0.0; RUN], |a| a.load(row, run.clone()));
        let x = load(0);
        let y = load(1);
        let z = load(2);
        target.store(row, run, |i| function.apply([x[i], y[i], z[i]]));
    });
}

pub fn select_columns(pool: &Threads, source: &Matrix, step: usize, target: &Matrix) {
    let source = Values::of(source);
    let target = Values::of(target);
    for_each_run(pool, target, |row, run| {
        let first = run.start;
        target.store(row, run, |i| source.at(row, (first + i) * step));
    });
}

pub fn transpose(pool: &Threads, source: &Matrix, target: &Matrix) {
    let source = Values::of(source);
    let target = Values::of(target);
    for_each_run(pool, target, |row, run| {
        let first = run.start;
        target.store(row, run, |i| source.at(first + i, row));
    });
}

/// Turns each pair of columns by `angle(row, col)`.
pub fn rotate(pool: &Threads, source: &Matrix, target: &Matrix, angle: impl Fn(usize, usize) -> f64 + Sync) {
    let source = Values::of(source);
    let target = Values::of(target);
    for_each_run(pool, target, |row, run| {
        let x = source.load(row, run.clone());
        target.store(row, run.clone(), |i| {
            let (sine, cosine) = angle(row, run.start + i).sin_cos();
            x[i] * cosine + x[i ^ 1] * if i % 2 == 1 { sine } else { -sine }
        });
    });
}

/// Loads `outer` x `inner` of an operand as `[outer][inner]`, from storage in that order or the other.
fn load_block(from: Values, in_order: bool, outer: Range<usize>, inner: Range<usize>) -> Vec<[f64; RUN]> {
    if in_order {
        return outer.map(|index| from.load(index, inner.clone())).collect();
    }
    let mut block = vec![[0.0; RUN]; outer.len()];
    for (position, index) in inner.enumerate() {
        let run = from.load(index, outer.clone());
        block.iter_mut().zip(run).for_each(|(to, value)| to[position] = value);
    }
    block
}

pub fn product(pool: &Threads, layout: Layout, a: &Matrix, b: &Matrix, c: &Matrix) {
    let [a_k_major, b_k_major] = layout.k_major();
    let depth = if a_k_major { a.cols() } else { a.rows() };
    let a = Values::of(a);
    let b = Values::of(b);
    let c = Values::of(c);
    pool.split(c.size(), |rows, cols| {
        for (cols, terms) in runs(cols).flat_map(|cols| runs(0..depth).map(move |k| (cols.clone(), k))) {
            let b_block = load_block(b, !b_k_major, terms.clone(), cols.clone());
            for rows in runs(rows.clone()) {
                for (row, a_row) in rows.clone().zip(load_block(a, a_k_major, rows, terms.clone())) {
                    let mut sums = c.load(row, cols.clone());
                    pulp::Arch::new().dispatch(|| {
                        for (factor, b_row) in a_row.iter().zip(&b_block) {
                            sums[..cols.len()].iter_mut().zip(b_row).for_each(|(sum, b)| *sum += factor * b);
                        }
                    });
                    c.store(row, cols.clone(), |i| sums[i]);
                }
            }
        }
    });
}

pub fn compare(pool: &Threads, actual: &Matrix, expected: &Matrix, floor: f64) -> Deviation {
    let actual = Values::of(actual);
    let expected = Values::of(expected);
    let parts = pool.split(actual.size(), |rows, cols| {
        let mut worst = Deviation::default();
        for (row, run) in rows.flat_map(|row| runs(cols.clone()).map(move |run| (row, run))) {
            let got = actual.load(row, run.clone());
            let want = expected.load(row, run.clone());
            for ((got, want), col) in got.chunks(STRIP).zip(want.chunks(STRIP)).zip(run.step_by(STRIP)) {
                let missed: f64 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
                let expected_squares: f64 = want.iter().map(|want| want * want).sum();
                let error = (missed / expected_squares.max(floor * floor)).sqrt();
                let error = if error.is_nan() { f64::INFINITY } else { error };
                let largest_expected = want.iter().fold(0.0, |largest, want| want.abs().max(largest));
                worst = worst.merge(Deviation { error, at: [row, col], expected_squares, largest_expected });
            }
        }
        worst
    });
    parts.into_iter().fold(Deviation::default(), Deviation::merge)
}
