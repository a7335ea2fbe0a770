//! What the figures rest on: where the ranks were bound, the software, and what was left out.

use std::cmp::Reverse;

use clap::ValueEnum;
use itertools::Itertools;
use maud::html;

use super::{findings, grouped};
use crate::{
    render::{
        View,
        block::{Block, Table, Topic, first_rows},
        chart::{Hue, stretch},
        words::{cut, devices, first_few, plural, shorten},
    },
    report::{Kind, Libraries, Rank, Record, Report, Status, Unjudged, case::LayerCase},
    types::{IdSet, LayerKind},
};

/// Text lists the binding of a run with up to this many ranks. The first few of a larger job say nothing about the rest.
const FEW_RANKS: usize = 8;
const MOST_ROWS: usize = 32;
const NO_ATTENTION: &str =
    "These layers have no attention, so they understate communication: --layer block times a whole block.";

/// A lone rank has no neighbour to be bound against, so only `topo` shows it.
pub fn placement(report: &Report, view: View) -> Topic {
    let count = report.ranks.len();
    let is_shown = match (report.kind, view) {
        (Kind::Placement, _) => true,
        (Kind::Run, View::Html) => count > 1,
        (Kind::Run, View::Tables | View::Markdown) => (2..=FEW_RANKS).contains(&count),
        _ => false,
    };
    let blocks = match view {
        _ if !is_shown => Vec::new(),
        View::Html => distinct_bindings(&report.ranks).into(),
        _ => vec![ranks(&report.ranks)],
    };
    Topic::new("Placement", blocks)
}

/// Where each rank is bound.
pub fn ranks(ranks: &[Rank]) -> Block {
    with_binding_columns(Table::of(ranks), ranks, |rank| Some(rank.node().to_owned())).block()
}

/// Hosts whose ranks have the same binding are shown once, so an odd one stands out.
fn distinct_bindings(ranks: &[Rank]) -> [Block; 2] {
    let binding = |rank: &&Rank| (rank.cpus.to_string(), rank.numa.clone(), rank.device.pci.clone());
    let hosts = grouped(ranks, |rank| rank.node());
    let mut alike = grouped(hosts, |host| host.iter().map(binding).collect_vec());
    alike.sort_by_key(|hosts| Reverse(hosts.len()));
    let names = |rank: &Rank| {
        let hosts = alike.iter().find(|hosts| hosts[0][0].rank == rank.rank)?;
        Some(first_few(hosts.iter().map(|host| shorten(host[0].node(), 40)), 1))
    };
    let rows = alike.iter().flat_map(|hosts| &hosts[0]).copied();
    first_rows(rows, MOST_ROWS, |table| with_binding_columns(table, ranks, names))
}

fn with_binding_columns<'a>(
    table: Table<&'a Rank>,
    all: &[Rank],
    host: impl Fn(&Rank) -> Option<String>,
) -> Table<&'a Rank> {
    let cpus = all.iter().filter_map(|rank| rank.cpus.last()).max().map_or(1.0, |last| (last + 1) as f64);
    let style = |[first, last]: [usize; 2]| {
        stretch(first as f64 / cpus, (last + 1 - first) as f64 / cpus, Hue::Compute)
    };
    let notes = |rank: &Rank| {
        let shared = rank.shares_cores.then(|| "shares cores".to_owned());
        let errors = rank.binding_errors.iter().map(|error| format!("failed {error}"));
        Some(shared.into_iter().chain(errors).join("; "))
    };
    table
        .right("rank", |rank| Some(rank.rank))
        .left("host", host)
        .left("cpus", |rank| Some(&rank.cpus))
        .drawn(|rank| Some(html! { (shorten(&rank.cpus.to_string(), 30)) }))
        .pictures("", |rank| {
            Some(html! { span.track { @for run in rank.cpus.runs() { i style=(style(run)) {} } } })
        })
        .left("numa", |rank| Some(rank.numa.iter().copied().collect::<IdSet>()))
        .left("device", |rank| Some(format!("{}: {}", rank.device.kind, rank.device.name)))
        .left("pci", |rank| rank.device.pci.as_ref())
        .left("nic", Rank::likely_nic)
        .left("", notes)
}

/// How a layer differs from that of the model which it stands for.
fn unlike_model(case: &LayerCase) -> Option<String> {
    let model = case.config()?;
    let other_heads = case.heads.zip(case.head_dim).filter(|&(_, columns)| columns != model.head_dim);
    let heads = other_heads.map(|(heads, columns)| {
        format!("{} heads of {} for {heads} of {columns}", model.heads, model.head_dim)
    });
    let differences = model.differences.iter().map(|own| own.as_str().to_owned()).chain(heads).join("; ");
    (!differences.is_empty())
        .then(|| format!("This is the nearest layer that tpbench has. That of {model} has {differences}."))
}

