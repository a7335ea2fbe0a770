//! `tpbench health`: its line, its status, and what it does about hangs, crashes and busy GPUs.

use std::{fs, time::Duration};

use itertools::Itertools;

use super::{line, saved};
use crate::{
    stand_ins::{GpuNode, Sysfs, build},
    support::*,
};

const NO_MPI: &str = "void _exit(int); int MPI_Init_thread(void) { _exit(99); }";

fn on_cpu(flags: &str) -> Launch {
    quick_cpu(&format!("health {flags}")).env("TPBENCH_SYSFS", "nowhere")
}

/// The GPUs on which the stand-in driver has made a context.
fn contexts(ran: &Ran) -> Vec<String> {
    let log = fs::read_to_string(ran.folder().join("contexts")).unwrap_or_default();
    log.lines().filter_map(|line| line.split(' ').nth(1)).map(str::to_owned).sorted().dedup().collect()
}

#[test]
fn a_node_without_gpus_has_its_cpu_and_memory_checked_without_mpi() {
    let folder = tempfile::tempdir().unwrap();
    let no_mpi = build(NO_MPI, "", folder.path(), "no_mpi.so");
    tpbench("topo --device cpu").env("LD_PRELOAD", &no_mpi).exits(99);
    let ran = on_cpu("").env("LD_PRELOAD", &no_mpi).exits(0);
    assert!(line(&ran).starts_with("tpbench: ok: the CPU and memory passed 4 tests in "), "{ran}");
    assert!(line(&ran).ends_with("(cannot be read): host_ecc [scripted_clock]"), "{ran}");
    assert!(ran.stderr.is_empty() && fs::read_dir(ran.folder()).unwrap().count() == 0, "{ran}");
}

#[test]
fn ranks_work_together_and_the_report_is_saved_on_request() {
    let report = saved(&on_cpu("--ranks-per-device 3 --output r.json --tag rack=7").exits(0));
    assert!(report["run"]["outcome"] == "passed" && report["run"]["tags"]["rack"] == "7", "{report:#}");
    let benchmarks = list(&report["results"]).iter().map(|result| text(&result["benchmark"])).collect_vec();
    assert_eq!(benchmarks, ["gemm", "gemm", "stream", "memtest"]);
    assert!(list(&report["results"]).iter().all(|result| result["members"] == "0-2"), "{report:#}");
    with_files("report", &[report]).exits(0);
}

#[test]
fn a_wrong_result_or_a_hang_fails_the_node_and_a_crash_leaves_it_unchecked() {
    let faults = [
        ("nan", 1, "wrong_result: gave a wrong result in gemm/cpu/best/fp32/nt/384x384x384/burst"),
        ("bitflip", 1, "wrong_result: gave a wrong result in memtest/"),
        ("error", 3, "failed while running gemm/"),
        ("panic", 3, "asked for this panic"),
        ("kill", 3, "crashed while running gemm/"),
        ("dead", 1, "failed while starting: --inject"),
        ("stall --timeout 2 --start-timeout 30", 1, "hung for 2 s while running gemm/"),
    ];
    for (fault, status, words) in faults {
        let (fault, flags) = fault.split_once(' ').unwrap_or((fault, ""));
        let ran = on_cpu(&format!("--ranks-per-device 2 --inject {fault}:1 {flags} --output r.json"))
            .alone()
            .exits(status);
        assert!(line(&ran).contains(words) && line(&ran).contains(" [drill]"), "{ran}");
        let report = saved(&ran);
        assert_eq!(report["run"]["outcome"], if status == 1 { "failed" } else { "incomplete" });
        assert!(
            words.starts_with("wrong") || counts(&report["run"]["lost"][0]["ranks"]) == [1],
            "{report:#}"
        );
    }
}

#[test]
fn a_rate_under_the_sites_table_is_measured_again_and_fails() {
    let table = "device,case,threads,published,floor,source\n*,gemm/*/fp64/*,,900T,0.9,our acceptance run\n";
    let ran = on_cpu("--expected site.csv --output r.json").file("site.csv", table).exits(1);
    assert!(line(&ran).starts_with("tpbench: below_expectation: "), "{ran}");
    let report = saved(&ran);
    let repeated = list(&report["results"]).iter().filter(|result| result.get("rechecks").is_some());
    let [result] = repeated.collect::<Vec<_>>()[..] else { panic!("{report:#}") };
    assert!(text(&result["case"]).contains("/fp64/") && list(&result["rechecks"]).len() == 5, "{result:#}");
}

