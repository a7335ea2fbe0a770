//! The smallest explanation for slow links: one GPU or NIC, one host, a group of hosts, or else single pairs.
//!
//! The links of one kind form a graph. A cause is plausible if nearly all its links are slow, while their other ends
//! are fine with someone else. Causes are accepted in the order of how many slow links they explain.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
};

use itertools::Itertools;

use super::{
    cohort::{Subject, link, title},
    evidence::CaseEvidence,
    outliers::middle,
    ranks::{Sign, sentence},
    symptom::{Ailment, Confidence},
};
use crate::{
    report::{Finding, FindingCode, Grade, HostStatus, Part, Rank, Severity, Speed},
    types::{DeviceKind, Link},
};

/// A cause is plausible if more than this share of its links are slow.
const MOSTLY: f64 = 0.8;

/// Links that one fault would slow alike.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Network {
    ailment: Ailment,
    is_latency: bool,
    link: Link,
    device: DeviceKind,
}

/// All that is known of the link between two ranks, in either direction.
#[derive(Default)]
struct Edge<'a> {
    /// The logarithm of its time over that of comparable links, at its worst.
    excess: f64,
    /// Its most trusted symptom.
    sign: Option<Sign<'a>>,
}

impl Edge<'_> {
    fn is_slow(&self) -> bool {
        self.sign.is_some_and(|sign| sign.symptom.confidence >= Confidence::Doubtful)
    }
}

type Ends = [usize; 2];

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
    Island(&'a str),
}

/// `accused` ranks have a finding already, which also explains their links.
pub fn find(ranks: &[Rank], evidence: &[CaseEvidence], mut accused: BTreeSet<usize>) -> Vec<Finding> {
    let mut charges = Vec::new();
    let mut mentioned = HashSet::new();
    for (network, mut edges) in networks(ranks, evidence) {
        edges.retain(|ends, _| !ends.iter().any(|end| accused.contains(end)));
        for charge in (Graph { ranks, network, edges }).explain() {
            if charge.status.is_listed() {
                accused.extend(&charge.ranks);
            }
            if mentioned.insert((charge.ranks.clone(), charge.severity, charge.status)) {
                charges.push(charge);
            }
        }
    }
    charges
}

