//! The cost model: estimates of a variant's time, in clocks. They only have to rank the winner among the first few.
//!
//! A variant states its `Demand`: how much it does of each thing that takes time. `cost.csv` holds the clocks that each
//! thing takes in each family of kernels, as `scripts/fit-gemm-costs` has fitted them to timed variants.

use std::{collections::HashMap, hash::Hash, sync::LazyLock};

use itertools::Itertools;
use strum::{Display, EnumCount, EnumIter, IntoEnumIterator};

use super::GemmSpec;
use crate::{
    device::Matrix,
    types::{Dtype, Shape},
};

/// A variant whose estimate is this many times the best is not timed.
pub const TOO_SLOW: f64 = 1.25;

/// Kernels that share their rates: a column of `cost.csv`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Family {
    /// wgmma on 16-bit types, and in an fp8 layer.
    Wgmma,
    WgmmaFp8,
    WgmmaTf32,
    /// fp64 fed by TMA.
    Dmma,
    Mma,
    MmaFp64,
    /// `register` and the rungs below it.
    Register,
}

/// Something that takes time: a row of `cost.csv`. A stage is one step through K, and a line is 128 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Display, EnumCount, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Term {
    // In each stage, one after another.
    /// A clock of arithmetic.
    Math,
    /// Arithmetic on an SM with too few warps to hide its latency.
    LoneMath,
    /// A read of shared memory by the threads that multiply.
    Read,
    /// An element that is transposed on its way into shared memory.
    Stash,
    /// A pause between stages.
    Bubble,
    // In each stage, side by side with those.
    SharedMemoryLine,
    LineIntoSm,
    /// The wait for a load, divided by the stages in flight.
    Latency,
    Barriers,
    /// TMA's request for a line, where rows start on a line, on a sector of 32 bytes, or in the middle of one.
    TmaOnLine,
    TmaOnSector,
    TmaOffSector,
    /// L2's answer to such a request from every SM.
    L2OnLine,
    L2OnSector,
    L2OffSector,
    /// The share of L2's time that the clock pays for in power, even where L2 is not the limit.
    L2Power,
    // Side by side with all the stages.
    DramByte,
    // Before and after the stages.
    Launch,
    /// Starting and ending a tile in a persistent kernel, and storing a byte of it.
    NextTile,
    StoreByte,
    /// Starting and ending a tile that has a block to itself, and storing an element of it.
    NewBlock,
    StoreElement,
    /// Stream-K: one handover, and one element of it.
    Handover,
    HandoverElement,
    /// Split-K in one launch, through L2 or through shared memory.
    SplitInL2,
    SplitInL2Element,
    SplitInShared,
    SplitInSharedElement,
    /// A launch that transposes an operand or adds up splits, and a byte that it moves.
    Pass,
    PassByte,
}

/// A number for each `Term`.
pub type PerTerm = [f64; Term::COUNT];

/// Each family's clocks per unit of each term.
pub fn rates(family: Family) -> &'static PerTerm {
    static RATES: LazyLock<Vec<PerTerm>> = LazyLock::new(|| {
        let mut table = csv::Reader::from_reader(include_str!("cost.csv").as_bytes());
        let rows: Vec<(String, Vec<f64>)> =
            table.deserialize().try_collect().expect("cost.csv holds numbers");
        assert!(Term::iter().map(|term| term.to_string()).eq(rows.iter().map(|(name, _)| name.clone())));
        Family::iter().map(|family| std::array::from_fn(|term| rows[term].1[family as usize])).collect()
    });
    &RATES[family as usize]
}

/// The largest of some limits, and more where others come near it. A higher `sharpness` is nearer the plain maximum.
fn soft_max(limits: &[f64], sharpness: i32) -> f64 {
    limits.iter().map(|limit| limit.powi(sharpness)).sum::<f64>().powf(1.0 / f64::from(sharpness))
}

/// What the busiest SM does in one variant.
#[derive(Clone, Copy)]
pub struct Demand {
    pub family: Family,
    stages: f64,
    pub amounts: PerTerm,
}

