//! The links as a matrix of hosts. Hosts are in the order of their switches, so a slow switch is a block.

use std::{cmp::Reverse, collections::BTreeMap};

use itertools::Itertools;
use maud::html;

use super::{
    fleet::{Fleet, Host, Usual},
    heat::{self, Bands, Cell, Map, Span},
    parts::{Figure, MOST_FIGURES, Section, figures, usable},
};
use crate::{
    render::labelled,
    report::{FindingCode, HostStatus, Record, case::P2pCase, name_ranks},
    types::{
        Link, format_bytes,
        units::{byte_rate, ratio, seconds},
    },
    verdict::speed::{Subject, cohorts},
};

const MOST_BANDS: usize = 64;
/// A close-up has the hosts of the slowest links, and this many neighbours on each side.
const CLOSE_UP_HOSTS: usize = 32;
const NEIGHBOURS: usize = 3;
/// Up to this many bands have cells that are large enough for a figure. More share a square.
const MOST_WITH_FIGURES: usize = 8;
const FIGURE_WIDTH: f64 = 72.0;
const FIGURE_HEIGHT: f64 = 32.0;
/// The side of that square where there are two matrices in a row, and where there are three.
const LARGE_SIDE: f64 = 440.0;
const SMALL_SIDE: f64 = 272.0;

/// One measured link.
#[derive(Clone, Copy)]
struct Timed<'a> {
    record: &'a Record,
    ends: [usize; 2],
    seconds: f64,
    usual: Usual,
}

impl Timed<'_> {
    fn slowdown(&self) -> f64 {
        self.seconds / self.usual.seconds
    }

    fn level(&self) -> usize {
        heat::level(self.usual.clear_slowdown(self.seconds))
    }
}

/// A link's bandwidth, or else its latency.
fn figure_of(record: &Record, time: f64) -> String {
    record.rate_at(time).map_or_else(|| seconds(time), byte_rate)
}

/// One test on every kind of link: a bandwidth at its largest size, or a latency at its smallest.
struct Test<'a> {
    caption: String,
    medians: String,
    /// The slowest first.
    links: Vec<Timed<'a>>,
}

/// A host's name stands out only if its links are to blame.
fn link_status(host: &Host) -> HostStatus {
    let codes = [FindingCode::SlowLink, FindingCode::SlowGroup];
    let is_blamed = host.verdict.is_some_and(|verdict| codes.iter().any(|code| verdict.codes.contains(code)));
    if is_blamed { host.status() } else { HostStatus::Ok }
}

/// A matrix for each test, the one with the slowest link first. A large fleet's slow links get a close-up.
pub fn section(fleet: &Fleet) -> Section {
    let paired = usable(fleet.report).filter(|record| !record.pairs.is_empty());
    let tests = Record::grouped(paired, |record| {
        let case =
            record.case.of().map(|case| P2pCase { link: Link::IntraNode, pairs: None, bytes: 0, ..*case });
        (record.device, case)
    });
    let tests = tests.into_iter().filter_map(|records| Test::of(fleet, records));
    let tests = tests.sorted_by_key(|test| Reverse(test.links[0].level())).take(MOST_FIGURES).collect_vec();
    let bands = Bands::of(&fleet.hosts, MOST_BANDS, link_status);
    let count = tests.len() + usize::from(matches!(bands.each, Span::Hosts(_)));
    let fits_three = count > 2 && !(5..=MOST_WITH_FIGURES).contains(&bands.all.len());
    let side = if fits_three { SMALL_SIDE } else { LARGE_SIDE };
    let close_up = tests
        .first()
        .filter(|_| matches!(bands.each, Span::Hosts(_)))
        .and_then(|test| test.close_up(fleet, side));
    let matrices = close_up
        .into_iter()
        .chain(tests.iter().filter_map(|test| test.matrix(fleet, &bands, side)))
        .collect_vec();
    let cell = match bands.each {
        Span::Rank => "A cell is the link between two ranks.".to_owned(),
        Span::Host => {
            "A cell is the slowest link between two hosts or, on the diagonal, inside one.".to_owned()
        }
        Span::Hosts(each) => {
            format!("A row or column is {each} hosts, and a cell is the slowest link between them.")
        }
    };
    let body = html! {
        @if !matrices.is_empty() {
            p.note { (cell) " A white cell was not measured." }
            @if tests.iter().all(|test| test.links[0].record.took_turns()) {
                p.note { "The ranks took turns on a core or a GPU, so no link is marked as slow." }
            } @else {
                (heat::scale("comparable links"))
            }
            div.thirds[fits_three] { (figures(&matrices)) }
        }
    };
    Section::new("Links", body)
}

