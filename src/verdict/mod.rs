//! Is the machine healthy? Pure functions of reports.
//!
//! [`analyse`] gives every host a status and the run its outcome, from the evidence that the other modules gather:
//! `speed` compares ranks and links with each other, `expected` compares them with published rates, `hardware` reads
//! the sensors, and `network` and `launch` recognise poor settings. [`merge`] joins several runs into one. `compare`
//! and `history` follow hardware from run to run.

pub mod compare;
mod coverage;
pub mod expected;
mod hardware;
mod health_check;
pub mod history;
mod inventory;
mod judge;
mod launch;
mod merge;
mod network;
pub mod parts;
pub mod speed;
mod tracked;
mod unused_rows;
mod wrong;

pub use judge::Criteria;
pub use merge::merge;

use crate::{figures, report::Report};

/// Recomputes everything in a report that is derived, including its outcome.
pub fn analyse(report: &mut Report, criteria: &Criteria) {
    figures::complete(report);
    judge::judge(report, criteria);
}
