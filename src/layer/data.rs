//! What to write into a step's buffers, and what must be there afterwards.

use super::{Team, sharding::Shard};
use crate::reference::{Formula, Random};

#[derive(Clone, Debug)]
pub struct Input {
    pub shard: Shard,
    pub values: Random,
}

#[derive(Clone, Debug)]
pub struct Expected {
    pub shard: Shard,
    pub formula: Formula,
}

/// A result whose formula is this rank's term of a sum `among` ranks.
#[derive(Clone, Debug)]
pub struct ExpectedSum {
    pub term: Expected,
    pub among: Team,
    /// Whether the sum is delivered to this rank. If not, the rank only adds its term for the others.
    pub is_delivered: bool,
}

#[derive(Clone, Debug, Default)]
pub struct StepData {
    /// Written once.
    pub constant: Vec<Input>,
    /// Written again before a step that is checked, so that whatever an earlier step left behind is wrong.
    pub fresh: Vec<Input>,
    pub results: Vec<Expected>,
    /// Results that must not differ from their formulas at all.
    pub exact: Vec<Expected>,
    /// The same blocks in the same order on all ranks, which check them together.
    pub sums: Vec<ExpectedSum>,
    /// Those of `sums`, and of any that have only padding on this rank. They are the same on all ranks.
    pub teams: Vec<Team>,
    /// Where the formulas find the results that they read back.
    pub stored: Vec<Shard>,
}

impl StepData {
    /// Every result that this rank must hold after a step.
    pub fn delivered(&self) -> impl Iterator<Item = &Shard> + Clone {
        let sums = self.sums.iter().filter(|sum| sum.is_delivered).map(|sum| &sum.term);
        self.results.iter().chain(sums).map(|result| &result.shard)
    }
}
