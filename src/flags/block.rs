//! The flags that only a block takes.

use anyhow::Result;
use itertools::{Itertools, iproduct};

use crate::{
    error::usage,
    types::{AttentionShape, Block, DeviceKind, Layer, ModelConfig, Norm, Sizes, or_default, or_sizes},
};

const BLOCK: &str = "Block";
const MOST: usize = ModelConfig::LARGEST_SIZE;
/// Llama 3 has so many at every size.
const USUAL_KV_HEADS: usize = 8;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct BlockOptions {
    /// The tokens of one sequence [default: all tokens]
    #[arg(long, help_heading = BLOCK, value_name = "N", value_parser = Sizes::counts)]
    seq_len: Option<Sizes>,
    /// Query heads, which are divided among the ranks [default: the hidden size over --head-dim]
    #[arg(long, help_heading = BLOCK, value_name = "N", value_parser = Sizes::counts_up_to::<MOST>, conflicts_with = "model")]
    heads: Option<Sizes>,
    /// Key and value heads [default: 8 if that divides --heads; otherwise --heads]
    #[arg(long, help_heading = BLOCK, value_name = "N", value_parser = Sizes::counts_up_to::<MOST>, conflicts_with = "model")]
    kv_heads: Option<Sizes>,
    /// The columns of one head; 64 or 128 on a GPU [default: 128, or 64 below a hidden size of 2048]
    #[arg(long, help_heading = BLOCK, value_name = "N", value_parser = Sizes::counts_up_to::<MOST>, conflicts_with = "model")]
    head_dim: Option<Sizes>,
    /// The norms [default: rms]
    #[arg(long, help_heading = BLOCK, value_delimiter = ',', conflicts_with = "model")]
    norm: Vec<Norm>,
    /// Rotate the queries and keys [default: true]
    #[arg(long, help_heading = BLOCK, value_name = "BOOL", value_delimiter = ',', num_args = 0..=1, require_equals = true, default_missing_value = "true", conflicts_with = "model")]
    rope: Vec<bool>,
}

impl BlockOptions {
    pub fn is_given(&self) -> bool {
        let Self { seq_len, heads, kv_heads, head_dim, norm, rope } = self;
        [seq_len, heads, kv_heads, head_dim].iter().any(|sizes| sizes.is_some())
            || !norm.is_empty()
            || !rope.is_empty()
    }

    /// `plain` as each block that the flags or the `model` describe. Default tokens grow to whole sequences.
    pub fn layers(
        &self,
        plain: Layer,
        model: Option<ModelConfig>,
        are_tokens_given: bool,
        device: DeviceKind,
    ) -> Result<Vec<Layer>> {
        let blocks = or_sizes(&self.seq_len, &[plain.tokens]).into_iter().flat_map(|seq_len| match &model {
            Some(model) => vec![Block::of(&model.with_usual_heads(), seq_len)],
            None => self.by_hand(plain.hidden, seq_len),
        });
        let layer = |block: Block| {
            let tokens =
                if are_tokens_given { plain.tokens } else { plain.tokens.next_multiple_of(block.seq_len) };
            validate(block, tokens, device).map(|()| Layer { tokens, block: Some(block), ..plain })
        };
        blocks.map(layer).collect()
    }

    fn by_hand(&self, hidden: usize, seq_len: usize) -> Vec<Block> {
        let mut blocks = Vec::new();
        for head_dim in or_sizes(&self.head_dim, &[if hidden < 2048 { 64 } else { 128 }]) {
            for heads in or_sizes(&self.heads, &[(hidden / head_dim).clamp(1, MOST)]) {
                let usual = if heads.is_multiple_of(USUAL_KV_HEADS) { USUAL_KV_HEADS } else { heads };
                let others = iproduct!(
                    or_sizes(&self.kv_heads, &[usual]),
                    or_default(&self.norm, &[Norm::Rms]),
                    or_default(&self.rope, &[true])
                );
                blocks.extend(others.map(|(kv_heads, norm, rope)| Block {
                    seq_len,
                    heads,
                    kv_heads,
                    head_dim,
                    norm,
                    rope,
                }));
            }
        }
        blocks
    }
}

fn validate(
    Block { seq_len, heads, kv_heads, head_dim, rope, .. }: Block,
    tokens: usize,
    device: DeviceKind,
) -> Result<()> {
    if !tokens.is_multiple_of(seq_len) {
        usage!(
            "--tokens {tokens} is not a whole number of sequences of --seq-len {seq_len}: use --tokens {}",
            tokens.next_multiple_of(seq_len)
        );
    }
    if !heads.is_multiple_of(kv_heads) {
        usage!("--kv-heads {kv_heads} does not divide the {heads} query heads: change it or --heads");
    }
    if device == DeviceKind::Cuda && !AttentionShape::HEAD_DIMS.contains(&head_dim) {
        usage!(
            "a GPU has no attention kernel for --head-dim {head_dim}: use {}",
            AttentionShape::HEAD_DIMS.iter().join(" or ")
        );
    }
    if rope && !head_dim.is_multiple_of(2) {
        usage!(
            "RoPE turns pairs of columns, and --head-dim {head_dim} is odd: change it, or pass --rope=false"
        );
    }
    Ok(())
}
