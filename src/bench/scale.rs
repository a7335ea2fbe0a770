//! The layer on groups of growing width. `figures` turns the results into scaling series.

use anyhow::Result;
use clap::ValueEnum;
use itertools::{Itertools, iproduct};

use super::{
    Benchmark, Experiments,
    harness::Session,
    tp::{WIDEST_IN_SUITE, job_info},
};
use crate::{
    flags::LayerOptions,
    types::{Overlap, ScalingMode, Sizes, or_default},
};

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// What stays fixed. In weak scaling, --ffn and the heads are each rank's shard [default: strong,weak]
    #[arg(long, value_delimiter = ',')]
    mode: Vec<ScalingMode>,
    /// Group widths [default: powers of two and all ranks, up to 16]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    ranks: Option<Sizes>,
    #[command(flatten)]
    layer: LayerOptions,
}

fn default_widths(ranks: usize) -> Vec<usize> {
    let widest = ranks.min(WIDEST_IN_SUITE);
    (0..=widest.ilog2()).map(|power| 1 << power).chain([widest]).dedup().collect()
}

impl Benchmark for Options {
    fn experiments(&self, session: &Session) -> Result<Experiments> {
        let series = self.layer.runs(
            &job_info(session),
            Overlap::Backward,
            &self.ranks,
            &default_widths(session.nodes.ranks()),
        )?;
        let mut cases = Experiments::new();
        for (runs, mode) in iproduct!(series, or_default(&self.mode, ScalingMode::value_variants())) {
            cases.extend(runs.iter().map(|run| Box::new(run.scaled(mode)) as _));
        }
        Ok(cases)
    }
}

/// The default layer in both modes, and the block's strong scaling at the widths that its heads allow.
pub fn suite(session: &Session) -> Result<Experiments> {
    let mut cases = Options::default().experiments(session)?;
    let widths = default_widths(session.nodes.ranks());
    let runs = LayerOptions::block().runs(&job_info(session), Overlap::Backward, &None, &widths)?;
    let possible = runs.iter().flatten().filter(|run| run.require_even_heads().is_ok());
    cases.extend(possible.map(|run| Box::new(run.scaled(ScalingMode::Strong)) as _));
    Ok(cases)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widths_double_and_end_on_all_ranks_up_to_sixteen() {
        assert_eq!(default_widths(1), [1]);
        assert_eq!(default_widths(4), [1, 2, 4]);
        assert_eq!(default_widths(12), [1, 2, 4, 8, 12]);
        assert_eq!(default_widths(4000), [1, 2, 4, 8, 16]);
    }
}