impl Demand {
    /// A launch that moves its matrices through DRAM once.
    pub fn new(family: Family, GemmSpec { dtype, shape, .. }: GemmSpec, stages: usize) -> Self {
        let [m, n, k] = [shape.m, shape.n, shape.k].map(|side| side as f64);
        let bytes = (m + n) * k * dtype.bytes() as f64 + m * n * dtype.output().bytes() as f64;
        let nothing = Self { family, stages: stages as f64, amounts: [0.0; Term::COUNT] };
        nothing.and(Term::Launch, 1.0).and(Term::DramByte, bytes)
    }

    pub fn and(mut self, term: Term, amount: f64) -> Self {
        self.amounts[term as usize] += amount;
        self
    }

    /// Adds a stage's requests for `lines` of a matrix of `cols` columns, on the share `busy` of the SMs.
    pub fn requesting(self, lines: f64, cols: usize, dtype: Dtype, busy: f64) -> Self {
        let [tma, l2] = match Matrix::footprint([1, cols], dtype) {
            pitch if pitch.is_multiple_of(128) => [Term::TmaOnLine, Term::L2OnLine],
            pitch if pitch.is_multiple_of(32) => [Term::TmaOnSector, Term::L2OnSector],
            _ => [Term::TmaOffSector, Term::L2OffSector],
        };
        self.and(tma, lines).and(l2, lines * busy)
    }

    /// Adds a launch of its own, unless it has no bytes to move.
    pub fn with_pass(self, bytes: usize) -> Self {
        self.and(Term::Pass, f64::from(bytes > 0)).and(Term::PassByte, bytes as f64)
    }

    pub fn clocks(&self) -> f64 {
        self.clocks_at(rates(self.family))
    }

    pub fn clocks_at(&self, rates: &PerTerm) -> f64 {
        use Term::*;
        let of = |term: Term| self.amounts[term as usize] * rates[term as usize];
        let l2 = of(L2OnLine) + of(L2OnSector) + of(L2OffSector);
        let limits = [
            of(Math) + of(LoneMath) + of(Read) + of(Stash) + of(Bubble),
            of(SharedMemoryLine),
            of(LineIntoSm),
            of(Latency),
            of(Barriers),
            of(TmaOnLine) + of(TmaOnSector) + of(TmaOffSector),
            l2,
        ];
        let stage = soft_max(&limits, 8) + rates[L2Power as usize] * l2;
        let outside: f64 = (Launch as usize..Term::COUNT).map(|term| self.amounts[term] * rates[term]).sum();
        soft_max(&[self.stages * stage, of(DramByte)], 3) + outside
    }
}

/// The elements of a tile of `m` x `n` that lie inside C.
pub fn outputs(m: usize, n: usize, shape: Shape) -> f64 {
    (m.min(shape.m) * n.min(shape.n)) as f64
}

/// A variant with its estimated clocks.
#[derive(Clone, Copy)]
pub struct Ranked<T> {
    pub variant: T,
    pub clocks: f64,
}

/// The variants, fastest first.
pub fn rank<T>(variants: impl Iterator<Item = T>, demand: impl Fn(&T) -> Demand) -> Vec<Ranked<T>> {
    let estimated = variants.map(|variant| Ranked { clocks: demand(&variant).clocks(), variant });
    estimated.sorted_by(|a, b| a.clocks.total_cmp(&b.clocks)).collect()
}

/// Keeps the first `each` variants of the first so many `kernels`.
pub fn keep_first<T, K: Eq + Hash>(
    variants: &mut Vec<T>,
    kernels: usize,
    each: usize,
    kernel_of: impl Fn(&T) -> K,
) {
    let mut counts: HashMap<K, usize> = HashMap::new();
    let mut kept = Vec::new();
    for variant in variants.drain(..) {
        let kernel = kernel_of(&variant);
        if counts.contains_key(&kernel) || counts.len() < kernels {
            let count = counts.entry(kernel).or_default();
            *count += 1;
            if *count <= each {
                kept.push(variant);
            }
        }
    }
    *variants = kept;
}
