//! Kernels that do the same work, side by side: rate against size where there is a sweep, and otherwise bars.

use itertools::Itertools;
use maud::html;

use super::grouped;
use crate::{
    render::{
        chart::{Axis, Chart, Figure, Line, MOST_FIGURES, Mark, Pen, bar, heights},
        words::{hover, labelled},
    },
    report::{
        Record,
        case::{AttentionCase, GemmCase},
    },
    types::{
        AttentionKernel, Kernel, Shape,
        units::{Quantity, flop_rate},
    },
};

/// A sweep has at least this many sizes, and a ladder this many kernels.
const FEWEST: usize = 3;
/// More results than this are left to the table.
const MOST_BARS: usize = 16;

/// One kernel's result on one problem.
struct Rung<'a> {
    record: &'a Record,
    rate: f64,
    name: String,
    /// The rung of the GEMM ladder that has its design, which gives it its place and its pen.
    kernel: Kernel,
    /// The problem apart from its size.
    workload: String,
    shape: String,
    /// The problem's place in a sweep.
    size: Option<usize>,
    size_name: &'static str,
}

impl<'a> Rung<'a> {
    fn of_gemm(record: &'a Record) -> Option<Self> {
        let &GemmCase { kernel, dtype, layout, shape, regime } = record.case.of()?;
        Some(Self {
            record,
            rate: record.rate()?,
            name: kernel.to_string(),
            kernel,
            workload: format!("{dtype} {layout} {regime} on {}", record.device),
            shape: shape.to_string(),
            size: Some(shape.m).filter(|&side| shape == Shape::square(side)),
            size_name: "M = N = K",
        })
    }

    fn of_attention(record: &'a Record) -> Option<Self> {
        let &AttentionCase { kernel, dtype, tokens, seq_len, heads, kv_heads, head_dim, regime } =
            record.case.of()?;
        Some(Self {
            record,
            rate: record.rate()?,
            name: kernel.to_string(),
            kernel: match kernel {
                AttentionKernel::Naive => Kernel::Naive,
                AttentionKernel::Blocked => Kernel::Tiled,
                AttentionKernel::Mma => Kernel::Mma,
                AttentionKernel::Wgmma => Kernel::Wgmma,
                AttentionKernel::Best => Kernel::Best,
            },
            workload: format!(
                "{heads}/{kv_heads} heads of {head_dim}, {dtype} {regime} on {}",
                record.device
            ),
            shape: format!("{}x{seq_len} tokens,", tokens / seq_len.max(1)),
            size: Some(seq_len),
            size_name: "sequence length",
        })
    }

    fn problem(&self) -> String {
        format!("{} {}", self.shape, self.workload)
    }
}

fn caption(name: &str, rungs: &[&Rung]) -> String {
    labelled(name, &rungs.iter().map(|rung| rung.record).collect_vec())
}

pub fn figures(records: &[&Record]) -> Vec<Figure> {
    let rungs = records
        .iter()
        .filter_map(|record| Rung::of_gemm(record).or_else(|| Rung::of_attention(record)))
        .collect_vec();
    let mut figures = Vec::new();
    let mut unswept = Vec::new();
    for workload in grouped(&rungs, |rung| &rung.workload) {
        let sized = workload.iter().filter_map(|rung| Some((rung.kernel, rung.size?)));
        let is_sweep = sized.clone().all_unique() && sized.map(|(_, size)| size).unique().count() >= FEWEST;
        let (swept, others): (Vec<_>, Vec<_>) =
            workload.into_iter().partition(|rung| is_sweep && rung.size.is_some());
        unswept.extend(others);
        if is_sweep {
            figures.push(over_sizes(&swept));
        }
    }
    let (ladders, few): (Vec<_>, Vec<_>) =
        grouped(unswept, |rung| rung.problem()).into_iter().partition(|rungs| rungs.len() >= FEWEST);
    figures.extend(ladders.into_iter().map(|rungs| bars(&rungs[0].problem(), &[rungs])));
    if few.iter().any(|rungs| rungs.len() > 1) && few.iter().map(Vec::len).sum::<usize>() <= MOST_BARS {
        let name = match &few[..] {
            [only] => only[0].problem(),
            _ if figures.is_empty() => "Rate by problem".to_owned(),
            _ => "Other problems".to_owned(),
        };
        figures.push(bars(&name, &few));
    }
    figures.truncate(MOST_FIGURES);
    figures
}

fn over_sizes(rungs: &[&Rung]) -> Figure {
    let line = |&&Rung { kernel, ref name, .. }: &&Rung| {
        let own = rungs.iter().filter(|rung| rung.kernel == kernel).sorted_by_key(|rung| rung.size);
        let marks =
            own.filter_map(|rung| Some(Mark::at(rung.size? as f64, rung.rate).hover(hover(rung.record))));
        Line::named(name, Pen::of_kernel(kernel), marks)
    };
    let lines = rungs.iter().unique_by(|rung| rung.kernel).map(line).collect_vec();
    let sizes =
        Axis::steps(rungs[0].size_name, rungs.iter().filter_map(|rung| rung.size), |size| size.to_string());
    let rates = Axis::fitted("rate", Quantity::FlopRate, heights(&lines));
    Figure::of_chart(caption(&rungs[0].workload, rungs), Chart::new(sizes, rates, lines))
}

/// The bars of one or more problems, on one scale.
fn bars(name: &str, problems: &[Vec<&Rung>]) -> Figure {
    let all = problems.concat();
    let fastest = all.iter().map(|rung| rung.rate).fold(0.0, f64::max);
    let body = html! {
        div.rows {
            @for rungs in problems {
                @if problems.len() > 1 { small { (rungs[0].problem()) } }
                @for Rung { record, rate, name, kernel, .. } in rungs.iter().sorted_by_key(|rung| rung.kernel) {
                    span title=(hover(record)) { (name) }
                    (bar(rate / fastest, Pen::of_kernel(*kernel).colour))
                    span.figure { (flop_rate(*rate)) }
                }
            }
        }
    };
    Figure::new(caption(name, &all), body)
}
