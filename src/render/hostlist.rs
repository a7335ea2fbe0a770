//! The bad hosts, for Slurm's `--exclude`.

use itertools::Itertools;

use crate::report::Report;

/// Those with a faulty rank, and those that were left out.
pub fn render(report: &Report) -> String {
    let faulty = report.faulty_ranks();
    let hosts = faulty.iter().filter_map(|&rank| Some(&report.ranks.get(rank)?.host));
    hosts.chain(report.run.excluded.iter().map(|node| &node.host)).sorted().dedup().join(",") + "\n"
}
