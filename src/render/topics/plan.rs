//! The layout to train with: the recommendation, its Megatron-LM flags, and the layouts that it beat.

use itertools::Itertools;
use maud::{Markup, html};

use super::megatron;
use crate::{
    render::{
        View,
        block::{Block, Headline, Table, Topic, first_rows},
        chart::{Figure, Hue, css, css_percent, legend},
        words::plural,
    },
    report::{AttentionForm, ParallelLayout, Report, TrainingPlan},
    types::{
        Dtype,
        units::{digits, flop_rate, percent, seconds},
    },
};

const SHORTLIST: usize = 8;
/// The most layouts on a page.
const MOST_ROWS: usize = 300;
const GIB: f64 = (1 << 30) as f64;
const CAVEAT: &str = "These times are what the hardware allows. A framework has overheads of its own, so expect a longer step.";
const KEY: [&str; 3] = [
    "tp, pp, dp, cp: tensor-, pipeline-, data- and context-parallel widths; virtual: interleaved chunks per stage",
    "SP: sequence-parallel; MFU: the model's FLOP/s over the GPUs' peak; memory: that of the fullest GPU",
    "compute to data: shares of the step. Each kind of parallelism counts only where nothing hides it",
];

/// One part of a step's time or of a GPU's memory.
struct Part {
    name: &'static str,
    hue: Hue,
    /// Its shade of that hue.
    depth: f64,
    amount: fn(&ParallelLayout) -> f64,
}

const fn part(name: &'static str, hue: Hue, depth: f64, amount: fn(&ParallelLayout) -> f64) -> Part {
    Part { name, hue, depth, amount }
}

const TIME: [Part; 5] = [
    part("compute", Hue::Compute, 0.6, |layout| layout.parts.compute),
    part("tensor-parallel collectives", Hue::Communication, 0.9, |layout| layout.parts.tensor_parallel),
    part("context-parallel transfers", Hue::Communication, 0.68, |layout| layout.parts.context_parallel),
    part("pipeline bubble and transfers", Hue::Communication, 0.0, |layout| layout.parts.pipeline),
    part("data-parallel collectives", Hue::Communication, 0.45, |layout| layout.parts.data_parallel),
];

const MEMORY: [Part; 5] = [
    part("weights", Hue::Memory, 1.0, |layout| layout.memory.weights),
    part("gradients", Hue::Memory, 0.66, |layout| layout.memory.gradients),
    part("optimiser", Hue::Memory, 0.33, |layout| layout.memory.optimiser),
    part("activations", Hue::Memory, 0.0, |layout| layout.memory.activations),
    part("margin", Hue::Reference, 0.0, |layout| layout.memory.margin),
];

/// The recommended layout, and then the fastest of each of the next grids that have as much room. If none fits, the
/// smallest instead.
fn shortlist(report: &Report) -> Vec<&ParallelLayout> {
    let mut layouts = report.layouts.iter().filter(|layout| layout.fits && !layout.tight).collect_vec();
    if layouts.is_empty() {
        layouts = report.layouts.iter().sorted_by(|a, b| a.memory_bytes.total_cmp(&b.memory_bytes)).collect();
    }
    let of_grids = layouts.iter().copied().unique_by(|layout| grid(layout)).take(SHORTLIST).collect_vec();
    layouts.truncate(SHORTLIST);
    if of_grids.len() > 1 { of_grids } else { layouts }
}

/// Adds the plan's answer to what every headline has.
pub fn headline(report: &Report, common: Headline) -> Headline {
    let Some(plan @ TrainingPlan { model, gpus, .. }) = &report.plan else { return common };
    let (summary, answer) = match report.layouts.iter().find(|layout| layout.recommended) {
        Some(best) => (
            format!("train with {}", name(best)),
            format!("Train {model} on {} with {}", plural(*gpus, "GPU"), grid(best)),
        ),
        None => (shortfall(plan), format!("{model}: {}", shortfall(plan))),
    };
    Headline { outcome: "PREDICTED", summary, answer, labels: Vec::new(), ..common }
}

/// The job, the best layout's figures and its flags.
pub fn recommendation(report: &Report) -> Topic {
    let layouts = shortlist(report);
    let (Some(plan), Some(&best)) = (&report.plan, layouts.first()) else { return Topic::new("", []) };
    let TrainingPlan { model, gpus, global_batch, seq_len, dtype, .. } = *plan;
    let job = format!(
        "for {model} ({} billion parameters) in {dtype} on {gpus} x {}, with {global_batch} sequences of {seq_len} tokens per step",
        digits(model.parameters() / 1e9),
        gibibytes(plan.gpu_memory_bytes as f64)
    );
    let mut blocks = vec![Block::Lines(vec![job]), facts(report, plan, &layouts)];
    if best.fits {
        blocks.push(Block::Heading(format!("Megatron-LM, as checked against {}:", megatron::VERSION)));
        blocks.push(Block::Code(megatron::settings(report, plan, best)));
    }
    blocks.push(Block::Note(CAVEAT.to_owned()));
    if plan.attention == AttentionForm::Unfused {
        blocks.push(Block::Lines(vec![format!(
            "Attention is taken to be unfused, with its scores in memory. If your framework has a fused kernel for heads \
             of {},\npass --attention fused.",
            model.head_dim
        )]));
    }
    Topic::new("Recommendation", blocks)
}

