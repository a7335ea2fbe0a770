//! One pass over the tested memory, on either device, and the log of the wrong words that passes find.

use std::{
    array,
    rc::Rc,
    sync::{Mutex, PoisonError},
};

use anyhow::Result;

use crate::{
    device::{
        CustomKernel, Device, Launch, Matrix, Queue, Work, clock,
        cpu::{Cpu, Threads, row_mut},
        cuda::{Cuda, Source},
    },
    reference::mix,
    report::case::MemoryFault,
    types::{Dtype, Pattern},
};

/// A cache line. The tested memory is a whole number of them.
pub const LINE_BYTES: usize = 64;
const LINE_WORDS: usize = LINE_BYTES / size_of::<u64>();
const THREADS_PER_BLOCK: usize = 128;
const VECTORS_PER_THREAD: usize = 4;
const MOST_FAULTS: usize = 8;

/// Laid out as `FaultLog` in `kernels/bench/memtest.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct FaultLog {
    pub wrong_words: u64,
    first: [WrongWord; MOST_FAULTS],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct WrongWord {
    address: u64,
    expected: u64,
    found: u64,
}

// SAFETY: it holds only `u64`s, with no padding.
unsafe impl bytemuck::Zeroable for FaultLog {}
// SAFETY: it holds only `u64`s, with no padding.
unsafe impl bytemuck::Pod for FaultLog {}

impl FaultLog {
    /// An empty log in the device's memory.
    pub fn allocate(device: &dyn Device) -> Result<Matrix> {
        let log = Matrix::new(device, [1, size_of::<Self>() / size_of::<u64>()], Dtype::Fp64)?;
        device.run(&Work::Zero(log.clone())).map(|()| log)
    }

    pub fn read(device: &dyn Device, log: &Matrix) -> Result<Self> {
        Ok(bytemuck::pod_read_unaligned(&device.download(log)?))
    }

    /// The first wrong words, which lie in `memory`.
    pub fn faults(&self, memory: &Matrix) -> Vec<MemoryFault> {
        let fault = |&WrongWord { address, expected, found }: &WrongWord| MemoryFault {
            address: format!("{address:#x}"),
            offset: address.wrapping_sub(memory.raw().address as u64),
            expected: format!("{expected:#018x}"),
            found: format!("{found:#018x}"),
            bits: (0..u64::BITS).filter(|bit| (expected ^ found) >> bit & 1 == 1).collect(),
        };
        self.first.iter().take(self.wrong_words as usize).map(fault).collect()
    }

    fn add(&mut self, word: WrongWord) {
        if let Some(free) = self.first.get_mut(self.wrong_words as usize) {
            *free = word;
        }
        self.wrong_words += 1;
    }
}

/// What a pass does with each word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Access {
    Write,
    /// Verifies it, and writes its complement.
    Invert,
    Verify,
}

/// What a pass finds in the memory, or writes there.
#[derive(Clone, Copy)]
pub struct Contents {
    pub pattern: Pattern,
    /// The word that moving inversions repeat, or the seed of the random words.
    pub seed: u64,
    pub is_inverted: bool,
}

impl Contents {
    fn mask(self) -> u64 {
        if self.is_inverted { u64::MAX } else { 0 }
    }

    #[inline(always)]
    fn line(self, address: u64) -> [u64; LINE_WORDS] {
        let at = |word: usize| address + (word * size_of::<u64>()) as u64;
        match self.pattern {
            Pattern::Address => array::from_fn(|word| at(word) ^ self.mask()),
            Pattern::Inversions => [self.seed ^ self.mask(); LINE_WORDS],
            Pattern::Random => array::from_fn(|word| mix(self.seed, at(word)) ^ self.mask()),
        }
    }
}

#[derive(Clone)]
pub struct Pass {
    /// One row of 64-bit elements.
    pub memory: Matrix,
    pub log: Matrix,
    pub access: Access,
    pub contents: Contents,
    pub is_descending: bool,
}

fn cuda_source(pattern: Pattern, access: Access) -> Source {
    Source::new("bench/memtest.cu")
        .with_word("PATTERN", pattern.to_string().to_uppercase())
        .with_word("ACCESS", access)
}

impl CustomKernel for Pass {
    fn on_cpu(&self, cpu: &Cpu) -> Result<Rc<dyn Launch>> {
        let pass = self.clone();
        let threads = cpu.threads();
        Ok(Rc::new(move |_: Queue| {
            clock::count(pass.memory.extent() as f64);
            pass.run_on(&threads);
            Ok(())
        }))
    }

    fn on_gpu(&self, gpu: &Cuda) -> Result<Rc<dyn Launch>> {
        let Self { memory, log, access, contents, is_descending } = self;
        let vectors = memory.extent() / 16;
        let kernel = gpu.kernel(&cuda_source(contents.pattern, *access), "memtest", THREADS_PER_BLOCK)?;
        let kernel = kernel.pointer(memory).arg(vectors).arg(contents.seed).arg(contents.mask());
        let blocks = vectors.div_ceil(THREADS_PER_BLOCK * VECTORS_PER_THREAD);
        Ok(Rc::new(kernel.arg(u32::from(*is_descending)).pointer(log).blocks(blocks)?))
    }
}

impl Pass {
    fn run_on(&self, threads: &Threads) {
        let Self { access, contents, is_descending, .. } = *self;
        let memory = self.memory.raw();
        // SAFETY: the log is a row of `u64`s, which only this pass uses while it runs.
        let log = unsafe { row_mut::<u64>(self.log.raw(), 0, 0..self.log.cols()) };
        let log = Mutex::new(bytemuck::from_bytes_mut::<FaultLog>(bytemuck::cast_slice_mut(log)));
        let report = |address: u64, expected: [u64; LINE_WORDS], found: [u64; LINE_WORDS]| {
            let mut log = log.lock().unwrap_or_else(PoisonError::into_inner);
            for word in (0..LINE_WORDS).filter(|&word| expected[word] != found[word]) {
                let address = address + (word * size_of::<u64>()) as u64;
                log.add(WrongWord { address, expected: expected[word], found: found[word] });
            }
        };
        threads.split([1, memory.cols], |_, cols| {
            // SAFETY: the memory is a row of `u64`s, and each thread has its own columns.
            let (lines, _) = unsafe { row_mut::<u64>(memory, 0, cols) }.as_chunks_mut::<LINE_WORDS>();
            pulp::Arch::new().dispatch(
                #[inline(always)]
                || {
                    for step in 0..lines.len() {
                        let line = &mut lines[if is_descending { lines.len() - 1 - step } else { step }];
                        let address = line.as_ptr() as u64;
                        let expected = contents.line(address);
                        if access == Access::Write {
                            *line = expected;
                            continue;
                        }
                        let found = *line;
                        if found != expected {
                            report(address, expected, found);
                        }
                        if access == Access::Invert {
                            *line = expected.map(|word| !word);
                        }
                    }
                },
            );
        });
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;
    use itertools::iproduct;

    use super::*;
    use crate::device::cuda::tests::assert_compile_without_spills;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_every_pass() {
        let passes = iproduct!(Pattern::value_variants(), [Access::Write, Access::Invert, Access::Verify]);
        let sources = passes.map(|(&pattern, access)| cuda_source(pattern, access));
        assert_compile_without_spills(|_| sources.clone().collect());
    }
}
