//! The floors and the repeats, on real reports of an H200.

use super::*;
use crate::{
    report::{Finding, HostStatus, PerRank, Severity},
    types::DeviceKind,
};

fn slowed(mut report: Report, factor: f64) -> Report {
    for PerRank { seconds, min, p95, .. } in report.results.iter_mut().map(|record| &mut record.per_rank) {
        for time in [seconds, min, p95].into_iter().flatten() {
            *time *= factor;
        }
    }
    report
}

fn found(report: &Report, expected: &Expected) -> Vec<Finding> {
    findings(&Table::judged(report, expected))
}

fn no_table() -> Expected {
    Expected { rows: Vec::new(), file: None }
}

/// The GPU's cases that have no floor or are above it.
fn passing(report: &Report) -> Vec<String> {
    let expected = no_table();
    let mut cases = Table::judged(report, &expected).cases;
    cases.retain(|case| {
        case.record.device == DeviceKind::Cuda && !case.rows[0].checks().any(|check| check.is_slow())
    });
    cases.iter().map(|case| case.record.name.clone()).collect()
}

fn suite() -> Report {
    Report::load("results/h200-suite.json".as_ref()).unwrap()
}

#[test]
fn every_measured_case_is_a_quarter_above_its_floor() {
    for file in glob::glob("results/h*.json").unwrap() {
        let report = Report::load(&file.unwrap()).unwrap();
        assert_eq!(found(&slowed(report, 1.25), &no_table()), []);
    }
}

#[test]
fn the_suite_fails_its_floors_at_half_speed_in_all_but_copies_and_the_naive_kernel() {
    let left = passing(&slowed(suite(), 2.0));
    assert!(left.iter().all(|case| case.starts_with("copy/") || case.contains("/naive/")), "{left:?}");
    assert_eq!(passing(&slowed(suite(), 12.0)), [""; 0]);
}

#[test]
fn a_power_limit_lowers_the_floors_and_a_slice_or_an_unknown_model_has_fewer() {
    let is_accused = |factor: f64, name: &str, watts: u32| {
        let mut report = slowed(suite(), factor);
        report.results.retain(|record| record.name.starts_with("gemm/"));
        report.ranks[0].device.name = name.to_owned();
        report.ranks[0].health.as_mut().unwrap().power_limit_watts = Some(watts);
        !found(&report, &Expected::default()).is_empty()
    };
    assert!(is_accused(1.4, "NVIDIA H200", 700) && !is_accused(1.4, "NVIDIA H200", 400));
    assert!(is_accused(4.0, "NVIDIA H200", 400));
    assert!(!is_accused(1.6, "NVIDIA H200 NVL", 600) && is_accused(3.0, "NVIDIA H200 NVL", 600));
    assert!(!is_accused(4.0, "NVIDIA H20", 500) && !is_accused(4.0, "NVIDIA H200 MIG 2g.35gb", 700));
}

/// Repeats what a live run would of an H200 that was 1.4 times too slow, and is `slower` in each repeat of a case.
fn repeated(slower: [f64; 3]) -> (usize, Vec<Finding>) {
    let expected = Expected::default();
    let mut report = slowed(Report::fixture(), 1.4);
    let mut count = 0;
    while let Some(repeat) = repeats::next(&report, &expected, |_| true) {
        let record = &mut report.results[repeat.index];
        let again =
            slowed(Report::fixture(), slower[record.rechecks.len()]).results.swap_remove(repeat.index);
        let rechecks = repeat.rechecks(&report.ranks, record, &again);
        assert_eq!(rechecks.len(), 1);
        record.rechecks.extend(rechecks);
        count += 1;
    }
    (count, found(&report, &expected))
}

#[test]
fn one_case_that_stays_too_slow_confirms_the_fault() {
    let (count, findings) = repeated([1.4; 3]);
    assert_eq!(count, 3);
    assert!(findings.iter().all(|finding| finding.status == HostStatus::Faulty));
    assert_eq!(findings.iter().filter(|finding| finding.figures.contains_key("repeated")).count(), 1);
}

#[test]
fn a_case_is_repeated_until_it_is_settled_even_if_another_becomes_the_worst() {
    assert_eq!(repeated([1.33, 1.32, 1.31]).0, 3);
}

#[test]
fn one_good_repeat_of_each_case_clears_the_host() {
    let (_, findings) = repeated([1.4, 1.4, 1.0]);
    assert_eq!(findings.len(), 2);
    for finding in findings {
        assert!(finding.status == HostStatus::Ok && finding.severity == Severity::Info, "{finding:?}");
        assert_eq!(finding.figures["repeated"], false);
    }
}

#[test]
fn a_cpu_is_judged_by_its_best_sample_and_a_gpu_by_its_median() {
    let table =
        Expected::parse("device,case,published,floor\n*,stream/*/triad/*,100GB/s,0.9".as_bytes()).unwrap();
    let table = Expected { file: Some("site.csv".to_owned()), ..table };
    let is_accused = |device: DeviceKind, best_rate: f64| {
        let mut report = Report::fixture();
        report.ranks[0].device.peak_bytes_per_second = None;
        report.results.retain(|record| record.name.starts_with(&format!("stream/{device}/triad/")));
        let record = &mut report.results[0];
        let [median, best] = [50e9, best_rate].map(|rate| record.rate_at(1.0).unwrap() / rate);
        record.per_rank =
            PerRank { seconds: vec![median], min: vec![best], p95: vec![median], ..PerRank::default() };
        !found(&report, &table).is_empty()
    };
    assert!(!is_accused(DeviceKind::Cpu, 95e9));
    assert!(is_accused(DeviceKind::Cpu, 85e9));
    assert!(is_accused(DeviceKind::Cuda, 95e9));
}

#[test]
fn a_lone_cpu_is_said_to_have_no_reference() {
    let report = suite();
    let parts: Vec<_> =
        unjudged(&Table::judged(&report, &no_table())).iter().map(|one| one.part.to_string()).collect();
    assert_eq!(parts, ["cpu"]);
}
