//! `doctor` on several hosts, and Cray MPICH on ranks that each see one GPU.

use serde_json::Value;

use crate::{
    stand_ins::{GpuNode, build},
    support::*,
};

/// With the name of Cray's GTL library, it makes any MPI look like Cray MPICH.
const CRAY: &str = r#"int sprintf(char *, const char *, ...);
int MPI_Get_library_version(char *text, int *length) { return *length = sprintf(text, "CRAY MPICH version 8.1"), 0; }"#;

/// `doctor` on ranks that first run `setup`, in which `$rank` is their number.
fn doctor(ranks: usize, setup: &str) -> Launch {
    let script = format!("rank=${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}; {setup}; exec $0 doctor --format json");
    Launch::of(["bash", "-c", &script]).args([binary()]).on_ranks(ranks)
}

fn items(ran: &Ran, name: &str) -> Vec<Value> {
    list(&ran.json()).iter().filter(|item| item["name"] == name).cloned().collect()
}

#[test]
fn doctor_names_the_hosts_that_differ_and_finds_nsys_by_its_variable() {
    let setup = "export TPBENCH_HOST=n$rank NSYS=./my-nsys; ((rank != 1)) || NSYS=./gone";
    let ran = doctor(3, setup).file("my-nsys", "").exits(0);
    let [usual, odd] = &items(&ran, "nsys")[..] else { panic!("{ran}") };
    assert!(usual["found"] == "./my-nsys (on n[0,2])" && usual.get("fix").is_none(), "{ran}");
    assert!(odd["found"] == "not found (on n1)" && odd["fix"].is_string(), "{ran}");
    assert!(!text(&items(&ran, "MPI")[0]["found"]).contains("(on "), "{ran}");
}

/// `doctor` shows the answer by which a run stages its buffers.
#[test]
fn cray_mpich_gets_no_gpu_buffers_while_a_control_group_hides_the_peers() {
    let node = GpuNode::new();
    let cray = build(CRAY, "", node.folder(), "libmpi_gtl_cuda.so");
    let is_staged_for_that = |state: &str, variables: &str| {
        let setup = format!("export LD_PRELOAD={} MPICH_GPU_SUPPORT_ENABLED=1 {variables}", cray.display());
        let item = items(&node.with_state(state, doctor(2, &setup)).exits(0), "CUDA-aware MPI").remove(0);
        item["found"] == "no" && text(&item["fix"]).contains("--gpu-bind=none")
    };
    assert!(is_staged_for_that("*.count=1", "CUDA_VISIBLE_DEVICES=0"));
    assert!(!is_staged_for_that("*.count=1", "CUDA_VISIBLE_DEVICES=0 MPICH_GPU_IPC_ENABLED=0"));
    assert!(!is_staged_for_that("", "CUDA_VISIBLE_DEVICES=$rank"));
    assert!(!is_staged_for_that("", ""));
}
