//! Layers whose width the ranks do not divide, and scaling series.

use itertools::Itertools;
use serde_json::Value;

use crate::support::*;

/// Every layer passed on one group of all `ranks`, and there is one for each of `ffns`.
pub fn check_layers(report: &Value, ranks: usize, ffns: &[usize]) {
    let results = results_of(report, "tp");
    for result in &results {
        assert!(result["status"] == "passed" && result["rank_count"] == ranks, "{result:#}");
        assert_eq!(result["check"]["coverage"], 1.0, "{result:#}");
    }
    assert_eq!(results.iter().map(|result| count(&result["params"]["ffn"])).unique().collect_vec(), ffns);
}

#[test]
fn a_layer_narrower_than_the_ranks_is_right() {
    for ranks in [3, 4] {
        let report = quick_cpu("tp --tokens 5 --hidden 7 --ffn 1,2").on_ranks(ranks).passes();
        check_layers(&report, ranks, &[1, 2]);
    }
}

/// On 4 ranks, an ffn of 5 or 9 leaves the last rank only padding.
#[test]
fn ragged_shards_are_right_in_both_types() {
    for ranks in [2, 3, 4] {
        let launch = quick_cpu("tp --tokens 1,33 --hidden 19 --ffn 5,9,131 --dtype fp32,fp64");
        check_layers(&launch.on_ranks(ranks).passes(), ranks, &[5, 9, 131]);
    }
}

#[test]
fn rows_and_series_name_what_sets_them_apart() {
    let layer = "--tokens 8 --hidden 8 --ffn 8";
    let alone = quick_cpu(&format!("tp {layer} --overlap none,backward,chunked --chunks 2,4")).exits(0);
    let shared = quick_cpu(&format!("tp {layer} --overlap chunked")).on_ranks(2).passes();
    let series = quick_cpu(&format!("scale {layer} --mode strong")).exits(0);
    let has_row =
        |table: &str, row: &str| table.lines().any(|line| line.split_whitespace().join(" ").starts_with(row));
    for overlap in ["none", "backward (none)", "chunked2 (none)", "chunked4 (none)"] {
        assert!(has_row(&alone.stdout, &format!("best burst {overlap} 1 ")), "{overlap}: {alone}");
    }
    let shared = with_files("report", &[shared]).exits(0);
    assert!(has_row(&shared.stdout, "best burst mpi chunked4 2 "), "{shared}");
    assert!(series.stdout.contains(", burst, mpi, kernel best, overlap backward"), "{series}");
}

#[test]
fn a_rank_that_fills_no_group_sits_out() {
    let report = quick_cpu("tp --tokens 5 --hidden 7 --ffn 10 --ranks 3").on_ranks(4).passes();
    check_layers(&report, 3, &[10]);
    assert_eq!(report["results"][0]["members"], "0-2");
}

#[test]
fn scaling_follows_the_given_mode_and_widths() {
    let launch = quick_cpu("scale --layer column --tokens 5 --hidden 7 --ffn 11 --mode weak --ranks 2,3");
    let report = launch.on_ranks(3).passes();
    let [series] = list(&report["scaling"]) else { panic!("not one series: {report:#}") };
    assert!(series["mode"] == "weak" && series["base_rank_count"] == 2, "{series:#}");
    let ffns = results_of(&report, "scale").into_iter().map(|result| count(&result["params"]["ffn"]));
    assert_eq!(ffns.collect_vec(), [22, 33]);
    let [narrow, wide] = list(&series["points"]) else { panic!("not two points: {series:#}") };
    assert_close(&narrow["efficiency"], 1.0);
    assert_close(&wide["efficiency"], number(&narrow["seconds"]) / number(&wide["seconds"]));
}

#[test]
fn a_width_that_the_block_leaves_out_is_named() {
    let layers = "--layer column,block --tokens 4 --hidden 8 --ffn 8 --heads 2 --head-dim 4";
    let ran = quick_cpu(&format!("scale {layers} --mode strong --ranks 2,3")).on_ranks(3).exits(0);
    assert!(ran.stdout.contains("The block leaves out width 3, which cannot divide its 2 query"), "{ran}");
}

#[test]
fn points_with_unequal_cores_per_rank_give_no_advice() {
    let mut report = quick_cpu("scale --mode strong --tokens 5 --hidden 7 --ffn 11").on_ranks(2).passes();
    let mut with_cores = |cores: [usize; 2]| {
        for (result, cores) in report["results"].as_array_mut().unwrap().iter_mut().zip_eq(cores) {
            result["resolved"]["threads"] = cores.into();
        }
        let read =
            |flags: &str| with_files(&format!("report {flags}"), std::slice::from_ref(&report)).exits(0);
        (read("").stdout, read("--format json").json()["scaling"][0].clone())
    };
    let (summary, series) = with_cores([1, 1]);
    assert!(summary.contains("limited by") && !summary.contains("no advice"), "{summary}");
    assert!(series["pays_up_to"].is_u64(), "{series:#}");
    let (summary, series) = with_cores([2, 1]);
    assert!(summary.contains("had 2 and 1 cores per rank") && !summary.contains("limited by"), "{summary}");
    assert!(!summary.contains("pays") && !summary.contains("paying"), "{summary}");
    assert!(series["pays_up_to"].is_null() && series["points"][1]["limit"].is_null(), "{series:#}");
}
