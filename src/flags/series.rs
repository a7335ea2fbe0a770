//! The flags that make a scaling series of a layer. `scale` and `predict` share them.

use anyhow::Result;
use itertools::iproduct;

use super::LayerOptions;
use crate::{
    error::usage,
    layer::{JobInfo, LayerRun},
    types::{Overlap, ScalingMode, Sizes},
};

const WIDEST: usize = 1024;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct SeriesOptions {
    /// The layer's width: larger groups are data-parallel replicas of it. Strong scaling divides --tokens among the
    /// replicas, and weak scaling gives them to each
    #[arg(long, value_name = "W", value_parser = Sizes::counts_up_to::<WIDEST>, conflicts_with = "emulate_ranks")]
    pub tp: Option<Sizes>,
    #[command(flatten)]
    pub layer: LayerOptions,
}

impl SeriesOptions {
    /// The points of every series, one series after another. Without `ranks`, the groups have the sizes that
    /// `usual_sizes` gives for a value of `--tp`.
    pub fn points(
        &self,
        job: &JobInfo,
        modes: &[ScalingMode],
        ranks: &Option<Sizes>,
        usual_sizes: impl Fn(Option<usize>) -> Vec<usize>,
    ) -> Result<Vec<LayerRun>> {
        let mut points = Vec::new();
        for tp in self.tp.as_ref().map_or(vec![None], |widths| widths.0.iter().copied().map(Some).collect()) {
            tp.map_or(Ok(()), |tp| job.require_ranks("--tp", tp))?;
            let series = self.layer.runs(job, Overlap::Backward, ranks, &usual_sizes(tp))?;
            for (runs, &mode) in iproduct!(&series, modes) {
                let scaled = runs.iter().map(|run| run.scaled(mode)).collect();
                points.extend(match tp {
                    Some(tp) => self.replicated(scaled, tp)?,
                    None => scaled,
                });
            }
        }
        Ok(points)
    }

    /// Divides each group that is wider than `tp` into replicas. A default batch grows until each has a part of it.
    fn replicated(&self, mut series: Vec<LayerRun>, tp: usize) -> Result<Vec<LayerRun>> {
        let most_replicas = series.iter().map(|run| run.width / tp).max().unwrap_or(1);
        for run in &mut series {
            let ranks = run.width;
            if ranks > tp && !ranks.is_multiple_of(tp) {
                usage!("--ranks {ranks} is no whole number of replicas of --tp {tp}: use a multiple of {tp}");
            }
            run.tp = Some(tp);
            run.width = ranks.min(tp);
            run.replicas = ranks / run.width;
            if run.mode == Some(ScalingMode::Strong) && !self.layer.are_tokens_given() {
                run.layer.tokens =
                    run.layer.tokens.max(most_replicas.saturating_mul(run.layer.sample_tokens()));
            }
        }
        Ok(series)
    }
}
