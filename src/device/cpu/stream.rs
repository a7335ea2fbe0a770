//! STREAM-style kernels on the CPU.

use num_traits::{AsPrimitive, Float};

use super::{
    memory::{row, row_mut},
    team::Team,
};
use crate::{
    device::{Matrix, STREAM_SCALAR},
    terms::{Dtype, StreamTest},
};

pub fn run(team: &Team, test: StreamTest, a: &Matrix, b: &Matrix, c: &Matrix) {
    match a.dtype() {
        Dtype::Fp64 => stream(team, test, [a, b, c], STREAM_SCALAR),
        _ => stream(team, test, [a, b, c], STREAM_SCALAR as f32),
    }
}

fn stream<T>(team: &Team, test: StreamTest, arrays: [&Matrix; 3], scalar: T)
where
    T: Float + AsPrimitive<f64> + Sync,
{
    let [a, b, c] = arrays.map(Matrix::raw);
    let sums = team.split([1, a.cols], |_, cols| {
        // SAFETY: a and b hold `T` and are only read.
        let (a, b) = unsafe { (row::<T>(a, 0, cols.clone()), row::<T>(b, 0, cols.clone())) };
        // SAFETY: except in dot, which does not call this, c holds `T`; each thread has its own columns.
        let c = || unsafe { row_mut::<T>(c, 0, cols.clone()) };
        match test {
            StreamTest::Copy => map(a, b, c(), |a, _| a),
            StreamTest::Scale => map(a, b, c(), |a, _| scalar * a),
            StreamTest::Add => map(a, b, c(), |a, b| a + b),
            StreamTest::Triad => map(a, b, c(), |a, b| a + scalar * b),
            StreamTest::Dot => return dot(a, b),
        }
        0.0
    });
    if test == StreamTest::Dot {
        // SAFETY: dot's c is one fp64 element, and the threads have finished.
        unsafe { row_mut::<f64>(c, 0, 0..1)[0] = sums.iter().sum() };
    }
}

fn map<T: Copy>(a: &[T], b: &[T], c: &mut [T], function: impl Fn(T, T) -> T) {
    pulp::Arch::new().dispatch(|| {
        c.iter_mut().zip(a).zip(b).for_each(|((c, &a), &b)| *c = function(a, b));
    });
}

/// Sums short runs in `T`, lane by lane, and the runs in fp64, so fp32 stays accurate at any length.
fn dot<T: Float + AsPrimitive<f64>>(a: &[T], b: &[T]) -> f64 {
    const LANES: usize = 32;
    const RUN: usize = 128 * LANES;
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || {
            let mut total = 0.0;
            for (a, b) in a.chunks(RUN).zip(b.chunks(RUN)) {
                let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
                let mut sums = [T::zero(); LANES];
                for (a, b) in a.iter().zip(b) {
                    for lane in 0..LANES {
                        sums[lane] = sums[lane] + a[lane] * b[lane];
                    }
                }
                let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| a * b);
                total += sums.into_iter().chain(rest).map(T::as_).sum::<f64>();
            }
            total
        },
    )
}
