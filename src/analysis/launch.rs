//! Findings about how the ranks were launched and placed. None of them fails a run.

use std::collections::HashMap;

use itertools::Itertools;

use crate::report::{Finding, FindingCode, Rank};

/// Whether a finding applies to a rank, among the ranks of its host.
type Test = fn(&Rank, &[&Rank]) -> bool;

fn outnumbered(rank: &Rank, neighbours: &[&Rank]) -> bool {
    rank.host_cores.is_some_and(|cores| neighbours.len() > cores)
}

fn gpus(ranks: &[&Rank]) -> usize {
    ranks.iter().filter_map(|rank| rank.device.uuid.as_ref()).unique().count()
}

const RULES: [(FindingCode, Test, &str); 6] = [
    (
        FindingCode::MoreRanksThanCores,
        outnumbered,
        "more ranks than cores, so they take turns: start fewer a node",
    ),
    (
        FindingCode::SharedCores,
        |rank, all| rank.shares_cores && !outnumbered(rank, all),
        "cores overlap: give each rank more with --cpus-per-task",
    ),
    (
        FindingCode::FarCores,
        |rank, _| rank.near_gpu == Some(false),
        "no core is beside the GPU: launch with --cpu-bind=none",
    ),
    (
        FindingCode::OneCore,
        |rank, all| rank.allowed_cores == Some(1) && rank.host_cores >= Some(2 * all.len()),
        "the launcher allows one core: use srun --cpus-per-task, or mpirun --bind-to none",
    ),
    (
        FindingCode::BindingRefused,
        |rank, _| !rank.binding_errors.is_empty(),
        "a binding was refused: allow the job the whole node, or pass --no-pin",
    ),
    (
        FindingCode::HiddenPeers,
        |rank, all| rank.visible_gpus.is_some_and(|visible| visible < gpus(all)),
        "other ranks' GPUs are hidden, which can cut off NVLink: use --gpus-per-node and --gpu-bind=none",
    ),
];

pub fn find(ranks: &[Rank]) -> Vec<Finding> {
    let hosts: HashMap<&String, Vec<&Rank>> = ranks.iter().into_group_map_by(|rank| &rank.host);
    let of_rule = |(code, applies, message): (FindingCode, Test, &str)| {
        let found =
            ranks.iter().filter(|rank| applies(rank, &hosts[&rank.host])).map(|rank| rank.rank).collect_vec();
        (!found.is_empty()).then(|| Finding::about(code, ranks, found, message))
    };
    RULES.into_iter().filter_map(of_rule).collect()
}

#[cfg(test)]
mod tests {
    use super::{FindingCode::*, *};
    use crate::report::Report;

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
        find(&ranks).into_iter().map(|finding| (finding.code, finding.ranks)).collect()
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
}
