//! A layer at one width as an experiment.

use anyhow::Result;

use super::execute::Footprint;
use crate::{
    bench::{Experiment, harness::Session},
    layer::LayerRun,
    report::Record,
    types::DeviceKind,
};

impl Experiment for LayerRun {
    fn planned(&self) -> Vec<Record> {
        vec![self.record()]
    }

    fn bytes(&self) -> usize {
        if self.require_even_heads().is_err() {
            return 0;
        }
        let Footprint { device, host } = Footprint::of(&self.candidate_schedules());
        if self.device == DeviceKind::Cpu { device.saturating_add(host) } else { device }
    }

    fn work_identity(&self) -> Option<Record> {
        Some(self.work_identity())
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        session.world.all.agree_to_run(self.require_even_heads())?;
        let width = if self.is_emulated() { 1 } else { self.width };
        let groups = session.groups(width);
        let replicas = self.whole_layer().block.map_or(1, |block| block.kv_replicas(width));
        let replicas = groups
            .as_deref()
            .filter(|_| 1 < replicas && replicas < width)
            .map(|groups| groups.parts(replicas));
        let measured = session
            .rejoin(groups.as_deref().map(|groups| self.measure(session, groups, replicas.as_deref())))?;
        let collected = session.collect(self.record(), measured);
        Ok(collected.map(|collected| self.complete(session, collected)).into_iter().collect())
    }
}
