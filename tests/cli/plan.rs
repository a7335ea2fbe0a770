//! `plan` on a real H200's rates, against arithmetic done by hand.

use itertools::Itertools;
use serde_json::{Value, json};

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

/// The only layout that the flags allow, with room for it. Unless they say otherwise, only tp, pp and dp divide it.
fn only(flags: &str) -> Value {
    let plain = ["--cp=1", "--virtual-stages=1", "--sequence-parallel=false"];
    let others = plain.iter().filter(|flag| !flags.contains(flag.split('=').next().unwrap())).join(" ");
    layouts(&format!("{flags} {others} --gpu-memory 64T"))
        .into_iter()
        .exactly_one()
        .unwrap_or_else(|_| panic!("{flags} allows several layouts"))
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
        let [tp, cp, pp, dp, micro_batch] =
            ["tp", "cp", "pp", "dp", "micro_batch"].map(|key| count(&layout[key]));
        assert!(
            tp * cp * pp * dp == 96 && 64 % tp == 0 && pp <= 80 && 192 % (dp * micro_batch) == 0,
            "{layout}"
        );
        assert_close(&layout["seconds"], sum(&layout["parts"]));
        assert_close(&layout["memory_bytes"], sum(&layout["memory"]));
        assert_close(&layout["tokens_per_second"], 192.0 * 8192.0 / number(&layout["seconds"]));
        assert_eq!(layout["fits"], number(&layout["memory_bytes"]) <= 80.0 * f64::from(1 << 30));
        for (width, part) in
            [(tp, "tensor_parallel"), (pp, "pipeline"), (cp, "context_parallel"), (dp * cp, "data_parallel")]
        {
            assert_eq!(width > 1, number(&layout["parts"][part]) > 0.0, "{layout}");
        }
        assert!(layout["virtual_stages"] == 1 || (192 / dp / micro_batch) % pp == 0, "{layout}");
        assert_close(&layout["tokens_per_second_per_gpu"], number(&layout["tokens_per_second"]) / 96.0);
        assert_close(&layout["flops_per_second_per_gpu"], number(&layout["mfu"]) * 989e12);
        assert!((0.0..0.71).contains(&number(&layout["mfu"])), "{layout}");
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
    // Fused attention keeps no scores to save.
    assert_eq!(none["memory_bytes"], selective["memory_bytes"]);
    assert!(number(&full["memory"]["activations"]) < 0.3 * number(&none["memory"]["activations"]));
    let [kept, recomputed] = ["none", "selective"].map(|kind| {
        number(&only(&format!("{job} --recompute {kind} --attention unfused"))["memory"]["activations"])
    });
    assert_eq!(kept - recomputed, 31.0 * 5.0 * 32.0 * 8192.0 * 8192.0);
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
fn virtual_stages_divide_the_bubble() {
    let job = format!(
        "--model gpt3-175b --gpus 4 --tp 1 --pp 4 --micro-batch 1 --recompute none --global-batch 4 {IDEAL}"
    );
    let pipeline =
        |chunks: usize| number(&only(&format!("{job} --virtual-stages {chunks}"))["parts"]["pipeline"]);
    let stage = 24.0 * 72.0 * 2048.0 * 12288.0 * 12288.0 / 700e12;
    assert_near(pipeline(1) - pipeline(4), 3.0 * stage * 0.75, 0.08);
}

#[test]
fn context_parallelism_divides_the_work_the_activations_and_the_optimiser() {
    let job = format!("--model llama3-8b --seq-len 65536 --global-batch 1 --recompute none --zero 1 {IDEAL}");
    let [one, four] = [1, 4].map(|cp| only(&format!("{job} --gpus {cp} --cp {cp} --tp 1 --pp 1")));
    assert_near(4.0 * number(&four["seconds"]), number(&one["seconds"]), 0.04);
    for (part, share) in [("activations", 0.25), ("optimiser", 0.25), ("weights", 1.0)] {
        assert_close(&four["memory"][part], share * number(&one["memory"][part]));
    }
}

#[test]
fn fp8_speeds_up_the_blocks_gemms_and_halves_their_saved_inputs() {
    let mut report = real_report();
    let results = report["results"].as_array_mut().unwrap();
    let is_gemm = |result: &Value| result["benchmark"] == "gemm" && result["params"]["dtype"] == "bf16";
    for mut gemm in results.clone().into_iter().filter(is_gemm) {
        gemm["case"] = text(&gemm["case"]).replace("bf16", "fp8").into();
        gemm["params"]["dtype"] = "fp8".into();
        gemm["metrics"]["flops_per_second"] = (2.0 * number(&gemm["metrics"]["flops_per_second"])).into();
        results.push(gemm);
    }
    let job =
        "plan --model llama3-8b --gpus 1 --global-batch 64 --micro-batch 1 --recompute none --gpu-memory 1T";
    let ask = |flags: &str| with_files(&format!("{job} {flags}"), std::slice::from_ref(&report)).exits(0);
    let [bf16, fp8] = ["bf16", "fp8"].map(|dtype| ask(&format!("--dtype {dtype} --format json")).json());
    let saved = |figure: &str| {
        let [bf16, fp8] = [&bf16, &fp8].map(|report| number(report["layouts"][0].pointer(figure).unwrap()));
        bf16 - fp8
    };
    // The casts take back a part of what the GEMMs gain.
    let gemms = 64.0 * 8192.0 * 6.0 * 6.98e9 / 700e12;
    assert!((0.35..0.5).contains(&(saved("/seconds") / gemms)), "{}", saved("/seconds"));
    // Two norms' outputs and the activation's lose a byte, and attention's output gains one.
    assert_eq!(saved("/memory/activations"), 32.5 * 8192.0 * (2.0 * 4096.0 + 14336.0 - 4096.0));
    assert_eq!(saved("/memory/weights"), 0.0);
    assert_eq!(fp8["plan"]["peak_flops_per_second"], 1978e12);
    let text = ask("--dtype fp8").stdout;
    assert!(
        ["--bf16", "--fp8-format hybrid", "--fp8-param-gather"].iter().all(|flag| text.contains(flag)),
        "{text}"
    );
}

#[test]
fn replicas_reduce_over_the_nics_of_their_own_gpus() {
    let exposed = |flags: &str| {
        let job = "--model llama3-70b --pp 1 --global-batch 16 --micro-batch 1 --recompute full --zero 0";
        number(&only(&format!("{job} {flags} {LINKS}"))["parts"]["data_parallel"])
    };
    // A node sends the same bytes whether its four GPUs are four replicas or one.
    let ring = 2.0 * 15.0 / 16.0 * 4.0 * 70.55e9 / 4.0 / 25e9;
    assert_near(exposed("--gpus 16 --tp 1 --no-overlap"), ring, 0.02);
    assert_near(exposed("--gpus 64 --tp 4 --no-overlap"), ring, 0.02);
    assert_near(exposed("--gpus 64 --tp 4 --no-overlap --gradients bf16"), ring / 2.0, 0.02);
    assert!(exposed("--gpus 64 --tp 4") < 0.9 * ring);
}

#[test]
fn the_recommended_layout_leaves_headroom_and_a_faster_one_is_shown_as_tight() {
    let job = format!("--model llama3-8b --gpus 8 --global-batch 64 --gpu-memory 80G {LINKS}");
    let recommended = |flags: &str| {
        let all = layouts(&format!("{job} {flags}"));
        (all.iter().positions(|layout| layout["recommended"] == true).exactly_one().unwrap(), all)
    };
    let gibibytes = |layout: &Value| number(&layout["memory_bytes"]) / f64::from(1 << 30);
    let (usual, all) = recommended("");
    assert_eq!(Some(usual), all.iter().position(|layout| gibibytes(layout) <= 64.0));
    assert!(all[..usual].iter().all(|layout| layout["tight"] == layout["fits"]));
    let (fastest, _) = recommended("--headroom 0%");
    assert!(fastest < usual && Some(fastest) == all.iter().position(|layout| layout["fits"] == true));
    assert!(plan(&job).exits(0).stdout.contains("GiB, which is tight"));

    let (smallest, _) = recommended("--headroom 99%");
    assert!(all.iter().all(|layout| gibibytes(layout) >= gibibytes(&all[smallest])));
    assert!(plan(&format!("{job} --headroom 99%")).exits(0).stdout.contains("so it is tight"));
}

/// The expected settings are those that Megatron-LM's validation asks for.
#[test]
fn each_layout_has_the_environment_that_its_flags_need() {
    let job = format!("--model llama3-405b --gpus 64 --global-batch 64 --gpu-memory 64T {LINKS}");
    for (flags, wanted, unwanted) in [
        ("--tp 4 --sequence-parallel", "CONNECTIONS=1\n  export UB_SKIPMC=1\n", "--grad-reduce-in-bf16"),
        ("--tp 8 --sequence-parallel --ranks-per-node 8", "--tp-comm-overlap", "UB_SKIPMC"),
        ("--tp 8 --sequence-parallel", "--sequence-parallel", "--tp-comm-overlap"),
        ("--tp 1 --cp 2 --zero 1", "export CUDA_DEVICE_MAX_CONNECTIONS=1", "unset"),
        ("--tp 2 --pp 1 --zero 3", "unset CUDA_DEVICE_MAX_CONNECTIONS", "export"),
        ("--pp 8 --virtual-stages 8", "-layout 'Et*1|(t*2|)*62,t*1L'", "--decoder-first"),
        ("--pp 2 --virtual-stages 7", "--num-virtual-stages-per-pipeline-rank 7", "-layout"),
        ("--recompute selective --gradients bf16", "--grad-reduce-in-bf16", "layernorm"),
    ] {
        let text = plan(&format!("{job} {flags}")).exits(0).stdout;
        assert!(text.contains(wanted) && !text.contains(unwanted), "{flags}: {text}");
    }
}

/// The H200's report as if from four GPUs, of which the last `slow` take twice as long and are called `name`.
fn four_gpus(slow: usize, name: &str) -> Value {
    let mut report = real_report();
    let is_slow = |rank: usize| rank >= 4 - slow;
    let rank = |index: usize| {
        let mut rank = report["ranks"][0].clone();
        rank["rank"] = index.into();
        rank["local_rank"] = index.into();
        rank["device"]["uuid"] = format!("GPU-{index}").into();
        if is_slow(index) {
            rank["device"]["name"] = name.into();
        }
        rank
    };
    report["ranks"] = (0..4).map(rank).collect();
    let results = report["results"].as_array_mut().unwrap();
    results.retain(|result| {
        result["device"] == "cuda" && ["gemm", "stream"].iter().any(|own| result["benchmark"] == *own)
    });
    for result in results {
        let seconds = number(&result["seconds"]["median"]);
        let times = (0..4).map(|rank| if is_slow(rank) { 2.0 * seconds } else { seconds }).collect_vec();
        result["rank_count"] = 4.into();
        result["members"] = "0-3".into();
        result["per_rank"] = json!({"seconds": times});
    }
    report
}

const ON_FOUR: &str =
    "plan --model llama3-8b --gpus 4 --global-batch 8 --tp 4 --intra-node-bandwidth 300GB/s --format json";

const NODE: &str = "--ranks-per-node 4 --intra-node-topology mesh";

fn best_step(report: Value, flags: &str) -> f64 {
    number(&with_files(&format!("{ON_FOUR} {flags}"), &[report]).exits(0).json()["layouts"][0]["seconds"])
}

#[test]
fn an_accused_gpu_is_left_out_of_the_rates() {
    let degraded = four_gpus(1, "NVIDIA H200");
    assert_near(best_step(degraded.clone(), ""), best_step(four_gpus(0, ""), ""), 1e-9);
    let ran = with_files(ON_FOUR, &[degraded]).exits(0);
    assert!(ran.stdout.contains("accuses rank 3 (vm), left out of the rates"), "{ran}");
}

#[test]
fn mixed_gpus_are_refused_until_one_model_is_chosen() {
    let mixed = four_gpus(2, "NVIDIA GH200 120GB");
    for command in [ON_FOUR, "predict", "predict --gpu-model A100"] {
        let ran = with_files(command, std::slice::from_ref(&mixed)).exits(2);
        ran.says_once(&["--gpu-model \"NVIDIA H200\" or --gpu-model \"NVIDIA GH200 120GB\""]);
    }
    let step = |model: &str| best_step(mixed.clone(), &format!("--gpu-model {model} {NODE}"));
    assert_near(step("h200"), best_step(four_gpus(0, ""), NODE), 1e-9);
    assert_near(step("GH200"), 2.0 * step("h200"), 0.1);
}

#[test]
fn the_text_leads_with_the_recommended_layout_and_gives_its_flags() {
    let job = format!(
        "--model llama3-405b --gpus 1024 --global-batch 2048 --pp 16 --virtual-stages 1 --cp 1 {LINKS}"
    );
    let best = layouts(&job).into_iter().find(|layout| layout["recommended"] == true).unwrap();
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
        "MFU of 989 TFLOP/s",
        "4 GPUs each, connected by a switch",
        "nodes are assumed to have 4",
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
    let report = plan(&format!("{job} --gpus 4 --format json")).exits(2).json();
    assert!(list(&report["layouts"]).iter().all(|layout| layout["recommended"] == false));
    // 70.6 billion parameters at 18 bytes need 16 GPUs for their state alone.
    assert_eq!(report["plan"]["fits_from_gpus"], 20);
    plan(&format!("{job} --gpus 20")).exits(0);
    let ran = plan(&format!("{job} --gpus 16")).exits(2);
    assert!(ran.stdout.starts_with("PREDICTED: no layout fits on 16 GPUs; it takes 20 GPUs"), "{ran}");
    ran.says_once(&["needs more memory than a GPU's 80"]);
}

#[test]
fn the_memory_at_a_width_agrees_with_the_plan_for_it() {
    let model = format!("--model llama3-70b --sequence-parallel {LINKS}");
    let predicted =
        with_files(&format!("predict --layer block {model} --ranks 4:32 --format json"), &[real_report()]);
    let predicted = predicted.exits(0).json();
    let points = list(&predicted["scaling"][0]["points"]);
    assert!(!points.iter().map(|point| &point["fit"]["fits"]).all_equal());
    assert!(predicted["scaling"][0]["advice"].is_null());
    for point in points {
        let width = &point["rank_count"];
        let ran =
            plan(&format!("{model} --gpus {width} --tp {width} --global-batch 8 --no-overlap --format json"))
                .run();
        let least = list(&ran.json()["layouts"])
            .iter()
            .map(|layout| number(&layout["memory_bytes"]))
            .reduce(f64::min);
        assert_close(&point["fit"]["memory_bytes"], least.unwrap());
        assert_eq!(point["fit"]["fits"], ran.status == Some(0));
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
        (
            format!("--gpus 37 --global-batch 8 {LINKS}"),
            "dp would be 37, and must divide the global batch of 8. The nearest",
        ),
        (format!("--gpus 6 --global-batch 6 --cp 3 {LINKS}"), "GPUs: 2 x cp must divide the 8192 tokens"),
        (
            format!("--gpus 4 --global-batch 6 --pp 4 --virtual-stages 2 {LINKS}"),
            "pp must divide the number of micro-batches",
        ),
        (
            format!("--gpus 4 --global-batch 8 --pp 4 --virtual-stages 5 {LINKS}"),
            "must divide the 32 layers, or one or two more",
        ),
        (
            format!("--gpus 2 --global-batch 8 --tp 2 --seq-len 999 --sequence-parallel {LINKS}"),
            "tp x cp must divide the 999 tokens",
        ),
        (format!("--gpus 2 --global-batch 8 --gradients fp16 {LINKS}"), "pass --gradients fp32"),
        (format!("--gpus 2 --global-batch 8 --headroom 100% {LINKS}"), "give less than 100%"),
        (format!("--gpus 12 --global-batch 12 --tp 3 {LINKS}"), "must divide the 32 heads"),
        ("--gpus 8 --global-batch 8 --intra-node-bandwidth 300G".to_owned(), "--inter-node-bandwidth 25GB/s"),
        ("--gpus 1 --global-batch 8 --dtype fp16".to_owned(), "no fp16 GEMM"),
    ] {
        plan(&format!("--model llama3-8b {flags}")).exits(2).says_once(&[cause]);
    }
    let partly = plan(&format!("--model llama3-8b --gpus 4 --global-batch 8 --tp 2,3 {LINKS}"));
    partly.exits(0).says_once(&["warning: no layout has --tp 3: tp must divide the 32 heads"]);
    let odd = plan(&format!(
        "--model llama3-8b --gpus 4 --global-batch 8 --seq-len 999 --sequence-parallel {LINKS}"
    ));
    odd.exits(0).says_once(&["warning: no layout has --sequence-parallel"]);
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
