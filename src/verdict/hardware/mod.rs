//! What the hardware says about itself.
//!
//! `throttling` reads the sensors of each case. The others read each rank's state from before and after the run: `gpu`
//! that of the GPUs, and `nics` that of the node's ports. `errors` weighs the growth of any link's error counters. What
//! could not be read is never a finding.

mod errors;
mod gpu;
mod nics;
mod throttling;

use itertools::Itertools;

use crate::{
    report::{Finding, Hardware, HostEcc, Rank, Report},
    types::HostList,
};

/// From this many hosts, one of them can differ from a majority.
const FLEET: usize = 3;

pub fn find(report: &Report) -> Vec<Finding> {
    let ranks = &report.ranks;
    [of_hosts(ranks), throttling::find(ranks, &report.results), gpu::find(ranks), nics::find(report)].concat()
}

/// What one rank has read for its whole host.
fn of_hosts(ranks: &[Rank]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for rank in ranks {
        let Some(health) = &rank.health else { continue };
        for (gpus, &status) in health.unreachable_gpus.iter().sorted().dedup_with_count() {
            findings.push(Finding::on_hosts(
                HostList::from_iter([rank.node()]),
                Hardware::Unreachable { status, gpus },
            ));
        }
        if let Some(HostEcc { corrected, uncorrected }) = health.host_ecc
            && (corrected > 0 || uncorrected > 0)
        {
            findings.push(Finding::on_ranks(
                ranks,
                vec![rank.rank],
                Hardware::HostEcc { corrected, uncorrected },
            ));
        }
    }
    findings
}
