//! `tpbench health`: one line, one status, and a report only where `--output` asks for it.

use std::sync::Arc;

use anyhow::Result;

use super::{measure::plain_job, print};
use crate::{
    bench::harness::Settings,
    error::{Exit, say},
    flags::{Drill, HostJudging, LAUNCH, Output, Placing, Sampling, Tags},
    render,
    render::Format,
    runner::{Job, Task, health},
    types::parse_seconds,
};

/// Checks this node in under 10 s, with no launcher, and prints one line
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  tpbench health --expect-gpus 4 --expect-nics 4")]
pub struct Options {
    #[command(flatten)]
    check: health::Options,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    judging: HostJudging,
    #[command(flatten)]
    placing: Placing,
    /// How long a step may take before it counts as hung [default: 6 s on GPUs, 30 s on the CPU]
    #[arg(long, help_heading = LAUNCH, value_name = "TIME", value_parser = parse_seconds)]
    timeout: Option<f64>,
    /// How long the driver may take to start [default: --timeout, or 30 s]
    #[arg(long, help_heading = LAUNCH, value_name = "TIME", value_parser = parse_seconds)]
    start_timeout: Option<f64>,
    #[command(flatten)]
    drill: Drill,
    #[command(flatten)]
    tags: Tags,
}

impl Options {
    fn job(&self) -> Result<Job> {
        Ok(Job {
            binding: self.placing.options(),
            settings: Settings { inject: self.drill.inject, ..self.sampling.settings() },
            timeout: self.timeout,
            start_timeout: self.start_timeout,
            tags: self.tags.by_key(),
            criteria: Arc::new(self.judging.criteria()?),
            ..plain_job(Task::Health)
        })
    }
}

pub fn run(options: &Options) -> Result<Exit> {
    let report = health::examine(&options.check, &options.job()?)?;
    let output = &options.output;
    let printed = if output.format == Format::Text {
        print(&render::health_line(&report))
    } else {
        output.print(&report)
    };
    let delivered = printed.and(output.save(&report));
    let exit = report.run.outcome.exit();
    if exit != Exit::WrongResult {
        return delivered.map(|()| exit);
    }
    // A full disk must not hide a faulty node.
    if let Err(error) = delivered {
        say(format!("tpbench: {error:#}"));
    }
    Ok(exit)
}
