//! GPUs whose state stands out among those of their model.

use itertools::Itertools;

use super::{
    Gpu, Weight,
    errors::{self, Counted},
};
use crate::{
    report::{FindingCode, GpuLinks, Health, Rank},
    verdict::{charge::Charge, speed::middle},
};

/// Air that has passed one GPU warms the next, so healthy GPUs of one node differ by many degrees.
const HOTTER_CELSIUS: f64 = 25.0;
const FEWEST_TO_COMPARE_HEAT: usize = 3;

pub fn find(ranks: &[Rank], gpus: &[Gpu]) -> Vec<Charge> {
    let models = gpus.iter().copied().into_group_map_by(|gpu| &gpu.rank.device.name);
    let mut charges = Vec::new();
    for (_, model) in models.into_iter().sorted_by_key(|(name, _)| *name) {
        charges.extend(fewer_links(ranks, &model, "NVLink", |health| health.nvlink));
        charges.extend(fewer_links(ranks, &model, "C2C", |health| health.c2c));
        charges.extend(hotter_memory(ranks, &model));
        let counted = model.iter().map(|gpu| Counted {
            rank: gpu.rank,
            name: gpu.name(),
            errors: &gpu.health.link_errors,
            seconds: gpu.health.seconds,
        });
        charges.extend(errors::find(ranks, FindingCode::LinkErrors, &counted.collect_vec()));
    }
    charges
}

/// A board may leave links unused, so only the other GPUs show how many should be up.
fn fewer_links(
    ranks: &[Rank],
    model: &[Gpu],
    kind: &str,
    of: fn(&Health) -> Option<GpuLinks>,
) -> Vec<Charge> {
    let linked = model.iter().filter_map(|gpu| Some((gpu, of(gpu.health)?))).collect_vec();
    // The upper median, since a link that fails between two of four GPUs is missing from half of them.
    let Some(usual) = linked.iter().map(|(_, links)| links.up).sorted().nth(linked.len() / 2) else {
        return Vec::new();
    };
    let charge = |&(gpu, links): &(&Gpu, GpuLinks)| {
        let weight =
            if links.up == 0 && gpu.rank.device.is_pcie_card() { Weight::Suspicious } else { Weight::Fault };
        let text =
            format!("has {} {kind} links up, where other GPUs have {usual}; reset or reseat it", links.up);
        gpu.charge(ranks, FindingCode::LinkDown, weight, &text)
    };
    linked.iter().filter(|(_, links)| links.up + links.went_down < usual).map(charge).collect()
}

/// A GPU that another job is using has had another load.
fn hotter_memory(ranks: &[Rank], model: &[Gpu]) -> Vec<Charge> {
    let idle = model.iter().filter(|gpu| !gpu.health.is_busy());
    let readings = idle.filter_map(|gpu| Some((gpu, gpu.health.memory_celsius?))).collect_vec();
    let usual = middle(readings.iter().map(|&(_, celsius)| celsius));
    let charge = |&(gpu, celsius): &(&Gpu, f64)| {
        let text = format!("has memory at {celsius} C, where other GPUs have {usual} C; check its cooling");
        gpu.charge(ranks, FindingCode::HotMemory, Weight::Suspicious, &text)
    };
    let is_hotter =
        |celsius: f64| readings.len() >= FEWEST_TO_COMPARE_HEAT && celsius >= usual + HOTTER_CELSIUS;
    readings.iter().filter(|&&(_, celsius)| is_hotter(celsius)).map(charge).collect()
}