fn facts(report: &Report, plan: &TrainingPlan, shortlist: &[&ParallelLayout]) -> Block {
    let best = shortlist[0];
    let beside_best = |other: &ParallelLayout| {
        let ratio = other.seconds / best.seconds;
        format!("{}: {ratio:.2}x as long, {}", name(other), gibibytes(other.memory_bytes))
    };
    let share = |part: &Part| format!("{} {}", percent((part.amount)(best) / best.seconds), part.name);
    let time = TIME.iter().filter(|part| (part.amount)(best) > 0.0).map(share).join(", ");
    let sizes = MEMORY.map(|part| format!("{} {}", part.name, digits((part.amount)(best) / GIB)));
    let memory = format!("{} per GPU: {}", gibibytes(best.memory_bytes), sizes.join(", "));
    let mut facts = Vec::new();
    if best.fits {
        let peak =
            plan.peak_flops_per_second.map(|peak| format!(" of {}", flop_rate(peak))).unwrap_or_default();
        let rates = format!(
            "{:.0} tokens/s, {}",
            best.tokens_per_second_per_gpu,
            flop_rate(best.flops_per_second_per_gpu)
        );
        facts.push(("Step", format!("{}, {:.0} tokens/s", seconds(best.seconds), best.tokens_per_second)));
        facts.push(("Per GPU", format!("{rates}, {} MFU{peak}", percent(best.mfu))));
        facts.push(("Time", time));
        facts.push(("Memory", memory));
        let free = percent(1.0 - best.memory_bytes / plan.gpu_memory_bytes as f64);
        let warning = format!(
            ", so it is tight: no layout leaves {}, and this is the smallest",
            percent(plan.headroom)
        );
        facts.push(("Headroom", if best.tight { free + &warning } else { free }));
        facts.extend(
            shortlist.get(1).filter(|other| other.fits).map(|other| ("Runner-up", beside_best(other))),
        );
        let faster =
            report.layouts.iter().find(|layout| layout.fits).filter(|other| other.seconds < best.seconds);
        facts.extend(faster.map(|other| ("Faster", beside_best(other) + ", which is tight")));
    } else {
        facts.extend([("Smallest", name(best)), ("Memory", memory)]);
    }
    facts.extend(plan.with_sequence_parallel.map(|other| ("With --sequence-parallel", beside_best(&other))));
    if let (Some(gpus), Some(topology), 2..) = (plan.ranks_per_node, plan.topology, plan.gpus) {
        facts.push(("Nodes", format!("{} each, connected by a {topology}", plural(gpus, "GPU"))));
    }
    Block::Facts(facts)
}

/// The best layouts or all of them. A page shows where their time and memory go.
pub fn layouts(report: &Report, view: View) -> Topic {
    let shortlist = shortlist(report);
    let best = with_columns(Table::of(shortlist.iter().copied())).block();
    let all = format!("All {}", plural(report.layouts.len(), "layout"));
    let mut blocks = match view {
        View::Text => vec![best, Block::Note(format!("{all}, and what they rest on: --format tables"))],
        View::Tables | View::Markdown => vec![with_columns(Table::of(&report.layouts)).block()],
        View::Html if report.layouts.len() == shortlist.len() => vec![figures(report, &shortlist), best],
        View::Html => {
            let rest = Block::folded(all, first_rows(&report.layouts, MOST_ROWS, with_columns));
            vec![figures(report, &shortlist), best, rest]
        }
    };
    blocks.insert(if view == View::Html { 2 } else { 1 }, Block::lines(KEY.map(str::to_owned)));
    Topic::new("Layouts", blocks)
}

