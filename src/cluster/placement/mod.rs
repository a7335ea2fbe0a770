//! Which GPU, cores, host memory and NIC each rank of a node gets.
//!
//! A [`Machine`] holds the facts about a node, from hwloc, with its GPUs and NICs from `pci`. [`place`] is a pure
//! function of it and of what the launcher offers each rank. It hands out the GPUs, then has `plan` divide the cores
//! and memory beside them, and then chooses the NICs.
//! [`place_alone`] finds one rank's share without hearing from the others, as it must before MPI starts. [`Host`] reads
//! the machine that the process runs on, and applies a binding.

mod alone;
mod host;
mod machine;
mod pci;
mod plan;
#[cfg(test)]
mod synthetic;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use anyhow::{Result, ensure};
use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};

pub use self::{
    alone::{RankView, place_alone},
    host::Host,
    machine::Machine,
    pci::{Gpu, Nic},
    plan::Binding,
};
use self::{pci::PciPlace, plan::Request};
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
    let gpus = choose_gpus(machine, offers);
    if !share_gpu {
        require_enough_gpus(gpus.iter().flatten().count(), gpus.iter().flatten().sorted().dedup().count())?;
    }
    let request = |(offer, gpu): (&Offer, _)| Request { allowed: offer.cpus.clone(), gpu };
    let requests = offers.iter().zip(gpus).map(request).collect_vec();
    let bindings = plan::plan(machine, &requests);
    let nics = choose_nics(machine, &requests, &bindings);
    let placement = |(request, binding, nic): (Request, _, _)| Placement { gpu: request.gpu, binding, nic };
    Ok(izip!(requests, bindings, nics).map(placement).collect())
}

/// A GPU for each rank, from the CPUs that it may use and the GPUs that it sees.
///
/// Ranks get distinct GPUs wherever that is possible, beside their CPUs where they can, and
/// otherwise in PCI order. The ranks left over share the least used ones.
fn choose_gpus(machine: &Machine, ranks: &[Offer]) -> Vec<Option<Gpu>> {
    let options = |only_near: bool| -> Vec<Vec<&Gpu>> {
        let of_rank = ranks.iter().map(|Offer { cpus: allowed, gpus: visible }| {
            let near = |gpu: &Gpu| machine.beside(gpu).is_none_or(|cpus| cpus.meets(allowed));
            let mut gpus: Vec<&Gpu> = visible.iter().filter(|gpu| !only_near || near(gpu)).collect();
            gpus.sort_by_key(|gpu| (!near(gpu), *gpu));
            gpus
        });
        of_rank.collect()
    };
    let near = options(true);
    let any = options(false);
    let mut chosen = vec![None; ranks.len()];
    for options in [&near, &any] {
        for rank in 0..ranks.len() {
            if chosen[rank].is_none() {
                claim(rank, options, &mut chosen, &mut vec![rank]);
            }
        }
    }
    for rank in 0..ranks.len() {
        if chosen[rank].is_none() {
            let users = |gpu: &&Gpu| chosen.iter().filter(|other| **other == Some(*gpu)).count();
            chosen[rank] = any[rank].iter().copied().min_by_key(users);
        }
    }
    chosen.into_iter().map(Option::<&Gpu>::cloned).collect()
}

/// Finds `rank` a free GPU, moving other ranks to other options of theirs if need be.
fn claim<'a>(
    rank: usize,
    options: &[Vec<&'a Gpu>],
    chosen: &mut [Option<&'a Gpu>],
    asked: &mut Vec<usize>,
) -> bool {
    if let Some(free) = options[rank].iter().find(|gpu| !chosen.contains(&Some(gpu))) {
        chosen[rank] = Some(free);
        return true;
    }
    for &gpu in &options[rank] {
        let holder = chosen.iter().position(|other| *other == Some(gpu));
        if let Some(holder) = holder.filter(|holder| !asked.contains(holder)) {
            asked.push(holder);
            if claim(holder, options, chosen, asked) {
                chosen[rank] = Some(gpu);
                return true;
            }
        }
    }
    false
}

/// For each rank, the NIC nearest to its GPU or its cores. Only equally near NICs are spread over their users.
///
/// Each of the node's GPUs gets its NIC whether or not a rank uses it, so a rank needs to know only its own GPU.
fn choose_nics(machine: &Machine, requests: &[Request], bindings: &[Binding]) -> Vec<Option<Nic>> {
    let nearest = |users: &mut [usize], cpus: &IdSet, gpu: Option<&PciPlace>| {
        let (index, nic) = machine.nics.iter().enumerate().min_by_key(|&(index, nic)| {
            let shared_bridges = gpu.map(|gpu| gpu.shared_bridges(&nic.place));
            let bus_distance = gpu.map(|gpu| gpu.bus.abs_diff(nic.place.bus));
            (!nic.place.cpus.meets(cpus), Reverse(shared_bridges), users[index], bus_distance)
        })?;
        users[index] += 1;
        Some(nic.clone())
    };
    let mut gpus_on = vec![0; machine.nics.len()];
    let of_gpus = machine.gpus.iter().map(|slot| nearest(&mut gpus_on, &slot.place.cpus, Some(&slot.place)));
    let of_gpus = of_gpus.collect_vec();
    let mut ranks_on = vec![0; machine.nics.len()];
    let of_rank = |(request, binding): (&Request, &Binding)| {
        let is_own = |pci: &str| request.gpu.as_ref().is_some_and(|gpu| gpu.pci == pci);
        match machine.gpus.iter().position(|slot| is_own(&slot.gpu.pci)) {
            Some(gpu) => of_gpus[gpu].clone(),
            None => nearest(&mut ranks_on, &binding.cpus, None),
        }
    };
    requests.iter().zip(bindings).map(of_rank).collect()
}
