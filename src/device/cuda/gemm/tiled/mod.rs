//! Launching the rungs below `wgmma`, whose blocks take whole tiles or share some by stream-K.
//! See `kernels/common/block.cuh`.

pub mod search;
mod tiles;

use std::{ops::Range, rc::Rc};

use anyhow::Result;
use itertools::Itertools;

use self::tiles::TileConfig;
use super::{
    GemmSpec, Variant,
    signalled::{Flags, SignalledLaunch, Tiling},
    support::{Pipeline, scratch},
};
use crate::{
    device::{
        Gemm, Launch, Parts, Raw,
        cuda::{architecture::GpuSpec, compiler::Source, context::Context, launch::KernelLaunch},
    },
    report::Resolved,
    types::{Kernel, Shape},
};

/// As in `kernels/common/block.cuh`.
const BAND_ROWS: usize = 2048;

/// The tiles that the first blocks of a grid share. Their steps lie on a line, of which each block takes a stretch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct StreamK {
    tiles: usize,
    /// Steps that a tile takes up on the line.
    span: usize,
    stretch: usize,
}

impl StreamK {
    const NONE: Self = Self { tiles: 0, span: 1, stretch: 1 };

    fn blocks(self) -> usize {
        (self.tiles * self.span).div_ceil(self.stretch)
    }

    /// The most tiles that a stretch reaches into.
    fn tiles_per_block(self) -> usize {
        if self.span.is_multiple_of(self.stretch) { 1 } else { 1 + self.stretch.div_ceil(self.span) }
    }
}

#[derive(Clone, Copy)]
pub struct TiledVariant {
    problem: GemmSpec,
    kernel: Kernel,
    config: TileConfig,
    stages: usize,
    stream_k: Option<StreamK>,
}

/// Laid out as `Operands` in `kernels/common/block.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Operands {
    a: Raw,
    b: Raw,
    c: Raw,
    workspace: usize,
    flags: usize,
    shared_tiles: u32,
    sharers: u32,
    span: u32,
    stretch: u32,
    first_block: u32,
}

impl TiledVariant {
    fn tiles(&self) -> usize {
        let Shape { m, n, .. } = self.problem.shape;
        m.div_ceil(self.config.tile.m) * n.div_ceil(self.config.tile.n)
    }

    /// Steps in the whole of K.
    fn depth(&self) -> usize {
        self.problem.shape.k.div_ceil(self.config.tile.k)
    }

    fn blocks(&self) -> usize {
        self.stream_k.map_or(self.tiles(), |sharing| self.tiles() - sharing.tiles + sharing.blocks())
    }

    fn blocks_per_sm(&self) -> usize {
        if self.problem.reserved_sms == 0 { self.config.resident } else { 1 }
    }

    /// Dynamic shared memory. The lower rungs declare theirs.
    fn shared_bytes(&self) -> usize {
        let TileConfig { tile: Shape { m, n, k }, warps, .. } = self.config;
        let element = self.problem.dtype.bytes();
        let stage = (m + n) * k * element;
        let padding = 2 * (k * element).max(128);
        let slices = if warps.k > 1 { warps.k * m * n * element } else { 0 };
        match self.kernel {
            Kernel::Mma => self.stages * stage,
            Kernel::Register => slices.max(self.stages * (stage + padding)),
            _ => 0,
        }
    }

    fn source(&self, signalled: bool) -> Source {
        let TileConfig { tile, warps, lanes_m, resident } = self.config;
        let file = match self.kernel {
            Kernel::Naive => "gemm/naive.cu",
            Kernel::Tiled => "gemm/tiled.cu",
            Kernel::Register => "gemm/register.cu",
            Kernel::Wmma => "gemm/wmma.cu",
            _ => "gemm/mma.cu",
        };
        (self.problem.source(file).with("BM", tile.m).with("BN", tile.n).with("BK", tile.k))
            .with("WARPS_M", warps.m)
            .with("WARPS_N", warps.n)
            .with("WARPS_K", warps.k)
            .with("LANES_M", lanes_m)
            .with("THREADS", self.config.threads())
            .with("STREAM_K", self.stream_k.is_some())
            .with("RESIDENT", resident)
            .with("STAGES", self.stages)
            .with("SIGNALLED", signalled)
    }

    /// The variant to run as a signalled GEMM. Only `mma` reads A past L1, which could hold rows from before they
    /// arrived.
    fn for_signals(&self) -> Option<Self> {
        (self.kernel == Kernel::Mma).then_some(Self { stream_k: None, ..*self })
    }

