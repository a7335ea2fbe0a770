//! Which pairs of ranks to measure, in rounds in which no rank appears twice. Pure.
//!
//! A rank is known here by its position in the list of all ranks, node by node.

use std::{collections::HashSet, ops::Range};

use itertools::Itertools;

use crate::types::{Link, Pairing};

/// The most pairs on one kind of link that `all` measures: every pair of 256 ranks.
const MOST_PAIRS: usize = 1 << 15;
/// `near` covers a node of 16 ranks, and takes a sample of a larger one.
const NEAR_ROUNDS_INSIDE: usize = 15;
/// Nodes of one size need three at most. The rest is for nodes of different sizes.
const NEAR_ROUNDS_ACROSS: usize = 8;

/// Disjoint pairs, each with its leading end first.
pub type Round = Vec<[usize; 2]>;

/// The positions of each node's ranks.
pub struct Nodes(Vec<Range<usize>>);

impl Nodes {
    /// From the number of ranks on each node.
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Self {
        let mut end = 0;
        let next = |size: usize| {
            end += size;
            end - size..end
        };
        Self(sizes.into_iter().map(next).collect())
    }

    fn ranks(&self) -> usize {
        self.0.last().map_or(0, |node| node.end)
    }

    pub fn link(&self, pair: [usize; 2]) -> Link {
        let [first, second] = pair.map(|position| self.0.partition_point(|node| node.end <= position));
        if first == second { Link::IntraNode } else { Link::InterNode }
    }

    /// How many pairs the job has on a kind of link.
    pub fn pairs_on(&self, link: Link) -> usize {
        let among = |ranks: usize| ranks * (ranks - 1) / 2;
        let inside = self.0.iter().map(|node| among(node.len())).sum();
        if link == Link::IntraNode { inside } else { among(self.ranks()) - inside }
    }

    /// No round is empty, so a job without this kind of link gets none.
    pub fn rounds(&self, pairing: Pairing, link: Link) -> Vec<Round> {
        // Two rounds tell a slow rank from a slow pair, however many ranks there are.
        let most = (MOST_PAIRS / (self.ranks() / 2).max(1)).max(2);
        let mut rounds = match (pairing, link) {
            (Pairing::One, Link::IntraNode) => {
                vec![Vec::from_iter(
                    self.0.iter().find(|node| node.len() > 1).map(|node| [node.start, node.start + 1]),
                )]
            }
            (Pairing::One, Link::InterNode) => {
                vec![Vec::from_iter(self.0.get(1).map(|node| [0, node.start]))]
            }
            (Pairing::Near, Link::IntraNode) => self.inside(NEAR_ROUNDS_INSIDE),
            (Pairing::Near, Link::InterNode) => self.ring(),
            (Pairing::All, Link::IntraNode) => self.inside(most),
            (Pairing::All, Link::InterNode) => tournament(0..self.ranks(), most),
        };
        for round in &mut rounds {
            round.retain(|&pair| self.link(pair) == link);
        }
        rounds.retain(|round| !round.is_empty());
        rounds
    }

    /// Each rank of the first half with one of the second. An odd rank out is the last.
    pub fn halves(&self) -> Round {
        let half = self.ranks() / 2;
        (0..half).map(|position| [position, position + half]).collect()
    }

    /// A tournament in every node at once.
    fn inside(&self, most: usize) -> Vec<Round> {
        let mut rounds: Vec<Round> = Vec::new();
        for node in &self.0 {
            let own = tournament(node.clone(), most);
            rounds.resize(rounds.len().max(own.len()), Vec::new());
            for (round, own) in rounds.iter_mut().zip(own) {
                round.extend(own);
            }
        }
        rounds
    }

    /// Each rank with the one in the same place on the next node, and so also on the one before.
    fn ring(&self) -> Vec<Round> {
        let count = self.0.len();
        let to_next = |(index, node): (usize, &Range<usize>)| {
            let next = &self.0[(index + 1) % count];
            // Of two nodes, the next is also the one before, so the way back takes the smaller one's next place.
            let shift = usize::from(count == 2 && index == 1);
            let [here, there] = if node.len() < next.len() { [shift, 0] } else { [0, shift] };
            let pair = |place: usize| {
                [node.start + (place + here) % node.len(), next.start + (place + there) % next.len()]
            };
            (0..node.len().max(next.len())).map(pair).collect_vec()
        };
        let pairs = self.0.iter().enumerate().flat_map(to_next).unique_by(|&[a, b]| [a.min(b), a.max(b)]);
        in_rounds(pairs, NEAR_ROUNDS_ACROSS)
    }
}

