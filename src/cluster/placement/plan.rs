//! Dividing a node's cores and host memory among its ranks.

use serde::{Deserialize, Serialize};

use super::{Gpu, Machine};
use crate::types::IdSet;

/// What is settled for one rank before it gets its cores.
#[derive(Clone, Debug)]
pub struct Request {
    /// The CPUs that the launcher allows.
    pub allowed: IdSet,
    pub gpu: Option<Gpu>,
}

/// Where a rank's threads and host memory go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub cpus: IdSet,
    pub numa: IdSet,
}

/// A binding for each rank, always inside its allowed CPUs.
///
/// Ranks divide the cores beside their GPU evenly. A rank that finds none free there takes a far
/// core before it shares one. Host memory stays beside the GPU either way.
pub fn plan(machine: &Machine, requests: &[Request]) -> Vec<Binding> {
    let allowed: Vec<Vec<usize>> = requests.iter().map(|r| machine.cores_in(&r.allowed)).collect();
    let homes: Vec<Vec<usize>> = (0..requests.len()).map(|r| home(machine, requests, r)).collect();
    let wanted: Vec<Vec<usize>> =
        homes.iter().zip(&allowed).map(|(home, allowed)| narrowed(allowed, home)).collect();
    let cores = deal(&wanted, &allowed, machine.cores.len());
    (requests.iter().zip(cores).zip(&homes))
        .map(|((request, cores), home)| {
            let cpus = cores.iter().flat_map(|&core| machine.cores[core].cpus.iter().copied());
            let memory = if request.gpu.is_some() { narrowed(home, &cores) } else { cores.clone() };
            Binding { cpus: cpus.collect::<IdSet>().and(&request.allowed), numa: machine.numa_of(&memory) }
        })
        .collect()
}

/// The cores of `these` that are also in `preferred`, or all of `these` if there are none.
fn narrowed(these: &[usize], preferred: &[usize]) -> Vec<usize> {
    let both: Vec<usize> = these.iter().copied().filter(|core| preferred.contains(core)).collect();
    if both.is_empty() { these.to_vec() } else { both }
}

/// The cores beside a rank's GPU or, without one to go by, its even share of the NUMA nodes.
fn home(machine: &Machine, requests: &[Request], rank: usize) -> Vec<usize> {
    let beside_gpu = |request: &Request| {
        let cores = machine.cores_in(machine.beside(request.gpu.as_ref()?)?);
        (!cores.is_empty()).then_some(cores)
    };
    let request = &requests[rank];
    if let Some(cores) = beside_gpu(request) {
        return cores;
    }
    let alike = |other: &&Request| other.allowed == request.allowed && beside_gpu(other).is_none();
    let ranks = requests.iter().filter(alike).count();
    let position = requests[..rank].iter().filter(alike).count();
    let mut cores = machine.cores_in(&request.allowed);
    let nodes: Vec<usize> = machine.numa_of(&cores).iter().copied().collect();
    let mine: Vec<&usize> =
        nodes.iter().skip(position * nodes.len() / ranks).take((nodes.len() / ranks).max(1)).collect();
    cores.retain(|&core| mine.contains(&&machine.cores[core].numa));
    cores
}

/// Hands out cores: one to every rank first, then the rest round-robin.
fn deal(wanted: &[Vec<usize>], allowed: &[Vec<usize>], core_count: usize) -> Vec<Vec<usize>> {
    let mut users = vec![0_usize; core_count];
    let mut dealt: Vec<Vec<usize>> = vec![Vec::new(); wanted.len()];
    // Ranks with the least choice go first, or others would take all that they can use.
    let mut order: Vec<usize> = (0..wanted.len()).collect();
    order.sort_by_key(|&rank| (allowed[rank].len(), wanted[rank].len()));
    let mut take = |dealt: &mut Vec<usize>, from: &[usize], share: bool| {
        let least_used = from.iter().copied().min_by_key(|&core| users[core]);
        let Some(core) = least_used.filter(|&core| share || users[core] == 0) else { return false };
        users[core] += 1;
        dealt.push(core);
        true
    };
    let usable: IdSet = allowed.iter().flatten().copied().collect();
    let mut first_round = vec![(wanted, false), (allowed, false), (wanted, true)];
    if usable.len() < wanted.len() {
        // Cores will be shared anyway, so a far one would gain nothing.
        first_round.remove(1);
    }
    for (from, share) in first_round {
        for &rank in &order {
            if dealt[rank].is_empty() {
                take(&mut dealt[rank], &from[rank], share);
            }
        }
    }
    let mut has_dealt = true;
    while has_dealt {
        has_dealt = false;
        for &rank in &order {
            has_dealt |= take(&mut dealt[rank], &wanted[rank], false);
        }
    }
    make_contiguous(&mut dealt, wanted, allowed);
    dealt
}

/// Round-robin interleaves the ranks. This gives interchangeable ones contiguous cores instead.
fn make_contiguous(dealt: &mut [Vec<usize>], wanted: &[Vec<usize>], allowed: &[Vec<usize>]) {
    for rank in 0..dealt.len() {
        let alike = |&other: &usize| wanted[other] == wanted[rank] && allowed[other] == allowed[rank];
        let ranks: Vec<usize> = (0..dealt.len()).filter(alike).collect();
        let pool: IdSet = ranks.iter().flat_map(|&rank| dealt[rank].clone()).collect();
        if ranks[0] == rank && ranks.iter().any(|&rank| dealt[rank].len() > 1) {
            let mut pool = pool.iter().copied();
            for rank in ranks {
                dealt[rank] = pool.by_ref().take(dealt[rank].len()).collect();
            }
        }
    }
}
