//! The flags that say where a report goes.

use std::{collections::BTreeMap, path::PathBuf};

use clap::{
    Arg, Args, ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};

use super::DEFAULT_SEED;
use crate::{
    render::Format,
    report::{Libraries, Run},
    types::parse_tag,
};

#[derive(Clone, Debug, Args)]
pub struct Output {
    /// A file to save to: JSON, or by its suffix .html, .htm, .prom, .csv or .md
    #[arg(long = "output", id = "output", value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// What goes to standard output
    #[arg(long, default_value_t = Format::Text, value_parser = common_formats_and(&[]))]
    pub format: Format,
}

fn common_formats_and(own: &[Format]) -> impl TypedValueParser<Value = Format> {
    PossibleValuesParser::new(Format::COMMON.iter().chain(own).filter_map(Format::to_possible_value))
        .try_map(|name| Format::from_str(&name, false))
}

/// Adds a command's own formats to its `--format`.
pub fn also_prints(own: &'static [Format]) -> impl FnOnce(Arg) -> Arg {
    |flag| flag.value_parser(common_formats_and(own))
}

#[derive(Clone, Debug, Args)]
pub struct Tags {
    /// A note to keep in the report; may be repeated
    #[arg(long, help_heading = "Notes", value_name = "KEY=VALUE", value_parser = parse_tag)]
    tag: Vec<(String, String)>,
}

impl Tags {
    pub fn by_key(&self) -> BTreeMap<String, String> {
        self.tag.iter().cloned().collect()
    }

    /// The `run` of a report that is made now, with nothing measured.
    pub fn begin_run(&self, libraries: Libraries) -> Run {
        Run::begin(DEFAULT_SEED, self.by_key(), libraries)
    }
}
