//! What holds in every report that tpbench writes, so that `verdict` and `render` can rely on it.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, de::IgnoredAny};

use super::{Check, Kind, Record, Report, Status, case::LayerCase};
use crate::types::IdSet;

/// Eight times as many as Linux supports.
const MOST_CPUS: usize = 1 << 16;
const UNKNOWN_RANK: &str = "it names a rank that the report does not have";

/// A report's version, and its sets of numbers as text. Those are checked before a range such as `0-16777216` is expanded.
#[derive(Deserialize)]
pub(super) struct Outline {
    pub schema: u32,
    pub kind: Option<IgnoredAny>,
    ranks: Vec<RankOutline>,
    results: Vec<RecordOutline>,
}

#[derive(Deserialize)]
struct RankOutline {
    cpus: String,
}

#[derive(Deserialize)]
struct RecordOutline {
    case: String,
    members: String,
    worst: Option<WorstOutline>,
}

#[derive(Deserialize)]
struct WorstOutline {
    members: String,
}

impl Outline {
    pub(super) fn validate(&self) -> Result<()> {
        let highest = |text: &str| IdSet::highest_in(text).map_err(anyhow::Error::msg);
        for rank in &self.ranks {
            if let Some(cpu) = highest(&rank.cpus)?.filter(|&cpu| cpu >= MOST_CPUS) {
                bail!("a rank has CPU {cpu}, and the limit is {MOST_CPUS} CPUs");
            }
        }
        for RecordOutline { case, members, worst } in &self.results {
            for set in worst.iter().map(|worst| &worst.members).chain([members]) {
                let ranks = self.ranks.len();
                ensure!(
                    highest(set)? < Some(ranks),
                    "{case}: {UNKNOWN_RANK}, in members {set} of {ranks} ranks"
                );
            }
        }
        Ok(())
    }
}

pub(super) fn validate(report: &mut Report) -> Result<()> {
    let ranks = report.ranks.len();
    ensure!(
        report.ranks.iter().enumerate().all(|(index, rank)| rank.rank == index),
        "its ranks are not numbered from 0 in order"
    );
    let mut numbered = ranks;
    ensure!(report.trace.is_some() == (report.kind == Kind::Trace), "its kind does not fit its trace");
    if let Some(trace) = &report.trace {
        let is_whole = trace.step_seconds() > 0.0 && trace.steps.iter().all(|step| !step.ranks.is_empty());
        ensure!(is_whole, "its trace has no step, or one without a time or without ranks");
        numbered = trace.ranks.last().context("its trace has no ranks")?.time.rank.saturating_add(1);
    }
    for finding in report.run.notes.iter().chain(&report.findings) {
        ensure!(
            finding.ranks.iter().all(|&rank| rank < numbered),
            "finding {}: {UNKNOWN_RANK}",
            finding.code
        );
    }
    ensure!(
        report.plan.as_ref().is_none_or(|plan| plan.model.is_valid()),
        "its plan's model has an impossible size"
    );
    let mut roofs = report.roofs.compute.values().chain(report.roofs.memory.values());
    ensure!(roofs.all(|roof| roof.rate >= 0.0), "a roof is negative");
    for record in &mut report.results {
        validate_record(record, ranks).with_context(|| record.name.clone())?;
    }
    Ok(())
}

fn validate_record(record: &mut Record, ranks: usize) -> Result<()> {
    ensure!(record.lone_ranks().all(|rank| *rank < ranks), UNKNOWN_RANK);
    let model = record.case.of::<LayerCase>().and_then(|case| case.model_config);
    ensure!(model.is_none_or(|model| model.is_valid()), "its model_config has an impossible size");
    let width = record.seconds.map(|_| record.rank_count);
    let is_valid = record.case.of::<LayerCase>().is_none_or(|case| case.has_valid_block(width));
    ensure!(is_valid, "its seq_len and heads are missing, or do not fit its tokens and ranks");
    let mut layers = record.case.of::<LayerCase>().into_iter().zip(width);
    ensure!(
        layers.all(|(case, ranks)| case.has_whole_replicas(ranks)),
        "its tp does not fit its tokens and ranks"
    );
    if let Some(time) = times(record).find(|&time| time <= 0.0) {
        bail!("it has a time of {time} s, and times must be positive");
    }
    let has_run = matches!(record.status, Status::Passed | Status::Failed) && record.seconds.is_some();
    let members = record.members.len();
    ensure!(!has_run || members > 0, "it has times but no members");
    ensure!(!has_run || record.rank_count > 0, "it has times, but its rank_count is 0");
    let require_one_each = |list: &str, entries: usize, is_optional: bool| {
        let fits = entries == members || (entries == 0 && is_optional);
        ensure!(fits, "per_rank.{list} has {entries} entries for {members} members");
        Ok(())
    };
    require_one_each("seconds", record.per_rank.seconds.len(), !has_run)?;
    require_one_each("telemetry", record.per_rank.telemetry.len(), true)?;
    record.check.as_ref().filter(|_| record.status == Status::Passed).map_or(Ok(()), require_pass)
}

/// Every time in a record that a rate or a ratio divides by.
fn times(record: &Record) -> impl Iterator<Item = f64> {
    (record.seconds.iter().flat_map(|seconds| [seconds.median, seconds.mean, seconds.min, seconds.p95]))
        .chain(record.worst.iter().map(|worst| worst.seconds))
        .chain(record.per_rank.seconds.iter().copied())
        .chain(record.pairs.iter().map(|pair| pair.seconds))
        .chain(record.times.iter().map(|times| times.elapsed))
        .chain(record.metrics.rank_mean_seconds)
        .chain(record.metrics.in_place_seconds)
}

fn require_pass(Check { error, limit, failed_ranks, .. }: &Check) -> Result<()> {
    let error =
        error.context("it is marked as passed, but has no error, which means that its result held NaN")?;
    ensure!(
        error <= *limit,
        "it is marked as passed, but its error of {error:e} is over its limit of {limit:.2e}"
    );
    ensure!(failed_ranks.is_empty(), "it is marked as passed, but has failed_ranks");
    Ok(())
}
