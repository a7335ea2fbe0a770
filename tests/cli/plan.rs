//! `plan` on a real H200's rates, against arithmetic done by hand.

use itertools::Itertools;
use serde_json::Value;

use crate::{models::tiny_llama, support::*};

const LINKS: &str = "--intra-node-bandwidth 300GB/s --inter-node-bandwidth 25GB/s";
/// Links that cost nothing.
const IDEAL: &str =
    "--intra-node-bandwidth 1e18 --inter-node-bandwidth 1e18 --intra-node-latency 0 --inter-node-latency 0";

fn plan(flags: &str) -> Launch {
    with_files(&format!("plan {flags}"), &[real_report()])
}

fn layouts(flags: &str) -> Vec<Value> {
    list(&plan(&format!("{flags} --format json")).exits(0).json()["layouts"]).to_vec()
}

/// The only layout that the flags allow.
fn only(flags: &str) -> Value {
    layouts(flags).into_iter().exactly_one().unwrap_or_else(|_| panic!("{flags} allows several layouts"))
}

fn sum(parts: &Value) -> f64 {
    parts.as_object().unwrap().values().map(number).sum()
}

#[track_caller]
fn assert_near(got: f64, want: f64, share: f64) {
    assert!((got / want - 1.0).abs() < share, "{got} is not {want}");
}

#[test]
fn every_layout_divides_the_job_and_its_figures_agree() {
    let all = layouts(&format!("--model llama3-70b --gpus 96 --global-batch 192 --gpu-memory 80G {LINKS}"));
    assert!(all.is_sorted_by(|a, b| number(&a["seconds"]) <= number(&b["seconds"])));
    assert!([true, false].iter().all(|fits| all.iter().any(|layout| layout["fits"] == *fits)));
    for layout in &all {
        let [tp, pp, dp, micro_batch] = ["tp", "pp", "dp", "micro_batch"].map(|key| count(&layout[key]));
        assert!(tp * pp * dp == 96 && 64 % tp == 0 && pp <= 80 && 192 % (dp * micro_batch) == 0, "{layout}");
        assert_close(&layout["seconds"], sum(&layout["parts"]));
        assert_close(&layout["memory_bytes"], sum(&layout["memory"]));
        assert_close(&layout["tokens_per_second"], 192.0 * 8192.0 / number(&layout["seconds"]));
        assert_eq!(layout["fits"], number(&layout["memory_bytes"]) <= 80.0 * f64::from(1 << 30));
        for (width, part) in [(tp, "tensor_parallel"), (pp, "pipeline"), (dp, "data_parallel")] {
            assert_eq!(width > 1, number(&layout["parts"][part]) > 0.0, "{layout}");
        }
        assert!((0.0..0.66).contains(&number(&layout["mfu"])), "{layout}");
    }
}

#[test]
fn one_gpu_takes_its_simulated_blocks_and_the_output_layer() {
    let job = "--model llama3-8b --gpus 1 --global-batch 64 --micro-batch 1";
    let predicted =
        with_files("predict --layer block --model llama3-8b --ranks 1 --format json", &[real_report()]);
    let block = number(&predicted.exits(0).json()["results"][0]["seconds"]["median"]);
    let output = 6.0 * 8192.0 * 4096.0 * 128_256.0 / 700e12;
    let [none, selective, full] =
        ["none", "selective", "full"].map(|kind| only(&format!("{job} --recompute {kind}")));
    assert_near(number(&none["seconds"]), 64.0 * (32.0 * block + output), 0.02);
    assert_near(number(&full["seconds"]), 64.0 * (32.0 * block * 4.0 / 3.0 + output), 0.03);
    for (less, more) in [(&none, &selective), (&selective, &full)] {
        assert!(number(&less["seconds"]) < number(&more["seconds"]), "{less} {more}");
        assert!(number(&less["memory_bytes"]) > number(&more["memory_bytes"]), "{less} {more}");
    }
}

#[test]
fn the_bubble_is_one_micro_batch_for_each_further_stage() {
    let job = "--model gpt3-175b --gpus 4 --tp 1 --pp 4 --micro-batch 1 --recompute none";
    let bubble =
        |batch: usize| number(&only(&format!("{job} --global-batch {batch} {IDEAL}"))["parts"]["pipeline"]);
    let stage = 24.0 * 72.0 * 2048.0 * 12288.0 * 12288.0 / 700e12;
    assert_near(bubble(1), 3.0 * stage, 0.08);
    // Each later micro-batch waits for the output layer, which only the last of the four stages has.
    let output = 6.0 * 2048.0 * 12288.0 * 50257.0 / 700e12;
    assert_near(bubble(101) - bubble(1), 100.0 * 0.75 * output, 0.08);
}

#[test]
fn replicas_reduce_over_the_nics_of_their_own_gpus() {
    let exposed = |flags: &str| {
        let job = "--model llama3-70b --pp 1 --global-batch 16 --micro-batch 1 --recompute full --zero 0";
        number(&only(&format!("{job} {flags} {LINKS}"))["parts"]["data_parallel"])
    };
    // A node sends the same bytes whether its four GPUs are four replicas or one.
    let ring = 2.0 * 15.0 / 16.0 * 2.0 * 70.55e9 / 4.0 / 25e9;
    assert_near(exposed("--gpus 16 --tp 1 --no-overlap"), ring, 0.02);
    assert_near(exposed("--gpus 64 --tp 4 --no-overlap"), ring, 0.02);
    assert!(exposed("--gpus 64 --tp 4") < 0.8 * ring);
}

