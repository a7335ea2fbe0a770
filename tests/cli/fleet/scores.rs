//! The targets for misses and false alarms, on seeded fleets and on other machines' files.

use std::{env, path::PathBuf};

use crate::support::*;

fn score(arguments: &str) -> Launch {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/score-fleets.py");
    Launch::of(["python3", script]).args([binary()]).args(arguments.split(' '))
}

#[test]
fn seeded_fleets_meet_the_targets_for_misses_and_false_alarms() {
    score("--fleets 200 --ranks 4 8 64 2048").exits(0);
}

fn test_data(folder: &str) -> Option<PathBuf> {
    let path = env::var_os("TPBENCH_TEST_DATA")
        .map(|data| PathBuf::from(data).join(folder))
        .filter(|path| path.is_dir());
    if path.is_none() {
        say_skipped(&format!("TPBENCH_TEST_DATA has no {folder}"));
    }
    path
}

#[test]
fn replays_of_real_fleets_find_their_known_faults_and_no_others() {
    let Some(folder) = test_data("machines") else { return };
    score("--machines").args([folder]).exits(0);
}

#[test]
fn saved_faults_list_the_right_hosts() {
    let Some(folder) = test_data("faults/fleet") else { return };
    for (input, listed, status) in [
        ("acceptance-hung-node", "n2", 4),
        ("acceptance-skipped-node", "n2", 1),
        ("timed-out-h1.json", "h[0-2]", 4),
        ("one-host-short-of-memory.json", "n2", 1),
        ("drop-blames-all.json", "h2", 1),
        ("slow-link-3-hosts.json", "h1", 1),
        ("one-job-per-gpu", "node1", 1),
        ("majority-slow", "node[1-3]", 1),
        ("one-direction-slow", "node2", 1),
        ("healthy-both-ranks-accused.json", "", 0),
        ("healthy-cpu-triad-8pct.json", "", 0),
        ("healthy-h20", "", 0),
    ] {
        let ran = tpbench("report --strict --format hostlist").args([folder.join(input)]).exits(status);
        assert_eq!(ran.stdout.trim(), listed, "{input}");
    }
}
