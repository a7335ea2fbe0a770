//! What a scaling series means for the choice of a width.

use crate::{
    report::{Fit, Heads, Point},
    types::ModelConfig,
};

/// Mixed-precision Adam: bf16 weights and gradients, and fp32 master weights and two moments.
const BYTES_PER_PARAMETER: f64 = 16.0;
/// A width pays if its parallel efficiency is at least this.
const WORTHWHILE: f64 = 0.5;

/// The whole model on `width` devices, each with `memory` bytes.
pub fn fit(model: ModelConfig, width: usize, memory: Option<usize>) -> Fit {
    let state_bytes = BYTES_PER_PARAMETER * model.parameters() / width as f64;
    let ModelConfig { heads: query, kv_heads: key_value, .. } = model;
    let heads = match (query.is_multiple_of(width), key_value.is_multiple_of(width)) {
        (true, true) => Heads::Divide,
        (true, false) if width.is_multiple_of(key_value) => Heads::Replicated,
        _ => Heads::Uneven,
    };
    Fit { state_bytes, fits: memory.map(|memory| state_bytes <= memory as f64), heads }
}

/// The width with the most speed-up among those that are still efficient.
pub fn pays_up_to(points: &[Point]) -> Option<usize> {
    let efficient = points.iter().filter(|point| point.efficiency >= WORTHWHILE);
    let best = efficient.max_by(|a, b| a.speedup.total_cmp(&b.speedup));
    best.filter(|_| points.len() > 1).map(|point| point.rank_count)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Model;

    #[test]
    fn llama_70b_needs_sixteen_gpus_of_80_gib_and_then_copies_its_key_heads() {
        let at = |width| fit(Model::Llama3_70b.config(), width, Some(80 << 30));
        assert_eq!(
            ((at(8).state_bytes / 1e9).round(), at(8).fits, at(8).heads),
            (141.0, Some(false), Heads::Divide)
        );
        assert_eq!((at(16).fits, at(16).heads), (Some(true), Heads::Replicated));
        assert_eq!([at(12).heads, at(128).heads], [Heads::Uneven; 2]);
        assert_eq!(fit(Model::Gpt3_175b.config(), 12, None).heads, Heads::Divide);
    }
}
