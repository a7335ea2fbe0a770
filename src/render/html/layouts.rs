//! The layouts that `plan` ranked: where each one's time and memory go.

use itertools::Itertools;
use maud::{Markup, html};

use super::parts::{Figure, Key, Section, css_percent, figures, legend};
use crate::{
    render::{
        chart::{Hue, css},
        table::html_table,
        text::{plan, plural},
    },
    report::{AttentionForm, ParallelLayout, Report},
    types::units::{digits, percent, seconds},
};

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
    format!("tp {} × pp {} × dp {}", layout.tp, layout.pp, layout.dp)
}

/// The page's answer, if the report is a plan.
pub fn answer(report: &Report) -> Option<String> {
    let job = report.plan.as_ref()?;
    Some(match report.layouts.iter().find(|layout| layout.fits) {
        Some(best) => format!("Train {} on {} with {}", job.model, plural(job.gpus, "GPU"), degrees(best)),
        None => format!("{}: {}", job.model, plan::shortfall(job)),
    })
}

pub fn section(report: &Report) -> Section {
    let Some(job) = &report.plan else { return Section::new("Layouts", html! {}) };
    let shortlist = plan::shortlist(report);
    let best = shortlist.first().filter(|layout| layout.fits);
    let capacity = job.gpu_memory_bytes as f64;
    let time = Figure::new("Where a step's time goes", stacks(&shortlist, &TIME, 0.0, seconds))
        .note("Communication counts only where nothing hides it.");
    let memory = Figure::new("Memory per GPU", stacks(&shortlist, &MEMORY, capacity, plan::gibibytes))
        .note(format!("A GPU has {}.", plan::gibibytes(capacity)));
    let all = report.layouts.iter().take(MOST_ROWS).collect_vec();
    let body = html! {
        dl {
            dt { "job" }
            dd {
                (digits(job.model.parameters() / 1e9)) " billion parameters in " (job.dtype) ", with "
                (job.global_batch) " sequences of " (job.seq_len) " tokens per step"
            }
            @if let Some(best) = best {
                dt { "layout" } dd { b { (plan::name(best)) } }
                dt { "step" } dd {
                    (seconds(best.seconds)) ", " (best.tokens_per_second.round()) " tokens/s, "
                    (percent(best.mfu)) " MFU"
                }
            }
            @if let Some(other) = &job.with_sequence_parallel {
                dt { "also try" } dd { (plan::name(other)) ": " (seconds(other.seconds)) }
            }
        }
        @if shortlist.len() > 1 { (figures(&[time, memory])) }
        (html_table(&shortlist, plan::columns()))
        @if all.len() > shortlist.len() {
            details {
                summary {
                    @if all.len() < report.layouts.len() { "The fastest " (all.len()) " of" } @else { "All" }
                    " " (report.layouts.len()) " layouts"
                }
                (html_table(&all, plan::columns()))
            }
        }
        @if let Some(best) = best {
            figure {
                figcaption { "Flags for Megatron-LM" } pre { (plan::wrapped(plan::megatron_flags(job, best))) }
            }
        }
        p.note {
            (plan::CAVEAT)
            @if job.attention == AttentionForm::Unfused {
                " Attention is taken to be unfused: if your framework fuses it, pass --attention fused."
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
    let grids_differ = layouts.iter().map(|layout| degrees(layout)).all_unique();
    let colour = |part: &Part| css(part.hue.shade(part.depth));
    let present =
        parts.iter().filter(|part| layouts.iter().any(|layout| (part.amount)(layout) > 0.0)).collect_vec();
    html! {
        (legend(&present.iter().map(|part| Key { name: part.name.to_owned(), colour: colour(part) }).collect_vec()))
        div.rows {
            @for layout in layouts {
                span title=(plan::name(layout)) {
                    @if grids_differ {
                        (degrees(layout))
                    } @else {
                        "micro-batch " (layout.micro_batch) ", " (layout.recompute) ", ZeRO " (layout.zero)
                    }
                }
                span.stack {
                    @for part in &present {
                        @let amount = (part.amount)(layout);
                        i style={ "width:" (css_percent(amount / length)) ";background:" (colour(part)) }
                            title={ (part.name) ": " (format(amount)) } {}
                    }
                }
                span.figure { (format(total(layout))) }
            }
        }
    }
}
