//! `tpbench predict`: the cases of `scale` or of `collective`, simulated rather than run.

use anyhow::Result;
use itertools::iproduct;

use super::machine::{MOST_RANKS, MachineOptions};
use crate::{
    error::{Exit, usage},
    flags::{SeriesOptions, also_prints, flags_but},
    layer::JobInfo,
    planner::predict::{LaunchOverhead, Predictor},
    render::Format,
    report::{Record, Report, Status, case::CollectiveCase},
    types::{Collective, Dtype, ScalingMode, Sizes, or_default},
};

const USUAL_WIDTHS: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];
const USUAL_BYTES: [usize; 3] = [1 << 20, 64 << 20, 1 << 30];
/// How a layer would scale, simulated on the rates in a saved report
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  tpbench predict suite.json --ranks 8,64,1024 --model llama3-70b --inter-node-bandwidth 25GB/s
  tpbench predict suite.json --ranks 64 --op all-reduce,all-gather --bytes 1M:1G")]
#[command(mut_arg("format", also_prints(&[Format::Perfetto])))]
pub struct Options {
    /// Ranks in each group [default: 1:64, times W with --tp, or 2:64 for collectives]
    #[arg(long, value_name = "N", value_parser = Sizes::counts_up_to::<MOST_RANKS>)]
    ranks: Option<Sizes>,
    /// Predict these collectives alone, in place of a layer [default with --bytes: all-reduce]
    #[arg(long, value_delimiter = ',', conflicts_with_all = layer_flags())]
    op: Vec<Collective>,
    /// Sizes of a collective's larger buffer [default with --op: 1M,64M,1G]
    #[arg(long, value_name = "SIZES", conflicts_with_all = layer_flags())]
    bytes: Option<Sizes>,
    /// What stays fixed. In weak scaling without --tp, --ffn is each rank's shard
    #[arg(long, value_delimiter = ',', default_value = "strong")]
    mode: Vec<ScalingMode>,
    #[command(flatten)]
    machine: MachineOptions,
    #[command(flatten)]
    series: SeriesOptions,
}

/// The flags that mean nothing to a collective alone.
fn layer_flags() -> Vec<clap::Id> {
    let of_layer = flags_but::<SeriesOptions>(&[vec!["comm".into(), "dtype".into()]]);
    [of_layer, vec!["mode".into(), "launch_overhead".into()]].concat()
}

impl Options {
    fn layers(&self, job: &JobInfo, predictor: &mut Predictor) -> Result<Vec<Record>> {
        let usual = |tp: Option<usize>| USUAL_WIDTHS.map(|factor| factor * tp.unwrap_or(1)).to_vec();
        let points = self.series.points(job, &or_default(&self.mode, &[]), &self.ranks, usual)?;
        points.iter().map(|run| predictor.layer(run)).collect()
    }

    fn collectives(&self, job: &JobInfo, predictor: &mut Predictor) -> Result<Vec<Record>> {
        let sizes = self.bytes.as_ref().map_or(&USUAL_BYTES[..], |sizes| &sizes.0);
        if sizes.contains(&0) {
            usage!("--bytes 0 moves nothing: give at least 1");
        }
        let cases = iproduct!(
            or_default(&self.op, &[Collective::AllReduce]),
            or_default(&self.series.layer.comm, &[job.library]),
            or_default(&self.series.layer.dtype, &[Dtype::Fp32]),
            self.ranks.as_ref().map_or(&USUAL_WIDTHS[1..], |ranks| &ranks.0),
            sizes
        );
        let predict = |(op, comm, dtype, &ranks, &bytes)| {
            predictor.collective(CollectiveCase { op, comm, dtype, bytes, stride: None }, ranks)
        };
        cases.map(predict).collect()
    }
}

pub fn run(options: &Options) -> Result<Exit> {
    let machine = &options.machine;
    let (source, mut notes) = machine.load()?;
    let job = machine.job(&source)?;
    let flags = machine.link_flags(&source);
    let mut predictor = Predictor::new(&source, &flags, machine.launch_overhead_or(LaunchOverhead::Tpbench));
    let results = if options.op.is_empty() && options.bytes.is_none() {
        options.layers(&job, &mut predictor)?
    } else {
        options.collectives(&job, &mut predictor)?
    };
    if results.iter().all(|record| record.status == Status::Skipped) {
        let reason = results.iter().find_map(|record| record.reason.as_deref()).unwrap_or_default();
        usage!("nothing can be predicted from {}: {reason}", machine.file.display());
    }
    notes.extend(
        machine.assumed_node(&source, results.iter().map(|record| record.rank_count).max().unwrap_or(1)),
    );
    notes.extend(predictor.warnings());
    machine.deliver(source, notes, |empty| Report { results, ..empty })
}
