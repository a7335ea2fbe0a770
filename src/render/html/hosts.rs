//! The operator's section: a grid of hosts by status, the findings, and where each host is slow.

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::Itertools;
use maud::{Markup, html};

use super::{
    fleet::{Comparison, Fleet, Host, RankTime},
    heat::{self, Band, Bands, Cell, Map, Span},
    panel,
    parts::{Figure, Section},
};
use crate::{
    render::{
        chart::{shorten, text_width},
        labelled,
        text::{is_footnote, overview, plural},
    },
    report::{BenchmarkName, Finding, HostStatus, Severity, name_ranks},
    types::units::ratio,
};

/// Up to this many hosts have their names in the grid.
const MOST_NAMED: usize = 64;
/// A named host has a dot for each rank, up to this many.
const MOST_DOTS: usize = 8;
/// A larger fleet is in blocks: by switch if that makes no more than `MOST_BLOCKS`, and otherwise of equal size.
const MOST_BLOCKS: usize = 48;
const BLOCK_COLUMNS: usize = 16;
const OPEN_FINDINGS: usize = 3;
const MOST_LINKED_HOSTS: usize = 4;
const MOST_MAP_ROWS: usize = 16;
const MOST_MAP_COLUMNS: usize = 192;
/// For the map and the names of its rows.
const PAGE_WIDTH: f64 = 1130.0;

pub fn section(fleet: &Fleet) -> Result<Section> {
    // The verdict has the status of a lone host, so only a comparison of its ranks would add anything.
    if fleet.report.hosts.is_empty() || (fleet.hosts.len() == 1 && fleet.comparisons.is_empty()) {
        return Ok(Section::new("Findings", findings(fleet)));
    }
    let body = html! {
        (legend(fleet))
        @if fleet.hosts.len() > 1 { (grid(fleet)) }
        (findings(fleet))
        (panel::render(fleet)?)
        @if let Some(map) = map(fleet) { (map) }
    };
    Ok(Section::new(if fleet.hosts.len() > 1 { "Hosts" } else { "Ranks" }, body))
}

/// The count of each status, where the hosts differ.
fn legend(fleet: &Fleet) -> Markup {
    let counts = fleet.hosts.iter().counts_by(Host::status);
    html! {
        @if counts.len() > 1 {
            p.legend {
                @for (status, count) in counts.into_iter().sorted().rev() { span { i class=(status) {} (count) " " (status) } }
            }
        }
    }
}

/// The hosts under each switch, at the lowest level that has few enough switches.
fn by_switch<'a, 'b>(fleet: &'a Fleet<'b>) -> Option<Vec<Block<'a, 'b>>> {
    let depth = fleet.hosts.iter().map(|host| host.switches().len()).max()?;
    let at_level = |level: usize| {
        let runs = fleet.hosts.iter().enumerate().chunk_by(|(_, host)| host.switches().get(level));
        let block = |(switch, hosts): (Option<&String>, Vec<_>)| Block {
            caption: switch.map_or("no known switch", String::as_str).to_owned(),
            hosts,
        };
        runs.into_iter().map(|(switch, hosts)| block((switch, hosts.collect()))).collect_vec()
    };
    (0..depth).rev().map(at_level).find(|blocks| (2..=MOST_BLOCKS).contains(&blocks.len()))
}

struct Block<'a, 'b> {
    caption: String,
    /// Each with its place in the fleet.
    hosts: Vec<(usize, &'a Host<'b>)>,
}

fn grid(fleet: &Fleet) -> Markup {
    let count = fleet.hosts.len();
    let is_named = count <= MOST_NAMED;
    let blocks = by_switch(fleet).unwrap_or_else(|| {
        let size = if is_named { count } else { count.div_ceil(MOST_BLOCKS).next_multiple_of(BLOCK_COLUMNS) };
        let all = fleet.hosts.iter().enumerate().collect_vec();
        let caption = |first: &Host| {
            if is_named { String::new() } else { format!("{} …", shorten(first.short_name, 18)) }
        };
        all.chunks(size).map(|hosts| Block { caption: caption(hosts[0].1), hosts: hosts.to_vec() }).collect()
    });
    html! {
        div.grid.named[is_named].dense[count > 512] {
            @for Block { caption, hosts } in blocks {
                div {
                    @if !caption.is_empty() { small { (shorten(&caption, 22)) } }
                    div { @for (index, host) in hosts { (tile(index, host, is_named)) } }
                }
            }
        }
    }
}

fn tile(index: usize, host: &Host, is_named: bool) -> Markup {
    let status = host.status();
    html! {
        a.host.(status) href={ "#host-" (index) } title={ (host.name) ": " (status) } {
            @if is_named {
                (shorten(host.short_name, 24))
                @if (2..=MOST_DOTS).contains(&host.ranks.len()) {
                    span.dots { @for rank in &host.ranks { i class=(host.status_of(rank)) title={ "rank " (rank.rank) ": " (host.status_of(rank)) } {} } }
                }
            }
        }
    }
}

/// Every finding but the footnotes. The report has the gravest first.
fn findings(fleet: &Fleet) -> Markup {
    let all =
        fleet.report.findings.iter().enumerate().filter(|(_, finding)| !is_footnote(finding)).collect_vec();
    // One more finding takes no more room than the line that would hide it.
    let (open, rest) = all.split_at(if all.len() > OPEN_FINDINGS + 1 { OPEN_FINDINGS } else { all.len() });
    let list = |some: &[(usize, &Finding)]| html! { ul.findings { @for (index, own) in some { (finding(fleet, *index, own)) } } };
    html! {
        @if !open.is_empty() { (list(open)) }
        @if !rest.is_empty() { details { summary { (plural(rest.len(), "more finding")) } (list(rest)) } }
    }
}

