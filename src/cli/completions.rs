//! `tpbench completions`.

use anyhow::Result;
use clap::CommandFactory;

use super::{Command, print};
use crate::error::Exit;

/// Prints completions for a shell
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  tpbench completions bash > ~/.local/share/bash-completion/completions/tpbench"
)]
pub struct Options {
    shell: clap_complete::Shell,
}

pub fn run(options: &Options) -> Result<Exit> {
    let program = Command::command();
    // The suite's flags need no command.
    let suite = program.find_subcommand("run").into_iter().flat_map(clap::Command::get_arguments);
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut program.clone().args(suite), "tpbench", &mut script);
    print(&String::from_utf8_lossy(&script)).map(|()| Exit::Fine)
}
