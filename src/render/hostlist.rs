//! The bad hosts, for Slurm's `--exclude`.

use itertools::Itertools;

use crate::report::Report;

/// Those with a faulty rank, and those that were left out.
pub fn render(report: &Report) -> String {
    let faulty = report.faulty_ranks();
    let ranks =
        faulty.iter().filter_map(|&rank| report.ranks.get(rank)).map(|rank| (&rank.slurm_node, &rank.host));
    let nodes = ranks.chain(report.run.excluded.iter().map(|node| (&node.slurm_node, &node.host)));
    nodes.map(|(in_slurm, host)| in_slurm.as_ref().unwrap_or(host)).sorted().dedup().join(",") + "\n"
}
