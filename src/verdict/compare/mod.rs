//! What changed from one report to another: each case's median, each GPU and link, the findings and the settings.

mod settings;
mod timing;

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use serde::Serialize;

pub use self::settings::Difference;
use self::timing::{CpuNoise, Timing};
use super::{
    Criteria,
    speed::robust_deviation,
    tracked::{Hardware, tracked},
};
use crate::{
    report::{Finding, HostStatus, Label, Record, Report, Severity, Spread, Status},
    types::named_enum,
};

/// A GPU or link has changed if it lies this many standard deviations from how the others changed.
const DEVIATIONS: f64 = 6.0;
/// With fewer GPUs or links, their changes do not show the noise between runs.
const CROWD: usize = 8;

named_enum! {
    /// What became of a case.
    Change {
        /// Its check now fails
        Wrong = "wrong",
        Slower = "slower",
        /// It passed, and is now skipped or absent from a run that did not finish
        Lost = "lost",
        Faster = "faster",
        /// It differs, but by no more than this CPU's times vary from run to run
        Noisy = "noisy",
        Same = "same",
        /// Only one report has a time for it
        Unmatched = "unmatched",
    }
}

/// One case in both reports, in seconds per operation.
#[serde_with::skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Case {
    pub case: String,
    /// The GPU, CPU rank or link whose times these are, unless they are the median's.
    pub hardware: Option<String>,
    pub change: Change,
    pub old: Option<f64>,
    pub new: Option<f64>,
    /// The share by which the two may differ and count as the same.
    pub margin: Option<f64>,
    pub labels: Vec<Label>,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub regressed: bool,
    pub cases: Vec<Case>,
    /// The GPUs, CPU ranks and links that became slower than their case's median did.
    pub hardware: Vec<Case>,
    /// The warnings and errors that the old report did not have for the same hosts.
    pub new_findings: Vec<Finding>,
    pub differences: Vec<Difference>,
}

/// Both reports must have been judged.
pub fn compare(old: &Report, new: &Report, criteria: &Criteria) -> Comparison {
    let noise = CpuNoise::of(old, new);
    let cases = cases(old, new, criteria.tolerance, &noise);
    let hardware = hardware(old, new, criteria.tolerance, &noise, &cases);
    let new_findings = new_findings(old, new);
    let was_listed: HashSet<&str> =
        old.hosts.iter().filter(|host| host.status.is_listed()).map(|host| host.node()).collect();
    let regressed = cases.iter().any(|case| case.change <= Change::Lost)
        || !hardware.is_empty()
        || new
            .hosts
            .iter()
            .any(|host| host.status == HostStatus::Unchecked && !was_listed.contains(host.node()))
        || new_findings.iter().any(|finding| criteria.strict || finding.severity == Severity::Error);
    Comparison { regressed, cases, hardware, new_findings, differences: settings::differences(old, new) }
}

fn by_name(report: &Report) -> HashMap<&String, &Record> {
    report.results.iter().map(|record| (&record.name, record)).collect()
}

fn cases(old: &Report, new: &Report, tolerance: f64, noise: &CpuNoise) -> Vec<Case> {
    let [before, after] = [old, new].map(by_name);
    let names = old.results.iter().chain(&new.results).map(|record| &record.name).unique().collect_vec();
    let timing = |name: &String| Timing::of_medians(before.get(name)?, after.get(name)?, tolerance);
    let is_slower_throughout = noise.is_slower_throughout(names.iter().filter_map(|name| timing(name)));
    let case = |name: &String| {
        let [old_record, new_record] = [&before, &after].map(|records| records.get(name).copied());
        let timing = timing(name);
        let change =
            match (old_record.map(|record| record.status), new_record.map(|record| record.status), timing) {
                (_, Some(Status::Failed), _) => Change::Wrong,
                (Some(Status::Passed), Some(Status::Skipped), _) => Change::Lost,
                (Some(Status::Passed), None, _) if !new.run.complete => Change::Lost,
                (Some(Status::Failed), ..) | (.., None) => Change::Unmatched,
                (.., Some(timing)) => noise.change(&timing, is_slower_throughout),
            };
        let labels = [old_record, new_record].into_iter().flatten().flat_map(|record| &record.labels);
        Case {
            case: name.clone(),
            hardware: None,
            change,
            old: old_record.and_then(|record| Some(record.seconds?.median)),
            new: new_record.and_then(|record| Some(record.seconds?.median)),
            margin: timing.map(|timing| timing.margin),
            labels: labels.copied().sorted().dedup().collect(),
        }
    };
    let timed = names.iter().map(|name| case(name)).filter(|case| case.old.or(case.new).is_some());
    timed.sorted_by_key(|case| case.change).collect()
}

