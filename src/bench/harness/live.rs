//! What a long case shows while it runs: its rate, and a wrong result as soon as there is one.

use super::check::Checked;
use crate::{
    cluster::world::{launcher, tell_root},
    profiling::progress,
    report::{Check, Record, Status, case::Amount},
    types::units::{byte_rate, flop_rate},
};

/// One rank's part in a case that may be stopped before it ends.
pub struct Live {
    planned: Record,
    rank: usize,
    is_wrong: bool,
}

impl Live {
    pub fn new(planned: Record, rank: usize) -> Self {
        Self { planned, rank, is_wrong: false }
    }

    /// Call it after each sample, with the `seconds` of one operation and the worst check so far.
    ///
    /// The first wrong result is printed, and rank 0 saves it.
    pub fn sampled(&mut self, seconds: f64, checked: &Checked, reason: Option<String>) {
        let rate = match self.planned.work() {
            Some(Amount::Flops(flops)) => flop_rate(flops / seconds),
            Some(Amount::Bytes(bytes)) => byte_rate(bytes / seconds),
            None => String::new(),
        };
        let mark = if checked.passed() { "" } else { " and wrong results" };
        progress::show_rate(self.planned.device, format!("{rate}{mark}"));
        if checked.passed() || self.is_wrong {
            return;
        }
        self.is_wrong = true;
        let reason = reason.unwrap_or_else(|| checked.reason());
        tracing::warn!(
            "rank {} on {}: {} is wrong: {reason}",
            self.rank,
            launcher::host(),
            self.planned.name
        );
        let Checked { error, limit, coverage, .. } = *checked;
        let record = Record {
            status: Status::Failed,
            reason: Some(reason),
            rank_count: 1,
            members: [self.rank].into_iter().collect(),
            check: Some(Check { error, limit, coverage, failed_ranks: vec![self.rank] }),
            ..self.planned.clone()
        };
        if let Err(error) = tell_root(serde_json::to_string(&record).expect("plain data serialises")) {
            tracing::warn!("the report will have that only once the case ends: {error}");
        }
    }
}
