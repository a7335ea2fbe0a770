//! The state of GPUs and NICs, `health`, `memtest`, and the checks of `burn`.

mod blame;
mod burn;
mod command;
mod gpu;
mod gpu_state;
mod launches;
mod memtest;
mod nics;
pub mod stopped;

use serde_json::Value;

use crate::support::*;

/// The findings about hardware, each as `severity code ranks`. Those about the launch and about work left out vary.
fn findings(report: &Value) -> Vec<String> {
    let others = ["not_measured", "shared_cores", "more_ranks_than_cores", "far_cores", "binding_refused"];
    let about_hardware =
        list(&report["findings"]).iter().filter(|finding| !others.contains(&text(&finding["code"])));
    let describe = |finding: &Value| {
        format!("{} {} {:?}", text(&finding["severity"]), text(&finding["code"]), counts(&finding["ranks"]))
    };
    about_hardware.map(describe).collect()
}

/// The only line that `health` has printed.
#[track_caller]
fn line(ran: &Ran) -> &str {
    assert!(ran.stdout.lines().count() == 1 && ran.stdout.starts_with("tpbench: "), "{ran}");
    ran.stdout.trim_end()
}

/// The report that `--output r.json` has saved.
fn saved(ran: &Ran) -> Value {
    read_json(&ran.folder().join("r.json"))
}
