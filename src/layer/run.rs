//! One layer at one width: the ways of overlapping that it may use, its case and its figures.

use anyhow::Result;
use itertools::Itertools;

use super::{GroupPosition, OverlapChoice, Schedule, StepConfig};
use crate::{
    error::skip,
    report::{
        Case, DeviceInfo, Label, Metrics, Record,
        case::{LayerCase, Scope},
    },
    types::{
        Block, DeviceKind, Kernel, Layer, ModelConfig, Overlap, Regime, ScalingMode, SizeClass, Transport,
    },
};

/// The SMs that Transformer Engine leaves to its reduce-scatter.
pub const NCCL_SMS: usize = 16;

/// What the cases of a layer depend on, besides the flags.
pub struct JobInfo {
    pub device: DeviceKind,
    pub size_class: SizeClass,
    pub sms: Option<usize>,
    pub ranks: usize,
    /// The library for collectives, unless the flags name one.
    pub library: Transport,
}

#[derive(Clone, Debug)]
pub struct LayerRun {
    pub device: DeviceKind,
    /// In weak scaling, one rank's shard.
    pub layer: Layer,
    pub model: Option<ModelConfig>,
    pub kernel: Kernel,
    pub regime: Regime,
    pub comm: Transport,
    pub overlap: Overlap,
    /// The candidates of `best`. Any other overlap has exactly one.
    pub choices: Vec<OverlapChoice>,
    pub width: usize,
    /// The scaling series that this is a point of.
    pub mode: Option<ScalingMode>,
}

impl LayerRun {
    /// This run as a point of a scaling series.
    pub fn scaled(&self, mode: ScalingMode) -> Self {
        Self { mode: Some(mode), ..self.clone() }
    }

    pub fn whole_layer(&self) -> Layer {
        let shards = if self.mode == Some(ScalingMode::Weak) { self.width } else { 1 };
        self.layer.widened(shards)
    }

    /// A `Skip` unless a block's heads can be divided among the ranks. Only then is there a schedule.
    pub fn require_even_heads(&self) -> Result<()> {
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

    /// A lone rank has nothing to overlap.
    pub fn candidates(&self) -> &[OverlapChoice] {
        if self.width == 1 { &[OverlapChoice::NONE] } else { &self.choices }
    }

    pub fn config(&self, choice: OverlapChoice, rank: usize) -> StepConfig {
        let position = GroupPosition { rank, ranks: self.width, emulated: self.is_emulated() };
        StepConfig::new(&self.whole_layer(), self.device, position, choice)
    }

    /// Rank 0's schedule for each candidate. Every rank has the same buffers and as many messages.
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
        let mut record = Record::planned(case, Scope::group(self.device, self.width));
        record.labels.extend(self.is_emulated().then_some(Label::Emulated));
        record
    }

    pub fn record(&self) -> Record {
        self.record_of(self.case())
    }

    /// A record that is equal for runs that do the same work. It leaves out the scaling series, and on one rank also
    /// the overlap and the library.
    pub fn work_identity(&self) -> Record {
        let case = LayerCase { mode: None, model: None, model_config: None, ..self.case() };
        let comm = case.comm.map(|_| Transport::Mpi);
        let alone = LayerCase { overlap: Overlap::None, chunks: None, comm_sms: None, comm, ..case };
        self.record_of(if self.width == 1 { alone } else { case })
    }
}

/// A step and its two baselines, in seconds.
pub struct StepSeconds {
    pub step: f64,
    /// The parts of the step during which compute ran, and during which communication ran.
    pub compute: f64,
    pub communication: f64,
    /// The step without any overlap.
    pub serial: f64,
    /// The step without any communication.
    pub compute_only: f64,
    /// The part of `compute_only` during which compute ran.
    pub compute_alone: f64,
}

impl LayerRun {
    /// Sets the metrics of a record that already has its `seconds`.
    pub fn set_metrics(&self, record: &mut Record, seconds: &StepSeconds, device: &DeviceInfo) {
        let StepSeconds { step, compute, communication, serial, compute_only, compute_alone } = *seconds;
        let ratio = |part: f64, whole: f64| (whole > 0.0).then(|| part / whole);
        record.metrics = Metrics {
            tokens_per_second: record.per_second(self.layer.tokens as f64 / self.width as f64),
            compute_seconds: Some(compute),
            communication_seconds: Some(communication),
            communication_to_compute: ratio(communication, compute),
            compute_only_seconds: Some(compute_only),
            serial_seconds: Some(serial),
            exposed_communication_seconds: Some(step - compute_only),
            hidden_share: ratio(serial - step, serial - compute_only),
            gemm_slowdown: ratio(compute, compute_alone),
            ..Metrics::default()
        };
        record.set_rate(device);
    }
}
