//! What the figures rest on: where the ranks were bound, the software, and what was left out.

use std::cmp::Reverse;

use itertools::Itertools;
use maud::html;

use super::parts::{Section, stretch};
use crate::{
    render::{
        chart::{Hue, shorten},
        table::{html_table, left, right},
        text,
    },
    report::{Libraries, Rank, Record, Report, Status},
    types::IdSet,
};

const MOST_SEATS: usize = 32;

/// A rank's binding, and the hosts that have the same.
struct Seat<'a> {
    rank: &'a Rank,
    /// Given on a host's first rank.
    hosts: Option<usize>,
}

/// Hosts whose ranks have the same binding are drawn once, so an odd one stands out.
/// A lone binding is drawn only for `topo`.
pub fn placement(report: &Report) -> Section {
    let binding = |ranks: &Vec<&Rank>| {
        ranks
            .iter()
            .map(|rank| (rank.cpus.to_string(), rank.numa.clone(), rank.device.pci.clone()))
            .collect_vec()
    };
    let hosts = report.ranks.iter().into_group_map_by(|rank| rank.node()).into_values();
    let alike = hosts.sorted_by_key(|ranks| ranks[0].rank).into_group_map_by(binding).into_values();
    let commonest_first = alike.sorted_by_key(|hosts| (Reverse(hosts.len()), hosts[0][0].rank));
    let seats = |hosts: Vec<Vec<_>>| {
        let seat = |(index, &rank)| Seat { rank, hosts: (index == 0).then_some(hosts.len()) };
        hosts[0].iter().enumerate().map(seat).collect_vec()
    };
    let seats = commonest_first.flat_map(seats).collect_vec();
    let cpus =
        report.ranks.iter().filter_map(|rank| rank.cpus.last()).max().map_or(1.0, |last| (last + 1) as f64);
    let columns = vec![
        left("hosts", |seat: &Seat| {
            let name = shorten(seat.rank.node(), 40);
            seat.hosts.map(|hosts| if hosts > 1 { format!("{name} and {} more", hosts - 1) } else { name })
        }),
        right("local rank", |seat: &Seat| Some(seat.rank.local_rank)),
        left("CPUs", |seat: &Seat| Some(shorten(&seat.rank.cpus.to_string(), 30))),
        left("", |seat: &Seat| seat.rank.cpus.first().copied()).drawn(|seat| {
            html! {
                span.track {
                    @for [first, last] in seat.rank.cpus.runs() {
                        i style=(stretch(first as f64 / cpus, (last + 1 - first) as f64 / cpus, Hue::Compute)) {}
                    }
                }
            }
        }),
        left("NUMA", |seat: &Seat| Some(seat.rank.numa.iter().copied().collect::<IdSet>())),
        left("GPU", |seat: &Seat| seat.rank.device.pci.clone()),
        left("NIC", |seat: &Seat| seat.rank.likely_nic().map(str::to_owned)),
        left("", |seat: &Seat| seat.rank.shares_cores.then_some("shares cores")),
    ];
    let is_only_binding = report.results.is_empty() && report.hosts.is_empty();
    let body = html! {
        @if (seats.len() > 1 || is_only_binding) && report.count(Status::Predicted) == 0 {
            (html_table(&seats.iter().take(MOST_SEATS).collect_vec(), columns))
            @if seats.len() > MOST_SEATS {
                p.note { (seats.len() - MOST_SEATS) " more bindings are in the JSON report." }
            }
        }
    };
    Section::new("Placement", body)
}

pub fn run(report: &Report) -> Section {
    let Libraries { mpi, cuda, driver, nvrtc, cublas, nccl } = &report.run.libraries;
    let libraries =
        [("CUDA", cuda), ("driver", driver), ("NVRTC", nvrtc), ("cuBLAS", cublas), ("NCCL", nccl)];
    let libraries =
        libraries.into_iter().filter_map(|(name, version)| Some(format!("{name} {}", version.as_ref()?)));
    let software = [format!("tpbench {}", report.run.version)]
        .into_iter()
        .chain(mpi.clone())
        .chain(libraries)
        .join(" · ");
    let skipped = report.results.iter().filter(|record| record.status == Status::Skipped);
    let basis = report.results.iter().flat_map(|record| &record.resolved.basis).unique();
    let body = html! {
        dl {
            dt { "command" } dd { code { (report.run.command.join(" ")) } }
            @if let Some(merged) = &report.merged {
                dt { "merged from" } dd { (text::plural(merged.runs.len(), "run")) }
            }
            dt { "software" } dd { (software) }
            @for source in basis { dt { "based on" } dd { (source) } }
            @if let Some(caveat) = text::caveat(report) { dt { "note" } dd { (caveat) } }
            @for finding in report.findings.iter().filter(|finding| text::is_footnote(finding)) {
                dt { "note" } dd { (finding.message) }
            }
            @if let Some(unchecked) = report.unchecked_state() { dt { "note" } dd { (unchecked) } }
            @for alike in Record::grouped(skipped, |record| &record.reason) {
                dt { "skipped" }
                dd {
                    (alike[0].name) @if alike.len() > 1 { " and " (alike.len() - 1) " more" } ": "
                    (alike[0].reason.as_deref().unwrap_or_default())
                }
            }
        }
    };
    Section::new("This run", body)
}
