//! Known signatures of a network that is set up wrongly. None is one host's fault.

use itertools::Itertools;

use crate::{
    report::{BenchmarkName, Case, Finding, Label, Record, Report, Setup, Status, case::P2pCase},
    types::{Buffers, CopyTest, DeviceKind, Link, PairTest, Transport},
};

/// From this size, a rate is the link's rather than its latency's.
const BULK_BYTES: usize = 1 << 20;
/// A 200 Gb/s NIC, for jobs on one node. One NVLink of an A100 is as fast, and a pair has several.
const USUAL_NIC: f64 = 25e9;
/// From this size, a collective across nodes reaches its full rate.
const SATURATING_BYTES: usize = 64 << 20;
/// Libraries switch protocols below this size. A drop above it is more likely a cache's.
const LARGEST_SWITCH: usize = 4 << 20;

pub fn find(report: &Report) -> Vec<Finding> {
    let is_clean =
        |record: &&Record| record.status == Status::Passed && !record.took_turns() && !record.is_profiled();
    let clean = report.results.iter().filter(is_clean).collect_vec();
    let bulk = clean.iter().copied().filter(|record| record.swept_bytes() >= Some(BULK_BYTES)).collect_vec();
    let nic = fastest(&bulk, |record| {
        one_way(record, Link::InterNode).is_some_and(|case| case.buffers == Buffers::HostHost)
    });
    let nic = nic.map(|(_, rate)| rate);
    sockets(report, &bulk, nic)
        .into_iter()
        .chain(peers_at_nic_speed(report, &bulk, nic))
        .chain(cliffs(&clean))
        .collect()
}

/// The case, if it is a one-way bandwidth test over `link`.
fn one_way(record: &Record, link: Link) -> Option<&P2pCase> {
    record.case.of().filter(|case: &&P2pCase| case.test == PairTest::Bandwidth && case.link == link)
}

fn library(record: &Record) -> Option<Transport> {
    match record.case {
        Case::P2p(case) => Some(case.comm),
        Case::Collective(case) => Some(case.comm),
        _ => None,
    }
}

fn fastest<'a>(records: &[&'a Record], chosen: impl Fn(&Record) -> bool) -> Option<(&'a Record, f64)> {
    let rates =
        records.iter().filter(|record| chosen(record)).filter_map(|&record| Some((record, record.rate()?)));
    rates.max_by(|a, b| a.1.total_cmp(&b.1))
}

/// Over RDMA, NCCL across nodes is at least as fast as one NIC. Without GPUDirect RDMA it has about half of that,
/// and over sockets far less.
fn sockets(report: &Report, bulk: &[&Record], nic: Option<f64>) -> Option<Finding> {
    let per_node = report.widest_node();
    let (record, rate) = fastest(bulk, |record| {
        let spans = record.benchmark() == BenchmarkName::Collective && record.rank_count > per_node;
        library(record) == Some(Transport::Nccl) && (spans || one_way(record, Link::InterNode).is_some())
    })?;
    let asked = report.run.environment.get("NCCL_NET").is_some_and(|net| net.eq_ignore_ascii_case("socket"));
    let share = if record.swept_bytes() >= Some(SATURATING_BYTES) { 0.6 } else { 1.0 / 3.0 };
    let mpi_rate = nic.filter(|&nic| rate < share * nic);
    (asked || mpi_rate.is_some())
        .then(|| Finding::new(Setup::SlowNccl { case: record.name.clone(), rate, mpi_rate }))
}

