//! The result of one case.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    BenchmarkName, Burn, Case, Counts, DeviceInfo, Earlier, Energy, Metrics, PairTime, Pop, Rank, Recheck,
    Resolved, Seconds, Spread, Telemetry, Timeline, Times,
    case::{Amount, CollectiveCase, Figures, Judged, Scope, TestedMemory, need::Need, schema::CaseSchema},
};
use crate::{
    error::Skipped,
    types::{
        DeviceKind, Grouping, IdSet, named_enum,
        units::{byte_rate, flop_rate},
    },
};

named_enum! {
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

named_enum! {
    /// A caveat that follows a figure into every output.
    Label {
        /// Ranks took turns on one GPU
        SharedGpu = "shared_gpu",
        /// Ranks took turns on a core
        Oversubscribed = "oversubscribed",
        /// A fault was injected
        Injected = "drill",
        /// A profiler or compute-sanitizer may have slowed it
        Profiled = "profiled",
        /// The data fits the last-level cache
        CacheResident = "cache_resident",
        /// Host memory stood in for the other ranks
        Emulated = "emulated",
        /// A GPU's data went through host memory to reach MPI
        Staged = "staged",
        /// Pages had left the memory that the case names, as a GH200 can move them into HBM
        Migrated = "migrated",
        /// It was simulated from other measurements
        Predicted = "predicted",
        /// It repeats the measurement of an earlier case that is the same work
        Reused = "reused",
        /// A test scripted the clock, so the times are made up
        ScriptedClock = "scripted_clock",
    }
}

/// One case, over all the ranks that ran it.
#[skip_serializing_none]
#[serde_with::apply(Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")])]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    /// The case's name, the same across runs and releases.
    #[serde(rename = "case")]
    pub name: String,
    /// In JSON it is the keys `benchmark` and `params`.
    #[serde(flatten)]
    #[schemars(with = "CaseSchema")]
    pub case: Case,
    pub device: DeviceKind,
    pub resolved: Resolved,
    /// The ranks that worked together or, where each worked alone, all that took part.
    pub rank_count: usize,
    /// Every rank that took part, in one group or in several side by side.
    pub members: IdSet,
    pub status: Status,
    /// Why the case failed or was skipped.
    pub reason: Option<String>,
    /// The hosts that could not run a skipped case, if the others could have.
    pub refused_by: Vec<String>,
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
    pub energy: Vec<Energy>,
    pub per_rank: PerRank,
    /// Every pair of ranks that a point-to-point case measured: the link matrix.
    pub pairs: Vec<PairTime>,
    /// The repeats of the ranks or links that looked slow.
    pub rechecks: Vec<Recheck>,
    /// In a merged report, the times that later runs replaced.
    pub earlier: Vec<Earlier>,
    /// A burn-in on each member.
    pub burn: Vec<Burn>,
    /// A memory test on each member.
    pub memtest: Vec<TestedMemory>,
    /// A layer's raw times on each rank of the median group.
    pub times: Vec<Times>,
    /// Computed from `times`.
    pub pop: Option<Box<Pop>>,
    pub roofline: Option<Box<Counts>>,
    /// A layer's step on the first few ranks of the median group.
    pub timeline: Vec<Timeline>,
}

impl Record {
    /// A case that has not run.
    pub(crate) fn planned(case: Case, scope: Scope) -> Self {
        Self {
            name: case.name_parts(scope).join("/"),
            case,
            device: scope.device,
            resolved: Resolved { method: scope.method, ..Resolved::default() },
            rank_count: scope.ranks,
            members: IdSet::default(),
            status: Status::Skipped,
            reason: None,
            refused_by: Vec::new(),
            labels: BTreeSet::new(),
            check: None,
            seconds: None,
            worst: None,
            metrics: Metrics::default(),
            telemetry: None,
            per_rank: PerRank::default(),
            energy: Vec::new(),
            pairs: Vec::new(),
            rechecks: Vec::new(),
            earlier: Vec::new(),
            burn: Vec::new(),
            memtest: Vec::new(),
            times: Vec::new(),
            pop: None,
            roofline: None,
            timeline: Vec::new(),
        }
    }

