//! `predict` on a real H200's rates, against arithmetic done by hand.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::*;

const LINKS: &str = "--intra-node-bandwidth 300GB/s --inter-node-bandwidth 25GB/s";
/// The bytes of llama3-70b's Y at 8192 tokens.
const Y: f64 = 2.0 * 8192.0 * 8192.0;

fn predicted(flags: &str, report: &Value) -> Value {
    with_files(&format!("predict {flags} --format json"), std::slice::from_ref(report)).exits(0).json()
}

fn steps(report: &Value) -> Vec<f64> {
    list(&report["results"]).iter().map(|result| number(&result["seconds"]["median"])).collect()
}

#[test]
fn a_step_without_overlap_is_its_gemms_and_two_all_reduces() {
    let flags = format!(
        "--model llama3-70b --ranks 4,8 --overlap none {LINKS} --intra-node-latency 1us --inter-node-latency 5us"
    );
    let report = predicted(&flags, &real_report());
    let time =
        |latency: f64, transfer: f64, ramp: f64| latency + transfer + ramp * (latency * transfer).sqrt();
    // Two nodes reduce inside each node, and exchange halves over four NICs.
    let in_node = 1.5 * Y / 300e9;
    let all_reduces = [time(12e-6, in_node, 1.2), time(22e-6, in_node + 0.25 * Y / 25e9, 0.6)];
    for (result, all_reduce) in list(&report["results"]).iter().zip_eq(all_reduces) {
        assert!(result["status"] == "predicted" && result["labels"] == json!(["predicted"]), "{result:#}");
        assert_close(&result["metrics"]["communication_seconds"], 2.0 * all_reduce);
        let flops = 18.0 * 8192.0 * 8192.0 * 28672.0 / number(&result["rank_count"]);
        let rate = flops / number(&result["metrics"]["compute_only_seconds"]);
        assert!((696e12..702e12).contains(&rate), "{rate} is not the sustained rate");
        let rested = flops / number(&result["metrics"]["compute_seconds"]);
        assert!(rate < rested && rested < 841e12, "{rested} is not between that and a burst's");
    }
}

#[test]
fn a_group_goes_at_the_pace_of_its_slowest_rank() {
    let compute_only = |slower: f64| {
        let mut report = real_report();
        report["results"].as_array_mut().unwrap().retain(|result| result["benchmark"] == "gemm");
        let rank = |index: usize| {
            let mut rank = report["ranks"][0].clone();
            rank["rank"] = index.into();
            rank["local_rank"] = index.into();
            rank
        };
        report["ranks"] = (0..4).map(rank).collect();
        for result in report["results"].as_array_mut().unwrap() {
            result["members"] = "0-3".into();
            result["rank_count"] = 4.into();
            result["per_rank"] = json!({"seconds": [1.0, 1.0, 1.0, slower]});
        }
        number(
            &predicted(&format!("--ranks 4 {LINKS}"), &report)["results"][0]["metrics"]["compute_only_seconds"],
        )
    };
    assert_close(&json!(compute_only(1.06) / compute_only(1.0)), 1.06);
}

#[test]
fn overlap_hides_communication_and_best_is_the_fastest() {
    let flags = format!(
        "--model llama3-70b --ranks 4 --sequence-parallel --overlap none,backward,chunked,fused,best {LINKS}"
    );
    let report = predicted(&format!("{flags} --comm-sms 0"), &real_report());
    let [none, backward, chunked, fused, best] = steps(&report)[..] else { panic!("{report:#}") };
    let compute_only = number(&report["results"][0]["metrics"]["compute_only_seconds"]);
    assert!(none > backward && backward > chunked && chunked > compute_only, "{:?}", steps(&report));
    assert!(
        best <= fused.min(chunked) && fused < 1.02 * compute_only && best >= compute_only,
        "{:?}",
        steps(&report)
    );
}

