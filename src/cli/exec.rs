//! `tpbench exec`.

use std::ffi::OsString;

use anyhow::Result;

use crate::{error::Exit, flags::Binding, runner, types::parse_tag};

/// Pins like tpbench, selects the rank's GPU, then becomes another program
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  srun -n4 tpbench exec --export-nic 'UCX_NET_DEVICES={}:1' -- ./solver input.toml"
)]
pub struct Options {
    /// Also set a variable to the nearest NIC, with {} for its name: UCX_NET_DEVICES={}:1
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_tag)]
    export_nic: Vec<(String, String)>,
    #[command(flatten)]
    binding: Binding,
    /// The program and its arguments
    #[arg(required = true, last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<Exit> {
    runner::exec::run(&options.command, &options.export_nic, &options.binding.options())
}
