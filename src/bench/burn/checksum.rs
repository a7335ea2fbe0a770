//! Comparing each result with the first on its own device, by a hash of each chunk.
//!
//! That reads one result where a direct comparison would read two. See `kernels/bench/checksum.cu`.

use std::rc::Rc;

use anyhow::Result;

use crate::{
    device::{
        CustomKernel, Device, Launch, Matrix, Queue, Work,
        cpu::{Cpu, Threads, row_mut},
        cuda::{Cuda, Source},
    },
    types::Dtype,
};

/// What one GPU block hashes.
pub const CHUNK_BYTES: usize = 32 << 10;
const THREADS_PER_BLOCK: usize = 256;
/// One in so many sectors of 32 bytes is zeroed. Each chunk starts one sector later, so they fall on every tile.
const SPOILT_SECTOR_STEP: usize = 61;
const SECTOR_WORDS: usize = 8;

/// What the checks have found. Laid out as `Tally` in the kernel.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tally {
    pub results: u64,
    pub wrong_chunks: u64,
    /// One of those.
    pub wrong_chunk: u64,
}

// SAFETY: it holds only `u64`s, with no padding.
unsafe impl bytemuck::Zeroable for Tally {}
// SAFETY: it holds only `u64`s, with no padding.
unsafe impl bytemuck::Pod for Tally {}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// Keeps the result's hashes.
    Learn,
    Compare,
    /// Compares while the previous launch may still be running.
    CompareBeside,
}

/// The hashes of one result, and the tally of the comparisons with them, in the device's memory.
#[derive(Clone)]
pub struct Hashes {
    of_chunks: Matrix,
    tally: Matrix,
}

/// All the bytes of a matrix, with the padding of its rows, as one row.
pub fn with_padding(matrix: &Matrix) -> Matrix {
    let offset = matrix.raw().address - matrix.allocation().address();
    Matrix::within(
        Rc::clone(matrix.allocation()),
        offset,
        [1, matrix.padded_bytes() / size_of::<u32>()],
        Dtype::Fp32,
    )
}

impl Hashes {
    /// Learns a result, and spoils it.
    pub fn learn(device: &dyn Device, result: &Matrix) -> Result<Self> {
        let words = |count: usize| Matrix::new(device, [1, count], Dtype::Fp64);
        let hashes = Self {
            of_chunks: words(result.padded_bytes().div_ceil(CHUNK_BYTES))?,
            tally: words(size_of::<Tally>() / size_of::<u64>())?,
        };
        Check { hashes: hashes.clone(), words: with_padding(result), mode: Mode::Learn }
            .prepare(device)?
            .run(Queue::MAIN)?;
        hashes.take_tally(device).map(|_| hashes)
    }

    /// A launch that compares a result with the one that was learnt, and spoils it.
    pub fn check(&self, device: &dyn Device, result: &Matrix) -> Result<Rc<dyn Launch>> {
        Check { hashes: self.clone(), words: with_padding(result), mode: Mode::Compare }.prepare(device)
    }

    /// The same, for a result that was complete before the previous launch began. A GPU runs both at once, so that
    /// launch must be one of tpbench's own: they wait for their predecessor before they admit a successor.
    pub fn lagging_check(&self, device: &dyn Device, result: &Matrix) -> Result<Rc<dyn Launch>> {
        Check { hashes: self.clone(), words: with_padding(result), mode: Mode::CompareBeside }.prepare(device)
    }

    /// What the checks have found since the last call.
    pub fn take_tally(&self, device: &dyn Device) -> Result<Tally> {
        let tally = bytemuck::pod_read_unaligned(&device.download(&self.tally)?);
        device.run(&Work::Zero(self.tally.clone())).map(|()| tally)
    }

    pub fn download(&self, device: &dyn Device) -> Result<Vec<u8>> {
        device.download(&self.of_chunks)
    }
}

#[derive(Clone)]
struct Check {
    hashes: Hashes,
    words: Matrix,
    mode: Mode,
}

fn cuda_source() -> Source {
    Source::new("bench/checksum.cu")
}

impl CustomKernel for Check {
    fn on_cpu(&self, cpu: &Cpu) -> Result<Rc<dyn Launch>> {
        let check = self.clone();
        let threads = cpu.threads();
        Ok(Rc::new(move |_: Queue| {
            check.run_on(&threads);
            Ok(())
        }))
    }

    fn on_gpu(&self, gpu: &Cuda) -> Result<Rc<dyn Launch>> {
        let Self { hashes, words, mode } = self;
        let kernel = gpu.kernel(&cuda_source(), "checksum", THREADS_PER_BLOCK)?;
        let kernel = kernel.with_pdl().pointer(words).arg(words.extent() / 16).pointer(&hashes.of_chunks);
        let kernel = kernel.arg(u32::from(*mode == Mode::Learn)).arg(u32::from(*mode == Mode::CompareBeside));
        Ok(Rc::new(kernel.pointer(&hashes.tally).blocks(hashes.of_chunks.cols())?))
    }
}

impl Check {
    fn run_on(&self, threads: &Threads) {
        const CHUNK_WORDS: usize = CHUNK_BYTES / size_of::<u32>();
        let words = self.words.raw();
        let chunks = self.hashes.of_chunks.cols();
        let hash_and_spoil = |chunk: usize| {
            let first = chunk * CHUNK_WORDS;
            // SAFETY: the view is a row of `u32`s, and each thread has its own chunks.
            let words = unsafe { row_mut::<u32>(words, 0, first..words.cols.min(first + CHUNK_WORDS)) };
            let hash = hash(words);
            let sectors = words.chunks_mut(SECTOR_WORDS).skip(chunk % SPOILT_SECTOR_STEP);
            for sector in sectors.step_by(SPOILT_SECTOR_STEP) {
                sector.fill(0);
            }
            hash
        };
        let found = threads.split([chunks.max(threads.size()), 1], |own, _| {
            own.take_while(|&chunk| chunk < chunks).map(hash_and_spoil).collect::<Vec<_>>()
        });
        // SAFETY: both are rows of `u64`s, and the threads have finished.
        let whole = |row: &Matrix| unsafe { row_mut::<u64>(row.raw(), 0, 0..row.cols()) };
        let learnt = whole(&self.hashes.of_chunks);
        let tally: &mut Tally = bytemuck::from_bytes_mut(bytemuck::cast_slice_mut(whole(&self.hashes.tally)));
        tally.results += 1;
        for (chunk, (found, learnt)) in found.into_iter().flatten().zip(learnt).enumerate() {
            if self.mode == Mode::Learn {
                *learnt = found;
            } else if found != *learnt {
                if tally.wrong_chunks == 0 {
                    tally.wrong_chunk = chunk as u64;
                }
                tally.wrong_chunks += 1;
            }
        }
    }
}

/// Each word has an odd factor of its own, so a change to any one word, or a swap of two, changes the sum.
fn hash(words: &[u32]) -> u64 {
    let weighted =
        |(&word, index): (&u32, u32)| u64::from(word) * u64::from((2 * index + 1).wrapping_mul(0x9e37_79b9));
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || words.iter().zip(0..words.len() as u32).map(weighted).fold(0, u64::wrapping_add),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::cuda::tests::assert_compile_without_spills;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_the_checksum() {
        assert_compile_without_spills(|_| vec![cuda_source()]);
    }
}
