//! Each host against the fleet: a map with a row for each of a few cases.

use std::{cmp::Reverse, collections::HashSet};

use itertools::Itertools;
use maud::html;

use super::title;
use crate::{
    render::{
        block::Block,
        chart::{
            Figure, Width,
            heat::{self, Band, Cell, Map},
            text_width,
        },
        topics::{
            fleet::{Bands, Fleet, Span},
            overview,
        },
        words::{labelled, plural, shorten},
    },
    report::{BenchmarkName, HostStatus, Record, name_ranks},
    types::units::ratio,
    verdict::parts::Time,
};

const MOST_ROWS: usize = 18;
/// Up to this many columns have room for figures.
const FEW_COLUMNS: usize = 16;
const MOST_COLUMNS: usize = 192;
/// For the map and the names of its rows.
const PAGE_WIDTH: f64 = 1130.0;

/// The cases to show: one of each kind, and any other in which a further host that is not `ok` is slow.
fn cases<'a>(fleet: &Fleet, groups: &[Vec<Time<'a>>]) -> Vec<&'a Record> {
    let slow_hosts = |times: &[Time]| -> HashSet<usize> {
        let slow = times.iter().filter(|time| heat::level_of(time) > 0).map(|time| time.ranks[0]);
        let is_accused = |&rank: &usize| {
            fleet.hosts[fleet.host_of(rank)].status_of(&fleet.report.ranks[rank]) != HostStatus::Ok
        };
        slow.filter(is_accused).map(|rank| fleet.host_of(rank)).collect()
    };
    let mut candidates = groups.iter().map(|times| (times[0].record, slow_hosts(times))).collect_vec();
    candidates.retain(|(record, _)| record.benchmark() != BenchmarkName::Scale && !record.took_turns());
    candidates.sort_by_key(|(record, hosts)| {
        Reverse((hosts.len(), overview::is_customary(record), record.rate().map(|rate| rate as u64)))
    });
    let mut kinds = HashSet::new();
    let mut shown_hosts = HashSet::new();
    let mut cases = Vec::new();
    for (record, hosts) in candidates {
        if kinds.insert(overview::kind(record)) || !hosts.is_subset(&shown_hosts) {
            cases.push(record);
        }
        shown_hosts.extend(hosts);
    }
    let distinct = cases.into_iter().unique_by(|record| &record.name).take(MOST_ROWS);
    distinct.sorted_by_key(|record| (record.benchmark(), title(record))).collect()
}

/// A large map with nothing slow in it is blank, and so is behind a click.
pub fn block(fleet: &Fleet, groups: &[Vec<Time>]) -> Option<Block> {
    let cases = cases(fleet, groups);
    if cases.is_empty() || fleet.hosts.iter().filter(|host| !host.ranks.is_empty()).count() < 2 {
        return None;
    }
    let bands = Bands::of(&fleet.hosts, MOST_COLUMNS, |host| host.verdict.status);
    let mut rows = Vec::new();
    let mut cells = Vec::new();
    for (row, &record) in cases.iter().enumerate() {
        rows.push(Band { name: labelled(shorten(&title(record), 52), &[record]), status: HostStatus::Ok });
        let times = groups.iter().filter(|times| std::ptr::eq(times[0].record, record)).flatten();
        let slowest_first = times.sorted_by(|a, b| b.ratio().total_cmp(&a.ratio()));
        for time in slowest_first.unique_by(|time| bands.of_rank[&time.ranks[0]]) {
            let rank = time.ranks[0];
            let text = format!("{}×", ratio(time.ratio()));
            cells.push(Cell {
                row,
                column: bands.of_rank[&rank],
                level: heat::level_of(time),
                hover: format!(
                    "{}\n{text} as long as the healthy median",
                    name_ranks(&fleet.report.ranks, &[rank])
                ),
                text,
                host: Some(fleet.host_of(rank)),
            });
        }
    }
    let names_width =
        rows.iter().map(|band| text_width(&band.name)).fold(0.0, f64::max).min(PAGE_WIDTH / 2.0);
    let cell_width = ((PAGE_WIDTH - names_width) / bands.all.len() as f64).min(110.0);
    let is_blank = bands.all.len() > FEW_COLUMNS && cells.iter().all(|cell| cell.level == 0);
    let map = Map { rows: &rows, columns: &bands.all, cell_width, cell_height: 20.0, cells };
    let note = match bands.each {
        Span::Rank => "A cell is one rank.".to_owned(),
        Span::Host => "A cell is a host's slowest rank.".to_owned(),
        Span::Hosts(each) => format!("A cell is the slowest rank of {each} hosts."),
    };
    let drawing = html! { (heat::scale("the healthy median")) (map.svg()) };
    let figure = Block::Figures(vec![
        Figure::new("Each host against the fleet", drawing).note(note).width(Width::Whole),
    ]);
    let summary = format!("No host stands out from the fleet in {}", plural(cases.len(), "typical case"));
    Some(if is_blank { Block::folded(summary, [figure]) } else { figure })
}