#[test]
fn the_summary_says_where_scaling_stops_paying_and_what_it_rests_on() {
    let summary =
        with_files(&format!("predict --ranks 8,64,1024 --model llama3-70b {LINKS}"), &[real_report()])
            .exits(0)
            .stdout;
    for part in [
        "PREDICTED",
        "stops paying past width 8",
        "ask `tpbench plan`",
        "at width 1024, no measured GEMM",
        "from --inter-node-bandwidth 25.0 GB/s",
    ] {
        assert!(summary.contains(part), "no `{part}`: {summary}");
    }
    assert!(summary.find("no measured GEMM") < summary.find("strong scaling"), "{summary}");
}

#[test]
fn a_step_has_a_range_and_takes_at_least_its_launches() {
    let small = format!("--hidden 1024 --ffn 4096 --activation gelu --tokens 8192 --ranks 1,2,4 {LINKS}");
    let own = predicted(&small, &real_report());
    let range = ["min", "median", "p95"].map(|key| number(&own["results"][1]["seconds"][key]));
    assert!(range.is_sorted_by(|a, b| a < b), "{range:?}");
    assert!(own["findings"].to_string().contains("--launch-overhead 100us"), "{:#}", own["findings"]);
    let eager = predicted(&format!("{small} --launch-overhead 100us"), &real_report());
    assert_close(&json!(steps(&eager)[2]), 8.0 * 100e-6);
    assert!(
        own["scaling"][0]["pays_up_to"] != 1 && eager["scaling"][0]["pays_up_to"] == 1,
        "{:?}",
        steps(&own)
    );
}

#[test]
fn best_names_the_candidates_that_it_drops() {
    let report = predicted(&format!("--ranks 8 --overlap best --chunks 2 {LINKS}"), &real_report());
    let [fused] = list(&report["results"][0]["resolved"]["dropped"]) else { panic!("{report:#}") };
    assert!(fused["overlap"] == "fused" && text(&fused["reason"]).contains("one node"), "{fused:#}");
}

#[test]
fn every_link_without_a_bandwidth_is_named_at_once() {
    let named = |flags: &str| {
        let ran = with_files(&format!("predict {flags}"), &[real_report()]).exits(2);
        ["--intra-node-bandwidth", "--inter-node-bandwidth"].map(|flag| ran.stderr.contains(flag))
    };
    assert_eq!(named("--ranks 4"), [true, true]);
    assert_eq!(named("--ranks 8"), [true, true]);
    assert_eq!(named("--ranks 8 --intra-node-bandwidth 300G"), [false, true]);
    assert_eq!(named("--ranks 8 --inter-node-bandwidth 25G"), [true, false]);
    assert_eq!(named("--ranks 8 --ranks-per-node 1"), [false, true]);
}

#[test]
fn what_the_report_lacks_is_named_with_its_flag() {
    let refuses = |flags: &str, part: &str| {
        with_files(&format!("predict {flags}"), &[real_report()]).exits(2).says_once(&[part])
    };
    refuses("--ranks 4", "--intra-node-bandwidth");
    refuses("--ranks 8 --intra-node-bandwidth 300G", "--inter-node-bandwidth");
    refuses("--ranks 1 --dtype fp16", "tpbench gemm --kernel best --dtype fp16");
    refuses(&format!("--ranks 8 --overlap fused {LINKS}"), "one node");
    assert!(with_files("predict --ranks 1M", &[real_report()]).exits(2).stderr.contains("at most 65536"));
    refuses("--ranks 1 --output 0.json", "would overwrite");
}

#[test]
fn a_measured_layer_gives_the_link_that_explains_it() {
    let layer = "--quick --ranks 2 --mode strong --overlap none";
    let measured = tpbench(&format!("scale {layer} --device cpu")).on_ranks(2).passes();
    let transfers = list(&measured["results"][0]["timeline"][0]["overlapped"])
        .iter()
        .filter(|interval| interval["communicates"] == true);
    let seconds = transfers.map(|interval| number(&interval["end"]) - number(&interval["start"])).sum();
    let result = &predicted(layer, &measured)["results"][0];
    assert_eq!(result["case"], measured["results"][0]["case"]);
    assert_close(&result["metrics"]["communication_seconds"], seconds);
}

