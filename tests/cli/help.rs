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

fn commands() -> Vec<String> {
    let completions = tpbench("completions fish").exits(0).stdout;
    let commands: Vec<String> = (completions.lines())
        .filter_map(|line| line.split_once(r#"needs_command" -f -a ""#)?.1.split('"').next())
        .filter(|&command| command != "help")
        .map(str::to_owned)
        .collect();
    assert!(commands.len() > 15, "{completions}");
    commands
}

#[test]
fn the_short_help_fits_a_screen_and_names_every_flag_of_the_long_one() {
    for command in commands().into_iter().chain([String::new()]) {
        let short = tpbench(&format!("{command} -h")).env("COLUMNS", "100").exits(0).stdout;
        assert!(short.lines().count() < 60, "{short}");
        let named: Vec<&str> = short.split([' ', '\n', '[', '.']).collect();
        for line in help(&command).lines().filter(|line| line.starts_with("      --")) {
            let flag = line.trim().split([' ', '[']).next().unwrap();
            assert!(named.contains(&flag), "{flag} is not in {short}");
        }
    }
    assert!(help("tp").contains("[default: 8192 on a GPU]") && help("tp").contains("In its tanh form"));
}

#[test]
fn the_first_page_lists_each_command_once_under_its_purpose() {
    let page = help("");
    for command in commands() {
        assert_eq!(page.matches(&format!("\n  {command} ")).count(), 1, "{command} in {page}");
    }
    let section = |heading: &str| page.split("\n\n").find(|section| section.starts_with(heading)).unwrap();
    assert!(section("Find the bad node").contains(" burn ") && section("Measure one").contains(" gemm "));
}

#[test]
fn a_flag_that_would_do_nothing_is_refused_with_the_fix() {
    for (arguments, fix) in [
        ("schema --quick", "`tpbench schema` does not take --quick, which would do nothing: leave it out"),
        ("--seed 3 report r.json", "`tpbench report` does not take --seed"),
        ("compare r.json r.json --output x.json", "> FILE"),
        ("gemm --cuda-aware=no", "use `tpbench run` or `tpbench p2p` or `tpbench collective`"),
        ("--only gemm stream", "use `tpbench run`"),
        ("health --dry-run", "does not take --dry-run"),
        ("predict r.json --tolerance 5%", "does not take --tolerance"),
        ("predict r.json --op all-reduce --tokens 8", "cannot be used with '--tokens"),
        ("roofline --ncu p.csv --quick", "cannot be used with '--quick'"),
        ("roofline --ncu p.csv --tolerance 5%", "cannot be used with '--tolerance"),
        ("roofline --from r.json --device cpu", "cannot be used with '--device"),
        ("topo --topology node.xml --keep-going", "cannot be used with '--keep-going'"),
        ("doctor --format html", "invalid value 'html'"),
    ] {
        tpbench(arguments).exits(2).says_once(&[fix]);
    }
    tpbench("topo --device cpu --warmup 2").on_ranks(2).exits(2).says_once(&["does not take --warmup"]);
}

#[test]
fn a_command_may_follow_its_flags_and_a_flags_value_is_no_command() {
    let cases = |arguments: &str| quick_cpu(&format!("--format json {arguments}")).exits(0).json();
    assert_eq!(cases("--dry-run gemm --size 32"), cases("--tag a=stream gemm --dry-run --size 32"));
    assert_eq!(cases("--skip gemm --dry-run"), cases("--skip gemm run --dry-run"));
    assert!(!cases("--skip gemm --dry-run").to_string().contains("\"gemm/"));
}
