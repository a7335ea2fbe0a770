//! A tensor-parallel layer, forward and backward, on every disjoint group of one size at once. A group may hold
//! several data-parallel replicas of the layer.
//!
//! `layer` describes the step. `execute` runs it on a device, `trial` chooses an overlap and times it beside its
//! baselines, and `figures` turns the samples into a record.

mod execute;
mod figures;
mod trial;

use anyhow::Result;

use self::execute::Footprint;
use super::{Benchmark, Experiment, Experiments, harness::Session};
use crate::{
    cluster::comm,
    flags::LayerOptions,
    layer::{JobInfo, LayerRun, WIDEST_BY_DEFAULT},
    report::Record,
    types::{DeviceKind, Overlap, Sizes, Transport},
};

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
    let ranks = Some(Sizes(vec![session.nodes.ranks().min(WIDEST_BY_DEFAULT)]));
    Options { ranks, ..Options::default() }.experiments(session)
}

impl Experiment for LayerRun {
    fn planned(&self) -> Vec<Record> {
        vec![self.record()]
    }

    fn bytes(&self) -> usize {
        if self.require_divisible().is_err() {
            return 0;
        }
        let Footprint { device, host } = Footprint::of(&self.candidate_schedules());
        if self.device == DeviceKind::Cpu { device.saturating_add(host) } else { device }
    }

    fn work_identity(&self) -> Option<Record> {
        Some(self.work_identity())
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        session.world.all.agree_to_run(self.require_divisible())?;
        let groups = session.groups(if self.is_emulated() { 1 } else { self.ranks() });
        let measured = session.rejoin(groups.as_ref().map(|groups| self.measure(session, groups)))?;
        let collected = session.collect(self.record(), measured);
        Ok(collected.map(|collected| self.complete(session, collected)).into_iter().collect())
    }
}
