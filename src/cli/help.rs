//! The layout of `--help`: commands by what they are for, and only the flags that apply.

use clap::{Arg, Command, CommandFactory, ValueEnum, builder::PossibleValue};
use itertools::Itertools;

use super::{args::Cli, relevance};
use crate::render::Format;

/// Commands under one heading of the first page.
struct Purpose {
    heading: &'static str,
    commands: &'static [&'static str],
}

const PURPOSES: [Purpose; 4] = [
    Purpose {
        heading: "Find the bad node",
        commands: &["run", "health", "burn", "memtest", "report", "compare"],
    },
    Purpose { heading: "Choose a parallel layout", commands: &["tp", "scale", "predict", "plan"] },
    // This one takes every command that no other names.
    Purpose { heading: "Measure one thing", commands: &[] },
    Purpose { heading: "Set up", commands: &["doctor", "topo", "exec", "schema", "completions"] },
];

const OUTPUT_BY_SUFFIX: &str = "A file to save to: JSON, or by its suffix .html, .htm, .prom, .csv or .md";

const FIRST_PAGE: &str = "{about}\n\n{usage-heading} {usage}\n\n{before-help}{all-args}{after-help}";

/// The command line, with each command showing the shared flags that it uses.
pub fn program() -> Command {
    let program = Cli::command();
    let shared = program.get_arguments().filter(|flag| flag.is_global_set()).cloned().collect_vec();
    program.mut_subcommands(|command| {
        let name = command.get_name().to_owned();
        command.args(shared.iter().map(|flag| as_used_by(&name, flag.clone())))
    })
}

fn as_used_by(command: &str, flag: Arg) -> Arg {
    let name = flag.get_long().unwrap_or_default();
    match (command, name) {
        _ if !relevance::uses_flag(command, name) => flag.hide(true),
        ("report" | "predict" | "plan", "output") => flag.help(OUTPUT_BY_SUFFIX),
        ("topo" | "health", "output") => flag.help("Where to save the JSON report [default: nowhere]"),
        ("health", "timeout") => flag.help(
            "How long a step may take before it counts as hung [default: 6 s on GPUs, 30 s on the CPU]",
        ),
        ("health", "start-timeout") => {
            flag.help("How long the driver may take to start [default: --timeout, or 30 s]")
        }
        _ => flag,
    }
}

/// [`program`], laid out for people. A shell's completions need the commands that this hides.
pub fn program_with_help() -> Command {
    let program = program();
    let commands = list_by_purpose(&program);
    program
        .help_template(FIRST_PAGE)
        .override_usage("tpbench [COMMAND] [OPTIONS]")
        .before_help(commands)
        .mut_args(|flag| flag.hide(true))
        .mut_subcommands(|command| {
            let name = command.get_name().to_owned();
            command.hide(true).mut_args(|flag| with_values_listed(flag, &name))
        })
}

fn list_by_purpose(program: &Command) -> String {
    let is_placed =
        |command: &&Command| PURPOSES.iter().any(|purpose| purpose.commands.contains(&command.get_name()));
    let section = |purpose: &Purpose| {
        let commands = match purpose.commands {
            [] => program.get_subcommands().filter(|command| !is_placed(command)).collect_vec(),
            names => names.iter().filter_map(|name| program.find_subcommand(name)).collect(),
        };
        let line = |command: &&Command| {
            format!("  {:13}{}", command.get_name(), command.get_about().cloned().unwrap_or_default())
        };
        format!("{}:\n{}", purpose.heading, commands.iter().map(line).join("\n"))
    };
    PURPOSES.iter().map(section).join("\n\n")
}

/// Puts the descriptions of a flag's values under its own. Left to clap, they would give every flag three lines.
fn with_values_listed(flag: Arg, command: &str) -> Arg {
    let is_offered = |value: &PossibleValue| match Format::from_str(value.get_name(), false) {
        Ok(format) if flag.get_id() == "format" => relevance::prints(command, format),
        _ => !value.is_hide_set(),
    };
    let values = flag.get_possible_values().into_iter().filter(is_offered).collect_vec();
    if flag.is_hide_possible_values_set() || values.iter().all(|value| value.get_help().is_none()) {
        return flag;
    }
    let width = values.iter().map(|value| value.get_name().len()).max().unwrap_or_default();
    let line = |value: &PossibleValue| {
        let line =
            format!("  {:width$}  {}", value.get_name(), value.get_help().cloned().unwrap_or_default());
        line.trim_end().to_owned()
    };
    let default =
        flag.get_default_values().iter().map(|value| format!(" [default: {}]", value.display())).join("");
    let own = flag.get_help().cloned().unwrap_or_default();
    let help = format!("{own}{default}\n{}", values.iter().map(line).join("\n"));
    flag.help(help).hide_possible_values(true).hide_default_value(true)
}
