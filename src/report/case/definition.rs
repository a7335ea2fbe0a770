//! What every benchmark's case must say about itself.

use std::any::Any;

use super::need::Need;
use crate::{
    report::{
        metrics::{Metrics, PairTime},
        power::Burn,
        rank::DeviceInfo,
        resolved::Resolved,
        seconds::Seconds,
    },
    types::{
        DeviceKind, Link, Method,
        units::{byte_rate, flop_rate, seconds},
    },
};

/// The facts about a case that reports, timeouts and findings need.
pub trait Definition: Any {
    /// The parts of its name after the benchmark and the device. Names are released, and must never change.
    fn name(&self, scope: Scope) -> Vec<String>;

    /// A few words that tell it from its benchmark's other cases.
    fn summary(&self, scope: Scope) -> Vec<String> {
        self.name(scope)
    }

    /// What its name says apart from the size that is swept, in the words of a chart's legend.
    fn legend(&self, _scope: Scope) -> Option<Vec<String>> {
        None
    }

    /// What one rank does in one operation. A case that is quoted by its time alone has none.
    fn work(&self, scope: Scope) -> Option<Amount>;

    /// The most that `device` could do per second, in the unit of [`Self::work`].
    fn peak(&self, _device: &DeviceInfo) -> Option<f64> {
        None
    }

    /// What one operation asks of a GPU and its links, the main need first. Without any, the case has no floor.
    fn needs(&self, scope: Scope) -> Vec<Need>;

    /// A few words that an operator knows its kind of work by, such as `GEMM (burst)`.
    fn topic(&self) -> String;

    /// What a slow time is evidence against.
    fn judged(&self, scope: Scope) -> Judged;

    /// Its claim to a line in the short summary.
    fn headline(&self) -> Headline;

    /// Its row in the text tables. Every case of a benchmark gives the same headings.
    fn columns(&self, figures: &Figures) -> Vec<Cell>;

    /// A title over its table. Cases with different titles go into separate tables.
    fn table_title(&self) -> Option<String> {
        None
    }
}

/// What a case runs on, which a record holds beside its parameters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scope {
    pub device: DeviceKind,
    /// The ranks that work together. It is 0 until they are counted where each works alone.
    pub ranks: usize,
    /// The other tool whose method of timing the case follows.
    pub method: Option<Method>,
}

impl Scope {
    /// Each rank works alone on a device.
    pub fn on(device: DeviceKind) -> Self {
        Self::group(device, 0)
    }

    pub fn group(device: DeviceKind, ranks: usize) -> Self {
        Self { device, ranks, method: None }
    }
}

/// The work of one operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Flops(f64),
    Bytes(f64),
}

impl Amount {
    pub fn value(self) -> f64 {
        let (Self::Flops(value) | Self::Bytes(value)) = self;
        value
    }
}

/// What a slow time is evidence against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Judged {
    /// Each rank worked alone, so its time is its own hardware's.
    Ranks,
    /// Each pair of ranks has a time, which is that of the link between them.
    Links,
    /// Each rank copied to the GPU that is `distance` further on in its node, so its time is that link's.
    PeerCopies { distance: usize },
    /// Each rank worked alone, but on memory that is far from some ranks by design.
    FarMemory,
    /// Only each whole group has a time: inside a collective, for example, the straggler looks fastest.
    Group,
}

/// The short summary has one line for each benchmark, device and `kind`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headline {
    pub kind: HeadlineKind,
    /// Whether the benchmark is usually quoted by this case, as STREAM is by triad.
    pub customary: bool,
}

/// Results of one benchmark that are too different to share a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HeadlineKind {
    Main,
    Sustained,
    /// A whole transformer block, as against a part of one.
    Block,
    PeerCopy,
    SmallCollective,
    Bandwidth(Link),
    Latency(Link),
}

impl Headline {
    pub fn main(customary: bool) -> Self {
        Self { kind: HeadlineKind::Main, customary }
    }
}

/// What was measured for a case.
pub struct Figures<'a> {
    pub scope: Scope,
    pub seconds: Option<Seconds>,
    pub metrics: &'a Metrics,
    pub resolved: &'a Resolved,
    pub pairs: &'a [PairTime],
    pub burn: &'a [Burn],
}

impl Figures<'_> {
    /// The median time.
    pub fn time(&self, heading: &'static str) -> Cell {
        Cell::figure(heading, self.seconds.map(|time| seconds(time.median)))
    }

    /// The rate in FLOP/s or bytes/s.
    pub fn rate(&self, heading: &'static str) -> Cell {
        let flops = self.metrics.flops_per_second.map(flop_rate);
        Cell::figure(heading, flops.or(self.metrics.bytes_per_second.map(byte_rate)))
    }
}

/// One cell of a table, with its column's heading. A column with no text in any row is left out.
pub struct Cell {
    pub heading: &'static str,
    /// Figures are aligned to the right.
    pub is_figure: bool,
    pub text: Option<String>,
}

impl Cell {
    pub fn words(heading: &'static str, text: impl ToString) -> Self {
        Self { heading, is_figure: false, text: Some(text.to_string()) }
    }

    pub fn figure(heading: &'static str, figure: Option<impl ToString>) -> Self {
        Self { heading, is_figure: true, text: figure.map(|figure| figure.to_string()) }
    }
}

/// The values as strings, followed by those after a `;` that are `Some`.
macro_rules! words {
    ($($word:expr),* $(; $($optional:expr),+)?) => {
        [$(Some($word.to_string()),)* $($($optional.map(|word| word.to_string()),)+)?]
            .into_iter()
            .flatten()
            .collect::<Vec<String>>()
    };
}
pub(crate) use words;
