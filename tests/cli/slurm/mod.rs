//! tpbench and the files of `slurm/` under a real Slurm.

mod cluster;
mod guides;
mod health;
mod templates;

use std::{fs, time::Duration};

use self::cluster::Cluster;
use crate::daemons::wait_until;
use crate::{
    suite::{check_suite, check_summary},
    support::*,
};

#[test]
#[ignore = "needs Slurm"]
fn srun_gives_a_world_of_four() {
    let cluster = Cluster::shared();
    let ran = cluster.client(quick_cpu("").under("srun -n4")).exits(0);
    let report = check_suite(&ran, 4, "cpu");
    check_summary(&ran);
    assert_eq!(report["run"]["environment"]["SLURM_STEP_NUM_TASKS"], "4");
}

#[test]
#[ignore = "needs Slurm"]
fn the_hostlist_has_slurms_names_and_srun_takes_it() {
    let cluster = Cluster::shared();
    let faulty = quick_cpu("gemm --size 32 --inject nan:0 --format hostlist").under("srun --nodelist=n1 -n1");
    let bad = cluster.client(faulty).exits(1).stdout;
    assert_eq!(bad, "n1\n");
    let elsewhere = format!("srun --exclude={},n[3-4] printenv SLURMD_NODENAME", bad.trim());
    assert_eq!(cluster.client(Launch::of(elsewhere.split(' '))).exits(0).stdout, "n2\n");
}

#[test]
#[ignore = "needs Slurm"]
fn srun_without_an_mpi_plugin_is_refused() {
    let cluster = Cluster::shared();
    let apart = cluster.client(quick_cpu("").under("srun --mpi=none -n4")).exits(3);
    apart.says_once(&["4 tasks", "a world of 1", "--mpi="]);
    assert!(apart.saved().is_empty(), "{apart}");
}

#[test]
#[ignore = "needs Slurm"]
fn a_failure_on_one_rank_ends_the_step() {
    let cluster = Cluster::shared();
    let srun = |arguments| cluster.client(quick_cpu(arguments).under("srun -n4"));

    // Slurm kills the other ranks, and srun may give their status.
    let panicked = srun("--inject panic:2").run();
    assert_ne!(panicked.status, Some(0), "{panicked}");
    panicked.says_once(&["rank 2 ", "panic"]);
    assert_eq!(panicked.report()["run"]["complete"], false);

    assert_eq!(srun("gemm --size 32 --inject nan:3").exits(1).report()["run"]["outcome"], "failed");
    srun("--no-such-flag").exits(2).says_once(&["--no-such-flag"]);

    let killed = srun("tp --inject kill:1").alone().run();
    assert!(killed.status != Some(0) && killed.took < Duration::from_secs(10), "{:?}: {killed}", killed.took);
    assert_eq!(killed.report()["run"]["complete"], false);

    let stalled = srun("tp --inject stall:0 --timeout 1").alone().run();
    assert_ne!(stalled.status, Some(0), "{stalled}");
    stalled.says_once(&[": rank 0 on ", "did not arrive"]);
    assert_eq!(stalled.report()["run"]["outcome"], "timed_out");
}

/// scancel sends the signals that a time limit does, without the minute's wait.
#[test]
#[ignore = "needs Slurm"]
fn a_job_that_slurm_ends_leaves_its_finished_results() {
    let cluster = Cluster::shared();
    let endless = "gemm --device cpu --kernel best --size 16:9000:+1 --duration 0.05 --output r.json";
    let sbatch = format!("sbatch --parsable {}/slurm/generic.sbatch {endless}", templates::ROOT);
    let ran = templates::from_checkout(&cluster, &sbatch).env(CLOCK, "").exits(0);
    let path = ran.folder().join("r.json");
    wait_until("a result", || fs::read_to_string(&path).is_ok_and(|text| text.contains("passed")));
    cluster.ask(&format!("scancel {}", ran.stdout.trim()));
    cluster.wait_for(ran.stdout.trim());
    let report = read_json(&path);
    assert!(report["run"]["complete"] == false && report["results"][0]["status"] == "passed", "{report:#}");
}
