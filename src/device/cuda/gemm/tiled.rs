//! Launching the rungs that take one block per tile: all but `wgmma`. See `kernels/common/block.cuh`.

use std::{ops::Range, rc::Rc};

use anyhow::Result;
use itertools::Itertools;

use super::{
    GemmSpec, Variant, Variants,
    signalled::{Flags, SignalledLaunch, Tiling},
    support::{Pipeline, scratch, sum_splits},
};
use crate::{
    device::{
        Gemm, Launch, Parts, Raw,
        cuda::{architecture::GpuSpec, compiler::Source, context::Context, launch::KernelLaunch},
    },
    error::skip,
    report::Resolved,
    types::{Dtype, Kernel, Shape},
};

const SHORTLIST: usize = 7;
/// The driver takes this much shared memory for each resident block.
const RESERVED_SHARED_BYTES: usize = 1024;
/// Fewer terms than this in a split would not pay for adding the splits up.
const SHORTEST_SPLIT: usize = 256;
/// As in `kernels/common/block.cuh`.
const BAND_ROWS: usize = 2048;

/// What one block computes in one step, and how.
#[derive(Clone, Copy)]
struct TileConfig {
    tile: Shape,
    warps_m: usize,
    warps_n: usize,
    /// Blocks that should share an SM.
    resident: usize,
}

impl TileConfig {
    /// A tile for one block per SM, with a grid of warps.
    fn new(tile: Shape, warps_m: usize, warps_n: usize) -> Self {
        Self { tile, warps_m, warps_n, resident: 1 }
    }

    fn per_sm(self, resident: usize) -> Self {
        Self { resident, ..self }
    }
}

/// A rung's tiles for a type, best for large GEMMs first. None where it lacks the type.
fn tile_configs(kernel: Kernel, dtype: Dtype) -> Vec<TileConfig> {
    use Dtype::*;
    let k = 128 / dtype.bytes();
    match (kernel, dtype) {
        (Kernel::Naive | Kernel::Tiled, _) => vec![TileConfig::new(Shape::new(32, 32, 32), 32, 1)],
        (Kernel::Register, Fp32) => vec![
            TileConfig::new(Shape::new(128, 256, 8), 2, 4),
            TileConfig::new(Shape::new(128, 256, 16), 2, 4),
            TileConfig::new(Shape::new(128, 128, 8), 2, 2).per_sm(2),
            TileConfig::new(Shape::new(256, 128, 8), 2, 4),
            TileConfig::new(Shape::new(256, 128, 16), 2, 4),
            TileConfig::new(Shape::new(128, 128, 16), 2, 4).per_sm(2),
            TileConfig::new(Shape::new(64, 64, 16), 2, 2).per_sm(4),
        ],
        (Kernel::Register, Fp64) => vec![
            TileConfig::new(Shape::new(128, 128, 8), 2, 4),
            TileConfig::new(Shape::new(64, 64, 8), 2, 2).per_sm(3),
        ],
        (Kernel::Wmma, Fp16 | Bf16) => vec![TileConfig::new(Shape::new(128, 128, 32), 2, 2).per_sm(2)],
        (Kernel::Mma, Fp64) => vec![
            TileConfig::new(Shape::new(128, 128, k), 2, 4),
            TileConfig::new(Shape::new(128, 64, k), 2, 2).per_sm(2),
            TileConfig::new(Shape::new(128, 64, k), 4, 2),
            TileConfig::new(Shape::new(64, 64, k), 2, 2).per_sm(3),
        ],
        (Kernel::Mma, Tf32 | Fp16 | Bf16) => vec![
            TileConfig::new(Shape::new(128, 256, k), 2, 4),
            TileConfig::new(Shape::new(256, 128, k), 4, 2),
            TileConfig::new(Shape::new(128, 128, k), 2, 2).per_sm(2),
            TileConfig::new(Shape::new(128, 64, k), 2, 2).per_sm(2),
            TileConfig::new(Shape::new(64, 64, k), 2, 2).per_sm(2),
        ],
        _ => Vec::new(),
    }
}

