//! The layout of the help: commands by what they are for, a summary for `-h`, and everything for `--help`.

use clap::{Arg, Command, CommandFactory};
use itertools::Itertools;
use strum::IntoEnumIterator;
use textwrap::{Options, WordSplitter};

use crate::{error::Exit, flags::Purpose};

const FIRST_PAGE: &str = "{about}\n\n{usage-heading} {usage}\n\n{before-help}{all-args}{after-help}";

const EXAMPLES: &str = "\
Examples:
  srun -n4 tpbench                              the suite, one rank per GPU
  mpirun -n 2 --bind-to none tpbench --quick    a short run
  tpbench gemm --size 4096 --layout nt,nn,tn    one benchmark
  tpbench run -h                                a command's flags; --help explains them all";

/// The command line, laid out for people.
pub fn program() -> Command {
    let program = super::Command::command();
    let commands = Purpose::iter().map(|purpose| list_commands(&program, purpose)).join("\n\n");
    let statuses = Exit::iter().map(|exit| format!("  {}  {}", exit as u8, exit.meaning())).join("\n");
    program
        .help_template(FIRST_PAGE)
        .override_usage("tpbench [COMMAND] [OPTIONS]")
        .before_help(commands)
        .after_help(format!("{EXAMPLES}\n\nExit status:\n{statuses}"))
        .mut_subcommands(|command| with_summary(command).hide(true))
}

fn list_commands(program: &Command, purpose: Purpose) -> String {
    let mut list = format!("{purpose}:");
    for command in program.get_subcommands().filter(|command| command.get_display_order() == purpose as usize)
    {
        list += &format!("\n  {:13}{}", command.get_name(), command.get_about().cloned().unwrap_or_default());
    }
    list
}

/// Makes `-h` give one line to each heading, with the names of its flags.
fn with_summary(command: Command) -> Command {
    let mut names = String::new();
    for heading in command.get_arguments().filter_map(Arg::get_help_heading).unique() {
        let flags = command.get_arguments().filter(|flag| flag.get_help_heading() == Some(heading));
        let flags = flags.filter_map(Arg::get_long).map(|name| format!("--{name}")).join(" ");
        let indent = format!("  {heading:11}");
        let lines = Options::new(100).word_splitter(WordSplitter::NoHyphenation);
        names += &textwrap::fill(
            &flags,
            lines.initial_indent(&indent).subsequent_indent(&" ".repeat(indent.len())),
        );
        names.push('\n');
    }
    if names.is_empty() {
        return command;
    }
    let examples = command.get_after_help().cloned().unwrap_or_default();
    command
        .after_help(format!("More options, which --help explains with all defaults:\n{names}\n{examples}"))
        .after_long_help(examples)
        .mut_args(shortened)
}

fn shortened(flag: Arg) -> Arg {
    let whole = flag.get_help().cloned().unwrap_or_default().to_string();
    match whole.split_once(" [default") {
        _ if flag.get_help_heading().is_some() => flag.hide_short_help(true),
        Some((summary, _)) => flag.help(summary.to_owned()).long_help(whole),
        None => flag,
    }
}
