//! `report`, `compare` and `schema` on saved reports.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::{
    simulator::{Run, solitary_cases},
    support::*,
};

/// A node with one GPU, on which everything takes `slower` times as long as it should.
fn of_node(node: usize, slower: f64) -> Value {
    solitary_cases().into_iter().fold(Run::on([node], 1), |run, case| run.case(case, |_| slower)).json
}

#[test]
fn a_report_reads_the_same_after_an_editor_has_saved_it() {
    let read = |text: &str| tpbench("report r.json --format json").file("r.json", text).exits(0).json();
    let mut changed = real_report();
    let mut opened = read(REAL);
    // Loading adds these to a report of the first release.
    for result in opened["results"].as_array_mut().unwrap() {
        result["per_rank"].as_object_mut().unwrap().retain(|key, _| key != "min" && key != "p95");
    }
    for key in ["run", "ranks", "results"] {
        assert_eq!(opened[key], changed[key]);
    }
    changed["results"][0]["note"] = json!("added by hand");
    assert_eq!(read(&format!("\u{feff}{changed:#}").replace('\n', "\r\n")), read(REAL));
}

#[test]
fn a_file_that_cannot_be_read_names_the_cause() {
    for (text, cause) in [
        (REAL[..REAL.len() / 2].to_owned(), "cut short"),
        ("{\"benchmarks\": []}".to_owned(), "not one that tpbench wrote"),
        (REAL.replacen("\"schema\": 1", "\"schema\": 99", 1), "format 99"),
        (REAL.replacen("\"members\": \"0\"", "\"members\": \"5\"", 1), "names a rank"),
    ] {
        tpbench("report r.json").file("r.json", &text).exits(2).says_once(&["r.json", cause]);
    }
    let huge = Launch::of(["sh", "-c", "truncate -s 2G r.json && exec $0 report r.json"]).args([binary()]);
    huge.exits(2).says_once(&["the limit is 1 GiB"]);
    tpbench("report r.json --output ./r.json").file("r.json", REAL).exits(2).says_once(&["would overwrite"]);
}

#[test]
fn a_job_a_node_becomes_a_fleet_with_its_slow_node_named() {
    let nodes = [1.0, 1.02, 1.3, 0.99]
        .into_iter()
        .enumerate()
        .map(|(node, slower)| of_node(node, slower))
        .collect_vec();
    assert_eq!(with_files("report --format hostlist --strict", &nodes).exits(1).stdout, "n2\n");
    let fleet = with_files("report --format json", &nodes).exits(0).json();
    assert_eq!(list(&fleet["results"]).len(), list(&nodes[0]["results"]).len());
    assert!(
        fleet["results"][0]["members"] == "0-3" && fleet["results"][0]["worst"]["members"] == "2",
        "{:#}",
        fleet["results"][0]
    );
    assert_eq!(fleet["results"][0]["seconds"], nodes[0]["results"][0]["seconds"]);
}

#[test]
fn a_sweep_becomes_one_series_and_a_wrong_result_stays_wrong() {
    let run = |ranks: usize, flags: &str| {
        quick_cpu(&format!("scale --mode strong --ranks {ranks} {flags}")).on_ranks(ranks).run().report()
    };
    let merged = with_files("report --format json", &[run(2, ""), run(1, "")]).exits(0).json();
    let [series] = list(&merged["scaling"]) else { panic!("{merged:#}") };
    assert_eq!(list(&series["points"]).iter().map(|point| count(&point["rank_count"])).collect_vec(), [1, 2]);
    assert_eq!(list(&merged["ranks"]).len(), 2);
    let mut wrong = run(1, "--inject nan:0");
    wrong["run"].as_object_mut().unwrap().remove("drill");
    assert!(with_files("report", &[wrong, run(1, "")]).exits(1).stdout.starts_with("FAILED"));
}

