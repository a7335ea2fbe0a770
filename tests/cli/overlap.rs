//! Every layer under every overlap, and the figures that explain a step.

use itertools::Itertools;
use serde_json::Value;

use crate::support::*;

/// Sides that no number of ranks divides.
pub const RAGGED: &str = "--tokens 37 --hidden 21 --ffn 43";
pub const EVERY_LAYER: &str =
    "--layer column,row,mlp --activation swiglu,gelu --sequence-parallel=false,true";

/// All four layers, with and without sequence parallelism, passed under each of `overlaps`.
pub fn check_every_layer(report: &Value, ranks: usize, overlaps: &[&str]) {
    let results = results_of(report, "tp");
    for overlap in overlaps {
        let own = results.iter().filter(|result| result["params"]["overlap"] == *overlap).collect_vec();
        own.iter().for_each(|result| {
            assert!(result["status"] == "passed" && result["rank_count"] == ranks, "{result:#}")
        });
        assert_eq!(
            own.iter().unique_by(|result| text(&result["case"]).split('/').nth(2)).count(),
            8,
            "{overlap}"
        );
    }
}

#[test]
fn every_layer_and_overlap_is_right_on_any_ranks() {
    for ranks in [1, 2, 3, 4, 8] {
        let launch =
            quick_cpu(&format!("tp {EVERY_LAYER} {RAGGED} --overlap none,backward,chunked --chunks 3"));
        check_every_layer(&launch.on_ranks(ranks).passes(), ranks, &["none", "backward", "chunked"]);
    }
}

#[test]
fn every_emulated_layer_is_right_and_says_so() {
    let ran = quick_cpu(&format!(
        "tp {EVERY_LAYER} {RAGGED} --overlap none,backward,chunked,fused --emulate-ranks 3"
    ))
    .exits(0);
    let report = ran.passed_report();
    check_every_layer(&report, 3, &["none", "backward", "chunked", "fused"]);
    for result in results_of(&report, "tp") {
        assert!(has_label(result, "emulated") && text(&result["case"]).ends_with("emulated3"), "{result:#}");
    }
    assert!(ran.stdout.lines().next().unwrap().contains("emulated"), "{ran}");
}

#[test]
fn an_emulated_series_is_labelled_at_every_point() {
    let report = quick_cpu(&format!("scale {RAGGED} --mode strong --emulate-ranks 1,2,20")).passes();
    let points = list(&report["scaling"][0]["points"]);
    assert_eq!(points.iter().map(|point| count(&point["rank_count"])).collect_vec(), [1, 2, 20]);
    assert!(points.iter().all(|point| has_label(point, "emulated")), "{report:#}");
}

#[test]
fn fused_is_skipped_with_its_reason_and_best_reports_every_candidate() {
    let report = quick_cpu(&format!("tp {RAGGED} --overlap fused,best --chunks 2,3"))
        .on_ranks(2)
        .may_skip("needs GPUs")
        .passes();
    let [fused, _, best] = results_of(&report, "tp")[..] else { panic!("{report:#}") };
    assert!(fused["status"] == "skipped" && text(&fused["reason"]).contains("needs GPUs"), "{fused:#}");
    let trials = list(&best["resolved"]["trials"]);
    assert_eq!(
        trials.iter().map(|trial| text(&trial["overlap"])).collect_vec(),
        ["none", "backward", "chunked", "chunked"]
    );
    let dropped = list(&best["resolved"]["dropped"]);
    assert_eq!(dropped.iter().map(|candidate| count(&candidate["chunks"])).collect_vec(), [2, 3]);
    assert!(
        dropped
            .iter()
            .all(|candidate| candidate["overlap"] == "fused" && candidate["reason"] == fused["reason"])
    );
    let winner =
        trials.iter().min_by(|a, b| number(&a["seconds"]).total_cmp(&number(&b["seconds"]))).unwrap();
    assert!(["overlap", "chunks"].iter().all(|&key| best["resolved"][key] == winner[key]), "{best:#}");
}

