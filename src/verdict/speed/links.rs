//! The smallest explanation for slow links: one GPU or NIC, one host, a group of hosts, or else single pairs.
//!
//! The links of one kind form a graph. A cause is plausible if nearly all its links are slow, while their other ends
//! are fine with someone else. Causes are accepted in the order of how many slow links they explain.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
};

use itertools::Itertools;

use super::{Case, Repeats, Row, Table, table::Slow};
use crate::{
    report::{Finding, FindingCode, Grade, HostStatus, LinkCause, Part, Rank, Speed},
    statistics::lower_median,
    types::DeviceKind,
};

/// A cause is plausible if more than this share of its links are slow.
const MOSTLY: f64 = 0.8;

/// Links that one fault would slow alike.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Network {
    is_unsteady: bool,
    is_latency: bool,
    part: Part,
    device: DeviceKind,
}

impl Network {
    fn of(case: &Case, row: &Row, is_unsteady: bool) -> Self {
        Self {
            is_unsteady,
            is_latency: case.record.work().is_none(),
            part: row.part,
            device: case.record.device,
        }
    }
}

/// All that is known of the link between two ranks, in either direction.
#[derive(Default)]
struct Edge<'a> {
    /// The logarithm of its time over that of its peers, at its worst.
    excess: f64,
    /// The strongest evidence against it.
    evidence: Option<Slow<'a>>,
}

impl Edge<'_> {
    fn is_slow(&self) -> bool {
        self.evidence.is_some_and(|slow| slow.check.is_slow())
    }
}

type Ends = [usize; 2];

fn ends(link: &Row) -> Ends {
    [link.ranks[0].min(link.ranks[1]), link.ranks[0].max(link.ranks[1])]
}

/// What could make several links slow.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Cause<'a> {
    Nic {
        node: &'a str,
        nic: &'a str,
    },
    /// A rank's GPU or cores, or a NIC that the report does not name.
    Rank(usize),
    Host(&'a str),
    /// The way out of the last switch of a path.
    Switch(&'a [String]),
    /// Hosts that fast links join, known by one of them.
    Connected(&'a str),
}

/// `slow` has the strongest evidence first. `accused` ranks have a finding already, which also explains their links.
pub fn explain(table: &Table, slow: &[Slow], mut accused: BTreeSet<usize>) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    let mut mentioned = HashSet::new();
    for (network, mut edges) in networks(table, slow) {
        edges.retain(|ends, _| !ends.iter().any(|end| accused.contains(end)));
        for finding in (Graph { ranks: table.ranks, network, edges }).explain() {
            if finding.status == HostStatus::Faulty {
                accused.extend(&finding.ranks);
            }
            if mentioned.insert((finding.ranks.clone(), finding.grade())) {
                findings.push(finding);
            }
        }
    }
    findings
}

/// The networks that have a slow link, each with all its links.
fn networks<'a>(table: &Table, slow: &[Slow<'a>]) -> BTreeMap<Network, BTreeMap<Ends, Edge<'a>>> {
    let mut networks: BTreeMap<Network, BTreeMap<Ends, Edge>> = BTreeMap::new();
    for slow in slow.iter().filter(|slow| slow.row.is_link()) {
        let edges =
            networks.entry(Network::of(slow.case, slow.row, slow.check.unsteady.is_some())).or_default();
        edges.entry(ends(slow.row)).or_default().evidence.get_or_insert(*slow);
    }
    for (case, row) in table.evidence().filter(|(_, row)| row.is_link()) {
        let Some(check) = row.peers else { continue };
        for is_unsteady in [false, true] {
            let Some(edges) = networks.get_mut(&Network::of(case, row, is_unsteady)) else { continue };
            let edge = edges.entry(ends(row)).or_default();
            if !is_unsteady && check.repeats != Repeats::Cleared {
                edge.excess = edge.excess.max(check.excess);
            }
        }
    }
    networks
}

struct Graph<'a> {
    ranks: &'a [Rank],
    network: Network,
    edges: BTreeMap<Ends, Edge<'a>>,
}

/// The links that a cause would have slowed.
#[derive(Default)]
struct Affected {
    /// The cause's own ranks among the ends of those links.
    ranks: BTreeSet<usize>,
    links: Vec<Ends>,
    /// The slow links whose other end is fine with someone else.
    telling: Vec<Ends>,
    /// Links between the cause's own hosts.
    inside: Vec<Ends>,
}