#[test]
fn unlike_reports_are_not_merged() {
    let mut other = of_node(1, 1.0);
    other["ranks"][0]["device"]["kind"] = json!("cpu");
    with_files("report", &[of_node(0, 1.0), other]).exits(2).says_once(&["1.json on cpu"]);
}

#[test]
fn only_runs_are_judged_together() {
    for kind in ["drill", "prediction", "plan", "profile", "placement"] {
        let other = std::fs::read_to_string(format!("tests/fixtures/f77087b/{kind}.json")).unwrap();
        let in_folder = |arguments: &str| {
            let with_other = tpbench(arguments).file("other.json", &other);
            let nodes = [1.0, 1.0, 1.5].into_iter().enumerate();
            nodes.fold(with_other, |launch, (node, slower)| {
                launch.file(&format!("n{node}.json"), &of_node(node, slower).to_string())
            })
        };
        let ran = in_folder("report . --strict --format hostlist").exits(1);
        assert_eq!(ran.stdout, "n2\n");
        ran.says_once(&["other.json", kind, "passed over"]);
        for command in
            ["report n0.json other.json", "compare n0.json other.json", "compare n0.json n1.json other.json"]
        {
            in_folder(command).exits(2).says_once(&["other.json", kind]);
        }
    }
}

#[test]
fn compare_allows_for_tolerance_and_spread_and_lists_what_changed() {
    assert!(
        with_files("compare", &[of_node(0, 1.0), of_node(0, 1.05)])
            .exits(0)
            .stdout
            .starts_with("NO REGRESSION")
    );
    assert!(with_files("compare", &[of_node(0, 1.5), of_node(0, 1.0)]).exits(0).stdout.contains("faster"));
    let mut new = of_node(0, 1.3);
    new["results"][0]["seconds"]["p95"] = json!(3.0 * number(&new["results"][0]["seconds"]["median"]));
    (new["run"]["libraries"]["nccl"], new["ranks"][0]["cpus"]) = (json!("9.9"), json!("3"));
    let found = with_files("compare --format json", &[of_node(0, 1.0), new.clone()]).exits(1).json();
    let change = |index: usize| {
        &list(&found["cases"]).iter().find(|case| case["case"] == new["results"][index]["case"]).unwrap()["change"]
    };
    assert_eq!([change(0), change(1)], ["same", "slower"]);
    assert_eq!(
        list(&found["differences"]).iter().map(|difference| text(&difference["what"])).collect_vec(),
        ["n0, local rank 0", "nccl"]
    );
}

#[test]
fn compare_counts_a_lost_case_and_refuses_runs_with_nothing_in_common() {
    let mut new = of_node(0, 1.0);
    new["results"].as_array_mut().unwrap().clear();
    with_files("compare", &[of_node(0, 1.0), new.clone()])
        .exits(2)
        .says_once(&["no measured case in common"]);
    new["run"]["complete"] = json!(false);
    assert!(with_files("compare", &[of_node(0, 1.0), new]).exits(1).stdout.contains("lost"));
}

#[test]
fn real_reports_fit_the_schema_and_damaged_ones_do_not() {
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.enable_format_assertions();
    compiler.add_resource("urn:report", tpbench("schema").exits(0).json()).unwrap();
    let schema = compiler.compile("urn:report", &mut schemas).unwrap();
    let published = glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/results/h200-*.json")).unwrap();
    let published =
        published.map(|path| serde_json::from_slice(&std::fs::read(path.unwrap()).unwrap()).unwrap());
    for report in published.chain([of_node(0, 1.0), quick_cpu("").on_ranks(2).run().report()]) {
        schemas.validate(&report, schema).unwrap_or_else(|error| panic!("{error:#}"));
    }
    for key in ["/run/started", "/results/0/status", "/results/0/seconds/median", "/ranks"] {
        let mut damaged = of_node(0, 1.0);
        *damaged.pointer_mut(key).unwrap() = json!("soon");
        assert!(schemas.validate(&damaged, schema).is_err(), "{key}");
    }
}
