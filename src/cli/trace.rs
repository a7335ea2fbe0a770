//! `tpbench trace`.

use std::path::PathBuf;

use anyhow::Result;
use glob::Pattern;

use crate::{
    error::Exit,
    flags::{Output, Strictness, Tags},
    report::{Kind, Libraries, Report, Run},
    trace::{self, Names, against::Machine},
    verdict::analyse,
};

/// Why your own training job is slow, from its PyTorch or Nsight Systems traces
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Examples:\n  tpbench trace traces/\n  tpbench trace traces/ --against suite.json --output job.html"
)]
pub struct Options {
    /// A job's traces (.json, .json.gz, .sqlite or .nsys-rep), or folders of them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Set each GEMM and collective beside what tpbench measured in this report
    #[arg(long, value_name = "REPORT")]
    against: Option<PathBuf>,
    /// Part of the name of the range around each step; * is any text [default: ProfilerStep, or a repeated range]
    #[arg(long, value_name = "PATTERN", value_parser = part_of_name)]
    step: Option<Pattern>,
    /// Part of the name of the only ranges to read; the time between them is left out [default: those named measured, or all]
    #[arg(long, value_name = "PATTERN", value_parser = part_of_name)]
    within: Option<Pattern>,
    /// Part of the name of kernels that communicate, besides NCCL's; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = part_of_name)]
    communication: Vec<Pattern>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    strictness: Strictness,
    #[command(flatten)]
    tags: Tags,
}

/// Only `*` is special, since kernels' names are full of brackets.
fn part_of_name(text: &str) -> Result<Pattern, String> {
    let parts: Vec<String> = text.split('*').filter(|part| !part.is_empty()).map(Pattern::escape).collect();
    if parts.is_empty() {
        return Err("it would match every name: give a part of one".to_owned());
    }
    Pattern::new(&format!("*{}*", parts.join("*"))).map_err(|error| error.to_string())
}

pub fn run(options: &Options) -> Result<Exit> {
    let machine = options.against.as_deref().map(Machine::load).transpose()?;
    let begun = options.tags.begin_run(Libraries::default());
    let names = Names {
        within: options.within.as_ref(),
        step: options.step.as_ref(),
        communication: &options.communication,
    };
    let (mut trace, mut notes) = trace::study(&options.paths, names)?;
    if let Some(machine) = machine {
        notes.extend(machine.compare(&mut trace));
    }
    // This process's environment says nothing about the job.
    let run = Run { complete: true, notes, environment: Default::default(), ..begun };
    let mut report =
        Report { kind: Kind::Trace, trace: Some(Box::new(trace)), ..Report::new(run, Vec::new()) };
    analyse(&mut report, &options.strictness.criteria());
    options.output.deliver(&report)
}
