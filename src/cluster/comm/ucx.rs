//! The settings of UCX, through which Open MPI, ParaStation MPI and some MPICHs reach InfiniBand and GPUs.

use std::{env, fs, path::PathBuf};

use itertools::Itertools;

use crate::cluster::{placement::Nic, world::launcher};

/// The entries of `UCX_TLS` with which UCX can copy a GPU's memory.
pub(super) const CUDA_TRANSPORTS: &[&str] = &["cuda", "cuda_copy"];
/// The entries of `UCX_TLS` that carry data over a verbs device.
const VERBS_TRANSPORTS: &[&str] =
    &["ib", "rc", "rc_x", "rc_v", "rc_mlx5", "rc_verbs", "dc", "dc_x", "dc_mlx5", "ud", "ud_x", "ud_v"];

/// A setting as UCX finds it: in the environment, or in the last `ucx.conf` that has it.
pub(super) fn setting(name: &str) -> Option<String> {
    let in_files = || {
        let search_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let installed = env::split_paths(&search_path).find(|folder| folder.join("libucs.so.0").exists());
        let folders = [
            Some(PathBuf::from("/etc/ucx")),
            installed.map(|folder| folder.join("../etc/ucx")),
            env::home_dir(),
            env::var_os("UCX_CONFIG_DIR").map(PathBuf::from),
            Some(PathBuf::from(".")),
        ];
        let files =
            folders.iter().flatten().filter_map(|folder| fs::read_to_string(folder.join("ucx.conf")).ok());
        let text = files.collect_vec().join("\n");
        let mut settings = text.lines().filter_map(|line| line.split_once('='));
        settings.rfind(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
    };
    env::var(name).ok().or_else(in_files)
}

/// Whether a list such as `rc,sm` or `^tcp` allows any of `names`. No list allows all.
pub(super) fn allows(list: Option<&str>, names: &[&str]) -> bool {
    let Some(list) = list else { return true };
    let mut entries =
        list.trim_start_matches('^').split(',').map(|entry| entry.trim().trim_start_matches('\\'));
    entries.any(|entry| entry == "all" || names.contains(&entry)) != list.starts_with('^')
}

/// Tells UCX to use this NIC, unless the site has named NICs or transports that rule it out. Call it before MPI starts.
///
/// Left alone, UCX gives equally near NICs' traffic to the first, and spreads a large message over two.
pub fn ask_for_nic(nic: &Nic) {
    let is_open =
        setting("UCX_NET_DEVICES").is_none() && allows(setting("UCX_TLS").as_deref(), VERBS_TRANSPORTS);
    if let Some(port) = nic.port.filter(|_| is_open) {
        launcher::set_default("UCX_NET_DEVICES", &format!("{}:{port}", nic.name));
    }
}

/// The NICs that UCX or libfabric's Slingshot provider has been told to use, without their ports.
pub fn requested_nics() -> Option<String> {
    let list = setting("UCX_NET_DEVICES").or_else(|| env::var("FI_CXI_DEVICE_NAME").ok())?;
    let names = list.split(',').filter_map(|device| device.split(':').next()).unique().join(",");
    (!names.is_empty() && names != "all" && !names.starts_with('^')).then_some(names)
}
