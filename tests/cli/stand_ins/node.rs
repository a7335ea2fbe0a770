//! A made-up node: four GPUs behind stand-ins for the driver and NVML, and NICs in a tree like sysfs.

use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    thread,
};

use tempfile::TempDir;

use super::{DRIVER, build};
use crate::support::Launch;

const NVML: &str = include_str!("nvml.c");

/// A folder with the stand-in libraries.
pub struct GpuNode(TempDir);

impl GpuNode {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let driver = build(DRIVER, "-Wl,-soname,libcuda.so.1", folder.path(), "libcuda.so.1");
        fs::copy(driver, folder.path().join("libnvrtc.so.12")).unwrap();
        build(NVML, "", folder.path(), "libnvidia-ml.so.1");
        Self(folder)
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    /// Runs a command on this node, which has no NICs. `nvml.c` says what `state` can hold.
    pub fn with_state(&self, state: &str, launch: Launch) -> Launch {
        let others = env::var_os("LD_LIBRARY_PATH")
            .into_iter()
            .flat_map(|path| env::split_paths(&path).collect::<Vec<_>>());
        let libraries = env::join_paths([self.folder().to_owned()].into_iter().chain(others)).unwrap();
        launch
            .under("env --unset=CUDA_VISIBLE_DEVICES")
            .env("LD_LIBRARY_PATH", libraries)
            .env("TPBENCH_LIBRARY_PATH", self.folder())
            .env("TPBENCH_CACHE", "")
            .env("TPBENCH_SYSFS", self.folder())
            .env("STAND_IN_STATE", state)
    }
}

/// A tree for `TPBENCH_SYSFS`.
pub struct Sysfs(TempDir);

impl Sysfs {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// `mlx5_0` to `mlx5_2` are up, and `mlx5_3` is unused.
    pub fn infiniband() -> Self {
        let sys = Self::empty();
        for nic in 0..4 {
            sys.add_nic(&format!("mlx5_{nic}"), "MT_0000000223", "InfiniBand", (nic < 3).then_some(200));
        }
        sys
    }

    /// Adds a NIC of one port, which is down if it has no rate in Gb/s.
    pub fn add_nic(&self, name: &str, model: &str, layer: &str, rate: Option<usize>) {
        let write = |file: &str, text: &str| self.write(&format!("class/infiniband/{name}/{file}"), text);
        write("board_id", model);
        write("ports/1/link_layer", layer);
        write("ports/1/state", if rate.is_some() { "4: ACTIVE" } else { "1: DOWN" });
        write("ports/1/rate", &format!("{} Gb/sec (4X)", rate.unwrap_or(10)));
        for counter in ["link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors"] {
            write(&format!("ports/1/counters/{counter}"), "2");
        }
    }

    /// `cxi0` is a Cassini 1, and `cxi1` a Cassini 2.
    pub fn slingshot() -> Self {
        let sys = Self::empty();
        sys.write("class/cxi/cxi0/device/port/link", "up");
        sys.write("class/cxi/cxi0/device/port/speed", "BS_200G");
        sys.write("class/cxi/cxi1/device/port/0/link/state", "up");
        sys.write("class/cxi/cxi1/device/port/0/link/speed", "ck400G");
        for nic in 0..2 {
            for counter in ["hni_pcs_uncorrected_cw", "hni_llr_tx_replay_event", "hni_llr_rx_replay_event"] {
                sys.write(
                    &format!("class/cxi/cxi{nic}/device/telemetry/{counter}"),
                    "90@1674414354.329651605",
                );
            }
        }
        sys
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        fs::write(self.path(file), format!("{text}\n")).unwrap();
    }

    /// Makes a file keep its text for one more reading, and hold `later` from then on.
    pub fn change_after_first_reading(self, file: &str, later: &str) -> Self {
        let path = self.path(file);
        let first = fs::read(&path).unwrap();
        let replacement = self.0.path().join("replacement");
        fs::write(&replacement, later).unwrap();
        fs::remove_file(&path).unwrap();
        Launch::of(["mkfifo"]).args([&path]).exits(0);
        thread::spawn(move || {
            // Opening a FIFO waits for its reader.
            let mut fifo = fs::File::options().write(true).open(&path).unwrap();
            fs::rename(replacement, path).unwrap();
            fifo.write_all(&first).unwrap();
        });
        self
    }

    pub fn under(&self, launch: Launch) -> Launch {
        launch.env("TPBENCH_SYSFS", self.0.path())
    }
}
