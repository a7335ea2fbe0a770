//! Launching `kernels/gemm/one_tile.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::{
    rung,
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
                support::{Pipeline, repack, scratch},
            },
            launch::KernelLaunch,
        },
    },
    report::Resolved,
    types::{Cluster, Dtype, Shape},
};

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
    admits_next: u32,
}

impl OneTile {
    /// Whether the kernel takes a problem. It stores whole vectors, applies no scales, and its grid spares no SM.
    pub fn takes(problem: GemmSpec) -> bool {
        (problem.shape.n * problem.dtype.output().bytes()).is_multiple_of(16)
            && problem.scaling.is_none()
            && problem.reserved_sms == 0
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

    /// The problem's operands that are transposed first. The kernel reads fp8 only K-major, and so its own B in tf32.
    pub fn repacked(&self) -> [bool; 2] {
        let dtype = self.problem.dtype;
        self.problem.to_repack(self.ordered([dtype == Dtype::Fp8, matches!(dtype, Dtype::Fp8 | Dtype::Tf32)]))
    }

    pub fn k_major(&self) -> [bool; 2] {
        self.ordered([0, 1].map(|operand| self.problem.layout.k_major()[operand] || self.repacked()[operand]))
    }

    /// Whether wgmma takes the kernel's A from registers, since it cannot read it as it lies in shared memory.
    pub fn has_a_in_registers(&self) -> bool {
        self.problem.dtype == Dtype::Tf32 && !self.k_major()[0]
    }

    /// Registers of data in a consumer thread.
    pub fn registers(&self) -> usize {
        let of_a = if self.has_a_in_registers() { self.tile.m / self.tile.consumers / 4 } else { 0 };
        self.tile.registers(self.problem) + of_a
    }

    /// Whether the kernel builds without spills.
    pub fn has_the_registers(&self) -> bool {
        // One instruction's operands must also fit in the 128 registers that three consumers are launched with.
        let fits_launch = self.tile.consumers < 3 || self.registers() <= 104;
        self.tile.holds(self.registers()) && (fits_launch || !self.has_a_in_registers())
    }

    /// Elements of K in a stage.
    pub fn bk(&self) -> usize {
        STAGE_WIDTH / self.problem.dtype.bytes()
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
        self.problem.shape.k.div_ceil(self.bk()).div_ceil(self.splits)
    }

    /// The rows of A that a stage loads: fewer than the tile's where the whole of A has fewer.
    pub fn a_rows(&self) -> usize {
        if self.k_major()[0] { self.shape().m.next_multiple_of(8).min(self.tile.m) } else { self.tile.m }
    }

    pub fn b_rows(&self) -> usize {
        self.tile.b_rows(self.k_major()[1], self.bk())
    }

    /// Whether two blocks have the registers to share an SM.
    pub fn can_pair(&self) -> bool {
        let of_b = if self.problem.dtype == Dtype::Fp64 { 16 } else { 0 };
        self.tile.consumers <= 2 && (self.registers() + of_b) * self.tile.consumers <= 128
    }

    /// The finished tile, with at most 8 elements of padding per row.
    fn padded_elements(&self) -> usize {
        let [rows, cols] = self.ordered([self.tile.m, self.tile.n]);
        rows * (cols + 8)
    }

    /// The ring, or the finished tile that takes its place.
    pub fn shared_bytes(&self) -> usize {
        let ring = self.stages * (self.tile.m + self.b_rows()) * STAGE_WIDTH;
        let dtype = self.problem.dtype;
        let staged = if self.splits > 1 { dtype.accumulator() } else { dtype.output() };
        BARRIER_BYTES + ring.max(self.padded_elements() * staged.bytes())
    }

    /// This variant with the deepest ring that is of use and fits in `bytes`, if that is deep enough.
    pub fn within(self, bytes: usize) -> Option<Self> {
        let depths = self.depth().min(3)..=self.depth().min(MOST_STAGES);
        depths.rev().map(|stages| Self { stages, ..self }).find(|variant| variant.shared_bytes() <= bytes)
    }

    fn source(&self) -> Source {
        let [a, b] = self.k_major();
        let source = Source::new("gemm/one_tile.cu").with_dtype(self.problem.dtype);
        (self.tile.define(source, self.registers()).with("A_K_MAJOR", a).with("B_K_MAJOR", b))
            .with("PROMOTES", self.problem.promotes())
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
            depth: self.problem.shape.k.div_ceil(self.bk()) as u32,
            cluster_m: self.cluster.m as u32,
            cluster_n: self.cluster.n as u32,
            splits: self.splits as u32,
            stages: self.stages as u32,
            a_rows: self.a_rows() as u32,
            prefetch: self.prefetch as u32,
            through_l2: self.through_l2.into(),
            admits_next: self.problem.admits_next(self.repacked()).into(),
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
        let repacking = self.repacked().contains(&true).then(|| self.problem.transpose_source());
        [self.source()].into_iter().chain(repacking).collect()
    }

    fn prepare(&self, context: &Rc<Context>, gemm: &Gemm) -> Result<Rc<dyn Launch>> {
        let [a_k_major, b_k_major] = self.k_major();
        let threads = self.tile.threads(self.registers());
        let kernel = KernelLaunch::new(context, &self.source(), "gemm_one_tile", threads)?
            .shared(self.shared_bytes())?
            .cluster(self.cluster_size());
        // Blocks that meet in L2 would wait for ever for any that the GPU cannot start. Then K is left whole.
        if self.through_l2 && self.blocks() > resident_blocks(&kernel, self.cluster_size(), context.spec)? {
            return Self { splits: 1, through_l2: false, ..*self }.prepare(context, gemm);
        }
        let sharing = if self.through_l2 { self.blocks() } else { 0 };
        let problem = self.problem;
        let sums = ([sharing, self.padded_elements()], problem.dtype.accumulator());
        let [for_a, for_b] = problem.repack_scratch(self.repacked());
        let [partials, for_a, for_b] = scratch(context, [sums, for_a, for_b])?;
        let mut steps = Vec::new();
        let [a, b] = repack(context, gemm, [for_a, for_b], &mut steps)?;
        let [a, b] = self.ordered([&a, &b]);
        let kernel = kernel
            .blocks(self.blocks())?
            .with_pdl()
            .arg(tma::operand_map(a, if a_k_major { self.a_rows() } else { self.bk() }, Promotion::Line)?)
            .arg(tma::operand_map(b, if b_k_major { self.tile.n } else { self.bk() }, Promotion::Line)?)
            .keep([a.clone(), b.clone()])
            .matrix(&gemm.c)
            .arg(self.grid(context.spec.sms))
            .pointer(&partials)
            .arg(context.flags(sharing / self.splits));
        let [tile_m, tile_n] = self.ordered([self.tile.m, self.tile.n]);
        let [m, n] = self.ordered([self.cluster.m, self.cluster.n]);
        let resolved = Resolved {
            kernel: Some(rung(problem.dtype)),
            tile: Some(Shape::new(tile_m, tile_n, self.bk())),
            stages: Some(self.stages),
            cluster: Some(Cluster { m, n }),
            split_k: Some(self.splits),
            ..kernel.resolved()
        };
        steps.push(Rc::new(kernel));
        Ok(Rc::new(Pipeline { steps, resolved }))
    }
}

#[cfg(test)]
mod gpu {
    use super::*;
    use crate::{
        device::{
            Device, Matrix, Queue, Work,
            cuda::{Cuda, visible},
            testing::values,
        },
        reference::Random,
        types::{Kernel, Layout},
    };

