//! Links whose error counters grew, beside those of comparable links.

use itertools::Itertools;

use crate::{
    report::{
        ErrorCounter, Finding, Grade, Hardware, LinkErrors, Rank,
        meanings::{error_rate, grade_of_counter},
    },
    statistics::lower_median,
};

/// A GPU or a port, with the growth of its counters.
pub struct Counted<'a> {
    pub rank: &'a Rank,
    pub port: Option<&'a String>,
    pub errors: &'a LinkErrors,
    pub seconds: Option<f64>,
}

impl Counted<'_> {
    fn rate(&self, counter: ErrorCounter) -> Option<f64> {
        Some(error_rate(*self.errors.get(&counter)?, self.seconds))
    }
}

/// A finding for each counter of `alike` that grew too much, and one piece of information for all harmless growth.
pub fn find(ranks: &[Rank], alike: &[Counted]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut harmless = Vec::new();
    for &counter in alike.iter().flat_map(|one| one.errors.keys()).sorted().dedup() {
        let rates = alike.iter().filter_map(|one| one.rate(counter)).collect_vec();
        let usual_rate = if rates.len() > 1 { lower_median(rates) } else { 0.0 };
        for one in alike {
            let count = one.errors.get(&counter).copied().filter(|&count| count > 0);
            let Some((count, rate)) = count.zip(one.rate(counter)) else { continue };
            let grade = grade_of_counter(counter, count, rate, usual_rate);
            if grade == Grade::NOTE {
                harmless.push((one.rank.rank, counter));
            } else {
                let evidence = Hardware::CountedErrors { port: one.port.cloned(), counter, count };
                findings.push(Finding::on_ranks(ranks, vec![one.rank.rank], evidence).graded(grade));
            }
        }
    }
    if !harmless.is_empty() {
        let counters = harmless.iter().map(|&(_, counter)| counter).dedup().collect();
        let these = harmless.iter().map(|&(rank, _)| rank).sorted().dedup().collect();
        let on_nics = alike[0].port.is_some();
        findings.push(Finding::on_ranks(ranks, these, Hardware::HarmlessErrors { on_nics, counters }));
    }
    findings
}
