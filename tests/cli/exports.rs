//! A real GPU report in the formats that other programs read.

use std::collections::HashMap;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::*;

fn export(format: &str, report: &Value) -> Launch {
    tpbench(&format!("report r.json --format {format}")).file("r.json", &report.to_string())
}

fn csv_rows(printed: &str) -> Vec<HashMap<String, String>> {
    csv::Reader::from_reader(printed.as_bytes()).deserialize().try_collect().unwrap()
}

#[test]
fn csv_has_a_row_a_case_with_exact_figures_and_no_formula() {
    let mut report = real_report();
    report["results"][1]["case"] = json!("=SUM(1,\"2\")\n");
    let printed = export("csv", &report).exits(0).stdout;
    let rows = csv_rows(&printed);
    assert_eq!(rows.len(), list(&report["results"]).len());
    assert_eq!(rows[1]["case"], "'=SUM(1,\"2\")\n");
    for (row, result) in rows.iter().zip(list(&report["results"])) {
        assert_eq!(row["status"], text(&result["status"]));
        assert_eq!(row["seconds.median"].parse().ok(), result["seconds"]["median"].as_f64());
        assert_eq!(
            row["metrics.flops_per_second"].parse().ok(),
            result["metrics"]["flops_per_second"].as_f64()
        );
    }
}

#[test]
fn csv_has_clocks_after_the_released_columns() {
    let report = real_report();
    let printed = export("csv", &report).exits(0).stdout;
    for (row, result) in csv_rows(&printed).iter().zip(list(&report["results"])) {
        assert_eq!(row["telemetry.clock_hertz"].parse().ok(), result["telemetry"]["clock_hertz"].as_f64());
    }
    let groups = printed.lines().next().unwrap().split(',').filter_map(|key| Some(key.split_once('.')?.0));
    assert_eq!(groups.dedup().collect_vec(), ["metrics", "params", "seconds", "pop", "scaling", "telemetry"]);
}

#[test]
fn csv_and_tables_have_the_scaling_and_pop_of_the_json() {
    let report = quick_cpu("scale --mode strong").on_ranks(2).passes();
    let point = &report["scaling"][0]["points"][1];
    let rows = csv_rows(&export("csv", &report).exits(0).stdout);
    let row = rows.iter().find(|row| row["case"] == text(&point["case"])).unwrap();
    assert_close(&point["speedup"], row["scaling.speedup"].parse().unwrap());
    assert_close(&point["pop"]["host"]["global"], row["pop.host.global"].parse().unwrap());

    let tables = export("tables", &report).exits(0).stdout;
    let parallel = format!("{:.0}%", 100.0 * number(&point["pop"]["host"]["parallel"]));
    let wanted = |line: &str| line.split_whitespace().take(2).eq([text(&point["case"]), &parallel]);
    assert!(tables.lines().any(wanted), "{tables}");
}

#[test]
fn tables_have_every_finding_and_the_occupancy_where_the_summary_has_the_first_few() {
    let mut report = real_report();
    let note = |number| json!({"code": "rounded_profile", "severity": "warning", "ranks": [], "message": format!("note {number}")});
    report["run"]["notes"] = (0..20).map(note).collect();
    report["results"][0]["resolved"]["occupancy"] = json!(0.44);
    let summary = export("text", &report).exits(0).stdout;
    assert!(!summary.contains("note 19") && summary.contains("and 12 more, in --format tables"), "{summary}");
    let tables = export("tables", &report).exits(0).stdout;
    assert!((0..20).all(|number| tables.contains(&format!("note {number}\n"))), "{tables}");
    assert!(tables.contains("occupancy") && tables.contains(" 44% "), "{tables}");
}

#[test]
fn an_all_reduce_of_eight_bytes_is_quoted_as_a_time() {
    let report = quick_cpu("collective --op all-reduce --bytes 8,1M").on_ranks(2).passes();
    let tables = export("tables", &report).exits(0).stdout;
    let row = |size: &str| tables.lines().find(|line| line.contains(size)).unwrap();
    assert!(!row(" 8 B ").contains("B/s") && row(" 1 MiB ").contains("B/s"), "{tables}");
}

