//! `predict` and `plan` against other people's measurements of real machines.

use std::{env, fs, path::Path};

use itertools::Itertools;

use crate::support::*;

/// The script fails if the collectives miss a target. The pages must show what it prints, so no score changes unseen.
#[test]
fn published_measurements_are_predicted_as_the_docs_say() {
    let Some(data) = env::var_os("TPBENCH_TEST_DATA") else {
        return say_skipped("TPBENCH_TEST_DATA is not set");
    };
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let script = project.join("scripts/score-predictions.py");
    let data = Path::new(&data).join("machines").canonicalize().expect("TPBENCH_TEST_DATA holds machines/");
    let ran = Launch::of(["python3".into(), script, data, "--binary".into(), binary()]).exits(0);
    let (collectives, steps) = ran.stdout.rsplit_once("\n\n").unwrap();
    for (page, table) in [("docs/predict.md", collectives), ("docs/plan.md", steps)] {
        assert!(fs::read_to_string(project.join(page)).unwrap().contains(table), "{page}: {ran}");
    }
    let large = steps.lines().filter(|row| row.starts_with("| GPT "));
    let missed = large.map(|row| row.split('|').nth(4).unwrap().trim()).collect_vec();
    assert!(matches!(missed[..], ["none", "none" | "error"]), "{ran}");
}
