//! A report's passes of attention, and how a pass's time follows its shape.

use super::{estimate::doublings, measured_block::MeasuredBlock};
use crate::{
    report::{Case, DeviceInfo, Record},
    types::{AttentionKernel, AttentionShape, Block, Dtype, Model, Phase, Regime},
};

/// The rows of queries or keys that one SM takes at a time.
const TILE: f64 = 128.0;
// These three were fitted to the wgmma kernel on an H200, at 1 x 8192 and 4 x 2048 with 32 heads and at 1 x 8192 with 8.
/// A tile's start, end and masked diagonal cost as much as this many more tokens in its sequence.
const FORWARD_OVERHEAD_TOKENS: f64 = 430.0;
const BACKWARD_OVERHEAD_TOKENS: f64 = 620.0;
/// The tiles' worth of time that each SM loses while the last tiles end.
const IDLE_TILES: f64 = 0.15;

/// A measured forward or backward pass.
pub struct MeasuredPass<'a> {
    pub record: &'a Record,
    pub shape: AttentionShape,
    pub dtype: Dtype,
    pub regime: Regime,
    pub phase: Phase,
    pub seconds: f64,
}

impl<'a> MeasuredPass<'a> {
    /// The passes of the best kernel, alone or in a block.
    pub fn all_of(record: &'a Record) -> impl Iterator<Item = Self> {
        let block = MeasuredBlock::of(record);
        let of_phase = move |phase: Phase| match (&record.case, &block) {
            (Case::Attention(case), _) if case.kernel == AttentionKernel::Best => {
                let metrics = &record.metrics;
                let seconds =
                    if phase == Phase::Forward { metrics.forward_seconds } else { metrics.backward_seconds }?;
                Some(Self {
                    record,
                    shape: case.shape(),
                    dtype: case.dtype,
                    regime: case.regime,
                    phase,
                    seconds,
                })
            }
            (_, Some(block)) => {
                let (shape, seconds) = block.attention(phase)?;
                Some(Self {
                    record,
                    shape,
                    dtype: block.case.dtype.wide(record.device),
                    regime: block.case.regime,
                    phase,
                    seconds,
                })
            }
            _ => None,
        };
        let passes = [Phase::Forward, Phase::Backward].into_iter().filter_map(of_phase);
        passes.filter(|pass| pass.seconds > 0.0 && pass.shape.flops() > 0.0)
    }

    /// How far off a prediction of `shape` from this pass may be, as in `Estimate::new`.
    pub fn spread(&self, shape: AttentionShape) -> f64 {
        let apart =
            |size: fn(AttentionShape) -> usize| doublings(size(shape) as f64, size(self.shape) as f64);
        0.2 * apart(|shape| shape.head_dim)
            + 0.05 * apart(|shape| shape.seq_len)
            + 0.02 * apart(|shape| shape.sequences * shape.heads)
    }
}

/// The shape that the suite measures.
pub fn usual_shape() -> AttentionShape {
    let model = Model::Llama3_8b.config();
    Block::of(&model, model.context).attention(model.context, 1)
}

/// A figure that a pass's time is proportional to: its FLOP, and on a GPU what short sequences and few tiles lose.
pub fn effort(shape: AttentionShape, phase: Phase, device: &DeviceInfo) -> f64 {
    let Some(sms) = device.multiprocessors else { return shape.flops() };
    let overhead = if phase == Phase::Forward { FORWARD_OVERHEAD_TOKENS } else { BACKWARD_OVERHEAD_TOKENS };
    let length = shape.seq_len as f64;
    let tiles = shape.sequences as f64 * shape.heads as f64 * (length / TILE).ceil();
    shape.flops() * (1.0 + overhead / length) * (1.0 + IDLE_TILES * sms as f64 / tiles)
}