#[test]
fn the_text_leads_with_the_fastest_layout_that_fits_and_gives_its_flags() {
    let job =
        format!("--model llama3-405b --gpus 1024 --global-batch 2048 --pp 16 --sequence-parallel {LINKS}");
    let best = layouts(&job).into_iter().find(|layout| layout["fits"] == true).unwrap();
    let ran = plan(&format!("{job} --output plan.json")).exits(0);
    let answer = format!(
        "train with tp {}, pp 16, dp {}, micro-batch {}",
        best["tp"], best["dp"], best["micro_batch"]
    );
    assert!(ran.stdout.lines().next().unwrap().contains(&answer), "{ran}");
    for part in [
        "Runner-up",
        &format!("--tensor-model-parallel-size {} ", best["tp"]),
        "--decoder-first-pipeline-num-layers 7",
        "--sequence-parallel",
        "what the hardware allows",
        "the report has no attention",
    ] {
        assert!(ran.stdout.contains(part), "no `{part}`: {ran}");
    }
    let saved = read_json(&ran.folder().join("plan.json"));
    assert_eq!(with_files("report", std::slice::from_ref(&saved)).exits(0).stdout, ran.stdout);
    let layouts = list(&saved["layouts"]).len();
    let rows = with_files("report --format csv", &[saved]).exits(0).stdout;
    assert!(
        rows.starts_with("tp,pp,dp,") && rows.lines().count() == 1 + layouts && !rows.contains("null"),
        "{rows}"
    );
}

#[test]
fn where_nothing_fits_it_names_the_fewest_gpus_that_would() {
    let job = format!("--model llama3-70b --global-batch 64 --gpu-memory 80G {LINKS}");
    let report = plan(&format!("{job} --gpus 4 --format json")).exits(0).json();
    let enough = count(&report["plan"]["fits_from_gpus"]);
    let any_fits =
        |gpus: usize| layouts(&format!("{job} --gpus {gpus}")).iter().any(|layout| layout["fits"] == true);
    assert!(enough == 20 && any_fits(20) && !any_fits(16), "{enough}");
    let summary = plan(&format!("{job} --gpus 4")).exits(0).stdout;
    assert!(summary.starts_with("PREDICTED: no layout fits on 4 GPUs; it takes 20 GPUs"), "{summary}");
}

#[test]
fn the_advice_on_a_width_agrees_with_the_plan_for_it() {
    let model = format!("--model llama3-70b --sequence-parallel {LINKS}");
    let predicted =
        with_files(&format!("predict --layer block {model} --ranks 4:32 --format json"), &[real_report()]);
    let predicted = predicted.exits(0).json();
    let points = list(&predicted["scaling"][0]["points"]);
    assert!(!points.iter().map(|point| &point["fit"]["fits"]).all_equal());
    for point in points {
        let width = &point["rank_count"];
        let planned = layouts(&format!("{model} --gpus {width} --tp {width} --global-batch 8"));
        let least =
            planned.iter().map(|layout| number(&layout["memory_bytes"])).fold(f64::INFINITY, f64::min);
        assert_close(&point["fit"]["memory_bytes"], least);
        assert_eq!(point["fit"]["fits"], planned.iter().any(|layout| layout["fits"] == true));
    }
}

#[test]
fn a_cpus_report_plans_a_model_from_a_config() {
    let report = quick_cpu("--only gemm,stream,collective").on_ranks(2).passes();
    let job = "plan --model tiny.json --gpus 2 --global-batch 4 --gpu-memory 1G --format json";
    let planned = with_files(job, &[report]).file("tiny.json", &tiny_llama().to_string()).exits(0).json();
    assert!(planned["plan"]["model"]["name"] == "tiny" && planned["layouts"][0]["fits"] == true, "{planned}");
    assert!((0.0..=1.0).contains(&number(&planned["layouts"][0]["mfu"])));
}

#[test]
fn a_job_without_an_answer_is_refused_with_the_fix() {
    for (flags, cause) in [
        (format!("--gpus 37 --global-batch 8 {LINKS}"), "The nearest that works is --gpus"),
        (format!("--gpus 12 --global-batch 12 --tp 3 {LINKS}"), "must divide the 32 heads"),
        ("--gpus 8 --global-batch 8 --intra-node-bandwidth 300G".to_owned(), "--inter-node-bandwidth 25GB/s"),
        ("--gpus 1 --global-batch 8 --dtype fp16".to_owned(), "no fp16 GEMM"),
    ] {
        plan(&format!("--model llama3-8b {flags}")).exits(2).says_once(&[cause]);
    }
    let partly = plan(&format!("--model llama3-8b --gpus 4 --global-batch 8 --tp 2,3 {LINKS}"));
    partly.exits(0).says_once(&["warning: no layout has --tp 3"]);
}

#[test]
fn a_small_model_waits_for_eager_launches_unless_told_otherwise() {
    let job = format!("--gpus 2 --global-batch 8 --tp 2 --micro-batch 1 --recompute none {LINKS}");
    let small = format!("--model llama3-8b --seq-len 128 {job}");
    let seconds = |flag: &str| number(&only(&format!("{small} {flag}"))["seconds"]);
    assert_eq!(seconds(""), seconds("--launch-overhead 100us"));
    assert!(seconds("") > 2.0 * seconds("--launch-overhead 10us"));
    let is_warned =
        |flags: &str| plan(&format!("{flags} --gpu-memory 1T")).exits(0).stdout.contains("PyTorch");
    assert!(is_warned(&small));
    assert!(!is_warned(&format!("{small} --launch-overhead 100us")));
    assert!(!is_warned(&format!("--model llama3-8b {job}")));
}
