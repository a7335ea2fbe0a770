//! Pure functions of a report's results and ranks.

pub mod compare;
mod energy;
mod findings;
mod launch;
mod merge;
mod outliers;
mod pop;
pub mod roofline;
mod scaling;

pub use merge::merge;

use crate::report::Report;

/// Recomputes everything in a report that is derived. A rank or link is slow from `tolerance` over its like.
pub fn analyse(report: &mut Report, tolerance: f64) {
    roofline::complete(report);
    for record in &mut report.results {
        energy::complete(record);
        record.pop = pop::trees(&report.ranks, &record.times).map(Box::new);
    }
    report.scaling = scaling::series(&report.results);
    report.findings = findings::find(report, tolerance);
}
