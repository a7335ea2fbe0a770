//! The settings of the persistent kernels, `wgmma.cu` and `dmma.cu`, with their schedule and resources.

use super::{
    tile::{Tile, band, resident_clusters},
    tma::STAGE_WIDTH,
};
use crate::{
    device::cuda::{
        architecture::GpuSpec,
        compiler::Source,
        gemm::{EpilogueKind, GemmSpec},
    },
    types::{Activation, Cluster, Dtype, Shape},
};

const MOST_HELPERS: usize = 3;
/// Half of Hopper's L2.
const LARGE_RESULT_BYTES: usize = 25 << 20;

/// One compiled and scheduled variant of a kernel, for one problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub problem: GemmSpec,
    pub tile: Tile,
    pub cluster: Cluster,
    pub stages: usize,
    pub splits: usize,
    pub shared_tail: bool,
    /// The epilogue that it fuses.
    pub epilogue: Option<EpilogueKind>,
    pub signalled: bool,
}

/// Laid out as `Schedule` in `kernels/gemm/tma/schedule.cuh`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Schedule {
    pub rows: u32,
    pub cols: u32,
    pub tiles_m: u32,
    pub tiles_n: u32,
    pub group: u32,
    pub depth: u32,
    pub splits: u32,
    pub tail_tiles: u32,
    pub tail_parts: u32,
    pub tail_depth: u32,
    pub admits_next: u32,
}

/// A schedule with the grid that it is for.
pub struct Plan {
    pub schedule: Schedule,
    pub clusters: usize,
    /// Tasks of the busiest cluster.
    pub waves: usize,
    /// Stages of the busiest cluster, handovers included.
    pub stages: usize,
}

impl Config {
    /// Whole tiles with no epilogue, on the deepest ring that the GPU holds.
    pub fn new(spec: GpuSpec, problem: GemmSpec, tile: Tile, cluster: Cluster) -> Self {
        Self {
            problem,
            tile,
            cluster,
            stages: 0,
            splits: 1,
            shared_tail: false,
            epilogue: None,
            signalled: false,
        }
        .within(spec.shared_bytes)
    }

    pub fn cluster_size(&self) -> usize {
        self.cluster.m * self.cluster.n
    }

    /// Elements of K in a stage.
    pub fn bk(&self) -> usize {
        STAGE_WIDTH / self.problem.dtype.bytes()
    }

    /// Stages in the whole of K.
    pub fn depth(&self) -> usize {
        self.problem.shape.k.div_ceil(self.bk())
    }

    /// Bytes in a row of the chunks that C is stored in.
    pub fn chunk_bytes(&self) -> usize {
        if (self.tile.n * self.problem.dtype.output().bytes()).is_multiple_of(128) { 128 } else { 64 }
    }

    fn chunks(&self) -> usize {
        self.tile.m / 64 / self.tile.consumers * self.tile.n * self.problem.dtype.output().bytes()
            / self.chunk_bytes()
    }

    /// The K-steps of the next tile over which a tile's epilogue is spread. See `kernels/gemm/wgmma/epilogue.cuh`.
    fn epilogue_steps(&self) -> usize {
        let passes = match self.epilogue {
            None => 0,
            Some(_) if self.problem.promotes() => 1,
            Some(epilogue) if epilogue.gradient => 2 * epilogue.activation.fold(),
            Some(_) => 2,
        };
        self.chunks() * (1 + passes) + 2 * usize::from(self.signalled)
    }

    /// Whether a finished tile waits in registers and is stored during the next.
    pub fn late_store(&self) -> bool {
        let halves =
            matches!(self.problem.dtype, Dtype::Bf16 | Dtype::Fp16) || self.problem.scaling.is_some();
        // Promotion needs more registers for its loop.
        let spare = if self.problem.promotes() { 16 } else { 0 };
        halves
            && self.splits == 1
            && self.depth() >= self.epilogue_steps()
            && self.tile.holds(self.tile.registers(self.problem) + self.tile.sums() / 2 + spare)
    }

