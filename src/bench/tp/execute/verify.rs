//! The check of what a step left in its buffers.

use anyhow::Result;
use itertools::Itertools;

use super::StepBuffers;
use crate::{
    bench::{
        attention,
        harness::check::{Checked, Checker, Expectation, Oracle, Stored},
    },
    cluster::world::Group,
    layer::{Expected, Shard, Team},
    types::Dtype,
};

/// The results of a step together may take as long to check as so many GEMMs.
const GEMM_CHECKS: usize = 3;

impl StepBuffers<'_> {
    /// Compares with its formula every result that this rank can check alone, to the `limit` of its type. Returns the
    /// worst.
    pub fn verify(&self, limit: impl Fn(Dtype) -> f64) -> Result<Checked> {
        let stored = self.stored();
        let checker = self.checker(&stored);
        let results = self.data().results.iter();
        let mut checks: Vec<_> =
            results.map(|result| self.verify_one(&checker, result, &limit)).try_collect()?;
        for result in &self.data().exact {
            checks.push(self.verify_one(&checker, result, |_| 0.0)?);
        }
        let passes =
            self.step.schedule.operations.iter().filter_map(|operation| operation.action.attention());
        for backward in passes.filter(|pass| pass.gradients.is_some()) {
            checks.push(attention::check::check(self.context.device, &self.attention(backward))?);
        }
        checks.extend(self.verify_casts()?);
        // A rank of a narrow layer may hold nothing but padding.
        let nothing = || Checked::new(0.0, limit(self.step.schedule.buffers[0].dtype), "padding".into());
        Ok(checks.into_iter().reduce(Checked::worse).unwrap_or_else(nothing))
    }

    /// Compares the results that are sums `among` these `ranks`, all of which must call it. Returns the worst, if any.
    pub fn verify_sums(
        &self,
        among: Team,
        ranks: &Group,
        limit: impl Fn(Dtype) -> f64,
    ) -> Result<Option<Checked>> {
        let stored = self.stored();
        let checker = Checker { summed_over: Some(ranks), ..self.checker(&stored) };
        let mut checks = Vec::new();
        for sum in self.data().sums.iter().filter(|sum| sum.among == among) {
            let checked = self.verify_one(&checker, &sum.term, &limit)?;
            checks.extend(sum.is_delivered.then_some(checked));
        }
        Ok(checks.into_iter().reduce(Checked::worse))
    }

    /// The teams that have sums to compare. They are the same on all ranks.
    pub fn teams(&self) -> &[Team] {
        &self.data().teams
    }

    fn stored(&self) -> Vec<Stored> {
        let view = |shard: &Shard| Stored {
            name: shard.tensor.to_string(),
            matrix: self.shard(shard),
            first_row: shard.first_row,
            first_col: shard.first_col,
            col_step: shard.col_step,
        };
        self.data().stored.iter().map(view).collect()
    }

    fn checker<'b>(&'b self, stored: &'b [Stored]) -> Checker<'b> {
        let results = self.data().results.len() + self.data().sums.len();
        let oracle = Oracle { device: self.context.device, stored };
        Checker { oracle, checks: results.div_ceil(GEMM_CHECKS), summed_over: None }
    }

    fn verify_one(
        &self,
        checker: &Checker,
        result: &Expected,
        limit: impl Fn(Dtype) -> f64,
    ) -> Result<Checked> {
        let Expected { shard, formula } = result;
        let actual = self.shard(shard);
        // Damage to a result that is read back would spoil other ranks' references, and so blame them too.
        if self.data().stored.iter().all(|stored| stored.tensor != shard.tensor) {
            self.injector.damage_result(self.context.device, &actual)?;
        }
        let origin = [shard.first_row, shard.first_col];
        let actual = actual.every_nth_column(self.context.device, shard.col_step)?;
        let expectation =
            Expectation { name: &shard.tensor.to_string(), formula, origin, limit: limit(shard.slice.dtype) };
        Ok(expectation.verify_with(checker, &[&actual])?.remove(0))
    }
}
