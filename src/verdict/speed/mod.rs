//! Ranks and links that are slower than comparable ones, always or part of the time.
//!
//! `cohort` turns a result into groups of comparable times, and `outliers` finds the slow ones in a group by that
//! group's own noise. `evidence` weighs each of those as a symptom. A live run uses `recheck` to choose what to
//! measure again, and the repeats confirm or clear the symptoms. `ranks` and `links` then say who is to blame.

mod cohort;
mod evidence;
mod links;
mod outliers;
mod ranks;
pub mod recheck;
mod symptom;

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

pub use self::{
    cohort::{NOISY_CPU, Observation, Subject, cohorts, observations, sample_noise},
    evidence::{have_own_hardware, tolerance_for},
    outliers::{middle, robust_deviation},
};
pub(super) use self::{
    ranks::sentence,
    symptom::{Ailment, Confidence, repeats_to_confirm},
};
use crate::report::{Finding, Report, case::Judged};

/// `tolerance` is how much longer than comparable ones a rank or link may take, as a fraction.
pub(super) fn find(report: &Report, tolerance: f64) -> Vec<Finding> {
    let evidence = evidence::gather(report, tolerance);
    let mut findings = ranks::find(&report.ranks, &evidence);
    let accused = findings.iter().filter(|finding| finding.status.is_listed());
    let accused: BTreeSet<usize> = accused.flat_map(|finding| finding.ranks.iter().copied()).collect();
    findings.extend(links::find(&report.ranks, &evidence, accused));
    findings
}

/// For each family of results, each rank's time over the median of the ranks with the same device.
pub fn standings(report: &Report) -> Vec<(String, Vec<(usize, f64)>)> {
    let mut families: BTreeMap<String, BTreeMap<usize, Vec<f64>>> = BTreeMap::new();
    let alone =
        report.results.iter().filter(|record| record.is_evidence() && record.judged() == Judged::Ranks);
    for record in alone {
        let family = families.entry(cohort::family(record)).or_default();
        for cohort in cohort::cohorts(&report.ranks, record, |_| true) {
            let usual = middle(cohort.iter().map(|member| member.times.median));
            for member in cohort {
                family.entry(member.subject.ranks()[0]).or_default().push(member.times.median / usual);
            }
        }
    }
    let medians = |ranks: BTreeMap<usize, Vec<f64>>| {
        ranks.into_iter().map(|(rank, all)| (rank, middle(all))).collect_vec()
    };
    families.into_iter().map(|(name, ranks)| (name, medians(ranks))).collect()
}
