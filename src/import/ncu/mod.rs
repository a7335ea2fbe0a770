//! Nsight Compute's profiles of any program, as records.
//!
//! `export` reads the CSV file into launches, with the metrics that `counter` knows, in base units.
//! `launch` derives each one's time, FLOP, bytes and peaks, and `findings` reports what could not be counted.

mod counter;
mod export;
mod findings;
mod launch;
#[cfg(test)]
mod tests;

use std::{
    io::Read,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use itertools::Itertools;

use self::{export::Export, findings::Caveats};
use crate::{
    error::Usage,
    files::open_input,
    report::{
        Case, Finding, Record, Roofs, Setup, Status,
        case::{LaunchCase, RooflineCase, Scope},
        summarise,
    },
    types::{DeviceKind, Level, Precision},
};

const COLLECT: &str =
    "collect them with scripts/ncu-roofline -- PROGRAM, or with ncu --csv --set roofline --page raw";

/// What one file holds.
#[derive(Debug)]
pub struct Profile {
    pub records: Vec<Record>,
    /// From its peak counters.
    pub roofs: Roofs,
    pub findings: Vec<Finding>,
}

/// Reads a CSV file, or a `.ncu-rep` through `ncu`. `name` stands for the file in case names and messages.
pub fn import(path: &Path, name: &str, flops_per_instruction: f64) -> Result<Profile> {
    let export = if path.extension() == Some("ncu-rep".as_ref()) {
        convert(path)
    } else {
        open_input(path).map_err(Into::into).and_then(export::read)
    };
    let profile = export.and_then(|export| interpret(&export, name, flops_per_instruction));
    profile.map_err(|error| Usage(format!("cannot use {}: {error:#}", path.display())).into())
}

fn convert(path: &Path) -> Result<Export> {
    open_input(path)?;
    let mut ncu = Command::new(std::env::var_os("NCU").unwrap_or("ncu".into()));
    ncu.arg("--import")
        .arg(path)
        .args(["--csv", "--page", "raw", "--print-units", "base", "--print-fp"])
        .env("LC_ALL", "C");
    let mut child = ncu.stdout(Stdio::piped()).spawn().context(
        "a .ncu-rep needs ncu on PATH or in NCU; or export it with ncu --import FILE --csv --page raw",
    )?;
    let export = export::read(child.stdout.take().context("ncu has an output")?.by_ref());
    ensure!(child.wait()?.success(), "ncu cannot read it: use an ncu as new as the one that wrote it");
    export
}

fn interpret(export: &Export, name: &str, flops_per_instruction: f64) -> Result<Profile> {
    let mut launches = &export.launches[..];
    // A run that was interrupted leaves its last launch with only some of its counters.
    let last_is_partial = match launches {
        [.., before, last] => last.readings.len() < before.readings.len(),
        _ => export.is_cut,
    };
    if last_is_partial {
        launches = &launches[..launches.len().saturating_sub(1)];
    }
    ensure!(!launches.is_empty(), "it holds no whole launch: the run was interrupted, or launched no kernel");
    let mut caveats = Caveats::default();
    let is_one_process = launches.iter().map(|launch| &launch.process).all_equal();
    let mut records = Vec::new();
    for launch in launches {
        let profile = if is_one_process { name.to_owned() } else { format!("{name}/{}", launch.process) };
        let case = LaunchCase { launch: launch.id, kernel: launch.kernel.to_string(), profile };
        let record = Record::planned(Case::Roofline(RooflineCase::Launch(case)), Scope::on(DeviceKind::Cuda));
        let counters = export.counters(launch);
        records.push(match (counters.work(flops_per_instruction), &launch.fault) {
            (Err(_), Some(fault)) => bail!("{fault}"),
            (Err(lacking), None) => record.skipped(format!("lacks {}", lacking.join(" and "))),
            (Ok(work), _) => {
                caveats.add(&launch.kernel, &work);
                let seconds = counters.seconds().map(|time| summarise(&[time]));
                Record { status: Status::Imported, seconds, roofline: Some(Box::new(work.counts)), ..record }
            }
        });
    }
    if records.iter().all(|record| record.status == Status::Skipped) {
        bail!("it {}: {COLLECT}", records[0].reason.as_deref().unwrap_or_default());
    }
    let mut findings = caveats.findings(name, flops_per_instruction);
    if last_is_partial || export.is_cut {
        findings.push(Finding::new(Setup::ProfileCutShort { file: name.to_owned() }));
    }
    if export.is_rounded {
        findings.push(Finding::new(Setup::ProfileRounded { file: name.to_owned() }));
    }
    Ok(Profile { roofs: roofs(export, &records), findings, records })
}

/// A long launch gives the steadiest clocks, so each roof is that of the longest launch that has work under it.
fn roofs(export: &Export, records: &[Record]) -> Roofs {
    let longest = |precision: Option<Precision>| {
        let rank = |record: &Record| {
            let flops = precision.and_then(|precision| record.roofline.as_ref()?.flops.get(&precision));
            let has_work = flops.is_some_and(|&flops| flops > 0.0);
            (has_work, record.seconds.map_or(0.0, |time| time.median))
        };
        let position =
            records.iter().map(rank).position_max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        export.counters(&export.launches[position.unwrap_or(0)])
    };
    let overall = longest(None);
    let compute = Precision::value_variants()
        .iter()
        .filter_map(|&precision| Some((precision, longest(Some(precision)).compute_roof(precision)?.into())));
    let memory =
        Level::value_variants().iter().filter_map(|&level| Some((level, overall.memory_roof(level)?.into())));
    Roofs { compute: compute.collect(), memory: memory.collect() }
}