/// A finding has the colour of the hosts that it counts against.
fn finding(fleet: &Fleet, index: usize, finding: &Finding) -> Markup {
    let hosts = &fleet.hosts_of_finding[index];
    let verdicts = hosts.iter().filter_map(|&host| fleet.hosts[host].verdict);
    let of_hosts =
        verdicts.filter(|verdict| verdict.codes.contains(&finding.code)).map(|verdict| verdict.status).min();
    let status = match finding.severity {
        Severity::Error => Some(HostStatus::Faulty),
        Severity::Warning => of_hosts.or(Some(HostStatus::Suspect)),
        Severity::Info => of_hosts.map(|status| status.min(HostStatus::Suspect)),
    };
    let has_links = fleet.hosts.len() > 1 && !fleet.report.hosts.is_empty();
    html! {
        li id={ "finding-" (index) } class=[status] {
            b { (finding.severity) " · " (finding.code) } " " span.message { (finding.message) }
            @for &host in hosts.iter().take(MOST_LINKED_HOSTS).filter(|_| has_links) {
                " " a href={ "#host-" (host) } { (shorten(fleet.hosts[host].short_name, 24)) }
            }
        }
    }
}

/// One case of each kind against the hosts. A host that is not `ok` decides the case: the one that shows it best.
fn map(fleet: &Fleet) -> Option<Figure> {
    if fleet.hosts.iter().filter(|host| !host.ranks.is_empty()).count() < 2 {
        return None;
    }
    let merit = |comparison: &Comparison| {
        let accused =
            comparison.times.iter().filter(|time| fleet.host_of(time.rank).status() != HostStatus::Ok);
        let worst = accused.map(|time| heat::level(comparison.usual.clear_slowdown(time.seconds))).max();
        let record = comparison.record;
        (worst, record.case.definition().headline().customary, record.rate().map(|rate| rate as u64))
    };
    let compared = fleet.comparisons.iter().filter(|comparison| {
        comparison.record.benchmark() != BenchmarkName::Scale && !comparison.record.took_turns()
    });
    let kinds = compared.into_group_map_by(|comparison| overview::kind(comparison.record));
    let best =
        kinds.into_values().filter_map(|kind| kind.into_iter().max_by_key(|comparison| merit(comparison)));
    let best =
        best.sorted_by_key(|comparison| (std::cmp::Reverse(merit(comparison).0), &comparison.record.name));
    let rows =
        best.take(MOST_MAP_ROWS).sorted_by_key(|row| (row.record.benchmark(), row.title())).collect_vec();
    if rows.is_empty() {
        return None;
    }
    let bands = Bands::of(&fleet.hosts, MOST_MAP_COLUMNS, |host| host.status());
    let cells = rows.iter().enumerate().flat_map(|(row, shown)| map_row(fleet, &bands, row, shown)).collect();
    let names = rows
        .iter()
        .map(|row| Band { name: labelled(shorten(&row.title(), 52), &[row.record]), status: HostStatus::Ok })
        .collect_vec();
    let room = PAGE_WIDTH
        - names.iter().map(|band| text_width(&band.name)).fold(0.0, f64::max).min(PAGE_WIDTH / 2.0);
    let cell_width = (room / bands.all.len() as f64).min(110.0);
    let map = Map { rows: &names, columns: &bands.all, cell_width, cell_height: 20.0, cells };
    let note = match bands.each {
        Span::Rank => "A cell is one rank.".to_owned(),
        Span::Host => "A cell is a host's slowest rank.".to_owned(),
        Span::Hosts(each) => format!("A cell is the slowest rank of {each} hosts."),
    };
    Some(
        Figure::new("Each host against the fleet", html! { (heat::scale("the healthy median")) (map.svg()) })
            .note(note)
            .wide(),
    )
}

/// The cells of one case, in which each kind of device is compared with its own.
fn map_row(fleet: &Fleet, bands: &Bands, row: usize, shown: &Comparison) -> Vec<Cell> {
    let mut slowest: BTreeMap<usize, (&Comparison, &RankTime)> = BTreeMap::new();
    let slowdown = |(comparison, time): (&Comparison, &RankTime)| time.seconds / comparison.usual.seconds;
    for comparison in fleet.comparisons.iter().filter(|other| std::ptr::eq(other.record, shown.record)) {
        for time in &comparison.times {
            let known = slowest.entry(bands.of_rank[&time.rank]).or_insert((comparison, time));
            if slowdown((comparison, time)) > slowdown(*known) {
                *known = (comparison, time);
            }
        }
    }
    let cell = |(column, (comparison, time)): (usize, (&Comparison, &RankTime))| {
        let text = format!("{}×", ratio(slowdown((comparison, time))));
        Cell {
            row,
            column,
            level: heat::level(comparison.usual.clear_slowdown(time.seconds)),
            hover: format!(
                "{}\n{text} as long as the healthy median",
                name_ranks(&fleet.report.ranks, &[time.rank])
            ),
            text,
            host: fleet.host_of_rank[time.rank],
        }
    };
    slowest.into_iter().map(cell).collect()
}
