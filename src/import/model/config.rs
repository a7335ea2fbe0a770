//! The keys of a config.json. A key that is absent or null has the default that Transformers gives it, except that
//! the main sizes must be there.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

use crate::types::{Activation, ModelConfig, ModelName, Norm, Positions};

/// The keys under which the families of Transformers count their experts.
const EXPERTS: [&str; 5] =
    ["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", "num_experts_per_tok"];
const MAIN_SIZES: [&str; 5] =
    ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"];

/// A row of `families.csv`: a family with Llama's keys, what its block is made of, and its defaults in Transformers.
#[derive(Clone, Deserialize)]
struct Family {
    /// Its values of `model_type`, between spaces.
    names: String,
    /// A part of its `hidden_act`.
    function: String,
    /// The activation with a kernel that has as many inputs.
    activation: Activation,
    norm: Norm,
    /// `None` stands for as many as the query heads.
    kv_heads: Option<usize>,
    /// `None` stands for the hidden size over the heads.
    head_dim: Option<usize>,
    context: usize,
    theta: f64,
    tied_embeddings: bool,
    /// The values of [`MAIN_SIZES`] that a multimodal model's `text_config` leaves out, between spaces.
    sizes: String,
    differences: Option<ModelName>,
}

static FAMILIES: LazyLock<Vec<Family>> = LazyLock::new(|| {
    let rows = csv::Reader::from_reader(include_str!("families.csv").as_bytes()).into_deserialize();
    rows.try_collect().expect("families.csv has the columns of Family")
});

/// Every `model_type` that can be read.
pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().flat_map(|family| family.names.split(' ')).chain(["gpt2"])
}

/// The model is named after its `model_type`.
pub fn read(json: &Value) -> Result<ModelConfig> {
    ensure!(json.is_object(), "it is not a JSON object, so not a model's config.json");
    // A multimodal model keeps its language model's keys apart.
    let is_multimodal = json["text_config"].is_object();
    let mut text = if is_multimodal { &json["text_config"] } else { json }.clone();
    require_dense(json)?;
    require_dense(&text)?;
    let known = || model_types().sorted().join(", ");
    let Some(kind) = Keys(&text).word("model_type")? else {
        bail!("it has no model_type: give a Hugging Face config.json of one of {}", known());
    };
    let name = ModelName::new(&kind);
    let family = match FAMILIES.iter().find(|family| family.names.split(' ').contains(&kind.as_str())) {
        Some(family) if kind == "qwen" => return first_qwen(Keys(&text), family.clone(), name),
        Some(family) => family,
        None if kind == "gpt2" => return gpt2(Keys(&text), name),
        None => bail!("its model_type is {kind:?}, and tpbench knows the blocks of {}", known()),
    };
    if is_multimodal {
        let sizes = MAIN_SIZES.into_iter().zip(family.sizes.split(' ').flat_map(str::parse::<Value>));
        for (key, value) in sizes.chain([("tie_word_embeddings", json["tie_word_embeddings"].clone())]) {
            if text[key].is_null() {
                text[key] = value;
            }
        }
    }
    llama(Keys(&text), family, name)
}

fn require_dense(json: &Value) -> Result<()> {
    for key in EXPERTS {
        if let Some(experts) = json[key].as_f64().filter(|&experts| experts > 1.0) {
            bail!("it is a mixture of experts ({key} is {experts}), and tpbench takes dense models only");
        }
    }
    if let Some(family) =
        json["model_type"].as_str().filter(|name| *name == "mixtral" || name.ends_with("moe"))
    {
        bail!("it is a mixture of experts (model_type is {family:?}), and tpbench takes dense models only");
    }
    Ok(())
}

fn llama(keys: Keys, family: &Family, name: ModelName) -> Result<ModelConfig> {
    let hidden = keys.required("hidden_size")?;
    let heads = keys.required("num_attention_heads")?;
    // Here alone null is not the default: it means one for each query head.
    let unstated = family.kv_heads.filter(|_| keys.0.get("num_key_value_heads").is_none());
    let kv_heads = keys.size("num_key_value_heads")?.or(unstated).unwrap_or(heads);
    ensure!(
        heads.is_multiple_of(kv_heads),
        "num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads})"
    );
    if let Some(other) =
        keys.word("hidden_act")?.filter(|own| !own.replace("swish", "silu").contains(&family.function))
    {
        bail!(
            "its hidden_act is {other:?}, and tpbench knows {} only with {}",
            name.as_str(),
            family.function
        );
    }
    let head_dim = keys.size("head_dim")?.or(family.head_dim).map_or_else(|| head_dim(hidden, heads), Ok)?;
    ensure!(
        head_dim.is_multiple_of(2),
        "its head dimension of {head_dim} is odd, and RoPE turns pairs of columns"
    );
    // Transformers 5 moved rope_theta into rope_parameters.
    let theta = Keys(&keys.0["rope_parameters"]).number("rope_theta")?.or(keys.number("rope_theta")?);
    Ok(ModelConfig {
        name,
        layers: keys.layers("num_hidden_layers")?,
        hidden,
        ffn: keys.required("intermediate_size")?,
        heads,
        kv_heads,
        head_dim,
        vocabulary: keys.required("vocab_size")?,
        context: keys.size("max_position_embeddings")?.unwrap_or(family.context),
        activation: family.activation,
        norm: family.norm,
        positions: Positions::Rotary { theta: theta.unwrap_or(family.theta).round() as u64 },
        tied_embeddings: keys.flag("tie_word_embeddings")?.unwrap_or(family.tied_embeddings),
        differences: family.differences,
    })
}

