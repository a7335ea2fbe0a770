//! The recurrence that measures the CPU's roofs.

use pulp::{Simd, WithSimd};

use super::{
    gemm::Lane,
    memory::{row, row_mut},
    team::Team,
};
use crate::{
    device::{Recurrence, Source},
    terms::Dtype,
};

pub fn run(team: &Team, work: &Recurrence) {
    match work.c.dtype() {
        Dtype::Fp64 => recur(team, work, work.factor()),
        _ => recur(team, work, work.factor() as f32),
    }
}

fn recur<T: Lane>(team: &Team, work: &Recurrence, factor: T) {
    let ([a, b, c], steps, source) =
        ([&work.a, &work.b, &work.c].map(|array| array.raw()), work.steps, work.source);
    team.split([1, c.cols], |_, cols| {
        // SAFETY: the arrays hold `T` and lie apart, and each thread has its own columns.
        let (a, b, c) = unsafe { (row(a, 0, cols.clone()), row(b, 0, cols.clone()), row_mut(c, 0, cols)) };
        pulp::Arch::new().dispatch(Share { a, b, c, factor, steps, source });
    });
}

struct Share<'a, T> {
    a: &'a [T],
    b: &'a [T],
    c: &'a mut [T],
    factor: T,
    steps: usize,
    source: Source,
}

impl<T: Lane> WithSimd for Share<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        /// Two multiply-adds start a clock, and each takes four.
        const CHAINS: usize = 8;
        let ([a, b], factor) =
            ([self.a, self.b].map(bytemuck::cast_slice::<T, T::Vector<S>>), self.factor.splat(simd));
        let c = bytemuck::cast_slice_mut::<T, T::Vector<S>>(self.c);
        if self.source != Source::Registers {
            c.copy_from_slice(a);
            for _ in 0..self.steps {
                for (c, &b) in c.iter_mut().zip(b) {
                    *c = T::multiply_add(simd, [*c, factor, b]);
                }
                std::hint::black_box(&mut *c);
            }
            return;
        }
        for ((c, a), b) in c
            .as_chunks_mut::<CHAINS>()
            .0
            .iter_mut()
            .zip(a.as_chunks::<CHAINS>().0)
            .zip(b.as_chunks::<CHAINS>().0)
        {
            let mut x = *a;
            for _ in 0..self.steps {
                for chain in 0..CHAINS {
                    x[chain] = T::multiply_add(simd, [x[chain], factor, b[chain]]);
                }
            }
            *c = x;
        }
    }
}