#[test]
fn a_model_gives_its_widths_and_activation() {
    let plan =
        quick_cpu("tp --model llama3-8b,llama3-70b,llama3-405b,gpt3-175b --tokens 8 --dry-run").exits(0);
    for layer in [
        "swiglu/best/fp32/8x4096x14336",
        "swiglu/best/fp32/8x8192x28672",
        "swiglu/best/fp32/8x16384x53248",
        "gelu/best/fp32/8x12288x49152",
    ] {
        assert!(plan.stdout.contains(&format!("tp/cpu/mlp-{layer}/")), "{plan}");
    }
}

#[test]
fn settings_that_cannot_be_met_are_refused() {
    for (arguments, named) in [
        ("--chunks 1000", "at most 64"),
        ("--model llama3-8b --ffn 8", "--ffn"),
        ("--emulate-ranks 2 --ranks 1", "--ranks"),
        ("--model llama", "llama3-8b"),
    ] {
        let ran = quick_cpu(&format!("tp {arguments}")).exits(2);
        assert!(ran.stderr.contains(named), "{ran}");
    }
}

/// Every factor is there, and the factors of each tree multiply out. `result` is a result or a scaling point.
pub fn check_pop(result: &Value, device: &str) {
    let pop = &result["pop"];
    let product = |tree: &Value, keys: &[&str]| keys.iter().map(|&key| number(&tree[key])).product::<f64>();
    assert_close(
        &pop["host"]["load_balance"],
        product(&pop["host"], &["load_balance_in", "load_balance_out"]),
    );
    let trees = match device {
        "cuda" => vec![("host", Some("offload")), ("device", Some("orchestration"))],
        _ => vec![("host", None)],
    };
    assert_eq!(pop.as_object().unwrap().len(), trees.len(), "{pop:#}");
    for (name, own_factor) in trees {
        let tree = &pop[name];
        let factors = ["communication", "load_balance"].into_iter().chain(own_factor).collect_vec();
        assert!(factors.iter().all(|&key| (0.0..=1.0 + 1e-9).contains(&number(&tree[key]))), "{pop:#}");
        assert_close(&tree["parallel"], product(tree, &factors));
        assert_close(&tree["parallel"], number(&tree["useful_seconds"]) / number(&tree["elapsed_seconds"]));
        if result.get("speedup").is_some() {
            assert_close(&tree["global"], product(tree, &["parallel", "computation_scalability"]));
        }
    }
}

/// On one rank both factors are 1, so the others multiply out without them.
#[test]
fn a_missing_factor_fails_the_check_of_pop() {
    let result = &real_report()["scaling"][0]["points"][0];
    check_pop(result, "cuda");
    for (tree, factor) in [("host", "communication"), ("device", "load_balance"), ("device", "global")] {
        let mut without = result.clone();
        without["pop"][tree].as_object_mut().unwrap().remove(factor).unwrap();
        assert!(std::panic::catch_unwind(|| check_pop(&without, "cuda")).is_err(), "{tree}.{factor}");
    }
}

#[test]
fn a_result_explains_its_step() {
    let report =
        quick_cpu("tp --layer mlp --sequence-parallel --overlap chunked --chunks 2").on_ranks(2).passes();
    let result = &report["results"][0];
    let step = number(&result["seconds"]["median"]);
    let metrics = &result["metrics"];
    let [compute_only, serial] = ["compute_only_seconds", "serial_seconds"].map(|key| number(&metrics[key]));
    assert_close(&metrics["exposed_communication_seconds"], step - compute_only);
    if metrics.get("hidden_share").is_some() {
        assert_close(&metrics["hidden_share"], (serial - step) / (serial - compute_only));
    }
    assert!(
        number(&metrics["gemm_slowdown"]) > 0.0 && number(&metrics["backward_seconds"]) > 0.0,
        "{result:#}"
    );
    check_pop(result, "cpu");
    assert_eq!(list(&result["timeline"]).len(), 2);
    let names = |key: &str, queue: usize| {
        let own = list(&result["timeline"][1][key]).iter().filter(|interval| interval["queue"] == queue);
        own.map(|interval| text(&interval["name"])).join(", ")
    };
    assert_eq!(names("overlapped", 0), "Z, Z, Y, Y, dZ, dZ, dV, dX, dW");
    assert!(names("overlapped", 1).starts_with("all-gather X, all-gather X, reduce-scatter Y"));
    assert_eq!(
        names("serial", 0),
        "all-gather X, Z, Y, reduce-scatter Y, all-gather dY, all-gather X, dZ, dV, dX, reduce-scatter dX, dW"
    );
}

