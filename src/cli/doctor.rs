//! `tpbench doctor`: a line for each thing that a run needs.

use anyhow::Result;

use super::{measure::plain_job, print};
use crate::{
    error::Exit,
    render, runner,
    runner::{Finished, Item, Job, Task},
    types::parse_seconds,
};

/// Checks the libraries, GPUs and binding, and says how to fix what is missing
#[derive(Debug, clap::Args)]
pub struct Options {
    /// What goes to standard output
    #[arg(long, default_value = "text")]
    format: Format,
    /// How long starting MPI may take [default: 5 minutes]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    start_timeout: Option<f64>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn run(options: &Options) -> Result<Exit> {
    let job = Job { start_timeout: options.start_timeout, ..plain_job(Task::Doctor) };
    runner::run(Ok(job), &|finished| {
        let Finished::Doctor(items) = finished else { unreachable!("the job is doctor's") };
        print(&match options.format {
            Format::Text => items.iter().map(line).collect(),
            Format::Json => render::json(&items)?,
        })
    })
}

fn line(Item { name, found, fix }: &Item) -> String {
    match fix {
        None => format!("ok    {name:15} {found}\n"),
        Some(fix) => format!("LACK  {name:15} {found}\n{:22}fix: {fix}\n", ""),
    }
}