/// Puts each pair into the first round in which both its ends are free. Pairs that need over `most` rounds are left out.
pub fn in_rounds(pairs: impl Iterator<Item = [usize; 2]>, most: usize) -> Vec<Round> {
    let mut rounds = vec![Round::new(); most];
    let mut busy = HashSet::new();
    for pair in pairs {
        if let Some(round) = (0..most).find(|&round| pair.iter().all(|&end| !busy.contains(&(end, round)))) {
            busy.extend(pair.map(|end| (end, round)));
            rounds[round].push(pair);
        }
    }
    rounds.retain(|round| !round.is_empty());
    rounds
}

/// Every pair of `players` once, by the circle method; or `most` of its rounds, evenly spaced.
fn tournament(players: Range<usize>, most: usize) -> Vec<Round> {
    // The circle has an odd number of places. Whoever faces no one meets the player outside it, if there is one.
    let places = (players.len() - 1) | 1;
    let round = |alone: usize| {
        let facing = (1..=places / 2).map(|step| [(alone + step) % places, (alone + places - step) % places]);
        let pairs = facing.chain((places < players.len()).then_some([alone, places]));
        pairs.map(|[a, b]| [players.start + a.min(b), players.start + a.max(b)]).collect()
    };
    let taken = places.min(most);
    (0..taken).map(|index| round(index * places / taken)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    const LINKS: [Link; 2] = [Link::IntraNode, Link::InterNode];

    /// The pairs of all rounds, which must be disjoint in each and must not repeat.
    fn pairs(nodes: &Nodes, pairing: Pairing, link: Link) -> Vec<[usize; 2]> {
        let rounds = nodes.rounds(pairing, link);
        assert!(rounds.iter().all(|round| round.iter().flatten().all_unique()));
        let pairs = rounds.concat();
        assert!(pairs.iter().map(|&[a, b]| [a.min(b), a.max(b)]).all_unique());
        assert!(pairs.iter().all(|&pair| nodes.link(pair) == link && pair[0].max(pair[1]) < nodes.ranks()));
        pairs
    }

    fn partners(nodes: &Nodes, pairs: &[[usize; 2]]) -> Vec<usize> {
        let counts = pairs.iter().flatten().counts();
        (0..nodes.ranks()).map(|rank| counts.get(&rank).copied().unwrap_or(0)).collect()
    }

    proptest! {
        #[test]
        fn small_jobs_get_every_pair_that_is_promised(sizes in vec(1..=16_usize, 1..6)) {
            let nodes = Nodes::new(sizes);
            for link in LINKS {
                prop_assert_eq!(pairs(&nodes, Pairing::All, link).len(), nodes.pairs_on(link));
                prop_assert_eq!(pairs(&nodes, Pairing::One, link).len(), nodes.pairs_on(link).min(1));
            }
            prop_assert_eq!(pairs(&nodes, Pairing::Near, Link::IntraNode).len(), nodes.pairs_on(Link::IntraNode));
        }

        #[test]
        fn near_gives_each_rank_two_partners_on_other_nodes(sizes in vec(2..=4_usize, 2..9)) {
            let nodes = Nodes::new(sizes);
            let partners = partners(&nodes, &pairs(&nodes, Pairing::Near, Link::InterNode));
            prop_assert!(partners.iter().all(|&count| count >= 2), "{partners:?}");
        }
    }

    #[test]
    fn near_takes_as_many_rounds_on_thousands_of_ranks_as_on_sixteen() {
        let rounds =
            |count: usize| LINKS.map(|link| Nodes::new(vec![4; count]).rounds(Pairing::Near, link).len());
        assert_eq!([rounds(4), rounds(1000), rounds(1001)], [[3, 2], [3, 2], [3, 3]]);
        assert_eq!(Nodes::new([288]).rounds(Pairing::Near, Link::IntraNode).len(), NEAR_ROUNDS_INSIDE);
    }

    #[test]
    fn all_is_whole_on_256_ranks_and_a_fair_sample_on_thousands() {
        assert_eq!(pairs(&Nodes::new([1; 256]), Pairing::All, Link::InterNode).len(), 256 * 255 / 2);
        let nodes = Nodes::new([4; 1024]);
        let sample = pairs(&nodes, Pairing::All, Link::InterNode);
        assert!(sample.len() <= MOST_PAIRS);
        assert!(partners(&nodes, &sample).iter().all(|count| (14..=16).contains(count)));
    }
}
