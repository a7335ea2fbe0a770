//! `--model` with a Hugging Face config.json.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

/// A model of the Llama family that is small enough for a CPU.
pub fn tiny_llama() -> Value {
    json!({
        "model_type": "llama", "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 4,
        "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1000,
    })
}

#[test]
fn a_folder_gives_its_name_and_shapes_to_the_report() {
    let models = tempfile::tempdir().unwrap();
    let folder = models.path().join("Tiny-1.5");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("config.json"), tiny_llama().to_string()).unwrap();
    let report = quick_cpu("tp --tokens 32").args(["--model".into(), folder]).passes();
    let params = &report["results"][0]["params"];
    assert_eq!([&params["hidden"], &params["ffn"], &params["model_config"]["layers"]], [256, 384, 4]);
    assert!(with_files("report", &[report]).exits(0).stdout.contains("Tiny-1.5"));
}

#[test]
fn a_model_that_cannot_run_gives_one_message_on_any_number_of_ranks() {
    let mut config = tiny_llama();
    config["num_local_experts"] = 8.into();
    let launch = quick_cpu("tp --model odd.json").file("odd.json", &config.to_string());
    launch.on_ranks(2).exits(2).says_once(&["odd", "mixture of experts"]);
}

#[test]
fn another_family_runs_the_nearest_block_and_says_how_it_differs() {
    let mut config = tiny_llama();
    config["model_type"] = "gemma".into();
    let launch = quick_cpu("tp --layer block --tokens 16 --model config.json");
    let report = launch.file("config.json", &config.to_string()).passes();
    let params = &report["results"][0]["params"];
    assert_eq!([&params["heads"], &params["kv_heads"], &params["head_dim"]], [8, 4, 128]);
    let text = with_files("report", &[report]).exits(0).stdout;
    assert!(text.contains("gemma-0.005b has GeGLU for SwiGLU; 4 heads of 256 for 8 of 128"), "{text}");
}

#[test]
fn a_wrong_name_or_a_large_file_is_refused_with_the_fix() {
    assert!(tpbench("tp --model llama3-7b").exits(2).stderr.contains("give llama3-8b, llama3-70b"));
    let large = tpbench("tp --model weights").file("weights", &" ".repeat(17 << 20));
    assert!(large.exits(2).stderr.contains("the limit is 16 MiB"));
}
