//! The flags that describe a layer, and the runs that they expand to. `tp`, `scale` and `predict` share them.

use anyhow::Result;
use clap::ValueEnum;
use itertools::{Itertools, iproduct};

use super::block::BlockOptions;
use crate::{
    error::usage,
    import,
    layer::{JobInfo, LayerRun, NCCL_SMS, OverlapChoice},
    types::{
        Activation, Block, DeviceKind, Dtype, Kernel, Layer, LayerKind, Model, ModelConfig, Overlap, Regime,
        SizeClass, Sizes, Transport, or_default, or_sizes,
    },
};

/// Bounds the operations of a step.
const MOST_CHUNKS: usize = 64;
const MOST_EMULATED: usize = 64;

/// The flags that describe a layer and how it runs.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct LayerOptions {
    /// Layers [default: block with a flag of the block; mlp on a GPU and with --model or --activation; otherwise column]
    #[arg(long, value_delimiter = ',')]
    layer: Vec<LayerKind>,
    /// Take the shapes from llama3-8b, llama3-70b, llama3-405b, gpt3-175b, or a Hugging Face config.json or its
    /// folder [default: llama3-8b on a GPU]
    #[arg(long, value_delimiter = ',', value_parser = import::model::parse, conflicts_with_all = ["hidden", "ffn", "activation"])]
    model: Vec<ModelConfig>,
    /// Rows of the input [default: 8192 on a GPU]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    tokens: Option<Sizes>,
    /// The hidden size
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    hidden: Option<Sizes>,
    /// The feed-forward size, which is divided among the ranks
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    ffn: Option<Sizes>,
    /// The MLP's activation [default: swiglu]
    #[arg(long, value_delimiter = ',')]
    activation: Vec<Activation>,
    #[command(flatten)]
    block: BlockOptions,
    /// Divide the tokens among the ranks outside the layer; =false,true runs both ways
    #[arg(long, value_name = "BOOL", value_delimiter = ',', num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    sequence_parallel: Vec<bool>,
    /// How to hide the communication [default: best in tp, backward in scale]
    #[arg(long, value_delimiter = ',')]
    overlap: Vec<Overlap>,
    /// Chunks of a collective when chunked, and of each rank's shard when fused [default: 4 and 2]
    #[arg(long, value_name = "N", value_parser = Sizes::counts_up_to::<MOST_CHUNKS>)]
    chunks: Option<Sizes>,
    /// SMs left to NCCL while it overlaps; 0 lets both compete [default: 16]
    #[arg(long, value_name = "N")]
    comm_sms: Option<Sizes>,
    /// The library for collectives [default: nccl between GPUs where it is found; otherwise mpi]
    #[arg(long, value_delimiter = ',')]
    pub comm: Vec<Transport>,
    /// Do one rank's share of a layer on this many ranks, with pinned host memory in place of the peers
    #[arg(long, value_name = "P", value_parser = Sizes::counts_up_to::<MOST_EMULATED>, conflicts_with_all = ["ranks", "comm", "comm_sms"])]
    emulate_ranks: Option<Sizes>,
    /// GEMM kernels [default: best]
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<Kernel>,
    /// Types. In fp8 the GEMMs' operands are cast, and the rest stays in bf16 [default: bf16 on a GPU, fp32 on the CPU]
    #[arg(long, value_delimiter = ',')]
    pub dtype: Vec<Dtype>,
    /// The state to measure in [default: sustained on a GPU; burst on the CPU and with --quick]
    #[arg(long, value_delimiter = ',')]
    regime: Vec<Regime>,
}

struct DefaultSizes {
    tokens: usize,
    hidden: usize,
    ffn: usize,
}

impl DefaultSizes {
    fn of(size_class: SizeClass) -> Self {
        match size_class {
            SizeClass::QuickCpu => Self { tokens: 128, hidden: 256, ffn: 512 },
            SizeClass::SmallCpu | SizeClass::QuickGpu => Self { tokens: 512, hidden: 512, ffn: 2048 },
            SizeClass::LargeCpu => Self { tokens: 2048, hidden: 4096, ffn: 14336 },
            SizeClass::Gpu => Self { tokens: 8192, hidden: 4096, ffn: 14336 },
        }
    }
}

/// What `--model` sets, and what a model is recognised by.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct MlpShape {
    hidden: usize,
    ffn: usize,
    activation: Activation,
}

impl MlpShape {
    fn of(ModelConfig { hidden, ffn, activation, .. }: ModelConfig) -> Self {
        Self { hidden, ffn, activation }
    }
}

/// The built-in model that has these shapes.
fn built_in(mlp: MlpShape, block: Option<Block>) -> Option<ModelConfig> {
    let mut models = Model::value_variants().iter().map(|model| model.config());
    models.find(|model| {
        MlpShape::of(*model) == mlp && block.is_none_or(|own| Block::of(model, own.seq_len) == own)
    })
}

impl LayerOptions {
    /// The default block.
    pub fn block() -> Self {
        Self { layer: vec![LayerKind::Block], ..Self::default() }
    }

    pub fn are_tokens_given(&self) -> bool {
        self.tokens.is_some()
    }

    fn validate(&self, job: &JobInfo) -> Result<()> {
        let half_of_sms = job.sms.map_or(usize::MAX, |all| all / 2);
        if let Some(value) = or_sizes(&self.comm_sms, &[]).into_iter().find(|&value| value > half_of_sms) {
            usage!("--comm-sms {value} is too many: use at most {half_of_sms}");
        }
        Ok(())
    }