#[test]
fn markdown_has_headings_and_tables_in_which_names_stay_text() {
    let mut report = real_report();
    report["ranks"][0]["host"] = json!("*n*|`<b>`[x](y)\n# z");
    let printed = export("markdown", &report).exits(0).stdout;
    assert!(printed.starts_with(r"# PASSED: No fault found on \*n\*\|\`\<b\>\`\[x\](y) \# z"), "{printed}");
    let table = printed.split("\n\n").skip_while(|paragraph| *paragraph != "## GEMM").nth(1).unwrap();
    assert!(table.lines().map(|row| row.matches('|').count()).all_equal(), "{table}");
    assert!(table.contains("\n| --- | --- |") && table.contains("| 57.8 TFLOP/s |"), "{table}");
}

/// Only the run says that it is a drill, as where the fault hit none of the cases that have a result.
#[test]
fn a_drill_is_marked_in_every_format() {
    let mut drill = export("json", &real_report()).exits(0).json();
    drill["run"]["drill"] = json!("hang:0");
    for (format, mark) in [
        ("text", " [drill]\n"),
        ("tables", " [drill]\n"),
        ("markdown", " \\[drill\\]\n"),
        ("html", "<span class=\"tag\">drill</span>"),
        ("csv", ",drill,"),
        ("devices", ",drill\n"),
        ("prometheus", "\ntpbench_run_drill 1\n"),
        ("bencher", " [drill]\": {"),
        ("perfetto", " [passed, drill], rank 0"),
    ] {
        assert!(export(format, &drill).exits(0).stdout.contains(mark), "{format}");
        assert!(!export(format, &real_report()).exits(0).stdout.contains(mark), "{format}");
    }
    export("expected", &drill).exits(2).says_once(&["this report is a drill"]);
    let hostlist = export("hostlist", &drill).exits(0);
    assert_eq!(hostlist.stdout, "");
    hostlist.says_once(&["this is a drill (--inject hang:0)"]);
}

#[test]
fn a_host_has_slurms_name_in_every_output() {
    let mut report = real_report();
    report["ranks"][0]["host"] = json!("long-name");
    report["ranks"][0]["slurm_node"] = json!("nid7");
    report["results"][0]["status"] = json!("failed");
    report["results"][0]["check"]["failed_ranks"] = json!([0]);
    for format in ["text", "tables", "markdown", "html", "hostlist", "devices", "prometheus"] {
        let printed = export(format, &report).exits(1).stdout;
        assert!(printed.contains("nid7") && !printed.contains("long-name"), "{printed}");
    }
}

#[test]
fn the_hostlist_is_folded_and_is_an_empty_file_without_bad_hosts() {
    assert_eq!(export("hostlist", &real_report()).exits(0).stdout, "");
    let absent = export("hostlist --expect-hosts vm,n08,n09,n10,n12", &real_report()).exits(0);
    assert_eq!(absent.stdout, "n[08-10,12]\n");
}

#[test]
fn bencher_has_nanoseconds_keeps_labels_and_leaves_out_wrong_results() {
    let mut report = real_report();
    report["results"][0]["labels"] = json!(["drill"]);
    report["results"][1]["status"] = json!("failed");
    let printed = export("bencher", &report).exits(1).json();
    let results = list(&report["results"]);
    let first = &printed[format!("{} [drill]", text(&results[0]["case"]))];
    assert_eq!(number(&first["latency"]["value"]), 1e9 * number(&results[0]["seconds"]["median"]));
    assert_eq!(first["flops-per-second"]["value"], results[0]["metrics"]["flops_per_second"]);
    let passed = results.iter().filter(|result| result["status"] == "passed").count();
    assert_eq!(printed.as_object().unwrap().len(), passed);
}

#[test]
fn perfetto_has_every_interval_in_microseconds_or_says_there_are_none() {
    let mut report = real_report();
    let printed = export("perfetto", &report).exits(0).json();
    let slices = list(&printed["traceEvents"]).iter().filter(|event| event["ph"] == "X");
    let lines = list(&report["results"]).iter().filter_map(|result| result["timeline"].as_array()).flatten();
    let saved =
        lines.flat_map(|line| [&line["overlapped"], &line["serial"]]).filter_map(Value::as_array).flatten();
    for (slice, interval) in slices.zip_eq(saved) {
        assert_eq!(slice["name"], interval["name"]);
        assert!((number(&slice["ts"]) + number(&slice["dur"]) - 1e6 * number(&interval["end"])).abs() < 1e-6);
    }
    report["results"].as_array_mut().unwrap().truncate(1);
    export("perfetto", &report).exits(2).says_once(&["no timeline"]);
    tpbench("gemm --format perfetto").exits(2).says_once(&["`tpbench tp`"]);
}
