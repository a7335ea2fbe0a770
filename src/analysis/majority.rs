//! What most ranks have, and the ranks that differ from it.

use std::{collections::BTreeMap, hash::Hash};

use itertools::Itertools;

use crate::report::Rank;

/// The value that more than half of them have.
pub fn majority<Value: Eq + Hash>(values: impl IntoIterator<Item = Value>) -> Option<Value> {
    let counts = values.into_iter().counts();
    let total: usize = counts.values().sum();
    counts.into_iter().find(|(_, count)| 2 * count > total).map(|(value, _)| value)
}

/// Ranks that share a value which is not the majority's.
pub struct Minority<'a, Value> {
    pub ranks: Vec<&'a Rank>,
    pub own: Value,
    pub usual: Value,
}

pub fn minorities<'a, Value: Copy + Ord + Hash>(
    ranks: &[&'a Rank],
    value: impl Fn(&'a Rank) -> Option<Value>,
) -> Vec<Minority<'a, Value>> {
    let Some(usual) = majority(ranks.iter().filter_map(|rank| value(rank))) else { return Vec::new() };
    let odd = ranks.iter().filter_map(|&rank| Some((value(rank).filter(|&own| own != usual)?, rank)));
    let odd: BTreeMap<Value, Vec<&Rank>> = odd.into_group_map().into_iter().collect();
    odd.into_iter().map(|(own, ranks)| Minority { ranks, own, usual }).collect()
}
