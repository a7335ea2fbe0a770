//! Which of the shared flags and formats each command uses.
//!
//! Every command accepts every shared flag, since scripts pass one set of flags to several commands. The help shows
//! only those that do something, and giving another one is a warning.

use crate::{render::Format, report::BenchmarkName};

const VERDICT: &[&str] = &["tolerance", "expected", "expect-hosts", "expect-gpus", "expect-nics", "strict"];
const BINDING: &[&str] = &["device", "share-gpu", "no-pin"];
const START_UP: &[&str] = &["keep-going", "timeout", "start-timeout", "inject", "verbose"];
const SAVING: &[&str] = &["output", "format", "tag"];

/// `roofline` when it is given `--ncu` or `--from`, and so measures nothing.
pub const PROFILE_IMPORT: &str = "roofline --ncu";

/// Whether `command` does anything with the shared flag `--name`. A new benchmark needs no line here.
pub fn uses_flag(command: &str, name: &str) -> bool {
    let used: &[&[&str]] = match command {
        "run" | "p2p" | "collective" => return true,
        "topo" => &[BINDING, START_UP, SAVING],
        "health" => {
            return ![
                "cuda-aware",
                "dry-run",
                "keep-going",
                "share-gpu",
                "profile",
                "capture",
                "expect-hosts",
                "verbose",
            ]
            .contains(&name);
        }
        "doctor" => &[&["format", "start-timeout"]],
        "exec" => &[BINDING],
        "report" => &[VERDICT, &["output", "format"]],
        "compare" => &[VERDICT, &["format"]],
        "predict" | "plan" => &[SAVING, &["quick", "strict"]],
        PROFILE_IMPORT => &[SAVING, &["strict"]],
        "schema" | "completions" => &[],
        _ => return name != "cuda-aware",
    };
    used.concat().contains(&name)
}

/// Whether `command` can print `format`.
pub fn prints(command: &str, format: Format) -> bool {
    let is_command = |name: &BenchmarkName| name.to_string() == command;
    match (command, format.benchmarks()) {
        ("doctor", _) => matches!(format, Format::Text | Format::Json),
        ("compare", _) => matches!(format, Format::Text | Format::Json | Format::Html),
        // A peer's format also decides how a run is measured, so only this one can be printed afterwards.
        ("report" | "predict", Some(_)) => format == Format::Perfetto,
        (_, Some(benchmarks)) => benchmarks.iter().any(is_command),
        (_, None) => true,
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::args::Cli;

    #[test]
    fn the_lists_name_real_flags() {
        let program = Cli::command();
        for name in [VERDICT, BINDING, START_UP, SAVING].concat() {
            assert!(program.get_arguments().any(|flag| flag.get_long() == Some(name)), "--{name}");
        }
    }
}
