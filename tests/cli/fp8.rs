//! Layers in fp8: on any ranks and overlaps, under drills, in the step's table, and in predictions.

use itertools::Itertools;
use serde_json::Value;

use crate::{
    block::{BOTH_WAYS, LIKE_GPT, ON_GPU, RAGGED, check_blocks},
    gpu::quick_gpu,
    injection::{FAULTS, drill},
    support::*,
};

const SMALL: &str = "--layer column,row,mlp --tokens 13 --hidden 19 --ffn 5,23";
const OVERLAPS: &str = "--overlap none,backward,chunked --chunks 2";
const WITH_FUSED: &str = "--overlap none,backward,chunked,fused --chunks 2";

#[track_caller]
fn check_all_passed(report: &Value, count: usize) {
    let results = list(&report["results"]);
    for result in results {
        assert!(result["status"] == "passed" && result["params"]["dtype"] == "fp8", "{result:#}");
    }
    assert_eq!(results.len(), count);
}

#[test]
fn the_block_is_right_with_every_overlap_on_any_ranks() {
    for (ranks, kv_heads) in [(1, 2), (2, 2), (3, 1), (4, 2)] {
        let block =
            format!("tp --dtype fp8 {RAGGED} --heads 12 --kv-heads {kv_heads} {BOTH_WAYS} {OVERLAPS}");
        check_blocks(&quick_cpu(&block).on_ranks(ranks).passes(), ranks, 6);
    }
    let like_gpt = format!("tp --dtype fp8 {RAGGED} --heads 3 {LIKE_GPT} {BOTH_WAYS}");
    check_blocks(&quick_cpu(&like_gpt).on_ranks(3).passes(), 3, 2);
}

/// An ffn of 5 leaves the last of 4 ranks only padding.
#[test]
fn the_other_layers_are_right_with_every_overlap() {
    let launch = quick_cpu(&format!("tp --dtype fp8 {SMALL} {BOTH_WAYS} {OVERLAPS}"));
    check_all_passed(&launch.on_ranks(4).passes(), 36);
}

#[test]
fn every_emulated_overlap_is_right() {
    let emulated = format!("tp --dtype fp8 {BOTH_WAYS} --emulate-ranks 3 {WITH_FUSED}");
    check_blocks(&quick_cpu(&format!("{emulated} {RAGGED} --heads 6 --kv-heads 1")).passes(), 3, 8);
    check_all_passed(&quick_cpu(&format!("{emulated} {SMALL}")).passes(), 48);
}

#[test]
fn it_scales() {
    let report =
        quick_cpu(&format!("scale --dtype fp8 {RAGGED} --heads 2 --sequence-parallel")).on_ranks(2).passes();
    check_all_passed(&report, 4);
    assert!(list(&report["scaling"]).iter().all(|series| list(&series["points"]).len() == 2), "{report:#}");
}

/// Each rank is checked on the operands that it had, so a rank with wrong inputs does not get the others blamed.
#[test]
fn it_fails_every_drill() {
    for fault in FAULTS {
        let layers = "--layer column,mlp --tokens 24 --hidden 40 --ffn 50";
        let launch = quick_cpu(&format!("tp --dtype fp8 {layers} --sequence-parallel --overlap backward"));
        drill(launch.on_ranks(2), &format!("{fault}:1"), |_| vec![1]);
    }
}

#[test]
fn the_table_has_the_maxima_the_casts_and_the_transposes() {
    let layer = "--layer mlp --tokens 8 --hidden 8 --ffn 8 --sequence-parallel --overlap none";
    let ran = quick_cpu(&format!("tp --dtype fp8 {layer}")).on_ranks(2).exits(0);
    let report = ran.passed_report();
    let names = list(&report["results"][0]["timeline"][0]["overlapped"])
        .iter()
        .map(|interval| text(&interval["name"]));
    assert_eq!(
        names.clone().join(", "),
        "clear maxima, max W+U, cast W+U, max X, all-gather max X, cast X, all-gather fp8 X, Z, \
         cast H, max V, cast V, Y, reduce-scatter Y, \
         cast X, max dY, all-gather max dY, cast dY, all-gather fp8 dY, all-gather fp8 X, dZ, transpose dY, dV, \
         cast dZ+dZup, dX, reduce-scatter dX, transpose X, dW"
    );
    for name in names {
        assert!(ran.stdout.contains(name), "{name}: {ran}");
    }
}

/// The report has no fp8 layer, so this follows from its rates for fp8 GEMMs, for bf16 attention and for memory.
#[test]
fn a_prediction_has_faster_gemms_the_casts_and_smaller_gathers() {
    let mut report = real_report();
    let results = report["results"].as_array_mut().unwrap();
    results.retain(|result| {
        result["benchmark"] == "gemm" && result["params"]["dtype"] == "bf16"
            || result["benchmark"] == "stream"
    });
    for mut gemm in results.clone().into_iter().filter(|result| result["benchmark"] == "gemm") {
        gemm["case"] = text(&gemm["case"]).replace("bf16", "fp8").into();
        gemm["params"]["dtype"] = "fp8".into();
        gemm["metrics"]["flops_per_second"] = (2.0 * number(&gemm["metrics"]["flops_per_second"])).into();
        results.push(gemm);
    }
    let block =
        "--layer block --model llama3-70b --ranks 4 --sequence-parallel --overlap none --regime burst";
    let command = format!("predict {block} --dtype bf16,fp8 --intra-node-bandwidth 300GB/s --format json");
    let predicted = with_files(&command, &[report]).exits(0).json();
    let [bf16, fp8] = list(&predicted["results"]) else { panic!("not two results: {predicted:#}") };
    let find = |result: &Value, name: &str| {
        let mut intervals = list(&result["timeline"][0]["overlapped"]).iter();
        let found =
            intervals.find(|interval| interval["name"] == name).unwrap_or_else(|| panic!("no {name}"));
        (number(&found["end"]) - number(&found["start"]), number(&found["bytes"]))
    };
    assert_close(&find(fp8, "MLP down").0.into(), find(bf16, "MLP down").0 / 2.0);
    assert_close(&find(fp8, "attention backward").0.into(), find(bf16, "attention backward").0);
    assert_eq!(find(fp8, "all-gather fp8 N1").1, find(bf16, "all-gather N1").1 / 2.0);
    assert_eq!(find(fp8, "reduce-scatter M").1, find(bf16, "reduce-scatter M").1);
    assert!(find(fp8, "cast H").0 > 0.0);
    let share = |result: &Value| number(&result["metrics"]["communication_to_compute"]);
    assert!(
        share(fp8) > share(bf16) && number(&fp8["seconds"]["median"]) < number(&bf16["seconds"]["median"])
    );
}

mod on_gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn every_emulated_overlap_is_right() {
        let block = format!("tp --dtype fp8 {ON_GPU} --heads 6 --kv-heads 1 {BOTH_WAYS} {WITH_FUSED}");
        check_blocks(&quick_gpu(&format!("{block} --emulate-ranks 3")).passes(), 3, 8);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_block_is_right_on_both_kernels() {
        let sizes = "--tokens 512 --hidden 256 --ffn 384 --head-dim 64";
        check_blocks(
            &quick_gpu(&format!("tp --dtype fp8 {sizes} {LIKE_GPT} --kernel best,cublas")).passes(),
            1,
            2,
        );
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn it_is_right_over_nccl() {
        let block =
            format!("tp --dtype fp8 {ON_GPU} --heads 4 --kv-heads 2 --sequence-parallel --overlap backward");
        check_blocks(&quick_gpu(&format!("{block} --share-gpu")).on_ranks(2).passes(), 2, 1);
    }
}
