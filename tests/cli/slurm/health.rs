//! The prolog and the HealthCheckProgram, on a node whose GPUs are stand-ins.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use super::{cluster::Cluster, templates::ROOT};
use crate::{daemons::wait_until, stand_ins::GpuNode, support::*};

const FAULT: &str = "2.remap_failed=1";
const REASON: &str = "tpbench: row_remap: GPU 0000:30:00.0 has a failed row remap; replace it";

/// The scripts as a site installs them.
struct Installation {
    folder: TempDir,
    node: GpuNode,
}

impl Installation {
    fn new() -> Self {
        let installation = Self { folder: TempDir::new().unwrap(), node: GpuNode::new() };
        for script in ["health.sh", "prolog", "healthcheck"] {
            fs::copy(Path::new(ROOT).join("slurm").join(script), installation.path(script)).unwrap();
        }
        // slurmd runs the check as it starts, before the test knows the cluster's settings.
        fs::write(installation.path("health.conf"), "exit 0").unwrap();
        installation
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The stand-in cannot run a kernel, so all its GPUs are busy. `state` is added to that.
    fn configure(&self, cluster: &Cluster, state: &str, flags: &str) {
        let settings = format!(
            "cd {folder}; TPBENCH_BINARY={binary} TPBENCH_FLAGS=({flags}) TPBENCH_LOCK=lock PATH=$PATH:{path}
             export SLURM_CONF={slurm} STAND_IN_STATE='*.process=9000 {state}' TPBENCH_CACHE= TPBENCH_SYSFS=nowhere
             export LD_LIBRARY_PATH={libraries}:{others} TPBENCH_LIBRARY_PATH={libraries}
             logger() {{ echo \"$*\" >>log; }}",
            folder = self.folder.path().display(),
            binary = binary().display(),
            path = std::env::var("PATH").unwrap(),
            slurm = cluster.path("slurm.conf").display(),
            libraries = self.node.folder().display(),
            others = std::env::var("LD_LIBRARY_PATH").unwrap_or_default(),
        );
        fs::write(self.path("next.conf"), settings).unwrap();
        fs::rename(self.path("next.conf"), self.path("health.conf")).unwrap();
    }

    fn has_logged(&self, words: &str) -> bool {
        fs::read_to_string(self.path("log")).is_ok_and(|log| log.contains(words))
    }
}

fn state_and_reason(cluster: &Cluster) -> String {
    cluster.ask("sinfo --noheader --partition=test --format=%T,%E")
}

#[test]
#[ignore = "needs Slurm"]
fn the_prolog_drains_a_node_whose_job_has_a_faulty_gpu() {
    let site = Installation::new();
    let cluster = Cluster::start_with(1, &format!("Prolog={}\n", site.path("prolog").display()));
    let job = || cluster.client(Launch::of(["srun", "echo", "ran"])).run();

    site.configure(&cluster, FAULT, "--no-such-flag");
    assert!(job().stdout == "ran\n" && site.has_logged("status 2"));
    site.configure(&cluster, FAULT, "--expect-gpus 4");
    // This Slurm's GPUs have no device files, so it names none to the prolog.
    Launch::of([site.path("prolog")])
        .env("SLURM_JOB_GPUS", "0,3")
        .under("env --unset=CUDA_VISIBLE_DEVICES")
        .exits(0);
    let refused = job();
    assert!(refused.status != Some(0) && refused.stdout.is_empty(), "{refused}");
    wait_until("the drain", || state_and_reason(&cluster).starts_with("drained"));
    assert_eq!(state_and_reason(&cluster), format!("drained,{REASON}"));
}

#[test]
#[ignore = "needs Slurm"]
fn the_health_check_program_drains_a_faulty_node_and_keeps_an_earlier_reason() {
    let site = Installation::new();
    let program = site.path("healthcheck");
    let cluster =
        Cluster::start_with(1, &format!("HealthCheckProgram={}\nHealthCheckInterval=1\n", program.display()));
    site.configure(&cluster, FAULT, "");
    wait_until("the drain", || state_and_reason(&cluster).starts_with("drained"));
    assert_eq!(state_and_reason(&cluster), format!("drained,{REASON}"));

    cluster.ask("scontrol update NodeName=n1 State=DRAIN Reason=maintenance");
    Launch::of([program]).env("SLURMD_NODENAME", "n1").exits(1);
    assert_eq!(state_and_reason(&cluster), "drained,maintenance");
}
