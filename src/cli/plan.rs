//! `tpbench plan`: the layouts of a training job, ranked on the rates in a report.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use itertools::Itertools;

use super::machine::{MOST_RANKS, MachineOptions};
use crate::{
    error::{Exit, Skip, Usage, say, usage},
    flags, import,
    layer::JobInfo,
    planner::{
        plan::{Choices, Planner, Ranking, Training},
        predict::{LaunchOverhead, Predictor},
    },
    report::{AttentionForm, Case, Kind, ParallelLayout, Recompute, Report, Status},
    types::{DeviceKind, Dtype, Kernel, ModelConfig, Overlap, Sizes, parse_count_up_to, parse_memory},
};

const MOST_GPUS: usize = 1 << 20;
const MOST_SEQUENCES: usize = 1 << 20;
const LONGEST_SEQUENCE: usize = 1 << 20;
const LARGEST_MICRO_BATCH: usize = 1 << 10;

/// The layout to train a model with, ranked on the rates in a saved report
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  tpbench plan suite.json --model llama3-70b --gpus 256 --global-batch 512 --sequence-parallel
  tpbench plan suite.json --model Qwen3-32B/config.json --gpus 64 --global-batch 256 --tp 2,4")]
pub struct Options {
    /// llama3-8b, llama3-70b, llama3-405b, gpt3-175b, or a Hugging Face config.json or its folder
    #[arg(long, value_parser = import::model::parse)]
    model: ModelConfig,
    /// The GPUs to train on
    #[arg(long, value_name = "N", value_parser = parse_count_up_to::<MOST_GPUS>)]
    gpus: usize,
    /// Sequences per optimiser step
    #[arg(long, value_name = "SEQUENCES", value_parser = parse_count_up_to::<MOST_SEQUENCES>)]
    global_batch: usize,
    /// Tokens per sequence [default: the model's longest, up to 8192]
    #[arg(long, value_name = "N", value_parser = parse_count_up_to::<LONGEST_SEQUENCE>)]
    seq_len: Option<usize>,
    /// Tensor-parallel widths [default: all up to 64 that divide the heads and suit the nodes]
    #[arg(long, value_name = "N", value_parser = Sizes::counts_up_to::<MOST_RANKS>)]
    tp: Option<Sizes>,
    /// Pipeline stages [default: all that the layers allow]
    #[arg(long, value_name = "N", value_parser = Sizes::counts_up_to::<{ ModelConfig::MOST_LAYERS }>)]
    pp: Option<Sizes>,
    /// Sequences per micro-batch [default: all up to 64 that divide the batch]
    #[arg(long, value_name = "N", value_parser = Sizes::counts_up_to::<LARGEST_MICRO_BATCH>)]
    micro_batch: Option<Sizes>,
    /// What the backward pass computes again [default: all three]
    #[arg(long, value_delimiter = ',')]
    recompute: Vec<Recompute>,
    /// ZeRO stages [default: 0 and 1, and 3 without a pipeline]
    #[arg(long, value_name = "STAGE", value_delimiter = ',', value_parser = PossibleValuesParser::new(["0", "1", "3"]).try_map(|stage| stage.parse::<u8>()))]
    zero: Vec<u8>,
    /// Divide the tokens among a tensor-parallel group between its blocks; =false,true tries both ways
    #[arg(long, value_name = "BOOL", value_delimiter = ',', num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    sequence_parallel: Vec<bool>,
    /// One GPU's memory, such as 80G [default: as in the report]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    gpu_memory: Option<usize>,
    /// The type of the weights and activations [default: bf16 on a GPU, fp32 on the CPU]
    #[arg(long, value_parser = flags::dtypes())]
    dtype: Option<Dtype>,
    /// How the framework computes attention [default: fused for heads of 64 or 128]
    #[arg(long, value_name = "FORM")]
    attention: Option<AttentionForm>,
    /// The framework hides no communication behind its compute
    #[arg(long)]
    no_overlap: bool,
    #[command(flatten)]
    machine: MachineOptions,
}

fn listed(sizes: &Option<Sizes>) -> Vec<usize> {
    sizes.clone().map(|sizes| sizes.0).unwrap_or_default()
}

impl Options {
    fn gpu_memory(&self, source: &Report) -> Result<usize> {
        let smallest = source.ranks.iter().filter_map(|rank| rank.device.memory_bytes).min();
        match self.gpu_memory.or(smallest) {
            Some(bytes) => Ok(bytes),
            None => usage!("the report does not give its devices' memory: pass it, as in --gpu-memory 80G"),
        }
    }

