//! `tpbench exec`: runs any program with a rank's GPU, cores and NIC.
//!
//! A process can start MPI only once, and the program may want to. So each rank works out its own
//! placement from the launcher's variables.

use std::{ffi::OsString, os::unix::process::CommandExt, process::Command};

use anyhow::{Result, bail};

use super::binding::{BindingOptions, own_view, visible_gpus};
use crate::{
    cluster::{
        placement::{Host, Placement, place_alone},
        world::launcher,
    },
    error::{Exit, say, usage},
};

/// `words` are the program and its arguments. In the values of `export_nic`, `{}` stands for the NIC's name.
/// Returns only if the program cannot be started.
pub fn run(words: &[OsString], export_nic: &[(String, String)], placing: &BindingOptions) -> Result<Exit> {
    let host = Host::detect()?;
    let view = own_view(&host, &visible_gpus(placing.device)?);
    let Placement { gpu, binding, nic } = place_alone(&host.machine, &view, placing.share_gpu)?.placement;
    for error in if placing.no_pin { Vec::new() } else { host.bind(&binding) } {
        say(format!("tpbench: going on after a failed {error}"));
    }
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .envs(gpu.iter().filter_map(|gpu| Some(("CUDA_VISIBLE_DEVICES", gpu.uuid.as_ref()?))));
    if let Some(nic) = nic {
        command.env("TPBENCH_NIC", &nic.name);
        command.envs(export_nic.iter().map(|(name, value)| (name, value.replace("{}", &nic.name))));
    } else if !export_nic.is_empty() {
        bail!("hwloc finds no NIC on {}: leave out --export-nic", launcher::host());
    }
    let error = command.exec();
    usage!("cannot run {}: {error}; give its path, or put it on PATH", words[0].display())
}
