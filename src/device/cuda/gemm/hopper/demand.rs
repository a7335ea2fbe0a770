//! What the variants that TMA feeds demand of the GPU, for the cost model.

use super::{
    config::Config,
    one_tile::OneTile,
    tile::{Tile, resident_clusters},
    tma::STAGE_WIDTH,
};
use crate::{
    device::{
        Matrix,
        cuda::{
            architecture::GpuSpec,
            gemm::{
                GemmSpec,
                cost::{Demand, Family, Term, outputs},
            },
        },
    },
    types::{Cluster, Dtype, Shape},
};

/// The busiest block's way through K, in the kernel's order of the operands.
struct MainLoop {
    problem: GemmSpec,
    /// The operands that are transposed first, in the problem's order.
    repacked: [bool; 2],
    /// Whether a consumer waits for its arithmetic in every stage.
    waits: bool,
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

impl MainLoop {
    fn demand(&self) -> Demand {
        let Tile { m, n, consumers } = self.tile;
        let dtype = self.problem.dtype;
        let family = match dtype {
            Dtype::Fp64 => Family::Dmma,
            Dtype::Tf32 => Family::WgmmaTf32,
            Dtype::Fp8 if self.problem.scaling.is_none() => Family::WgmmaFp8,
            _ => Family::Wgmma,
        };
        let math = (m * n) as f64 / 32.0;
        let read = if dtype == Dtype::Fp64 { 2 * m + 4 * n } else { m / 64 * (64 + n) };
        let mut demand = Demand::new(family, self.problem, self.stages)
            .and(Term::Math, math)
            .and(Term::LoneMath, if self.waits && consumers == 1 { math } else { 0.0 })
            .and(Term::Read, read as f64)
            .and(Term::Bubble, f64::from(self.waits))
            .and(Term::SharedMemoryLine, (read + (m + self.b_rows) / 2) as f64)
            .and(Term::LineIntoSm, (self.a_rows + self.b_rows) as f64)
            .and(Term::Latency, 1.0 / self.ring_stages as f64)
            .and(Term::Barriers, 1.0);
        for (k_major, side, rows, sharers) in [
            (self.k_major[0], self.shape.m, self.a_rows, self.cluster.n),
            (self.k_major[1], self.shape.n, self.b_rows, self.cluster.m),
        ] {
            let lines = rows.min(side) as f64 / sharers as f64;
            demand = demand.requesting(lines, if k_major { self.shape.k } else { side }, dtype, self.busy);
        }
        let [a, b] =
            self.problem.repack_scratch(self.repacked).map(|(size, dtype)| Matrix::footprint(size, dtype));
        demand.with_pass(a.saturating_add(b).saturating_mul(2))
    }
}

pub fn of_persistent(config: &Config, spec: GpuSpec) -> Demand {
    let plan = config.plan(config.clusters_on(spec));
    let GemmSpec { dtype, shape, layout, .. } = config.operand_problem();
    let main_loop = MainLoop {
        problem: config.problem,
        repacked: config.repacked(),
        waits: config.problem.promotes() || config.is_fp64(),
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
    let outputs = outputs(config.tile.m, config.tile.n, shape);
    let stored = if config.splits > 1 { Dtype::Fp32 } else { dtype.output() };
    // Rows that start in the middle of a sector take half as long again to store.
    let straddling = if Matrix::footprint([1, shape.n], stored).is_multiple_of(32) { 1.0 } else { 1.5 };
    let exposed_stores = if config.late_store() { 1 } else { plan.waves };
    let handovers = f64::from(plan.schedule.tail_parts);
    (main_loop.demand().and(Term::NextTile, plan.waves as f64))
        .and(Term::StoreByte, straddling * outputs * (stored.bytes() * exposed_stores) as f64)
        .and(Term::Handover, handovers)
        .and(Term::HandoverElement, handovers * outputs)
        .with_pass(if config.splits > 1 { 4 * config.splits * shape.m * shape.n } else { 0 })
}

pub fn of_one_tile(variant: &OneTile, spec: GpuSpec) -> Demand {
    let resident = resident_clusters(spec, variant.cluster_size()) * variant.cluster_size();
    let problem = variant.problem;
    let main_loop = MainLoop {
        problem,
        repacked: variant.repacked(),
        waits: problem.promotes() || problem.dtype == Dtype::Fp64 || variant.has_a_in_registers(),
        shape: variant.shape(),
        k_major: variant.k_major(),
        tile: variant.tile,
        cluster: variant.cluster,
        a_rows: variant.a_rows(),
        b_rows: variant.b_rows(),
        // As many as fit: the variant has fewer only where they hold the whole of K.
        ring_stages: spec.shared_bytes / ((variant.tile.m + variant.b_rows()) * STAGE_WIDTH),
        stages: variant.waves(spec) * variant.depth(),
        busy: variant.blocks().min(resident) as f64 / spec.sms as f64,
    };
    let waves = variant.waves(spec) as f64;
    let outputs = waves * outputs(variant.tile.m, variant.tile.n, variant.shape());
    let demand = main_loop.demand().and(Term::NewBlock, waves);
    match variant.splits {
        1 => demand.and(Term::StoreElement, outputs),
        _ if variant.through_l2 => demand.and(Term::SplitInL2, waves).and(Term::SplitInL2Element, outputs),
        splits => {
            demand.and(Term::SplitInShared, waves * splits as f64).and(Term::SplitInSharedElement, outputs)
        }
    }
}
