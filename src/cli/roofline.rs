//! `tpbench roofline`: its flags, importing profiles, and drawing the plots.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use itertools::Itertools;

use crate::{
    error::{Exit, say, usage},
    files::{is_stream, write_atomically},
    flags::{FleetJudging, Measuring, Output, Strictness, Tags, flags_but, flags_of},
    import::ncu,
    render,
    report::{Finding, Kind, Libraries, Outcome, Report, Roof, Roofs, Run, Setup, Store},
    types::{Level, Precision, parse_flop_rate, parse_rate},
    verdict::analyse,
};

/// The roofline of a device, or of any profile from Nsight Compute
#[derive(Debug, Args)]
#[command(
    after_help = "Examples:\n  tpbench roofline --output roofs.json\n  tpbench roofline --ncu profile.csv --roofs roofs.json\n  tpbench roofline --from roofs.json --plots plots"
)]
pub struct Options {
    /// Measure nothing, and place the kernels of these Nsight Compute profiles (.csv or .ncu-rep). Needs no GPU or MPI
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = flags_but::<Measuring>(&[flags_of::<Output>(), flags_of::<Tags>(), flags_of::<Strictness>()]))]
    ncu: Vec<PathBuf>,
    /// Measure nothing, and draw the plots of this saved report again
    #[arg(long, value_name = "REPORT.json", conflicts_with = "ncu", conflicts_with_all = flags_but::<Measuring>(&[flags_of::<Output>(), flags_of::<FleetJudging>()]))]
    from: Option<PathBuf>,
    /// Take the roofs from a report of `tpbench roofline` [default: the profile's peak counters]
    #[arg(long, value_name = "REPORT.json", requires = "ncu")]
    roofs: Option<PathBuf>,
    /// Set roofs, in FLOP/s or bytes/s: fp32=67T,tensor_bf16=989T,dram=4.8T
    #[arg(long, value_name = "ROOF=RATE", value_delimiter = ',', value_parser = parse_roof, requires = "ncu")]
    peak: Vec<Roofs>,
    /// FLOP of one tensor instruction, for profiles that count no operations
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..), requires = "ncu")]
    tensor_flops_per_inst: u32,
    /// The folder for the SVG plots [default: beside the report]
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
    #[command(flatten)]
    measuring: Measuring,
}

pub fn run(options: &Options) -> Result<Exit> {
    match &options.from {
        Some(path) => redraw(options, path),
        None if options.ncu.is_empty() => measure(options),
        None => import(options),
    }
}

#[cfg(feature = "run")]
fn measure(options: &Options) -> Result<Exit> {
    let job = options.measuring.job(crate::runner::Task::Roofline, Default::default());
    super::measure::run(job, &options.measuring.output, |report, file| save_plots(options, report, file))
}

#[cfg(not(feature = "run"))]
fn measure(_: &Options) -> Result<Exit> {
    usage!("give --ncu or --from; {}", super::measure::NEEDS_RUN)
}

fn parse_roof(text: &str) -> Result<Roofs, String> {
    let (name, rate) = text.split_once('=').ok_or("write ROOF=RATE, such as dram=4.8T")?;
    match (Precision::from_str(name, true), Level::from_str(name, true)) {
        (Ok(precision), _) => {
            Ok(Roofs { compute: [(precision, parse_flop_rate(rate)?.into())].into(), ..Roofs::default() })
        }
        (_, Ok(level)) => {
            Ok(Roofs { memory: [(level, parse_rate(rate)?.into())].into(), ..Roofs::default() })
        }
        _ => Err(format!(
            "the roofs are {}, {}",
            Precision::value_variants().iter().join(", "),
            Level::value_variants().iter().join(", ")
        )),
    }
}

fn saved_roofs(path: &Path) -> Result<Roofs> {
    let roofs = Report::load(path)?.roofs;
    if roofs.is_empty() {
        usage!("{} has no roofs: give a report of `tpbench roofline`", path.display());
    }
    Ok(roofs)
}

