//! Which variants are worth timing for a problem: of thousands, the cost model keeps the few likeliest.

use itertools::{Itertools, iproduct};

use super::{
    config::Config,
    demand,
    one_tile::OneTile,
    tile::{LARGEST_CLUSTER, Tile, resident_clusters},
};
use crate::{
    device::cuda::{
        architecture::GpuSpec,
        gemm::{
            EpilogueKind, GemmSpec, Shortlist, boxed,
            cost::{Ranked, TOO_SLOW, keep_first, rank},
        },
    },
    types::{Cluster, Dtype, Shape},
};

// A kernel takes about a second to compile, and a shape's kernels compile side by side.
const PERSISTENT_KERNELS: usize = 8;
const ONE_TILE_KERNELS: usize = 7;
/// No tile fills the list with its own variations.
const VARIANTS_PER_TILE: usize = 4;
/// Beyond so many waves, the persistent kernel wins by hiding each tile's start and end, unless it has more to transpose.
const MOST_ONE_TILE_WAVES: usize = 3;
const MOST_SPLITS: usize = 32;
/// Stages that a one-tile kernel prefetches. More would delay the loads of a GEMM that is not brief.
const PREFETCH: usize = 3;
/// Below so many clocks, about 7 us, much of a GEMM's time is the wait for its first operands.
const BRIEF: f64 = 13_000.0;

const PERSISTENT_TILES: &[[usize; 2]] = &[
    [128, 256],
    [256, 128],
    [256, 192],
    [256, 160],
    [192, 192],
    [192, 160],
    [192, 128],
    [128, 224],
    [128, 192],
    [128, 160],
    [128, 128],
    [128, 96],
    [128, 64],
    [64, 256],
    [64, 128],
    [64, 96],
    [64, 64],
    [64, 32],
];
const PERSISTENT_FP64_TILES: &[[usize; 2]] = &[
    [128, 128],
    [128, 144],
    [128, 112],
    [128, 96],
    [128, 64],
    [192, 80],
    [192, 64],
    [64, 256],
    [64, 192],
    [64, 128],
];

/// With half the shared memory, the next launch's block is resident and waiting when this one ends.
fn half_shared_bytes(spec: GpuSpec) -> usize {
    spec.shared_bytes / 2 - 1024
}

/// Whether every block of a cluster has some of C.
fn fills(shape: Shape, tile: Tile, cluster: Cluster) -> bool {
    cluster.m <= shape.m.div_ceil(tile.m) && cluster.n <= shape.n.div_ceil(tile.n)
}

/// Every way of dividing the work for one tile and cluster of the persistent kernel.
fn divisions(plain: Config, spec: GpuSpec) -> Vec<Config> {
    let clusters = plain.clusters_on(spec);
    let shared = Config { shared_tail: true, ..plain };
    let shared = (shared.plan(clusters).schedule.tail_tiles > 0).then_some(shared);
    let splits = (clusters / plain.tiles().iter().product::<usize>()).min(plain.depth() / 2);
    // A power of two often gives every split the same depth, on whole DRAM pages.
    let splits = [splits, 1 << splits.max(1).ilog2()].into_iter().dedup();
    // The one-tile kernel splits K without a second launch.
    let splits = splits.filter(|&splits| splits > 1 && !OneTile::takes(plain.problem));
    [plain].into_iter().chain(shared).chain(splits.map(|splits| Config { splits, ..plain })).collect()
}

/// Every way in which a persistent kernel can run a problem.
fn all_persistent(
    spec: GpuSpec,
    problem: GemmSpec,
    epilogue: Option<EpilogueKind>,
) -> impl Iterator<Item = Config> {
    let clusters = [(2, 1), (1, 2), (1, 1), (2, 2)].map(|(m, n)| Cluster { m, n });
    let tiles = if problem.dtype == Dtype::Fp64 { PERSISTENT_FP64_TILES } else { PERSISTENT_TILES };
    let plain = iproduct!(tiles.iter().map(move |&[m, n]| Tile::new(m, n, problem.dtype)), clusters)
        .filter(move |&(tile, cluster)| fills(problem.shape, tile, cluster))
        .map(move |(tile, cluster)| Config { epilogue, ..Config::new(spec, problem, tile, cluster) })
        .filter(move |config| config.is_valid() && config.clusters_on(spec) > 0);
    plain.flat_map(move |plain| divisions(plain, spec)).filter(Config::is_valid)
}

