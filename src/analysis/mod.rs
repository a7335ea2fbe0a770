//! Pure functions of a report's results and ranks.

mod advice;
pub mod compare;
mod energy;
mod expected;
mod findings;
mod hardware;
mod launch;
mod merge;
mod network;
mod outliers;
mod pop;
pub mod predict;
pub mod roofline;
mod scaling;

pub use expected::Expected;
pub use merge::merge;
pub use outliers::standings;

use crate::report::Report;

/// What a machine is judged by.
pub struct Criteria {
    /// How much longer than its like a rank or link may take, as a share.
    pub tolerance: f64,
    pub expected: Expected,
}

/// Recomputes everything in a report that is derived.
pub fn analyse(report: &mut Report, criteria: &Criteria) {
    roofline::complete(report);
    for record in &mut report.results {
        energy::complete(record);
        record.pop = pop::trees(&report.ranks, &record.times).map(Box::new);
    }
    report.scaling = scaling::series(&report.ranks, &report.results);
    report.findings = findings::find(report, criteria);
}
