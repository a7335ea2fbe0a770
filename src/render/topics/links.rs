//! The links between ranks: tables in text, and on a page a matrix of hosts, in which a slow switch is a block.

use std::{
    cmp::{Reverse, max_by_key},
    collections::HashSet,
};

use itertools::Itertools;

use super::{
    fleet::{Bands, Fleet, Span},
    usable,
};
use crate::{
    render::{
        block::{Block, Table, Topic},
        chart::{
            Figure, MOST_FIGURES, Width,
            heat::{self, Cell, Map},
        },
        words::labelled,
    },
    report::{PairTime, Record, Report, case::P2pCase, name_ranks},
    types::{
        Link, Pairing, format_bytes,
        units::{byte_rate, percent, ratio, seconds},
    },
    verdict::parts::{Time, link_times},
};

/// A matrix of up to this many rows has figures in its cells. Beyond that, text lists the slowest pairs instead.
const MOST_WITH_FIGURES: usize = 8;
const SLOWEST_PAIRS: usize = 5;
const MOST_BANDS: usize = 64;
/// A close-up has the hosts of the slowest links, and this many neighbours on each side.
const CLOSE_UP_HOSTS: usize = 32;
const NEIGHBOURS: usize = 3;

/// A link's bandwidth, or else its latency.
fn speed(record: &Record, time: f64) -> String {
    record.rate_at(time).map_or_else(|| seconds(time), byte_rate)
}

/// A table for each test and size that ran with `--pairs all`.
pub fn tables(report: &Report) -> Vec<Block> {
    let every_pair = report.measured_cases::<P2pCase>().filter(|(_, case)| case.pairs == Some(Pairing::All));
    let on_any_link =
        |record: &Record| record.case.of().map(|case| P2pCase { link: Link::IntraNode, ..*case });
    let tests = Record::grouped(every_pair.map(|(record, _)| record), on_any_link);
    tests.iter().filter_map(|records| table(report, records)).flatten().collect()
}

/// Every pair of one test at one size, from its record for each kind of link.
fn table(report: &Report, records: &[&Record]) -> Option<[Block; 2]> {
    let figure = |pair: &PairTime| speed(records[0], pair.seconds);
    let case: &P2pCase = records[0].case.of()?;
    let title = format!("{} at {}", case.title(), format_bytes(case.bytes));
    let pairs = records.iter().flat_map(|record| &record.pairs).collect_vec();
    if report.ranks.len() <= MOST_WITH_FIGURES {
        let mut table =
            Table::of(pairs.iter().map(|pair| pair.ranks[0]).sorted().dedup()).right("rank", Some);
        for to in 0..report.ranks.len() {
            table = table.right(to, |from| {
                pairs.iter().find(|pair| pair.ranks == [from, to]).map(|pair| figure(pair))
            });
        }
        let title = format!("{title}, from each row's rank to each column's");
        return Some([Block::Heading(title), table.block()]);
    }
    let sampled = records.iter().filter_map(|record| {
        let share = record.resolved.share_of_pairs.filter(|&share| share < 1.0)?;
        let share = if share < 0.01 { "under 1%".to_owned() } else { percent(share) };
        Some(format!("; {} is a sample of {share}", record.case.of::<P2pCase>()?.link))
    });
    let title = format!("{title}, the slowest of {} pairs{}", pairs.len(), sampled.collect::<String>());
    let slowest_first = pairs.into_iter().sorted_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let table = Table::of(slowest_first.take(SLOWEST_PAIRS))
        .left("ranks", |pair| Some(pair.ranks.iter().join(",")))
        .left("hosts", |pair| Some(pair.ranks.map(|rank| report.ranks[rank].node()).join(", ")))
        .left("link", |pair| Some(pair.link))
        .right("", |pair| Some(figure(pair)));
    Some([Block::Heading(title), table.block()])
}

/// A matrix for each test, the one with the slowest link first. A large fleet's slow links get a close-up.
pub fn topic(fleet: &Fleet) -> Topic {
    let paired = usable(fleet.report).filter(|record| !record.pairs.is_empty());
    let tests = Record::grouped(paired, |record| {
        let case =
            record.case.of().map(|case| P2pCase { link: Link::IntraNode, pairs: None, bytes: 0, ..*case });
        (record.device, case)
    });
    let links = link_times(fleet.report);
    let tests = tests.into_iter().filter_map(|records| Test::of(&links, records));
    let tests =
        tests.sorted_by_key(|test| Reverse(heat::level_of(&test.links[0]))).take(MOST_FIGURES).collect_vec();
    let bands = Bands::of(&fleet.hosts, MOST_BANDS, |host| host.link_status);
    let close_up = tests.first().filter(|_| matches!(bands.each, Span::Hosts(_)));
    let fits_three =
        tests.len() + close_up.iter().len() > 2 && !(5..=MOST_WITH_FIGURES).contains(&bands.all.len());
    let width = if fits_three { Width::Third } else { Width::Half };
    let mut matrices = Vec::from_iter(close_up.and_then(|test| test.close_up(fleet, width)));
    matrices.extend(tests.iter().filter_map(|test| test.matrix(fleet, &bands, width)));
    if matrices.is_empty() {
        return Topic::new("Links", []);
    }
    let cell = match bands.each {
        Span::Rank => "A cell is the link between two ranks.",
        Span::Host => "A cell is the slowest link between two hosts or, on the diagonal, inside one.",
        Span::Hosts(each) => {
            &format!("A row or column is {each} hosts, and a cell is the slowest link between them.")
        }
    };
    let scale = if tests.iter().all(|test| test.links[0].record.took_turns()) {
        Block::Note("The ranks took turns on a core or a GPU, so no link is marked as slow.".to_owned())
    } else {
        Block::Drawing(heat::scale("comparable links"))
    };
    let note = Block::Note(format!("{cell} A white cell was not measured."));
    Topic::new("Links", [note, scale, Block::Figures(matrices)])
}

