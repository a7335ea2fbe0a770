//! What the hardware says about itself.
//!
//! `throttling` reads the sensors of each case. The others read each rank's state from before and after the run: `gpu`
//! that of the GPUs, and `nics` that of the node's ports. `errors` weighs the growth of any link's error counters. What
//! could not be read is never a finding.

mod errors;
mod gpu;
mod nics;
mod throttling;

use crate::report::{Finding, Hardware, HostEcc, Rank, Report};

pub fn find(report: &Report) -> Vec<Finding> {
    let ranks = &report.ranks;
    let host_memory = ranks.iter().filter_map(|rank| host_memory(ranks, rank)).collect();
    [throttling::find(ranks, &report.results), gpu::find(ranks), nics::find(report), host_memory].concat()
}

fn host_memory(ranks: &[Rank], reader: &Rank) -> Option<Finding> {
    let HostEcc { corrected, uncorrected } = reader.health.as_ref()?.host_ecc?;
    (corrected > 0 || uncorrected > 0)
        .then(|| Finding::on_ranks(ranks, vec![reader.rank], Hardware::HostEcc { corrected, uncorrected }))
}
