//! The transformer block: on any ranks and overlaps, under drills, in scaling series, and in its table.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::{
    gpu::quick_gpu,
    injection::{FAULTS, drill, wrong_in_layer},
    support::*,
};

/// Two sequences, in sizes that no number of ranks divides.
pub const RAGGED: &str = "--tokens 14 --seq-len 7 --hidden 19 --ffn 23 --head-dim 4";
/// Parts of a fused GEMM and sequences then end inside tiles.
pub const ON_GPU: &str = "--tokens 602 --seq-len 301 --hidden 140 --ffn 301 --head-dim 64";
pub const BOTH_WAYS: &str = "--sequence-parallel=false,true";
pub const LIKE_GPT: &str = "--norm layer --rope=false --activation gelu";

/// There are so many results, all of them blocks that passed on `ranks`.
#[track_caller]
pub fn check_blocks(report: &Value, ranks: usize, count: usize) {
    let results = results_of(report, "tp");
    for result in &results {
        let is_block = result["params"]["layer"] == "block";
        assert!(is_block && result["status"] == "passed" && result["rank_count"] == ranks, "{result:#}");
    }
    assert_eq!(results.len(), count);
}

/// On 3 ranks all share the one KV head, and on 4 each pair shares one.
#[test]
fn every_overlap_is_right_on_any_ranks() {
    for (ranks, kv_heads) in [(1, 2), (2, 2), (3, 1), (4, 2)] {
        let block = format!("tp {RAGGED} --heads 12 --kv-heads {kv_heads} {BOTH_WAYS}");
        let launch = quick_cpu(&format!("{block} --overlap none,backward,chunked --chunks 2"));
        let report = launch.on_ranks(ranks).passes();
        check_blocks(&report, ranks, 6);
        assert!(list(&report["results"]).iter().all(|result| result["check"]["coverage"] == 1.0));
    }
}

#[test]
fn layer_norm_without_rope_is_right_in_both_types() {
    let launch = quick_cpu(&format!(
        "tp {RAGGED} --heads 3 {LIKE_GPT} {BOTH_WAYS} --dtype fp32,fp64 --overlap backward"
    ));
    check_blocks(&launch.on_ranks(3).passes(), 3, 4);
}

#[test]
fn every_emulated_overlap_is_right() {
    let block = format!("tp {RAGGED} --heads 6 --kv-heads 2 {BOTH_WAYS} --emulate-ranks 6");
    check_blocks(
        &quick_cpu(&format!("{block} --overlap none,backward,chunked,fused --chunks 2")).passes(),
        6,
        8,
    );
}

#[test]
fn it_fails_every_drill() {
    for fault in FAULTS {
        let launch = quick_cpu(&format!("tp {RAGGED} --heads 2 --sequence-parallel --overlap backward"));
        drill(launch.on_ranks(2), &format!("{fault}:1"), |result| wrong_in_layer(fault, 1, result));
    }
}

#[test]
fn a_width_that_splits_a_head_is_skipped_with_the_widths_that_do_not() {
    let launch = quick_cpu(&format!("scale {RAGGED} --heads 8 --kv-heads 2 --mode strong --ranks 1,2,3"));
    let report = launch.on_ranks(3).may_skip("only at the widths 1, 2, 4, 8").passes();
    assert_eq!(report["results"][2]["status"], "skipped");
    assert_eq!(list(&report["scaling"][0]["points"]).len(), 2);
}

#[test]
fn weak_scaling_gives_each_rank_the_same_heads() {
    let report =
        quick_cpu(&format!("scale {RAGGED} --heads 2 --kv-heads 1 --mode weak")).on_ranks(2).passes();
    let heads = |params: &Value| ["heads", "kv_heads"].map(|key| count(&params[key]));
    assert_eq!(heads(&report["results"][1]["params"]), [4, 2]);
    assert_eq!(heads(&report["scaling"][0]["params"]), [2, 1]);
    assert_eq!(list(&report["scaling"][0]["points"]).len(), 2);
}

#[test]
fn a_model_gives_its_heads_norm_and_positions() {
    let plan = quick_cpu("tp --model llama3-70b,gpt3-175b --seq-len 2048 --dry-run").exits(0);
    for block in [
        "block-swiglu/best/fp32/2048x8192x28672/s2048-h64-kv8-d128-rms-rope/",
        "block-gelu/best/fp32/2048x12288x49152/s2048-h96-kv96-d128-layer/",
    ] {
        assert!(plan.stdout.contains(block), "{plan}");
    }
}

