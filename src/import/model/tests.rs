use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use serde_json::json;

use super::*;
use crate::types::Positions;

fn llama() -> Value {
    json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256, "rope_theta": 500_000.0,
        "max_position_embeddings": 8192, "hidden_act": "silu", "tie_word_embeddings": false,
    })
}

fn gpt2() -> Value {
    json!({"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_inner": null})
}

fn with(mut json: Value, changes: Value) -> Value {
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    json
}

fn of_bytes(bytes: &[u8]) -> Result<ModelConfig, String> {
    let name = ModelName::new("llama3-8b");
    read(bytes).map(|model| ModelConfig { name, ..model }).map_err(|error| format!("{error:#}"))
}

fn of(json: &Value) -> Result<ModelConfig, String> {
    of_bytes(json.to_string().as_bytes())
}

#[test]
fn each_family_gives_its_published_size() {
    assert_eq!(of(&llama()), Ok(Model::Llama3_8b.config()));
    assert_eq!(of(&gpt2()).unwrap().parameters(), 124_439_808.0);
    let mistral = json!({"model_type": "mistral", "vocab_size": 32000});
    assert_eq!(of(&with(llama(), mistral)).unwrap().parameters(), 7_241_732_096.0);
    let qwen3 = json!({
        "model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28,
        "num_attention_heads": 16, "vocab_size": 151_936, "tie_word_embeddings": true,
        "rope_parameters": {"rope_theta": 1e6},
    });
    let qwen3 = of(&with(llama(), qwen3)).unwrap();
    assert_eq!((qwen3.head_dim, qwen3.positions), (128, Positions::Rotary { theta: 1_000_000 }));
    assert_eq!((qwen3.parameters() / 1e6).round(), 596.0);
    let qwen = json!({
        "model_type": "qwen", "intermediate_size": 22016, "num_key_value_heads": null, "vocab_size": 151_936,
    });
    assert_eq!((of(&with(llama(), qwen)).unwrap().parameters() / 1e6).round(), 7721.0);
}

/// The shapes are layers, hidden, ffn, heads, KV heads and vocabulary. The counts are those of the published weights.
/// What tpbench's nearest block lacks or adds, such as norms on Q and K, is under a ten-thousandth of them.
#[test]
fn the_other_families_give_their_published_sizes() {
    let parameters = |family: &str, [layers, hidden, ffn, heads, kv_heads, vocabulary]: [usize; 6]| {
        let mut config = json!({
            "model_type": family, "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn,
            "num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocabulary,
        });
        if family == "granite" {
            config["tie_word_embeddings"] = json!(true);
        }
        of(&config).unwrap().parameters()
    };
    for (model, family, shape, published) in [
        ("Apertus-8B-2509", "apertus", [32, 4096, 21504, 32, 8, 131_072], 8_053_338_176.0),
        ("OLMo-7B", "olmo", [32, 4096, 11008, 32, 32, 50304], 6_888_095_744.0),
        ("OLMo-2-1124-13B", "olmo2", [40, 5120, 13824, 40, 40, 100_352], 13_716_198_400.0),
        ("Olmo-3-1025-7B", "olmo3", [32, 4096, 11008, 32, 32, 100_278], 7_298_011_136.0),
        ("Olmo-3-1125-32B", "olmo3", [64, 5120, 27648, 40, 8, 100_278], 32_233_522_176.0),
        ("granite-3.3-8b", "granite", [40, 4096, 12800, 32, 8, 49159], 8_170_864_640.0),
        ("phi-2", "phi", [32, 2560, 10240, 32, 32, 51200], 2_779_683_840.0),
        ("phi-4", "phi3", [40, 5120, 17920, 40, 10, 100_352], 14_659_507_200.0),
        ("gemma-7b", "gemma", [28, 3072, 24576, 16, 16, 256_000], 8_537_680_896.0),
        ("gemma-2-9b", "gemma2", [42, 3584, 14336, 16, 8, 256_000], 9_241_705_984.0),
        ("gpt-neox-20b", "gpt_neox", [44, 6144, 24576, 64, 64, 50432], 20_554_567_680.0),
    ] {
        let counted = parameters(family, shape);
        assert!((counted / published - 1.0).abs() < 1e-4, "{model} has {counted}");
    }
    // These two are rounded, and have not been compared with the weights.
    assert_eq!((parameters("apertus", [80, 8192, 43008, 64, 8, 131_072]) / 1e8).round(), 706.0);
    assert_eq!((parameters("nemotron", [32, 6144, 24576, 48, 8, 256_000]) / 1e8).round(), 156.0);
}

#[test]
fn a_multimodal_file_gives_its_text_model_with_the_defaults_that_it_leaves_out() {
    let millions = |config: Value| (of(&config).unwrap().parameters() / 1e6).round();
    let gemma = json!({
        "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
    });
    assert_eq!(millions(json!({"model_type": "gemma3", "text_config": gemma})), 3880.0);
    let llava = json!({"model_type": "llava", "text_config": {"model_type": "llama"}});
    assert_eq!(millions(llava.clone()), 6738.0);
    assert_eq!(millions(with(llava, json!({"tie_word_embeddings": true}))), 6738.0 - 131.0);
}

