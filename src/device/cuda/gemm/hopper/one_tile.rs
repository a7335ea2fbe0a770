//! Launching `kernels/gemm/one_tile.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::{
    tile::{Tile, band, resident_clusters},
    tma::{self, Promotion, STAGE_WIDTH},
};
use crate::{
    device::{
        Gemm, Launch,
        cuda::{
            architecture::GpuSpec,
            compiler::Source,
            context::Context,
            gemm::{
                GemmSpec, Variant,
                support::{Pipeline, scratch},
            },
            launch::KernelLaunch,
        },
    },
    report::Resolved,
    types::{Cluster, Dtype, Kernel, Shape},
};

/// Elements of K in a stage.
pub const BK: usize = STAGE_WIDTH / 2;
const BARRIER_BYTES: usize = 1024;
const MOST_STAGES: usize = 16;

/// One way to cut a GEMM into blocks. The tile and the cluster are the kernel's, so they are transposed if `swapped`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OneTile {
    pub problem: GemmSpec,
    /// Whether the kernel computes Cᵀ = Bᵀ Aᵀ.
    pub swapped: bool,
    pub tile: Tile,
    pub cluster: Cluster,
    /// Parts of K.
    pub splits: usize,
    /// Whether the parts' sums meet in L2. Otherwise their blocks are in one cluster, and they meet in shared memory.
    pub through_l2: bool,
    pub stages: usize,
    /// Stages to bring into L2 while the previous kernel ends.
    pub prefetch: usize,
}

/// Laid out as `Grid` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Grid {
    tiles_m: u32,
    tiles_n: u32,
    group: u32,
    depth: u32,
    cluster_m: u32,
    cluster_n: u32,
    splits: u32,
    stages: u32,
    a_rows: u32,
    prefetch: u32,
    through_l2: u32,
}

impl OneTile {
    /// Whether the kernel takes a problem. It stores whole vectors of 16-bit elements, and its grid spares no SM.
    pub fn takes(problem: GemmSpec) -> bool {
        problem.dtype.bytes() == 2 && problem.shape.n.is_multiple_of(8) && problem.reserved_sms == 0
    }

    /// Turns what belongs to M and N, or to A and B, into the kernel's order, or back.
    pub fn ordered<T>(&self, [first, second]: [T; 2]) -> [T; 2] {
        if self.swapped { [second, first] } else { [first, second] }
    }

    /// The GEMM that the kernel computes.
    pub fn shape(&self) -> Shape {
        let Shape { m, n, k } = self.problem.shape;
        let [m, n] = self.ordered([m, n]);
        Shape { m, n, k }
    }

    pub fn k_major(&self) -> [bool; 2] {
        self.ordered(self.problem.layout.k_major())
    }

    /// The grid of tiles, counted in clusters.
    pub fn tiles(&self) -> [usize; 2] {
        let Shape { m, n, .. } = self.shape();
        [m.div_ceil(self.tile.m * self.cluster.m), n.div_ceil(self.tile.n * self.cluster.n)]
    }

    pub fn cluster_size(&self) -> usize {
        self.cluster.m * self.cluster.n * if self.through_l2 { 1 } else { self.splits }
    }

    pub fn blocks(&self) -> usize {
        self.tiles().iter().product::<usize>() * self.cluster.m * self.cluster.n * self.splits
    }

    /// How many times the grid fills the GPU.
    pub fn waves(&self, spec: GpuSpec) -> usize {
        (self.blocks() / self.cluster_size()).div_ceil(resident_clusters(spec, self.cluster_size()))
    }

    /// Stages in the longest part of K.
    pub fn depth(&self) -> usize {
        self.problem.shape.k.div_ceil(BK).div_ceil(self.splits)
    }

    /// The rows of A that a stage loads: fewer than the tile's where the whole of A has fewer.
    pub fn a_rows(&self) -> usize {
        if self.k_major()[0] { self.shape().m.next_multiple_of(8).min(self.tile.m) } else { self.tile.m }
    }

    pub fn b_rows(&self) -> usize {
        self.tile.b_rows(self.k_major()[1], BK)
    }

    /// Whether two blocks have the registers to share an SM.
    pub fn can_pair(&self) -> bool {
        self.tile.consumers == 1 || (self.tile.consumers == 2 && self.tile.sums() <= 64)
    }

    /// The finished tile, with at most 8 elements of padding per row.
    fn padded_elements(&self) -> usize {
        let [rows, cols] = self.ordered([self.tile.m, self.tile.n]);
        rows * (cols + 8)
    }

    /// The ring, or the finished tile that takes its place.
    pub fn shared_bytes(&self) -> usize {
        let ring = self.stages * (self.tile.m + self.b_rows()) * STAGE_WIDTH;
        BARRIER_BYTES + ring.max(self.padded_elements() * if self.splits > 1 { 4 } else { 2 })
    }

