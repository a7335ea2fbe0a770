//! Checks of the command line as a whole. They go by each flag's declaration, so a new flag is covered at once.

use clap::{Arg, ArgMatches, Command, error::ErrorKind, parser::ValueSource};
use itertools::Itertools;

use super::relevance;
use crate::types::{MOST_COMBINATIONS, SLOWEST_BARE_RATE, Sizes};

/// A flag of the chosen command, with what was given for it.
struct Flag<'a> {
    declared: &'a Arg,
    matches: &'a ArgMatches,
}

impl Flag<'_> {
    fn name(&self) -> String {
        format!("--{}", self.declared.get_long().unwrap_or_default())
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        let given = self.matches.try_get_raw(self.declared.get_id().as_str());
        given.ok().flatten().into_iter().flatten().filter_map(|word| word.to_str())
    }

    /// The number of different values in it, if it is a list.
    fn list_length(&self) -> Option<usize> {
        match self.matches.try_get_many::<Sizes>(self.declared.get_id().as_str()) {
            Ok(Some(lists)) => Some(lists.map(|sizes| sizes.0.len()).sum()),
            _ => self.declared.get_value_delimiter().map(|_| self.words().unique().count()),
        }
    }

    fn takes_rate(&self) -> bool {
        self.declared.get_value_names().into_iter().flatten().any(|name| name.ends_with("RATE"))
    }
}

fn flags<'a>(program: &'a Command, matches: &'a ArgMatches) -> impl Iterator<Item = Flag<'a>> {
    let chosen =
        matches.subcommand().and_then(|(name, matches)| Some((program.find_subcommand(name)?, matches)));
    let (command, matches) = chosen.unwrap_or((program, matches));
    command.get_arguments().map(move |declared| Flag { declared, matches })
}

/// Refuses lists that multiply to too many cases, before any case is built.
pub fn limit_combinations(program: &Command, matches: &ArgMatches) -> Result<(), clap::Error> {
    let lists = flags(program, matches)
        .filter_map(|flag| Some((flag.name(), flag.list_length().filter(|&length| length > 1)?)))
        .collect_vec();
    if lists.iter().fold(1, |product, (_, length)| length.saturating_mul(product)) <= MOST_COMBINATIONS {
        return Ok(());
    }
    let factors = lists.iter().map(|(name, length)| format!("{length} of {name}")).join(" x ");
    let message = format!(
        "the lists make too many cases ({factors}), and the limit is {MOST_COMBINATIONS}: shorten them, or use several runs\n"
    );
    Err(clap::Error::raw(ErrorKind::TooManyValues, message))
}

/// What is accepted, but is unlikely to be what was meant.
pub fn warnings(program: &Command, matches: &ArgMatches) -> impl Iterator<Item = String> {
    unused_flags(program, matches).into_iter().chain(rate_warnings(program, matches))
}

/// A warning if shared flags were given that do nothing for the command.
fn unused_flags(program: &Command, matches: &ArgMatches) -> Option<String> {
    let command = match matches.subcommand()? {
        ("roofline", own) if own.contains_id("ncu") || own.contains_id("from") => relevance::PROFILE_IMPORT,
        (name, _) => name,
    };
    let is_given =
        |flag: &&Arg| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
    let given = program.get_arguments().filter(|flag| flag.is_global_set()).filter(is_given);
    let unused =
        given.filter_map(Arg::get_long).filter(|name| !relevance::uses_flag(command, name)).collect_vec();
    let fix =
        if unused.contains(&"output") { "to save what it prints, use `> FILE`" } else { "see its --help" };
    let names = unused.iter().map(|name| format!("--{name}")).join(", ");
    (!unused.is_empty()).then(|| format!("`tpbench {command}` ignores {names}: {fix}"))
}

/// A warning for each rate that has no unit and is too small to have been meant without one.
fn rate_warnings(program: &Command, matches: &ArgMatches) -> Vec<String> {
    let mut warnings = Vec::new();
    for flag in flags(program, matches).filter(Flag::takes_rate) {
        for word in flag.words() {
            let number = word.rsplit('=').next().unwrap_or(word).trim();
            if number.parse().is_ok_and(|rate: f64| rate < SLOWEST_BARE_RATE) {
                let or_flops =
                    if word.contains('=') { format!(" or {number}TFLOP/s") } else { String::new() };
                warnings.push(format!(
                    "{} {word} has no unit, so it is {number} per second: did you mean {number}GB/s{or_flops}?",
                    flag.name()
                ));
            }
        }
    }
    warnings
}