#[test]
fn links_come_from_the_suite_and_their_labels_follow() {
    let suite = quick_cpu("--skip tp,scale --inject slow:1").on_ranks(2).exits(0).report();
    let result = &predicted("--ranks 2", &suite)["results"][0];
    let basis = result["resolved"]["basis"].to_string();
    assert!(
        ["collective/cpu/all-reduce", "p2p/cpu/latency", "gemm/cpu/best"]
            .iter()
            .all(|case| basis.contains(case)),
        "{basis}"
    );
    assert!(has_label(result, "drill"), "{result:#}");
}

#[test]
fn real_steps_of_the_block_are_predicted_within_5_percent_on_average_and_12_at_worst() {
    let [rates, real]: [Value; 2] =
        [include_str!("../../results/h200-rates.json"), include_str!("../../results/h200-held-out.json")]
            .map(|report| serde_json::from_str(report).unwrap());
    let error = |result: &Value| {
        let params = &result["params"];
        let [model, overlap] = ["model", "overlap"].map(|key| text(&params[key]));
        let chunks = params.get("chunks").map(|chunks| format!("--chunks {chunks}")).unwrap_or_default();
        let flags = format!(
            "--layer block --model {model} --sequence-parallel --emulate-ranks {} --overlap {overlap} {chunks}",
            params["emulate_ranks"]
        );
        (steps(&predicted(&flags, &rates))[0] / number(&result["seconds"]["median"]) - 1.0).abs()
    };
    let errors = list(&real["results"]).iter().map(error).sorted_by(f64::total_cmp).collect_vec();
    assert_eq!(errors.len(), 9);
    assert!(errors.iter().sum::<f64>() / 9.0 < 0.05 && errors[8] < 0.12, "{errors:?}");
}

#[test]
fn a_width_that_the_heads_do_not_divide_is_never_advised() {
    let report =
        predicted(&format!("--model llama3-8b --ranks 1,2,3 --ranks-per-node 8 {LINKS}"), &real_report());
    let series = &report["scaling"][0];
    assert!(number(&series["points"][2]["efficiency"]) > 0.8 && series["pays_up_to"] == 2, "{series:#}");
}

#[test]
fn a_measured_block_predicts_its_own_gemms_and_attention() {
    let block = "--layer block --quick --ranks 1";
    let measured = tpbench(&format!("tp {block} --device cpu")).passes();
    let prediction = predicted(block, &measured);
    let with_flops = |result: &Value| {
        let intervals = list(&result["timeline"][0]["overlapped"]).iter();
        let seconds = |interval: &Value| number(&interval["end"]) - number(&interval["start"]);
        let working: f64 =
            intervals.clone().filter(|interval| interval["flops"].is_number()).map(seconds).sum();
        working / intervals.map(seconds).sum::<f64>() * number(&result["metrics"]["compute_only_seconds"])
    };
    assert_close(&json!(with_flops(&prediction["results"][0])), with_flops(&measured["results"][0]));
    assert!(!prediction["findings"].to_string().contains("attention"), "{:#}", prediction["findings"]);
}

#[test]
fn a_blocks_attention_takes_the_measured_time() {
    let shape = "--tokens 128 --heads 4 --kv-heads 2 --head-dim 64";
    let mut rates = quick_cpu(&format!("attention --kernel best {shape}")).passes();
    let gemm = quick_cpu("gemm --kernel best --dtype fp32 --size 128").passes();
    rates["results"].as_array_mut().unwrap().push(gemm["results"][0].clone());
    let block = predicted(&format!("--layer block --hidden 256 --ranks 1 {shape}"), &rates);
    let intervals = list(&block["results"][0]["timeline"][0]["overlapped"]).iter();
    let passes = intervals.filter(|interval| text(&interval["name"]).contains("attention"));
    for (pass, key) in passes.zip_eq(["forward_seconds", "backward_seconds"]) {
        assert_close(&rates["results"][0]["metrics"][key], number(&pass["end"]) - number(&pass["start"]));
    }
}
