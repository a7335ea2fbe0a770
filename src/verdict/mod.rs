//! Is the machine healthy? Pure functions of reports.
//!
//! [`analyse`] gives every host a status and the run its outcome, from the evidence that the other modules gather:
//! `speed` holds every timed part to its peers, its hardware and its past, `wrong` finds who caused a wrong result,
//! `coverage` what was left undone, `hardware` and `inventory` read the sensors and the settings, and `network` and
//! `launch` recognise a poor set-up. [`Merger`] joins several runs into one, with their results on a `shelf`. `compare` and `history` follow parts from run
//! to run, by their `identity`. `parts` gives pages and exports the same rows that were judged.

pub mod compare;
mod coverage;
mod hardware;
mod health_check;
pub mod history;
mod identity;
mod inventory;
mod judge;
mod launch;
mod merge;
mod network;
pub mod parts;
mod shelf;
pub mod speed;
mod unused_rows;
mod wrong;

pub use judge::Criteria;
pub use merge::Merger;

use crate::{figures, report::Report};

/// Recomputes everything in a report that is derived, including its outcome.
pub fn analyse(report: &mut Report, criteria: &Criteria) {
    figures::complete(report);
    judge::judge(report, criteria);
}