impl<'a> Graph<'a> {
    fn explain(&self) -> Vec<Finding> {
        let mut unexplained: BTreeSet<Ends> = self.slow(self.edges.keys()).collect();
        let mut findings = Vec::new();
        let slow_links = unexplained.len();
        let plausible =
            self.causes().into_iter().filter(|(cause, affected)| self.is_plausible(cause, affected));
        let order = |(cause, affected): &(Cause<'a>, Affected)| {
            let is_guessed = matches!(cause, Cause::Connected(_));
            (Reverse(affected.telling.len()), is_guessed, affected.ranks.len(), cause.clone())
        };
        for (cause, affected) in plausible.sorted_by_cached_key(order) {
            if affected.telling.iter().any(|ends| unexplained.contains(ends)) {
                let inside = if self.is_slow_inside(&affected) { &affected.inside[..] } else { &[] };
                for ends in affected.links.iter().chain(inside) {
                    unexplained.remove(ends);
                }
                findings.push(self.blame(&cause, &affected));
            }
        }
        // Several groups that are all slow to each other are the shape of the network, and no fault.
        let is_group = |finding: &Finding| finding.code == FindingCode::SlowGroup;
        let knows_switches = self.ranks.iter().any(|rank| !rank.switches.is_empty());
        let groups = findings.iter().filter(|finding| is_group(finding)).count();
        if !knows_switches && 2 * slow_links > self.edges.len() && groups > 1 {
            let excuse =
                |finding: Finding| if is_group(&finding) { finding.graded(Grade::NOTE) } else { finding };
            findings = findings.into_iter().map(excuse).collect();
        }
        let by_hosts =
            unexplained.into_iter().into_group_map_by(|ends| ends.map(|end| self.ranks[end].node()));
        findings.extend(by_hosts.into_values().sorted().map(|links| self.blame_pairs(&links)));
        let cleared = self.edges.iter().filter(|(_, edge)| edge.evidence.is_some() && !edge.is_slow());
        let cleared = cleared.map(|(&ends, _)| ends).collect_vec();
        if !cleared.is_empty() {
            findings.push(self.blame_pairs(&cleared));
        }
        findings
    }

