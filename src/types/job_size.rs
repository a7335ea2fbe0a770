//! The size of a job that is planned and not started.

use std::str::FromStr;

use super::parse_count_up_to;

/// More than any machine has.
const MOST_RANKS: usize = 1 << 16;

/// As on a node of GH200s.
const USUAL_RANKS_PER_NODE: usize = 4;

/// Ranks that fill one node after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobSize {
    pub ranks: usize,
    pub ranks_per_node: usize,
}

impl FromStr for JobSize {
    type Err = String;

    /// Reads `64` ranks, or `8x8` nodes by ranks on each.
    fn from_str(text: &str) -> Result<Self, String> {
        let count = |text| parse_count_up_to::<MOST_RANKS>(text).ok();
        let size = match text.split_once(['x', 'X']) {
            None => count(text).map(|ranks| Self { ranks, ranks_per_node: USUAL_RANKS_PER_NODE }),
            Some((nodes, each)) => (count(nodes).zip(count(each)))
                .map(|(nodes, ranks_per_node)| Self { ranks: nodes * ranks_per_node, ranks_per_node }),
        };
        size.filter(|size| size.ranks <= MOST_RANKS).ok_or_else(|| {
            format!("write from 1 to {MOST_RANKS} ranks, as 64, or as 8x8 for nodes and the ranks on each")
        })
    }
}
