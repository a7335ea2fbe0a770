//! The manual's tables that are generated from the code, and the test that they are current.
//!
//! A page under docs/ holds a table between the lines `<!-- generated: NAME -->` and `<!-- end generated -->`.
//! `UPDATE_DOCS=1 cargo test --lib doc_tables` rewrites them all.

use std::{env, fs};

use clap::ValueEnum;
use itertools::Itertools;
use strum::IntoEnumIterator;

use crate::{error::Exit, render::export::gauges, report::FindingCode};

const START: &str = "<!-- generated: ";
const END: &str = "<!-- end generated -->";

/// Each table's name and Markdown.
fn tables() -> Vec<(&'static str, String)> {
    let exit = |exit: Exit| [(exit as u8).to_string(), exit.meaning().replace("--strict", "`--strict`")];
    let findings = FindingCode::value_variants().iter().map(finding);
    let gauges = gauges().into_iter().map(|gauge| {
        let labels = gauge.labels.iter().map(|label| format!("`{label}`")).join(", ");
        [format!("`{}`", gauge.name), labels, gauge.help.to_owned()]
    });
    vec![
        ("gauges", table(["gauge", "labels", "meaning"], gauges)),
        ("findings", table(["code", "meaning", "status of its host"], findings)),
        ("exit-statuses", table(["exit status", "meaning"], Exit::iter().map(exit))),
    ]
}

fn finding(code: &FindingCode) -> [String; 3] {
    let comment = code.to_possible_value().and_then(|value| Some(value.get_help()?.to_string()));
    let comment = comment.unwrap_or_else(|| panic!("the finding {code} needs a doc comment"));
    let (meaning, status) = comment.split_once(". Host: ").unwrap_or((&comment, "ok"));
    [format!("`{code}`"), meaning.to_owned(), status.to_owned()]
}

fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = format!("| {} |\n{}|\n", headings.join(" | "), "|---".repeat(N));
    for row in rows {
        table += &format!("| {} |\n", row.join(" | "));
    }
    table
}

/// `page` with its tables generated again. Their names are added to `found`.
fn refreshed(page: &str, tables: &[(&'static str, String)], found: &mut Vec<&'static str>) -> String {
    let mut fresh = String::new();
    let mut lines = page.split_inclusive('\n');
    while let Some(line) = lines.next() {
        fresh += line;
        let Some(wanted) = line.strip_prefix(START) else { continue };
        let wanted = wanted.trim_end().trim_end_matches(" -->");
        let table = tables.iter().find(|(name, _)| *name == wanted);
        let (name, table) = table.unwrap_or_else(|| panic!("there is no generated table '{wanted}'"));
        // The text after a marker that is never closed must not be lost.
        let end = lines.find(|line| !line.starts_with('|')).filter(|line| line.trim_end() == END);
        fresh += table;
        fresh += end.unwrap_or_else(|| panic!("the table '{name}' is not followed by {END}"));
        found.push(name);
    }
    fresh
}

#[test]
fn a_stale_table_is_replaced_and_the_prose_is_kept() {
    let tables = [("sizes", table(["a", "b"], [["1", "2"].map(String::from)]))];
    let page = |table: &str| format!("Before.\n\n<!-- generated: sizes -->\n{table}{END}\n\n| after |\n");
    let mut found = Vec::new();
    assert_eq!(refreshed(&page("| old |\n"), &tables, &mut found), page("| a | b |\n|---|---|\n| 1 | 2 |\n"));
    assert_eq!(found, ["sizes"]);
}

#[test]
fn the_manual_has_each_table_once_and_current() {
    let tables = tables();
    let mut found = Vec::new();
    for path in glob::glob("docs/**/*.md").unwrap().map(Result::unwrap) {
        let page = fs::read_to_string(&path).unwrap();
        let fresh = refreshed(&page, &tables, &mut found);
        if fresh != page {
            let fix = "run UPDATE_DOCS=1 cargo test --lib doc_tables";
            assert!(env::var_os("UPDATE_DOCS").is_some(), "{} has a stale table: {fix}", path.display());
            fs::write(&path, fresh).unwrap();
        }
    }
    let names = tables.iter().map(|(name, _)| *name).sorted().collect_vec();
    assert_eq!(found.into_iter().sorted().collect_vec(), names, "docs/ must have each table's markers once");
}
