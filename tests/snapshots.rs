//! Every output format of the reports that releases have saved. `INSTA_UPDATE=always cargo test --test snapshots` rewrites
//! `tests/snapshots/`, and `git diff` then shows what a change does to each output.

mod simulator;

use std::{fs, process::Command};

use simulator::*;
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

/// Three nights of a job per host on four hosts with an H200. On the last night, n2's GEMMs take 1.5 times as long.
fn nights() -> TempDir {
    let slow = Planted { since: 3, ..Planted::new(Fault::Slow(Resource::Compute), Reach::Part, 2, 1.5) };
    let cluster = Cluster::new(H200, 4, 1).with(slow);
    let folder = TempDir::new().unwrap();
    for night in 1..=3 {
        fs::create_dir(folder.path().join(night.to_string())).unwrap();
        for host in 0..4 {
            let run = cluster.run(host..host + 1, &suite(&H200, 1), night);
            fs::write(folder.path().join(format!("{night}/n{host}.json")), run.json.to_string()).unwrap();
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
