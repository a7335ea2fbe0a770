//! Giving each rank of a node one of the GPUs that it sees.

use super::{Gpu, Machine, Offer};

/// A GPU for each rank, from the CPUs that it may use and the GPUs that it sees.
///
/// Ranks get distinct GPUs wherever that is possible, beside their CPUs where they can, and
/// otherwise in PCI order. The ranks left over share the least used ones.
pub(super) fn choose(machine: &Machine, ranks: &[Offer]) -> Vec<Option<Gpu>> {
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
