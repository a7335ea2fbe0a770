//! `predict` and `plan` against other people's measurements of real machines.

use std::{
    env, fs,
    io::{self, Write},
    path::Path,
};

use itertools::Itertools;

use crate::support::*;

/// The models whose steps are scored, in the script's order.
const MODELS: [&str; 5] = ["GPT 3.6B", "GPT 39B", "16 small GPTs", "GPT-Neo", "OPT 350M"];

/// The targets that `plan` is known to miss, each with a figure that it must not exceed. It must meet all others.
const KNOWN_MISSES: [(&str, &str, f64); 7] = [
    ("GPT 39B", "error", 10.3),
    ("16 small GPTs", "pick", 1.42),
    ("16 small GPTs", "error", 10.9),
    ("GPT-Neo", "factor", 1.48),
    ("GPT-Neo", "error", 19.6),
    ("OPT 350M", "factor", 1.93),
    ("OPT 350M", "error", 16.6),
];

/// The worst figure for a target, from a cell such as `1.06, worst 1.42 / 1.12 to 1.33 / 10.9%`.
fn worst(cell: &str, target: &str) -> f64 {
    let place = ["pick", "factor", "error"].iter().position(|&name| name == target).unwrap();
    let figures = cell.split(" / ").nth(place).unwrap();
    figures.rsplit(' ').next().unwrap().trim_end_matches('%').parse().unwrap()
}

/// The script itself fails if the collectives miss a target.
#[test]
fn published_measurements_are_predicted_within_the_targets_but_for_known_misses() {
    let Some(data) = env::var_os("TPBENCH_TEST_DATA") else {
        return say_skipped("TPBENCH_TEST_DATA is not set");
    };
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let script = project.join("scripts/score-predictions.py");
    let data = Path::new(&data).join("machines").canonicalize().expect("TPBENCH_TEST_DATA holds machines/");
    let ran = Launch::of(["python3".into(), script, data, "--binary".into(), binary()]).exits(0);
    let (rest, recipes) = ran.stdout.rsplit_once("\n\n").unwrap();
    let (collectives, steps) = rest.rsplit_once("\n\n").unwrap();
    let verdicts = recipes.lines().skip(2).map(|row| row.rsplit('|').nth(1).unwrap().trim()).collect_vec();
    assert_eq!(verdicts, [["met"; 9].as_slice(), &["none"; 2]].concat(), "{ran}");
    for (row, model) in steps.lines().skip(2).zip_eq(MODELS) {
        let [_, title, _, figures, missed, ..] = row.split('|').map(str::trim).collect_vec()[..] else {
            panic!("{ran}")
        };
        assert!(title.starts_with(model), "{ran}");
        let known = KNOWN_MISSES.iter().filter(|known| known.0 == model).collect_vec();
        let missed = missed.split(", ").filter(|&target| target != "none").collect_vec();
        assert_eq!(missed, known.iter().map(|known| known.1).collect_vec(), "{model}: {ran}");
        for &(_, target, most) in known {
            let figure = worst(figures, target);
            assert!(
                figure <= most && (target != "factor" || figure > 1.0),
                "{model}'s {target} is worse: {ran}"
            );
            let note = format!("MISSED TARGET: plan's {target} for {model} is {figure}\n");
            io::stderr().write_all(note.as_bytes()).unwrap();
        }
    }
    let page = fs::read_to_string(project.join("docs/figures.md")).unwrap();
    for table in [collectives, steps, recipes] {
        assert!(page.contains(table), "docs/figures.md is out of date: {ran}");
    }
}
