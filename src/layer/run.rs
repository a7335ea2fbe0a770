//! One layer on one group of ranks: the ways of overlapping that it may use, its case and its figures.

use anyhow::Result;
use itertools::Itertools;

use super::{GroupPosition, OverlapChoice, Schedule, StepConfig};
use crate::{
    error::{skip, usage},
    report::{
        Case, DeviceInfo, Label, Metrics, Record,
        case::{LayerCase, Scope},
    },
    types::{
        Block, Collective, DeviceKind, Kernel, Layer, ModelConfig, Overlap, Regime, ScalingMode, SizeClass,
        Transport,
    },
};

/// The SMs that Transformer Engine leaves to its reduce-scatter.
pub const NCCL_SMS: usize = 16;

/// The widest layer that runs unless a flag asks for a wider one. Real jobs add replicas beyond it.
pub const WIDEST_BY_DEFAULT: usize = 16;

/// What the cases of a layer depend on, besides the flags.
pub struct JobInfo {
    pub device: DeviceKind,
    pub size_class: SizeClass,
    pub sms: Option<usize>,
    pub ranks: usize,
    /// The library for collectives, unless the flags name one.
    pub library: Transport,
}

impl JobInfo {
    /// Refuses a `flag` that asks for more `ranks` than the job has.
    pub fn require_ranks(&self, flag: &str, ranks: usize) -> Result<()> {
        let started = self.ranks;
        if ranks > started {
            usage!(
                "{flag} {ranks} is more than the {started} that were started: lower it, or start more with srun -n{ranks}"
            );
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct LayerRun {
    pub device: DeviceKind,
    /// In weak scaling, one rank's shard, or with `tp` one replica's layer.
    pub layer: Layer,
    pub model: Option<ModelConfig>,
    pub kernel: Kernel,
    pub regime: Regime,
    pub comm: Transport,
    pub overlap: Overlap,
    /// The candidates of `best`. Any other overlap has exactly one.
    pub choices: Vec<OverlapChoice>,
    /// The ranks of each replica.
    pub width: usize,
    pub replicas: usize,
    /// The width beyond which its series adds replicas.
    pub tp: Option<usize>,
    /// The scaling series that this is a point of.
    pub mode: Option<ScalingMode>,
}

impl LayerRun {
    /// This run as a point of a scaling series.
    pub fn scaled(&self, mode: ScalingMode) -> Self {
        Self { mode: Some(mode), ..self.clone() }
    }

    /// All ranks of a group.
    pub fn ranks(&self) -> usize {
        self.width * self.replicas
    }

    /// The unsharded layer, on the batch of all replicas.
    pub fn whole_layer(&self) -> Layer {
        match (self.mode, self.tp) {
            (Some(ScalingMode::Weak), None) => self.layer.widened(self.width),
            (Some(ScalingMode::Weak), Some(_)) => {
                Layer { tokens: self.layer.tokens.saturating_mul(self.replicas), ..self.layer }
            }
            _ => self.layer,
        }
    }

    /// A `Skip` unless the heads and the batch can be divided among the ranks. Only then is there a schedule.
    pub fn require_divisible(&self) -> Result<()> {
        let layer = self.whole_layer();
        let (tokens, replicas) = (layer.tokens, self.replicas);
        let least = replicas.saturating_mul(layer.sample_tokens());
        if tokens < least {
            let sample = if layer.block.is_some() { "a whole sequence" } else { "a token" };
            skip!(
                "{tokens} tokens do not give each of {replicas} replicas {sample}: use at least --tokens {least}"
            );
        }
        self.require_even_heads()
    }

    fn require_even_heads(&self) -> Result<()> {
        let Some(block) = self.whole_layer().block.filter(|block| !block.splits_over(self.width)) else {
            return Ok(());
        };
        let Block { heads, kv_heads, .. } = block;
        let widths = (1..=heads).filter(|&width| block.splits_over(width)).join(", ");
        skip!("{heads} query heads with {kv_heads} KV heads can be divided only at the widths {widths}")
    }

    pub fn is_emulated(&self) -> bool {
        self.comm == Transport::Pinned
    }

    /// A lone rank has nothing to overlap, and replicas of one rank have nothing for `best` to split.
    pub fn candidates(&self) -> &[OverlapChoice] {
        let is_unsplit = |choice: &&OverlapChoice| choice.chunks.is_none();
        match (self.width, self.replicas) {
            (1, 1) => &[OverlapChoice::NONE],
            (1, _) => &self.choices[..self.choices.iter().take_while(is_unsplit).count().max(1)],
            _ => &self.choices,
        }
    }

    pub fn config(&self, choice: OverlapChoice, rank: usize) -> StepConfig {
        let position =
            GroupPosition { rank, width: self.width, replicas: self.replicas, emulated: self.is_emulated() };
        StepConfig::new(&self.whole_layer(), self.device, position, choice)
    }

    /// The SMs that GEMMs leave to NCCL. A fused layer has no use for them, but the all-reduces of its replicas do.
    pub fn comm_sms(&self, choice: OverlapChoice) -> Option<usize> {
        let is_fused_beside_nccl = choice.overlap == Overlap::Fused && self.comm == Transport::Nccl;
        choice.comm_sms.or((is_fused_beside_nccl && self.replicas > 1).then_some(NCCL_SMS))
    }

    /// Rank 0's schedule for each candidate. No rank has larger buffers, and all have as many messages.
    pub fn candidate_schedules(&self) -> Vec<Schedule> {
        self.candidates().iter().map(|&choice| self.whole_layer().schedule(self.config(choice, 0))).collect()
    }

    fn case(&self) -> LayerCase {
        let Layer { kind, tokens, hidden, ffn, dtype, activation, sequence_parallel, block } =
            self.whole_layer();
        let fixed = Some(self.choices[0]).filter(|_| self.overlap != Overlap::Best);
        LayerCase {
            mode: self.mode,
            kind,
            model: self.model.and_then(|model| model.built_in()),
            model_config: self.model.filter(|model| model.built_in().is_none()),
            activation: kind.has_mlp().then_some(activation),
            sequence_parallel,
            overlap: self.overlap,
            chunks: fixed.and_then(|choice| choice.chunks),
            comm_sms: fixed.and_then(|choice| choice.comm_sms),
            comm: (!self.is_emulated()).then_some(self.comm),
            emulate_ranks: self.is_emulated().then_some(self.width),
            tp: self.tp,
            kernel: self.kernel,
            dtype,
            tokens,
            hidden,
            ffn,
            seq_len: block.map(|block| block.seq_len),
            heads: block.map(|block| block.heads),
            kv_heads: block.map(|block| block.kv_heads),
            head_dim: block.map(|block| block.head_dim),
            norm: block.map(|block| block.norm),
            rope: block.map(|block| block.rope),
            regime: self.regime,
        }
    }

    fn record_of(&self, case: LayerCase) -> Record {
        let case = if case.mode.is_some() { Case::Scale(case) } else { Case::Tp(case) };
        let mut record = Record::planned(case, Scope::group(self.device, self.ranks()));
        record.labels.extend(self.is_emulated().then_some(Label::Emulated));
        record
    }

    pub fn record(&self) -> Record {
        self.record_of(self.case())
    }

    /// A record that is equal for runs that do the same work. It leaves out the scaling series, and on one rank also
    /// the overlap and the library.
    pub fn work_identity(&self) -> Record {
        let tp = self.tp.filter(|_| self.replicas > 1);
        let case = LayerCase { mode: None, tp, model: None, model_config: None, ..self.case() };
        let comm = case.comm.map(|_| Transport::Mpi);
        let alone = LayerCase { overlap: Overlap::None, chunks: None, comm_sms: None, comm, ..case };
        self.record_of(if self.ranks() == 1 { alone } else { case })
    }
}

/// A step and its baselines, in seconds.
pub struct StepSeconds {
    pub step: f64,
    /// The parts of the step during which compute ran, and during which communication ran.
    pub compute: f64,
    pub communication: f64,
    /// The step without any overlap.
    pub serial: f64,
    /// The step without the replicas' all-reduces.
    pub unreduced: f64,
    /// The step without any communication.
    pub compute_only: f64,
    /// The part of `compute_only` during which compute ran.
    pub compute_alone: f64,
    /// The time of the replicas' all-reduces in the step without overlap, for each byte of gradients.
    pub per_gradient_byte: f64,
}

impl LayerCase {
    /// The first rank's step without overlap, in a group of so many `ranks`.
    pub(crate) fn serial_schedule(&self, device: DeviceKind, ranks: usize) -> Schedule {
        let (width, replicas) = (self.width(ranks), self.replicas(ranks));
        let position = GroupPosition { rank: 0, width, replicas, emulated: self.emulate_ranks.is_some() };
        self.layer().schedule(StepConfig::new(&self.layer(), device, position, OverlapChoice::NONE))
    }
}

impl LayerRun {
    /// Sets the metrics of a record that already has its `seconds`.
    pub fn set_metrics(&self, record: &mut Record, seconds: &StepSeconds, device: &DeviceInfo) {
        let StepSeconds {
            step,
            compute,
            communication,
            serial,
            unreduced,
            compute_only,
            compute_alone,
            per_gradient_byte,
        } = *seconds;
        let ratio = |part: f64, whole: f64| (whole > 0.0).then(|| part / whole);
        record.metrics = Metrics {
            tokens_per_second: record.per_second(self.whole_layer().tokens as f64 / self.ranks() as f64),
            compute_seconds: Some(compute),
            communication_seconds: Some(communication),
            communication_to_compute: ratio(communication, compute),
            compute_only_seconds: Some(compute_only),
            serial_seconds: Some(serial),
            exposed_communication_seconds: Some(step - compute_only),
            exposed_tensor_parallel_seconds: self.tp.map(|_| unreduced - compute_only),
            exposed_data_parallel_seconds: self.tp.map(|_| step - unreduced),
            gradient_bus_bytes_per_second: Collective::AllReduce
                .bus_factor(self.replicas)
                .and_then(|factor| ratio(factor, per_gradient_byte)),
            hidden_share: ratio(serial - step, serial - compute_only),
            gemm_slowdown: ratio(compute, compute_alone),
            ..Metrics::default()
        };
        record.set_rate(device);
    }
}