    /// Every layer that the flags describe, with its model if it has one.
    fn layers(&self, job: &JobInfo) -> Result<Vec<(Layer, Option<ModelConfig>)>> {
        let usual = DefaultSizes::of(job.size_class);
        let on_gpu = job.device == DeviceKind::Cuda;
        let by_hand = iproduct!(
            or_sizes(&self.hidden, &[usual.hidden]),
            or_sizes(&self.ffn, &[usual.ffn]),
            or_default(&self.activation, &[Activation::Swiglu])
        );
        let by_hand = by_hand.map(|(hidden, ffn, activation)| (MlpShape { hidden, ffn, activation }, None));
        let of_models = self.model.iter().map(|&model| (MlpShape::of(model), Some(model))).collect_vec();
        let usual_kind = if self.block.is_given() {
            LayerKind::Block
        } else if on_gpu || !self.model.is_empty() || !self.activation.is_empty() {
            LayerKind::Mlp
        } else {
            LayerKind::Column
        };
        let mut layers = Vec::new();
        for (kind, dtype, tokens, (shape, given), sequence_parallel) in iproduct!(
            or_default(&self.layer, &[usual_kind]),
            or_default(&self.dtype, &[if on_gpu { Dtype::Bf16 } else { Dtype::Fp32 }]),
            or_sizes(&self.tokens, &[usual.tokens]),
            or_default(&of_models, &by_hand.collect_vec()),
            or_default(&self.sequence_parallel, &[false])
        ) {
            let MlpShape { hidden, ffn, .. } = shape;
            let activation = if kind.has_mlp() { shape.activation } else { Activation::Swiglu };
            let plain =
                Layer { kind, tokens, hidden, ffn, dtype, activation, sequence_parallel, block: None };
            let variants = match kind {
                LayerKind::Block => self.block.layers(plain, given, self.are_tokens_given(), job.device)?,
                _ => vec![plain],
            };
            layers.extend(
                variants.into_iter().map(|layer| (layer, given.or_else(|| built_in(shape, layer.block)))),
            );
        }
        Ok(layers.into_iter().unique_by(|(layer, _)| *layer).collect())
    }

    /// The ways to run an overlap. For `best` they are its candidates, with those that split nothing first.
    fn choices(&self, overlap: Overlap, comm: Transport, for_best: bool) -> Vec<OverlapChoice> {
        let chunks = match (overlap, for_best) {
            (Overlap::Best, _) => {
                let all = [Overlap::None, Overlap::Backward, Overlap::Chunked, Overlap::Fused];
                return all.into_iter().flat_map(|overlap| self.choices(overlap, comm, true)).collect();
            }
            (Overlap::Chunked, _) => or_sizes(&self.chunks, if for_best { &[2, 4] } else { &[4] }),
            (Overlap::Fused, _) => or_sizes(&self.chunks, if for_best { &[1, 2, 4] } else { &[2] }),
            _ => vec![],
        };
        let shares_sms = comm == Transport::Nccl && matches!(overlap, Overlap::Backward | Overlap::Chunked);
        let comm_sms = if shares_sms { or_sizes(&self.comm_sms, &[NCCL_SMS]) } else { vec![] };
        let or_none = |values: Vec<usize>| or_default(&values.into_iter().map(Some).collect_vec(), &[None]);
        iproduct!(or_none(chunks), or_none(comm_sms))
            .map(|(chunks, comm_sms)| OverlapChoice { overlap, chunks, comm_sms })
            .collect()
    }

    /// One list for each combination of the flags, with a run for each width in `ranks`, or else in `default`.
    pub fn runs(
        &self,
        job: &JobInfo,
        overlap: Overlap,
        ranks: &Option<Sizes>,
        default: &[usize],
    ) -> Result<Vec<Vec<LayerRun>>> {
        self.validate(job)?;
        let widths = or_sizes(ranks, default);
        widths.iter().try_for_each(|&width| job.require_ranks("--ranks", width))?;
        let usual = if self.emulate_ranks.is_some() { Transport::Pinned } else { job.library };
        let mut runs = Vec::new();
        for ((layer, model), regime, comm, overlap, kernel) in iproduct!(
            self.layers(job)?,
            or_default(
                &self.regime,
                &[if job.size_class == SizeClass::Gpu { Regime::Sustained } else { Regime::Burst }]
            ),
            or_default(&self.comm, &[usual]),
            or_default(&self.overlap, &[overlap]),
            or_default(&self.kernel, &[Kernel::Best])
        ) {
            let choices = self.choices(overlap, comm, false);
            for choices in choices.chunks(if overlap == Overlap::Best { choices.len() } else { 1 }) {
                let run = LayerRun {
                    device: job.device,
                    layer,
                    model,
                    kernel,
                    regime,
                    comm,
                    overlap,
                    choices: choices.to_vec(),
                    width: 1,
                    replicas: 1,
                    tp: None,
                    mode: None,
                };
                runs.push(
                    or_sizes(&self.emulate_ranks, &widths)
                        .into_iter()
                        .map(|width| LayerRun { width, ..run.clone() })
                        .collect(),
                );
            }
        }
        Ok(runs)
    }
}
