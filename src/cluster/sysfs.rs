//! The state of a node, as the kernel shows it: the ports of its NICs, and the ECC errors of its memory.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
};

use jiff::Timestamp;

use crate::{
    device::counters::Counts,
    report::{ErrorCounter, ErrorCounter::*, HostEcc, Port, Probe},
};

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

const INFINIBAND_COUNTERS: &[ErrorCounter] = &[LinkDowned, LinkErrorRecovery, SymbolError, PortRcvErrors];
const SLINGSHOT_COUNTERS: &[ErrorCounter] = &[UncorrectedCodewords, TxReplays, RxReplays];

/// The value at which a counter stops counting.
fn saturation(counter: ErrorCounter) -> u64 {
    match counter {
        LinkDowned | LinkErrorRecovery => 0xff,
        SymbolError | PortRcvErrors => 0xffff,
        _ => u64::MAX,
    }
}

/// Where one port's files are.
struct Files {
    name: String,
    model: PathBuf,
    state: PathBuf,
    rate: PathBuf,
    /// The NIC on its bus.
    device: PathBuf,
    is_ethernet: bool,
    counters_folder: PathBuf,
    counters: &'static [ErrorCounter],
}

fn infiniband(sys: &Path) -> impl Iterator<Item = Files> {
    entries(&sys.join("class/infiniband")).into_iter().flat_map(|(nic, folder)| {
        entries(&folder.join("ports")).into_iter().map(move |(number, port)| Files {
            name: format!("{nic}:{number}"),
            model: folder.join("board_id"),
            state: port.join("state"),
            rate: port.join("rate"),
            device: folder.join("device"),
            is_ethernet: read(&port.join("link_layer")).is_some_and(|layer| layer == "Ethernet"),
            counters_folder: port.join("counters"),
            counters: INFINIBAND_COUNTERS,
        })
    })
}

fn slingshot(sys: &Path) -> impl Iterator<Item = Files> {
    entries(&sys.join("class/cxi")).into_iter().map(|(name, folder)| {
        let device = folder.join("device");
        let cassini_2 = device.join("port/0/link");
        let is_cassini_2 = cassini_2.is_dir();
        Files {
            name,
            model: device.join("fru/part_number"),
            state: if is_cassini_2 { cassini_2.join("state") } else { device.join("port/link") },
            rate: if is_cassini_2 { cassini_2.join("speed") } else { device.join("port/speed") },
            counters_folder: device.join("telemetry"),
            counters: SLINGSHOT_COUNTERS,
            device,
            is_ethernet: false,
        }
    })
}

impl Files {
    /// InfiniBand writes `4: ACTIVE`, and Slingshot `up`.
    fn is_up(&self) -> Option<bool> {
        read(&self.state).map(|state| state.contains("ACTIVE") || state.eq_ignore_ascii_case("up"))
    }

    /// InfiniBand writes `200 Gb/sec (4X HDR)`, and Slingshot `BS_200G` or `ck400G`.
    fn bits_per_second(&self) -> Option<u64> {
        let text = read(&self.rate)?;
        let number = text.split_once('G')?.0.trim_start_matches(|first: char| !first.is_ascii_digit());
        Some((1e9 * number.trim().parse::<f64>().ok()?) as u64)
    }

    /// Slingshot keeps the Unix times of a link's last ten restarts, with zero for none.
    fn restarts_in_last_hour(&self) -> Option<usize> {
        let files = entries(&self.device.join("link_restarts"));
        let times = files.iter().filter_map(|(_, file)| read(file)?.parse::<i64>().ok());
        let an_hour_ago = Timestamp::now().as_second() - 3600;
        (!files.is_empty()).then(|| times.filter(|&time| time > an_hour_ago).count())
    }

    /// A file may hold text, such as `N/A (no PMA)`. Slingshot's end in `@` and a time.
    fn count(&self, counter: ErrorCounter) -> Option<u64> {
        read(&self.counters_folder.join(counter.to_string()))?.split('@').next()?.parse().ok()
    }

    /// At the start, it leaves out the counters that can no longer grow.
    fn counts(&self, is_start: bool) -> Counts {
        let mut counts = Counts::default();
        for &counter in self.counters {
            let count = self.count(counter).filter(|&count| !is_start || count != saturation(counter));
            counts.insert(counter, 0, count);
        }
        counts
    }
}

struct Watched {
    files: Files,
    was_up: Option<bool>,
    at_start: Counts,
}

/// A node's ports, with their state when the watch began.
pub struct PortWatch(Vec<Watched>);

impl PortWatch {
    pub fn begin() -> Self {
        let sys = root();
        let watch = |files: Files| Watched { was_up: files.is_up(), at_start: files.counts(true), files };
        Self(infiniband(&sys).chain(slingshot(&sys)).map(watch).collect())
    }

    /// The ports as they are now. What cannot be read is added to `unchecked`.
    pub fn read(&self, unchecked: &mut BTreeSet<Probe>) -> Vec<Port> {
        let mut ports = Vec::new();
        for Watched { files, was_up, at_start } in &self.0 {
            let up = files.is_up();
            let port = Port {
                name: files.name.clone(),
                model: read(&files.model),
                ethernet: files.is_ethernet,
                virtual_function: files.device.join("physfn").exists(),
                restarts_in_last_hour: files.restarts_in_last_hour(),
                was_up: *was_up,
                up,
                bits_per_second: files.bits_per_second().filter(|_| up == Some(true)),
                errors: files.counts(false).since(at_start),
            };
            if up != Some(false) && !port.virtual_function {
                if port.bits_per_second.is_none() {
                    unchecked.insert(Probe::NicState);
                }
                if port.errors.len() < files.counters.len() {
                    unchecked.insert(Probe::NicErrors);
                }
            }
            ports.push(port);
        }
        ports
    }
}