fn with_columns(table: Table<&ParallelLayout>) -> Table<&ParallelLayout> {
    table
        .right("tp", |layout| Some(layout.tp))
        .right("pp", |layout| Some(layout.pp))
        .right("dp", |layout| Some(layout.dp))
        .right("cp", |layout| (layout.cp > 1).then_some(layout.cp))
        .right("virtual", |layout| (layout.virtual_stages > 1).then_some(layout.virtual_stages))
        .right("micro-batch", |layout| Some(layout.micro_batch))
        .left("recompute", |layout| Some(layout.recompute))
        .right("ZeRO", |layout| Some(layout.zero))
        .left("SP", |layout| layout.sequence_parallel.then_some("yes"))
        .left("gradients", |layout| (layout.gradients != Dtype::Fp32).then_some(layout.gradients))
        .right("step", |layout| Some(seconds(layout.seconds)))
        .right("MFU", |layout| Some(percent(layout.mfu)))
        .right("compute", |layout| Some(percent(layout.parts.compute / layout.seconds)))
        .right("tensor", |layout| Some(percent(layout.parts.tensor_parallel / layout.seconds)))
        .right("context", |layout| {
            (layout.cp > 1).then(|| percent(layout.parts.context_parallel / layout.seconds))
        })
        .right("pipeline", |layout| Some(percent(layout.parts.pipeline / layout.seconds)))
        .right("data", |layout| Some(percent(layout.parts.data_parallel / layout.seconds)))
        .right("memory", |layout| Some(gibibytes(layout.memory_bytes)))
        .left("", |layout| {
            let marks = [
                (!layout.fits, "does not fit"),
                (layout.tight, "tight"),
                (layout.recommended, "recommended"),
            ];
            marks.into_iter().find(|(applies, _)| *applies).map(|(_, mark)| mark)
        })
}

/// A lone layout has nothing to be compared with, and so no figures.
fn figures(report: &Report, layouts: &[&ParallelLayout]) -> Block {
    let (Some(plan), [_, _, ..]) = (&report.plan, layouts) else { return Block::Figures(Vec::new()) };
    let capacity = plan.gpu_memory_bytes as f64;
    Block::Figures(vec![
        Figure::new("Where a step's time goes", stacks(layouts, &TIME, 0.0, seconds))
            .note("Communication counts only where nothing hides it."),
        Figure::new("Memory per GPU", stacks(layouts, &MEMORY, capacity, gibibytes))
            .note(format!("A GPU has {}.", gibibytes(capacity))),
    ])
}

/// A stacked bar for each layout, on a track that is at least `shortest` long.
fn stacks(layouts: &[&ParallelLayout], parts: &[Part], shortest: f64, format: fn(f64) -> String) -> Markup {
    let total = |layout: &ParallelLayout| parts.iter().map(|part| (part.amount)(layout)).sum::<f64>();
    let length = layouts.iter().map(|layout| total(layout)).fold(shortest, f64::max);
    let grids_differ = layouts.iter().map(|layout| grid(layout)).all_unique();
    let present = parts.iter().filter(|part| layouts.iter().any(|layout| (part.amount)(layout) > 0.0));
    html! {
        (legend(&present.clone().map(|part| (part.name, part.hue.shade(part.depth))).collect_vec()))
        div.rows {
            @for layout in layouts {
                span title=(name(layout)) {
                    @if grids_differ {
                        (grid(layout))
                    } @else {
                        "micro-batch " (layout.micro_batch) ", " (layout.recompute) ", ZeRO " (layout.zero)
                    }
                }
                span.stack {
                    @for Part { name, hue, depth, amount } in present.clone() {
                        i style={ "width:" (css_percent(amount(layout) / length)) ";background:" (css(hue.shade(*depth))) }
                            title={ (name) ": " (format(amount(layout))) } {}
                    }
                }
                span.figure { (format(total(layout))) }
            }
        }
    }
}

fn grid(layout: &ParallelLayout) -> String {
    let cp = if layout.cp > 1 { format!(" × cp {}", layout.cp) } else { String::new() };
    format!("tp {}{cp} × pp {} × dp {}", layout.tp, layout.pp, layout.dp)
}

fn shortfall(TrainingPlan { gpus, fits_from_gpus, .. }: &TrainingPlan) -> String {
    let remedy = match fits_from_gpus {
        Some(enough) => format!("it takes {enough} GPUs"),
        None => "no number of GPUs helps: allow more layouts, or shorten --seq-len".to_owned(),
    };
    format!("no layout fits on {}; {remedy}", plural(*gpus, "GPU"))
}

fn name(layout: &ParallelLayout) -> String {
    let ParallelLayout { tp, cp, pp, virtual_stages, dp, micro_batch, recompute, zero, gradients, .. } =
        *layout;
    let words = [
        Some(format!("tp {tp}, pp {pp}, dp {dp}")),
        (cp > 1).then(|| format!("cp {cp}")),
        (virtual_stages > 1).then(|| format!("{virtual_stages} virtual stages")),
        Some(format!("micro-batch {micro_batch}, recompute {recompute}, ZeRO {zero}")),
        layout.sequence_parallel.then(|| "sequence-parallel".to_owned()),
        (gradients != Dtype::Fp32).then(|| format!("{gradients} gradients")),
    ];
    words.into_iter().flatten().join(", ")
}

fn gibibytes(bytes: f64) -> String {
    format!("{} GiB", digits(bytes / GIB))
}
