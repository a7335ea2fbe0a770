//! The growth of links' error counters between two readings.

use std::collections::BTreeMap;

use crate::report::{ErrorCounter, LinkErrors};

/// One reading of the counters that answered, by counter and link.
#[derive(Default)]
pub struct Counts(BTreeMap<(ErrorCounter, u32), u64>);

impl Counts {
    pub fn insert(&mut self, counter: ErrorCounter, link: u32, count: Option<u64>) {
        if let Some(count) = count {
            self.0.insert((counter, link), count);
        }
    }

    /// Each counter's growth over all links. A count that fell was reset or has wrapped, and says nothing.
    pub fn since(&self, start: &Self) -> LinkErrors {
        let mut errors = LinkErrors::new();
        for (key @ (counter, _), now) in &self.0 {
            if let Some(growth) = start.0.get(key).and_then(|&before| now.checked_sub(before)) {
                let total = errors.entry(*counter).or_default();
                *total = total.saturating_add(growth);
            }
        }
        errors
    }
}
