//! Which keys each block of the backward pass takes, and the order in which the blocks start.
//!
//! All blocks of a head read the same tiles of Q and dO and add to the same tiles of dQ, and those of a few heads
//! already overflow L2. So the order keeps the blocks of a head on the same tile at the same time. One wave starts
//! together at the end of the sequence, and its blocks stop one by one as they reach their diagonals. The next wave's
//! blocks take their places, longest first. They start on their diagonals, and reach the end together.
//!
//! Any order gives the right result, since no block waits for another.

use std::{cmp::Reverse, collections::BinaryHeap};

use itertools::{Itertools, iproduct};

use super::{BLOCK, TILE};
use crate::types::AttentionShape;

/// What a block's start and end cost, in steps.
const OVERHEAD: usize = 3;
/// What it costs, in steps, to add dK and dV to the scratch instead of storing them.
const SPLIT_OVERHEAD: usize = 2;

/// Laid out as `Assignment` in `kernels/attention/wgmma/backward/task.cuh`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Assignment {
    sequence: u32,
    first_head: u32,
    first_key: u32,
    ascends: u32,
}

// SAFETY: four integers, with no padding.
unsafe impl bytemuck::Zeroable for Assignment {}
// SAFETY: four integers, with no padding.
unsafe impl bytemuck::Pod for Assignment {}

pub struct Order {
    /// The query heads of one block. It divides the group.
    pub heads: usize,
    pub blocks: Vec<Assignment>,
}

impl Order {
    /// The order that should end soonest. Fewer heads per block make more and shorter blocks, which balance better.
    pub fn best(shape: AttentionShape, sms: usize) -> Self {
        let divisors = (1..=shape.group()).rev().filter(|&heads| shape.group().is_multiple_of(heads));
        let orders = divisors.map(|heads| Self::new(shape, heads, sms));
        orders.min_by_key(|order| order.duration(shape, sms)).expect("1 divides every group")
    }

    fn new(shape: AttentionShape, heads: usize, sms: usize) -> Self {
        // A bundle is the query heads that a block takes, in one sequence.
        let bundles =
            iproduct!(0..shape.sequences as u32, (0..shape.heads as u32).step_by(heads)).collect_vec();
        let keys = (0..shape.seq_len as u32).step_by(BLOCK);
        let assign =
            |(&(sequence, first_head), first_key)| Assignment { sequence, first_head, first_key, ascends: 0 };
        // The nth blocks of `early` and `late` always add up to the same length. So after a wave of one and a wave
        // of the other, all SMs come free together.
        let early = iproduct!(bundles.iter().step_by(2), keys.clone()).map(assign).collect_vec();
        let late = iproduct!(bundles.iter().skip(1).step_by(2), keys.rev()).map(assign).collect_vec();
        // The blocks after the last such pair of waves go longest first. It takes 1.8 waves of them to end evenly.
        let paired =
            (early.len() + late.len()).saturating_sub(sms * 9 / 5).min(2 * late.len()) / (2 * sms) * sms;
        let waves = early[..paired].chunks(sms).interleave(late[..paired].chunks(sms));
        let rest = [&early[paired..], &late[paired..]].concat();
        let sorted =
            waves.chain([&rest[..]]).flat_map(|part| part.iter().sorted_by_key(|block| block.first_key));
        let blocks = sorted
            .enumerate()
            .map(|(index, &block)| Assignment { ascends: (index / sms % 2) as u32, ..block });
        Self { heads, blocks: blocks.collect() }
    }

    /// Whether several blocks add to the same rows of dK and dV.
    pub fn splits(&self, shape: AttentionShape) -> bool {
        self.heads < shape.group()
    }

    /// The steps until the last block ends, if each starts on the first SM that is free.
    fn duration(&self, shape: AttentionShape, sms: usize) -> usize {
        let overhead = OVERHEAD + if self.splits(shape) { SPLIT_OVERHEAD } else { 0 };
        let mut free_at = BinaryHeap::from(vec![Reverse(0); sms]);
        for block in &self.blocks {
            let tiles = (shape.seq_len - block.first_key as usize).div_ceil(TILE);
            free_at.peek_mut().expect("a GPU has an SM").0 += tiles * self.heads + overhead;
        }
        free_at.into_iter().map(|end| end.0).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(sequences: usize, seq_len: usize, heads: usize, kv_heads: usize) -> AttentionShape {
        AttentionShape { sequences, seq_len, heads, kv_heads, head_dim: 128 }
    }

    #[test]
    fn every_head_meets_every_block_of_keys_once() {
        for (sequences, seq_len, (heads, kv_heads), sms) in
            iproduct!([1, 3], [1, 128, 129, 3000], [(1, 1), (7, 1), (12, 3), (5, 5)], [1, 2, 30, 132])
        {
            let shape = shape(sequences, seq_len, heads, kv_heads);
            let order = Order::best(shape, sms);
            let of_block = |block: &Assignment| {
                let Assignment { sequence, first_head, first_key, .. } = *block;
                (first_head..).take(order.heads).map(move |head| (sequence, head, first_key))
            };
            let wanted = iproduct!(0..sequences as u32, 0..heads as u32, (0..seq_len as u32).step_by(BLOCK));
            assert!(order.blocks.iter().flat_map(of_block).sorted().eq(wanted), "{shape:?} on {sms} SMs");
        }
    }

    #[test]
    fn a_group_is_split_only_to_keep_the_sms_busy() {
        let cases = [(shape(1, 8192, 32, 8), 4), (shape(4, 2048, 32, 8), 4), (shape(1, 8192, 8, 1), 2)];
        for (shape, heads) in cases {
            let order = Order::best(shape, 132);
            assert_eq!(order.heads, heads, "{shape:?}");
            let one_sm = order.duration(shape, 1);
            assert!(order.duration(shape, 132) * 132 < one_sm * 103 / 100, "{shape:?}");
        }
    }
}
