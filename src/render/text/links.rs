//! The summary's tables of point-to-point and collective results.

use itertools::Itertools;

use super::{Columns, other_labels, results, time};
use crate::{
    render::table::{Column, left, right, table},
    report::{Label, PairTime, Params, Record, Report, Status},
    terms::{
        BenchmarkName, Pairing, Transport, format_bytes,
        units::{byte_rate, digits, percent, seconds},
    },
};

/// The headings of a link matrix. A job with more ranks gets its slowest pairs instead.
const MATRIX_RANKS: [&str; 8] = ["0", "1", "2", "3", "4", "5", "6", "7"];
const SLOWEST_PAIRS: usize = 5;

pub fn sections(report: &Report, common: &[Label]) -> Vec<String> {
    let p2p = report.measured(BenchmarkName::P2p);
    let every_pair = p2p.iter().copied().filter(|r| r.params.pairs == Some(Pairing::All)).collect_vec();
    let matrices = Record::grouped(every_pair.iter().copied(), |r| Params { link: None, ..r.params.clone() });
    let mut sections = vec![results(&p2p, p2p_columns(), common)];
    sections.extend(matrices.iter().filter_map(|records| links(report, records)));
    sections.push(collectives(&report.measured(BenchmarkName::Collective), common));
    sections
}

/// As in `bw dd nccl`.
fn p2p_name(record: &Record) -> Option<String> {
    let Params { test, buffers, comm, .. } = record.params;
    let comm = comm.filter(|&comm| comm != Transport::Mpi).map(|comm| comm.to_string());
    Some(
        [Some(test?.to_string()), buffers.map(|buffers| buffers.to_string()), comm]
            .iter()
            .flatten()
            .join(" "),
    )
}

fn p2p_columns() -> Columns {
    let pairs = |r: &Record| match r.pairs[..] {
        [] => None,
        [PairTime { ranks: [first, second], .. }] => Some(format!("{first},{second}")),
        _ => Some(format!("{} pairs", r.pairs.len())),
    };
    vec![
        left("p2p", p2p_name),
        left("link", |r: &Record| r.params.link),
        left("ranks", pairs),
        right("message", |r: &Record| r.params.bytes.map(format_bytes)),
        time("time"),
        right("rate", |r: &Record| r.metrics.bytes_per_second.map(byte_rate)),
        right("all pairs", |r: &Record| r.metrics.total_bytes_per_second.map(byte_rate)),
        right("M msg/s", |r: &Record| r.metrics.total_messages_per_second.map(|rate| digits(rate / 1e6))),
    ]
}

/// Every pair of one test at one size, from its record for each kind of link.
fn links(report: &Report, records: &[&Record]) -> Option<String> {
    let first = records[0];
    let moved = first.metrics.bytes_per_second.zip(first.seconds).map(|(rate, time)| rate * time.median);
    let figure = |pair: &PairTime| {
        moved.map_or_else(|| seconds(pair.seconds), |moved| byte_rate(moved / pair.seconds))
    };
    let title = format!("{} at {}", p2p_name(first)?, format_bytes(first.params.bytes?));
    let pairs = records.iter().flat_map(|record| &record.pairs).collect_vec();
    if report.ranks.len() <= MATRIX_RANKS.len() {
        let between =
            |ranks: [usize; 2]| pairs.iter().find(|pair| pair.ranks == ranks).map(|pair| figure(pair));
        let mut columns = vec![right("rank", |&from: &usize| Some(from))];
        columns.extend(
            (0..).zip(MATRIX_RANKS).map(|(to, name)| right(name, move |&from: &usize| between([from, to]))),
        );
        let leaders = pairs.iter().map(|pair| &pair.ranks[0]).sorted().dedup().collect_vec();
        return Some(format!("{title}, from each row's rank to each column's\n{}", table(&leaders, columns)));
    }
    let sampled = records.iter().filter_map(|record| {
        let share = record.resolved.share_of_pairs.filter(|&share| share < 1.0)?;
        let share = if share < 0.01 { "under 1%".to_owned() } else { percent(share) };
        Some(format!("; {} is a sample of {share}", record.params.link?))
    });
    let hosts = |pair: &PairTime| {
        pair.ranks.iter().filter_map(|&rank| Some(&report.ranks.get(rank)?.host)).join(", ")
    };
    let columns = vec![
        left("ranks", |pair: &PairTime| Some(pair.ranks.iter().join(","))),
        left("hosts", |pair: &PairTime| Some(hosts(pair))),
        left("link", |pair: &PairTime| Some(pair.link)),
        right("", |pair: &PairTime| Some(figure(pair))),
    ];
    let slowest = pairs.iter().copied().sorted_by(|a, b| b.seconds.total_cmp(&a.seconds)).take(SLOWEST_PAIRS);
    let slowest = table(&slowest.collect_vec(), columns);
    Some(format!("{title}, the slowest of {} pairs{}\n{slowest}", pairs.len(), sampled.collect::<String>()))
}

/// The records of one collective at one size, one for each library.
type Rivals<'a> = Vec<&'a Record>;

fn collectives(records: &[&Record], common: &[Label]) -> String {
    let several_types = !records.iter().map(|r| r.params.dtype).all_equal();
    let mut columns = vec![
        left("collective", |row: &Rivals| row[0].params.op),
        left("type", |row: &Rivals| row[0].params.dtype.filter(|_| several_types)),
        right("ranks", |row: &Rivals| Some(row[0].rank_count)),
        right("size", |row: &Rivals| row[0].params.bytes.map(format_bytes)),
    ];
    for (library, heading) in [(Transport::Mpi, "mpi"), (Transport::Nccl, "nccl")] {
        columns.extend([
            of_library(library, heading, |r| r.seconds.map(|time| seconds(time.median))),
            of_library(library, "algorithm", |r| r.metrics.bytes_per_second.map(byte_rate)),
            of_library(library, "bus", |r| r.metrics.bus_bytes_per_second.map(byte_rate)),
            of_library(library, "", |r| (r.status == Status::Failed).then(|| "WRONG".to_owned())),
            of_library(library, "", |r| r.labels.contains(&Label::Staged).then(|| Label::Staged.to_string())),
        ]);
    }
    let labels = |row: &Rivals| {
        let shared = row.iter().flat_map(|r| &r.labels).filter(|&&label| label != Label::Staged);
        Some(other_labels(shared.sorted().dedup(), common))
    };
    columns.push(left("", labels));
    let rows = Record::grouped(records.iter().copied(), |r| Params { comm: None, ..r.params.clone() });
    table(&rows.iter().collect_vec(), columns)
}

fn of_library<'a, 'r>(
    library: Transport,
    heading: &'static str,
    cell: fn(&Record) -> Option<String>,
) -> Column<'a, Rivals<'r>> {
    right(heading, move |row: &Rivals| cell(row.iter().find(|r| r.params.comm == Some(library))?))
}
