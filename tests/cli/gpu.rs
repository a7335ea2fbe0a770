//! The GEMM on a GPU. `scripts/test-gpu` runs these; all of them use just the first visible GPU.

use std::env;

use itertools::Itertools;
use serde_json::Value;

use crate::{
    injection::{FAULTS, drill, wrong_in_layer},
    layer::check_layers,
    overlap::{EVERY_LAYER, check_every_layer, check_pop},
    suite::{check_suite, check_summary},
    support::*,
};

pub fn on_first_gpu(arguments: &str) -> Launch {
    let visible = env::var("CUDA_VISIBLE_DEVICES").unwrap_or_else(|_| "0".to_owned());
    tpbench(arguments).env("CUDA_VISIBLE_DEVICES", visible.split(',').next().unwrap())
}

pub fn quick_gpu(arguments: &str) -> Launch {
    on_first_gpu(&format!("{arguments} --device cuda --quick --iterations 1 --warmup 0 --timeout 30"))
}

/// The suite's layers, all of which must have passed.
fn layers(report: &Value) -> Vec<&Value> {
    let layers = [results_of(report, "tp"), results_of(report, "scale")].concat();
    layers.iter().for_each(|layer| assert_eq!(layer["status"], "passed", "{layer:#}"));
    layers
}

#[test]
#[ignore = "needs a GPU"]
fn the_suite_passes_with_the_layer_on_our_kernel() {
    let ran = quick_gpu("").on_ranks(1).exits(0);
    let report = check_suite(&ran, 1, "cuda");
    check_summary(&ran);
    let device = &report["ranks"][0]["device"];
    assert!(!text(&device["uuid"]).is_empty() && !text(&device["pci"]).is_empty(), "{device:#}");
    assert!(list(&report["results"]).iter().all(|result| !has_label(result, "shared_gpu")), "{ran}");
    let health = &report["ranks"][0]["health"];
    assert!(health["ecc_uncorrected"] == 0, "{health:#}");
    let layers = layers(&report);
    if device["compute_capability"] != "9.0" {
        return say_skipped("only compute capability 9.0 has wgmma, so the layer's kernel is not checked");
    }
    for layer in layers {
        assert_eq!(layer["resolved"]["kernel"], "wgmma", "{layer:#}");
    }
}

