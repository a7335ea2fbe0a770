//! The manual's links lead somewhere, and so do the mentions of its pages in the code.

use std::{
    fs,
    path::{Path, PathBuf},
};

use itertools::Itertools;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn files(patterns: &[&str]) -> Vec<PathBuf> {
    let root = glob::Pattern::escape(ROOT);
    let matches = patterns.iter().flat_map(|pattern| glob::glob(&format!("{root}/{pattern}")).unwrap());
    matches.map(Result::unwrap).filter(|path| path.is_file()).collect()
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The anchor that GitHub gives a heading.
fn anchor_of(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|&c| c.is_alphanumeric() || "-_".contains(c)).collect()
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.parent().unwrap().join(file) };
    let has_anchor = || prose(&target).lines().any(|line| line.starts_with('#') && anchor_of(line) == anchor);
    target.exists() && (anchor.is_empty() || has_anchor())
}

#[test]
fn every_link_in_the_manual_resolves() {
    let mut links = Vec::new();
    for page in files(&["*.md", "docs/**/*.md"]) {
        for rest in prose(&page).split("](").skip(1) {
            links.push((page.clone(), rest.split(')').next().unwrap().to_owned()));
        }
    }
    assert!(links.len() > 100, "{links:?}");
    links.retain(|(page, link)| !link.starts_with("https://") && !resolves(page, link));
    assert!(links.is_empty(), "these links are broken: {links:#?}");
}

#[test]
fn every_page_that_the_code_names_exists() {
    let mut pages = Vec::new();
    for file in files(&["src/**/*.rs", "tests/**/*.rs", "kernels/**/*", "scripts/**/*", "slurm/*"]) {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        let words = text.split(|c: char| !c.is_alphanumeric() && !"/-_.".contains(c));
        let named = words.map(|word| word.trim_matches(['.', '/']));
        let named = named.filter(|word| word.starts_with("docs/") && word.ends_with(".md"));
        pages.extend(named.map(|page| (file.clone(), page.to_owned())));
    }
    assert!(!pages.is_empty());
    let missing = pages.iter().filter(|(_, page)| !Path::new(ROOT).join(page).exists()).collect_vec();
    assert!(missing.is_empty(), "these pages do not exist: {missing:#?}");
}