    /// Registers of data in a consumer thread.
    fn held_registers(&self) -> usize {
        self.tile.registers(self.problem) + if self.late_store() { self.tile.sums() / 2 } else { 0 }
    }

    pub fn threads(&self) -> usize {
        self.tile.threads(self.held_registers())
    }

    /// The columns of B that a stage loads.
    pub fn b_rows(&self) -> usize {
        self.tile.b_rows(self.operand_problem().layout.k_major()[1], self.bk())
    }

    pub fn shared_bytes(&self) -> usize {
        let staging = if self.is_fp64() { 0 } else { 4 * self.tile.consumers * 2 * 16 * self.chunk_bytes() };
        self.stages * ((self.tile.m + self.b_rows()) * STAGE_WIDTH + 16) + staging
    }

    /// Whether the kernel is `dmma.cu`.
    pub fn is_fp64(&self) -> bool {
        self.problem.dtype == Dtype::Fp64
    }

    /// This configuration with the deepest ring that fits in `bytes`.
    pub fn within(self, bytes: usize) -> Self {
        let fits = |config: &Self| config.shared_bytes() <= bytes;
        (2..=12).rev().map(|stages| Self { stages, ..self }).find(fits).unwrap_or(Self { stages: 0, ..self })
    }

    /// Whether the kernel can be built and run this way.
    pub fn is_valid(&self) -> bool {
        let [rows, cols] = self.tiles();
        let countable = rows * cols * self.splits < 1 << 31;
        // tf32's stores need their sums in other registers.
        let spare = if self.problem.dtype == Dtype::Tf32 { 16 } else { 0 };
        // An epilogue pays only behind the next tile, or on the best tile for promotion, which has no room for that.
        let pays = self.late_store() || (self.problem.promotes() && self.tile.m == 256);
        let can_fuse =
            self.epilogue.is_none() || (pays && self.chunk_bytes() == 128 && self.tile.consumers <= 2);
        self.stages >= 3
            && can_fuse
            && (!self.signalled || (self.splits == 1 && !self.is_fp64()))
            && (self.splits == 1 || !self.is_fp64())
            && countable
            && self.tile.holds(self.tile.registers(self.problem) + spare)
            && self.splits <= self.depth()
    }

    /// The operands that are transposed first: wgmma reads fp8 and tf32 only K-major.
    pub fn repacked(&self) -> [bool; 2] {
        self.problem.to_repack([matches!(self.problem.dtype, Dtype::Fp8 | Dtype::Tf32); 2])
    }

    /// The GEMM as the kernel gets it.
    pub fn operand_problem(&self) -> GemmSpec {
        if self.repacked().contains(&true) { self.problem.repacked() } else { self.problem }
    }

    /// The grid of tiles, counted in clusters.
    pub fn tiles(&self) -> [usize; 2] {
        let shape = self.problem.shape;
        [shape.m.div_ceil(self.tile.m * self.cluster.m), shape.n.div_ceil(self.tile.n * self.cluster.n)]
    }

    /// How many clusters run at once.
    pub fn clusters_on(&self, spec: GpuSpec) -> usize {
        resident_clusters(spec, self.cluster_size()).min(self.problem.sms(spec) / self.cluster_size())
    }

