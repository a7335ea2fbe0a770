//! What changed from one report to another: each case's median, each GPU and link, the findings and the settings.

mod settings;
mod timing;

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use serde::Serialize;

pub use self::settings::{Difference, Settings, differences, software};
use self::timing::{CpuNoise, Timing};
use super::{
    Criteria,
    identity::{Identity, absent_hosts, identities, name},
    speed::{
        Row, Table,
        noise::{DEVIATIONS, of_many},
    },
};
use crate::{
    report::{Finding, FindingCode, HostStatus, Label, Record, Report, Severity, Spread, Status},
    types::named_enum,
};

named_enum! {
    /// What became of a case.
    Change {
        /// Its check now fails
        Wrong = "wrong",
        Slower = "slower",
        /// It passed, and is now skipped or absent from a run that did not finish
        Lost = "lost",
        Faster = "faster",
        /// It differs, but by no more than this CPU's times vary from run to run, or under a profiler or on shared cores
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

/// A host's status in both reports. It has none where it is absent.
#[derive(Debug, Serialize)]
pub struct HostChange {
    pub host: String,
    pub old: Option<HostStatus>,
    pub new: Option<HostStatus>,
}

impl HostChange {
    pub fn is_worse(&self) -> bool {
        self.new.is_none_or(|new| new.is_listed() && Some(new) > self.old)
    }
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub regressed: bool,
    pub cases: Vec<Case>,
    /// The GPUs, CPU ranks and links that became slower than their case's median did.
    pub hardware: Vec<Case>,
    /// The warnings and errors that the old report did not have for the same hosts.
    pub new_findings: Vec<Finding>,
    /// The hosts that either report lists, or that have vanished.
    pub hosts: Vec<HostChange>,
    pub differences: Vec<Difference>,
}

/// Both reports must have been judged.
pub fn compare(old: &Report, new: &Report, criteria: &Criteria) -> Comparison {
    let noise = CpuNoise::of(old, new);
    let cases = cases(old, new, criteria.tolerance, &noise);
    let hardware = hardware(old, new, &noise, &cases);
    let new_findings = new_findings(old, new);
    let hosts = hosts(old, new);
    // A file that cannot be read, or a run that ended early, may hide a fault.
    let is_grave =
        |finding: &Finding| finding.severity == Severity::Error || finding.code == FindingCode::NotMeasured;
    let regressed = cases.iter().any(|case| case.change <= Change::Lost)
        || !hardware.is_empty()
        || hosts.iter().any(HostChange::is_worse)
        || (old.run.complete && !new.run.complete)
        || new_findings.iter().any(|finding| criteria.strict || is_grave(finding));
    let differences = differences(&settings::of(old, new), &settings::of(new, old));
    Comparison { regressed, cases, hardware, new_findings, hosts, differences }
}

fn hosts(old: &Report, new: &Report) -> Vec<HostChange> {
    let [before, after] = [old, new].map(|report| -> BTreeMap<&str, HostStatus> {
        report.hosts.iter().map(|host| (host.node(), host.status)).collect()
    });
    let [were_there, are_there] =
        [&before, &after].map(|hosts| hosts.keys().map(|&host| host.to_owned()).collect());
    let absent = absent_hosts(&were_there, &are_there, &new.roster);
    let is_listed =
        |host: &str| before.get(host).max(after.get(host)).is_some_and(|status| status.is_listed());
    let named = after.keys().copied().filter(|host| is_listed(host)).chain(absent.iter().map(String::as_str));
    let change = |host: &str| HostChange {
        host: host.to_owned(),
        old: before.get(host).copied(),
        new: after.get(host).copied(),
    };
    named.map(change).sorted_by_key(|change| !change.is_worse()).collect()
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

fn hardware(old: &Report, new: &Report, noise: &CpuNoise, cases: &[Case]) -> Vec<Case> {
    struct Matched<'a> {
        row: &'a Row<'a>,
        timing: Timing<'a>,
        /// Whether its case's median has already reported as much.
        is_reported: bool,
    }
    let [old_table, new_table] = [old, new].map(Table::of);
    // The old report's ranks by their numbers in the new one.
    let numbers: HashMap<Identity, usize> = identities(&new.ranks).into_iter().zip(0..).collect();
    let renumbered =
        identities(&old.ranks).iter().map(|identity| numbers.get(identity).copied()).collect_vec();
    let before: HashMap<&String, _> = old_table.cases.iter().map(|case| (&case.record.name, case)).collect();
    let slower: HashSet<&String> =
        cases.iter().filter(|case| case.change == Change::Slower).map(|case| &case.case).collect();
    let mut by_hardware: HashMap<&[usize], Vec<Matched>> = HashMap::new();
    for after in &new_table.cases {
        let Some(before) = before.get(&after.record.name) else { continue };
        let Some(medians) = Timing::of_medians(before.record, after.record, after.tolerance.exp_m1()) else {
            continue;
        };
        let in_new =
            |row: &Row| row.ranks.iter().map(|&rank| renumbered[rank]).collect::<Option<Vec<usize>>>();
        let old_rows = before.rows.iter().filter(|row| row.is_evidence);
        let old_times: HashMap<Vec<usize>, Spread> =
            old_rows.filter_map(|row| Some((in_new(row)?, row.times))).collect();
        let parts = after.rows.iter().filter(|row| row.is_evidence);
        let parts = parts
            .filter_map(|row| Some((medians.of_part(*old_times.get(&row.ranks)?, row.times), row)))
            .collect_vec();
        let changes = parts.iter().map(|(timing, _)| timing.ratio().ln()).collect_vec();
        let scatter = (DEVIATIONS * of_many(&changes)).exp_m1();
        for (timing, row) in parts {
            let timing = Timing { margin: timing.margin.max(scatter), ..timing };
            let is_reported = slower.contains(&after.record.name)
                && timing.ratio() <= medians.ratio() * (1.0 + timing.margin);
            by_hardware.entry(&row.ranks).or_default().push(Matched { row, timing, is_reported });
        }
    }
    let mut found = Vec::new();
    for matched in by_hardware.into_values() {
        let is_slower_throughout = noise.is_slower_throughout(matched.iter().map(|matched| matched.timing));
        for Matched { row, timing, is_reported } in matched {
            if !is_reported && noise.change(&timing, is_slower_throughout) == Change::Slower {
                found.push(Case {
                    case: timing.record.name.clone(),
                    hardware: Some(name(&new.ranks, row.part, &row.ranks)),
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
