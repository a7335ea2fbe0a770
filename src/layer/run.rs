//! One layer at one width, with the ways of overlapping that it may use.

use anyhow::Result;
use itertools::Itertools;

use super::{GroupPosition, OverlapChoice, Schedule, StepConfig};
use crate::{
    error::skip,
    report::{
        Case, Label, Record,
        case::{LayerCase, Scope},
    },
    types::{Block, DeviceKind, Kernel, Layer, ModelConfig, Overlap, Regime, ScalingMode, Transport},
};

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
        StepConfig::new(&self.whole_layer(), position, choice)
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