#[test]
fn a_model_that_cannot_be_used_is_refused_with_its_cause() {
    for (changes, cause) in [
        (
            json!({"model_type": "mixtral", "num_local_experts": 8}),
            "mixture of experts (num_local_experts is 8)",
        ),
        (json!({"model_type": "qwen3_moe"}), "mixture of experts"),
        (json!({"model_type": "llama4", "text_config": {"num_local_experts": 16}}), "mixture of experts"),
        (json!({"model_type": "llava", "text_config": {"model_type": "t5"}}), "model_type is \"t5\""),
        (json!({"model_type": "bert"}), "model_type is \"bert\""),
        (json!({"model_type": null}), "no model_type"),
        (json!({"hidden_size": null}), "no hidden_size"),
        (json!({"hidden_size": "4096"}), "hidden_size is \"4096\", and must be a whole number"),
        (json!({"hidden_size": 4100}), "32 attention heads do not divide"),
        (json!({"head_dim": 65}), "head dimension of 65 is odd"),
        (json!({"num_hidden_layers": 1e9}), "from 1 to 1024"),
        (json!({"num_key_value_heads": 5}), "num_key_value_heads (5) does not divide"),
        (json!({"hidden_act": "gelu"}), "hidden_act is \"gelu\""),
    ] {
        let error = of(&with(llama(), changes)).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    for (text, cause) in [
        (" \n", "empty"),
        ("{\"a\": 1", "cut short"),
        ("<html>", "web page"),
        ("{'a': 1}", "line 1"),
        ("[]", "object"),
    ] {
        assert!(of_bytes(text.as_bytes()).unwrap_err().contains(cause), "{text}");
    }
}

#[test]
fn a_model_is_named_after_its_file_or_a_folder_that_is_its_own() {
    let model = config::read(&llama()).unwrap();
    for (file, is_named_folder, name) in [
        ("/models/Hermes-3-8B/config.json", false, "Hermes-3-8B"),
        ("/models/my-Llama/config.json", false, "my-Llama"),
        ("/models/mine/config.json", true, "mine"),
        ("/models/Qwen2.5-7B.json", false, "Qwen2.5-7B"),
        ("/hub/models--NousResearch--Hermes/snapshots/b968826d/config.json", false, "Hermes"),
        ("/home/Downloads/config.json", false, "llama-8.03b"),
        ("/runs/llama3-70b/config.json", true, "llama-8.03b"),
        ("/models/Qwen3-8B/config.json", false, "llama-8.03b"),
        ("/models/gemma/config.json", true, "llama-8.03b"),
        ("/models/Llama-3.1-Nemotron-8B/config.json", false, "Llama-3.1-Nemotron-8B"),
        ("/models/dolphin-8b/config.json", false, "dolphin-8b"),
        ("/config.json", false, "llama-8.03b"),
    ] {
        assert_eq!(name_of(Path::new(file), is_named_folder, &model), name);
    }
    assert_eq!(ModelName::new("two\nlines").as_str(), "two lines");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_saved_form_gives_the_clean_model(
        order in Just((0..11).collect_vec()).prop_shuffle(),
        line_end in select(&["", "\n", "\r\n", "\r", "\n\t"][..]),
        [has_mark, is_utf16, has_floats] in any::<[bool; 3]>(),
    ) {
        let clean = llama();
        let entries = clean.as_object().unwrap().iter().map(|(key, value)| match value.as_u64() {
            Some(count) if has_floats => format!("\"{key}\": {count}.0"),
            _ => format!("\"{key}\":{value}"),
        });
        let entries = entries.collect_vec();
        let mark = if has_mark || is_utf16 { "\u{feff}" } else { "" };
        let lines = order.iter().map(|&index| &entries[index]).join(&format!(",{line_end}"));
        let text = format!("{mark}{{{lines}}}{line_end}");
        let bytes = if is_utf16 { text.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
        prop_assert_eq!(of_bytes(&bytes), Ok(Model::Llama3_8b.config()));
    }

    #[test]
    fn a_changed_value_is_refused_or_gives_a_valid_model(
        clean in select(vec![llama(), gpt2()]),
        place: prop::sample::Index,
        value in select(vec![
            json!(0), json!(-1), json!(1), json!(0.5), json!(3 << 22), json!(1e300), json!(""), json!([]), json!(null),
        ]),
    ) {
        let keys = clean.as_object().unwrap().keys().cloned().collect_vec();
        let changed = with(clean, json!({place.get(&keys): value}));
        if let Ok(model) = of(&changed) {
            prop_assert!(model.is_valid() && model.parameters().is_finite(), "{changed}");
        }
    }
}
