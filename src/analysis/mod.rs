//! Everything that is derived from reports, as pure functions.
//!
//! [`analyse`] fills in a report's derived parts. `energy`, `pop`, `roofline` and `scaling` add figures. `verdict` then
//! gives every host a status and the run its outcome, from the evidence that the other modules gather: `speed`
//! compares ranks and links with each other, `expected` compares them with published rates, `hardware` reads the
//! sensors, and `network` and `launch` recognise poor settings. [`merge`] joins several reports into one, `compare`
//! and `history` follow hardware from run to run, `predict` simulates what was not measured, and `plan` ranks the
//! layouts of a training job on those simulations.

mod advice;
mod charge;
pub mod compare;
mod coverage;
mod energy;
pub mod expected;
mod hardware;
pub mod history;
mod launch;
mod limit;
mod majority;
mod merge;
mod network;
pub mod plan;
mod pop;
pub mod predict;
pub mod roofline;
mod scaling;
pub mod speed;
mod tracked;
mod unused_rows;
mod verdict;

pub use merge::merge;
pub use verdict::{Criteria, Diagnosis, diagnose};

use crate::report::Report;

/// Recomputes everything in a report that is derived, including its outcome.
pub fn analyse(report: &mut Report, criteria: &Criteria) {
    roofline::complete(report);
    for record in &mut report.results {
        energy::complete(record);
        record.pop = pop::trees(&report.ranks, &record.times).map(Box::new);
    }
    report.scaling = scaling::series(&report.ranks, &report.results);
    verdict::judge(report, criteria);
}

/// Fills in the findings of a report that only shows where its ranks are bound.
pub fn analyse_placement(report: &mut Report) {
    report.findings = launch::find(&report.ranks);
}
