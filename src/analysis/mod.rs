//! Pure functions of a report's results and ranks.

mod energy;
mod findings;
mod launch;
mod pop;
pub mod roofline;
mod scaling;

use crate::report::Report;

/// Recomputes everything in a report that is derived.
pub fn analyse(report: &mut Report) {
    roofline::complete(report);
    for record in &mut report.results {
        energy::complete(record);
        record.pop = pop::trees(&report.ranks, &record.times).map(Box::new);
    }
    report.scaling = scaling::series(&report.results);
    report.findings = findings::find(report);
}