/// The networks that have a symptom.
fn networks<'a>(ranks: &[Rank], evidence: &'a [CaseEvidence]) -> BTreeMap<Network, BTreeMap<Ends, Edge<'a>>> {
    let mut networks: BTreeMap<Network, BTreeMap<Ends, Edge>> = BTreeMap::new();
    let symptoms = evidence.iter().flat_map(|case| case.symptoms.values());
    let reported = symptoms.filter(|symptom| symptom.confidence > Confidence::Faint);
    for ailment in reported.map(|symptom| symptom.ailment).unique() {
        for case in evidence {
            let record = case.record;
            for &subject in case.excess.keys().chain(case.symptoms.keys()).sorted().dedup() {
                let Subject::Pair([a, b]) = subject else { continue };
                let is_latency = record.work().is_none();
                let network =
                    Network { ailment, is_latency, link: link(ranks, [a, b]), device: record.device };
                let edge = networks.entry(network).or_default().entry([a.min(b), a.max(b)]).or_default();
                if ailment == Ailment::Slow {
                    edge.excess =
                        case.excess.get(&subject).map_or(edge.excess, |excess| edge.excess.max(*excess));
                }
                let symptom = case.symptoms.get(&subject).filter(|symptom| symptom.ailment == ailment);
                let Some(symptom) = symptom.filter(|symptom| symptom.confidence > Confidence::Faint) else {
                    continue;
                };
                if edge.sign.is_none_or(|known| known.symptom.confidence < symptom.confidence) {
                    edge.sign = Some(Sign { record, symptom });
                }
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

/// A cause with the links that it would have slowed.
#[derive(Default)]
struct Reach {
    /// Its own ranks among the ends of those links.
    ranks: BTreeSet<usize>,
    links: Vec<Ends>,
    /// The slow links whose other end is fine with someone else.
    proofs: Vec<Ends>,
    /// Links between its own hosts.
    inside: Vec<Ends>,
}

impl<'a> Graph<'a> {
    fn explain(&self) -> Vec<Finding> {
        let mut unexplained: BTreeSet<Ends> = self.slow(self.edges.keys()).collect();
        let mut charges = Vec::new();
        let slow_links = unexplained.len();
        let plausible = self.reaches().into_iter().filter(|(cause, reach)| self.is_plausible(cause, reach));
        let order = |(cause, reach): &(Cause<'a>, Reach)| {
            (Reverse(reach.proofs.len()), matches!(cause, Cause::Island(_)), reach.ranks.len(), cause.clone())
        };
        for (cause, reach) in plausible.sorted_by_cached_key(order) {
            if reach.proofs.iter().any(|ends| unexplained.contains(ends)) {
                let inside = reach.inside.iter().filter(|_| self.is_slow_inside(&reach));
                reach.links.iter().chain(inside).for_each(|ends| _ = unexplained.remove(ends));
                charges.push(self.blame(&cause, &reach));
            }
        }
        // Several groups that are all slow to each other are the shape of the network, and no fault.
        let is_group = |charge: &Finding| charge.code == FindingCode::SlowGroup;
        let knows_switches = self.ranks.iter().any(|rank| !rank.switches.is_empty());
        if !knows_switches
            && 2 * slow_links > self.edges.len()
            && charges.iter().filter(|charge| is_group(charge)).count() > 1
        {
            let excuse = |charge: Finding| charge.graded(Grade::NOTE);
            charges = charges
                .into_iter()
                .map(|charge| if is_group(&charge) { excuse(charge) } else { charge })
                .collect();
        }
        let by_hosts =
            unexplained.into_iter().into_group_map_by(|ends| ends.map(|end| self.ranks[end].node()));
        charges.extend(by_hosts.into_values().sorted().map(|links| self.blame_pairs(&links)));
        let cleared = self.edges.iter().filter(|(_, edge)| edge.sign.is_some() && !edge.is_slow());
        let cleared = cleared.map(|(&ends, _)| ends).collect_vec();
        charges.extend((!cleared.is_empty()).then(|| self.blame_pairs(&cleared)));
        charges
    }

    fn slow<'b>(&'b self, links: impl IntoIterator<Item = &'b Ends>) -> impl Iterator<Item = Ends> {
        links.into_iter().copied().filter(|ends| self.edges[ends].is_slow())
    }

    /// For each host, the first of the hosts that it reaches over fast links.
    fn islands(&self) -> HashMap<&'a str, &'a str> {
        let fast = self.edges.iter().filter(|(_, edge)| !edge.is_slow());
        let fast = fast.map(|(ends, _)| ends.map(|end| self.ranks[end].node()));
        let neighbours = fast.flat_map(|[a, b]| [(a, b), (b, a)]).into_group_map();
        let mut islands = HashMap::new();
        for first in self.ranks.iter().map(Rank::node) {
            let mut pending = vec![first];
            while let Some(node) = pending.pop() {
                if !islands.contains_key(node) {
                    islands.insert(node, first);
                    pending.extend(neighbours.get(node).into_iter().flatten());
                }
            }
        }
        islands
    }

    fn reaches(&self) -> HashMap<Cause<'a>, Reach> {
        let islands = self.islands();
        let is_inside_node = self.network.link == Link::IntraNode;
        let causes_at = |end: usize| {
            let rank = &self.ranks[end];
            let node = rank.node();
            let mut causes = vec![Cause::Host(node), Cause::Rank(end)];
            if !is_inside_node {
                causes.extend(rank.likely_nic().map(|nic| Cause::Nic { node, nic }));
                causes.extend((1..=rank.switches.len()).map(|depth| Cause::Switch(&rank.switches[..depth])));
                causes.push(Cause::Island(islands[node]));
            }
            causes
        };
        let fast = self.edges.iter().filter(|(_, edge)| !edge.is_slow());
        let fine_elsewhere: HashSet<usize> = fast.flat_map(|(&ends, _)| ends).collect();
        let mut reaches: HashMap<Cause, Reach> = HashMap::new();
        for (&ends, edge) in &self.edges {
            let [a, b] = ends;
            for [own, other] in [[a, b], [b, a]] {
                let shared = causes_at(other);
                for cause in causes_at(own) {
                    let is_shared = shared.contains(&cause);
                    let reach = reaches.entry(cause).or_default();
                    reach.ranks.insert(own);
                    if is_shared && own == b {
                        continue;
                    } else if is_shared && !is_inside_node {
                        reach.inside.push(ends);
                    } else {
                        reach.links.push(ends);
                        reach.proofs.extend(
                            (edge.is_slow() && (is_shared || fine_elsewhere.contains(&other)))
                                .then_some(ends),
                        );
                    }
                }
            }
        }
        reaches
    }

    fn is_plausible(&self, cause: &Cause, reach: &Reach) -> bool {
        if reach.proofs.is_empty() {
            return false;
        }
        // A link that just missed the bar still counts if it is nearer to the slow ones than to the healthy.
        let halfway = middle(self.signs(&reach.proofs).map(|sign| sign.symptom.excess)) / 2.0;
        let slow = reach
            .links
            .iter()
            .filter(|&ends| self.edges[ends].is_slow() || self.edges[ends].excess > halfway);
        let slow = slow.collect_vec();
        let nodes = |ranks: &mut dyn Iterator<Item = usize>| {
            ranks.map(|rank| self.ranks[rank].node()).unique().count()
        };
        let own_nodes = nodes(&mut reach.ranks.iter().copied());
        let slow_ends = || slow.iter().copied().flatten().copied();
        let all_members_are_slow =
            || nodes(&mut slow_ends().filter(|end| reach.ranks.contains(end))) == own_nodes;
        let fits = match cause {
            Cause::Rank(_) | Cause::Nic { .. } => {
                slow_ends().filter(|end| !reach.ranks.contains(end)).unique().count() > 1
            }
            Cause::Host(_) => self.network.link == Link::IntraNode || nodes(&mut slow_ends()) > 2,
            // A switch that is slow inside too looks like a bad NIC on each host. That takes three to rule out.
            Cause::Switch(_) if self.is_slow_inside(reach) => own_nodes > 2 && all_members_are_slow(),
            Cause::Switch(_) => own_nodes > 1,
            // Two unrelated slow pairs also cut a ring in two, so every member must have a slow link.
            Cause::Island(_) => own_nodes > 1 && all_members_are_slow(),
        };
        fits && slow.len() > 1 && slow.len() as f64 > MOSTLY * reach.links.len() as f64
    }

    fn is_slow_inside(&self, reach: &Reach) -> bool {
        2 * self.slow(&reach.inside).count() > reach.inside.len()
    }

    fn signs<'b>(&'b self, links: &'b [Ends]) -> impl Iterator<Item = Sign<'a>> {
        links.iter().filter_map(|ends| self.edges[ends].sign)
    }

    /// A charge about some links, whose message starts with `subject`.
    fn charge(&self, links: &[Ends], ranks: Vec<usize>, blame: Blame) -> Finding {
        let Network { ailment, link, .. } = self.network;
        let signs =
            self.signs(links).sorted_by(|a, b| a.symptom.excess.total_cmp(&b.symptom.excess)).collect_vec();
        let Sign { record, symptom } = signs[signs.len() / 2];
        let confidence = signs.iter().map(|sign| sign.symptom.confidence).sorted().nth(signs.len() / 2);
        let verb = if links.len() > 1 { "take" } else { "takes" };
        let (code, how) = match ailment {
            Ailment::Slow => (blame.code, format!("{verb} {} as long as comparable links", symptom.factor())),
            Ailment::Unsteady => {
                (FindingCode::Unsteady, format!("at times {verb} {} as long as usual", symptom.factor()))
            }
        };
        let text = format!("{} {how} in {}", blame.subject, title(record));
        let part = if link == Link::InterNode { Part::Nic } else { Part::PeerLink };
        let speed = Speed {
            code,
            grade: Grade { status: blame.status, ..Grade::FAULT },
            part,
            cause: text,
            action: blame.fix,
        };
        Finding::on_ranks(
            self.ranks,
            ranks,
            sentence(speed, ailment, confidence.unwrap_or(symptom.confidence)),
        )
    }

    fn blame(&self, cause: &Cause, reach: &Reach) -> Finding {
        let slow = self.slow(&reach.links).collect_vec();
        let link = self.network.link;
        let of_host = |fix: String| Blame {
            code: FindingCode::SlowLink,
            status: HostStatus::Faulty,
            subject: format!("{} of its {} {link} links", slow.len(), reach.links.len()),
            fix,
        };
        let of_group = |subject: String, fix: String| Blame {
            code: FindingCode::SlowGroup,
            status: HostStatus::Suspect,
            subject,
            fix,
        };
        let blame = match cause {
            Cause::Nic { nic, .. } => of_host(format!("check {nic} and its cable")),
            Cause::Rank(_) | Cause::Host(_) if link == Link::InterNode => {
                of_host("check the host's NICs and cables".to_owned())
            }
            Cause::Rank(_) | Cause::Host(_) => of_host(self.fix_inside_node()),
            Cause::Switch([.., switch]) if self.is_slow_inside(reach) => {
                of_group(format!("the links through switch {switch}"), format!("check {switch}"))
            }
            Cause::Switch(path) => {
                let switch = &path[path.len() - 1];
                of_group(
                    format!("the links that leave switch {switch}"),
                    format!("check the uplinks of {switch}"),
                )
            }
            Cause::Island(_) => of_group(
                "they are fast with each other, but their links to other hosts".to_owned(),
                "check the uplinks of the switch that they share".to_owned(),
            ),
        };
        self.charge(&slow, reach.ranks.iter().copied().collect(), blame)
    }

    /// Links that no single cause explains. Either end may be at fault, or the route between them.
    fn blame_pairs(&self, links: &[Ends]) -> Finding {
        let Network { link, device, is_latency, .. } = self.network;
        let blame = Blame {
            code: FindingCode::SlowLink,
            status: HostStatus::Suspect,
            subject: match links.len() {
                1 => format!("their {link} link"),
                count => format!("{count} {link} links between them"),
            },
            fix: if link == Link::InterNode { "check the route".to_owned() } else { self.fix_inside_node() },
        };
        let charge = self.charge(links, links.iter().flatten().copied().sorted().dedup().collect(), blame);
        // Some cores of a CPU are further apart than others by design.
        if link == Link::IntraNode && device == DeviceKind::Cpu && is_latency {
            Finding { severity: Severity::Info, ..charge }
        } else {
            charge
        }
    }

    fn fix_inside_node(&self) -> String {
        match self.network.device {
            DeviceKind::Cuda => "check `nvidia-smi nvlink --status` and `nvidia-smi topo -m`".to_owned(),
            DeviceKind::Cpu => "check the binding and other load on the node".to_owned(),
        }
    }
}

/// What a finding says about its cause.
struct Blame {
    code: FindingCode,
    /// The status that strong evidence gives.
    status: HostStatus,
    /// The links, as the subject of a sentence.
    subject: String,
    fix: String,
}
