//! A trace's report in each format, beside the machine's, and beside another trace's.

use serde_json::{Value, json};

use super::{assert_within, finding, model::*};
use crate::support::*;

#[test]
fn a_saved_report_fits_the_schema_and_prints_as_the_trace_did() {
    let job =
        Job { slow: vec![(1, 1.5)], gemm_name: "<b>|\u{1b}[31m*gemm*", range: "=step ", ..Job::default() };
    let report = job.report();
    let mut schemas = boon::Schemas::new();
    let mut compiler = boon::Compiler::new();
    compiler.add_resource("schema.json", tpbench("schema").exits(0).json()).unwrap();
    let schema = compiler.compile("schema.json", &mut schemas).unwrap();
    schemas.validate(&report, schema).unwrap();
    for format in
        ["text", "tables", "csv", "markdown", "html", "prometheus", "hostlist", "devices", "bencher"]
    {
        let saved =
            with_files(&format!("report --format {format}"), std::slice::from_ref(&report)).exits(0).stdout;
        let has_markup = ["markdown", "html"].contains(&format) && saved.contains("<b>|");
        assert!(!has_markup && !saved.contains('\u{1b}'), "{saved}");
        if ["text", "tables", "csv"].contains(&format) {
            assert_eq!(job.launch(&format!("trace . --format {format}")).exits(0).stdout, saved);
        }
    }
    let csv = job.launch("trace . --format csv").exits(0).stdout;
    let row = format!("'=step 0,1,{},", report["trace"]["steps"][0]["ranks"][1]["compute_seconds"]);
    assert!(csv.lines().count() == 1 + 4 * job.steps && csv.contains(&row), "{csv}");
    job.launch("trace . --strict").exits(1);
    Job::default().launch("trace . --strict").exits(0);

    let mut changed = report;
    changed["trace"]["steps"] = json!([]);
    with_files("report", &[changed]).exits(2).says_once(&["its trace has no step"]);
}

/// The real H200's suite, with an all-reduce on four ranks of the model's size.
fn machine() -> Value {
    let mut report: Value = serde_json::from_str(include_str!("../../../results/h200-suite.json")).unwrap();
    let mut result = report["results"][0].clone();
    result["case"] = json!("collective/cuda/all-reduce/nccl/bf16/100000000/ranks4");
    result["benchmark"] = json!("collective");
    result["params"] = json!({"op": "all-reduce", "comm": "nccl", "dtype": "bf16", "bytes": 2 * GRADIENTS});
    result["rank_count"] = json!(4);
    result["metrics"] = json!({"bus_bytes_per_second": 200e9});
    report["results"].as_array_mut().unwrap().push(result);
    report
}

#[test]
fn gemms_and_collectives_stand_beside_the_machines() {
    let against = |job: Job, machine: &Value| {
        job.launch("trace . --against suite --format json").file("suite", &machine.to_string())
    };
    let report = against(Job::default(), &machine()).exits(0).json();
    let gemm = &report["trace"]["gemms"][0];
    assert_within(&gemm["flops_per_second"], 2.0 * 8192_f64.powi(3) / (GEMM * 1e-6), 0.01);
    assert!(
        text(&gemm["machine"]["case"]).contains("bf16")
            && text(&gemm["machine"]["case"]).contains("8192x8192x8192")
    );
    assert_eq!(report["trace"]["collectives"][0]["machine"]["rate"], 200e9);
    assert_eq!(list(&report["findings"]).len(), 1, "{}", report["findings"]);

    let slow_links = against(Job { transfer: 10_000.0, ..Job::default() }, &machine()).exits(0).json();
    assert_within(&finding(&slow_links, "below_machine")["figures"]["rate"], 15e9, 1e-3);
    let slow_gemms =
        against(Job { slow: (0..4).map(|rank| (rank, 2.0)).collect(), ..Job::default() }, &machine());
    assert_eq!(
        finding(&slow_gemms.exits(0).json(), "below_machine")["figures"]["gemm"],
        "bf16 8192x8192x8192"
    );

    let mut other = machine();
    other["ranks"][0]["device"]["name"] = json!("NVIDIA A100");
    finding(&against(Job::default(), &other).exits(0).json(), "unlike_hardware");
    against(Job::default(), &report).exits(2).says_once(&["no GEMM or collective"]);
}

#[test]
fn two_traces_are_compared_step_against_step() {
    let old = Job::default().report();
    let new = Job { packed: true, steps: 8, ..Job::default() }.report();
    let comparison = with_files("compare --format json", &[old.clone(), new.clone()]).exits(1).json();
    let added = 0.75 * LAYERS as f64 * ATTENTION;
    assert_within(&comparison["computation_scalability"], COMPUTE / (COMPUTE + added), 0.01);
    assert_eq!(comparison["new"]["pop"], new["trace"]["pop"]);
    assert!(
        matches!(list(&comparison["kernels"]), [only] if only["name"] == "flash_fwd_kernel"),
        "{comparison}"
    );
    let better = with_files("compare", &[new, old.clone()]).exits(0).stdout;
    assert!(
        better.starts_with("NO REGRESSION") && better.contains("computation scalability 120%"),
        "{better}"
    );
    with_files("compare", &[old, real_report()]).exits(2).says_once(&["is a trace"]);
}