    fn slow<'b>(&'b self, links: impl IntoIterator<Item = &'b Ends>) -> impl Iterator<Item = Ends> {
        links.into_iter().copied().filter(|ends| self.edges[ends].is_slow())
    }

    /// For each host, the first of the hosts that it reaches over fast links.
    fn connected_hosts(&self) -> HashMap<&'a str, &'a str> {
        let fast = self.edges.iter().filter(|(_, edge)| !edge.is_slow());
        let fast = fast.map(|(ends, _)| ends.map(|end| self.ranks[end].node()));
        let neighbours = fast.flat_map(|[a, b]| [(a, b), (b, a)]).into_group_map();
        let mut firsts = HashMap::new();
        for first in self.ranks.iter().map(Rank::node) {
            let mut pending = vec![first];
            while let Some(node) = pending.pop() {
                if !firsts.contains_key(node) {
                    firsts.insert(node, first);
                    pending.extend(neighbours.get(node).into_iter().flatten());
                }
            }
        }
        firsts
    }

    fn causes(&self) -> HashMap<Cause<'a>, Affected> {
        let connected = self.connected_hosts();
        let is_inside_node = self.network.part == Part::PeerLink;
        let causes_at = |end: usize| {
            let rank = &self.ranks[end];
            let node = rank.node();
            let mut causes = vec![Cause::Host(node), Cause::Rank(end)];
            if !is_inside_node {
                causes.extend(rank.likely_nic().map(|nic| Cause::Nic { node, nic }));
                causes.extend((1..=rank.switches.len()).map(|depth| Cause::Switch(&rank.switches[..depth])));
                causes.push(Cause::Connected(connected[node]));
            }
            causes
        };
        let fast = self.edges.iter().filter(|(_, edge)| !edge.is_slow());
        let fine_elsewhere: HashSet<usize> = fast.flat_map(|(&ends, _)| ends).collect();
        let mut causes: HashMap<Cause, Affected> = HashMap::new();
        for (&ends, edge) in &self.edges {
            let [a, b] = ends;
            for [own, other] in [[a, b], [b, a]] {
                let at_other_end = causes_at(other);
                for cause in causes_at(own) {
                    let is_shared = at_other_end.contains(&cause);
                    let affected = causes.entry(cause).or_default();
                    affected.ranks.insert(own);
                    if is_shared && own == b {
                        continue;
                    }
                    if is_shared && !is_inside_node {
                        affected.inside.push(ends);
                        continue;
                    }
                    affected.links.push(ends);
                    if edge.is_slow() && (is_shared || fine_elsewhere.contains(&other)) {
                        affected.telling.push(ends);
                    }
                }
            }
        }
        causes
    }

    fn is_plausible(&self, cause: &Cause, affected: &Affected) -> bool {
        if affected.telling.is_empty() {
            return false;
        }
        // A link that just missed the threshold still counts if it is nearer to the slow ones than to the healthy.
        let halfway =
            lower_median(self.evidence(&affected.telling).map(|slow| slow.check.ratio().ln())) / 2.0;
        let slow = affected
            .links
            .iter()
            .filter(|&ends| self.edges[ends].is_slow() || self.edges[ends].excess > halfway);
        let slow = slow.collect_vec();
        let nodes = |ranks: &mut dyn Iterator<Item = usize>| {
            ranks.map(|rank| self.ranks[rank].node()).unique().count()
        };
        let own_nodes = nodes(&mut affected.ranks.iter().copied());
        let slow_ends = || slow.iter().copied().flatten().copied();
        let all_members_are_slow =
            || nodes(&mut slow_ends().filter(|end| affected.ranks.contains(end))) == own_nodes;
        let fits = match cause {
            Cause::Rank(_) | Cause::Nic { .. } => {
                slow_ends().filter(|end| !affected.ranks.contains(end)).unique().count() > 1
            }
            Cause::Host(_) => self.network.part == Part::PeerLink || nodes(&mut slow_ends()) > 2,
            // A switch that is slow inside too looks like a bad NIC on each host. That takes three to rule out.
            Cause::Switch(_) if self.is_slow_inside(affected) => own_nodes > 2 && all_members_are_slow(),
            Cause::Switch(_) => own_nodes > 1,
            // Two unrelated slow pairs also cut a ring in two, so every member must have a slow link.
            Cause::Connected(_) => own_nodes > 1 && all_members_are_slow(),
        };
        fits && slow.len() > 1 && slow.len() as f64 > MOSTLY * affected.links.len() as f64
    }

    fn is_slow_inside(&self, affected: &Affected) -> bool {
        2 * self.slow(&affected.inside).count() > affected.inside.len()
    }

    fn evidence<'b>(&'b self, links: &'b [Ends]) -> impl Iterator<Item = Slow<'a>> {
        links.iter().filter_map(|ends| self.edges[ends].evidence)
    }

    /// A finding about some links, with the evidence of one of them and a grade of at most `gravest`.
    fn finding(&self, links: &[Ends], ranks: Vec<usize>, cause: LinkCause, gravest: Grade) -> Finding {
        let weakest_first = |a: &Slow, b: &Slow| {
            a.strength().cmp(&b.strength()).then(a.check.ratio().total_cmp(&b.check.ratio()))
        };
        let all = self.evidence(links).sorted_by(weakest_first).collect_vec();
        // Inside a host, any one slow link is that host's fault.
        let chosen = if self.network.part == Part::PeerLink { all.len() - 1 } else { all.len() / 2 };
        let mut typical = all[chosen].slowness();
        typical.grade = typical.grade.min(gravest);
        Finding::on_ranks(self.ranks, ranks, Speed::Links { typical, slow_links: links.len(), cause })
    }

    fn blame(&self, cause: &Cause, affected: &Affected) -> Finding {
        let links = affected.links.len();
        let (cause, gravest) = match *cause {
            Cause::Nic { nic, .. } => (LinkCause::End { links, nic: Some(nic.to_owned()) }, Grade::FAULT),
            Cause::Rank(_) | Cause::Host(_) => (LinkCause::End { links, nic: None }, Grade::FAULT),
            Cause::Switch(path) => {
                let switch = path[path.len() - 1].clone();
                let is_slow_inside = self.is_slow_inside(affected);
                (
                    if is_slow_inside { LinkCause::Switch { switch } } else { LinkCause::Uplinks { switch } },
                    Grade::SUSPECT,
                )
            }
            Cause::Connected(_) => (LinkCause::Hosts, Grade::SUSPECT),
        };
        self.finding(
            &self.slow(&affected.links).collect_vec(),
            affected.ranks.iter().copied().collect(),
            cause,
            gravest,
        )
    }

    /// Links that no single cause explains.
    fn blame_pairs(&self, links: &[Ends]) -> Finding {
        let gravest = match self.network {
            // Either end may be at fault, or the route between them.
            Network { part: Part::Nic, .. } => Grade::SUSPECT,
            // Some cores of a CPU are further apart than others by design.
            Network { device: DeviceKind::Cpu, is_latency: true, .. } => Grade::HINT,
            _ => Grade::FAULT,
        };
        self.finding(
            links,
            links.iter().flatten().copied().sorted().dedup().collect(),
            LinkCause::Nothing,
            gravest,
        )
    }
}