    /// The blocks of each launch. A grid spreads over every SM that it can fill, so a GEMM that is to leave some to
    /// communication runs as several launches, each of one block per SM that it may use.
    fn waves(&self, spec: GpuSpec) -> impl Iterator<Item = Range<usize>> {
        let blocks = self.blocks();
        let wave = if self.problem.reserved_sms == 0 { blocks } else { self.problem.sms(spec) };
        (0..blocks).step_by(wave).map(move |first| first..(first + wave).min(blocks))
    }

    fn launch(&self, context: &Rc<Context>, gemm: &Gemm, flags: Option<&Flags>) -> Result<Rc<dyn Launch>> {
        let Gemm { a, b, c, .. } = gemm;
        let TileConfig { tile, .. } = self.config;
        let sharing = self.stream_k.unwrap_or(StreamK::NONE);
        let sums = ([sharing.blocks(), tile.m * tile.n], self.problem.dtype.accumulator());
        let [workspace] = scratch(context, [sums])?;
        let wave = |blocks: Range<usize>| {
            let operands = Operands {
                a: a.raw(),
                b: b.raw(),
                c: c.raw(),
                workspace: workspace.raw().address,
                flags: context.flags(sharing.blocks() * self.config.threads() / 32),
                shared_tiles: sharing.tiles as u32,
                sharers: sharing.blocks() as u32,
                span: sharing.span as u32,
                stretch: sharing.stretch as u32,
                first_block: blocks.start as u32,
            };
            let name = format!("gemm_{}", self.kernel);
            let kernel =
                KernelLaunch::new(context, &self.source(flags.is_some()), &name, self.config.threads())?;
            let kernel = kernel.shared(self.shared_bytes())?.blocks(blocks.len())?;
            // Programmatic dependent launch would put the next wave on the SMs that this one leaves free.
            let kernel = if self.problem.reserved_sms == 0 { kernel.with_pdl() } else { kernel };
            anyhow::Ok(Flags::pass(flags, kernel.arg(operands).keep([a, b, c, &workspace].map(Clone::clone))))
        };
        let waves: Vec<KernelLaunch> = self.waves(context.spec).map(wave).try_collect()?;
        let resolved = Resolved {
            kernel: Some(self.kernel),
            tile: Some(tile),
            stages: Some(self.stages),
            split_k: Some(sharing.span.div_ceil(sharing.stretch)),
            ..waves[0].resolved()
        };
        Ok(Rc::new(Pipeline { steps: waves.into_iter().map(|wave| Rc::new(wave) as _).collect(), resolved }))
    }
}

impl Variant for TiledVariant {
    fn name(&self) -> String {
        let TileConfig { tile, warps, .. } = self.config;
        let whole = format!("{}-{tile}-warps{warps}-stages{}", self.kernel, self.stages);
        match self.stream_k {
            Some(StreamK { tiles, span, stretch }) => format!("{whole}-share{tiles}x{span}-steps{stretch}"),
            None => whole,
        }
    }

    fn sources(&self) -> Vec<Source> {
        vec![self.source(false)]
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
        let Some(whole) = self.for_signals() else { return Ok(None) };
        let Shape { m, n, .. } = self.problem.shape;
        let Shape { m: bm, n: bn, .. } = self.config.tile;
        let tiling = Tiling { rows: m, block_rows: bm, cluster: 1, counts: n.div_ceil(bn) };
        let flags = Flags::new(context, parts, tiling, BAND_ROWS / bm)?;
        Ok(Some(SignalledLaunch { launch: whole.launch(context, gemm, Some(&flags))?, flags }))
    }

    #[cfg(test)]
    fn signalled_source(&self) -> Option<Source> {
        self.for_signals().map(|whole| whole.source(true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{Dtype, Layout};

    #[test]
    fn no_launch_has_more_blocks_than_the_sms_that_communication_leaves() {
        let waves = |reserved_sms| {
            let problem =
                GemmSpec { reserved_sms, ..GemmSpec::new(Dtype::Bf16, Layout::Nt, Shape::square(2560)) };
            let config = tiles::tile_configs(Kernel::Mma, Dtype::Bf16).next().unwrap();
            let variant = search::fit(GpuSpec::A100, Kernel::Mma, problem, config).unwrap();
            variant.waves(GpuSpec::A100).collect_vec()
        };
        assert_eq!(waves(0).len(), 1);
        assert_eq!(waves(16), [0..92, 92..184, 184..200]);
    }
}
