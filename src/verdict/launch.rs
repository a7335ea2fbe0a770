//! Findings about how the ranks were launched and placed. None of them blames a host.

use std::collections::HashMap;

use itertools::Itertools;

use crate::report::{Finding, FindingCode, Rank, Report, Resolved, Severity};

/// Whether a finding applies to a rank, among the ranks of its host.
type Test = fn(&Rank, &[&Rank]) -> bool;

fn outnumbered(rank: &Rank, neighbours: &[&Rank]) -> bool {
    rank.host_cores.is_some_and(|cores| neighbours.len() > cores)
}

fn gpus(ranks: &[&Rank]) -> usize {
    ranks.iter().filter_map(|rank| rank.device.uuid.as_ref()).unique().count()
}

struct Rule {
    code: FindingCode,
    severity: Severity,
    applies: Test,
    message: &'static str,
}

const fn warning(code: FindingCode, applies: Test, message: &'static str) -> Rule {
    Rule { code, severity: Severity::Warning, applies, message }
}

fn lacks_nearest_nic(rank: &Rank, _: &[&Rank]) -> bool {
    let nics = rank.nic.as_ref().zip(rank.nearest_nic.as_ref());
    // Slingshot's NICs have one name in libfabric, and another as interfaces.
    nics.is_some_and(|(asked, nearest)| !asked.replace("cxi", "hsn").split(',').contains(&nearest.as_str()))
}

const RULES: [Rule; 7] = [
    warning(
        FindingCode::MoreRanksThanCores,
        outnumbered,
        "more ranks than cores, so they take turns: start fewer per node",
    ),
    warning(
        FindingCode::SharedCores,
        |rank, all| rank.shares_cores && !outnumbered(rank, all),
        "cores overlap: give each rank more with --cpus-per-task",
    ),
    warning(
        FindingCode::FarCores,
        |rank, _| rank.near_gpu == Some(false),
        "no core is beside the GPU: launch with --cpu-bind=none",
    ),
    warning(
        FindingCode::OneCore,
        |rank, all| rank.allowed_cores == Some(1) && rank.host_cores >= Some(2 * all.len()),
        "the launcher allows one core: use srun --cpus-per-task, or mpirun --bind-to none",
    ),
    warning(
        FindingCode::BindingRefused,
        |rank, _| !rank.binding_errors.is_empty(),
        "a binding was refused: allow the job the whole node, or pass --no-pin",
    ),
    warning(
        FindingCode::HiddenPeers,
        |rank, all| rank.visible_gpus.is_some_and(|visible| visible < gpus(all)),
        "other ranks' GPUs are hidden, which can cut off NVLink: use --gpus-per-node and --gpu-bind=none",
    ),
    Rule {
        code: FindingCode::FarNic,
        severity: Severity::Info,
        applies: lacks_nearest_nic,
        message: "MPI was not given the nearest NIC: unset UCX_NET_DEVICES, and launch with --cpu-bind=none",
    },
];

pub fn find(ranks: &[Rank]) -> Vec<Finding> {
    let hosts: HashMap<&String, Vec<&Rank>> = ranks.iter().into_group_map_by(|rank| &rank.host);
    let of_rule = |Rule { code, severity, applies, message }| {
        let found =
            ranks.iter().filter(|rank| applies(rank, &hosts[&rank.host])).map(|rank| rank.rank).collect_vec();
        (!found.is_empty()).then(|| Finding { severity, ..Finding::about(code, ranks, found, message) })
    };
    RULES.into_iter().filter_map(of_rule).collect()
}

/// Says so if a layer left SMs to an NCCL that cannot be held to them.
pub fn ignored_sm_limit(report: &Report) -> Option<Finding> {
    let libraries = Some(&report.run.libraries).filter(|libraries| libraries.nccl_ignores_sm_limit())?;
    let version = libraries.nccl.as_ref()?;
    let has_limit = |resolved: &Resolved| {
        resolved.comm_sms.is_some() || resolved.trials.iter().any(|trial| trial.comm_sms.is_some())
    };
    report.results.iter().any(|record| has_limit(&record.resolved)).then(|| Finding {
        code: FindingCode::CommSmsIgnored,
        severity: Severity::Info,
        ranks: Vec::new(),
        message: format!(
            "--comm-sms does not limit NCCL {version}, which takes the SMs it wants: load 2.17 or later"
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::{FindingCode::*, *};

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

    #[test]
    fn a_nic_other_than_the_nearest_is_mentioned() {
        let is_far = |asked: &str, nearest: &str| {
            let own = Report::fixture().ranks.swap_remove(0);
            let rank = Rank { nic: Some(asked.into()), nearest_nic: Some(nearest.into()), ..own };
            find(&[rank]).iter().any(|finding| finding.code == FarNic)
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
