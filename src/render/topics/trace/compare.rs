//! Two traces side by side.

use super::NAME_LETTERS;
use crate::{
    render::{
        View,
        block::{Block, Document, Table, Topic, first_rows},
        topics::compare::headline,
    },
    trace::compare::Comparison,
    types::{
        kernel_name,
        units::{percent, seconds, signed_percent},
    },
};

pub fn document(comparison: &Comparison, view: View) -> Document {
    let Comparison { regressed, old, new, computation_scalability, kernels } = comparison;
    let trees = Table::of([("old", old), ("new", new)])
        .left("", |(name, _)| Some(name))
        .right("ranks", |(_, side)| Some(side.ranks))
        .right("step", |(_, side)| Some(seconds(side.step_seconds)))
        .shares("parallel efficiency", |(_, side)| Some(side.pop.common.parallel))
        .shares("load balance", |(_, side)| Some(side.pop.common.load_balance))
        .shares("communication", |(_, side)| Some(side.pop.common.communication))
        .shares("orchestration", |(_, side)| Some(side.pop.orchestration));
    let scalability = format!(
        "computation scalability {}: the old step's compute time on all ranks, over the new step's",
        percent(*computation_scalability)
    );
    let changed = first_rows(kernels, view.most_rows(), |table| {
        table
            .left("kernel", |kernel| Some(kernel_name(&kernel.name, NAME_LETTERS)))
            .right("old", |kernel| Some(seconds(kernel.old_seconds)))
            .right("new", |kernel| Some(seconds(kernel.new_seconds)))
            .right("time per step", |kernel| {
                (kernel.old_seconds > 0.0)
                    .then(|| signed_percent(kernel.new_seconds / kernel.old_seconds - 1.0))
            })
    });
    let summary =
        format!("a step takes {}, against {}", seconds(new.step_seconds), seconds(old.step_seconds));
    let answer = format!(
        "The step's time has changed by {}",
        signed_percent(new.step_seconds / old.step_seconds - 1.0)
    );
    Document {
        headline: headline(*regressed, summary, answer),
        topics: vec![
            Topic::new("POP efficiencies", [trees.block(), Block::Lines(vec![scalability])]),
            Topic::new("Changed kernels", changed),
        ],
    }
}
