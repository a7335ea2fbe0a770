//! One page that needs no network, in the order of its readers' questions.
//!
//! `verdict` says whether the machine is fine. `hosts`, `standings` and `links` show where it is not, from the view
//! of the report by host in `fleet` and on the one colour scale of `heat`. `layouts` and `scaling` show how to divide
//! a model, and `step` shows why. `benchmarks` gives every benchmark a section, with a table from its `Definition`
//! and any charts from `ladder`, `sweeps` and `burn`. `history` is the page of `compare`. `parts` has the frame and
//! the pieces that they all share.
//!
//! Everything is drawn here, as HTML and SVG. The page's script only fills in the panel of the chosen host.

mod about;
mod benchmarks;
mod burn;
mod fleet;
mod heat;
pub mod history;
mod hosts;
mod ladder;
mod layouts;
mod links;
mod panel;
mod parts;
mod scaling;
mod standings;
mod step;
mod sweeps;
mod verdict;

use anyhow::Result;

use self::{fleet::Fleet, parts::Page};
use crate::report::Report;

pub fn render(report: &Report) -> Result<String> {
    let fleet = Fleet::of(report);
    let mut sections = vec![
        layouts::section(report),
        hosts::section(&fleet)?,
        benchmarks::headlines(report),
        links::section(&fleet),
        scaling::section(report)?,
        step::section(report)?,
    ];
    sections.extend(benchmarks::sections(report)?);
    sections.extend([about::placement(report), about::run(report)]);
    Ok(Page { verdict: verdict::of(&fleet), sections }.render())
}
