//! `tpbench topo`: a report with ranks and no results.

use std::path::PathBuf;

use anyhow::Result;

use super::print;
use crate::{
    error::Exit,
    flags::{Binding, Launch, Output, Strictness, Tags, flags_but, flags_of},
    render,
    render::Format,
    report::{Kind, Libraries, Report},
    runner,
    runner::{Finished, Job, Task},
    verdict::analyse,
};

/// Where each rank is bound: its GPU, cores and memory
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  srun -n4 tpbench topo\n  tpbench topo --topology node.xml --ranks 4")]
pub struct Options {
    /// Plan for the machine in this hwloc file, from `lstopo FILE.xml`, without MPI or CUDA
    #[arg(long, value_name = "FILE.xml", conflicts_with_all = flags_but::<Launch>(&[flags_of::<Binding>()]))]
    topology: Option<PathBuf>,
    /// Ranks to plan for [default: one per GPU, or one per NUMA node]
    #[arg(long, value_name = "N", requires = "topology", value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: Option<u16>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    launch: Launch,
    #[command(flatten)]
    tags: Tags,
}

pub fn run(Options { topology, ranks, output, launch, tags }: &Options) -> Result<Exit> {
    if let Some(file) = topology {
        let ranks = runner::topo::plan_for(file, ranks.map(usize::from), &launch.binding.options())?;
        return deliver(Report::new(tags.begin_run(Libraries::default()), ranks), output)
            .map(|()| Exit::Fine);
    }
    let job = Job { output: output.file.clone(), tags: tags.by_key(), ..launch.job(Task::Topo) };
    runner::run(Ok(job), &|finished| {
        let Finished::Topo(report) = finished else { unreachable!("the job is topo's") };
        deliver(report, output)
    })
}

fn deliver(mut report: Report, output: &Output) -> Result<()> {
    report.run.complete = true;
    report.kind = Kind::Placement;
    analyse(&mut report, &Strictness::default().criteria());
    output.save(&report)?;
    if output.format == Format::Text { print(&render::ranks(&report.ranks)) } else { output.print(&report) }
}