    pub fn benchmark(&self) -> BenchmarkName {
        self.case.benchmark()
    }

    pub(crate) fn scope(&self) -> Scope {
        Scope { device: self.device, ranks: self.rank_count, method: self.resolved.method }
    }

    /// What a case's table row is made from.
    pub(crate) fn figures(&self) -> Figures<'_> {
        Figures {
            scope: self.scope(),
            seconds: self.seconds,
            metrics: &self.metrics,
            resolved: &self.resolved,
            pairs: &self.pairs,
            burn: &self.burn,
        }
    }

    /// What a slow time in this result is evidence against.
    pub(crate) fn judged(&self) -> Judged {
        self.case.definition().judged(self.scope())
    }

    /// What one operation asks of a GPU and its links.
    pub(crate) fn needs(&self) -> Vec<Need> {
        self.case.definition().needs(self.scope())
    }

    /// Its work in a sentence, such as `STREAM on the CPU`.
    pub(crate) fn topic(&self) -> String {
        let place =
            if self.device == DeviceKind::Cpu && self.judged() == Judged::Ranks { " on the CPU" } else { "" };
        self.case.definition().topic() + place
    }

    /// Names the results that one fault would slow alike, such as `burst gemm on cuda`.
    pub(crate) fn kind_of_work(&self) -> String {
        let regime = match &self.case {
            Case::Gemm(case) => Some(case.regime),
            Case::Attention(case) => Some(case.regime),
            Case::Tp(case) | Case::Scale(case) => Some(case.regime),
            _ => None,
        };
        let regime = regime.map(|regime| format!("{regime} ")).unwrap_or_default();
        format!("{regime}{} on {}", self.benchmark(), self.device)
    }

    /// The FLOP or bytes of one operation on one rank.
    pub(crate) fn work(&self) -> Option<Amount> {
        self.case.definition().work(self.scope())
    }

    /// Derives the rate, and its share of the peak of `device`, from the case's work and the median time.
    pub(crate) fn set_rate(&mut self, device: &DeviceInfo) {
        let Some(work) = self.work() else { return };
        let rate = self.per_second(work.value());
        match work {
            Amount::Flops(_) => self.metrics.flops_per_second = rate,
            Amount::Bytes(_) => self.metrics.bytes_per_second = rate,
        }
        self.metrics.share_of_peak =
            rate.zip(self.case.definition().peak(device)).map(|(rate, peak)| rate / peak);
    }

    /// The array or message size, where the case has one that can be swept.
    pub(crate) fn swept_bytes(&self) -> Option<usize> {
        self.case.clone().swept_bytes_mut().copied()
    }

    /// What all sizes of its sweep have in common: its case with a size of zero.
    pub(crate) fn sweep(&self) -> Option<Case> {
        let mut sweep = self.case.clone();
        *sweep.swept_bytes_mut()? = 0;
        Some(sweep)
    }

    /// Whether it repeats an earlier result, and so is no further evidence.
    pub fn is_reused(&self) -> bool {
        self.labels.contains(&Label::Reused)
    }

    /// Whether a profiler or a sanitizer may have slowed it.
    pub(crate) fn is_profiled(&self) -> bool {
        self.labels.contains(&Label::Profiled)
    }

    /// Whether its times are new evidence about the hardware.
    pub(crate) fn is_evidence(&self) -> bool {
        self.status == Status::Passed && !self.is_reused()
    }

    /// Each member with its times. Where only the median is known, it stands for all three.
    pub(crate) fn member_times(&self) -> impl Iterator<Item = (usize, Spread)> {
        let PerRank { seconds, min, p95, .. } = &self.per_rank;
        self.members.iter().zip(seconds).enumerate().map(|(index, (&rank, &median))| {
            let of = |list: &[f64]| list.get(index).copied().unwrap_or(median);
            (rank, Spread { min: of(min), median, p95: of(p95) })
        })
    }

    /// How its members were divided into groups.
    pub(crate) fn grouping(&self) -> Grouping {
        Grouping { width: self.rank_count, stride: self.case.of().map_or(1, CollectiveCase::stride) }
    }

    /// Its members in the groups that ran it side by side. Groups take up one node before the next.
    pub(crate) fn groups(&self, ranks: &[Rank]) -> Vec<Vec<usize>> {
        let mut first_on_node = HashMap::new();
        for &rank in self.members.iter() {
            first_on_node.entry(ranks[rank].node()).or_insert(rank);
        }
        let by_node = self.members.iter().copied().sorted_by_key(|&rank| first_on_node[ranks[rank].node()]);
        let grouping = self.grouping();
        let mut groups: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (position, rank) in by_node.enumerate() {
            groups.entry(grouping.group_at(position)).or_default().push(rank);
        }
        groups.into_values().collect()
    }

    /// The rate, in the unit of [`Self::rate`], of a rank or link that took `seconds`.
    pub(crate) fn rate_at(&self, seconds: f64) -> Option<f64> {
        Some(self.rate()? * self.seconds?.median / seconds).filter(|rate| rate.is_finite())
    }

    /// The bus bandwidth of a group that took `seconds`. Replicas that took longer are taken to have reduced as much slower.
    pub(crate) fn bus_rate_at(&self, seconds: f64) -> Option<f64> {
        let rate = self.metrics.bus_bytes_per_second.or(self.metrics.gradient_bus_bytes_per_second)?;
        Some(rate * self.seconds?.median / seconds).filter(|rate| rate.is_finite())
    }

    /// Every rank number in it, apart from those in `members` and `worst`.
    pub(crate) fn lone_ranks(&mut self) -> impl Iterator<Item = &mut usize> {
        let Self { check, pairs, rechecks, earlier, times, timeline, burn, memtest, .. } = self;
        (check.iter_mut().flat_map(|check| &mut check.failed_ranks))
            .chain(pairs.iter_mut().flat_map(|pair| &mut pair.ranks))
            .chain(rechecks.iter_mut().flat_map(|recheck| &mut recheck.ranks))
            .chain(earlier.iter_mut().flat_map(|earlier| &mut earlier.ranks))
            .chain(times.iter_mut().map(|times| &mut times.rank))
            .chain(timeline.iter_mut().map(|line| &mut line.rank))
            .chain(burn.iter_mut().map(|burn| &mut burn.rank))
            .chain(memtest.iter_mut().map(|tested| &mut tested.rank))
    }

    /// The records in groups that share a key, in the order in which the keys first appear.
    pub(crate) fn grouped<'a, Key: PartialEq>(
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
    pub(crate) fn format_rate(&self, rate: f64) -> String {
        if self.metrics.flops_per_second.is_some() { flop_rate(rate) } else { byte_rate(rate) }
    }

    /// Whether ranks took turns on a core or a GPU, so that its times mean little.
    pub fn took_turns(&self) -> bool {
        self.labels.contains(&Label::SharedGpu) || self.labels.contains(&Label::Oversubscribed)
    }

    /// `amount` over the median time, if the case ran and took any.
    pub(crate) fn per_second(&self, amount: f64) -> Option<f64> {
        self.seconds.map(|seconds| amount / seconds.median).filter(|rate| rate.is_finite())
    }

    /// This case, not run.
    pub(crate) fn skipped(self, why: impl Into<Skipped>) -> Self {
        let Skipped { reason, hosts } = why.into();
        Self { status: Status::Skipped, reason: Some(reason), refused_by: hosts, ..self }
    }
}

/// A case that a dry run lists.
#[derive(Serialize)]
pub(crate) struct PlannedCase {
    pub case: String,
    /// The memory that it needs on each rank.
    pub bytes: usize,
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

/// The slowest of the ranks or groups that ran a case side by side.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Worst {
    pub members: IdSet,
    /// Its median.
    pub seconds: f64,
}

/// Lists that follow `members`.
#[serde_with::apply(Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PerRank {
    /// The median of each rank's own samples.
    pub seconds: Vec<f64>,
    /// The best of each rank's own samples.
    pub min: Vec<f64>,
    /// The 95th percentile of each rank's own samples.
    pub p95: Vec<f64>,
    /// Left out unless every member has sensors.
    pub telemetry: Vec<Telemetry>,
}
