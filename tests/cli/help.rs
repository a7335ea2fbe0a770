//! The help, and flags that a command has no use for.

use crate::support::*;

fn help(command: &str) -> String {
    tpbench(&format!("{command} --help")).exits(0).stdout
}

#[test]
fn a_command_shows_only_the_flags_and_formats_that_it_uses() {
    assert!(help("schema").lines().count() < 12, "{}", help("schema"));
    let [gemm, report, collective] = ["gemm", "report", "collective"].map(help);
    assert!(gemm.contains("--iterations") && !report.contains("--iterations"), "{report}");
    assert!(report.contains("--expect-hosts") && report.contains("perfetto"), "{report}");
    assert!(collective.contains("nccl-tests") && !gemm.contains("nccl-tests"), "{gemm}");
    assert!(collective.contains("--cuda-aware") && !gemm.contains("--cuda-aware"), "{gemm}");
}

#[test]
fn the_first_page_lists_each_command_once_under_its_purpose() {
    let page = help("");
    let completions = tpbench("completions fish").exits(0).stdout;
    let commands: Vec<&str> = (completions.lines())
        .filter_map(|line| line.split_once(r#"needs_command" -f -a ""#)?.1.split('"').next())
        .filter(|&command| command != "help")
        .collect();
    assert!(commands.len() > 15, "{completions}");
    for command in commands {
        assert_eq!(page.matches(&format!("\n  {command} ")).count(), 1, "{command} in {page}");
    }
    let section = |heading: &str| page.split("\n\n").find(|section| section.starts_with(heading)).unwrap();
    assert!(section("Find the bad node").contains(" burn ") && section("Measure one").contains(" gemm "));
}

#[test]
fn a_flag_that_does_nothing_is_accepted_with_one_warning() {
    tpbench("--seed 3 schema --quick").exits(0).says_once(&["`tpbench schema` ignores --quick, --seed"]);
    tpbench("schema --output x.json").exits(0).says_once(&["> FILE"]);
    tpbench("topo --device cpu --warmup 2").on_ranks(2).exits(0).says_once(&["ignores --warmup"]);
    assert_eq!(with_files("report --strict --tolerance 5%", &[real_report()]).run().stderr, "");
}
