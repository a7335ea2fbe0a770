//! How much the growth of a link's error counter means. Healthy links correct an error now and then.

use itertools::Itertools;

use super::Weight;
use crate::{
    report::{ErrorCounter, Finding, FindingCode, LinkErrors, Rank},
    verdict::{charge::Charge, speed::middle},
};

/// Fewer corrected errors than this are harmless, however short the run.
const MANY: u64 = 100;
/// Errors per second from which a link is suspect.
const SUSPICIOUS_RATE: f64 = 1.0;
/// Errors per second from which a link is faulty, if comparable ones have far fewer.
const FAULTY_RATE: f64 = 100.0;
const TIMES_THE_OTHERS: f64 = 10.0;
/// A shorter run counts as this long, so that one burst is not taken for a rate.
const LEAST_SECONDS: f64 = 5.0;

/// A GPU or a port, with the growth of its counters.
pub struct Counted<'a> {
    pub rank: &'a Rank,
    pub name: String,
    pub errors: &'a LinkErrors,
    pub seconds: Option<f64>,
}

impl Counted<'_> {
    fn rate(&self, counter: ErrorCounter) -> Option<f64> {
        Some(*self.errors.get(&counter)? as f64 / self.seconds.unwrap_or(0.0).max(LEAST_SECONDS))
    }
}

/// `usual_rate` is that of the comparable links.
fn weigh(counter: ErrorCounter, count: u64, rate: f64, usual_rate: f64) -> Weight {
    let stands_out = rate >= TIMES_THE_OTHERS * usual_rate;
    match counter {
        // The link stopped carrying data.
        ErrorCounter::LinkDowned | ErrorCounter::NvlinkRecoveries => Weight::Fault,
        ErrorCounter::LinkErrorRecovery => Weight::Suspicious,
        _ if count < MANY || rate < SUSPICIOUS_RATE => Weight::Harmless,
        _ if rate >= FAULTY_RATE && stands_out => Weight::Fault,
        _ if rate >= FAULTY_RATE || stands_out => Weight::Suspicious,
        _ => Weight::Harmless,
    }
}

/// A charge for each counter of `alike` that grew too much, and one piece of information for all harmless growth.
pub fn find(ranks: &[Rank], code: FindingCode, alike: &[Counted]) -> Vec<Charge> {
    let mut charges = Vec::new();
    let mut harmless = Vec::new();
    for &counter in alike.iter().flat_map(|one| one.errors.keys()).sorted().dedup() {
        let rates = alike.iter().filter_map(|one| one.rate(counter)).collect_vec();
        let usual_rate = if rates.len() > 1 { middle(rates) } else { 0.0 };
        for one in alike {
            let count = one.errors.get(&counter).copied().filter(|&count| count > 0);
            let Some((count, rate)) = count.zip(one.rate(counter)) else { continue };
            match weigh(counter, count, rate, usual_rate) {
                Weight::Harmless => harmless.push((one.rank.rank, counter)),
                weight => {
                    let text =
                        format!("{} counted {count} {counter} during the run; check that link", one.name);
                    charges.push(weight.charge(Finding::about(code, ranks, vec![one.rank.rank], &text)));
                }
            }
        }
    }
    if !harmless.is_empty() {
        let counters = harmless.iter().map(|(_, counter)| counter).dedup().join(", ");
        let these = harmless.iter().map(|&(rank, _)| rank).sorted().dedup().collect();
        let text = format!("links corrected some errors, too few to blame any: {counters}");
        charges.push(Weight::Harmless.charge(Finding::about(code, ranks, these, &text)));
    }
    charges
}
