//! A result's times for each rank or link, in cohorts that can be compared with each other.

use std::collections::HashMap;

use itertools::Itertools;

use crate::{
    report::{
        Rank, Record, Spread,
        case::{AttentionCase, GemmCase, Judged, LayerCase},
    },
    types::{DeviceKind, Link},
};

/// ln 1.5. On a shared machine, one core can be this much slower than another for seconds on end.
pub const NOISY_CPU: f64 = 0.405;
/// From this many hosts, a link inside a node is compared only with the same link of the other hosts.
const MANY_HOSTS: usize = 4;

/// What a time belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Subject {
    Rank(usize),
    /// Where messages go one way, the sender is first.
    Pair([usize; 2]),
}

impl Subject {
    pub fn ranks(&self) -> &[usize] {
        match self {
            Self::Rank(rank) => std::slice::from_ref(rank),
            Self::Pair(ends) => ends,
        }
    }

    pub fn of(ranks: &[usize]) -> Option<Self> {
        match *ranks {
            [rank] => Some(Self::Rank(rank)),
            [first, second] => Some(Self::Pair([first, second])),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub subject: Subject,
    /// All three are the median where the report has no more, as in those of the first release.
    pub times: Spread,
}

/// The time of each link if the result has links, and otherwise of each rank.
pub fn observations(_: &[Rank], record: &Record) -> Vec<Observation> {
    let mut all = match record.judged() {
        Judged::Links | Judged::PeerCopies { .. } => record
            .pairs
            .iter()
            .map(|pair| Observation { subject: Subject::Pair(pair.ranks), times: pair.spread() })
            .collect_vec(),
        _ => record
            .member_times()
            .map(|(rank, times)| Observation { subject: Subject::Rank(rank), times })
            .collect(),
    };
    all.retain(|observation| observation.times.min > 0.0);
    all
}

/// What makes times comparable.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind<'a> {
    Device { model: &'a str, threads: Option<usize> },
    InsideNode { model: &'a str, crosses_numa: bool, local_ranks: Option<[usize; 2]> },
    AcrossNodes { models: [&'a str; 2], switches: usize },
}

/// Tells the kinds of one result's ranks or links.
pub struct Kinds<'a> {
    ranks: &'a [Rank],
    on_cpu: bool,
    /// How many hosts measured each link inside a node, by its local ranks.
    hosts_with: HashMap<[usize; 2], usize>,
}

impl<'a> Kinds<'a> {
    pub fn new(ranks: &'a [Rank], record: &Record, all: &[Observation]) -> Self {
        let inside = all.iter().filter_map(|observation| match observation.subject {
            Subject::Pair(ends) if link(ranks, ends) == Link::IntraNode => {
                Some(ends.map(|end| ranks[end].local_rank))
            }
            _ => None,
        });
        Self { ranks, on_cpu: record.device == DeviceKind::Cpu, hosts_with: inside.counts() }
    }

    pub fn of(&self, subject: Subject) -> Kind<'a> {
        let ranks = self.ranks;
        match subject {
            Subject::Rank(rank) => Kind::Device {
                model: &ranks[rank].device.name,
                threads: self.on_cpu.then_some(ranks[rank].threads),
            },
            Subject::Pair(ends) if link(ranks, ends) == Link::IntraNode => {
                let [first, second] = ends.map(|end| &ranks[end]);
                let local_ranks = [first.local_rank, second.local_rank];
                Kind::InsideNode {
                    model: &first.device.name,
                    crosses_numa: first.numa != second.numa,
                    local_ranks: (self.hosts_with.get(&local_ranks) >= Some(&MANY_HOSTS))
                        .then_some(local_ranks),
                }
            }
            Subject::Pair(ends) => {
                let [first, second] = ends.map(|end| &ranks[end].switches);
                let shared = first.iter().zip(second).take_while(|(a, b)| a == b).count();
                let mut models = ends.map(|end| ranks[end].device.name.as_str());
                models.sort();
                Kind::AcrossNodes { models, switches: first.len() + second.len() - 2 * shared }
            }
        }
    }
}

pub fn link(ranks: &[Rank], [first, second]: [usize; 2]) -> Link {
    if ranks[first].node() == ranks[second].node() { Link::IntraNode } else { Link::InterNode }
}

/// The result's times in groups of one kind, without those of ranks that are not `eligible`.
pub fn cohorts(ranks: &[Rank], record: &Record, eligible: impl Fn(usize) -> bool) -> Vec<Vec<Observation>> {
    let mut all = observations(ranks, record);
    all.retain(|observation| observation.subject.ranks().iter().all(|&rank| eligible(rank)));
    let kinds = Kinds::new(ranks, record, &all);
    let by_kind = all.into_iter().into_group_map_by(|observation| kinds.of(observation.subject));
    by_kind.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)).map(|(_, cohort)| cohort).collect()
}

/// The difference between two medians that the scatter of their samples could explain, as a logarithm.
///
/// A GPU's median is steady if its samples are tight on either side. A CPU gets more room, since other programs
/// disturb it for longer than a case lasts.
pub fn sample_noise(device: DeviceKind, times: Spread) -> f64 {
    let below = (times.median / times.min).ln();
    let above = (times.p95 / times.median).ln();
    match device {
        DeviceKind::Cuda => 2.0 * below.min(above),
        DeviceKind::Cpu => (3.0 * below).max(1.5 * above),
    }
}

/// Names the results that one fault would slow alike, such as `burst gemm on cuda`.
pub fn family(record: &Record) -> String {
    let of_gemm = record.case.of().map(|case: &GemmCase| case.regime);
    let of_attention = record.case.of().map(|case: &AttentionCase| case.regime);
    let regime = of_gemm.or(of_attention).or(record.case.of().map(|case: &LayerCase| case.regime));
    let regime = regime.map(|regime| format!("{regime} ")).unwrap_or_default();
    format!("{regime}{} on {}", record.benchmark(), record.device)
}

/// A short name for a case, such as `gemm best bf16 nt 8192x8192x8192 burst`.
pub fn title(record: &Record) -> String {
    let summary = record.case.definition().summary(record.scope()).join(" ");
    format!("{} {} {summary}", record.device, record.benchmark())
}
