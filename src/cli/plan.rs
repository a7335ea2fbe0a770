//! `tpbench plan`: the layouts of a training job, ranked on the rates in a report.

use anyhow::Result;
use clap::{
    ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use itertools::Itertools;

use super::machine::{MOST_RANKS, MachineOptions};
use crate::{
    error::{Exit, Skip, Usage, say, usage},
    import,
    layer::JobInfo,
    planner::{
        plan::{Choice, Choices, MOST_GPUS, Planner, Ranking, Training, quoted_peak},
        predict::{LaunchOverhead, Predictor},
    },
    report::{AttentionForm, Case, Kind, Recompute, Report, Status},
    types::{
        DeviceKind, Dtype, Kernel, ModelConfig, Overlap, Sizes, format_bytes, or_sizes, parse_count_up_to,
        parse_memory, parse_percent,
    },
};

const MOST_SEQUENCES: usize = 1 << 20;
const LONGEST_SEQUENCE: usize = 1 << 20;
const LARGEST_MICRO_BATCH: usize = 1 << 10;

/// The layout to train a model with, ranked on the rates in a saved report
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  tpbench plan suite.json --model llama3-70b --gpus 256 --global-batch 512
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
    /// Chunks of layers per stage; above 1 the pipeline is interleaved [default: all that the layers allow]
    #[arg(long, value_name = "N", value_parser = Sizes::counts_up_to::<{ ModelConfig::MOST_LAYERS }>)]
    virtual_stages: Option<Sizes>,
    /// Context-parallel widths [default: all up to 64 that leave a GPU 2048 tokens of a sequence]
    #[arg(long, value_name = "N", value_parser = Sizes::counts_up_to::<MOST_RANKS>)]
    cp: Option<Sizes>,
    /// Sequences per micro-batch [default: all up to 64 that divide the batch]
    #[arg(long, value_name = "N", value_parser = Sizes::counts_up_to::<LARGEST_MICRO_BATCH>)]
    micro_batch: Option<Sizes>,
    /// What the backward pass computes again [default: none and full, and selective for unfused attention]
    #[arg(long, value_delimiter = ',')]
    recompute: Vec<Recompute>,
    /// ZeRO stages [default: 0 and 1, and 3 where the replicas are all the parallelism]
    #[arg(long, value_name = "STAGE", value_delimiter = ',', value_parser = PossibleValuesParser::new(["0", "1", "3"]).try_map(|stage| stage.parse::<u8>()))]
    zero: Vec<u8>,
    /// Divide the tokens among a tensor-parallel group between its blocks [default: both ways]
    #[arg(long, value_name = "BOOL", value_delimiter = ',', num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    sequence_parallel: Vec<bool>,
    /// The type in which gradients are accumulated: fp32, or that of the weights [default: fp32]
    #[arg(long, value_name = "TYPE", value_delimiter = ',', value_parser = PossibleValuesParser::new(["fp32", "bf16", "fp16"]).try_map(|name| Dtype::from_str(&name, false)))]
    gradients: Vec<Dtype>,
    /// The share of a GPU's memory that the recommended layout leaves free
    #[arg(long, value_name = "PERCENT", default_value = "20%", value_parser = parse_percent)]
    headroom: f64,
    /// One GPU's memory, such as 80G [default: as in the report]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    gpu_memory: Option<usize>,
    /// The type of the weights and activations. In fp8 all but the GEMMs' operands stay in bf16 [default: bf16 on a GPU, fp32 on the CPU]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// How the framework computes attention [default: fused for the heads that FlashAttention takes]
    #[arg(long, value_name = "FORM")]
    attention: Option<AttentionForm>,
    /// The framework hides no communication behind its compute
    #[arg(long)]
    no_overlap: bool,
    #[command(flatten)]
    machine: MachineOptions,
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
        if let Some(other) = self.gradients.iter().find(|&&own| own != Dtype::Fp32 && own != dtype.output()) {
            usage!("a job in {dtype} cannot have {other} gradients: pass --gradients fp32");
        }
        if self.headroom >= 1.0 {
            usage!("--headroom would leave no memory for the job: give less than 100%");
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
                can_overlap: !self.no_overlap,
                has_userbuffers: !self.no_overlap && job.device == DeviceKind::Cuda && dtype.bytes() <= 2,
                tp: or_sizes(&self.tp, &[]),
                pp: or_sizes(&self.pp, &[]),
                virtual_stages: or_sizes(&self.virtual_stages, &[]),
                cp: or_sizes(&self.cp, &[]),
                micro_batch: or_sizes(&self.micro_batch, &[]),
                recompute: self.recompute.clone(),
                zero: self.zero.clone(),
                sequence_parallel: self.sequence_parallel.clone(),
                gradients: self.gradients.clone(),
            },
            gpus: self.gpus,
            gpu_memory: self.gpu_memory(source)?,
            headroom: self.headroom,
            peak: quoted_peak(&source.ranks[0].device, dtype),
            block: training.block(job, kernel, overlap),
        })
    }
}