/// The cells of the first line of `text` that starts with `first`, after those words.
#[track_caller]
fn row(text: &str, first: &str) -> String {
    let mut lines = text.lines().map(|line| line.split_whitespace().join(" "));
    lines
        .find_map(|line| Some(line.strip_prefix(first)?.trim().to_owned()))
        .unwrap_or_else(|| panic!("{first}: {text}"))
}

#[test]
fn the_trees_of_several_overlaps_stand_side_by_side_and_name_the_slow_rank() {
    let layer = "tp --layer column --overlap none,backward --tokens 16 --hidden 16 --ffn 32";
    let ran = quick_cpu(&format!("{layer} --inject slow:1")).on_ranks(2).exits(0);
    let (_, trees) = ran.stdout.split_once("POP trees: column").unwrap_or_else(|| panic!("{ran}"));
    assert_eq!(row(trees, "overlap"), "none backward");
    assert_eq!(row(trees, "= load balance"), "75% (waits for rank 1) 75% (waits for rank 1)");
}

#[test]
fn an_operation_has_its_time_alone_and_a_fused_gemm_its_wait() {
    let layer = "tp --layer column --sequence-parallel --tokens 100 --hidden 100 --ffn 100";
    let mut report = quick_cpu(&format!("{layer} --emulate-ranks 2 --overlap backward")).passes();
    let timeline = &mut report["results"][0]["timeline"][0];
    let gemm =
        timeline["overlapped"].as_array_mut().unwrap().iter_mut().find(|own| own["name"] == "Y").unwrap();
    // Its million FLOP take 200 us on the scripted clock. Here it is slowed to 250 us, and waits besides.
    gemm["end"] = (number(&gemm["start"]) + 650e-6).into();
    gemm["wait"] = 400e-6.into();
    let text = with_files("report", &[report]).exits(0).stdout;
    assert_eq!(row(&text, "pass operation"), "time waiting alone slowdown share rate");
    let cells = row(&text, "forward Y");
    assert!(cells.starts_with("650 us 400 us 200 us 1.25 ") && cells.ends_with(" 4.00 GFLOP/s"), "{text}");
    assert!(["\nalone: ", "\nwaiting: ", "; hidden: "].iter().all(|term| text.contains(term)), "{text}");
}

#[test]
fn a_slow_rank_lowers_load_balance_and_a_slow_link_communication() {
    let host_factors = |inject: &str| {
        let layer = "tp --layer column --overlap none --tokens 64 --hidden 128 --ffn 256";
        quick_cpu(&format!("{layer} {inject}")).on_ranks(2).exits(0).report()["results"][0]["pop"]["host"]
            .take()
    };
    // A step is three GEMMs, an all-gather of Y and an all-reduce of dX.
    let compute = 3.0 * scripted_seconds(2 * 64 * 128 * 256 / 2);
    let messages = [4 * 64 * 256, 4 * 64 * 128];
    let transfer: f64 = messages.map(scripted_seconds).iter().sum();
    let delay: f64 = messages.map(link_delay).iter().sum();
    let healthy = host_factors("");
    assert_scripted(&healthy["load_balance"], 1.0);
    assert!(healthy.get("busiest_rank").is_none());
    assert_scripted(&healthy["communication"], compute / (compute + transfer));
    for rank in [0, 1] {
        let slow = host_factors(&format!("--inject slow:{rank}"));
        assert_scripted(&slow["load_balance"], 0.75);
        assert_eq!(slow["busiest_rank"], rank);
        assert_scripted(&slow["communication"], 2.0 * compute / (2.0 * compute + transfer));
        let slow_link = host_factors(&format!("--inject slow-link:{rank}"));
        assert_scripted(&slow_link["load_balance"], 1.0);
        assert_scripted(&slow_link["communication"], compute / (compute + transfer + delay));
    }
}
