//! A group of one node's processes that needs no MPI. Each of its collectives is one all-gather.

use itertools::Itertools;
use serde::{Serialize, de::DeserializeOwned};

/// The way in which the processes reach each other.
pub trait Exchange {
    /// Waits until all `members` have called it, and returns their values in that order.
    fn all_gather(&self, members: &[usize], value: String) -> Vec<String>;
}

pub(super) struct LocalGroup {
    exchange: &'static dyn Exchange,
    /// By their ranks in the world.
    pub members: Vec<usize>,
    pub rank: usize,
}

impl LocalGroup {
    pub fn of_all(exchange: &'static dyn Exchange, rank: usize, ranks: usize) -> Self {
        Self { exchange, members: (0..ranks).collect(), rank }
    }

    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Vec<T> {
        let own = serde_json::to_string(value).expect("plain data serialises");
        let all = self.exchange.all_gather(&self.members, own);
        all.iter()
            .map(|text| serde_json::from_str(text).expect("all processes are one build of tpbench"))
            .collect()
    }

    pub fn barrier(&self) {
        self.all_gather(&());
    }

    /// The values travel as their bits, since JSON has no infinity.
    pub fn reduce_each(&self, values: &[f64], combine: fn(f64, f64) -> f64) -> Vec<f64> {
        let all = self.all_gather(&values.iter().map(|value| value.to_bits()).collect_vec());
        let reduce = |index: usize| all.iter().map(|own| f64::from_bits(own[index])).reduce(combine);
        (0..values.len()).filter_map(reduce).collect()
    }

    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: Option<T>) -> T {
        // A list, since JSON cannot tell `Some(None)` from `None`.
        self.all_gather(&Vec::from_iter(value)).swap_remove(0).pop().expect("the root has a value")
    }

    pub fn split(&self, colour: Option<usize>, key: usize) -> Option<Self> {
        let colours = self.all_gather(&colour);
        let keys = self.all_gather(&key);
        colour?;
        let joined = colours.iter().positions(|&other| other == colour);
        let joined = joined.sorted_by_key(|&rank| keys[rank]).collect_vec();
        Some(Self {
            exchange: self.exchange,
            rank: joined.iter().position(|&rank| rank == self.rank)?,
            members: joined.into_iter().map(|rank| self.members[rank]).collect(),
        })
    }
}
