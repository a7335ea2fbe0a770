//! Findings about how the ranks were launched and placed. None of them blames a host.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::report::{Finding, Rank, Report, Resolved, Setup};

/// Whether a finding applies to a rank, among the ranks of its host.
type Test = fn(&Rank, &[&Rank]) -> bool;

const RULES: [(Setup, Test); 7] = [
    (Setup::TooManyRanks, outnumbered),
    (Setup::CoresOverlap, |rank, all| rank.shares_cores && !outnumbered(rank, all)),
    (Setup::CoresFarFromGpu, |rank, _| rank.near_gpu == Some(false)),
    (Setup::SingleCore, |rank, all| rank.allowed_cores == Some(1) && rank.host_cores >= Some(2 * all.len())),
    (Setup::RefusedBinding, |rank, _| !rank.binding_errors.is_empty()),
    (Setup::PeersHidden, has_hidden_peers),
    (Setup::NicNotNearest, lacks_nearest_nic),
];

fn outnumbered(rank: &Rank, neighbours: &[&Rank]) -> bool {
    rank.host_cores.is_some_and(|cores| neighbours.len() > cores)
}

fn has_hidden_peers(rank: &Rank, neighbours: &[&Rank]) -> bool {
    let gpus = neighbours.iter().filter_map(|rank| rank.device.uuid.as_ref()).unique().count();
    rank.visible_gpus.is_some_and(|visible| visible < gpus)
}

fn lacks_nearest_nic(rank: &Rank, _: &[&Rank]) -> bool {
    let nics = rank.nic.as_ref().zip(rank.nearest_nic.as_ref());
    // Slingshot's NICs have one name in libfabric, and another as interfaces.
    nics.is_some_and(|(asked, nearest)| !asked.replace("cxi", "hsn").split(',').contains(&nearest.as_str()))
}

/// The ranks that fail a test. Each job of a merged report is tested by itself, since separate jobs on one host
/// cannot see each other's GPUs, and need not.
fn ranks_where(report: &Report, test: Test) -> BTreeSet<usize> {
    let jobs: Vec<Vec<&Rank>> = match &report.merged {
        Some(merged) => merged
            .runs
            .iter()
            .map(|run| run.ranks.iter().filter_map(|&rank| report.ranks.get(rank)).collect())
            .collect(),
        None => vec![report.ranks.iter().collect()],
    };
    let mut found = BTreeSet::new();
    for job in jobs {
        for neighbours in job.into_iter().into_group_map_by(|rank| &rank.host).values() {
            found.extend(neighbours.iter().filter(|rank| test(rank, neighbours)).map(|rank| rank.rank));
        }
    }
    found
}

pub fn ranks_with_hidden_peers(report: &Report) -> BTreeSet<usize> {
    ranks_where(report, has_hidden_peers)
}

pub fn find(report: &Report) -> Vec<Finding> {
    let of_rule = |(evidence, test)| {
        let found = ranks_where(report, test).into_iter().collect_vec();
        (!found.is_empty()).then(|| Finding::on_ranks(&report.ranks, found, evidence))
    };
    RULES.into_iter().filter_map(of_rule).chain(ignored_sm_limit(report)).collect()
}

/// Says so if a layer left SMs to an NCCL that cannot be held to them.
fn ignored_sm_limit(report: &Report) -> Option<Finding> {
    let libraries = Some(&report.run.libraries).filter(|libraries| libraries.nccl_ignores_sm_limit())?;
    let nccl = libraries.nccl.clone()?;
    let has_limit = |resolved: &Resolved| {
        resolved.comm_sms.is_some() || resolved.trials.iter().any(|trial| trial.comm_sms.is_some())
    };
    report
        .results
        .iter()
        .any(|record| has_limit(&record.resolved))
        .then(|| Finding::new(Setup::SmLimitIgnored { nccl }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::FindingCode::{self, *};

    /// The findings for two ranks of a real GPU host, after a change to the second.
    fn found(change: fn(&mut Rank)) -> Vec<(FindingCode, Vec<usize>)> {
        let report = Report::fixture();
        let mut ranks = [0, 1].map(|rank| Rank {
            rank,
            host_cores: Some(16),
            visible_gpus: Some(2),
            near_gpu: Some(true),
            ..report.ranks[0].clone()
        });
        ranks[1].device.uuid = Some("another".into());
        change(&mut ranks[1]);
        find(&Report { ranks: ranks.into(), ..report })
            .into_iter()
            .map(|finding| (finding.code, finding.ranks))
            .collect()
    }

    #[test]
    fn each_fault_gives_its_finding_on_its_rank() {
        assert_eq!(found(|_| {}), []);
        assert_eq!(
            found(|rank| (rank.host_cores, rank.shares_cores) = (Some(1), true)),
            [(MoreRanksThanCores, vec![1])]
        );
        assert_eq!(found(|rank| rank.shares_cores = true), [(SharedCores, vec![1])]);
        assert_eq!(found(|rank| rank.near_gpu = Some(false)), [(FarCores, vec![1])]);
        assert_eq!(found(|rank| rank.allowed_cores = Some(1)), [(OneCore, vec![1])]);
        assert_eq!(found(|rank| rank.binding_errors.push("NUMA 0".into())), [(BindingRefused, vec![1])]);
        assert_eq!(found(|rank| rank.visible_gpus = Some(1)), [(HiddenPeers, vec![1])]);
    }

    #[test]
    fn a_nic_other_than_the_nearest_is_mentioned() {
        let is_far = |asked: &str, nearest: &str| {
            let own = Report::fixture().ranks.swap_remove(0);
            let rank = Rank { nic: Some(asked.into()), nearest_nic: Some(nearest.into()), ..own };
            find(&Report { ranks: vec![rank], ..Report::fixture() })
                .iter()
                .any(|finding| finding.code == FarNic)
        };
        assert!(is_far("mlx5_10", "mlx5_1") && !is_far("mlx5_0,mlx5_1", "mlx5_1") && !is_far("cxi2", "hsn2"));
    }

    #[test]
    fn an_nccl_before_2_17_is_said_to_ignore_comm_sms() {
        let is_said = |version: &str, comm_sms: Option<usize>| {
            let mut report = Report::fixture();
            report.run.libraries.nccl = Some(version.to_owned());
            report.results.truncate(1);
            report.results[0].resolved.comm_sms = comm_sms;
            ignored_sm_limit(&report).is_some()
        };
        assert!(is_said("2.16.5", Some(16)));
        assert!(!is_said("2.17.1", Some(16)) && !is_said("2.14.3", None));
    }
}