#[derive(Clone, Copy)]
struct TiledVariant {
    problem: GemmSpec,
    kernel: Kernel,
    config: TileConfig,
    stages: usize,
    splits: usize,
    /// Columns of tiles at the end of the last band that a second launch computes, with K split.
    peeled: usize,
}

/// Laid out as `Operands` in `kernels/common/block.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Operands {
    a: Raw,
    b: Raw,
    c: Raw,
    partials: Raw,
    splits: usize,
    first_block: usize,
}

pub fn variants(spec: GpuSpec, kernel: Kernel, problem: GemmSpec) -> Result<Variants> {
    let spec = GpuSpec { sms: problem.sms(spec), ..spec };
    let all = tile_configs(kernel, problem.dtype)
        .into_iter()
        .filter_map(|config| TiledVariant::fit(spec, kernel, problem, config));
    let all = all.flat_map(|whole| [Some(whole.peel(spec)), whole.split(spec)]).flatten();
    let ranked = all.sorted_by(|a, b| a.cost(spec).total_cmp(&b.cost(spec))).take(SHORTLIST);
    let variants: Variants = ranked.map(|variant| Box::new(variant) as _).collect();
    if variants.is_empty() {
        skip!("{kernel} has no {} kernel", problem.dtype);
    }
    Ok(variants)
}

impl TiledVariant {
    /// The tile with as many stages as the GPU's shared memory holds, if that is enough.
    fn fit(spec: GpuSpec, kernel: Kernel, problem: GemmSpec, config: TileConfig) -> Option<Self> {
        let stages = match kernel {
            Kernel::Mma => 3..=4,
            Kernel::Register => 2..=2,
            _ => 1..=1,
        };
        let with = |stages: usize| Self { problem, kernel, config, stages, splits: 1, peeled: 0 };
        let fits = |blocks: usize| {
            let room = (spec.shared_bytes + RESERVED_SHARED_BYTES) / blocks - RESERVED_SHARED_BYTES;
            stages.clone().rev().map(with).find(|variant| variant.shared_bytes() <= room)
        };
        (1..=config.resident).rev().find_map(fits)
    }

    /// This variant with K split, where the tiles alone leave most of the GPU idle.
    fn split(self, spec: GpuSpec) -> Option<Self> {
        let splits =
            (spec.sms * self.config.resident / self.tiles()).min(self.problem.shape.k / SHORTEST_SPLIT);
        (splits > 1 && !matches!(self.kernel, Kernel::Naive | Kernel::Tiled))
            .then_some(Self { splits, ..self })
    }

    /// This variant without its last few tiles, where they would run as a nearly empty wave.
    fn peel(self, spec: GpuSpec) -> Self {
        let slots = spec.sms * self.config.resident;
        let Shape { m: bm, n: bn, .. } = self.config.tile;
        let height = self.last_band().len().div_ceil(bm);
        let peeled = Self { peeled: (self.tiles() % slots).div_ceil(height), ..self };
        let few =
            (1..=slots / 3).contains(&(peeled.peeled * height)) && peeled.peeled * bn < self.problem.shape.n;
        if self.tiles() > slots && few && peeled.remainder().split(spec).is_some() { peeled } else { self }
    }

    /// The rows of C in the last of the bands that blocks walk through.
    fn last_band(&self) -> Range<usize> {
        let m = self.problem.shape.m;
        (m - 1) / BAND_ROWS * BAND_ROWS..m
    }

    /// The columns of C in the peeled tiles. Every other band runs backwards.
    fn peeled_cols(&self) -> Range<usize> {
        let n = self.problem.shape.n;
        let bn = self.config.tile.n;
        if self.last_band().start / BAND_ROWS % 2 == 1 {
            0..(self.peeled * bn).min(n)
        } else {
            (n.div_ceil(bn).saturating_sub(self.peeled) * bn).min(n)..n
        }
    }

    /// The peeled tiles as a GEMM of their own.
    fn remainder(&self) -> Self {
        let shape = Shape::new(self.last_band().len(), self.peeled_cols().len(), self.problem.shape.k);
        Self { problem: GemmSpec { shape, ..self.problem }, peeled: 0, ..*self }
    }

