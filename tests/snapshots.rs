//! Every output format of the reports that releases have saved. `INSTA_UPDATE=always cargo test --test snapshots` rewrites
//! `tests/snapshots/`, and `git diff` then shows what a change does to each output.

use std::{fs, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

const FORMATS: [&str; 10] =
    ["text", "tables", "markdown", "html", "hostlist", "csv", "devices", "expected", "bencher", "prometheus"];

/// What tpbench prints when it runs in the folder of fixtures, then its exit status.
fn output(arguments: &str) -> String {
    let ran = Command::new(env!("CARGO_BIN_EXE_tpbench"))
        .args(arguments.split_whitespace())
        .current_dir("tests/fixtures/f77087b")
        .env_remove("TPBENCH_EXPECTED")
        .output()
        .unwrap();
    let [stdout, stderr] = [ran.stdout, ran.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let stdout = if arguments.ends_with("html") { outline(&stdout) } else { stdout };
    format!("{stdout}{stderr}{}\n", ran.status)
}

/// A page's words, with a line for each block. Styles, scripts and the geometry of charts are left out.
fn outline(page: &str) -> String {
    let mut outline = String::new();
    let (words, _script) = page.rsplit_once("<script>").unwrap_or_default();
    for piece in words.split('<').skip(1) {
        let (tag, text) = piece.split_once('>').unwrap();
        match tag.split_whitespace().next().unwrap() {
            "style" | "script" => continue,
            name @ ("title" | "h1" | "h2" | "h3" | "p" | "li" | "tr" | "dt" | "summary" | "svg" | "pre") => {
                outline += &format!("\n{name}:");
            }
            _ => {}
        }
        if !text.trim().is_empty() {
            outline += &format!(" {} |", text.trim());
        }
    }
    outline + "\n"
}

fn assert_formats(name: &str, command: &str, formats: &[&str]) {
    let section = |format| format!("==== {format}\n{}", output(&format!("{command} --format {format}")));
    let all: String = formats.iter().map(section).collect();
    insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, all);
    });
}

#[test]
fn a_run() {
    assert_formats("run", "report run.json", &FORMATS);
    assert_formats("timeline", "report run.json", &["perfetto"]);
    assert_formats("run-on-a-gpu", "report ../report-v1.json", &FORMATS);
}

#[test]
fn a_drill() {
    assert_formats("drill", "report drill.json", &FORMATS);
}

#[test]
fn a_prediction() {
    assert_formats("prediction", "report prediction.json", &FORMATS);
}

#[test]
fn a_plan() {
    assert_formats("plan", "report plan.json", &FORMATS);
}

#[test]
fn a_profile() {
    assert_formats("profile", "report profile.json", &FORMATS);
}

#[test]
fn a_placement() {
    assert_formats("placement", "report placement.json", &FORMATS);
}

/// Three nights of a job per host on four hosts, copied from the real H200. On the last night, n2 takes 1.5 times as long.
fn nights() -> TempDir {
    let folder = TempDir::new().unwrap();
    for night in 1..=3 {
        fs::create_dir(folder.path().join(night.to_string())).unwrap();
        for host in 0..4 {
            let mut report: Value = serde_json::from_str(include_str!("fixtures/report-v1.json")).unwrap();
            report["run"]["id"] = json!(format!("night-{night}-host-{host}"));
            report["run"]["started"] = json!(format!("2026-01-0{night}T02:00:0{host}Z"));
            report["ranks"][0]["host"] = json!(format!("n{host}"));
            report["ranks"][0]["device"]["uuid"] = json!(format!("GPU-{host}"));
            for result in report["results"].as_array_mut().unwrap() {
                for time in ["/per_rank/seconds/0", "/seconds/min", "/seconds/median", "/seconds/p95"] {
                    if let Some(time) = result.pointer_mut(time).filter(|_| (night, host) == (3, 2)) {
                        *time = json!(1.5 * time.as_f64().unwrap());
                    }
                }
            }
            fs::write(folder.path().join(format!("{night}/n{host}.json")), report.to_string()).unwrap();
        }
    }
    folder
}

#[test]
fn a_fleet_its_comparison_and_its_history() {
    let nights = nights();
    let nights = nights.path().display();
    assert_formats("fleet", &format!("report {nights}/3"), &FORMATS);
    let formats = ["text", "json", "html"];
    assert_formats("comparison", &format!("compare {nights}/1 {nights}/3"), &formats);
    assert_formats("history", &format!("compare {nights}"), &formats);
}