    fn planner(&self, source: &Report, job: &JobInfo, ranks_per_node: usize) -> Result<Planner> {
        let dtype =
            self.dtype.unwrap_or(if job.device == DeviceKind::Cuda { Dtype::Bf16 } else { Dtype::Fp32 });
        if dtype == Dtype::Fp8 {
            usage!("plan has no model of fp8's memory: pass --dtype bf16, or use predict for one block");
        }
        let mut training = Training::new(self.model, self.seq_len, dtype);
        training.attention = self.attention.unwrap_or(training.attention);
        let has_gemm = |kernel: Kernel| {
            let mut passed = source.results.iter().filter(|record| record.status == Status::Passed);
            passed.any(|record| matches!(record.case, Case::Gemm(gemm) if gemm.kernel == kernel && gemm.dtype == dtype))
        };
        let kernel =
            if has_gemm(Kernel::Cublas) && !has_gemm(Kernel::Best) { Kernel::Cublas } else { Kernel::Best };
        let overlap = if self.no_overlap { Overlap::None } else { Overlap::Backward };
        Ok(Planner {
            training,
            choices: Choices {
                global_batch: self.global_batch,
                ranks_per_node,
                tp: listed(&self.tp),
                pp: listed(&self.pp),
                micro_batch: listed(&self.micro_batch),
                recompute: self.recompute.clone(),
                zero: self.zero.clone(),
                sequence_parallel: self.sequence_parallel.clone(),
            },
            gpus: self.gpus,
            gpu_memory: self.gpu_memory(source)?,
            block: training.block(job, kernel, overlap),
        })
    }

    fn rules(&self) -> String {
        let ModelConfig { heads, kv_heads, ffn, layers, .. } = self.model;
        format!(
            "tp x pp x dp must be {}; tp must divide the {heads} heads and the ffn of {ffn}, and divide or be a multiple of \
             the {kv_heads} KV heads; the {layers} layers must fill pp stages; and dp x micro-batch must divide the global \
             batch of {}",
            self.gpus, self.global_batch
        )
    }

    /// A value that was asked for by name must not vanish from the table without a word.
    fn warn_of_unused(&self, layouts: &[ParallelLayout]) {
        let unused = |flag: &str, given: &Option<Sizes>, of: fn(&ParallelLayout) -> usize| {
            let values =
                listed(given).into_iter().filter(|&value| !layouts.iter().map(of).contains(&value)).join(",");
            (!values.is_empty()).then(|| format!("--{flag} {values}"))
        };
        let flags = [
            unused("tp", &self.tp, |layout| layout.tp),
            unused("pp", &self.pp, |layout| layout.pp),
            unused("micro-batch", &self.micro_batch, |layout| layout.micro_batch),
        ];
        let flags = flags.into_iter().flatten().join(" or ");
        if !flags.is_empty() {
            say(format!("tpbench: warning: no layout has {flags}: {}", self.rules()));
        }
    }
}

pub fn run(options: &Options) -> Result<Exit> {
    let machine = &options.machine;
    let source = Report::load(&machine.file)?;
    let job = machine.job(&source)?;
    let flags = machine.link_flags(&source);
    let planner = options.planner(&source, &job, flags.ranks_per_node)?;
    let mut predictor =
        Predictor::new(&source, &flags, machine.launch_overhead_or(LaunchOverhead::EagerPyTorch));
    let lacking = |error: anyhow::Error| match error.downcast::<Skip>() {
        Ok(lack) => Usage(format!("nothing can be planned from {}: {lack}", machine.file.display())).into(),
        Err(other) => other,
    };
    let Some(Ranking { plan, layouts, block }) = planner.rank(&mut predictor).map_err(lacking)? else {
        let nearest = planner.choices.nearest_gpus(&planner.training, options.gpus);
        let hint =
            nearest.map(|gpus| format!(". The nearest that works is --gpus {gpus}")).unwrap_or_default();
        usage!("no layout divides {} among {} GPUs: {}{hint}", options.model, options.gpus, options.rules());
    };
    options.warn_of_unused(&layouts);
    let notes = predictor.warnings_without_widths();
    machine.deliver(source, notes, |empty| Report {
        kind: Kind::Plan,
        results: vec![block],
        plan: Some(plan),
        layouts,
        ..empty
    })
}
