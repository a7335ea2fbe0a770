//! A block's tile, and the threads and registers that follow from it. See `kernels/gemm/tma/ring.cuh`.

use crate::{
    device::cuda::{architecture::GpuSpec, compiler::Source, gemm::GemmSpec},
    types::Dtype,
};

/// What one block computes, and how many warpgroups share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub m: usize,
    pub n: usize,
    pub consumers: usize,
}

impl Tile {
    /// A consumer takes 64 rows, or 128 of a tile of 256. In fp64, two consumers take half the columns each.
    pub fn new(m: usize, n: usize, dtype: Dtype) -> Self {
        Self { m, n, consumers: if m == 256 || dtype == Dtype::Fp64 { 2 } else { m / 64 } }
    }

    /// The elements of C in one consumer thread.
    pub fn sums(self) -> usize {
        self.m * self.n / (128 * self.consumers)
    }

    /// Registers of data that a consumer thread multiplies with: its sums, A's fragments in fp64, and a second set of
    /// one fragment's sums for promotion.
    pub fn registers(self, problem: GemmSpec) -> usize {
        match problem.dtype {
            Dtype::Fp64 => 2 * self.sums() + self.m / 4,
            _ if problem.promotes() => self.sums() + self.n / 2,
            _ => self.sums(),
        }
    }

    /// The most registers that a consumer thread can have.
    fn register_limit(self) -> usize {
        if self.consumers > 2 { 160 } else { 232 }
    }

    /// Whether a consumer thread can keep so many registers of data.
    pub fn holds(self, registers: usize) -> bool {
        registers + 32 <= self.register_limit()
    }

    /// What consumers with `held` registers of data raise their registers to, unless an even share is enough.
    fn raised_registers(self, held: usize) -> Option<usize> {
        let even_share = if self.consumers > 2 { 128 } else { 168 };
        (held + 48 > even_share && self.consumers > 1).then(|| self.register_limit())
    }

    pub fn threads(self, held: usize) -> usize {
        128 * self.consumers + if self.raised_registers(held).is_some() { 128 } else { 32 }
    }

    /// The columns of B that a stage holds. An operand that is not K-major arrives in square boxes of `bk`.
    pub fn b_rows(self, b_k_major: bool, bk: usize) -> usize {
        if b_k_major { self.n } else { self.n.next_multiple_of(bk) }
    }

    /// Sets the macros of `ring.cuh`.
    pub fn define(self, source: Source, held: usize) -> Source {
        (source.with("BM", self.m).with("BN", self.n).with("CONSUMERS", self.consumers))
            .with("CONSUMER_REGISTERS", self.raised_registers(held).unwrap_or(0))
    }
}

/// The most blocks in a cluster.
pub const LARGEST_CLUSTER: usize = 8;

/// How many clusters of `size` blocks run at once, with one block per SM.
///
/// A cluster lies within one GPC, so most sizes leave SMs over. These are the counts of an H200's 132 SMs. They are not
/// asked of the driver, since all GPUs of one model must list the same variants.
pub fn resident_clusters(spec: GpuSpec, size: usize) -> usize {
    const OF_132_SMS: [usize; LARGEST_CLUSTER] = [132, 66, 39, 30, 22, 17, 15, 15];
    OF_132_SMS[size - 1] * spec.sms / 132
}

/// The rows of tiles to walk down together, so that a wave of `clusters` covers a square of C.
///
/// A cluster's part of C is `aspect` times as wide as it is high.
pub fn band(tiles_m: usize, clusters: usize, aspect: f64) -> usize {
    let square = (clusters as f64 * aspect).sqrt().round() as usize;
    tiles_m.div_ceil(tiles_m.div_ceil(square.max(1)))
}
