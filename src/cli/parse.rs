//! Reading the command line. The checks here go by each flag's declaration, so a new flag is covered at once.

use std::ffi::OsString;

use clap::{
    Arg, ArgMatches, FromArgMatches,
    error::{ContextKind, ErrorKind},
};
use itertools::Itertools;

use super::{Command, help};
use crate::{
    error::Usage,
    types::{MOST_COMBINATIONS, Sizes},
};

/// An error names the commands that do take a flag or a format, if there are no more than this.
const MOST_NAMED: usize = 4;

/// Ends the process after printing the help or the version, if `words` ask for that.
pub fn command(mut words: Vec<OsString>) -> Result<Command, Usage> {
    let mut program = help::program();
    put_command_first(&program, &mut words);
    let matches = program.try_get_matches_from_mut(&words);
    let refuse = |error| explain(&error, &program, &words[1].to_string_lossy());
    let matches = matches.map_err(refuse)?;
    if let Some((name, own)) = matches.subcommand()
        && let Some(declared) = program.find_subcommand(name)
    {
        limit_combinations(declared, own)?;
    }
    Command::from_arg_matches(&matches).map_err(refuse)
}

fn is_named(flag: &Arg, word: &str) -> bool {
    flag.get_long().is_some_and(|name| word.strip_prefix("--") == Some(name))
}

/// A command may follow its flags, and without one the command is `run`.
fn put_command_first(program: &clap::Command, words: &mut Vec<OsString>) {
    let text = words.iter().map(|word| word.to_string_lossy()).collect_vec();
    if text.get(1).is_some_and(|first| !first.starts_with('-')) {
        return;
    }
    let takes_next_word = |word: &str| {
        let mut flags = program.get_subcommands().flat_map(clap::Command::get_arguments);
        flags.any(|flag| {
            is_named(flag, word) && flag.get_action().takes_values() && !flag.is_require_equals_set()
        })
    };
    let leads = |word: &str| {
        program.find_subcommand(word).is_some() || matches!(word, "-h" | "--help" | "-V" | "--version")
    };
    match (1..text.len()).find(|&at| leads(&text[at]) && !takes_next_word(&text[at - 1])) {
        Some(at) => words[1..=at].rotate_right(1),
        None => words.insert(1, "run".into()),
    }
}

/// Clap's message, unless the cause is a flag or a format that belongs to other commands.
fn explain(error: &clap::Error, program: &clap::Command, command: &str) -> Usage {
    if !error.use_stderr() {
        error.exit();
    }
    let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let flag = context(ContextKind::InvalidArg);
    let flag = flag.split(' ').next().unwrap_or_default();
    let value = context(ContextKind::InvalidValue);
    let takes_it = |other: &Arg| {
        let offers_value =
            || other.get_possible_values().iter().any(|offered| offered.matches(&value, false));
        is_named(other, flag) && (value.is_empty() || offers_value())
    };
    let owners = program.get_subcommands().filter(|other| other.get_arguments().any(takes_it));
    let owners = owners.map(|owner| format!("`tpbench {}`", owner.get_name())).collect_vec();
    let are_few = (1..=MOST_NAMED).contains(&owners.len());
    let refusal = format!("`tpbench {command}` does not take {flag}");
    Usage(match error.kind() {
        ErrorKind::UnknownArgument if flag == "--output" => {
            format!("{refusal}: to save what it prints, use `> FILE`")
        }
        ErrorKind::UnknownArgument if are_few => {
            format!("{refusal}: leave it out, or use {}", owners.join(" or "))
        }
        ErrorKind::UnknownArgument if !owners.is_empty() => {
            format!("{refusal}, which would do nothing: leave it out")
        }
        ErrorKind::InvalidValue if flag == "--format" && are_few => {
            format!("{refusal} {value}: choose another format, or use {}", owners.join(" or "))
        }
        #[cfg(not(feature = "run"))]
        ErrorKind::InvalidSubcommand => {
            format!("there is no command '{command}' among those of --help; {}", super::measure::NEEDS_RUN)
        }
        _ => error.to_string().trim_start_matches("error: ").trim_end().to_owned(),
    })
}

/// Refuses lists that multiply to too many cases, before any case is built.
fn limit_combinations(command: &clap::Command, matches: &ArgMatches) -> Result<(), Usage> {
    let mut combinations: usize = 1;
    let mut factors = Vec::new();
    for flag in command.get_arguments() {
        if let Some(length @ 2..) = list_length(flag, matches) {
            combinations = combinations.saturating_mul(length);
            factors.push(format!("{length} of --{}", flag.get_long().unwrap_or_default()));
        }
    }
    if combinations <= MOST_COMBINATIONS {
        return Ok(());
    }
    Err(Usage(format!(
        "the lists make too many cases ({}), and the limit is {MOST_COMBINATIONS}: shorten them, or use several runs",
        factors.join(" x ")
    )))
}

/// The number of different values that were given for a flag, if it takes a list.
fn list_length(flag: &Arg, matches: &ArgMatches) -> Option<usize> {
    let id = flag.get_id().as_str();
    if let Ok(Some(lists)) = matches.try_get_many::<Sizes>(id) {
        return Some(lists.map(|sizes| sizes.0.len()).sum());
    }
    flag.get_value_delimiter()?;
    Some(matches.get_raw(id)?.unique().count())
}

#[cfg(test)]
mod tests {
    /// Clap checks here that every conflict names a real flag, and that no flag is declared twice.
    #[test]
    fn the_declarations_are_consistent() {
        super::help::program().debug_assert();
    }
}