fn persistent(spec: GpuSpec, problem: GemmSpec, epilogue: Option<EpilogueKind>) -> Vec<Ranked<Config>> {
    // An fp8 layer has bf16's rates, so the model is less sure of its best tile.
    let per_tile = if problem.scaling.is_some() { VARIANTS_PER_TILE / 2 } else { VARIANTS_PER_TILE };
    let mut chosen: Vec<Ranked<Config>> = Vec::new();
    for next in rank(all_persistent(spec, problem, epilogue), |config| demand::of_persistent(config, spec)) {
        let alike = chosen.iter().filter(|other| other.variant.tile == next.variant.tile).count();
        let near_best = chosen.first().is_none_or(|best| next.clocks < TOO_SLOW * best.clocks);
        // The model knows least about split GEMMs, and they are quick to time.
        let room = PERSISTENT_KERNELS * if next.variant.splits > 1 { 2 } else { 1 };
        if chosen.len() < room && alike < per_tile && near_best {
            chosen.push(next);
        }
    }
    let short = chosen.iter().filter(|ranked| ranked.clocks < 8.0 * BRIEF && ranked.variant.threads() <= 288);
    let halved = short
        .map(|&ranked| Ranked { variant: ranked.variant.within(half_shared_bytes(spec)), ..ranked })
        .filter(|ranked| ranked.variant.is_valid() && ranked.variant.stages >= 4 && !OneTile::takes(problem));
    let halved = halved.take(3).collect_vec();
    [chosen, halved].concat()
}

/// Every way of splitting K for one tile and cluster of the one-tile kernel.
fn splittings(whole: OneTile, spec: GpuSpec) -> impl Iterator<Item = OneTile> {
    let most = (whole.problem.shape.k.div_ceil(whole.bk()) / 2).min(MOST_SPLITS);
    let in_cluster =
        (2..=most.min(LARGEST_CLUSTER / whole.cluster_size())).map(move |splits| OneTile { splits, ..whole });
    let filling =
        most.min(resident_clusters(spec, whole.cluster_size()) * whole.cluster_size() / whole.blocks());
    let through_l2 = (filling > 1).then_some(OneTile { splits: filling, through_l2: true, ..whole });
    [whole].into_iter().chain(in_cluster).chain(through_l2)
}

/// Every way in which the one-tile kernel can run a problem.
fn all_one_tile(spec: GpuSpec, problem: GemmSpec) -> impl Iterator<Item = OneTile> {
    // In fp64, each of two consumers takes columns in eights.
    let step = if problem.dtype == Dtype::Fp64 { 16 } else { 8 };
    // The registers hold a tile of 192 or 256 rows only up to a width of 200.
    let tiles =
        iproduct!([64, 128, 192, 256], (step..=256).step_by(step)).filter(|&(m, n)| m <= 128 || n <= 200);
    let clusters = iproduct!([1, 2, 3, 4, 8], [1, 2, 3, 4, 8]).filter(|(m, n)| m * n <= LARGEST_CLUSTER);
    let whole = iproduct!(
        tiles.map(move |(m, n)| Tile::new(m, n, problem.dtype)),
        [false, true],
        clusters.map(|(m, n)| Cluster { m, n })
    )
    .map(move |(tile, swapped, cluster)| OneTile {
        problem,
        swapped,
        tile,
        cluster,
        splits: 1,
        through_l2: false,
        stages: 0,
        prefetch: PREFETCH,
    });
    let is_snug = move |variant: &OneTile| {
        let shape = variant.shape();
        variant.tile.m < shape.m + 64
            && variant.tile.n < shape.n + step
            && fills(shape, variant.tile, variant.cluster)
    };
    whole
        .filter(move |whole| OneTile::takes(problem) && whole.has_the_registers() && is_snug(whole))
        .flat_map(move |whole| splittings(whole, spec))
        .filter(move |variant| {
            let is_unlimited = variant.has_a_in_registers() && variant.splits == 1;
            resident_clusters(spec, variant.cluster_size()) > 0
                && (is_unlimited || variant.waves(spec) <= MOST_ONE_TILE_WAVES)
        })
        .filter_map(move |variant| variant.within(spec.shared_bytes))
}