#[test]
fn a_report_that_cannot_be_saved_does_not_hide_the_verdict() {
    let ran = on_cpu("--passive --expect-gpus 4 --output file/r.json").file("file", "").exits(1);
    assert!(line(&ran).contains("has 0 GPUs, where 4 are expected"), "{ran}");
    ran.says_once(&["cannot write the report"]);
}

#[test]
fn several_checks_on_one_node_are_refused() {
    let ran = Sysfs::empty().under(tpbench("health")).env("OMPI_COMM_WORLD_LOCAL_SIZE", "4").exits(2);
    ran.says_once(&["once per node"]);
}

#[test]
fn a_gpu_that_hangs_is_named_within_the_limit() {
    let node = GpuNode::new();
    let hung = node
        .with_state("", tpbench("health --timeout 1 --start-timeout 30").alone())
        .env("STAND_IN_HUNG", "2")
        .exits(1);
    assert_eq!(line(&hung), "tpbench: GPU 0000:30:00.0 hung for 1 s while starting");
    assert!(hung.took < Duration::from_secs(10), "{:?}", hung.took);
    let mute = node
        .with_state("3.recovery=-1000", tpbench("health --timeout 1 --start-timeout 30").alone())
        .exits(1);
    assert_eq!(line(&mute), "tpbench: the check hung for 1 s while reading the state of GPU 0000:40:00.0");
}

#[test]
fn a_gpu_that_is_dead_lost_or_missing_fails() {
    let node = GpuNode::new();
    let dead = node.with_state("", tpbench("health")).env("STAND_IN_DEAD", "1").exits(1);
    assert!(line(&dead).starts_with("tpbench: GPU 0000:20:00.0 failed while starting"), "{dead}");
    let lost = node.with_state("3.handle=-15", tpbench("health")).exits(1);
    assert!(line(&lost).contains("gpu_lost: a GPU has fallen off the bus"), "{lost}");
    let three = |state| {
        node.with_state(
            state,
            tpbench("health --passive --expect-gpus 4").under("env CUDA_VISIBLE_DEVICES=0,1,2"),
        )
    };
    assert!(line(&three("*.count=3").exits(1)).contains("has 3 GPUs, where 4 are expected"));
    // A prolog sees only its job's GPUs, and NVML counts the others.
    assert!(line(&three("").exits(0)).ends_with("3 GPU(s)"));
}

/// The stand-in cannot run a kernel, so a GPU that is tested is unchecked.
#[test]
fn a_busy_gpu_gets_only_the_passive_checks() {
    let node = GpuNode::new();
    let all = node.with_state("*.process=9000", tpbench("health")).exits(0);
    assert!(
        line(&all).ends_with("only passive checks of 4 GPU(s) in use") && contexts(&all).is_empty(),
        "{all}"
    );
    // A container hides the process on GPU 2.
    let some = node.with_state("0.process=9000 2.used=9000", tpbench("health")).exits(3);
    assert_eq!(contexts(&some), ["gpu=1", "gpu=3"]);
    // In exclusive mode even an idle MPS server keeps others out, and in prohibited mode nobody gets in.
    let reserved = node.with_state("*.mode=3 3.mode=2 0.process=30 1.process=30", tpbench("health")).exits(3);
    assert_eq!(contexts(&reserved), ["gpu=2"]);
    let faulty = node.with_state("*.process=9000 2.remap_failed=1", tpbench("health")).exits(1);
    assert!(line(&faulty).contains("0000:30:00.0 has a failed row remap"), "{faulty}");
}

#[test]
fn compiling_is_no_hang() {
    let node = GpuNode::new();
    let launch = tpbench("health --timeout 1.5 --start-timeout 30").under("env CUDA_VISIBLE_DEVICES=0");
    let ran = node.with_state("", launch).env("STAND_IN_COMPILING", "2").alone().exits(3);
    assert!(line(&ran).contains("failed while running gemm/cuda/best/bf16"), "{ran}");
}

#[test]
fn a_gpu_that_tpbench_cannot_test_is_neither_a_pass_nor_a_fault() {
    let node = GpuNode::new();
    let old = |state| node.with_state(state, tpbench("health")).env("STAND_IN_CAPABILITY", "70");
    assert!(
        line(&old("").exits(3))
            .starts_with("tpbench: UNCHECKED: the Stand-in GPU has compute capability 7.0")
    );
    old("0.remap_failed=1").exits(1);
}
