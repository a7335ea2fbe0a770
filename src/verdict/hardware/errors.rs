//! How much the growth of a link's error counter means. Healthy links correct an error now and then.

use itertools::Itertools;

use crate::{
    report::{ErrorCounter, Finding, Grade, Hardware, LinkErrors, Rank},
    statistics::lower_median,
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
    pub port: Option<&'a String>,
    pub errors: &'a LinkErrors,
    pub seconds: Option<f64>,
}

impl Counted<'_> {
    fn rate(&self, counter: ErrorCounter) -> Option<f64> {
        Some(*self.errors.get(&counter)? as f64 / self.seconds.unwrap_or(0.0).max(LEAST_SECONDS))
    }
}

/// `usual_rate` is that of the comparable links.
fn grade(counter: ErrorCounter, count: u64, rate: f64, usual_rate: f64) -> Grade {
    let stands_out = rate >= TIMES_THE_OTHERS * usual_rate;
    match counter {
        // The link stopped carrying data.
        ErrorCounter::LinkDowned | ErrorCounter::NvlinkRecoveries => Grade::FAULT,
        ErrorCounter::LinkErrorRecovery => Grade::SUSPECT,
        _ if count < MANY || rate < SUSPICIOUS_RATE => Grade::NOTE,
        _ if rate >= FAULTY_RATE && stands_out => Grade::FAULT,
        _ if rate >= FAULTY_RATE || stands_out => Grade::SUSPECT,
        _ => Grade::NOTE,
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
            let grade = grade(counter, count, rate, usual_rate);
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