    /// This variant with the deepest ring that is of use and fits in `bytes`, if that is deep enough.
    pub fn within(self, bytes: usize) -> Option<Self> {
        let depths = self.depth().min(3)..=self.depth().min(MOST_STAGES);
        depths.rev().map(|stages| Self { stages, ..self }).find(|variant| variant.shared_bytes() <= bytes)
    }

    fn source(&self) -> Source {
        let [a, b] = self.k_major();
        let source = Source::new("gemm/one_tile.cu").with_dtype(self.problem.dtype);
        (self.tile.define(source, self.tile.sums()).with("A_K_MAJOR", a).with("B_K_MAJOR", b))
            .with("SWAPPED", self.swapped)
            .with("RESIDENT", 1 + usize::from(self.can_pair()))
    }

    fn grid(&self, sms: usize) -> Grid {
        let [tiles_m, tiles_n] = self.tiles();
        let aspect = (self.tile.n * self.cluster.n) as f64 / (self.tile.m * self.cluster.m) as f64;
        Grid {
            tiles_m: tiles_m as u32,
            tiles_n: tiles_n as u32,
            group: band(tiles_m, sms / (self.cluster.m * self.cluster.n * self.splits), aspect) as u32,
            depth: self.problem.shape.k.div_ceil(BK) as u32,
            cluster_m: self.cluster.m as u32,
            cluster_n: self.cluster.n as u32,
            splits: self.splits as u32,
            stages: self.stages as u32,
            a_rows: self.a_rows() as u32,
            prefetch: self.prefetch as u32,
            through_l2: self.through_l2.into(),
        }
    }
}

/// How many blocks this very GPU holds at once, says its driver. The variants are listed for a typical one of its model.
fn resident_blocks(kernel: &KernelLaunch, cluster_size: usize, spec: GpuSpec) -> Result<usize> {
    if cluster_size > 1 {
        Ok(kernel.resident_clusters(cluster_size)? * cluster_size)
    } else {
        Ok(kernel.resident_blocks()? * spec.sms)
    }
}

impl Variant for OneTile {
    fn name(&self) -> String {
        let Self { tile: Tile { m, n, .. }, cluster, splits, stages, prefetch, .. } = self;
        let l2 = if self.through_l2 { "-l2" } else { "" };
        let swapped = if self.swapped { "-swapped" } else { "" };
        format!(
            "one-tile-{m}x{n}{swapped}-cluster{cluster}-stages{stages}-split{splits}{l2}-prefetch{prefetch}"
        )
    }

    fn sources(&self) -> Vec<Source> {
        vec![self.source()]
    }

    fn prepare(&self, context: &Rc<Context>, gemm: &Gemm) -> Result<Rc<dyn Launch>> {
        let [a, b] = self.ordered([&gemm.a, &gemm.b]);
        let [a_k_major, b_k_major] = self.k_major();
        let threads = self.tile.threads(self.tile.sums());
        let kernel = KernelLaunch::new(context, &self.source(), "gemm_one_tile", threads)?
            .shared(self.shared_bytes())?;
        // Blocks that meet in L2 would wait for ever for any that the GPU cannot start. Then K is left whole.
        if self.through_l2 && self.blocks() > resident_blocks(&kernel, self.cluster_size(), context.spec)? {
            return Self { splits: 1, through_l2: false, ..*self }.prepare(context, gemm);
        }
        let sharing = if self.through_l2 { self.blocks() } else { 0 };
        let [partials] = scratch(context, [([sharing, self.padded_elements()], Dtype::Fp32)])?;
        let kernel = kernel
            .blocks(self.blocks())?
            .cluster(self.cluster_size())
            .with_pdl()
            .arg(tma::operand_map(a, if a_k_major { self.a_rows() } else { BK }, Promotion::Line)?)
            .arg(tma::operand_map(b, if b_k_major { self.tile.n } else { BK }, Promotion::Line)?)
            .keep([a.clone(), b.clone()])
            .matrix(&gemm.c)
            .arg(self.grid(context.spec.sms))
            .pointer(&partials)
            .arg(context.flags(sharing / self.splits));
        let [tile_m, tile_n] = self.ordered([self.tile.m, self.tile.n]);
        let [m, n] = self.ordered([self.cluster.m, self.cluster.n]);
        let resolved = Resolved {
            kernel: Some(Kernel::Wgmma),
            tile: Some(Shape::new(tile_m, tile_n, BK)),
            stages: Some(self.stages),
            cluster: Some(Cluster { m, n }),
            split_k: Some(self.splits),
            ..kernel.resolved()
        };
        Ok(Rc::new(Pipeline { steps: vec![Rc::new(kernel)], resolved }))
    }
}
