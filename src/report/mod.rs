//! The JSON report: one document a run, in base units, with undefined figures left out.

mod load;
mod power;
mod rank;
mod record;
mod roofline;
mod run;
mod step;
mod store;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub use power::*;
pub use rank::*;
pub use record::*;
pub use roofline::*;
pub use run::*;
pub use step::*;
pub use store::{Store, write_atomically};

use crate::terms::{BenchmarkName, DeviceKind, ScalingMode, words};

/// The format version that this release writes.
const SCHEMA: u32 = 1;

/// Everything that one run measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub schema: u32,
    pub run: Run,
    pub ranks: Vec<Rank>,
    pub results: Vec<Record>,
    /// Computed from `results`.
    pub scaling: Vec<Series>,
    /// Computed from `results`, or given with an imported profile.
    #[serde(default, skip_serializing_if = "Roofs::is_empty")]
    pub roofs: Roofs,
    /// Computed from `results` and `ranks`.
    pub findings: Vec<Finding>,
}

impl Report {
    /// A report with no results yet.
    pub fn new(run: Run, ranks: Vec<Rank>) -> Self {
        let (results, scaling, roofs, findings) = Default::default();
        Self { schema: SCHEMA, run, ranks, results, scaling, roofs, findings }
    }

    pub fn has_warnings(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity >= Severity::Warning)
    }

    /// A benchmark's results that have times.
    pub fn measured(&self, benchmark: BenchmarkName) -> Vec<&Record> {
        self.results
            .iter()
            .filter(|record| record.benchmark == benchmark && record.seconds.is_some())
            .collect()
    }
}

/// One layer at several widths.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Series {
    pub mode: ScalingMode,
    pub device: DeviceKind,
    /// The layer. In a weak series, `ffn` is one rank's shard.
    pub params: Params,
    /// The width that speed-up and efficiency refer to: the narrowest that passed.
    pub base_rank_count: usize,
    pub points: Vec<Point>,
}

/// One width of a scaling series.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Point {
    pub rank_count: usize,
    /// The result that this point comes from.
    pub case: String,
    /// One step, forward and backward.
    pub seconds: f64,
    /// Work a second, over the base's.
    pub speedup: f64,
    /// Speed-up over the growth in ranks.
    pub efficiency: f64,
    pub communication_to_compute: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub exposed_communication_seconds: Option<f64>,
    pub pop: Option<Pop>,
    pub labels: Vec<Label>,
}

words! {
    /// How much a finding matters.
    Severity {
        Info = "info",
        Warning = "warning",
        Error = "error",
    }
}

words! {
    /// The kind of a finding.
    FindingCode {
        WrongResult = "wrong_result",
        SlowRank = "slow_rank",
        SlowLink = "slow_link",
        Throttled = "throttled",
        NodeExcluded = "node_excluded",
        MoreRanksThanCores = "more_ranks_than_cores",
        SharedCores = "shared_cores",
        FarCores = "far_cores",
        OneCore = "one_core",
        BindingRefused = "binding_refused",
        HiddenPeers = "hidden_peers",
        TensorEstimate = "tensor_estimate",
        InterruptedProfile = "interrupted_profile",
        RoundedProfile = "rounded_profile",
        MixedProfiles = "mixed_profiles",
    }
}

/// Something that a reader of the report should know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub code: FindingCode,
    pub severity: Severity,
    pub ranks: Vec<usize>,
    pub message: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_of_the_first_format_opens_whole() {
        let saved = include_str!("../../tests/fixtures/report-v1.json");
        let report: Report = serde_json::from_str(saved).unwrap();
        assert_eq!(
            serde_json::to_value(report).unwrap(),
            serde_json::from_str::<serde_json::Value>(saved).unwrap()
        );
    }
}
