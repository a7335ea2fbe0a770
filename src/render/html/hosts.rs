//! The operator's section: a grid of hosts by status, the findings, and where each host is slow.

use std::{cmp::Reverse, collections::HashSet};

use anyhow::Result;
use itertools::Itertools;
use maud::{Markup, html};

use super::{
    fleet::{Fleet, Host},
    panel,
    parts::Section,
    standings,
};
use crate::{
    render::{
        chart::shorten,
        text::{is_footnote, plural},
    },
    report::{Finding, HostStatus, Severity},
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
/// The grid of a large fleet is followed by the names of this many hosts of each status.
const MOST_LISTED: usize = 40;

pub fn section(fleet: &Fleet) -> Result<Section> {
    // The verdict has the status of a lone host, so only a comparison of its ranks would add anything.
    if fleet.report.hosts.is_empty() || (fleet.hosts.len() == 1 && fleet.comparisons.is_empty()) {
        return Ok(Section::new("Findings", findings(fleet)));
    }
    let body = html! {
        (legend(fleet))
        @if fleet.hosts.len() > 1 { (grid(fleet)) }
        @if fleet.hosts.len() > MOST_NAMED { (accused(fleet)) }
        (findings(fleet))
        (panel::render(fleet)?)
        @if let Some(map) = standings::map(fleet) { (map) }
    };
    Ok(Section::new(if fleet.hosts.len() > 1 { "Hosts" } else { "Ranks" }, body))
}

/// The count of each status, where the hosts differ.
fn legend(fleet: &Fleet) -> Markup {
    let counts = fleet.hosts.iter().counts_by(Host::status);
    html! {
        @if counts.len() > 1 {
            p.legend {
                @for (status, count) in counts.into_iter().sorted().rev() {
                    span { i class=(status) {} (count) " " (status) }
                }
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
                    span.dots {
                        @for rank in &host.ranks {
                            i class=(host.status_of(rank))
                                title={ "rank " (rank.rank) ": " (host.status_of(rank)) } {}
                        }
                    }
                }
            }
        }
    }
}

/// The names of the hosts that are not `ok`, which a large grid has no room for.
fn accused(fleet: &Fleet) -> Markup {
    html! {
        @for status in [HostStatus::Faulty, HostStatus::Unchecked, HostStatus::Suspect] {
            @let hosts = fleet.with_status(status);
            @if !hosts.is_empty() {
                p.names.(status) {
                    b { (status) }
                    @for &host in hosts.iter().take(MOST_LISTED) { (link(fleet, host)) }
                    @if hosts.len() > MOST_LISTED { " and " (hosts.len() - MOST_LISTED) " more" }
                }
            }
        }
    }
}

fn link(fleet: &Fleet, host: usize) -> Markup {
    html! { " " a href={ "#host-" (host) } { (shorten(fleet.hosts[host].short_name, 24)) } }
}

/// Every finding but the footnotes, the gravest first. One that repeats another's code and hosts comes later.
fn findings(fleet: &Fleet) -> Markup {
    let mut seen = HashSet::new();
    let all = fleet.report.findings.iter().enumerate().filter(|(_, finding)| !is_footnote(finding));
    let (fresh, repeats): (Vec<_>, Vec<_>) =
        all.partition(|&(index, finding)| seen.insert((finding.code, &fleet.hosts_of_finding[index])));
    let all = fresh
        .into_iter()
        .chain(repeats)
        .sorted_by_key(|(_, finding)| Reverse(finding.severity))
        .collect_vec();
    // One more finding takes no more room than the line that would hide it.
    let (open, rest) = all.split_at(if all.len() > OPEN_FINDINGS + 1 { OPEN_FINDINGS } else { all.len() });
    let list = |some: &[(usize, &Finding)]| {
        html! {
            ul.findings { @for (index, own) in some { (finding(fleet, *index, own)) } }
        }
    };
    html! {
        @if !open.is_empty() { (list(open)) }
        @if !rest.is_empty() { details { summary { (plural(rest.len(), "more finding")) } (list(rest)) } }
    }
}

/// A finding has the colour of the hosts and ranks that it counts against.
fn finding(fleet: &Fleet, index: usize, finding: &Finding) -> Markup {
    let hosts = &fleet.hosts_of_finding[index];
    let verdicts = hosts.iter().filter_map(|&host| fleet.hosts[host].verdict);
    let of_hosts =
        verdicts.filter(|verdict| verdict.codes.contains(&finding.code)).map(|verdict| verdict.status).min();
    let of_rank = |&rank: &usize| fleet.host_of(rank).status_of(&fleet.report.ranks[rank]);
    let of_ranks = finding.ranks.iter().map(of_rank).max().unwrap_or(HostStatus::Faulty);
    let charged = of_hosts.map(|status| status.min(of_ranks).max(HostStatus::Suspect));
    let status = match finding.severity {
        Severity::Error => Some(HostStatus::Faulty),
        Severity::Warning => charged.or(Some(HostStatus::Suspect)),
        Severity::Info => charged.map(|_| HostStatus::Suspect),
    };
    let has_links = fleet.hosts.len() > 1 && !fleet.report.hosts.is_empty();
    html! {
        li id={ "finding-" (index) } class=[status] {
            b { (finding.severity) " · " (finding.code) } " " span.message { (finding.message) }
            @for &host in hosts.iter().take(MOST_LINKED_HOSTS).filter(|_| has_links) { (link(fleet, host)) }
        }
    }
}
