//! Which GPU, cores, host memory and NIC each rank of a node gets.
//!
//! A [`Machine`] holds the facts about a node, from hwloc. [`place`] is a pure function of it and of what the launcher
//! offers each rank: `gpus` hands out the GPUs, `plan` the cores and memory beside them, and `nics` the NICs.
//! [`place_alone`] finds one rank's share without hearing from the others, as it must before MPI starts. [`Host`] reads
//! the machine that the process runs on, and applies a binding.

mod alone;
mod gpus;
mod host;
mod machine;
mod nics;
mod plan;
#[cfg(test)]
mod synthetic;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};

use self::plan::Request;
pub use self::{
    alone::{RankView, place_alone},
    host::Host,
    machine::{Gpu, Machine},
    nics::Nic,
    plan::Binding,
};
use crate::types::IdSet;

/// What the launcher lets one rank use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub cpus: IdSet,
    pub gpus: Vec<Gpu>,
}

/// What one rank gets.
#[derive(Clone, Debug)]
pub struct Placement {
    pub gpu: Option<Gpu>,
    pub binding: Binding,
    pub nic: Option<Nic>,
}

fn require_enough_gpus(ranks: usize, gpus: usize) -> Result<()> {
    ensure!(
        gpus >= ranks,
        "{ranks} ranks on one host have {gpus} GPU(s) between them: start one rank per GPU, or pass --share-gpu"
    );
    Ok(())
}

/// Places all the ranks of a node. Without `share_gpu`, it fails if two would have one GPU.
pub fn place(machine: &Machine, offers: &[Offer], share_gpu: bool) -> Result<Vec<Placement>> {
    let gpus = gpus::choose(machine, offers);
    if !share_gpu {
        require_enough_gpus(gpus.iter().flatten().count(), gpus.iter().flatten().sorted().dedup().count())?;
    }
    let request = |(offer, gpu): (&Offer, _)| Request { allowed: offer.cpus.clone(), gpu };
    let requests = offers.iter().zip(gpus).map(request).collect_vec();
    let bindings = plan::plan(machine, &requests);
    let nics = nics::choose(machine, &requests, &bindings);
    let placement = |(request, binding, nic): (Request, _, _)| Placement { gpu: request.gpu, binding, nic };
    Ok(izip!(requests, bindings, nics).map(placement).collect())
}
