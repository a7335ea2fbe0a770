//! `health`, `memtest` and `burn` on a healthy GPU.

use std::env;

use itertools::Itertools;

use super::{
    burn::assert_catches_one_flipped_bit,
    line,
    memtest::{assert_fails_every_drill, assert_finds_the_flipped_bit},
    saved,
    stopped::{assert_keeps_the_fault, stopped},
};
use crate::{gpu::quick_gpu, injection::drill, support::*};

fn on_first_gpu(arguments: &str) -> Launch {
    let visible = env::var("CUDA_VISIBLE_DEVICES").unwrap_or_else(|_| "0".to_owned());
    tpbench(&format!("{arguments} --device cuda --quick"))
        .env("CUDA_VISIBLE_DEVICES", visible.split(',').next().unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn health_passes_with_a_pair_of_ranks_and_reads_the_state() {
    let report = saved(&on_first_gpu("health --ranks-per-device 2 --output r.json").exits(0));
    let results = list(&report["results"]);
    assert!(results.len() == 7 && results.iter().all(|result| result["status"] == "passed"), "{report:#}");
    assert_eq!(list(&results[6]["pairs"]).len(), 2);
    let state = &report["ranks"][0]["health"];
    assert!(state["row_remaps"]["failed"] == false && state["occupancy"]["busy"] == false, "{state:#}");
}

#[test]
#[ignore = "needs a GPU"]
fn health_names_the_gpu_of_a_wrong_result() {
    let ran = on_first_gpu("health --inject corrupt:0").exits(1);
    assert!(line(&ran).starts_with("tpbench: wrong_result: GPU "), "{ran}");
}

#[test]
#[ignore = "needs a GPU"]
fn memtest_finds_a_flipped_bit_in_a_ragged_size() {
    assert_finds_the_flipped_bit(quick_gpu("memtest --bytes 3000064"), 0, 3_000_064);
}

#[test]
#[ignore = "needs a GPU"]
fn memtest_fails_every_drill() {
    assert_fails_every_drill(|arguments| on_first_gpu(&format!("{arguments} --iterations 2")));
}

#[test]
#[ignore = "needs a GPU"]
fn burn_catches_one_bit_of_one_gemm() {
    assert_catches_one_flipped_bit(on_first_gpu("burn --cpu none --size 4096 --iterations 3"));
}

#[test]
#[ignore = "needs a GPU"]
fn burn_catches_a_gemm_that_writes_nothing() {
    drill(quick_gpu("burn --cpu none"), "stale:0", |_| vec![0]);
}

#[test]
#[ignore = "needs a GPU"]
fn two_ranks_get_the_same_checksums_in_every_rotation() {
    let rotation = "--dtype bf16,fp32,fp64 --kernel best,cublas --seeds 2 --size 1001 --iterations 4";
    let report = on_first_gpu(&format!("burn --cpu none --share-gpu {rotation}")).on_ranks(2).passes();
    for result in results_of(&report, "burn") {
        assert!(list(&result["burn"]).iter().map(|burn| &burn["checksum"]).all_equal(), "{result:#}");
    }
    assert!(
        list(&report["ranks"]).iter().all(|rank| rank["health"]["occupancy"]["busy"] == false),
        "{report:#}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_burn_that_is_stopped_keeps_a_flipped_bit() {
    let ran = stopped("", "burn --device cuda --cpu none --size 4096 --inject bitflip:0", "TERM");
    assert_eq!(assert_keeps_the_fault(&ran, 0, "TFLOP/s")[0], "faulty");
}
