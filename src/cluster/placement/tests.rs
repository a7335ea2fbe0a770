//! Placement on synthetic nodes. `tests/cli/topology.rs` plans for real machines' topologies.

use proptest::{prelude::*, test_runner::RngSeed};

use super::{synthetic::*, *};

/// Each rank's "GPU CPUs NUMA".
fn place(machine: &Machine, allowed: &[&str], visible: &dyn Fn(usize) -> Vec<Gpu>) -> Vec<String> {
    let offer = |(rank, cpus): (usize, &&str)| Offer { cpus: cpus.parse().unwrap(), gpus: visible(rank) };
    let describe = |Placement { gpu, binding, .. }| {
        format!("{} {} {}", gpu.map_or("-".into(), |gpu| gpu.pci), binding.cpus, binding.numa)
    };
    let offers = allowed.iter().enumerate().map(offer).collect_vec();
    super::place(machine, &offers, true).unwrap().into_iter().map(describe).collect()
}

const GH200_PLACEMENTS: [&str; 4] =
    ["0009:01:00.0 0-71 0", "0019:01:00.0 72-143 1", "0029:01:00.0 144-215 2", "0039:01:00.0 216-287 3"];

#[test]
fn gh200_ranks_get_their_own_grace_and_its_dram() {
    for mark in ["", " subtype=\"GPUMemory\""] {
        let node = gh200(mark);
        assert_eq!(place(&node, &["0-287"; 4], &|_| all_gpus(&node)), GH200_PLACEMENTS);
        assert_eq!(
            place(&node, &["0-287"; 4], &|rank| vec![all_gpus(&node)[rank].clone()]),
            GH200_PLACEMENTS
        );
    }
}

#[test]
fn a_bound_rank_takes_the_gpu_beside_its_cpus() {
    let node = gh200("");
    let mut bindings = place(&node, &["216-287", "144-215", "72-143", "0-71"], &|_| all_gpus(&node));
    bindings.reverse();
    assert_eq!(bindings, GH200_PLACEMENTS);
}

#[test]
fn leonardo_ranks_split_the_cores_beside_the_gpus() {
    let node = leonardo();
    assert_eq!(
        place(&node, &["0-31"; 4], &|_| all_gpus(&node)),
        ["0000:1d:00.0 0-3 0", "0000:56:00.0 4-7 0", "0000:8f:00.0 8-11 0", "0000:c8:00.0 12-15 0"]
    );
}

#[test]
fn far_cpus_from_the_launcher_are_kept_and_memory_stays_beside_the_gpu() {
    let node = leonardo();
    assert_eq!(
        place(&node, &["0-7", "8-15", "16-23", "24-31"], &|_| all_gpus(&node)),
        ["0000:1d:00.0 0-7 0", "0000:56:00.0 8-15 0", "0000:8f:00.0 16-23 0", "0000:c8:00.0 24-31 0"]
    );
}

#[test]
fn without_gpus_ranks_spread_over_numa_nodes() {
    let node = gh200("");
    let place = |ranks| place(&node, &vec!["0-287"; ranks], &|_| vec![]);
    assert_eq!(place(1), ["- 0-287 0-3"]);
    assert_eq!(place(2), ["- 0-143 0-1", "- 144-287 2-3"]);
    assert_eq!(place(3), ["- 0-71 0", "- 72-143 1", "- 144-215 2"]);
    assert_eq!(place(8)[..3], ["- 0-35 0", "- 36-71 0", "- 72-107 1"]);
}

#[test]
fn a_rank_gives_way_to_one_that_sees_only_its_gpu() {
    let node = leonardo();
    let bindings = place(&node, &["0-31"; 2], &|rank| all_gpus(&node)[..2 - rank].to_vec());
    assert_eq!(bindings, ["0000:56:00.0 0-7 0", "0000:1d:00.0 8-15 0"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn bindings_are_allowed_and_disjoint_where_cores_suffice(
        allowed in prop::collection::btree_set(0..32_usize, 1..32),
        ranks in 1..12_usize,
        with_gpus: bool,
    ) {
        let node = leonardo();
        let allowed: IdSet = allowed.into_iter().collect();
        let visible = if with_gpus { all_gpus(&node) } else { vec![] };
        let offers = vec![Offer { cpus: allowed.clone(), gpus: visible }; ranks];
        let placements = super::place(&node, &offers, true).unwrap();
        for (rank, Placement { binding, .. }) in placements.iter().enumerate() {
            prop_assert!(!binding.cpus.is_empty() && binding.cpus.is_subset(&allowed));
            let shared = placements[..rank].iter().any(|other| other.binding.cpus.meets(&binding.cpus));
            prop_assert!(!shared || ranks > allowed.len());
        }
    }
}