    /// Under MPS, or beside another process, a GPU may hold fewer blocks than its model's variants count on.
    #[test]
    #[ignore = "needs a GPU"]
    fn a_split_grid_that_cannot_be_resident_runs_with_k_whole() {
        let gpu = Cuda::open(&visible().unwrap()[0]).unwrap();
        let device: &dyn Device = &gpu;
        let spec = gpu.context.spec;
        if !spec.architecture().has_wgmma {
            return eprintln!("SKIPPED: only Hopper has this kernel");
        }
        let shape = Shape::new(64, 128 * (spec.sms / 5), 1024);
        let problem = GemmSpec::new(Dtype::Fp64, Layout::Nt, shape);
        let [a, b, c, expected] =
            [[shape.m, shape.k], [shape.n, shape.k], [shape.m, shape.n], [shape.m, shape.n]]
                .map(|size| Matrix::new(device, size, Dtype::Fp64).unwrap());
        device.run(&Work::fill(&a, Random::new(1, 0), [0, 0])).unwrap();
        device.run(&Work::fill(&b, Random::new(1, 1), [0, 0])).unwrap();
        device.run(&Work::Zero(expected.clone())).unwrap();
        device
            .run(&Work::Reference { layout: Layout::Nt, a: a.clone(), b: b.clone(), c: expected.clone() })
            .unwrap();
        let expected = values(device, &expected).concat();
        // The ring takes a whole SM, so the GPU holds two splits of every tile, and not three.
        for ((splits, ran), n) in itertools::iproduct!([(2, 2), (3, 1)], [1, 2]) {
            let variant = OneTile {
                problem,
                swapped: false,
                tile: Tile::new(64, 64, Dtype::Fp64),
                cluster: Cluster { m: 1, n },
                splits,
                through_l2: true,
                stages: 0,
                prefetch: 0,
            };
            let gemm = Gemm::new(Kernel::Mma, Layout::Nt, [&a, &b, &c]);
            let launch = variant.within(spec.shared_bytes).unwrap().prepare(&gpu.context, &gemm).unwrap();
            assert_eq!(launch.resolved().split_k, Some(ran), "{splits} splits in clusters of {n}");
            device.run(&Work::Poison(c.clone())).unwrap();
            launch.run(Queue::MAIN).unwrap();
            let got = values(device, &c).concat();
            assert!(
                got.iter().zip(&expected).all(|(got, want)| (got - want).abs() < 1e-10),
                "{splits} splits"
            );
        }
    }
}
