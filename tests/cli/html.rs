//! The HTML report, in a real browser.

use std::{env, fs};

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::*;

const PLANTED: &str = "</script><a id=planted href=\"#planted\">$x$</a>";

/// What `inspect.js` finds in a page. `CHROMIUM` names the browser.
fn browse(page: &str) -> Value {
    let page = page.replacen("<body>", &format!("<body><script>{}</script>", include_str!("inspect.js")), 1);
    let quiet = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update \
                 --disable-sync --disable-quic --user-data-dir=profile --window-size=1400,1000 --virtual-time-budget=60000";
    // SAFETY: geteuid has no preconditions.
    let as_root = unsafe { libc::geteuid() } == 0;
    let browser =
        Launch::of([env::var("CHROMIUM").unwrap_or("chromium".into())]).args(quiet.split_whitespace());
    let ran = browser
        .args(as_root.then_some("--no-sandbox"))
        .args(["--dump-dom", "page.html"])
        .file("page.html", &page)
        .exits(0);
    let body = ran
        .stdout
        .split_once("<body>")
        .and_then(|(_, rest)| rest.split_once("</body>"))
        .map(|(body, _)| body);
    let seen: Value =
        serde_json::from_str(body.unwrap_or_default().trim()).expect("the charts were all drawn");
    assert_eq!(seen["errors"], json!([]));
    for chart in list(&seen["charts"]) {
        let axes = list(&chart["axes"]);
        assert!(!axes.is_empty() && axes.iter().all(|title| text(title).contains([')', ':'])), "{chart}");
        assert!(text(&chart["hover"]).contains(|letter: char| letter.is_ascii_digit()), "{chart}");
    }
    seen
}

fn page_of(reports: &[Value]) -> String {
    with_files("report --format html", reports).exits(0).stdout
}

#[test]
#[ignore = "needs Chromium"]
fn every_section_is_drawn_and_a_hosts_name_stays_text() {
    let commands =
        ["", "p2p --pairs all --bytes 1K:4K", "tp --kernel naive,best", "burn", "roofline --plots plots"];
    let reports =
        commands.map(|command| quick_cpu(command).env("TPBENCH_HOST", PLANTED).on_ranks(4).passes());
    let seen = browse(&page_of(&reports));
    assert_eq!((list(&seen["sections"]).len(), &seen["planted"]), (11, &json!(0)), "{}", seen["sections"]);
    let placement = list(&seen["charts"]).iter().find(|chart| chart["section"] == "Placement").unwrap();
    assert!(text(&placement["hover"]).contains(PLANTED), "{placement}");
    assert!(list(&placement["words"]).iter().any(|word| text(word).contains(PLANTED)), "{placement}");
}

#[test]
#[ignore = "needs Chromium"]
fn a_real_gpu_report_has_its_ladder_and_a_derived_roofline() {
    let seen = browse(&page_of(&[real_report()]));
    assert!(text(&seen["verdict"]).starts_with("PASSED: 25 passed"));
    assert!(text(&seen["charts"][0]["hover"]).contains("57.8 TFLOP/s"), "{}", seen["charts"][0]);
    assert!(list(&seen["sections"]).contains(&json!("Roofline")));
}

#[test]
#[ignore = "needs Chromium"]
fn ten_thousand_ranks_fit_20_mb_and_the_slow_one_is_named_once() {
    let script = include_str!("../../scripts/synthetic-fleet.py");
    let grow = "python3 grow.py real.json 2688 > fleet.json && exec $0 report fleet.json --format html --output page.html";
    let ran = Launch::of(["sh", "-c", grow])
        .args([binary()])
        .file("grow.py", script)
        .file("real.json", REAL)
        .exits(0);
    let page = fs::read_to_string(ran.folder().join("page.html")).unwrap();
    assert!(page.len() < 20_000_000, "{}", page.len());
    let seen = browse(&page);
    let warnings =
        list(&seen["findings"]).iter().map(text).filter(|line| line.starts_with("warning")).collect_vec();
    assert!(matches!(warnings[..], [only] if only.contains("slow_rank rank 42 (nid000010)")), "{warnings:?}");
    assert!(list(&seen["charts"]).iter().any(|chart| text(&chart["hover"]).contains("of the median")));
}

#[test]
fn a_run_does_not_put_json_in_a_file_named_html() {
    quick_cpu("stream --format html --output page.html").exits(2).says_once(&["> page.html"]);
}