fn suite_passes_on_a_shared_gpu(ranks: usize) {
    let report = check_suite(&quick_gpu("--share-gpu").on_ranks(ranks).exits(0), ranks, "cuda");
    assert!(list(&report["ranks"]).iter().map(|rank| &rank["device"]["uuid"]).all_equal());
    for layer in layers(&report) {
        assert!(has_label(layer, "shared_gpu"), "{layer:#}");
        assert!(layer["params"]["comm"] == "nccl", "{layer:#}");
        check_pop(layer, "cuda");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn two_ranks_share_the_gpu_over_nccl() {
    suite_passes_on_a_shared_gpu(2);
}

#[test]
#[ignore = "needs a GPU"]
fn four_ranks_share_the_gpu_over_nccl() {
    suite_passes_on_a_shared_gpu(4);
}

#[test]
#[ignore = "needs a GPU"]
fn sharing_is_refused_without_the_flag() {
    let ran = quick_gpu("").on_ranks(2).exits(3);
    ran.says_once(&["--share-gpu"]);
    assert!(ran.saved().is_empty(), "{ran}");
}

#[test]
#[ignore = "needs a GPU"]
fn ragged_layers_are_right_on_three_ranks() {
    let report = quick_gpu("tp --tokens 37 --hidden 75 --ffn 2,401 --overlap none,fused --share-gpu")
        .on_ranks(3)
        .passes();
    check_layers(&report, 3, &[2, 401]);
}

#[test]
#[ignore = "needs a GPU"]
fn gemm_fails_every_drill() {
    for fault in FAULTS {
        let launch = quick_gpu("gemm --size 256 --dtype bf16 --kernel naive,best,cublas");
        assert_eq!(drill(launch, &format!("{fault}:0"), |_| vec![0]).len(), 3);
    }
}

/// Connecting NCCL takes seconds, so only the fault that must spread has a second rank.
#[test]
#[ignore = "needs a GPU"]
fn the_layer_fails_every_drill() {
    for fault in FAULTS {
        let rank = usize::from(fault == "drop");
        let launch =
            quick_gpu("tp --layer column --tokens 128 --hidden 128 --ffn 256 --overlap none --share-gpu");
        let wrong = |result: &Value| wrong_in_layer(fault, rank, result);
        drill(launch.on_ranks(rank + 1), &format!("{fault}:{rank}"), wrong);
    }
}

const OVERLAPS: [&str; 4] = ["none", "backward", "chunked", "fused"];
/// Parts of a fused GEMM then end inside tiles.
const UNEVEN: &str = "--tokens 600 --hidden 136 --ffn 301 --overlap none,backward,chunked,fused --chunks 2";

fn every_layer_is_right_on_a_shared_gpu(ranks: usize) {
    let report = quick_gpu(&format!("tp {EVERY_LAYER} {UNEVEN} --share-gpu")).on_ranks(ranks).passes();
    check_every_layer(&report, ranks, &OVERLAPS);
    for result in results_of(&report, "tp") {
        let fused = result["params"]["overlap"] == "fused";
        assert_eq!(result["resolved"]["comm"], if fused { "ipc" } else { "nccl" });
        let products = if result["params"]["layer"] == "mlp" { 6 } else { 3 };
        assert!(!fused || result["resolved"]["gemm_launches"] == products, "{result:#}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_layer_is_right_on_two_ranks() {
    every_layer_is_right_on_a_shared_gpu(2);
}

#[test]
#[ignore = "needs a GPU"]
fn every_layer_is_right_on_three_ranks() {
    every_layer_is_right_on_a_shared_gpu(3);
}

#[test]
#[ignore = "needs a GPU"]
fn every_layer_is_right_on_four_ranks() {
    every_layer_is_right_on_a_shared_gpu(4);
}

#[test]
#[ignore = "needs a GPU"]
fn every_emulated_layer_is_right() {
    check_every_layer(
        &quick_gpu(&format!("tp {EVERY_LAYER} {UNEVEN} --emulate-ranks 3")).passes(),
        3,
        &OVERLAPS,
    );
}

/// Large enough for several tiles per block, and for epilogues to be fused.
fn fused_overlap_is_right(flags: &str, ranks: usize) {
    let layer = "tp --sequence-parallel --tokens 4100 --hidden 1500 --ffn 6001 --overlap fused";
    let report = quick_gpu(&format!("{layer} {flags}")).on_ranks(ranks).passes();
    results_of(&report, "tp").iter().for_each(|result| assert_eq!(result["status"], "passed", "{result:#}"));
}

#[test]
#[ignore = "needs a GPU"]
fn fused_overlap_is_right_with_fused_epilogues() {
    fused_overlap_is_right("--share-gpu", 2);
}

#[test]
#[ignore = "needs a GPU"]
fn fused_overlap_is_right_on_other_kernels() {
    fused_overlap_is_right("--activation gelu --kernel mma,wmma --emulate-ranks 2", 1);
}

#[test]
#[ignore = "needs a GPU"]
fn gpus_fall_back_to_mpi_and_say_so() {
    let arguments = "tp --tokens 50 --hidden 40 --ffn 90 --sequence-parallel=false,true --dtype bf16,fp32 --overlap chunked";
    let report = quick_gpu(&format!("{arguments} --comm mpi --share-gpu")).on_ranks(3).passes();
    for result in results_of(&report, "tp") {
        assert!(result["status"] == "passed" && has_label(result, "staged"), "{result:#}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cublas_may_pad_odd_sides() {
    let report =
        quick_gpu("gemm --kernel best,cublas --dtype bf16,fp8 --layout nt,tn --shape 2047x769x4097").passes();
    let of_cublas = |result: &&Value| result["params"]["kernel"] == "cublas" && result["status"] == "passed";
    let padded = list(&report["results"]).iter().filter(of_cublas).collect_vec();
    assert!(padded.len() >= 2, "{report:#}");
    for result in padded.into_iter().filter(|result| result["params"]["dtype"] == "bf16") {
        assert_eq!(result["resolved"]["padded_to"], "2048x776x4104", "{result:#}");
    }
}
