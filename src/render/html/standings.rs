//! Each host against the fleet: a map with a row for each of a few cases.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
};

use itertools::Itertools;
use maud::{Markup, html};

use super::{
    fleet::{Comparison, Fleet, RankTime},
    heat::{self, Band, Bands, Cell, Map, Span},
    parts::Figure,
};
use crate::{
    render::{
        chart::{shorten, text_width},
        labelled,
        text::{overview, plural},
    },
    report::{BenchmarkName, HostStatus, name_ranks},
    types::units::ratio,
};

const MOST_ROWS: usize = 18;
/// Up to this many columns have room for figures.
const FEW_COLUMNS: usize = 16;
const MOST_COLUMNS: usize = 192;
/// For the map and the names of its rows.
const PAGE_WIDTH: f64 = 1130.0;

/// The cases to show: one of each kind, and any other that shows a further accused host to be slow.
fn rows<'a>(fleet: &'a Fleet) -> Vec<&'a Comparison<'a>> {
    let slow_hosts = |comparison: &Comparison| {
        let slow = comparison
            .times
            .iter()
            .filter(|time| heat::level(comparison.usual.clear_slowdown(time.seconds)) > 0);
        let accused = slow.filter(|time| fleet.accused.contains(&time.rank));
        accused.map(|time| fleet.host_of_rank[time.rank]).collect::<HashSet<usize>>()
    };
    let compared = fleet.comparisons.iter().filter(|comparison| {
        comparison.record.benchmark() != BenchmarkName::Scale && !comparison.record.took_turns()
    });
    let best_first = compared.map(|comparison| (comparison, slow_hosts(comparison))).sorted_by_key(
        |(comparison, hosts)| {
            let record = comparison.record;
            Reverse((
                hosts.len(),
                record.case.definition().headline().customary,
                record.rate().map(|rate| rate as u64),
            ))
        },
    );
    let mut kinds = HashSet::new();
    let mut shown_hosts = HashSet::new();
    let telling = best_first.filter(|(comparison, hosts)| {
        let adds_host = !hosts.is_subset(&shown_hosts);
        shown_hosts.extend(hosts.iter().copied());
        kinds.insert(overview::kind(comparison.record)) || adds_host
    });
    let rows = telling.map(|(comparison, _)| comparison).unique_by(|row| &row.record.name).take(MOST_ROWS);
    rows.sorted_by_key(|row| (row.record.benchmark(), row.title())).collect()
}

/// A large map with nothing slow in it is blank, and so is behind a click.
pub fn map(fleet: &Fleet) -> Option<Markup> {
    let rows = rows(fleet);
    if rows.is_empty() || fleet.hosts.iter().filter(|host| !host.ranks.is_empty()).count() < 2 {
        return None;
    }
    let bands = Bands::of(&fleet.hosts, MOST_COLUMNS, |host| host.status());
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
    let is_blank = bands.all.len() > FEW_COLUMNS && map.cells.iter().all(|cell| cell.level == 0);
    let body = html! { (heat::scale("the healthy median")) (map.svg()) };
    let figure = Figure::new("Each host against the fleet", body).note(note).wide();
    let summary = format!("No host stands out from the fleet in {}", plural(rows.len(), "typical case"));
    Some(html! { @if is_blank { details { summary { (summary) } (figure) } } @else { (figure) } })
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
