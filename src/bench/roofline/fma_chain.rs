//! A chain of multiply-adds on each element, whose length sets its arithmetic intensity. It measures the roofs.

use std::rc::Rc;

use anyhow::Result;
use pulp::{Simd, WithSimd};

use crate::{
    bench::harness::{Expected, Operands, Output, Workload},
    device::{
        CustomKernel, Launch, Matrix, Queue, clock,
        cpu::{Cpu, Lane, Threads, row, row_mut},
        cuda::{Cuda, Source},
    },
    reference::{Formula, Pointwise, Random},
    types::Dtype,
};

/// The arrays are a multiple of this long, which is one GPU block's share.
pub const GRAIN_BYTES: usize = 8192;
const THREADS_PER_BLOCK: usize = 256;

/// Where each step reads b from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Addend {
    Registers,
    /// A GPU's shared memory.
    Shared,
    /// A GPU's L2. On the CPU, whichever cache holds b and c, which every step then writes too.
    Cache,
}

/// c = a, then `steps` times c = factor c + b, on arrays of `bytes`.
#[derive(Clone, Copy)]
pub struct FmaChain {
    pub addend: Addend,
    pub bytes: usize,
    pub steps: usize,
}

impl FmaChain {
    /// So near 1 that every step counts in the result, and exact for steps that are a power of two.
    fn factor(self) -> f64 {
        1.0 - 0.5 / self.steps as f64
    }

    pub fn workload(self, name: &str, operands: &Operands, dtype: Dtype) -> Result<Workload> {
        let size = [1, self.bytes / dtype.bytes()];
        let small = Random { amplitude: operands.data(1).amplitude / self.steps as f64, ..operands.data(1) };
        let a = operands.input(size, dtype, operands.data(0))?;
        let b = operands.input(size, dtype, small)?;
        let c = operands.output(size, dtype)?;

        let kept = self.factor().powi(self.steps as i32);
        let start = Formula::pointwise(Pointwise::Scale(kept), &[&a.formula]);
        let series = Pointwise::AddScaled((1.0 - kept) / (1.0 - self.factor()));
        let limit = (8 + self.steps) as f64 * dtype.roundoff();
        let expected = Expected::matrix(name, Formula::pointwise(series, &[&start, &b.formula]), limit);

        let launch =
            Chains { chain: self, a: a.matrix, b: b.matrix, c: c.clone() }.prepare(operands.device)?;
        Ok(Workload::new(name, launch, vec![Output { matrix: c, expected }]))
    }

    fn cuda_source(self, dtype: Dtype) -> Source {
        Source::new("bench/fma_chain.cu")
            .with_dtype(dtype)
            .with_word("SOURCE", self.addend)
            .with("STEPS", self.steps)
    }
}

/// The chain on every element of three arrays.
#[derive(Clone)]
struct Chains {
    chain: FmaChain,
    a: Matrix,
    b: Matrix,
    c: Matrix,
}

impl CustomKernel for Chains {
    fn on_cpu(&self, cpu: &Cpu) -> Result<Rc<dyn Launch>> {
        let chains = self.clone();
        let threads = cpu.threads();
        Ok(Rc::new(move |_: Queue| {
            clock::count((chains.c.extent() + 2 * chains.chain.steps * chains.c.cols()) as f64);
            match chains.c.dtype() {
                Dtype::Fp64 => chains.run_on(&threads, chains.chain.factor()),
                _ => chains.run_on(&threads, chains.chain.factor() as f32),
            }
            Ok(())
        }))
    }

    fn on_gpu(&self, gpu: &Cuda) -> Result<Rc<dyn Launch>> {
        let Self { chain, a, b, c } = self;
        assert!(c.extent().is_multiple_of(GRAIN_BYTES));
        let kernel = gpu.kernel(&chain.cuda_source(c.dtype()), "fma_chain", THREADS_PER_BLOCK)?;
        Ok(Rc::new(kernel.pointer(a).pointer(b).pointer(c).blocks(c.extent() / GRAIN_BYTES)?))
    }
}

impl Chains {
    fn run_on<T: Lane>(&self, threads: &Threads, factor: T) {
        let FmaChain { addend, steps, .. } = self.chain;
        let [a, b, c] = [&self.a, &self.b, &self.c].map(Matrix::raw);
        threads.split([1, c.cols], |_, cols| {
            // SAFETY: the arrays hold `T` and lie apart, and each thread has its own columns.
            let (a, b, c) =
                unsafe { (row(a, 0, cols.clone()), row(b, 0, cols.clone()), row_mut(c, 0, cols)) };
            pulp::Arch::new().dispatch(ThreadShare { a, b, c, factor, steps, addend });
        });
    }
}

struct ThreadShare<'a, T> {
    a: &'a [T],
    b: &'a [T],
    c: &'a mut [T],
    factor: T,
    steps: usize,
    addend: Addend,
}

impl<T: Lane> WithSimd for ThreadShare<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        /// A core starts two multiply-adds per cycle, and each takes four cycles.
        const CHAINS: usize = 8;
        let [a, b] = [self.a, self.b].map(bytemuck::cast_slice::<T, T::Vector<S>>);
        let factor = self.factor.splat(simd);
        let c = bytemuck::cast_slice_mut::<T, T::Vector<S>>(self.c);
        if self.addend != Addend::Registers {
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

#[cfg(test)]
mod tests {
    use itertools::iproduct;

    use super::*;
    use crate::device::cuda::tests::assert_compile_without_spills;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_every_form() {
        let forms = iproduct!([Dtype::Fp32, Dtype::Fp64], [Addend::Registers, Addend::Shared, Addend::Cache]);
        let sources = forms
            .map(|(dtype, addend)| FmaChain { addend, bytes: GRAIN_BYTES, steps: 256 }.cuda_source(dtype));
        assert_compile_without_spills(|_| sources.clone().collect());
    }
}
