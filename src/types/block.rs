//! What a transformer block has besides its MLP, and how its heads are divided among ranks.

use std::{fmt, ops::Range};

use super::{AttentionShape, ModelConfig, Norm, Positions};

/// The attention and the norms of a transformer block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// The tokens of one sequence. The layer's tokens are a whole number of sequences.
    pub seq_len: usize,
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub norm: Norm,
    /// Whether RoPE rotates the queries and keys.
    pub rope: bool,
}

/// The heads of one rank, as columns of the whole Q and of the whole K and V.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HeadColumns {
    pub query: Range<usize>,
    pub key_value: Range<usize>,
}

impl Block {
    /// A model's block, on sequences of `seq_len` tokens.
    pub fn of(model: &ModelConfig, seq_len: usize) -> Self {
        let ModelConfig { heads, kv_heads, head_dim, norm, positions, .. } = *model;
        Self { seq_len, heads, kv_heads, head_dim, norm, rope: positions != Positions::Learned }
    }

    /// Whether `width` ranks can each have as many whole query heads, and whole KV heads or a copy of one.
    pub fn splits_over(&self, width: usize) -> bool {
        self.heads.is_multiple_of(width)
            && (self.kv_heads.is_multiple_of(width) || width.is_multiple_of(self.kv_heads))
    }

    /// How many of `width` ranks hold each KV head. They are neighbours.
    pub fn kv_replicas(&self, width: usize) -> usize {
        width.div_ceil(self.kv_heads)
    }

    /// The attention that each of `width` ranks computes over `tokens`.
    pub fn attention(&self, tokens: usize, width: usize) -> AttentionShape {
        AttentionShape {
            sequences: tokens / self.seq_len,
            seq_len: self.seq_len,
            heads: self.heads / width,
            kv_heads: self.kv_heads.div_ceil(width),
            head_dim: self.head_dim,
        }
    }

    pub(crate) fn columns_of(&self, rank: usize, width: usize) -> HeadColumns {
        let own = self.attention(0, width);
        let nth = |index: usize, columns: usize| index * columns..(index + 1) * columns;
        HeadColumns {
            query: nth(rank, own.query_width()),
            key_value: nth(rank / self.kv_replicas(width), own.kv_width()),
        }
    }

    /// Whether its sizes fit each other and `tokens`.
    pub(crate) fn is_valid(&self, tokens: usize) -> bool {
        let Self { seq_len, heads, kv_heads, head_dim, rope, .. } = *self;
        [heads, kv_heads, head_dim].iter().all(|size| (1..=ModelConfig::LARGEST_SIZE).contains(size))
            && seq_len > 0
            && tokens.is_multiple_of(seq_len)
            && heads.is_multiple_of(kv_heads)
            && (!rope || head_dim.is_multiple_of(2))
    }
}

/// As in `s8192-h32-kv8-d128-rms-rope`.
impl fmt::Display for Block {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { seq_len, heads, kv_heads, head_dim, norm, rope } = *self;
        write!(out, "s{seq_len}-h{heads}-kv{kv_heads}-d{head_dim}-{norm}{}", if rope { "-rope" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::types::Model;

    #[test]
    fn a_width_needs_whole_query_heads_that_share_their_kv_heads() {
        let block = Block { heads: 12, kv_heads: 4, ..Block::of(&Model::Llama3_8b.config(), 1) };
        assert_eq!((1..30).filter(|&width| block.splits_over(width)).collect_vec(), [1, 2, 4, 12]);
    }

    #[test]
    fn neighbours_share_a_kv_head_where_the_width_exceeds_them() {
        let block = Block::of(&Model::Llama3_70b.config(), 1);
        assert_eq!(block.columns_of(3, 4), HeadColumns { query: 6144..8192, key_value: 768..1024 });
        assert_eq!(block.columns_of(3, 16), HeadColumns { query: 1536..2048, key_value: 128..256 });
        assert_eq!([4, 8, 16].map(|width| block.kv_replicas(width)), [1, 1, 2]);
    }
}
