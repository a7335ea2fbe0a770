//! The bad hosts, for Slurm's `--exclude`.

use itertools::Itertools;

use crate::report::{FindingCode::*, Report};

/// Those with a wrong, slow or throttled rank or link, and those that were left out. A poor launch is not the host's fault.
pub fn render(report: &Report) -> String {
    let faults = report
        .findings
        .iter()
        .filter(|finding| matches!(finding.code, WrongResult | SlowRank | SlowLink | Throttled));
    let hosts =
        faults.flat_map(|finding| &finding.ranks).filter_map(|&rank| Some(&report.ranks.get(rank)?.host));
    hosts.chain(report.run.excluded.iter().map(|node| &node.host)).sorted().dedup().join(",") + "\n"
}
