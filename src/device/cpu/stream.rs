//! STREAM-style kernels on the CPU.

use num_traits::{AsPrimitive, Float};

use super::{
    memory::{row, row_mut},
    threads::Threads,
};
use crate::{
    device::{Matrix, STREAM_SCALAR},
    types::{Dtype, StreamTest},
};

pub fn run(pool: &Threads, test: StreamTest, arrays: [&Matrix; 3], streaming: bool) {
    match arrays[0].dtype() {
        Dtype::Fp64 => stream(pool, test, arrays, STREAM_SCALAR, streaming),
        _ => stream(pool, test, arrays, STREAM_SCALAR as f32, streaming),
    }
}

fn stream<T>(pool: &Threads, test: StreamTest, arrays: [&Matrix; 3], scalar: T, streaming: bool)
where
    T: bytemuck::Pod + Float + AsPrimitive<f64> + Sync,
{
    let [a, b, c] = arrays.map(Matrix::raw);
    let sums = pool.split([1, a.cols], |_, cols| {
        // SAFETY: a and b hold `T` and are only read.
        let (a, b) = unsafe { (row::<T>(a, 0, cols.clone()), row::<T>(b, 0, cols.clone())) };
        // SAFETY: except in dot, which does not call this, c holds `T`; each thread has its own columns.
        let c = || unsafe { row_mut::<T>(c, 0, cols.clone()) };
        match test {
            StreamTest::Copy => map(a, b, c(), streaming, |a, _| a),
            StreamTest::Scale => map(a, b, c(), streaming, |a, _| scalar * a),
            StreamTest::Add => map(a, b, c(), streaming, |a, b| a + b),
            StreamTest::Triad => map(a, b, c(), streaming, |a, b| a + scalar * b),
            StreamTest::Dot => return dot(a, b),
        }
        0.0
    });
    if test == StreamTest::Dot {
        // SAFETY: dot's c is one fp64 element, and the threads have finished.
        unsafe { row_mut::<f64>(c, 0, 0..1)[0] = sums.iter().sum() };
    }
}

fn map<T: bytemuck::Pod>(a: &[T], b: &[T], c: &mut [T], streaming: bool, function: impl Fn(T, T) -> T) {
    /// A whole number of cache lines in either type.
    const RUN: usize = 16;
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || {
            let whole = if streaming && c.as_ptr().align_offset(64) == 0 { c.len() / RUN * RUN } else { 0 };
            let (lines, rest) = c.split_at_mut(whole);
            for ((c, a), b) in lines
                .as_chunks_mut::<RUN>()
                .0
                .iter_mut()
                .zip(a.as_chunks::<RUN>().0)
                .zip(b.as_chunks::<RUN>().0)
            {
                let mut run = *a;
                run.iter_mut().zip(b).for_each(|(value, &b)| *value = function(*value, b));
                store_past_cache(bytemuck::cast_slice_mut(c), bytemuck::cast_slice(&run));
            }
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 has the instruction.
            unsafe {
                std::arch::x86_64::_mm_sfence()
            };
            rest.iter_mut().zip(&a[whole..]).zip(&b[whole..]).for_each(|((c, &a), &b)| *c = function(a, b));
        },
    );
}

/// An ordinary store first reads its line from memory, which is a third of triad's traffic. Arm's cores
/// leave that read out by themselves.
#[inline(always)]
fn store_past_cache(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for (to, from) in bytemuck::cast_slice_mut(to).iter_mut().zip(from.chunks_exact(16)) {
        // SAFETY: the reference is aligned, and the caller fences before anything reads the line.
        unsafe {
            std::arch::x86_64::_mm_stream_si128(std::ptr::from_mut(to), bytemuck::pod_read_unaligned(from))
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    to.copy_from_slice(from);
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
                let (a, a_rest) = a.as_chunks::<LANES>();
                let (b, b_rest) = b.as_chunks::<LANES>();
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
