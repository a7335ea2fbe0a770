//! The state of a node, as the kernel shows it: the `ports` of its NICs, and the ECC errors of its memory.

mod ports;

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
};

pub use self::ports::PortWatch;
use crate::report::HostEcc;

/// `TPBENCH_SYSFS` names a tree to read in place of `/sys`, for tests.
fn root() -> PathBuf {
    env::var_os("TPBENCH_SYSFS").map_or_else(|| "/sys".into(), PathBuf::from)
}

fn read(file: &Path) -> Option<String> {
    fs::read_to_string(file).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The entries of a folder by name, each with its path.
fn entries(folder: &Path) -> BTreeSet<(String, PathBuf)> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect()
}

/// The errors of all memory controllers since their EDAC driver was loaded. `None` without such a driver.
pub fn host_ecc() -> Option<HostEcc> {
    let controllers = entries(&root().join("devices/system/edac/mc"));
    let total = |file: &str| {
        let counts = controllers.iter().filter_map(|(_, folder)| read(&folder.join(file))?.parse().ok());
        counts.reduce(u64::saturating_add)
    };
    Some(HostEcc { corrected: total("ce_count")?, uncorrected: total("ue_count")? })
}
