//! Estimates of a variant's time, in clocks. They only have to rank the winner among the first few.
//!
//! The constants are a least-squares fit to 10,000 timed variants of 120 bf16 GEMMs on an H200. Their median error
//! between variants of one GEMM is about 2%. Only those of `sum_splits` are set by hand.

use super::{
    config::Config,
    one_tile::OneTile,
    tile::{Tile, resident_clusters},
    tma::STAGE_WIDTH,
};
use crate::{
    device::{
        Matrix,
        cuda::{architecture::GpuSpec, gemm::GemmSpec},
    },
    types::{Cluster, Dtype, Shape},
};

const LAUNCH: f64 = 1850.0;
const DRAM_BYTES_PER_CLOCK: f64 = 2270.0;

/// Where a matrix's rows start.
#[derive(Clone, Copy, PartialEq)]
enum Alignment {
    /// On L2's lines of 128 bytes.
    Line,
    /// On its sectors of 32 bytes.
    Sector,
    HalfSector,
}

impl Alignment {
    fn of(cols: usize, dtype: Dtype) -> Self {
        match Matrix::footprint([1, cols], dtype) {
            pitch if pitch.is_multiple_of(128) => Self::Line,
            pitch if pitch.is_multiple_of(32) => Self::Sector,
            _ => Self::HalfSector,
        }
    }

    /// Clocks of an SM's TMA to request one row of a stage.
    fn tma_clocks(self) -> f64 {
        match self {
            Self::Line => 0.88,
            Self::Sector => 1.44,
            Self::HalfSector => 2.72,
        }
    }

    /// Clocks of L2 to serve one such row to every SM.
    fn l2_clocks(self) -> f64 {
        match self {
            Self::Line => 2.21,
            Self::Sector => 2.47,
            Self::HalfSector => 3.53,
        }
    }
}

/// The busiest block's way through K, in the kernel's order of the operands.
struct MainLoop {
    dtype: Dtype,
    promotes: bool,
    shape: Shape,
    k_major: [bool; 2],
    tile: Tile,
    cluster: Cluster,
    /// The rows of A and columns of B in a stage.
    a_rows: usize,
    b_rows: usize,
    ring_stages: usize,
    stages: usize,
    /// The share of the SMs that have a block.
    busy: f64,
}

/// The largest of some limits, and more where others come near it. A higher `sharpness` is nearer the plain maximum.
fn soft_max(limits: &[f64], sharpness: i32) -> f64 {
    limits.iter().map(|limit| limit.powi(sharpness)).sum::<f64>().powf(1.0 / f64::from(sharpness))
}

impl MainLoop {
    /// The time to request a block's share of a stage, at so many clocks per row.
    fn requests(&self, per_row: fn(Alignment) -> f64) -> f64 {
        let Shape { m, n, k } = self.shape;
        let of = |k_major: bool, side: usize, rows: usize, sharers: usize| {
            let alignment = Alignment::of(if k_major { k } else { side }, self.dtype);
            rows.min(side) as f64 / sharers as f64 * per_row(alignment)
        };
        let [a_k_major, b_k_major] = self.k_major;
        of(a_k_major, m, self.a_rows, self.cluster.n) + of(b_k_major, n, self.b_rows, self.cluster.m)
    }

    fn stage(&self) -> f64 {
        let Tile { m, n, consumers } = self.tile;
        // A lone consumer leaves the tensor cores idle while it adds up its partial sums.
        let tensor = (m * n) as f64 / 32.0 * if self.promotes && consumers == 1 { 1.5 } else { 1.0 };
        let shared_memory = 0.72 * (m / 64 * (64 + n) + (m + self.b_rows) / 2) as f64;
        let into_sm = 1.73 * (self.a_rows + self.b_rows) as f64;
        let latency = 2360.0 / self.ring_stages as f64;
        let barriers = 200.0;
        let l2 = self.requests(Alignment::l2_clocks) * self.busy;
        let limits =
            [tensor, shared_memory, into_sm, latency, barriers, l2, self.requests(Alignment::tma_clocks)];
        // Traffic that is not the limit still draws power, which the clock pays for.
        soft_max(&limits, 8) + 0.205 * l2
    }

    /// From the launch to the last multiplication.
    fn clocks(&self) -> f64 {
        let Shape { m, n, k } = self.shape;
        let bytes = (m + n) as f64 * k as f64 * self.dtype.bytes() as f64
            + m as f64 * n as f64 * self.dtype.output().bytes() as f64;
        LAUNCH + soft_max(&[self.stages as f64 * self.stage(), bytes / DRAM_BYTES_PER_CLOCK], 3)
    }

    /// The elements of a tile that lie inside C.
    fn outputs(&self) -> f64 {
        (self.tile.m.min(self.shape.m) * self.tile.n.min(self.shape.n)) as f64
    }
}

pub fn of_persistent(config: &Config, spec: GpuSpec) -> f64 {
    let plan = config.plan(config.clusters_on(spec));
    let GemmSpec { dtype, shape, layout, .. } = config.operand_problem();
    let main_loop = MainLoop {
        dtype,
        promotes: config.promotes(),
        shape,
        k_major: layout.k_major(),
        tile: config.tile,
        cluster: config.cluster,
        a_rows: config.a_rows(),
        b_rows: config.b_rows(),
        ring_stages: config.stages,
        stages: plan.stages,
        busy: (plan.clusters * config.cluster_size()) as f64 / spec.sms as f64,
    };
    let stored = if config.splits > 1 { Dtype::Fp32 } else { dtype.output() };
    let per_byte = if Alignment::of(shape.n, stored) == Alignment::HalfSector { 0.075 } else { 0.05 };
    let exposed_stores = if config.late_store() { 1 } else { plan.waves };
    let stores = per_byte * main_loop.outputs() * (stored.bytes() * exposed_stores) as f64;
    let handovers = f64::from(plan.schedule.tail_parts) * (115.0 + 0.068 * main_loop.outputs());
    let partial_bytes = 4.0 * config.splits as f64 * shape.m as f64 * shape.n as f64;
    let sum_splits = if config.splits > 1 { 2500.0 + partial_bytes / DRAM_BYTES_PER_CLOCK } else { 0.0 };
    main_loop.clocks() + 940.0 * plan.waves as f64 + stores + handovers + sum_splits
}

pub fn of_one_tile(variant: &OneTile, spec: GpuSpec) -> f64 {
    let waves = variant.waves(spec);
    let resident = resident_clusters(spec, variant.cluster_size()) * variant.cluster_size();
    let main_loop = MainLoop {
        dtype: variant.problem.dtype,
        promotes: false,
        shape: variant.shape(),
        k_major: variant.k_major(),
        tile: variant.tile,
        cluster: variant.cluster,
        a_rows: variant.a_rows(),
        b_rows: variant.b_rows(),
        // As many as fit: the variant has fewer only where they hold the whole of K.
        ring_stages: spec.shared_bytes / ((variant.tile.m + variant.b_rows()) * STAGE_WIDTH),
        stages: waves * variant.depth(),
        busy: variant.blocks().min(resident) as f64 / spec.sms as f64,
    };
    let output = match variant.splits {
        1 => 0.129 * main_loop.outputs(),
        _ if variant.through_l2 => 2080.0 + 0.359 * main_loop.outputs(),
        splits => 198.0 * splits as f64 + 0.309 * main_loop.outputs(),
    };
    main_loop.clocks() + waves as f64 * (1570.0 + output)
}