    fn tiles(&self) -> usize {
        let Shape { m, n, .. } = self.problem.shape;
        let Shape { m: bm, n: bn, .. } = self.config.tile;
        m.div_ceil(bm) * n.div_ceil(bn)
    }

    /// The busiest SM's multiply-adds, with a charge for loads, which small tiles do more of.
    fn cost(&self, spec: GpuSpec) -> f64 {
        let Shape { m: bm, n: bn, .. } = self.config.tile;
        let blocks = (self.tiles() * self.splits).div_ceil(spec.sms);
        let terms = self.problem.shape.k / self.splits + if self.splits > 1 { SHORTEST_SPLIT } else { 32 };
        blocks as f64 * terms as f64 * (bm * bn + 16 * (bm + bn)) as f64
    }

    fn threads(&self) -> usize {
        32 * self.config.warps_m * self.config.warps_n
    }

    /// Dynamic shared memory. The lower rungs declare theirs.
    fn shared_bytes(&self) -> usize {
        let Shape { m: bm, n: bn, k: bk } = self.config.tile;
        let element = self.problem.dtype.bytes();
        match self.kernel {
            Kernel::Mma => self.stages * (bm + bn) * bk * element,
            Kernel::Register => self.stages * ((bm + bn) * element + 32) * bk,
            _ => 0,
        }
    }

    fn source(&self, signalled: bool) -> Source {
        let TileConfig { tile, warps_m, warps_n, resident } = self.config;
        let file = match self.kernel {
            Kernel::Naive => "gemm/naive.cu",
            Kernel::Tiled => "gemm/tiled.cu",
            Kernel::Register => "gemm/register.cu",
            Kernel::Wmma => "gemm/wmma.cu",
            _ => "gemm/mma.cu",
        };
        (self.problem.source(file).with("BM", tile.m).with("BN", tile.n).with("BK", tile.k))
            .with("WARPS_M", warps_m)
            .with("WARPS_N", warps_n)
            .with("THREADS", self.threads())
            .with("RESIDENT", resident)
            .with("STAGES", self.stages)
            .with("SIGNALLED", signalled)
    }

    /// Only `mma` reads A past L1, which could hold rows from before they arrived.
    fn can_be_signalled(&self) -> bool {
        self.kernel == Kernel::Mma && self.splits == 1
    }

    /// The blocks of each launch. A grid spreads over every SM that it can fill, so a GEMM that is to leave some to
    /// communication runs as several launches, each of one block per SM that it may use.
    fn waves(&self, spec: GpuSpec) -> impl Iterator<Item = Range<usize>> {
        let blocks = self.tiles() * self.splits - self.remainder().tiles();
        let wave = if self.problem.reserved_sms == 0 { blocks } else { self.problem.sms(spec) };
        (0..blocks).step_by(wave).map(move |first| first..(first + wave).min(blocks))
    }

    fn launch(&self, context: &Rc<Context>, gemm: &Gemm, flags: Option<&Flags>) -> Result<Rc<dyn Launch>> {
        let Gemm { a, b, c, .. } = gemm;
        let rows = if self.splits > 1 { self.splits * c.rows() } else { 0 };
        let [partials] = scratch(context, [([rows, c.cols()], self.problem.dtype.accumulator())])?;
        let wave = |blocks: Range<usize>| {
            let [a, b, c, partials] = [a, b, c, &partials];
            let operands = Operands {
                a: a.raw(),
                b: b.raw(),
                c: c.raw(),
                partials: partials.raw(),
                splits: self.splits,
                first_block: blocks.start,
            };
            let name = format!("gemm_{}", self.kernel);
            let kernel = KernelLaunch::new(context, &self.source(flags.is_some()), &name, self.threads())?;
            let kernel = kernel.shared(self.shared_bytes())?.blocks(blocks.len())?;
            // Programmatic dependent launch would put the next wave on the SMs that this one leaves free.
            let kernel = if self.problem.reserved_sms == 0 { kernel.with_pdl() } else { kernel };
            anyhow::Ok(Flags::pass(flags, kernel.arg(operands).keep([a, b, c, partials].map(Clone::clone))))
        };
        let waves: Vec<KernelLaunch> = self.waves(context.spec).map(wave).try_collect()?;
        let resolved = Resolved {
            kernel: Some(self.kernel),
            tile: Some(self.config.tile),
            stages: Some(self.stages),
            split_k: Some(self.splits),
            ..waves[0].resolved()
        };
        let mut steps: Vec<Rc<dyn Launch>> = waves.into_iter().map(|wave| Rc::new(wave) as _).collect();
        if self.splits > 1 {
            steps.push(sum_splits(context, self.problem, &partials, c)?);
        }
        if let Some(remainder) = (self.peeled > 0)
            .then(|| self.remainder().split(GpuSpec { sms: self.problem.sms(context.spec), ..context.spec }))
            .flatten()
        {
            steps.push(remainder.prepare(context, &gemm.part(self.last_band(), self.peeled_cols()))?);
        }
        Ok(Rc::new(Pipeline { steps, resolved }))
    }
}

