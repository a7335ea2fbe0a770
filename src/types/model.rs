//! The shapes of dense language models: the built-in ones, and any other that a config.json describes.

use std::{borrow::Cow, fmt};

use clap::ValueEnum;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Activation, AttentionShape, named_enum};

named_enum! {
    /// A built-in model. [`Model::config`] gives its shapes.
    Model {
        Llama3_8b = "llama3-8b",
        Llama3_70b = "llama3-70b",
        Llama3_405b = "llama3-405b",
        Gpt3_175b = "gpt3-175b",
    }
}

named_enum! {
    /// The normalisation before a block's attention and before its MLP.
    Norm {
        /// RMSNorm, with a gain
        Rms = "rms",
        /// LayerNorm, with a gain and a bias
        Layer = "layer",
    }
}

/// How a model encodes the position of a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Positions {
    /// RoPE on the queries and keys of every block.
    Rotary {
        /// The base of its frequencies.
        theta: u64,
    },
    /// A table that is added to the embedding, so the blocks do nothing for it.
    Learned,
}

/// A dense decoder-only transformer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ModelConfig {
    pub name: ModelName,
    /// Transformer blocks.
    pub layers: usize,
    pub hidden: usize,
    pub ffn: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads. They divide the query heads.
    pub kv_heads: usize,
    /// `heads * head_dim` need not equal `hidden`.
    pub head_dim: usize,
    pub vocabulary: usize,
    /// The longest sequence that the model takes.
    pub context: usize,
    pub activation: Activation,
    pub norm: Norm,
    pub positions: Positions,
    /// Whether the output layer uses the embedding's weights.
    pub tied_embeddings: bool,
    /// What its block has and tpbench's lacks, in words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub differences: Option<ModelName>,
}

const LLAMA3_8B: ModelConfig = ModelConfig {
    name: ModelName("llama3-8b"),
    layers: 32,
    hidden: 4096,
    ffn: 14336,
    heads: 32,
    kv_heads: 8,
    head_dim: 128,
    vocabulary: 128_256,
    context: 8192,
    activation: Activation::Swiglu,
    norm: Norm::Rms,
    positions: Positions::Rotary { theta: 500_000 },
    tied_embeddings: false,
    differences: None,
};
const LLAMA3_70B: ModelConfig = ModelConfig {
    name: ModelName("llama3-70b"),
    layers: 80,
    hidden: 8192,
    ffn: 28672,
    heads: 64,
    ..LLAMA3_8B
};
const LLAMA3_405B: ModelConfig = ModelConfig {
    name: ModelName("llama3-405b"),
    layers: 126,
    hidden: 16384,
    ffn: 53248,
    heads: 128,
    ..LLAMA3_8B
};
const GPT3_175B: ModelConfig = ModelConfig {
    name: ModelName("gpt3-175b"),
    layers: 96,
    hidden: 12288,
    ffn: 49152,
    heads: 96,
    kv_heads: 96,
    head_dim: 128,
    vocabulary: 50257,
    context: 2048,
    activation: Activation::Gelu,
    norm: Norm::Layer,
    positions: Positions::Learned,
    tied_embeddings: true,
    differences: None,
};

impl Model {
    pub fn config(self) -> ModelConfig {
        match self {
            Self::Llama3_8b => LLAMA3_8B,
            Self::Llama3_70b => LLAMA3_70B,
            Self::Llama3_405b => LLAMA3_405B,
            Self::Gpt3_175b => GPT3_175B,
        }
    }

    /// The hidden and the feed-forward width.
    pub fn widths(self) -> [usize; 2] {
        [self.config().hidden, self.config().ffn]
    }

    /// The whole model's, embeddings and attention included.
    pub fn parameters(self) -> f64 {
        self.config().parameters()
    }

    /// The attention heads of queries, and of keys and values.
    pub fn heads(self) -> [usize; 2] {
        [self.config().heads, self.config().kv_heads]
    }

    pub fn activation(self) -> Activation {
        self.config().activation
    }
}

impl ModelConfig {
    pub(crate) const MOST_LAYERS: usize = 1 << 10;
    /// The limit of every other size.
    pub(crate) const LARGEST_SIZE: usize = 1 << 24;

    /// The built-in model that this is, if any.
    pub fn built_in(&self) -> Option<Model> {
        Model::value_variants().iter().copied().find(|model| model.config() == *self)
    }

    /// The parameters of one block. Its linear layers have biases if its norms do, as in GPT-2.
    pub fn block_parameters(&self) -> f64 {
        let hidden = self.hidden as f64;
        let qkv = ((self.heads + 2 * self.kv_heads) * self.head_dim) as f64;
        let attended = (self.heads * self.head_dim) as f64;
        let up = (self.activation.fold() * self.ffn) as f64;
        let biases = if self.norm == Norm::Layer { qkv + up + 2.0 * hidden } else { 0.0 };
        hidden * (qkv + attended + up + self.ffn as f64) + biases + 2.0 * self.norm_parameters()
    }

