//! The layouts that `plan` ranked: where each one's time and memory go.

use itertools::Itertools;
use maud::{Markup, html};

use super::parts::{Figure, Key, Section, css_percent, figures, legend};
use crate::{
    render::{
        chart::{Hue, css},
        table::{html_table, left, right},
        text::plural,
    },
    report::{ParallelLayout, Recompute, Report},
    types::{
        format_bytes,
        units::{percent, seconds},
    },
};

const MOST_DRAWN: usize = 10;
const MOST_ROWS: usize = 300;

/// One part of a stacked bar.
struct Part {
    name: &'static str,
    hue: Hue,
    depth: f64,
    amount: fn(&ParallelLayout) -> f64,
}

const TIME: [Part; 4] = [
    Part { name: "compute", hue: Hue::Compute, depth: 0.6, amount: |layout| layout.parts.compute },
    Part {
        name: "tensor parallel",
        hue: Hue::Communication,
        depth: 0.9,
        amount: |layout| layout.parts.tensor_parallel,
    },
    Part { name: "pipeline", hue: Hue::Communication, depth: 0.0, amount: |layout| layout.parts.pipeline },
    Part {
        name: "data parallel",
        hue: Hue::Communication,
        depth: 0.45,
        amount: |layout| layout.parts.data_parallel,
    },
];

const MEMORY: [Part; 5] = [
    Part { name: "weights", hue: Hue::Memory, depth: 1.0, amount: |layout| layout.memory.weights },
    Part { name: "gradients", hue: Hue::Memory, depth: 0.66, amount: |layout| layout.memory.gradients },
    Part { name: "optimiser", hue: Hue::Memory, depth: 0.33, amount: |layout| layout.memory.optimiser },
    Part { name: "activations", hue: Hue::Memory, depth: 0.0, amount: |layout| layout.memory.activations },
    Part { name: "margin", hue: Hue::Reference, depth: 0.0, amount: |layout| layout.memory.margin },
];

fn degrees(layout: &ParallelLayout) -> String {
    format!("TP {} × PP {} × DP {}", layout.tp, layout.pp, layout.dp)
}

fn settings(layout: &ParallelLayout) -> String {
    let recompute =
        (layout.recompute != Recompute::None).then(|| format!(", {} recompute", layout.recompute));
    format!("micro-batch {}, ZeRO {}{}", layout.micro_batch, layout.zero, recompute.unwrap_or_default())
}

/// The page's answer, if the report is a plan.
pub fn answer(report: &Report) -> Option<String> {
    let plan = report.plan.as_ref()?;
    let job = format!("{} on {}", plan.model.name.as_str(), plural(plan.gpus, "GPU"));
    Some(match report.layouts.iter().find(|layout| layout.fits) {
        Some(best) => format!("{job}: {}, {} per step", degrees(best), seconds(best.seconds)),
        None => format!("{job}: no layout fits"),
    })
}

pub fn section(report: &Report) -> Section {
    let Some(plan) = &report.plan else { return Section::new("Layouts", html! {}) };
    let fitting = report.layouts.iter().filter(|layout| layout.fits).collect_vec();
    let by_memory =
        || report.layouts.iter().sorted_by(|a, b| a.memory_bytes.total_cmp(&b.memory_bytes)).collect_vec();
    let (candidates, which) =
        if fitting.is_empty() { (by_memory(), "smallest") } else { (fitting, "fastest") };
    let drawn =
        candidates.into_iter().unique_by(|layout| (layout.tp, layout.pp)).take(MOST_DRAWN).collect_vec();
    let bytes = |bytes: f64| format_bytes(bytes as usize);
    let time = Figure::new("Where a step's time goes", stacks(&drawn, &TIME, 0.0, seconds)).note(format!(
        "The {which} settings for each TP and PP. Communication counts where nothing hides it."
    ));
    let memory = Figure::new("Memory per GPU", stacks(&drawn, &MEMORY, plan.gpu_memory_bytes as f64, bytes))
        .note(format!("A GPU has {}.", format_bytes(plan.gpu_memory_bytes)));
    let columns = || {
        vec![
            right("TP", |layout: &ParallelLayout| Some(layout.tp)),
            right("step", |layout: &ParallelLayout| Some(seconds(layout.seconds))),
            left("MFU", |layout: &ParallelLayout| Some(percent(layout.mfu))),
        ]
    };
    let all = report.layouts.iter().take(MOST_ROWS).collect_vec();
    let body = html! {
        @if drawn.len() > 1 { (figures(&[time, memory])) }
        (html_table(&drawn, columns()))
        @if all.len() > drawn.len() {
            details {
                summary { "The fastest " (all.len()) " of " (report.layouts.len()) " layouts, with those that do not fit" }
                (html_table(&all, columns()))
            }
        }
    };
    Section::new("Layouts", body)
}

/// A stacked bar for each layout, on a track that is at least `least_length` long.
fn stacks(
    layouts: &[&ParallelLayout],
    parts: &[Part],
    least_length: f64,
    format: fn(f64) -> String,
) -> Markup {
    let total = |layout: &ParallelLayout| parts.iter().map(|part| (part.amount)(layout)).sum::<f64>();
    let length = layouts.iter().map(|layout| total(layout)).fold(least_length, f64::max);
    let colour = |part: &Part| css(part.hue.shade(part.depth));
    let present =
        parts.iter().filter(|part| layouts.iter().any(|layout| (part.amount)(layout) > 0.0)).collect_vec();
    html! {
        (legend(&present.iter().map(|part| Key { name: part.name.to_owned(), colour: colour(part) }).collect_vec()))
        div.rows {
            @for layout in layouts {
                span title=(settings(layout)) { (degrees(layout)) }
                span.stack {
                    @for part in &present {
                        @let amount = (part.amount)(layout);
                        i style={ "width:" (css_percent(amount / length)) ";background:" (colour(part)) } title={ (part.name) ": " (format(amount)) } {}
                    }
                }
                span.figure { (format(total(layout))) }
            }
        }
    }
}
