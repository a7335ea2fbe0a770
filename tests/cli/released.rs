//! What a release has offered stays: its flags, its case names, its JSON Schema and its reports.
//!
//! `tests/fixtures/released/` and `f77087b/` were written by released binaries. A release adds to them.

use serde_json::Value;

use crate::support::*;

const FLAGS: &str = include_str!("../fixtures/released/flags.txt");
const CASES: &str = include_str!("../fixtures/released/cases.txt");
const SCHEMAS: [&str; 2] = [
    include_str!("../fixtures/released/schema.json"),
    include_str!("../fixtures/released/schema-f77087b.json"),
];
const REPORTS: [&str; 12] = [
    REAL,
    include_str!("../fixtures/released/babelstream.json"),
    include_str!("../fixtures/released/nccl-tests.json"),
    include_str!("../fixtures/released/node-burn.json"),
    include_str!("../fixtures/released/osu-collective.json"),
    include_str!("../fixtures/released/osu-p2p.json"),
    include_str!("../fixtures/f77087b/drill.json"),
    include_str!("../fixtures/f77087b/placement.json"),
    include_str!("../fixtures/f77087b/plan.json"),
    include_str!("../fixtures/f77087b/prediction.json"),
    include_str!("../fixtures/f77087b/profile.json"),
    include_str!("../fixtures/f77087b/run.json"),
];

fn lines(file: &str) -> impl Iterator<Item = &str> {
    file.lines().filter(|line| !line.starts_with('#'))
}

/// Flags are parsed in order, so `--help` is reached only if all before it are accepted.
fn is_accepted(arguments: &str) -> bool {
    let table = "device,case,threads,published,floor,source\n*,gemm/*,,1T,0.5,a test\n";
    tpbench(&format!("{arguments} --help")).file("table.csv", table).run().status == Some(0)
}

#[test]
fn every_released_flag_is_accepted() {
    assert!(
        !is_accepted("gemm --unknown") && !is_accepted("gemm --kernel=unknown") && !is_accepted("unknown")
    );
    for line in lines(FLAGS) {
        let (commands, flag) = line.split_once(' ').unwrap();
        let spellings: Vec<String> = match flag.split_once('=') {
            Some((name, values)) => values.split('|').map(|value| format!("{name}={value}")).collect(),
            None => vec![flag.to_owned()],
        };
        for (command, spelling) in itertools::iproduct!(commands.split(','), &spellings) {
            assert!(is_accepted(&format!("{command} {spelling}")), "tpbench {command} {spelling} is refused");
        }
    }
}

#[test]
fn every_released_case_is_still_listed() {
    let mut listed = Value::Null;
    for line in lines(CASES) {
        if let Some(command) = line.strip_prefix("$ ") {
            listed = tpbench(&format!("{command} --device cpu --dry-run --format json"))
                .on_ranks(2)
                .exits(0)
                .json();
        } else {
            assert!(
                list(&listed["cases"]).iter().any(|case| case["case"] == line),
                "{line} is not in {listed}"
            );
        }
    }
}

/// Whether `new` has all that `old` has: each key with its value, and each item of a list.
fn contains(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| contains(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            old.iter().all(|old| new.iter().any(|new| contains(new, old)))
        }
        (Value::Number(new), Value::Number(old)) => new.as_f64() == old.as_f64(),
        _ => new == old,
    }
}

/// The words that an enum's schema allows, whether they are listed together or one by one.
fn words(schema: &Value) -> Vec<&Value> {
    let items = |key: &str| schema[key].as_array().into_iter().flatten();
    items("enum").chain(schema.get("const")).chain(items("oneOf").flat_map(words)).collect()
}

#[test]
fn the_schema_only_grows() {
    let new = tpbench("schema").exits(0).json();
    for old in SCHEMAS {
        assert_grown(&new, &serde_json::from_str(old).unwrap());
    }
}

fn assert_grown(new: &Value, old: &Value) {
    assert!(contains(&new["properties"], &old["properties"]) && new["required"] == old["required"]);
    for (name, old) in old["$defs"].as_object().unwrap() {
        let new = &new["$defs"][name];
        if words(old).is_empty() {
            assert!(contains(new, old), "{name} was {old} and is {new}");
            assert!(
                contains(&old["required"], &new["required"]),
                "older reports lack what {name} now requires"
            );
        } else {
            assert!(words(old).iter().all(|word| words(new).contains(word)), "{name} was {old} and is {new}");
        }
    }
}

/// Findings are left out, since a report is judged afresh each time it is read.
#[test]
fn released_reports_open_whole() {
    for saved in REPORTS {
        let mut saved: Value = serde_json::from_str(saved).unwrap();
        let status = i32::from(saved["run"]["outcome"] == "failed");
        let opened = with_files("report --format json", &[saved.clone()]).exits(status).json();
        saved.as_object_mut().unwrap().remove("findings");
        assert!(contains(&opened, &saved), "{saved} opened as {opened}");
    }
}