fn hardware(old: &Report, new: &Report, tolerance: f64, noise: &CpuNoise, cases: &[Case]) -> Vec<Case> {
    struct Matched<'a> {
        name: String,
        timing: Timing<'a>,
        /// Whether its case's median has already reported as much.
        is_reported: bool,
    }
    let before: HashMap<&String, _> = tracked(old, tolerance).map(|case| (&case.record.name, case)).collect();
    let slower: HashSet<&String> =
        cases.iter().filter(|case| case.change == Change::Slower).map(|case| &case.case).collect();
    let mut by_hardware: HashMap<Hardware, Vec<Matched>> = HashMap::new();
    for after in tracked(new, tolerance) {
        let Some(before) = before.get(&after.record.name) else { continue };
        let Some(medians) = Timing::of_medians(before.record, after.record, after.tolerance.exp_m1()) else {
            continue;
        };
        let old_times: HashMap<&Hardware, Spread> =
            before.parts.iter().map(|part| (&part.hardware, part.times)).collect();
        let parts = after
            .parts
            .into_iter()
            .filter_map(|part| Some((medians.of_part(*old_times.get(&part.hardware)?, part.times), part)));
        let parts = parts.collect_vec();
        let changes = parts.iter().map(|(timing, _)| timing.ratio().ln()).collect_vec();
        let scatter =
            if changes.len() >= CROWD { (DEVIATIONS * robust_deviation(&changes)).exp_m1() } else { 0.0 };
        for (timing, part) in parts {
            let timing = Timing { margin: timing.margin.max(scatter), ..timing };
            let is_reported = slower.contains(&after.record.name)
                && timing.ratio() <= medians.ratio() * (1.0 + timing.margin);
            by_hardware.entry(part.hardware).or_default().push(Matched {
                name: part.name,
                timing,
                is_reported,
            });
        }
    }
    let mut found = Vec::new();
    for matched in by_hardware.into_values() {
        let is_slower_throughout = noise.is_slower_throughout(matched.iter().map(|matched| matched.timing));
        for Matched { name, timing, is_reported } in matched {
            if !is_reported && noise.change(&timing, is_slower_throughout) == Change::Slower {
                found.push(Case {
                    case: timing.record.name.clone(),
                    hardware: Some(name),
                    change: Change::Slower,
                    old: Some(timing.old.median),
                    new: Some(timing.new.median),
                    margin: Some(timing.margin),
                    labels: timing.record.labels.iter().copied().collect(),
                });
            }
        }
    }
    found.sort_by(|a, b| (&a.hardware, &a.case).cmp(&(&b.hardware, &b.case)));
    found
}

fn new_findings(old: &Report, new: &Report) -> Vec<Finding> {
    let subjects = |finding: &Finding| {
        let hosts = if finding.hosts.is_empty() { vec![String::new()] } else { finding.hosts.clone() };
        hosts.into_iter().map(|host| (finding.code, host)).collect_vec()
    };
    let known: HashSet<_> = old.warnings().flat_map(subjects).collect();
    new.warnings()
        .filter(|finding| subjects(finding).iter().any(|subject| !known.contains(subject)))
        .cloned()
        .collect()
}
