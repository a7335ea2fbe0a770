//! Which tiles, and which ways to share them, are worth timing for a problem.

use itertools::Itertools;

use super::{
    StreamK, TiledVariant,
    tiles::{TileConfig, tile_configs},
};
use crate::{
    device::cuda::{
        architecture::GpuSpec,
        gemm::{
            GemmSpec,
            cost::{Demand, Family, Ranked, Term, keep_first, outputs, rank},
        },
    },
    types::{Dtype, Kernel, Shape},
};

const SHORTLIST: usize = 14;
const TILES: usize = 7;
const VARIANTS_PER_TILE: usize = 3;
/// The driver takes this much shared memory for each resident block.
const RESERVED_SHARED_BYTES: usize = 1024;

/// The tile with as many stages as the GPU's shared memory holds, if that is enough.
pub fn fit(spec: GpuSpec, kernel: Kernel, problem: GemmSpec, config: TileConfig) -> Option<TiledVariant> {
    let stages = match kernel {
        Kernel::Mma => 3..=4,
        Kernel::Register => 2..=2,
        _ => 1..=1,
    };
    // `mma` keeps an operand that is not K-major in strips of 128 bytes.
    if kernel == Kernel::Mma && !problem.layout.k_major()[0] && config.tile.m < config.tile.k {
        return None;
    }
    let fits = |resident: usize| {
        let room = (spec.shared_bytes + RESERVED_SHARED_BYTES) / resident - RESERVED_SHARED_BYTES;
        let config = TileConfig { resident, ..config };
        let with = |stages: usize| TiledVariant { problem, kernel, config, stages, stream_k: None };
        stages.clone().rev().map(with).find(|variant| variant.shared_bytes() <= room)
    };
    (1..=config.resident).rev().find_map(fits)
}

/// The ways for `workers` blocks to share the tiles that do not fill a wave of them.
fn sharings(tiles: usize, depth: usize, workers: usize) -> Vec<StreamK> {
    let left_over = tiles % workers;
    if left_over == 0 {
        return Vec::new();
    }
    let even = |tiles: usize| StreamK { tiles, span: depth, stretch: (tiles * depth).div_ceil(workers) };
    // With a whole wave more, no tile is cut in more than two.
    let with_a_wave = (tiles > workers).then(|| even(left_over + workers));
    // Split-K leaves some workers idle, but keeps the others in step along K, so that they share L2.
    let split = [1, 2, 4].map(|fewer| {
        let stretch = depth.div_ceil((workers / left_over / fewer).max(1));
        StreamK { tiles: left_over, span: depth.next_multiple_of(stretch), stretch }
    });
    let all = [even(left_over)].into_iter().chain(with_a_wave).chain(split);
    all.filter(|sharing| sharing.stretch != depth && sharing.tiles * sharing.span < 1 << 30).collect()
}

/// Every variant of a rung.
pub fn all(spec: GpuSpec, kernel: Kernel, problem: GemmSpec) -> Vec<TiledVariant> {
    let mut all = Vec::new();
    for whole in tile_configs(kernel, problem.dtype).filter_map(|config| fit(spec, kernel, problem, config)) {
        all.push(whole);
        if !matches!(kernel, Kernel::Naive | Kernel::Tiled) {
            let workers = [1, whole.blocks_per_sm()].map(|per_sm| per_sm * problem.sms(spec));
            let ways =
                workers.into_iter().flat_map(|workers| sharings(whole.tiles(), whole.depth(), workers));
            all.extend(ways.unique().map(|sharing| TiledVariant { stream_k: Some(sharing), ..whole }));
        }
    }
    all
}

/// The variants to time, likeliest first.
pub fn shortlist(spec: GpuSpec, kernel: Kernel, problem: GemmSpec) -> Vec<Ranked<TiledVariant>> {
    let mut ranked = rank(all(spec, kernel, problem).into_iter(), |variant| demand(variant, spec));
    keep_first(&mut ranked, TILES, VARIANTS_PER_TILE, |ranked| ranked.variant.config);
    ranked.truncate(SHORTLIST);
    ranked
}

