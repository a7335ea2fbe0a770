//! A report's rates without the ranks that a job would not run on: those of another GPU model, and accused ones.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::{
    report::{
        BenchmarkName, Finding, HostStatus, Part, Rank, Record, Report, Setup, case::Judged, name_ranks,
    },
    statistics::lower_median,
};

/// Leaves `report` with the ranks of the GPU `model` and the times of the healthy ones, fit only to predict from. The
/// note names the accused ranks.
pub fn keep(report: &mut Report, model: Option<&str>) -> Option<Finding> {
    let is_other = |rank: &Rank| model.is_some_and(|model| rank.device.name != model);
    let others: BTreeSet<usize> = report.ranks.iter().positions(is_other).collect();
    let accused_of = |is_meant: fn(Part) -> bool| -> BTreeSet<usize> {
        let accusations = report.warnings().filter(|finding| {
            matches!(finding.status, HostStatus::Suspect | HostStatus::Faulty) && is_meant(finding.part)
        });
        accusations
            .flat_map(|finding| &finding.ranks)
            .copied()
            .filter(|rank| !others.contains(rank))
            .collect()
    };
    // A slow GPU does not slow a collective alone, and a slow link does not slow a GEMM.
    let of_links = accused_of(|part| matches!(part, Part::PeerLink | Part::Nic | Part::Group));
    let of_devices = accused_of(|part| matches!(part, Part::Gpu | Part::Cpu | Part::Host));
    let all = &of_links | &of_devices;

    // Where every rank is accused, there are no better rates to take.
    let candidates = report.ranks.len() - others.len();
    let left_out = |accused: &BTreeSet<usize>| {
        if accused.len() < candidates { accused | &others } else { others.clone() }
    };
    let [from_links, from_devices] = [&of_links, &of_devices].map(left_out);
    let from_layers = &from_links | &from_devices;
    let note = (!all.is_empty()).then(|| {
        let names = name_ranks(&report.ranks, &all.iter().copied().collect_vec());
        let fate = if all.is_subset(&from_layers) {
            "left out of the rates"
        } else {
            "but has no others to take rates from"
        };
        let assumption = format!("the report accuses {names}, {fate}");
        Finding::new(Setup::Assumed {
            assumption,
            remedy: "`tpbench report` says why".to_owned(),
            widths: None,
        })
    });

    let results = std::mem::take(&mut report.results).into_iter().filter_map(|record| {
        let left_out = match record.benchmark() {
            BenchmarkName::Collective | BenchmarkName::P2p => &from_links,
            BenchmarkName::Tp | BenchmarkName::Scale | BenchmarkName::Copy => &from_layers,
            _ => &from_devices,
        };
        at_healthy_median(record, &report.ranks, left_out)
    });
    report.results = results.collect();
    report.ranks.retain(|rank| !is_other(rank));
    for (index, rank) in report.ranks.iter_mut().enumerate() {
        rank.rank = index;
    }
    note
}

/// The result at the median of the groups that have none of `left_out`, if there is such a group.
fn at_healthy_median(mut record: Record, ranks: &[Rank], left_out: &BTreeSet<usize>) -> Option<Record> {
    let is_clean = |group: &[usize]| group.iter().all(|rank| !left_out.contains(rank));
    if record.members.iter().all(|rank| !left_out.contains(rank)) {
        return Some(record);
    }
    let kept: Vec<f64> = if record.pairs.is_empty() {
        let groups = match record.judged() {
            Judged::Group => record.groups(ranks),
            _ => record.members.iter().map(|&rank| vec![rank]).collect(),
        };
        let clean: BTreeSet<usize> = groups.into_iter().filter(|group| is_clean(group)).flatten().collect();
        record
            .member_times()
            .filter(|(rank, _)| clean.contains(rank))
            .map(|(_, times)| times.median)
            .collect()
    } else {
        record.pairs.iter().filter(|pair| is_clean(&pair.ranks)).map(|pair| pair.seconds).collect()
    };
    let seconds = record.seconds.as_mut().filter(|_| !kept.is_empty())?;
    let ratio = lower_median(kept.iter().copied()) / seconds.median;
    seconds.median *= ratio;
    let metrics = &mut record.metrics;
    for rate in [&mut metrics.flops_per_second, &mut metrics.bytes_per_second].into_iter().flatten() {
        *rate /= ratio;
    }
    let times =
        [&mut metrics.forward_seconds, &mut metrics.backward_seconds, &mut metrics.compute_only_seconds];
    for time in times.into_iter().flatten() {
        *time *= ratio;
    }
    record.per_rank.seconds = kept;
    Some(record)
}