/// One test on every kind of link: a bandwidth at its largest size, or a latency at its smallest.
struct Test<'a> {
    caption: String,
    medians: String,
    /// The slowest first.
    links: Vec<Time<'a>>,
}

impl<'a> Test<'a> {
    fn of(all: &[Time<'a>], mut records: Vec<&'a Record>) -> Option<Self> {
        let case: &P2pCase = records[0].case.of()?;
        let sizes = records.iter().filter_map(|record| record.swept_bytes());
        let bytes = if records[0].rate().is_some() { sizes.max() } else { sizes.min() }?;
        records.retain(|record| record.swept_bytes() == Some(bytes));
        let is_shown = |link: &&Time| records.iter().any(|record| record.name == link.record.name);
        let mut links = all.iter().filter(is_shown).cloned().collect_vec();
        links.sort_by(|a, b| heat::level_of(b).cmp(&heat::level_of(a)).then(b.ratio().total_cmp(&a.ratio())));
        let median = |record: &&Record| {
            Some((record.case.of::<P2pCase>()?.link, speed(record, record.seconds?.median)))
        };
        let medians = records.iter().filter_map(median).unique_by(|&(link, _)| link);
        let medians = medians.map(|(link, figure)| format!("{link} {figure}")).join(", ");
        let name = format!("{} {} at {}", records[0].device, case.title(), format_bytes(bytes));
        (!links.is_empty()).then(|| Self { caption: labelled(name, &records), medians, links })
    }

    /// The hosts of the slowest links, one by one.
    fn close_up(&self, fleet: &Fleet, width: Width) -> Option<Figure> {
        let slow = self.links.iter().take_while(|link| heat::level_of(link) > 0);
        let counts = slow.flat_map(|link| &link.ranks).counts_by(|&end| fleet.host_of(end));
        let worst_first = counts.keys().copied().sorted_by_key(|host| (Reverse(counts[host]), *host));
        let around =
            |host: usize| host.saturating_sub(NEIGHBOURS)..fleet.hosts.len().min(host + NEIGHBOURS + 1);
        let shown = worst_first.clone().chain(worst_first.flat_map(around)).unique().take(CLOSE_UP_HOSTS);
        let bands =
            Bands::of(shown.sorted().map(|host| &fleet.hosts[host]), MOST_BANDS, |host| host.link_status);
        Some(self.matrix(fleet, &bands, width)?.note("Close-up: the hosts with the most slow links"))
    }

    /// Nothing if there is only one link to show, which has nothing to be compared with.
    fn matrix(&self, fleet: &Fleet, bands: &Bands, width: Width) -> Option<Figure> {
        let mut filled = HashSet::new();
        let mut cells = Vec::new();
        for link in &self.links {
            let &[from, to] = &link.ranks[..] else { continue };
            let (Some(&first), Some(&second)) = (bands.of_rank.get(&from), bands.of_rank.get(&to)) else {
                continue;
            };
            if !filled.insert([first.min(second), first.max(second)]) {
                continue;
            }
            let text = speed(link.record, link.seconds);
            let hover = format!(
                "{}\n{text}, {}× as long as at the usual {}",
                name_ranks(&fleet.report.ranks, &[from, to]),
                ratio(link.ratio()),
                speed(link.record, link.usual)
            );
            let host =
                max_by_key(fleet.host_of(to), fleet.host_of(from), |&host| fleet.hosts[host].link_status);
            let cell = Cell {
                row: first,
                column: second,
                level: heat::level_of(link),
                hover,
                text,
                host: Some(host),
            };
            // A pair is measured from one end only, so the matrix is mirrored.
            if first != second {
                cells.push(Cell { row: second, column: first, ..cell.clone() });
            }
            cells.push(cell);
        }
        let side = if width == Width::Third { 272.0 } else { 440.0 } / bands.all.len() as f64;
        let (cell_width, cell_height) =
            if bands.all.len() <= MOST_WITH_FIGURES { (72.0, 32.0) } else { (side, side) };
        let map = Map { rows: &bands.all, columns: &bands.all, cell_width, cell_height, cells };
        let figure = Figure::new(&self.caption, map.svg()).note(format!("median {}", self.medians));
        (filled.len() > 1).then(|| figure.width(width))
    }
}