/// Whether two profiles could be of one device: the roofs that both have are within 10%.
fn are_alike(first: &Roofs, second: &Roofs) -> bool {
    fn agree<Kind: Ord>(first: &BTreeMap<Kind, Roof>, second: &BTreeMap<Kind, Roof>) -> bool {
        let mut ratios = first.iter().filter_map(|(kind, roof)| Some(roof.rate / second.get(kind)?.rate));
        ratios.all(|ratio| (ratio - 1.0).abs() < 0.1)
    }
    first.is_empty() == second.is_empty()
        && agree(&first.compute, &second.compute)
        && agree(&first.memory, &second.memory)
}

/// The roofs of all profiles together, or a finding that they are of different devices.
fn common_roofs(all: Vec<Roofs>) -> Result<Roofs, Setup> {
    if !all.iter().all(|roofs| are_alike(roofs, &all[0])) {
        return Err(Setup::UnlikeProfiles);
    }
    let mut common = Roofs::default();
    for roofs in all.into_iter().rev() {
        common.extend(roofs);
    }
    Ok(common)
}

fn redraw(options: &Options, path: &Path) -> Result<Exit> {
    let mut report = Report::load(path)?;
    analyse(&mut report, &options.measuring.judging.criteria()?);
    if !render::has_roofline(&report) {
        usage!(
            "{} has no kernel to place: give a report of `tpbench roofline`, or of GEMMs on a GPU",
            path.display()
        );
    }
    if options.plots.is_none() && is_stream(path) {
        usage!("the plots cannot go beside {}: choose a folder with --plots", path.display());
    }
    let exit = options.measuring.output.deliver(&report)?;
    save_plots(options, &report, path).map(|()| exit)
}

fn import(options: &Options) -> Result<Exit> {
    let Measuring { output, judging, tags, .. } = &options.measuring;
    let run = Run { complete: true, outcome: Outcome::Passed, ..tags.begin_run(Libraries::default()) };
    let store = Store::new(output.file.as_deref(), &run);
    let given_roofs = options.roofs.as_deref().map(saved_roofs).transpose()?;
    let mut report = Report { kind: Kind::Profile, ..Report::new(run, Vec::new()) };
    let mut own_roofs = Vec::new();
    let paths = options
        .ncu
        .iter()
        .unique_by(|path| path.canonicalize().unwrap_or_else(|_| path.to_path_buf()))
        .collect_vec();
    let names_differ = paths.iter().map(|path| path.file_name()).all_unique();
    for path in paths {
        let name = path.file_name().filter(|_| names_differ).unwrap_or(path.as_os_str()).to_string_lossy();
        let mut profile = ncu::import(path, &name, options.tensor_flops_per_inst.into())?;
        // Moving the first profile's records, rather than copying them, halves the memory for a large one.
        if report.results.is_empty() {
            report.results = profile.records;
        } else {
            report.results.append(&mut profile.records);
        }
        report.run.notes.extend(profile.findings);
        own_roofs.push(profile.roofs);
    }
    match given_roofs.map_or_else(|| common_roofs(own_roofs), Ok) {
        Ok(roofs) => report.roofs = roofs,
        Err(unlike) => report.run.notes.push(Finding::new(unlike)),
    }
    for roofs in &options.peak {
        report.roofs.extend(roofs.clone());
    }
    analyse(&mut report, &judging.host.strictness.criteria());
    let exit = Output { file: Some(store.path().to_owned()), format: output.format }.deliver(&report)?;
    say(format!("report: {}", store.path().display()));
    save_plots(options, &report, store.path()).map(|()| exit)
}

/// Saves the plots in `--plots`, or else beside the report if that is a regular file.
fn save_plots(options: &Options, report: &Report, saved_at: &Path) -> Result<()> {
    let beside = || (!is_stream(saved_at)).then(|| saved_at.with_extension("plots"));
    let Some(folder) = options.plots.clone().or_else(beside) else { return Ok(()) };
    for (name, svg) in render::roofline_plots(report)? {
        write_atomically(&folder.join(name), svg.as_bytes()).with_context(|| {
            format!("cannot write plots to {} (choose a folder with --plots)", folder.display())
        })?;
    }
    say(format!("plots: {}", folder.display()));
    Ok(())
}
