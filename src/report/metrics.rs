//! The figures of a result.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{RatioInterval, Spread};
use crate::types::{Link, units::ratio};

/// One link of a point-to-point case.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PairTime {
    /// Where messages go one way, the sender is first.
    pub ranks: [usize; 2],
    pub link: Link,
    /// The median time of one message.
    pub seconds: f64,
    /// Its best sample, and the 95th percentile.
    pub min: Option<f64>,
    pub p95: Option<f64>,
}

impl PairTime {
    pub(crate) fn new(ranks: [usize; 2], link: Link, times: Spread) -> Self {
        Self { ranks, link, seconds: times.median, min: Some(times.min), p95: Some(times.p95) }
    }

    pub(crate) fn spread(&self) -> Spread {
        let median = self.seconds;
        Spread { min: self.min.unwrap_or(median), median, p95: self.p95.unwrap_or(median) }
    }
}

/// Figures derived from the times. Rates are per rank, from the median, without padding.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Metrics {
    /// The FLOP of one operation in its dominant precision.
    pub flops: Option<f64>,
    /// `flops` per byte of DRAM traffic.
    pub intensity: Option<f64>,
    pub flops_per_second: Option<f64>,
    pub bytes_per_second: Option<f64>,
    /// A collective's bus bandwidth, as nccl-tests defines it. Left out on one rank.
    pub bus_bytes_per_second: Option<f64>,
    /// The sums over pairs that send at once.
    pub total_bytes_per_second: Option<f64>,
    pub total_messages_per_second: Option<f64>,
    /// One operation as OSU and nccl-tests quote it: each rank's mean, averaged over the ranks that time it.
    pub rank_mean_seconds: Option<f64>,
    /// A collective in place, averaged like `rank_mean_seconds`. Only `--format nccl-tests` measures it.
    pub in_place_seconds: Option<f64>,
    /// The rate over the device's derived peak.
    pub share_of_peak: Option<f64>,
    /// The rate over that of cuBLAS, from samples taken in turn with this case's.
    pub ratio_to_cublas: Option<f64>,
    /// From the paired samples of the median rank, widened if need be to hold `ratio_to_cublas`.
    pub ratio_to_cublas_interval: Option<RatioInterval>,
    /// The rate over that of the CPU's BLAS, from samples taken in turn with this case's.
    pub ratio_to_blas: Option<f64>,
    /// From the paired samples of the median rank, widened if need be to hold `ratio_to_blas`.
    pub ratio_to_blas_interval: Option<RatioInterval>,
    pub forward_seconds: Option<f64>,
    pub backward_seconds: Option<f64>,
    /// The rates of attention's passes.
    pub forward_flops_per_second: Option<f64>,
    pub backward_flops_per_second: Option<f64>,
    /// Time in a step's kernels, less a fused GEMM's waits, averaged over the ranks of the median group.
    pub compute_seconds: Option<f64>,
    /// Time in a step's transfers, waits for other ranks included, averaged over the same ranks.
    pub communication_seconds: Option<f64>,
    pub communication_to_compute: Option<f64>,
    pub tokens_per_second: Option<f64>,
    /// A step of the same GEMMs, unsplit and with no communication.
    pub compute_only_seconds: Option<f64>,
    /// A step with no overlap.
    pub serial_seconds: Option<f64>,
    /// The step minus `compute_only_seconds`.
    pub exposed_communication_seconds: Option<f64>,
    /// With `--tp`, its two parts: what a replica's own collectives add, and what the gradients' all-reduces add to that.
    pub exposed_tensor_parallel_seconds: Option<f64>,
    pub exposed_data_parallel_seconds: Option<f64>,
    /// The bus bandwidth of the replicas' all-reduces on each rank, in the step with no overlap.
    pub gradient_bus_bytes_per_second: Option<f64>,
    /// The fraction of the serial step's exposed communication that the overlap hides. It can be negative.
    pub hidden_share: Option<f64>,
    /// `compute_seconds` over that of the GEMMs alone.
    pub gemm_slowdown: Option<f64>,
    /// The energy of one operation on one rank's device, from `energy`.
    pub joules: Option<f64>,
    pub flops_per_joule: Option<f64>,
    pub bytes_per_joule: Option<f64>,
}

impl Metrics {
    pub(crate) fn ratio_to_cublas_text(&self) -> Option<String> {
        Some(ratio_text(self.ratio_to_cublas?, self.ratio_to_cublas_interval))
    }

    pub(crate) fn ratio_to_blas_text(&self) -> Option<String> {
        Some(ratio_text(self.ratio_to_blas?, self.ratio_to_blas_interval))
    }
}

/// A ratio with its interval, as tables show it.
fn ratio_text(value: f64, interval: Option<RatioInterval>) -> String {
    // `naive` is hundreds of times slower than a library, which two decimals would show as zero.
    if value < 0.0095 {
        return format!("{value:.4}");
    }
    let interval = interval.map(|found| format!(" [{}, {}]", ratio(found.low), ratio(found.high)));
    ratio(value) + &interval.unwrap_or_default()
}
