//! `tpbench trace`: on jobs that `model` simulates, on bad files, and on real traces.

mod causes;
mod files;
pub mod model;
mod outputs;
mod real;
mod within;

use serde_json::Value;

use crate::support::*;

/// The causes in a report, each as its code and its ranks.
fn causes(report: &Value) -> Vec<(&str, Vec<usize>)> {
    let all =
        list(&report["findings"]).iter().map(|finding| (text(&finding["code"]), counts(&finding["ranks"])));
    all.filter(|(code, ranks)| *code == "uneven_work" || !ranks.is_empty()).collect()
}

#[track_caller]
fn finding<'a>(report: &'a Value, code: &str) -> &'a Value {
    let found = list(&report["findings"]).iter().find(|finding| finding["code"] == code);
    found.unwrap_or_else(|| panic!("no {code} in {}", report["findings"]))
}

#[track_caller]
fn assert_within(got: &Value, want: f64, share: f64) {
    assert!((number(got) / want - 1.0).abs() <= share, "{got} is not within {share} of {want}");
}
