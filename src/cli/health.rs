//! `tpbench health`: one line, one status, and a report only where `--output` asks for it.

use anyhow::Result;

use super::{print, shared::Shared};
use crate::{
    error::{Exit, usage},
    files::say,
    render,
    render::Format,
    report::Store,
    runner::{
        Job, health,
        health::{Examination, Options},
    },
    verdict::diagnose,
};

pub fn run(options: &Options, job: Job, shared: &Shared) -> Result<Exit> {
    if shared.dry_run.is_some() {
        usage!("health has no --dry-run: to leave the devices alone, pass --passive");
    }
    let Examination { mut report, obstacle } = health::examine(options, &job)?;
    let diagnosis = diagnose(&mut report, &job.criteria);
    let line = render::health_line(&report, &diagnosis, obstacle.as_deref());
    let printed = print(&if shared.format == Format::Text { line } else { shared.format.render(&report)? });
    let saved =
        shared.output.as_deref().map_or(Ok(()), |path| Store::new(Some(path), &report.run).save(&report));
    let delivered = printed.and(saved);
    if diagnosis.faults.is_empty() {
        return delivered.map(|()| if obstacle.is_some() { Exit::Broken } else { Exit::Fine });
    }
    // A full disk must not hide a faulty node.
    if let Err(error) = delivered {
        say(format!("tpbench: {error:#}"));
    }
    Ok(Exit::WrongResult)
}
