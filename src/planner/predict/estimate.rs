//! A predicted time with its range, and a record of what it rests on.

use std::{cell::RefCell, collections::BTreeSet};

use crate::{
    report::{Finding, Label, Record, Seconds, Setup},
    types::{Dtype, Kernel, Link, Topology, units::percent},
};

/// Attention's share of a large GEMM's rate, where none was measured. cuDNN's backward pass has 72% on an H200.
pub const ASSUMED_ATTENTION: f64 = 0.7;

/// Seconds, with the range that the real time is expected to lie in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    pub low: f64,
    pub likely: f64,
    pub high: f64,
}

impl Estimate {
    /// `spread` is the range's half-width as a natural logarithm, so 0.1 is about 10% either way.
    pub fn new(seconds: f64, spread: f64) -> Self {
        Self { low: seconds / spread.exp(), likely: seconds, high: seconds * spread.exp() }
    }

    pub fn map(self, function: impl Fn(f64) -> f64) -> Self {
        Self { low: function(self.low), likely: function(self.likely), high: function(self.high) }
    }
}

impl From<Estimate> for Seconds {
    fn from(Estimate { low, likely, high }: Estimate) -> Self {
        Self { median: likely, mean: likely, min: low, p95: high, max: None, samples: 0 }
    }
}

/// How many doublings lie between two sizes.
pub fn doublings(a: f64, b: f64) -> f64 {
    (a / b).log2().abs()
}

/// Why a prediction may be further off than its range says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Caveat {
    UnlikeGemms(Kernel, Dtype),
    AssumedAttention(Dtype),
    AssumedLatency(Link),
    AssumedTopology(Topology),
    BeyondTwoNodes,
    ShortLaunches,
    AssumedLaunches,
}

impl Caveat {
    /// `widths` are the first and the last that it applies to.
    pub fn finding(self, widths: Option<[usize; 2]>) -> Finding {
        let (assumption, remedy) = match self {
            Self::UnlikeGemms(kernel, dtype) => (
                "no measured GEMM is close in shape".to_owned(),
                format!("merge in a run of `tpbench gemm --kernel {kernel} --dtype {dtype} --shape MxNxK`"),
            ),
            Self::AssumedAttention(dtype) => (
                format!(
                    "the report has no attention in {dtype}, so it is assumed to reach {} of a large GEMM's rate",
                    percent(ASSUMED_ATTENTION)
                ),
                "merge in a run of `tpbench attention`".to_owned(),
            ),
            Self::AssumedLatency(link) => (
                format!("the report has no {link} latency, so a typical one is assumed"),
                format!("pass --{link}-latency"),
            ),
            Self::AssumedTopology(topology) => (
                format!("the ranks of a node are assumed to form a {topology}"),
                "pass --intra-node-topology".to_owned(),
            ),
            Self::BeyondTwoNodes => (
                "the all-reduce was measured on only two nodes, where it can be faster than on more"
                    .to_owned(),
                "merge in a run on four nodes".to_owned(),
            ),
            Self::ShortLaunches => (
                "the operations are so short that a framework's launches would set the step time".to_owned(),
                "for eager PyTorch, pass --launch-overhead 100us".to_owned(),
            ),
            Self::AssumedLaunches => (
                "the operations are so short that eager PyTorch's launches set the step time".to_owned(),
                "for a framework that uses CUDA graphs, pass --launch-overhead 10us".to_owned(),
            ),
        };
        Finding::new(Setup::Assumed { assumption, remedy, widths })
    }
}

/// What one prediction has drawn on so far.
#[derive(Default)]
pub struct Evidence {
    /// The names of results, and flags with their values.
    pub sources: RefCell<BTreeSet<String>>,
    pub labels: RefCell<BTreeSet<Label>>,
    pub caveats: RefCell<Vec<Caveat>>,
}

impl Evidence {
    pub fn cite(&self, record: &Record) {
        let mut sources = self.sources.borrow_mut();
        if !sources.contains(&record.name) {
            sources.insert(record.name.clone());
            // Emulation does not change a layer's GEMMs, and a reused result is as good as the one it repeats.
            let inherited =
                record.labels.iter().filter(|label| !matches!(label, Label::Emulated | Label::Reused));
            self.labels.borrow_mut().extend(inherited);
        }
    }

    pub fn cite_flag(&self, flag: String) {
        self.sources.borrow_mut().insert(flag);
    }

    pub fn warn(&self, caveat: Caveat) {
        let mut caveats = self.caveats.borrow_mut();
        if !caveats.contains(&caveat) {
            caveats.push(caveat);
        }
    }
}
