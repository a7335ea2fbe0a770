//! A tensor-parallel layer, forward and backward, on every disjoint group of one width at once.
//!
//! `layer` describes the step. `execute` runs it on a device, `trial` chooses an overlap and times it beside its
//! baselines, and `figures` turns the samples into a record. `experiment` offers all that to the runner.

mod execute;
mod experiment;
mod figures;
mod trial;

use crate::{
    layer::{JobInfo, LayerOptions},
    platform::comm,
    types::{Overlap, Sizes, Transport},
};
use anyhow::Result;

use super::{Benchmark, Experiments, harness::Session};

/// The suite's widest group, so that it takes no longer on thousands of ranks.
pub const WIDEST_IN_SUITE: usize = 16;

/// The job as the layer's flags need to know it. All ranks must call it.
pub fn job_info(session: &Session) -> JobInfo {
    let lacks_nccl = session.lacks(comm::require(session.kind(), Transport::Nccl));
    JobInfo {
        device: session.kind(),
        size_class: session.size_class,
        sms: session.device().info().multiprocessors,
        // A dry run may list groups that are wider than the job.
        ranks: if session.settings.dry_run.is_some() { usize::MAX } else { session.nodes.ranks() },
        library: if lacks_nccl { Transport::Mpi } else { Transport::Nccl },
    }
}

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    layer: LayerOptions,
    /// Ranks in each group [default: all]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    ranks: Option<Sizes>,
}

impl Benchmark for Options {
    fn experiments(&self, session: &Session) -> Result<Experiments> {
        let runs =
            self.layer.runs(&job_info(session), Overlap::Best, &self.ranks, &[session.nodes.ranks()])?;
        Ok(runs.into_iter().flatten().map(|run| Box::new(run) as _).collect())
    }
}

pub fn suite(session: &Session) -> Result<Experiments> {
    let ranks = Some(Sizes(vec![session.nodes.ranks().min(WIDEST_IN_SUITE)]));
    Options { ranks, ..Options::default() }.experiments(session)
}
