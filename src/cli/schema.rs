//! `tpbench schema`.

use anyhow::Result;

use super::print;
use crate::{error::Exit, render, report::Report};

/// Prints the report's JSON Schema
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  tpbench schema > report.schema.json")]
pub struct Options {}

pub fn run(_: &Options) -> Result<Exit> {
    print(&render::json(&schemars::schema_for!(Report))?).map(|()| Exit::Fine)
}
