//! `doctor`, `exec`, completions and help.

use itertools::Itertools;
use serde_json::Value;

use crate::{stand_ins::GpuNode, support::*};

/// Asserts what `doctor` has found for an item, and gives its fix, which is empty if nothing lacks.
#[track_caller]
fn fix_for<'a>(items: &'a Value, name: &str, found: &str) -> &'a str {
    let item = list(items)
        .iter()
        .find(|item| item["name"] == name)
        .unwrap_or_else(|| panic!("no {name}: {items:#}"));
    assert!(text(&item["found"]).contains(found), "{item:#}");
    item.get("fix").map_or("", text)
}

#[test]
fn doctor_lists_what_a_gpu_node_has() {
    let node = GpuNode::new();
    let launch = tpbench("doctor --format json").file("nsys", "").under("env -u NSYS -u NCU PATH=.");
    let items = node.with_state("", launch).on_ranks(2).exits(0).json();
    for (name, found) in [
        ("MPI", "MPI"),
        ("CUDA driver", "12.8"),
        ("NVRTC", "12.99"),
        ("NVML", "570.1"),
        ("GPUs", "4 x Stand-in GPU"),
        ("GPU binding", "4 visible"),
        ("launcher", "2 rank(s), 2 here"),
        ("nsys", "./nsys"),
    ] {
        assert_eq!(fix_for(&items, name, found), "", "{name}");
    }
    assert!(fix_for(&items, "ncu", "not found").contains("Nsight Compute"));
    // These depend on the machine.
    for name in ["CUDA-aware MPI", "NCCL", "topology", "CPU binding", "GPU counters"] {
        fix_for(&items, name, "");
    }
}

#[test]
fn doctor_gives_the_fix_for_a_bad_launch() {
    let node = GpuNode::new();
    let seeing = |gpus: &str| {
        let launch = tpbench("doctor --format json").under(&format!("env CUDA_VISIBLE_DEVICES={gpus}"));
        node.with_state("", launch).on_ranks(2).exits(0).json()
    };
    assert!(fix_for(&seeing(""), "GPUs", "").contains("--gpus-per-node"));
    assert!(fix_for(&seeing("0"), "GPU binding", "1 visible").contains("--gpu-bind=none"));
    assert!(tpbench("doctor").exits(0).stdout.contains("LACK  launcher"));
}

#[test]
fn exec_gives_each_rank_the_cpus_that_tpbench_would_take() {
    let placed = tpbench("topo --device cpu --format json").on_ranks(2).exits(0).json();
    let expected = list(&placed["ranks"]).iter().map(|rank| text(&rank["cpus"])).sorted().collect_vec();
    let ran = tpbench("exec --device cpu -- grep Cpus_allowed_list /proc/self/status").on_ranks(2).exits(0);
    assert_eq!(
        ran.stdout.lines().filter_map(|line| line.split_whitespace().last()).sorted().collect_vec(),
        expected
    );
}

#[test]
fn exec_leaves_mpi_and_the_exit_status_to_the_program() {
    let ran = tpbench("exec --device cpu --")
        .args([binary()])
        .args("gemm --device cpu --quick --size 32".split(' '))
        .on_ranks(2)
        .exits(0);
    assert_eq!(list(&ran.passed_report()["ranks"]).len(), 2);
    tpbench("exec --device cpu -- sh -c").args(["exit 7"]).exits(7);
    tpbench("exec --device cpu -- no-such-program").exits(2).says_once(&["no-such-program", "PATH"]);
}

#[test]
fn exec_exports_the_nic_of_the_report_or_says_that_there_is_none() {
    let placed = tpbench("topo --device cpu --format json").exits(0).json();
    let launch = tpbench("exec --device cpu --export-nic PORT={}:1 -- printenv PORT");
    match placed["ranks"][0].get("nearest_nic") {
        Some(nic) => assert_eq!(launch.exits(0).stdout, format!("{}:1\n", text(nic))),
        None => launch.exits(3).says_once(&["--export-nic"]),
    }
}

#[test]
fn completions_load_in_bash_and_every_example_in_the_help_parses() {
    let script = tpbench("completions bash").exits(0).stdout;
    assert!(
        Launch::of(["bash", "-c", ". ./script; complete -p tpbench"])
            .file("script", &script)
            .exits(0)
            .stdout
            .contains("tpbench")
    );
    for command in ["gemm", "stream", "copy", "p2p", "collective", "tp", "scale", "burn"] {
        let help = tpbench(&format!("{command} --help")).exits(0).stdout;
        let example = help.rsplit_once("srun -n4 tpbench").unwrap_or_else(|| panic!("{help}")).1;
        assert!(tpbench(&format!("{example} --help")).exits(0).stdout.contains("Usage"));
    }
}
