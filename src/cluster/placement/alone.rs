//! Placing one rank that cannot talk to the others, in a way that gives no two the same GPU.

use anyhow::Result;
use itertools::Itertools;

use super::{Gpu, Machine, Offer, Placement, place, require_enough_gpus};

/// What a rank knows of itself from the launcher.
pub struct RankView {
    pub local_rank: usize,
    pub ranks_on_host: usize,
    pub offer: Offer,
    /// The launcher has given it CPUs of its own.
    pub is_bound: bool,
}

/// A placement that one rank has worked out by itself.
pub struct Guess {
    pub placement: Placement,
    /// The GPU was taken by local rank alone, so ranks that can talk may find a nearer one.
    pub gpu_is_arbitrary: bool,
}

/// Assumes that the launcher treats all ranks of the host as it treats this one.
pub fn place_alone(machine: &Machine, view: &RankView, share_gpu: bool) -> Result<Guess> {
    let RankView { local_rank, ranks_on_host, ref offer, is_bound } = *view;
    let visible = offer.gpus.iter().sorted().collect_vec();
    let only =
        |gpu: Option<&Gpu>| Offer { cpus: offer.cpus.clone(), gpus: gpu.into_iter().cloned().collect() };
    let pick = |offers: &[Offer], own: usize, share_gpu: bool| {
        Ok(Guess { placement: place(machine, offers, share_gpu)?.swap_remove(own), gpu_is_arbitrary: false })
    };
    let position = machine.gpus.iter().position(|slot| visible.len() == 1 && slot.gpu.pci == visible[0].pci);
    if let Some(own) = position.filter(|_| !is_bound && (2..=machine.gpus.len()).contains(&ranks_on_host)) {
        // The launcher has handed out the GPUs, but not the cores.
        let mut offers = machine.gpus.iter().map(|slot| only(Some(&slot.gpu))).collect_vec();
        offers[own] = offer.clone();
        return pick(&offers, own, true);
    }
    // A site's wrapper can bind a rank without the launcher's knowledge.
    let reaches = |gpu: &&Gpu| machine.beside(gpu).is_none_or(|cpus| cpus.meets(&offer.cpus));
    if !is_bound {
        let guess = pick(&vec![offer.clone(); ranks_on_host], local_rank, share_gpu)?;
        return Ok(Guess { gpu_is_arbitrary: visible.len() > 1 && !visible.iter().all(reaches), ..guess });
    }
    if !share_gpu && !visible.is_empty() {
        require_enough_gpus(ranks_on_host, machine.gpus.len().max(visible.len()))?;
    }
    // No other rank can hold all the cores beside a GPU too.
    let own_cores = machine.cores_in(&offer.cpus);
    let is_owned = |gpu: &&Gpu| {
        machine
            .beside(gpu)
            .is_some_and(|cpus| machine.cores_in(cpus).iter().all(|core| own_cores.contains(core)))
    };
    let owned = visible.iter().copied().filter(is_owned).exactly_one().ok();
    let gpu = owned.or_else(|| visible.get(local_rank % visible.len().max(1)).copied());
    Ok(Guess { gpu_is_arbitrary: owned.is_none() && visible.len() > 1, ..pick(&[only(gpu)], 0, true)? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::placement::synthetic::{all_gpus, gh200, leonardo};

    /// Each of four ranks' "GPU CPUs", with a question mark if the GPU is arbitrary.
    fn guesses(machine: &Machine, allowed: [&str; 4], sees_all: bool) -> Vec<String> {
        let of_rank = |local_rank: usize| {
            let gpus =
                if sees_all { all_gpus(machine) } else { vec![all_gpus(machine)[3 - local_rank].clone()] };
            let offer = Offer { cpus: allowed[local_rank].parse().unwrap(), gpus };
            let view = RankView { local_rank, ranks_on_host: 4, offer, is_bound: allowed[0] != allowed[1] };
            let Guess { placement, gpu_is_arbitrary } = place_alone(machine, &view, false).unwrap();
            let mark = if gpu_is_arbitrary { "?" } else { "" };
            format!("{}{mark} {}", &placement.gpu.unwrap().pci[..7], placement.binding.cpus)
        };
        (0..4).map(of_rank).collect()
    }

    #[test]
    fn ranks_that_cannot_talk_still_get_their_own_gpu_and_cores() {
        let reversed = ["0039:01 216-287", "0029:01 144-215", "0019:01 72-143", "0009:01 0-71"];
        assert_eq!(guesses(&gh200(""), ["0-287"; 4], true), reversed.into_iter().rev().collect_vec());
        assert_eq!(guesses(&gh200(""), ["0-287"; 4], false), reversed);
        assert_eq!(guesses(&gh200(""), ["216-287", "144-215", "72-143", "0-71"], true), reversed);
        assert_eq!(
            guesses(&gh200(""), ["0", "1", "2", "3"], true),
            ["0009:01? 0", "0019:01? 1", "0029:01? 2", "0039:01? 3"]
        );
        assert_eq!(
            guesses(&leonardo(), ["0-31"; 4], false),
            ["0000:c8 12-15", "0000:8f 8-11", "0000:56 4-7", "0000:1d 0-3"]
        );
    }
}
