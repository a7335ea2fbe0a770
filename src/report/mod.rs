//! The JSON report: one document per run, in base units, with undefined figures left out.
//!
//! A [`Report`] holds the [`Run`], its [`Rank`]s, and a [`Record`] for each [`Case`] that it measured. Those are the
//! raw data. Its scaling [`Series`], [`Roofs`], [`Finding`]s and [`HostVerdict`]s are derived from them, and are computed
//! again whenever tpbench reads a report. [`Report::load`] opens a report that any release has saved.

pub mod case;
mod finding;
mod health;
mod host;
mod load;
mod metrics;
mod migrate;
mod plan;
mod power;
mod rank;
mod ratio;
mod record;
mod resolved;
mod roofline;
mod run;
mod seconds;
mod series;
mod step;
mod store;
mod trace;
mod validate;

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use case::{BenchmarkName, Case};
pub use finding::*;
pub use health::*;
pub use host::*;
pub use metrics::*;
pub use plan::*;
pub use power::*;
pub use rank::*;
pub use ratio::RatioInterval;
pub use record::*;
pub use resolved::*;
pub use roofline::*;
pub use run::*;
pub use seconds::*;
pub use series::*;
pub use step::*;
pub(crate) use store::Store;
pub use trace::*;

use crate::types::{DeviceKind, IdSet, named_enum};

/// The format version that this release writes.
const SCHEMA: u32 = 1;

named_enum! {
    /// What a report is.
    Kind {
        /// Measurements. Only runs are merged and judged together
        Run = "run",
        /// What `predict` simulated
        Prediction = "prediction",
        /// The layouts that `plan` ranked
        Plan = "plan",
        /// Kernels imported from Nsight Compute
        Profile = "profile",
        /// Where `topo` found or would bind the ranks
        Placement = "placement",
        /// What `trace` found in another program's traces
        Trace = "trace",
    }
}

/// Everything that one command measured or derived.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub schema: u32,
    /// A report from before this key gets it when it is loaded.
    #[serde(default = "migrate::unknown_kind")]
    pub kind: Kind,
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
    /// Computed with `findings`. Only a run has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<HostVerdict>,
    /// Computed with `findings`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unjudged: Vec<Unjudged>,
    /// The `--tolerance` that it was judged by, as a fraction.
    pub tolerance: Option<f64>,
    /// What `--expect-hosts` and `--expect-gpus` asked for.
    #[serde(default, skip_serializing_if = "Roster::is_empty")]
    pub roster: Roster,
    /// What `tpbench plan` was asked.
    pub plan: Option<TrainingPlan>,
    /// The ways to run `plan`'s job, fastest first. Those that do not fit are included.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layouts: Vec<ParallelLayout>,
    /// What `tpbench trace` found. The ranks of its findings are these, and `ranks` is empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<Box<Trace>>,
    /// Present if it was merged from several runs.
    pub merged: Option<Merged>,
}

impl Report {
    /// A run with no results yet.
    pub(crate) fn new(run: Run, ranks: Vec<Rank>) -> Self {
        Self {
            schema: SCHEMA,
            kind: Kind::Run,
            run,
            ranks,
            results: Vec::new(),
            scaling: Vec::new(),
            roofs: Roofs::default(),
            findings: Vec::new(),
            hosts: Vec::new(),
            unjudged: Vec::new(),
            tolerance: None,
            roster: Roster::default(),
            plan: None,
            layouts: Vec::new(),
            trace: None,
            merged: None,
        }
    }

    /// Whether a fault was injected, so that it says nothing about the machine.
    pub fn is_drill(&self) -> bool {
        self.run.drill.is_some()
    }

    /// Whether it is evidence about a machine.
    pub(crate) fn is_real_run(&self) -> bool {
        self.kind == Kind::Run && !self.is_drill()
    }

    pub(crate) fn tolerance(&self) -> f64 {
        self.tolerance.unwrap_or_default()
    }

    /// The findings that are more than information.
    pub fn warnings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.severity >= Severity::Warning)
    }

    /// What could not be read of the hardware's state on some rank, as a phrase.
    pub(crate) fn unchecked_state(&self) -> Option<String> {
        let states = self.ranks.iter().flat_map(|rank| &rank.health);
        // Many hosts have no EDAC driver, which matters only to a test of their memory.
        let tests_host =
            self.measured(BenchmarkName::Memtest).iter().any(|test| test.device == DeviceKind::Cpu);
        let lacks_host_ecc = tests_host && states.clone().all(|health| health.host_ecc.is_none());
        let probes = states
            .flat_map(|health| &health.unchecked)
            .chain(lacks_host_ecc.then_some(&Probe::HostEcc))
            .sorted()
            .dedup()
            .join(", ");
        (!probes.is_empty()).then(|| format!("unchecked (cannot be read): {probes}"))
    }

    /// The own name and Slurm's name of each rank's host, and of each host that was left out or lost.
    pub(crate) fn host_names(&self) -> impl Iterator<Item = (&String, &Option<String>)> {
        let of_ranks = self.ranks.iter().map(|rank| (&rank.host, &rank.slurm_node));
        let excluded = self.run.excluded.iter().map(|node| (&node.host, &node.slurm_node));
        of_ranks.chain(excluded).chain(self.run.lost.iter().map(|node| (&node.host, &node.slurm_node)))
    }

    /// The ranks that the evidence points at.
    pub fn faulty_ranks(&self) -> IdSet {
        let verdicts = self.hosts.iter().flat_map(|host| &host.ranks);
        verdicts
            .filter(|rank| rank.device.max(rank.nic) == HostStatus::Faulty)
            .map(|verdict| verdict.rank)
            .collect()
    }

    /// The software that a rank ran with.
    pub fn libraries_of<'a>(&'a self, rank: &'a Rank) -> &'a Libraries {
        rank.libraries.as_ref().unwrap_or(&self.run.libraries)
    }

    /// The results with a status. A measurement that several cases share counts once.
    pub fn count(&self, status: Status) -> usize {
        self.results.iter().filter(|record| record.status == status && !record.is_reused()).count()
    }

    /// The most ranks on one host.
    pub fn widest_node(&self) -> usize {
        self.ranks.iter().counts_by(|rank| &rank.host).into_values().max().unwrap_or(1)
    }

    /// The suite on a real H200, in the first format.
    #[cfg(test)]
    pub(crate) fn fixture() -> Self {
        load::parse(include_bytes!("../../tests/fixtures/report-v1.json").as_slice()).unwrap()
    }

    /// The results that have times and whose case is a `T`, each with that case.
    pub(crate) fn measured_cases<T: case::Definition>(&self) -> impl Iterator<Item = (&Record, &T)> + Clone {
        let measured = self.results.iter().filter(|record| record.seconds.is_some());
        measured.filter_map(|record| Some((record, record.case.of()?)))
    }

    /// A benchmark's results that have times.
    pub fn measured(&self, benchmark: BenchmarkName) -> Vec<&Record> {
        self.results
            .iter()
            .filter(|record| record.benchmark() == benchmark && record.seconds.is_some())
            .collect()
    }
}
