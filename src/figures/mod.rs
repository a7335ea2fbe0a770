//! The figures that follow from a report's times.
//!
//! `roofline` places kernels under a device's roofs, `energy` gives FLOP and bytes per joule, and `pop` the POP
//! efficiencies of a layer. `scaling` joins a layer's widths into series. For each width, `limit` names what bounds
//! the step, and `advice` says what the width means for a model. `bus` follows each collective over the sizes of its
//! groups.

mod advice;
pub mod bus;
mod energy;
mod limit;
pub mod pop;
pub mod roofline;
mod scaling;

use crate::report::Report;

/// Computes all of a report's derived figures again.
pub fn complete(report: &mut Report) {
    roofline::complete(report);
    for record in &mut report.results {
        energy::complete(record);
        record.pop = pop::trees(&report.ranks, &record.times).map(Box::new);
    }
    report.update_scaling(scaling::series(&report.ranks, &report.results));
}
