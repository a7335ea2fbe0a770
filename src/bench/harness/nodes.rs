//! Which ranks are on which node.

use itertools::Itertools;

use crate::{platform::world::World, types::JobSize};

/// All ranks in order of their nodes. A rank's index in that order is its position.
pub struct NodeOrder {
    ranks: Vec<usize>,
    sizes: Vec<usize>,
}

impl NodeOrder {
    /// All ranks must call it.
    pub fn of(world: &World) -> Self {
        let first_on_node: usize = world.node.broadcast(Some(world.all.rank()));
        let nodes = world.all.all_gather(&first_on_node);
        Self {
            ranks: (0..nodes.len()).sorted_by_key(|&rank| nodes[rank]).collect(),
            sizes: nodes.iter().sorted().dedup_with_count().map(|(ranks, _)| ranks).collect(),
        }
    }

    /// The ranks of a job that is not running.
    pub fn planned(JobSize { ranks, ranks_per_node }: JobSize) -> Self {
        let ranks = (0..ranks).collect_vec();
        Self { sizes: ranks.chunks(ranks_per_node).map(<[usize]>::len).collect(), ranks }
    }

    /// The number of ranks on all nodes.
    pub fn ranks(&self) -> usize {
        self.ranks.len()
    }

    pub fn rank_at(&self, position: usize) -> usize {
        self.ranks[position]
    }

    pub fn position_of(&self, rank: usize) -> Option<usize> {
        self.ranks.iter().position(|&other| other == rank)
    }

    /// The number of ranks on each node.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// The most ranks on one node.
    pub fn widest(&self) -> usize {
        self.sizes.iter().copied().max().unwrap_or(1)
    }
}
