//! The layer on groups of growing size. `figures` turns the results into scaling series.

use anyhow::Result;
use clap::ValueEnum;
use itertools::Itertools;

use super::{Benchmark, Experiments, harness::Session, tp::job_info};
use crate::{
    flags::{LayerOptions, SeriesOptions},
    layer::{LayerRun, WIDEST_BY_DEFAULT},
    types::{Regime, ScalingMode, Sizes, group_sizes, or_default},
};

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// What stays fixed. In weak scaling without --tp, --ffn and the heads are each rank's shard [default: strong,weak]
    #[arg(long, value_delimiter = ',')]
    mode: Vec<ScalingMode>,
    /// Ranks in each group [default: powers of two and all ranks, up to 16; with --tp, W times those, without a limit]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    ranks: Option<Sizes>,
    #[command(flatten)]
    series: SeriesOptions,
}

/// The powers of two below `most`, and `most`.
fn doubling(most: usize) -> Vec<usize> {
    (0..=most.ilog2()).map(|power| 1 << power).chain([most]).dedup().collect()
}

fn usual_sizes(ranks: usize, tp: Option<usize>) -> Vec<usize> {
    match tp {
        Some(tp) => doubling((ranks / tp).max(1)).into_iter().map(|replicas| replicas * tp).collect(),
        None => doubling(ranks.min(WIDEST_BY_DEFAULT)),
    }
}

impl Options {
    fn points(&self, session: &Session) -> Result<Vec<LayerRun>> {
        let modes = or_default(&self.mode, ScalingMode::value_variants());
        self.series
            .points(&job_info(session), &modes, &self.ranks, |tp| usual_sizes(session.nodes.ranks(), tp))
    }
}

fn experiments(points: impl IntoIterator<Item = LayerRun>) -> Experiments {
    points.into_iter().map(|run| Box::new(run) as _).collect()
}

impl Benchmark for Options {
    fn experiments(&self, session: &Session) -> Result<Experiments> {
        self.points(session).map(experiments)
    }
}

/// The default layer in both modes, the block's strong scaling at the widths that its heads allow, and its replicas.
pub fn suite(session: &Session) -> Result<Experiments> {
    let series = SeriesOptions { tp: None, layer: LayerOptions::block() };
    let mut blocks = Options { mode: vec![ScalingMode::Strong], ranks: None, series }.points(session)?;
    blocks.retain(|run| run.require_divisible().is_ok());
    let replicas = replicas_on_nodes(&blocks[0], session.nodes.widest(), session.nodes.ranks());
    Ok(experiments([Options::default().points(session)?, blocks, replicas].concat()))
}

/// Weak scaling of a `block` as wide as a `node`, or as the largest part of one that its heads allow, up to the whole
/// job. The network is what it measures, so it does not wait for the GPUs to heat up.
fn replicas_on_nodes(block: &LayerRun, node: usize, ranks: usize) -> Vec<LayerRun> {
    if ranks == node {
        return Vec::new();
    }
    let block = LayerRun { mode: Some(ScalingMode::Weak), regime: Regime::Burst, ..block.clone() };
    let parts = (1..=node).rev().filter(|&width| node.is_multiple_of(width));
    let mut replicas = parts.map(|width| LayerRun { tp: Some(width), width, ..block.clone() });
    let one = replicas.find(|run| run.require_divisible().is_ok()).expect("one rank can hold all heads");
    let sizes = group_sizes(node, ranks).into_iter().map(|size| size / one.width).dedup();
    sizes.map(|replicas| LayerRun { replicas, ..one.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widths_double_and_end_on_all_ranks_up_to_sixteen() {
        assert_eq!(usual_sizes(1, None), [1]);
        assert_eq!(usual_sizes(4, None), [1, 2, 4]);
        assert_eq!(usual_sizes(12, None), [1, 2, 4, 8, 12]);
        assert_eq!(usual_sizes(4000, None), [1, 2, 4, 8, 16]);
    }

    #[test]
    fn replicas_double_and_end_on_as_many_as_the_job_holds() {
        assert_eq!(usual_sizes(4, Some(4)), [4]);
        assert_eq!(usual_sizes(83, Some(4)), [4, 8, 16, 32, 64, 80]);
    }
}
