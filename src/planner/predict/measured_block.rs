//! What a measured block's timeline says of its kernels.

use itertools::Itertools;

use crate::{
    layer::{Action, Compute},
    report::{Interval, Record, case::LayerCase},
    types::{AttentionShape, DeviceKind, Phase},
};

struct TimedKernel {
    compute: Compute,
    phase: Phase,
    seconds: f64,
}

/// The kernels of a block or of an fp8 layer, with the times that they have on all SMs and without communication.
pub struct MeasuredBlock<'a> {
    pub case: &'a LayerCase,
    kernels: Vec<TimedKernel>,
}

impl<'a> MeasuredBlock<'a> {
    pub fn of(record: &'a Record) -> Option<Self> {
        let case: &LayerCase =
            record.case.of().filter(|case: &&LayerCase| case.heads.is_some() || case.dtype.is_fp8())?;
        let serial = record.timeline.first()?.without_overlap();
        let intervals = serial.iter().filter(|interval| !interval.communicates).collect_vec();
        // In the timeline, the GPU's clock rises while it waits for collectives.
        let busy = Interval::busy(intervals.iter().copied());
        let stretch = record.metrics.compute_only_seconds? / busy;

        let schedule = case.serial_schedule(record.device, record.rank_count);
        let operations = schedule.without_communication().operations.into_iter();
        let kernels = operations.zip(intervals).map(|(operation, interval)| match operation.action {
            Action::Compute(compute) if operation.name == interval.name => Some(TimedKernel {
                seconds: stretch * interval.seconds() * speed_beside_casts(record.device, &compute),
                phase: operation.phase,
                compute,
            }),
            _ => None,
        });
        Some(Self { case, kernels: kernels.collect::<Option<_>>()? })
    }

    /// Of all its GEMMs together.
    pub fn gemm_flops_per_second(&self) -> f64 {
        let gemms = self.kernels.iter().filter(|kernel| matches!(kernel.compute, Compute::Gemm(_)));
        gemms.clone().map(|gemm| gemm.compute.flops()).sum::<f64>()
            / gemms.map(|gemm| gemm.seconds).sum::<f64>()
    }

    /// The shape and the seconds of one pass of its attention.
    pub fn attention(&self, phase: Phase) -> Option<(AttentionShape, f64)> {
        self.kernels.iter().find_map(|kernel| match &kernel.compute {
            Compute::Attention(pass) if kernel.phase == phase => Some((pass.shape, kernel.seconds)),
            _ => None,
        })
    }
}

/// The share of its speed that a kernel keeps when it leaves a share of a GPU's SMs to casts.
pub(super) fn speed_beside_casts(device: DeviceKind, compute: &Compute) -> f64 {
    if device == DeviceKind::Cuda { 1.0 / (1.0 + compute.share_for_casts()) } else { 1.0 }
}
