//! What a scaling series means for the choice of a width.

use crate::{
    report::{Fit, Heads, Limit, Point, Record},
    types::ModelConfig,
};

/// Mixed-precision Adam: bf16 weights and gradients, and fp32 master weights and two moments.
const BYTES_PER_PARAMETER: f64 = 16.0;
/// A loss below this share of a step is not what limits it.
const NOTABLE: f64 = 0.1;
/// A width pays if its parallel efficiency is at least this.
const WORTHWHILE: f64 = 0.5;

/// The largest loss of a step, whose GEMMs would take `ideal` seconds if they scaled perfectly.
pub fn limit(record: &Record, ideal: f64) -> Option<Limit> {
    if record.took_turns() {
        return Some(Limit::Sharing);
    }
    let step = record.seconds?.median;
    let compute_only = record.metrics.compute_only_seconds?;
    let balance = record.pop.as_ref().map_or(1.0, |pop| pop.working().load_balance);
    let losses = [
        (Limit::Compute, NOTABLE * step),
        (Limit::Communication, step - compute_only),
        (Limit::Imbalance, compute_only * (1.0 - balance)),
        (Limit::SmallGemms, compute_only * balance - ideal),
    ];
    losses.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(limit, _)| limit)
}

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
    use crate::{
        report::{Report, summarise},
        types::Model,
    };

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

    #[test]
    fn the_largest_notable_loss_is_the_limit() {
        let of = |step: f64, compute_only: f64| {
            let mut record = Report::fixture().results.swap_remove(0);
            record.seconds = Some(summarise(&[step]));
            record.metrics.compute_only_seconds = Some(compute_only);
            limit(&record, 1.0).unwrap()
        };
        assert_eq!(of(1.1, 1.05), Limit::Compute);
        assert_eq!(of(2.0, 1.3), Limit::Communication);
        assert_eq!(of(2.0, 1.7), Limit::SmallGemms);
    }
}