/// Qwen before 1.5 counts the gate in its intermediate_size, and has its own name for RoPE's base.
fn first_qwen(keys: Keys, family: Family, name: ModelName) -> Result<ModelConfig> {
    let family = Family { head_dim: keys.size("kv_channels")?, ..family };
    let model = llama(keys, &family, name)?;
    let theta = keys.number("rotary_emb_base")?.unwrap_or(family.theta).round() as u64;
    Ok(ModelConfig { ffn: model.ffn.div_ceil(2), positions: Positions::Rotary { theta }, ..model })
}

fn gpt2(keys: Keys, name: ModelName) -> Result<ModelConfig> {
    // Transformers lets Llama's names stand for GPT-2's own.
    let either = |own, usual| if keys.0[usual].is_null() { own } else { usual };
    let hidden = keys.required(either("n_embd", "hidden_size"))?;
    let heads = keys.required(either("n_head", "num_attention_heads"))?;
    if let Some(other) = keys.word("activation_function")?.filter(|name| !name.contains("gelu")) {
        bail!("its activation_function is {other:?}, and the only ungated activation with a kernel is gelu");
    }
    let ffn = keys.size("n_inner")?.unwrap_or(4 * hidden);
    ensure!(
        ffn <= ModelConfig::LARGEST_SIZE,
        "n_inner is {ffn}, and the limit is {}",
        ModelConfig::LARGEST_SIZE
    );
    Ok(ModelConfig {
        name,
        layers: keys.layers(either("n_layer", "num_hidden_layers"))?,
        hidden,
        ffn,
        heads,
        kv_heads: heads,
        head_dim: head_dim(hidden, heads)?,
        vocabulary: keys.size("vocab_size")?.unwrap_or(50257),
        context: keys.size(either("n_positions", "max_position_embeddings"))?.unwrap_or(1024),
        activation: Activation::Gelu,
        norm: Norm::Layer,
        positions: Positions::Learned,
        tied_embeddings: keys.flag("tie_word_embeddings")?.unwrap_or(true),
        differences: None,
    })
}

fn head_dim(hidden: usize, heads: usize) -> Result<usize> {
    ensure!(
        hidden.is_multiple_of(heads),
        "its {heads} attention heads do not divide its hidden size of {hidden}"
    );
    Ok(hidden / heads)
}

/// An object's values by type. Each is `None` where its key is absent or null.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a Value);

impl Keys<'_> {
    fn get<T>(self, key: &str, wanted: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let given = Some(&self.0[key]).filter(|value| !value.is_null());
        let converted =
            |value| convert(value).with_context(|| format!("{key} is {value}, and must be {wanted}"));
        given.map(converted).transpose()
    }

    fn word(self, key: &str) -> Result<Option<String>> {
        self.get(key, "a name in quotes", |value| Some(value.as_str()?.trim().to_lowercase()))
    }

    fn flag(self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false, without quotes", Value::as_bool)
    }

    fn number(self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a number of at least 1, without quotes", |value| {
            value.as_f64().filter(|&value| value >= 1.0)
        })
    }

    fn count(self, key: &str, most: usize) -> Result<Option<usize>> {
        self.get(key, &format!("a whole number from 1 to {most}, without quotes"), |value| {
            let count = value.as_f64().filter(|count| count.fract() == 0.0)? as usize;
            (1..=most).contains(&count).then_some(count)
        })
    }

    fn size(self, key: &str) -> Result<Option<usize>> {
        self.count(key, ModelConfig::LARGEST_SIZE)
    }

    fn required(self, key: &str) -> Result<usize> {
        self.size(key)?.with_context(|| format!("it has no {key}"))
    }

    fn layers(self, key: &str) -> Result<usize> {
        self.count(key, ModelConfig::MOST_LAYERS)?.with_context(|| format!("it has no {key}"))
    }
}
