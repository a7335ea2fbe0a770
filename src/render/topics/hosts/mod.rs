//! The operator's topic on a page: a grid of hosts by status, the findings, and where each host is slow.

mod map;
mod panel;

use anyhow::Result;
use itertools::Itertools;
use maud::{Markup, html};

use super::{
    findings,
    fleet::{Fleet, Host},
};
use crate::{
    render::{
        View,
        block::{Block, Topic},
        words::{cut, describe, shorten},
    },
    report::{Finding, Record, case::Judged},
    verdict::parts::rank_times,
};

/// Up to this many hosts have their names in the grid.
const MOST_NAMED: usize = 64;
/// A named host has a dot for each rank, up to this many.
const MOST_DOTS: usize = 8;
/// A larger fleet is in groups: by switch if that makes no more than `MOST_GROUPS`, and otherwise of equal size.
const MOST_GROUPS: usize = 48;
const GROUP_COLUMNS: usize = 16;
/// A finding links to this many of its hosts.
const MOST_LINKED: usize = 4;
/// The grid of a large fleet is followed by the names of this many hosts of each status.
const MOST_LISTED: usize = 40;

pub fn topic(fleet: &Fleet) -> Result<Topic> {
    let times = rank_times(fleet.report);
    let has_several = fleet.hosts.len() > 1;
    // The headline has the status of a lone host, so only a comparison of its ranks would add anything.
    if !has_several && times.is_empty() {
        return Ok(findings::topic(fleet.report, View::Html));
    }
    let links = |finding: &Finding| {
        let hosts = finding.hosts.iter().filter_map(|name| fleet.indices.get(name.as_str()));
        html! { @if has_several { @for &host in hosts.take(MOST_LINKED) { (link(fleet, host)) } } }
    };
    let mut blocks = vec![Block::Drawing(html! {
        (legend(fleet))
        @if has_several { (grid(fleet)) }
        @if fleet.hosts.len() > MOST_NAMED { (names(fleet)) }
    })];
    blocks.extend(findings::for_page(fleet.report, links));
    blocks.push(Block::Drawing(panel::data(fleet, &times)?));
    blocks.extend(map::block(fleet, &times));
    Ok(Topic::new(if has_several { "Hosts" } else { "Ranks" }, blocks))
}

/// A case's name in the map and in the panel.
fn title(record: &Record) -> String {
    let of_links = if record.judged() == Judged::Ranks { "" } else { ", median link" };
    format!("{} {} {}{of_links}", record.device, record.benchmark(), describe(record))
}

/// The count of each status, where the hosts differ.
fn legend(fleet: &Fleet) -> Markup {
    let counts = fleet.hosts.iter().counts_by(|host| host.verdict.status);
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

/// The hosts in groups with a caption: by switch, at the lowest level that has few enough switches.
fn groups<'a>(hosts: &'a [Host]) -> Vec<(String, &'a [Host<'a>])> {
    let depth = hosts.iter().map(|host| host.switches().len()).max().unwrap_or(0);
    for level in (0..depth).rev() {
        let groups = hosts.chunk_by(|a, b| a.switches().get(level) == b.switches().get(level));
        if (2..=MOST_GROUPS).contains(&groups.clone().count()) {
            let switch =
                |host: &Host| host.switches().get(level).map_or("no known switch", String::as_str).to_owned();
            return groups.map(|group| (switch(&group[0]), group)).collect();
        }
    }
    if hosts.len() <= MOST_NAMED {
        return vec![(String::new(), hosts)];
    }
    let size = hosts.len().div_ceil(MOST_GROUPS).next_multiple_of(GROUP_COLUMNS);
    hosts.chunks(size).map(|group| (format!("{} …", shorten(group[0].short_name, 18)), group)).collect()
}

fn grid(fleet: &Fleet) -> Markup {
    let is_named = fleet.hosts.len() <= MOST_NAMED;
    html! {
        div.grid.named[is_named].dense[fleet.hosts.len() > 512] {
            @for (caption, hosts) in groups(&fleet.hosts) {
                div {
                    @if !caption.is_empty() { small { (shorten(&caption, 22)) } }
                    div { @for host in hosts { (tile(fleet, host, is_named)) } }
                }
            }
        }
    }
}

fn tile(fleet: &Fleet, host: &Host, is_named: bool) -> Markup {
    let name = host.verdict.node();
    let status = host.verdict.status;
    html! {
        a.host.(status) href={ "#host-" (fleet.indices[name]) } title={ (name) ": " (status) } {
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
fn names(fleet: &Fleet) -> Markup {
    let line = |status| {
        let mut hosts = fleet.with_status(status);
        let more = cut(&mut hosts, MOST_LISTED).unwrap_or_default();
        html! {
            @if !hosts.is_empty() {
                p.names.(status) { b { (status) } @for host in hosts { (link(fleet, host)) } " " (more) }
            }
        }
    };
    html! { @for status in findings::NOT_OK { (line(status)) } }
}

fn link(fleet: &Fleet, host: usize) -> Markup {
    html! { " " a href={ "#host-" (host) } { (shorten(fleet.hosts[host].short_name, 24)) } }
}
