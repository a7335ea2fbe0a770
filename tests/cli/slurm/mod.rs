//! tpbench and its sbatch template under a real Slurm.

mod cluster;

use std::fs;

use self::cluster::Cluster;
use crate::{
    suite::{check_suite, check_summary},
    support::*,
};

#[test]
#[ignore = "needs Slurm"]
fn srun_gives_a_world_of_four() {
    let cluster = Cluster::start();
    let ran = cluster.client(quick_cpu("").under("srun -n4")).exits(0);
    let report = check_suite(&ran, 4, "cpu");
    check_summary(&ran);
    assert_eq!(report["run"]["environment"]["SLURM_STEP_NUM_TASKS"], "4");
}

#[test]
#[ignore = "needs Slurm"]
fn a_failure_on_one_rank_ends_the_step() {
    let cluster = Cluster::start();
    let srun = |arguments| cluster.client(quick_cpu(arguments).under("srun -n4"));

    // Slurm kills the other ranks, and srun may give their status.
    let panicked = srun("--inject panic:2").run();
    assert_ne!(panicked.status, Some(0), "{panicked}");
    panicked.says_once(&["rank 2 ", "panic"]);
    assert_eq!(panicked.report()["run"]["complete"], false);

    assert_eq!(srun("gemm --size 32 --inject nan:3").exits(1).report()["run"]["outcome"], "failed");
    srun("--no-such-flag").exits(2).says_once(&["--no-such-flag"]);
}

#[test]
#[ignore = "needs Slurm"]
fn the_generic_template_runs_one_rank_a_gpu() {
    let cluster = Cluster::start();
    let submit =
        Launch::of("sbatch --wait --parsable job.sbatch --device cpu --quick --iterations 2".split(' '))
            .file("job.sbatch", include_str!("../../../slurm/generic.sbatch"))
            .env("TPBENCH_BINARY", binary());
    let ran = cluster.client(submit).run();
    let job = ran.stdout.trim();
    let log = fs::read_to_string(ran.folder().join(format!("tpbench-{job}.out"))).unwrap_or_default();
    assert!(ran.status == Some(0) && log.contains("PASSED"), "{ran}-- the job's log\n{log}");

    let environment = &check_suite(&ran, 4, "cpu")["run"]["environment"];
    assert_eq!(environment["SLURM_JOB_ID"], job);
    assert_eq!(environment["SLURM_GPUS_ON_NODE"], "4");
    assert_eq!(environment["SLURM_CPUS_PER_TASK"], (cluster::CPUS / 4).to_string());
}
