//! The flags that `predict` and `plan` share: a machine beyond its report, and where the result goes.

use std::path::PathBuf;

use anyhow::Result;
use itertools::Itertools;

use crate::{
    error::{Exit, usage},
    flags::{Output, Strictness, Tags},
    layer::JobInfo,
    planner::{
        healthy,
        predict::{LaunchOverhead, LinkFlags, PerLink},
    },
    report::{Finding, Kind, Outcome, Report, Run, Setup},
    types::{DeviceKind, SizeClass, Topology, Transport, parse_count, parse_latency, parse_rate},
    verdict::analyse,
};

pub const MOST_RANKS: usize = 1 << 16;
/// The GPUs of a GH200 or A100 node, for a report of one rank.
const USUAL_NODE: usize = 4;
const MACHINE: &str = "Machine";

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct MachineOptions {
    /// A saved report, with the rates of GEMMs and of links
    pub file: PathBuf,
    /// Whose rates to take from a report of several GPU models, such as H200
    #[arg(long, help_heading = MACHINE, value_name = "NAME")]
    gpu_model: Option<String>,
    /// Ranks on a node [default: as in the report, or 4 if that has one rank]
    #[arg(long, help_heading = MACHINE, value_name = "N", value_parser = parse_count)]
    ranks_per_node: Option<usize>,
    /// How the ranks of a node are connected [default: as measured, or else mesh for GH200s and nodes of 4 GPUs]
    #[arg(long, help_heading = MACHINE, value_name = "KIND")]
    intra_node_topology: Option<Topology>,
    /// What one rank can send to all others of its node together, such as 300GB/s [default: as measured]
    #[arg(long, help_heading = MACHINE, value_name = "RATE", value_parser = parse_rate)]
    intra_node_bandwidth: Option<f64>,
    /// One hop inside a node, such as 2us [default: as measured]
    #[arg(long, help_heading = MACHINE, value_name = "TIME", value_parser = parse_latency)]
    intra_node_latency: Option<f64>,
    /// What one rank can send to other nodes, such as 25GB/s [default: as measured]
    #[arg(long, help_heading = MACHINE, value_name = "RATE", value_parser = parse_rate)]
    inter_node_bandwidth: Option<f64>,
    /// One hop across nodes [default: as measured]
    #[arg(long, help_heading = MACHINE, value_name = "TIME", value_parser = parse_latency)]
    inter_node_latency: Option<f64>,
    /// The host's time for each operation of a step [default on a GPU: tpbench's 10us in predict, eager PyTorch's 100us in plan]
    #[arg(long, help_heading = MACHINE, value_name = "TIME", value_parser = parse_latency)]
    launch_overhead: Option<f64>,
    /// The small default sizes of a quick run
    #[arg(long, help_heading = "Sampling")]
    quick: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    strictness: Strictness,
    #[command(flatten)]
    tags: Tags,
}

impl MachineOptions {
    /// The report, with the rates of its healthy GPUs of one model, and a note on those that were left out.
    pub fn load(&self) -> Result<(Report, Vec<Finding>)> {
        let mut report = Report::load(&self.file)?;
        analyse(&mut report, &self.strictness.criteria());
        let model = self.gpu_model(&report)?;
        let notes = healthy::keep(&mut report, model.as_deref());
        Ok((report, Vec::from_iter(notes)))
    }

    /// The name of the GPU that counts. `None` for a report without GPUs.
    fn gpu_model(&self, report: &Report) -> Result<Option<String>> {
        let gpus =
            report.ranks.iter().map(|rank| &rank.device).filter(|device| device.kind == DeviceKind::Cuda);
        let names = gpus.map(|device| device.name.as_str()).unique().collect_vec();
        let is_asked = |name: &str| {
            let mut spellings = name.split([' ', '-']).chain([name]);
            self.gpu_model
                .as_ref()
                .is_none_or(|asked| spellings.any(|own| own.eq_ignore_ascii_case(asked.trim())))
        };
        let file = self.file.display();
        let flags = names.iter().map(|name| format!("--gpu-model {name:?}")).join(" or ");
        match names.iter().filter(|name| is_asked(name)).collect_vec()[..] {
            [name] => Ok(Some(name.to_string())),
            [] if self.gpu_model.is_none() => Ok(None),
            [] if names.is_empty() => usage!("{file} has no GPUs: leave out --gpu-model"),
            [] => usage!("{file} has no GPU of that model: pass {flags}"),
            _ => usage!("{file} mixes GPU models, and a job runs on one: pass {flags}"),
        }
    }

    /// A note that the size of a node is a guess, if it is one and `gpus` may not be alone in theirs.
    pub fn assumed_node(&self, report: &Report, gpus: usize) -> Option<Finding> {
        let is_guessed = self.ranks_per_node.is_none() && report.ranks.len() == 1 && gpus > 1;
        is_guessed.then(|| {
            let assumption = format!("the report has one rank, so nodes are assumed to have {USUAL_NODE}");
            Finding::new(Setup::Assumed {
                assumption,
                remedy: "pass --ranks-per-node".to_owned(),
                widths: None,
            })
        })
    }

    /// The report's machine, as if it had any number of ranks.
    pub fn job(&self, report: &Report) -> Result<JobInfo> {
        let Some(first) = report.ranks.first() else {
            usage!("{} is an imported profile: give the report of a run", self.file.display());
        };
        let device = first.device.kind;
        let has_nccl = device == DeviceKind::Cuda && report.run.libraries.nccl.is_some();
        let has_few_cores = report.ranks.iter().any(|rank| SizeClass::are_few(rank.threads));
        Ok(JobInfo {
            device,
            size_class: SizeClass::new(device, self.quick, has_few_cores),
            sms: first.device.multiprocessors,
            ranks: MOST_RANKS,
            library: if has_nccl { Transport::Nccl } else { Transport::Mpi },
        })
    }

    pub fn link_flags(&self, report: &Report) -> LinkFlags {
        let usual_node = if report.ranks.len() > 1 { report.widest_node() } else { USUAL_NODE };
        LinkFlags {
            ranks_per_node: self.ranks_per_node.unwrap_or(usual_node),
            topology: self.intra_node_topology,
            latency: PerLink { intra_node: self.intra_node_latency, inter_node: self.inter_node_latency },
            bandwidth: PerLink {
                intra_node: self.intra_node_bandwidth,
                inter_node: self.inter_node_bandwidth,
            },
        }
    }

    pub fn launch_overhead_or(&self, usual: LaunchOverhead) -> LaunchOverhead {
        self.launch_overhead.map_or(usual, LaunchOverhead::Given)
    }

    /// Prints and saves a prediction from `source`. `fill` adds its results.
    pub fn deliver(
        &self,
        source: Report,
        notes: Vec<Finding>,
        fill: impl FnOnce(Report) -> Report,
    ) -> Result<Exit> {
        let run = Run {
            complete: true,
            outcome: Outcome::Passed,
            notes,
            ..self.tags.begin_run(source.run.libraries)
        };
        let mut report = fill(Report { kind: Kind::Prediction, ..Report::new(run, source.ranks) });
        analyse(&mut report, &self.strictness.criteria());
        self.output.deliver(&report)
    }
}
