//! The result of one case.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Burn, Energy, Params, Pop, Resolved, Telemetry, Timeline, Times, Work};
use crate::terms::{
    BenchmarkName, DeviceKind, IdSet, Link,
    units::{byte_rate, flop_rate},
    words,
};

words! {
    /// What became of a case.
    Status {
        /// Run and checked
        Passed = "passed",
        Failed = "failed",
        Skipped = "skipped",
        /// Read from a profile, so not checked
        Imported = "imported",
        /// Simulated, so neither run nor checked
        Predicted = "predicted",
    }
}

words! {
    /// A caveat that follows a figure into every output.
    Label {
        /// Ranks took turns on one GPU
        SharedGpu = "shared_gpu",
        /// Ranks took turns on a core
        Oversubscribed = "oversubscribed",
        /// A fault was injected
        Drill = "drill",
        /// It ran under --profile, so a profiler may have slowed it
        Profiled = "profiled",
        /// The data fits the last-level cache
        CacheResident = "cache_resident",
        /// Host memory stood in for the other ranks
        Emulated = "emulated",
        /// A GPU's data went through host memory to reach MPI
        Staged = "staged",
        /// It was simulated from other measurements
        Predicted = "predicted",
    }
}

/// One case, over all the ranks that ran it.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    /// The case's name, the same across runs and releases.
    pub case: String,
    pub benchmark: BenchmarkName,
    pub device: DeviceKind,
    pub params: Params,
    pub resolved: Resolved,
    /// The ranks that worked together or, where each worked alone, all that took part.
    pub rank_count: usize,
    /// Every rank that took part, in one group or in several side by side.
    pub members: IdSet,
    pub status: Status,
    /// Why the case failed or was skipped.
    pub reason: Option<String>,
    pub labels: BTreeSet<Label>,
    pub check: Option<Check>,
    /// One operation, on the median rank or group.
    pub seconds: Option<Seconds>,
    /// The slowest rank or group, where there are several.
    pub worst: Option<Worst>,
    pub metrics: Metrics,
    /// The state of the median rank's GPU during the samples.
    pub telemetry: Option<Telemetry>,
    /// Where the case ran for long enough without a rest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub energy: Vec<Energy>,
    pub per_rank: PerRank,
    /// Every pair of ranks that a point-to-point case measured: the link matrix.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pairs: Vec<PairTime>,
    /// A burn-in on each member.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub burn: Vec<Burn>,
    /// A layer's raw times on each rank of the median group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub times: Vec<Times>,
    /// Computed from `times`.
    pub pop: Option<Box<Pop>>,
    pub roofline: Option<Box<Work>>,
    /// A layer's step on the first few ranks of the median group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<Timeline>,
}

impl Record {
    /// A case that has not run.
    pub fn planned(benchmark: BenchmarkName, device: DeviceKind, name: &str, params: Params) -> Self {
        Self {
            case: format!("{benchmark}/{device}/{name}"),
            benchmark,
            device,
            params,
            resolved: Resolved::default(),
            rank_count: 0,
            members: IdSet::default(),
            status: Status::Skipped,
            reason: None,
            labels: BTreeSet::new(),
            check: None,
            seconds: None,
            worst: None,
            metrics: Metrics::default(),
            telemetry: None,
            per_rank: PerRank::default(),
            energy: Vec::new(),
            pairs: Vec::new(),
            burn: Vec::new(),
            times: Vec::new(),
            pop: None,
            roofline: None,
            timeline: Vec::new(),
        }
    }

    /// The rank numbers that stand alone in it. The others are in `members` and `worst`.
    pub fn lone_ranks(&mut self) -> impl Iterator<Item = &mut usize> {
        let Self { check, pairs, times, timeline, burn, .. } = self;
        (check.iter_mut().flat_map(|check| &mut check.failed_ranks))
            .chain(pairs.iter_mut().flat_map(|pair| &mut pair.ranks))
            .chain(times.iter_mut().map(|times| &mut times.rank))
            .chain(timeline.iter_mut().map(|line| &mut line.rank))
            .chain(burn.iter_mut().map(|burn| &mut burn.rank))
    }

