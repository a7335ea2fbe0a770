//! The text summary, for a ticket or a pull request.

use itertools::Itertools;

use super::text;
use crate::report::Report;

/// The verdict in bold, then the tables in a fence that no host or kernel name can close.
pub fn render(report: &Report) -> String {
    let summary = text::tables(report);
    let (verdict, tables) = summary.split_once('\n').unwrap_or((&summary, ""));
    let runs = tables.chars().dedup_with_count().filter(|&(_, c)| c == '`');
    let fence = "`".repeat(runs.map(|(count, _)| count + 1).fold(3, usize::max));
    format!("**{verdict}**\n\n{fence}text\n{}\n{fence}\n", tables.trim_matches('\n'))
}