/// A value that was asked for by name must not vanish from the table without a word.
fn warn_of_unused(Planner { training, choices, gpus, .. }: &Planner, candidates: &[Choice]) {
    let warn = |what: String, only: Choices| {
        if let Err(rule) = only.on(training, *gpus) {
            say(format!("tpbench: warning: no layout has {what}: {rule}"));
        }
    };
    let check = |flag: &str, list: fn(&mut Choices) -> &mut Vec<usize>, of: fn(&Choice) -> usize| {
        let asked = list(&mut choices.clone()).clone();
        let unused =
            asked.into_iter().filter(|value| !candidates.iter().map(of).contains(value)).collect_vec();
        if !unused.is_empty() {
            let mut only = choices.clone();
            list(&mut only).clone_from(&unused);
            warn(format!("--{flag} {}", unused.iter().join(",")), only);
        }
    };
    check("tp", |all| &mut all.tp, |one| one.tp);
    check("pp", |all| &mut all.pp, |one| one.pp);
    check("virtual-stages", |all| &mut all.virtual_stages, |one| one.virtual_stages);
    check("cp", |all| &mut all.cp, |one| one.cp);
    check("micro-batch", |all| &mut all.micro_batch, |one| one.micro_batch);
    if choices.sequence_parallel == [true] && choices.tp.is_empty() && *gpus > 1 {
        warn("--sequence-parallel".to_owned(), Choices { tp: (2..=*gpus).collect(), ..choices.clone() });
    }
}

pub fn run(options: &Options) -> Result<Exit> {
    let machine = &options.machine;
    let (source, mut notes) = machine.load()?;
    let job = machine.job(&source)?;
    let flags = machine.link_flags(&source);
    let planner = options.planner(&source, &job, flags.ranks_per_node)?;
    let mut predictor =
        Predictor::new(&source, &flags, machine.launch_overhead_or(LaunchOverhead::EagerPyTorch));
    let lacking = |error: anyhow::Error| match error.downcast::<Skip>() {
        Ok(lack) => Usage(format!("nothing can be planned from {}: {lack}", machine.file.display())).into(),
        Err(other) => other,
    };
    let Planner { training, choices, gpus, .. } = &planner;
    let candidates = choices.on(training, *gpus).map_err(|rule| {
        let nearest = choices.nearest_gpus(training, *gpus);
        let hint =
            nearest.map(|gpus| format!(". The nearest that works is --gpus {gpus}")).unwrap_or_default();
        Usage(format!("no layout divides {} among {gpus} GPUs: {rule}{hint}", options.model))
    })?;
    let Ranking { plan, layouts, block } = planner.rank(&candidates, &mut predictor).map_err(lacking)?;
    warn_of_unused(&planner, &candidates);
    notes.extend(machine.assumed_node(&source, *gpus));
    notes.extend(predictor.warnings_without_widths());
    let any_fits = layouts.iter().any(|layout| layout.fits);
    let exit = machine.deliver(source, notes, |empty| Report {
        kind: Kind::Plan,
        results: vec![block],
        plan: Some(plan),
        layouts,
        ..empty
    })?;
    if !any_fits {
        usage!("every layout needs more memory than a GPU's {}", format_bytes(planner.gpu_memory));
    }
    Ok(exit)
}
