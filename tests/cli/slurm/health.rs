//! The prolog and the HealthCheckProgram, on a node whose GPUs are stand-ins.

use std::{
    fs,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use tempfile::TempDir;

use super::{cluster::Cluster, templates::ROOT};
use crate::{
    daemons::{Daemons, wait_until},
    health::stopped::{assert_keeps_the_fault, stopped},
    stand_ins::GpuNode,
    support::*,
};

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
        // The device files are numbered against the order of the PCI bus.
        for gpu in 0..4 {
            let uuid = [8, 4, 4, 4, 12].map(|digits| gpu.to_string().repeat(digits)).join("-");
            let folder = installation.path(&format!("gpus/0000:{}0:00.0", gpu + 1));
            fs::create_dir_all(&folder).unwrap();
            fs::write(
                folder.join("information"),
                format!("GPU UUID: \t GPU-{uuid}\nDevice Minor: \t {}\n", 3 - gpu),
            )
            .unwrap();
        }
        // slurmd runs the check as it starts, before the test knows the cluster's settings.
        fs::write(installation.path("health.conf"), "exit 0").unwrap();
        installation
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The stand-in cannot run a kernel, so all its GPUs are busy unless `state` says otherwise.
    /// Of the machine's job steps, the scripts see only this cluster's.
    fn configure(&self, cluster: &Cluster, state: &str, flags: &str) {
        let slurm = fs::read_to_string(cluster.path("slurm.conf")).unwrap();
        let first_job = slurm.lines().find_map(|line| line.strip_prefix("FirstJobId=")).unwrap();
        let own_jobs = format!("{}[0-9]{{3}}", &first_job[..first_job.len() - 3]);
        let settings = format!(
            "cd {folder}; TPBENCH_BINARY={binary} TPBENCH_FLAGS=({flags}) TPBENCH_LOCK=lock PATH=$PATH:{path}
             export SLURM_CONF={slurm} STAND_IN_STATE='{state} *.process=9000' TPBENCH_CACHE= TPBENCH_SYSFS=nowhere
             export LD_LIBRARY_PATH={libraries}:{others} TPBENCH_LIBRARY_PATH={libraries}
             TPBENCH_GPU_FOLDER=gpus
             pgrep() {{ command pgrep \"$@\" | grep -E 'infinity|\\[{own_jobs}\\.'; }}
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

    /// The GPUs that have been tested since the last call.
    fn tested(&self) -> Vec<String> {
        let log = fs::read_to_string(self.path("contexts")).unwrap_or_default();
        fs::write(self.path("contexts"), "").unwrap();
        log.lines().filter_map(|line| line.split(' ').nth(1)).map(str::to_owned).sorted().dedup().collect()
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
    // This Slurm's GPUs are plain files, so it names none to the prolog itself. Its first is the last on the bus.
    let with_gpu = || {
        let variables = "env SLURMD_NODENAME=n1 SLURM_JOB_GPUS=0 CUDA_VISIBLE_DEVICES=0";
        Launch::of([site.path("prolog")]).under(variables).exits(0)
    };
    with_gpu();
    assert!(site.has_logged("a leftover process holds"));
    site.configure(&cluster, &format!("{FAULT} *.process=0"), "--expect-gpus 4");
    with_gpu();
    assert_eq!(site.tested(), ["gpu=3"]);
    site.configure(&cluster, FAULT, "--expect-gpus 4");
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

#[test]
#[ignore = "needs Slurm"]
fn the_periodic_check_tests_an_idle_node_beside_a_permanent_slurmstepd() {
    let site = Installation::new();
    let cluster = Cluster::start_with(1, "");
    site.configure(&cluster, "*.process=0", "");
    let mut permanent = Daemons::new(site.folder.path());
    permanent.spawn("slurmstepd", "infinity", &[]);
    let steps = || cluster.ask("pgrep --list-full --exact slurmstepd");
    wait_until("the permanent slurmstepd", || steps().contains("infinity"));
    let check = || Launch::of([site.path("healthcheck")]).env("SLURMD_NODENAME", "n1").exits(0);
    check();
    assert_eq!(site.tested(), ["gpu=0", "gpu=1", "gpu=2", "gpu=3"]);

    let submit = Launch::of(["sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 300"]);
    let job = cluster.client(submit).exits(0).stdout.trim().to_owned();
    wait_until("the job's step", || steps().contains(&format!("[{job}.")));
    check();
    cluster.ask(&format!("scancel {job}"));
    assert_eq!(site.tested(), [""; 0]);
}

#[test]
#[ignore = "needs Slurm"]
fn a_burn_on_several_nodes_that_is_cancelled_lists_only_its_culprit() {
    let cluster = Cluster::start_with(3, "");
    let srun =
        format!("SLURM_CONF={} srun --nodes=3 --kill-on-bad-exit=1", cluster.path("slurm.conf").display());
    let ran = stopped(&srun, "burn --device cpu --size 45 --inject bitflip:1", "TERM");
    assert_eq!(
        assert_keeps_the_fault(&ran, 1, "FLOP/s"),
        serde_json::json!(["suspect", "faulty", "suspect"])
    );
}

#[test]
#[ignore = "needs Slurm"]
fn a_template_warns_of_a_duration_that_its_time_limit_cuts_short() {
    let cluster = Cluster::start_with(1, "");
    let log_of = |duration: &str| {
        let salloc = "salloc --time=2 --nodes=1 --ntasks-per-node=1 --cpus-per-task=1".split(' ');
        // The error ends the run before its first case.
        let arguments = format!("memtest --device cpu --bytes 1K --inject error:0 --duration {duration}");
        let launch =
            Launch::of(salloc).args([Path::new(ROOT).join("slurm/launch")]).args(arguments.split(' '));
        cluster.client(launch).env("TPBENCH_BINARY", binary()).run().stderr
    };
    let [short, long] = ["10s", "1m"].map(log_of);
    assert!(short.contains("--inject asked") && !short.contains("--time"), "{short}");
    assert!(long.contains("needs over 180 s") && long.contains("raise sbatch's --time"), "{long}");
}