    /// The records in groups that share a key, in the order in which the keys first appear.
    pub fn grouped<'a, Key: PartialEq>(
        records: impl IntoIterator<Item = &'a Self>,
        key: impl Fn(&'a Self) -> Key,
    ) -> Vec<Vec<&'a Self>> {
        let mut groups: Vec<(Key, Vec<&Self>)> = Vec::new();
        for record in records {
            let own = key(record);
            match groups.iter_mut().find(|(key, _)| *key == own) {
                Some((_, group)) => group.push(record),
                None => groups.push((own, vec![record])),
            }
        }
        groups.into_iter().map(|(_, group)| group).collect()
    }

    /// The rate that it is quoted by: FLOP, a collective's bus bytes, or bytes.
    pub fn rate(&self) -> Option<f64> {
        self.metrics.flops_per_second.or(self.metrics.bus_bytes_per_second).or(self.metrics.bytes_per_second)
    }

    /// A rate in the unit of [`Self::rate`].
    pub fn format_rate(&self, rate: f64) -> String {
        if self.metrics.flops_per_second.is_some() { flop_rate(rate) } else { byte_rate(rate) }
    }

    /// Whether ranks took turns on a core or a GPU, so that its times mean little.
    pub fn took_turns(&self) -> bool {
        self.labels.contains(&Label::SharedGpu) || self.labels.contains(&Label::Oversubscribed)
    }

    /// `amount` over the median time, if the case ran and took any.
    pub fn per_second(&self, amount: f64) -> Option<f64> {
        self.seconds.map(|seconds| amount / seconds.median).filter(|rate| rate.is_finite())
    }

    /// This case, not run because of `reason`.
    pub fn skipped(self, reason: String) -> Self {
        Self { status: Status::Skipped, reason: Some(reason), ..self }
    }
}

/// The comparison with an independent reference, on the rank that came out worst.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    /// The largest normwise error of any strip. Left out where the result holds NaN or infinity.
    pub error: Option<f64>,
    pub limit: f64,
    /// The share of the elements compared with the reference. All are tested for being finite.
    pub coverage: f64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_ranks: Vec<usize>,
}

/// Statistics of the time of one operation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Seconds {
    pub median: f64,
    pub mean: f64,
    pub min: f64,
    pub p95: f64,
    pub samples: usize,
}

/// The slowest of the ranks or groups that ran a case side by side.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Worst {
    pub members: IdSet,
    /// Its median.
    pub seconds: f64,
}

/// One link of a point-to-point case.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PairTime {
    /// Where messages go one way, the sender is first.
    pub ranks: [usize; 2],
    pub link: Link,
    /// The median time of one message.
    pub seconds: f64,
}

/// Figures derived from the times. Rates are per rank, from the median, without padding.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Metrics {
    /// Of the dominant precision, in one operation.
    pub flops: Option<f64>,
    /// Those FLOP a byte of DRAM.
    pub intensity: Option<f64>,
    pub flops_per_second: Option<f64>,
    pub bytes_per_second: Option<f64>,
    /// A collective's rate as the load on one rank's link. One rank has none.
    pub bus_bytes_per_second: Option<f64>,
    /// The sums over pairs that send at once.
    pub total_bytes_per_second: Option<f64>,
    pub total_messages_per_second: Option<f64>,
    /// One operation as OSU and nccl-tests quote it: each rank's mean, averaged over the ranks that time it.
    pub rank_mean_seconds: Option<f64>,
    /// The rate over the device's derived peak.
    pub share_of_peak: Option<f64>,
    /// The rate over that of cuBLAS, from samples taken in turn with this case's.
    pub ratio_to_cublas: Option<f64>,
    pub forward_seconds: Option<f64>,
    pub backward_seconds: Option<f64>,
    /// Time in a step's products, averaged over the ranks of the median group.
    pub compute_seconds: Option<f64>,
    /// Time in a step's transfers, waits for other ranks included, likewise.
    pub communication_seconds: Option<f64>,
    pub communication_to_compute: Option<f64>,
    pub tokens_per_second: Option<f64>,
    /// A step of the same products, unsplit and with no communication.
    pub compute_only_seconds: Option<f64>,
    /// A step with no overlap.
    pub serial_seconds: Option<f64>,
    /// The step minus `compute_only_seconds`.
    pub exposed_communication_seconds: Option<f64>,
    /// How much of what a step with no overlap exposes is no longer exposed. It can be negative.
    pub hidden_share: Option<f64>,
    /// `compute_seconds` over that of the products alone.
    pub gemm_slowdown: Option<f64>,
    /// The energy of one operation on one rank's device, from `energy`.
    pub joules: Option<f64>,
    pub flops_per_joule: Option<f64>,
    pub bytes_per_joule: Option<f64>,
}

/// Lists that follow `members`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PerRank {
    /// The median of each rank's own samples.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub seconds: Vec<f64>,
    /// Left out unless every member has sensors.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub telemetry: Vec<Telemetry>,
}
