//! The files of `slurm/`, with stand-ins for what only a site has.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use serde_json::Value;
use tempfile::TempDir;

use super::cluster::{CPUS, Cluster};
use crate::support::*;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const TINY: &str = "tp --device cpu --quick --iterations 2 --overlap none";

/// A command that submits jobs, away from the checkout.
pub fn from_checkout(cluster: &Cluster, command: &str) -> Launch {
    let launch = Launch::of(command.split_whitespace());
    cluster.client(launch).env("TPBENCH_ROOT", ROOT).env("TPBENCH_BINARY", binary())
}

/// A site's commands, which write their arguments and input to `calls` in the job's folder.
struct StandIns(TempDir);

impl StandIns {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        for (name, body) in [
            ("module", r#"echo "module $*" >>calls"#),
            ("nvidia-cuda-mps-control", r#"echo "mps ${1:-$(cat)} $CUDA_MPS_PIPE_DIRECTORY" >>calls"#),
        ] {
            fs::write(folder.path().join(name), format!("#!/bin/sh\n{body}\n")).unwrap();
            fs::set_permissions(folder.path().join(name), Permissions::from_mode(0o755)).unwrap();
        }
        Self(folder)
    }

    /// Submits a template, less the options of CSCS's plugin, and does not wait for the job.
    fn submit(&self, cluster: &Cluster, site: &str, options: &str, arguments: &str) -> Ran {
        let template = fs::read_to_string(format!("{ROOT}/slurm/{site}.sbatch")).unwrap();
        from_checkout(cluster, &format!("sbatch --parsable {options} job.sbatch {arguments}"))
            .file("job.sbatch", &template.replace("#SBATCH --uenv", "# --uenv"))
            .env("PATH", format!("{}:{}", self.0.path().display(), env::var("PATH").unwrap()))
            // A real `module` is a function, which would hide the stand-in.
            .env("BASH_FUNC_module%%", r#"() { command module "$@"; }"#)
            .env("BASH_ENV", "")
            // As every shell on Daint has it.
            .env("MPICH_GPU_SUPPORT_ENABLED", "1")
            .exits(0)
    }
}

fn read(ran: &Ran, name: &str) -> String {
    fs::read_to_string(ran.folder().join(name)).unwrap_or_default()
}

fn log(submitted: &Ran) -> String {
    read(submitted, &format!("tpbench-{}.out", submitted.stdout.trim()))
}

#[track_caller]
fn report_of(submitted: &Ran, ranks: usize) -> Value {
    assert!(log(submitted).contains("PASSED"), "{submitted}-- the job's log\n{}", log(submitted));
    let report = submitted.passed_report();
    assert_eq!(list(&report["ranks"]).len(), ranks);
    assert_eq!(report["run"]["environment"]["SLURM_JOB_ID"], submitted.stdout.trim());
    report
}

#[test]
#[ignore = "needs Slurm"]
fn every_template_runs_one_rank_per_gpu_with_its_settings() {
    let sites = [
        ("alps", "normal", CPUS / 4, "", ("MPICH_GPU_SUPPORT_ENABLED", "0")),
        ("generic", "test", CPUS / 4, "", ("SLURM_JOB_NAME", "tpbench")),
        ("jupiter", "booster", 72, "OpenMPI", ("SLURM_JOB_NAME", "tpbench")),
        ("juwels-booster", "booster", 12, "OpenMPI", ("SLURM_JOB_NAME", "tpbench")),
        ("leonardo", "boost_usr_prod", 8, "openmpi", ("SLURM_JOB_NAME", "tpbench")),
        ("marenostrum5", "acc", 20, "nvidia-hpc-sdk", ("SLURM_MPI_TYPE", "pmix")),
        ("perlmutter", "test", 32, "craype-accel-nvidia80", ("MPICH_OFI_NIC_POLICY", "GPU")),
    ];
    let templates = glob::glob(&format!("{ROOT}/slurm/*.sbatch")).unwrap();
    assert_eq!(templates.count(), sites.len(), "a template has no test");
    let (cluster, stand_ins) = (Cluster::shared(), StandIns::new());
    let jobs = sites.map(|(site, ..)| stand_ins.submit(&cluster, site, "", TINY));
    let lost = stand_ins.submit(&cluster, "generic", "--export=ALL,TPBENCH_ROOT=", TINY);
    let unbuilt = stand_ins.submit(&cluster, "generic", "--export=ALL,TPBENCH_BINARY=./absent", TINY);
    for job in jobs.iter().chain([&lost, &unbuilt]) {
        cluster.wait_for(job.stdout.trim());
    }

    for ((site, partition, cpus, module, (name, value)), job) in sites.into_iter().zip(&jobs) {
        let environment = &report_of(job, 4)["run"]["environment"];
        assert_eq!(environment["SLURM_JOB_PARTITION"], partition, "{site}");
        assert_eq!(environment["SLURM_GPUS_ON_NODE"], "4", "{site}");
        assert_eq!(environment["SLURM_CPUS_PER_TASK"], cpus.to_string(), "{site}");
        assert_eq!(environment[name], value, "{site}");
        let calls = read(job, "calls");
        assert!(calls.contains(module) && calls.is_empty() == module.is_empty(), "{site}: {calls}");
    }
    assert!(log(&lost).contains("TPBENCH_ROOT: set it to the checkout"), "{}", log(&lost));
    assert!(log(&unbuilt).contains("there is no program ./absent"), "{}", log(&unbuilt));
}

#[test]
#[ignore = "needs Slurm"]
fn mps_runs_once_per_node_around_all_its_ranks() {
    let (cluster, stand_ins) = (Cluster::shared(), StandIns::new());
    let options = format!("--ntasks-per-node=8 --export=ALL,TPBENCH_WRAPPER={ROOT}/slurm/mps");
    let job = stand_ins.submit(&cluster, "generic", &options, &format!("{TINY} --share-gpu"));
    cluster.wait_for(job.stdout.trim());
    let report = report_of(&job, 8);
    let pipes = text(&report["run"]["environment"]["CUDA_MPS_PIPE_DIRECTORY"]);
    assert_eq!(read(&job, "calls"), format!("mps -d {pipes}\nmps quit {pipes}\n"));
    assert!(!Path::new(pipes).exists());
}

/// The reports of a series, in the order of its lines `job ID: PATH`, once its jobs have ended.
fn reports(cluster: &Cluster, series: &Ran) -> Vec<Value> {
    let report = |line: &str| {
        let (job, path) = line.strip_prefix("job ").unwrap().split_once(": ").unwrap();
        cluster.wait_for(job);
        let log = read(series, &path.replace(".json", ".out"));
        assert!(log.contains("PASSED"), "{series}-- the job's log\n{log}");
        read_json(&series.folder().join(path))
    };
    series.stdout.lines().map(report).collect()
}

#[test]
#[ignore = "needs Slurm"]
fn a_sweep_grows_over_nodes_and_acceptance_visits_each() {
    let cluster = Cluster::shared();
    let series = |script: &str, list: &str| {
        let template = format!("{ROOT}/slurm/generic.sbatch");
        from_checkout(
            &cluster,
            &format!("{ROOT}/slurm/{script} {template} {list} --ntasks-per-node=2 -- {TINY}"),
        )
        // The nodes are one host, whose shared memory they must not both claim.
        .env("OMPI_MCA_btl", "self,tcp")
        .env("OMPI_MCA_btl_tcp_if_include", "lo")
    };
    let (sweep, acceptance) = (series("sweep", "1,2").exits(0), series("acceptance", "n[9,1-2]").exits(3));

    let widths = reports(&cluster, &sweep)
        .iter()
        .map(|report| count(&report["results"][0]["rank_count"]))
        .collect::<Vec<_>>();
    assert_eq!(widths, [2, 4]);
    let node = |report: &Value| text(&report["run"]["environment"]["SLURM_JOB_NODELIST"]).to_owned();
    assert_eq!(reports(&cluster, &acceptance).iter().map(node).collect::<Vec<_>>(), ["n1", "n2"]);
    assert!(acceptance.stderr.contains("sbatch failed for n9:"), "{acceptance}");
    assert_eq!(tpbench("report --strict --format hostlist").args(acceptance.saved()).exits(1).stdout, "n9\n");

    let refused = series("sweep", "1-4").exits(3);
    assert!(refused.stderr.contains("1-4 is not a list of node counts") && refused.saved().is_empty());
}

#[test]
#[ignore = "needs ReFrame"]
fn the_reframe_check_asks_slurm_for_the_gpus_and_cores() {
    let partition = serde_json::json!({
        "name": "gpu", "scheduler": "slurm", "launcher": "srun", "environs": ["builtin"], "processor": {"num_cpus": 288}
    });
    let site =
        serde_json::json!({"systems": [{"name": "test", "hostnames": [".*"], "partitions": [partition]}]});
    let ran = Launch::of(["python3", "-c", "from reframe.frontend.cli import main; main()"])
        .args("-C site.yaml --system test -c check.py --dry-run --report-file run.json".split(' '))
        .env("RFM_ENABLE_RESULTS_STORAGE", "0")
        .file("site.yaml", &site.to_string())
        .file("check.py", include_str!("../../../scripts/monitoring/reframe_check.py"))
        .exits(0);
    let script = read(&ran, "stage/test/gpu/builtin/Tpbench/rfm_job.sh");
    for option in
        ["--gpus-per-node=4", "--cpus-per-task=72", "--exclusive", "--cpu-bind=none --gpu-bind=none"]
    {
        assert!(script.contains(option), "no {option} in\n{script}\n{ran}");
    }
}