pub fn demand(variant: &TiledVariant, spec: GpuSpec) -> Demand {
    let TiledVariant { problem, kernel, config, .. } = *variant;
    let TileConfig { tile, warps, lanes_m, .. } = config;
    let GemmSpec { dtype, shape, layout, .. } = problem;
    let sms = problem.sms(spec);
    let sharing = variant.stream_k.unwrap_or(StreamK::NONE);
    let whole_tiles = (variant.tiles() - sharing.tiles).div_ceil(sms);
    let sharers = sharing.blocks().div_ceil(sms);
    let together = (whole_tiles + sharers).min(variant.blocks_per_sm()) as f64;
    let tiles = (whole_tiles + sharers * sharing.tiles_per_block()) as f64;

    let Shape { m, n, k } = tile;
    let line = 128.0 / dtype.bytes() as f64;
    let read = (m * warps.n + n * warps.m) as f64 * k as f64 / line;
    let (family, math, read) = match (kernel, dtype) {
        (Kernel::Mma, Dtype::Fp64) => (Family::MmaFp64, (m * n) as f64 / 32.0, read),
        (Kernel::Mma | Kernel::Wmma, _) => (Family::Mma, (m * n * k) as f64 / 32.0 / line, read),
        (Kernel::Register, _) => {
            let per_thread = m / warps.m / lanes_m + n / warps.n * lanes_m / 32;
            (Family::Register, (m * n * k) as f64 / 128.0, (warps.m * warps.n * k * per_thread) as f64 / 16.0)
        }
        _ => (Family::Register, (m * n * k) as f64 / 128.0, read),
    };
    // Two warps for each of an SM's four schedulers hide each other's waits.
    let lacking_warps = (256.0 / (together * config.threads() as f64) - 1.0).max(0.0);
    let mut demand = Demand::new(family, problem, whole_tiles * variant.depth() + sharers * sharing.stretch)
        .and(Term::Math, math)
        .and(Term::LoneMath, math * lacking_warps)
        .and(Term::Read, read)
        .and(Term::Bubble, 1.0 / together)
        .and(Term::SharedMemoryLine, read)
        .and(Term::Latency, 1.0 / together / (variant.stages - 1).max(1) as f64)
        .and(Term::NewBlock, tiles / together)
        .and(Term::StoreElement, tiles * outputs(m, n, shape));
    let busy = (variant.blocks() as f64 / spec.sms as f64).min(1.0);
    for ((side, rows), k_major) in [(shape.m, m), (shape.n, n)].into_iter().zip(layout.k_major()) {
        let lines = (rows * k) as f64 / line;
        demand = (demand.requesting(lines, if k_major { shape.k } else { side }, dtype, busy))
            .and(Term::LineIntoSm, lines)
            .and(Term::Stash, if k_major { (rows * k) as f64 / 128.0 } else { 0.0 });
    }
    if warps.k > 1 {
        demand = demand
            .and(Term::SplitInShared, tiles)
            .and(Term::SplitInSharedElement, tiles * (m * n * warps.k) as f64);
    }
    if variant.stream_k.is_some() {
        let givers = (sharing.span - 1).div_ceil(sharing.stretch) as f64;
        demand = (demand
            .and(Term::SplitInL2, 1.0)
            .and(Term::SplitInL2Element, (sharing.blocks() * m * n) as f64 / sms as f64))
        .and(Term::Handover, givers)
        .and(Term::HandoverElement, givers * (m * n) as f64);
    }
    demand
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reference::mix;

    #[test]
    fn no_stretch_is_empty_and_the_whole_tiles_fill_their_waves() {
        for case in 0..2000 {
            let [tiles, depth, workers] = [0, 1, 2].map(|axis| 1 + mix(case, axis) as usize % 400);
            for sharing in sharings(tiles, depth, workers) {
                assert!(sharing.blocks() <= workers && (tiles - sharing.tiles).is_multiple_of(workers));
                assert!((0..sharing.blocks()).all(|block| block * sharing.stretch % sharing.span < depth));
            }
        }
    }
}