fn one_tile(spec: GpuSpec, problem: GemmSpec) -> Vec<Ranked<OneTile>> {
    let mut chosen = rank(all_one_tile(spec, problem), |variant| demand::of_one_tile(variant, spec));
    keep_first(&mut chosen, ONE_TILE_KERNELS, VARIANTS_PER_TILE, |ranked| {
        (ranked.variant.tile, ranked.variant.swapped)
    });
    // A brief GEMM may gain by fetching all its operands during the launch before it.
    let eager = chosen.iter().filter(|ranked| ranked.clocks < BRIEF).take(8).flat_map(
        |&Ranked { variant, clocks }| {
            let eager = OneTile { prefetch: variant.depth(), ..variant };
            let halved = eager.within(half_shared_bytes(spec)).filter(OneTile::can_pair);
            [Some(eager), halved].into_iter().flatten().map(move |variant| Ranked { variant, clocks })
        },
    );
    let eager = eager.collect_vec();
    [chosen, eager].concat()
}

/// The likeliest variants of the persistent kernel, and of the one-tile kernel, which fuses no epilogue.
pub fn shortlists(spec: GpuSpec, problem: GemmSpec, epilogue: Option<EpilogueKind>) -> Vec<Shortlist> {
    let one_tile = if epilogue.is_none() { one_tile(spec, problem) } else { Vec::new() };
    vec![boxed(persistent(spec, problem, epilogue)), boxed(one_tile)]
}

/// Every variant without an epilogue, with its demand.
#[cfg(test)]
pub fn all(
    spec: GpuSpec,
    problem: GemmSpec,
) -> impl Iterator<Item = crate::device::cuda::gemm::fit::Modelled> {
    use crate::device::cuda::gemm::fit::Modelled;
    let persistent = all_persistent(spec, problem, None)
        .map(move |config| Modelled::new(config, demand::of_persistent(&config, spec)));
    persistent.chain(
        all_one_tile(spec, problem)
            .map(move |variant| Modelled::new(variant, demand::of_one_tile(&variant, spec))),
    )
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;
    use crate::{
        device::cuda::gemm::own_variants,
        reference::mix,
        types::{Kernel, Layout},
    };

    #[test]
    fn any_shape_gets_a_short_list_that_the_gpu_can_hold() {
        for case in 0..90 {
            let [m, n, k] =
                [0, 1, 2].map(|axis| 1 + mix(case, axis) as usize % (2 << (mix(case, axis + 3) % 15)));
            let shape = Shape::new(m, n.next_multiple_of(8), k);
            let layout = Layout::value_variants()[case as usize % 3];
            let problem = GemmSpec::new(Dtype::Bf16, layout, shape);
            // MPS and MIG show a process only some of the SMs.
            let spec = GpuSpec { sms: if case % 5 == 0 { 6 } else { 132 }, ..GpuSpec::H100 };
            let variants = own_variants(spec, Kernel::Wgmma, problem).unwrap();
            let kernels = variants.iter().flat_map(|variant| variant.sources()).unique().count();
            assert!(kernels <= PERSISTENT_KERNELS + ONE_TILE_KERNELS, "{shape}: {kernels} kernels");
            assert!(
                variants.iter().any(|variant| variant.signalled_source().is_some()) || layout == Layout::Tn,
                "{shape}"
            );
            for Ranked { variant, .. } in one_tile(spec, problem) {
                assert!(
                    variant.shared_bytes() <= spec.shared_bytes && variant.splits <= k.div_ceil(variant.bk()),
                    "{variant:?}"
                );
                assert!(
                    !variant.through_l2 || variant.waves(spec) == 1,
                    "{variant:?} would wait for blocks that have not started"
                );
            }
        }
    }
}
