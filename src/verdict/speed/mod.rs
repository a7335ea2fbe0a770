//! Parts that are slow.
//!
//! Everything that a run has timed is a [`Row`] of one [`Table`]: a part, a case and its samples. Each row is held to
//! up to four references, by the one model of `noise`:
//!
//! - `peers`: the parts of the same kind in the same case.
//! - `floor`: what the hardware should do, and a site's own figures.
//! - `past`: the part's own earlier times.
//! - `subgroups`: for an all-reduce across hosts, the narrower groups inside it.
//!
//! A live run asks `repeats` what to measure again, and those repeats confirm or clear a row. `blame` then words the
//! rows that are still slow as findings, and `links` finds the common cause of slow links. A part that has no reference
//! is said to have none.

mod blame;
mod floor;
mod links;
pub mod noise;
pub mod past;
mod peers;
pub mod repeats;
mod subgroups;
mod table;
#[cfg(test)]
mod tests;

pub use self::{
    blame::{findings, unjudged},
    floor::meets_tables,
    table::{Case, Check, Repeats, Row, Table, rows},
};
use crate::{import::expected::Expected, report::Report};

impl<'a> Table<'a> {
    /// Compares each row with its peers, within the tolerance that the report was last judged by.
    pub fn beside_peers(report: &'a Report) -> Self {
        let mut table = Self::of(report);
        peers::compare(&mut table);
        repeats::apply(&mut table);
        table
    }

    /// Compares each row with all its references.
    pub fn judged(report: &'a Report, expected: &'a Expected) -> Self {
        let mut table = Self::beside_peers(report);
        floor::compare(&mut table, expected);
        past::compare(&mut table);
        subgroups::compare(&mut table);
        table
    }
}