/// Each library that moves data directly between two GPUs is judged by its fastest message size.
fn peers_at_nic_speed(report: &Report, bulk: &[&Record], nic: Option<f64>) -> Option<Finding> {
    let network_rate = nic.unwrap_or(USUAL_NIC);
    let direct = |record: &Record| {
        let pair = one_way(record, Link::IntraNode).is_some_and(|case| case.buffers == Buffers::DeviceDevice);
        let copy = matches!(record.case, Case::Copy(copy) if copy.test == CopyTest::DeviceToDevice);
        record.device == DeviceKind::Cuda && (pair || copy) && !record.labels.contains(&Label::Staged)
    };
    let best_of = |comm| fastest(bulk, |record| direct(record) && library(record) == comm);
    let (record, rate) = [Some(Transport::Mpi), Some(Transport::Nccl), None]
        .into_iter()
        .filter_map(best_of)
        .find(|(_, rate)| *rate < 1.2 * network_rate)?;
    let evidence =
        Setup::NoNvlink { case: record.name.clone(), rate, network_rate, is_measured: nic.is_some() };
    Some(Finding::on_ranks(&report.ranks, record.members.iter().copied().collect(), evidence))
}

/// Finds the first size in each sweep whose best sample has under half the rate of the previous size's worst.
fn cliffs(clean: &[&Record]) -> Vec<Finding> {
    let messages = clean.iter().copied().filter(|record| {
        matches!(record.benchmark(), BenchmarkName::P2p | BenchmarkName::Collective)
            && record.swept_bytes() <= Some(LARGEST_SWITCH)
    });
    let sweeps = Record::grouped(messages, |record| (record.rank_count, record.sweep()));
    let cliff = |(small, large): (&Record, &Record)| {
        let from_bytes = small.swept_bytes()?;
        let to_bytes = large.swept_bytes()?;
        let fall = (from_bytes as f64 / small.seconds?.p95) / (to_bytes as f64 / large.seconds?.min);
        (fall > 2.0)
            .then(|| Finding::new(Setup::Cliff { case: large.name.clone(), fall, from_bytes, to_bytes }))
    };
    let first_cliff = |sweep: Vec<&Record>| {
        sweep.into_iter().sorted_by_key(|record| record.swept_bytes()).tuple_windows().find_map(cliff)
    };
    sweeps.into_iter().filter_map(first_cliff).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{
        Case,
        FindingCode::{self, *},
        case::Scope,
        summarise,
    };

    fn pair(link: Link, comm: Transport, bytes: usize, rate: f64) -> Record {
        let (device, buffers) = match comm {
            Transport::Mpi => (DeviceKind::Cpu, Buffers::HostHost),
            _ => (DeviceKind::Cuda, Buffers::DeviceDevice),
        };
        let case =
            P2pCase { test: PairTest::Bandwidth, comm, buffers, link, pairs: None, bytes, window: Some(64) };
        let mut record = Record::planned(Case::P2p(case), Scope::on(device));
        record.status = Status::Passed;
        record.seconds = Some(summarise(&[bytes as f64 / rate]));
        record.metrics.bytes_per_second = Some(rate);
        record
    }

    fn codes(results: &[Record]) -> Vec<FindingCode> {
        find(&Report { results: results.to_vec(), ..Report::fixture() })
            .iter()
            .map(|finding| finding.code)
            .collect()
    }

    #[test]
    fn nccl_is_judged_by_the_nic_that_mpi_shows() {
        let with = |link, rate| {
            [pair(Link::InterNode, Transport::Mpi, 4 << 20, 24e9), pair(link, Transport::Nccl, 4 << 20, rate)]
        };
        assert_eq!(codes(&with(Link::InterNode, 21e9)), []);
        assert_eq!(codes(&with(Link::InterNode, 2.3e9)), [NcclSockets]);
        assert_eq!(codes(&with(Link::IntraNode, 90e9)), []);
        assert_eq!(codes(&with(Link::IntraNode, 23e9)), [PeersAtNicSpeed]);
        let mut shared = with(Link::IntraNode, 1e9);
        shared[1].labels.insert(Label::SharedGpu);
        assert_eq!(codes(&shared), []);
    }

    #[test]
    fn a_cliff_is_a_fall_to_under_half() {
        let sweep = |rates: [f64; 3]| {
            [0, 1, 2].map(|step| pair(Link::InterNode, Transport::Mpi, 8192 << step, rates[step] * 1e9))
        };
        assert_eq!(codes(&sweep([8.0, 6.0, 12.0])), []);
        assert_eq!(codes(&sweep([8.0, 3.0, 12.0])), [BandwidthCliff]);
    }
}
