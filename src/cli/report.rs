//! `tpbench report`.

use std::path::PathBuf;

use anyhow::Result;

use super::folder;
use crate::{
    error::Exit,
    flags::{FleetJudging, Output, also_prints},
    render::Format,
    verdict::analyse,
};

/// Merges saved reports, judges them again and prints them
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  tpbench report results/*.json --format hostlist")]
// The other tools' formats also decide how a run is measured, so they cannot be printed afterwards.
#[command(mut_arg("format", also_prints(&[Format::Perfetto])))]
pub struct Options {
    /// Reports, or folders of them
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    judging: FleetJudging,
}

pub fn run(options: &Options) -> Result<Exit> {
    let mut report = folder::load(&options.files)?;
    analyse(&mut report, &options.judging.criteria()?);
    options.output.deliver(&report)
}
