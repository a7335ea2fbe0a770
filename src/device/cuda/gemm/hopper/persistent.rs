//! Launching the persistent kernels: `kernels/gemm/wgmma.cu`, and `dmma.cu` for fp64.

use std::rc::Rc;

use anyhow::Result;
use cudarc::driver::sys::CUtensorMap;

use super::{
    config::{Config, Schedule},
    rung,
    tma::{self, Promotion},
};
use crate::{
    device::{
        Gemm, Launch, Matrix, Parts,
        cuda::{
            compiler::Source,
            context::Context,
            gemm::{
                Variant, epilogue,
                signalled::{Flags, SignalledLaunch, Tiling},
                support::{Pipeline, repack, scratch, sum_splits},
            },
            launch::KernelLaunch,
        },
    },
    report::Resolved,
    types::{Layout, Shape},
};

impl Config {
    /// The maps of A and B. Each block of a cluster loads its part of an operand that they share.
    fn operand_maps(&self, a: &Matrix, b: &Matrix) -> Result<[CUtensorMap; 2]> {
        let [a_k_major, b_k_major] = self.operand_problem().layout.k_major();
        // A wide fetch also brings in the next stage. That is wasted at the end of a split, and on rows that straddle lines.
        let on_lines = [a, b]
            .iter()
            .all(|operand| (operand.raw().pitch * operand.dtype().bytes()).is_multiple_of(tma::STAGE_WIDTH));
        let promotion = if self.splits == 1 && on_lines { Promotion::TwoLines } else { Promotion::Line };
        let a_rows = if a_k_major { self.a_rows() } else { self.bk() };
        let b_rows = if b_k_major { self.tile.n } else { self.bk() };
        Ok([
            tma::operand_map(a, a_rows / self.cluster.n, promotion)?,
            tma::operand_map(b, b_rows / self.cluster.m, promotion)?,
        ])
    }

    /// This configuration as a signalled GEMM, unless K is split, or repacking would read A before it has arrived.
    fn with_signals(&self) -> Option<Self> {
        Some(Self { signalled: true, ..*self })
            .filter(|with_signals| with_signals.is_valid() && self.problem.layout != Layout::Tn)
    }

    fn launch(&self, context: &Rc<Context>, gemm: &Gemm, flags: Option<&Flags>) -> Result<Rc<dyn Launch>> {
        let problem = self.problem;
        let size = self.cluster_size();
        let c = &gemm.c;
        let name = if self.is_fp64() { "gemm_dmma" } else { "gemm_wgmma" };
        let kernel =
            KernelLaunch::new(context, &self.source(), name, self.threads())?.shared(self.shared_bytes())?;
        let resident = if size > 1 { kernel.resident_clusters(size)? } else { usize::MAX };
        let plan = self.plan(self.clusters_on(context.spec).min(resident));
        let handovers = (plan.schedule.tail_tiles * plan.schedule.tail_parts) as usize * size;
        let sums = if self.splits > 1 {
            [self.splits * c.rows(), c.cols()]
        } else {
            [handovers, self.tile.m * self.tile.n]
        };
        let [for_a, for_b] = problem.repack_scratch(self.repacked());
        let [sums, for_a, for_b] = scratch(context, [(sums, problem.dtype.accumulator()), for_a, for_b])?;

        let mut steps = Vec::new();
        let [a, b] = repack(context, gemm, [for_a, for_b], &mut steps)?;
        let kernel =
            self.operand_maps(&a, &b)?.into_iter().fold(kernel, KernelLaunch::arg).keep([a, b, c.clone()]);
        let kernel = if self.is_fp64() {
            kernel.matrix(c)
        } else {
            kernel.arg(tma::result_map(c, 16, self.chunk_bytes())?)
        };
        let partials = if self.splits > 1 { sums.part(0..c.rows(), 0..c.cols()) } else { sums.clone() };
        let schedule = Schedule { group: flags.map_or(plan.schedule.group, Flags::band), ..plan.schedule };
        let kernel =
            kernel.arg(schedule).matrix(&partials).arg(context.flags(handovers * 4 * self.tile.consumers));
        let kernel = if self.is_fp64() {
            kernel
        } else {
            let kernel = epilogue::matrices(gemm).into_iter().fold(kernel, KernelLaunch::matrix);
            let inverse_scale = |operand: usize| Some(&gemm.scaling.as_ref()?.inverse_scales[operand]);
            let scalars = [inverse_scale(0), inverse_scale(1), epilogue::maximum(gemm)];
            Flags::pass(flags, scalars.into_iter().fold(kernel, KernelLaunch::optional_pointer))
        };
        let kernel = kernel.with_pdl().blocks(plan.clusters * size)?;
        let resolved = Resolved {
            kernel: Some(rung(problem.dtype)),
            tile: Some(Shape::new(self.tile.m, self.tile.n, self.bk())),
            stages: Some(self.stages),
            cluster: Some(self.cluster),
            split_k: Some(self.splits),
            fused_epilogue: self.epilogue.map(|_| true),
            ..kernel.resolved()
        };
        steps.push(Rc::new(kernel));
        if self.splits > 1 {
            steps.push(sum_splits(context, problem, &sums, c)?);
        }
        Ok(Rc::new(Pipeline { steps, resolved }))
    }
}

impl Variant for Config {
    fn name(&self) -> String {
        let tail = if self.shared_tail { "-tail" } else { "" };
        let fused = if self.epilogue.is_some() { "-fused" } else { "" };
        format!(
            "{}-{}x{}-cluster{}-stages{}-split{}{tail}{fused}",
            rung(self.problem.dtype),
            self.tile.m,
            self.tile.n,
            self.cluster,
            self.stages,
            self.splits
        )
    }

    fn sources(&self) -> Vec<Source> {
        let summing = (self.splits > 1).then(|| self.problem.sum_splits_source());
        let repacking = self.repacked().contains(&true).then(|| self.problem.transpose_source());
        [Some(self.source()), summing, repacking].into_iter().flatten().collect()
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
        let Some(config) = self.with_signals() else { return Ok(None) };
        // Each consumer warp counts for itself.
        let counts = self.tiles()[1] * self.cluster.n * 4 * self.tile.consumers;
        let tiling =
            Tiling { rows: self.problem.shape.m, block_rows: self.tile.m, cluster: self.cluster.m, counts };
        let flags = Flags::new(
            context,
            parts,
            tiling,
            config.plan(config.clusters_on(context.spec)).schedule.group as usize,
        )?;
        Ok(Some(SignalledLaunch { launch: config.launch(context, gemm, Some(&flags))?, flags }))
    }

    #[cfg(test)]
    fn signalled_source(&self) -> Option<Source> {
        self.with_signals().map(|config| config.source())
    }
}
