//! All ranks that have a trace, step by step.

use std::collections::BTreeMap;

use super::{
    events::{Activity, Event},
    rank::{Rank, Step},
};
use crate::report::Work;

pub struct Job<'a> {
    pub activities: &'a [Activity],
    pub ranks: &'a [Rank],
    /// Each step, on the ranks that recorded it.
    pub steps: Vec<Vec<&'a Step>>,
}

impl<'a> Job<'a> {
    pub fn new(activities: &'a [Activity], ranks: &'a [Rank]) -> Self {
        let mut by_number: BTreeMap<usize, Vec<&Step>> = BTreeMap::new();
        for step in ranks.iter().flat_map(|rank| &rank.steps) {
            by_number.entry(step.number).or_default().push(step);
        }
        Self { activities, ranks, steps: by_number.into_values().collect() }
    }

    pub fn activity(&self, event: &Event) -> &'a Activity {
        &self.activities[event.activity as usize]
    }

    pub fn compute<'e>(
        &self,
        events: impl IntoIterator<Item = &'e Event>,
    ) -> impl Iterator<Item = &'e Event> {
        events.into_iter().filter(|event| self.activity(event).work == Work::Compute)
    }
}