impl<'a> Test<'a> {
    fn of(fleet: &Fleet, mut records: Vec<&'a Record>) -> Option<Self> {
        let case: &P2pCase = records[0].case.of()?;
        let sizes = records.iter().filter_map(|record| record.swept_bytes());
        let bytes = if records[0].rate().is_some() { sizes.max() } else { sizes.min() }?;
        records.retain(|record| record.swept_bytes() == Some(bytes));
        let mut links = Vec::new();
        for &record in &records {
            for cohort in cohorts(&fleet.report.ranks, record, |_| true) {
                let usual = Usual::of(record, &cohort, &fleet.accused);
                links.extend(cohort.iter().filter_map(|link| {
                    let Subject::Pair(ends) = link.subject else { return None };
                    Some(Timed { record, ends, seconds: link.times.median, usual })
                }));
            }
        }
        links.sort_by(|a, b| b.level().cmp(&a.level()).then(b.slowdown().total_cmp(&a.slowdown())));
        let median = |record: &&Record| {
            Some((record.case.of::<P2pCase>()?.link, figure_of(record, record.seconds?.median)))
        };
        let medians = records.iter().filter_map(median).unique_by(|&(link, _)| link);
        (!links.is_empty()).then(|| Self {
            caption: labelled(
                format!("{} {} at {}", records[0].device, case.title(), format_bytes(bytes)),
                &records,
            ),
            medians: medians.map(|(link, figure)| format!("{link} {figure}")).join(", "),
            links,
        })
    }

    /// The hosts of the slowest links, one by one.
    fn close_up(&self, fleet: &Fleet, side: f64) -> Option<Figure> {
        let slow = self.links.iter().take_while(|link| link.level() > 0);
        let counts = slow.flat_map(|link| link.ends).counts_by(|end| fleet.host_of_rank[end]);
        let worst_first =
            counts.into_iter().sorted_by_key(|&(host, count)| (Reverse(count), host)).map(|(host, _)| host);
        let worst_first = worst_first.collect_vec();
        let around =
            |&host: &usize| host.saturating_sub(NEIGHBOURS)..fleet.hosts.len().min(host + NEIGHBOURS + 1);
        let shown = worst_first
            .iter()
            .copied()
            .chain(worst_first.iter().flat_map(around))
            .unique()
            .take(CLOSE_UP_HOSTS);
        let bands = Bands::of(shown.sorted().map(|host| &fleet.hosts[host]), MOST_BANDS, link_status);
        Some(self.matrix(fleet, &bands, side)?.note("Close-up: the hosts with the most slow links"))
    }

    /// Nothing if there is only one cell, which has nothing to be compared with.
    fn matrix(&self, fleet: &Fleet, bands: &Bands, side: f64) -> Option<Figure> {
        let mut slowest: BTreeMap<[usize; 2], &Timed> = BTreeMap::new();
        for link in &self.links {
            if let [Some(&from), Some(&to)] = link.ends.map(|end| bands.of_rank.get(&end)) {
                slowest.entry([from.min(to), from.max(to)]).or_insert(link);
            }
        }
        if slowest.len() < 2 {
            return None;
        }
        let cell = |[row, column]: [usize; 2], link: &Timed| {
            let text = figure_of(link.record, link.seconds);
            let usual = figure_of(link.record, link.usual.seconds);
            let ends = name_ranks(&fleet.report.ranks, &link.ends);
            let hosts = link.ends.map(|end| fleet.host_of_rank[end]);
            Cell {
                row,
                column,
                level: link.level(),
                hover: format!("{ends}\n{text}, {}× as long as at the usual {usual}", ratio(link.slowdown())),
                text,
                host: std::cmp::max_by_key(hosts[1], hosts[0], |&host| link_status(&fleet.hosts[host])),
            }
        };
        // A pair is measured from one end only, so the matrix is mirrored.
        let mirrored = slowest.into_iter().flat_map(|([from, to], link)| {
            [[from, to], [to, from]].into_iter().dedup().map(move |place| cell(place, link))
        });
        let has_figures = bands.all.len() <= MOST_WITH_FIGURES;
        let side = side / bands.all.len() as f64;
        let map = Map {
            rows: &bands.all,
            columns: &bands.all,
            cell_width: if has_figures { FIGURE_WIDTH } else { side },
            cell_height: if has_figures { FIGURE_HEIGHT } else { side },
            cells: mirrored.collect(),
        };
        Some(Figure::new(&self.caption, map.svg()).note(format!("median {}", self.medians)))
    }
}