    /// Spreads the tiles over at most `most` clusters.
    pub fn plan(&self, most: usize) -> Plan {
        let [tiles_m, tiles_n] = self.tiles();
        let depth = self.depth();
        let tasks = tiles_m * tiles_n * self.splits;
        let waves = tasks.div_ceil(most);
        let tail = self.tail(tasks % most, most);
        // With no tail to share, fewer clusters finish as soon, and leave power and L2 to each other.
        let clusters = if tail.is_some() { most } else { tasks.div_ceil(waves) };
        let (tail_parts, tail_depth) = tail.unwrap_or_default();
        let aspect = (self.tile.n * self.cluster.n) as f64 / (self.tile.m * self.cluster.m) as f64;
        let schedule = Schedule {
            rows: self.problem.shape.m as u32,
            cols: self.problem.shape.n as u32,
            tiles_m: tiles_m as u32,
            tiles_n: tiles_n as u32,
            group: band(tiles_m, clusters, aspect) as u32,
            depth: depth as u32,
            splits: self.splits as u32,
            tail_tiles: tail.map_or(0, |_| tasks % most) as u32,
            tail_parts: tail_parts as u32,
            tail_depth: tail_depth as u32,
            admits_next: self.problem.admits_next(self.repacked()).into(),
        };
        let stages = waves * depth.div_ceil(self.splits) - tail_parts * tail_depth
            + tail_parts * self.handover_stages();
        Plan { schedule, clusters, waves, stages }
    }

    /// Handing a tile's sums to another block takes about as long as this many stages.
    fn handover_stages(&self) -> usize {
        if self.is_fp64() { 1 } else { 5 }
    }

    /// With tf32's stores beside the handover, the compiler no longer keeps wgmma asynchronous. With GELU's gradient
    /// on the largest tile that promotes, it runs out of registers.
    fn can_hand_over(&self) -> bool {
        let is_gelu_gradient =
            self.epilogue == Some(EpilogueKind { activation: Activation::Gelu, gradient: true });
        self.problem.dtype != Dtype::Tf32
            && !(is_gelu_gradient && self.problem.promotes() && self.tile.m == 256)
    }

    /// The helpers for each of the last wave's `tiles` and the stages that each takes, if that saves time.
    fn tail(&self, tiles: usize, clusters: usize) -> Option<(usize, usize)> {
        if !self.shared_tail || self.splits > 1 || tiles == 0 || !self.can_hand_over() {
            return None;
        }
        let options = (1..=MOST_HELPERS).map(|parts| {
            let turns = (tiles * parts).div_ceil(clusters - tiles);
            (parts, self.depth().saturating_sub(turns * self.handover_stages()) / (turns + parts))
        });
        options
            .filter(|&(_, depth)| {
                depth > self.handover_stages() && (!self.late_store() || depth >= self.epilogue_steps())
            })
            .max_by_key(|&(parts, depth)| parts * (depth - self.handover_stages()))
    }

    /// The rows of A that a stage loads: fewer than the tile's where the whole of A has fewer.
    pub fn a_rows(&self) -> usize {
        let trimmed = self.problem.shape.m.next_multiple_of(16).min(self.tile.m);
        if self.operand_problem().layout.k_major()[0] { trimmed } else { self.tile.m }
    }

    pub fn source(&self) -> Source {
        let Shape { m, n, .. } = self.problem.shape;
        let file = if self.is_fp64() { "gemm/dmma.cu" } else { "gemm/wgmma.cu" };
        let source = self.tile.define(self.operand_problem().source(file), self.held_registers());
        EpilogueKind::define(self.epilogue, source)
            .with("A_IS_E5M2", self.problem.scaling.is_some_and(|scaling| scaling.a_dtype == Dtype::E5m2))
            .with("PROMOTES", self.problem.promotes())
            .with("SIGNALLED", self.signalled)
            .with("EPILOGUE_STEPS", self.epilogue_steps())
            .with("STAGES", self.stages)
            .with("CLUSTER_M", self.cluster.m)
            .with("CLUSTER_N", self.cluster.n)
            .with("SPLIT_K", self.splits > 1)
            .with("SHARED_TAIL", self.shared_tail)
            .with("LATE_STORE", self.late_store())
            .with("EVICT_C", m * n * self.problem.dtype.output().bytes() > LARGE_RESULT_BYTES)
            .with("A_ROWS", self.a_rows())
    }
}