#[test]
fn sizes_that_do_not_fit_each_other_are_refused() {
    for (arguments, named) in [
        ("--tokens 10 --seq-len 4", "--tokens 12"),
        ("--heads 6 --kv-heads 4", "--kv-heads 4"),
        ("--head-dim 3", "--rope=false"),
        ("--model llama3-8b --heads 4", "--heads"),
    ] {
        let ran = quick_cpu(&format!("tp {arguments}")).exits(2);
        assert!(ran.stderr.contains(named), "{ran}");
    }
}

#[test]
fn the_step_has_ten_collectives_on_tokens_and_a_table_of_its_operations() {
    let block = format!("tp {RAGGED} --heads 2 --kv-heads 1 --sequence-parallel --overlap none");
    let ran = quick_cpu(&block).on_ranks(2).exits(0);
    let mut report = ran.passed_report();
    let result = &report["results"][0];
    let intervals = list(&result["timeline"][0]["overlapped"]);
    let collectives = intervals.iter().filter(|interval| interval["communicates"] == true);
    assert_eq!(
        collectives.map(|interval| text(&interval["name"])).join(", "),
        "all-gather N1, reduce-scatter A, all-gather N2, reduce-scatter M, all-gather dY, all-gather saved N2, \
         reduce-scatter dN2, all-gather dR, all-gather saved N1, reduce-scatter dN1, all-reduce dWkv, all-reduce dG"
    );
    let weights = 19.0 * (2.0 * 3.0 * 4.0 + 3.0 * 23.0);
    let attention = 7.0 * 2.0 * 7.0 * 7.0 * 2.0 * 4.0;
    let rate = (6.0 * 14.0 * weights + attention) / 2.0 / number(&result["seconds"]["median"]);
    assert_close(&result["metrics"]["flops_per_second"], rate);

    let line =
        |name: &str| ran.stdout.lines().find(|line| line.contains(name)).unwrap_or_else(|| panic!("{ran}"));
    assert!(
        line("attention backward").ends_with("FLOP/s") && line("residual + norm 2").ends_with("B/s"),
        "{ran}"
    );
    assert!(
        line("POP host").contains("parallel efficiency") && !ran.stdout.contains("no attention"),
        "{ran}"
    );

    report["results"][0]["params"]["kv_heads"] = json!(0);
    let refused = with_files("report", &[report]).exits(2);
    assert!(refused.stderr.contains("heads"), "{refused}");
}

mod on_gpu {
    use super::*;

    const OVERLAPS: &str = "--overlap none,backward,chunked,fused --chunks 2";

    #[test]
    #[ignore = "needs a GPU"]
    fn every_emulated_overlap_is_right() {
        let block = format!("tp {ON_GPU} --heads 6 --kv-heads 1 {BOTH_WAYS} --emulate-ranks 3 {OVERLAPS}");
        check_blocks(&quick_gpu(&block).passes(), 3, 8);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn both_norms_are_right_in_both_types_and_at_any_width() {
        let sizes = "--tokens 70 --hidden 77,4096,12288,20000 --ffn 64 --heads 2 --head-dim 128";
        check_blocks(&quick_gpu(&format!("tp {sizes} --norm rms,layer")).passes(), 1, 8);
        check_blocks(&quick_gpu(&format!("tp {ON_GPU} --heads 2 {LIKE_GPT} --dtype fp16")).passes(), 1, 1);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn it_fails_every_drill() {
        for fault in FAULTS {
            drill(quick_gpu(&format!("tp {ON_GPU} --heads 2")), &format!("{fault}:0"), |_| vec![0]);
        }
    }

    /// Each pair of the four ranks shares a KV head, and so has a communicator of its own.
    #[test]
    #[ignore = "needs a GPU"]
    fn it_is_right_over_nccl() {
        let block =
            format!("tp {ON_GPU} --heads 4 --kv-heads 2 --sequence-parallel --overlap backward --share-gpu");
        check_blocks(&quick_gpu(&block).on_ranks(4).passes(), 4, 1);
    }
}