impl Variant for TiledVariant {
    fn name(&self) -> String {
        let TileConfig { tile, warps_m, warps_n, .. } = self.config;
        format!("{}-{tile}-warps{warps_m}x{warps_n}-stages{}-split{}", self.kernel, self.stages, self.splits)
    }

    fn sources(&self) -> Vec<Source> {
        [self.source(false)]
            .into_iter()
            .chain((self.splits > 1 || self.peeled > 0).then(|| self.problem.sum_splits_source()))
            .collect()
    }

    fn prepare(&self, context: &Rc<Context>, gemm: &Gemm) -> Result<Rc<dyn Launch>> {
        self.launch(context, gemm, None)
    }

    fn signalled(
        &self,
        context: &Rc<Context>,
        gemm: &Gemm,
        parts: &Parts,
    ) -> Result<Option<SignalledLaunch>> {
        if !self.can_be_signalled() {
            return Ok(None);
        }
        let Shape { m, n, .. } = self.problem.shape;
        let Shape { m: bm, n: bn, .. } = self.config.tile;
        let tiling = Tiling { rows: m, block_rows: bm, cluster: 1, counts: n.div_ceil(bn) };
        let flags = Flags::new(context, parts, tiling, BAND_ROWS / bm)?;
        Ok(Some(SignalledLaunch {
            launch: Self { peeled: 0, ..*self }.launch(context, gemm, Some(&flags))?,
            flags,
        }))
    }

    #[cfg(test)]
    fn signalled_source(&self) -> Option<Source> {
        self.can_be_signalled().then(|| self.source(true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Layout;

    #[test]
    fn no_launch_has_more_blocks_than_the_sms_that_communication_leaves() {
        let waves = |reserved_sms| {
            let problem =
                GemmSpec { reserved_sms, ..GemmSpec::new(Dtype::Bf16, Layout::Nt, Shape::square(2560)) };
            let config = tile_configs(Kernel::Mma, Dtype::Bf16)[0];
            let variant = TiledVariant::fit(GpuSpec::A100, Kernel::Mma, problem, config).unwrap();
            variant.waves(GpuSpec::A100).collect_vec()
        };
        assert_eq!(waves(0).len(), 1);
        assert_eq!(waves(16), [0..92, 92..184, 184..200]);
    }

    #[test]
    fn only_a_nearly_empty_wave_is_peeled() {
        let peeled = |m, n| {
            let problem = GemmSpec::new(Dtype::Fp64, Layout::Nt, Shape::new(m, n, 4096));
            let whole = TiledVariant::fit(
                GpuSpec::H100,
                Kernel::Mma,
                problem,
                tile_configs(Kernel::Mma, Dtype::Fp64)[0],
            )
            .unwrap();
            let peeled = whole.peel(GpuSpec::H100);
            (peeled.last_band(), peeled.peeled_cols())
        };
        assert_eq!(peeled(8192, 8192), (6144..8192, 0..128));
        assert_eq!(peeled(1000, 2100), (0..1000, 2048..2100));
        assert!(peeled(4096, 4096).1.is_empty());
    }
}