/// What the figures of a layer leave out, and the measurements and flags that a prediction or a plan rests on.
pub fn basis(report: &Report) -> Topic {
    let kinds = report.measured_cases::<LayerCase>().map(|(_, case)| case.kind).collect_vec();
    let lacks_attention = !kinds.is_empty() && !kinds.contains(&LayerKind::Block);
    let mut lines = Vec::from_iter(lacks_attention.then(|| NO_ATTENTION.to_owned()));
    lines.extend(report.measured_cases::<LayerCase>().filter_map(|(_, case)| unlike_model(case)).unique());
    let sources = report.results.iter().flat_map(|record| &record.resolved.basis).unique();
    lines.extend(sources.map(|source| format!("from {source}")));
    Topic::new("Basis", [Block::Lines(lines)])
}

/// What the run used, and what it left out.
pub fn run(report: &Report, view: View) -> Topic {
    let mut blocks = vec![match view {
        View::Text | View::Tables => Block::lines(devices(report).map(|devices| format!("on {devices}"))),
        View::Markdown | View::Html => software(report),
    }];
    blocks.extend(findings::list(report, view, findings::is_footnote));
    let skipped = report.results.iter().filter(|record| record.status == Status::Skipped);
    let line = |alike: Vec<&Record>| {
        let names = first_few(alike.iter().map(|record| &record.name), 1);
        format!("skipped {names}: {}", alike[0].reason.as_deref().unwrap_or_default())
    };
    let mut skips = Record::grouped(skipped, |record| &record.reason).into_iter().map(line).collect();
    let more = cut(&mut skips, view.most_lines()).map(|more| format!("{more}, in --format tables"));
    blocks.push(Block::lines(
        report.unchecked_state().into_iter().chain(unjudged(report)).chain(skips).chain(more),
    ));
    blocks.push(Block::lines(key(report)));
    Topic::new("This run", blocks)
}

/// What the headings and labels mean that a newcomer could not guess, as far as the report uses them.
fn key(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    let mut explain_ratio = |library: &str, ratio: fn(&Record) -> Option<f64>| {
        if report.results.iter().any(|record| ratio(record).is_some()) {
            lines.push(format!("/{library}: the rate over that of {library} [its confidence interval]"));
        }
    };
    explain_ratio("cuBLAS", |record| record.metrics.ratio_to_cublas);
    explain_ratio("BLAS", |record| record.metrics.ratio_to_blas);
    if report.results.iter().any(|record| record.worst.is_some()) {
        lines.push(
            "slowest: the slowest rank, link or group, and how much longer it took than the median one"
                .to_owned(),
        );
    }
    for label in report.results.iter().flat_map(|record| &record.labels).unique().sorted() {
        let meaning = label.to_possible_value().and_then(|value| value.get_help().cloned());
        lines.push(format!("[{label}]: {}", meaning.unwrap_or_default()));
    }
    lines
}

fn software(report: &Report) -> Block {
    let Libraries { mpi, cuda, driver, nvrtc, cublas, nccl } = &report.run.libraries;
    let mut software = vec![format!("tpbench {}", report.run.version)];
    software.extend(mpi.clone());
    let libraries =
        [("CUDA", cuda), ("driver", driver), ("NVRTC", nvrtc), ("cuBLAS", cublas), ("NCCL", nccl)];
    for (name, version) in libraries {
        software.extend(version.as_ref().map(|version| format!("{name} {version}")));
    }
    software.extend(report.results.iter().filter_map(|record| record.resolved.library.clone()).unique());
    let mut facts = vec![("command", report.run.command.join(" "))];
    facts.extend(report.merged.as_ref().map(|merged| ("merged from", plural(merged.runs.len(), "run"))));
    facts.push(("software", software.join(" · ")));
    Block::Facts(facts)
}

/// The parts that were timed and have no reference, as a phrase.
fn unjudged(report: &Report) -> Option<String> {
    let parts = report
        .unjudged
        .iter()
        .map(|Unjudged { part, ranks }| format!("{part} ({})", plural(*ranks, "rank")))
        .join(", ");
    (!parts.is_empty())
        .then(|| format!("not judged (no peers, known hardware or past to compare with): {parts}"))
}
