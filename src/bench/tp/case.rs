//! One layer at one width: its name, its memory and its record.

use anyhow::Result;
use itertools::Itertools;

use crate::{
    bench::{Case, Session},
    execute::Arena,
    layer::{Layer, Plan, Schedule},
    report::{KernelName, Label, Params, Record},
    terms::{BenchmarkName, DeviceKind, Kernel, LayerKind, Model, Overlap, Regime, ScalingMode, Transport},
};

/// An overlap with its settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub overlap: Overlap,
    pub chunks: Option<usize>,
    pub comm_sms: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct LayerRun {
    pub(super) device: DeviceKind,
    /// In weak scaling, one rank's shard.
    pub(super) layer: Layer,
    pub(super) model: Option<Model>,
    pub(super) kernel: Kernel,
    pub(super) regime: Regime,
    pub(super) comm: Transport,
    pub(super) overlap: Overlap,
    /// One, or the candidates of `best`.
    pub(super) choices: Vec<Choice>,
    pub(super) width: usize,
    /// The scaling series that this is a point of.
    pub(super) mode: Option<ScalingMode>,
}

impl LayerRun {
    /// The same as a point of a scaling series.
    pub fn scaled(&self, mode: ScalingMode) -> Self {
        Self { mode: Some(mode), ..self.clone() }
    }

    pub fn whole_layer(&self) -> Layer {
        let shards = if self.mode == Some(ScalingMode::Weak) { self.width } else { 1 };
        Layer { ffn: self.layer.ffn * shards, ..self.layer }
    }

    pub(super) fn is_emulated(&self) -> bool {
        self.comm == Transport::Pinned
    }

    /// A lone rank has nothing to overlap.
    pub(super) fn candidates(&self) -> &[Choice] {
        if self.width == 1 {
            &[Choice { overlap: Overlap::None, chunks: None, comm_sms: None }]
        } else {
            &self.choices
        }
    }

    pub(super) fn plan(&self, choice: Choice, rank: usize) -> Plan {
        Plan::new(
            &self.whole_layer(),
            [rank, self.width],
            choice.overlap,
            choice.chunks.unwrap_or(1),
            self.is_emulated(),
        )
    }

    /// Rank 0's plan for each candidate, with the multiprocessors that it leaves to NCCL.
    pub fn plans(&self) -> Vec<(Plan, Option<usize>)> {
        self.candidates().iter().map(|&choice| (self.plan(choice, 0), choice.comm_sms)).collect()
    }

    pub(super) fn outlines(&self) -> Vec<Schedule> {
        self.plans().into_iter().map(|(plan, _)| self.whole_layer().schedule(plan, 0, 0)).collect()
    }

    pub fn record(&self) -> Record {
        let Layer { kind, tokens, hidden, ffn, dtype, activation, sequence_parallel } = self.whole_layer();
        let Self { kernel, regime, width, mode, overlap, comm, .. } = *self;
        let fixed = Some(self.choices[0]).filter(|_| overlap != Overlap::Best);
        let params = Params {
            mode,
            layer: Some(kind),
            model: self.model,
            activation: (kind == LayerKind::Mlp).then_some(activation),
            sequence_parallel: Some(sequence_parallel),
            overlap: Some(overlap),
            chunks: fixed.and_then(|choice| choice.chunks),
            comm_sms: fixed.and_then(|choice| choice.comm_sms),
            comm: (!self.is_emulated()).then_some(comm),
            emulate_ranks: self.is_emulated().then_some(width),
            kernel: Some(KernelName::Gemm(kernel)),
            dtype: Some(dtype),
            tokens: Some(tokens),
            hidden: Some(hidden),
            ffn: Some(ffn),
            regime: Some(regime),
            ..Params::default()
        };
        let (layer, overlap) =
            (params.layer_name().unwrap_or_default(), params.overlap_name().unwrap_or_default());
        let ranks =
            if self.is_emulated() { format!("emulated{width}") } else { format!("{comm}/ranks{width}") };
        let name = format!("{layer}/{kernel}/{dtype}/{tokens}x{hidden}x{ffn}/{regime}/{overlap}/{ranks}");
        let record = match mode {
            Some(mode) => {
                Record::planned(BenchmarkName::Scale, self.device, &format!("{mode}/{name}"), params)
            }
            None => Record::planned(BenchmarkName::Tp, self.device, &name, params),
        };
        Record {
            rank_count: width,
            labels: self.is_emulated().then_some(Label::Emulated).into_iter().collect(),
            ..record
        }
    }
}

impl Case for LayerRun {
    fn planned(&self) -> Vec<Record> {
        vec![self.record()]
    }

    fn bytes(&self) -> usize {
        let [own, host] = Arena::bytes(&self.outlines(), self.layer.dtype);
        if self.device == DeviceKind::Cpu { own.saturating_add(host) } else { own }
    }

    /// Work that an earlier case has measured is not measured again: on one rank, all overlaps and both
    /// kinds of scaling are the same step.
    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let comm = (self.width > 1 || self.is_emulated()).then_some(self.comm);
        let work = format!(
            "{:?}",
            (self.whole_layer(), self.kernel, self.regime, comm, self.candidates(), self.width)
        );
        let measured = session.once(work, || {
            let teams = session.teams(if self.is_emulated() { 1 } else { self.width });
            let measured = session.rejoin(teams.as_deref().map(|teams| self.measure(session, teams)))?;
            Ok(session
                .collect(self.record(), measured)
                .map(|(record, group)| self.complete(session, record, group)))
        })?;
        let Record { case, benchmark, params, .. } = self.record();
        Ok(measured.map(|record| Record { case, benchmark, params, ..record }).into_iter().collect_vec())
    }
}