    /// The parameters of the token embedding, which are as many as the output layer's.
    pub fn embedding_parameters(&self) -> f64 {
        self.vocabulary as f64 * self.hidden as f64
    }

    fn norm_parameters(&self) -> f64 {
        self.hidden as f64 * if self.norm == Norm::Layer { 2.0 } else { 1.0 }
    }

    /// The whole model's parameters.
    pub fn parameters(&self) -> f64 {
        let embeddings = self.embedding_parameters() * if self.tied_embeddings { 1.0 } else { 2.0 };
        let positions = if self.positions == Positions::Learned { self.context * self.hidden } else { 0 };
        self.layers as f64 * self.block_parameters() + embeddings + positions as f64 + self.norm_parameters()
    }

    /// The FLOP that training needs for one token, forward and backward. The causal mask halves attention's.
    pub(crate) fn flops_per_token(&self, seq_len: usize) -> f64 {
        let attention = seq_len as f64 * (self.heads * self.head_dim) as f64;
        6.0 * (self.layers as f64 * (self.block_parameters() + attention) + self.embedding_parameters())
    }

    /// This model with heads for which attention has a kernel. Q, K and V keep their columns, and so their FLOP, as
    /// far as whole heads allow.
    pub(crate) fn with_usual_heads(self) -> Self {
        if AttentionShape::HEAD_DIMS.contains(&self.head_dim) {
            return self;
        }
        let kv_columns = self.kv_heads * self.head_dim;
        let head_dim = if self.head_dim > 64 && kv_columns.is_multiple_of(128) { 128 } else { 64 };
        let kv_heads = kv_columns.div_ceil(head_dim);
        Self { heads: self.heads / self.kv_heads * kv_heads, kv_heads, head_dim, ..self }
    }

    /// Whether every size is within its limit, and the key and value heads divide the query heads.
    pub(crate) fn is_valid(&self) -> bool {
        let Self { hidden, ffn, heads, kv_heads, head_dim, vocabulary, context, .. } = *self;
        let sizes = [hidden, ffn, heads, kv_heads, head_dim, vocabulary, context];
        sizes.iter().all(|size| (1..=Self::LARGEST_SIZE).contains(size))
            && (1..=Self::MOST_LAYERS).contains(&self.layers)
            && heads.is_multiple_of(kv_heads)
    }
}

/// The layers of each pipeline stage, or of each virtual stage. With one stage all three are the same.
pub(crate) struct StageLayers {
    pub first: usize,
    pub middle: usize,
    pub last: usize,
}

impl ModelConfig {
    /// Where the stages do not divide the layers, the first and the last have fewer, since they also hold the embedding
    /// and the output layer. `None` if that would leave one of them empty.
    pub(crate) fn stage_layers(&self, stages: usize) -> Option<StageLayers> {
        let middle = self.layers.div_ceil(stages.max(1));
        let lacking = middle.checked_mul(stages)?.checked_sub(self.layers)?;
        let last = middle.checked_sub(lacking.div_ceil(2)).filter(|&last| last > 0)?;
        Some(StageLayers { first: middle - lacking / 2, middle, last })
    }
}

impl fmt::Display for ModelConfig {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(self.name.as_str())
    }
}

/// A model's name or a phrase about it, on one line. Its text is never freed, so that cases can be `Copy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ModelName(&'static str);

impl ModelName {
    pub fn new(name: &str) -> Self {
        Self(name.replace(char::is_control, " ").leak())
    }

    pub fn as_str(&self) -> &str {
        self.0
    }
}

impl<'de> Deserialize<'de> for ModelName {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        String::deserialize(source).map(|name| Self::new(&name))
    }
}

impl JsonSchema for ModelName {
    fn schema_name() -> Cow<'static, str> {
        "ModelName".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ends_of_a_pipeline_give_up_the_layers_that_do_not_divide() {
        let of = |stages| LLAMA3_405B.stage_layers(stages).map(|own| [own.first, own.middle, own.last]);
        assert_eq!([1, 4, 16, 126].map(of), [[126; 3], [31, 32, 31], [7, 8, 7], [1; 3]].map(Some));
        assert_eq!([0, 84, 127].map(of), [None; 3]);
    }

    #[test]
    fn the_built_in_models_have_their_published_sizes() {
        assert_eq!(Model::Llama3_8b.parameters(), 8_030_261_248.0);
        assert_eq!(Model::Llama3_70b.parameters(), 70_553_706_496.0);
        assert_eq!(Model::Llama3_405b.parameters(), 405_853_388_800.0);
        assert_eq!((Model::Gpt3_175b.parameters() / 1e8).round(), 1746.0);
        for &model in Model::value_variants() {
            assert_eq!(model.config().to_string(), model.to_string());
            assert!(model.config().is_valid() && model.config().built_in() == Some(model));
        }
    }
}
